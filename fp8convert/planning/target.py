"""Choose a format and blocks that engines load."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from fp8convert.engines.engines import (
    DENSE,
    ENGINES,
    EXPERTS,
    SchemeUse,
    reads,
    was_read,
    why_unread,
)
from fp8convert.engines.limits import Linear, in_parts, is_misread_on_cpu
from fp8convert.engines.targets import HEAD, is_head
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import FORMATS, has_static_form
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.messages import Note, listed
from fp8convert.model.names import rows_must_be_on_grid
from fp8convert.model.weights import Parameter
from fp8convert.planning.assign import Decision
from fp8convert.planning.request import ALL_EXPERTS
from fp8convert.planning.settings import Settings, WeightGroup
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.schemes import BLOCK_128, CHANNEL, WHOLE, Block, Scheme

_AUTO_BLOCKS = (BLOCK_128, Block(64, 64), Block(32, 32))
_BLOCK_SUPPORT = (
    "transformers takes any size, SGLang those of 16 rows or more, and vLLM square ones with its "
    "Triton kernel; LMDeploy, FastDeploy and TensorRT-LLM load only 128x128."
)
_RAGGED = "On a CPU, transformers refuses such a weight, or silently loads wrong values."


class Use(NamedTuple):
    """The weights that a group quantizes in the routed experts, or outside them."""

    group: WeightGroup
    routed: bool
    weights: Sequence[Linear] = ()  # with one expert for each layer


def uses_in(settings: Settings, decisions: Sequence[Decision] | None) -> list[Use]:
    """Without decisions, as for a stream, assume that each group has weights."""
    rest, experts = settings.rest, settings.experts
    weights = defaultdict[tuple[WeightGroup, bool], list[Linear]](list)
    if decisions is None:
        weights.update({(group, group.choice.routed): [] for group in settings.named})
        has_own = experts or any(choice.patterns == (ALL_EXPERTS,) for choice in settings.choices)
        if not (has_own or settings.keeps_rest) and rest.layout != "keep":
            weights[rest, True] = []
    tables = settings.source.own_tables if settings.source else ()
    for decision in decisions or ():
        name = decision.tensor.name
        if decision.group and name not in tables:
            linear = _linear_of(decision)
            weights[decision.group, linear.routed].append(linear)
    if experts:
        weights.setdefault((experts, True), [])
    is_assumed = decisions is None and not settings.keeps_rest
    if is_assumed or not weights or (rest, True) in weights:
        weights.setdefault((rest, False), [])
    model = settings.rules.architecture
    return [Use(*key, in_parts(linears, model)) for key, linears in weights.items()]


def _linear_of(decision: Decision) -> Linear:
    tensor, fused = decision.tensor, decision.fused
    if not fused:
        return Linear(tensor.name, tensor.shape[0], tensor.shape[1], ".experts." in tensor.name)
    rows, cols = Parameter(tensor, fused=fused).shape
    name = f"{fused.module}.0.{fused.parts[0]}.weight"
    return Linear(name, rows // len(fused.parts), cols, routed=True)


def choose_blocks(
    settings: Settings, uses: Sequence[Use]
) -> tuple[dict[WeightGroup, Scheme], list[Note]]:
    """Settle each group's block. All groups that leave it to the shapes get the same one."""
    alike = defaultdict[tuple[Scheme, str | None], list[Use]](list)
    for use in uses:
        _refuse_partial_groups(use)
        scheme = use.group.scheme.plain
        if not settings.in_full and scheme.block.cols != WHOLE:
            alike[scheme, use.group.why].append(use)
    sized, notes = dict[WeightGroup, Scheme](), []
    for (scheme, why), members in alike.items():
        weights = [weight for use in members for weight in use.weights]
        block, found = _choose_block(scheme, why, settings, weights)
        sized |= {use.group: use.group.scheme.with_block(block) for use in members}
        notes += found
    return sized, notes


def _refuse_partial_groups(use: Use) -> None:
    scheme = use.group.scheme
    for weight in use.weights if scheme.element.packed else ():
        if weight.cols % scheme.block.cols:
            raise Fp8ConvertError(
                f"{weight.name} [{weight.rows}, {weight.cols}] has no whole groups of "
                f"{scheme.block.cols}, which {scheme.name} needs. Name it with --keep."
            )


def _choose_block(
    scheme: Scheme, chosen: str | None, settings: Settings, weights: Collection[Linear]
) -> tuple[Block, list[Note]]:
    """Use 128x128, unless a block was chosen or no engine could serve these shapes with it."""
    engine = settings.reader.target
    sizes = [block for block in _AUTO_BLOCKS if not engine or engine.takes(block)]
    if settings.format.why_not([scheme.with_block(sizes[-1])], []):
        sizes = sizes[:1]
    fitting = next((block for block in sizes if not _obstacle(weights, block, settings)), None)
    block = scheme.block if chosen or not scheme.is_block else fitting or BLOCK_128
    notes = _notes_on_edges(weights, block, fitting)
    if block != BLOCK_128 and scheme.is_block:
        why = chosen or f"since {_obstacle(weights, BLOCK_128, settings)}"
        notes.insert(0, Note(f"Blocks are {block}, {why}. {_BLOCK_SUPPORT}", warning=bool(chosen)))
    return block, notes


