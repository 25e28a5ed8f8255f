"""The usual Triton kernel for 128x128 blocks, as a rival: one program for each block."""

import torch
import triton
import triton.language as tl

WARPS = (4, 8, 16)


@triton.jit
def _kernel(weights, codes, scales, cols, POWER_OF_TWO: tl.constexpr):  # noqa: ANN001, ANN202
    down, across, side = tl.program_id(1), tl.program_id(0), tl.arange(0, 128)
    at = (down * 128 + side)[:, None] * cols + (across * 128 + side)[None, :]
    block = tl.load(weights + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(block)), 1e-4) / 448
    if POWER_OF_TWO:
        scale = tl.exp2(tl.ceil(tl.log2(scale)))
    tl.store(codes + at, (block / scale).to(tl.float8e4nv))
    tl.store(scales + down * tl.num_programs(0) + across, scale)


def quantize(
    weights: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, power_of_two: bool, warps: int
) -> None:
    """`weights` has whole blocks, and fewer than 2^31 items."""
    rows, cols = weights.shape
    outputs = codes.view(torch.float8_e4m3fn), scales.view(torch.float32)
    _kernel[cols // 128, rows // 128](weights, *outputs, cols, power_of_two, num_warps=warps)
