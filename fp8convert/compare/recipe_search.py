"""Find the recipes that made a quantized checkpoint from its source.

A sample chooses a few candidates for each scheme, and the strips then try those on every weight.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fp8convert.compare.pairs import Pair, Pairing, Stored, kernel_dtype, sampled, weight_of
from fp8convert.formats.checkpoint import sample_scales
from fp8convert.model.names import scale_groups
from fp8convert.model.weights import Weight, WeightData, read_weight
from fp8convert.quant.arithmetic import Arithmetic, CodeRule, Rounding, ScaleRule
from fp8convert.quant.backend import Backend
from fp8convert.quant.cpu import same_bytes
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype, Floats, ScaleDtype
from fp8convert.quant.recipes import RECIPES, Recipe, fp4_recipes, recipe_named, recipe_of
from fp8convert.quant.schemes import SCALE_DTYPES, TENSOR, WHOLE, Scheme, choose_recipe
from fp8convert.storage.files import Files
from fp8convert.stream.buffers import Tile
from fp8convert.stream.jobs import ScaleGroup, can_keep_codes
from fp8convert.stream.recode import peak_of, quantize, round_to_bf16

_FLOORS = ({"floor": floor} for floor in (1e-4, 1e-6, 1e-8, 1e-10, 1e-12))
_LOWER_ENDS: tuple[dict[str, Any], ...] = (*_FLOORS, {"zero_scale": 1.0}, {"zero_scale": 2.0**-7})
_ABOVE_FLOORS = 2.0**-21  # no floor above gives a scale as large as this
_TENSORS = 8  # in the sample
_WEIGHTS = 1 << 18  # sampled from each tensor, in whole rows of blocks
_WEIGHTS_AT_ONCE = 1 << 21  # read at a time to find a whole tensor's amax


def all_recipes(dtype: ScaleDtype, scheme: Scheme) -> Iterator[Recipe]:
    """Yield the recipes whose scales fit `dtype`: the named ones, then every other valid one."""
    if rows := fp4_recipes(scheme.name):
        yield from rows
        return
    named = [
        recipe for recipe in RECIPES.values() if recipe_named(recipe.name, scheme.name) is recipe
    ]
    named.sort(key=lambda recipe: recipe.arithmetic.scale_dtype != dtype)
    parts = product(ScaleRule, CodeRule, Rounding, _LOWER_ENDS)
    combinations = (Arithmetic(scale, code, mode, **end) for scale, code, mode, end in parts)
    taken = {replace(recipe.arithmetic, scale_dtype=ScaleDtype.FP32) for recipe in named}
    unnamed = [recipe_of(new) for new in combinations if new.is_valid and new not in taken]
    for recipe in named + unnamed:
        if dtype in recipe.arithmetic.exact_dtypes:
            yield replace(recipe, arithmetic=replace(recipe.arithmetic, scale_dtype=dtype))


class Sample(NamedTuple):
    """A tile of source weights, with the codes and scales that the checkpoint stores."""

    dtype: Dtype
    source: WeightData
    stored: WeightData
    amax: float | None  # of the whole block, if the tile covers only part of it
    group: ScaleGroup = ()  # the source weights that share its global scale


class Candidates:
    """Some recipes of one scheme, the likeliest first. Any number of threads may test tiles."""

    def __init__(self, recipes: Sequence[Recipe], scheme: Scheme, scales: Floats | None) -> None:
        """`scales` samples an FP8 source's scales, which decide if `convert` keeps its codes."""
        self.recipes, self._scheme, self._scales = recipes, scheme, scales
        self._schemes = {recipe.name: scheme.with_recipe(recipe.arithmetic) for recipe in recipes}
        self.names = frozenset(self._schemes)
        self.keeping = {
            name
            for name, target in self._schemes.items()
            if scales is not None and (target.element.packed or target.can_store(scales).all())
        }
        # Recipes with the same rules differ only in blocks that are nearly zero.
        alike = defaultdict[tuple[int, ...], list[str]](list)
        for recipe in recipes:
            rules = recipe.arithmetic
            alike[rules.scale_rule, rules.code_rule, rules.rounding, rules.cast].append(recipe.name)
        self._alike, self._apart = list(alike.values()), [[name] for name in self._schemes]

    def among(self, names: Collection[str]) -> "Candidates":
        recipes = [recipe for recipe in self.recipes if recipe.name in names]
        return Candidates(recipes, self._scheme, self._scales)

    def _classes(self, stored: WeightData) -> list[list[str]]:
        """Group the recipes that must give the same bytes for this tile."""
        if len(self._alike) == len(self._apart):
            return self._apart
        values = stored.scale_values
        may_be_zero = values.max() >= 2.0**-7 and np.any((values == 1) | (values == 2.0**-7))
        return self._alike if values.min() >= _ABOVE_FLOORS and not may_be_zero else self._apart

    def _apply(self, name: str, backend: Backend, sample: Sample, codes: Bits) -> WeightData:
        """Quantize the sample with the recipe, using `codes` as the output buffer."""
        dtype, source, stored, amax, group = sample
        scheme = self._schemes[name]
        weight = stored.weight._replace(scheme=scheme)
        given = WeightData(weight, codes, *map(np.empty_like, stored.arrays[1:]))
        keep = name in self.keeping and can_keep_codes(source.weight, scheme, group)
        quantize(source, given, dtype, backend, amax, keep)
        return given

    def test(
        self, backend: Backend, sample: Sample, codes: Bits
    ) -> tuple[frozenset[str], WeightData]:
        """Return the recipes that reproduce the sample, and the likeliest one's output."""
        fitting, stored = self.names, sample.stored
        for names in reversed(self._classes(stored)):  # so that `codes` ends with the likeliest's
            given = self._apply(names[0], backend, sample, codes)
            if all(map(same_bytes, given.arrays, stored.arrays)):
                given = stored
            else:
                fitting = fitting.difference(names)
        return fitting, given

    def misses(self, sample: Sample) -> Counter[str]:
        """Count the codes and scales that each recipe gets wrong."""
        misses, codes = Counter[str](), np.empty_like(sample.stored.values)
        for names in self._classes(sample.stored):
            given = self._apply(names[0], open_cpu(), sample, codes).arrays
            wrong = sum(map(np.count_nonzero, map(np.not_equal, given, sample.stored.arrays)))
            misses.update(dict.fromkeys(names, int(wrong)))
        return misses


