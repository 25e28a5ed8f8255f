"""The recipes that could have made a scheme's weights, and how to try them on a tile."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from fp8convert.model.weights import WeightData
from fp8convert.quant.arithmetic import Arithmetic, CodeRule, Rounding, ScaleRule
from fp8convert.quant.cpu import same_bytes
from fp8convert.quant.dtypes import Dtype, Floats, ScaleDtype
from fp8convert.quant.recipes import RECIPES, Recipe, fp4_recipes, recipe_named, recipe_of
from fp8convert.quant.schemes import Scheme
from fp8convert.stream.buffers import Workspace
from fp8convert.stream.recode import quantize

_FLOORS = ({"floor": floor} for floor in (1e-4, 1e-6, 1e-8, 1e-10, 1e-12))
_LOWER_ENDS: tuple[dict[str, Any], ...] = (*_FLOORS, {"zero_scale": 1.0}, {"zero_scale": 2.0**-7})
_ABOVE_FLOORS = 2.0**-21  # no floor above gives a scale as large as this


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

    def test(
        self,
        work: Workspace,
        source: WeightData,
        dtype: Dtype,
        stored: WeightData,
        amax: float | None,
        may_keep_codes: bool,
    ) -> tuple[dict[str, int], WeightData]:
        """Count the codes and scales that each recipe gets wrong, and leave out those with none.

        Also return `stored` if any recipe gives it, and otherwise what the likeliest one gives.
        """
        misses, arrays = dict[str, int](), [work.array(stored.weight.values)]
        arrays += map(np.empty_like, stored.arrays[1:])
        for names in reversed(self._classes(stored)):
            given = WeightData(stored.weight._replace(scheme=self._schemes[names[0]]), *arrays)
            keep = may_keep_codes and names[0] in self.keeping
            quantize(source, given, dtype, work.backend, amax, keep)
            if not all(map(same_bytes, arrays, stored.arrays)):
                wrong = sum(map(np.count_nonzero, map(np.not_equal, arrays, stored.arrays)))
                misses |= dict.fromkeys(names, int(wrong))
        return misses, stored if len(misses) < len(self.recipes) else given
