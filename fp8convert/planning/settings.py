"""What `resolve` decides: the format, and how each group of weights is quantized."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fp8convert.engines.engines import Engine
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED, Format
from fp8convert.formats.encoding import Encoding
from fp8convert.messages import Note
from fp8convert.model.rules import Rules
from fp8convert.planning.request import BF16, Choice, KvScales, Request
from fp8convert.quant.recipes import Recipe
from fp8convert.quant.schemes import Scheme
from fp8convert.storage.documents import Document


@dataclass(frozen=True, kw_only=True, eq=False)
class WeightGroup:
    choice: Choice  # which weights it takes
    recipe: Recipe
    scheme: Scheme  # with the recipe's arithmetic
    why: str | None  # who chose the scheme and its block, or None if the shapes did
    calibrated: bool  # its inputs get static scales from a text
    encoding: Encoding  # the scheme as the format stores it
    layout: str = "keep"  # of fused experts: split, out_in, in_out or keep
    fuses: bool = False  # engines load its scheme in fused experts

    @cached_property
    def label(self) -> str:
        return str(self.scheme)

    @property
    def has_input_scales(self) -> bool:
        return self.calibrated or (self.choice.unit_scales and self.scheme.has_global_scale)

    @property
    def activations(self) -> str:
        """Without a static scale, FP8's are quantized as they come, and FP4's stay 16-bit."""
        if self.encoding.input_scale:
            return STATIC
        return UNQUANTIZED if self.scheme.element.packed else DYNAMIC


class Audience(NamedTuple):
    """Whom the output is for."""

    engine: Engine | None  # by name, or as the only one that reads what is followed
    target: Engine | None  # that engine, or else the one that has the KV cache
    names_output: bool  # the user asked for it by a format, a block, a reference or a peer

    @property
    def is_default(self) -> bool:
        """Whether the user named no reader and no output, so that no engine may misread it."""
        return not (self.target or self.names_output)

    @property
    def engine_name(self) -> str | None:
        return self.engine.name if self.engine else None

    @property
    def word(self) -> str | None:
        """Its name in a family's `defaults`."""
        return "default" if self.is_default else self.engine_name


@dataclass(frozen=True, kw_only=True)
class Settings:
    request: Request
    rules: Rules
    format: Format
    reader: Audience
    choices: tuple[Choice, ...]  # the groups of the rules file, those in bf16 too
    named: tuple[WeightGroup, ...]  # by the user's rules, and then by a checkpoint or a config
    experts: WeightGroup | None
    rest: WeightGroup
    keeps_rest: bool  # --scheme bf16: `rest` takes only what --quantize names
    used: tuple[WeightGroup, ...]  # the groups that describe the output, the main one first
    activations: str | None  # static; or dynamic, where that overrides a reference
    keep_for: str | None  # the engine whose `keep_for` rules apply
    reference: Checkpoint | None
    in_full: bool  # each weight is stored as in the reference, and its config is copied
    source: Checkpoint | None  # if it is requantized
    keep_codes: bool  # the source's scales are of a kind that the schemes can store
    allows: Callable[[str], bool]  # whether a served config lets a weight be quantized
    reached: Collection[str] | None  # the input groups that a calibration saw, once it has run
    is_mix: bool  # a rules file or a checkpoint says more than flags could
    insists: bool  # the user wants this very output, even if the engine may misread it
    is_fallback: bool  # the usual output would be misread, so this one may quantize less
    is_begun: bool = False  # it finishes an earlier run, so no engine's verdict stops it
    notes: tuple[Note, ...] = ()

    @cached_property
    def groups(self) -> tuple[WeightGroup, ...]:
        return tuple(filter(None, (*self.named, self.experts, self.rest)))

    def group_of(self, name: str, chosen: Choice | None = None) -> WeightGroup:
        """Return how a weight is quantized, if it is. `chosen` is its group in the user's rules."""
        return next(
            group
            for group in self.groups
            if (group.choice is chosen if group.choice.patterns else group.choice.matches(name))
        )

    @property
    def main(self) -> WeightGroup:
        return self.used[0]

    @property
    def scheme_name(self) -> str:
        """What --scheme would be."""
        return BF16 if self.keeps_rest or self.main is self.experts else self.main.scheme.name

    @property
    def recipes(self) -> list[Recipe]:
        return list({group.recipe.name: group.recipe for group in self.used}.values())

    @property
    def recipe_name(self) -> str:
        """What --recipe takes to give each scheme its recipe."""
        return "+".join(recipe.name for recipe in self.recipes)

    @property
    def records_recipes(self) -> bool:
        """Whether a group may have a recipe that its scheme and `recipe_name` do not tell."""
        return any(group.choice.patterns or group.choice.recipe for group in self.named)

    @property
    def recorded_rules(self) -> Document | None:
        """The user's rules, or those that a requantized source has for its family."""
        return self.request.rules or (self.rules.own if self.source else None)

    @cached_property
    def static_inputs(self) -> bool:
        return any(group.calibrated for group in self.groups)

    @property
    def calibrates_cache(self) -> bool:
        return self.request.kv_cache == STATIC and self.request.kv_scales is None

    @property
    def calibrates(self) -> bool:
        """Whether the model must be run on a text."""
        return self.request.calibrate or self.static_inputs or self.calibrates_cache


class StaticScales(NamedTuple):
    """What a calibration found. Each scale is a largest magnitude over 448."""

    kv: KvScales | None = None  # None while only their sizes are wanted
    inputs: Mapping[str, float] | None = None  # by `input_group`
