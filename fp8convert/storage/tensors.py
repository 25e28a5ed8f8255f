"""A tensor's entry in a header."""

from math import prod
from typing import NamedTuple

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # from the start of its file
    file: str = ""

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPE_BITS[self.dtype] // 8
