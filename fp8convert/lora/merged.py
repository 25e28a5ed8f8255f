"""A base model's files, in which each read of a tensor that the adapter changes is merged.

A merged tensor of the same size keeps its place in its shard. Any other gets one past the end.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from math import prod
from threading import Event
from typing import Literal, NamedTuple

import numpy as np

from fp8convert.lora.factors import FactorCache
from fp8convert.lora.matching import PlacedLora, TrainedRows, Updates
from fp8convert.model.weights import Parameter, Weight, WeightData
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype, Floats
from fp8convert.quant.merge import dora_scales, merge, round_into, sums_of_squares
from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.overlay import Overlay, Routes
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.recode import checked_floats

# Routes to the adapter. No source has such names, since they are hidden.
WEIGHTS, SETTINGS = ".adapter", ".adapter_config"
_PIECE = 1 << 19  # weights that are read and merged at once, so that they stay in the cache
_PACKED_STEP = 32  # columns; a tile of FP4 codes must begin and end on a byte
# What a reader gives of base + update. Only `measure_survival` asks for less than both.
Term = Literal["both", "base", "update"]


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
    def dtype(self) -> Dtype:
        return Dtype[self.tensor.dtype]


class _Tile(NamedTuple):
    merged: Merged
    matrix: int  # in a stack
    row: int
    col: int
    rows: int
    cols: int

    @property
    def columns(self) -> slice:
        return slice(self.col, self.col + self.cols)

    @property
    def update(self) -> PlacedLora | None:
        return self.merged.updates.get(None) or self.merged.updates.get(self.matrix)


class MergedFiles(Overlay):
    def __init__(self, base: Files, routes: Routes, tokenizer: Files, merged: list[Merged]) -> None:
        super().__init__(base, routes, (tokenizer, ""), ())
        self.merged, self.adapter = merged, routes[WEIGHTS][0]
        self.sizes = {name: size for name, size in self.sizes.items() if name[0] != "."}
        self.factors = FactorCache(self.adapter)
        self._by_shard, self._needs = dict[str, list[Merged]](), dict[str, set[str]]()
        for entry in sorted(merged, key=lambda entry: entry.tensor.offset):
            self._by_shard.setdefault(entry.tensor.file, []).append(entry)
            needs = self._needs.setdefault(entry.tensor.file, {SETTINGS, WEIGHTS})
            needs.update(part.file for part in entry.source.parts)

    def _with_needs(self, names: Collection[str]) -> list[str]:
        return sorted({needed for name in names for needed in (name, *self._needs.get(name, ()))})

    def _by_member(self, names: Collection[str]) -> Iterator[tuple[Files, list[str]]]:
        return super()._by_member(self._with_needs(names))

    def fingerprint(self, name: str) -> str:
        return "; ".join(map(super().fingerprint, self._with_needs([name])))

    def identity(self, name: str) -> str:
        return "; ".join(filter(None, map(super().identity, self._with_needs([name]))))

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        if name not in self._by_shard:
            return super().open(name, spans, stop)
        return MergingReader(self, name, spans, stop)

    def split(self, name: str, start: int, end: int) -> Iterator[tuple[int, int, Merged | None]]:
        """Cut a range of a shard into those of merged tensors and those between them."""
        entries = self._by_shard[name]
        first = bisect_right(entries, start, key=lambda e: e.tensor.offset + e.tensor.size)
        for entry in entries[first : bisect_left(entries, end, key=lambda e: e.tensor.offset)]:
            offset = entry.tensor.offset
            if start < offset:
                yield start, offset, None
            stop = min(end, offset + entry.tensor.size)
            yield max(start, offset), stop, entry
            start = stop
        if start < end:
            yield start, end, None


class MergingReader(Reader):
    """For one thread. Reads must begin and end between two values."""

    def __init__(
        self,
        files: MergedFiles,
        name: str,
        spans: Sequence[Span] = (),
        stop: Event | None = None,
        term: Term = "both",
    ) -> None:
        self._files, self._name, self._spans, self._stop = files, name, spans, stop
        self._term, self._readers = term, dict[str, Reader]()
        self._factors = lru_cache(1)(files.factors.of)  # which other threads cannot displace
        self._weights = lru_cache(1)(lambda source: list(source.weights()))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for start, end, merged in self._files.split(self._name, offset, offset + len(buffer)):
            if not merged:
                self._reader(self._name).read_into(buffer[start - offset : end - offset], start)
                continue
            at = start - offset
            for tile in _tiles(merged, start, end):
                values: Bits = np.ndarray((tile.rows, tile.cols), merged.dtype.bits, buffer, at)
                self._fill(values, tile)
                at += values.nbytes

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _fill(self, values: Bits, tile: _Tile) -> None:
        update, dtype = None if self._term == "base" else tile.update, tile.merged.dtype
        if update and update.lora.magnitude:
            floats = self._with_dora(tile, update.transposed, update.lora.magnitude)
            if self._term == "update":
                floats -= self._floats(tile)
            round_into(floats, values, dtype)
            return
        if self._term == "update":
            values[:], weights = 0, values
        else:
            weights = self._before_update(tile, values)
        if update:
            self._merge(weights, values, dtype, tile)
        elif weights is not values:
            round_into(weights.view(np.float32), values, dtype)

    def _before_update(self, tile: _Tile, into: Bits | None = None) -> Bits:
        """Return the weights in their merged dtype, then in `into` if it is given, or in fp32."""
        source, dtype = tile.merged.source, Dtype.F32
        if source.scheme:
            weights = self._dequantized(tile)
        elif (stored := Dtype[source.tensor.dtype]) is tile.merged.dtype:
            weights, dtype = self._read(_stored(tile), into), stored
        else:
            weights = stored.widen(self._read(_stored(tile))).view(np.uint32)
        if tokens := tile.merged.tokens:
            for place, index in enumerate(tokens.indices):
                if 0 <= (row := index - tile.row) < tile.rows:
                    trained = self._files.factors.row(tokens.rows, place)
                    round_into(trained[:, tile.columns], weights[row : row + 1], dtype)
        return weights

    def _merge(self, weights: Bits, into: Bits, dtype: Dtype, tile: _Tile) -> None:
        factors = self._factors(tile.update, tile.matrix, tile.merged.sides[0])
        merge(weights, into, dtype, factors, (tile.row, tile.col))

    def _floats(self, tile: _Tile, updated: bool = False) -> Floats:
        weights = self._before_update(tile)
        floats = (Dtype.F32 if weights.itemsize == 4 else tile.merged.dtype).widen(weights)
        if updated:
            self._merge(floats.view(np.uint32), floats.view(np.uint32), Dtype.F32, tile)
        return floats

    def _with_dora(self, tile: _Tile, by_columns: bool, magnitude: Tensor) -> Floats:
        """Each norm is summed in the same way, whichever tile needs it."""
        magnitudes = self._files.factors.row(magnitude, 0)
        if by_columns:
            scales = self._column_scales(tile, magnitudes)
            return self._floats(tile, updated=True) * scales[:, tile.columns]
        sums = self._floats(tile._replace(col=0, cols=tile.merged.sides[1]), updated=True)
        magnitudes = magnitudes[:, tile.row : tile.row + tile.rows]
        return sums[:, tile.columns] * dora_scales(magnitudes, sums_of_squares(sums, 1))

    def _column_scales(self, tile: _Tile, magnitudes: Floats) -> Floats:
        merged, known = tile.merged, self._files.factors.column_scales
        key, squares = (merged.tensor.name, tile.matrix), np.zeros(magnitudes.shape)
        with self._files.factors.column_lock:
            if key not in known:
                span = Matrix.of(merged.tensor._replace(shape=merged.sides), tile.matrix).span
                with closing(MergingReader(self._files, self._name, [span], self._stop)) as reader:
                    for strip in _tiles(merged, *span):
                        squares += sums_of_squares(reader._floats(strip, updated=True), 0)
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
        weights = self._weights(merged.source)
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
            self._readers[file] = Overlay.open(self._files, file, spans, self._stop)  # as stored
        return self._readers[file]

    def _reads(self) -> Iterator[tuple[str, Span]]:
        for span in self._spans:
            for start, end, merged in self._files.split(self._name, *span):
                if not merged or merged.source.tensor == merged.tensor:
                    yield self._name, (start, end)
                    continue
                for tile in _tiles(merged, start, end):
                    codes = self._codes(tile) if merged.source.scheme else ()
                    parts = [part for weight, _ in codes for part in weight.parts]
                    yield from ((part.file, part.span) for part in parts or [_stored(tile)])


def _is_flipped(merged: Merged) -> bool:
    return merged.turned or bool(merged.source.fused and merged.source.fused.in_out)


def _stored(tile: _Tile) -> Matrix:
    source = tile.merged.source.tensor._replace(shape=tile.merged.sides)
    return Matrix.of(source, tile.matrix).tile(*tile[2:])


def _tiles(merged: Merged, start: int, end: int) -> Iterator[_Tile]:
    """Cut a range of a tensor's bytes into whole rows of one matrix, and parts of one row."""
    (rows, cols), itemsize = merged.sides, merged.dtype.bits.itemsize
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
