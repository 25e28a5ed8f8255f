"""From a group's settled scheme to how it is stored: its scales, its names, its experts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fp8convert.engines.engines import encoding_for, sole_reader
from fp8convert.formats.config import STATIC
from fp8convert.formats.encoding import Encoding
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.planning.request import Choice
from fp8convert.planning.settings import Settings, WeightGroup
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


def with_encodings(settings: Settings, sized: Mapping[WeightGroup, Scheme]) -> Settings:
    """Give each group its final block, and the names that the format and the engine have for it."""

    def encoded(group: WeightGroup) -> WeightGroup:
        if settings.in_full and group.choice.encoding:
            return group
        scheme, format = sized.get(group, group.scheme), settings.format.name
        encoding = encoding_for(format, scheme, settings.reader.engine, group.has_input_scales)
        return replace(group, scheme=scheme, encoding=encoding)

    return _with_groups(settings, encoded)


def with_layouts(settings: Settings) -> Settings:
    """Fused experts are written as the family's rules say, or as a checkpoint has them."""
    experts, engine, format = settings.rules.experts, settings.reader.engine_name, settings.format
    model, source = settings.reference, settings.source
    if not model and source and (config := source.quant_config):
        is_same = (config.format, config.scheme.name) == (format.name, settings.rest.scheme.name)
        model = source if is_same else None
    is_released = _follows_static_stacks(settings)
    shown = model.experts_layout if model and (is_released or not engine) else None
    if experts and experts.interleaved and format.name == GPT_OSS:
        shown = "out_in"
    # Engines load fused experts only in two schemes, unless a release shows otherwise.
    fuses_any = settings.in_full or format.name == GPT_OSS or is_released

    def laid_out(group: WeightGroup) -> WeightGroup:
        name = group.scheme.name
        usual = experts.layout(engine, format.name, name) if experts else "keep"
        return replace(
            group, layout=shown or usual, fuses=fuses_any or name in ("block", "channel")
        )

    return _with_groups(settings, laid_out)


def _follows_static_stacks(settings: Settings) -> bool:
    """Return whether the reference has fused experts with input scales, as the output can."""
    like, scheme = settings.reference, settings.rest.scheme.plain
    if not (settings.static_inputs and like and like.quant_config):
        return False
    same = (like.quant_config.format, like.scheme.plain) == (settings.format.name, scheme)
    same &= settings.reader.engine in (None, sole_reader(like))
    return same and any(name in like.fused for name in like.static_fp8)


def _with_groups(settings: Settings, change: Callable[[WeightGroup], WeightGroup]) -> Settings:
    changed = {group: change(group) for group in settings.groups}
    return replace(
        settings,
        named=tuple(changed[group] for group in settings.named),
        experts=changed[settings.experts] if settings.experts else None,
        rest=changed[settings.rest],
        used=tuple(changed[group] for group in settings.used),
    )
