"""MXFP4 and NVFP4 for torch tensors. What `tensor_api` says of its functions holds here too."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.aliases import ALIASES
from fp8convert.quant.arithmetic import LEAST_GLOBAL_AMAX, Arithmetic, ScaleRule
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE, check_recipe_is_used
from fp8convert.quant.reference import TORCH_SCALE_DTYPES
from fp8convert.quant.schemes import E2M1, MXFP4, NVFP4, SCHEMES, Block, choose_recipe
from fp8convert.quant.tensor_api import Launch, check_matrix, checked, kernel_dtype_of, register_op
from fp8convert.quant.tensor_api_shards import (
    gathered,
    is_sharded,
    local_part,
    on_block_edges,
    sharded_like,
)


@cache
def _quantizer(dtype: torch.dtype, scheme: str, recipe: str) -> Kernel:
    if scheme not in (MXFP4.name, NVFP4.name):
        raise Fp8ConvertError(f"There is no FP4 scheme '{scheme}'. Choose mxfp4 or nvfp4.")
    check_recipe_is_used(recipe, [scheme])
    return Kernel.to_quantize(
        kernel_dtype_of(dtype), choose_recipe(recipe, SCHEMES[scheme], None)[1]
    )


def _global_scale(amax: Tensor, recipe: Arithmetic) -> Tensor:
    """`Arithmetic.multiplier` in the recipe's own form, without leaving the device."""
    if recipe.scale_rule is ScaleRule.NV_DIVISOR:
        scale = (amax.reciprocal().bfloat16().float() * recipe.global_top).bfloat16().float()
    else:
        scale = amax / torch.full_like(amax, recipe.global_top)
    return scale.where(~(amax < LEAST_GLOBAL_AMAX), 1).where(amax.isfinite(), torch.nan)


def _check_groups(cols: int, group: int, scheme: str) -> None:
    if cols % group:
        raise Fp8ConvertError(
            f"A row of {cols} weights holds no whole groups of {group} for {scheme}. Pad it."
        )


