"""The dtypes of weights and of scales, as numpy holds them."""

import struct
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

# numpy has no bf16, so weights and scales travel as unsigned integers that hold their bits.
Bits = NDArray[np.unsignedinteger[Any]]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def largest(integers: NDArray[np.integer[Any]]) -> int:
    """On a small array, `argmax` is three times faster than `max`."""
    return integers.item(integers.argmax())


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

    def widen(self, bits: Bits) -> Floats:
        if self is Dtype.F16:
            return bits.view(np.float16).astype(np.float32)
        return ScaleDtype(bits.itemsize).widen(bits)

    def amax(self, bits: Bits) -> float:
        """Return the largest magnitude of the weights, or NaN if any is NaN."""
        # The signed max finds the largest positive value, and the unsigned max the most negative.
        signed = bits.view(np.int16) if bits.itemsize == 2 else bits.view(np.int32)
        peak = max(largest(signed), largest(bits) & ~self.sign)
        if self is Dtype.F16:
            return float(struct.unpack("<e", peak.to_bytes(2, "little"))[0])
        return float(struct.unpack("<f", struct.pack("<I", peak << 32 - 8 * bits.itemsize))[0])


WEIGHT_DTYPES = {dtype.name: dtype for dtype in Dtype}


class ScaleDtype(IntEnum):
    """How a scale is stored. The value's magnitude is its size in bytes."""

    FP32 = 4
    BF16 = 2
    E8M0 = 1
    E4M3 = -1  # NVFP4's, which `Scheme.widen` decodes

    def __str__(self) -> str:
        return self.name.lower()

    @cached_property
    def bits(self) -> np.dtype[np.unsignedinteger[Any]]:
        return np.dtype(f"u{abs(self.value)}")

    @property
    def shift(self) -> int:
        """A bf16 is the top half of a float32, and an e8m0 is its exponent field."""
        return {4: 0, 2: 16, 1: 23}[self]

    @cached_property
    def infinity(self) -> int:
        """The smallest bit pattern above all finite, positive scales."""
        return 0x7F if self is ScaleDtype.E4M3 else 0x7F800000 >> self.shift

    def widen(self, bits: Bits) -> Floats:
        """Decode stored scales to float32."""
        if self is ScaleDtype.FP32:
            return bits.view(np.float32)
        wide = bits.astype(np.uint32) << self.shift
        if self is ScaleDtype.E8M0:  # the top mantissa bit turns 0 into 2^-127, and 255 into NaN
            wide[(bits == 0) | (bits == 255)] |= 1 << 22
        return wide.view(np.float32)

    def narrow(self, scales: Floats) -> Bits:
        """Encode scales that this dtype holds exactly. The inverse of `widen`."""
        bits = scales.view(np.uint32)
        return (bits >> self.shift).astype(self.bits) if self.shift else bits
