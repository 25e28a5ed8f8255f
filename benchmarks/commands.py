"""The whole `convert` on the CPU against its rivals, from start-up until the output is synced."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import median

import psutil

from benchmarks import inputs, rivals
from benchmarks.chart import write_chart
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

OURS, COPY, BUFFERED, DIRECT = "fp8convert", "cp and sync", "buffered", "direct"
REAL = {"SmolLM2-1.7B": "1.7b", "Granite 3.1 1B-A400M": "granite"}
_LAYER_BYTES = 436_000_000  # of `inputs.dense`


def run(settings: Settings) -> None:
    _start_up(settings)
    columns = ["input", "page cache", "ours, s", "bare I/O, s", "ours / bare I/O", "ours / `cp`"]
    settings.table("limits", columns, chain(_of_real(settings), _beyond_memory(settings)))
    _peers(settings)


def _of_real(settings: Settings) -> Iterator[list[str]]:
    model = settings.scratch / "model"
    for title, key in REAL.items():
        shutil.copytree(inputs.real_model(key), model)
        for cache in "warm", "cold":
            yield [title, cache, *_to_limits(model, cache, settings.rounds, with_copy=True)]
        for folder in model, model.with_name("out"):
            shutil.rmtree(folder)


def _beyond_memory(settings: Settings) -> Iterator[list[str]]:
    memory, model = psutil.virtual_memory().total, settings.scratch / "model"
    if shutil.disk_usage(settings.scratch).free < 1.8 * memory:
        settings.skipped.append("a source larger than the memory: the disk has no room for it")
        return
    layers = math.ceil(1.05 * memory / _LAYER_BYTES)
    inputs.write_model(model, inputs.dense(layers))
    title = f"generated, {layers * _LAYER_BYTES / 1e9:.0f} GB"
    yield [title, f"{memory / 1e9:.0f} GB of memory", *_to_limits(model, "cold", 3, False)]
    for folder in model, model.with_name("out"):
        shutil.rmtree(folder)


def _to_limits(model: Path, cache: str, rounds: int, with_copy: bool) -> list[str]:
    out = model.with_name("out")
    commands = {
        OURS: rivals.ours(model, out),
        BUFFERED: rivals.bare_io(model, out),
        DIRECT: rivals.bare_io(model, out, DIRECT if cache == "warm" else "all-direct"),
    } | ({COPY: rivals.copy(model, out)} if with_copy else {})
    timers = {name: partial(seconds_from, cache, model, c, out) for name, c in commands.items()}
    times = in_turns(timers, rounds, warm_up=0)
    ours, way = times[OURS], min(BUFFERED, DIRECT, key=lambda way: median(times[way]))
    to_copy = ratio(ours, times[COPY]) if with_copy else ""
    return [
        f"{median(ours):.1f}",
        f"{median(times[way]):.1f}, {way}",
        ratio(ours, times[way]),
        to_copy,
    ]


def _peers(settings: Settings) -> None:
    (title, key), *_ = REAL.items()
    model, out = folders = settings.scratch / "model", settings.scratch / "out"
    shutil.copytree(inputs.real_model(key), model)
    commands = {OURS: rivals.ours(*folders), "usual script": rivals.usual_script(*folders)}
    if settings.peer_python:
        commands["llm-compressor"] = rivals.llm_compressor(*folders, settings.peer_python)
    timers = {name: partial(seconds_from, "warm", model, c, out) for name, c in commands.items()}
    times = in_turns(timers, 3, warm_up=0)
    rows = ([name, f"{median(times[name]):.1f}", ratio(times[name], times[OURS])] for name in times)
    settings.table("peers", ["tool", "s", "over ours"], rows)
    if settings.page:
        bars = {title: {name: median(each) for name, each in times.items()}}
        write_chart(settings.page.with_suffix(".svg"), bars)


def seconds_from(cache: str, source: Path, command: Command, out: Path) -> float:
    """Time a command with its source in a `warm` or a `cold` page cache."""
    for path in source.iterdir():
        (load if cache == "warm" else evict)(path)
    return seconds_to_disk(command, out)


def load(path: Path) -> None:
    with path.open("rb") as file:
        while file.read(1 << 22):
            pass


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _start_up(settings: Settings) -> None:
    libraries = "numpy, typer, yaml, jinja2, tokenizers, safetensors"
    cases = {
        "`--help`": (["--help"], "typer.rich_utils"),
        "`plan` of SmolLM2-135M": (["plan", inputs.real_model()], libraries),
    }
    rows = []
    for title, (words, imported) in cases.items():
        one_thread = "import os; os.environ['OPENBLAS_NUM_THREADS'] = '1'"  # as we start
        starts = {
            OURS: [*FP8CONVERT, *words],
            "imports": [sys.executable, "-c", f"{one_thread}; import {imported}"],
        }
        times = in_turns(
            {n: partial(seconds, partial(run_command, c)) for n, c in starts.items()}, 11
        )
        rows.append([title, f"{median(times[OURS]):.2f}", ratio(*times.values())])
    settings.table("start-up", ["command", "s", "over importing its libraries"], rows)
