"""Compare a tile of both sides in memory, and tally how they differ. Nothing here does I/O."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8convert.compare.inspections import inspect, place_of
from fp8convert.compare.pairs import kernel_dtype
from fp8convert.compare.tallies import SAME_SCALES, Tally
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.rules import Role
from fp8convert.model.weights import WeightData
from fp8convert.quant.cpu import same_bytes
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype
from fp8convert.quant.measure import Side, measurer
from fp8convert.stream.buffers import Tile
from fp8convert.stream.recode import floats_of, side_of

_BF16_ROUNDING = 1.04 * 2.0**-8  # of a scale, quotient or weight, plus 4% for knock-on effects
_FP32_ROUNDING = 2.0**-20
_TINY = 1e-35  # in blocks below it, scales are subnormal, and tools disagree
_CORNER = 0, 0


@dataclass(frozen=True)
class Comparison:
    a: Checkpoint | None
    b: Checkpoint
    from_source: bool = False  # B was converted from A, so A's values are the true ones
    scan: bool = False  # look for NaN and bad scales in B
    skip_equal: bool = True  # leave tiles with equal bytes unmeasured

    def tally(
        self, tile: Tile, a: WeightData | None, b: WeightData, expected: WeightData | None
    ) -> Tally:
        """`expected` is what a recipe makes of A. B's bytes are held against that, or else A."""
        tally = Tally(tile.rows * tile.cols, b.weight.values.packed)
        scanned = self.b if self.scan else None
        if a is None:
            tally.b = inspect(b, bool(b.weight.scheme), scanned)
            return tally
        tally.has_fp4 |= a.weight.values.packed
        self._compare_bytes(expected or a, b, tally)
        quantized = bool(a.weight.scheme or b.weight.scheme)
        same = not (tally.firsts or (self.from_source and quantized))
        if same and self.skip_equal:
            tally.unmeasured = (tile,)
        else:
            self._measure(a, b, tally)
        # Weights close to the other side's need no check of their magnitude, unless the other side
        # is a quantized source, whose own scales may be wrong.
        if self.from_source and a.weight.scheme:
            tally.b = inspect(b, bool(b.weight.scheme), scanned)
        else:
            doubted = quantized and tally.beyond > 0
            tally.b = inspect(b, doubted, scanned)
            tally.a = tally.b if same else inspect(a, doubted)
        return tally

    def _compare_bytes(self, a: WeightData, b: WeightData, tally: Tally) -> None:
        if a.weight.scheme and b.weight.scheme:
            _compare_codes(a, b, tally)
        elif a.weight.scheme and self.from_source and b.weight.dtype is Dtype.BF16:
            tally.firsts = place_of("bytes", floats_of(a, Dtype.BF16, open_cpu()) != b.values)
        elif a.weight.tensor.dtype != b.weight.tensor.dtype:
            tally.firsts["bytes"] = _CORNER
        elif not same_bytes(a.values, b.values):
            tally.firsts = place_of("bytes", a.values != b.values)

    def _measure(self, a: WeightData, b: WeightData, tally: Tally) -> None:
        a_dtype, b_dtype = kernel_dtype(a.weight), kernel_dtype(b.weight)
        if a_dtype is None or b_dtype is None:  # integers and the like are equal or different
            if first := tally.firsts.get("bytes"):
                tally.firsts["values"] = tally.firsts["beyond"] = first
                tally.beyond, tally.error, tally.norm = 1, *_distance(a, b)
            return
        assert self.a
        first_side = self._with_tolerance(a, a_dtype, self.a, b)
        second_side = self._with_tolerance(b, b_dtype, self.b, a)
        if self.from_source and a.weight.scheme:  # its values count as exact
            first_side = first_side._replace(relative=0, rounded=False)
            if not b.weight.scheme:
                second_side = second_side._replace(relative=_BF16_ROUNDING)
        found = measurer()(first_side, second_side)
        tally.error, tally.norm, tally.beyond = found.error, found.norm, found.beyond
        for kind, index in ("values", found.first_differing), ("beyond", found.first_beyond):
            if index >= 0:
                tally.firsts[kind] = divmod(index, b.weight.values.cols) if index else _CORNER

    def _with_tolerance(
        self, data: WeightData, dtype: Dtype, model: Checkpoint, other: WeightData
    ) -> Side:
        """Attach how far the values may lie from the weights that they were made from."""
        if data.weight.scheme:
            exact = model.quant_config and model.quant_config.powers_of_two
            rounding = _FP32_ROUNDING if exact else _BF16_ROUNDING
            return side_of(data, dtype)._replace(relative=rounding, absolute=_TINY)
        if other.weight.scheme:  # this may be the source, or the fp32 master of one
            return Side(data.values, dtype, relative=0 if dtype is Dtype.BF16 else _BF16_ROUNDING)
        linear = model.rules.classify(data.weight.tensor).role in (Role.LINEAR, Role.FUSED_EXPERTS)
        if linear and self.a and not (self.a.quantized or self.b.quantized):
            absolute = dtype.amax(data.values) * 2.0**-16 + _TINY  # either may be dequantized
            return Side(data.values, dtype, relative=1 / 15, absolute=absolute)
        return Side(data.values, dtype, relative=_BF16_ROUNDING / 2, absolute=_TINY)