def _notes_on_edges(weights: Collection[Linear], block: Block, fitting: Block | None) -> list[Note]:
    if obstacle := _unservable(weights, block):
        step = f"--block {fitting} fits" if fitting else "Name such weights with --keep"
        text = (
            f"Serving engines will not load this output, or load wrong scales, since {obstacle}. "
            f"{_RAGGED} {step}."
        )
        return [Note(text, warning=True)]
    if ragged := next((weight for weight in weights if weight.rows % block.rows), None):
        text = f"{_off_grid(ragged, block)}. Serving engines accept that. {_RAGGED}"
        return [Note(text, warning=True)]
    return []


def why_no_block(settings: Settings, weights: Collection[Linear]) -> str | None:
    """Describe a weight that is off the grid, if none of the usual blocks suits them all."""
    obstacles = [_obstacle(weights, block, settings) for block in _AUTO_BLOCKS]
    return obstacles[-1] if all(obstacles) else None


def _obstacle(weights: Collection[Linear], block: Block, settings: Settings) -> str | None:
    """Describe a weight for which `--block auto` passes over this block."""
    if obstacle := _unservable(weights, block):
        return obstacle
    reader, is_fp8 = settings.reader, settings.format.name == FP8
    for_transformers = reader.is_default or reader.engine_name == "transformers"
    if for_transformers and is_fp8 and is_misread_on_cpu((weight, block) for weight in weights):
        return _off_grid(next(weight for weight in weights if weight.rows % block.rows), block)
    return None


def _unservable(weights: Collection[Linear], block: Block) -> str | None:
    """Describe the first weight that engines refuse. They split activations by whole blocks."""
    for weight in weights:
        ragged_rows = weight.rows % block.rows and rows_must_be_on_grid(weight.name)
        if ragged_rows or weight.cols % block.cols:
            return _off_grid(weight, block)
    return None


def _off_grid(weight: Linear, block: Block) -> str:
    return f"{weight.name} [{weight.rows}, {weight.cols}] is off the {block} grid"


