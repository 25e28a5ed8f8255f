"""What a conversion takes over from a quantized checkpoint: a `--like` reference, or its source."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fp8convert.engines.engines import sole_reader
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS, has_static_form
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import DYNAMIC, STATIC, Format
from fp8convert.formats.encoding import Encoding
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.vendors import MISTRAL
from fp8convert.messages import Note, some
from fp8convert.model.names import (
    experts_module,
    in_order,
    is_table,
    module_of,
    precision_group,
)
from fp8convert.model.rules import Architecture
from fp8convert.planning.choices import (
    DENSE,
    ROUTED,
    Choices,
    activations_of,
    encoding_of,
    with_schemes,
)
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import Recipe, recipe_named
from fp8convert.quant.schemes import (
    E4M3,
    ELEMENTS,
    NVFP4,
    SCALE_DTYPES,
    Scheme,
    choose_recipe,
    scheme_in_name,
)
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor


def fault_of_reference(reference: Checkpoint) -> str | None:
    """Return why the checkpoint cannot be a `--like` reference, if it cannot."""
    config = reference.quant_config
    if not reference.quantized:
        return "It has no FP8 or FP4 weight."
    if not config or config.format == MISTRAL:
        return "Its config has no quantization_config that fp8convert reads."
    for scheme in (group.scheme for group in config.groups if group.activations == STATIC):
        if not has_static_form(scheme):
            return f"It has static activations in the {scheme.name} scheme, which engines refuse."
    if config.kv_cache and not FORMATS[config.format].writable:
        return f"It has a static KV cache in the {config.format} format."
    if any(len(reference.tensors[name].shape) > 2 for name in reference.global_scales):
        return "Its NVFP4 experts are fused, and fp8convert writes those only one by one."
    return next(iter(reference.faults.values()), None)


def is_plain(model: Checkpoint) -> bool:
    """Return whether it is FP8 in one scheme, in the fp8 or the compressed-tensors format."""
    usual = model.quant_config and model.quant_config.format in (FP8, COMPRESSED_TENSORS)
    one = all(s.plain == model.scheme.plain and s.slabs == 1 for s in model.all_schemes)
    return bool(usual) and one and not model.has_fp4


def experts_of(model: Checkpoint) -> Scheme | None:
    """Return what --experts would be: a scheme of their own, or NVFP4 with static activations."""
    first = next((name for name in model.global_scales if experts_module(name)), None)
    if first and model.input_scale(first):
        return NVFP4
    return model.experts_scheme and model.experts_scheme.plain


def _calibrated_layer(model: Checkpoint) -> str | None:
    dense = (name for name in model.global_scales if not experts_module(name))
    return next((name for name in dense if model.input_scale(name)), None)


def activations_notes(reference: Checkpoint, choices: Choices) -> Iterator[Note]:
    if choices.static_inputs:
        return
    if reference.static_fp8:
        yield Note(f"{reference.name} has static activations, and the output does not.")
    if name := _calibrated_layer(reference):
        text = (
            f"{reference.name} has calibrated FP4 activations, as for {module_of(name)}. Outside "
            "the experts, the output's are 16-bit; --activations static calibrates them."
        )
        yield Note(text, warning=True)
    if experts_of(reference) == NVFP4 and choices.experts and choices.experts.has_global_scale:
        yield Note("The experts' input scales are 1, which needs no calibration.")


def follows_static_stacks(choices: Choices, format: str | None) -> bool:
    """Return whether the reference has fused experts with input scales, as the output can."""
    if not (choices.static_inputs and (like := choices.like) and like.quant_config):
        return False
    same = (like.quant_config.format, like.scheme.plain) == (format, choices.scheme.plain)
    same &= choices.engine in (None, sole_reader(like))
    return same and any(name in like.fused for name in like.static_fp8)


def precisions_of(reference: Checkpoint) -> dict[str, bool]:
    """Map each precision group to whether it is FP8, by its tensors: skip lists are often wrong."""
    matrices = (tensor for tensor in reference.tensors.values() if len(tensor.shape) > 1)
    kept = {precision_group(tensor.name): False for tensor in matrices}
    return kept | {precision_group(tensor.name): True for tensor in reference.quantized}


def scale_dtype_of(reference: Checkpoint) -> ScaleDtype:
    """Return the commonest dtype of FP8's scales or, without those, of FP4's."""
    counts = Counter[str]()
    for name, scales in reference.scales.items():
        if name not in reference.stored:
            counts[scales.dtype] += 1
    return SCALE_DTYPES[counts.most_common(1)[0][0] if counts else reference.scheme.scale_dtype]


def assumed_recipe(dtype: ScaleDtype, powers_of_two: bool) -> str:
    """Guess the recipe. Scales alone cannot tell the float recipes apart."""
    return "ue8m0" if powers_of_two else "qwen" if dtype is ScaleDtype.BF16 else "float"


def choices_like(
    like: Checkpoint,
    asked: Choices,
    name: str,
    scheme: Scheme | None,
    experts: Scheme | None,
    dtype: ScaleDtype | None,
) -> Choices:
    """Use the recipe `name`, and the reference's scale dtype and format where they fit it."""
    theirs, (recipe, chosen) = scale_dtype_of(like), choose_recipe(name, scheme, None)
    if (
        not chosen.fixed_scales
        and theirs in recipe.arithmetic.exact_dtypes
        and like.scheme.element is E4M3
    ):
        dtype = dtype or theirs
    block_from = asked.block_from or ("as in the reference" if scheme else None)
    choices = replace(asked, block_from=block_from, like=like)
    choices = with_schemes(choices, name, scheme, experts, dtype)
    return _in_full(like, choices, name) or _in_format_of(like, choices)


