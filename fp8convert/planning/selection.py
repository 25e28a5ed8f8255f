"""Refuse a selection of weights that the user cannot have meant, and remark on the rest."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import prod

from fp8convert.engines.targets import HEAD, is_head
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import DYNAMIC, KEY, STATIC
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.messages import Note, some
from fp8convert.model.names import experts_module, fused_module, in_order, module_of
from fp8convert.model.patterns import check_patterns, unmatched
from fp8convert.model.rules import Role
from fp8convert.planning.assign import CONV1D, UNREACHED, By, Decision
from fp8convert.planning.request import BF16, UNIT, Choice
from fp8convert.planning.settings import Settings
from fp8convert.quant.arithmetic import Rounding
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.quant.schemes import ELEMENTS

_MATRIX = "2-D weight in bf16, fp16 or fp32"


def check_selection(decisions: Sequence[Decision], settings: Settings, label: str) -> None:
    request = settings.request
    _check_experts(decisions, settings, label)
    names = [d.tensor.name for d in decisions]
    matrices = [d.tensor.name for d in decisions if d.by != By.FIXED]
    check_patterns("--keep", request.keep, names, "tensor")
    check_patterns("--quantize", request.quantize, matrices, _MATRIX)
    for key in "keep", "quantize":
        said = (request.rules or {}).get(key, [])
        patterns = list(chain(*said.values())) if isinstance(said, dict) else said
        check_patterns(f"The rules' {key}", patterns, names, "tensor")
    check_groups(decisions, settings)
    _refuse_dense_unit_scales(decisions)
    if any(decision.quantize for decision in decisions):
        return
    if unreached := unreached_modules(decisions):
        raise Fp8ConvertError(
            f"A text reaches none of the weights to quantize, such as {some(unreached)}, so their "
            "inputs cannot be calibrated. Give --activations dynamic."
        )
    cause = _why_nothing(decisions, settings) if matrices else None
    cause = cause or f"it has no {_MATRIX}. Save it in one of those dtypes"
    raise Fp8ConvertError(f"Nothing in {label} would be quantized: {cause}.")


def _why_nothing(decisions: Sequence[Decision], settings: Settings) -> str:
    if lost := next(
        (d for d in decisions if d.tensor.dtype in ELEMENTS and d.by == By.FIXED), None
    ):
        return f"{lost.why}. `fp8convert dequantize` gives it in bf16"
    if any(decision.why == CONV1D for decision in decisions):
        return f"{CONV1D}. Add --scheme tensor"
    if settings.request.keep:
        return "--keep leaves no linear layer. Narrow it"
    if any(decision.by == By.OWN_KEEP for decision in decisions):
        return "the rules leave no linear layer. Narrow them"
    return "no weight is known as a decoder's linear layer. Name them with --quantize"


def _check_experts(decisions: Sequence[Decision], settings: Settings, label: str) -> None:
    dense = (d.tensor.name for d in decisions if d.quantize and not experts_module(d.tensor.name))
    if settings.format.name == GPT_OSS and (name := next(dense, None)):
        raise Fp8ConvertError(
            f"The {GPT_OSS} format holds only quantized experts, and not {name}. Leave it in bf16."
        )
    if not settings.experts or settings.reference or (settings.source and settings.is_mix):
        return
    if not any(decision.group is settings.experts for decision in decisions):
        matrices = (d for d in decisions if d.kind.role is not Role.OTHER)
        first = next((d for d in matrices if experts_module(d.tensor.name)), None)
        cause = (
            f"its experts stay as they are: {first.why}" if first else "it has no routed experts"
        )
        if first and first.quantize:
            cause = "the groups of the rules take all experts"
        raise Fp8ConvertError(f"--experts would change nothing in {label}, since {cause}. Drop it.")


def check_groups(decisions: Sequence[Decision], settings: Settings) -> None:
    """Refuse a group of the rules that changes nothing: a typo would go unseen."""
    if not settings.choices:
        return
    names = [d.tensor.name for d in decisions if len(d.tensor.shape) > 1]
    names += set(filter(None, map(fused_module, names)))
    members = defaultdict[int, list[Decision]](list)
    for decision in decisions:
        members[id(decision.choice)].append(decision)
    is_tied = settings.rules.architecture.tied or not any(map(is_head, names))
    for choice in settings.choices:
        number = settings.request.in_rules.groups.index(choice) + 1
        subject, has_head = f"Group {number} of the rules", any(HEAD in p for p in choice.patterns)
        if has_head and is_tied and choice.scheme != BF16:
            raise Fp8ConvertError(
                f"{subject} names {HEAD}, but this model has no head of its own: engines use its "
                "embedding, in bf16. Remove that pattern."
            )
        verb = "keep" if choice.scheme == BF16 else "match"
        check_patterns(f"{subject}: {verb}", choice.patterns, names, "weight")
        if cause := _why_idle(choice, members[id(choice)]):
            raise Fp8ConvertError(f"{subject} would change nothing, since {cause}.")
        _refuse_idle_patterns(subject, choice, decisions)


def _refuse_idle_patterns(subject: str, choice: Choice, decisions: Sequence[Decision]) -> None:
    """Refuse one pattern of several, if it matches only what no group would quantize."""
    if choice.scheme == BF16 or len(choice.patterns) < 2:
        return
    names = [d.tensor.name for d in decisions if d.quantize or d.by > By.RULE]
    names += set(filter(None, map(fused_module, names)))
    for pattern in unmatched(choice.patterns, names):
        raise Fp8ConvertError(
            f"{subject}: '{pattern}' matches only weights that stay as they are. Remove it, or "
            'name them under "quantize" too.'
        )


def _refuse_dense_unit_scales(decisions: Iterable[Decision]) -> None:
    for decision in decisions:
        name = decision.tensor.name
        is_unit = decision.group and decision.choice and decision.choice.unit_scales
        if is_unit and not experts_module(name):
            raise Fp8ConvertError(
                f'"{UNIT}" activations are for routed experts, and could clip the inputs of '
                f"{name}. Choose static, which calibrates them."
            )


def _why_idle(choice: Choice, members: Sequence[Decision]) -> str | None:
    """The user's own `keep` may empty a group."""
    if not members and not all(HEAD in pattern for pattern in choice.patterns):
        return "earlier groups take all of its weights. Put it before those"
    if choice.scheme == BF16 or any(d.quantize or d.by >= By.OWN_KEEP for d in members):
        return None
    if not members:
        return f"an earlier group matches {HEAD}. Put it before that"
    first = max(members, key=lambda decision: decision.kind.role is not Role.OTHER)
    can_add = first.by != By.FIXED and first.kind.role is not Role.LINEAR
    step = 'To quantize it all the same, name it under "quantize" too' if can_add else "Remove it"
    return f"{first.tensor.name} stays as it is: {first.why}. {step}"


