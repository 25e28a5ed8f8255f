"""Give each tensor of a stream the names, dtypes and shapes that it has in a served checkpoint."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from itertools import chain

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint, is_of_activations
from fp8convert.live.inputs import Named, refuse_megatron
from fp8convert.live.target import Destination, Outputs, split_experts
from fp8convert.messages import some
from fp8convert.model.names import (
    OLD_BUFFER,
    experts_module,
    in_order,
    is_later_expert,
    precision_group,
    scale_groups,
)
from fp8convert.model.patterns import Patterns, check_patterns
from fp8convert.model.weights import Parameter, as_fused
from fp8convert.planning.assign import By, Decision, assign
from fp8convert.planning.selection import check_groups
from fp8convert.planning.settings import Settings, WeightGroup
from fp8convert.planning.storing import recipe_for
from fp8convert.planning.templates import recorded_recipes
from fp8convert.quant.reference import SAFETENSORS_DTYPES
from fp8convert.quant.schemes import SCALE_DTYPES
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import Tensor

_FLOATS = ("BF16", "F16", "F32", "F64")
_HEAD = "lm_head.weight"
_HOLDERS = ("k_proj", "qkv_proj", "kv_a_proj_with_mqa")  # a KV cache's scales go with one of these


class Served(Destination):
    """It keeps no state of a stream, so that one serves every call."""

    exact = True

    def __init__(self, model: Checkpoint, settings: Settings) -> None:
        """`settings` follow the model. Their rules are for the trainer's tensors."""
        _refuse_unwritable(model)
        groups = _groups_in(model, settings)
        _refuse_conflicts(model, settings, groups)
        self._recipes = {fused: group.recipe.name for fused, group in groups.items()}
        if not settings.request.rest.recipe:
            self._recipes |= recorded_recipes(model)
        if settings.reader.engine_name == "sglang":
            _refuse_what_sglang_cannot_update(model)
        self.model, self.rules = model, settings.rules
        kept = (t for name, t in model.tensors.items() if name not in model.schemes)
        dtypes = Counter(t.dtype for t in kept if t.dtype in _FLOATS and len(t.shape) > 1)
        usual = (
            "BF16" if settings.request.round_to_bf16 or not dtypes else dtypes.most_common(1)[0][0]
        )
        self.round_to = SAFETENSORS_DTYPES[usual] if usual in ("BF16", "F16") else None
        has_head = any(name.endswith(_HEAD) for name in model.tensors)
        self._is_tied = not has_head and model.rules.architecture.tied is not False
        self._stored_names = {new: old for old, new in model.renamed.items()}
        nvfp4 = (name for name, weight in model.parameters.items() if weight.global_scale)
        self._sharing = {name: group for group in scale_groups(nvfp4) for name in group}
        self._activations = defaultdict[str, list[tuple[str, torch.Tensor]]](list)
        for name in filter(is_of_activations, model.tensors):
            self._activations[self._holder_of(name)].append((name, self._read(name)))

    def _holder_of(self, scale: str) -> str:
        if (stack := "".join(scale.rpartition("_proj_")[:2])[:-1]) in self.model.fused:
            return stack
        module = scale.rpartition(".")[0]
        owners = module, module.rpartition(".")[0]
        names = [f"{module}.weight", *(f"{owner}.{k}.weight" for owner in owners for k in _HOLDERS)]
        return next((name for name in names if name in self.model.tensors), "")

    def _read(self, name: str) -> torch.Tensor:
        tensor = self.model.tensors[name]
        bits = read_matrix(self.model.files, Matrix.flat(tensor))
        dtype = SAFETENSORS_DTYPES[tensor.dtype]
        return torch.frombuffer(bytearray(bits.tobytes()), dtype=dtype).reshape(tensor.shape)

    def has(self, name: str) -> bool:
        """Return whether it has this tensor or, for fused experts, their first module."""
        if name in self.model.tensors:
            return True
        module, experts = experts_module(name), self.rules.experts
        is_stack = name.rpartition(".")[0] == module or ".experts." not in name
        first = module and experts and f"{module}.0.{experts.names[0]}.weight"
        return is_stack and name.endswith(("_proj", ".weight")) and first in self.model.tensors

    def can_drop(self, name: str) -> bool:
        """Return whether loaders make this tensor themselves, where a checkpoint lacks it."""
        return bool(OLD_BUFFER.search(name)) or (name.endswith(_HEAD) and self._is_tied)

    def outputs(self, tensor: Tensor, split: bool) -> Outputs:
        model, name = self.model, tensor.name
        if not self.has(name):
            if self.can_drop(name):
                return Outputs([])
            raise self._unknown(name)
        fused = as_fused(tensor, self.rules, {})
        if name not in model.tensors:
            if not fused:
                raise self._unknown(name)
            outputs = [self._parameter(expert) for expert in split_experts(tensor, fused)]
            if f"{fused.module}.{tensor.shape[0]}.{fused.parts[0]}.weight" in model.tensors:
                raise Fp8ConvertError(
                    f"{name} has {tensor.shape[0]} experts, and {model.name} has more. Give all of "
                    "them, or a DTensor, or each expert under its own name."
                )
            return Outputs(outputs, fused)
        if not (fused and (theirs := model.fused.get(name))):
            return Outputs([self._parameter(tensor)])
        if fused.in_out != theirs.in_out:
            tensor = tensor._replace(shape=(tensor.shape[0], tensor.shape[2], tensor.shape[1]))
        return Outputs([self._parameter(tensor)], fused)

    def _parameter(self, tensor: Tensor) -> Parameter:
        if not (theirs := self.model.tensors.get(tensor.name)):
            raise self._unknown(tensor.name)
        if tensor.shape != theirs.shape:
            raise Fp8ConvertError(
                f"{tensor.name} is {list(tensor.shape)}, and {list(theirs.shape)} in "
                f"{self.model.name}. Give whole weights or DTensors, of the model that is served."
            )
        if (tensor.dtype in _FLOATS) != (
            theirs.dtype in _FLOATS or theirs.name in self.model.schemes
        ):
            raise Fp8ConvertError(
                f"{tensor.name} is {tensor.dtype}, and {theirs.dtype} in {self.model.name}. Give "
                "the model that is served."
            )
        return self.model.parameter(theirs)

    def _unknown(self, name: str) -> Fp8ConvertError:
        refuse_megatron(name)
        names = [known for known in self.model.tensors if not is_later_expert(known)]
        nearest = "".join(f" The nearest is {near}." for near in get_close_matches(name, names, 1))
        return Fp8ConvertError(
            f"{self.model.name} has no {name}.{nearest} Give `like` the checkpoint of this model, "
            "or leave that tensor out."
        )

    def recipe_of(self, output: Parameter) -> str:
        assert output.scheme
        return recipe_for(output.scheme, self._recipes[precision_group(output.tensor.name)]).name

    def activation_scales(self, output: Parameter, device: torch.device) -> Named:
        for name, values in self._activations.get(output.tensor.name, ()):
            yield name, values.to(device, copy=True)

    def sharing(self, name: str) -> Sequence[str]:
        return self._sharing[name]

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def finish(self, names: Sequence[str], whole: bool) -> None:
        if not whole:
            return
        left = self.model.tensors.keys() - names
        if missing := [n for n in left if not (is_of_activations(n) or OLD_BUFFER.search(n))]:
            text = (
                f"Only in {self.model.name}, and so not in the stream: {some(in_order(missing))}."
            )
            warnings.warn(text, stacklevel=1)


