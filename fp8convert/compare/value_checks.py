"""Turn the tallies of a comparison into findings: bad values, and scales that cannot be right."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from fp8convert.compare.checks import Finding, finding
from fp8convert.compare.inspections import TENSOR_WARNING, Magnitude
from fp8convert.compare.pairs import Pair
from fp8convert.compare.tallies import Tally, position
from fp8convert.model.names import is_later_expert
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


def check_values(
    pairs: Sequence[Pair], tallies: Sequence[Tally], hint: str | None = None
) -> Iterator[Finding]:
    """Check B's values by themselves, and against A's as its source.

    A `hint` that B is calibrated stands for all the weights that are beyond rounding.
    """
    if hint:
        yield finding("calibrated", hint)
    for pair, tally in zip(pairs, tallies, strict=True):
        for fault, claim in _BAD_VALUES.items():
            if fault in tally.b.faults:
                text = f"{pair.name} {claim} at {list(position(tally.b.faults[fault], pair))}."
                yield finding(fault, text, pair.name, claim=claim)
        if pair.a and tally.firsts and not (hint and pair.b.scheme and tally.beyond):
            yield from _against_source(pair, tally)
    yield from check_scales(pairs, tallies, "b")


def _against_source(pair: Pair, tally: Tally) -> Iterator[Finding]:
    # A kept tensor is equal or, if it went from fp32 to bf16, rounded.
    kept = pair.a and not pair.b.scheme and pair.a.tensor.dtype == pair.b.tensor.dtype
    if kept and tally.verdict != "bytes":
        claim = "was kept, but differs from the source's"
        figures = f" at {list(position(tally.firsts['bytes'], pair))}"
    elif tally.calibrated and tally.beyond:
        if tally.verdict != "different":
            return
        claim = "is further from the source than calibration explains"
        figures = f": {tally.relative_error:.1%} in all"
        if place := tally.firsts.get("uncalibrated"):
            figures += f", with a wrong scale or other weights at {list(position(place, pair))}"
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


def check_scales(pairs: Sequence[Pair], tallies: Sequence[Tally], side: str) -> Iterator[Finding]:
    """Find implausible magnitudes and outliers among the quantized weights of side a or b."""
    # FP8 and FP4 go wrong in different ways, so in a mix each is judged by itself.
    unusual, counts = defaultdict[Element, dict[str, Magnitude]](dict), Counter[Element]()
    outliers = []
    for pair, tally in zip(pairs, tallies, strict=True):
        stored, (faults, found), (_, other) = (
            (pair.a, tally.a, tally.b) if side == "a" else (pair.b, tally.b, tally.a)
        )
        if not (stored and stored.scheme):
            continue
        if not is_later_expert(pair.name):
            counts[stored.scheme.element] += 1
        if found and not (
            other and other.typical / _ALIKE <= found.typical <= other.typical * _ALIKE
        ):
            unusual[stored.scheme.element][pair.name] = found
        if "outlier" in faults:
            place = list(position(faults["outlier"], pair))
            claim = "so large that others under its scale are lost"
            text = f"{pair.name} has a weight at {place} {claim}."
            outliers.append(finding("outlier", text, pair.name, claim=claim))
    for element, magnitudes in unusual.items():
        yield from _check_magnitudes(magnitudes, counts[element], element)
    yield from outliers


def _check_magnitudes(
    unusual: dict[str, Magnitude], count: int, element: Element
) -> Iterator[Finding]:
    """`count` is that of all the element's weights, with one expert for each layer."""
    nonzero = [found for found in unusual.values() if found.typical]
    if 2 * len(nonzero) > count:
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
