"""Locate a matrix in a file: a whole tensor, one expert of a fused tensor, or a tile of either."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.storage.files import Files, Reader, Sink, Span
from fp8convert.storage.tensors import DTYPE_BITS, Tensor

_SLAB = 64  # rows transposed at a time, so that each cache line is fully used before its eviction


class Matrix(NamedTuple):
    file: str
    offset: int
    itemsize: int
    rows: int
    cols: int
    stride: int  # items from one stored row to the next
    transposed: bool = False  # its columns are the stored rows
    packed: bool = False  # two items share a byte, also in memory. It is then not transposed.

    @classmethod
    def of(cls, tensor: Tensor, index: int = 0) -> "Matrix":
        """Return matrix `index` of a tensor's last two dimensions. A 0-D or 1-D one is a column."""
        rows, cols = (*tensor.shape[-2:], 1, 1)[:2]
        bits = DTYPE_BITS[tensor.dtype]
        offset = tensor.offset + index * rows * cols * bits // 8
        return cls(tensor.file, offset, bits // 8 or 1, rows, cols, cols, False, bits == 4)

    @classmethod
    def flat(cls, tensor: Tensor) -> "Matrix":
        """Return a whole tensor as one row. Items smaller than a byte are read as bytes."""
        itemsize = max(DTYPE_BITS[tensor.dtype] // 8, 1)
        count = tensor.size // itemsize
        return cls(tensor.file, tensor.offset, itemsize, 1, count, count)

    @classmethod
    def column(cls, tensor: Tensor) -> "Matrix":
        """Return a whole tensor as one column, which can be cut into strips of rows."""
        file, offset, itemsize, _, count, *_ = cls.flat(tensor)
        return cls(file, offset, itemsize, count, 1, 1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    @property
    def array_shape(self) -> tuple[int, int]:
        return self.rows, self.cols >> self.packed

    @property
    def size(self) -> int:
        return self.rows * self.cols * self.itemsize >> self.packed

    @property
    def span(self) -> Span:
        _, offset, itemsize, rows, cols, stride, transposed, packed = self
        last = (cols - 1) * stride + rows - 1 if transposed else (rows - 1) * stride + cols - 1
        return offset, offset + (last * itemsize >> packed) + itemsize

    def transpose(self) -> "Matrix":
        return self._replace(rows=self.cols, cols=self.rows, transposed=not self.transposed)

    def offset_of(self, row: int, col: int) -> int:
        items = col * self.stride + row if self.transposed else row * self.stride + col
        return self.offset + (items * self.itemsize >> self.packed)

    def tile(self, row: int, col: int, rows: int, cols: int) -> "Matrix":
        offset = self.offset_of(row, col)
        return Matrix(self.file, offset, self.itemsize, rows, cols, *self[5:])

    def read(self, reader: Reader, into: NDArray[Any]) -> None:
        if self.stride == self.cols and not self.transposed:
            reader.read_into(into.data.cast("B"), self.offset)
            return
        stored = np.empty((self.cols, self.rows), into.dtype) if self.transposed else into
        for run, offset in self._runs(stored):
            reader.read_into(run, offset)
        if self.transposed:
            _transpose(stored, into)

    def write(self, sink: Sink, values: NDArray[Any]) -> None:
        if self.stride == self.cols and not self.transposed:
            sink.write(values.data.cast("B"), self.offset)
            return
        stored = np.empty((self.cols, self.rows), values.dtype) if self.transposed else values
        if self.transposed:
            _transpose(values, stored)
        for run, offset in self._runs(stored):
            sink.write(run, offset)

    def _runs(self, stored: NDArray[Any]) -> Iterator[tuple[memoryview, int]]:
        """Yield each piece that is contiguous in the file, with its offset."""
        data, width = stored.data.cast("B"), stored.shape[1] * self.itemsize
        if stored.shape[1] == (stride := self.stride >> self.packed):
            yield data, self.offset
            return
        for row in range(len(stored)):
            yield data[row * width :][:width], self.offset + row * stride * self.itemsize


def read_matrix(files: Files, matrix: Matrix) -> NDArray[Any]:
    """Read a small matrix's raw bits as unsigned integers."""
    bits = np.empty(matrix.array_shape, f"u{matrix.itemsize}")
    if bits.size:
        with closing(files.open(matrix.file, [matrix.span])) as reader:
            matrix.read(reader, bits)
    return bits


def _transpose(source: NDArray[Any], target: NDArray[Any]) -> None:
    for row in range(0, len(source), _SLAB):
        target[:, row : row + _SLAB] = source[row : row + _SLAB].T
