"""Weigh the request against the templates. All precedence between options is here.

From the strongest to the weakest: the flags, the rules file, a served config, an unfinished run,
the reference, a quantized source, the family, and the model's shapes. `groups.py` is the part that
gives each group its scheme and recipe.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from fp8convert.engines.engines import ENGINES, reads
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import DYNAMIC
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.messages import Note
from fp8convert.model.families import defaults_for
from fp8convert.model.rules import Rules
from fp8convert.planning import target
from fp8convert.planning.assign import Assigner
from fp8convert.planning.groups import Grouping
from fp8convert.planning.request import BF16, Choice, Request, Template
from fp8convert.planning.settings import Audience, Settings, WeightGroup
from fp8convert.planning.storing import with_encodings, with_layouts
from fp8convert.planning.templates import ServedConfig, Templates, experts_in
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.schemes import MXFP4, SCHEMES, Scheme
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor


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
    return resolver.draft(resolver.grouping.scheme)


def check_request(request: Request) -> None:
    """Raise if its schemes, recipes and dtypes do not go together, whatever the model."""
    grouping = Grouping(request, _with_rules(request), Templates())
    grouping.groups(grouping.scheme, grouping.experts)


def _with_rules(request: Request) -> Template:
    """Only another scheme sets the file's last group aside. The other flags adjust it."""
    flags, last = request.rest, request.in_rules.rest
    named = flags.scheme or (flags.block and not flags.block.is_block and flags.block.name)
    if named and named != last.scheme:
        last = Choice()
    if flags.recipe and last.recipe:  # the flag's comes first, if its scheme has it
        flags = replace(flags, recipe=f"{flags.recipe}+{last.recipe}")
    if last.scheme not in (None, "block") and flags.block and flags.block.is_block:
        flags = replace(flags, block=None)  # it is for the other groups
    return _over(replace(request, rest=flags), replace(request.in_rules, rest=last))


def _with_served(asked: Template, served: ServedConfig, by_rules: bool) -> Template | None:
    """Return None if another scheme shows that the config is a base's, left over."""
    if by_rules:  # they say all of the schemes, so the config gives only the format
        has = {choice.scheme for choice in (served.rest, served.experts, *served.groups) if choice}
        wanted = {choice.scheme for choice in (asked.rest, *asked.groups)} - {BF16}
        return _over(asked, Template(format=served.format)) if wanted <= has else None
    if asked.rest.scheme_name not in (None, served.rest.scheme):
        return None
    if asked.rest.scale_dtype:  # the config's recipe is a guess, which that may not fit
        served = replace(served, rest=replace(served.rest, recipe=None))
    return _over(asked, served)


