"""The whole command on a 4 GB sharded model, against `cp -r` and `sync` of that model."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.inputs import dense, write_model
from benchmarks.measure import (
    FP8CONVERT,
    Command,
    Settings,
    in_turns,
    print_table,
    ratio,
    seconds_to_disk,
)


def run(settings: Settings) -> None:
    model = write_model(settings.scratch / "model", dense())
    columns = ["page cache", "cp and sync, s", "convert, s", "convert / cp"]
    rows = (list(_row(model, settings.scratch / "out", cold)) for cold in (False, True))
    print_table("Whole command on the CPU, 4.2 GB in 5 shards", columns, rows)


def _row(model: Path, out: Path, cold: bool) -> Iterator[str]:
    def timed(command: Command) -> float:
        for path in model.iterdir() if cold else ():
            with path.open() as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return seconds_to_disk(command, out)

    commands = {
        "cp": ["cp", "-r", "--reflink=never", model, out],
        "convert": [*FP8CONVERT, "convert", model, out, "--device", "cpu"],
    }
    times = in_turns({name: partial(timed, command) for name, command in commands.items()}, 5)
    yield "cold" if cold else "warm"
    yield from (f"{median(times[name]):.2f}" for name in commands)
    yield ratio(times["convert"], times["cp"])
