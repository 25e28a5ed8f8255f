"""The values that a loaded model holds, whatever engine built it and however it stores them."""

import zlib

import torch

FP8 = torch.float8_e4m3fn
_VALUE_OF_CODE = torch.arange(256, dtype=torch.uint8).view(FP8).float()  # faster than the cast
UNLOADED = "unloaded"


def poison(model):
    """Before a load, so that whatever it passes over shows."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel() > 1:
            parameter.data.fill_(torch.nan)


def dequantized(codes, scales, block, widths=None):
    """`widths` are the rows of each module in a fused one, which has a scale for each."""
    values = _VALUE_OF_CODE[codes.view(torch.uint8).int()]
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if block is None:
        scales = scales.reshape(*values.shape[:-2], -1)
        rows, parts = values.shape[-2], scales.shape[-1]
        repeats = widths if widths and len(widths) == parts else [rows // parts] * parts
        return values * scales.repeat_interleave(torch.tensor(repeats), -1)[..., None]
    for axis, side in zip((-2, -1), block, strict=True):
        size = values.shape[axis]
        if scales.shape[axis] != (-(-size // side) if side > 0 else 1):
            raise ValueError(f"{list(values.shape)} has scales of shape {list(scales.shape)}")
        if side > 1:
            scales = scales.repeat_interleave(side, axis).narrow(axis, 0, size)
    return values * scales


def digests(model, block):
    """Of each parameter but the scales, as a whole and as rows in any order.

    `block` is None if a tensor has one scale.
    """
    parameters = {name: p.data for name, p in model.named_parameters(remove_duplicate=False)}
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
