"""The settings as the manifest keeps them, and as the flags that give them again."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields

from fp8convert.formats.config import STATIC
from fp8convert.model.names import in_order, is_later_expert, precision_group
from fp8convert.planning.assign import Decision
from fp8convert.planning.calibrated import CalibratedRounding
from fp8convert.planning.request import ALL_EXPERTS, BF16, UNIT, Choice, PlainOptions, Request
from fp8convert.planning.settings import Settings, StaticScales, WeightGroup
from fp8convert.planning.templates import RECIPES_KEY
from fp8convert.quant.recipes import DEFAULT_RECIPE, recipe_named
from fp8convert.quant.schemes import Block
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Origin
from fp8convert.storage.listing import LEAVE_OUT

INPUT_SCALES = "input_scales"
CALIBRATION = "calibration"
CALIBRATED_SOURCE = "calibrated_source"
RESULTS = INPUT_SCALES, RECIPES_KEY, CALIBRATION, CALIBRATED_SOURCE  # choices that are no flags


def recorded_choices(
    settings: Settings,
    decisions: Iterable[Decision],
    scales: StaticScales,
    calibration: CalibratedRounding | None,
    adapter: Origin | None,
    calibrated_source: bool,
) -> Document:
    """Return the choices for the manifest, keyed by flag. Optional ones appear only if set."""
    request, main, experts = settings.request, settings.main, settings.experts
    text = request.calibration_text if settings.static_inputs or request.calibrate else None
    in_blocks = experts if experts and experts.scheme.is_block else main
    has_scheme = settings.source or settings.scheme_name != "block"
    optional = {
        "requantize": bool(settings.source),
        "scheme": has_scheme and settings.scheme_name,
        "experts": experts and experts.scheme.name,
        "engine": settings.reader.engine_name,
        "rules": settings.recorded_rules,
        "like": settings.reference and asdict(settings.reference.listing.origin),
        "lora": adapter and asdict(adapter),
        "restore_mtp": request.restore_mtp,
        "kv_cache": request.kv_cache,
        "kv_scales": _digest({k: sorted(v.items()) for k, v in (scales.kv or {}).items()}),
        "activations": settings.activations,
        "calibration_text": text and text.digest,
        INPUT_SCALES: _digest(scales.inputs or {}),
        **{field.name: getattr(request, field.name) for field in fields(PlainOptions)},
        CALIBRATION: calibration and json.loads(json.dumps(asdict(calibration))),  # with lists
        CALIBRATED_SOURCE: calibrated_source,
        LEAVE_OUT: list(request.leave_out),
        RECIPES_KEY: settings.records_recipes and _recipes(decisions),
    }
    return {
        "recipe": settings.recipe_name,
        "block": list(in_blocks.scheme.block),
        "keep": sorted(set(request.keep)),
        "quantize": sorted(set(request.quantize)),
        "scale_dtype": str(main.recipe.arithmetic.scale_dtype),
        "format": settings.format.name,
    } | _without_unset(optional)


def recorded_dequantizing(settings: Settings, adapter: Origin | None) -> Document:
    request = settings.request
    optional = {"max_shard_size": request.max_shard_size, "lora": adapter and asdict(adapter)}
    return _without_unset({"dequantize": True, **optional, LEAVE_OUT: list(request.leave_out)})


def _without_unset(choices: Mapping[str, object]) -> Document:
    return {key: value for key, value in choices.items() if value}


def _digest(scales: Mapping[str, object] | Mapping[int, object]) -> str | None:
    text = repr(sorted(scales.items()))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if scales else None


def _recipes(decisions: Iterable[Decision]) -> Document:
    groups = defaultdict[str, set[str]](set)
    for decision in decisions:
        if decision.group and not is_later_expert(decision.tensor.name):
            groups[decision.group.recipe.name].add(precision_group(decision.tensor.name))
    return {recipe: in_order(groups[recipe]) for recipe in sorted(groups)}


def flags_of(recorded: Document, settings: Settings, follows_default: bool) -> list[str]:
    """Return flags that give the same output, with FILE in place of an input file."""
    choices, request = {k: v for k, v in recorded.items() if k not in RESULTS}, settings.request
    if request.calibrate:  # it refuses a peer's recipe by name, though a default may be one
        choices["recipe"] = request.rest.recipe
        if settings.calibrates_cache:
            choices["kv_scales"] = None
    if settings.is_mix:  # flags would override what its file or its checkpoint says
        said = {
            "recipe": request.rest.recipe,
            "scheme": request.rest.scheme,
            "experts": request.experts and request.experts.scheme,
            "block": request.named_block and str(request.named_block),
            "scale_dtype": request.rest.scale_dtype,
            "format": request.format,
            "activations": request.rest.activations,
        }
        return list(_flags({k: v for k, v in choices.items() if k not in said} | said))
    has_blocks = "block" in (choices.get("scheme", "block"), choices.get("experts"))
    choices["block"] = has_blocks and str(Block(*choices["block"]))
    if follows_default:  # which is written only while no format and no block is named
        del choices["format"], choices["block"]
    return list(_flags(choices))


def _flags(choices: Document) -> Iterator[str]:
    for key, value in _without_unset(choices).items():
        flag = f"--{key.replace('_', '-')}"
        if key in ("like", "lora"):
            yield from (flag, "@".join(filter(None, value.values())))
        elif key in ("rules", "kv_scales", "calibration_text"):
            yield from (flag, "FILE")
        elif value is True:
            yield flag
        else:
            for item in value if isinstance(value, list) else [value]:
                yield from (flag, str(item))


def as_rules(settings: Settings) -> Document:
    """Return the user's rules with what the flags say of the weights, so that they need no flag."""
    request = settings.request
    rules = with_patterns(settings.recorded_rules or {}, request.keep, request.quantize)
    if request.engine:
        rules["engine"] = request.engine.name
    if request.format or request.for_peer or request.named_block:
        rules["format"] = settings.format.name
    has_flags = request.rest != Choice() or request.experts
    groups = list(_groups_as_rules(settings)) if has_flags else []
    return rules | {"groups": groups} if groups else rules


