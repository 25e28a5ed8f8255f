"""Read tensors that lie in pieces, as if they followed each other in one file."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from threading import Event
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.trainers.checksums import CheckedReader, Checksums
from fp8convert.storage.trainers.pieces import Member, Pieced, Shape, dense_strides, is_dense, reach

_OPEN_FILES = 8  # for each thread, however many ranks there were
_MOST_AT_ONCE = 1 << 20  # bytes that are read aside, to be copied to their places
_WORTH_A_READ = 1 << 14  # fewer bytes than this cost less to read through than to skip


class Extent(NamedTuple):
    """Bytes of a shard: a run of one file, or else a whole tensor that has to be gathered."""

    start: int
    end: int
    file: str = ""
    offset: int = 0
    member: Member | None = None
    tensor: Pieced | None = None


def extents_of(tensor: Pieced, start: int) -> list[Extent]:
    strides, runs, at = dense_strides(tensor.shape), [], start
    for piece in tensor.pieces:
        if not (is_dense(piece.shape, piece.strides) and is_dense(piece.shape, strides)):
            return [Extent(start, start + tensor.size, tensor=tensor)]
        runs.append(Extent(at, at := at + piece.size, piece.file, piece.offset, piece.member))
    return runs


class PiecesReader(Reader):
    """A reader for one thread."""

    def __init__(
        self,
        files: Files,
        extents: Sequence[Extent],
        checksums: Checksums,
        spans: Sequence[Span],
        stop: Event | None,
    ) -> None:
        self._files, self._extents, self._stop = files, extents, stop
        self._checksums = checksums
        self._readers: dict[str, Reader] = {}
        self._spans = defaultdict[str, list[Span]](list)
        for extent, start, end in (found for span in spans for found in self._within(*span)):
            shift = extent.offset - extent.start
            self._spans[extent.file].append((start + shift, end + shift))

    def _within(self, start: int, end: int) -> Iterator[tuple[Extent, int, int]]:
        index = bisect_right(self._extents, start, key=lambda extent: extent.end)
        while start < end:
            extent, index = self._extents[index], index + 1
            yield extent, start, (start := min(end, extent.end))

    def _reader(self, name: str, member: Member | None) -> Reader:
        if name not in self._readers:
            if len(self._readers) == _OPEN_FILES:
                self._readers.pop(next(iter(self._readers))).close()
            self._readers[name] = self._files.open(name, self._spans.pop(name, ()), self._stop)
        if not member:
            return self._readers[name]
        return CheckedReader(self._readers[name], self._files.label(name), member, self._checksums)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for extent, start, end in self._within(offset, offset + len(buffer)):
            part, at = buffer[start - offset : end - offset], start - extent.start
            if extent.tensor:
                self._gather(extent.tensor, part, at)
            else:
                self._reader(extent.file, extent.member).read_into(part, extent.offset + at)

    def _gather(self, tensor: Pieced, buffer: memoryview, offset: int) -> None:
        itemsize = tensor.pieces[0].itemsize
        if offset % itemsize or len(buffer) % itemsize:
            skip = offset % itemsize
            whole = memoryview(bytearray(-(-(skip + len(buffer)) // itemsize) * itemsize))
            self._gather(tensor, whole, offset - skip)
            buffer[:] = whole[skip : skip + len(buffer)]
            return
        items, first = np.frombuffer(buffer, f"u{itemsize}"), offset // itemsize
        for start, shape in _boxes(tensor.shape, first, first + len(items)):
            box, items = items[: prod(shape)].reshape(shape), items[prod(shape) :]
            for piece in tensor.pieces:
                low = np.maximum(start, piece.start)
                high = np.minimum(np.add(start, shape), np.add(piece.start, piece.shape))
                if (low < high).all():
                    at = piece.offset + int(np.dot(low - piece.start, piece.strides)) * itemsize
                    part = box[tuple(map(slice, low - start, high - start))]
                    _fill(part, self._reader(piece.file, piece.member), at, piece.strides)

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()


def _boxes(shape: Shape, first: int, end: int) -> Iterator[tuple[Shape, Shape]]:
    """Split a range of a tensor's items into the fewest boxes, each as its start and shape."""
    strides = dense_strides(shape)
    while first < end:
        start = tuple(first // step % n for n, step in zip(shape, strides, strict=True))
        axis = next(i for i, step in enumerate(strides) if not first % step and step <= end - first)
        count = min(shape[axis] - start[axis], (end - first) // strides[axis])
        yield start, (*[1] * axis, count, *shape[axis + 1 :])
        first += count * strides[axis]


def _fill(part: NDArray[Any], reader: Reader, offset: int, strides: Shape) -> None:
    """Read a strided box. Halve it while it spans too many bytes, or mostly those of others."""
    size = reach(part.shape, strides) * part.itemsize
    if size <= min(_MOST_AT_ONCE, max(_WORTH_A_READ, 4 * part.nbytes)):
        steps = [step * part.itemsize for step in strides]
        part[...] = np.ndarray(part.shape, part.dtype, reader.read(size, offset), strides=steps)
        return
    axis = max((i for i, n in enumerate(part.shape) if n > 1), key=strides.__getitem__)
    half, before = part.shape[axis] // 2, (slice(None),) * axis
    _fill(part[(*before, slice(half))], reader, offset, strides)
    offset += half * strides[axis] * part.itemsize
    _fill(part[(*before, slice(half, None))], reader, offset, strides)
