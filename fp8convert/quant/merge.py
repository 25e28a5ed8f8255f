"""Add a low-rank update to weights on the CPU, by kernels/cpu/merge.h or else by the reference."""

import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.quant.cpu import library, runnable_versions
from fp8convert.quant.dtypes import Bits, Dtype, Floats

_MERGE = struct.Struct("PPPPqqqqiiif")
# The kernel reads 64 floats past a row. The other 16 keep the rows out of each other's cache sets.
_PADDING = 80


class Factors(NamedTuple):
    """An update of `scale * (left @ right)`."""

    left: Floats
    right: Floats  # padded
    scale: float
    rounds_update: bool

    @classmethod
    def of(cls, left: Floats, right: Floats, scale: float, rounds_update: bool) -> "Factors":
        padded = np.zeros((len(right), right.shape[1] + _PADDING), np.float32)
        padded[:, :-_PADDING] = right
        return cls(np.ascontiguousarray(left), padded, scale, rounds_update)


@cache
def _kernel() -> Any:
    version = next(iter(runnable_versions()), None)
    return version and getattr(library(), f"fp8_merge_{version}")


def merge(
    weights: Bits, merged: Bits, dtype: Dtype, factors: Factors, corner: tuple[int, int] = (0, 0)
) -> None:
    """Fill `merged`, a tile in `dtype` at `corner`. `weights` are fp32, in `dtype`, or `merged`."""
    (rows, cols), (row, col) = merged.shape, corner
    left, right = factors.left[row : row + rows], factors.right[:, col:]
    source = Dtype.F32 if weights.itemsize == 4 else dtype
    if kernel := _kernel():
        places = (array.ctypes.data for array in (weights, merged, left, right))
        sizes = rows, cols, len(right), factors.right.shape[1]
        kernel(_MERGE.pack(*places, *sizes, source, dtype, factors.rounds_update, factors.scale))
    else:
        from fp8convert.quant.reference_lora import merge_bits

        merged[:] = merge_bits(source.widen(weights), right[:, :cols], left, *factors[2:], dtype)


def sums_of_squares(values: Floats, axis: int) -> NDArray[np.float64]:
    """For DoRA's norms. In float64 the squares are exact, and numpy's order of sums is fixed."""
    sums: NDArray[np.float64] = np.square(values, dtype=np.float64).sum(axis, keepdims=True)
    return sums


def dora_scales(magnitudes: Floats, squares: NDArray[np.float64]) -> Floats:
    """Return DoRA's factor for each output: its magnitude over its norm, or over 1 if that is 0."""
    norms = np.sqrt(squares).astype(np.float32)
    norms[norms == 0] = 1
    return magnitudes.reshape(norms.shape) / norms


def round_into(values: Floats, rounded: Bits, dtype: Dtype) -> None:
    """Add an update of -0, the one number that changes no weight, not even a zero's sign."""
    no_update = Factors.of(values[:, :0], values[:0], -1, False)
    merge(values.view(np.uint32), rounded, dtype, no_update)
