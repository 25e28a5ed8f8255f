"""Everything that needs a card, for `make gpu`: the most telling steps first, under one deadline.

Each step is a process of its own, since after a fault in a kernel every later CUDA call in that
process fails too. A step that fails or hangs does not stop the next, unless that one needs it.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from benchmarks import GPU
from benchmarks.measure import FP8CONVERT, INCOMPLETE, Command

ROOT = Path(__file__).parents[1]
DEADLINE = 460  # seconds; a card is often borrowed for minutes
MOST_FOR_ONE_STEP = 0.4  # of the deadline, so that one hang does not cost every later result
GRACE = 5  # seconds in which an interrupted step can print what it has
PREREQUISITES = ("card", "build")
TESTS = {
    "kernels": ("tests/quant/test_backends.py", "tests/quant/test_fp4.py"),
    "conversions": ("tests/test_gpu.py",),
    "torch": ("tests/quant/test_tensor_api.py", "tests/quant/test_tensor_api_fp4.py"),
    "calibration": ("tests/test_gpu_calibration.py", "tests/quant/test_feedback.py"),
}
PASSED = "passed"

# Most of a test's time is NVRTC's, on one core, so each core gets a worker. They share its cache.
# The machine's other pytest plugins stay out.
_PYTEST = (
    *("env", "OMP_NUM_THREADS=1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable),
    *("-m", "pytest", "-p", "xdist.plugin", "-p", "tests.quant.on_card"),
    *("-n", "logical", "--maxprocesses=16", "--dist=worksteal"),
    *("-m", "gpu", "--require-gpu", "-q", "--tb=short", "--durations=3"),
)
_INSTALL = (sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation")


def all_steps(site: Path | None = None) -> dict[str, Command]:
    """With a `site`, the package is first built into that folder."""
    steps: dict[str, Command] = {"card": [sys.executable, "-m", "benchmarks.card"]}
    if site:
        steps["build"] = [*_INSTALL, "--no-deps", "--upgrade", "--target", site, "."]
    steps["nvidia-smi"] = ["nvidia-smi"]
    steps["doctor"] = [*FP8CONVERT, "doctor"]
    for name, files in TESTS.items():
        steps[name] = [*_PYTEST, *files]
    for suite in GPU:
        steps[suite] = [sys.executable, "-m", "benchmarks", suite, "--rounds=3"]
    return steps


class Log:
    """The file of results. Steps write straight to it, so a killed run keeps what it had."""

    def __init__(self, file: BinaryIO, reader: BinaryIO) -> None:
        self.file, self._reader = file, reader

    def add(self, line: str) -> None:
        self.file.write(f"{line}\n".encode())
        self.show_what_is_new()

    def show_what_is_new(self) -> None:
        sys.stdout.buffer.write(self._reader.read())
        sys.stdout.flush()


@contextmanager
def open_log(path: Path) -> Iterator[Log]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as file, path.open("rb") as reader:
        yield Log(file, reader)


def run_step(command: Command, limit: float, log: Log) -> str:
    """Run it for at most `limit` seconds, and return its verdict."""
    start = time.monotonic()
    step = subprocess.Popen(
        ["timeout", "--signal=INT", f"--kill-after={GRACE}", f"{limit:f}", *command],
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=log.file,
        stderr=subprocess.STDOUT,
    )
    try:
        while step.poll() is None:
            time.sleep(0.05)
            log.show_what_is_new()
    finally:
        # `timeout` leads a process group, which Ctrl-C misses. What is left would skew the timings.
        with suppress(ProcessLookupError):
            os.killpg(step.pid, signal.SIGKILL)
    if not step.returncode:
        return PASSED
    if time.monotonic() - start >= limit:
        return "cut off"
    if step.returncode == INCOMPLETE:
        return "incomplete: a part was skipped"
    return f"failed with {step.returncode}"


def run_steps(steps: Mapping[str, Command], results: Path, deadline: float = DEADLINE) -> bool:
    """Return whether every step ran whole and passed."""
    end = time.monotonic() + deadline
    verdicts, summary, reason_to_stop = [], [], ""
    with open_log(results) as log:
        for name, command in steps.items():
            start = time.monotonic()
            limit = min(end - start, MOST_FOR_ONE_STEP * deadline)
            if limit < 0.1 and not reason_to_stop:
                reason_to_stop = f"the {deadline:g} s were up"
            if reason_to_stop:
                summary.append(f"{name}: not run, as {reason_to_stop}")
                continue
            log.add(f"\n## {name}")
            verdicts.append(run_step(command, limit, log))
            summary.append(f"{name}: {verdicts[-1]}, after {time.monotonic() - start:.0f} s")
            log.add(summary[-1])
            if name in PREREQUISITES and verdicts[-1] != PASSED:
                reason_to_stop = f"the step {name} did not pass"
        passed = verdicts.count(PASSED)
        log.add("\n".join(["\n## summary", *summary, f"{passed} of {len(steps)} steps passed."]))
    return passed == len(steps)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_gpu")
    parser.add_argument("--deadline", type=float, default=DEADLINE, help="in seconds")
    parser.add_argument("--build-into", type=Path, help="a folder on PYTHONPATH")
    parser.add_argument("results", type=Path, help="the file for all output")
    parser.add_argument("steps", nargs="*", help=f"by default all: {' '.join(all_steps())}")
    arguments = parser.parse_args()
    steps = all_steps(arguments.build_into)
    if unknown := [name for name in arguments.steps if name not in steps]:
        parser.error(f"There is no step {unknown[0]}. Choose from {' '.join(steps)}.")
    if arguments.steps:
        names = [*PREREQUISITES, *arguments.steps]
        steps = {name: steps[name] for name in names if name in steps}
    try:
        passed = run_steps(steps, arguments.results, arguments.deadline)
    except OSError as error:
        parser.error(f"{error}. Check that RESULTS can be written and `timeout` is installed.")
    print(f"The results are in {arguments.results}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
