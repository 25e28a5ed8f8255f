"""The planner: from a source's headers and the choices to every output file and its jobs.

Converting, requantizing and dequantizing differ only in the scheme that each weight gets.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from fp8convert.engines.barring import barred, is_barred
from fp8convert.engines.engines import Engine
from fp8convert.engines.limits import Linear, in_parts
from fp8convert.engines.support import (
    EngineSupport,
    EngineVerdict,
    untested_verdicts,
    why_unmodelled,
)
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import (
    with_quantization,
    without_fp4_experts,
)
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
from fp8convert.planning import card, defaults, input_scales, kv_cache, like, verdicts
from fp8convert.planning.card_entries import without_entries
from fp8convert.planning.choices import Choices, encoding_of, record_choices
from fp8convert.planning.config import output_config, repeating_files
from fp8convert.planning.layout import Plan
from fp8convert.planning.selection import (
    By,
    Decision,
    Selector,
    check_experts,
    check_selection,
    choice_notes,
    selection_notes,
    share_quantized,
)
from fp8convert.planning.shards import plan_files
from fp8convert.planning.source import check_source
from fp8convert.planning.target import (
    choose_blocks,
    choose_format,
    for_interleaved_experts,
    only_experts,
)
from fp8convert.planning.units import Unit, Units, copied
from fp8convert.storage.documents import Document, render_document
from fp8convert.storage.listing import LEAVE_OUT, WEIGHTS_KEY
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.jobs import OutputFile


@dataclass(frozen=True)
class Conversion:
    plan: Plan
    source: Checkpoint
    source_files: Collection[str]
    choices: Choices  # with its format and block settled
    decisions: Sequence[Decision]
    made: Sequence[Sequence[Unit]]  # for each decision
    dropped: Sequence[Tensor]  # static scales of the source
    restored: Sequence[Tensor]  # from the reference
    output: Checkpoint | None  # if it is quantized, with one expert for each layer
    support: EngineSupport | None  # of the output, if it is known how engines read it

    def verdicts(self, sizes: Sequence[int]) -> list[EngineVerdict]:
        assert self.output
        return _verdicts(self.output, self.support, self.choices.engine, sizes)


def plan_conversion(
    source: Checkpoint,
    choices: Choices,
    notes: Iterable[Note] = (),
    documents: Mapping[str, Document] | None = None,
) -> Conversion:
    """`documents` are further JSON files for the output, by their names."""
    asked = choices
    tensors, dropped, source_notes = check_source(source, choices)
    notes = [*source_notes, *notes]
    choices, decisions, experts_layout = _decide(source, tensors, choices, notes)
    made = Units(source, choices, experts_layout).of_all(decisions)
    units = [unit for own in made for unit in own]
    if choices.kv_cache == "static":
        units += kv_cache.static_units(tensors, source.rules, choices)
    restored: list[Tensor] = []
    if choices.like:
        restored, like_notes = like.compare_names(
            tensors, choices.like, source.rules.architecture, choices.restore_mtp
        )
        restored = like.with_input_scales(restored, choices.like, choices)
        units += _restored_units(restored, choices.like, choices)
        notes += like_notes
    files = plan_files(units, source.listing.side_files, choices.max_shard_size)

    recorded = record_choices(choices)
    if source.listing.leave_out:
        recorded[LEAVE_OUT] = list(source.listing.leave_out)
    if source.config.get(WEIGHTS_KEY) not in (None, *(file.name for file in files)):
        config = {key: value for key, value in source.config.items() if key != WEIGHTS_KEY}
        source = replace(source, config=config)
    own_card = without_entries(source.listing.card)
    own_card = card.source_card_of(own_card) if source.unmerged.quantized else own_card
    config = with_quantization(without_fp4_experts(source.config), None)
    output, support, text, card_with, documents = None, None, own_card, None, dict(documents or {})
    if choices.dequantize and choices.lora:
        text = card.write_merged_card(own_card, source.listing.origin, choices.lora)
    elif not choices.dequantize:
        output = _quantized_output(source, units, choices, notes)
        config, keeper = output.config, defaults.engine_to_keep_for(choices, source.rules)
        documents |= repeating_files(config, choices)
        if support := EngineSupport.of(output):
            if choices.is_default:
                changed = keeper or (choices.scheme_name != asked.scheme_name and not asked.experts)
                share = share_quantized(decisions) if changed else 1
                verdicts.check_default(support, share, partial(_trial, source, asked))
            verdicts.check_implied_engine(support, choices)
            verdicts.check_named_engine(support, choices)
            notes += verdicts.engine_notes(support, choices)
        notes += card.notes_on(own_card)
        facts = card.Facts(
            source.listing.origin,
            recorded,
            choices,
            kept=_kinds_kept(decisions, source.unmerged, were_quantized=False),
            dequantized=_kinds_kept(decisions, source.unmerged, were_quantized=True),
            source_bytes=_stored_bytes(tensors, source.unmerged),
            output_bytes=sum(file.size for file in files if file.is_shard),
            engines=_verdicts(output, support, None, [1]),
            schemes=output.linear_schemes,
            has_input_scales=any(map(output.input_scale, output.global_scales)),
            follows_default=choices.is_default and (is_barred(config) or bool(keeper)),
        )
        text = card.write_card(own_card, facts)
        card_with = partial(card.write_card, own_card, facts) if choices.requantize else None

    files += (OutputFile.of(name, render_document(one)) for name, one in documents.items())
    plan = Plan.of(files, text, config, source.listing.origin, recorded, notes)
    plan = replace(plan, card_with=card_with)
    read = {unit.source for unit in units if unit.source} | source.listing.side_files.keys()
    read |= {scales.file for scales in chain(source.scales.values(), source.global_scales.values())}
    read |= {decision.tensor.file for decision in decisions}
    return Conversion(
        plan, source, read, choices, decisions, made, dropped, restored, output, support
    )


def _quantized_output(
    source: Checkpoint, units: Sequence[Unit], choices: Choices, notes: list[Note]
) -> Checkpoint:
    outputs = (unit.output for unit in units if not is_later_expert(unit.output.tensor.name))
    output = source.with_parameters(outputs, output_config(source, units, choices, notes))
    if defaults.bars_transformers(choices, output):
        is_in_blocks = all(scheme.is_block for scheme in output.all_schemes)
        return replace(output, config=barred(output.config, is_in_blocks))
    return output


def _trial(source: Checkpoint, asked: Choices, engine: Engine) -> float:
    choices = replace(asked, engine=engine, format=asked.format if asked.encodings else None)
    conversion = plan_conversion(source, choices)
    return share_quantized(conversion.decisions)


def _decide(
    source: Checkpoint, tensors: Sequence[Tensor], choices: Choices, notes: list[Note]
) -> tuple[Choices, list[Decision], str]:
    """Settle the format and the block, which weights are quantized, and the experts' layout."""
    if choices.dequantize:
        kind = Classification(Role.OTHER, "every weight becomes bf16")
        return choices, [Decision(t, False, kind.why, kind, By.FIXED) for t in tensors], "keep"
    asked = choices
    choices, for_engine = defaults.follow_family(choices, source.rules)
    choices, for_family = for_interleaved_experts(choices, source.rules)
    selector = Selector(source.rules, choices, source.unmerged)
    decisions = selector.decide(tensors)
    check_experts(decisions, choices, source.name)
    check_selection(decisions, choices, source.name)
    decisions, unreached = input_scales.keep_unreached(decisions, choices, source.rules)
    linears = in_parts(_linears(decisions, source.unmerged.own_tables), source.rules.architecture)
    if choices.experts and not choices.encodings and all(linear.routed for linear in linears):
        choices = only_experts(replace(choices, experts_only=True))
    choices, format_notes = choose_format(choices, routed=any(linear.routed for linear in linears))
    if ragged := defaults.why_channel(choices, linears):
        notes.append(Note(f"The scheme is channel, since no block fits: {ragged}."))
        return _decide(source, tensors, defaults.with_scheme(asked, "channel"), notes)
    choices, block_notes = choose_blocks(choices, linears)
    notes += [*selection_notes(decisions), *for_engine, *for_family, *format_notes, *block_notes]
    notes += [
        *kv_cache.check_kv_choice(choices),
        *input_scales.static_notes(decisions, choices),
        *unreached,
        *choice_notes(source.unmerged, choices, decisions),
    ]
    return choices, decisions, selector.layout


