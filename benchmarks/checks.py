"""`diff`, `verify` and `dequantize` against `cmp` and `convert`, from the page cache."""

import shutil
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks import rivals
from benchmarks.inputs import dense, write_model
from benchmarks.measure import (
    FP8CONVERT,
    Settings,
    in_turns,
    peak_mib,
    ratio,
    run_command,
    seconds_to_disk,
)

CMP = 'for name in "$0"/*; do cmp "$name" "$1/${name##*/}"; done'


def run(settings: Settings) -> None:
    settings.table("checks", ["command", "s", "against", "ratio", "peak MiB"], _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, fp8, twin, out = (settings.scratch / name for name in ("model", "fp8", "twin", "out"))
    run_command(rivals.ours(write_model(model, dense()), fp8))
    shutil.copytree(fp8, twin)
    commands = {
        "`cmp`": ["sh", "-c", CMP, fp8, twin],
        "`diff FP8 FP8`": [*FP8CONVERT, "diff", fp8, twin],
        "`convert`": rivals.ours(model, out),
        "`diff BF16 FP8`": [*FP8CONVERT, "diff", model, fp8],
        "`verify --source`": [*FP8CONVERT, "verify", fp8, "--source", model],
        "`dequantize`": [*FP8CONVERT, "dequantize", fp8, out, "--device", "cpu"],
    }
    times = in_turns(
        {n: partial(seconds_to_disk, c, out) for n, c in commands.items()}, settings.rounds, 0
    )
    for name, command in commands.items():
        if name in ("`cmp`", "`convert`"):
            base = name
        else:
            figures = ratio(times[name], times[base]), f"{peak_mib(command, out):.0f}"
            yield [name, f"{median(times[name]):.2f}", base, *figures]
