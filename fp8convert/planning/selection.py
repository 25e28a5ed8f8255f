"""Which tensors are quantized. `By` lists who decides, from the weakest to the strongest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum, auto
from itertools import chain
from math import prod
from typing import NamedTuple

from fp8convert.engines.limits import EXPERT_LAYOUTS
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import KEY
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.messages import Note, some
from fp8convert.model.names import experts_module, precision_group, template_of
from fp8convert.model.patterns import Patterns, check_patterns
from fp8convert.model.rules import Classification, Role, Rules
from fp8convert.model.weights import Fused, as_fused
from fp8convert.planning.choices import Choices
from fp8convert.planning.defaults import engine_to_keep_for
from fp8convert.planning.like import follows_static_stacks, precisions_of, requantize_notes
from fp8convert.planning.target import choose_format
from fp8convert.quant.arithmetic import Rounding
from fp8convert.quant.dtypes import WEIGHT_DTYPES
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.quant.schemes import ELEMENTS
from fp8convert.storage.tensors import Tensor

_NO_ENGINE = "this family's experts are not known to load in {} with these options"
_NO_LAYOUT = (
    "no rule knows how these fused experts are laid out; --rules can describe experts.gate_up_proj "
    "and experts.down_proj"
)
_CONV1D = "its linear layers are stored as [in, out], which engines load only in the tensor scheme"
_MATRIX = "2-D weight in bf16, fp16 or fp32"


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
    quantize: bool
    why: str
    kind: Classification
    by: By
    fused: Fused | None = None  # of fused experts whose layout is known
    follows: bool = False  # a module that engines fuse it with decided for it
    unsupported: bool = False  # experts that no engine is known to load in FP8

    @property
    def guess(self) -> bool:
        return self.by == By.RULE and self.kind.guess


class Selector:
    def __init__(self, rules: Rules, choices: Choices, source: Checkpoint | None = None) -> None:
        self._rules, self._choices = rules, choices
        self._keep, self._quantize = Patterns(choices.keep), Patterns(choices.quantize)
        self._by_name = bool(choices.keep or choices.quantize or choices.rules or choices.like)
        self._like = precisions_of(choices.like) if choices.like else {}
        scheme, engine = choices.experts or choices.scheme, choices.engine_name
        # The format depends on whether experts are quantized, so this is the one without them.
        format = choose_format(choices, routed=False)[0].format
        self._keeper = engine_to_keep_for(choices, rules)
        self._keep_for_engine = rules.keep_for.get(self._keeper or "", Patterns(()))
        # How fused experts are written: split, out_in, in_out or keep.
        self.layout = rules.experts.layout(engine, format, scheme.name) if rules.experts else "keep"
        theirs = source.quant_config if source and choices.requantize else None
        unchanged = theirs and (theirs.format, theirs.scheme.name) == (format, choices.scheme.name)
        released = follows_static_stacks(choices, format)
        if (released or not engine) and (model := choices.like or (source if unchanged else None)):
            self.layout = model.experts_layout or self.layout
        self._interleaved = rules.experts is not None and rules.experts.interleaved
        if self._interleaved and format == GPT_OSS:
            self.layout = "out_in"
        # Engines load fused experts only in these schemes, unless a release shows otherwise.
        self._fuses = scheme.name in ("block", "channel") or bool(
            choices.encodings or format == GPT_OSS or released
        )
        self._scheme, self._format = scheme.name, format
        self._no_engine = _NO_ENGINE.format(scheme.name if scheme.element.packed else "FP8")
        # In a quantized source, tables with a scheme of their own stay only if the format does.
        self._carries_tables = bool(theirs and theirs.format == format)
        self._tables = source.own_tables if source else ()
        self._were_codes = source.schemes if source else {}

    def decide(self, tensors: Sequence[Tensor]) -> list[Decision]:
        named = {tensor.name: tensor for tensor in tensors}
        if not self._by_name:
            return _in_whole_groups(list(self._by_kind(tensors, named)))
        decisions = _in_whole_groups([self._decide_one(tensor, named) for tensor in tensors])
        leaders: dict[str, Decision] = {}
        for decision in sorted((d for d in decisions if d.by > By.SOURCE), key=lambda d: d.by):
            leaders[precision_group(decision.tensor.name)] = decision
        for at, decision in enumerate(decisions if leaders else ()):
            leader = leaders.get(precision_group(decision.tensor.name), decision)
            if decision.by != By.FIXED and leader.quantize != decision.quantize:
                why = "engines fuse it with a module that you named"
                decisions[at] = decision._replace(
                    quantize=leader.quantize, why=why, by=leader.by, follows=True
                )
        return decisions

    def _by_kind(
        self, tensors: Sequence[Tensor], named: Mapping[str, Tensor]
    ) -> Iterator[Decision]:
        """Decide once per name template, since the built-in rules treat all experts alike."""
        kinds: dict[tuple[str, str, bool], Decision] = {}
        for tensor in tensors:
            if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
                yield self._decide_one(tensor, named)
                continue
            key = template_of(tensor.name), tensor.dtype, tensor.name in self._were_codes
            if known := kinds.get(key):
                yield Decision(tensor, *known[1:])
            else:
                yield kinds.setdefault(key, self._decide_one(tensor, named))

    def _decide_one(self, tensor: Tensor, named: Mapping[str, Tensor]) -> Decision:
        kind, name = self._rules.classify(tensor), tensor.name
        if kind.role is Role.OTHER:
            return Decision(tensor, False, kind.why, kind, By.FIXED)
        if tensor.dtype not in WEIGHT_DTYPES and tensor.dtype not in ELEMENTS:
            why = f"the kernels do not read {tensor.dtype}"
            return Decision(tensor, False, why, kind, By.FIXED)
        if self._choices.keep and self._keep(name):
            return Decision(tensor, False, "named by --keep", kind, By.KEEP)

        fused, quantize, why = None, kind.role is Role.LINEAR, kind.why
        unsupported = False
        if kind.role is Role.FUSED_EXPERTS or len(tensor.shape) != 2:
            if self._rules.experts and self.layout == "keep":
                return Decision(tensor, False, self._no_engine, kind, By.FIXED, unsupported=True)
            unknown = self.layout == "keep" or (self._interleaved and self._format != GPT_OSS)
            if unknown or not (fused := as_fused(tensor, self._rules, named)):
                return Decision(tensor, False, _NO_LAYOUT, kind, By.FIXED)
            if self.layout != "split" and not self._fuses:
                scheme = self._scheme
                why = f"engines load this family's experts fused, and so not in the {scheme} scheme"
                return Decision(tensor, False, why, kind, By.FIXED)
            if not kind.own:
                quantize, why = True, f"fused experts, written {EXPERT_LAYOUTS[self.layout]}"
        elif quantize and ".experts." in name and self._rules.experts and self.layout == "keep":
            quantize, why, unsupported = False, self._no_engine, True
        elif quantize and self._keep_for_engine(name):
            quantize, why = False, f"{self._keeper} does not load it in FP8"
        elif quantize and self._rules.is_conv1d and self._scheme != "tensor" and not kind.own:
            quantize, why = False, _CONV1D

        if self._choices.quantize and self._quantize(name):
            return Decision(tensor, True, "named by --quantize", kind, By.QUANTIZE, fused)
        if self._choices.experts_only and not experts_module(name) and kind.role is Role.LINEAR:
            return Decision(tensor, False, "only the experts are quantized", kind, By.RULE)
        if name in self._tables and not (self._carries_tables or self._like):
            return Decision(
                tensor, False, "their table's scheme is another format's", kind, By.RULE
            )
        by, chosen = By.RULE, quantize
        kept_for_engine = self._keeper and not quantize and kind.role is Role.LINEAR
        if kind.own:
            by = By.OWN_QUANTIZE if quantize else By.OWN_KEEP
        elif self._like and (group := precision_group(name)) in self._like:
            by, chosen = By.LIKE, self._like[group]
        elif self._choices.requantize and not kept_for_engine:
            by, chosen = By.SOURCE, name in self._were_codes
        if chosen != quantize:
            why = "as in the reference" if by == By.LIKE else "as in the source"
        return Decision(tensor, chosen, why, kind, by, fused, False, unsupported and not chosen)


def _in_whole_groups(decisions: list[Decision]) -> list[Decision]:
    """Keep what engines fuse with a linear weight that the kernels cannot read."""
    unread = (d for d in decisions if d.tensor.dtype == "F64" and d.kind.role is Role.LINEAR)
    if not (groups := {precision_group(decision.tensor.name) for decision in unread}):
        return decisions
    return [
        decision._replace(quantize=False, why="engines fuse it with a weight in F64", by=By.FIXED)
        if decision.quantize and precision_group(decision.tensor.name) in groups
        else decision
        for decision in decisions
    ]


def check_selection(decisions: Sequence[Decision], choices: Choices, label: str) -> None:
    names = [d.tensor.name for d in decisions]
    matrices = [d.tensor.name for d in decisions if d.by != By.FIXED]
    check_patterns("--keep", choices.keep, names, "tensor")
    check_patterns("--quantize", choices.quantize, matrices, _MATRIX)
    for key in "keep", "quantize":
        own = (choices.rules or {}).get(key, [])
        patterns = list(chain(*own.values())) if isinstance(own, dict) else own
        check_patterns(f"The rules' {key}", patterns, names, "tensor")
    if not any(decision.quantize for decision in decisions):
        if not matrices:
            cause = f"it has no {_MATRIX}. Save it in one of those dtypes"
        elif lost := next(
            (d for d in decisions if d.tensor.dtype in ELEMENTS and d.by == By.FIXED), None
        ):
            cause = f"{lost.why}. `fp8convert dequantize` gives it in bf16"
        elif any(decision.why == _CONV1D for decision in decisions):
            cause = f"{_CONV1D}. Add --scheme tensor"
        elif choices.keep:
            cause = "--keep leaves no linear layer. Narrow it"
        else:
            cause = "no weight is known as a decoder's linear layer. Name them with --quantize"
        raise Fp8ConvertError(f"Nothing in {label} would be quantized: {cause}.")


def check_experts(decisions: Sequence[Decision], choices: Choices, label: str) -> None:
    routed = [
        d for d in decisions if experts_module(d.tensor.name) and d.kind.role is not Role.OTHER
    ]
    dense = (d.tensor.name for d in decisions if d.quantize and not experts_module(d.tensor.name))
    if choices.format == GPT_OSS and (name := next(dense, None)):
        raise Fp8ConvertError(
            f"The {GPT_OSS} format holds only quantized experts, and not {name}. Leave it in bf16."
        )
    if choices.experts and not choices.like and not any(d.quantize for d in routed):
        cause = (
            f"its experts stay as they are: {routed[0].why}"
            if routed
            else "it has no routed experts"
        )
        raise Fp8ConvertError(f"--experts would change nothing in {label}, since {cause}. Drop it.")


def selection_notes(decisions: Sequence[Decision]) -> list[Note]:
    subjects = defaultdict[tuple[str, bool], list[str]](list)
    for tensor, quantize, why, kind, by, _, follows, unsupported in decisions:
        if not quantize and tensor.dtype in ELEMENTS and by < By.LIKE:
            subjects[f"These quantized weights become bf16, since {why}: {{}}.", True].append(
                tensor.name
            )
        elif follows:
            text = "Engines fuse modules that you named with others, so these follow: {}."
            subjects[text, False].append(tensor.name)
        elif unsupported or (by == By.FIXED and kind.role is Role.FUSED_EXPERTS):
            subjects[f"Experts stay as they are, since {why}: {{}}.", True].append(tensor.name)
        elif by == By.RULE and kind.role is Role.UNKNOWN:
            text = (
                "Kept, since no rule knows them: {}. If they are linear layers that your engine "
                "loads in FP8, name them with --quantize."
            )
            subjects[text, True].append(tensor.name)
        elif quantize and by == By.QUANTIZE and kind.role in (Role.SENSITIVE, Role.TOWER):
            text = "Quantized as asked, though engines may not load them in FP8: {}."
            subjects[text, True].append(tensor.name)
    return [Note(text.format(some(names)), warning) for (text, warning), names in subjects.items()]


def choice_notes(
    source: Checkpoint, choices: Choices, decisions: Sequence[Decision]
) -> Iterator[Note]:
    rules = source.rules
    if choices.requantize:
        yield from requantize_notes(
            source, choices, {d.tensor.name for d in decisions if d.quantize}
        )
    elif source.quantization:
        yield Note(f"The source's tensors are not quantized, so its left-over {KEY} is replaced.")
    if not (choices.like or choices.requantize):
        if (family := rules.architecture.model_type) and not rules.known:
            yield Note(
                f"No rules name the family '{family}', so general ones choose the weights. "
                "`fp8convert plan` marks each guess, and --rules corrects them."
            )
        if choices.recipe_name == DEFAULT_RECIPE and rules.release_scales == "float":
            yield Note(
                "This family's FP8 releases have float scales; to match one, add --like RELEASE."
            )
    if any(
        one.arithmetic.rounding is Rounding.FIRST
        for one in (choices.recipe, *choices.other_recipes)
    ):
        wide = ("F16",) if choices.round_to_bf16 else ("F16", "F32")
        others = (d.tensor for d in decisions if d.quantize and d.tensor.dtype in wide)
        if other := next(others, None):
            text = (
                f"Recipe {choices.recipe_name} rounds to bf16, where its tool would round to the "
                f"dtype of {other.name}, {other.dtype}. The model is valid, but its bytes are not "
                "the tool's."
            )
            yield Note(text, warning=True)


def share_quantized(decisions: Iterable[Decision]) -> float:
    """Of the weights in linear layers and experts, leaving out those that the user keeps."""
    counts = {True: 0, False: 0}
    for decision in decisions:
        is_linear = decision.kind.role in (Role.LINEAR, Role.FUSED_EXPERTS)
        if decision.quantize or (is_linear and decision.by not in (By.OWN_KEEP, By.KEEP)):
            counts[decision.quantize] += prod(decision.tensor.shape)
    return counts[True] / max(counts[True] + counts[False], 1)
