"""One strip's way through one thread: read, kernel, write."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fp8convert.checkpoint.header import Tensor
from fp8convert.checkpoint.reader import Reader
from fp8convert.checkpoint.writer import Sink
from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Bits, Dtype
from fp8convert.run.strips import ALIGNMENT, BlockStrip, CopyStrip, Strip


class Worker:
    def __init__(self, backend: Backend, buffer_bytes: int) -> None:
        self._backend = backend
        self._buffer = backend.allocate(buffer_bytes)
        # Weights in which this worker met a scale above the recipe's least.
        self.alive: set[str] = set()

    def run(self, strip: Strip, reader: Reader, sink: Sink) -> None:
        if isinstance(strip, CopyStrip):
            self._copy(strip, reader, sink)
        else:
            self._quantize(strip, reader, sink)

    def _copy(self, strip: CopyStrip, reader: Reader, sink: Sink) -> None:
        tensor, data = strip.job.tensor, self._buffer[: strip.size]
        reader.read_into(data.data, tensor.offset + strip.start)
        if strip.job.must_be_finite and tensor.dtype in Dtype.__members__:
            bits = data.view(Dtype[tensor.dtype].bits)
            _check_finite(tensor, bits[None], first=strip.start // bits.itemsize)
        sink.write(data.data, strip.job.to + strip.start)

    def _quantize(self, strip: BlockStrip, reader: Reader, sink: Sink) -> None:
        job, shape = strip.job, (strip.rows, strip.cols)
        kernel, width = job.kernel, job.tensor.shape[1]
        weights, codes, scales = self._arrays(
            (shape, kernel.dtype.bits), (shape, np.uint8), (kernel.block.grid(*shape), np.float32)
        )
        first = strip.row * width + strip.col
        for piece, offset in _pieces(weights, first, width):
            reader.read_into(piece, job.tensor.offset + offset)

        self._backend.quantize_into(kernel, weights, codes, scales)
        largest = scales.max()
        if np.isnan(largest):
            _check_finite(job.tensor, weights, first)
        if largest > kernel.recipe.least_scale:
            self.alive.add(job.tensor.name)

        for piece, offset in _pieces(codes, first, width):
            sink.write(piece, job.codes_to + offset)
        down, across = kernel.block.grid(strip.row, strip.col)
        scales_width = kernel.block.grid(*job.tensor.shape)[1]
        for piece, offset in _pieces(scales, down * scales_width + across, scales_width):
            sink.write(piece, job.scales_to + offset)

    def _arrays(self, *kinds: tuple[tuple[int, int], DTypeLike]) -> Iterator[NDArray[Any]]:
        start = 0
        for shape, dtype in kinds:
            array: NDArray[Any] = np.ndarray(shape, dtype, self._buffer, start)
            yield array
            start += -(-array.nbytes // ALIGNMENT) * ALIGNMENT


def _pieces(tile: NDArray[Any], first: int, width: int) -> Iterator[tuple[memoryview, int]]:
    """A tile's contiguous runs in a matrix of `width`, each with its byte offset in that matrix."""
    runs = tile.reshape(1, -1) if tile.shape[1] == width else tile
    for number, run in enumerate(runs):
        yield run.data.cast("B"), (first + number * width) * tile.itemsize


def _check_finite(tensor: Tensor, tile: Bits, first: int) -> None:
    """`tile` starts at the tensor's element `first`, and has rows of the tensor or just one run."""
    dtype = Dtype[tensor.dtype]
    # As signed integers the positive values are on top, and as unsigned ones the negative values.
    signed = tile.view(f"i{tile.itemsize}")
    if signed.max() < dtype.infinity and tile.max() < dtype.sign + dtype.infinity:
        return
    magnitudes = tile & (dtype.sign - 1)
    row, col = np.unravel_index((magnitudes >= dtype.infinity).argmax(), tile.shape)
    position = np.unravel_index(first + row * prod(tensor.shape[1:]) + col, tensor.shape)
    kind = "infinity" if magnitudes[row, col] == dtype.infinity else "NaN"
    raise Fp8ConvertError(
        f"{tensor.name} has {kind} at {[int(i) for i in position]}, so the source model is broken. "
        "Convert a checkpoint from before the training diverged, or save this one again."
    )
