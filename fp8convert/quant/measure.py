"""How far two matrices of weights or codes lie apart, against what their roundings allow.

`measure_slowly` is the specification of kernels/cpu/measure.h, which has the same structures.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.quant.backend import Bits, Dtype
from fp8convert.quant.blocks import TENSOR, WHOLE, Block
from fp8convert.quant.cpu import library, runnable_versions

Floats = NDArray[np.float32]


class Side(NamedTuple):
    values: Bits
    dtype: Dtype = Dtype.BF16  # unless they are codes
    scales: Floats | None = None
    block: Block = TENSOR
    # A value may be off by this much, beside half the step of a code.
    relative: float = 0
    absolute: float = 0


class Measures(ctypes.Structure):
    """`error` and `norm` sum the squares of b - a, and of a. A first is an index, or -1."""

    _fields_ = (
        *((name, ctypes.c_double) for name in ("error", "norm")),
        *(
            (name, ctypes.c_int64)
            for name in ("differing", "beyond", "first_differing", "first_beyond")
        ),
    )


class _Side(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("values", "scales")),
        *((name, ctypes.c_int32) for name in ("dtype", "block_rows", "block_cols")),
        *((name, ctypes.c_float) for name in ("relative", "absolute")),
    )


def measurer(version: str | None = None) -> Callable[[Side, Side], Measures]:
    """With that version of the CPU kernel, or the fastest, or none if there is none."""
    version = version or next(iter(runnable_versions()), None)
    return (
        partial(_measure, getattr(library(), f"fp8_measure_{version}"))
        if version
        else measure_slowly
    )


def _measure(function: Any, *sides: Side) -> Measures:
    measures = Measures()
    packed = (
        _Side(
            s.values.ctypes.data,
            None if s.scales is None else s.scales.ctypes.data,
            s.dtype,
            *s.block,
            s.relative,
            s.absolute,
        )
        for s in sides
    )
    function(
        *map(ctypes.byref, packed),
        *map(ctypes.c_int64, sides[0].values.shape),
        ctypes.byref(measures),
    )
    return measures


@np.errstate(all="ignore")
def measure_slowly(a: Side, b: Side) -> Measures:
    (x, x_allowed), (y, y_allowed) = _decoded(a), _decoded(b)
    differing = x != y
    beyond = differing & ~(abs(y - x) < x_allowed + y_allowed)
    sums = (np.square(values).sum(dtype=np.float64) for values in (y - x, x))
    firsts = (int(mask.argmax()) if mask.any() else -1 for mask in (differing, beyond))
    return Measures(*sums, int(differing.sum()), int(beyond.sum()), *firsts)


def _decoded(side: Side) -> tuple[Floats, Floats]:
    half_steps: Any = 0
    if side.scales is None:
        values = side.dtype.widen(side.values)
    else:
        magnitudes = side.values.astype(np.uint16) & 0x7F
        # Shifted into the fields of an fp16, a code is worth 1/256 of its value.
        numbers = (
            Dtype.F16.widen(np.uint16(128) * (side.values + (side.values & np.uint16(0x80)))) * 256
        )
        rows, cols = (
            np.arange(count) // (count if side == WHOLE else side)
            for count, side in zip(side.values.shape, side.block, strict=True)
        )
        scales = side.scales[np.ix_(rows, cols)]
        values = np.where(magnitudes == 0x7F, np.float32("nan"), numbers * scales)
        # Under MX's floor rule, the top code stands for all up to 512: four half steps.
        saturated = (magnitudes == 0x7E) & (scales.view(np.uint32) & 0x007FFFFF == 0)
        exponents = np.maximum(magnitudes >> 3, 1).astype(np.int32) - 11 + 2 * saturated
        half_steps = np.ldexp(np.float32(1), exponents) * abs(scales)
    relative, absolute = np.float32(side.relative), np.float32(side.absolute)
    return values, half_steps + ((half_steps + abs(values)) * relative + absolute)
