"""Open the files that the planner needs, and plan."""

from collections import Counter
from dataclasses import replace
from typing import Any

from fp8convert.arguments import PathLike
from fp8convert.commands.options import (
    Options,
    as_patterns,
    asked_dtype,
    asked_experts,
    asked_scheme,
    checked_recipe,
    parse_choices,
)
from fp8convert.commands.planned import checked
from fp8convert.commands.sources import read_source
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text, built_in, read_text
from fp8convert.formats import FORMATS, PARAMS, format_of, has_static_form
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoint, sample_scales
from fp8convert.formats.config import STATIC
from fp8convert.formats.vendors import MISTRAL
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.listing import merged_listing
from fp8convert.messages import Note, Progress
from fp8convert.planning import like
from fp8convert.planning.choices import Choices, TextOrigin, with_schemes
from fp8convert.planning.input_scales import groups_to_calibrate
from fp8convert.planning.planner import Conversion, plan_conversion
from fp8convert.quant.devices import Device
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.quant.schemes import BLOCK_FP8, SCHEMES, are_powers_of_two, parse_scheme
from fp8convert.storage.account import settle
from fp8convert.storage.listing import Listing
from fp8convert.storage.sources import JoinedFiles, locate

_CPU = Device("cpu")


def prepare(
    src: PathLike,
    options: Options,
    *,
    download: bool = False,
    calibrate: bool = False,
    dequantize: bool = False,
    device: Device = _CPU,
    report: Progress | None = None,
) -> tuple[Conversion, JoinedFiles]:
    """`device` and `report` are for the calibration."""
    choices, files, notes = parse_choices(options), JoinedFiles(), list[Note]()
    text = _calibration_text(options)
    notes += text.notes if text else ()
    globs = tuple(sorted(set(as_patterns(options.get("leave_out", ())))))
    listing = read_source(src, download, options.get("config_from"), globs, choices.restore_mtp)
    if (lora := options.get("lora")) is None:
        source = base = read_checkpoint(_settled(listing, globs), choices.rules)
    else:
        base, adapter = read_checkpoint(listing, choices.rules), Adapter(lora, download, globs)
        source = read_checkpoint(_settled(merged_listing(base, adapter), globs), choices.rules)
        choices = replace(choices, lora=adapter.files.origin)
    files.add(source.listing)
    choices = replace(choices, dequantize=dequantize)
    path = options.get("like")
    reference = read_checkpoint(files.add(locate(path)), choices.rules) if path else None
    followed = reference or (base if options.get("requantize") and base.quantized else None)
    if _needs_static_scheme(options, choices, followed):
        options = options | {"scheme": "tensor"}
        recipe, tensor = options.get("recipe") or DEFAULT_RECIPE, SCHEMES["tensor"]
        choices = with_schemes(
            choices, recipe, tensor, asked_experts(options), asked_dtype(options)
        )
        notes.append(Note("The scheme is tensor, since blocks have no static activations."))
    if reference:
        choices, found = follow(reference, options, choices, files)
        notes += found
    if options.get("requantize") and base.quantized:
        choices, found = _requantizing(base, options, choices)
        notes += found
    elif options.get("requantize"):
        notes.append(Note("The source is not quantized, so --requantize changes nothing."))
    documents = {}
    if dequantize and format_of(base.quantization) is FORMATS[MISTRAL]:
        documents[PARAMS] = source.files.document(PARAMS)
        del documents[PARAMS]["quantization"]
        advice = (
            "Mistral's loaders find only shards named consolidated*.safetensors, so rename these."
        )
        notes.append(Note(advice, warning=True))
    of_cache = choices.kv_cache == STATIC and choices.kv_scales is None
    if text and choices.static_inputs:
        choices = replace(choices, calibration_text=TextOrigin(text.name, text.digest))
    elif text and not of_cache:
        raise Fp8ConvertError(
            "--calibration-text is for --activations static, or for --kv-cache static without "
            "--kv-scales. Add one of those."
        )
    conversion = plan_conversion(source, checked_recipe(choices, options), notes, documents)
    conversion = checked(conversion, files)
    if calibrate and (of_cache or choices.static_inputs):  # it is slow, so it follows every check
        check_installed()
        from fp8convert.evaluate import calibration

        report = report or Progress(False)
        scales = calibration.calibrate(
            files,
            source,
            text or built_in(FOR_CALIBRATION),
            kv_cache=of_cache,
            inputs=groups_to_calibrate(conversion.decisions, conversion.choices),
            device=calibration.device_for(device, report),
            report=report,
        )
        notes += scales.notes
        if choices.static_inputs:
            choices = replace(choices, input_scales=scales.input_scales)
            notes += calibration.text_notes(scales)
        choices = replace(choices, kv_scales=scales.kv_scales) if of_cache else choices
        conversion = checked(plan_conversion(source, choices, notes), files)
    return conversion, files


def _settled(listing: Listing, globs: tuple[str, ...]) -> Listing:
    return replace(listing, account=settle(listing.account, globs), leave_out=globs)


def _calibration_text(options: Options) -> Text | None:
    paths = dict.fromkeys(filter(None, (options.get("calibration_text"), options.get("kv_text"))))
    texts = list(map(read_text, paths))
    if len({text.digest for text in texts}) > 1:
        raise Fp8ConvertError(
            "--calibration-text and --kv-text differ, and one text gives all the scales. Drop "
            "--kv-text."
        )
    return texts[0] if texts else None


