"""Find the plan's jobs in the matrices that a model multiplies by, and put their codes in place.

transformers joins, splits and reorders the stored weights as it loads them. So a job's rows are
found by their values, which needs no knowledge of the family.
"""

import math
from collections.abc import Iterable, Iterator
from threading import Event
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8convert.evaluate.deferred import Deferred
from fp8convert.model.names import is_table
from fp8convert.model.weights import Weight, WeightData, read_weight
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.schemes import TENSOR
from fp8convert.storage.files import Files
from fp8convert.stream.buffers import Workspace
from fp8convert.stream.jobs import Job, OutputFile
from fp8convert.stream.recode import (
    check_finite,
    floats_of,
    in_dtype,
    peak_of,
    recode,
)

_HASHED_AT_ONCE = 1 << 18


class JobRows(NamedTuple):
    """A job whose rows are in a product's matrix."""

    job: Job
    turned: bool  # the job has it as [in, out]
    places: Tensor  # of each of its rows in the matrix, or -1
    rows: Tensor  # which of its rows each of the matrix's is, or -1

    def oriented(self, values: Tensor) -> Tensor:
        """Turn the job's values to the product's way round, or back."""
        return values.T if self.turned else values

    def put(self, values: Tensor, matrix: Tensor) -> None:
        found = self.rows >= 0
        matrix[found] = self.oriented(values)[self.rows[found]]


class Products:
    def __init__(self, files: Files, outputs: Iterable[OutputFile], device: torch.device) -> None:
        self._files, self._device, self._cpu = files, device, open_cpu()
        self._peaks: dict[str, float] = {}
        self.jobs = [job for file in outputs for job in file.jobs if job.target.scheme]
        # By the source's tensor, and then by the place in a stack. A matrix has the place None.
        self._by_tensor: dict[str, dict[int | None, list[Job]]] = {}
        for job in self.jobs:
            tensor, place = job.source.tensor, None
            if len(tensor.shape) > 2:
                place = (job.source.values.offset - tensor.offset) * tensor.shape[0] // tensor.size
            if not is_table(tensor.name):
                self._by_tensor.setdefault(tensor.name, {}).setdefault(place, []).append(job)

    def jobs_in(self, weight: Deferred) -> list[Job]:
        """Return the jobs whose sources it is made from."""
        found: dict[int, Job] = {}
        for name, start, stop in weight.leaves():
            if jobs := self._by_tensor.get(name):
                places = [None] if None in jobs else range(start, stop)
                found |= {id(job): job for place in places for job in jobs.get(place, ())}
        return list(found.values())

    def members(self, weight: Deferred, matrix: Tensor) -> Iterator[JobRows]:
        """`matrix` is the weight's value."""
        hashes = _hashes(matrix)
        for job in self.jobs_in(weight):
            values, found = self.source(job), list[JobRows]()
            assert job.target.scheme
            for turned in (False,) if job.target.scheme.element.packed else (False, True):
                rows = values.T if turned else values
                if rows.shape[1] == matrix.shape[1] and not any(map(_is_whole, found)):
                    own = _hashes(rows)
                    found.append(JobRows(job, turned, _places(own, hashes), _places(hashes, own)))
            if found and _count(best := max(found, key=_count)):
                yield best

    def source(self, job: Job) -> Tensor:
        data = read_weight(self._files, job.source)
        if (dtype := job.source.dtype) is None or job.source.scheme:
            return self.values_of(data)
        return torch.from_numpy(dtype.widen(data.values)).to(self._device)

    def values_of(self, data: WeightData) -> Tensor:
        bits = floats_of(data, Dtype.F32, self._cpu)
        return torch.from_numpy(bits).view(torch.float32).to(self._device)

    def plain(self, job: Job) -> WeightData:
        """Return what a conversion without calibration writes."""
        assert job.dtype is not None
        arrays = (np.empty(part.array_shape, f"u{part.itemsize}") for part in job.target.parts)
        source, target = self._read(job.source, job.dtype), WeightData(job.target, *arrays)
        recode(job, source, target, self._cpu, self._peak(job))
        if not math.isfinite(target.largest_scale):
            check_finite(source, job.dtype)
        return target

    def _peak(self, job: Job) -> float | None:
        scheme, dtype = job.target.scheme, job.dtype
        assert scheme and dtype is not None  # noqa: PT018
        if not (job.group or scheme.block == TENSOR):
            return None
        group, keeps = (
            job.group or [(job.source, dtype)],
            job.keep_codes and scheme.has_global_scale,
        )
        if (key := group[0][0].name) not in self._peaks:
            self._peaks[key] = max(
                peak_of(self._read(weight, dtype), dtype, self._cpu, None, keeps)
                for weight, dtype in group
            )
        return self._peaks[key]

    def _read(self, weight: Weight, dtype: Dtype) -> WeightData:
        data = read_weight(self._files, weight)
        return in_dtype(data, dtype, Workspace(self._cpu, data.values.nbytes // 2, Event()))


def _hashes(matrix: Tensor) -> Tensor:
    """Return a number for each row. Sums of integers wrap, and are the same in any order."""
    seeded, width = torch.Generator().manual_seed(0), matrix.shape[1]
    factors = (torch.randint(1 << 62, [width], generator=seeded) | 1).to(matrix.device)
    pieces = matrix.view(torch.int32).split(_HASHED_AT_ONCE // width or 1)
    return torch.cat([(piece * factors).sum(1) for piece in pieces])


def _places(wanted: Tensor, among: Tensor) -> Tensor:
    ordered, places = among.sort(stable=True)
    at = torch.searchsorted(ordered, wanted).clamp(max=len(among) - 1)
    return places[at].where(ordered[at] == wanted, -1)


def _count(member: JobRows) -> int:
    return int((member.places >= 0).sum())


def _is_whole(member: JobRows) -> bool:
    return _count(member) == len(member.places)