def _refuse_unwritable(model: Checkpoint) -> None:
    for scheme in model.all_schemes:
        if scheme.shared:
            fault = "The shards of a table share one scale"
        elif scheme.scale_dtype == "F16":
            fault = "It has fp16 scales, which no recipe gives"
        elif not scheme.block.has_kernel:
            fault = f"The kernels take no blocks of {scheme.block}"
        else:
            continue
        raise Fp8ConvertError(
            f"A stream cannot match {model.name}. {fault}. Serve a conversion of the bf16 model."
        )


def _refuse_what_sglang_cannot_update(model: Checkpoint) -> None:
    """It transposes these at start-up, and would raise in the middle of an update."""
    for name, scheme in model.schemes.items():
        if scheme.name in ("channel", "tensor") and not experts_module(name):
            raise Fp8ConvertError(
                f"A running SGLang cannot take new weights in the {scheme.name} scheme, which "
                f"{model.name} has. Serve a conversion with --scheme block --engine sglang."
            )


def _groups_in(model: Checkpoint, settings: Settings) -> dict[str, WeightGroup]:
    """Return the group of each quantized weight, by `precision_group`."""
    choices = {precision_group(d.tensor.name): d.choice for d in _by_rules(model, settings)}
    return {
        fused: settings.group_of(name, choices.get(fused))
        for name, fused in ((name, precision_group(name)) for name in model.schemes)
        if not is_later_expert(name)
    }


