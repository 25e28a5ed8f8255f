"""Which tensors are quantized: the rules, then `--keep` and `--quantize`."""

import fnmatch
import re
from collections.abc import Sequence

from fp8convert.checkpoint.header import DTYPE_BITS, Tensor
from fp8convert.checkpoint.source import Source
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.planning.choices import Choices
from fp8convert.planning.rules import Role, is_matrix, precision_group, role_of

# What FP8, GPTQ, AWQ, bitsandbytes, compressed-tensors and MXFP4 store beside or for a weight.
_OF_QUANTIZED = re.compile(
    r"\.(weight_scale_inv|weight_scale|weight_packed|qweight|absmax|SCB|\w+_proj_blocks)$"
)

_MATRIX = "2-D weight in bf16, fp16 or fp32"

_WARNINGS = {
    (Role.UNKNOWN, False): "Kept, since no rule knows them: {}. If they are linear layers that "
    "your engine loads in FP8, name them with --quantize.",
    (Role.FUSED_EXPERTS, False): "Fused experts are not quantized: {}. Save the model with one "
    "tensor for each expert to have them in FP8.",
    (Role.SENSITIVE, True): "Quantized as asked, though engines may not load them in FP8: {}.",
}


def select(source: Source, choices: Choices) -> tuple[frozenset[str], list[Note]]:
    """The names of the tensors to quantize."""
    tensors = source.tensors
    _refuse_quantized(source)
    roles = {tensor.name: role_of(tensor, source.config) for tensor in tensors}
    matrices = [tensor for tensor in tensors if is_matrix(tensor)]
    keep = _matching("--keep", choices.keep, tensors, "tensor")
    force = _matching("--quantize", choices.quantize, matrices, _MATRIX)

    kept_groups = {precision_group(tensor) for tensor in matrices if tensor.name in keep}
    forced_groups = {precision_group(tensor) for tensor in matrices if tensor.name in force}
    chosen, widened = set(), []
    for tensor in matrices:
        group, by_rule = precision_group(tensor), roles[tensor.name] is Role.LINEAR
        asked = by_rule or tensor.name in force
        if group not in kept_groups and (by_rule or group in forced_groups):
            chosen.add(tensor.name)
        if (tensor.name in chosen) != (asked and tensor.name not in keep):
            widened.append(tensor.name)
    if not chosen:
        if not matrices:
            cause = f"it has no {_MATRIX}. Save it in one of those dtypes"
        elif keep:
            cause = "--keep leaves no linear layer. Narrow it"
        else:
            cause = "no weight is known as a decoder's linear layer. Name them with --quantize"
        raise Fp8ConvertError(f"Nothing in {source.origin.name} would be quantized: {cause}.")

    notes = []
    if widened:
        text = f"Engines fuse modules that you named with others, so these follow: {some(widened)}."
        notes.append(Note(text))
    for (role, quantized), text in _WARNINGS.items():
        if names := [
            name
            for name in roles
            if roles[name] is role and (name in chosen) == quantized and name not in keep
        ]:
            notes.append(Note(text.format(some(names)), warning=True))
    return frozenset(chosen), notes


def _refuse_quantized(source: Source) -> None:
    """The tensors decide this, because trainers leave a base model's quantization_config behind."""
    for tensor in source.tensors:
        narrow_float = tensor.dtype.startswith("F") and DTYPE_BITS[tensor.dtype] <= 8
        packed = tensor.dtype[0] in "IU" and tensor.name.endswith(".weight")
        if narrow_float or packed or _OF_QUANTIZED.search(tensor.name):
            raise Fp8ConvertError(
                f"{source.origin.name} is already quantized: it has {tensor.name} "
                f"({tensor.dtype}). Convert the bf16, fp16 or fp32 model that it was made from."
            )


def _matching(flag: str, patterns: Sequence[str], tensors: Sequence[Tensor], kind: str) -> set[str]:
    """A pattern is a glob that matches any run of whole dotted parts of a name."""
    matched: set[str] = set()
    for pattern in patterns:
        matches = re.compile(fnmatch.translate(f"*.{pattern.strip('.')}.*")).match
        names = [tensor.name for tensor in tensors if matches(f".{tensor.name}.")]
        if not names:
            raise Fp8ConvertError(
                f"{flag} '{pattern}' matches no {kind}. {_nearest(pattern, tensors)}"
                "Give a glob over whole dotted parts, such as down_proj or 'layers.0.*'."
            )
        matched.update(names)
    return matched


def _nearest(pattern: str, tensors: Sequence[Tensor]) -> str:
    from difflib import get_close_matches

    length = pattern.count(".") + 1
    names = (tensor.name.split(".") for tensor in tensors)
    runs = {".".join(parts[i : i + length]) for parts in names for i in range(len(parts))}
    nearest = get_close_matches(pattern, runs, cutoff=0.5)
    return f"The nearest names: {some(nearest)}. " if nearest else ""
