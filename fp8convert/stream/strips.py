"""A conversion's jobs, cut into strips. A thread reads a strip, recodes it and writes it."""

from collections.abc import Iterable, Iterator, Sequence
from shlex import quote
from typing import NamedTuple

import numpy as np

from fp8convert.errors import BadSource
from fp8convert.model.weights import Weight, WeightData
from fp8convert.quant.dtypes import Bits
from fp8convert.quant.measure import measurer, sample_error
from fp8convert.quant.schemes import SCALE_DTYPES, TENSOR, WHOLE
from fp8convert.storage.matrix import Matrix
from fp8convert.stream.buffers import ALIGNMENT, Budget, Strip, Tile, Tiling, Workspace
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
from fp8convert.stream.stats import SAMPLE_STEP, Recorder, Stats, dead_below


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
    """A tile of a large weight, or small weights that follow each other in the source and output.

    Thousands of small experts would otherwise spend their time on a read and two writes each.
    """

    jobs: Sequence[Job]
    reads: tuple[Matrix, ...]  # one matrix for all jobs' values, and one for any scales
    writes: tuple[Matrix, ...]
    recorder: Recorder
    first_row: int = 0  # of a tile, in its weight
    amax: SharedAmax | None = None

    @property
    def size(self) -> int:
        return self.reads[0].size

    def run(self, work: Workspace) -> None:
        first, amax = self.jobs[0], self.amax.wait(work.stop) if self.amax else None
        dtype, scheme, sources = first.dtype, first.target.scheme, []
        assert dtype is not None
        inputs = [work.read(matrix) for matrix in self.reads]
        outputs = [work.array(matrix) for matrix in self.writes]
        for job in self.jobs:
            sources.append(source := in_dtype(_part(inputs, first.source, job.source), dtype, work))
            target = _part(outputs, first.target, job.target)
            exact = recode(job, source, target, work.backend, amax)
            self.recorder.add(
                job, _measure(job, source, target, self.recorder, self.first_row, exact)
            )
        if scheme and outputs[1].max() >= SCALE_DTYPES[scheme.scale_dtype].infinity:
            for source in sources:
                check_finite(source, dtype)
        if may_have_outlier(WeightData(first.target, *outputs)):
            for job in self.jobs:
                _refuse_outlier(job.source, _part(outputs, first.target, job.target))
        # The pieces of a block that is larger than a tile all write its scale, with the same value.
        for matrix, bits in zip(self.writes, outputs, strict=True):
            if matrix.offset >= 0:  # a table's shared scale may lie in another file
                matrix.write(work.sink, bits)


def _refuse_outlier(source: Weight, target: WeightData) -> None:
    if place := find_outlier(target):
        name = source.tensor.name
        raise BadSource(
            f"{name} has a weight at {position_in_tensor(source, *place)} that is so large that "
            f"the others under its scale would be lost. To leave it unquantized, add --keep "
            f"{quote(name)}. If training diverged, convert an earlier checkpoint."
        )


def _measure(
    job: Job,
    source: WeightData,
    target: WeightData,
    recorder: Recorder,
    first_row: int = 0,
    exact: bool = False,
) -> Stats:
    dtype, rows = job.dtype, slice(-first_row % SAMPLE_STEP, None, SAMPLE_STEP)
    assert dtype is not None
    sampled = source, target
    if source.scales is None and target.weight.values.packed and rows.start < len(source.values):
        sampled = source.rows(rows), target.rows(rows)  # so that fewer scales are widened
        rows = slice(0, None, 1)
    sides = side_of(sampled[0], dtype), side_of(sampled[1], dtype)
    error, norm, largest = sample_error(*sides, rows)
    rounded = job.source.values.itemsize > source.values.itemsize  # by `in_dtype`
    may_be_dead = source.scales is None and largest <= dead_below(job.target.scheme)
    if may_be_dead and not recorder.is_alive(job):
        largest = dtype.amax(source.values)
        exact = not (largest or rounded)  # zeros stay zeros
    if not (exact or error or rounded or recorder.is_changed(job)):  # a sample is no proof
        exact = not measurer()(side_of(source, dtype), side_of(target, dtype)).differing
    return Stats(error, norm, largest, exact)


