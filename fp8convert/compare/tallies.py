"""How a pair of weights differs, summed over its tiles."""

import math
from dataclasses import dataclass, field

import numpy as np

from fp8convert.compare.inspections import NOTHING, Inspection, Place, earliest
from fp8convert.compare.pairs import Pair, is_flat
from fp8convert.stream.buffers import Tile

LEVELS = ("bytes", "values", "close", "different")  # the best first
# With scales far too large, each value can be within half a step while the tensor is noise.
# Correct recipes lie 2.7% from the source and up to 5% from each other.
_MOST_RELATIVE_ERROR = 0.1
_MOST_RELATIVE_ERROR_OF_FP4 = 0.25  # its figures are 12% and 17%
_LEAST_JUDGED_RMS = 1e-5  # below it, a recipe's floor decides the error
SAME_SCALES = 1.0, 1.0


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorDiff:
    name: str
    verdict: str  # bytes, values, close or different
    relative_error: float | None  # of B against A; None if it is not a number
    values_beyond: int = 0  # further apart than rounding allows
    codes_differing: float | None = None  # the share; None unless both sides have codes
    mean_steps: float | None = None  # between the codes that differ
    max_steps: int | None = None
    scale_ratio: tuple[float, float] | None = None  # the least and the largest of B's over A's
    first_mismatch: tuple[int, ...] | None = None


@dataclass(slots=True)
class Tally:
    count: int = 0
    has_fp4: bool = False
    error: float = 0
    norm: float = 0
    beyond: int = 0
    has_codes: bool = False  # of one element on both sides, so that the next four apply
    codes_differing: int = 0
    steps: int = 0
    max_steps: int = 0
    ratios: tuple[float, float] | None = None
    unmeasured: tuple[Tile, ...] = ()  # equal tiles, which `norm` leaves out
    firsts: dict[str, Place] = field(default_factory=dict)  # of bytes, code, values and beyond
    recipes: frozenset[str] = frozenset()  # the candidates that make B from A
    a: Inspection = NOTHING
    b: Inspection = NOTHING

    def add(self, other: "Tally", tile: Tile) -> None:
        """Add a tile's tally, whose places count from the tile's corner."""
        self.recipes = self.recipes & other.recipes if self.count else other.recipes
        for name in "count", "error", "norm", "beyond", "codes_differing", "steps", "unmeasured":
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.has_fp4, self.has_codes = other.has_fp4, other.has_codes
        self.max_steps = max(self.max_steps, other.max_steps)
        if known := [*(self.ratios or ()), *(other.ratios or ())]:
            self.ratios = min(known), max(known)
        corner = tile.row, tile.col
        self.firsts = earliest(self.firsts, other.firsts, corner)
        self.a, self.b = self.a.joined(other.a, corner), self.b.joined(other.b, corner)

    @property
    def relative_error(self) -> float:
        """The error relative to A. If A is all zeros, any other values are 100% off."""
        return math.sqrt(self.error / (self.norm or self.error)) if self.error else 0.0

    @property
    def most_error(self) -> float:
        return _MOST_RELATIVE_ERROR_OF_FP4 if self.has_fp4 else _MOST_RELATIVE_ERROR

    @property
    def verdict(self) -> str:
        # Codes are held against the likeliest recipe, and another one may have reproduced them.
        if self.recipes or "bytes" not in self.firsts:
            return "bytes"
        if "values" not in self.firsts:
            return "values"
        judged = self.norm > self.count * _LEAST_JUDGED_RMS**2
        noise = judged and self.relative_error > self.most_error
        return "different" if self.beyond or noise else "close"

    def summary(self, pair: Pair) -> TensorDiff:
        verdict, error = self.verdict, self.relative_error
        found, first = _EQUAL_CODES if self.has_codes else _EQUAL_VALUES, None
        if verdict != "bytes":
            kind = next(filter(self.firsts.get, ("beyond", "code", "values", "bytes")))
            found, first = self, position(self.firsts[kind], pair)
        differing, has_codes = found.codes_differing, self.has_codes
        finite = found.ratios and all(map(math.isfinite, found.ratios))
        return TensorDiff(
            name=pair.name,
            verdict=verdict,
            relative_error=float(f"{error:.5g}") if math.isfinite(error) else None,
            values_beyond=found.beyond,
            codes_differing=differing / self.count if has_codes else None,
            mean_steps=found.steps / (differing or 1) if has_codes else None,
            max_steps=found.max_steps if has_codes else None,
            scale_ratio=found.ratios if finite else None,
            first_mismatch=first,
        )


_EQUAL_VALUES, _EQUAL_CODES = Tally(), Tally(ratios=SAME_SCALES)


def position(place: Place, pair: Pair) -> tuple[int, ...]:
    """Turn a row and a column into an index, which a flat tensor has in its own shape."""
    if is_flat(pair.b):
        return tuple(map(int, np.unravel_index(place[1], pair.b.tensor.shape)))
    return place
