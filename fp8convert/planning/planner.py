"""The planner: from a source's headers and the request to every output file and its jobs.

Converting, requantizing and dequantizing differ only in the group that each weight gets.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from fp8convert.engines.barring import is_barred
from fp8convert.engines.engines import Engine
from fp8convert.engines.support import (
    EngineSupport,
    EngineVerdict,
    untested_verdicts,
    why_unmodelled,
)
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import STATIC, with_quantization, without_fp4_experts
from fp8convert.messages import Note
from fp8convert.model.names import (
    experts_module,
    in_order,
    is_later_expert,
    module_of,
    template_of,
)
from fp8convert.model.rules import Classification, Role
from fp8convert.model.weights import Parameter
from fp8convert.planning import card, input_scales, kv_cache, like, record, selection
from fp8convert.planning.assign import By, Decision, assign
from fp8convert.planning.calibrated import CalibratedRounding
from fp8convert.planning.card_entries import without_entries
from fp8convert.planning.config import quantized_output, repeating_files
from fp8convert.planning.layout import Plan
from fp8convert.planning.request import Request
from fp8convert.planning.resolve import Shapes, resolve, resolve_groups
from fp8convert.planning.settings import Settings, StaticScales
from fp8convert.planning.shards import plan_files
from fp8convert.planning.source import check_quantized_source, check_source
from fp8convert.planning.templates import Templates
from fp8convert.planning.units import Rounded, Unit, Units, copied
from fp8convert.quant.schemes import Scheme
from fp8convert.storage.documents import Document, render_document
from fp8convert.storage.files import Origin
from fp8convert.storage.listing import WEIGHTS_KEY
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.jobs import OutputFile


class Inputs(NamedTuple):
    """What the request's files hold."""

    source: Checkpoint
    templates: Templates = Templates()
    adapter: Origin | None = None  # which is merged into the source
    notes: Sequence[Note] = ()
    scales: StaticScales = StaticScales()
    calibration: CalibratedRounding | None = None
    rounded: Rounded | None = None
    is_calibrated: bool = False  # the source, which is quantized


@dataclass(frozen=True, kw_only=True)
class Conversion:
    plan: Plan
    source: Checkpoint
    settings: Settings
    decisions: Sequence[Decision]
    made: Sequence[Sequence[Unit]]  # for each decision
    dropped: Sequence[Tensor]  # static scales of the source
    scales: StaticScales = StaticScales()  # noqa: RUF009, as it is a tuple
    calibration: CalibratedRounding | None = None
    restored: Sequence[Parameter] = ()  # from the reference
    output: Checkpoint | None = None  # if it is quantized
    support: EngineSupport | None = None  # of the output, if it is known how engines read it

    @property
    def source_files(self) -> Collection[str]:
        read = chain(self.source.parameters.values(), self.restored)
        files = {part.file for parameter in read for part in parameter.parts}
        return files | self.source.listing.side_files.keys()

    @property
    def schemes(self) -> list[Scheme]:
        """Those of the linear layers, and then of the routed experts."""
        return list(chain(*self.output.linear_schemes)) if self.output else []

    def verdicts(self, sizes: Sequence[int]) -> list[EngineVerdict]:
        assert self.output
        return _verdicts(self.output, self.support, self.settings.reader.engine, sizes)

    def with_notes(self, notes: Iterable[Note]) -> "Conversion":
        return replace(self, plan=replace(self.plan, notes=(*self.plan.notes, *notes)))


def plan_conversion(request: Request, inputs: Inputs) -> Conversion:
    """Plan the output. `verdicts.py` says whether the engines allow it."""
    source, templates, adapter, _, scales, calibration, rounded, is_calibrated = inputs
    tensors, dropped, notes = check_source(source, request, bool(templates.source))
    settings = resolve(request, templates, Shapes(source.rules, tensors, scales.inputs))
    decisions = assign(settings, tensors)
    selection.check_selection(decisions, settings, source.name)
    notes += [*inputs.notes, *_notes_on(decisions, settings, source)]

    made = Units(source, settings, scales, rounded).of_all(decisions)
    units = [unit for of_tensor in made for unit in of_tensor]
    if request.kv_cache == STATIC:
        units += kv_cache.static_units(tensors, settings, scales.kv)
    restored = _restored(tensors, settings, notes)
    units += map(copied, restored)
    files = plan_files(units, source.listing.side_files, request.max_shard_size)

    source = _without_stale_file_name(source, files)
    output = quantized_output(source, units, settings, notes)
    support, source_card = EngineSupport.of(output), _card_of(source)
    recorded = record.recorded_choices(
        settings, decisions, scales, calibration, adapter, is_calibrated
    )
    follows_default = settings.reader.is_default and (is_barred(output.config) or settings.keep_for)
    facts = card.Facts(
        origin=source.listing.origin,
        adapter=adapter,
        settings=settings,
        flags=record.flags_of(recorded, settings, bool(follows_default)),
        kept=_kinds_kept(decisions, source.unmerged, were_quantized=False),
        dequantized=_kinds_kept(decisions, source.unmerged, were_quantized=True),
        source_bytes=_stored_bytes(tensors, source.unmerged),
        output_bytes=sum(file.size for file in files if file.is_shard),
        engines=_verdicts(output, support, None, [1]),
        output=output,
        calibration=calibration,
    )
    write_card = partial(card.write_card, source_card, facts)
    files += _json_files(repeating_files(output.config, settings))
    notes += card.notes_on(source_card)
    plan = Plan.of(files, write_card(None), output.config, source.listing.origin, recorded, notes)
    return Conversion(
        plan=replace(plan, card_with=write_card if settings.source else None),
        source=source,
        settings=settings,
        decisions=decisions,
        made=made,
        dropped=dropped,
        scales=scales,
        calibration=calibration,
        restored=restored,
        output=output,
        support=support,
    )


