"""Quantize and dequantize torch tensors with the fused kernels, as torch custom ops.

Each function takes tensors on the CPU or on CUDA, with any leading dimensions and strides. On CUDA
it only queues work on the current stream. So none can raise on a NaN or an infinity: such a block
gets a NaN scale.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import combinations, starmap
from operator import index
from typing import Any, cast, overload

import torch
from torch import Tensor

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.aliases import ALIASES
from fp8convert.quant.arithmetic import LEAST_GLOBAL_AMAX, Arithmetic, ScaleRule
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.launch import run
from fp8convert.quant.recipes import DEFAULT_RECIPE, check_recipe_is_used, parse_scale_dtype
from fp8convert.quant.reference import SAFETENSORS_DTYPES, TORCH_DTYPES, TORCH_SCALE_DTYPES
from fp8convert.quant.schemes import (
    MXFP4,
    NVFP4,
    SCALE_DTYPES,
    BlockName,
    Scheme,
    choose_recipe,
    parse_scheme,
)
from fp8convert.quant.tensor_api_shards import (
    gathered,
    is_sharded,
    largest_magnitude,
    local_part,
    on_block_edges,
    sharded_like,
)

Launch = Callable[..., None]  # `run`, or nothing where torch.compile asks only for the shapes
Quantized = tuple[Tensor, Tensor]
# The recipe, the block or scheme, the scales' dtype, and whether the caller expects packed codes.
# They reach the ops as text, so that `torch.compile` has nothing of ours to trace.
Options = tuple[str, str, str, bool]
_DTYPES = {dtype: kind for kind, dtype in TORCH_DTYPES.items()}
_SCALE_DTYPES: dict[object, ScaleDtype] = {
    **{dtype: kind for kind, dtype in TORCH_SCALE_DTYPES.items()},
    torch.uint8: ScaleDtype.E8M0,  # as engines hold them
}
_SCALE_NAMES = {dtype: str(kind) for dtype, kind in _SCALE_DTYPES.items()}
_LIBRARY = torch.library.Library("fp8convert", "DEF")


def kernel_dtype_of(dtype: torch.dtype) -> Dtype:
    if dtype not in _DTYPES:
        raise Fp8ConvertError(f"The kernels take no {dtype}. Give bfloat16, float16 or float32.")
    return _DTYPES[dtype]


@cache
def _quantizer(dtype: torch.dtype, recipe: str, block: str, stored: str, packed: bool) -> Kernel:
    if packed:
        check_recipe_is_used(recipe, [block])
    asked = parse_scheme(block) if block else None
    chosen, scheme = choose_recipe(recipe, asked, parse_scale_dtype(stored) if stored else None)
    if scheme.element.packed and not packed:
        raise Fp8ConvertError(f"{scheme.name} has packed codes. Call `quantize_fp4`.")
    return Kernel(kernel_dtype_of(dtype), scheme.block, chosen.arithmetic, element=scheme.element)


def checked(tensor: Tensor, label: str, may_be_sharded: bool = False) -> Tensor:
    """Refuse what the ops cannot take, and detach the rest."""
    if not isinstance(tensor, Tensor):
        raise Fp8ConvertError(
            f"{label} is of type {type(tensor).__name__}. Give a torch tensor, as "
            "`torch.as_tensor` makes of an array."
        )
    if tensor.layout != torch.strided:
        raise Fp8ConvertError(f"{label} has the layout {tensor.layout}. Give a dense tensor.")
    if not may_be_sharded and is_sharded(tensor):
        raise Fp8ConvertError(f"{label} is a DTensor. Give its `to_local()` or `full_tensor()`.")
    return tensor.detach() if tensor.requires_grad else tensor


def _check_matrix(tensor: Tensor) -> None:
    if tensor.dim() < 2:
        raise Fp8ConvertError(
            f"A tensor of shape {list(tensor.shape)} is no matrix. Give [..., rows, cols]."
        )
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise Fp8ConvertError(
            f"There is no kernel for {tensor.device}. Move the tensor to the CPU or to CUDA."
        )


def _layouts(kernel: Kernel, shape: Sequence[int]) -> list[tuple[torch.dtype, list[int]]]:
    """Return the dtype and the shape of the codes of such a weight, and those of its scales."""
    (*stack, rows, cols), block, element = shape, kernel.block, kernel.element
    if element.packed and cols % block.cols:
        raise Fp8ConvertError(
            f"A row of {cols} weights holds no whole groups of {block.cols} for FP4. Pad it."
        )
    return [
        (SAFETENSORS_DTYPES[element.dtype], [*stack, rows, cols // 2 if element.packed else cols]),
        (TORCH_SCALE_DTYPES[kernel.arithmetic.scale_dtype], [*stack, *block.grid(rows, cols)]),
    ]


def _global_scales(amax: Tensor, recipe: Arithmetic, divisor: bool) -> tuple[Tensor, Tensor]:
    """Return them as the kernels take them and as the caller does, without leaving the device."""
    if is_divisor := recipe.scale_rule is ScaleRule.NV_DIVISOR:
        scale = (amax.reciprocal().bfloat16().float() * recipe.global_top).bfloat16().float()
    else:
        scale = amax / torch.full_like(amax, recipe.global_top)
    scale = scale.where(~(amax < LEAST_GLOBAL_AMAX), 1).where(amax.isfinite(), torch.nan)
    return scale.reshape(-1).contiguous(), scale if divisor == is_divisor else scale.reciprocal()


def _quantize(
    launch: Launch, weights: Sequence[Tensor], amax: Tensor | None, divisor: bool, *options: Any
) -> list[Tensor]:
    """Return the codes, the scales and any global scales. Those of several weights are stacked."""
    first, *others = weights
    if any(_kind(other) != _kind(first) for other in others):
        raise Fp8ConvertError(
            "This op takes tensors of one shape, dtype and device. Call `quantize`."
        )
    _check_matrix(first)
    kernel, given = _quantizer(first.dtype, *options), None
    shape = (len(weights), *first.shape) if others else first.shape
    results = [first.new_empty(size, dtype=dtype) for dtype, size in _layouts(kernel, shape)]
    if kernel.arithmetic.has_global_scale:
        if amax is None:
            amax = torch.stack(list(map(largest_magnitude, weights))).view(shape[:-2])
        amax = amax.to(first.device, torch.float32).expand(shape[:-2])
        given, global_scales = _global_scales(amax, kernel.arithmetic, divisor)
        results.append(global_scales)
    launch(kernel, weights, *results[:2], given)
    return results


def _kind(weight: Tensor) -> tuple[object, ...]:
    return *[index(n) for n in weight.shape], weight.dtype, weight.device


def _quantize_into(
    launch: Launch, weight: Tensor, codes: Tensor, scales: Tensor, *options: Any
) -> None:
    _check_matrix(weight)
    kernel = _quantizer(weight.dtype, *options, False)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    for given, (dtype, shape) in zip((codes, scales), _layouts(kernel, weight.shape), strict=True):
        if (given.dtype, list(given.shape), given.device) != (dtype, shape, weight.device):
            raise Fp8ConvertError(
                f"`out`, the codes and then the scales, has {given.dtype} {list(given.shape)} on "
                f"{given.device}. Give {dtype} {shape} on {weight.device}."
            )
    if not (codes.is_contiguous() and scales.is_contiguous()):
        raise Fp8ConvertError("`out` is not contiguous. Drop it, and copy the result.")
    if launch is run and any(starmap(_overlap, combinations((weight, codes, scales), 2))):
        raise Fp8ConvertError(
            "The weight and the tensors in `out` share memory. Give each its own."
        )
    launch(kernel, [weight], codes, scales)


def _overlap(a: Tensor, b: Tensor) -> bool:
    """A weight that is not contiguous is copied before anything is written, so it is safe."""
    end = min(a.data_ptr() + a.nbytes, b.data_ptr() + b.nbytes)
    return a.is_contiguous() and max(a.data_ptr(), b.data_ptr()) < end


def _dequantize(
    launch: Launch,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    divisor: bool,
    block: str,
    packed: bool,
    dtype: torch.dtype,
) -> Tensor:
    _check_matrix(codes)
    scheme, stored = parse_scheme(block), _SCALE_DTYPES.get(scales.dtype)
    if scheme.element.packed and not packed:
        raise Fp8ConvertError(f"{scheme.name} has packed codes. Call `dequantize_fp4`.")
    element = scheme.element
    if element.packed:
        fits = codes.itemsize == 1 and stored is SCALE_DTYPES[scheme.scale_dtype]
        wanted = "packed bytes with e8m0 scales, or with e4m3 scales and a global scale"
    else:
        fits = codes.dtype == SAFETENSORS_DTYPES[element.dtype] and stored is not ScaleDtype.E4M3
        wanted = f"{element.torch_dtype} with float32, bfloat16 or e8m0 scales"
    if not (stored and fits and scales.device == codes.device):
        raise Fp8ConvertError(
            f"The codes are {codes.dtype} on {codes.device}, and the scales {scales.dtype} on "
            f"{scales.device}. Give {wanted}, on one device."
        )
    if element.packed:  # the kernel takes no global scale
        scales, stored = scales.view(TORCH_SCALE_DTYPES[stored]).float(), ScaleDtype.FP32
    kernel = Kernel.to_dequantize(kernel_dtype_of(dtype), scheme.block, stored, element)
    shape = *codes.shape[:-1], codes.shape[-1] * 8 // element.bits
    _, (_, grid) = _layouts(kernel, shape)
    if list(scales.shape) != grid and not (scales.numel() == 1 and all(n == 1 for n in grid)):
        raise Fp8ConvertError(
            f"Codes {list(codes.shape)} in {scheme} blocks have scales {grid}, not "
            f"{list(scales.shape)}. Give the block that they were made with."
        )
    if global_scale is not None:
        if global_scale.numel() != 1 and global_scale.shape != codes.shape[:-2]:
            raise Fp8ConvertError("Give one global scale, or one for each matrix.")
        each = () if global_scale.numel() == 1 else codes.shape[:-2]
        number = global_scale.to(scales).reshape(*each, 1, 1)
        scales = scales / number if divisor else scales * number
    weights = codes.new_empty(shape, dtype=dtype)
    launch(kernel, [codes], weights, scales.contiguous())
    return weights


def _register(schema: str, function: Callable[..., Any]) -> Any:
    """Register an op directly: `torch.library.custom_op` would double a one-token call's time."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, partial(function, run), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"fp8convert::{name}", lambda *given: function(lambda *_: None, *given), lib=_LIBRARY
    )
    return getattr(torch.ops.fp8convert, name).default


