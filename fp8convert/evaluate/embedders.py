"""What sentence-transformers does around a model: its prompts, pooling and later modules."""

import json
from collections.abc import Callable
from functools import partial

import safetensors.torch
import torch
from torch.nn import functional

from fp8convert.errors import Fp8ConvertError
from fp8convert.storage.documents import MAX_DOCUMENT_BYTES, Document
from fp8convert.storage.files import Files
from fp8convert.storage.side_files import optional_document

MODULES = "modules.json"
Step = Callable[[torch.Tensor], torch.Tensor]
_KNOWN = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore")
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
# Each mode: its key in older configs, and what it makes of [tokens, width].
_POOLINGS: dict[str, tuple[str, Step]] = {
    "cls": ("cls_token", lambda rows: rows[0]),
    "max": ("max_tokens", lambda rows: rows.amax(0)),
    "mean": ("mean_tokens", lambda rows: rows.mean(0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows: rows.sum(0) / len(rows) ** 0.5),
    "lasttoken": ("lasttoken", lambda rows: rows[-1]),
}


def modules_of(files: Files) -> list[tuple[str, str]]:
    """Return each module's class and folder, in the order in which they run."""
    if MODULES not in files.sizes:
        return []
    try:
        listed = json.loads(files.head(MODULES, min(files.sizes[MODULES], MAX_DOCUMENT_BYTES)))
        types = [(str(module["type"]), str(module["path"])) for module in listed]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise Fp8ConvertError(
            f"{files.label(MODULES)} is not a list of modules, each with a type and a path. "
            "Restore it."
        ) from error
    for name, _ in types:
        if not name.startswith("sentence_transformers.") or name.split(".")[-1] not in _KNOWN:
            raise _not_run(files, f"the module {name}")
    return [(name.split(".")[-1], folder) for name, folder in types]


def _not_run(files: Files, what: str) -> Fp8ConvertError:
    return Fp8ConvertError(
        f"{files.label()} has {what}, which `eval` does not run. Check the model with "
        "`fp8convert verify --source`."
    )


def prompts_of(files: Files) -> tuple[str, str]:
    """Return what goes before a query, and before a document."""
    config = optional_document(files, "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    usual = prompts.get(config.get("default_prompt_name")) or ""
    of_documents = filter(None, map(prompts.get, ("document", "passage", "corpus")))
    return prompts.get("query") or usual, next(of_documents, usual)


class Pooler:
    """Turns the last states of a passage's tokens into its embedding."""

    def __init__(self, files: Files, usual: str) -> None:
        """`usual` is the mode of a model without modules."""
        self.modes, self._with_prompt, self._steps = [usual], True, list[Step]()
        for name, folder in modules_of(files):
            if name == "Pooling":
                self._read_pooling(files, files.document(_needed(files, folder, "config.json")))
            elif name == "Dense":
                self._steps.append(_dense(files, folder))
            elif name == "Normalize":
                self._steps.append(partial(functional.normalize, dim=-1))

    def _read_pooling(self, files: Files, config: Document) -> None:
        names = {key: mode for mode, (key, _) in _POOLINGS.items()}
        keys = (key.partition("pooling_mode_")[2] for key, value in config.items() if value)
        modes = config.get("pooling_mode") or [names.get(key, key) for key in keys if key] or "mean"
        if unknown := set(modes := [modes] if isinstance(modes, str) else modes) - set(_POOLINGS):
            raise _not_run(files, f"the pooling {min(unknown)}")
        is_ordered = "pooling_mode" in config
        self.modes = modes if is_ordered else [mode for mode in _POOLINGS if mode in modes]
        self._with_prompt = config.get("include_prompt", True)

    def __call__(self, states: torch.Tensor, prompt_tokens: int) -> torch.Tensor:
        states = states if self._with_prompt else states[prompt_tokens:]
        vector = torch.cat([_POOLINGS[mode][1](states) for mode in self.modes])
        for step in self._steps:
            vector = step(vector)
        return vector


def _needed(files: Files, folder: str, name: str) -> str:
    if (path := f"{folder}/{name}") not in files.sizes:
        raise Fp8ConvertError(
            f"{files.label()} lacks {path}, which its {MODULES} needs. Save the model again with "
            "sentence-transformers."
        )
    return path


def _dense(files: Files, folder: str) -> Step:
    config = files.document(_needed(files, folder, "config.json"))
    activation = str(config.get("activation_function", "Tanh")).split(".")[-1]
    if activation not in _ACTIVATIONS or config.get("use_residual"):
        raise _not_run(files, f"a residual or an unusual activation in {folder}")
    files.prepare([name := _needed(files, folder, "model.safetensors")], progress=False)
    files.header(name)  # refuses a damaged file in our own words
    stored = safetensors.torch.load(files.head(name, files.sizes[name]))
    weight, bias = stored["linear.weight"].float(), stored.get("linear.bias", 0)
    finish: Step = getattr(torch.nn, activation)()
    return lambda vector: finish(weight @ vector + bias)
