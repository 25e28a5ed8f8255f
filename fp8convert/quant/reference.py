"""The specification: every other back end must give these bytes."""

import torch

from fp8convert.quant.backend import Backend, Bits, Bytes, Dtype, Kernel, Scales
from fp8convert.quant.recipes import E4M3_MAX, Block, Recipe, ScaleRule

TORCH_DTYPES = {Dtype.BF16: torch.bfloat16, Dtype.F16: torch.float16, Dtype.F32: torch.float32}


def quantize(
    weight: torch.Tensor, block: Block, recipe: Recipe
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3fn codes and float32 scales, such that weight is close to code * scale."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -cols % block.cols, 0, -rows % block.rows))
    blocks = padded.reshape(-1, block.rows, padded.shape[1] // block.cols, block.cols)
    amax = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=recipe.floor)
    # Tensor by tensor, because on CUDA torch turns `/ 448.0` into `* (1 / 448.0)`.
    scales = amax / torch.full_like(amax, E4M3_MAX)
    if recipe.rule is ScaleRule.POWER_OF_TWO:
        # Any set mantissa bit carries into the exponent. A float log2 would round.
        scales = ((scales.view(torch.int32) + 0x007FFFFF) & 0x7F800000).view(torch.float32)
    scales = scales.where(amax.isfinite(), torch.nan)
    # Clamp first: versions of torch disagree on the cast above 464.
    codes = (blocks / scales).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return codes.reshape(padded.shape)[:rows, :cols], scales[:, 0, :, 0]


class ReferenceBackend(Backend):
    name = "reference"
    detail = f"torch {torch.__version__}"

    def quantize_into(self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Scales) -> None:
        weight = torch.from_numpy(weights).view(TORCH_DTYPES[kernel.dtype])
        fp8, scale = quantize(weight, kernel.block, kernel.recipe)
        codes[:] = fp8.view(torch.uint8).numpy()
        scales[:] = scale.numpy()