def _over(strong: Template, weak: Template) -> Template:
    """Fill in what `strong` leaves open."""
    first, second = strong.rest, weak.rest
    groups = (group for group in weak.groups if not (strong.experts and group.has_all_experts))
    return Template(
        groups=(*strong.groups, *groups),
        experts=strong.experts or weak.experts,
        rest=Choice(
            scheme=first.scheme or second.scheme,
            block=first.block or second.block,
            recipe=first.recipe or second.recipe,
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
        asked, self.served = _with_rules(request), None
        by_rules = bool(request.in_rules.rest.scheme and not request.rest.scheme)
        if templates.served and (filled := _with_served(asked, templates.served, by_rules)):
            asked, self.served = filled, templates.served
        self.asked = _over(asked, begun) if begun else asked
        self.grouping = Grouping(request, self.asked, templates)

    def settings(self) -> Settings:
        """Take the first scheme for the rest that suits the family and the shapes."""
        scheme, notes = self.grouping.scheme, []
        if self._is_scheme_open and (name := self._family(scheme).get("scheme")):
            why = f"{self.reader.engine_name or 'an engine'} does not load this family right"
            scheme = SCHEMES[name]
            notes.append(Note(f"The scheme is {name}: {why} otherwise."))
        settings, uses = self._in_a_format(scheme)
        if scheme.is_block and (obstacle := self._why_channel(settings, uses)):
            notes.append(Note(f"The scheme is channel, since no block fits: {obstacle}."))
            settings, uses = self._in_a_format(SCHEMES["channel"])
        sized, block_notes = target.choose_blocks(settings, uses)
        settings = with_encodings(settings, sized)
        notes = [*self.grouping.notes(settings), *notes, *settings.notes, *block_notes]
        return replace(settings, notes=tuple(notes))

    # What the user and the followed checkpoint say of the output.

    @cached_property
    def _followed_format(self) -> tuple[str | None, bool]:
        """The format of the followed checkpoint, and whether the output must have it."""
        followed = self.followed
        if not followed or (self.asked.engine and not self.reference):
            return None, False
        if not followed.is_plain or self.grouping.experts or self.grouping.said:
            return followed.format, self.grouping.in_full
        is_same = self.grouping.scheme.name == followed.model.scheme.name
        return (followed.format, True) if is_same else (None, False)

    @cached_property
    def reader(self) -> Audience:
        engine, (format, is_forced) = self.asked.engine, self._followed_format
        if self.followed and is_forced and self.asked.format in (None, format):
            engine = engine or (None if self.grouping.in_full else self.followed.engine)
        caches = (e for e in ENGINES.values() if e.dynamic_kv and self.request.kv_cache == DYNAMIC)
        return Audience(
            engine, engine or next(caches, None), self._insists or self.request.for_peer
        )

    @property
    def _insists(self) -> bool:
        return bool(self.asked.format or self.request.named_block or self.reference)

    # What the family and the shapes say, where those leave a choice.

    def _family(self, scheme: Scheme) -> Document:
        if self.asked.format or self.reference:
            return {}
        words = (
            self.reader.word,
            BF16 if self.grouping.keeps_rest else scheme.name,
            self.grouping.activations,
        )
        return defaults_for(self.rules.architecture.model_type, words)

    @property
    def _is_scheme_open(self) -> bool:
        """With any of these the user has chosen the scheme, or something that another lacks."""
        has_e8m0 = self.asked.rest.scale_dtype is ScaleDtype.E8M0
        follows = self.reference or self.request.requantize
        return not (self.grouping.names_scheme or self.request.for_peer or follows or has_e8m0)

    def _family_experts(self, scheme: Scheme) -> str | None:
        name, said, request = self._family(scheme).get("experts"), self.asked.rest, self.request
        if self.grouping.experts or self.grouping.said:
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
        groups = [group for group in self.grouping.said if group.routed] or self.grouping.said
        said = [choice.exact_scheme for choice in ([experts] if experts else groups)]
        is_asked = said or GPT_OSS in (forced, preferred)
        is_mxfp4 = set(said or [scheme]) == {MXFP4}
        return (
            bool(is_asked) and is_mxfp4 and forced in (None, GPT_OSS) and not self.grouping.in_full
        )

    # The settings.

    def draft(self, scheme: Scheme) -> Settings:
        """Give each group its scheme and recipe. The format is only the likeliest."""
        experts, notes, keeps_rest = self.grouping.experts, [], self.grouping.keeps_rest
        if name := self._family_experts(scheme):
            experts = experts_in(name)
            notes.append(Note(f"The experts are {name}, as in this family's releases."))
        forced, preferred = self._formats(scheme)
        if self._is_gpt_oss(scheme, experts):
            # A rules file that gives the rest another scheme is refused, and not cut down.
            forced, keeps_rest = (
                GPT_OSS,
                self.request.in_rules.rest.scheme in (None, BF16, MXFP4.name),
            )
            experts = experts or (None if self.grouping.said else experts_in(MXFP4.name))
            text = (
                f"The format is {GPT_OSS}, gpt-oss's own, in which all but the experts stay bf16."
            )
            notes.append(Note(text))
        rest, routed, named = self.grouping.groups(scheme, experts)
        groups = list(filter(None, (rest, routed, *named)))
        keep_for = self.reader.engine_name or self._family(scheme).get("keep_for")
        follows_mix = self.served or (self.followed and self.followed.is_mix)
        is_changed = scheme != self.grouping.scheme or keeps_rest != self.grouping.keeps_rest
        return Settings(
            request=self.request,
            rules=self.rules,
            format=FORMATS[forced or preferred or COMPRESSED_TENSORS],
            reader=self.reader,
            choices=tuple(choice for choice in self.asked.groups if choice.patterns),
            named=tuple(named),
            experts=routed,
            rest=rest,
            keeps_rest=keeps_rest,
            used=tuple(groups),
            activations=self.grouping.activations,
            keep_for=keep_for,
            reference=self.reference.model if self.reference else None,
            in_full=self.grouping.in_full,
            source=self.source.model if self.source else None,
            keep_codes=self.grouping.keeps_codes(rest, routed),
            allows=self.served.allows if self.served else bool,
            reached=self.shapes.reached,
            is_mix=self.request.in_rules != Template() or bool(named and follows_mix),
            insists=self._insists,
            is_fallback=bool(keep_for or (is_changed and not self.grouping.experts)),
            notes=tuple(notes),
        )

    def _in_a_format(self, scheme: Scheme) -> tuple[Settings, list[target.Use]]:
        """Choose the format, by the weights that are quantized in the likeliest one."""
        draft, (forced, preferred) = self.draft(scheme), self._formats(scheme)
        is_gpt_oss = self._is_gpt_oss(scheme, draft.experts.choice if draft.experts else None)
        formats = target.Formats(draft, GPT_OSS if is_gpt_oss else forced, preferred)
        settings = with_layouts(replace(draft, format=FORMATS[formats.likeliest()]))
        tensors = self.shapes.tensors
        decisions = None if tensors is None else Assigner(settings).distinct(tensors)[0]
        uses = target.uses_in(settings, decisions)
        # `check_selection` names any other weight, which gpt-oss's format cannot hold.
        held = [use for use in uses if use.routed or not is_gpt_oss] or uses
        format, notes = (settings.format.name, []) if settings.in_full else formats.choose(held)
        used, notes = _in_use(settings, uses), [*settings.notes, *notes]
        return replace(settings, format=FORMATS[format], used=used, notes=tuple(notes)), uses


def _in_use(settings: Settings, uses: Sequence[target.Use]) -> tuple[WeightGroup, ...]:
    """Return the groups that describe the output. A reference's FP8 has one recipe for all."""
    if settings.in_full and not settings.records_recipes:
        return settings.rest, *(group for group in settings.named if group.scheme.element.packed)
    with_weights = {use.group for use in uses if use.weights or not settings.in_full}
    used = [group for group in settings.used if group in with_weights]
    others = [group for group in used if group is not settings.rest]
    return tuple(others if settings.keeps_rest and others else used)
