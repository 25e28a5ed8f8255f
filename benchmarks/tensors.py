"""The cost of each tensor: every command on weights so small that their bytes cost nothing."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.inputs import moe, write_model
from benchmarks.measure import Command, Settings, usage

LAYERS = 5, 49  # of 1,024 experts: 15,360 and 150,528 weights
SCHEMES = "nvfp4", "block"
COMMANDS = "plan", "convert", "verify", "diff"


def run(settings: Settings) -> None:
    columns = [
        "scheme",
        "command",
        "CPU s",
        "peak MiB",
        "cost of a weight, against a tenth as many",
    ]
    if settings.baseline_python:
        columns += ["the baseline's CPU s", "its peak MiB", "ours / baseline"]
    settings.table("tensors", columns, _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    small, large = (settings.scratch / str(layers) for layers in LAYERS)
    for model, layers in zip((small, large), LAYERS, strict=True):
        write_model(model, moe(layers, experts=1024, hidden=32, inner=32, shards=layers))
    for scheme in SCHEMES:
        for command in COMMANDS:
            few, _ = _usage([sys.executable], command, scheme, small)
            baseline = []
            if settings.baseline_python:  # -P keeps this checkout off its path
                baseline = [_usage([settings.baseline_python, "-P"], command, scheme, large)]
            cpu, peak = _usage([sys.executable], command, scheme, large)
            growth = cpu / LAYERS[1] / (few / LAYERS[0])
            row = [f"`{scheme}`", f"`{command}`", f"{cpu:.1f}", f"{peak:.0f}", f"{growth:.2f}"]
            for its_cpu, its_peak in baseline:
                row += f"{its_cpu:.1f}", f"{its_peak:.0f}", f"{cpu / its_cpu:.2f}"
            yield row


def _usage(python: Command, command: str, scheme: str, model: Path) -> tuple[float, float]:
    out = model.with_suffix(".out")
    if command == "convert":
        shutil.rmtree(out, ignore_errors=True)
    arguments: dict[str, Command] = {
        "plan": [model, "--scheme", scheme],
        "convert": [model, out, "--scheme", scheme, "--device", "cpu"],
        "verify": [out],
        "diff": [model, out],
    }
    return usage([*python, "-m", "fp8convert", command, *arguments[command]])
