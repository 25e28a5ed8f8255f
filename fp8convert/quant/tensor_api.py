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

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype, ScaleDtype
from fp8convert.quant.launch import run
from fp8convert.quant.recipes import DEFAULT_RECIPE, parse_scale_dtype
from fp8convert.quant.reference import SAFETENSORS_DTYPES, TORCH_DTYPES, TORCH_SCALE_DTYPES
from fp8convert.quant.schemes import BlockName, Scheme, choose_recipe, parse_scheme
from fp8convert.quant.tensor_api_shards import is_sharded, on_block_edges, sharded_like

Tensor = torch.Tensor
Launch = Callable[..., None]  # `run`, or nothing where torch.compile asks only for the shapes
_DTYPES = {dtype: kind for kind, dtype in TORCH_DTYPES.items()}
_SCALE_DTYPES = {dtype: kind for kind, dtype in TORCH_SCALE_DTYPES.items() if kind > 0}
_SCALE_DTYPES[torch.uint8] = ScaleDtype.E8M0
_LIBRARY = torch.library.Library("fp8convert", "DEF")


def kernel_dtype_of(dtype: torch.dtype) -> Dtype:
    if dtype not in _DTYPES:
        raise Fp8ConvertError(f"The kernels take no {dtype}. Give bfloat16, float16 or float32.")
    return _DTYPES[dtype]


@cache
def _quantizer(dtype: torch.dtype, recipe: str, block: str, scale_dtype: str) -> Kernel:
    asked = parse_scheme(block) if block else None
    stored = parse_scale_dtype(scale_dtype) if scale_dtype else None
    chosen, scheme = choose_recipe(recipe, asked, stored)
    _refuse_fp4(scheme, "quantize_fp4")
    return Kernel(kernel_dtype_of(dtype), scheme.block, chosen.arithmetic, element=scheme.element)


def _refuse_fp4(scheme: Scheme, instead: str) -> None:
    if scheme.element.packed:
        raise Fp8ConvertError(f"{scheme.name} has packed codes. Call `{instead}`.")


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


def check_matrix(tensor: Tensor) -> None:
    if tensor.dim() < 2:
        raise Fp8ConvertError(
            f"A tensor of shape {list(tensor.shape)} is no matrix. Give [..., rows, cols]."
        )
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        raise Fp8ConvertError(
            f"There is no kernel for {tensor.device}. Move the tensor to the CPU or to CUDA."
        )


def _quantize(
    launch: Launch, weights: Sequence[Tensor], shape: Sequence[int], options: tuple[str, ...]
) -> tuple[Tensor, Tensor]:
    """Allocate the codes, of shape `shape`, and their scales, then launch the kernel."""
    first = weights[0]
    check_matrix(first)
    kernel = _quantizer(first.dtype, *options)
    codes = first.new_empty(shape, dtype=SAFETENSORS_DTYPES[kernel.element.dtype])
    stored = TORCH_SCALE_DTYPES[kernel.arithmetic.scale_dtype]
    scales = first.new_empty((*shape[:-2], *kernel.block.grid(*shape[-2:])), dtype=stored)
    launch(kernel, weights, codes, scales)
    return codes, scales


def _quantize_one(launch: Launch, weight: Tensor, *options: str) -> tuple[Tensor, Tensor]:
    return _quantize(launch, [weight], weight.shape, options)


def _quantize_alike(
    launch: Launch, weights: Sequence[Tensor], *options: str
) -> tuple[Tensor, Tensor]:
    kinds = [(weight.shape, weight.dtype, weight.device) for weight in weights]
    if any(kind != kinds[0] for kind in kinds):
        raise Fp8ConvertError(
            "This op takes tensors of one shape, dtype and device. Call `quantize`."
        )
    return _quantize(launch, weights, (len(weights), *weights[0].shape), options)