def plan_dequantizing(
    request: Request, inputs: Inputs, documents: Mapping[str, Document]
) -> Conversion:
    """`documents` are further JSON files for the output, by their names."""
    source, adapter = inputs.source, inputs.adapter
    tensors, dropped, notes = check_quantized_source(source, has_adapter=bool(adapter))
    settings = resolve_groups(request, Templates(), source.rules)
    kind = Classification(Role.OTHER, "every weight becomes bf16")
    decisions = [Decision(tensor, None, kind.why, kind, By.FIXED) for tensor in tensors]
    made = Units(source, settings, inputs.scales, None).of_all(decisions)
    units = [unit for of_tensor in made for unit in of_tensor]
    files = plan_files(units, source.listing.side_files, request.max_shard_size)

    source, origin = _without_stale_file_name(source, files), source.listing.origin
    text = _card_of(source)
    plan = Plan.of(
        [*files, *_json_files(documents)],
        card.write_merged_card(text, origin, adapter) if adapter else text,
        with_quantization(without_fp4_experts(source.config), None),
        origin,
        record.recorded_dequantizing(settings, adapter),
        [*notes, *inputs.notes],
    )
    return Conversion(
        plan=plan, source=source, settings=settings, decisions=decisions, made=made, dropped=dropped
    )


def _notes_on(decisions: Sequence[Decision], settings: Settings, source: Checkpoint) -> list[Note]:
    return [
        *settings.notes,
        *selection.selection_notes(decisions),
        *kv_cache.check_kv_choice(settings),
        *input_scales.static_notes(decisions, settings),
        *selection.source_notes(source.unmerged, settings, decisions),
        *selection.rounding_notes(settings, decisions),
    ]


def _restored(tensors: Sequence[Tensor], settings: Settings, notes: list[Note]) -> list[Parameter]:
    """Return what is copied from the reference, and note the tensors that only one side has."""
    if not (reference := settings.reference):
        return []
    model, restores = settings.rules.architecture, settings.request.restore_mtp
    missing, found = like.compare_names(tensors, reference, model, restores)
    notes += found
    return list(like.restored_parameters(missing, reference, settings))


def _without_stale_file_name(source: Checkpoint, files: Iterable[OutputFile]) -> Checkpoint:
    if source.config.get(WEIGHTS_KEY) in (None, *(file.name for file in files)):
        return source
    return replace(source, config={k: v for k, v in source.config.items() if k != WEIGHTS_KEY})


def _card_of(source: Checkpoint) -> bytes:
    text = without_entries(source.listing.card)
    return card.source_card_of(text) if source.unmerged.quantized else text


def _json_files(documents: Mapping[str, Document]) -> list[OutputFile]:
    return [OutputFile.of(name, render_document(document)) for name, document in documents.items()]


def _stored_bytes(tensors: Iterable[Tensor], source: Checkpoint) -> int:
    stored = (source.tensors.get(tensor.name, tensor) for tensor in tensors)
    scales = {parameter.scales for parameter in source.parameters.values() if parameter.scales}
    return sum(tensor.size for tensor in (*stored, *scales))


def _verdicts(
    output: Checkpoint, support: EngineSupport | None, named: Engine | None, sizes: Sequence[int]
) -> list[EngineVerdict]:
    if support:
        return support.verdicts(named, sizes)
    return untested_verdicts(
        named, f"how it reads the config is not known, since {why_unmodelled(output)}"
    )


def _kinds_kept(
    decisions: Sequence[Decision], source: Checkpoint, were_quantized: bool
) -> list[str]:
    left = (d.tensor.name for d in decisions if not d.group and d.kind.role is not Role.OTHER)
    if not (kept := [name for name in left if (name in source.schemes) == were_quantized]):
        return []
    quantized = (d.tensor.name for d in decisions if d.group)
    templates = {template_of(name) for name in quantized if not is_later_expert(name)}
    kinds = set()
    for name in kept:
        if (template := template_of(name)) in templates:  # partly quantized, so name each module
            kinds.add(experts_module(name) or module_of(name))
        else:
            kinds.add(module_of(template))
    return in_order(kind for kind in kinds if "norm" not in kind.rpartition(".")[2])
