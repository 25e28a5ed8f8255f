"""The CUDA kernel against a device-to-device copy that moves as many bytes."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from benchmarks.measure import Settings, in_turns, ratio
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.blocks import CHANNEL, MX, PORTABLE, Block
from fp8convert.quant.gpu import Gpu
from fp8convert.quant.recipes import RECIPES
from fp8convert.quant.reference import TORCH_DTYPES
from fp8convert.sizes import MIB

SHAPES = ((2048, 7168), (7168, 18432), (32768, 16384))
_FORMULAS = {recipe.arithmetic.formula: name for name, recipe in reversed(RECIPES.items())}
CASES = (
    *(
        (Dtype.BF16, MX if name.endswith("-mx") else PORTABLE, name, False)
        for name in RECIPES
        if name in _FORMULAS.values()
    ),
    *((Dtype.BF16, block, "ue8m0", False) for block in (Block(64, 64), Block(1, 128), CHANNEL)),
    *((dtype, PORTABLE, "ue8m0", False) for dtype in (Dtype.F16, Dtype.F32)),
    (Dtype.BF16, PORTABLE, "ue8m0", True),
)


def run(settings: Settings) -> None:
    print(torch.cuda.get_device_name())
    columns = ["kernel", *(f"{rows}x{cols}" for rows, cols in SHAPES), "copy, TB/s"]
    settings.table("cuda kernel", columns, (list(_row(*case)) for case in CASES))


def _row(dtype: Dtype, block: Block, recipe: str, software_cast: bool) -> Iterator[str]:
    kernel = Kernel(dtype, block, RECIPES[recipe].arithmetic)
    yield f"{dtype.name}, {block}, {recipe}{', software cast' * software_cast}"
    gpu, rates = Gpu(software_cast=software_cast), []
    with gpu:
        for shape in SHAPES:
            times, moved = _measure(gpu, kernel, shape)
            yield ratio(times["copy"], times["kernel"])
            rates.append(f"{moved / median(times['copy']) / 1e12:.1f}")
    yield ", ".join(rates)
    gpu.close()


def _measure(gpu: Gpu, kernel: Kernel, shape: tuple[int, int]) -> tuple[dict, int]:
    # Several tensors in turn, 2 GB in all, so that none is still in the L2 cache.
    count, launch = max(10**9 // (shape[0] * shape[1]), 2), gpu.load(kernel)
    weights = torch.randn(count, *shape, dtype=TORCH_DTYPES[kernel.dtype], device="cuda") * 0.02
    codes = torch.empty_like(weights, dtype=torch.uint8)
    scales = codes.new_empty(count, *kernel.block.grid(*shape), kernel.scale_bits.itemsize)
    moved = weights.nbytes + codes.nbytes + scales.nbytes

    def quantize(i: int) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        launch([weights[i].data_ptr()], codes[i].data_ptr(), scales[i].data_ptr(), shape, stream)

    steps = {"kernel": quantize, "copy": copy_of(moved // count, count)}
    return in_turns({n: partial(gpu_seconds, step, count) for n, step in steps.items()}, 15), moved


def copy_of(moved: int, count: int) -> Callable[[int], object]:
    """A copy of n bytes moves 2n. It is fastest on whole MiB, so the odd bytes are spared it."""
    shape = 2, count, moved // 2 // MIB * MIB
    source, target = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return lambda i: target[i].copy_(source[i])


def gpu_seconds(step: Callable[[int], object], count: int) -> float:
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
