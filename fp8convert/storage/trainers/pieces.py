"""A tensor as boxes of values in files, and the check that the boxes fill it exactly."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from fp8convert.errors import BrokenCheckpoint
from fp8convert.messages import some
from fp8convert.storage.files import Files
from fp8convert.storage.tensors import DTYPE_BITS

Shape = tuple[int, ...]
Key = tuple[str, ...]  # the keys that lead to a tensor in nested state dicts
# The entries of a save that are not read: None, or if one may hold weights, why it cannot be read.
Unread = dict[Key, str | None]
_MAX_CELLS = 1 << 22
_SAMPLES, _REMOTE_SAMPLES = 8, 1  # of a replica; on the Hub, each is a request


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

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPE_BITS[self.dtype] // 8


def check_present(files: Files, names: Iterable[str]) -> None:
    if missing := [name for name in names if name not in files.sizes]:
        raise BrokenCheckpoint(
            f"{files.label()} lacks {some(missing)}. Copy the files of every rank, from every "
            "node, into that folder."
        )


def misfit(files: Files, key: Key, fault: str) -> BrokenCheckpoint:
    return BrokenCheckpoint(
        f"{'.'.join(key)} in {files.label()} cannot be put together: its pieces {fault}. Copy the "
        "files of every rank of one save into one folder, or save it again."
    )


def join(files: Files, key: Key, dtype: str, shape: Shape, pieces: Iterable[Piece]) -> Pieced:
    """Drop empty pieces, and check the rest. Of replicas, the first is kept if all equal it."""
    copies = defaultdict[tuple[Shape, Shape], list[Piece]](list)
    for piece in (piece for piece in pieces if piece.size):
        if piece.dtype != dtype:
            raise misfit(files, key, f"are {dtype} and {piece.dtype}")
        copies[piece.start, piece.shape].append(piece)
    boxes = tuple(sorted(copies))
    if fault := _fault_of(shape, boxes):
        raise misfit(files, key, fault)
    for first, *others in copies.values():
        sample = _sample(files, first) if others else None
        for piece in others:
            if piece.strides == first.strides and _sample(files, piece) != sample:
                raise BrokenCheckpoint(
                    f"The ranks disagree about {'.'.join(key)}: {files.label(first.file)} and "
                    f"{piece.file} should hold the same values of it, and do not. Copy the files "
                    "of every rank of one save into one folder. If they are of one save, its "
                    "replicas drifted apart in training."
                )
    return Pieced(dtype, shape, tuple(copies[box][0] for box in boxes))


def _sample(files: Files, piece: Piece) -> bytes:
    span = reach(piece.shape, piece.strides) * piece.itemsize
    count = _REMOTE_SAMPLES if files.remote_bytes([piece.file]) else _SAMPLES
    with closing(files.open(piece.file)) as reader:
        return reader.sample(count, span, piece.offset)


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
