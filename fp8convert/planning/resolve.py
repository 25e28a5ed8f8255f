"""Weigh the request against the templates. All precedence between options is here.

From the strongest to the weakest: the flags, the rules file, a served config, an unfinished run,
the reference, a quantized source, the family, and the model's shapes.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from fp8convert.engines.engines import ENGINES, encoding_for, reads
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS, has_static_form
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.messages import Note
from fp8convert.model.families import defaults_for
from fp8convert.model.rules import Rules
from fp8convert.planning import like, target
from fp8convert.planning.assign import assign
from fp8convert.planning.groups import General, as_stored, group_for
from fp8convert.planning.request import BF16, Choice, Request, Template
from fp8convert.planning.settings import Reader, Settings, WeightGroup
from fp8convert.planning.templates import Followed, ServedConfig, Templates, experts_in
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE, check_recipe_is_used, names_in_recipe
from fp8convert.quant.schemes import (
    BLOCK_FP8,
    MXFP4,
    SCALE_DTYPES,
    SCHEMES,
    Scheme,
    are_powers_of_two,
)
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor

_AS_ASKED = "as asked"


class Shapes(NamedTuple):
    """What is known of the model."""

    rules: Rules
    tensors: Sequence[Tensor] | None = None  # None for a stream, which shows none in advance
    reached: Collection[str] | None = None  # see `Settings.reached`


def resolve(request: Request, templates: Templates, shapes: Shapes) -> Settings:
    if request.format or not (begun := templates.begun):
        return _Resolver(request, templates, shapes).settings()
    # An unfinished run ends in the format that it began in, whatever the default is now.
    with suppress(Fp8ConvertError):
        usual = _Resolver(request, templates, shapes).settings()
        if usual.format.name == begun.format:
            return replace(usual, is_begun=True)
    return replace(_Resolver(request, templates, shapes, begun).settings(), is_begun=True)


def resolve_groups(request: Request, templates: Templates, rules: Rules) -> Settings:
    """Resolve no further than each group's scheme and recipe, and ask no engine."""
    resolver = _Resolver(request, templates, Shapes(rules))
    return resolver.draft(resolver.rest_scheme[0])


def check_request(request: Request) -> None:
    """Raise if its schemes, recipes and dtypes do not go together, whatever the model."""
    resolver = _Resolver(request, Templates(), Shapes(Rules({})))
    resolver.groups_in(resolver.rest_scheme[0], resolver.experts)


def _is_other_scheme(strong: Template, weak: Template) -> bool:
    names = strong.rest.scheme_name, weak.rest.scheme_name
    return all(names) and names[0] != names[1]


def _over(strong: Template, weak: Template) -> Template:
    """Fill in what `strong` leaves open. Another scheme sets aside all that `weak` says of it."""
    first, second = strong.rest, Choice() if _is_other_scheme(strong, weak) else weak.rest
    is_config = isinstance(weak, ServedConfig)  # whose recipe is a guess that a dtype may not fit
    return Template(
        groups=strong.groups + tuple(g for g in weak.groups if not (g.routed and strong.experts)),
        experts=strong.experts or weak.experts,
        rest=Choice(
            scheme=first.scheme or second.scheme,
            block=first.block or second.block,
            recipe=first.recipe or (None if first.scale_dtype and is_config else second.recipe),
            scale_dtype=first.scale_dtype or second.scale_dtype,
            activations=first.activations or second.activations,
        ),
        format=strong.format or weak.format,
        engine=strong.engine or weak.engine,
    )


