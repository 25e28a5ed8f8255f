"""Whether a checkpoint has every layer and expert that its config counts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from fp8convert.checkpoint.header import Tensor
from fp8convert.messages import some
from fp8convert.model.names import layer_of
from fp8convert.model.rules import Rules

_MOST_NAMED = 1000


def missing_parts(tensors: Iterable[Tensor], rules: Rules) -> Iterator[tuple[str, str]]:
    """The name of each thing that is missing, and a sentence about it."""
    layers: set[int | None] = set()
    split: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    declared = rules.architecture
    for tensor in tensors:
        layer, found, rest = tensor.name.partition(".experts.")
        index, _, part = rest.partition(".")
        module = f"{layer}.experts"
        if module not in split:
            if rules.in_tower(tensor.name):
                continue
            if ".mtp." not in f".{layer}.":
                layers.add(layer_of(f"{layer}."))
        if found and index.isdecimal():
            split[module][part].add(index)
        elif found and len(tensor.shape) == 3 and tensor.shape[0] < (declared.experts or 0):
            text = (
                f"The config has {declared.experts} experts, but {tensor.name} holds "
                f"{tensor.shape[0]}."
            )
            yield tensor.name, text

    if declared.layers and layers - {None}:
        gaps = (str(i) for i in range(declared.layers) if i not in layers)
        if absent := list(islice(gaps, _MOST_NAMED)):
            text = (
                f"The config has {declared.layers} layers, but no tensor is in layer "
                f"{some(absent)}."
            )
            yield f"layers.{absent[0]}", text
    for module, parts in split.items():
        present = sorted(set().union(*parts.values()))
        count = declared.experts or len(present)
        # Experts may differ in their other tensors, but not in the weights that most of them have.
        wanted = [
            part for part in parts if part.endswith(".weight") and 2 * len(parts[part]) >= count
        ]
        for part in wanted or list(parts)[:1]:
            indices = map(str, range(count)) if declared.experts else present
            gaps = (f"{module}.{i}.{part}" for i in indices if i not in parts[part])
            if absent := list(islice(gaps, _MOST_NAMED)):
                yield absent[0], f"The model has {count} experts, but lacks {some(absent)}."