def with_patterns(rules: Document, keep: Sequence[str], quantize: Sequence[str]) -> Document:
    """Add the patterns of --keep and --quantize."""
    rules, kept = dict(rules), rules.get("keep", {})
    if keep:
        kept = kept if isinstance(kept, dict) else {"kept by your rules": kept}
        rules["keep"] = kept | {"named by --keep": list(keep)}
    if quantize:
        rules["quantize"] = list(dict.fromkeys([*rules.get("quantize", ()), *quantize]))
    return rules


def _groups_as_rules(settings: Settings) -> Iterator[Document]:
    request, follows = settings.request, settings.reference or settings.source
    named = {id(group.choice): group for group in settings.named}
    for choice in settings.choices:
        yield {"match": list(choice.patterns)} | _as_rule(named.get(id(choice)), request)
    if request.experts or (settings.experts and not follows):
        yield {"match": [ALL_EXPERTS]} | _as_rule(settings.experts, request)
    if settings.keeps_rest and request.quantize:
        yield {"match": list(request.quantize)} | _as_rule(settings.rest, request)
    if request.rest.names_scheme or request.in_rules.rest.scheme or not follows:
        yield _as_rule(None if settings.keeps_rest else settings.rest, request)


def _as_rule(group: WeightGroup | None, request: Request) -> Document:
    if not group:
        return {"scheme": BF16}
    has_dtype = request.rest.scale_dtype or group.choice.scale_dtype
    rule = {
        "scheme": group.scheme.name,
        "block": group.scheme.is_block and group.why and group.label,
        "recipe": group.recipe != recipe_named(DEFAULT_RECIPE, group.scheme.name)
        and group.recipe.name,
        "scale_dtype": has_dtype and str(group.recipe.arithmetic.scale_dtype),
        "activations": group.has_input_scales and (STATIC if group.calibrated else UNIT),
    }
    return _without_unset(rule)
