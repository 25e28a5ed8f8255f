"""What each tensor of the source becomes, and the jobs that fill it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.encoding import input_scale_name
from fp8convert.model.names import is_table, scale_groups
from fp8convert.model.weights import Parameter, Weight, is_transposed_in_bf16
from fp8convert.planning.assign import Decision
from fp8convert.planning.input_scales import scale_bytes
from fp8convert.planning.settings import Settings, StaticScales, WeightGroup
from fp8convert.planning.stacks import Stack, stacks_of
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.schemes import ELEMENTS, TENSOR
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.jobs import Job, ScaleGroup, can_keep_codes

# Finds the codes that a calibration chose for a weight of the output, if it did.
Rounded = Callable[[Weight], Weight | None]


class Unit(NamedTuple):
    """A parameter of the output. Its tensors lie in one shard."""

    output: Parameter
    fill: bytes | Callable[[Parameter], Iterable[Job]]  # its bytes, or its jobs once it has offsets
    source: str = ""  # the file that it comes from, if any
    group: WeightGroup | None = None  # if it is quantized here


def outputs_of(
    decision: Decision, settings: Settings, slabs: int = 1, turned: bool = False
) -> list[Parameter]:
    """Return one parameter or, when fused experts are split, one per module of each expert.

    A source's `slabs` stay, since no block can be made from two of them. Fused experts that are
    `turned` change their last two sides as they become bf16.
    """
    tensor, fused, group = decision.tensor, decision.fused, decision.group
    if not group:
        return [Parameter(_unquantized(tensor, settings, turned))]
    encoding = group.encoding
    if slabs > 1 and encoding.scheme.block == TENSOR:
        raise Fp8ConvertError(
            f"{tensor.name} is a stack of slabs with their own scales, which cannot become "
            "one. Choose another scheme, or run `fp8convert dequantize` first."
        )
    if slabs > 1 and tensor.shape[0] // slabs % encoding.scheme.block.rows:
        encoding = encoding._replace(scheme=replace(encoding.scheme, slabs=slabs))
    if not fused:
        return [encoding.parameter(tensor.name, tensor.shape)]
    source = Parameter(tensor, fused=fused)
    if group.layout == "split":
        return [encoding.parameter(w.name, w.values.shape) for w in source.weights(split=True)]
    fused = fused._replace(in_out=group.layout == "in_out")
    shape = source.shape[::-1] if fused.in_out else source.shape
    return [encoding.parameter(tensor.name, (tensor.shape[0], *shape), fused)]


def input_scale_of(output: Parameter, group: WeightGroup, settings: Settings) -> Tensor | None:
    """Return the static scale of a weight's inputs, if it gets one."""
    name, encoding, like = output.tensor.name, group.encoding, settings.reference
    if not (encoding.input_scale and output.scales) or is_table(name):
        return None
    shape = output.tensor.shape[:1] if output.fused else encoding.scalar
    usual = Tensor(input_scale_name(name, encoding.input_scale), "F32", shape)
    if output.global_scale or not (like and (theirs := like.input_scale(name))):
        return usual
    # Where FP8 weights are stored as the reference's are, so are their inputs' scales.
    scales = like.parameter(output.tensor).scales
    alike = scales and scales[:3] == output.scales[:3]
    fits = theirs.dtype in ("F32", "BF16") and prod(theirs.shape) in (1, prod(shape))
    return Tensor(*theirs[:3]) if alike and fits else usual


def _unquantized(tensor: Tensor, settings: Settings, turned: bool) -> Tensor:
    name, dtype, shape = tensor.name, tensor.dtype, tensor.shape
    if settings.source and prod(shape) == 1 and name.endswith((".k_scale", ".v_scale")):
        return tensor._replace(shape=settings.format.tensor_scale_shape)
    if turned:
        return tensor._replace(dtype="BF16", shape=(shape[0], shape[2], shape[1]))
    # Routing needs this bias in fp32, and trainers serve it so.
    rounded = settings.request.round_to_bf16 and not name.endswith("e_score_correction_bias")
    if dtype in ELEMENTS or (rounded and dtype == "F32"):
        return tensor._replace(dtype="BF16")
    return tensor