_OPTIONS = "str recipe, str block, str scale_dtype"
_quantize_op = _register(
    f"quantize(Tensor[] weights, Tensor? amax, bool divisor, {_OPTIONS}, bool packed) -> Tensor[]",
    _quantize,
)
_quantize_into_op = _register(
    f"quantize_into(Tensor weight, Tensor(a!) codes, Tensor(b!) scales, {_OPTIONS}) -> ()",
    _quantize_into,
)
_dequantize_op = _register(
    "dequantize(Tensor codes, Tensor scales, Tensor? global_scale, bool divisor, str block,"
    " bool packed, ScalarType dtype) -> Tensor",
    _dequantize,
)


def encode(weight: Tensor, scheme: Scheme, recipe: str, amax: Tensor | None = None) -> list[Tensor]:
    """Return the codes, the scales and any global scales, in any scheme."""
    options = recipe, str(scheme), str(SCALE_DTYPES[scheme.scale_dtype]), scheme.element.packed
    if weight.dim() == 3 and len(weight) > 1 and not (weight.is_contiguous() or is_sharded(weight)):
        # As a list, half of each expert needs no copy.
        return cast(list[Tensor], _quantize_op(weight.unbind(), amax, scheme.divides, *options))
    return _encode(weight, options, amax, scheme.divides)


