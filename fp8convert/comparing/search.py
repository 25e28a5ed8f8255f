"""Which recipe made an FP8 checkpoint: the search on a small sample."""

import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from fp8convert.checkpoint.files import Files
from fp8convert.checkpoint.matrix import Matrix, read_matrix
from fp8convert.comparing.candidates import Candidates, all_recipes
from fp8convert.comparing.pairs import Pair, pair_up, sampled
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.inventory import SCALE_DTYPES, Inventory, widen_scales
from fp8convert.messages import some
from fp8convert.quant.backend import Bits, Dtype
from fp8convert.quant.blocks import BLOCK_COLS, BLOCK_ROWS, SCHEMES, TENSOR
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.recipes import RECIPES, Recipe, choose_recipe
from fp8convert.run.tiles import Tile

_TENSORS = 8
_WEIGHTS = 1 << 18  # of each, in whole rows of blocks
_ROWS_AT_ONCE = 1 << 21  # weights, while a whole tensor's amax is found


class _Sample(NamedTuple):
    dtype: Dtype
    weights: Bits
    amax: float | None
    codes: Bits
    scales: Bits


def search(
    files: Files, pairs: Sequence[Pair], fp8: Inventory, pinned: str | None = None
) -> Candidates | None:
    """The recipes that give a sample of the FP8 side from the other, or else the nearest one.

    None if no kernel writes such a checkpoint.
    """
    pairs = [
        p
        for p in pairs
        if p.a and p.b.scales and p.b.values.size and p.a.tensor.dtype in Dtype.__members__
    ]
    stored = {pair.b.scale_tensor.dtype for pair in pairs if pair.b.scale_tensor}
    block = fp8.block
    ours = block in SCHEMES.values() or (block.rows in BLOCK_ROWS and block.cols in BLOCK_COLS)
    if not ours or len(stored) != 1 or stored == {"F16"}:
        return None
    dtype = SCALE_DTYPES[stored.pop()]
    recipes = list(all_recipes(dtype, block))
    if pinned:
        recipe = choose_recipe(pinned, block, None)[0]
        if dtype not in recipe.arithmetic.exact_dtypes:
            return None
        recipes = [choose_recipe(pinned, block, dtype)[0]]

    with ThreadPoolExecutor(_TENSORS) as pool:
        samples = list(
            pool.map(partial(_sample, files, fp8), sampled(pairs, _TENSORS, seed=0, whole=True))
        )
    backend, trial, misses = open_cpu(), Candidates(recipes, block), Counter[str]()
    for dtype_, weights, amax, codes, scales in samples:
        trial.test(backend, dtype_, weights, amax, (codes, scales), np.empty_like(codes))
    if fitting := trial.fitting:
        return Candidates(fitting, block)

    trial.ruled_out.clear()
    for dtype_, weights, amax, codes, scales in samples:
        for members in trial.classes(scales):
            own = trial.apply(
                members[0], backend, dtype_, weights, amax, made := np.empty_like(codes)
            )
            wrong = np.count_nonzero(made != codes) + np.count_nonzero(own[: len(scales)] != scales)
            misses.update({recipe.name: int(wrong) for recipe in members})
    nearest = Candidates([min(recipes, key=lambda recipe: misses[recipe.name])], block)
    nearest.ruled_out.add(nearest.best.name)
    return nearest


def _sample(files: Files, fp8: Inventory, pair: Pair) -> _Sample:
    assert pair.a and pair.b.scales  # noqa: PT018
    (rows, cols), unit, dtype = (
        pair.b.values.shape,
        max(fp8.block.rows, 1),
        Dtype[pair.a.tensor.dtype],
    )
    width = cols if fp8.block.cols < 0 else min(cols, 4096)
    height = max(_WEIGHTS // (unit * width), 1) * unit
    start = random.Random(pair.b.name).randrange(0, rows, height)
    tile, amax = Tile(start, 0, min(height, rows - start), width), None
    if fp8.block == TENSOR:
        step = max(_ROWS_AT_ONCE // cols, 1)
        bands = (
            pair.a.values.tile(row, 0, min(step, rows - row), cols) for row in range(0, rows, step)
        )
        amax = max(dtype.amax(read_matrix(files, band)) for band in bands)
    places = (
        tile.of(pair.a.values),
        tile.of(pair.b.values),
        tile.of_scales(pair.b.scales, fp8.block),
    )
    weights, codes, scales = (read_matrix(files, place) for place in places)
    return _Sample(dtype, weights, amax, codes, scales)


def names_of(recipes: Sequence[Recipe]) -> list[str]:
    """The named ones or, if there is none, one combination for each formula."""
    named = [recipe.name for recipe in recipes if recipe.name in RECIPES]
    return named or list({r.arithmetic.formula: r.name for r in reversed(recipes)}.values())[::-1]


def identify(files: Files, base: Inventory, reference: Inventory) -> tuple[str, str]:
    """The reference's recipe, and how sure that is, in words."""
    label = base.source.origin.name
    found = None if base.quantized else search(files, pair_up(base, reference)[0], reference)
    if not (found and found.fitting):
        nearest = f" The nearest is {found.best.name}." if found else ""
        raise Fp8ConvertError(
            f"No recipe gives {reference.source.origin.name} from {label}.{nearest} Give "
            "--like-base the bf16 model that the reference was made from, or choose --recipe."
        )
    name, *others = names_of(found.fitting)
    also = f", as do {some(others)}" if others else ""
    return name, f"which reproduces a sample of it from {label}{also}"


def has_powers_of_two(files: Files, model: Inventory) -> bool:
    """By a sample of its scales, since a label may be missing or wrong."""
    tensors = [scales for scales in model.scale_of.values() if scales.size]
    for tensor in random.Random(0).sample(tensors, min(len(tensors), _TENSORS)):
        flat = Matrix.flat(tensor)
        values = widen_scales(
            tensor.dtype, read_matrix(files, flat.tile(0, 0, 1, min(flat.cols, 4096)))
        )
        if np.any(np.frexp(values)[0] != 0.5):
            return False
    return True
