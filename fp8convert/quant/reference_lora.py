"""The specification of a LoRA merge, in torch. Every back end gives these bytes."""

import torch

from fp8convert.quant.dtypes import Bits, Dtype, Floats
from fp8convert.quant.reference import TORCH_DTYPES


def merge(
    weight: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    scale: float,
    rounds_update: bool = False,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """Return `weight + scale * (b @ a)`, for `b` of [..., rows, rank] and `a` of [..., rank, cols].

    A matrix product sums in an order of its own on each device. Here every product and every sum is
    rounded to fp32, in the order of the ranks, and the result once to `dtype`, by default the
    weight's. For embeddings and `target_parameters`, PEFT first `rounds_update` to that dtype too.
    """
    a, b, dtype = a.float(), b.float(), dtype or weight.dtype
    update = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
    for k in range(a.shape[-2]):
        update += b[..., :, k, None] * a[..., None, k, :]
    update *= scale
    return (weight.float() + (update.to(dtype) if rounds_update else update)).to(dtype)


def with_magnitudes(sums: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """DoRA: scale each row of a `merge` in fp32, as [out, in], to the norm that it is given."""
    norms = sums.double().square().sum(1, keepdim=True).sqrt().float()
    return sums * (magnitudes[:, None] / torch.where(norms != 0, norms, 1))


def merge_bits(
    weight: Floats, a: Floats, b: Floats, scale: float, rounds_update: bool, dtype: Dtype
) -> Bits:
    """`merge` for arrays, where no CPU kernel was built."""
    arrays = torch.tensor(weight), torch.tensor(a), torch.tensor(b)
    merged = merge(*arrays, scale, rounds_update, TORCH_DTYPES[dtype])
    return merged.view(torch.uint8).numpy().view(dtype.bits)
