"""Read tensors that lie in pieces, as if they followed each other in one file."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from threading import Event
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.trainers.checksums import Checksums
from fp8convert.storage.trainers.pieces import Piece, Pieced, Shape, dense_strides, is_dense, reach

_OPEN_FILES = 8  # for each thread, however many ranks there were
_MOST_AT_ONCE = 1 << 20  # bytes that are read aside, to be copied to their places
_WORTH_A_READ = 1 << 14  # fewer bytes than this cost less to read through than to skip


class Extent(NamedTuple):
    """Bytes of a shard."""

    start: int
    end: int
    source: Piece | Pieced  # a run of one file, or a whole tensor that has to be gathered


def extents_of(tensor: Pieced, start: int) -> list[Extent]:
    strides, runs, at = dense_strides(tensor.shape), [], start
    for piece in tensor.pieces:
        if not (is_dense(piece.shape, piece.strides) and is_dense(piece.shape, strides)):
            return [Extent(start, start + tensor.size, tensor)]
        runs.append(Extent(at, at := at + piece.size, piece))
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
        for source, at, size in (found for span in spans for found in self._within(*span)):
            if isinstance(source, Piece):
                self._spans[source.file].append((source.offset + at, source.offset + at + size))

    def _within(self, start: int, end: int) -> Iterator[tuple[Piece | Pieced, int, int]]:
        """Yield the sources of a range of the shard, each with an offset into it and a size."""
        index = bisect_right(self._extents, start, key=lambda extent: extent.end)
        while start < end:
            extent, index = self._extents[index], index + 1
            yield extent.source, start - extent.start, min(end, extent.end) - start
            start = extent.end

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for source, at, size in self._within(offset, offset + len(buffer)):
            part, buffer = buffer[:size], buffer[size:]
            if isinstance(source, Piece):
                self._read(source, part, at)
            else:
                self._gather(source, np.frombuffer(part, np.uint8), at)

    def _read(self, piece: Piece, buffer: memoryview, offset: int) -> None:
        name, at = piece.file, piece.offset + offset
        if name not in self._readers:
            if len(self._readers) == _OPEN_FILES:
                self._readers.pop(next(iter(self._readers))).close()
            self._readers[name] = self._files.open(name, self._spans.pop(name, ()), self._stop)
        (reader := self._readers[name]).read_into(buffer, at)
        if piece.member:
            self._checksums.check(reader, self._files.label(name), piece.member, buffer, at)

    def _gather(self, tensor: Pieced, out: NDArray[np.uint8], offset: int) -> None:
        """An item's bytes count as a last dimension, so a range may start inside an item."""
        itemsize = tensor.pieces[0].itemsize
        for start, shape in _boxes((*tensor.shape, itemsize), offset, offset + len(out)):
            box, out = out[: prod(shape)].reshape(shape), out[prod(shape) :]
            for piece in tensor.pieces:
                corner = (*piece.start, 0)
                low = np.maximum(start, corner)
                high = np.minimum(np.add(start, shape), np.add(corner, (*piece.shape, itemsize)))
                if (low < high).all():
                    strides = (*(step * itemsize for step in piece.strides), 1)
                    part = box[tuple(map(slice, low - start, high - start))]
                    self._fill(part, piece, int(np.dot(low - corner, strides)), strides)

    def _fill(self, part: NDArray[np.uint8], piece: Piece, offset: int, strides: Shape) -> None:
        """Read a strided box. Halve it while it spans too many bytes, or mostly those of others."""
        size = reach(part.shape, strides)
        if size <= min(_MOST_AT_ONCE, max(_WORTH_A_READ, 4 * part.size)):
            self._read(piece, data := memoryview(bytearray(size)), offset)
            part[...] = np.ndarray(part.shape, np.uint8, data, strides=strides)
            return
        axis = max((i for i, n in enumerate(part.shape) if n > 1), key=strides.__getitem__)
        half, before = part.shape[axis] // 2, (slice(None),) * axis
        self._fill(part[(*before, slice(half))], piece, offset, strides)
        offset += half * strides[axis]
        self._fill(part[(*before, slice(half, None))], piece, offset, strides)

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
