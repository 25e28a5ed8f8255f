"""Turn the tallies of a comparison into findings: bad values, and scales that cannot be right."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from fp8convert.compare.checks import Finding, finding
from fp8convert.compare.inspections import TENSOR_WARNING, Inspection, Magnitude
from fp8convert.compare.pairs import Pair
from fp8convert.compare.tallies import Tally, position
from fp8convert.model.names import is_later_expert, scale_groups
from fp8convert.quant.schemes import Element

_TENSOR_ERROR = 16.0  # the upper limit for one tensor's median
_MODEL_MOST, _MODEL_LEAST = 2.0, 1e-4  # limits for the median over all tensors
_LARGEST_PLAUSIBLE = 1e4
_ALIKE = 8  # a magnitude within this factor of the other checkpoint's is not reported
_BAD_VALUES = {
    "nan_code": "has a NaN code",
    "bad_scale": "has a scale that is not finite and positive,",
    "no_power_of_two": "has a scale that is no power of two, under the label ue8m0,",
    "not_finite": "has NaN or infinity",
}


def check_values(pairs: Sequence[Pair], tallies: Sequence[Tally]) -> Iterator[Finding]:
    """Check B's values by themselves, and against A's as its source."""
    for pair, tally in zip(pairs, tallies, strict=True):
        for fault, claim in _BAD_VALUES.items():
            if fault in tally.b.faults:
                text = f"{pair.name} {claim} at {list(position(tally.b.faults[fault], pair))}."
                yield finding(fault, text, pair.name, claim=claim)
        if pair.a and tally.firsts:
            yield from _against_source(pair, tally)
    yield from check_scales(pairs, tallies, "b")


def _against_source(pair: Pair, tally: Tally) -> Iterator[Finding]:
    # A kept tensor is equal or, if it went from fp32 to bf16, rounded.
    kept = pair.a and not pair.b.scheme and pair.a.tensor.dtype == pair.b.tensor.dtype
    if kept and tally.verdict != "bytes":
        claim = "was kept, but differs from the source's"
        figures = f" at {list(position(tally.firsts['bytes'], pair))}"
    elif tally.beyond:
        claim = "is further from the source than rounding allows"
        first = list(position(tally.firsts["beyond"], pair))
        figures = f" in {tally.beyond:,} values, the first at {first}"
    elif tally.verdict == "different":
        claim = "has scales that are far too large"
        figures = f", and is {tally.relative_error:.0%} off the source"
    else:
        return
    yield finding("source", f"{pair.name} {claim}{figures}.", pair.name, claim=claim)


class _Seen(NamedTuple):
    """A quantized weight of the side that is being checked."""

    pair: Pair
    element: Element
    inspection: Inspection
    other: Magnitude | None  # on the other side


def check_scales(pairs: Sequence[Pair], tallies: Sequence[Tally], side: str) -> Iterator[Finding]:
    """Find implausible magnitudes in side a or b, and the errors that no source can vouch for."""
    seen = []
    for pair, tally in zip(pairs, tallies, strict=True):
        stored, inspection, other = (
            (pair.a, tally.a, tally.b) if side == "a" else (pair.b, tally.b, tally.a)
        )
        if stored and stored.scheme:
            seen.append(_Seen(pair, stored.scheme.element, inspection, other.magnitude))
    # FP8 and FP4 go wrong in different ways, so in a mix each is judged by itself.
    for element in {id(weight.element): weight.element for weight in seen}.values():
        yield from _check_magnitudes([w for w in seen if w.element is element], element)
    for pair, _, inspection, _ in seen:
        if "outlier" in inspection.faults:
            place = list(position(inspection.faults["outlier"], pair))
            text = f"has a weight at {place} so large that others under its scale are lost."
            yield finding("outlier", f"{pair.name} {text}", pair.name, claim="has an outlier")
    yield from _check_global_scales(seen)


def _check_magnitudes(seen: Sequence[_Seen], element: Element) -> Iterator[Finding]:
    unusual = dict[str, Magnitude]()
    for pair, _, (_, _, found), other in seen:
        if found and not (
            other and other.typical / _ALIKE <= found.typical <= other.typical * _ALIKE
        ):
            unusual[pair.name] = found
    nonzero = [found for found in unusual.values() if found.typical]
    if nonzero and 2 * len(nonzero) > sum(not is_later_expert(w.pair.name) for w in seen):
        middle = Magnitude(*map(median, zip(*nonzero, strict=True)))
        if not _MODEL_LEAST <= middle.typical <= _MODEL_MOST:
            text = f"FP{element.bits} weights are mostly {_described(middle, element)}"
            yield finding("magnitude", text)
            return
    for name, found in unusual.items():
        typical, scale, largest = found
        if typical > TENSOR_WARNING:
            text, error = (
                f"{name} has weights {_described(found, element)}",
                typical > _TENSOR_ERROR,
            )
            yield finding("magnitude", text, name, error=error, claim="has large weights")
        elif not typical:
            yield finding(
                "magnitude", f"{name} is all zeros.", name, error=False, claim="all zeros"
            )
        elif _LARGEST_PLAUSIBLE < element.maximum * largest < math.inf:
            text = f"{name} has a scale of {largest:.3g}, where most are {scale:.3g}."
            yield finding("magnitude", text, name, error=False, claim="has a large scale")


def _described(magnitude: Magnitude, element: Element) -> str:
    top = f"{element.maximum:g}"
    if element.packed:
        cause = (
            "a scale is wrong, or a global scale is inverted: formats differ in whether it divides"
        )
    elif magnitude.typical < _MODEL_LEAST:
        cause = f"the scales were divided by {top} twice, or the codes were never scaled up"
    elif magnitude.scale == 1:
        cause = "the scales were lost, since they are 1"
    elif magnitude.scale > 1:
        cause = "the scales are inverted: a weight must be code times scale"
    else:
        cause = f"the scales are each block's largest weight, and were not divided by {top}"
    return f"around {magnitude.typical:.3g}, where a model's are around 0.01. Most likely {cause}."


def _check_global_scales(seen: Sequence[_Seen]) -> Iterator[Finding]:
    """Find the NVFP4 weights that engines fuse, and whose global scales differ."""
    scales = {
        w.pair.name: w.inspection.multiplier for w in seen if w.inspection.multiplier is not None
    }
    for first, *others in scale_groups(scales):
        for other in others:
            if scales[other] != scales[first]:
                claim = "are fused by engines, but their global scales are"
                text = f"{first} and {other} {claim} {scales[first]:.6g} and {scales[other]:.6g}."
                yield finding("global_scale", text, first, claim=claim)
                break
