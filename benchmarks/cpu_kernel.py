"""Each version of the CPU kernel against `memcpy` of the same weights, on one core."""

import ctypes
from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np

from benchmarks.inputs import gaussian
from benchmarks.measure import Settings, in_turns, print_table, ratio, seconds
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.cpu import CpuBackend, runnable_versions
from fp8convert.quant.recipes import RECIPES, Block

BLOCK = Block(128, 128)
STRIPS = ((128, 4096), (128, 7168))  # what `convert` gives the kernel: just read, so in cache
TENSORS = ((32768, 7168), (16384, 16384))  # from memory


def run(settings: Settings) -> None:
    columns = ["weights", "recipe", "memcpy, GB/s", *runnable_versions()]
    cases = [(shape, "ue8m0", False) for shape in STRIPS + TENSORS]
    cases += [(STRIPS[1], "ue8m0", True), (STRIPS[1], "float", False), (TENSORS[0], "float", False)]
    rows = (list(_row(*case)) for case in cases)
    print_table("CPU kernel: input bytes a second, as a ratio to memcpy", columns, rows)


def _row(shape: tuple[int, int], recipe: str, outliers: bool) -> Iterator[str]:
    backends = {version: CpuBackend(version) for version in runnable_versions()}
    allocate = backends["portable"].allocate
    count = shape[0] * shape[1]
    weights = allocate(2 * count).view(np.uint16).reshape(shape)
    weights[:] = np.resize(gaussian(), shape)
    if outliers:
        weights[::128, ::128] = 0x4080  # 4.0: 1 code in 100 is subnormal, the worst for the branch
    copy, codes = allocate(2 * count), allocate(count).reshape(shape)
    scales = np.empty(BLOCK.grid(*shape), np.float32)
    kernel = Kernel(Dtype.BF16, BLOCK, RECIPES[recipe])

    calls = {"memcpy": partial(ctypes.memmove, copy.ctypes.data, weights.ctypes.data, 2 * count)}
    for version, backend in backends.items():
        calls[version] = partial(backend.quantize_into, kernel, weights, codes, scales)
    repeats = max(200_000_000 // count, 1)
    times = in_turns(
        {n: partial(seconds, lambda f=f: [f() for _ in range(repeats)]) for n, f in calls.items()},
        rounds=11,
    )
    yield f"{shape[0]}x{shape[1]}{', outliers' * outliers}"
    yield recipe
    yield f"{2 * count * repeats / median(times['memcpy']) / 1e9:.1f}"
    yield from (ratio(times["memcpy"], times[version]) for version in backends)
