"""From a name or a list of parts, as users write them, to a recipe, and back."""

from contextlib import suppress
from dataclasses import replace

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.arithmetic import Arithmetic, CodeRule, Rounding, ScaleDtype, ScaleRule
from fp8convert.quant.blocks import MX, Block
from fp8convert.quant.recipes import DEFAULT_RECIPE, RECIPES, Evidence, Recipe


def recipe_named(name: str, block: Block | None = None) -> Recipe:
    """A tool with other arithmetic for MXFP8 has a row for it, which that block selects."""
    if "=" in str(name):
        return recipe_of(_parse_parts(name))
    if name not in RECIPES:
        from difflib import get_close_matches

        nearest = get_close_matches(str(name), RECIPES, n=1)
        hint = f"The nearest is {nearest[0]}. " if nearest else ""
        raise Fp8ConvertError(
            f"There is no recipe '{name}'. {hint}`fp8convert recipes` lists them all."
        )
    return RECIPES.get(f"{name}-mx" if block == MX else name, RECIPES[name])


def recipe_of(arithmetic: Arithmetic) -> Recipe:
    """A combination of parts, under a name that `recipe_named` takes."""
    parts = {
        "scale": arithmetic.scale_rule.name.lower(),
        "code": arithmetic.code_rule.name.lower(),
        "round": arithmetic.rounding and arithmetic.rounding.name.lower(),
        "floor": arithmetic.floor,
        "zero": arithmetic.zero_scale,
    }
    name = ",".join(f"{key}={value}" for key, value in parts.items() if value)
    return Recipe(name, "", Evidence.OWN, arithmetic)


def _parse_parts(text: str) -> Arithmetic:
    with suppress(KeyError, ValueError):
        parts = dict(part.split("=") for part in text.upper().replace(" ", "").split(","))
        zero = float(parts.pop("ZERO", 0))
        arithmetic = Arithmetic(
            ScaleRule[parts.pop("SCALE")],
            CodeRule[parts.pop("CODE", "DIVIDE")],
            Rounding[parts.pop("ROUND", "NEVER")],
            floor=float(parts.pop("FLOOR", 0 if zero else 1e-4)),
            zero_scale=zero,
        )
        if not parts and arithmetic.is_sound:
            return (
                replace(arithmetic, scale_dtype=ScaleDtype.BF16)
                if arithmetic.rounding
                else arithmetic
            )
    raise Fp8ConvertError(
        f"'{text}' is not a sound recipe. Write it like scale=product,code=reciprocal,floor=1e-4; "
        "docs/recipes.md has the parts and their limits."
    )


def parse_scale_dtype(name: str) -> ScaleDtype:
    if str(name).upper() not in ScaleDtype.__members__:
        raise Fp8ConvertError(f"'{name}' is not a scale dtype. Give fp32, bf16 or e8m0.")
    return ScaleDtype[name.upper()]


def choose_recipe(
    name: str, block: Block | None, dtype: ScaleDtype | None
) -> tuple[Recipe, Block | None]:
    """The recipe with its scales in `dtype`, which must hold their values, and its block."""
    recipe = recipe_named(name, block)
    block = block or (MX if recipe.name.endswith("-mx") else None)
    arithmetic, exact = recipe.arithmetic, recipe.arithmetic.exact_dtypes
    mx = block == MX
    if mx and not (arithmetic.has_powers_of_two and dtype in (None, ScaleDtype.E8M0)):
        raise Fp8ConvertError(
            f"MXFP8 has e8m0 scales, which are powers of two. Choose a recipe such as "
            f"{DEFAULT_RECIPE} or torchao-mx, and no other scale dtype."
        )
    dtype = ScaleDtype.E8M0 if mx else dtype or arithmetic.scale_dtype
    if dtype not in exact:
        other = "float-bf16 or qwen" if dtype is ScaleDtype.BF16 else DEFAULT_RECIPE
        raise Fp8ConvertError(
            f"Storing the scales of recipe {recipe.name} as {dtype} would change their values. "
            f"Store them as {' or '.join(map(str, exact))}, or choose a recipe such as {other}."
        )
    return replace(recipe, arithmetic=replace(arithmetic, scale_dtype=dtype)), block
