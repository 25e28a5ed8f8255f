"""The checks of `verify`: what each finds, what that does at load time, and how to fix it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fp8convert.compare.configs import Change, Effect
from fp8convert.compare.pairs import SOURCE_LABELS, Difference
from fp8convert.engines.support import contradicted_skips, why_unmodelled
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint, is_of_activations
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED
from fp8convert.formats.consistency import config_faults
from fp8convert.messages import some
from fp8convert.model.completeness import config_mismatches, missing_parts
from fp8convert.model.decoder import Certainty, Decoder
from fp8convert.model.mending import has_mtp, without_mtp
from fp8convert.model.settings import IF_IT_LOADS
from fp8convert.quant.schemes import E4M3, TENSOR
from fp8convert.storage.documents import CARD, INDEX, MANIFEST
from fp8convert.storage.files import Files
from fp8convert.storage.listing import SHARD, Listing, folder_faults
from fp8convert.storage.migrations import read_manifest
from fp8convert.storage.side_files import has_tokenizer, is_weights, unreadable

_AGAIN = "Convert the bf16 model again."
_GARBAGE = "The model loads, and gives garbage or NaN."
_NEEDS_FILE = "A loader that needs the file fails."
# For each check: what happens at load time, and how to fix it.
_CHECKS = {
    "files": ("No loader opens it.", "Finish the download or the conversion."),
    "folder": (
        "transformers fails, or loads other weights than these.",
        "Remove the stale file or key, or convert the bf16 model again into an empty folder.",
    ),
    "side_files": (_NEEDS_FILE, f"Restore it, or take it out of {MANIFEST} if it is not needed."),
    "bad_file": (
        _NEEDS_FILE,
        "Run `git lfs pull`, or copy the file from the bf16 model; save JSON as plain UTF-8.",
    ),
    "names": (
        "Loaders that look for the usual name fail, or leave the weight random.",
        "Convert the bf16 model again: `convert` writes the usual names.",
    ),
    "shape": (
        "Loaders fail on the shape.",
        "Correct config.json. If this is one rank's shard, merge all ranks and convert again.",
    ),
    "unused": (
        "transformers runs without the tensor, and serving engines may fail on it.",
        "Correct config.json, or remove the tensor.",
    ),
    "magnitude": (
        "If the scales are wrong, the model loads and gives garbage.",
        "Check it with --source, and convert the bf16 model again.",
    ),
    "outlier": (
        "The model loads, with those weights zero or nearly so.",
        "Convert the bf16 model again: `convert` gives the option that keeps this weight.",
    ),
    "source_config": (
        "The model computes something other than its source does, or does not load.",
        "Restore the key from the source's config.json.",
    ),
    "source_files": (
        "The model tokenizes, samples or runs differently from its source.",
        "Copy the file from the source. If the change is intended, make it in the source too.",
    ),
    "source_part": (
        "The quantized model lacks it, and its conversion did not leave it out by name.",
        "Convert the source again: `convert` says how to use it, or to leave it out.",
    ),
    "source_remark": ("It has no known effect on the outputs.", "Check that it is intended."),
    "config": (
        "Engines fail, or misread the codes.",
        "Restore the quantization_config, or convert the bf16 model again.",
    ),
    "other_format": ("It is not known how engines read it.", "Load it once in your engine."),
    "not_fp8": ("Engines would quantize it at load, or fail.", "Run `fp8convert convert` on it."),
    "scales": ("Engines fail on the shape, or leave the weight unscaled.", _AGAIN),
    "stray_scales": ("Engines fail on the unexpected tensor, or scale a weight twice.", _AGAIN),
    "global_scale": (
        "Engines use one global scale for the fused layer, and so load wrong weights.",
        "Run `fp8convert convert --requantize` on it, or convert the bf16 model again.",
    ),
    "nan_code": (_GARBAGE, _AGAIN),
    "bad_scale": (_GARBAGE, _AGAIN),
    "not_finite": (_GARBAGE, "Convert a checkpoint from before the training diverged."),
    "no_power_of_two": (
        "transformers rounds the scales to powers of two, which changes the weights.",
        "Remove scale_fmt from the config, or convert with --recipe ue8m0.",
    ),
    "incomplete": (
        "Loaders fail, or leave those weights random.",
        "Save the model from every rank, and convert it again.",
    ),
    "lost_mtp": (
        "Speculative decoding fails, or drafts with random weights.",
        "Set it to 0, or convert with --like and --restore-mtp.",
    ),
    "skip_list": (
        "That engine builds the module in the other precision, and fails or gives garbage.",
        "List the full name of each kept linear module, and no other; `convert` does.",
    ),
    "untested": (
        "Not known: the engine may load it, fail, or load wrong values.",
        "Run `fp8convert verify --load` with transformers or vllm, or load it once in your engine.",
    ),
    "load": (
        "That engine fails at load, or loads with weights that are random or unscaled.",
        "Convert the bf16 model with --engine. If that does not help, --keep the module.",
    ),
    "load_unused": ("That engine runs without the tensor.", "Check that it is not needed."),
    "engine": (
        "That engine fails at load, or loads wrong values.",
        "Run `fp8convert plan` on the source with --engine and --tp.",
    ),
    "kv_unexpected": (
        "A dynamic cache has no such parameter, and loading fails.",
        "Convert with --kv-cache dynamic, which drops them.",
    ),
    "kv_undeclared": (
        "They are used only if the engine is told to have an FP8 cache.",
        "Serve it with one, or convert with --kv-cache.",
    ),
    "kv_missing": (
        "The cache uses a scale of 1.0, and may clip.",
        "Convert with --kv-cache static and --kv-text.",
    ),
    "kv_shape": (
        "Engines fail on the shape.",
        "Convert with --kv-cache static and --kv-text.",
    ),
    "source": (
        "The model loads, but does not match the source.",
        "Check that --source is the right model; if it is, convert it again.",
    ),
    "calibrated": (
        "The model loads. It is either calibrated, or made from a slightly different model.",
        "If a method such as GPTQ made it from this source, add --calibrated.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Finding:
    severity: str  # error or warning
    check: str
    tensor: str | None
    text: str
    effect: str  # at load time
    fix: str
    claim: str = ""  # as in `Remark`


def finding(
    check: str, text: str, tensor: str | None = None, *, error: bool = True, claim: str = ""
) -> Finding:
    effect, fix = _CHECKS[check]
    severity = "error" if error else "warning"
    return Finding(
        severity=severity,
        check=check,
        tensor=tensor,
        text=text,
        effect=effect,
        fix=fix,
        claim=claim,
    )


def check_manifest(files: Files) -> Iterator[Finding]:
    """Report missing files. The index covers the shards, and the user may remove the card."""
    listed = read_manifest(files).get("files")
    for name in map(str, listed if isinstance(listed, list) else ()):
        if name not in files.sizes and name not in (CARD, INDEX) and not SHARD.fullmatch(name):
            yield finding("side_files", f"{name} is missing, and the conversion wrote it.")


def check_side_files(listing: Listing) -> Iterator[Finding]:
    found = unreadable(listing.files, listing.side_files, listing.plain_index)
    damaged = {file.name: file for file in (*found, *listing.placeholders)}
    return (finding("bad_file", file.text, error=file.needed) for file in damaged.values())


def check_headers(model: Checkpoint, decoder: Decoder) -> Iterator[Finding]:
    faults = folder_faults(model.listing, model.config)
    yield from (finding("folder", text) for text in faults)
    yield from check_names(model)
    yield from _check_config(model)
    yield from (finding("scales", text, name) for name, text in model.faults.items())
    yield from (finding("stray_scales", text, name) for name, text in model.stray_scales().items())
    yield from _check_flat_scales(model)
    for text, name in contradicted_skips(model):
        yield finding("skip_list", text, name)
    for name, text in missing_parts(model.tensors.values(), model.rules):
        yield finding("incomplete", text, name)
    for kind, name, text, certainty in config_mismatches(decoder):
        found = finding(kind, text, name, error=certainty is not Certainty.DOUBT)
        yield (
            replace(found, fix=f"{found.fix} {IF_IT_LOADS}") if found.severity == "error" else found
        )
    if (counts := without_mtp(model.config)[1]) and not has_mtp(model.listing):
        for key, count in counts.items():
            text = f"Its config has {key} {count}, but no tensor is of such a layer."
            yield finding("lost_mtp", text, error=False)


def unknown_in_config(model: Checkpoint, of: str = "") -> Iterator[str]:
    if why := why_unmodelled(model):
        yield f"how engines read the config{of}, since {why}"
    if method := model.unread_method:
        yield f"the quantization_config{of}, since its quant_method is {method}"


def unchecked(model: Checkpoint, decoder: Decoder, compared: bool) -> Iterator[str]:
    """List what cannot be checked. Comparing with a source covers the shapes and the files."""
    yield from unknown_in_config(model)
    if any(map(is_of_activations, model.tensors)):
        yield "whether the static scales suit the activations, since no model is run"
    if compared:
        return
    if why := decoder.left_out:
        yield f"the tensors against the config, since {why}"
    if decoder.form and decoder.has_other_parts:
        yield "towers and multi-token-prediction layers against the config"
    if not has_tokenizer(model.listing.side_files):
        yield "the tokenizer, since it has none"
    if others := list(filter(is_weights, model.listing.side_files)):
        yield f"the other weights, in {some(others)}"


def check_names(model: Checkpoint) -> Iterator[Finding]:
    renamed = model.renamed
    if name := model.wrapped_name() or next(iter(renamed), None):
        text = f"{len(renamed):,} tensors have names such as {name}, where loaders look for "
        yield finding("names", f"{text}{renamed[name]}.", name, error=bool(model.wrapped_name()))


def _check_flat_scales(model: Checkpoint) -> Iterator[Finding]:
    """Report a scale grid stored with one dimension, which we can read and loaders cannot."""
    if not model.quant_config or FORMATS[model.quant_config.format].flat_scales:
        return
    for name, parameter in model.parameters.items():
        scales, scheme = parameter.scales, parameter.scheme
        flat = scales and len(scales.shape) < len(parameter.tensor.shape) == 2
        if flat and scales and scheme and scheme.block != TENSOR:
            text = f"{scales.name} is {list(scales.shape)}, but must have two dimensions."
            yield finding("scales", text, name, claim="has flat scales")


def _check_config(model: Checkpoint) -> Iterator[Finding]:
    config, quant = model.quantization or {}, model.quant_config
    method, fmt = config.get("quant_method"), str(config.get("fmt"))
    elements = {s.element.name for s in model.all_schemes if not s.element.packed} or {E4M3.name}
    named = re.search(r"e\dm\d", fmt)
    other_element = named and named[0] not in elements
    yield from (finding("config", f"Its config has {text}.") for text in config_faults(model))
    if quant and config.get("quantization_status") == "frozen":  # early llm-compressor's
        text = "Its quantization_status is 'frozen', under which transformers ignores the scales."
        yield finding("config", text, error=model.listing.has_own_config)
    if not model.quantized:
        if not model.faults:
            yield finding("not_fp8", "It has no FP8 or FP4 weight.")
    elif model.unread_method:
        text = f"Its quant_method is {method}, so only its tensors were checked."
        yield finding("other_format", text, error=False)
    elif not quant:
        yield finding("config", "Its config has no quantization_config that describes its weights.")
    elif other_element or any(
        g.activations not in (DYNAMIC, STATIC, UNQUANTIZED) for g in quant.groups
    ):
        text = f"the fmt {fmt} and activations that are {quant.activations}"
        yield finding("config", f"Its config has {text}, which does not fit these weights.")


def check_changes(changes: Iterable[Change]) -> Iterator[Finding]:
    """Turn changes from the source (side A) into findings."""
    for change in changes:
        check = "source_config" if change.effect >= Effect.SETTING else "source_files"
        error = change.effect is not Effect.REMARK
        yield finding(check if error else "source_remark", change.text(*SOURCE_LABELS), error=error)


def check_structure(differences: Iterable[Difference], model: Checkpoint) -> Iterator[Finding]:
    """Report tensors that are missing, extra or reshaped, relative to the source (side A)."""
    for difference in differences:
        name, kind = difference.tensor or "", difference.kind
        if kind in ("only_in_a", "only_in_b", "shape"):
            restored = kind == "only_in_b" and model.rules.architecture.is_mtp(name)
            yield finding(
                "source", difference.text, name, error=not restored, claim=difference.claim
            )
