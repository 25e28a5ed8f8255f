"""Timing in turns, so that a machine's drift falls on both sides of a ratio alike."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from statistics import median

FP8CONVERT = (sys.executable, "-m", "fp8convert")
INCOMPLETE = 77  # the exit code of a run in which nothing failed, but a part was skipped

# A child's peak memory starts at its parent's, so a bare interpreter stands between the two.
_USAGE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"
)

Command = Sequence[str | Path]
Times = dict[str, list[float]]  # each rival's seconds in each round


@dataclass(frozen=True)
class Settings:
    scratch: Path
    peer_python: str | None
    rounds: int
    page: Path | None
    baseline_python: str | None = None
    layers: int = 9
    skipped: list[str] = field(default_factory=list)  # why each part was not measured
    texts: Sequence[Path] = ()

    def table(self, name: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Prints it, and puts it in place of the table under `<!-- name -->` in the page."""
        print(f"\n{name}\n")
        lines = []
        for row in chain([columns, ["---"] * len(columns)], rows):
            lines.append(f"| {' | '.join(row)} |\n")
            print(lines[-1], end="", flush=True)
        if self.page:
            before, mark, after = self.page.read_text().partition(f"<!-- {name} -->\n")
            rest = re.sub(r"\A(\|.*\n)*", "", after)
            self.page.write_text(before + (mark or f"\n<!-- {name} -->\n") + "".join(lines) + rest)


def in_turns(rivals: Mapping[str, Callable[[], float]], rounds: int, warm_up: int = 1) -> Times:
    """The order turns round each time, since a run inherits the last one's caches and free pages.
    The `warm_up` rounds are not counted.
    """
    times: Times = {name: [] for name in rivals}
    for number in range(warm_up + rounds):
        for name in reversed(times) if number % 2 else times:
            times[name].append(rivals[name]())
    return {name: values[warm_up:] for name, values in times.items()}


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_to_disk(command: Command, output: Path) -> float:
    """The time until a command's fresh output is durable."""
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    return seconds(lambda: (run_command(command), os.sync()))


def peak_mib(command: Command, output: Path) -> float:
    shutil.rmtree(output, ignore_errors=True)
    return usage(command)[1]


def usage(command: Command) -> tuple[float, float]:
    """CPU seconds, and the peak memory in MiB."""
    user, system, peak = run_command([sys.executable, "-S", "-c", _USAGE, *command]).split()[-3:]
    return float(user) + float(system), int(peak) / 1024


def run_command(command: Command) -> str:
    # pip compiles what it installs, but not a checkout, which would pay for that in every run.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return done.stdout