def unreached_modules(decisions: Iterable[Decision]) -> list[str]:
    names = (decision.tensor.name for decision in decisions if decision.why is UNREACHED)
    return in_order({experts_module(name) or module_of(name) for name in names})


def selection_notes(decisions: Iterable[Decision]) -> list[Note]:
    subjects = defaultdict[tuple[str, bool], list[str]](list)
    for decision in decisions:
        if remark := _remark_on(decision):
            subjects[remark].append(decision.tensor.name)
    return [Note(text.format(some(names)), warning) for (text, warning), names in subjects.items()]


def _remark_on(decision: Decision) -> tuple[str, bool] | None:
    """Return a sentence with a place for the tensors' names, and whether it is a warning."""
    by, role, why = decision.by, decision.kind.role, decision.why
    if not decision.group and decision.tensor.dtype in ELEMENTS and by < By.LIKE:
        return f"These quantized weights become bf16, since {why}: {{}}.", True
    if decision.follows:
        return "Engines fuse modules that you named with others, so these follow: {}.", False
    if decision.kind.own and role is Role.LINEAR and by == By.RULE and not decision.group:
        return f"Your rules' quantize names these, but {why}: {{}}.", True
    if decision.unsupported or (by == By.FIXED and role is Role.FUSED_EXPERTS):
        return f"Experts stay as they are, since {why}: {{}}.", True
    if by == By.RULE and role is Role.UNKNOWN:
        return (
            "Kept, since no rule knows them: {}. If they are linear layers that your engine loads "
            "in FP8, name them with --quantize."
        ), True
    if decision.group and by == By.QUANTIZE and role in (Role.SENSITIVE, Role.TOWER):
        return "Quantized as asked, though engines may not load them in FP8: {}.", True
    return None


def source_notes(
    source: Checkpoint, settings: Settings, decisions: Sequence[Decision]
) -> Iterator[Note]:
    rules = source.rules
    if settings.source:
        yield from _changed_activations(source, decisions)
    elif source.quantization:
        yield Note(f"The source's tensors are not quantized, so its left-over {KEY} is replaced.")
    if settings.reference or settings.source:
        return
    if (family := rules.architecture.model_type) and not rules.known:
        yield Note(
            f"No rules name the family '{family}', so general ones choose the weights. "
            "`fp8convert plan` marks each guess, and --rules corrects them."
        )
    if settings.recipe_name == DEFAULT_RECIPE and rules.release_scales == "float":
        yield Note(
            "This family's FP8 releases have float scales; to match one, add --like RELEASE."
        )


def _changed_activations(source: Checkpoint, decisions: Iterable[Decision]) -> Iterator[Note]:
    if not (config := source.quant_config):
        return
    changes, linears = defaultdict[tuple[str, str], set[str]](set), set(source.linears)
    for decision in decisions:
        name, group = decision.tensor.name, decision.group
        if not group or name not in linears or group.calibrated:
            continue
        before, after = config.group_of(module_of(name)).activations, group.activations
        if STATIC in (before, after) or before not in (DYNAMIC, after):
            changes[before, after].add(experts_module(name) or module_of(name))
    for (before, after), modules in changes.items():
        after = after.replace(STATIC, "FP4 at a static scale of 1")
        text = f"Activations are {before} in the source, and {after} in the output"
        if len(source.all_schemes) > 1 or len(changes) > 1:
            text += f": {some(in_order(modules))}"
        step = " --activations static calibrates new scales." if before == STATIC else ""
        yield Note(f"{text}.{step}", warning=True)


def rounding_notes(settings: Settings, decisions: Iterable[Decision]) -> Iterator[Note]:
    if all(recipe.arithmetic.rounding is not Rounding.FIRST for recipe in settings.recipes):
        return
    wide = ("F16",) if settings.request.round_to_bf16 else ("F16", "F32")
    others = (d.tensor for d in decisions if d.quantize and d.tensor.dtype in wide)
    if other := next(others, None):
        text = (
            f"Recipe {settings.recipe_name} rounds to bf16, where its tool would round to the "
            f"dtype of {other.name}, {other.dtype}. The model is valid, but its bytes are not the "
            "tool's."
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
