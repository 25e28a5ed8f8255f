"""Turn the options and the rules file into a `Request`, and check what needs no checkpoint."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from typing import Any

from fp8convert.arguments import one_of, parse_size
from fp8convert.commands.aliases import as_patterns, is_for_peer, peers_recipes, without_aliases
from fp8convert.commands.options import read_numbers, read_rules
from fp8convert.engines.engines import engine_named
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS, has_static_form
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.model.patterns import Patterns
from fp8convert.planning.kv_cache import parse_kv_scales
from fp8convert.planning.request import (
    BF16,
    UNIT,
    Choice,
    KvScales,
    PlainOptions,
    Request,
    Template,
    TextOrigin,
)
from fp8convert.planning.resolve import check_request
from fp8convert.planning.storing import General, group_for
from fp8convert.planning.templates import experts_in
from fp8convert.quant.aliases import ALIASES
from fp8convert.quant.recipes import DEFAULT_RECIPE, check_recipe_is_used, parse_scale_dtype
from fp8convert.quant.schemes import BLOCK_FP8, SCHEMES, Scheme, parse_scheme
from fp8convert.storage.documents import Document
from fp8convert.storage.sources import HUB_ID

_LEAST_SHARD = 1000
_OF_EXPERTS = re.compile(r"(?<![\w{,|(])experts(?![\w},|)])")
Said = Mapping[str, Any]  # options without aliases, or a group of the rules


def parse_request(options: Said, text: TextOrigin | None = None) -> Request:
    """`text` is the calibration text that the options name."""
    has_reference = bool(options.get("like"))
    for key in "like_base", "restore_mtp":
        if options.get(key) and not has_reference:
            raise Fp8ConvertError(f"--{key.replace('_', '-')} needs --like. Add it.")
    rules = read_rules(options.get("rules"))
    flags, in_rules = _template_of(options, has_reference), _in_rules(rules or {}, has_reference)
    choices = flags.rest, in_rules.rest, *in_rules.groups
    request = Request(
        **vars(flags),
        **vars(_plain(options)),
        rules=rules,
        in_rules=in_rules,
        keep=as_patterns(options.get("keep", ())),
        quantize=as_patterns(options.get("quantize", ())),
        leave_out=tuple(sorted(set(as_patterns(options.get("leave_out", ()))))),
        for_peer=is_for_peer(options),
        requantize=bool(options.get("requantize")),
        restore_mtp=bool(options.get("restore_mtp")),
        kv_cache=options.get("kv_cache"),
        kv_scales=_kv_scales(options, any(choice.activations == STATIC for choice in choices)),
        calibration_text=text,
    )
    if request.calibrate:
        _refuse_peers_bytes(options, choices)
    Patterns(request.keep + request.quantize)  # raises for an expression that does not compile
    if not (has_reference or request.requantize):  # else that model may have the scheme
        check_request(request)
    return request


def _refuse_peers_bytes(options: Said, choices: Iterable[Choice]) -> None:
    named = (name for choice in choices for name in peers_recipes(choice.recipe))
    if recipe := next((name for name in named if "=" not in name), None):
        raise Fp8ConvertError(
            f"The recipe {recipe} is for another tool's exact bytes, and --calibrate chooses other "
            "codes. Drop one of them."
        )
    if options.get("like_base"):
        raise Fp8ConvertError(
            "--like-base finds the recipe of a release's exact bytes, and --calibrate chooses "
            "other codes. Drop one of them; --like works with both."
        )


def _plain(options: Said) -> PlainOptions:
    plain = PlainOptions(**{f.name: options.get(f.name, f.default) for f in fields(PlainOptions)})
    if plain.base_model and not HUB_ID.fullmatch(plain.base_model):
        text = f"--base-model '{plain.base_model}' is not a Hub id. Write it as ORG/NAME."
        raise Fp8ConvertError(text)
    if (size := plain.max_shard_size) is None:
        return plain
    if parse_size(size) < _LEAST_SHARD:
        raise Fp8ConvertError(f"--max-shard-size is {size} bytes. Give it a unit, as in 5GB.")
    return replace(plain, max_shard_size=parse_size(size))


def _template_of(options: Said, has_reference: bool) -> Template:
    formats = [name for name, format in FORMATS.items() if format.writable or has_reference]
    one_of("--format", options.get("format"), formats)
    one_of("--experts", experts := options.get("experts"), SCHEMES, ALIASES)
    scheme, size = options.get("scheme"), options.get("block", "auto")
    # --block is for whichever of the two can have blocks.
    sizes_experts = experts and (experts == "block" or scheme == BF16)
    if sizes_experts and scheme not in (None, "block"):
        options = {**options, "block": "auto"}
    return Template(
        rest=_choice_of(options),
        experts=experts and experts_in(experts, _block(experts, size) if sizes_experts else None),
        format=options.get("format"),
        engine=engine_named(options["engine"]) if options.get("engine") else None,
    )


def _choice_of(said: Said) -> Choice:
    one_of("--activations", said.get("activations"), [DYNAMIC, STATIC])
    one_of("--scheme", scheme := said.get("scheme"), [*SCHEMES, BF16], ALIASES)
    return Choice(
        patterns=as_patterns(said.get("match", ())),
        scheme=scheme,
        block=_block(None if scheme == BF16 else scheme, said.get("block", "auto")),
        recipe=said.get("recipe") or None,
        scale_dtype=parse_scale_dtype(said["scale_dtype"]) if said.get("scale_dtype") else None,
        activations=said.get("activations"),
    )


def _block(name: str | None, size: Any) -> Scheme | None:
    """Return the scheme that a size stands for, or None if the model's shapes are to decide."""
    if size == "auto":
        return None
    scheme = parse_scheme(size)
    if name and scheme.block == SCHEMES[name].block and not SCHEMES[name].is_block:
        return SCHEMES[name]
    if name and scheme.name != name:
        raise Fp8ConvertError(
            f"--block {scheme} belongs to the {scheme.name} scheme, not {name}. Drop one of them."
        )
    return scheme


