"""Which recipe made an FP8 checkpoint: the search on a small sample."""

import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from fp8convert.checkpoint.files import Files
from fp8convert.checkpoint.matrix import Matrix, read_matrix
from fp8convert.comparing.candidates import Candidates, Sample, all_recipes
from fp8convert.comparing.pairs import Pair, pair_up, sampled
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.inventory import SCALE_DTYPES, Inventory, widen_scales
from fp8convert.messages import some
from fp8convert.quant.backend import Backend, Dtype
from fp8convert.quant.blocks import BLOCK_COLS, BLOCK_ROWS, SCHEMES, TENSOR, WHOLE, Block
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.naming import choose_recipe
from fp8convert.quant.recipes import RECIPES, Recipe
from fp8convert.run.tiles import Tile

_TENSORS = 8
_WEIGHTS = 1 << 18  # of each, in whole rows of blocks
_ROWS_AT_ONCE = 1 << 21  # weights, while a whole tensor's amax is found


def search(
    files: Files, pairs: Sequence[Pair], fp8: Inventory, pinned: str | None = None
) -> Candidates | None:
    """The recipes that give a sample of the FP8 side from the other, or else the nearest one.

    None if no kernel writes such a checkpoint.
    """
    pairs = [p for p in pairs if p.a and p.b.scales and p.b.values.size and p.a.dtype is not None]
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

    chosen = sampled(pairs, _TENSORS, seed=0, whole=True)
    with ThreadPoolExecutor(_TENSORS) as pool:
        samples = list(pool.map(partial(_sample, files, block), chosen))
    backend, trial = open_cpu(), Candidates(recipes, block)
    for sample in samples:
        trial.test(backend, sample, np.empty_like(sample.codes))
    if fitting := trial.fitting:
        return Candidates(fitting, block)
    nearest = Candidates([_nearest(Candidates(recipes, block), samples, backend)], block)
    nearest.ruled_out.add(nearest.best.name)
    return nearest


def _nearest(candidates: Candidates, samples: Sequence[Sample], backend: Backend) -> Recipe:
    """The one that gets the fewest codes and scales wrong."""
    misses = Counter[str]()
    for sample in samples:
        codes = np.empty_like(sample.codes)
        for members in candidates.classes(sample.scales):
            scales = candidates.apply(members[0], backend, sample, codes)
            wrong = np.count_nonzero(codes != sample.codes)
            wrong += np.count_nonzero(scales != sample.scales)
            misses.update({recipe.name: int(wrong) for recipe in members})
    return min(candidates.recipes, key=lambda recipe: misses[recipe.name])


def _sample(files: Files, block: Block, pair: Pair) -> Sample:
    assert pair.a and pair.b.scales  # noqa: PT018
    source, dtype = pair.a.values, Dtype[pair.a.tensor.dtype]
    (rows, cols), unit = source.shape, max(block.rows, 1)
    width = cols if block.cols == WHOLE else min(cols, 4096)
    height = max(_WEIGHTS // (unit * width), 1) * unit
    start = random.Random(pair.b.name).randrange(0, rows, height)
    tile, amax = Tile(start, 0, min(height, rows - start), width), None
    if block == TENSOR:
        step = max(_ROWS_AT_ONCE // cols, 1)
        bands = (source.tile(row, 0, min(step, rows - row), cols) for row in range(0, rows, step))
        amax = max(dtype.amax(read_matrix(files, band)) for band in bands)
    places = tile.of(source), tile.of(pair.b.values), tile.of_scales(pair.b.scales, block)
    weights, codes, scales = (read_matrix(files, place) for place in places)
    return Sample(dtype, weights, amax, codes, scales)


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
        bits = read_matrix(files, flat.tile(0, 0, 1, min(flat.cols, 4096)))
        if np.any(np.frexp(widen_scales(tensor.dtype, bits))[0] != 0.5):
            return False
    return True
