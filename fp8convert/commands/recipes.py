"""`recipes`: each recipe's arithmetic, and the evidence that it matches its tool."""

from dataclasses import dataclass

from fp8convert.quant.recipes import ALL_RECIPES


@dataclass(frozen=True, kw_only=True)
class RecipeInfo:
    name: str
    tool: str  # the tool whose bytes it reproduces
    formula: str
    floor: float | None  # a block's amax is raised to at least this
    zero_scale: float | None  # the scale of a block of zeros, where no floor gives it one
    scale_dtype: str
    evidence: str  # checked, read, unconfirmed or own


@dataclass(frozen=True, kw_only=True)
class RecipesResult:
    recipes: tuple[RecipeInfo, ...]


def recipes() -> RecipesResult:
    """List the recipes."""
    rows = (
        RecipeInfo(
            name=recipe.name,
            tool=recipe.tool,
            formula=recipe.arithmetic.formula,
            floor=recipe.arithmetic.floor or None,
            zero_scale=recipe.arithmetic.zero_scale or None,
            scale_dtype=str(recipe.arithmetic.scale_dtype),
            evidence=recipe.evidence,
        )
        for recipe in ALL_RECIPES.values()
    )
    return RecipesResult(recipes=tuple(rows))
