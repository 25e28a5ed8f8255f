"""The interface that the reference, the CPU and CUDA share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8convert.quant.arithmetic import Arithmetic, ScaleDtype, ScaleRule
from fp8convert.quant.blocks import CHANNEL, TENSOR, Block

# numpy has no bf16, so weights and scales travel as unsigned integers that hold their bits.
Bits = NDArray[np.unsignedinteger[Any]]
Bytes = NDArray[np.uint8]


class Dtype(IntEnum):
    """A weight's dtype, by its name in safetensors. kernels/fp8.h has these numbers."""

    BF16 = 0
    F16 = 1
    F32 = 2

    @cached_property
    def bits(self) -> np.dtype[np.unsignedinteger[Any]]:
        return np.dtype(np.uint32 if self is Dtype.F32 else np.uint16)

    @property
    def infinity(self) -> int:
        """The bits of +inf. Without the sign, all below are finite and all above are NaN."""
        return (0x7F80, 0x7C00, 0x7F800000)[self]

    @cached_property
    def sign(self) -> int:
        return 1 << (8 * self.bits.itemsize - 1)

    @cache
    def bits_above(self, value: float) -> int:
        """Bits of a magnitude that is no less than `value`."""
        if self is Dtype.F16:
            return int(np.float16(value).view(np.uint16)) + 1
        return (int(np.float32(value).view(np.uint32)) >> ScaleDtype(self.bits.itemsize).shift) + 1

    def widen(self, bits: Bits) -> NDArray[np.float32]:
        if self is Dtype.F16:
            return bits.view(np.float16).astype(np.float32)
        return ScaleDtype(bits.itemsize).widen(bits)

    def amax(self, bits: Bits) -> float:
        """The largest magnitude of some weights, or NaN if one of them is."""
        # As signed integers the positive values are on top, and as unsigned ones the negative.
        peak = max(int(bits.view(f"i{bits.itemsize}").max()), int(bits.max()) & ~self.sign)
        return float(self.widen(np.array([peak], self.bits))[0])


@dataclass(frozen=True)
class Kernel:
    """One function between weights, and codes with scales. Every back end gives the same bits."""

    dtype: Dtype
    block: Block
    arithmetic: Arithmetic
    inverse: bool = False  # it dequantizes

    @classmethod
    def to_dequantize(cls, dtype: Dtype, block: Block, scale_dtype: ScaleDtype) -> "Kernel":
        return cls(dtype, block, Arithmetic(ScaleRule.QUOTIENT, scale_dtype=scale_dtype), True)

    @property
    def runnable(self) -> "Kernel":
        """No kernel quantizes a whole tensor as one block. Its rows do, once its amax is known."""
        return replace(self, block=CHANNEL) if self.block == TENSOR and not self.inverse else self

    @property
    def scale_bits(self) -> np.dtype[np.unsignedinteger[Any]]:
        return self.arithmetic.scale_dtype.bits


class Backend(ABC):
    """Runs kernels on host arrays. Any number of threads may call one back end at once."""

    name: str  # cpu, cuda or reference
    detail: str  # the instruction set or the card
    strip_bytes: int = 3 << 19  # the weights, codes and scales of one call, where it is fastest

    def allocate(self, size: int) -> Bytes:
        """Memory that this back end reads and writes fastest. It lasts until `close`."""
        spare = np.empty(size + 63, np.uint8)
        return spare[-spare.ctypes.data % 64 :][:size]

    @abstractmethod
    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, amax: float | None = None
    ) -> None:
        """Fill `codes` and `scales` or, for an inverse kernel, `weights`.

        All three arrays are 2-D, C-contiguous and not empty. A block with a NaN or an infinity gets
        a NaN scale and arbitrary codes. A block that is larger than one call goes through a CHANNEL
        kernel piece by piece, with its `amax`.
        """

    def quantize(
        self, kernel: Kernel, weights: Bits, amax: float | None = None
    ) -> tuple[Bytes, Bits]:
        codes = np.empty(weights.shape, np.uint8)
        scales = np.empty(kernel.block.grid(*weights.shape), kernel.scale_bits)
        self.run(kernel, np.ascontiguousarray(weights), codes, scales, amax)
        return codes, scales

    def dequantize(self, kernel: Kernel, codes: Bytes, scales: Bits) -> Bits:
        weights = np.empty(codes.shape, kernel.dtype.bits)
        self.run(kernel, weights, np.ascontiguousarray(codes), np.ascontiguousarray(scales))
        return weights

    def close(self) -> None:  # noqa: B027 (only a GPU holds anything)
        """Give back what the back end holds."""
