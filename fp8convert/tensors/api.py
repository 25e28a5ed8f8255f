"""Quantize and dequantize torch tensors with the fused kernels.

Each function takes tensors on the CPU or on CUDA, with any leading dimensions and strides. On CUDA
it only queues work on the current stream. So none can raise on a NaN or an infinity: such a block
gets a NaN scale.
"""

from collections.abc import Sequence
from typing import overload

import torch

from fp8convert.quant.blocks import BlockName
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.tensors import ops

Tensor = torch.Tensor
Quantized = tuple[Tensor, Tensor]


@overload
def quantize(
    weight: Tensor,
    recipe: str = ...,
    block: BlockName | None = ...,
    *,
    scale_dtype: str | None = ...,
) -> Quantized: ...
@overload
def quantize(
    weight: Sequence[Tensor],
    recipe: str = ...,
    block: BlockName | None = ...,
    *,
    scale_dtype: str | None = ...,
) -> list[Quantized]: ...
def quantize(
    weight: Tensor | Sequence[Tensor],
    recipe: str = DEFAULT_RECIPE,
    block: BlockName | None = None,
    *,
    scale_dtype: str | None = None,
) -> Quantized | list[Quantized]:
    """A weight's e4m3 codes and its scales, such that it is close to code * scale.

    Args:
        weight: `[..., rows, cols]` in bf16, fp16 or fp32. A list gives a list of pairs, in one
            launch for each shape in it.
        recipe: A name from `recipes()`.
        block: A size such as `(128, 128)`, or `channel`, `tensor` or `mx`. By default 128x128, or
            `mx` for a recipe whose name ends so.
        scale_dtype: `fp32`, `bf16` or `e8m0`. By default the one that `convert` would store.
    """
    options = recipe, _text(block), scale_dtype or ""
    if isinstance(weight, Tensor):
        pair: Quantized = ops.quantize(_detached(weight), *options)
        return pair
    alike: dict[object, list[int]] = {}
    for index, tensor in enumerate(weight):
        # Under torch.compile a size may be a symbol, which only `int` makes fit for a key.
        alike.setdefault((*[int(n) for n in tensor.shape], tensor.dtype, tensor.device), []).append(
            index
        )
    results: dict[int, Quantized] = {}
    for indices in alike.values():
        codes, scales = ops.quantize_alike(
            [_detached(weight[index]) for index in indices], *options
        )
        for index, one, its_scales in zip(indices, codes.unbind(), scales.unbind(), strict=True):
            results[index] = one, its_scales
    return [results[index] for index in range(len(weight))]


def per_token_quant(
    input: Tensor, block_size: int = 128, *, recipe: str = DEFAULT_RECIPE
) -> Quantized:
    """Activations `[..., cols]` as e4m3 codes, and fp32 scales `[..., ceil(cols / block_size)]`."""
    if input.dim() == 1:
        codes, scales = per_token_quant(input[None], block_size, recipe=recipe)
        return codes[0], scales[0]
    pair: Quantized = ops.quantize(_detached(input), recipe, f"1x{block_size}", "fp32")
    return pair


def dequantize_tensor(
    codes: Tensor,
    scales: Tensor,
    block: BlockName = (128, 128),
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """code * scale in fp32, rounded to `dtype`. Activations have the block `(1, block_size)`."""
    if codes.dim() == 1:
        return dequantize_tensor(codes[None], scales[None], block, dtype)[0]
    weights: Tensor = ops.dequantize(codes, _detached(scales), _text(block), dtype)
    return weights


def _text(block: BlockName | None) -> str:
    if isinstance(block, (tuple, list)):
        return "x".join([f"{side}" for side in block])
    return "" if block is None else f"{block}"


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