def _in_full(like: Checkpoint, choices: Choices, name: str) -> Choices | None:
    """Take each weight's scheme and names, unless an option asks for something else."""
    assert like.quant_config
    format, experts = like.quant_config.format, choices.experts and choices.experts.plain
    ours = choices.scheme.plain, experts, SCALE_DTYPES[choices.scheme.scale_dtype]
    same = ours == (like.scheme.plain, experts_of(like), SCALE_DTYPES[like.scheme.scale_dtype])
    if choices.static_inputs:  # Quark's input scales for FP4 are not known to mean what ours do
        known = FORMATS[format].writable or not like.global_scales
        same &= known and STATIC in like.quant_config.activations
    else:
        same &= not (like.static_fp8 or _calibrated_layer(like))
    if is_plain(like) or not same or choices.format not in (None, format):
        return None
    recipes = {scheme: recipe_for(scheme, name) for scheme in like.all_schemes}
    schemes = {
        scheme: replace(
            scheme,
            recipe=recipe.arithmetic,
            scale_dtype="F32" if scheme.scale_dtype == "F16" else scheme.scale_dtype,
        )
        for scheme, recipe in recipes.items()
    }
    encodings: dict[str, Encoding] = {}
    for tensor in like.quantized:
        if (group := precision_group(tensor.name)) not in encodings:
            static = like.quant_config.group_of(module_of(tensor.name)).activations == STATIC
            has_inputs = static or tensor.name in like.global_scales
            inputs = like.input_scale(tensor.name) if has_inputs else None
            own = Encoding.of(like.parameter(tensor), inputs)
            encodings[group] = own = own._replace(scheme=schemes[own.scheme])
            if not is_table(tensor.name) and own.scheme.slabs == 1:
                encodings.setdefault(ROUTED if experts_module(tensor.name) else DENSE, own)
    others = tuple(recipe for scheme, recipe in recipes.items() if scheme.element.packed)
    return replace(choices, format=format, encodings=encodings, other_recipes=others)


def recipe_for(scheme: Scheme, name: str) -> Recipe:
    """Return the named recipe or, if a table's scales cannot hold its values, one that fits."""
    dtype = SCALE_DTYPES[scheme.scale_dtype]
    if dtype not in recipe_named(name, scheme.name).arithmetic.exact_dtypes:
        name = assumed_recipe(dtype, dtype is ScaleDtype.E8M0)
    return choose_recipe(name, scheme.plain, dtype)[0]


def choices_to_requantize(
    source: Checkpoint,
    asked: Choices,
    name: str,
    scheme: Scheme | None,
    experts: Scheme | None,
    dtype: ScaleDtype | None,
) -> Choices:
    """Use the recipe `name`, and keep the source's settings where the user chose none."""
    theirs, block_from = source.scheme, asked.block_from
    own = scheme_in_name(name)
    if not scheme and (not own or (experts and own == experts.name)) and theirs.block.has_kernel:
        scheme, block_from = theirs.plain, "as in the source"
    choices = with_schemes(replace(asked, block_from=block_from), name, scheme, experts, dtype)
    return choices if asked.engine else _in_format_of(source, choices)


def requantize_notes(source: Checkpoint, choices: Choices, names: set[str]) -> Iterator[Note]:
    """Warn of what changes in these weights beyond the choices: activations, and a third scheme."""
    changes, merged = defaultdict[tuple[str, str], list[str]](list), []
    for name in (name for name in source.linears if name in names):
        encoding, scheme = encoding_of(name, choices), source.schemes[name]
        first = source.linear_schemes[bool(experts_module(name))][0]
        if scheme.name not in (first.name, encoding.scheme.name):
            merged.append(name)
        if config := source.quant_config:
            theirs, ours = config.group_of(module_of(name)).activations, activations_of(encoding)
            if ours == STATIC and choices.static_inputs:  # as asked
                continue
            if theirs == STATIC or ours == STATIC or theirs not in (DYNAMIC, ours):
                changes[theirs, ours].append(experts_module(name) or module_of(name))
    for (theirs, ours), modules in changes.items():
        ours = ours.replace(STATIC, "FP4 at a static scale of 1")
        text = f"Activations are {theirs} in the source, and {ours} in the output"
        is_partial = len(source.all_schemes) > 1 or len(changes) > 1
        where = f": {some(in_order(set(modules)))}" if is_partial else ""
        step = " --activations static calibrates new scales." * (theirs == STATIC)
        yield Note(f"{text}{where}.{step}", warning=True)
    if merged:
        text = (
            "The output has one scheme for the routed experts and one for the rest, so these "
            f"change theirs: {some(merged)}."
        )
        yield Note(text, warning=True)


