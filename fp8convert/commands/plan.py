"""`plan`: what `convert` would do and which engines would load it, from headers alone."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.index import SHARD
from fp8convert.engines.support import EngineSupport
from fp8convert.model.names import template_of
from fp8convert.paths import PathLike
from fp8convert.planning.conversion import Conversion
from fp8convert.steps.options import Options, parse_sizes
from fp8convert.steps.preparation import facts_of, plan_for


@dataclass(slots=True)  # not frozen: that takes thrice as long to make, and there may be a million
class PlannedTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    action: str  # quantize, keep, drop or restore
    reason: str
    guess: bool  # no rule for this family decided it
    source_bytes: int
    output_bytes: int


@dataclass(frozen=True, kw_only=True)
class PlannedGroup:
    name: str  # with * for each layer and expert
    count: int
    action: str
    reason: str
    guess: bool
    source_bytes: int
    output_bytes: int


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    source: str
    revision: str | None
    family: str | None  # the config's model_type
    family_known: bool
    recipe: str
    scheme: str
    block: tuple[int, int]
    scale_dtype: str
    format: str
    tensors_quantized: int
    tensors_kept: int
    source_bytes: int
    output_bytes: int  # of all files, and so the disk that is needed
    shards: int
    groups: tuple[PlannedGroup, ...]
    engines: tuple[EngineSupport, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    tensors: tuple[PlannedTensor, ...]


def plan(
    src: PathLike,
    *,
    recipe: str | None = None,
    scheme: str | None = None,
    block: str | tuple[int, int] = "auto",
    scale_dtype: str | None = None,
    format: str | None = None,
    engine: str | None = None,
    keep: str | Iterable[str] = (),
    quantize: str | Iterable[str] = (),
    rules: PathLike | Document | None = None,
    like: PathLike | None = None,
    like_base: PathLike | None = None,
    restore_mtp: bool = False,
    kv_cache: str | None = None,
    kv_scales: PathLike | None = None,
    kv_text: PathLike | None = None,
    round_to_bf16: bool = False,
    max_shard_size: int | str | None = None,
    base_model: str | None = None,
    tp: int | None = None,
) -> PlanResult:
    """Say what `convert` would do with `src` and these options. Nothing is written.

    Args:
        tp: A tensor-parallel size to try beside 1, 2, 4 and 8.
    """
    options, sizes = Options.among(locals()), parse_sizes(tp)
    conversion, files = plan_for(src, options)
    tensors, notes = tuple(_tensors(conversion)), conversion.plan.notes
    return PlanResult(
        **facts_of(conversion, files),
        source=os.fspath(src),
        family=conversion.rules.architecture.model_type,
        family_known=conversion.rules.known,
        shards=sum(bool(SHARD.fullmatch(file.name)) for file in conversion.plan.files),
        groups=_groups(tensors),
        engines=tuple(conversion.judge.supports(conversion.choices.engine, sizes)),
        notes=tuple(note.text for note in notes if not note.warning),
        warnings=tuple(note.text for note in notes if note.warning),
        tensors=tensors,
    )


def _tensors(conversion: Conversion) -> Iterator[PlannedTensor]:
    for decision, units in zip(conversion.decisions, conversion.made, strict=True):
        size = 0
        for unit in units:
            for output in unit.outputs:
                size += output.size
        tensor, action = decision.tensor, "quantize" if decision.quantize else "keep"
        yield PlannedTensor(*tensor[:3], action, decision.why, decision.guess, tensor.size, size)
    for tensor in conversion.dropped:
        why = "a scale of another KV cache"
        yield PlannedTensor(*tensor[:3], "drop", why, False, tensor.size, 0)
    for tensor in conversion.restored:
        why = "copied from the reference"
        yield PlannedTensor(*tensor[:3], "restore", why, False, 0, tensor.size)


def _groups(tensors: Iterable[PlannedTensor]) -> tuple[PlannedGroup, ...]:
    kinds = defaultdict[tuple[str, str, str, bool], list[PlannedTensor]](list)
    for tensor in tensors:
        kinds[template_of(tensor.name), tensor.action, tensor.reason, tensor.guess].append(tensor)
    groups = [
        PlannedGroup(
            name=name if len(members) > 1 else members[0].name,
            count=len(members),
            action=action,
            reason=reason,
            guess=guess,
            source_bytes=sum(member.source_bytes for member in members),
            output_bytes=sum(member.output_bytes for member in members),
        )
        for (name, action, reason, guess), members in kinds.items()
    ]
    return tuple(sorted(groups, key=lambda group: (group.action != "quantize", group.name)))
