"""The CUDA kernel against a device-to-device copy that moves as many bytes."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from benchmarks.measure import Settings, in_turns, print_table, ratio
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.gpu import Gpu
from fp8convert.quant.recipes import RECIPES, Block
from fp8convert.quant.reference import TORCH_DTYPES
from fp8convert.sizes import MIB

SHAPES = ((2048, 7168), (7168, 18432), (32768, 16384))
CASES = (
    (Dtype.BF16, 128, "ue8m0", False),
    (Dtype.BF16, 128, "float", False),
    (Dtype.BF16, 64, "ue8m0", False),
    (Dtype.BF16, 32, "ue8m0", False),
    (Dtype.F16, 128, "ue8m0", False),
    (Dtype.F32, 128, "ue8m0", False),
    (Dtype.BF16, 128, "ue8m0", True),
)


def run(settings: Settings) -> None:
    title = f"CUDA kernel on {torch.cuda.get_device_name()}: bytes moved a second, ratio to a copy"
    columns = ["kernel", *(f"{rows}x{cols}" for rows, cols in SHAPES), "copy, TB/s"]
    print_table(title, columns, (list(_row(*case)) for case in CASES))


def _row(dtype: Dtype, side: int, recipe: str, software_cast: bool) -> Iterator[str]:
    kernel = Kernel(dtype, Block(side, side), RECIPES[recipe])
    yield f"{dtype.name}, {kernel.block}, {recipe}{', software cast' * software_cast}"
    gpu, rates = Gpu(software_cast=software_cast), []
    with gpu:
        gpu.load(kernel)
        for shape in SHAPES:
            times, moved = _measure(gpu, kernel, shape)
            yield ratio(times["copy"], times["kernel"])
            rates.append(f"{moved / median(times['copy']) / 1e12:.1f}")
    yield ", ".join(rates)
    gpu.close()


def _measure(gpu: Gpu, kernel: Kernel, shape: tuple[int, int]) -> tuple[dict, int]:
    # Several tensors in turn, 2 GB in all, so that none is still in the L2 cache.
    count = max(10**9 // (shape[0] * shape[1]), 2)
    weights = torch.randn(count, *shape, dtype=TORCH_DTYPES[kernel.dtype], device="cuda") * 0.02
    codes = torch.empty_like(weights, dtype=torch.uint8)
    scales = torch.empty(count, *kernel.block.grid(*shape), device="cuda")
    moved = weights.nbytes + codes.nbytes + scales.nbytes
    # A copy of n bytes moves 2n. It is fastest on whole MiB, so the odd bytes are spared it.
    piece = moved // count // 2 // MIB * MIB
    source, target = torch.randint(256, (2, count, piece), dtype=torch.uint8, device="cuda")

    def quantize(i: int) -> None:
        pointers = weights[i].data_ptr(), codes[i].data_ptr(), scales[i].data_ptr()
        gpu.launch(kernel, pointers, shape, torch.cuda.current_stream().cuda_stream)

    steps = {"kernel": quantize, "copy": lambda i: target[i].copy_(source[i])}
    return in_turns({n: partial(_seconds, step, count) for n, step in steps.items()}, 15), moved


def _seconds(step: Callable[[int], object], count: int) -> float:
    # The card spins while the steps are queued, so Python's time stays out of the figures. A CUDA
    # graph would do that too, but it runs some copies a third slower, which flatters the kernel.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(20_000_000)
    start.record()
    for i in range(count):
        step(i)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