def rounded(scheme: Scheme, recipe: str, values: Tensor, amax: Tensor | None = None) -> Tensor:
    """Return what the codes of these values stand for, in fp32."""
    codes, scales, *rest = encode(values, scheme, recipe, amax)
    global_scale = rest[0] if rest else None
    given = codes, scales, global_scale, scheme.divides, str(scheme), scheme.element.packed
    return cast(Tensor, _dequantize_op(*given, torch.float32))


def _encode(
    weight: Any, options: Options, amax: Tensor | None = None, divisor: bool = False
) -> list[Tensor]:
    """Of a DTensor, the codes and the scales are DTensors, and every rank has all global scales."""
    if not is_sharded(weight):
        return cast(list[Tensor], _quantize_op([weight], amax, divisor, *options))
    _check_matrix(weight)
    kernel = _quantizer(weight.dtype, *options)
    (_, shape), (_, grid) = _layouts(kernel, weight.shape)  # before any rank waits for another
    weight, global_scales = on_block_edges(weight, kernel.block), []
    if kernel.arithmetic.has_global_scale:
        amax = largest_magnitude(weight) if amax is None else amax
        amax = amax.to(weight.device, torch.float32).expand(shape[:-2])
        global_scales.append(_global_scales(amax, kernel.arithmetic, divisor)[1])
        amax = local_part(weight, amax, range(amax.dim()))
    codes, scales, *_ = _quantize_op([weight.to_local()], amax, divisor, *options)
    return [sharded_like(weight, codes, shape), sharded_like(weight, scales, grid), *global_scales]