def _quantize_into(
    launch: Launch, weight: Tensor, codes: Tensor, scales: Tensor, *options: str
) -> None:
    check_matrix(weight)
    kernel = _quantizer(weight.dtype, *options)
    stored = TORCH_SCALE_DTYPES[kernel.arithmetic.scale_dtype]
    if (scales.dtype, stored) == (torch.uint8, torch.float8_e8m0fnu):  # as engines hold them
        scales = scales.view(stored)
    grid = *weight.shape[:-2], *kernel.block.grid(*weight.shape[-2:])
    for label, given, wanted in (
        ("codes", codes, (SAFETENSORS_DTYPES[kernel.element.dtype], list(weight.shape))),
        ("scales", scales, (stored, list(grid))),
    ):
        if (given.dtype, list(given.shape), given.device) != (*wanted, weight.device):
            raise Fp8ConvertError(
                f"The {label} in `out` are {given.dtype} {list(given.shape)} on {given.device}. "
                f"Give {wanted[0]} {wanted[1]} on {weight.device}."
            )
        if not given.is_contiguous():
            raise Fp8ConvertError(
                f"The {label} in `out` are not contiguous. Drop `out`, and copy the result."
            )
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
    launch: Launch, codes: Tensor, scales: Tensor, block: str, dtype: torch.dtype
) -> Tensor:
    check_matrix(codes)
    size = (scheme := parse_scheme(block)).block
    _refuse_fp4(scheme, "dequantize_fp4")
    has_codes = codes.dtype == SAFETENSORS_DTYPES[scheme.element.dtype]
    if not has_codes or scales.dtype not in _SCALE_DTYPES or scales.device != codes.device:
        raise Fp8ConvertError(
            f"The codes are {codes.dtype} on {codes.device}, and the scales {scales.dtype} on "
            f"{scales.device}. Give {scheme.element.torch_dtype} with float32, bfloat16 or e8m0 "
            "scales, on one device."
        )
    wanted = (*codes.shape[:-2], *size.grid(*codes.shape[-2:]))
    if tuple(scales.shape) != wanted and not (scales.numel() == 1 and all(n == 1 for n in wanted)):
        raise Fp8ConvertError(
            f"Codes {list(codes.shape)} in {scheme} blocks have scales {list(wanted)}, not "
            f"{list(scales.shape)}. Give the block that they were made with."
        )
    weights, stored = codes.new_empty(codes.shape, dtype=dtype), _SCALE_DTYPES[scales.dtype]
    kernel = Kernel.to_dequantize(kernel_dtype_of(dtype), size, stored, scheme.element)
    launch(kernel, [codes], weights, scales.contiguous())
    return weights


