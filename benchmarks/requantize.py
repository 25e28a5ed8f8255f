"""`--requantize` against `convert` of the bf16 model, and the cost of measuring the error."""

import shutil
import sys
from functools import partial

from benchmarks import inputs, rivals
from benchmarks.commands import seconds_from
from benchmarks.measure import (
    FP8CONVERT,
    Command,
    Settings,
    in_turns,
    peak_mib,
    ratio,
    run_command,
)

MODELS = {"dense, 4.2 GB": inputs.dense, "3,072 experts, 2.4 GB": inputs.moe}
TARGETS = {
    "float scales to `ue8m0`": [],
    "float scales to MXFP8": ["--scheme", "mx"],
    "64x64 blocks, codes kept": ["--block", "64"],
}
# The command, with the measurement of the error changed.
_PATCHED = "import fp8convert.stream.strips as s; {}; from fp8convert.__main__ import main; main()"
MEASURING = {
    "no row": "s.RecodeStrip._measure = lambda *_: s.Stats(largest=1, exact=False)",
    "1 row in 61": "pass",
    "every row": "s.SAMPLE_STEP = 1",
}


def run(settings: Settings) -> None:
    requantizing, measuring = [], []
    model, fp8, out = (settings.scratch / name for name in ("model", "fp8", "out"))

    def timed(command: Command, cache: str) -> float:
        return seconds_from(cache, fp8 if fp8 in command else model, command, out)

    def rounds(commands: dict[str, Command], cache: str) -> dict[str, list[float]]:
        return in_turns(
            {n: partial(timed, c, cache) for n, c in commands.items()}, settings.rounds, 0
        )

    for title, shards in MODELS.items():
        run_command([*rivals.ours(inputs.write_model(model, shards()), fp8), "--recipe", "float"])
        plain, start = rivals.ours(model, out), [*FP8CONVERT, "convert", fp8, out, "--requantize"]
        commands = {"": plain} | {n: [*start, "--device", "cpu", *o] for n, o in TARGETS.items()}
        warm, cold = rounds(commands, "warm"), rounds(commands, "cold")
        peaks = {name: f"{peak_mib(command, out):.0f}" for name, command in commands.items()}
        for name in TARGETS:
            ratios = (ratio(times[name], times[""]) for times in (warm, cold))
            requantizing.append([title, name, *ratios, f"{peaks[name]} and {peaks['']}"])
        arguments = plain[len(FP8CONVERT) :]
        patched = {
            n: [sys.executable, "-c", _PATCHED.format(c), *arguments] for n, c in MEASURING.items()
        }
        times = rounds(patched, "warm")
        measuring.append([title, *(ratio(times[n], times["no row"]) for n in list(MEASURING)[1:])])
        for folder in model, fp8:
            shutil.rmtree(folder)
    columns = ["input", "requantizing", "warm", "cold", "peak MiB, and `convert`'s"]
    settings.table("requantize", columns, requantizing)
    settings.table("error", ["input", *list(MEASURING)[1:]], measuring)
