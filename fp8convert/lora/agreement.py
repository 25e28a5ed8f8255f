"""Check that an adapter's config agrees with its base's family, and with its own tensors.

PEFT runs an adapter that lacks a targeted layer as if that were untrained, and ignores factors that
the config does not target. Either shows that the two are not from one save.
"""

import json
import re
from collections.abc import Iterator

from fp8convert.formats.checkpoint import Checkpoint, is_of_activations
from fp8convert.lora.adapter import SAVE_AGAIN, SAVED_CONFIG, Adapter
from fp8convert.lora.classifier import class_of
from fp8convert.lora.config import AdapterConfig
from fp8convert.lora.matching import HEADS, Matching, TensorChange
from fp8convert.messages import some
from fp8convert.model.names import OLD_BUFFER, experts_module, in_order, module_of, template_of
from fp8convert.model.settings import decoder_of, facts_of

_FAMILY = re.compile(r"(?:^transformers\.models\.|^unsloth_compiled_module_)(\w+)")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_Missing = Iterator[tuple[str, str]]  # a config key, and what it names that the adapter lacks


def check_family(adapter: Adapter, base: Checkpoint) -> None:
    """Families such as Llama and Mistral have the same names, and may have the same shapes."""
    mapping, kind = adapter.config.auto_mapping, base.config.get("model_type")
    found = _FAMILY.search(str(mapping.get("parent_library")))
    if not (found and facts_of(found[1]) and facts_of(kind)):
        return
    kinds = {str(name).removesuffix("_text") for name in (kind, decoder_of(base.config)[0])}
    trained_class = str(mapping.get("base_model_class"))
    if found[1] not in kinds and _stem(trained_class) != _stem(class_of(base.config)):
        why = f"it was trained on a {found[1]} model, and the model_type of {base.name} is {kind}"
        adapter.stop_at_key("auto_mapping", why, "Give the model that it was trained on.")


def _stem(class_name: str) -> str:
    return re.split(r"(?:Text)?(?:For[A-Z]|LMHeadModel|Model$)", class_name)[0]


def check_agreement(adapter: Adapter, base: Checkpoint, matching: Matching) -> None:
    config, missing = adapter.config, dict[str, list[str]]()
    for key, name in _missing(adapter, base, matching):
        missing.setdefault(key, []).append(name)
    for key, names in missing.items():
        why = f"it calls for {some(in_order(set(names)))}, which the adapter lacks"
        adapter.stop_at_key(key, why, SAVE_AGAIN)
    names = [module_of(lora.name) for lora in adapter.loras if not lora.by_parameter]
    if names and config.values.get("target_modules") is None:
        why = "it is not set, so PEFT would guess the modules, and ignore the factors of all others"
        kinds = json.dumps(sorted({name.rpartition(".")[2] for name in names}))
        step = f"Use the config that was saved with them, or set it to {kinds}."
        adapter.stop_at_key("target_modules", why, step)
    if config.is_set("ensure_weight_tying"):  # the head then follows the embedding
        names = [name for name in names if not f"{name}.weight".endswith(HEADS)]
    if omitted := [name for name in names if config.targets_module(name) is False]:
        why = f"PEFT would not load the factors of {some(in_order(omitted))}, which it omits"
        adapter.stop_at_key("target_modules", why, SAVED_CONFIG)


def _missing(adapter: Adapter, base: Checkpoint, matching: Matching) -> _Missing:
    config, names = adapter.config, _TrainedNames(matching)
    saved_entries = set(map(config.saved_module, adapter.whole))
    loaded_tower = any(map(base.rules.in_tower, matching.trained_names))
    for stored in _trainable(config, base, matching):
        change, (name, has_peer) = matching.change_of(stored), names.of(stored)
        is_loaded = loaded_tower or not base.rules.in_tower(stored)
        if entry := config.saved_module(name):
            if not change.saved and (is_loaded or entry not in saved_entries):
                yield "modules_to_save", name
        elif name.endswith(".bias"):
            wanted = has_peer and config.values.get("bias") == "all"
            if wanted and stored not in matching.own_changes:
                yield "bias", name
        elif change.updates:
            yield from _missing_experts(config, name, change)
        elif config.targets_parameter(name):
            if has_peer:
                yield "target_parameters", name
        elif len(change.base.shape) > 1 and is_loaded and _is_targeted(config, names, stored):
            yield "target_modules", module_of(name)
    yield from _missing_rows(config, names, matching)


def _trainable(config: AdapterConfig, base: Checkpoint, matching: Matching) -> Iterator[str]:
    """Yield the base's tensors that the model in training had as parameters of their own."""
    rules = base.rules
    for name in matching.tensors:
        is_extra = rules.architecture.is_mtp(name) or rules.optional(name)
        is_tied = name.endswith(HEADS) and config.is_set("ensure_weight_tying")
        is_buffer = OLD_BUFFER.search(name) or (base.quantized and is_of_activations(name))
        if not (is_extra or is_tied or is_buffer or name in matching.dropped):
            yield name


def _is_targeted(config: AdapterConfig, names: "_TrainedNames", stored: str) -> bool:
    name, has_peer = names.of(stored)
    # transformers fuses routed experts, and then PEFT finds no module in them.
    is_module = has_peer or (names.has_stack_of(stored) and not experts_module(stored))
    if not (is_module and name.endswith(".weight")):
        return False
    if (targeted := config.targets_module(module_of(name))) is None:
        return has_peer and config.values.get("target_modules") == "all-linear"
    return targeted


def _missing_rows(config: AdapterConfig, names: "_TrainedNames", matching: Matching) -> _Missing:
    for stored in filter(None, (matching.embedding, matching.head)):
        name = module_of(names.of(stored)[0])
        indices = config.token_indices(name, stored == matching.embedding)
        if indices and not matching.has_tokens(stored):
            yield "trainable_token_indices", f"trained rows of {name}"


def _missing_experts(config: AdapterConfig, name: str, change: TensorChange) -> _Missing:
    """Yield the targeted experts without factors, where each expert was a module in training."""
    for expert in () if None in change.updates else range(change.base.shape[0]):
        module = f"{name.rsplit('.', 2)[0]}.{expert}"
        if expert not in change.updates and config.targets_module(module):
            yield "target_modules", module


class _TrainedNames:
    """Infer the names that the base's tensors had in training, from those that the adapter has."""

    def __init__(self, matching: Matching) -> None:
        self._known = known = matching.trained_names
        self._peers = {template_of(stored): name for stored, name in known.items()}
        self._stacks = {_stack_of(stored): _stack_of(name) for stored, name in known.items()}

    def of(self, stored: str) -> tuple[str, bool]:
        """Also return whether the adapter has this tensor, or the same one of another layer."""
        if stored in self._known:
            return self._known[stored], True
        if peer := self._peers.get(template_of(stored)):
            numbers = iter(_NUMBER.findall(stored))
            return _NUMBER.sub(lambda found: next(numbers, found[0]), peer), True
        if stack := _stack_of(stored):
            return self._stacks.get(stack, stack) + stored.removeprefix(stack), False
        return stored, False

    def has_stack_of(self, stored: str) -> bool:
        """Layers that the adapter never touches may not have been loaded, as a draft model's."""
        return not _stack_of(stored) or _stack_of(stored) in self._stacks


def _stack_of(name: str) -> str:
    """Return what comes before the first layer's number, if there is one."""
    found = _NUMBER.search(name)
    return name[: found.start()] if found else ""
