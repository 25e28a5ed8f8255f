"""A conversion's jobs, cut into strips. A thread reads a strip, recodes it and writes it."""

import math
from collections.abc import Iterable, Iterator
from shlex import quote
from typing import NamedTuple

from fp8convert.errors import BadSource
from fp8convert.model.weights import Weight, WeightData
from fp8convert.quant.measure import measurer, sample_error
from fp8convert.quant.schemes import WHOLE
from fp8convert.storage.matrix import Matrix
from fp8convert.stream.buffers import Budget, Strip, Tile, Tiling, Workspace
from fp8convert.stream.jobs import Job
from fp8convert.stream.outliers import find_outlier, may_have_outlier
from fp8convert.stream.peaks import GroupPeaks, SharedAmax, with_amax
from fp8convert.stream.recode import (
    check_finite,
    check_kept,
    in_dtype,
    position_in_tensor,
    recode,
    side_of,
)
from fp8convert.stream.stats import SAMPLE_STEP, Recorder, Stats, WeightStats


class CopyStrip(NamedTuple):
    job: Job
    recorder: Recorder

    @property
    def reads(self) -> tuple[Matrix, ...]:
        return self.job.source.parts

    @property
    def size(self) -> int:
        return self.job.size

    def run(self, work: Workspace) -> None:
        data, target = work.read_weight(self.job.source), self.job.target
        if self.job.dtype is not None:
            data, self.recorder.exact = in_dtype(data, self.job.dtype, work), False
        check_kept(data, target)
        target.values.write(work.sink, data.values)


class RecodeStrip(NamedTuple):
    job: Job  # of one tile
    stats: WeightStats
    first_row: int  # of the tile, in its weight
    amax: SharedAmax | None

    @property
    def reads(self) -> tuple[Matrix, ...]:
        source, rounded = self.job.source, self.job.rounded
        return source.parts + rounded.parts if rounded else source.parts

    @property
    def size(self) -> int:
        return self.job.size

    def run(self, work: Workspace) -> None:
        job, amax = self.job, self.amax.wait(work.stop) if self.amax else None
        dtype, writes = job.dtype, job.target.parts
        assert dtype is not None
        source = in_dtype(work.read_weight(job.source), dtype, work)
        if job.rounded:
            target, exact = work.read_weight(job.rounded)._replace(weight=job.target), False
        else:
            target = WeightData(job.target, *map(work.array, writes))
            exact = recode(job, source, target, work.backend, amax)
        if may_have_outlier(target):
            if not math.isfinite(target.largest_scale):
                check_finite(source, dtype)
            _refuse_outlier(job.source, target)
        self.stats.add(self._measure(source, target, exact))
        # The pieces of a block that is larger than a tile all write its scale, with the same value.
        for matrix, bits in zip(writes, target.arrays, strict=True):
            if matrix.offset >= 0:  # a table's shared scale may lie in another file
                matrix.write(work.sink, bits)

    def _measure(self, source: WeightData, target: WeightData, exact: bool) -> Stats:
        job, known, first_row, _ = self
        dtype, rows = job.dtype, slice(-first_row % SAMPLE_STEP, None, SAMPLE_STEP)
        assert dtype is not None
        a, b = source, target
        if source.scales is None and job.target.values.packed and len(source.values) > SAMPLE_STEP:
            a, b, rows = a.rows(rows), b.rows(rows), slice(0, None, 1)  # to widen fewer scales
        error, norm, largest = sample_error(side_of(a, dtype), side_of(b, dtype), rows)
        rounded = job.source.values.itemsize > source.values.itemsize  # by `in_dtype`
        if largest <= known.floor and not known.is_alive:
            largest = dtype.amax(source.values)
            exact = not (largest or rounded)  # zeros stay zeros
        if not (exact or error or rounded or known.is_changed):  # a sample is no proof
            exact = not measurer()(side_of(source, dtype), side_of(target, dtype)).differing
        return Stats(error, norm, largest, exact)


def _refuse_outlier(source: Weight, target: WeightData) -> None:
    if place := find_outlier(target):
        name = source.tensor.name
        raise BadSource(
            f"{name} has a weight at {position_in_tensor(source, *place)} that is so large that "
            f"the others under its scale would be lost. To leave it unquantized, add --keep "
            f"{quote(name)}. If training diverged, convert an earlier checkpoint."
        )


def tiling_of(job: Job) -> Tiling:
    source, target = job.source, job.target
    if job.dtype is None:
        return Tiling.of([source])
    rounded = source.values.itemsize > job.dtype.bits.itemsize  # to two bytes, with a NaN mask
    # Only whole rows and FP4 are requantized through an array of fp32 values.
    whole = target.scheme and target.scheme.block.cols == WHOLE
    widened = bool(source.scheme and (whole or target.values.packed))
    return Tiling.of([source, target], extra_bytes=3 * rounded + 4 * widened)


def strips_of(jobs: Iterable[Job], budget: Budget, recorder: Recorder) -> Iterator[Strip]:
    groups = GroupPeaks(budget)
    for job in jobs:
        yield from _cut(job, budget, recorder, groups)


def _cut(job: Job, budget: Budget, recorder: Recorder, groups: GroupPeaks) -> Iterator[Strip]:
    tiles, scheme = tiling_of(job).tiles(budget), job.target.scheme
    if job.dtype is None or not (scheme or job.source.scheme):
        return (CopyStrip(job.tile(tile), recorder) for tile in tiles)
    stats = recorder.start(job)

    def strip(tile: Tile, amax: SharedAmax | None = None) -> Strip:
        return RecodeStrip(job.tile(tile), stats, tile.row, amax)

    if job.rounded or not scheme:
        return map(strip, tiles)
    if job.group:
        return groups.strips(job.group, scheme, job.keep_codes, tiles, strip)
    return with_amax(job.source, job.dtype, scheme.block, tiles, strip)
