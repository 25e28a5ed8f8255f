"""Which tensors are quantized, and in which group. The planner and `live/` both ask here."""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from fp8convert.engines.limits import EXPERT_LAYOUTS
from fp8convert.engines.targets import HEAD, is_head
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.model.names import (
    as_first_expert,
    experts_module,
    fused_module,
    input_group,
    is_table,
    precision_group,
)
from fp8convert.model.patterns import ByNumbers, Patterns
from fp8convert.model.rules import Classification, Role
from fp8convert.model.weights import Fused, as_fused
from fp8convert.planning.like import precisions_of
from fp8convert.planning.request import BF16, Choice
from fp8convert.planning.settings import Settings, WeightGroup
from fp8convert.quant.dtypes import WEIGHT_DTYPES
from fp8convert.quant.schemes import ELEMENTS
from fp8convert.storage.tensors import Tensor

CONV1D = "its linear layers are stored as [in, out], which engines load only in the tensor scheme"
UNREACHED = "a text does not reach it, so its inputs cannot be calibrated"
_NO_LAYOUT = (
    "no rule knows how these fused experts are laid out; --rules can describe experts.gate_up_proj "
    "and experts.down_proj"
)


class By(IntEnum):
    """Who decided. In a group that engines fuse, the highest decides for all."""

    FIXED = auto()  # it cannot be quantized
    RULE = auto()
    SOURCE = auto()  # as it is in a quantized source
    LIKE = auto()
    OWN_QUANTIZE = auto()
    OWN_KEEP = auto()
    QUANTIZE = auto()
    KEEP = auto()


class Decision(NamedTuple):
    tensor: Tensor
    group: WeightGroup | None  # None if it is not quantized
    why: str
    kind: Classification
    by: By
    fused: Fused | None = None  # of fused experts whose layout is known
    follows: bool = False  # a module that engines fuse it with decided for it
    unsupported: bool = False  # experts that no engine is known to load in its scheme
    choice: Choice | None = None  # its group in the user's rules

    @property
    def quantize(self) -> bool:
        return self.group is not None

    @property
    def guess(self) -> bool:
        return self.by == By.RULE and self.kind.guess


class _Said(NamedTuple):
    """What the user's patterns say of one tensor."""

    keep: bool
    quantize: bool
    place: int | None  # of its group in the rules
    follows: bool  # that group names only a module that engines fuse it with


def assign(settings: Settings, tensors: Sequence[Tensor]) -> list[Decision]:
    """Decide for each tensor. Those that engines fuse must come in one call."""
    return Assigner(settings).assign(tensors)


