"""The values that a loaded model holds, whatever engine built it and however it stores them."""

import re
import zlib

import torch

FP8 = torch.float8_e4m3fn
_VALUE_OF_CODE = torch.arange(256, dtype=torch.uint8).view(FP8).float()  # faster than the cast
_VALUE_OF_NIBBLE = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_INPUT_SCALE = re.compile(r"\.(w\d+_)?input_(global_)?scale$")
UNLOADED = "unloaded"
MIXED = "mixed"  # in place of a block, where each weight has its own
STATIC_SCALE = 0.125  # of every FP8 input in a sweep; tiny models' inputs stay far under 56


def poison(model):
    """Before a load, so that whatever it passes over shows."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() > 1:
            parameter.data.fill_(torch.nan)


def _block_by_shape(values, scales):
    """The blocks of a mix are 128x128 or 1x32. None stands for a scale to a row or to a module."""
    if scales.ndim < values.ndim or scales.shape[-1] == scales.shape[-2] // values.shape[-2] == 1:
        return None
    return (1, 32) if scales.shape[-2] == values.shape[-2] else (128, 128)


def dequantized(codes, scales, block, widths=None):
    """`widths` are the rows of each module in a fused one, which has a scale for each."""
    values = _VALUE_OF_CODE[codes.view(torch.uint8).int()]
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if block == MIXED:
        block = _block_by_shape(values, scales)
    if block is None:
        scales = scales.reshape(*values.shape[:-2], -1)
        rows, parts = values.shape[-2], scales.shape[-1]
        repeats = widths if widths and len(widths) == parts else [rows // parts] * parts
        return values * scales.repeat_interleave(torch.tensor(repeats), -1)[..., None]
    if scales.ndim != values.ndim:  # ModelOpt's
        scales = scales[:, None] if scales.ndim == 1 else scales[:, 0, :, 0]
    for axis, side in zip((-2, -1), block, strict=True):
        size = values.shape[axis]
        if scales.shape[axis] != (-(-size // side) if side > 0 else 1):
            raise ValueError(f"{list(values.shape)} has scales of shape {list(scales.shape)}")
        if side > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
    return values * scales


def _unpack_fp4(parameters):
    """Puts each FP4 weight's values in place of its codes and scales."""
    for stored in [
        name for name, one in parameters.items() if one.dtype in (torch.uint8, torch.int8)
    ]:
        name = stored.removesuffix("_packed")
        scale = next((s for s in (f"{name}_scale", f"{name}_scale_inv") if s in parameters), None)
        if stored not in parameters or not scale:
            continue
        codes, scales = parameters.pop(stored).view(torch.uint8), parameters.pop(scale)
        values = _VALUE_OF_NIBBLE[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int()]
        scales = (
            scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        ).float()
        for ending, power in ("_global_scale", -1), ("_scale_2", 1):
            if (numbers := parameters.pop(name + ending, None)) is not None:
                # One for each part of a fused weight. The engine goes on to use only one of them.
                numbers = numbers.float().reshape(*values.shape[:-2], -1)
                shared = numbers.amax(-1).where(numbers.amax(-1) == numbers.amin(-1), torch.nan)
                scales = scales * shared[..., None, None] ** power
        parameters[name] = values * scales.repeat_interleave(
            values.shape[-1] // scales.shape[-1], -1
        )


def _static_scale(name, model):
    """NVFP4's is over group scales whose largest code is 6, and compressed-tensors inverts it."""
    if name.endswith("global_scale"):
        return 6 / STATIC_SCALE
    owner = model.get_submodule(name.rpartition(".")[0])
    is_fp4 = any(parameter.dtype == torch.uint8 for parameter in owner.parameters(recurse=False))
    return STATIC_SCALE / 6 if is_fp4 else STATIC_SCALE


def digests(model, block, static=None):
    """Of each parameter but the scales, as a whole and as rows in any order.

    `block` is None if a tensor has one scale. Engines build input scales for FP4 even where they
    use none, so `static` says which must be loaded: those of the `experts`, or `all`.
    """
    parameters = {name: p.data for name, p in model.named_parameters(remove_duplicate=False)}
    _unpack_fp4(parameters)
    for name in list(filter(_INPUT_SCALE.search, parameters)):
        if static == "all":
            # A weight that is stored fused fills only the first of its parts' places.
            scales = parameters[name].float().nan_to_num(0)
            held = scales.min() if ".experts." in name else scales.max()
            if held == _static_scale(name, model):
                del parameters[name]
            else:
                parameters[name] = torch.tensor([torch.nan])
        elif not (static and ".experts." in name):
            del parameters[name]
    found = {"values": {}, "rows": {}}
    for name in [name for name, values in parameters.items() if values.dtype == FP8]:
        if scale := next((s for s in (f"{name}_scale_inv", f"{name}_scale") if s in parameters), 0):
            widths = getattr(model.get_submodule(name.rpartition(".")[0]), "logical_widths", None)
            parameters[name] = dequantized(parameters[name], parameters.pop(scale), block, widths)
    for name, values in parameters.items():
        values = values.float().contiguous()
        digest = f"{list(values.shape)} {zlib.crc32(values.numpy()):x}"
        found["values"][name] = UNLOADED if values.isnan().any() else digest
        found["rows"][name] = sum(map(zlib.crc32, values.numpy())) if values.ndim == 2 else 0
    return found


def logit_error(ours, theirs):
    """Relative. FP8 activations give 0.05 to 0.1 on random weights, and a lost scale over 0.7."""
    ours, theirs = (logits.float() - logits.float().mean(-1, True) for logits in (ours, theirs))
    return float(((ours - theirs).norm() / theirs.norm()).nan_to_num(9.0))