class Units:
    """Pair each output with the source weights that fill it."""

    def __init__(
        self, source: Checkpoint, settings: Settings, scales: StaticScales, rounded: Rounded | None
    ) -> None:
        self._source, self._settings, self._scales = source, settings, scales
        self._rounded = rounded
        self._old_schemes = source.unmerged.schemes
        self._origins: dict[str, Tensor | Weight] = {}  # what each output is made from
        self._sharing: list[str] = []  # the outputs that share a scale with others
        self._fill = self._jobs  # bound once, and not for each of a million units

    def of_all(self, decisions: Sequence[Decision]) -> list[list[Unit]]:
        """Return each decision's units. A stack's is that of its first member."""
        joined: dict[str, list[Unit]] = {}
        for stack in stacks_of(decisions, self._settings):
            joined |= {member.name: [] for member in stack.members}
            first = stack.members[0]
            joined[first.name] = [
                Unit(stack.output, partial(self._joins, stack), first.file, stack.group)
            ]
        return [
            joined[name] if (name := decision.tensor.name) in joined else self._of(decision)
            for decision in decisions
        ]

    def _joins(self, stack: Stack, output: Parameter) -> Iterator[Job]:
        for member, target in zip(stack.members, output.weights(split=True), strict=True):
            source = self._source.parameter(member).matrix()
            if source.scheme or target.scheme:
                yield self._job(source, target, ())
            else:
                is_copy = member.dtype == target.tensor.dtype
                yield Job(source, target, None if is_copy else Dtype.BF16)

    def _of(self, decision: Decision) -> list[Unit]:
        tensor, group, model = decision.tensor, decision.group, self._source
        old, turned = self._old_schemes.get(tensor.name), self._is_turned(tensor)
        outputs = outputs_of(decision, self._settings, old.slabs if old else 1, turned)
        if not (group or tensor.dtype in ELEMENTS):
            return [Unit(outputs[0], partial(copies, Parameter(tensor)), tensor.file)]
        if group and tensor.name in model.own_tables and not self._settings.reference:
            return [copied(model.parameter(tensor))]
        origins: Iterable[Tensor | Weight] = [tensor]
        if decision.fused and group and group.layout == "split":
            origins = model.parameter(tensor).weights(split=True)
        units = []
        for origin, output in zip(origins, outputs, strict=True):
            units.append(Unit(output, self._fill, tensor.file, group))
            self._origins[output.tensor.name] = origin
            if output.global_scale or (output.scheme and output.scheme.shared):
                self._sharing.append(output.tensor.name)
            if group and (scale := input_scale_of(output, group, self._settings)):
                values = scale_bytes(scale, tensor.name, group, self._scales)
                units.append(Unit(Parameter(scale), values))
        return units

    def _jobs(self, output: Parameter) -> Iterable[Job]:
        name = output.tensor.name
        group, origin = self._groups.get(name, ()), self._origins[name]
        if isinstance(origin, Weight):
            return [self._job(origin, output.matrix(), group)]
        source = self._source.parameter(origin)
        old, new = source.scheme, output.scheme
        slabs = max(old.slabs if old else 1, new.slabs if new else 1)
        if len(origin.shape) == 2 and slabs == 1:  # a fast path: there may be a million
            return [self._job(source.matrix(), output.matrix(), group)]
        if source.fused and not new:  # it keeps its layout, if bf16 has that one
            in_out = source.fused.in_out != self._is_turned(origin)
            output = output._replace(fused=source.fused._replace(in_out=in_out))
        pairs = zip(source.weights(slabs=slabs), output.weights(slabs=slabs), strict=True)
        return (self._job(*pair, group) for pair in pairs)

    def _is_turned(self, tensor: Tensor) -> bool:
        """Whether these quantized experts are stored the other way round than bf16 ones must be."""
        if len(tensor.shape) != 3:
            return False
        rules, fused = self._source.rules, self._source.fused.get(tensor.name)
        if not (fused and fused.in_out and rules.experts and tensor.dtype in ELEMENTS):
            return is_transposed_in_bf16(tensor, rules)
        return not rules.own and not rules.experts.is_in_out_in_bf16(*tensor.shape[1:])

    def _job(self, source: Weight, target: Weight, group: ScaleGroup) -> Job:
        old, new = source.scheme, target.scheme
        # A square block is the same either way round, so the job can follow the stored rows.
        if source.values.transposed and all(s.block.rows == s.block.cols for s in (old, new) if s):
            source, target = source.transpose(), target.transpose()
        if not new:
            return Job(source, target, Dtype.BF16, loaded_as_fp16=self._loaded_as_fp16)
        keep_codes = bool(old) and (self._settings.keep_codes or new.element.packed)
        keep_codes = keep_codes and can_keep_codes(source, new, group)
        rounded = self._rounded(target) if self._rounded else None
        return Job(source, target, self._dtype_of(source), keep_codes, False, group, rounded)

    def _dtype_of(self, source: Weight) -> Dtype:
        dtype = source.dtype
        if dtype is Dtype.F32 and self._settings.request.round_to_bf16:
            return Dtype.BF16
        return Dtype.F32 if dtype is None else dtype

    @cached_property
    def _groups(self) -> dict[str, ScaleGroup]:
        groups: dict[str, ScaleGroup] = {}
        for names in scale_groups(self._sharing):
            group = tuple([(w, self._dtype_of(w)) for name in names for w in self._weights(name)])
            groups |= dict.fromkeys(names, group)
        return groups

    def _weights(self, name: str) -> list[Weight]:
        """Return the matrices that an output is made from. Its job then reuses a single one."""
        origin = self._origins[name]
        if isinstance(origin, Weight):
            return [origin]
        source = self._source.parameter(origin)
        if len(origin.shape) > 2 or (source.scheme and source.scheme.slabs > 1):
            return list(source.weights())
        self._origins[name] = weight = source.matrix()
        return [weight]

    @cached_property
    def _loaded_as_fp16(self) -> bool:
        """Whether loaders may pick fp16. If the config names no dtype, they use the tensors'."""
        config, tensors = self._source.config, self._source.tensors.values()
        places = config, *(inner for inner in config.values() if isinstance(inner, dict))
        named = (place.get(key) for place in places for key in ("dtype", "torch_dtype"))
        return "float16" in named or any(tensor.dtype == "F16" for tensor in tensors)


def copied(parameter: Parameter) -> Unit:
    return Unit(parameter, partial(copies, parameter), parameter.tensor.file)


def copies(source: Parameter, output: Parameter) -> Iterator[Job]:
    for old, new in zip(source.parts, output.parts, strict=True):
        weights = (Weight(tensor.name, tensor, Matrix.column(tensor)) for tensor in (old, new))
        yield Job(next(weights), next(weights), None if new.dtype == old.dtype else Dtype.BF16)
