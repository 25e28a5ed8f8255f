"""The specification of FP8, and the back end whose bytes every other one must give."""

import math

import torch

from fp8convert.quant import reference_fp4
from fp8convert.quant.arithmetic import LARGEST_SCALE, Arithmetic, CodeRule, Rounding, ScaleRule
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.dtypes import Bits, Bytes, Dtype, ScaleDtype
from fp8convert.quant.schemes import E4M3, ELEMENTS, WHOLE, Block, Element

TORCH_DTYPES = {Dtype.BF16: torch.bfloat16, Dtype.F16: torch.float16, Dtype.F32: torch.float32}
TORCH_SCALE_DTYPES = {
    ScaleDtype.FP32: torch.float32,
    ScaleDtype.BF16: torch.bfloat16,
    ScaleDtype.E8M0: torch.float8_e8m0fnu,
    ScaleDtype.E4M3: torch.float8_e4m3fn,
}
SAFETENSORS_DTYPES = {kind.name: dtype for kind, dtype in TORCH_DTYPES.items()} | {
    "F64": torch.float64,
    **{dtype: getattr(torch, element.torch_dtype) for dtype, element in ELEMENTS.items()},
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}


def quantize(
    weight: torch.Tensor,
    block: Block,
    recipe: Arithmetic,
    amax: float | None = None,
    element: Element = E4M3,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return codes and float32 scales, such that weight is close to code * scale."""
    w = _in_blocks(weight.float(), block)
    largest = w.abs().amax(dim=(1, 3), keepdim=True)
    if amax is not None:
        largest = torch.full_like(largest, amax)
    a = largest.clamp(min=recipe.floor)
    # Divide by tensors: torch turns `448.0 / a`, and on CUDA `a / 448.0`, into products.
    ones, top = torch.ones_like(a), torch.full_like(a, element.maximum)
    half_binade = 2.0 ** (math.floor(math.log2(element.maximum)) - 1)  # 128 for e4m3
    multiplier = ones / a * top if recipe.scale_rule is ScaleRule.INVERSE_PRODUCT else top / a

    match recipe.scale_rule:
        case ScaleRule.POWER_OF_TWO:
            formed = _half_of_binade(a / (top / 2), carry=0x007FFFFF)
        case ScaleRule.MX_FLOOR:
            formed = _half_of_binade(a / half_binade, carry=0)
        case ScaleRule.MX_ROUNDED:
            formed = _half_of_binade(a / half_binade, carry=0x00200000)
        case ScaleRule.QUOTIENT:
            formed = a / top
        case ScaleRule.PRODUCT:
            formed = a * (ones / top)
        case ScaleRule.INVERSE | ScaleRule.INVERSE_PRODUCT:
            formed = ones / multiplier
    scales = formed if recipe.rounding is Rounding.NEVER else formed.bfloat16().float()
    s = scales if recipe.rounding is Rounding.FIRST else formed
    if recipe.subnormal_divisor:
        s = s.where(s >= 2.0**-126, recipe.subnormal_divisor)

    match recipe.code_rule:
        case CodeRule.DIVIDE:
            scaled = w / s
        case CodeRule.DIVIDE_TO_BF16:
            scaled = (w / s).bfloat16().float()
        case CodeRule.PRESCALE:
            scaled = w * top / a
        case CodeRule.RECIPROCAL:
            scaled = w * (ones / s)
        case CodeRule.MULTIPLIER:
            scaled = w * multiplier
    if recipe.zero_scale:
        empty = (largest == 0) | (scales == 0)
        scaled, scales = scaled.where(~empty, w * 0), scales.where(~empty, recipe.zero_scale)

    # Clamp first: versions of torch disagree on the cast above 464.
    codes = scaled.clamp(-element.maximum, element.maximum).to(SAFETENSORS_DTYPES[element.dtype])
    scales = scales.where(largest.isfinite(), torch.nan)
    return _as_matrix(codes, weight.shape), scales[:, 0, :, 0]


def dequantize(
    codes: torch.Tensor, scales: torch.Tensor, block: Block, dtype: torch.dtype
) -> torch.Tensor:
    """Return code * scale, saturated in `dtype`: the largest weights may have rounded up."""
    s, top = scales.float()[:, None, :, None], torch.finfo(dtype).max
    values = _in_blocks(codes.float(), block) * s
    values = values.clamp(-top, top).where(s.abs() <= LARGEST_SCALE, values)
    return _as_matrix(values.to(dtype), codes.shape)


def _half_of_binade(twice: torch.Tensor, carry: int) -> torch.Tensor:
    """Add `carry` to the mantissa, drop the mantissa and halve. A float log2 would round.

    Twice the scale is a normal number, even for the smallest scale, 2^-127.
    """
    return ((twice.view(torch.int32) + carry) & 0x7F800000).view(torch.float32) / 2


def _in_blocks(matrix: torch.Tensor, block: Block) -> torch.Tensor:
    """Pad with zeros and reshape to [blocks down, block rows, blocks across, block columns]."""
    rows, cols = matrix.shape
    height = rows if block.rows == WHOLE else block.rows
    width = cols if block.cols == WHOLE else block.cols
    padded = torch.nn.functional.pad(matrix, (0, -cols % width, 0, -rows % height))
    return padded.reshape(-1, height, padded.shape[1] // width, width)


def _as_matrix(blocks: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


class ReferenceBackend(Backend):
    name = "reference"
    detail = f"torch {torch.__version__}"

    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, given: float | None = None
    ) -> None:
        weight = torch.from_numpy(weights).view(TORCH_DTYPES[kernel.dtype])
        stored = torch.from_numpy(codes).view(SAFETENSORS_DTYPES[kernel.element.dtype])
        scale = torch.from_numpy(scales).view(TORCH_SCALE_DTYPES[kernel.arithmetic.scale_dtype])
        if kernel.inverse:
            values = reference_fp4.values_of(stored) if kernel.element.packed else stored
            weight.copy_(dequantize(values, scale, kernel.block, weight.dtype))
            return
        if kernel.element.packed:
            results = reference_fp4.quantize(weight, kernel.block.cols, kernel.arithmetic, given)
        else:
            results = quantize(weight, kernel.block, kernel.arithmetic, given, kernel.element)
        stored.copy_(results[0])
        scale.copy_(results[1])
