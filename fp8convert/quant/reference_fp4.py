"""The specification of MXFP4 and NVFP4."""

import torch

from fp8convert.quant.arithmetic import Arithmetic, Cast, CodeRule, ScaleRule
from fp8convert.quant.schemes import E2M1

_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)
# Added to a mantissa, these carry into the exponent never, from 1.75 up, and above 1.5.
_CARRIES = {ScaleRule.MX_FLOOR: 0, ScaleRule.MX_ROUNDED: 1 << 21, ScaleRule.POWER_OF_TWO: 0x3FFFFF}
_NEIGHBOURS = range(-2, 7)  # of the plain scale's code. More of them gain nothing.


def quantize(
    weight: torch.Tensor, group: int, recipe: Arithmetic, global_scale: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return packed codes and float32 scales. NVFP4's global scale is in the recipe's own form."""
    w = weight.float().unflatten(-1, (-1, group))
    a = w.abs().amax(-1, keepdim=True)
    if global_scale is None:
        scales, operand = _mx_scales(a, recipe)
    else:
        scales, operand = _nv_scales(w, a, torch.full_like(a, global_scale), recipe.scale_rule)
    divides = recipe.has_global_scale and recipe.code_rule is CodeRule.DIVIDE
    codes = cast(w, w.abs() / operand if divides else w.abs() * operand, recipe.cast).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales.where(a.isfinite(), torch.nan)[..., 0]


def values_of(packed: torch.Tensor) -> torch.Tensor:
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    return torch.from_numpy(E2M1.values).to(packed.device)[codes.int()]


def cast(w: torch.Tensor, scaled: torch.Tensor, rule: Cast) -> torch.Tensor:
    index = torch.zeros_like(w, dtype=torch.uint8)
    for below, midpoint in enumerate(_MIDPOINTS):
        ties_up = below % 2 and rule < Cast.DOWN_ZERO_IS_NEGATIVE
        index += scaled >= midpoint if ties_up else scaled > midpoint
    match rule:
        case Cast.EVEN_ZERO_IS_POSITIVE:
            negative = w < 0
        case Cast.DOWN_ZERO_IS_NEGATIVE:
            negative = w <= 0
        case Cast.DOWN_ONE_ZERO:
            negative = (w < 0) & (index > 0)
        case _:
            negative = w.signbit()
    return index | negative.to(torch.uint8) << 3


def _mx_scales(a: torch.Tensor, recipe: Arithmetic) -> tuple[torch.Tensor, torch.Tensor]:
    """Work on twice the scale, which is a normal number even for the least scale, 2^-127."""
    twice = (a.clamp(min=recipe.floor) / 2).view(torch.int32) + _CARRIES[recipe.scale_rule]
    s = (twice & 0x7F800000).view(torch.float32) / 2
    return s, 1 / s.where(s >= 2.0**-126, recipe.subnormal_divisor or 2.0**-127)


def _nv_scales(
    w: torch.Tensor, a: torch.Tensor, g: torch.Tensor, rule: ScaleRule
) -> tuple[torch.Tensor, torch.Tensor]:
    # Tensor by tensor: on CUDA, torch turns `a / 6` into a product.
    ones, six = torch.ones_like(a), torch.full_like(a, 6)
    match rule:
        case ScaleRule.NV_DIVISOR:
            s = _e4m3(g * (a / six).bfloat16().float()).float()
            s = s.where(s != 0, 0.125)
            return s, s / g
        case ScaleRule.NV_PRODUCT:
            wanted = a / (six * g)
            s = _e4m3(wanted.where(wanted != 0, 1).clamp(min=2.0**-9)).float()
            return s, s * g
        case ScaleRule.NV_QUOTIENT:
            s = _e4m3((a / six / g).clamp(min=2.0**-6)).float()
            return s, ones / g / s
    s = _searched(w, a, a / g, _e4m3(a / g / six))
    return s, ones / (s * g)


def _searched(
    w: torch.Tensor, a: torch.Tensor, peak: torch.Tensor, plain: torch.Tensor
) -> torch.Tensor:
    """Return the first scale with the least squared error, among the neighbours of the plain one.

    Errors are summed as integers, so the order of the sum cannot matter. A weight is a 16-bit share
    of the group's largest magnitude, and under a candidate scale 1 is 1024.
    """
    shares = (w.abs() * (torch.full_like(a, 65535) / a.clamp(min=2.0**-100))).int()
    best, least = torch.full_like(a, 2.0**-9), torch.full_like(a, torch.inf)
    for step in _NEIGHBOURS:
        code = (plain.view(torch.uint8).int() + step).clamp(1, 0x7E)
        s = code.to(torch.uint8).view(plain.dtype).float()
        y = shares * (peak * 1024 / s).clamp(max=16 * 1024).int() >> 16
        distances = y
        for magnitude in 512, 1024, 1536, 2048, 3072, 4096, 6144:
            distances = distances.minimum((y - magnitude).abs())
        error = distances.square().sum(-1, keepdim=True).float() * (s * s)
        best, least = s.where(error < least, best), error.minimum(least)
    return best


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(max=448).to(torch.float8_e4m3fn)