@overload
def quantize(
    weight: Tensor,
    recipe: str = ...,
    block: BlockName | None = ...,
    *,
    scale_dtype: str | torch.dtype | None = ...,
    out: Quantized | None = ...,
) -> Quantized: ...
@overload
def quantize(
    weight: Iterable[Tensor],
    recipe: str = ...,
    block: BlockName | None = ...,
    *,
    scale_dtype: str | torch.dtype | None = ...,
    out: Sequence[Quantized] | None = ...,
) -> list[Quantized]: ...
def quantize(
    weight: Tensor | Iterable[Tensor],
    recipe: str = DEFAULT_RECIPE,
    block: BlockName | None = None,
    *,
    scale_dtype: str | torch.dtype | None = None,
    out: Quantized | Sequence[Quantized] | None = None,
) -> Quantized | list[Quantized]:
    """Return a weight's e4m3 codes and scales, such that it is close to code * scale.

    Args:
        weight: `[..., rows, cols]` in bf16, fp16 or fp32. A list gives a list of pairs, in one
            launch for each shape in it. A DTensor gives DTensors, and is gathered only where its
            shards would cut a block.
        recipe: A name from `recipes()`.
        block: A size such as `(128, 128)`, or `channel`, `tensor` or `mx`. By default 128x128, or
            `mx` for a recipe whose name ends in `-mx`.
        scale_dtype: `fp32`, `bf16` or `e8m0`. By default the one that `convert` would store.
        out: Contiguous codes and scales to fill and return; for a list, a pair for each weight.
            The scales' dtype is then the default.
    """
    stored = _SCALE_NAMES.get(scale_dtype) or _text(scale_dtype)
    options = _text(recipe), _text(block), stored, False
    if isinstance(weight, Tensor) or hasattr(weight, "shape") or not isinstance(weight, Iterable):
        return _quantize_tensor(cast(Tensor, weight), options, out)
    weights = [checked(tensor, "A weight", may_be_sharded=True) for tensor in weight]
    if out is None and not any(is_sharded(tensor) for tensor in weights):
        return _quantize_by_shape(weights, options)
    pairs = [None] * len(weights) if out is None else out
    if not isinstance(pairs, (list, tuple)) or len(pairs) != len(weights):
        raise Fp8ConvertError(f"`out` does not fit {len(weights)} weights. Give each a pair.")
    return [_quantize_tensor(tensor, options, pairs[at]) for at, tensor in enumerate(weights)]


