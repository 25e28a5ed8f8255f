"""Run a comparison: cut each pair of weights into strips, read them, and sum their tallies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from threading import Lock
from typing import NamedTuple

from fp8convert.compare.pairs import Pair, Stored, is_flat, kernel_dtype, weight_of
from fp8convert.compare.recipe_search import Fit, Sample, Search, has_recipe
from fp8convert.compare.strips import Comparison
from fp8convert.compare.tallies import Tally
from fp8convert.messages import Progress
from fp8convert.model.weights import Weight, WeightData
from fp8convert.quant.devices import Device
from fp8convert.quant.schemes import CHANNEL
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import Budget, Limits, Strip, Tile, Tiling, Workspace
from fp8convert.stream.executor import Requirements, Task, open_machine
from fp8convert.stream.jobs import ScaleGroup, can_keep_codes
from fp8convert.stream.peaks import GroupPeaks, SharedAmax, with_amax
from fp8convert.stream.recode import in_dtype

_UNREAD = Tally()


def compare_pairs(
    comparison: Comparison,
    pairs: Sequence[Pair],
    files: JoinedFiles,
    limits: Limits,
    report: Progress,
    search: Search | None = None,
) -> list[Tally]:
    """Return a tally for each pair. With a `search`, its candidates are tried on A's weights."""
    read = [side for pair in pairs for side in (pair.a, pair.b) if side]
    if search:
        read += (member for pair in pairs for member in search.groups.get(pair.name, ()))
    sources = _files_of(read)
    files.prepare(sources, progress=report.on_terminal)
    size, tilings = sum(pair.size for pair in pairs), _tilings(pairs, bool(search))
    needs = Requirements((), {id(tiling): tiling for tiling in tilings}.values(), sources, 3 * size)
    with (
        report.counting("checking" if comparison.scan else "comparing", size) as advance,
        open_machine(files, needs, Device("cpu"), limits) as machine,
    ):
        first = _Pass(comparison, pairs, search)
        machine.executor(advance).run([Task(first.strips(tilings, machine.budget))])

        # The relative error of a weight that differs in places needs the norm of its equal tiles.
        second = _Pass(replace(comparison, skip_equal=False), pairs, None)
        again = {
            at: tally for at, tally in enumerate(first.tallies) if tally.unmeasured and tally.error
        }
        strips = (second.strip(at, (), tile) for at in again for tile in again[at].unmeasured)
        machine.executor(lambda size: None).run([Task(strips)])
    for at, tally in again.items():
        if math.isfinite(second.tallies[at].norm):
            tally.norm += second.tallies[at].norm
    files.check_unchanged(sources)
    return first.tallies


def find_recipes(
    comparison: Comparison,
    pairs: Sequence[Pair],
    files: JoinedFiles,
    limits: Limits,
    report: Progress,
    search: Search,
) -> tuple[list[Tally], list[Fit]]:
    """Compare B with what recipes make of A. Return the tallies, and which recipes gave which.

    In a mix, the weights that one round's candidates did not give get a round of their own.
    """
    search.choose(pairs)
    tallies = compare_pairs(comparison, pairs, files, limits, report, search)
    tried = searched = [at for at, pair in enumerate(pairs) if has_recipe(pair)]
    while len(left := [at for at in tried if not tallies[at].recipes]) not in (0, len(tried)):
        promising = {pair.b.scheme for pair, fit in search.choose(pairs[at] for at in left) if fit}
        tried = [at for at in left if pairs[at].b.scheme in promising]
        again = compare_pairs(
            comparison, [pairs[at] for at in tried], files, limits, report, search
        )
        for at, tally in zip(tried, again, strict=True):
            if tally.recipes or tally.codes_differing < tallies[at].codes_differing:
                tallies[at] = tally
    return tallies, search.fits((pairs[at], tallies[at].recipes) for at in searched)


def _files_of(weights: Sequence[Stored]) -> list[str]:
    names = {weight.tensor.file for weight in weights}
    names.update(weight.scales.file for weight in weights if weight.scales)
    names.update(weight.global_scale.file for weight in weights if weight.global_scale)
    return list(names)


