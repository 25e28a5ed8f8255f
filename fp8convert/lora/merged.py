"""A base model's files, in which each read of a tensor that the adapter changes is merged.

A merged tensor of the same size keeps its place in its shard. Any other gets one past the end.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from enum import Enum, auto
from math import prod
from threading import Event
from typing import NamedTuple

import numpy as np

from fp8convert.lora.factors import FactorCache
from fp8convert.lora.matching import PlacedLora, TrainedRows, Updates
from fp8convert.model.weights import Parameter, Weight, WeightData
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype, Floats
from fp8convert.quant.merge import Factors, dora_scales, merge, round_into, sums_of_squares
from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.overlay import Overlay, Routes
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.recode import checked_floats

# Routes to the adapter. No source has such names, since they are hidden.
WEIGHTS, SETTINGS = ".adapter", ".adapter_config"
_PIECE = 1 << 19  # weights that are read and merged at once, so that they stay in the cache
_PACKED_STEP = 32  # columns; a tile of FP4 codes must begin and end on a byte


class Term(Enum):
    """What a reader gives of base + update. Only `measure_survival` asks for less than both."""

    MERGED = auto()
    BASE = auto()
    UPDATE = auto()


class Merged(NamedTuple):
    tensor: Tensor  # as it is read
    source: Parameter  # its values before the update: the base's, or a whole one of the adapter's
    updates: Updates
    tokens: TrainedRows | None = None
    turned: bool = False  # its matrices are the transposes of the source's

    @property
    def sides(self) -> tuple[int, int]:
        shape, update = self.tensor.shape, self.updates.get(None)
        if update and update.is_of_one_matrix:
            return shape[0], prod(shape[1:])
        rows, cols = (1, 1, *shape)[-2:]
        return rows, cols

    @property
    def is_replaced(self) -> bool:
        return self.source.tensor.file == WEIGHTS

    @property
    def in_place(self) -> bool:
        return self.source.tensor == self.tensor


class _Tile(NamedTuple):
    merged: Merged
    matrix: int  # in a stack
    row: int
    col: int
    rows: int
    cols: int

    @property
    def update(self) -> PlacedLora | None:
        return self.merged.updates.get(None) or self.merged.updates.get(self.matrix)


class MergedFiles(Overlay):
    def __init__(
        self,
        base: Files,
        routes: Routes,
        configured: tuple[Files, str],
        merged: Mapping[str, Sequence[Merged]],
    ) -> None:
        """`merged` is by shard, in the order of their offsets."""
        super().__init__(base, routes, configured, ())
        self.merged, self.adapter = merged, routes[WEIGHTS][0]
        self.sizes = {name: size for name, size in self.sizes.items() if name[0] != "."}
        self.factors = FactorCache(self.adapter)
        self._starts = {
            name: [entry.tensor.offset for entry in entries] for name, entries in merged.items()
        }
        self._needs = {
            name: {
                SETTINGS,
                WEIGHTS,
                *(part.file for entry in entries for part in entry.source.parts),
            }
            for name, entries in merged.items()
        }

    def _with_needs(self, names: Collection[str]) -> list[str]:
        return sorted({needed for name in names for needed in (name, *self._needs.get(name, ()))})

    def _by_member(self, names: Collection[str]) -> Iterator[tuple[Files, list[str]]]:
        return super()._by_member(self._with_needs(names))

    def fingerprint(self, name: str) -> str:
        return "; ".join(map(super().fingerprint, self._with_needs([name])))

    def identity(self, name: str) -> str:
        return "; ".join(filter(None, map(super().identity, self._with_needs([name]))))

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        if name not in self.merged:
            return super().open(name, spans, stop)
        return MergingReader(self, name, spans, stop)

    def open_stored(self, name: str, spans: Sequence[Span], stop: Event | None) -> Reader:
        return super().open(name, spans, stop)

    def split(self, name: str, start: int, end: int) -> Iterator[tuple[int, int, Merged | None]]:
        """Cut a range of a shard into those of merged tensors and those between them."""
        entries, index = self.merged[name], max(bisect_right(self._starts[name], start) - 1, 0)
        while start < end:
            tensor = entries[index].tensor if index < len(entries) else None
            if not tensor or start < tensor.offset:
                stop = min(end, tensor.offset) if tensor else end
                yield start, stop, None
            else:
                stop, index = max(min(end, tensor.offset + tensor.size), start), index + 1
                if stop > start:
                    yield start, stop, entries[index - 1]
            start = stop


class MergingReader(Reader):
    """For one thread. Reads must begin and end between two values."""

    def __init__(
        self,
        files: MergedFiles,
        name: str,
        spans: Sequence[Span] = (),
        stop: Event | None = None,
        term: Term = Term.MERGED,
    ) -> None:
        self._files, self._name, self._spans, self._stop = files, name, spans, stop
        self._term, self._readers = term, dict[str, Reader]()
        self._factors: tuple[Merged, int, Factors] | None = None  # the last that were used
        self._weights: tuple[Merged, list[Weight]] | None = None

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for start, end, merged in self._files.split(self._name, offset, offset + len(buffer)):
            if not merged:
                self._reader(self._name).read_into(buffer[start - offset : end - offset], start)
                continue
            dtype, at = Dtype[merged.tensor.dtype], start - offset
            for tile in _tiles(merged, start, end):
                values: Bits = np.ndarray((tile.rows, tile.cols), dtype.bits, buffer, at)
                self._fill(values, dtype, tile)
                at += values.nbytes

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _fill(self, values: Bits, dtype: Dtype, tile: _Tile) -> None:
        update = None if self._term is Term.BASE else tile.update
        if update and update.lora.magnitude:
            floats = self._with_dora(tile, dtype, update, update.lora.magnitude)
            if self._term is Term.UPDATE:
                floats -= self._floats(tile, dtype)
            round_into(floats, values, dtype)
            return
        if self._term is Term.UPDATE:
            values[:], weights = 0, values
        else:
            weights = self._before_update(tile, dtype, values)
        if update:
            merge(weights, values, dtype, self._factors_of(tile, update), (tile.row, tile.col))
        elif weights is not values:
            round_into(weights.view(np.float32), values, dtype)

    def _before_update(self, tile: _Tile, dtype: Dtype, into: Bits | None = None) -> Bits:
        """Return the weights in `dtype`, and then in `into` if it is given, or else in fp32."""
        source = tile.merged.source
        if source.scheme:
            weights = self._dequantized(tile)
        elif (stored := Dtype[source.tensor.dtype]) is dtype:
            weights = self._read(_stored(tile), into)
        else:
            weights = stored.widen(self._read(_stored(tile))).view(np.uint32)
        if tokens := tile.merged.tokens:
            self._put_tokens(tokens, tile, weights, dtype)
        return weights

    def _put_tokens(self, tokens: TrainedRows, tile: _Tile, weights: Bits, dtype: Dtype) -> None:
        rows = range(tile.row, tile.row + tile.rows)
        places = {row - tile.row: place for place, row in enumerate(tokens.indices) if row in rows}
        if places:
            trained = self._files.factors.floats(tokens.rows, list(places.values()))
            trained = np.ascontiguousarray(trained[:, tile.col : tile.col + tile.cols])
            rounded = np.empty(trained.shape, weights.dtype)
            round_into(trained, rounded, Dtype.F32 if weights.itemsize == 4 else dtype)
            weights[list(places)] = rounded

    def _factors_of(self, tile: _Tile, update: PlacedLora) -> Factors:
        merged = tile.merged
        if not self._factors or self._factors[0] is not merged or self._factors[1] != tile.matrix:
            factors = self._files.factors.of(update, tile.matrix, merged.sides[0])
            self._factors = merged, tile.matrix, factors
        return self._factors[2]

    def _floats(self, tile: _Tile, dtype: Dtype, update: PlacedLora | None = None) -> Floats:
        """Return the weights in fp32, with the update added if one is given."""
        weights = self._before_update(tile, dtype)
        floats = (Dtype.F32 if weights.itemsize == 4 else dtype).widen(weights)
        if update:
            bits = floats.view(np.uint32)
            merge(bits, bits, Dtype.F32, self._factors_of(tile, update), (tile.row, tile.col))
        return floats

    def _with_dora(
        self, tile: _Tile, dtype: Dtype, update: PlacedLora, magnitude: Tensor
    ) -> Floats:
        """Each norm is summed in the same way, whichever tile needs it."""
        cols = slice(tile.col, tile.col + tile.cols)
        magnitudes = self._files.factors.floats(magnitude)
        if update.transposed:
            scales = self._column_scales(tile, dtype, update, magnitudes)
            return self._floats(tile, dtype, update) * scales[:, cols]
        sums = self._floats(tile._replace(col=0, cols=tile.merged.sides[1]), dtype, update)
        magnitudes = magnitudes[:, tile.row : tile.row + tile.rows]
        return sums[:, cols] * dora_scales(magnitudes, sums_of_squares(sums, 1))

    def _column_scales(
        self, tile: _Tile, dtype: Dtype, update: PlacedLora, magnitudes: Floats
    ) -> Floats:
        merged, known = tile.merged, self._files.factors.column_scales
        key, size = (merged.tensor.name, tile.matrix), prod(merged.sides) * dtype.bits.itemsize
        start = merged.tensor.offset + tile.matrix * size
        with self._files.factors.column_lock:
            if key not in known:
                span, squares = (start, start + size), np.zeros(magnitudes.shape)
                with closing(MergingReader(self._files, self._name, [span], self._stop)) as reader:
                    for strip in _tiles(merged, *span):
                        squares += sums_of_squares(reader._floats(strip, dtype, update), 0)
                known[key] = dora_scales(magnitudes, squares)
            return known[key]

    def _dequantized(self, tile: _Tile) -> Bits:
        pieces = []
        for weight, cols in self._codes(tile):
            data = WeightData(weight, *map(self._read, weight.parts))
            pieces.append(checked_floats(data, Dtype.F32, open_cpu())[:, cols])
        floats = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return np.ascontiguousarray(floats.T if _is_flipped(tile.merged) else floats)

    def _codes(self, tile: _Tile) -> Iterator[tuple[Weight, slice]]:
        """Yield the source's tiles as [out, in], one for each slab, with the columns wanted."""
        merged, matrix, row, col, rows, cols = tile
        if not self._weights or self._weights[0] is not merged:
            self._weights = merged, list(merged.source.weights())
        weights = self._weights[1]
        if _is_flipped(merged):
            row, col, rows, cols = col, row, cols, rows
        for weight in weights if len(merged.tensor.shape) == 2 else [weights[matrix]]:
            height, width = weight.values.shape
            step = _PACKED_STEP if weight.values.packed else 1
            left, right = col - col % step, min(col + cols + -(col + cols) % step, width)
            if (top := max(row, 0)) < (bottom := min(row + rows, height)):
                wanted = slice(col - left, col - left + cols)
                yield weight.tile(top, left, bottom - top, right - left), wanted
            row -= height

    def _read(self, matrix: Matrix, into: Bits | None = None) -> Bits:
        into = np.empty(matrix.array_shape, f"u{matrix.itemsize}") if into is None else into
        matrix.read(self._reader(matrix.file), into)
        return into

    def _reader(self, file: str) -> Reader:
        if file not in self._readers:
            remote = self._files.remote_bytes([file])  # only those need to know what will be read
            spans = [span for name, span in self._reads() if name == file] if remote else []
            self._readers[file] = self._files.open_stored(file, spans, self._stop)
        return self._readers[file]

    def _reads(self) -> Iterator[tuple[str, Span]]:
        for span in self._spans:
            for start, end, merged in self._files.split(self._name, *span):
                if not merged or merged.in_place:
                    yield self._name, (start, end)
                    continue
                for tile in _tiles(merged, start, end):
                    codes = self._codes(tile) if merged.source.scheme else ()
                    parts = [part for weight, _ in codes for part in weight.parts]
                    yield from ((part.file, part.span) for part in parts or [_stored(tile)])


def _is_flipped(merged: Merged) -> bool:
    return merged.turned or bool(merged.source.fused and merged.source.fused.in_out)


def _stored(tile: _Tile) -> Matrix:
    source, (rows, cols) = tile.merged.source.tensor, tile.merged.sides
    stack = source._replace(shape=(prod(source.shape[:-2]), rows, cols))
    return Matrix.of(stack, tile.matrix).tile(*tile[2:])


def _tiles(merged: Merged, start: int, end: int) -> Iterator[_Tile]:
    """Cut a range of a tensor's bytes into whole rows of one matrix, and parts of one row."""
    (rows, cols), itemsize = merged.sides, Dtype[merged.tensor.dtype].bits.itemsize
    at, last = ((offset - merged.tensor.offset) // itemsize for offset in (start, end))
    while at < last:
        (matrix, row), col = divmod(at // cols, rows), at % cols
        if col or last - at < cols:
            tile = _Tile(merged, matrix, row, col, 1, min(cols - col, last - at))
        else:
            count = min(rows - row, (last - at) // cols, max(_PIECE // cols // 4, 1) * 4)
            tile = _Tile(merged, matrix, row, 0, count, cols)
        yield tile
        at += tile.rows * tile.cols
