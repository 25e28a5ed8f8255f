"""Give a group of weights, whose scheme is settled, its recipe and the dtype of its scales."""

from dataclasses import replace
from typing import NamedTuple

from fp8convert.formats.config import STATIC
from fp8convert.formats.encoding import Encoding
from fp8convert.planning.request import Choice
from fp8convert.planning.settings import WeightGroup
from fp8convert.planning.templates import assumed_recipe
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE, Recipe, recipe_named
from fp8convert.quant.schemes import SCALE_DTYPES, Scheme, choose_recipe, parse_scheme


class General(NamedTuple):
    """What holds for a group that does not say otherwise, as far as its scheme allows."""

    recipe: str
    scale_dtype: ScaleDtype | None
    static: bool
    preferred_dtype: ScaleDtype | None = None  # a reference's, taken if it holds the scales exactly


def group_for(choice: Choice, scheme: Scheme, why: str | None, general: General) -> WeightGroup:
    """What the choice itself says must fit the scheme, or this raises."""
    if not scheme.block.has_kernel:
        parse_scheme(str(scheme))  # which raises, with the sizes that the kernels take
    name, dtype = choice.recipe or general.recipe, choice.scale_dtype
    arithmetic = recipe_named(name, scheme.name).arithmetic
    if not scheme.fixed_scales:
        fits = general.preferred_dtype in arithmetic.exact_dtypes
        dtype = dtype or general.scale_dtype or (general.preferred_dtype if fits else None)
    elif not (choice.recipe or scheme.element.packed or arithmetic.has_powers_of_two):
        name = DEFAULT_RECIPE
    recipe, scheme = choose_recipe(name, scheme, dtype)
    return WeightGroup(
        choice=choice,
        recipe=recipe,
        scheme=scheme,
        why=why,
        calibrated=choice.activations == STATIC if choice.activations else general.static,
        encoding=Encoding(scheme),
    )


def as_stored(choice: Choice, recipe_name: str, static: bool) -> WeightGroup:
    """Return a reference's group with its own names and dtypes. fp16 scales become fp32."""
    assert choice.encoding
    theirs = choice.encoding.scheme
    recipe = recipe_for(theirs, recipe_name)
    dtype = "F32" if theirs.scale_dtype == "F16" else theirs.scale_dtype
    scheme = replace(theirs, recipe=recipe.arithmetic, scale_dtype=dtype)
    return WeightGroup(
        choice=choice,
        recipe=recipe,
        scheme=scheme,
        why="as in the reference",
        calibrated=static and bool(choice.encoding.input_scale),
        encoding=choice.encoding._replace(scheme=scheme),
    )


def recipe_for(scheme: Scheme, name: str) -> Recipe:
    """Return the named recipe or, if a stored scheme cannot hold its scales, one that fits."""
    dtype = SCALE_DTYPES[scheme.scale_dtype]
    if dtype not in recipe_named(name, scheme.name).arithmetic.exact_dtypes:
        name = assumed_recipe(dtype, dtype is ScaleDtype.E8M0)
    return choose_recipe(name, scheme.plain, dtype)[0]
