"""Compare a tile of both sides in memory, and tally how they differ. Nothing here does I/O."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fp8convert.compare.calibration_bound import beyond_calibration
from fp8convert.compare.inspections import Places, inspect, place_of
from fp8convert.compare.pairs import Pairing, kernel_dtype
from fp8convert.compare.tallies import Tally
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.rules import Role
from fp8convert.model.weights import WeightData
from fp8convert.quant.cpu import same_bytes
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype, Floats
from fp8convert.quant.measure import Side, measurer
from fp8convert.stream.recode import floats_of, side_of

_BF16_ROUNDING = 1.04 * 2.0**-8  # of a scale, quotient or weight, plus 4% for knock-on effects
_FP32_ROUNDING = 2.0**-20
_TINY = 1e-35  # in blocks below it, scales are subnormal, and tools disagree
_ALL_BYTES = {"bytes": (0, 0)}


def compare_tiles(
    tally: Tally,
    pairing: Pairing,
    a: WeightData | None,
    b: WeightData,
    expected: WeightData | None,
    scan: bool,
    skip_equal: bool,
) -> None:
    """Fill the tally. B's bytes are held against what is `expected` from a recipe, or else A's."""
    scanned, from_source = pairing.b if scan else None, pairing.from_source
    quantized = bool(b.weight.scheme or (a and a.weight.scheme))
    if a:
        tally.has_fp4 = a.weight.values.packed or b.weight.values.packed
        tally.calibrated = pairing.calibrated and quantized
        _compare_bytes(expected or a, b, tally, from_source)
        tally.skipped = skip_equal and not (tally.firsts or (from_source and quantized))
        if not tally.skipped:
            _measure(a, b, tally, pairing)
    # Weights close to the other side's need no check of their magnitude, unless the other side is
    # a quantized source, whose own scales may be wrong.
    if not a or (from_source and a.weight.scheme):
        tally.b = inspect(b, bool(b.weight.scheme), scanned)
    else:
        doubted = quantized and tally.beyond > 0
        tally.b = inspect(b, doubted, scanned)
        tally.a = tally.b if tally.skipped else inspect(a, doubted)


def _compare_bytes(a: WeightData, b: WeightData, tally: Tally, from_source: bool) -> None:
    if a.weight.scheme and b.weight.scheme:
        _compare_codes(a, b, tally)
    elif a.weight.scheme and from_source and b.weight.dtype is Dtype.BF16:
        tally.firsts = place_of("bytes", floats_of(a, Dtype.BF16, open_cpu()) != b.values)
    elif a.weight.tensor.dtype != b.weight.tensor.dtype:
        tally.firsts = _ALL_BYTES
    elif not same_bytes(a.values, b.values):
        tally.firsts = place_of("bytes", a.values != b.values)


def _measure(a: WeightData, b: WeightData, tally: Tally, pairing: Pairing) -> None:
    a_dtype, b_dtype = kernel_dtype(a.weight), kernel_dtype(b.weight)
    if a_dtype is None or b_dtype is None:  # integers and the like are equal or different
        if place := tally.firsts.get("bytes"):
            tally.firsts = dict.fromkeys(("bytes", "values", "beyond"), place)
            tally.beyond, tally.error, tally.norm = 1, *_distance(a, b)
        return
    first = _with_tolerance(a, a_dtype, pairing.a, b, pairing.b)
    second = _with_tolerance(b, b_dtype, pairing.b, a, pairing.a)
    if pairing.from_source and a.weight.scheme:  # its values count as exact
        first = first._replace(relative=0, rounded=False)
        second = second if b.weight.scheme else second._replace(relative=_BF16_ROUNDING)
    found, cols = measurer()(first, second), b.weight.values.cols
    tally.error, tally.norm, tally.beyond = found.error, found.norm, found.beyond
    places = _places(found.first_differing, found.first_beyond, cols)
    tally.firsts = {**tally.firsts, **places} if tally.firsts else places
    scheme = b.weight.scheme or a.weight.scheme
    if tally.calibrated and tally.beyond and scheme:
        with np.errstate(all="ignore"):
            values = _widened(a, a_dtype), _widened(b, b_dtype)
            faults = beyond_calibration(*values, scheme.block, tally.has_fp4)
        tally.firsts = {**tally.firsts, **faults}


def _widened(data: WeightData, dtype: Dtype) -> Floats:
    return dtype.widen(floats_of(data, dtype, open_cpu()))


@lru_cache(maxsize=64)  # nearly every tile's are the same, and each weight's tally keeps them
def _places(differing: int, beyond: int, cols: int) -> Places:
    indexes = {"values": differing, "beyond": beyond}
    return {kind: divmod(index, cols) for kind, index in indexes.items() if index >= 0}


def _with_tolerance(
    data: WeightData, dtype: Dtype, model: Checkpoint, other: WeightData, other_model: Checkpoint
) -> Side:
    """Attach how far the values may lie from the weights that they were made from."""
    if data.weight.scheme:
        exact = model.quant_config and model.quant_config.powers_of_two
        rounding = _FP32_ROUNDING if exact else _BF16_ROUNDING
        return side_of(data, dtype)._replace(relative=rounding, absolute=_TINY)
    if other.weight.scheme:  # this may be the source, or the fp32 master of one
        return Side(data.values, dtype, relative=0 if dtype is Dtype.BF16 else _BF16_ROUNDING)
    linear = model.rules.classify(data.weight.tensor).role in (Role.LINEAR, Role.FUSED_EXPERTS)
    if linear and not (model.quantized or other_model.quantized):  # either may be dequantized
        absolute = dtype.amax(data.values) * 2.0**-16 + _TINY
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
        tally.firsts = _ALL_BYTES
        return
    tally.has_codes = True
    if (first.block, a.weight.offset) != (second.block, b.weight.offset):
        tally.firsts = _ALL_BYTES
    elif a is b or (first == second and all(map(same_bytes, a.arrays, b.arrays))):
        tally.ratios = 1.0, 1.0
        return
    else:
        _compare_scales(a, b, tally)
    if not same_bytes(a.values, b.values):
        codes = a.codes, b.codes
        differing = codes[0] != codes[1]
        place = place_of("code", differing)["code"]
        tally.firsts = {"bytes": place, "code": place, **tally.firsts}
        ordinals = [_ordinal(side, first.element.bits) for side in codes]
        steps = (np.maximum(*ordinals) - np.minimum(*ordinals)).view(np.uint8)
        tally.codes_differing = int(np.count_nonzero(differing))
        tally.steps, tally.max_steps = int(steps.sum(dtype=np.uint32)), int(steps.max())


@np.errstate(all="ignore")
def _compare_scales(a: WeightData, b: WeightData, tally: Tally) -> None:
    assert b.weight.scheme and a.scales is not None and b.scales is not None  # noqa: PT018
    if a.scales.dtype != b.scales.dtype:
        tally.firsts = _ALL_BYTES
    first, second = a.scale_values, b.scale_values
    differing = first.view(np.uint32) != second.view(np.uint32)
    if a.global_scale is not None and b.global_scale is not None:
        differing |= (a.scales != b.scales) | (a.global_scale != b.global_scale)
    tally.firsts = place_of("bytes", differing, b.weight.scheme.block) or tally.firsts
    ratios = np.where(first == second, 1, second / first) if differing.any() else np.ones(1)
    tally.ratios = float(ratios.min()), float(ratios.max())


def _ordinal(codes: Bits, bits: int) -> NDArray[Any]:
    """Return each code's position on the number line."""
    signs = codes.view(np.int8) << 8 - bits >> 7
    return ((codes.view(np.int8) & (1 << bits - 1) - 1) ^ signs) - signs
