"""Measure how much of an adapter's update is in the written output, on a fixed sample.

The base is rounded to the output's own grid and taken from the output. What remains is projected
on the update: 1 means that all of it is there on average, and 0 that rounding removed it.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fp8convert.lora.merged import MergedFiles, MergingReader, Term
from fp8convert.messages import percent
from fp8convert.model.weights import Weight, WeightData
from fp8convert.quant.dtypes import Dtype, Floats
from fp8convert.quant.schemes import Block
from fp8convert.storage.files import Reader
from fp8convert.storage.local import FileReader
from fp8convert.stream.jobs import Job, OutputFile

LITTLE = 0.8
_TILES, _TILE_SIZE = 17, 1 << 15  # a prime, so that the tiles fall on every kind of weight


@dataclass(frozen=True, kw_only=True)
class MergedAdapter:
    name: str
    revision: str | None
    tensors_updated: int
    tensors_replaced: int
    relative_size: float | None = None  # the update's norm over the weights'; None if not measured
    survived: float | None = None  # the share of it that is in the output

    def describe(self) -> str:
        return (
            f"{self.name}: {self.tensors_updated} tensors updated, {self.tensors_replaced} replaced"
        )

    def describe_update(self) -> str | None:
        if self.relative_size is None or self.survived is None:
            return None
        size = percent(self.relative_size)
        return f"{size} of the weights' norm, and {self.survived:.0%} of it survived, in a sample"


def measure_survival(
    files: MergedFiles, outputs: Iterable[OutputFile], folder: Path
) -> tuple[float | None, float | None]:
    """Return the update's relative size and the share that survived, where there is an update."""
    if not (updated := list(_updated(files, outputs))):
        return None, None
    updated = [(name, job) for name, job in updated if job.target.scheme] or updated
    count, sums = min(_TILES, len(updated)), np.zeros(3)
    for number in range(count):
        name, job = updated[number * len(updated) // count]
        rows, cols = job.source.values.shape
        height = min(rows, max(_TILE_SIZE // cols, 1))
        job = job.tile(((rows - height) * number // count, 0, height, cols))
        base, update = _term(files, job.source, "base"), _term(files, job.source, "update")
        change = _change_from(base, _read(FileReader(folder / name), job.target))
        pairs = (base, base), (update, update), (change, update)
        sums += [np.multiply(a, b).sum(dtype=np.float64) for a, b in pairs]
    weights, updates, found = map(float, sums)
    size = math.sqrt(updates / weights) if weights else float(bool(updates))
    return float(f"{size:.3g}"), round(min(max(found / updates, 0), 1), 3) if updates else None


def _updated(files: MergedFiles, outputs: Iterable[OutputFile]) -> Iterator[tuple[str, Job]]:
    places = {(m.tensor.file, m.tensor.offset) for m in files.merged if m.updates}
    for output in outputs:
        for job in output.jobs:
            is_written = all(part.offset >= 0 for part in job.target.parts)
            if is_written and (job.source.tensor.file, job.source.tensor.offset) in places:
                yield output.name, job


def _read(reader: Reader, weight: Weight) -> WeightData:
    arrays = [np.empty(part.array_shape, f"u{part.itemsize}") for part in weight.parts]
    with closing(reader):
        for part, array in zip(weight.parts, arrays, strict=True):
            part.read(reader, array)
    return WeightData(weight, *arrays)


def _term(files: MergedFiles, weight: Weight, term: Term) -> Floats:
    reader = MergingReader(files, weight.values.file, [weight.values.span], term=term)
    return Dtype[weight.tensor.dtype].widen(_read(reader, weight).values)


def _change_from(base: Floats, data: WeightData) -> Floats:
    if not (scheme := data.weight.scheme):
        return Dtype[data.weight.tensor.dtype].widen(data.values) - base
    values, scales = scheme.element.values, data.repeat(data.scale_values, Block(1, 1))
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    with np.errstate(all="ignore"):
        # A base in bf16 often lies halfway between two codes, and then goes to the even one.
        wanted, halves = np.abs(base) / scales, (grid[1:] + grid[:-1]) / 2
        codes = np.searchsorted(halves, wanted)
        codes += (codes & 1) * (wanted == halves.take(codes, mode="clip"))
    rounded = np.copysign(grid.take(codes, mode="clip"), base)
    change: Floats = (values[data.codes] - rounded) * scales
    return change
