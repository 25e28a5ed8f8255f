"""Run a comparison: cut each pair of weights into strips, read them, and sum their tallies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from fp8convert.compare.calibration_marks import is_plain_conversion
from fp8convert.compare.candidates import Candidates
from fp8convert.compare.pairs import (
    Pair,
    Pairing,
    Stored,
    is_flat,
    kernel_dtype,
    sampled,
    weight_of,
)
from fp8convert.compare.tallies import Tallies, Tally
from fp8convert.compare.tiles import compare_tiles
from fp8convert.messages import Progress
from fp8convert.model.weights import Weight
from fp8convert.quant.devices import Device
from fp8convert.quant.schemes import CHANNEL, Scheme
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import Budget, Limits, Strip, Tile, Tiling, Workspace
from fp8convert.stream.executor import Requirements, Task, open_machine
from fp8convert.stream.jobs import can_keep_codes
from fp8convert.stream.peaks import GroupPeaks, SharedAmax, with_amax
from fp8convert.stream.recode import in_dtype

_SAMPLE = 16, 1 << 18  # tensors, and weights of each, that show whether a model looks calibrated


@dataclass(frozen=True)
class Comparison:
    pairing: Pairing
    files: JoinedFiles
    limits: Limits
    report: Progress
    scan: bool = False  # look for NaN and bad scales in B
    skip_equal: bool = True  # leave tiles with equal bytes unmeasured
    candidates: Mapping[Scheme, Candidates] = field(default_factory=dict)  # to try on A's weights

    def run(self, pairs: Sequence[Pair]) -> list[Tally]:
        """Return a tally for each pair."""
        sources, size = self._files_of(pairs), sum(pair.size for pair in pairs)
        self.files.prepare(sources, progress=self.report.on_terminal)
        tilings = [self._tiling_of(pair) for pair in {_kind_of(p): p for p in pairs}.values()]
        needs, tallies = Requirements((), tilings, sources, 3 * size), Tallies(len(pairs))
        with (
            self.report.counting("checking" if self.scan else "comparing", size) as advance,
            open_machine(self.files, needs, Device("cpu"), self.limits) as machine,
        ):
            strips = self._strips(pairs, tallies, machine.budget)
            machine.executor(advance).run([Task(strips, sources=sources)])
        # The relative error of a weight that differs in places needs the norm of its equal tiles.
        if again := [at for at, tally in enumerate(tallies) if tally.skipped and tally.error]:
            thorough = replace(self, skip_equal=False, report=Progress(False))
            for at, tally in zip(again, thorough.run([pairs[at] for at in again]), strict=True):
                tallies[at] = tally
        return tallies

    def calibration_hint(self, pairs: Sequence[Pair], tallies: Sequence[Tally]) -> str | None:
        """Say so if many weights failed, and a sample passes the bound for calibrated ones."""
        pairing = self.pairing
        sides = [pairing.b] if pairing.from_source else [pairing.a, pairing.b]
        if pairing.calibrated or all(map(is_plain_conversion, sides)):
            return None
        far = [pair for pair, tally in zip(pairs, tallies, strict=True) if tally.beyond]
        count = sum(bool(pair.b.scheme) for pair in pairs)
        if len(far) < max(count / 10, 2) or not all(pair.b.scheme for pair in far):
            return None
        trial = replace(self, pairing=replace(pairing, calibrated=True), report=Progress(False))
        picked = [pair.band(0, _SAMPLE[1]) for pair in sampled(far, _SAMPLE[0], 0)]
        if any(tally.verdict == "different" for tally in trial.run(picked)):
            return None
        return (
            f"{len(far):,} of {count:,} quantized weights differ by more than rounding, in the way "
            "that calibrated ones do."
        )

    def _files_of(self, pairs: Sequence[Pair]) -> list[str]:
        weights = [side for pair in pairs for side in (pair.a, pair.b) if side]
        if self.candidates:
            weights += (w for pair in pairs for w in self.pairing.scale_groups.get(pair.name, ()))
        return list({p.file for w in weights for p in (w.tensor, w.scales, w.global_scale) if p})

    def _tiling_of(self, pair: Pair) -> Tiling:
        weights = [weight_of(side) for side in (pair.a, pair.b) if side]
        rounded = weights[0].tensor.dtype == "BF16" and weights[0].values.itemsize == 4
        extra = 3 if rounded else 0  # two bytes, and a mask of NaN
        if is_flat(pair.b):
            cost = extra + sum(weight.values.itemsize for weight in weights)
            return Tiling(pair.shape, CHANNEL, cost, block_bytes=0)
        return Tiling.of(weights, extra + int(pair.b.scheme in self.candidates))

    def _strips(self, pairs: Sequence[Pair], tallies: Tallies, budget: Budget) -> Iterator[Strip]:
        peaks, known = GroupPeaks(budget), dict[object, list[Tile]]()
        for at, pair in enumerate(pairs):
            if (tiles := known.get(kind := (_kind_of(pair), pair.rows))) is None:
                tiles = list(self._tiling_of(pair).tiles(budget, pair.rows))
                if is_flat(pair.b):
                    tiles = [Tile(0, tile.row, 1, tile.rows) for tile in tiles]
                known[kind] = tiles
            a, b = pair.a and weight_of(pair.a), weight_of(pair.b)
            strip = partial(CompareStrip, self, tallies, at, a, b)
            dtype = kernel_dtype(a) if a and self.candidates else None
            if not (a and b.scheme) or dtype is None:
                yield from map(partial(strip, False), tiles)
                continue
            group = self.pairing.scale_group_of(pair.name)
            keep = can_keep_codes(a, b.scheme, group)
            if group:
                yield from peaks.strips(group, b.scheme, keep, tiles, partial(strip, keep))
            else:
                yield from with_amax(a, dtype, b.scheme.block, tiles, partial(strip, keep))


def _kind_of(pair: Pair) -> object:
    """Return a key that is equal for pairs with the same tiles. A model has few kinds of pairs."""
    return pair.a and _layout_of(pair.a), _layout_of(pair.b)


def _layout_of(stored: Stored) -> object:
    part = (stored.values[2:], stored.offset) if isinstance(stored, Weight) else None
    return stored.tensor.dtype, stored.tensor.shape, id(stored.scheme), part


class CompareStrip(NamedTuple):
    comparison: Comparison
    tallies: Tallies
    at: int  # the pair's index in those
    a: Weight | None
    b: Weight
    keep_codes: bool  # as in `Job`
    tile: Tile
    amax: SharedAmax | None = None

    @property
    def reads(self) -> tuple[Matrix, ...]:
        parts = self.b.tile(*self.tile).parts
        return self.a.tile(*self.tile).parts + parts if self.a else parts

    @property
    def size(self) -> int:
        return self.tile.rows * self.tile.cols * self.b.values.itemsize >> self.b.values.packed

    def run(self, work: Workspace) -> None:
        comparison, tile = self.comparison, self.tile
        a, b = self.a and work.read_weight(self.a.tile(*tile)), work.read_weight(self.b.tile(*tile))
        tally, expected = Tally(tile.rows * tile.cols), None
        if a and (dtype := kernel_dtype(a.weight)) is not None:
            a = in_dtype(a, dtype, work)
            if self.b.scheme and (candidates := comparison.candidates.get(self.b.scheme)):
                amax = self.amax.wait(work.stop) if self.amax else None
                misses, expected = candidates.test(work, a, dtype, b, amax, self.keep_codes)
                tally.recipes = candidates.names
                if misses:
                    tally.recipes, tally.misses = candidates.names.difference(misses), misses
        compare_tiles(
            tally, comparison.pairing, a, b, expected, comparison.scan, comparison.skip_equal
        )
        self.tallies.add(self.at, tile, tally)
