"""Refuse a source that cannot be converted, and drop the tensors that the output must not have."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations
from fp8convert.messages import Note, some
from fp8convert.model.completeness import config_mismatches, missing_parts
from fp8convert.model.decoder import Certainty, Decoder, Mismatch
from fp8convert.model.settings import IF_IT_LOADS
from fp8convert.planning.request import Request
from fp8convert.storage.account import notes_on
from fp8convert.storage.listing import NO_DIFFUSERS, PIPELINE, refuse_placeholders
from fp8convert.storage.tensors import DTYPE_BITS, Tensor
from fp8convert.storage.trainers.names import UNMERGED

# Tensors that FP8, GPTQ, AWQ, bitsandbytes, compressed-tensors and MXFP4 store for a weight.
_QUANTIZED_SUFFIX = re.compile(
    r"\.(weight_scale_inv|weight_scale|weight_packed|qweight|absmax|SCB|\w+_proj_blocks)$"
)
_CORRECT = "correct its config.json, or a copy of that in a folder for --config-from"
_NEXT_STEPS = {
    "shape": f"If this is one rank's shard, merge all ranks first; else {_CORRECT}.",
    "incomplete": f"Save the whole model again, or {_CORRECT}.",
    "unused": f"Name such tensors with --leave-out GLOB if they do not belong; else {_CORRECT}.",
    "names": (
        'Give --rules a file such as {"rename": {"^OLD.PREFIX": "model"}}, or name such tensors '
        "with --leave-out GLOB if they do not belong."
    ),
}
_FP32_NOTE = (
    "The weights of {} are fp32, as master weights are. With --round-to-bf16, the output is that "
    "of the model exported in bf16. Without it, they are quantized from fp32, and the tensors "
    "that are kept stay fp32, at twice the size."
)


class CheckedSource(NamedTuple):
    tensors: list[Tensor]
    dropped: list[Tensor]
    notes: list[Note]


def check_source(source: Checkpoint, request: Request, requantizes: bool) -> CheckedSource:
    if requantizes:
        source.refuse_faults()
    elif codes := source.unmerged.quantized:
        kind = "FP4" if source.unmerged.parameter(codes[0]).stored else "FP8"
        raise Fp8ConvertError(
            f"{source.name} is already quantized: it has {codes[0].name} in {kind}. Add "
            "--requantize to convert those weights, or give the model that it was made from."
        )

    def is_dropped(name: str) -> bool:
        """A new KV cache replaces the old scales."""
        if not ((requantizes or request.kv_cache) and is_of_activations(name)):
            return False
        return bool(request.kv_cache) if KV_TENSOR.search(name) else requantizes

    tensors, _, notes = checked = _without(source, is_dropped)
    _refuse_other_layouts(source)
    for tensor in tensors:
        if tensor.name not in source.schemes:
            refuse_quantized(tensor, source.name)
    notes += _check_conformance(tensors, source)
    if not request.round_to_bf16 and _is_mostly_fp32(tensors):
        notes.append(Note(_FP32_NOTE.format(source.name)))
    return checked


def check_quantized_source(source: Checkpoint, has_adapter: bool) -> CheckedSource:
    """Check a source that is to become bf16."""
    if not (source.quantized or has_adapter):
        raise Fp8ConvertError(
            f"{source.name} has no FP8 or FP4 weight. Give a quantized checkpoint."
        )
    source.refuse_faults()
    return _without(source, is_of_activations)


def _without(source: Checkpoint, is_dropped: Callable[[str], bool]) -> CheckedSource:
    refuse_placeholders(source.listing)
    checked = CheckedSource([], [], [*source.notes, *notes_on(source.listing.account)])
    for name, tensor in source.tensors.items():
        (checked.dropped if is_dropped(name) else checked.tensors).append(tensor)
    if checked.dropped:
        names = some([tensor.name for tensor in checked.dropped])
        checked.notes.append(Note(f"Dropped, as scales of activations or of a KV cache: {names}."))
    return checked


def _is_mostly_fp32(tensors: Sequence[Tensor]) -> bool:
    fp32 = sum(t.size for t in tensors if t.dtype == "F32" and len(t.shape) > 1)
    return fp32 > 0 and 2 * fp32 > sum(t.size for t in tensors if len(t.shape) > 1)


def refuse_quantized(tensor: Tensor, label: str) -> None:
    """Refuse a quantized tensor. The config cannot tell: trainers leave a base model's behind."""
    narrow_float = tensor.dtype.startswith("F") and DTYPE_BITS[tensor.dtype] <= 8
    if tensor.name.endswith(".weight"):
        packed = tensor.dtype[0] in "IU"
    else:
        packed = bool(_QUANTIZED_SUFFIX.search(tensor.name))
    if narrow_float or packed:
        raise Fp8ConvertError(
            f"{label} is already quantized: it has {tensor.name} ({tensor.dtype}). "
            "Convert the bf16, fp16 or fp32 model that it was made from."
        )


def _refuse_other_layouts(source: Checkpoint) -> None:
    """Refuse checkpoints whose loaders would not read a `quantization_config`."""
    if "_diffusers_version" in source.config or PIPELINE in source.listing.side_files:
        raise Fp8ConvertError(f"{source.name} is a diffusers model. {NO_DIFFUSERS}")
    consolidated = all(name.startswith("consolidated") for name in source.listing.shards)
    if consolidated and any(".attention.w" in name for name in source.tensors):
        raise Fp8ConvertError(
            f"{source.name} is in Mistral's consolidated format, which fp8convert does not write. "
            "Give the model in transformers' format, with model*.safetensors and config.json."
        )
    wrapped = (name for name in source.tensors if ".base_layer." in name)
    if "auto_map" not in source.config and source.rules.known and (name := next(wrapped, None)):
        raise Fp8ConvertError(
            f"{source.name} has a LoRA adapter that is not merged, such as in {name}. {UNMERGED}"
        )


def _check_conformance(tensors: Sequence[Tensor], source: Checkpoint) -> list[Note]:
    """Refuse what no loader accepts, and warn of what only the model's own code might accept."""
    if missing := next(missing_parts(tensors, source.rules), None):
        raise Fp8ConvertError(
            f"{source.name} is incomplete. {missing[1]} Save it again from every rank, or "
            f"{_CORRECT}."
        )
    parameters = [t for t in tensors if len(t.shape) > 1 or not is_of_activations(t.name)]
    mismatches = config_mismatches(Decoder(parameters, source.listing, source.rules))
    if first := next(filter(_stops, mismatches), None):
        raise Fp8ConvertError(
            f"{source.name} does not fit its config. {first.text} {_NEXT_STEPS[first.kind]} "
            f"{IF_IT_LOADS}"
        )
    texts = (f"The source may not fit its config. {one.text}" for one in mismatches[:3])
    return [Note(text, warning=True) for text in texts]


def _stops(mismatch: Mismatch) -> bool:
    """Loaders differ on a tensor that has no place: some skip it in silence, and others raise."""
    least = Certainty.SOME_FAIL if mismatch.kind in ("unused", "names") else Certainty.ALL_FAIL
    return mismatch.certainty >= least
