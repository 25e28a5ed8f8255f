"""Turn a model, or a stream of its tensors, into tensors under a checkpoint's names."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.live.adapters import Adapted
from fp8convert.live.inputs import pairs_in
from fp8convert.live.served import Served
from fp8convert.live.stored_names import Stored, StoredNames
from fp8convert.live.target import Destination
from fp8convert.model.names import INPUT_EMBEDDING
from fp8convert.model.rules import Rules, clean_name
from fp8convert.quant.tensor_api_shards import gathered
from fp8convert.storage.trainers.in_memory import empty_model


def from_stream(tensors: Any, target: Destination) -> Iterator[Stored]:
    """Names stay, unless the served checkpoint lacks one and transformers knows what it is."""
    waiting: dict[str, torch.Tensor] = {}
    for name, values in pairs_in(tensors):
        if isinstance(target, Served) and _is_foreign(name, target) and name in _usual(target):
            yield from _usual(target).convert(name, values, waiting)
        else:
            yield Stored(name, values)
    if isinstance(target, Served) and waiting:
        _usual(target).refuse_left_over(waiting)


def _is_foreign(name: str, served: Served) -> bool:
    return not (served.has(clean_name(name, served.rules)) or served.can_drop(name))


@lru_cache(maxsize=2)
def _usual(served: Served) -> StoredNames:
    model = empty_model(served.model.config)
    return StoredNames(model, model.state_dict() if model else {}, served.rules)


def from_model(
    model: Any, weights: Mapping[str, Adapted], rules: Rules, served: Served | None
) -> tuple[list[Stored], Iterator[Stored]]:
    """Return the checkpoint's layout in meta tensors, and a stream of its tensors."""
    on_meta = [name for name, weight in weights.items() if weight.base.is_meta]
    if 0 < len(on_meta) < len(weights):
        raise Fp8ConvertError(
            f"{on_meta[0]} is on the meta device, so it has no values. Load the model without "
            "offloading, or give a stream that fetches each weight."
        )
    bases = {name: weight.base for name, weight in weights.items()}
    names = _best_names(model, bases, rules, served)
    tied = set(_tied(model, weights, names, rules, served))
    left_out = set(map(names.renamed, tied))

    def stream() -> Iterator[Stored]:
        waiting: dict[str, torch.Tensor] = {}
        for name, weight in weights.items():
            if name not in tied:
                yield from names.convert(name, weight.merged(), waiting)

    return [stored for stored in names.layout if stored.name not in left_out], stream()


def _best_names(
    model: Any, tensors: Mapping[str, torch.Tensor], rules: Rules, served: Served | None
) -> StoredNames:
    """The model goes back to the names that it was loaded from. The served ones may be others."""
    loaded = StoredNames(model, tensors, rules)

    def misses(names: StoredNames) -> int:
        return sum(_is_foreign(stored.name, served) for stored in names.layout) if served else 0

    if not (served and misses(loaded)):
        return loaded
    usual = StoredNames(empty_model(served.model.config), tensors, rules)
    return min(loaded, usual, StoredNames(None, tensors, rules), key=misses)


def _tied(
    model: Any,
    weights: Mapping[str, Adapted],
    names: StoredNames,
    rules: Rules,
    served: Served | None,
) -> Iterator[str]:
    """Yield the weights that a checkpoint leaves out, since they are the same as another."""
    tables = (n for n in weights if INPUT_EMBEDDING.search(n) and not rules.in_tower(n))
    ties = dict(getattr(model, "all_tied_weights_keys", {}))
    if served and (table := next(tables, None)):
        heads = (name for name in weights if name.endswith("lm_head.weight"))
        ties = {name: table for name in heads if served.can_drop(name)} | ties
    for name, source in ties.items():
        if name not in weights or source not in weights:
            continue
        is_served = served and served.has(names.renamed(name))
        if not (rules.architecture.tied is False and is_served):
            _refuse_untied(name, source, weights)
        if not is_served:
            yield name


def _refuse_untied(name: str, source: str, weights: Mapping[str, Adapted]) -> None:
    pair = weights[name], weights[source]
    is_adapted = any(weight.updates or weight.tokens or weight.replaced for weight in pair)
    may_differ = (is_adapted or pair[0].base is not pair[1].base) and not pair[0].base.is_meta
    if may_differ and not torch.equal(*map(_comparable, pair)):
        how = " with PEFT's `ensure_weight_tying` and `autocast_adapter_dtype=False`"
        raise Fp8ConvertError(
            f"{name} differs from {source}, and an engine ties the two. Tie them in training"
            f"{how if is_adapted else ''}, or serve a model with `tie_word_embeddings` off."
        )


def _comparable(weight: Adapted) -> torch.Tensor:
    """PEFT rounds an embedding's update, and not a head's. That alone is no difference."""
    updates = tuple(update._replace(rounded=update.magnitude is None) for update in weight.updates)
    return gathered(weight._replace(updates=updates).merged())