class Formats:
    """Finds the first format that holds the groups, and that an engine loads."""

    def __init__(self, settings: Settings, forced: str | None, preferred: str | None) -> None:
        self._settings, self._engine = settings, settings.reader.engine
        self._engines = [self._engine] if self._engine else list(ENGINES.values())
        if settings.reader.is_default:  # `verify` fails what transformers alone loads
            self._engines = [engine for engine in self._engines if engine.on_grid]
        # compressed-tensors is the usual format for FP4, and the only one in which all engines
        # agree on the names of static scales. ModelOpt's is no usual one for FP8.
        usual = [FP8, COMPRESSED_TENSORS]
        if any(group.scheme.element.packed or group.calibrated for group in settings.groups):
            usual = [COMPRESSED_TENSORS, FP8, MODELOPT]
        first = [preferred] if preferred and preferred != GPT_OSS else []
        self._usual = list(dict.fromkeys(first + usual))
        self._allowed = [forced] if forced else self._usual

    def likeliest(self) -> str:
        """The format, if each group has weights and only that of --experts has routed ones."""
        uses = uses_in(self._settings, None)  # no group has a layout for experts yet
        return self._first_loading(uses) or self._allowed[0]

    def choose(self, uses: Sequence[Use]) -> tuple[str, list[Note]]:
        _refuse_static(uses)
        if not (format := self._first_loading(uses)):
            raise Fp8ConvertError(
                f"{self._refusal(uses)}. The nearest that loads is {self._nearest(uses)}."
            )
        first = self._allowed[0]
        if format == first or not FORMATS[first].writable:
            return format, []
        cause = f"{self._subject.lower()} this in {first}"
        return format, [] if self._settings.named else [Note(f"The format is {format}: {cause}.")]

    @property
    def _subject(self) -> str:
        return f"{self._engine.name} does not load" if self._engine else "No engine loads"

    def _first_loading(self, uses: Sequence[Use]) -> str | None:
        e8m0 = _has_e8m0_scales(uses)
        formats = [name for name in self._allowed if self._loads(name, uses, e8m0)]
        # If no engine takes the head or the mix in any of them, the verdicts will say so.
        wanted = list(_scheme_uses(uses))
        whole = (
            f for f in formats for engine in self._engines if not why_unread(engine, f, wanted)
        )
        return next(chain(whole, formats), None)

    def _loads(self, format: str, uses: Sequence[Use], e8m0: bool) -> bool:
        if _why_unwritable(format, uses):
            return False
        if e8m0 and not FORMATS[format].e8m0_scales:
            return False
        return format == GPT_OSS or any(
            (engine is self._engine and format == engine.own_format)
            or all(reads(engine, format, g.scheme, routed, g.calibrated) for g, routed, _ in uses)
            for engine in self._engines
            if engine.e8m0 or not e8m0
        )

    def _refusal(self, uses: Sequence[Use]) -> str:
        first, subject, engine = self._allowed[0], self._subject, self._engine
        where = f"in the {' or the '.join(self._allowed)} format"
        fault = _why_unwritable(first, uses) if len(self._allowed) == 1 else None
        if fault and (self._settings.named or first == MODELOPT):
            return f"fp8convert cannot write {self._described(uses)} {where}: {fault}"
        schemes, static = (use.group.scheme for use in uses), _is_static(uses)
        if engine and not was_read(engine, first, schemes, static):
            subject = f"{engine.name} is not known to load"
        return f"{subject} {self._described(uses)} {where}"

    def _described(self, uses: Sequence[Use]) -> str:
        names = list(dict.fromkeys(use.group.label for use in uses))
        experts, has_dense = self._settings.experts, not all(use.routed for use in uses)
        if self._settings.named and len(names) > 1:
            text, experts = f"a mix of {listed(names, 'and')}", None
        else:
            text = f"the {min(uses, key=lambda use: use.routed).group.scheme.name} scheme"
        if _has_e8m0_scales(uses):
            text += " with e8m0 scales"
        if experts and has_dense:
            text += f" and {experts.scheme.name} experts"
        return f"{text} with static activations" if _is_static(uses) else text

    def _nearest(self, uses: Sequence[Use]) -> str:
        fp32, e8m0 = "--scale-dtype fp32", _has_e8m0_scales(uses)
        last = ["--scheme block --format", FP8]
        if _is_static(uses):
            last.append("--activations dynamic")
        options = (
            *(fp32 for name in self._allowed if self._loads(name, uses, False)),
            *(f"--format {name}" for name in self._usual if self._loads(name, uses, e8m0)),
            *(f"--format {name} {fp32}" for name in self._usual if self._loads(name, uses, False)),
            *(["one scheme for all groups"] if self._settings.named else []),
            " ".join([*last, fp32] if e8m0 else last),
        )
        return options[0]


def _scheme_uses(uses: Iterable[Use]) -> Iterator[SchemeUse]:
    for group, routed, weights in uses:
        activations = STATIC if group.calibrated else DYNAMIC
        yield SchemeUse(EXPERTS if routed else DENSE, group.scheme.name, activations)
        if any(is_head(weight.name) for weight in weights):
            yield SchemeUse(HEAD, group.scheme.name, activations)


def _why_unwritable(name: str, uses: Sequence[Use]) -> str | None:
    format = FORMATS[name]
    for group in (use.group for use in uses):
        if not format.has_activations(group.scheme, group.calibrated):
            kind = "has no" if group.calibrated else "needs"
            return f"its {group.scheme.name} scheme {kind} --activations static"
    kinds = {(use.group.scheme.plain, use.group.calibrated) for use in uses}
    if name == FP8 and len(kinds) > len({scheme for scheme, _ in kinds}):
        return "its config has one kind of activations for all weights"
    dense = [use.group.scheme for use in uses if not use.routed]
    return format.why_not(dense, [use.group.scheme for use in uses if use.routed])


def _is_static(uses: Iterable[Use]) -> bool:
    return any(use.group.calibrated for use in uses)


def _has_e8m0_scales(uses: Iterable[Use]) -> bool:
    """Return whether e8m0 scales were chosen, as opposed to being required by the scheme."""
    chosen = (use.group.recipe for use in uses if not use.group.scheme.fixed_scales)
    return any(recipe.arithmetic.scale_dtype is ScaleDtype.E8M0 for recipe in chosen)


def _refuse_static(uses: Iterable[Use]) -> None:
    """vLLM and SGLang refuse these, or would ignore the scales."""
    for group, routed, _ in sorted(uses, key=lambda use: use.routed):
        if group.calibrated and not has_static_form(group.scheme):
            raise Fp8ConvertError(
                f"The {group.scheme.name} scheme has no static activations: engines scale its "
                "inputs group by group, as they come. Choose --scheme tensor, channel or nvfp4, or "
                "give --activations dynamic."
            )
        if group.calibrated and routed and group.scheme.block == CHANNEL:
            raise Fp8ConvertError(
                "Engines load no routed experts in the channel scheme with static activations. "
                "Choose --scheme tensor, or give --activations dynamic."
            )