def _in_format_of(model: Checkpoint, choices: Choices) -> Choices:
    if not model.quant_config:
        return choices
    if not is_plain(model) or choices.experts:
        return replace(choices, preferred_format=model.quant_config.format)
    if choices.scheme.name != model.scheme.name:
        return choices
    format = choices.format or model.quant_config.format
    engine = sole_reader(model) if format == model.quant_config.format else None
    return replace(choices, format=format, engine=choices.engine or engine)


def compare_names(
    ours: Sequence[Tensor], reference: Checkpoint, model: Architecture, restore_mtp: bool
) -> tuple[list[Tensor], list[Note]]:
    """Return the reference's tensors to restore, and notes on tensors that only one side has."""
    label = reference.name

    def key(tensor: Tensor) -> str:
        return experts_module(tensor.name) or tensor.name

    mine = {key(t): t for t in ours if not is_of_activations(t.name)}
    theirs = {key(t): t for t in reference.tensors.values() if not is_of_activations(t.name)}
    if not any(theirs[name].dtype in ELEMENTS for name in mine.keys() & theirs.keys()):
        raise Fp8ConvertError(
            f"No quantized weight of {label} is in the source: it has "
            f"{reference.quantized[0].name}, and the source has {ours[-1].name}. "
            "Give --like the release of the same model."
        )
    missing = theirs.keys() - mine.keys()
    mtp = {name for name in missing if model.is_mtp(name) and not reference.rules.in_tower(name)}
    if restore_mtp and not mtp:
        raise Fp8ConvertError(
            f"{label} has no multi-token-prediction layer that the source lacks. Drop "
            "--restore-mtp."
        )
    resized = [
        name
        for name in mine.keys() & theirs.keys()
        if not name.endswith(".experts") and mine[name].shape != theirs[name].shape
    ]
    dropped = "Restored from" if restore_mtp else "--restore-mtp would add these from"
    reports = (
        (mine.keys() - theirs.keys(), f"Not in {label}, so the rules decide", True),
        (missing - mtp, f"Only in {label}, and so not in the output", True),
        (resized, f"Of another shape in {label}", True),
        (mtp, f"The source has no multi-token-prediction layer. {dropped} {label}", False),
    )
    notes = [
        Note(f"{text}: {some(in_order(names))}.", warn) for names, text, warn in reports if names
    ]
    return [t for t in reference.tensors.values() if restore_mtp and key(t) in mtp], notes


def with_input_scales(
    restored: Sequence[Tensor], reference: Checkpoint, choices: Choices
) -> list[Tensor]:
    """Give restored weights the reference's input scales, if and only if the output has such."""
    tensors = []
    for tensor in (one for one in restored if not is_of_activations(one.name)):
        tensors.append(tensor)
        if tensor.name not in reference.schemes or is_table(tensor.name):
            continue
        if not encoding_of(tensor.name, choices).input_scale:
            continue
        if scale := reference.input_scale(tensor.name):
            tensors.append(scale)
        elif choices.static_inputs:
            raise Fp8ConvertError(
                f"{reference.name} has no input scale for {tensor.name}, and a text does not reach "
                "that layer. Drop --restore-mtp or --activations static."
            )
    return tensors


def cache_note(reference: Checkpoint, ours: str | None) -> list[Note]:
    theirs = reference.quant_config.kv_cache if reference.quant_config else None
    if not theirs and any(map(KV_TENSOR.search, reference.tensors)):
        theirs = "static"
    text = f"{reference.name} has a {theirs} KV cache, and the output none; see --kv-cache."
    return [Note(text, warning=True)] if theirs and not ours else []


def config_like(theirs: Document, ours: Document, format: Format, same_set: bool) -> Document:
    """Copy the reference's `quantization_config`, changing what is not true of our output."""
    cache = {key: value for key, value in ours.items() if key.startswith("kv_cache")}
    config = {
        key: value
        for key, value in theirs.items()
        if key in ours or not (key.startswith("kv_cache") or (key, value) == ("scale_fmt", "ue8m0"))
    } | {key: value for key, value in cache.items() if value or key in theirs}
    if not same_set:
        keys = [key for key in format.skip_keys if key in theirs or key in ours]
        config |= dict.fromkeys(keys, ours[format.skip_keys[0]]) | format.retargeted(theirs, ours)
    return config
