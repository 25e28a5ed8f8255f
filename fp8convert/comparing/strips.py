"""A comparison's strips, each with its way through a thread: read both sides, compare, tally."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, NamedTuple, SupportsInt

import numpy as np
from numpy.typing import NDArray

from fp8convert.checkpoint.matrix import Matrix
from fp8convert.comparing.candidates import Candidates
from fp8convert.comparing.pairs import Pair, is_flat
from fp8convert.comparing.tallies import Tally
from fp8convert.comparing.tolerance import Read, side_of
from fp8convert.formats.inventory import Inventory, Weight, is_of_activations
from fp8convert.model.names import is_weight
from fp8convert.quant.backend import Bits, Dtype
from fp8convert.quant.blocks import CHANNEL, WHOLE, Block
from fp8convert.quant.cpu import same_bytes
from fp8convert.quant.measure import measurer
from fp8convert.run.budget import Budget
from fp8convert.run.strips import with_amax
from fp8convert.run.tiles import Tile, Tiling
from fp8convert.run.values import SharedAmax
from fp8convert.run.workspace import Strip, Workspace


@dataclass
class Comparison:
    """What all of a comparison's strips share."""

    a: Inventory | None
    b: Inventory
    candidates: Candidates | None = None  # recipes to try on A's weights against B's codes
    scan: bool = False  # look for flaws in B
    skip_equal: bool = True  # leave tiles with equal bytes unmeasured
    tallies: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def __post_init__(self) -> None:
        self.lock, self.measure = Lock(), measurer()

    def sides(self, pair: Pair) -> list[tuple[Weight, Inventory]]:
        return [(pair.a, self.a), (pair.b, self.b)] if pair.a and self.a else [(pair.b, self.b)]

    def tiling(self, pair: Pair) -> Tiling:
        sides = self.sides(pair)
        cost = sum(weight.values.itemsize * (1 + weight.values.transposed) for weight, _ in sides)
        if is_flat(pair.b):
            return Tiling((pair.b.values.cols, 1), CHANNEL, cost, block_bytes=0)
        blocks = [model.block for weight, model in sides if weight.scales] or [CHANNEL]
        rows, cols = (
            math.lcm(*(side for side in two if side != WHOLE)) for two in zip(*blocks, strict=True)
        )
        block = Block(rows, WHOLE if all(one.cols == WHOLE for one in blocks) else cols)
        if pair.b.scales and self.candidates:
            cost += 1
        scales = sum(4 * math.prod(one.grid(rows, cols)) for one in blocks)
        transposing = any(weight.values.transposed for weight, _ in sides)
        return Tiling(pair.b.values.shape, block, cost, scales, transposing)

    def strips(self, pair: Pair, budget: Budget) -> Iterator[Strip]:
        tiles = self.tiling(pair).tiles(budget, pair.rows)
        if is_flat(pair.b):
            tiles = (Tile(0, tile.row, 1, tile.rows) for tile in tiles)
        if (
            pair.a
            and pair.b.scales
            and self.candidates
            and pair.a.tensor.dtype in Dtype.__members__
        ):
            source = pair.a.tensor, pair.a.values, Dtype[pair.a.tensor.dtype]
            yield from with_amax(
                *source,
                self.b.block,
                tiles,
                lambda tile, amax: CompareStrip(self, pair, tile, amax),
            )
        else:
            yield from (CompareStrip(self, pair, tile) for tile in tiles)