def _part(joined: Sequence[Bits], first: Weight, weight: Weight) -> WeightData:
    """Return one weight's slice of the joined arrays, which begin with `first`."""
    at = weight.values.offset - first.values.offset
    values: Bits = np.ndarray(weight.values.array_shape, joined[0].dtype, joined[0], at)
    if not (weight.scales and first.scales):
        return WeightData(weight, values)
    at = weight.scales.offset - first.scales.offset
    scales: Bits = np.ndarray(weight.scales.shape, joined[1].dtype, joined[1], at)
    return WeightData(weight, values, scales, *joined[2:])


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
    batch: list[Job] = []
    groups = GroupPeaks(budget)
    ends: list[int] = []  # where each part of the batch's last job ends
    room = left = budget.batch_bytes - 4 * ALIGNMENT
    for job in jobs:
        recorder.expect(job)
        parts = job.source.parts + job.target.parts if _can_be_batched(job) else ()
        starts = [part.offset for part in parts]
        next_ends = [at + (size * n * m >> packed) for _, at, size, n, m, _, _, packed in parts]
        size = sum(next_ends) - sum(starts)
        if batch and not (starts == ends and 0 < size <= left and _alike(job, batch[-1])):
            yield _batched(batch, ends, recorder)
            batch, left = [], room
        if 0 < size <= room:
            batch.append(job)
            ends, left = next_ends, left - size
        else:
            yield from _cut(job, budget, recorder, groups)
    if batch:
        yield _batched(batch, ends, recorder)


def _batched(jobs: Sequence[Job], ends: Sequence[int], recorder: Recorder) -> Strip:
    reads, joined = jobs[0].source.parts, []
    for part, end in zip(reads + jobs[0].target.parts, ends, strict=True):
        count = (end - part.offset) // part.itemsize
        joined.append(Matrix(part.file, part.offset, part.itemsize, 1, count, count))
    return RecodeStrip(jobs, tuple(joined[: len(reads)]), tuple(joined[len(reads) :]), recorder)


def _cut(job: Job, budget: Budget, recorder: Recorder, groups: GroupPeaks) -> Iterator[Strip]:
    def strip(tile: Tile, amax: SharedAmax | None = None) -> Strip:
        own = job.tile(tile)
        return RecodeStrip([own], own.source.parts, own.target.parts, recorder, tile.row, amax)

    tiles = tiling_of(job).tiles(budget)
    if job.group and job.target.scheme:
        return groups.strips(job.group, job.target.scheme, job.keep_codes, tiles, strip)
    if job.dtype is not None and job.target.scheme:
        return with_amax(job.source, job.dtype, job.target.scheme.block, tiles, strip)
    if job.source.scheme:
        return map(strip, tiles)
    return (CopyStrip(job.tile(tile), recorder) for tile in tiles)


def _can_be_batched(job: Job) -> bool:
    """Return whether the job goes straight from stored bytes to output bytes, in one pass."""
    source, target, dtype = job.source.values, job.target, job.dtype
    return (
        dtype is not None
        and source.stride == source.cols
        and source.size > 0
        and source.itemsize <= dtype.bits.itemsize
        and not (job.group or job.source.global_scale)
        and not (source.transposed or target.values.transposed)
        and not (target.scheme and target.scheme.block == TENSOR)
    )


def _alike(job: Job, other: Job) -> bool:
    a, b = job.source, other.source
    return (
        job.dtype is other.dtype
        and job.target.scheme is other.target.scheme
        and a.scheme is b.scheme
        and a.values.file == b.values.file
        and (a.scales and a.scales.file) == (b.scales and b.scales.file)
    )
