"""The error that a conversion adds: measured by each strip, and summed for files and the model."""

import heapq
import json
import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from fp8convert.messages import percent
from fp8convert.quant.schemes import Scheme
from fp8convert.stream.jobs import Job

# Measure every Nth row of each weight, since all rows would double the CPU's work. A prime step
# hits every position in a block and in an attention head.
SAMPLE_STEP = 61
DEAD_BELOW = 1e-10  # for a recipe with a lower floor, or none
_MOST_WORST = 5


class Stats(NamedTuple):
    """One strip's error statistics. They can be merged in any order."""

    error: float = 0  # sum of squares of target - source
    norm: float = 0  # sum of squares of the source
    largest: float = 0  # source amax; from the sample only, once that is above the floor
    exact: bool = True  # every value, not only the sample, was shown to be unchanged

    def merge(self, other: "Stats") -> "Stats":
        largest, exact = max(self.largest, other.largest), self.exact and other.exact
        return Stats(self.error + other.error, self.norm + other.norm, largest, exact)

    @property
    def relative_error(self) -> float:
        return math.sqrt(self.error / self.norm) if self.norm else 0.0


@dataclass(frozen=True, kw_only=True)
class TensorError:
    name: str
    relative_error: float


@dataclass(frozen=True, kw_only=True)
class AddedError:
    """How much the converted weights differ from the source's."""

    relative_error: float  # the norm of the difference over that of the source, in the sample
    exact: bool  # every value was shown to be unchanged
    sampled: float  # the share of rows that the errors were measured on
    worst: tuple[TensorError, ...]
    changed: int = 0  # the number of weights in which some value changed
    first_changed: tuple[str, ...] = ()  # the names of a few of them

    def describe(self) -> str:
        if self.exact:
            return "none; every value is unchanged"
        sample = f"measured on 1 row in {round(1 / self.sampled)}"
        if not self.relative_error:
            weights = f"{self.changed:,} weights, such as" if self.changed > 1 else "1 weight,"
            where = f"{weights} {self.first_changed[0]}" if self.changed else "kept tensors"
            return f"0%, {sample}, but other values changed in {where}"
        return f"{percent(self.relative_error)} of the weights' norm, {sample}"


class Totals(NamedTuple):
    """Error totals for one or more output files. A file's totals are kept in its receipt."""

    stats: Stats = Stats()
    worst: tuple[tuple[float, str], ...] = ()  # relative errors and names, the largest first
    dead: tuple[str, ...] = ()  # tensors with a matrix in which nothing is above the floor
    changed: int = 0
    first_changed: tuple[str, ...] = ()

    def merge(self, other: "Totals") -> "Totals":
        worst = tuple(heapq.nlargest(_MOST_WORST, self.worst + other.worst))
        dead = tuple(dict.fromkeys(self.dead + other.dead))
        first = tuple(heapq.nsmallest(_MOST_WORST, self.first_changed + other.first_changed))
        return Totals(
            self.stats.merge(other.stats), worst, dead, self.changed + other.changed, first
        )

    @classmethod
    def from_json(cls, text: str) -> "Totals":
        stats, worst, dead, changed, first = json.loads(text)
        return cls(Stats(*stats), tuple(map(tuple, worst)), tuple(dead), changed, tuple(first))

    def added_error(self) -> AddedError:
        return AddedError(
            relative_error=_rounded(self.stats.relative_error),
            exact=self.stats.exact,
            sampled=_rounded(1 / SAMPLE_STEP),
            worst=tuple(TensorError(name=name, relative_error=error) for error, name in self.worst),
            changed=self.changed,
            first_changed=self.first_changed,
        )


class WeightStats:
    """What the strips of one weight have found so far. Any thread may add to it."""

    __slots__ = "floor", "is_alive", "is_changed", "name", "rows", "source", "strips"

    def __init__(self, job: Job) -> None:
        self.name, self.rows = job.target.name, job.source.values.rows
        self.source, self.floor = job.source.tensor, dead_below(job.target.scheme)
        self.is_alive = job.source.scheme is not None  # only floats are judged
        self.is_changed = False
        self.strips: list[Stats] = []

    def add(self, stats: Stats) -> None:
        self.strips.append(stats)
        if stats.largest > self.floor:
            self.is_alive = True
        if not stats.exact:
            self.is_changed = True


class Recorder:
    """Collects the stats of one output file's strips."""

    def __init__(self) -> None:
        self._weights: list[WeightStats] = []
        self.exact = True  # no kept tensor has been rounded

    def start(self, job: Job) -> WeightStats:
        self._weights.append(weight := WeightStats(job))
        return weight

    @cached_property
    def totals(self) -> Totals:
        """The file's totals. Read this only after every strip has run."""
        weights, self._weights = [weight for weight in self._weights if weight.strips], []
        sums, errors = [(0.0, 0.0, 0.0)], []
        for weight in weights:
            stats = reduce(Stats.merge, weight.strips)
            rows_per_sampled = weight.rows / -(-weight.rows // SAMPLE_STEP)
            sums.append(
                (stats.error * rows_per_sampled, stats.norm * rows_per_sampled, stats.largest)
            )
            if stats.error:
                errors.append((_rounded(stats.relative_error), weight.name))
        error, norm, largest = zip(*sums, strict=True)
        changed = [weight.name for weight in weights if weight.is_changed]
        dead = [weight.source for weight in weights if not weight.is_alive]
        dead.sort(key=lambda tensor: (len(tensor.file), tensor.file, tensor.offset))
        return Totals(
            Stats(math.fsum(error), math.fsum(norm), max(largest), self.exact and not changed),
            tuple(heapq.nlargest(_MOST_WORST, errors)),
            tuple(tensor.name for tensor in dead),
            len(changed),
            tuple(heapq.nsmallest(_MOST_WORST, changed)),
        )


def dead_below(scheme: Scheme | None) -> float:
    return max(scheme.recipe.floor if scheme and scheme.recipe else 0, DEAD_BELOW)


def _rounded(error: float) -> float:
    return float(f"{error:.5g}")