class CompareStrip(NamedTuple):
    comparison: Comparison
    pair: Pair
    tile: Tile
    amax: SharedAmax | None = None

    def _places(self) -> Iterator[tuple[Weight, Inventory, Matrix, Matrix | None]]:
        for weight, model in self.comparison.sides(self.pair):
            scales = weight.scales and self.tile.of_scales(weight.scales, model.block)
            yield weight, model, self.tile.of(weight.values), scales

    @property
    def reads(self) -> tuple[Matrix, ...]:
        return tuple(matrix for _, _, *both in self._places() for matrix in both if matrix)

    @property
    def size(self) -> int:
        return self.tile.rows * self.tile.cols * self.pair.b.values.itemsize

    def run(self, work: Workspace) -> None:
        *a, b = (
            Read(weight, model, work.read(values), work.read(scales) if scales else None)
            for weight, model, values, scales in self._places()
        )
        tally = Tally(count=b.values.size)
        if self.comparison.scan:
            self._scan(b, tally)
        if a:
            self._compare(a[0], b, tally, work)
        with self.comparison.lock:
            self.comparison.tallies[self.pair.b.name].add(tally)

    def _mark(self, tally: Tally, kind: str, index: SupportsInt) -> None:
        row, col = divmod(int(index), self.tile.cols)
        tally.firsts[kind] = self.tile.row + row, self.tile.col + col

    def _mark_block(self, tally: Tally, kind: str, blocks: NDArray[np.bool_], block: Block) -> None:
        """At the first weight of the first of these blocks, if there is one."""
        if blocks.any():
            down, across = divmod(int(blocks.argmax()), blocks.shape[1])
            self._mark(
                tally,
                kind,
                down * max(block.rows, 0) * self.tile.cols + across * max(block.cols, 0),
            )

    def _scan(self, b: Read, tally: Tally) -> None:
        if (scales := b.scale_values) is not None:
            if b.values.max() == 0xFF or b.values.view(np.int8).max() == 0x7F:
                self._mark(tally, "nan code", (b.values & 0x7F == 0x7F).argmax())
            self._mark_block(
                tally, "bad scale", ~(np.isfinite(scales) & (scales > 0)), b.model.block
            )
            if b.model.declared and b.model.declared.powers_of_two:
                self._mark_block(
                    tally, "no power of two", np.frexp(scales)[0] != 0.5, b.model.block
                )
        elif (dtype := Dtype.__members__.get(b.weight.tensor.dtype)) is not None:
            if is_weight(b.weight.name) and not math.isfinite(dtype.amax(b.values)):
                self._mark(tally, "not finite", (~np.isfinite(dtype.widen(b.values))).argmax())
            elif b.weight.name.endswith("_scale") and is_of_activations(b.weight.name):
                values = dtype.widen(b.values)
                self._mark_block(
                    tally, "bad scale", ~(np.isfinite(values) & (values > 0)), Block(1, 1)
                )

    def _compare(self, a: Read, b: Read, tally: Tally, work: Workspace) -> None:
        candidates, dtype = self.comparison.candidates, Dtype.__members__.get(a.weight.tensor.dtype)
        if b.scales is not None and candidates and dtype is not None:
            codes, amax = (
                work.array(b.values.shape, np.uint8),
                self.amax.wait(work.stop) if self.amax else None,
            )
            scales = candidates.test(
                work.backend, dtype, a.values, amax, (b.values, b.scales), codes
            )
            self._compare_codes(
                b if scales is None else b._replace(values=codes, scales=scales), b, tally
            )
        elif a.scales is not None and b.scales is not None:
            self._compare_codes(a, b, tally)
        elif a.weight.tensor.dtype != b.weight.tensor.dtype:
            self._mark(tally, "bytes", 0)
        elif not same_bytes(a.values, b.values):
            self._mark(tally, "bytes", (a.values != b.values).argmax())
        self._measure(a, b, tally)

    def _compare_codes(self, a: Read, b: Read, tally: Tally) -> None:
        tally.codes = b.values.size
        ours, theirs = a.scale_values, b.scale_values
        assert ours is not None and theirs is not None  # noqa: PT018
        dtypes = {read.scales.dtype for read in (a, b) if read.scales is not None}
        if a.model.block != b.model.block or len(dtypes) > 1:
            self._mark(tally, "bytes", 0)
        if a.model.block == b.model.block:
            differing = ours.view(np.uint32) != theirs.view(np.uint32)
            self._mark_block(tally, "bytes", differing, b.model.block)
            with np.errstate(all="ignore"):
                ratios = theirs / ours if differing.any() else np.ones(1)
            tally.ratios = float(ratios.min()), float(ratios.max())
        if a is not b and not same_bytes(a.values, b.values):
            differing = a.values != b.values
            self._mark(tally, "code", differing.argmax())
            tally.firsts.setdefault("bytes", tally.firsts["code"])
            ordinals = [_ordinal(read.values) for read in (a, b)]
            steps = (np.maximum(*ordinals) - np.minimum(*ordinals)).view(np.uint8)
            tally.codes_differing = int(np.count_nonzero(differing))
            tally.steps, tally.max_steps = int(steps.sum(dtype=np.uint32)), int(steps.max())

    def _measure(self, a: Read, b: Read, tally: Tally) -> None:
        same = "bytes" not in tally.firsts and (a.scales is None) == (b.scales is None)
        if not all(
            read.scales is not None or read.weight.tensor.dtype in Dtype.__members__
            for read in (a, b)
        ):
            if not same:  # integers and the like are equal or different
                tally.firsts["values"] = tally.firsts["beyond"] = tally.firsts["bytes"]
                tally.beyond = 1
            return
        if same and self.comparison.skip_equal:
            tally.unmeasured.append(self.tile)
            return
        found = self.comparison.measure(side_of(a, b), side_of(b, a))
        tally.error, tally.norm, tally.beyond = found.error, found.norm, found.beyond
        for kind, index in ("values", found.first_differing), ("beyond", found.first_beyond):
            if index >= 0:
                self._mark(tally, kind, index)


def _ordinal(codes: Bits) -> NDArray[Any]:
    """Each code's place on the number line."""
    signs = codes.view(np.int8) >> 7
    return ((codes.view(np.int8) & 0x7F) ^ signs) - signs
