"""Which tensors are quantized: the rules, then `--like`, then `--keep` and `--quantize`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from fp8convert.checkpoint.header import DTYPE_BITS, Tensor
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.model.experts import Fused, as_fused
from fp8convert.model.fusions import precision_group
from fp8convert.model.names import Patterns, is_later_expert, template_of
from fp8convert.model.rules import Role, Rules, Verdict
from fp8convert.planning.choices import Choices
from fp8convert.planning.like import experts_layout_of, precisions_of
from fp8convert.quant.backend import Dtype

# What FP8, GPTQ, AWQ, bitsandbytes, compressed-tensors and MXFP4 store beside or for a weight.
_OF_QUANTIZED = re.compile(
    r"\.(weight_scale_inv|weight_scale|weight_packed|qweight|absmax|SCB|\w+_proj_blocks)$"
)
_MATRIX = "2-D weight in bf16, fp16 or fp32"
_FOLLOWS = "engines fuse it with a module that you named"

# Who decided, in rising order. In a group that engines fuse, the highest decides for all.
_FIXED, _RULE, _LIKE, _OWN_QUANTIZE, _OWN_KEEP, _QUANTIZE, _KEEP = range(-1, 6)


class Decision(NamedTuple):
    tensor: Tensor
    quantize: bool
    why: str
    verdict: Verdict
    rank: int
    fused: Fused | None = None  # of fused experts whose layout is known

    @property
    def guess(self) -> bool:
        return self.rank == _RULE and self.verdict.guess


class Selector:
    def __init__(self, rules: Rules, choices: Choices) -> None:
        self._rules, self._choices = rules, choices
        self._keep, self._quantize = Patterns(choices.keep), Patterns(choices.quantize)
        self._by_name = bool(choices.keep or choices.quantize or choices.rules or choices.like)
        self._like = precisions_of(choices.like) if choices.like else {}
        experts, engine = rules.experts, choices.engine_name or ""
        # How fused experts are written: split, out_in, in_out or keep.
        self.layout = experts.write_for.get(engine, experts.write) if experts else "keep"
        if choices.like and not choices.engine:
            self.layout = experts_layout_of(choices.like) or self.layout

    def decide(self, tensors: Sequence[Tensor]) -> list[Decision]:
        named = {tensor.name: tensor for tensor in tensors}
        decisions = (
            [self._alone(tensor, named) for tensor in tensors]
            if self._by_name
            else list(self._by_kind(tensors, named))
        )
        leaders: dict[str, Decision] = {}
        for decision in sorted((d for d in decisions if d.rank > _RULE), key=lambda d: d.rank):
            leaders[precision_group(decision.tensor.name)] = decision
        for at, decision in enumerate(decisions if leaders else ()):
            leader = leaders.get(precision_group(decision.tensor.name), decision)
            if decision.rank != _FIXED and leader.quantize != decision.quantize:
                decisions[at] = decision._replace(
                    quantize=leader.quantize, why=_FOLLOWS, rank=leader.rank
                )
        return decisions

    def _by_kind(
        self, tensors: Sequence[Tensor], named: Mapping[str, Tensor]
    ) -> Iterator[Decision]:
        """The built-in rules tell no expert from another, so one decision serves for thousands."""
        kinds: dict[tuple[str, str], Decision] = {}
        for tensor in tensors:
            if len(tensor.shape) != 2 or not tensor.name.endswith(".weight"):
                yield self._alone(tensor, named)
            elif known := kinds.get(kind := (template_of(tensor.name), tensor.dtype)):
                yield Decision(tensor, *known[1:])
            else:
                yield kinds.setdefault(kind, self._alone(tensor, named))

    def _alone(self, tensor: Tensor, named: Mapping[str, Tensor]) -> Decision:
        verdict, name = self._rules.judge(tensor), tensor.name
        if verdict.role is Role.OTHER:
            return Decision(tensor, False, verdict.why, verdict, _FIXED)
        if tensor.dtype not in Dtype.__members__:
            return Decision(
                tensor, False, f"the kernels do not read {tensor.dtype}", verdict, _FIXED
            )
        if self._choices.keep and self._keep(name):
            return Decision(tensor, False, "named by --keep", verdict, _KEEP)

        fused, quantize, why = None, verdict.role is Role.LINEAR, verdict.why
        if verdict.role is Role.FUSED_EXPERTS or len(tensor.shape) != 2:
            fused = None if self.layout == "keep" else as_fused(tensor, self._rules, named)
            if reason := self._why_not_fused(fused):
                return Decision(tensor, False, reason, verdict, _FIXED)
            if not verdict.own:
                quantize, why = True, f"fused experts, {_WRITTEN[self.layout]}"
        elif quantize and ".experts." in name and self._rules.experts and self.layout == "keep":
            quantize, why = False, _NO_ENGINE

        if self._choices.quantize and self._quantize(name):
            return Decision(tensor, True, "named by --quantize", verdict, _QUANTIZE, fused)
        if verdict.own:
            return Decision(
                tensor, quantize, why, verdict, _OWN_QUANTIZE if quantize else _OWN_KEEP, fused
            )
        if self._like and (theirs := self._like.get(precision_group(name))) is not None:
            why = why if theirs == quantize else "as in the reference"
            return Decision(tensor, theirs, why, verdict, _LIKE, fused)
        return Decision(tensor, quantize, why, verdict, _RULE, fused)

    def _why_not_fused(self, fused: Fused | None) -> str | None:
        block = self._choices.block
        if self._rules.experts and self.layout == "keep":
            return _NO_ENGINE
        if fused is None:
            return _NO_LAYOUT
        if self.layout != "split" and block and block.scheme != "block":
            return (
                f"engines load this family's experts fused, and so not in the {block.scheme} scheme"
            )
        return None


_WRITTEN = {
    "split": "written one by one",
    "out_in": "written as [E, out, in]",
    "in_out": "written as [E, in, out]",
}
_NO_ENGINE = "no engine is known to load this family's experts in FP8"
_NO_LAYOUT = (
    "no rule knows how these fused experts are laid out; --rules can describe experts.gate_up_proj "
    "and experts.down_proj"
)


def check_selection(decisions: Sequence[Decision], choices: Choices, label: str) -> list[Note]:
    """Refuses a selection that cannot be meant, and says what is surprising in another."""
    matrices = [d.tensor.name for d in decisions if d.rank != _FIXED]
    check_patterns("--keep", choices.keep, [d.tensor.name for d in decisions], "tensor")
    check_patterns("--quantize", choices.quantize, matrices, _MATRIX)
    for key in "keep", "quantize":
        own = (choices.rules or {}).get(key, [])
        patterns = (
            [one for listed in own.values() for one in listed] if isinstance(own, dict) else own
        )
        check_patterns(f"The rules' {key}", patterns, [d.tensor.name for d in decisions], "tensor")
    if not any(decision.quantize for decision in decisions):
        if not matrices:
            cause = f"it has no {_MATRIX}. Save it in one of those dtypes"
        elif choices.keep:
            cause = "--keep leaves no linear layer. Narrow it"
        else:
            cause = "no weight is known as a decoder's linear layer. Name them with --quantize"
        raise Fp8ConvertError(f"Nothing in {label} would be quantized: {cause}.")

    subjects = defaultdict[tuple[str, bool], list[str]](list)
    for tensor, quantize, why, verdict, rank, _ in decisions:
        if why is _FOLLOWS:
            text = "Engines fuse modules that you named with others, so these follow: {}."
            subjects[text, False].append(tensor.name)
        elif why is _NO_ENGINE or (rank == _FIXED and verdict.role is Role.FUSED_EXPERTS):
            subjects[f"Experts stay as they are, since {why}: {{}}.", True].append(tensor.name)
        elif rank == _RULE and verdict.role is Role.UNKNOWN:
            text = (
                "Kept, since no rule knows them: {}. If they are linear layers that your engine "
                "loads in FP8, name them with --quantize."
            )
            subjects[text, True].append(tensor.name)
        elif quantize and rank == _QUANTIZE and verdict.role in (Role.SENSITIVE, Role.TOWER):
            text = "Quantized as asked, though engines may not load them in FP8: {}."
            subjects[text, True].append(tensor.name)
    return [Note(text.format(some(names)), warning) for (text, warning), names in subjects.items()]


def refuse_quantized(tensor: Tensor, label: str) -> None:
    """The tensors decide this, because trainers leave a base model's quantization_config behind."""
    narrow_float = tensor.dtype.startswith("F") and DTYPE_BITS[tensor.dtype] <= 8
    packed = tensor.dtype[0] in "IU" and tensor.name.endswith(".weight")
    if (
        narrow_float
        or packed
        or (not tensor.name.endswith(".weight") and _OF_QUANTIZED.search(tensor.name))
    ):
        back = "; for FP8, `fp8convert dequantize` gives one back"
        raise Fp8ConvertError(
            f"{label} is already quantized: it has {tensor.name} ({tensor.dtype}). "
            f"Convert the bf16, fp16 or fp32 model that it was made from{back}."
        )


def check_patterns(flag: str, patterns: Sequence[str], names: Sequence[str], kind: str) -> None:
    for pattern in patterns:
        if not any(map(Patterns([pattern]), names)):
            raise Fp8ConvertError(
                f"{flag} '{pattern}' matches no {kind}. {_nearest(pattern, names)}"
                "Give a glob over whole dotted parts, such as down_proj or 'layers.0.*'."
            )


def _nearest(pattern: str, names: Sequence[str]) -> str:
    from difflib import get_close_matches

    length = pattern.count(".") + 1
    # Later experts have nothing new, and there are too many to compare.
    parts = (name.split(".") for name in names if not is_later_expert(name))
    runs = {".".join(name[i : i + length]) for name in parts for i in range(len(name))}
    nearest = get_close_matches(pattern, runs, cutoff=0.5)
    return f"The nearest names: {some(nearest)}. " if nearest else ""
