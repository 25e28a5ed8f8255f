"""Run the kernels on each tensor of a stream, and yield the tensors that its target names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.live.inputs import Named, refuse_not_finite
from fp8convert.live.target import Destination, Outputs
from fp8convert.messages import some
from fp8convert.model.names import is_weight, module_of, scale_groups
from fp8convert.model.weights import Parameter
from fp8convert.quant.reference import SAFETENSORS_DTYPES
from fp8convert.quant.tensor_api import encode
from fp8convert.quant.tensor_api_shards import gathered, largest_magnitude

Results = Sequence[torch.Tensor]  # of one output: its codes, its scales and any global scale


class _Stack(NamedTuple):
    """Values as [..., out, in], for one output or for the same module of each expert."""

    values: torch.Tensor
    outputs: Sequence[Parameter]
    split: bool

    @property
    def name(self) -> str:
        return self.outputs[0].tensor.name

    def per_output(self, results: Iterable[torch.Tensor | None]) -> Iterable[Results]:
        whole = [gathered(result) for result in results if result is not None]
        return zip(*whole, strict=True) if self.split else [whole]


class Encoder:
    """It holds back NVFP4 weights while later ones may share their global scale."""

    def __init__(self, target: Destination, whole: bool) -> None:
        self._target, self._whole = target, whole
        self._held: dict[str, _Stack] = {}
        self._done = defaultdict[str, list[str]](list)  # NVFP4 weights, by their parent module
        self._first = ""

    def add(self, values: torch.Tensor, outcome: Outputs) -> Named:
        for stack in _stacks(values, outcome):
            self._first, first = self._first or stack.name, stack.outputs[0]
            waiting_in = _parent(next(iter(self._held), ""))
            if not (self._target.exact or stack.name.startswith(f"{waiting_in}.")):
                yield from self._release(at_end=False)
            if not first.scheme:
                yield from self._kept(stack)
                continue
            if self._target.round_to and values.dtype == torch.float32:
                stack = stack._replace(values=stack.values.to(self._target.round_to))
            if first.global_scale:  # a trainer may reuse the memory of what it has yielded
                self._held[stack.name] = stack._replace(values=stack.values.clone())
                group = self._target.sharing(stack.name)
                if self._target.exact and all(name in self._held for name in group):
                    yield from self._together([self._held.pop(name) for name in group])
            else:
                yield from self._quantized(stack)

    def finish(self) -> Named:
        return self._release(at_end=True)

    def _release(self, at_end: bool) -> Named:
        held, self._held = self._held, {}
        before = [self._done[parent] for parent in set(map(_parent, held))]
        for names in scale_groups([*chain(*before), *held]):
            if not (present := [name for name in names if name in held]):
                continue
            # Without a list of the model's tensors, only the stream's ends can have cut a module.
            at_edge = at_end or self._first.startswith(f"{_parent(present[0])}.")
            if self._target.exact or (at_edge and not self._whole):
                names = list(dict.fromkeys([*names, *self._target.sharing(present[0])]))
            if any(name not in held for name in names):
                raise Fp8ConvertError(
                    f"{some(names)} share a global scale, but did not come together. Give each "
                    "module's weights in a row, in one call. If the model lacks one, give `like`."
                )
            self._done[_parent(present[0])] += present
            yield from self._together([held[name] for name in present])

    def _together(self, stacks: Sequence[_Stack]) -> Named:
        amax = torch.stack([largest_magnitude(stack.values) for stack in stacks]).amax(0)
        if amax.is_cpu and not amax.isfinite().all():
            for stack in stacks:
                _refuse_not_finite(stack)
        for stack in stacks:
            yield from self._quantized(stack, amax)

    def _kept(self, stack: _Stack) -> Named:
        first = stack.outputs[0].tensor
        values = stack.values.to(SAFETENSORS_DTYPES.get(first.dtype, stack.values.dtype))
        stack = stack._replace(values=gathered(values))
        if values.is_cpu and values.is_floating_point() and is_weight(first.name):
            _refuse_not_finite(stack)
        for output, [kept] in zip(stack.outputs, stack.per_output([stack.values]), strict=True):
            yield (
                self._target.stored_name(output.tensor.name),
                _as_stored(output, kept),
            )
            yield from self._target.activation_scales(output, kept.device)

    def _quantized(self, stack: _Stack, amax: torch.Tensor | None = None) -> Named:
        for output, results in zip(stack.outputs, self._run(stack, amax), strict=True):
            # A block with a NaN or an infinity has a NaN scale. To look on a GPU would stall it.
            if results[1].is_cpu and results[1].float().isnan().any():
                _refuse_not_finite(stack)
            for tensor, result in zip(output.parts, results, strict=True):
                flat = _as_stored(output, result).reshape(-1)
                stored = flat.view(SAFETENSORS_DTYPES[tensor.dtype]).reshape(tensor.shape)
                yield self._target.stored_name(tensor.name), stored
            yield from self._target.activation_scales(output, results[0].device)

    def _run(self, stack: _Stack, amax: torch.Tensor | None) -> Iterable[Results]:
        values, scheme = stack.values, stack.outputs[0].scheme
        assert scheme
        recipe = self._target.recipe_of(stack.outputs[0])
        if scheme.slabs > 1:
            values = gathered(values).unflatten(0, (scheme.slabs, -1))
        return stack.per_output(encode(values, scheme, recipe, amax))


def _stacks(values: torch.Tensor, outcome: Outputs) -> Iterator[_Stack]:
    outputs, fused = outcome
    if not outputs:
        return
    if fused and fused.in_out:
        values = values.mT
    if not fused or outputs[0].fused:
        yield _Stack(values, outputs, split=False)
        return
    count = len(fused.parts)
    for at, part in enumerate(values.chunk(count, dim=1)):
        yield _Stack(part, outputs[at::count], split=True)


def _as_stored(output: Parameter, values: torch.Tensor) -> torch.Tensor:
    return (values.mT if output.fused and output.fused.in_out else values).contiguous()


def _refuse_not_finite(stack: _Stack) -> None:
    for output, [values] in zip(stack.outputs, stack.per_output([stack.values]), strict=True):
        in_out = output.fused and output.fused.in_out
        refuse_not_finite(output.tensor.name, values.mT if in_out else values)


def _parent(name: str) -> str:
    return module_of(name).rpartition(".")[0]