def _quantize_by_shape(weights: list[Tensor], options: Options) -> list[Quantized]:
    alike: dict[object, list[int]] = {}
    for place, tensor in enumerate(weights):
        alike.setdefault(_kind(tensor), []).append(place)
    results: dict[int, Quantized] = {}
    for places in alike.values():
        codes, scales = _quantize_op([weights[place] for place in places], None, False, *options)
        if len(places) == 1:
            codes, scales = codes[None], scales[None]
        results.update(zip(places, zip(codes.unbind(), scales.unbind(), strict=True), strict=True))
    return [results[place] for place in range(len(weights))]


def _quantize_tensor(weight: Tensor, options: Options, out: Any) -> Quantized:
    weight = checked(weight, "The weight", may_be_sharded=out is None)
    if out is None:
        out = _encode(weight, options)
    elif isinstance(out, (list, tuple)) and len(out) == 2:
        codes, scales = (checked(tensor, "A tensor in `out`") for tensor in out)
        if codes.itemsize != 1:
            raise Fp8ConvertError(f"`out` begins with {codes.dtype}. Give (codes, scales).")
        stored = options[2] or _SCALE_NAMES.get(scales.dtype, "")
        _quantize_into_op(weight, codes, scales, *options[:2], stored)
    else:
        raise Fp8ConvertError("`out` is not a pair. Give (codes, scales).")
    return out[0], out[1]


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
    scheme = ALIASES[scheme].scheme if scheme in ALIASES else scheme
    if scheme not in (MXFP4.name, NVFP4.name):
        raise Fp8ConvertError(f"There is no FP4 scheme '{scheme}'. Choose mxfp4 or nvfp4.")
    results = _encode(weight, (recipe or DEFAULT_RECIPE, scheme, "", True), amax, divisor)
    return results[0], results[1], results[2] if scheme == NVFP4.name else None


def per_token_quant(
    input: Tensor, block_size: int = 128, *, recipe: str = DEFAULT_RECIPE
) -> Quantized:
    """Quantize activations `[..., cols]` to e4m3 and fp32 scales `[..., ceil(cols/block_size)]`."""
    input = checked(input, "The input")
    if input.dim() == 1:
        codes, scales = per_token_quant(input[None], block_size, recipe=recipe)
        return codes[0], scales[0]
    options = _text(recipe), _text((1, block_size)), "fp32", False
    codes, scales = _quantize_op([input], None, False, *options)
    return codes, scales


def dequantize_tensor(
    codes: Tensor,
    scales: Tensor,
    block: BlockName | None = (128, 128),
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """Return code * scale in fp32, rounded to `dtype` and saturated at its largest finite value.

    For activations, pass the block `(1, block_size)`.
    """
    codes, scales = checked(codes, "`codes`"), checked(scales, "`scales`")
    if codes.dim() == 1:
        return dequantize_tensor(codes[None], scales[None], block, dtype)[0]
    if not isinstance(dtype, torch.dtype):
        raise Fp8ConvertError(f"{dtype!r} is no torch dtype. Give one, such as torch.bfloat16.")
    size = _text(block) or "128"
    return cast(Tensor, _dequantize_op(codes, scales, None, False, size, False, dtype))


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
    scheme = MXFP4 if number is None else NVFP4
    return cast(Tensor, _dequantize_op(codes, scales, number, divisor, scheme.name, True, dtype))


def _text(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return "x".join([_text(side) for side in value])
    # Under torch.compile a number may be symbolic; `index` specializes it to its value.
    return "" if value is None else f"{index(value) if isinstance(value, int) else value}"
