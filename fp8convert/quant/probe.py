"""A small input on which a faulty back end gives itself away."""

import numpy as np

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Bits, Dtype, Kernel


class SelfCheckError(Fp8ConvertError):
    """A back end runs, but gives wrong bytes."""


def probe(dtype: Dtype, rows: int, cols: int) -> Bits:
    """Both signs over some 20 binades, so that there are ties, subnormal codes and underflow.

    The magnitudes sink from the largest finite one in the first column to zero in the last.
    """
    binade = dtype.infinity & -dtype.infinity
    top = np.linspace(dtype.infinity - 1, 0, cols).astype(np.int64)
    count = np.arange(rows * cols, dtype=np.int64).reshape(rows, cols)
    scattered = count * 2654435761  # a prime near 2^32 / golden ratio, so residues spread evenly
    magnitudes = np.maximum(top - scattered % (20 * binade), 0)
    return np.array(magnitudes + (scattered >> 31 & 1) * dtype.sign, dtype.bits)


def self_check(backend: Backend, judge: Backend, kernel: Kernel) -> None:
    """Refuse a back end that differs from `judge`. Kernels take another path at an odd width."""
    rows, cols = kernel.block.rows + 3, kernel.block.cols * 8
    for weights in probe(kernel.dtype, rows, cols), probe(kernel.dtype, rows, cols + 5):
        codes, scales = backend.quantize(kernel, weights)
        right_codes, right_scales = judge.quantize(kernel, weights)
        for what, got, wanted in ("scale", scales, right_scales), ("code", codes, right_codes):
            if len(wrong := np.argwhere(got != wanted)):
                at = tuple(wrong[0].tolist())
                raise SelfCheckError(
                    f"The {backend.name} back end ({backend.detail}) failed its self-check: {what} "
                    f"{list(at)} is {got[at]}, not {wanted[at]}, for {kernel.dtype.name} in "
                    f"{kernel.block} blocks with recipe {kernel.recipe.name}. Please report this."
                )
