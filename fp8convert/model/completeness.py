"""Whether a checkpoint has every layer and expert that its config counts."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from fp8convert.checkpoint.header import Tensor
from fp8convert.messages import some
from fp8convert.model.names import experts_module, is_later_expert, is_weight, layer_of, template_of
from fp8convert.model.rules import Rules

_MOST_NAMED = 1000
_EMBEDDING = re.compile(r"embed|wte|^shared\.")


def missing_parts(tensors: Collection[Tensor], rules: Rules) -> Iterator[tuple[str, str]]:
    """The name of each thing that is missing, and a sentence about it."""
    layers: set[int | None] = set()
    split: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    declared = rules.architecture
    names = {tensor.name for tensor in tensors} if declared.experts else None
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
        elif found and names and rest == "gate_up_proj" and f"{module}.down_proj" not in names:
            yield f"{module}.down_proj", f"It has {tensor.name}, but no {module}.down_proj."
        elif found and len(tensor.shape) == 3 and tensor.shape[0] < (declared.experts or 0):
            holds = f"{tensor.name} holds {tensor.shape[0]}"
            yield tensor.name, f"The config has {declared.experts} experts, but {holds}."

    if declared.layers and layers - {None}:
        gaps = (str(i) for i in range(declared.layers) if i not in layers)
        if absent := list(islice(gaps, _MOST_NAMED)):
            lack = f"no tensor is in layer {some(absent)}"
            yield f"layers.{absent[0]}", f"The config has {declared.layers} layers, but {lack}."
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


def gaps_in_layers(tensors: Iterable[Tensor], rules: Rules) -> Iterator[tuple[str, str]]:
    """Weights that seem to be lost: each one's name, and a sentence about it.

    A layer that has some of another's weights and none of its own has lost the rest. That is only
    sure in a family that we know, since some models do leave parts out of some layers.
    """
    model, layers, outside = rules.architecture, defaultdict[int, dict[str, str]](dict), []
    if not model.layers:
        return
    for name in (tensor.name for tensor in tensors if not is_later_expert(tensor.name)):
        if not is_weight(name) or "_scale" in name or ".indexer." in name or rules.in_tower(name):
            continue
        if rules.optional(name):
            continue
        if (layer := layer_of(name)) is None:
            outside.append(name)
        elif not model.is_mtp(name):
            module = experts_module(name) or name
            layers[layer][template_of(module)] = module
    kinds = {frozenset(names): layer for layer, names in layers.items()}
    for layer, names in layers.items():
        if fuller := next((kind for kind in kinds if names.keys() < kind), None):
            lost = [
                template.replace("*", str(layer), 1) for template in sorted(fuller - names.keys())
            ]
            yield lost[0], f"Layer {layer} lacks {some(lost)}, which layer {kinds[fuller]} has."
    if layers and rules.known and not any(map(_EMBEDDING.search, outside)):
        yield "embed_tokens", "It has no embedding."
    heads = [name for name in outside if not _EMBEDDING.search(name) and "norm" not in name]
    if layers and rules.known and model.tied is False and not heads:
        yield "lm_head", "It has no lm_head, and the config says that it is not tied."
