"""Find the recipes that made a quantized checkpoint from its source.

Every recipe is tried on a sample, and the best for each scheme are then tried on every weight.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fp8convert.compare.candidates import Candidates, all_recipes
from fp8convert.compare.pairs import Pair, kernel_dtype, sampled
from fp8convert.compare.passes import Comparison
from fp8convert.compare.tallies import Tally
from fp8convert.formats.checkpoint import sample_scales
from fp8convert.messages import Progress
from fp8convert.model.names import precision_group
from fp8convert.planning.templates import RECIPES_KEY
from fp8convert.quant.recipes import Recipe
from fp8convert.quant.schemes import SCALE_DTYPES, Scheme, choose_recipe

_TENSORS = 8  # in the sample of each scheme
_WEIGHTS = 1 << 18  # sampled from each tensor, or one row of blocks if that has more


class Fit(NamedTuple):
    """Weights of one scheme, and the recipes that reproduce them all. There may be none."""

    scheme: Scheme
    recipes: list[Recipe]
    weights: list[str]


class Search:
    def __init__(self, comparison: Comparison, pinned: str | None = None) -> None:
        self._comparison, self.pinned = comparison, pinned
        source, converted = comparison.pairing.a, comparison.pairing.b
        self._scales = sample_scales(comparison.files, source) if source.quantized else None
        # Codes that were kept fit nearly every recipe, so then the manifest's are preferred.
        recorded = (converted.listing.recorded or {}) if source.quantized else {}
        self._recorded = {*str(recorded.get("recipe")).split("+"), *recorded.get(RECIPES_KEY, ())}
        self.possible: dict[Scheme, Candidates] = {}
        self.nearest: dict[Scheme, Recipe] = {}  # it lacks the schemes that no recipe writes
        self._chosen: dict[Scheme, Candidates] = {}
        self._tried = defaultdict[Scheme, set[str]](set)

    def run(self, pairs: Sequence[Pair]) -> tuple[list[Tally], list[Fit]]:
        """Compare B with what recipes make of A. Return the tallies, and which recipes gave what.

        In a mix, the modules that one round's recipes did not give get a round of their own.
        """
        self.sample(pairs)
        comparison = replace(self._comparison, candidates=self._chosen)
        tallies, left = comparison.run(pairs), [at for at, p in enumerate(pairs) if _has_recipe(p)]
        while 0 < len(failed := [at for at in left if not tallies[at].recipes]) < len(left):
            left = failed
            promising = {fit.scheme for fit in self.sample(pairs[at] for at in left) if fit.recipes}
            # Similar recipes agree on some weights, so all of a module are tried again.
            units = {
                precision_group(pairs[at].name) for at in left if pairs[at].b.scheme in promising
            }
            again = [at for at, pair in enumerate(pairs) if precision_group(pair.name) in units]
            for at, tally in zip(again, comparison.run([pairs[at] for at in again]), strict=True):
                if tallies[at].recipes:
                    tallies[at].recipes |= tally.recipes
                elif tally.recipes or tally.codes_differing < tallies[at].codes_differing:
                    tallies[at] = tally
        return tallies, self._fits(pairs, tallies)

    def sample(self, pairs: Iterable[Pair]) -> list[Fit]:
        """Choose new candidates by a sample of these pairs, and return what fits that sample."""
        by_scheme = defaultdict[Scheme | None, list[Pair]](list)
        for pair in filter(_has_recipe, pairs):
            by_scheme[pair.b.scheme].append(pair)
        fits = []
        for scheme in filter(None, by_scheme):
            if scheme not in self.possible:
                self.possible[scheme] = Candidates(self._recipes(scheme), scheme, self._scales)
            untried = self.possible[scheme].among(self.possible[scheme].names - self._tried[scheme])
            picked = [pair.band(0, _WEIGHTS) for pair in sampled(by_scheme[scheme], _TENSORS, 0)]
            tallies = [Tally()] * len(picked)
            if untried.recipes:
                trial = replace(
                    self._comparison, candidates={scheme: untried}, report=Progress(False)
                )
                tallies = trial.run(picked)
                self._chosen[scheme] = chosen = untried.among(self._best(untried, tallies))
                self.nearest.setdefault(scheme, chosen.recipes[0])
                self._tried[scheme] |= chosen.names
            fits += self._fits(picked, tallies)
        return fits

    def _recipes(self, scheme: Scheme) -> list[Recipe]:
        if not scheme.block.has_kernel or scheme.scale_dtype == "F16":
            return []
        dtype = SCALE_DTYPES[scheme.scale_dtype]
        if not self.pinned:
            return list(all_recipes(dtype, scheme))
        if dtype not in choose_recipe(self.pinned, scheme, None)[0].arithmetic.exact_dtypes:
            return []
        return [choose_recipe(self.pinned, scheme, dtype)[0]]

    def _best(self, candidates: Candidates, tallies: Sequence[Tally]) -> frozenset[str]:
        """Return the recipes that reproduce the most samples or, if none does, the least wrong."""
        hits, misses = Counter[str](), Counter[str]()
        for tally in tallies:
            hits.update(tally.recipes)
            misses.update(tally.misses)
        best = min(candidates.recipes, key=lambda r: (-hits[r.name], misses[r.name])).name
        fitting = [tally.recipes for tally in tallies if best in tally.recipes]
        names = frozenset.intersection(*fitting) if fitting else frozenset([best])
        return names & self._recorded or names

    def _fits(self, pairs: Sequence[Pair], tallies: Sequence[Tally]) -> list[Fit]:
        """Join the weights of each scheme into as few groups as can share their recipes."""
        units = defaultdict[tuple[Scheme, str], list[tuple[str, frozenset[str]]]](list)
        for pair, tally in zip(pairs, tallies, strict=True):
            if pair.b.scheme and _has_recipe(pair):
                units[pair.b.scheme, precision_group(pair.name)].append((pair.name, tally.recipes))
        alike = defaultdict[tuple[Scheme, frozenset[str]], list[str]](list)
        for (scheme, _), members in units.items():
            common = frozenset.intersection(*(names for _, names in members))
            for name, names in members:
                alike[scheme, common or names].append(name)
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


def _has_recipe(pair: Pair) -> bool:
    """Return whether some recipe should make B's weight from A's."""
    filled = all(pair.b.tensor.shape)
    return bool(pair.a and pair.b.scheme and filled and kernel_dtype(pair.a) is not None)
