"""Run a kernel on torch tensors on their own device: CPU threads, or a GPU's current stream."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.devices import NO_BINDINGS, open_cpu
from fp8convert.quant.schemes import WHOLE

if TYPE_CHECKING:
    from fp8convert.quant.cuda import Gpu

_WEIGHTS_FOR_A_THREAD = 1 << 21
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


class KernelCall(NamedTuple):
    """A kernel and its operands: any number of matrices of one shape."""

    kernel: Kernel
    inputs: Sequence[torch.Tensor]  # each with `stacked` matrices
    stacked: int
    shape: tuple[int, int]
    outputs: torch.Tensor
    scales: torch.Tensor
    given: torch.Tensor | None = None  # of each matrix: its amax, or its global scale


def run(
    kernel: Kernel,
    inputs: Sequence[torch.Tensor],
    outputs: torch.Tensor,
    scales: torch.Tensor,
    global_scales: torch.Tensor | None = None,
) -> None:
    """Run on `inputs` of one shape, [..., rows, cols], filling in the results in that order."""
    if not outputs.numel():
        if not kernel.inverse and scales.numel():  # an empty row or tensor still has a scale
            scales.copy_(torch.ones_like(scales, dtype=torch.float32))
        return
    inputs = [tensor.contiguous() for tensor in inputs]
    *_, rows, cols = inputs[0].shape
    stacked = inputs[0].numel() // (rows * cols)
    cols <<= kernel.inverse and kernel.element.packed
    # Matrices can be joined if no block spans two, and each has no scale of its own.
    if kernel.block.rows != WHOLE and rows % kernel.block.rows == 0 and global_scales is None:
        rows, stacked = rows * stacked, 1
    launch = on_gpu if outputs.is_cuda else on_cpu
    call = KernelCall(
        kernel.runnable, inputs, stacked, (rows, cols), outputs, scales, global_scales
    )
    if call.kernel is kernel:
        launch(call)
        return
    matrices = [tensor.view(stacked, -1) for tensor in inputs]
    amax = torch.cat([torch.linalg.vector_norm(m, torch.inf, dim=1) for m in matrices]).float()
    of_rows = scales.new_empty((len(amax), rows))
    launch(call._replace(scales=of_rows, given=amax))
    scales.view(-1).copy_(of_rows[:, 0])


def on_cpu(call: KernelCall) -> None:
    kernel, inputs, stacked, (rows, cols), outputs, scales, numbers = call
    sources = [matrix for tensor in inputs for matrix in bits_of(tensor).reshape(stacked, rows, -1)]
    targets = bits_of(outputs).reshape(len(sources), rows, -1)
    grids = bits_of(scales).reshape(-1, *kernel.block.grid(rows, cols))
    unit = rows if kernel.block.rows == WHOLE else kernel.block.rows
    step = -(-_WEIGHTS_FOR_A_THREAD // (unit * cols))  # in rows of blocks

    def run_piece(place: tuple[int, int]) -> None:
        index, down = place
        band = slice(down * unit, (down + step) * unit)
        source, target = sources[index][band], targets[index][band]
        weights, codes = (target, source) if kernel.inverse else (source, target)
        given = None if numbers is None else float(numbers[index])
        _cpu().run(kernel, weights, codes, grids[index][down : down + step], given)

    pieces = product(range(len(sources)), range(0, len(grids[0]), step))
    threads = min(torch.get_num_threads(), outputs.numel() // _WEIGHTS_FOR_A_THREAD)
    if threads < 2:
        list(map(run_piece, pieces))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(run_piece, pieces))


def on_gpu(call: KernelCall) -> None:
    """Launch without copying to the host or synchronizing, so a CUDA graph can capture it."""
    kernel, inputs, stacked, shape, outputs, scales, numbers = call
    size = inputs[0].nbytes // stacked
    addresses = [tensor.data_ptr() + index * size for tensor in inputs for index in range(stacked)]
    gpu, stream = gpu_and_stream(outputs.device)

    def address_in(tensor: torch.Tensor | None, matrix: int) -> int:
        return 0 if tensor is None else tensor.data_ptr() + tensor.nbytes // len(addresses) * matrix

    with gpu:
        launch = gpu.load(kernel, many=len(addresses) > 1)
        for first in range(0, len(addresses), launch.most):
            to, to_scales, given = (
                address_in(tensor, first) for tensor in (outputs, scales, numbers)
            )
            launch(addresses[first : first + launch.most], to, to_scales, shape, stream, given)


def gpu_and_stream(device: torch.device) -> tuple["Gpu", int]:
    return _gpu(device.index), torch.cuda.current_stream(device).cuda_stream


@cache
def _gpu(index: int) -> "Gpu":
    try:
        from fp8convert.quant.cuda import Gpu
    except ImportError as error:
        raise Fp8ConvertError(NO_BINDINGS) from error
    return Gpu(index)


@cache
def _cpu() -> Backend:
    return open_cpu()


def bits_of(tensor: torch.Tensor) -> Any:
    return tensor.view(_UNSIGNED[tensor.element_size()]).numpy()
