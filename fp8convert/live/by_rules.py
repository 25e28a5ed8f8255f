"""Decide for each tensor of a stream as `convert` would, with its `resolve` and its `assign`."""

import re
import warnings
from collections.abc import Sequence

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.live.inputs import Named, flat_shard, refuse_megatron
from fp8convert.live.target import Destination, Outputs, split_experts
from fp8convert.model.names import (
    as_first_expert,
    experts_module,
    is_later_expert,
    is_table,
    layer_of,
    precision_group,
    siblings,
)
from fp8convert.model.patterns import check_patterns
from fp8convert.model.rules import Experts, Role, Rules
from fp8convert.model.weights import Parameter, as_fused
from fp8convert.planning.assign import Assigner, By, Decision
from fp8convert.planning.request import Request
from fp8convert.planning.resolve import Shapes, resolve
from fp8convert.planning.selection import check_groups, selection_notes
from fp8convert.planning.settings import WeightGroup
from fp8convert.planning.templates import Templates
from fp8convert.planning.units import input_scale_of, outputs_of
from fp8convert.storage.tensors import Tensor


class ByRules(Destination):
    def __init__(
        self, request: Request, templates: Templates, rules: Rules, model: Sequence[Tensor] | None
    ) -> None:
        """`model` is every tensor that will come, if they are known."""
        self.rules, self._request = rules, request
        self.round_to = torch.bfloat16 if request.round_to_bf16 else None
        self._settings = resolve(request, templates, Shapes(rules, model))
        if self._settings.static_inputs:
            raise Fp8ConvertError(
                "The rules have static activations, which need a calibration. Give `like` a "
                "checkpoint that has them."
            )
        self._assigner, self._precisions = Assigner(self._settings), dict[str, bool]()
        self._decisions = {d.tensor: self._checked(d) for d in self._assigner.assign(model or ())}
        self._groups: dict[str, WeightGroup] = {}  # by `precision_group`

    def outputs(self, tensor: Tensor, split: bool) -> Outputs:
        if split and (fused := as_fused(tensor, self.rules, {})):
            parameters = [self._outputs_of(expert)[0] for expert in split_experts(tensor, fused)]
            return Outputs(parameters, fused)
        parameters, decision = self._outputs_of(tensor), self._decide(tensor)
        fused, count = decision.fused if decision.group else None, self.rules.architecture.experts
        if fused and not any(p.fused for p in parameters) and tensor.shape[0] < (count or 0):
            raise Fp8ConvertError(
                f"{tensor.name} has {tensor.shape[0]} experts, and the config {count}. Give all of "
                "them, or a DTensor, or each expert under its own name."
            )
        return Outputs(parameters, fused)

    def _outputs_of(self, tensor: Tensor) -> list[Parameter]:
        decision = self._decide(tensor)
        if decision.group:
            self._groups[precision_group(tensor.name)] = decision.group
        return outputs_of(decision, self._settings)

    def _decide(self, tensor: Tensor) -> Decision:
        key = tensor
        if key not in self._decisions and self.rules.architecture.experts:
            key = tensor._replace(name=as_first_expert(tensor.name))  # all are decided with it
        if key not in self._decisions:
            decision, *others = self._assigner.assign([key, *self._fused_with(key)])
            # A pattern for only a later expert would go unseen in a call that has the first.
            free = [other for other in others if other.by > By.FIXED]
            if is_later_expert(key.name) and free and all(other.follows for other in free):
                raise _split_group(key.name)
            self._decisions[key] = self._checked(decision)
        return self._decisions[key]._replace(tensor=tensor)

    def _checked(self, decision: Decision) -> Decision:
        tensor, name = decision.tensor, decision.tensor.name
        if decision.by <= By.LIKE:
            refuse_megatron(name)
            kind = self.rules.classify(tensor._replace(shape=(1, 1)))
            if len(tensor.shape) == 1 and kind.role is Role.LINEAR and not kind.own:
                raise flat_shard(name)
        if len(tensor.shape) > 1 and not name.endswith("bias"):
            first = self._precisions.setdefault(precision_group(name), decision.quantize)
            if first != decision.quantize:
                raise _split_group(name)
        return decision

    def _fused_with(self, tensor: Tensor) -> list[Tensor]:
        """Return placeholders for weights that must share its precision and may arrive later."""
        names, request = siblings(tensor.name), self._request
        if module := experts_module(tensor.name):
            by_name = request.keep or request.quantize or request.rules
            experts = range((by_name and self.rules.architecture.experts) or 1)
            parts = (self.rules.experts or Experts()).names
            names = [f"{module}.{expert}.{part}.weight" for expert in experts for part in parts]
            names += [f"{module}.gate_up_proj", f"{module}.down_proj"]
        return [Tensor(name, tensor.dtype, (1, 1)) for name in names if name != tensor.name]

    def recipe_of(self, output: Parameter) -> str:
        return self._groups[precision_group(output.tensor.name)].recipe.name

    def activation_scales(self, output: Parameter, device: torch.device) -> Named:
        group = self._groups.get(precision_group(output.tensor.name))
        if group and (scale := input_scale_of(output, group, self._settings)):
            yield scale.name, torch.ones(scale.shape, dtype=torch.float32, device=device)

    def sharing(self, name: str) -> Sequence[str]:
        return [other for other in siblings(name) if not self.rules.optional(other)]

    def finish(self, names: Sequence[str], whole: bool) -> None:
        decisions, request = list(self._decisions.values()), self._request
        if whole or self._looks_whole(names):  # a pattern may be for another part of the model
            self._check_patterns([*names, *(d.tensor.name for d in decisions)], whole)
            if not (request.keep or any(decision.quantize for decision in decisions)):
                raise Fp8ConvertError(
                    "Nothing was quantized: no weight is known as a decoder's linear layer. Give "
                    "the names that the model has on the Hub, or name the layers with `quantize`."
                )
        if whole:
            check_groups(decisions, self._settings)
        for note in selection_notes(decisions):
            if note.warning:
                warnings.warn(note.text, stacklevel=1)

    def _check_patterns(self, names: Sequence[str], whole: bool) -> None:
        has_all_layers, request = whole or self.rules.architecture.layers, self._request
        for option, patterns in ("keep", request.keep), ("quantize", request.quantize):
            sure = [glob for glob in patterns if has_all_layers or not re.search(r"\.\d", glob)]
            check_patterns(option, sure, names, "tensor")

    def _looks_whole(self, names: Sequence[str]) -> bool:
        """Return whether the names have an embedding, every layer and the norm after them."""
        of_decoder = [name for name in names if not self.rules.in_tower(name)]
        layers = {layer for layer in map(layer_of, of_decoder) if layer is not None}
        outside = [name for name in of_decoder if layer_of(name) is None]
        count = self.rules.architecture.layers or max(layers, default=0) + 1
        ends = any(map(is_table, outside)) and any("norm" in name for name in outside)
        return ends and all(layer in layers for layer in range(count))


def _split_group(name: str) -> Fp8ConvertError:
    return Fp8ConvertError(
        f"A pattern splits {precision_group(name)}, which needs one precision. Name all of it."
    )
