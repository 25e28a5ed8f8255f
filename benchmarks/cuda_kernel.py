"""The CUDA kernel against a device-to-device copy that moves as many bytes, Triton and
`torch.compile`; and a strip's way to the card and back against the PCIe link alone.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch

from benchmarks.measure import Settings, Times, in_turns, ratio, seconds
from fp8convert.quant import reference
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.blocks import CHANNEL, MX, PORTABLE, Block
from fp8convert.quant.devices import open_cuda
from fp8convert.quant.gpu import Gpu
from fp8convert.quant.recipes import RECIPES
from fp8convert.quant.reference import TORCH_DTYPES
from fp8convert.sizes import MIB

Step = Callable[[int], object]  # queues the work on one of several inputs

SHAPES = ((2048, 7168), (7168, 18432), (32768, 16384))
STRIPS = ((256, 7168), (2048, 7168))  # what `convert` sends at once, and a whole weight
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
    columns = ["recipe", "weights", "Triton / ours", "torch.compile / ours"]
    rows = (_against_compilers(recipe, shape) for recipe in ("ue8m0", "float") for shape in SHAPES)
    settings.table("cuda rivals", columns, rows if compilers_have_fp8() else [])
    settings.table("pcie", ["weights", "link, GB/s", "link / ours"], map(_against_link, STRIPS))


def compilers_have_fp8() -> bool:
    """Triton, through which `torch.compile` goes too, has no e4m3 before sm_89."""
    return bool(find_spec("triton")) and torch.cuda.get_device_capability() >= (8, 9)


def _row(dtype: Dtype, block: Block, recipe: str, software_cast: bool) -> Iterator[str]:
    kernel = Kernel(dtype, block, RECIPES[recipe].arithmetic)
    yield f"{dtype.name}, {block}, {recipe}{', software cast' * software_cast}"
    rates = []
    with closing(Gpu(software_cast=software_cast)) as gpu, gpu:
        for shape in SHAPES:
            arrays, ours = _prepare(gpu, kernel, shape)
            count, moved = len(arrays[0]), sum(array.nbytes for array in arrays)
            times = _in_turns({"ours": ours, "copy": copy_of(moved // count, count)}, count)
            yield ratio(times["copy"], times["ours"])
            rates.append(f"{moved / median(times['copy']) / 1e12:.1f}")
    yield ", ".join(rates)


def _against_compilers(recipe: str, shape: tuple[int, int]) -> list[str]:
    """Triton gets its best number of warps."""
    from benchmarks import triton_kernel

    arithmetic = RECIPES[recipe].arithmetic
    torch.compiler.reset()
    compiled = torch.compile(partial(reference.quantize, block=PORTABLE, recipe=arithmetic))
    with closing(Gpu()) as gpu, gpu:
        arrays, ours = _prepare(gpu, Kernel(Dtype.BF16, PORTABLE, arithmetic), shape)

        def triton(warps: int, i: int) -> None:
            triton_kernel.quantize(*(a[i] for a in arrays), arithmetic.has_powers_of_two, warps)

        tritons = {f"{warps} warps": partial(triton, warps) for warps in triton_kernel.WARPS}
        steps = {"ours": ours, "compiled": lambda i: compiled(arrays[0][i]), **tritons}
        times = _in_turns(steps, len(arrays[0]))
        ours(0)
        right = arrays[1][0].clone()
        arrays[1][0].zero_()
        triton(triton_kernel.WARPS[0], 0)
    # Its division is not exact, so a few codes may differ.
    assert (arrays[1][0] != right).float().mean() < 0.01, "the Triton kernel gives other codes"
    best = min((times[name] for name in tritons), key=median)
    ratios = (ratio(theirs, times["ours"]) for theirs in (best, times["compiled"]))
    return [f"`{recipe}`", f"{shape[0]}x{shape[1]}", *ratios]


def _against_link(shape: tuple[int, int]) -> list[str]:
    """Weights go in and codes come out, from and to pinned memory, on one thread."""
    kernel = Kernel(Dtype.BF16, PORTABLE, RECIPES["ue8m0"].arithmetic)
    weights = torch.randn(shape, dtype=torch.bfloat16).view(torch.uint16).pin_memory()
    codes = torch.empty(shape, dtype=torch.uint8).pin_memory()
    scales = torch.empty(PORTABLE.grid(*shape), dtype=torch.uint32).pin_memory()
    weights_there, codes_there = weights.cuda(), codes.cuda()

    def link() -> None:
        weights_there.copy_(weights, non_blocking=True)
        codes.copy_(codes_there)

    with closing(open_cuda([kernel])[0]) as backend:
        ours = partial(backend.run, kernel, weights.numpy(), codes.numpy(), scales.numpy())
        times = in_turns({"link": partial(seconds, link), "ours": partial(seconds, ours)}, 101)
    rate = (weights.nbytes + codes.nbytes) / median(times["link"]) / 1e9
    return [f"{shape[0]}x{shape[1]}", f"{rate:.0f}", ratio(times["link"], times["ours"])]


def _prepare(gpu: Gpu, kernel: Kernel, shape: tuple[int, int]) -> tuple[list[torch.Tensor], Step]:
    """Weights, codes and scales, 2 GB in all so that none stays in the L2 cache, and our step."""
    count, launch = max(10**9 // (shape[0] * shape[1]), 2), gpu.load(kernel)
    weights = torch.randn(count, *shape, dtype=TORCH_DTYPES[kernel.dtype], device="cuda") * 0.02
    codes = torch.empty_like(weights, dtype=torch.uint8)
    scales = codes.new_empty(count, *kernel.block.grid(*shape), kernel.scale_bits.itemsize)

    def quantize(i: int) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        launch([weights[i].data_ptr()], codes[i].data_ptr(), scales[i].data_ptr(), shape, stream)

    return [weights, codes, scales], quantize


def _in_turns(steps: Mapping[str, Step], count: int) -> Times:
    return in_turns({name: partial(gpu_seconds, step, count) for name, step in steps.items()}, 15)


def copy_of(moved: int, count: int) -> Step:
    """A copy of n bytes moves 2n. It is fastest on whole MiB, so the odd bytes are spared it."""
    shape = 2, count, moved // 2 // MIB * MIB
    source, target = torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return lambda i: target[i].copy_(source[i])


def gpu_seconds(step: Step, count: int) -> float:
    # The card spins for 50 ms while the steps are queued, so Python's time stays out of the
    # figures. A CUDA graph would do that too, but runs some copies a third slower.
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(100_000_000)
    start.record()
    for i in range(count):
        step(i)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
