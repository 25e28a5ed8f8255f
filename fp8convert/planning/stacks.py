"""Join split experts into the fused tensors in which their family, or an engine, wants them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.model.names import usual_name
from fp8convert.model.rules import HOLDS, Experts
from fp8convert.model.weights import Fused, Parameter
from fp8convert.planning.assign import Decision
from fp8convert.planning.settings import Settings, WeightGroup
from fp8convert.quant.schemes import ELEMENTS
from fp8convert.storage.tensors import Tensor


class Stack(NamedTuple):
    output: Parameter
    members: list[Tensor]  # in the order of `output.weights(split=True)`
    group: WeightGroup | None = None


def stacks_of(decisions: Sequence[Decision], settings: Settings) -> list[Stack]:
    """Quantized experts get their group's layout, and the others that of the bf16 model."""
    experts = settings.rules.experts
    if not experts or experts.stacks is None:
        return []
    members = defaultdict[str, list[Decision]](list)
    for decision in decisions:
        if name := experts.stack_of(decision.tensor.name):
            members[name].append(decision)
    rounds = settings.request.round_to_bf16
    return list(filter(None, (_stack(name, members[name], experts, rounds) for name in members)))


def _stack(name: str, decisions: list[Decision], experts: Experts, rounds: bool) -> Stack | None:
    module, _, last = usual_name(name).rpartition(".")
    parts = tuple(experts.names[place] for place in HOLDS[last])
    members = _in_order(decisions, module, parts)
    first, group = members[0], decisions[0].group
    rows, cols = first.shape
    in_out = (
        group.layout == "in_out" if group else experts.is_in_out_in_bf16(cols, rows * len(parts))
    )
    sides = (cols, rows * len(parts)) if in_out else (rows * len(parts), cols)
    shape, fused = (len(members) // len(parts), *sides), Fused(in_out, module, parts)
    if not group:
        rounded = first.dtype in ELEMENTS or (rounds and first.dtype == "F32")
        tensor = Tensor(name, "BF16" if rounded else first.dtype, shape)
        return Stack(Parameter(tensor, fused=fused), members)
    is_fusable = group.scheme.name in ("block", "channel") and not rows % group.scheme.block.rows
    if group.layout not in ("out_in", "in_out") or not is_fusable:
        return None  # they stay split, and the engines' verdicts say who loads that
    return Stack(group.encoding.parameter(name, shape, fused), members, group)


def _in_order(group: Sequence[Decision], module: str, parts: Sequence[str]) -> list[Tensor]:
    """Return each expert's parts in turn, and raise unless they are all there and all alike."""
    tensors = {decision.tensor.name: decision.tensor for decision in group}
    first, members = group[0].tensor, []
    for index in range(-(-len(tensors) // len(parts))):
        for name in (f"{module}.{index}.{part}.weight" for part in parts):
            tensor = tensors.get(name)
            if not tensor or (tensor.dtype, tensor.shape) != (first.dtype, first.shape):
                raise Fp8ConvertError(
                    f"The experts of {module} cannot be joined, as this family needs: {name} is "
                    f"missing, or unlike {first.name}. Save or download the model again."
                )
            members.append(tensor)
    return members