def _in_rules(rules: Document, has_reference: bool) -> Template:
    """A group's keys mean what the flags of the same names do."""
    choices, place = list[Choice](), "the rules"
    try:
        output = {key: rules.get(key) for key in ("format", "engine")}
        template = _template_of(without_aliases(output, True), has_reference)
        for number, group in enumerate(rules.get("groups", ()), 1):
            place = f"group {number} of the rules"
            if choices and not choices[-1].patterns:
                raise Fp8ConvertError("The group before it takes all the rest. Put that one last.")
            choices.append(_group_of(group))
    except Fp8ConvertError as error:
        raise Fp8ConvertError(f"In {place}: {error}") from error
    rest = choices.pop() if choices and not choices[-1].patterns else Choice()
    return replace(template, groups=tuple(choices), rest=rest)


def _group_of(group: Document) -> Choice:
    if "scheme" not in group:
        raise Fp8ConvertError('It has no "scheme". Add one, such as block, nvfp4 or bf16.')
    is_unit = group.get("activations") == UNIT
    said = without_aliases(group | {"activations": DYNAMIC} if is_unit else group, True)
    choice = _choice_of(said)
    routed = bool(choice.patterns) and all(map(_OF_EXPERTS.search, choice.patterns))
    choice = replace(choice, routed=routed, unit_scales=is_unit)
    Patterns(choice.patterns)
    if choice.scheme == BF16:
        if others := sorted(group.keys() - {"match", "scheme"}):
            raise Fp8ConvertError(f'bf16 has no "{others[0]}". Remove that key.')
        return choice
    scheme = choice.exact_scheme or BLOCK_FP8
    check_recipe_is_used(choice.recipe or DEFAULT_RECIPE, [scheme.name])
    group_for(choice, scheme, None, General(DEFAULT_RECIPE, None, False))  # raises if they clash
    if is_unit and not (scheme.has_global_scale and choice.patterns):
        text = f'"{UNIT}" activations are for a group that matches routed experts, in nvfp4.'
        raise Fp8ConvertError(f"{text} Choose dynamic or static.")
    if choice.activations == STATIC and not has_static_form(scheme):
        raise Fp8ConvertError(
            f"The {scheme.name} scheme has no static activations. Choose tensor, channel or nvfp4."
        )
    return choice


def _kv_scales(options: Said, calibrates_inputs: bool) -> KvScales | None:
    cache, path = options.get("kv_cache"), options.get("kv_scales")
    one_of("--kv-cache", cache, [DYNAMIC, STATIC])
    given = sum(option is not None for option in (path, options.get("kv_text")))
    if cache != STATIC and given:
        raise Fp8ConvertError("--kv-scales and --kv-text are for --kv-cache static. Add that.")
    calibrates = options.get("calibration_text") or options.get("calibrate") or calibrates_inputs
    if cache == STATIC and (given > 1 or not (given or calibrates)):
        raise Fp8ConvertError(
            "A static KV cache needs its scales from one place. Give --kv-scales FILE, or "
            "--kv-text FILE to calibrate them."
        )
    return None if path is None else parse_kv_scales(read_numbers(path), str(path))