def _quantize(
    launch: Launch, weight: Tensor, amax: Tensor | None, scheme: str, recipe: str, divisor: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_matrix(weight)
    kernel, (*rows, cols) = _quantizer(weight.dtype, scheme, recipe), weight.shape
    arithmetic, group = kernel.arithmetic, kernel.block.cols
    _check_groups(cols, group, scheme)
    codes = weight.new_empty((*rows, cols // 2), dtype=torch.uint8)
    scales = weight.new_empty(
        (*rows, cols // group), dtype=TORCH_SCALE_DTYPES[arithmetic.scale_dtype]
    )
    if not arithmetic.has_global_scale:
        launch(kernel, [weight], codes, scales)
        return codes, scales, weight.new_empty(0, dtype=torch.float32)
    if amax is None:
        amax = largest_magnitude(weight)
    global_scale = _global_scale(
        amax.to(weight.device, torch.float32).expand(rows[:-1]), arithmetic
    )
    launch(kernel, [weight], codes, scales, global_scale.reshape(-1).contiguous())
    is_divisor = arithmetic.scale_rule is ScaleRule.NV_DIVISOR
    return codes, scales, global_scale if divisor == is_divisor else global_scale.reciprocal()


def largest_magnitude(weight: Tensor) -> Tensor:
    """Return that of each matrix. For a DTensor, every rank gets all of them."""
    if is_sharded(weight):
        return _largest_of_shards(on_block_edges(weight, Block(1, 1)))
    if not weight.numel():
        return weight.new_zeros(weight.shape[:-2], dtype=torch.float32)
    largest: Tensor = torch.linalg.vector_norm(weight, torch.inf, dim=(-2, -1))
    return largest.float()


def _largest_of_shards(weight: Any) -> Tensor:
    # With one number for each shard of a matrix, the numbers are sharded as the weight is.
    shape = [*weight.shape[:-2], 1, 1]
    for cut, ranks in zip(weight.placements, weight.device_mesh.shape, strict=True):
        if cut.is_shard() and cut.dim >= weight.dim() - 2:
            shape[cut.dim] = ranks
    local = largest_magnitude(weight.to_local())[..., None, None]
    return gathered(sharded_like(weight, local, shape)).amax((-2, -1))


def _dequantize(
    launch: Launch,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    divisor: bool,
    dtype: torch.dtype,
) -> Tensor:
    check_matrix(codes)
    scheme = MXFP4 if global_scale is None else NVFP4
    shape = *codes.shape[:-1], 2 * codes.shape[-1]
    allowed = (torch.uint8, torch.float8_e8m0fnu) if scheme is MXFP4 else (torch.float8_e4m3fn,)
    fits = scales.dim() and (*scales.shape[:-1], scales.shape[-1] * scheme.block.cols) == shape
    has_dtypes = codes.element_size() == 1 and scales.dtype in allowed
    if not (has_dtypes and fits and scales.device == codes.device):
        raise Fp8ConvertError(
            f"The codes are {codes.dtype} {list(codes.shape)}, and the scales {scales.dtype} "
            f"{list(scales.shape)}. Give packed bytes, on one device with an e8m0 scale for each "
            "32 codes, or with an e4m3 scale for each 16 and a global scale."
        )
    values = scales.view(allowed[-1]).float()
    if global_scale is not None:
        if global_scale.numel() != 1 and global_scale.shape != codes.shape[:-2]:
            raise Fp8ConvertError("Give one global scale, or one for each matrix.")
        each = () if global_scale.numel() == 1 else codes.shape[:-2]
        number = global_scale.to(values).reshape(*each, 1, 1)
        values = values / number if divisor else values * number
    weights = codes.new_empty(shape, dtype=dtype)
    kernel = Kernel.to_dequantize(kernel_dtype_of(dtype), scheme.block, ScaleDtype.FP32, E2M1)
    launch(kernel, [codes], weights, values.contiguous())
    return weights


_quantize_op = register_op(
    "quantize_fp4(Tensor weight, Tensor? amax, str scheme, str recipe, bool divisor)"
    " -> (Tensor, Tensor, Tensor)",
    _quantize,
)
_dequantize_op = register_op(
    "dequantize_fp4(Tensor codes, Tensor scales, Tensor? global_scale, bool divisor,"
    " ScalarType dtype) -> Tensor",
    _dequantize,
)


def quantize_fp4(
    weight: Tensor,
    scheme: str = "nvfp4",
    recipe: str | None = None,
    *,
    amax: Tensor | float | None = None,
    divisor: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return a weight's packed codes, its scales and, for NVFP4, each matrix's global scale.

    Args:
        weight: `[..., rows, cols]` in bf16, fp16 or fp32, with whole groups in each row. A
            DTensor gives its codes and scales as DTensors.
        scheme: `nvfp4` or `mxfp4`.
        recipe: A name from `recipes()`, or a tool's. By default the one that `convert` uses.
        amax: The largest magnitude of all weights that an engine fuses with this one, itself
            included. They must share their global scale.
        divisor: Return that scale as compressed-tensors stores it, and not as a multiplier.
    """
    weight = checked(weight, "The weight", may_be_sharded=True)
    if isinstance(amax, (int, float)):  # filled in on the device, with no copy from the host
        amax = torch.full((), amax, dtype=torch.float32, device=weight.device)
    elif amax is not None:
        amax = checked(torch.as_tensor(gathered(amax)), "`amax`")
    op = _quantize_shards if is_sharded(weight) else _quantize_op
    scheme = ALIASES[scheme].scheme if scheme in ALIASES else scheme
    codes, scales, global_scale = op(weight, amax, scheme, recipe or DEFAULT_RECIPE, divisor)
    return codes, scales, global_scale if scheme == "nvfp4" else None


def _quantize_shards(
    weight: Any, amax: Tensor | None, scheme: str, recipe: str, divisor: bool
) -> tuple[Tensor, Tensor, Tensor]:
    check_matrix(weight)
    kernel, (*rows, cols) = _quantizer(weight.dtype, scheme, recipe), weight.shape
    _check_groups(cols, kernel.block.cols, scheme)  # before any rank waits for another
    weight, local_amax = on_block_edges(weight, kernel.block), None
    if kernel.arithmetic.has_global_scale:
        amax = (largest_magnitude(weight) if amax is None else amax).expand(rows[:-1])
        local_amax = local_part(weight, amax, range(amax.dim()))
    codes, scales, _ = _quantize_op(weight.to_local(), local_amax, scheme, recipe, divisor)
    # Matrices without rows give every global scale, also of those that other ranks hold.
    empty = weight.to_local().new_empty((*rows[:-1], 0, cols))
    return (
        sharded_like(weight, codes, (*rows, cols // 2)),
        sharded_like(weight, scales, (*rows, cols // kernel.block.cols)),
        _quantize_op(empty, amax, scheme, recipe, divisor)[2],
    )


def dequantize_fp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    divisor: bool = False,
) -> Tensor:
    """Return code * (scale * global scale), computed in fp32 and rounded to `dtype`."""
    number = None if global_scale is None else checked(global_scale, "`global_scale`")
    codes, scales = checked(codes, "`codes`"), checked(scales, "`scales`")
    weights: Tensor = _dequantize_op(codes, scales, number, divisor, dtype)
    return weights