class _Resolver:
    def __init__(
        self, request: Request, templates: Templates, shapes: Shapes, begun: Template | None = None
    ) -> None:
        self.request, self.shapes, self.rules = request, shapes, shapes.rules
        self.reference, self.source = templates.reference, templates.source
        self.followed = self.reference or self.source
        asked, served = _over(request, request.in_rules), templates.served
        # Another scheme shows that the config is not the served one, but a base's, left over.
        self.served = None if served and _is_other_scheme(asked, served) else served
        if self.served:
            asked = _over(asked, self.served)
        self.asked = _over(asked, begun) if begun else asked
        self.groups = [group for group in self.asked.groups if group.scheme != BF16]
        self.keeps_rest = self.asked.rest.scheme == BF16
        if self.keeps_rest and not (self.asked.experts or self.groups):
            raise Fp8ConvertError("--scheme bf16 quantizes nothing. Add --experts, or drop it.")

    def settings(self) -> Settings:
        """Take the first scheme for the rest that suits the family and the shapes."""
        scheme, notes = self.rest_scheme[0], list(self._notes_on_scheme())
        if self._is_scheme_open and (name := self._family(scheme).get("scheme")):
            why = f"{self.reader.engine_name or 'an engine'} does not load this family right"
            scheme = SCHEMES[name]
            notes.append(Note(f"The scheme is {name}: {why} otherwise."))
        settings, uses = self._in_a_format(scheme)
        if scheme.is_block and (obstacle := self._why_channel(settings, uses)):
            notes.append(Note(f"The scheme is channel, since no block fits: {obstacle}."))
            settings, uses = self._in_a_format(SCHEMES["channel"])
        sized, block_notes = target.choose_blocks(settings, uses)
        settings = self._stored(settings, settings.format.name, sized)
        notes += [*self._notes_on_followed(settings), *settings.notes, *block_notes]
        return replace(settings, notes=tuple(notes))

    # What the user and the followed checkpoint say.

    @cached_property
    def activations(self) -> str | None:
        said = self.asked.rest.activations
        if not (self.reference and self.reference.model.static_fp8):
            return None if said == DYNAMIC else said
        names = (choice and choice.scheme_name for choice in (self.asked.rest, self.asked.experts))
        schemes = [SCHEMES[name] for name in names if name and name != BF16]
        can_be_static = all(map(has_static_form, schemes)) or not self._names_scheme
        return said or (STATIC if can_be_static else None)

    @property
    def _names_scheme(self) -> bool:
        return self.asked.rest.names_scheme or self.asked.experts is not None

    @cached_property
    def _needs_tensor_scheme(self) -> bool:
        """Whether nobody chose the scheme, and the usual one has no static activations."""
        rest, followed = self.asked.rest, self.followed
        if rest.activations != STATIC or rest.names_scheme:
            return False
        if rest.scheme_name and not self.asked.experts:
            return False
        if not followed:
            return True
        schemes = followed.model.all_schemes if followed.is_mix else [followed.model.scheme]
        is_static = self.reference and self.reference.has_static_inputs
        return not (is_static or any(map(has_static_form, schemes)))

    @cached_property
    def rest_scheme(self) -> tuple[Scheme, str | None]:
        """The scheme of the weights that nothing singles out, and who chose it and its block."""
        rest, experts = self.asked.rest, self.asked.experts
        said = (experts or self.groups[0]) if self.keeps_rest else rest
        if said.exact_scheme:
            return said.exact_scheme, _AS_ASKED
        if self._needs_tensor_scheme:
            return SCHEMES["tensor"], None
        if self.reference and not rest.scheme:
            return self.reference.model.scheme.plain, self._as_followed
        implied = None if rest.scheme else rest.scheme_name
        if self.source and not self.reference:
            theirs = self.source.model.scheme.plain
            fits = theirs.block.has_kernel and (theirs.is_block or not rest.scheme)
            if fits and implied in (None, self.experts and self.experts.scheme):
                return theirs, self._as_followed
        return SCHEMES[implied] if implied and not self.experts else BLOCK_FP8, None

    @property
    def _as_followed(self) -> str:
        return "as in the reference" if self.reference else "as in the source"

    @property
    def _follows_schemes(self) -> bool:
        return not (self.asked.rest.scheme or self._needs_tensor_scheme)

    @cached_property
    def experts(self) -> Choice | None:
        if self.asked.experts or not (self.followed and self._follows_schemes):
            return self.asked.experts
        # --block is for all of a source that has one scheme.
        is_resized = self.asked.rest.block and not self.followed.model.experts_scheme
        return None if is_resized and not self.reference else self.followed.experts

    @cached_property
    def recipe(self) -> str:
        """The recipe of each group that has none of its own."""
        if self.asked.rest.recipe or not self.followed:
            return self.asked.rest.recipe or DEFAULT_RECIPE
        model, is_fixed = self.followed.model, self.rest_scheme[0].fixed_scales
        if self.reference:
            is_unfit = is_fixed and not (model.has_fp4 or self.reference.is_mix)
            is_assumed = not self.reference.found_by
            return DEFAULT_RECIPE if is_unfit and is_assumed else str(self.reference.rest.recipe)
        said = self.asked.rest
        needs_powers = said.scale_dtype is ScaleDtype.E8M0 or (is_fixed and said.names_scheme)
        has_powers = are_powers_of_two(self.followed.scales).all()
        # With no other option, --requantize converts to the default recipe.
        stays_float = self._asks_for_change and not (needs_powers or has_powers)
        return self._float_recipe(self.followed) if stays_float else DEFAULT_RECIPE

    def _float_recipe(self, source: Followed) -> str:
        dtype = self.asked.rest.scale_dtype or source.rest.scale_dtype
        return "float-bf16" if dtype is ScaleDtype.BF16 else "float"

    @property
    def _asks_for_change(self) -> bool:
        asked, request = self.asked, self.request
        of_weights = self._names_scheme, asked.groups, asked.rest.scale_dtype, self.activations
        of_output = asked.format, asked.engine, request.keep, request.quantize, request.kv_cache
        return any((*of_weights, *of_output))

    def _rest_and_experts(
        self, scheme: Scheme, experts: Choice | None
    ) -> tuple[WeightGroup, WeightGroup | None]:
        said, why = self.asked.rest, self.rest_scheme[1]
        general = General(self.recipe, said.scale_dtype, self.activations == STATIC)
        is_exact = not (self.followed and self.followed.is_mix) or said.names_scheme
        choice = Choice(scale_dtype=said.scale_dtype)
        if is_exact and not (self.keeps_rest and self.groups):
            choice = replace(choice, recipe=self.recipe)
        elif not has_static_form(scheme):  # the static scales are for the other groups
            choice = replace(choice, activations=DYNAMIC)
        is_e4m3 = self.reference and not self.reference.model.scheme.element.packed
        their_dtype = self.reference.rest.scale_dtype if self.reference and is_e4m3 else None
        rest = group_for(choice, scheme, why, general._replace(preferred_dtype=their_dtype))
        if not experts:
            return rest, None
        dtype = None if scheme.fixed_scales else rest.recipe.arithmetic.scale_dtype
        general = general._replace(scale_dtype=dtype)
        return rest, group_for(experts, *self._scheme_of(experts, rest), general)

    def _scheme_of(self, choice: Choice, rest: WeightGroup) -> tuple[Scheme, str | None]:
        """A group's blocks are its own, else those of --block, a checkpoint, or the rest."""
        scheme, asked = choice.exact_scheme, self.asked.rest.block
        if not scheme and asked and asked.is_block:
            return asked, _AS_ASKED
        if not scheme:
            return (rest.scheme.plain, rest.why) if rest.scheme.is_block else (BLOCK_FP8, None)
        if choice in (*self.asked.groups, self.asked.experts):
            return scheme, _AS_ASKED
        if scheme.is_block and asked and asked.is_block:
            return asked, _AS_ASKED
        return scheme, self._as_followed

    def _asked_groups(self, rest: WeightGroup) -> list[WeightGroup]:
        """A group takes from the flags what it leaves open, but nothing from the last group."""
        flags = self.request.rest
        recipe = flags.recipe or (DEFAULT_RECIPE if self.asked.rest.recipe else self.recipe)
        general = General(recipe, flags.scale_dtype, flags.activations == STATIC)
        return [group_for(group, *self._scheme_of(group, rest), general) for group in self.groups]

    def _followed_groups(self, rest: WeightGroup) -> Iterator[WeightGroup]:
        """Keep the groups of a mix, as far as no option covers them."""
        followed, block = self.followed, self.asked.rest.block
        if not (followed and followed.is_mix and self._follows_schemes):
            return
        resizes = block and block.is_block and any(s.is_block for s in followed.model.all_schemes)
        for choice in followed.groups:
            if self.asked.experts if choice.routed else block and not resizes:
                continue
            scheme, why = self._scheme_of(choice, rest)
            dtype = choice.scale_dtype if self.reference else None
            was_static = choice.activations == STATIC or not followed.has_static_inputs
            static = self.activations == STATIC and was_static and has_static_form(scheme)
            general = General(self.recipe, self.asked.rest.scale_dtype, static, dtype)
            recipe = self._recorded_recipe(choice) if self.reference else None
            open_choice = replace(choice, recipe=recipe, scale_dtype=None, activations=None)
            yield group_for(open_choice, scheme, why, general)

    def _recorded_recipe(self, choice: Choice) -> str | None:
        """The recipe that a reference's manifest gives a group, unless --recipe leaves it out."""
        said = self.asked.rest.recipe
        return choice.recipe if not said or choice.recipe in names_in_recipe(said) else None

    @cached_property
    def in_full(self) -> bool:
        """Whether each weight gets the reference's scheme and names: no option asks for others."""
        reference, asked = self.reference, self.asked
        if not reference or reference.is_plain or self.groups:
            return False
        if asked.format not in (None, reference.format):
            return False
        if reference.is_mix and (self._names_scheme or asked.rest.scale_dtype):
            return False
        rest, experts = self._rest_and_experts(self.rest_scheme[0], self.experts)
        ours = rest.scheme.plain, experts and experts.scheme.plain
        theirs = reference.model.scheme.plain, reference.experts and reference.experts.block
        dtypes = {SCALE_DTYPES[s.scale_dtype] for s in (rest.scheme, reference.model.scheme)}
        same_inputs = reference.has_inputs_like(static=self.activations == STATIC)
        return ours == theirs and len(dtypes) == 1 and same_inputs

    @cached_property
    def _followed_format(self) -> tuple[str | None, bool]:
        """The format of the followed checkpoint, and whether the output must have it."""
        followed = self.followed
        if not followed or (self.asked.engine and not self.reference):
            return None, False
        if not followed.is_plain or self.experts or self.groups:
            return followed.format, self.in_full
        is_same = self.rest_scheme[0].name == followed.model.scheme.name
        return (followed.format, True) if is_same else (None, False)

    @cached_property
    def reader(self) -> Reader:
        engine, (format, is_forced) = self.asked.engine, self._followed_format
        if self.followed and is_forced and self.asked.format in (None, format):
            engine = engine or (None if self.in_full else self.followed.engine)
        caches = (e for e in ENGINES.values() if e.dynamic_kv and self.request.kv_cache == DYNAMIC)
        return Reader(engine, engine or next(caches, None), self._insists or self.request.for_peer)

    @property
    def _insists(self) -> bool:
        return bool(self.asked.format or self.request.named_block or self.reference)

    # What the family and the shapes say, where those leave a choice.

    def _family(self, scheme: Scheme) -> Document:
        if self.asked.format or self.reference:
            return {}
        words = self.reader.word, BF16 if self.keeps_rest else scheme.name, self.activations
        return defaults_for(self.rules.architecture.model_type, words)

    @property
    def _is_scheme_open(self) -> bool:
        """With any of these the user has chosen the scheme, or something that another lacks."""
        has_e8m0 = self.asked.rest.scale_dtype is ScaleDtype.E8M0
        follows = self.reference or self.request.requantize
        return not (self._names_scheme or self.request.for_peer or follows or has_e8m0)

    def _family_experts(self, scheme: Scheme) -> str | None:
        name, said, request = self._family(scheme).get("experts"), self.asked.rest, self.request
        if self.experts or self.groups:
            return None
        for_fp8 = said.recipe, said.scale_dtype, said.activations, request.kv_cache
        is_open = self._is_scheme_open and not any((*for_fp8, request.quantize))
        return name if is_open or name == scheme.name else None

    def _why_channel(self, settings: Settings, uses: Sequence[target.Use]) -> str | None:
        """Return why no block fits, if the channel scheme, which takes any shape, may be used."""
        engine = self.reader.target
        loads = not engine or reads(engine, COMPRESSED_TENSORS, SCHEMES["channel"])
        if not (self._is_scheme_open and loads) or self.asked.format:
            return None
        weights = [weight for use in uses if use.group is settings.rest for weight in use.weights]
        return target.why_no_block(settings, weights)

    def _formats(self, scheme: Scheme) -> tuple[str | None, str | None]:
        """Return the format that the output must have, and the one to try first."""
        format, is_forced = self._followed_format
        if of_family := self._family(scheme).get("format"):
            return None, of_family
        return self.asked.format or (format if is_forced else None), None if is_forced else format

    def _is_gpt_oss(self, scheme: Scheme, experts: Choice | None) -> bool:
        """gpt-oss has a format of its own, which holds MXFP4 experts and nothing else."""
        forced, preferred = self._formats(scheme)
        if not (self.rules.experts and self.rules.experts.interleaved):
            if forced == GPT_OSS:
                text = f"--format {GPT_OSS} is gpt-oss's own. Drop it for this family."
                raise Fp8ConvertError(text)
            return False
        said = [choice.exact_scheme for choice in ([experts] if experts else self.groups)]
        is_asked = said or GPT_OSS in (forced, preferred)
        is_mxfp4 = set(said or [scheme]) == {MXFP4}
        return bool(is_asked) and is_mxfp4 and forced in (None, GPT_OSS) and not self.in_full

    # The settings.

    def draft(self, scheme: Scheme) -> Settings:
        """Give each group its scheme and recipe. The format is only the likeliest."""
        experts, notes, keeps_rest = self.experts, [], self.keeps_rest
        if name := self._family_experts(scheme):
            experts = experts_in(name)
            notes.append(Note(f"The experts are {name}, as in this family's releases."))
        forced, preferred = self._formats(scheme)
        if self._is_gpt_oss(scheme, experts):
            forced, keeps_rest = GPT_OSS, True
            experts = experts or (None if self.groups else experts_in(MXFP4.name))
            text = (
                f"The format is {GPT_OSS}, gpt-oss's own, in which all but the experts stay bf16."
            )
            notes.append(Note(text))
        rest, routed, named = self.groups_in(scheme, experts)
        groups = list(filter(None, (rest, routed, *named)))
        keep_for = self.reader.engine_name or self._family(scheme).get("keep_for")
        is_changed = scheme != self.rest_scheme[0] or keeps_rest != self.keeps_rest
        return Settings(
            request=self.request,
            rules=self.rules,
            format=FORMATS[forced or preferred or COMPRESSED_TENSORS],
            reader=self.reader,
            named=tuple(named),
            experts=routed,
            rest=rest,
            keeps_rest=keeps_rest,
            used=tuple(groups),
            activations=self.activations,
            keep_for=keep_for,
            reference=self.reference.model if self.reference else None,
            in_full=self.in_full,
            source=self.source.model if self.source else None,
            keep_codes=self._keeps_codes(groups[: 2 if routed else 1]),
            allows=self.served.allows if self.served else bool,
            reached=self.shapes.reached,
            is_mix=self.request.in_rules != Template() or any(map(self._is_of_mix, named)),
            insists=self._insists,
            is_fallback=bool(keep_for or (is_changed and not self.experts)),
            notes=tuple(notes),
        )

    def _is_of_mix(self, group: WeightGroup) -> bool:
        return not self.in_full or bool(self.reference and self.reference.is_mix)

    def _groups_of_checkpoint(self, rest: WeightGroup) -> Iterator[WeightGroup]:
        if not (self.in_full and self.reference):
            yield from self._followed_groups(rest)
            return
        for choice in *self.reference.tables, *self.reference.groups:
            recipe = self._recorded_recipe(choice) or self.recipe
            yield as_stored(choice, recipe, self.activations == STATIC)

    def groups_in(
        self, scheme: Scheme, experts: Choice | None
    ) -> tuple[WeightGroup, WeightGroup | None, list[WeightGroup]]:
        """Return the groups of the rest, of the experts, and all others."""
        rest, routed = self._rest_and_experts(scheme, experts)
        named = [*self._asked_groups(rest), *self._groups_of_checkpoint(rest)]
        takers = [group for group in named if not (group.choice.patterns and group.choice.recipe)]
        schemes = dict.fromkeys(group.scheme.name for group in (rest, routed, *takers) if group)
        check_recipe_is_used(self.asked.rest.recipe or DEFAULT_RECIPE, schemes)
        return rest, routed, named

    def _keeps_codes(self, groups: Sequence[WeightGroup]) -> bool:
        """A mix has scales of several kinds, so there each block is judged alone."""
        if not (source := self.source):
            return False
        fp8 = (group.scheme for group in groups if not group.scheme.element.packed)
        return source.is_mix or all(scheme.can_store(source.scales).all() for scheme in fp8)

    def _in_a_format(self, scheme: Scheme) -> tuple[Settings, list[target.Use]]:
        """Choose the format, by the weights that are quantized in the likeliest one."""
        draft = self.draft(scheme)
        forced, preferred = self._formats(scheme)
        is_gpt_oss = draft.format.name == GPT_OSS and draft.keeps_rest
        formats = target.Formats(draft, GPT_OSS if is_gpt_oss else forced, preferred)
        settings = self._stored(draft, formats.likeliest())
        tensors = self.shapes.tensors
        uses = target.uses_in(settings, None if tensors is None else assign(settings, tensors))
        if self.in_full:
            return replace(settings, used=self._used_in_full(settings, uses)), uses
        format, notes = formats.choose(uses)
        used = [group for group in settings.used if any(use.group is group for use in uses)]
        if settings.keeps_rest and len(used) > 1:
            used = [group for group in used if group is not settings.rest]
        notes = [*settings.notes, *notes]
        return replace(settings, format=FORMATS[format], used=tuple(used), notes=(*notes,)), uses

    def _used_in_full(
        self, settings: Settings, uses: Sequence[target.Use]
    ) -> tuple[WeightGroup, ...]:
        if any(group.choice.recipe for group in settings.named):
            return tuple(dict.fromkeys(use.group for use in uses))
        return settings.rest, *(group for group in settings.named if group.scheme.element.packed)

    def _stored(
        self, settings: Settings, format: str, sized: dict[WeightGroup, Scheme] | None = None
    ) -> Settings:
        """Say how the format stores each group. With `sized`, the experts' layout is settled."""
        groups = {}
        for group in settings.groups:
            scheme = (sized or {}).get(group, group.scheme)
            has_scales = group.calibrated or (group.choice.unit_scales and scheme.has_global_scale)
            encoding = encoding_for(format, scheme, self.reader.engine, has_scales)
            groups[group] = replace(
                group,
                scheme=scheme,
                encoding=group.encoding if self.in_full and group in settings.named else encoding,
            )
            if sized is None:
                groups[group] = self._with_layout(groups[group], settings, format)
        return replace(
            settings,
            format=FORMATS[format],
            named=tuple(groups[group] for group in settings.named),
            experts=settings.experts and groups[settings.experts],
            rest=groups[settings.rest],
            used=tuple(groups[group] for group in settings.used),
        )

    def _with_layout(self, group: WeightGroup, settings: Settings, format: str) -> WeightGroup:
        """Fused experts are written as the family's rules say, or as a checkpoint has them."""
        experts, engine, scheme = self.rules.experts, self.reader.engine_name, group.scheme
        layout = experts.layout(engine, format, scheme.name) if experts else "keep"
        source = settings.source
        theirs = source and source.quant_config
        is_same = theirs and (theirs.format, theirs.scheme.name) == (
            format,
            settings.rest.scheme.name,
        )
        model = settings.reference or (source if is_same else None)
        is_released = like.follows_static_stacks(settings, format)
        if model and (is_released or not engine):
            layout = model.experts_layout or layout
        if experts and experts.interleaved and format == GPT_OSS:
            layout = "out_in"
        # Engines load fused experts only in these schemes, unless a release shows otherwise.
        is_shown = self.in_full or format == GPT_OSS or is_released
        return replace(group, layout=layout, fuses=is_shown or scheme.name in ("block", "channel"))

    def _notes_on_scheme(self) -> Iterator[Note]:
        if self._needs_tensor_scheme:
            yield Note("The scheme is tensor, since blocks have no static activations.")

    def _notes_on_followed(self, settings: Settings) -> Iterator[Note]:
        said = self.asked.rest.recipe
        if self.reference:
            yield from like.reference_notes(self.reference, settings, said)
        elif self.source and not (said or self._asks_for_change):
            keeps_all = not self.source.is_mix and settings.keep_codes
            if not (keeps_all or are_powers_of_two(self.source.scales).all()):
                text = "The source's float scales become powers of two, which rounds each weight"
                yield Note(f"{text} again. --recipe {self._float_recipe(self.source)} keeps them.")