def _by_rules(model: Checkpoint, settings: Settings) -> list[Decision]:
    """Return the decisions for the weights that the groups of the user's rules name."""
    if not settings.choices:
        return []
    decisions = assign(settings, model.model_tensors())
    check_groups(decisions, settings)
    return [decision for decision in decisions if decision.choice]


def _refuse_conflicts(
    model: Checkpoint, settings: Settings, groups: Mapping[str, WeightGroup]
) -> None:
    """An engine loads only what it was started with, so an option cannot override the model."""
    request, names = settings.request, list(model.tensors)
    check_patterns("keep", request.keep, [*names, _HEAD], "tensor")
    check_patterns("quantize", request.quantize, names, "tensor")
    for option in chain(_of_schemes(model, settings, groups), _of_selection(model, settings)):
        raise Fp8ConvertError(
            f"{option} asks for other tensors than {model.name} has, which an engine that serves "
            "it could not load. Drop that option."
        )


def _of_schemes(
    model: Checkpoint, settings: Settings, groups: Mapping[str, WeightGroup]
) -> Iterator[str]:
    """Yield the options that contradict how the model stores a weight."""
    request, has_dense = settings.request, bool(model.linear_schemes[0])
    for name in model.linears:
        group, stored = groups[precision_group(name)], model.schemes[name]
        if group is settings.rest and has_dense and experts_module(name):
            continue  # `scheme` says nothing of experts that have their own
        # The rules may leave the size of blocks to the shapes, and the scales to a recipe.
        said = group.choice if group.choice.patterns else request.in_rules.rest
        is_open = said.scheme and not (said.block or request.named_block)
        if group.scheme.plain != stored.plain and not (is_open and said.scheme == stored.name):
            of_flags = "`experts`" if group is settings.experts else "`scheme` or `block`"
            yield "`rules`" if group.choice.patterns else of_flags
        is_asked = said.recipe or said.scale_dtype if said.scheme else group is settings.rest
        if is_asked and SCALE_DTYPES[group.scheme.scale_dtype] != SCALE_DTYPES[stored.scale_dtype]:
            yield "`scale_dtype` or `recipe`"
    assert model.quant_config
    if request.experts and not model.linear_schemes[1]:
        yield "`experts`"
    if (request.format or request.in_rules.format) not in (None, model.quant_config.format):
        yield "`format`"


def _of_selection(model: Checkpoint, settings: Settings) -> Iterator[str]:
    """Yield the options that contradict which weights the model quantizes."""
    request = settings.request
    kept = (t.name for t in model.tensors.values() if len(t.shape) == 2)
    kept = (name for name in kept if name not in model.schemes)
    if request.keep and any(map(Patterns(request.keep), model.schemes)):
        yield "`keep`"
    if request.quantize and not request.keep and any(map(Patterns(request.quantize), kept)):
        yield "`quantize`"
    named = (d for d in _by_rules(model, settings) if d.by >= By.OWN_QUANTIZE)
    if any(d.quantize != (d.tensor.name in model.schemes) for d in named):
        yield "`rules`"
