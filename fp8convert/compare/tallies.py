"""How a pair of weights differs, summed over its tiles."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from threading import Lock

import numpy as np

from fp8convert.compare.inspections import NOTHING, Inspection, Place, Places, earliest
from fp8convert.compare.pairs import Pair, is_flat
from fp8convert.stream.buffers import Tile

LEVELS = ("bytes", "values", "calibrated", "close", "different")  # the best first
# With scales far too large, each value can be within half a step while the tensor is noise.
# Correct recipes lie 2.7% from the source and up to 5% from each other.
_MOST_RELATIVE_ERROR = 0.1
_MOST_RELATIVE_ERROR_OF_FP4 = 0.25  # its figures are 12% and 17%
_LEAST_JUDGED_RMS = 1e-5  # below it, a recipe's floor decides the error
_SUMMED = "count", "error", "norm", "beyond", "codes_differing", "steps"


@dataclass(frozen=True, kw_only=True, slots=True)
class TensorDiff:
    name: str
    verdict: str  # bytes, values, calibrated, close or different
    relative_error: float | None  # of B against A; None if it is not a number
    values_beyond: int  # further apart than rounding allows
    codes_differing: float | None  # the share; None unless both sides have codes
    mean_steps: float | None  # between the codes that differ
    max_steps: int | None
    scale_ratio: tuple[float, float] | None  # the least and the largest of B's over A's
    first_mismatch: tuple[int, ...] | None


@dataclass(slots=True)
class Tally:
    count: int = 0
    has_fp4: bool = False
    calibrated: bool = False  # the bound for calibrated weights applies, and not rounding's
    error: float = 0
    norm: float = 0
    beyond: int = 0
    has_codes: bool = False  # of one element on both sides, so that the next four apply
    codes_differing: int = 0
    steps: int = 0
    max_steps: int = 0
    ratios: tuple[float, float] | None = None
    skipped: bool = False  # some tiles were equal, and `norm` leaves them out
    # Its keys are bytes, code, values, beyond and uncalibrated.
    firsts: Places = field(default_factory=lambda: NOTHING.faults)
    recipes: frozenset[str] = frozenset()  # the candidates that make B from A
    misses: Mapping[str, int] | None = None  # how many codes and scales each other one gets wrong
    a: Inspection = NOTHING
    b: Inspection = NOTHING

    def joined(self, tile: "Tally", corner: Place) -> "Tally":
        """Add a tile's tally, whose places count from its corner."""
        sums = {name: getattr(self, name) + getattr(tile, name) for name in _SUMMED}
        ratios = [*(self.ratios or ()), *(tile.ratios or ())]
        recipes = self.recipes & tile.recipes if self.count else tile.recipes
        firsts = earliest(self.firsts, tile.firsts, corner)
        if (
            self.recipes or tile.recipes
        ) and not recipes:  # maybe one for each tile, but not for all
            firsts.setdefault("bytes", corner)
        return replace(
            tile,
            **sums,
            max_steps=max(self.max_steps, tile.max_steps),
            ratios=(min(ratios), max(ratios)) if ratios else None,
            skipped=self.skipped or tile.skipped,
            firsts=firsts,
            recipes=recipes,
            misses=Counter(self.misses) + Counter(tile.misses),
            a=self.a.joined(tile.a, corner),
            b=self.b.joined(tile.b, corner),
        )

    @property
    def relative_error(self) -> float:
        """The error relative to A. If A is all zeros, any other values are 100% off."""
        return math.sqrt(self.error / (self.norm or self.error)) if self.error else 0.0

    @property
    def most_error(self) -> float:
        return _MOST_RELATIVE_ERROR_OF_FP4 if self.has_fp4 else _MOST_RELATIVE_ERROR

    @property
    def verdict(self) -> str:
        if "bytes" not in self.firsts:
            return "bytes"
        if "values" not in self.firsts:
            return "values"
        judged = self.norm > self.count * _LEAST_JUDGED_RMS**2
        noise = judged and self.relative_error > self.most_error
        if self.calibrated:
            return "different" if "uncalibrated" in self.firsts or noise else "calibrated"
        return "different" if self.beyond or noise else "close"

    def summary(self, pair: Pair) -> TensorDiff:
        verdict, error, has_codes, first = self.verdict, self.relative_error, self.has_codes, None
        if verdict != "bytes":
            kind = next(
                filter(self.firsts.get, ("uncalibrated", "beyond", "code", "values", "bytes"))
            )
            first = position(self.firsts[kind], pair)
        finite = self.ratios and all(map(math.isfinite, self.ratios))
        return TensorDiff(
            name=pair.name,
            verdict=verdict,
            relative_error=(error and float(f"{error:.5g}")) if math.isfinite(error) else None,
            values_beyond=0 if verdict == "bytes" else self.beyond,
            codes_differing=_ratio(self.codes_differing, self.count) if has_codes else None,
            mean_steps=_ratio(self.steps, self.codes_differing) if has_codes else None,
            max_steps=self.max_steps if has_codes else None,
            scale_ratio=self.ratios if finite else None,
            first_mismatch=first,
        )


def _ratio(part: int, whole: int) -> float:
    return part / whole if part else 0.0


class Tallies(list[Tally]):
    """A tally for each pair, to which any number of threads may add."""

    def __init__(self, count: int) -> None:
        super().__init__([Tally()] * count)
        self._lock = Lock()

    def add(self, at: int, tile: Tile, tally: Tally) -> None:
        with self._lock:
            if not (self[at].count or tile.row or tile.col):  # most weights have only this tile
                # Equal weights have equal tallies, and a model may have very many.
                self[at] = self[at - 1] if tally.skipped and tally == self[at - 1] else tally
            else:
                self[at] = self[at].joined(tally, (tile.row, tile.col))


def position(place: Place, pair: Pair) -> tuple[int, ...]:
    """Turn a row and a column into an index, which a flat tensor has in its own shape."""
    if is_flat(pair.b):
        return tuple(map(int, np.unravel_index(place[1], pair.b.tensor.shape)))
    return place
