"""The output's `quantization_config`, the keys beside it, and the files that repeat it."""

from collections.abc import Sequence
from dataclasses import replace

from fp8convert.engines.barring import barred, is_barred
from fp8convert.engines.skip_list import write_skip_list
from fp8convert.engines.targets import HEAD, config_groups, is_head
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import (
    EXPERT_DTYPE,
    KEY,
    STATIC,
    QuantConfig,
    quantization_config,
    with_bf16_dtype,
    with_quantization,
    without_fp4_experts,
)
from fp8convert.formats.consistency import keys_beside
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT
from fp8convert.messages import Note
from fp8convert.model.families import defaults_for
from fp8convert.model.names import (
    experts_module,
    is_later_expert,
    is_weight_matrix,
    module_of,
    precision_group,
)
from fp8convert.model.rules import NESTED
from fp8convert.planning import kv_cache, like
from fp8convert.planning.settings import Settings
from fp8convert.planning.templates import has_one_fp8_scheme
from fp8convert.planning.units import Unit
from fp8convert.storage.documents import Document


def quantized_output(
    source: Checkpoint, units: Sequence[Unit], settings: Settings, notes: list[Note]
) -> Checkpoint:
    output = source.with_parameters((unit.output for unit in units), source.config)
    quantization = _quantization(units, settings, notes)
    config, reference = without_fp4_experts(source.config), settings.reference
    if reference and _has_config_of(reference, settings):
        quantization = _like(reference, quantization, units, settings)
    if reference and settings.in_full:
        config = _placed_like(reference.config, config, quantization)
    else:
        beside = keys_beside(output)
        config = with_quantization(config | beside, quantization)
    if settings.request.round_to_bf16:
        config = with_bf16_dtype(config)
    if _bars_transformers(settings, output):
        config = barred(config, all(scheme.is_block for scheme in output.all_schemes))
    return replace(output, config=config, quantization=quantization_config(config))


def _quantization(units: Sequence[Unit], settings: Settings, notes: list[Note]) -> Document:
    format, reference = settings.format, settings.reference
    kept, quantized, modules = [], [], {}
    for unit in units:
        name = unit.output.tensor.name
        if not unit.output.scheme:
            kept.append(unit.output.tensor)
        elif not is_later_expert(name):  # a config names a layer's experts as one
            quantized.append(name)
            group = unit.group or settings.group_of(name)
            modules[experts_module(name) or module_of(name)] = group.scheme, group.activations
    skipped = write_skip_list(kept, quantized, settings.rules, format.name)
    cache, cache_notes = kv_cache.output_kv_cache(settings)
    notes += [*cache_notes, *(like.cache_note(reference, cache) if reference else ())]
    groups = config_groups(modules, settings.rules)
    return format.write(QuantConfig(format.name, groups, _has_powers(settings), skipped, cache))


def _has_powers(settings: Settings) -> bool:
    """transformers rounds the scales of a checkpoint whose config says so."""
    fp8 = [group for group in settings.used if not group.scheme.element.packed] or [settings.main]
    reference = settings.reference if settings.request.restore_mtp else None
    if reference and reference.quant_config and not reference.quant_config.powers_of_two:
        return False
    return all(group.recipe.arithmetic.has_powers_of_two for group in fp8)


def _has_config_of(reference: Checkpoint, settings: Settings) -> bool:
    theirs = reference.quant_config
    if settings.in_full or not theirs:
        return settings.in_full
    same = (theirs.format, str(theirs.scheme)) == (settings.format.name, str(settings.rest.scheme))
    same &= bool(reference.static_fp8) == settings.static_inputs
    return same and has_one_fp8_scheme(reference) and len(settings.groups) == 1


def _like(
    reference: Checkpoint, quantization: Document, units: Sequence[Unit], settings: Settings
) -> Document:
    precisions = like.precisions_of(reference)
    outputs = ((unit.output.tensor, unit.output.scheme) for unit in units)
    same_set = all(
        precisions.get(precision_group(tensor.name)) == bool(scheme)
        for tensor, scheme in outputs
        if is_weight_matrix(tensor.name, tensor.shape)
    )
    # To vLLM and SGLang the head is no `Linear`, whatever the reference's config takes it for.
    if settings.format.name == COMPRESSED_TENSORS and any(map(is_head, reference.schemes)):
        same_set &= HEAD in str((reference.quantization or {}).get("config_groups"))
    return like.config_like(reference.quantization or {}, quantization, settings.format, same_set)


def _bars_transformers(settings: Settings, output: Checkpoint) -> bool:
    reader, reference = settings.reader, settings.reference
    words = {reader.word, settings.scheme_name, settings.format.name}
    if settings.static_inputs:
        words.add(STATIC)
    if settings.is_mix:
        words.update(scheme.name for scheme in output.all_schemes)
    if reference and not reader.engine and is_barred(reference.config):
        words.add("default")  # as the reference was
    for scheme in output.linear_schemes[1]:
        words |= {"experts", f"{scheme.name}-experts"}
    return bool(defaults_for(output.rules.architecture.model_type, words).get("bar"))


def repeating_files(config: Document, settings: Settings) -> dict[str, Document]:
    """Return ModelOpt's second file, which NVIDIA's hybrids in the fp8 format have too."""
    quantization, format = quantization_config(config) or {}, settings.format
    is_hybrid = settings.in_full and format.name == FP8 and "quant_algo" in quantization
    return (FORMATS[MODELOPT] if is_hybrid else format).files(quantization)


def _placed_like(theirs: Document, config: Document, quantization: Document) -> Document:
    """Put it where the reference has it, with the key that the reference has beside it."""
    config = {
        key: value for key, value in with_quantization(config, None).items() if key != EXPERT_DTYPE
    }
    config |= {key: theirs[key] for key in theirs.keys() & {EXPERT_DTYPE}}
    for name in NESTED if KEY not in theirs else ():
        if isinstance(config.get(name), dict) and KEY in theirs.get(name, ()):
            return config | {name: config[name] | {KEY: quantization}}
    return config | {KEY: quantization}
