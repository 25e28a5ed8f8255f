"""What a conversion takes over from a `--like` reference, besides its settings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS, has_static_form
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations
from fp8convert.formats.config import STATIC, Format
from fp8convert.formats.vendors import MISTRAL
from fp8convert.messages import Note, some
from fp8convert.model.names import experts_module, in_order, is_table, module_of, precision_group
from fp8convert.model.rules import Architecture
from fp8convert.model.weights import Parameter
from fp8convert.planning.settings import Settings
from fp8convert.planning.templates import Followed, calibrated_fp4_layer
from fp8convert.quant.schemes import ELEMENTS, NVFP4
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor

_ASSUMED = "which is assumed from its scales; --like-base finds it, and --recipe overrides it"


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
    if any(p.global_scale and len(p.tensor.shape) > 2 for p in reference.parameters.values()):
        return "Its NVFP4 experts are fused, and fp8convert writes those only one by one."
    return next(iter(reference.faults.values()), None)


def reference_notes(reference: Followed, settings: Settings, asked: str | None) -> Iterator[Note]:
    """Say which recipe follows the reference, and how the activations differ from its own."""
    model, name = reference.model, settings.recipe_name
    if asked:
        how = (
            "as you asked"
            if asked == name
            else f"which is what --recipe {asked} gives in its schemes"
        )
    else:
        how = reference.found_by or _ASSUMED
    yield Note(f"Like {model.name}, with recipe {name}, {how}.")
    if settings.static_inputs:
        return
    if model.static_fp8:
        yield Note(f"{model.name} has static activations, and the output does not.")
    if weight := calibrated_fp4_layer(model):
        text = (
            f"{model.name} has calibrated FP4 activations, as for {module_of(weight)}. Outside "
            "the experts, the output's are 16-bit; --activations static calibrates them."
        )
        yield Note(text, warning=True)
    were_nvfp4 = reference.experts and reference.experts.block == NVFP4
    if were_nvfp4 and settings.experts and settings.experts.scheme.has_global_scale:
        yield Note("The experts' input scales are 1, which needs no calibration.")


def precisions_of(reference: Checkpoint) -> dict[str, bool]:
    """Map each precision group to whether it is FP8, by its tensors: skip lists are often wrong."""
    matrices = (tensor for tensor in reference.tensors.values() if len(tensor.shape) > 1)
    kept = {precision_group(tensor.name): False for tensor in matrices}
    return kept | {precision_group(tensor.name): True for tensor in reference.quantized}


def compare_names(
    source: Sequence[Tensor], reference: Checkpoint, model: Architecture, restore_mtp: bool
) -> tuple[list[Tensor], list[Note]]:
    """Return the reference's tensors to restore, and notes on tensors that only one side has."""
    label, mine, theirs = reference.name, _by_module(source), _by_module(reference.tensors.values())
    if not any(theirs[name].dtype in ELEMENTS for name in mine.keys() & theirs.keys()):
        raise Fp8ConvertError(
            f"No quantized weight of {label} is in the source: it has "
            f"{reference.quantized[0].name}, and the source has {source[-1].name}. "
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
    return [t for t in reference.tensors.values() if restore_mtp and _key(t) in mtp], notes


def _key(tensor: Tensor) -> str:
    """A layer's experts count as one, since one side may have them fused."""
    return experts_module(tensor.name) or tensor.name


def _by_module(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    return {_key(tensor): tensor for tensor in tensors if not is_of_activations(tensor.name)}


def restored_parameters(
    tensors: Sequence[Tensor], reference: Checkpoint, settings: Settings
) -> Iterator[Parameter]:
    """Yield the weights to copy, with their input scales if and only if the output has such."""
    for tensor in (tensor for tensor in tensors if not is_of_activations(tensor.name)):
        parameter, group = reference.parameter(tensor), settings.group_of(tensor.name)
        yield parameter
        if not (theirs := parameter.scheme):
            continue
        if theirs != replace(group.encoding.scheme, recipe=None):
            raise Fp8ConvertError(
                f"--restore-mtp copies {theirs.scale_dtype} scales of {theirs} blocks, which the "
                "rest would not have. Leave the block and the scale dtype to --like."
            )
        if is_table(tensor.name) or not group.encoding.input_scale:
            continue
        if scale := reference.input_scale(tensor.name):
            yield Parameter(scale)
        elif group.calibrated:
            raise Fp8ConvertError(
                f"{reference.name} has no input scale for {tensor.name}, and a text does not reach "
                "that layer. Drop --restore-mtp or --activations static."
            )


def cache_note(reference: Checkpoint, cache: str | None) -> list[Note]:
    theirs = reference.quant_config.kv_cache if reference.quant_config else None
    if not theirs and any(map(KV_TENSOR.search, reference.tensors)):
        theirs = "static"
    text = f"{reference.name} has a {theirs} KV cache, and the output none; see --kv-cache."
    return [Note(text, warning=True)] if theirs and not cache else []


def config_like(theirs: Document, written: Document, format: Format, same_set: bool) -> Document:
    """Copy the reference's `quantization_config`, changing what is not true of our output."""
    cache = {key: value for key, value in written.items() if key.startswith("kv_cache")}
    config = {
        key: value
        for key, value in theirs.items()
        if key in written
        or not (key.startswith("kv_cache") or (key, value) == ("scale_fmt", "ue8m0"))
    } | {key: value for key, value in cache.items() if value or key in theirs}
    if not same_set:
        keys = [key for key in format.skip_keys if key in theirs or key in written]
        config |= dict.fromkeys(keys, written[format.skip_keys[0]]) | format.retargeted(
            theirs, written
        )
    if isinstance(groups := config.get("config_groups"), dict):
        config["config_groups"] = {name: _unordered(group) for name, group in groups.items()}
    return config


def _unordered(group: object) -> object:
    """GPTQ's `actorder` would tell readers that the output is calibrated as the reference was."""
    match group:
        case dict({"weights": dict(weights)}) if weights.get("actorder"):
            return group | {"weights": weights | {"actorder": None}}
    return group
