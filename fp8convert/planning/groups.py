"""The part of `resolve` that gives each group of weights its scheme and its recipe.

What the user said wins, and the reference, or else a quantized source, fills in the rest.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import has_static_form
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.messages import Note
from fp8convert.planning.like import reference_notes
from fp8convert.planning.request import BF16, Choice, Request, Template
from fp8convert.planning.settings import Settings, WeightGroup
from fp8convert.planning.storing import General, as_stored, group_for
from fp8convert.planning.templates import Templates
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE, check_recipe_is_used, names_in_recipe
from fp8convert.quant.schemes import BLOCK_FP8, SCALE_DTYPES, SCHEMES, Scheme, are_powers_of_two

_AS_ASKED = "as asked"


class Grouping:
    def __init__(self, request: Request, asked: Template, templates: Templates) -> None:
        """`asked` is the request, filled in by the rules file and a served config."""
        self._request, self._asked = request, asked
        self._reference, self._source = templates.reference, templates.source
        self._followed = self._reference or self._source
        self.said = [group for group in asked.groups if group.scheme != BF16]
        self.keeps_rest = asked.rest.scheme == BF16
        if self.keeps_rest and not (asked.experts or self.said):
            raise Fp8ConvertError("--scheme bf16 quantizes nothing. Add --experts, or drop it.")

    @cached_property
    def activations(self) -> str | None:
        said = self._asked.rest.activations
        if not (self._reference and self._reference.model.static_fp8):
            return None if said == DYNAMIC else said
        names = (
            choice and choice.scheme_name for choice in (self._asked.rest, self._asked.experts)
        )
        schemes = [SCHEMES[name] for name in names if name and name != BF16]
        can_be_static = all(map(has_static_form, schemes)) or not self.names_scheme
        return said or (STATIC if can_be_static else None)

    @property
    def names_scheme(self) -> bool:
        return self._asked.rest.names_scheme or self._asked.experts is not None

    @cached_property
    def _needs_tensor_scheme(self) -> bool:
        """Whether nobody chose the scheme, and the usual one has no static activations."""
        rest, followed = self._asked.rest, self._followed
        if rest.activations != STATIC or rest.names_scheme:
            return False
        if rest.scheme_name and not self._asked.experts:
            return False
        if not followed:
            return True
        schemes = followed.model.all_schemes if followed.is_mix else [followed.model.scheme]
        is_static = self._reference and self._reference.has_static_inputs
        return not (is_static or any(map(has_static_form, schemes)))

    @property
    def scheme(self) -> Scheme:
        return self._rest_scheme[0]

    @cached_property
    def _rest_scheme(self) -> tuple[Scheme, str | None]:
        """The scheme of the weights that nothing singles out, and who chose it and its block."""
        rest, experts = self._asked.rest, self._asked.experts
        said = (experts or self.said[0]) if self.keeps_rest else rest
        if said.exact_scheme:
            return said.exact_scheme, _AS_ASKED
        if self._needs_tensor_scheme:
            return SCHEMES["tensor"], None
        if self._reference and not rest.scheme:
            return self._reference.model.scheme.plain, self._as_followed
        implied = None if rest.scheme else rest.scheme_name
        if self._source and not self._reference:
            theirs = self._source.model.scheme.plain
            fits = theirs.block.has_kernel and (theirs.is_block or not rest.scheme)
            if fits and implied in (None, self.experts and self.experts.scheme):
                return theirs, self._as_followed
        return SCHEMES[implied] if implied and not self.experts else BLOCK_FP8, None

    @property
    def _as_followed(self) -> str:
        return "as in the reference" if self._reference else "as in the source"

    @property
    def _follows_schemes(self) -> bool:
        return not (self._asked.rest.scheme or self._needs_tensor_scheme)

    @cached_property
    def experts(self) -> Choice | None:
        if self._asked.experts or not (self._followed and self._follows_schemes):
            return self._asked.experts
        # --block is for all of a source that has one scheme.
        is_resized = self._asked.rest.block and not self._followed.model.experts_scheme
        return None if is_resized and not self._reference else self._followed.experts

    @cached_property
    def recipe(self) -> str:
        """The recipe of each group that has none of its own."""
        if self._asked.rest.recipe or not self._followed:
            return self._asked.rest.recipe or DEFAULT_RECIPE
        model, is_fixed = self._followed.model, self.scheme.fixed_scales
        if self._reference:
            is_unfit = is_fixed and not (model.has_fp4 or self._reference.is_mix)
            is_assumed = not self._reference.found_by
            return DEFAULT_RECIPE if is_unfit and is_assumed else str(self._reference.rest.recipe)
        said = self._asked.rest
        needs_powers = said.scale_dtype is ScaleDtype.E8M0 or (is_fixed and said.names_scheme)
        has_powers = are_powers_of_two(self._followed.scales).all()
        # With no other option, --requantize converts to the default recipe.
        stays_float = self._asks_for_change and not (needs_powers or has_powers)
        return (
            _float_recipe(said.scale_dtype or self._followed.rest.scale_dtype)
            if stays_float
            else DEFAULT_RECIPE
        )

    @property
    def _asks_for_change(self) -> bool:
        asked, request = self._asked, self._request
        of_weights = self.names_scheme, asked.groups, asked.rest.scale_dtype, self.activations
        of_output = asked.format, asked.engine, request.keep, request.quantize, request.kv_cache
        return any((*of_weights, *of_output))

    def _rest_and_experts(
        self, scheme: Scheme, experts: Choice | None
    ) -> tuple[WeightGroup, WeightGroup | None]:
        said, why = self._asked.rest, self._rest_scheme[1]
        general = General(self.recipe, said.scale_dtype, self.activations == STATIC)
        is_exact = not (self._followed and self._followed.is_mix) or said.names_scheme
        choice = Choice(scale_dtype=said.scale_dtype)
        if is_exact and not (self.keeps_rest and self.said):
            choice = replace(choice, recipe=self.recipe)
        elif not has_static_form(scheme):  # the static scales are for the other groups
            choice = replace(choice, activations=DYNAMIC)
        is_e4m3 = self._reference and not self._reference.model.scheme.element.packed
        their_dtype = self._reference.rest.scale_dtype if self._reference and is_e4m3 else None
        rest = group_for(choice, scheme, why, general._replace(preferred_dtype=their_dtype))
        if not experts:
            return rest, None
        dtype = None if scheme.fixed_scales else rest.recipe.arithmetic.scale_dtype
        general = general._replace(scale_dtype=dtype)
        return rest, group_for(experts, *self._scheme_of(experts, rest), general)

    def _scheme_of(self, choice: Choice, rest: WeightGroup) -> tuple[Scheme, str | None]:
        """A group's blocks are its own, else those of --block, a checkpoint, or the rest."""
        scheme, asked = choice.exact_scheme, self._request.rest.block or self._asked.rest.block
        if not scheme and asked and asked.is_block:
            return asked, _AS_ASKED
        if not scheme:
            return (rest.scheme.plain, rest.why) if rest.scheme.is_block else (BLOCK_FP8, None)
        if choice in (*self._asked.groups, self._asked.experts):
            return scheme, _AS_ASKED
        if scheme.is_block and asked and asked.is_block:
            return asked, _AS_ASKED
        return scheme, self._as_followed

    def _asked_groups(self, rest: WeightGroup) -> list[WeightGroup]:
        """A group takes from the flags what it leaves open, but nothing from the last group."""
        flags = self._request.rest
        recipe = flags.recipe or (DEFAULT_RECIPE if self._asked.rest.recipe else self.recipe)
        general = General(recipe, flags.scale_dtype, flags.activations == STATIC)
        return [group_for(group, *self._scheme_of(group, rest), general) for group in self.said]

    def _followed_groups(self, rest: WeightGroup) -> Iterator[WeightGroup]:
        """Keep the groups of a mix, as far as no option covers them."""
        followed, block = self._followed, self._asked.rest.block
        if not (followed and followed.is_mix and self._follows_schemes):
            return
        resizes = block and block.is_block and any(s.is_block for s in followed.model.all_schemes)
        for choice in followed.groups:
            if self._asked.experts if choice.routed else block and not resizes:
                continue
            scheme, why = self._scheme_of(choice, rest)
            dtype = choice.scale_dtype if self._reference or self._asks_for_change else None
            was_static = choice.activations == STATIC or not followed.has_static_inputs
            static = self.activations == STATIC and was_static and has_static_form(scheme)
            general = General(self.recipe, self._asked.rest.scale_dtype, static, dtype)
            recipe = self._recorded_recipe(choice) if self._reference else self._kept_recipe(choice)
            open_choice = replace(choice, recipe=recipe, scale_dtype=None, activations=None)
            yield group_for(open_choice, scheme, why, general)

    def _kept_recipe(self, choice: Choice) -> str | None:
        """The recipe under which a group of the source keeps its kind of scales, if it is to."""
        said = self._asked.rest
        if said.recipe or said.scale_dtype or not self._asks_for_change:
            return None
        is_float = self.recipe != DEFAULT_RECIPE and choice.block and not choice.block.fixed_scales
        return choice.recipe or (_float_recipe(choice.scale_dtype) if is_float else None)

    def _recorded_recipe(self, choice: Choice) -> str | None:
        """The recipe that a reference's manifest gives a group, unless --recipe leaves it out."""
        said = self._asked.rest.recipe
        return choice.recipe if not said or choice.recipe in names_in_recipe(said) else None

    @cached_property
    def in_full(self) -> bool:
        """Whether each weight gets the reference's scheme and names: no option asks for others."""
        reference, asked = self._reference, self._asked
        if not reference or reference.is_plain or self.said:
            return False
        if asked.format not in (None, reference.format):
            return False
        if reference.is_mix and (self.names_scheme or asked.rest.scale_dtype):
            return False
        rest, experts = self._rest_and_experts(self.scheme, self.experts)
        asked_for = rest.scheme.plain, experts and experts.scheme.plain
        theirs = reference.model.scheme.plain, reference.experts and reference.experts.block
        dtypes = {SCALE_DTYPES[s.scale_dtype] for s in (rest.scheme, reference.model.scheme)}
        same_inputs = reference.has_inputs_like(static=self.activations == STATIC)
        return asked_for == theirs and len(dtypes) == 1 and same_inputs

    def _groups_of_checkpoint(self, rest: WeightGroup) -> Iterator[WeightGroup]:
        if not (self.in_full and self._reference):
            yield from self._followed_groups(rest)
            return
        for choice in *self._reference.tables, *self._reference.groups:
            recipe = self._recorded_recipe(choice) or self.recipe
            yield as_stored(choice, recipe, self.activations == STATIC)

    def groups(
        self, scheme: Scheme, experts: Choice | None
    ) -> tuple[WeightGroup, WeightGroup | None, list[WeightGroup]]:
        """Return the groups of the rest, of the experts, and all others."""
        rest, routed = self._rest_and_experts(scheme, experts)
        named = [*self._asked_groups(rest), *self._groups_of_checkpoint(rest)]
        takers = [group for group in named if not (group.choice.patterns and group.choice.recipe)]
        schemes = dict.fromkeys(group.scheme.name for group in (rest, routed, *takers) if group)
        check_recipe_is_used(self._asked.rest.recipe or DEFAULT_RECIPE, schemes)
        size = self._request.rest.block
        if size and size.name not in {
            group.scheme.name for group in (rest, routed, *named) if group
        }:
            raise Fp8ConvertError(f"No group of the rules has blocks for --block {size}. Drop it.")
        return rest, routed, named

    def keeps_codes(self, *groups: WeightGroup | None) -> bool:
        """A mix has scales of several kinds, so there each block is judged alone."""
        if not (source := self._source):
            return False
        fp8 = (group.scheme for group in groups if group and not group.scheme.element.packed)
        return source.is_mix or all(scheme.can_store(source.scales).all() for scheme in fp8)

    def notes(self, settings: Settings) -> Iterator[Note]:
        if self._needs_tensor_scheme:
            yield Note("The scheme is tensor, since blocks have no static activations.")
        said, source = self._asked.rest.recipe, self._source
        if self._reference:
            yield from reference_notes(self._reference, settings, said)
        elif source and not (
            said or self._asks_for_change or are_powers_of_two(source.scales).all()
        ):
            yield Note(
                "The source's float scales become powers of two, which rounds each weight again. "
                f"--recipe {_float_recipe(source.rest.scale_dtype)} keeps them."
            )


def _float_recipe(dtype: ScaleDtype | None) -> str:
    return "float-bf16" if dtype is ScaleDtype.BF16 else "float"