def _needs_static_scheme(options: Options, choices: Choices, followed: Checkpoint | None) -> bool:
    """Return whether nobody chose the scheme, and the usual one has no static activations."""
    chosen = options.get("scheme") or choices.block_from or not choices.scheme.is_block
    if chosen or not choices.static_inputs:
        return False
    config = followed.quant_config if followed else None
    is_static = options.get("like") and config and STATIC in config.activations
    return not (followed and (is_static or has_static_form(followed.scheme)))


def shared_fields(conversion: Conversion, files: JoinedFiles) -> dict[str, Any]:
    """Return the fields that the results of `convert` and `plan` share."""
    choices = conversion.choices
    counts = Counter(decision.quantize for decision in conversion.decisions)
    return {
        "revision": files.origin.revision,
        "recipe": choices.recipe_name,
        "scheme": choices.scheme_name,
        "experts": choices.experts and choices.experts.name,
        "block": tuple(choices.scheme.block),
        "scale_dtype": str(choices.recipe.arithmetic.scale_dtype),
        "format": choices.format,
        "tensors_quantized": counts[True],
        "tensors_kept": counts[False],
        "source_bytes": sum(files.sizes[name] for name in conversion.source_files),
        "output_bytes": conversion.plan.output_bytes,
        "requantized": choices.requantize,
    }


def follow(
    reference: Checkpoint, options: Options, choices: Choices, files: JoinedFiles
) -> tuple[Choices, list[Note]]:
    """Take from the --like reference whatever the user has not chosen."""
    if fault := like.fault_of_reference(reference):
        raise Fp8ConvertError(
            f"{reference.name} cannot be followed. {fault} Give --like another release."
        )
    scheme, experts, dtype = asked_scheme(options), asked_experts(options), asked_dtype(options)
    if not options.get("scheme"):
        scheme = scheme or parse_scheme(str(reference.scheme))
        experts = experts or like.experts_of(reference)
    if name := options.get("recipe"):
        how = "as you asked"
    elif path := options.get("like_base"):
        from fp8convert.compare.explanations import identify

        base = read_checkpoint(files.add(locate(path)), choices.rules)
        name, how = identify(files, base, reference)
    else:
        fixed = bool(scheme and scheme.fixed_scales and not reference.has_fp4)
        powers = fixed or are_powers_of_two(sample_scales(files, reference)).all()
        name = like.assumed_recipe(like.scale_dtype_of(reference), bool(powers))
        how = "which is assumed from its scales; --like-base finds it, and --recipe overrides it"
    if reference.static_fp8:
        named = asked_scheme(options) or SCHEMES.get(options.get("scheme") or "")
        can = all(map(has_static_form, filter(None, (named, asked_experts(options)))))
        activations = options.get("activations") or (STATIC if can else None)
        choices = replace(choices, activations=activations)
    choices = like.choices_like(reference, choices, name, scheme, experts, dtype)
    if options.get("recipe") and name != choices.recipe_name:
        how = f"which is what --recipe {name} gives in its schemes"
    text = f"Like {reference.name}, with recipe {choices.recipe_name}, {how}."
    return choices, [Note(text), *like.activations_notes(reference, choices)]


def _requantizing(
    source: Checkpoint, options: Options, choices: Choices
) -> tuple[Choices, list[Note]]:
    """Take from the source whatever the user has not chosen, so that its codes can be kept.

    With no other option, --requantize converts to the default recipe.
    """
    source.refuse_faults()
    scales = sample_scales(source.files, source)
    scheme, dtype = asked_scheme(options), asked_dtype(options)
    floats = "float-bf16" if (dtype or like.scale_dtype_of(source)) is ScaleDtype.BF16 else "float"
    if not choices.like:
        experts = asked_experts(options)
        changes = (
            scheme,
            experts,
            dtype,
            choices.format,
            choices.engine,
            choices.keep,
            choices.quantize,
        )
        asked = any((*changes, choices.kv_cache, choices.activations, options.get("scheme")))
        needs_powers = dtype is ScaleDtype.E8M0 or (scheme and scheme.fixed_scales)
        stays_float = asked and not needs_powers and not are_powers_of_two(scales).all()
        name = options.get("recipe") or (floats if stays_float else DEFAULT_RECIPE)
        any_block = options.get("scheme") and not scheme and not source.scheme.is_block
        if not options.get("scheme") and (source.experts_scheme or not scheme):
            experts = experts or like.experts_of(source)
        scheme = BLOCK_FP8 if any_block else scheme
        choices = like.choices_to_requantize(source, choices, name, scheme, experts, dtype)
    fp8 = [one for one in (choices.scheme, choices.experts) if one and not one.element.packed]
    keep_codes = all(one.can_store(scales).all() for one in fp8)
    notes = []
    if not (keep_codes or options.get("recipe") or choices.like or asked):
        text = "The source's float scales become powers of two, which rounds each weight again."
        notes.append(Note(f"{text} --recipe {floats} keeps them."))
    rules = choices.rules or source.rules.own or None
    return replace(choices, requantize=True, keep_codes=keep_codes, rules=rules), notes
