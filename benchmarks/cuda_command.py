"""The whole command on a GPU: against the CPU, which is the measurement behind `--device auto`,
against the same reads and writes with no arithmetic, and against the usual script.
"""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.commands import RIVALS
from benchmarks.inputs import dense, write_model
from benchmarks.measure import FP8CONVERT, Settings, in_turns, ratio, seconds_to_disk
from fp8convert.sizes import format_size

# Its output is garbage, but each byte is read and written as in a conversion.
NO_ARITHMETIC = """
from fp8convert.__main__ import main
from fp8convert.quant.cpu import CpuBackend
CpuBackend.run = lambda *_: None
main()
"""


def run(settings: Settings) -> None:
    columns = [
        "source",
        "cuda, s",
        *(f"{rival} / cuda" for rival in ("cpu", "no arithmetic", "usual script")),
    ]
    settings.table("cuda command", columns, _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = settings.scratch / "model", settings.scratch / "out"
    commands = {
        **{
            device: [*FP8CONVERT, "convert", model, out, "--device", device]
            for device in ("cuda", "cpu")
        },
        "none": [sys.executable, "-c", NO_ARITHMETIC, "convert", model, out, "--device", "cpu"],
        "script": [sys.executable, RIVALS, "eager", model, out, "cuda"],
    }
    for shards in dense(9), dense(36):
        write_model(model, shards)
        times = in_turns(
            {n: partial(seconds_to_disk, c, out) for n, c in commands.items()}, settings.rounds
        )
        ours, *others = times.values()
        size = format_size(sum(tensor.size for tensors in shards for tensor in tensors))
        yield [size, f"{median(ours):.2f}", *(ratio(other, ours) for other in others)]
        shutil.rmtree(model)
