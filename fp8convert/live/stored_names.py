"""From the names that transformers has in memory to those of a checkpoint.

transformers renames, fuses and permutes tensors as it loads them, and undoes that as it saves. Its
own function for that runs once here on meta tensors, to learn what becomes of each name.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import some
from fp8convert.model.names import experts_module
from fp8convert.model.rules import Rules
from fp8convert.quant.tensor_api_shards import gathered
from fp8convert.storage.trainers.in_memory import as_saved

Tensors = Mapping[str, torch.Tensor]
_PART_OF_A_LAYER = re.compile(r".*?\.\d+\.[^.]+")  # no conversion joins tensors of two of these


class Stored(NamedTuple):
    """A tensor under a checkpoint's name."""

    name: str
    values: torch.Tensor
    split: bool = False  # fused experts that the checkpoint has one by one


class StoredNames:
    def __init__(self, model: Any, tensors: Tensors, rules: Rules) -> None:
        """Without a model, or for one that is not transformers', every name stays."""
        shapes = {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
        self._model = None if model is None else _with_shapes(model, shapes)
        reverted = as_saved(self._model, shapes)
        by_identity = {id(values): name for name, values in reverted.items()}
        self._renamed: dict[str, Stored] = {}
        groups = defaultdict[str, dict[str, torch.Tensor]](dict)
        for name, values in shapes.items():
            if id(values) in by_identity:
                self._renamed[name] = Stored(by_identity[id(values)], values)
            else:
                groups[_group_of(name)][name] = values
        self._converted: dict[str, list[str]] = {}  # each with all that it may be joined with
        self.layout: list[Stored] = []  # of the checkpoint, in meta tensors
        for group in groups.values():
            results = as_saved(self._model, group)
            if stacks := _as_stacks(group, results, rules):
                self._renamed |= stacks
                continue
            self.layout += (Stored(*pair) for pair in results.items())
            # Stacks of one module's experts are never joined, and are too large to hold back.
            apart = len(modules := set(map(experts_module, group))) == 1 and None not in modules
            self._converted |= {name: [name] if apart else list(group) for name in group}
        self.layout += self._renamed.values()

    def __contains__(self, name: str) -> bool:
        return name in self._renamed or name in self._converted

    def renamed(self, name: str) -> str:
        return self._renamed[name].name if name in self._renamed else name

    def convert(
        self, name: str, values: torch.Tensor, waiting: dict[str, torch.Tensor]
    ) -> Iterator[Stored]:
        """Yield what a tensor becomes. It stays in `waiting` until those it is joined with come."""
        if name in self._renamed:
            yield self._renamed[name]._replace(values=values)
            return
        group = self._converted[name]
        waiting[name] = gathered(values).clone()  # a trainer may reuse the memory
        if all(member in waiting for member in group):
            results = as_saved(self._model, {member: waiting.pop(member) for member in group})
            yield from (Stored(*pair) for pair in results.items())

    def refuse_left_over(self, waiting: Tensors) -> None:
        for name in waiting:
            others = [member for member in self._converted[name] if member not in waiting]
            raise Fp8ConvertError(
                f"transformers converts {name} to its stored form together with {some(others)}. "
                "Give them in one call."
            )


def _with_shapes(model: Any, shapes: Tensors) -> Any:
    """transformers asks a model for shapes by name, and PEFT's wrappers hide the names."""
    view = object.__new__(type(model))  # `copy` would run FSDP2's `__new__`, which builds a model
    vars(view).update(vars(model), get_parameter=shapes.__getitem__)
    return view


def _group_of(name: str) -> str:
    found = _PART_OF_A_LAYER.match(name)
    return found[0] if found else name.rsplit(".", 2)[0]


def _as_stacks(group: Tensors, results: Tensors, rules: Rules) -> dict[str, Stored] | None:
    """If the results only split fused experts, leave that for after the kernel and any gather."""
    by_last = {name.rpartition(".")[2]: name for name in group}
    module = experts_module(next(iter(results)))
    if not (rules.experts and len(group) == 2 and by_last.keys() == {"gate_up_proj", "down_proj"}):
        return None
    count, hidden, inner = group[by_last["down_proj"]].shape
    sizes = (inner, hidden), (inner, hidden), (hidden, inner)
    expected = {
        f"{module}.{expert}.{part}.weight": size
        for expert in range(count)
        for part, size in zip(rules.experts.names, sizes, strict=True)
    }
    found = {name: tuple(values.shape) for name, values in results.items()}
    if found != expected or rules.experts.stored != "out_in" or rules.experts.interleaved:
        return None
    return {name: Stored(f"{module}.{last}", group[name], True) for last, name in by_last.items()}