def _tilings(pairs: Sequence[Pair], requantizes: bool) -> list[Tiling]:
    """Return each pair's tiling. A model has many pairs, and few kinds of them."""
    known, tilings = dict[object, Tiling](), []
    for pair in pairs:
        kind = pair.a and _kind_of(pair.a), _kind_of(pair.b)
        if kind not in known:
            known[kind] = _tiling_of(pair, requantizes)
        tilings.append(known[kind])
    return tilings


def _kind_of(stored: Stored) -> object:
    layout = (stored.values[2:], stored.offset) if isinstance(stored, Weight) else None
    return stored.tensor.dtype, stored.tensor.shape, id(stored.scheme), layout


def _tiling_of(pair: Pair, requantizes: bool) -> Tiling:
    weights = [weight_of(side) for side in (pair.a, pair.b) if side]
    rounded = weights[0].tensor.dtype == "BF16" and weights[0].values.itemsize == 4
    extra = 3 if rounded else 0  # two bytes, and a mask of NaN
    if is_flat(pair.b):
        cost = extra + sum(weight.values.itemsize for weight in weights)
        return Tiling(pair.shape, CHANNEL, cost, block_bytes=0)
    return Tiling.of(weights, extra + int(requantizes and bool(pair.b.scheme)))


class _Pass:
    def __init__(
        self, comparison: Comparison, pairs: Sequence[Pair], search: Search | None
    ) -> None:
        self.comparison, self.pairs, self.search = comparison, pairs, search
        self.tallies, self._lock = [_UNREAD] * len(pairs), Lock()

    def strips(self, tilings: Sequence[Tiling], budget: Budget) -> Iterator[Strip]:
        peaks = GroupPeaks(budget)
        tiles_of = cache(lambda tiling, rows: list(tiling.tiles(budget, rows)))
        for at, (name, a, b, rows) in enumerate(self.pairs):
            tiles = tiles_of(tilings[at], rows)
            if is_flat(b):
                tiles = [Tile(0, tile.row, 1, tile.rows) for tile in tiles]
            group = self.search.group_of(name) if self.search else ()
            strip = partial(self.strip, at, group)
            if not (self.search and a and b.scheme) or (dtype := kernel_dtype(a)) is None:
                yield from map(strip, tiles)
            elif group:
                keep = can_keep_codes(group[0][0], b.scheme, group)
                yield from peaks.strips(group, b.scheme, keep, tiles, strip)
            else:
                yield from with_amax(weight_of(a), dtype, b.scheme.block, tiles, strip)

    def strip(
        self, at: int, group: ScaleGroup, tile: Tile, amax: SharedAmax | None = None
    ) -> "CompareStrip":
        _, a, b, _ = self.pairs[at]
        first, second = a and weight_of(a).tile(*tile), weight_of(b).tile(*tile)
        return CompareStrip(self, at, tile, first, second, group, amax)

    def add(self, at: int, tile: Tile, tally: Tally) -> None:
        with self._lock:
            if self.tallies[at] is _UNREAD:
                if not (tile.row or tile.col):  # most weights have only this tile
                    self.tallies[at] = tally
                    return
                self.tallies[at] = Tally()
            self.tallies[at].add(tally, tile)


class CompareStrip(NamedTuple):
    owner: _Pass
    at: int  # the pair's index
    tile: Tile
    a: Weight | None  # that tile of each side
    b: Weight
    group: ScaleGroup
    amax: SharedAmax | None

    @property
    def reads(self) -> tuple[Matrix, ...]:
        return self.a.parts + self.b.parts if self.a else self.b.parts

    @property
    def size(self) -> int:
        return self.b.values.size

    def run(self, work: Workspace) -> None:
        a, dtype = (work.read_weight(self.a), kernel_dtype(self.a)) if self.a else (None, None)
        b, search = work.read_weight(self.b), self.owner.search
        recipes: frozenset[str] | None = None
        expected: WeightData | None = None
        if a and dtype is not None:
            a = in_dtype(a, dtype, work)
            if search and self.b.scheme and (candidates := search.chosen.get(self.b.scheme)):
                amax = self.amax.wait(work.stop) if self.amax else None
                sample = Sample(dtype, a, b, amax, self.group)
                recipes, expected = candidates.test(work.backend, sample, work.array(self.b.values))
        tally = self.owner.comparison.tally(self.tile, a, b, expected)
        if recipes:
            tally.recipes = recipes
        self.owner.add(self.at, self.tile, tally)