class Fit(NamedTuple):
    """Weights of one scheme, and the recipes that reproduce them all. There may be none."""

    scheme: Scheme
    recipes: list[Recipe]
    weights: list[str]


Reproduced = tuple[Pair, frozenset[str]]  # a pair, and the recipes that were seen to reproduce it


def has_recipe(pair: Pair) -> bool:
    """Return whether some recipe should make B's weight from A's."""
    return bool(pair.a and pair.b.scheme and kernel_dtype(pair.a) is not None and pair.size)


class Search:
    def __init__(self, files: Files, pairing: Pairing, pinned: str | None = None) -> None:
        self._files, self.pinned = files, pinned
        self._scales = sample_scales(files, pairing.a) if pairing.a.quantized else None
        # Codes that were kept fit nearly every recipe, so the manifest's are tried alone first.
        recorded = (pairing.b.listing.recorded or {}) if pairing.a.quantized else {}
        self._recorded = {*str(recorded.get("recipe")).split("+"), *recorded.get("recipes", ())}
        self.groups = _scale_groups(pairing.all_pairs)
        self.possible: dict[Scheme, Candidates] = {}  # has no recipes if no kernel writes it
        self.chosen: dict[Scheme, Candidates] = {}
        self.nearest: dict[Scheme, Recipe] = {}  # the likeliest of the first that were chosen
        self._tried = defaultdict[Scheme, set[str]](set)

    def group_of(self, name: str) -> ScaleGroup:
        """Return the source weights that share a scale with this one, if it shares any."""
        members = (
            (weight_of(source), kernel_dtype(source)) for source in self.groups.get(name, ())
        )
        return tuple((weight, dtype) for weight, dtype in members if dtype is not None)

    def choose(self, pairs: Iterable[Pair]) -> list[Reproduced]:
        """Choose new candidates for these pairs by a sample of each scheme, which is returned."""
        by_scheme, outcomes = defaultdict[Scheme, list[Pair]](list), list[Reproduced]()
        for pair in filter(has_recipe, pairs):
            assert pair.b.scheme
            by_scheme[pair.b.scheme].append(pair)
        for scheme, members in by_scheme.items():
            if scheme not in self.possible:
                self.possible[scheme] = Candidates(self._recipes(scheme), scheme, self._scales)
            possible, picked = self.possible[scheme], sampled(members, _TENSORS, 0)
            fitting = [frozenset[str]()] * len(picked)
            if untried := possible.names - self._tried[scheme]:
                with ThreadPoolExecutor(_TENSORS) as pool:
                    samples = list(pool.map(self._sample, picked))
                names, fitting = self._best(possible.among(untried), samples)
                self.chosen[scheme] = possible.among(names)
                self.nearest.setdefault(scheme, self.chosen[scheme].recipes[0])
                self._tried[scheme] |= names
            outcomes += zip(picked, fitting, strict=True)
        return outcomes

    def _recipes(self, scheme: Scheme) -> list[Recipe]:
        if not scheme.block.has_kernel or scheme.scale_dtype == "F16":
            return []
        dtype = SCALE_DTYPES[scheme.scale_dtype]
        if not self.pinned:
            return list(all_recipes(dtype, scheme))
        if dtype not in choose_recipe(self.pinned, scheme, None)[0].arithmetic.exact_dtypes:
            return []
        return [choose_recipe(self.pinned, scheme, dtype)[0]]

    def _best(
        self, candidates: Candidates, samples: Sequence[Sample]
    ) -> tuple[frozenset[str], list[frozenset[str]]]:
        """Return the recipes that reproduce the most samples, and those that reproduce each."""
        for names in candidates.names & self._recorded, candidates.names:
            for sample in samples:
                if names:
                    codes = np.empty_like(sample.stored.values)
                    names, _ = candidates.among(names).test(open_cpu(), sample, codes)
            if names:
                return names, [names] * len(samples)
        misses = list(map(candidates.misses, samples))
        fitting = [candidates.names.difference(+wrong) for wrong in misses]
        scores = {
            name: (sum(name not in names for names in fitting), sum(m[name] for m in misses))
            for name in (recipe.name for recipe in candidates.recipes)
        }
        nearest = min(scores, key=scores.__getitem__)
        # Those that reproduce the same samples may differ in others, so all of them are kept.
        reproduced = [names for names in fitting if nearest in names] or [frozenset([nearest])]
        equal = {name for name, score in scores.items() if score[0] == scores[nearest][0]}
        return frozenset.intersection(*reproduced) & equal, fitting

    def fits(self, outcomes: Iterable[Reproduced]) -> list[Fit]:
        """Join the weights of each scheme into as few groups as can share their recipes."""
        alike = defaultdict[tuple[Scheme, frozenset[str]], list[str]](list)
        for pair, names in outcomes:
            assert pair.b.scheme
            alike[pair.b.scheme, names].append(pair.name)
        fits: list[Fit] = []
        for (scheme, names), weights in alike.items():
            for at, fit in enumerate(fits):
                shared = [recipe for recipe in fit.recipes if recipe.name in names]
                if shared and fit.scheme == scheme:
                    fits[at] = Fit(scheme, shared, fit.weights + weights)
                    break
            else:
                recipes = [r for r in self.possible[scheme].recipes if r.name in names]
                fits.append(Fit(scheme, recipes, weights))
        return fits

    def _sample(self, pair: Pair) -> Sample:
        assert pair.a and pair.b.scheme  # noqa: PT018
        source, scheme, dtype = weight_of(pair.a), pair.b.scheme, kernel_dtype(pair.a)
        assert dtype is not None
        (rows, cols), unit = source.values.shape, scheme.block.unit.rows
        width = cols if scheme.block.cols == WHOLE else min(cols, 4096)
        height = max(_WEIGHTS // (unit * width), 1) * unit
        start = random.Random(pair.name).randrange(0, rows, height)
        tile, amax = Tile(start, 0, min(height, rows - start), width), None
        group = self.group_of(pair.name)
        if group or scheme.block == TENSOR:
            keep = scheme.has_global_scale and can_keep_codes(source, scheme, group)
            amax = max(self._peak(*member, keep) for member in group or [(source, dtype)])
        stored = read_weight(self._files, weight_of(pair.b).tile(*tile))
        return Sample(dtype, self._read(source.tile(*tile), dtype), stored, amax, group)

    def _peak(self, weight: Weight, dtype: Dtype, keep: bool) -> float:
        (rows, cols), cpu = weight.values.shape, open_cpu()
        step = max(_WEIGHTS_AT_ONCE // cols, 1)
        bands = (weight.tile(row, 0, min(step, rows - row), cols) for row in range(0, rows, step))
        return max(peak_of(self._read(band, dtype), dtype, cpu, None, keep) for band in bands)

    def _read(self, weight: Weight, dtype: Dtype) -> WeightData:
        data = read_weight(self._files, weight)
        if data.values.itemsize <= dtype.bits.itemsize:
            return data
        round_to_bf16(data.values, rounded := np.empty(data.values.shape, dtype.bits))
        return data._replace(values=rounded)


def _scale_groups(pairs: Iterable[Pair]) -> dict[str, tuple[Stored, ...]]:
    """Return the source weights that share a scale, under the name of each."""
    sources = {
        name: a for name, a, b, _ in pairs if a and b.scheme and (b.global_scale or b.scheme.shared)
    }
    groups = dict[str, tuple[Stored, ...]]()
    for names in scale_groups(sources):
        groups |= dict.fromkeys(names, tuple(sources[name] for name in names))
    return groups
