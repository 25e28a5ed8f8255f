"""What a plan asks for: output files, and the jobs that write their contents."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, cast

from fp8convert.model.weights import Weight
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE, RECIPES
from fp8convert.quant.schemes import MXFP4, WHOLE, Scheme
from fp8convert.storage.listing import SHARD

# The source weights that share a global scale, each with the dtype in which its values are read.
ScaleGroup = tuple[tuple[Weight, Dtype], ...]


class Job(NamedTuple):
    """Turn one stored weight into another: copy, round, quantize, dequantize or requantize it."""

    source: Weight
    target: Weight
    dtype: Dtype | None = None  # of the intermediate values; None if the bytes are copied
    keep_codes: bool = False  # wherever the target's scheme can store the source's scale
    loaded_as_fp16: bool = False  # so dequantized values must stay within fp16's range
    group: ScaleGroup = ()  # the source is one of them
    rounded: Weight | None = None  # the target's codes and scales, if a calibration chose them

    @property
    def size(self) -> int:
        return self.source.values.size

    @property
    def kind(self) -> object:
        """A key shared by jobs that need the same kernels and buffers."""
        source, target = self.source, self.target
        schemes = id(source.scheme), id(target.scheme)
        return self.dtype, schemes, source.values[2:], source.offset, target.values.transposed

    @property
    def kernels(self) -> Iterator[Kernel]:
        source, target = self.source.scheme, self.target.scheme
        if self.dtype is not None and source:
            block = self.source.aligned_block(target.block.unit if target else None)
            yield Kernel.to_dequantize(self.dtype, block, ScaleDtype.FP32, source.element)
        if self.dtype is not None and target:
            yield kernel_between(source, target, self.dtype)

    def tile(self, tile: tuple[int, int, int, int]) -> "Job":
        source = self.source.tile(*tile)
        if source is self.source:
            return self
        rounded = self.rounded and self.rounded.tile(*tile)
        return Job(source, self.target.tile(*tile), *self[2:-1], rounded)


@cache
def kernel_between(source: Scheme | None, target: Scheme, dtype: Dtype) -> Kernel:
    """MXFP4 goes to FP8 under powers of two, whatever the recipe, since those keep its values."""
    recipe, is_mxfp4 = target.recipe, source is not None and source.plain == MXFP4
    if is_mxfp4 and recipe and not (target.element.packed or recipe.has_powers_of_two):
        powers = replace(RECIPES[DEFAULT_RECIPE].arithmetic, scale_dtype=recipe.scale_dtype)
        target = replace(target, recipe=powers)
    return Kernel.to_quantize(dtype, target)


def can_keep_codes(source: Weight, target: Scheme, group: ScaleGroup = ()) -> bool:
    """Return whether each target block lies inside one source block, and so has one scale."""
    if group:
        return all(can_keep_codes(weight, target) for weight, _ in group)
    if not source.scheme or source.scheme.element != target.element:
        return False
    sides = zip(source.aligned_block(target.block.unit), target.block, strict=True)
    return all(stored in (WHOLE, wanted) for stored, wanted in sides)


Known = Iterable[tuple[int, bytes]]  # offsets and bytes: a header, or all of a JSON file


class _Survey(NamedTuple):
    """What must be known of a file's jobs before they run."""

    kinds: list[Job]  # a job for each set of kernels and buffers
    sources: list[str]
    source_bytes: int


@dataclass(frozen=True)
class OutputFile:
    """Its parts are made when they are needed: `plan` needs none, and they may be large."""

    name: str
    size: int
    make_known: Callable[[], Known] = tuple
    make_jobs: Callable[[], Iterable[Job]] = tuple
    # The same jobs without the offsets of their targets, if those are quicker to make.
    make_unplaced_jobs: Callable[[], Iterable[Job]] | None = None
    _digest: list[str] = field(default_factory=list, compare=False)

    @classmethod
    def of(cls, name: str, data: bytes) -> "OutputFile":
        return cls(name, len(data), partial(tuple, ((0, data),)))

    @property
    def known(self) -> Iterator[tuple[int, bytes]]:
        digest = hashlib.sha256()
        for offset, data in self.make_known():
            digest.update(data)
            yield offset, data
        self._digest[:] = [digest.hexdigest()]

    @property
    def known_digest(self) -> str:
        if not self._digest:
            deque(self.known, 0)
        return self._digest[0]

    @property
    def jobs(self) -> tuple[Job, ...]:
        """Made anew each time, as they would take more memory than all the rest of a plan."""
        return tuple(self.make_jobs())

    @cached_property
    def _survey(self) -> _Survey:
        kinds, files, groups_files, size = {}, {}, {}, 0
        for job in (self.make_unplaced_jobs or self.make_jobs)():
            kinds[job.kind] = job
            size += job.size
            for part in job.source.parts:
                files[part.file] = True
            for weight, _ in job.group:
                for part in weight.parts:
                    groups_files[part.file] = True
        return _Survey(list(kinds.values()), list(files | groups_files), size)

    @property
    def kinds_of_job(self) -> list[Job]:
        return self._survey.kinds

    @property
    def source_bytes(self) -> int:
        return self._survey.source_bytes

    @property
    def is_shard(self) -> bool:
        return bool(SHARD.fullmatch(self.name))

    @property
    def sources(self) -> list[str]:
        return self._survey.sources

    def detached(self) -> "OutputFile":
        """Return a copy that refers to nothing else in the plan, for another process."""
        known, jobs = partial(tuple, tuple(self.known)), partial(tuple, self.jobs)
        return OutputFile(self.name, self.size, cast(Any, known), cast(Any, jobs))


def sources_of(outputs: Iterable[OutputFile]) -> list[str]:
    return list(dict.fromkeys(name for output in outputs for name in output.sources))
