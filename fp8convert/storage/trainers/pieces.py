"""A tensor as boxes of values in files, and the check that the boxes fill it exactly."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from fp8convert.errors import BrokenCheckpoint
from fp8convert.storage.tensors import DTYPE_BITS

Shape = tuple[int, ...]
Key = tuple[str, ...]  # the keys that lead to a tensor in nested state dicts
# The entries of a save that are not read: None, or if one may hold weights, why it cannot be read.
Unread = dict[Key, str | None]
_MAX_DIMENSIONS = 16
_MAX_CELLS = 1 << 22


def shape_of(numbers: Any) -> Shape:
    """Validate a shape, strides or a position."""
    is_short = isinstance(numbers, tuple | list) and len(numbers) <= _MAX_DIMENSIONS
    if not (is_short and all(type(n) is int and 0 <= n < 1 << 48 for n in numbers)):
        raise ValueError("a tensor has no valid shape")
    return tuple(numbers)


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape) -> Shape:
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def reach(shape: Shape, strides: Shape) -> int:
    """Return the count of items from a box's first to its last."""
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def is_dense(shape: Shape, strides: Shape) -> bool:
    """Return whether a box's items follow each other in row-major order."""
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(n == 1 or step == dense for n, step, dense in axes)


class Member(NamedTuple):
    """A storage in a zip archive."""

    start: int
    end: int
    crc: int | None  # None if it has not been read yet


class Piece(NamedTuple):
    file: str
    offset: int
    dtype: str
    shape: Shape
    strides: Shape  # in the file, in items
    start: Shape  # its place in the whole tensor
    member: Member | None = None  # that holds it
    is_parameter: bool = False  # it was saved as an nn.Parameter

    @property
    def itemsize(self) -> int:
        return DTYPE_BITS[self.dtype] // 8

    @property
    def size(self) -> int:
        return prod(self.shape) * self.itemsize


class Pieced(NamedTuple):
    dtype: str
    shape: Shape
    pieces: tuple[Piece, ...]

    @classmethod
    def whole(cls, piece: Piece) -> "Pieced":
        return cls(piece.dtype, piece.shape, (piece,) if piece.size else ())

    @classmethod
    def of(cls, dtype: str, shape: Shape, pieces: Iterable[Piece], label: str) -> "Pieced":
        """Drop empty pieces and replicas, and check the rest."""
        boxes: dict[tuple[Shape, Shape], Piece] = {}
        fault = None
        for piece in pieces:
            if piece.size:
                boxes.setdefault((piece.start, piece.shape), piece)
                fault = fault if piece.dtype == dtype else f"are {dtype} and {piece.dtype}"
        order = tuple(sorted(boxes))
        if fault := fault or _fault_of(shape, order):
            raise BrokenCheckpoint(
                f"{label} cannot be put together: its pieces {fault}. Copy the files of every "
                "rank of one save into one folder, or save it again."
            )
        return cls(dtype, shape, tuple(boxes[box] for box in order))

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPE_BITS[self.dtype] // 8


@lru_cache(maxsize=256)  # every layer is split in the same way
def _fault_of(shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> str | None:
    """Cut the tensor at every edge of a box, and count the boxes that hold each cell."""
    if any(not len(start) == len(size) == len(shape) for start, size in boxes):
        return f"do not have {len(shape)} dimensions"
    cuts = [
        sorted({0, n, *(start[axis] + end for start, size in boxes for end in (0, size[axis]))})
        for axis, n in enumerate(shape)
    ]
    if any(edges[-1] > n for edges, n in zip(cuts, shape, strict=True)):
        return f"reach outside {list(shape)}"
    if prod(len(edges) - 1 for edges in cuts) > _MAX_CELLS:
        return "lie on no grid"
    counts = np.zeros([len(edges) - 1 for edges in cuts], np.int32)
    cells = [{cut: i for i, cut in enumerate(edges)} for edges in cuts]
    for start, size in boxes:
        axes = zip(cells, start, size, strict=True)
        counts[tuple(slice(cell[at], cell[at + n]) for cell, at, n in axes)] += 1
    for wrong, text in (counts > 1, "overlap"), (counts == 0, "leave a hole"):
        if wrong.any():
            return f"{text} at {[c[i] for c, i in zip(cuts, np.argwhere(wrong)[0], strict=True)]}"
    return None
