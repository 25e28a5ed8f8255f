"""The first of two passes: the largest magnitude of weights that share a scale across strips."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from threading import Condition, Event
from typing import NamedTuple

from fp8convert.errors import Stopped
from fp8convert.model.weights import Weight
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.schemes import TENSOR, WHOLE, Block, Scheme
from fp8convert.storage.matrix import Matrix
from fp8convert.stream.buffers import Budget, Strip, Tile, Tiling, Workspace
from fp8convert.stream.jobs import ScaleGroup
from fp8convert.stream.recode import in_dtype, peak_of


class SharedAmax:
    """The largest magnitude of a block whose pieces several threads read."""

    __slots__ = "_amax", "_left"
    _changed = Condition()  # one for all, since making one costs more than a small weight does

    def __init__(self, pieces: int) -> None:
        self._left, self._amax = pieces, 0.0

    def add(self, amax: float) -> None:
        with self._changed:
            self._amax = max(self._amax, amax)
            self._left -= 1
            if not self._left:
                self._changed.notify_all()

    def wait(self, stop: Event) -> float:
        """Wait for the amax. Strips are handed out in order, so every piece is already assigned."""
        while self._left:
            with self._changed:
                self._changed.wait_for(lambda: not self._left, 0.05)
            if stop.is_set():
                raise Stopped
        return self._amax


class AmaxStrip(NamedTuple):
    weight: Weight
    dtype: Dtype
    unit: Block | None  # as in `Weight.aligned_block`
    amax: SharedAmax
    keep_codes: bool = False
    size: int = 0

    @property
    def reads(self) -> tuple[Matrix, ...]:
        return self.weight.parts

    def run(self, work: Workspace) -> None:
        data = in_dtype(work.read_weight(self.weight), self.dtype, work)
        self.amax.add(peak_of(data, self.dtype, work.backend, self.unit, self.keep_codes))


def with_amax(
    source: Weight,
    dtype: Dtype,
    block: Block,
    tiles: Iterable[Tile],
    strip: Callable[[Tile, SharedAmax | None], Strip],
) -> Iterator[Strip]:
    """Yield each tile's strip, after an amax pass for any block that spans several tiles."""
    if block.cols != WHOLE:
        for tile in tiles:
            yield strip(tile, None)
        return
    for _, group in groupby(tiles, lambda tile: block == TENSOR or tile.row):
        pieces = list(group)
        amax = SharedAmax(len(pieces)) if block == TENSOR or len(pieces) > 1 else None
        yield from (
            AmaxStrip(source.tile(*tile), dtype, block.unit, amax) for tile in pieces if amax
        )
        yield from (strip(tile, amax) for tile in pieces)


class GroupPeaks:
    """Gives each group of weights that share a global scale one first pass.

    A task reads all of a group, also the members that go to another output file. So no shard, rank
    or resumed run depends on another.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget, self._known = budget, dict[tuple[str, Scheme], SharedAmax]()

    def strips(
        self,
        group: ScaleGroup,
        scheme: Scheme,
        keep_codes: bool,
        tiles: Iterable[Tile],
        strip: Callable[[Tile, SharedAmax], Strip],
    ) -> Iterator[Strip]:
        if not (amax := self._known.get(key := (group[0][0].name, scheme))):
            pieces = [
                (weight.tile(*tile), dtype)
                for weight, dtype in group
                for tile in _tiling_of(weight, dtype).tiles(self._budget)
            ]
            keep_codes &= scheme.has_global_scale
            amax = self._known[key] = SharedAmax(len(pieces))
            for weight, dtype in pieces:
                yield AmaxStrip(weight, dtype, None, amax, keep_codes)
        for tile in tiles:
            yield strip(tile, amax)


def _tiling_of(weight: Weight, dtype: Dtype) -> Tiling:
    """Leave room for fp32 values, or for rounding them."""
    in_place = not weight.scheme and weight.values.itemsize == dtype.bits.itemsize
    return Tiling.of([weight], extra_bytes=0 if in_place else 4)
