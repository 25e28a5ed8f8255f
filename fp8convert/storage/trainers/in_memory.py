"""Give a trainer's tensors the names that `save_pretrained` would, by asking transformers.

transformers renames the tensors of some families as it loads them, and a trainer saves what is in
memory. Only for those families are transformers and torch imported.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note
from fp8convert.storage.documents import Document
from fp8convert.storage.trainers.pieces import Pieced

RENAMED = Path(__file__).with_name("renamed.json")  # those families; `make facts` writes it


def empty_model(config: Document) -> Any:
    """Build transformers' model for this config on the meta device, if it has one."""
    try:
        import torch
        import transformers
    except ImportError:
        return None
    # Its failures have no common type. FSDP2 puts its name before the class's.
    with suppress(Exception), torch.device("meta"):
        kind = getattr(transformers, config["architectures"][0].removeprefix("FSDP"))
        if issubclass(kind, transformers.PreTrainedModel):
            settings = json.loads(json.dumps(config), object_hook=_as_built)
            return kind(kind.config_class.from_dict(settings))
    return None


def _as_built(value: Document) -> Any:
    """Read an infinity as transformers writes it, and leave out any quantization."""
    value.pop("quantization_config", None)
    return float(value["__float__"]) if "__float__" in value else value


def as_saved(model: Any, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undo transformers' conversions. A tensor that is only renamed stays the same object."""
    if not hasattr(model, "all_tied_weights_keys"):  # transformers 4 has no conversions
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, dict(tensors)))


def with_saved_names(
    tensors: dict[str, Pieced], config: Document, label: str
) -> tuple[dict[str, Pieced], list[Note]]:
    if (family := config.get("model_type")) not in json.loads(RENAMED.read_bytes()):
        return tensors, []
    model = empty_model(config)
    if not hasattr(model, "all_tied_weights_keys"):
        if "auto_map" in config:
            text = f"The names in {label} stay as they are, since the model has its own code."
            return tensors, [Note(text)]
        raise Fp8ConvertError(
            f"A trainer saves {family} under other names than engines load, and no transformers 5 "
            f"here builds the model of {label} to translate them. Install the `eval` extra and "
            "check the config's `architectures`, or save it as safetensors with save_pretrained()."
        )
    memory = model.state_dict()
    saved = as_saved(model, memory)
    if (saved.keys() - memory.keys()) & tensors.keys():
        return tensors, []
    renamed = {id(values): name for name, values in saved.items()}
    names = {
        name: renamed.get(id(values)) or _stack_name(model, name, values, label)
        for name, values in memory.items()
        if name in tensors
    }
    changed = [f"{old} becomes {new}" for old, new in names.items() if old != new]
    notes = [Note(f"{len(changed)} tensors get their stored names: {how}.") for how in changed[:1]]
    return {names.get(name, name): tensor for name, tensor in tensors.items()}, notes


def _stack_name(model: Any, name: str, values: Any, label: str) -> str:
    """Name fused experts that transformers would split. The family's rules split them later."""
    parts: Mapping[str, Any] = {}
    if ".experts." in name and values.ndim == 3:
        with suppress(Exception):  # it may need other tensors with it
            parts = as_saved(model, {name: values})
    modules = {part.partition(".experts.")[0] for part in parts if ".experts.0." in part}
    if len(modules) != 1 or any(part.shape[1:] != values.shape[2:] for part in parts.values()):
        raise Fp8ConvertError(
            f"{label} has {name} as transformers holds it in memory, which is not how it is "
            "stored. Load it in transformers, save it with save_pretrained(), and convert that."
        )
    return f"{modules.pop()}.experts.{name.partition('.experts.')[2]}"
