"""The memory budget: the thread count, each thread's buffer, and the tiles that fit in it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple, Protocol

import numpy as np

from fp8convert.arguments import MIB, parse_size
from fp8convert.errors import Fp8ConvertError
from fp8convert.model.weights import Weight, WeightData, aligned_block
from fp8convert.quant.backend import Backend
from fp8convert.quant.dtypes import Bits
from fp8convert.quant.schemes import CHANNEL, Block
from fp8convert.storage.cgroups import core_limits
from fp8convert.storage.files import Reader, Sink
from fp8convert.storage.matrix import Matrix

ALIGNMENT = 64  # of each array in a buffer
DEFAULT_MEMORY = 128 * MIB
LEAST_MEMORY = 1_000_000  # holds the largest block, of fp32, with its codes
# A row of blocks that needs more is split by columns, which costs one read per row of weights.
_LARGEST_BUFFER = 32 * MIB
_REMOTE_THREADS = 8  # they wait for the network more than for a core
_LONGEST_REQUEST = 512 * MIB
_TINY_STRIP = 1 << 15  # bytes; its reads and kernels are over before another thread has woken


@dataclass(frozen=True)
class Limits:
    threads: int | None  # None lets the cores and the source decide
    memory: int  # for all threads' buffers together


@dataclass(frozen=True)
class Budget:
    threads: int
    buffer_bytes: int  # for each thread
    strip_bytes: int  # buffer bytes per strip, unless one row of blocks needs more
    stretch_bytes: int  # bytes read by the strips that a thread takes at once
    tiny_bytes: int = 0  # strips that read fewer bytes run on one thread at a time


def parse_limits(threads: int | None, max_memory: int | str | None) -> Limits:
    if threads is not None and threads < 1:
        raise Fp8ConvertError(f"--threads is {threads}. Give 1 or more.")
    memory = DEFAULT_MEMORY if max_memory is None else parse_size(max_memory)
    if memory < LEAST_MEMORY:
        raise Fp8ConvertError(f"--max-memory is {memory:,} bytes. Give 1MB or more, as in 256MiB.")
    return Limits(threads, memory)


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of cores that the process may use, capped by any container quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *core_limits(root)])


def make_budget(
    wanted: int, limits: Limits, preferred_strip: int, remote_bytes: int = 0, devices: int = 1
) -> Budget:
    """Choose threads and buffers. `wanted` is the buffer size that splits no job's rows. If memory
    is short, fewer threads with whole rows are faster than all threads with partial rows.
    """
    feeders = 2 * devices if devices > 1 else 1
    threads = limits.threads or max(usable_cores(), feeders, _REMOTE_THREADS if remote_bytes else 1)
    strip = min(preferred_strip, max(limits.memory // threads, LEAST_MEMORY))
    buffer = min(max(strip, wanted), _LARGEST_BUFFER, limits.memory)
    threads = min(threads, limits.memory // buffer)
    # Long requests, but several for each thread, so that all end at about the same time.
    stretch = min(max(remote_bytes // (2 * threads), 2 * strip), _LONGEST_REQUEST)
    return Budget(threads, buffer, strip, stretch, 0 if remote_bytes else _TINY_STRIP)


_MOST_ARRAYS = 12  # in one buffer


class Tile(NamedTuple):
    row: int
    col: int
    rows: int
    cols: int


@dataclass(frozen=True)
class Tiling:
    shape: tuple[int, int]
    block: Block
    weight_bytes: int  # buffer bytes per weight
    block_bytes: int = 4  # buffer bytes per block
    # When transposing, a thin tile would need one small read or write per column.
    transposing: bool = False

    @classmethod
    def of(cls, weights: Sequence[Weight], extra_bytes: int = 0) -> "Tiling":
        """Return the tiling for same-shape weights held together, using the last scheme given."""
        kinds = [(w.values[2:], w.scheme and w.scheme.block, w.offset) for w in weights]
        return cls._of_kinds(extra_bytes, *kinds)

    @classmethod
    @lru_cache(maxsize=1024)  # a model has many weights, and few shapes
    def _of_kinds(
        cls, extra_bytes: int, *kinds: tuple[Any, Block | None, tuple[int, int]]
    ) -> "Tiling":
        matrices = [Matrix("", 0, *layout) for layout, _, _ in kinds]
        stored = [(block, offset) for _, block, offset in kinds if block]
        block = stored[-1][0] if stored else CHANNEL
        grids = (aligned_block(*blocks, block.unit).grid(*block.unit) for blocks in stored)
        # A transposed matrix passes through a copy, for which the buffer leaves room.
        cost = extra_bytes + sum(m.itemsize * (1 + m.transposed) for m in matrices)
        transposing = any(matrix.transposed for matrix in matrices)
        return cls(matrices[0].shape, block, cost, 4 * sum(map(prod, grids)), transposing)

    def _bytes(self, rows: int, cols: int) -> int:
        down, across = self.block.unit.grid(rows, cols)
        return rows * cols * self.weight_bytes + down * across * self.block_bytes

    @cached_property
    def _whole(self) -> tuple[Tile, int]:
        """The whole matrix as one tile, and the buffer that it needs."""
        return Tile(0, 0, *self.shape), self._bytes(*self.shape) + _MOST_ARRAYS * ALIGNMENT

    @cached_property
    def buffer_wanted(self) -> int:
        rows, cols = self.shape
        rows = rows if self.transposing else min(rows, self.block.unit.rows)
        return self._bytes(rows, cols) + _MOST_ARRAYS * ALIGNMENT

    def tiles(self, budget: Budget, band: range | None = None) -> Iterator[Tile]:
        """Yield whole rows of blocks or, if the matrix is too wide, runs of blocks in one row.

        With a `band` of rows, cover only the blocks that it touches.
        """
        (rows, cols), (whole, size) = self.shape, self._whole
        if not rows * cols:
            return
        if size <= budget.strip_bytes and not band:
            yield whole
            return
        unit = self.block.unit
        room = budget.buffer_bytes - _MOST_ARRAYS * ALIGNMENT
        aim = room if self.transposing else min(budget.strip_bytes, room)
        unit_rows = min(unit.rows, rows)
        one_row = self._bytes(unit_rows, cols)
        height, width = unit.rows * max(aim // one_row, 1), cols
        if one_row > room:
            step = unit.cols * (1 + unit.cols % 2)  # packed codes come in pairs
            width = step * (room // self._bytes(unit_rows, step))
        if not width:
            raise Fp8ConvertError(f"Blocks of {unit} do not fit the buffers. Raise --max-memory.")
        start = band.start // unit.rows * unit.rows if band else 0
        rows = min(rows, -(-band.stop // unit.rows) * unit.rows) if band else rows
        for row in range(start, rows, height):
            for col in range(0, cols, width):
                yield Tile(row, col, min(height, rows - row), min(width, cols - col))


_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Workspace:
    readers: Mapping[str, Reader]
    sink: Sink

    def __init__(self, backend: Backend, buffer_bytes: int, stop: Event) -> None:
        self.backend, self.stop = backend, stop
        self._buffer = backend.allocate(buffer_bytes)
        self._used = 0

    def clear(self) -> None:
        self._used = 0

    def array(self, like: Matrix, itemsize: int = 0) -> Bits:
        """Return the next free part of the buffer as unsigned integers, valid until `clear`."""
        shape, dtype = (like.rows, like.cols >> like.packed), _UNSIGNED[itemsize or like.itemsize]
        array: Bits = np.ndarray(shape, dtype, self._buffer, self._used)
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return array

    def read(self, matrix: Matrix) -> Bits:
        bits = self.array(matrix)
        matrix.read(self.readers[matrix.file], bits)
        return bits

    def read_weight(self, weight: Weight) -> WeightData:
        if not weight.scales:
            return WeightData(weight, self.read(weight.values))
        return WeightData(weight, *map(self.read, weight.parts))


class Strip(Protocol):
    """A piece of a job that fits one buffer."""

    @property
    def reads(self) -> tuple[Matrix, ...]:
        """All that `run` reads, in that order."""

    @property
    def size(self) -> int:
        """Its share of the progress."""

    def run(self, work: Workspace) -> None: ...
