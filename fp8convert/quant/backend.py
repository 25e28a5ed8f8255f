"""The interface that the reference, the CPU and CUDA share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8convert.quant.recipes import Block, Recipe

# numpy has no bf16, so weights of every dtype travel as unsigned integers that hold their bits.
Bits = NDArray[np.unsignedinteger[Any]]
Bytes = NDArray[np.uint8]
Scales = NDArray[np.float32]


class Dtype(IntEnum):
    """What a kernel can read, by its name in safetensors. kernels/fp8.h has these numbers."""

    BF16 = 0
    F16 = 1
    F32 = 2

    @property
    def bits(self) -> np.dtype[np.unsignedinteger[Any]]:
        return np.dtype(np.uint32 if self is Dtype.F32 else np.uint16)

    @property
    def infinity(self) -> int:
        """The bits of +inf. Without the sign, all below are finite and all above are NaN."""
        return (0x7F80, 0x7C00, 0x7F800000)[self]

    @property
    def sign(self) -> int:
        return 1 << (8 * self.bits.itemsize - 1)


@dataclass(frozen=True)
class Kernel:
    """One function from weights to codes and scales. Every back end computes it bit for bit."""

    dtype: Dtype
    block: Block
    recipe: Recipe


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
    def quantize_into(self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Scales) -> None:
        """Fill `codes` and `scales`. All three arrays are 2-D, C-contiguous and not empty.

        A block with a NaN or an infinity gets a NaN scale and arbitrary codes.
        """

    def quantize(self, kernel: Kernel, weights: Bits) -> tuple[Bytes, Scales]:
        codes = np.empty(weights.shape, np.uint8)
        scales = np.empty(kernel.block.grid(*weights.shape), np.float32)
        self.quantize_into(kernel, np.ascontiguousarray(weights), codes, scales)
        return codes, scales

    def close(self) -> None:  # noqa: B027 (only a GPU holds anything)
        """Give back what the back end holds."""