class Assigner:
    """`assign`, for many calls with the same settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._rules, request = settings, settings.rules, settings.request
        self._keep, self._quantize = Patterns(request.keep), Patterns(request.quantize)
        self._choices = settings.choices
        self._matchers = [Patterns(choice.patterns) for choice in self._choices]
        self._index = ByNumbers(
            (pattern, place)
            for place, choice in enumerate(self._choices)
            for pattern in choice.patterns
        )
        self._in_reference = precisions_of(settings.reference) if settings.reference else {}
        self._kept_for_engine = self._rules.keep_for.get(settings.keep_for or "", Patterns(()))
        self._were_codes = settings.source.schemes if settings.source else {}

    def assign(self, tensors: Sequence[Tensor]) -> list[Decision]:
        distinct, numbers = self.distinct(tensors)
        rests = [decision[1:] for decision in distinct]
        return [Decision(t, *rests[number]) for t, number in zip(tensors, numbers, strict=True)]

    def distinct(self, tensors: Sequence[Tensor]) -> tuple[list[Decision], list[int]]:
        """Decide a layer's experts once, as far as no pattern tells them apart.

        Return those decisions, and the place among them of each tensor's.
        """
        stacks = {tensor.name: tensor for tensor in tensors if len(tensor.shape) > 2}
        distinct, numbers, known = list[Decision](), list[int](), dict[object, int]()
        for tensor, said in zip(tensors, self._said_of(tensors), strict=True):
            name = tensor.name
            by_rules = self._rules.classify(tensor) if self._rules.own else None
            key = as_first_expert(name), tensor.dtype, name in self._were_codes, id(by_rules), said
            if (number := known.get(key)) is None:
                number = known[key] = len(distinct)
                distinct.append(self._decide(tensor, self._rules.classify(tensor), said, stacks))
            numbers.append(number)
        return list(map(self._if_possible, self._in_whole_groups(distinct))), numbers

    def _said_of(self, tensors: Sequence[Tensor]) -> list[_Said]:
        if not (self._choices or self._keep.patterns or self._quantize.patterns):
            return [_Said(False, False, None, False)] * len(tensors)
        places = [self._place_of(tensor) for tensor in tensors]
        firsts: dict[str, int] = {}
        for tensor, place in zip(tensors, places, strict=True):
            if place is not None:
                fused = precision_group(tensor.name)
                firsts[fused] = min(place, firsts.get(fused, place))
        said = []
        for tensor, place in zip(tensors, places, strict=True):
            name = tensor.name
            first = firsts.get(precision_group(name))
            said.append(_Said(self._keep(name), self._quantize(name), first, first != place))
        return said

    def _place_of(self, tensor: Tensor) -> int | None:
        """Return the first group of the rules that names the weight, or its module in engines."""
        if not self._choices or len(tensor.shape) < 2:
            return None
        names = [tensor.name, *filter(None, [fused_module(tensor.name)])]
        for place in sorted(set(self._index.candidates(tensor.name))):
            if any(map(self._matchers[place], names)):
                return place
        return None

    def _decide(
        self, tensor: Tensor, kind: Classification, said: _Said, stacks: Mapping[str, Tensor]
    ) -> Decision:
        choice = None if said.place is None else self._choices[said.place]
        kept = Decision(tensor, None, kind.why, kind, By.FIXED, choice=choice)
        if kind.role is Role.OTHER:
            return kept
        if tensor.dtype not in WEIGHT_DTYPES and tensor.dtype not in ELEMENTS:
            return kept._replace(why=f"the kernels do not read {tensor.dtype}")
        if said.keep:
            return kept._replace(why="named by --keep", by=By.KEEP)
        if not said.quantize and (in_bf16 := self._in_bf16(kept)):
            return in_bf16._replace(follows=said.follows)
        group = self._settings.group_of(tensor.name, choice)
        usual = self._by_family(kept, group, stacks)
        if usual.by == By.FIXED:
            return usual
        if said.quantize:
            why = "named by --quantize"
            return usual._replace(group=group, why=why, by=By.QUANTIZE, unsupported=False)
        decision = self._by_templates(usual, group)
        return decision._replace(follows=said.follows and decision.quantize)

    def _in_bf16(self, kept: Decision) -> Decision | None:
        """Keep the weights whose scheme is bf16."""
        settings = self._settings
        if kept.choice:
            why = "bf16 by your rules"
            return kept._replace(why=why, by=By.OWN_KEEP) if kept.choice.scheme == BF16 else None
        name = kept.tensor.name
        was_quantized = name in self._were_codes or self._in_reference.get(precision_group(name))
        is_linear = kept.kind.role in (Role.LINEAR, Role.FUSED_EXPERTS)
        is_linear |= bool(is_head(name) and was_quantized)
        has_scheme = settings.experts and experts_module(name)
        if not (settings.keeps_rest and is_linear) or has_scheme:
            return None
        subject = "the groups of your rules" if self._choices else "the experts"
        return kept._replace(why=f"only {subject} are quantized", by=By.RULE)

    def _by_family(
        self, kept: Decision, group: WeightGroup, stacks: Mapping[str, Tensor]
    ) -> Decision:
        """Decide by the rules alone. Under `By.FIXED`, nobody can overrule them."""
        tensor, kind = kept.tensor, kept.kind
        if kind.role is Role.FUSED_EXPERTS or len(tensor.shape) != 2:
            return self._of_fused_experts(kept, group, stacks)
        kept = kept._replace(by=By.RULE)
        if kind.role is not Role.LINEAR:
            return kept
        if ".experts." in tensor.name and self._rules.experts and group.layout == "keep":
            return _unsupported(kept, group)
        if self._kept_for_engine(tensor.name):
            return kept._replace(why=f"{self._settings.keep_for} does not load it in FP8")
        if self._rules.is_conv1d and group.scheme.name != "tensor" and not kind.own:
            return kept._replace(why=CONV1D)
        return kept._replace(group=group)

    def _of_fused_experts(
        self, kept: Decision, group: WeightGroup, stacks: Mapping[str, Tensor]
    ) -> Decision:
        experts = self._rules.experts
        if experts and group.layout == "keep":
            return _unsupported(kept, group)
        is_foreign = experts and experts.interleaved and self._settings.format.name != GPT_OSS
        is_known = group.layout != "keep" and not is_foreign
        if not (is_known and (fused := as_fused(kept.tensor, self._rules, stacks))):
            return kept._replace(why=_NO_LAYOUT)
        if group.layout != "split" and not group.fuses:
            text = "engines load this family's experts fused, and so not in the {} scheme"
            return kept._replace(why=text.format(group.scheme.name))
        decision = kept._replace(by=By.RULE, fused=fused)
        if kept.kind.own:
            return decision._replace(group=group) if kept.kind.role is Role.LINEAR else decision
        why = f"fused experts, written {EXPERT_LAYOUTS[group.layout]}"
        return decision._replace(group=group, why=why)

    def _by_templates(self, usual: Decision, group: WeightGroup) -> Decision:
        """Let the user's rules, the reference and the source overrule the family, in that order."""
        name, kind, choice = usual.tensor.name, usual.kind, usual.choice
        if self._is_stranded_table(name):
            why = "their table's scheme is another format's"
            return usual._replace(group=None, why=why, unsupported=False)
        if kind.own:
            return usual._replace(by=By.OWN_QUANTIZE if usual.quantize else By.OWN_KEEP)
        if choice and usual.quantize:
            return usual._replace(by=By.OWN_QUANTIZE)
        if choice and _names_head(choice) and is_head(name) and kind.role is not Role.TOWER:
            return usual._replace(group=group, why="named by your rules", by=By.OWN_QUANTIZE)
        is_for_engine = self._settings.keep_for and kind.role is Role.LINEAR and not usual.quantize
        if (quantize := self._in_reference.get(precision_group(name))) is not None:
            by, why = By.LIKE, "as in the reference"
        elif self._settings.source and not is_for_engine:
            by, why, quantize = By.SOURCE, "as in the source", name in self._were_codes
        else:
            return usual
        if quantize == usual.quantize:
            return usual._replace(by=by)
        return usual._replace(group=group if quantize else None, why=why, by=by, unsupported=False)

    def _is_stranded_table(self, name: str) -> bool:
        """In a quantized source, a table with a scheme of its own stays only if the format does."""
        source = self._settings.source
        if not source or name not in source.own_tables or self._in_reference:
            return False
        return not source.quant_config or source.quant_config.format != self._settings.format.name

    def _in_whole_groups(self, decisions: Sequence[Decision]) -> Iterator[Decision]:
        """Give the weights that engines fuse one precision."""
        unread = (d for d in decisions if d.tensor.dtype == "F64" and d.kind.role is Role.LINEAR)
        in_f64 = {precision_group(decision.tensor.name) for decision in unread}
        named = sorted((d for d in decisions if d.by > By.SOURCE), key=lambda d: d.by)
        leaders = {precision_group(decision.tensor.name): decision for decision in named}
        for decision in decisions:
            fused = precision_group(decision.tensor.name)
            leader = leaders.get(fused, decision)
            if decision.quantize and fused in in_f64:
                why = "engines fuse it with a weight in F64"
                yield decision._replace(group=None, why=why, by=By.FIXED)
            elif decision.by != By.FIXED and leader.quantize != decision.quantize:
                why = "engines fuse it with a module that you named"
                yield decision._replace(group=leader.group, why=why, by=leader.by, follows=True)
            else:
                yield decision

    def _if_possible(self, decision: Decision) -> Decision:
        """Keep what a served config skips, and what needs an input scale and can get none.

        A guessed scale could clip all inputs. Before the calibration, the weights that it will not
        reach are known to be the towers' and the multi-token-prediction layers'.
        """
        name, settings, rules = decision.tensor.name, self._settings, self._rules
        if not decision.group:
            return decision
        if decision.by <= By.RULE and not settings.allows(name):
            return decision._replace(group=None, why="as in the config", by=By.LIKE)
        if not needs_input_scale(decision):
            return decision
        was_missed = settings.reached is not None and input_group(name) not in settings.reached
        if was_missed or rules.in_tower(name) or rules.architecture.is_mtp(name):
            return decision._replace(group=None, why=UNREACHED, by=By.KEEP)
        return decision


def needs_input_scale(decision: Decision) -> bool:
    group = decision.group
    return bool(group and group.calibrated) and not is_table(decision.tensor.name)


def _names_head(choice: Choice) -> bool:
    """A wildcard does not take the head, which most people want in bf16."""
    return any(HEAD in pattern for pattern in choice.patterns)


def _unsupported(kept: Decision, group: WeightGroup) -> Decision:
    scheme = group.scheme.name if group.scheme.element.packed else "FP8"
    why = f"this family's experts are not known to load in {scheme} with these options"
    return kept._replace(why=why, unsupported=True)