@np.errstate(all="ignore")
def _distance(a: WeightData, b: WeightData) -> tuple[float, float]:
    """Return the squared error and norm for dtypes without a kernel. Integers are 100% off."""
    sides = []
    for data in a, b:
        if data.weight.dtype is not None:
            sides.append(data.weight.dtype.widen(data.values))
        elif data.weight.tensor.dtype == "F64":
            sides.append(data.values.view(np.float64))
        else:
            return 1, 1
    return float(np.square(sides[1] - sides[0]).sum()), float(np.square(sides[0]).sum())


def _compare_codes(a: WeightData, b: WeightData, tally: Tally) -> None:
    first, second = a.weight.scheme, b.weight.scheme
    assert first and second  # noqa: PT018
    if first.element is not second.element:
        tally.firsts["bytes"] = _CORNER
        return
    tally.has_codes = True
    if (first.block, a.weight.offset) != (second.block, b.weight.offset):
        tally.firsts["bytes"] = _CORNER
    elif a is b or (first == second and all(map(same_bytes, a.arrays[1:], b.arrays[1:]))):
        tally.ratios = SAME_SCALES
    else:
        _compare_scales(a, b, tally)
    if a is not b and not same_bytes(a.values, b.values):
        codes = a.codes, b.codes
        differing = codes[0] != codes[1]
        tally.firsts |= place_of("code", differing)
        tally.firsts.setdefault("bytes", tally.firsts["code"])
        ordinals = [_ordinal(side, first.element.bits) for side in codes]
        steps = (np.maximum(*ordinals) - np.minimum(*ordinals)).view(np.uint8)
        tally.codes_differing = int(np.count_nonzero(differing))
        tally.steps, tally.max_steps = int(steps.sum(dtype=np.uint32)), int(steps.max())


@np.errstate(all="ignore")
def _compare_scales(a: WeightData, b: WeightData, tally: Tally) -> None:
    assert b.weight.scheme and a.scales is not None and b.scales is not None  # noqa: PT018
    if a.scales.dtype != b.scales.dtype:
        tally.firsts["bytes"] = _CORNER
    first, second = a.scale_values, b.scale_values
    differing = first.view(np.uint32) != second.view(np.uint32)
    if a.global_scale is not None and b.global_scale is not None:
        differing |= (a.scales != b.scales) | (a.global_scale != b.global_scale)
    tally.firsts |= place_of("bytes", differing, b.weight.scheme.block)
    ratios = np.where(first == second, 1, second / first) if differing.any() else np.ones(1)
    tally.ratios = float(ratios.min()), float(ratios.max())


def _ordinal(codes: Bits, bits: int) -> NDArray[Any]:
    """Return each code's position on the number line."""
    signs = codes.view(np.int8) << 8 - bits >> 7
    return ((codes.view(np.int8) & (1 << bits - 1) - 1) ^ signs) - signs
