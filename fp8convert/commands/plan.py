"""`plan`: what `convert` would do and which engines would load it, from headers alone."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import adapter_of
from fp8convert.commands.options import Options, parse_sizes, takes
from fp8convert.commands.prepare import prepare, shared_fields
from fp8convert.engines.support import EngineVerdict
from fp8convert.formats.checkpoint import KV_TENSOR
from fp8convert.lora.survival import MergedAdapter
from fp8convert.messages import Note
from fp8convert.model.names import template_of
from fp8convert.planning.planner import Conversion
from fp8convert.storage.account import Part
from fp8convert.storage.sources import JoinedFiles

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(slots=True)  # frozen would be 3x slower to build, and there may be a million
class PlannedTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    action: str  # quantize, keep, drop or restore; for a quantized one, requantize or dequantize
    reason: str
    guess: bool  # no rule for this family decided it
    source_bytes: int
    output_bytes: int
    scheme: str | None = None  # if it is quantized; blocks are named by their size


@dataclass(frozen=True, kw_only=True)
class PlannedGroup:
    name: str  # with * for each layer and expert
    count: int
    action: str
    reason: str
    guess: bool
    source_bytes: int
    output_bytes: int
    scheme: str | None = None  # if it is quantized; blocks are named by their size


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
    engines: tuple[EngineVerdict, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    tensors: tuple[PlannedTensor, ...]
    requantized: bool = False
    experts: str | None = None  # the routed experts' own scheme
    schemes: tuple[str, ...] = ()  # all that the output has
    precision: str = ""  # the bits of weights and activations, such as W8A8
    lora: MergedAdapter | None = None
    account: tuple[Part, ...] = ()  # the input's files, and the tensors and keys not listed above


@takes(Options)
def plan(src: PathLike, *, tp: int | None = None, **options: "Unpack[Options]") -> PlanResult:
    """Say what `convert` would do with `src` and these options. Nothing is written.

    Args:
        tp: A tensor-parallel size to try besides 1, 2, 4 and 8.
    """
    sizes = parse_sizes(tp)
    conversion, files = prepare(src, options)
    if conversion.plan.is_calibrated:
        text = "--calibrate takes twice that disk. `convert --dry-run` checks its memory."
        conversion = conversion.with_notes([Note(text)])
    return plan_result(src, conversion, files, sizes)


def plan_result(
    src: PathLike, conversion: Conversion, files: JoinedFiles, sizes: list[int]
) -> PlanResult:
    tensors, notes = tuple(_tensors(conversion)), conversion.plan.notes
    return PlanResult(
        **shared_fields(conversion, files),
        source=os.fspath(src),
        family=conversion.source.rules.architecture.model_type,
        family_known=conversion.source.rules.known,
        shards=sum(file.is_shard for file in conversion.plan.files),
        groups=_groups(tensors),
        engines=tuple(conversion.verdicts(sizes)),
        notes=tuple(note.text for note in notes if not note.warning),
        warnings=tuple(note.text for note in notes if note.warning),
        tensors=tensors,
        lora=adapter_of(conversion.source.files),
        account=conversion.source.listing.account,
    )


def _tensors(conversion: Conversion) -> Iterator[PlannedTensor]:
    stored = conversion.source.unmerged
    for decision, units in zip(conversion.decisions, conversion.made, strict=True):
        size = 0
        for unit in units:
            for output in unit.output.parts:
                size += output.size
        tensor, action = decision.tensor, "quantize" if decision.quantize else "keep"
        before = tensor.size
        if tensor.name in stored.schemes and (scales := stored.parameters[tensor.name].scales):
            tensor = stored.tensors[tensor.name]
            action = "requantize" if decision.quantize else "dequantize"
            before = tensor.size + scales.size
        scheme = decision.group.label if decision.group else None
        yield PlannedTensor(*tensor[:3], action, decision.why, decision.guess, before, size, scheme)
    for tensor in conversion.dropped:
        why = "a scale of another KV cache" if KV_TENSOR.search(tensor.name) else "a static scale"
        yield PlannedTensor(*tensor[:3], "drop", why, False, tensor.size, 0)
    for tensor in (parameter.tensor for parameter in conversion.restored):
        why = "copied from the reference"
        yield PlannedTensor(*tensor[:3], "restore", why, False, 0, tensor.size)


def _groups(tensors: Iterable[PlannedTensor]) -> tuple[PlannedGroup, ...]:
    kinds = defaultdict[tuple[str, str, str, bool, str | None], list[PlannedTensor]](list)
    for tensor in tensors:
        key = template_of(tensor.name), tensor.action, tensor.reason, tensor.guess, tensor.scheme
        kinds[key].append(tensor)
    groups = [
        PlannedGroup(
            name=name if len(members) > 1 else members[0].name,
            count=len(members),
            action=action,
            reason=reason,
            guess=guess,
            scheme=scheme,
            source_bytes=sum(member.source_bytes for member in members),
            output_bytes=sum(member.output_bytes for member in members),
        )
        for (name, action, reason, guess, scheme), members in kinds.items()
    ]
    groups.sort(key=lambda group: (group.action not in ("quantize", "requantize"), group.name))
    return tuple(groups)