def register_op(schema: str, function: Callable[..., Any]) -> Any:
    """Register an op directly: `torch.library.custom_op` would double a one-token call's time."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, partial(function, run), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"fp8convert::{name}", lambda *given: function(lambda *_: None, *given), lib=_LIBRARY
    )
    return getattr(torch.ops.fp8convert, name).default


# Recipes and blocks reach these ops as text, so that `torch.compile` has nothing of ours to trace.
_OPTIONS, _PAIR = "str recipe, str block, str scale_dtype", "(Tensor, Tensor)"
_quantize_op = register_op(f"quantize(Tensor weight, {_OPTIONS}) -> {_PAIR}", _quantize_one)
_quantize_alike_op = register_op(
    f"quantize_alike(Tensor[] weights, {_OPTIONS}) -> {_PAIR}", _quantize_alike
)
_quantize_into_op = register_op(
    f"quantize_into(Tensor weight, Tensor(a!) codes, Tensor(b!) scales, {_OPTIONS}) -> ()",
    _quantize_into,
)
_dequantize_op = register_op(
    "dequantize(Tensor codes, Tensor scales, str block, ScalarType dtype) -> Tensor", _dequantize
)


Quantized = tuple[Tensor, Tensor]
_SCALE_NAMES: dict[object, str] = {dtype: str(kind) for kind, dtype in TORCH_SCALE_DTYPES.items()}
_OUT_SCALE_NAMES = _SCALE_NAMES | {torch.uint8: "e8m0"}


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
    options = _text(recipe), _text(block), _SCALE_NAMES.get(scale_dtype) or _text(scale_dtype)
    if isinstance(weight, Tensor) or hasattr(weight, "shape") or not isinstance(weight, Iterable):
        return _quantize_tensor(cast(Tensor, weight), options, out)
    weights = [checked(tensor, "A weight", may_be_sharded=True) for tensor in weight]
    if out is None and not any(is_sharded(tensor) for tensor in weights):
        return _quantize_by_shape(weights, options)
    pairs = [None] * len(weights) if out is None else out
    if not isinstance(pairs, (list, tuple)) or len(pairs) != len(weights):
        raise Fp8ConvertError(f"`out` does not fit {len(weights)} weights. Give each a pair.")
    return [_quantize_tensor(tensor, options, pairs[at]) for at, tensor in enumerate(weights)]


def _quantize_by_shape(weights: list[Tensor], options: tuple[str, str, str]) -> list[Quantized]:
    alike: dict[object, list[int]] = {}
    for place, tensor in enumerate(weights):
        kind = *[index(n) for n in tensor.shape], tensor.dtype, tensor.device
        alike.setdefault(kind, []).append(place)
    results: dict[int, Quantized] = {}
    for places in alike.values():
        stacks = _quantize_alike_op([weights[place] for place in places], *options)
        for place, codes, scales in zip(places, *[stack.unbind() for stack in stacks], strict=True):
            results[place] = codes, scales
    return [results[place] for place in range(len(weights))]


def _quantize_tensor(weight: Tensor, options: tuple[str, str, str], out: Any) -> Quantized:
    weight = checked(weight, "The weight", may_be_sharded=out is None)
    if out is not None:
        if not isinstance(out, (list, tuple)) or len(out) != 2:
            raise Fp8ConvertError("`out` is not a pair. Give (codes, scales).")
        codes, scales = (checked(tensor, "A tensor in `out`") for tensor in out)
        if codes.itemsize != 1:
            raise Fp8ConvertError(f"`out` begins with {codes.dtype}. Give (codes, scales).")
        dtype = options[2] or _OUT_SCALE_NAMES.get(scales.dtype, "")
        _quantize_into_op(weight, codes, scales, *options[:2], dtype)
        return out[0], out[1]
    if not is_sharded(weight):
        pair: Quantized = _quantize_op(weight, *options)
        return pair
    check_matrix(weight)
    block = _quantizer(weight.dtype, *options).block
    aligned, shape = on_block_edges(weight, block), weight.shape
    codes, scales = _quantize_op(aligned.to_local(), *options)
    grid = *shape[:-2], *block.grid(*shape[-2:])
    return sharded_like(aligned, codes, shape), sharded_like(aligned, scales, grid)


def per_token_quant(
    input: Tensor, block_size: int = 128, *, recipe: str = DEFAULT_RECIPE
) -> Quantized:
    """Quantize activations `[..., cols]` to e4m3 and fp32 scales `[..., ceil(cols/block_size)]`."""
    input = checked(input, "The input")
    if input.dim() == 1:
        codes, scales = per_token_quant(input[None], block_size, recipe=recipe)
        return codes[0], scales[0]
    pair: Quantized = _quantize_op(input, _text(recipe), _text((1, block_size)), "fp32")
    return pair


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
    weights: Tensor = _dequantize_op(codes, scales, _text(block) or "128", dtype)
    return weights


def _text(value: object) -> str:
    if isinstance(value, (tuple, list)):
        return "x".join([_text(side) for side in value])
    # Under torch.compile a number may be symbolic; `index` specializes it to its value.
    return "" if value is None else f"{index(value) if isinstance(value, int) else value}"
