"""Small weights that follow each other in the source and in the output, as one strip.

A model with thousands of small experts would otherwise spend its time on a read and two writes for
each, and on Python between them.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.checkpoint.matrix import Matrix
from fp8convert.planning.jobs import Job, Recode
from fp8convert.quant.blocks import TENSOR
from fp8convert.run.budget import Budget
from fp8convert.run.strips import cut, note_if_alive
from fp8convert.run.values import check_finite
from fp8convert.run.workspace import Strip, Workspace


class BatchStrip(NamedTuple):
    jobs: list[Recode]
    alive: set[int]

    @property
    def reads(self) -> tuple[Matrix, ...]:
        return (_joined(self.jobs[0].weights, self.jobs[-1].weights),)

    @property
    def size(self) -> int:
        return self.reads[0].size

    def run(self, work: Workspace) -> None:
        first, last, kernel = self.jobs[0], self.jobs[-1], self.jobs[0].kernel
        to_codes, to_scales = _joined(first.codes, last.codes), _joined(first.scales, last.scales)
        weights = work.read(self.reads[0])
        codes = work.array(to_codes.shape, np.uint8)
        scales = work.array(to_scales.shape, kernel.scale_bits)
        pieces = []
        for job in self.jobs:
            own = _part(weights, first.weights, job.weights)
            outputs = _part(codes, first.codes, job.codes), _part(scales, first.scales, job.scales)
            work.backend.run(kernel, own, *outputs)
            note_if_alive(job, own, self.alive)
            pieces.append(own)
        if scales.max() >= kernel.arithmetic.scale_dtype.infinity:
            for job, own in zip(self.jobs, pieces, strict=True):
                check_finite(job.tensor, job.weights, own, kernel.dtype)
        to_codes.write(work.sink, codes)
        to_scales.write(work.sink, scales)


def _joined(first: Matrix, last: Matrix) -> Matrix:
    count = (last.offset + last.size - first.offset) // first.itemsize
    return Matrix(first.file, first.offset, first.itemsize, 1, count, count)


def _part(joined: NDArray[Any], first: Matrix, matrix: Matrix) -> NDArray[Any]:
    return np.ndarray(matrix.shape, joined.dtype, joined, matrix.offset - first.offset)


def cut_all(jobs: Iterable[Job], budget: Budget, alive: set[int]) -> Iterator[Strip]:
    batch: list[Recode] = []
    room = budget.strip_bytes // 2  # for weights; their codes and scales take less
    for job in jobs:
        small = job if isinstance(job, Recode) and _is_plain(job) and 0 < job.size <= room else None
        if batch and not (
            small
            and _follows(small, batch[-1])
            and small.weights.span[1] - batch[0].weights.offset <= room
        ):
            yield BatchStrip(batch, alive)
            batch = []
        if small:
            batch.append(small)
        else:
            yield from cut(job, budget, alive)
    if batch:
        yield BatchStrip(batch, alive)


def _is_plain(job: Recode) -> bool:
    """Whether one kernel call turns its stored bytes into its written ones."""
    kernel, weights = job.kernel, job.weights
    return (
        weights.stride == weights.cols >= 16
        and not (weights.transposed or job.codes.transposed or kernel.inverse)
        and kernel.block != TENSOR
        and weights.itemsize == kernel.dtype.bits.itemsize
    )


def _follows(job: Recode, before: Recode) -> bool:
    pairs = (job.weights, before.weights), (job.codes, before.codes), (job.scales, before.scales)
    same = job.kernel is before.kernel and job.weights.file == before.weights.file
    return same and all(this.offset == that.offset + that.size for this, that in pairs)