def _stored_bytes(tensors: Iterable[Tensor], source: Checkpoint) -> int:
    stored = (source.tensors.get(tensor.name, tensor) for tensor in tensors)
    every = chain(stored, dict.fromkeys(source.scales.values()))
    return sum(tensor.size for tensor in every)


def _linears(decisions: Sequence[Decision], tables: Collection[str]) -> Iterator[Linear]:
    """Yield the matrices to quantize, with one expert for each layer."""
    for tensor, quantize, _, _, _, fused, _, _ in decisions:
        if quantize and fused:
            rows, cols = Parameter(tensor, fused=fused).shape
            name = f"{fused.module}.0.{fused.parts[0]}.weight"
            yield Linear(name, rows // len(fused.parts), cols, routed=True)
        elif quantize and not (is_later_expert(tensor.name) or tensor.name in tables):
            yield Linear(tensor.name, tensor.shape[0], tensor.shape[1], ".experts." in tensor.name)


def _restored_units(
    tensors: Sequence[Tensor], reference: Checkpoint, choices: Choices
) -> Iterator[Unit]:
    for parameter in map(reference.parameter, tensors):
        ours = replace(encoding_of(parameter.tensor.name, choices).scheme, recipe=None)
        if (theirs := parameter.scheme) and theirs != ours:
            raise Fp8ConvertError(
                f"--restore-mtp copies {theirs.scale_dtype} scales of {theirs} blocks, which the "
                "rest would not have. Leave the block and the scale dtype to --like."
            )
        yield copied(parameter)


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
    left = (d.tensor.name for d in decisions if not d.quantize and d.kind.role is not Role.OTHER)
    if not (kept := [name for name in left if (name in source.schemes) == were_quantized]):
        return []
    quantized = (d.tensor.name for d in decisions if d.quantize)
    templates = {template_of(name) for name in quantized if not is_later_expert(name)}
    kinds = set()
    for name in kept:
        if (template := template_of(name)) in templates:  # partly quantized, so name each module
            kinds.add(experts_module(name) or module_of(name))
        else:
            kinds.add(module_of(template))
    return in_order(kind for kind in kinds if "norm" not in kind.rpartition(".")[2])
