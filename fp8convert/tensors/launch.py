"""Runs a kernel on torch tensors, where they are: on CPU threads, or on a GPU's current stream."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.blocks import CHANNEL, TENSOR, WHOLE
from fp8convert.quant.devices import NO_BINDINGS, open_cpu

if TYPE_CHECKING:
    from fp8convert.quant.gpu import Gpu

_WEIGHTS_FOR_A_THREAD = 1 << 21
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}


def run(
    kernel: Kernel, inputs: Sequence[torch.Tensor], outputs: torch.Tensor, scales: torch.Tensor
) -> None:
    """`inputs` have one shape, [..., rows, cols]. `outputs` and `scales` hold theirs in order."""
    if not outputs.numel():
        if not kernel.inverse and scales.numel():  # a whole side of length 0 still has its scale
            scales.copy_(torch.ones(scales.shape))
        return
    inputs = [tensor.contiguous() for tensor in inputs]
    *_, rows, cols = inputs[0].shape
    stacked = inputs[0].numel() // (rows * cols)
    if kernel.block.rows != WHOLE and rows % kernel.block.rows == 0:  # no block spans two matrices
        rows, stacked = rows * stacked, 1
    if kernel.block == TENSOR and not kernel.inverse:
        matrices = [tensor.view(stacked, -1) for tensor in inputs]
        amax = torch.cat([torch.linalg.vector_norm(m, torch.inf, dim=1) for m in matrices]).float()
        of_rows = scales.new_empty((len(amax), rows))
        by_rows = Kernel(kernel.dtype, CHANNEL, kernel.arithmetic)
        _run(by_rows, inputs, (stacked, rows, cols), outputs, of_rows, amax)
        scales.view(-1).copy_(of_rows[:, 0])
    else:
        _run(kernel, inputs, (stacked, rows, cols), outputs, scales, None)


def _run(*arguments: Any) -> None:
    (on_gpu if arguments[3].is_cuda else on_cpu)(*arguments)


def on_cpu(
    kernel: Kernel,
    inputs: Sequence[torch.Tensor],
    shape: tuple[int, int, int],
    outputs: torch.Tensor,
    scales: torch.Tensor,
    amax: torch.Tensor | None,
) -> None:
    (_, rows, cols), block = shape, kernel.block
    sources = [matrix for tensor in inputs for matrix in _bits(tensor).reshape(shape)]
    targets, grids = (
        _bits(outputs).reshape(-1, rows, cols),
        _bits(scales).reshape(-1, *block.grid(rows, cols)),
    )
    unit = rows if block.rows == WHOLE else block.rows
    step = -(-_WEIGHTS_FOR_A_THREAD // (unit * cols))  # in rows of blocks

    def piece(place: tuple[int, int]) -> None:
        index, down = place
        source, target = (
            matrix[down * unit :][: step * unit] for matrix in (sources[index], targets[index])
        )
        weights, codes = (target, source) if kernel.inverse else (source, target)
        _cpu().run(
            kernel,
            weights,
            codes,
            grids[index][down:][:step],
            None if amax is None else float(amax[index]),
        )

    pieces = [
        (index, down) for index in range(len(sources)) for down in range(0, len(grids[0]), step)
    ]
    threads = min(torch.get_num_threads(), outputs.numel() // _WEIGHTS_FOR_A_THREAD)
    if threads < 2:
        list(map(piece, pieces))
        return
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(piece, pieces))


def on_gpu(
    kernel: Kernel,
    inputs: Sequence[torch.Tensor],
    shape: tuple[int, int, int],
    outputs: torch.Tensor,
    scales: torch.Tensor,
    amax: torch.Tensor | None,
) -> None:
    """Nothing here copies to the host or waits for the GPU, so a CUDA graph can capture it."""
    stacked, rows, cols = shape
    size = rows * cols * inputs[0].element_size()
    addresses = [tensor.data_ptr() + index * size for tensor in inputs for index in range(stacked)]
    gpu, stream = gpu_and_stream(outputs.device)
    results = outputs, scales, *([] if amax is None else [amax])
    with gpu:
        launch = gpu.load(kernel, many=len(addresses) > 1)
        for first in range(0, len(addresses), launch.most):
            to, to_scales, *given = (
                t.data_ptr() + t.nbytes // len(addresses) * first for t in results
            )
            launch(
                addresses[first : first + launch.most], to, to_scales, (rows, cols), stream, *given
            )


def gpu_and_stream(device: torch.device) -> tuple["Gpu", int]:
    return _gpu(device.index), torch.cuda.current_stream(device).cuda_stream


@cache
def _gpu(index: int) -> "Gpu":
    try:
        from fp8convert.quant.gpu import Gpu
    except ImportError as error:
        raise Fp8ConvertError(NO_BINDINGS) from error
    return Gpu(index)


@cache
def _cpu() -> Backend:
    return open_cpu()


def _bits(tensor: torch.Tensor) -> Any:
    return tensor.view(_UNSIGNED[tensor.element_size()]).numpy()
