"""The whole `convert` on the CPU against its rivals, from start-up until the output is synced."""

import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import inputs
from benchmarks.chart import Bars
from benchmarks.measure import (
    FP8CONVERT,
    Command,
    Settings,
    in_turns,
    ratio,
    run_command,
    seconds,
    seconds_to_disk,
)

RIVALS = Path(__file__).with_name("rivals.py")


def run(settings: Settings) -> Bars:
    bars: dict[str, dict[str, float]] = {}
    columns = ["input", "page cache", "fp8convert, s", "ours / cp and sync"]
    columns += [
        f"{name} / ours" for name in ("llm-compressor", "usual script", "under torch.compile")
    ]
    settings.table("commands", columns, _rows(settings, bars))

    starts = {
        "help": [*FP8CONVERT, "--help"],
        "imports": [sys.executable, "-c", "import typer.rich_utils"],
    }
    times = in_turns(
        {name: partial(seconds, partial(run_command, c)) for name, c in starts.items()}, 15
    )
    row = [f"{median(times['help']):.2f}", ratio(times["help"], times["imports"])]
    settings.table("start-up", ["`--help`, s", "ratio to importing typer and rich"], [row])
    return bars


def _rows(settings: Settings, bars: dict[str, dict[str, float]]) -> Iterator[list[str]]:
    model, out = settings.scratch / "model", settings.scratch / "out"
    makers = {
        "SmolLM2-135M": lambda: shutil.copytree(inputs.real_model(), model),
        "dense, 4.2 GB": lambda: inputs.write_model(model, inputs.dense()),
        "3,072 experts, 2.4 GB": lambda: inputs.write_model(model, inputs.moe()),
    }
    quick = {
        "fp8convert": [*FP8CONVERT, "convert", model, out, "--block", "128", "--device", "cpu"],
        "cp and sync": ["cp", "-r", "--reflink=never", model, out],
    }
    slow = {
        "llm-compressor": [settings.peer_python, RIVALS, "llm-compressor", model, out],
        "usual script": [sys.executable, RIVALS, "eager", model, out],
        "under torch.compile": [sys.executable, RIVALS, "compiled", model, out],
    }

    def timed(command: Command, cold: bool = False) -> float:
        for path in model.iterdir():
            with path.open("rb") as file:
                if cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not cold and file.read(1 << 22):
                    pass
        return seconds_to_disk(command, out)

    for title, make in makers.items():
        make()
        for cold in False, True:
            times = in_turns(
                {n: partial(timed, c, cold) for n, c in quick.items()}, settings.rounds, 0
            )
            ours, others = median(times["fp8convert"]), ["", "", ""]
            if not cold:  # these take minutes, so each runs once
                rivals = {name: timed(command) for name, command in slow.items() if command[0]}
                bars[title] = {name: median(values) for name, values in times.items()} | rivals
                others = [f"{rivals[name] / ours:.1f}" if name in rivals else "" for name in slow]
            against_copy = ratio(times["fp8convert"], times["cp and sync"])
            yield [title, "cold" if cold else "warm", f"{ours:.2f}", against_copy, *others]
        shutil.rmtree(model)
