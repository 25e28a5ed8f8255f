"""Measure the bound for calibrated weights on a real model, for compare/calibration_bound.py.

    python -m tools.calibration_margins SOURCE CALIBRATED [EVERY_NTH_WEIGHT]

It prints how much of the bound the sound model uses, and how often each kind of damage is caught.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from fp8convert.compare.calibration_bound import beyond_calibration, shares_of_bound
from fp8convert.compare.pairs import pair_up, sampled, weight_of
from fp8convert.formats.checkpoint import read_checkpoints
from fp8convert.model.weights import read_weight
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Dtype, Floats
from fp8convert.quant.schemes import Block
from fp8convert.storage.sources import JoinedFiles, locate
from fp8convert.stream.recode import floats_of

BAND = 256  # rows, about a tile's
DAMAGED_WEIGHTS, TRIALS = 25, 4
FACTORS = {
    "weight": (0.92, 0.96, 1.04, 1.08),
    "block": (0.25, 0.5, 0.67, 0.95, 1.05, 1.5, 2, 4),
}


def damaged(b: Floats, block: Block, random: np.random.Generator) -> Iterator[tuple[str, Floats]]:
    sides = [side if side > 0 else size for side, size in zip(block, b.shape, strict=True)]
    down, across = (size // side for size, side in zip(b.shape, sides, strict=True))
    first, second = (
        np.s_[row * sides[0] : (row + 1) * sides[0], col * sides[1] : (col + 1) * sides[1]]
        for row, col in (divmod(at, across) for at in random.choice(down * across, 2, False))
    )
    for kind, where in ("weight", np.s_[:]), ("block", first):
        for factor in FACTORS[kind]:
            copy = b.copy()
            copy[where] *= factor
            yield f"a {kind}'s scale times {factor}", copy
    for kind, (x, y) in ("blocks", (first, second)), ("rows", random.choice(len(b), 2, False)):
        copy = b.copy()
        copy[x], copy[y] = b[y], b[x]
        yield f"two {kind} swapped", copy


def main(source: str, calibrated: str, every: str = "1") -> None:
    files, random = JoinedFiles(), np.random.default_rng(0)
    base, model = read_checkpoints(
        [files.add(locate(place)) for place in (source, calibrated)], None
    )
    pairs = [pair for pair in pair_up(base, model, source=base).pairs if pair.b.scheme]
    pairs = pairs[:: int(every)]
    to_damage = {pair.name for pair in sampled(pairs, DAMAGED_WEIGHTS, 0)}
    errors, used, caught = [], defaultdict(list), defaultdict(list)
    for name, *sides, _ in pairs:
        stored = [read_weight(files, weight_of(side)) for side in sides if side]
        dtypes = [data.weight.dtype or Dtype.F32 for data in stored]
        a, b = (t.widen(floats_of(d, t, open_cpu())) for d, t in zip(stored, dtypes, strict=True))
        scheme = model.schemes[stored[1].weight.tensor.name]
        block, has_fp4 = scheme.block, scheme.element.packed
        errors.append((float(np.linalg.norm(b - a) / np.linalg.norm(a)), name))
        for row in range(0, len(a), BAND):
            band = slice(row, row + BAND)
            for part, shares in shares_of_bound(a[band], b[band], block, has_fp4):
                used[part].append((float(shares.max()), name))
        for _ in range(TRIALS if name in to_damage else 0):
            for damage, copy in damaged(b[:BAND], block, random):
                caught[damage].append(bool(beyond_calibration(a[:BAND], copy, block, has_fp4)))
    print(f"relative error: {min(errors)[0]:.1%} to {max(errors)[0]:.1%}, in {max(errors)[1]}")
    for part, found in used.items():
        print(f"bound used by parts of {tuple(part)}: {max(found)[0]:.0%}, in {max(found)[1]}")
    for damage, outcomes in caught.items():
        print(f"{damage}: {sum(outcomes)} of {len(outcomes)} caught")


if __name__ == "__main__":
    main(*sys.argv[1:])
