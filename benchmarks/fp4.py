"""FP4 on the CPU: the kernel against `memcpy`, and the whole command against llm-compressor."""

import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import numpy as np

from benchmarks import inputs, rivals
from benchmarks.commands import REAL, seconds_from
from benchmarks.cpu_kernel import STRIPS, TENSOR, allocate, memcpy_of, times_of, weights_of
from benchmarks.measure import Command, Settings, in_turns, peak_mib, ratio
from fp8convert.quant.cpu import CpuBackend, runnable_versions
from fp8convert.quant.dtypes import Bits


def run(settings: Settings) -> None:
    shapes = STRIPS[1], TENSOR
    columns = ["recipe", *(f"{v}, {r}x{c}" for v in runnable_versions() for r, c in shapes)]
    weights = list(map(weights_of, shapes))
    rows = ([f"`{name}`", *_against_memcpy(name, weights)] for name in inputs.FP4_RECIPES)
    settings.table("fp4 kernel", columns, rows)
    weights.clear()
    columns = ["input", "scheme", "ours, s", "ours / cp and sync", "llm-compressor / ours"]
    settings.table("fp4 command", [*columns, "peak MiB"], _commands(settings))


def _call(version: str, weights: Bits, recipe: str) -> Callable[[], None]:
    kernel, global_scale = inputs.fp4_kernel(recipe)
    codes = allocate(weights.size // 2).reshape(len(weights), -1)
    scales = np.empty(kernel.block.grid(*weights.shape), kernel.scale_bits)
    return partial(CpuBackend(version).run, kernel, weights, codes, scales, global_scale)


def _against_memcpy(recipe: str, all_weights: list[Bits]) -> Iterator[str]:
    for version in runnable_versions():
        for weights in all_weights:
            calls = {"memcpy": memcpy_of(weights), "ours": _call(version, weights, recipe)}
            times = times_of(calls, max(10_000_000 // weights.size, 1), rounds=7)
            yield ratio(times["memcpy"], times["ours"])


def _commands(settings: Settings) -> Iterator[list[str]]:
    model, out = folders = settings.scratch / "model", settings.scratch / "out"

    def timed(command: Command) -> float:
        return seconds_from("warm", model, command, out)

    for title, key in REAL.items():
        shutil.copytree(inputs.real_model(key), model)
        os.sync()
        for scheme in "nvfp4", "mxfp4":
            commands = {"ours": rivals.ours_in(scheme, *folders), "copy": rivals.copy(*folders)}
            times = in_turns({n: partial(timed, c) for n, c in commands.items()}, settings.rounds)
            ours, against_peer = median(times["ours"]), ""
            if (python := settings.peer_python) and (key, scheme) == ("1.7b", "nvfp4"):  # minutes
                peer = rivals.llm_compressor(*folders, python, "NVFP4A16")
                against_peer = f"{timed(peer) / ours:.1f}"
            figures = f"{ours:.2f}", ratio(times["ours"], times["copy"]), against_peer
            yield [title, f"`{scheme}`", *figures, f"{peak_mib(commands['ours'], out):.0f}"]
        for folder in folders:
            shutil.rmtree(folder)
