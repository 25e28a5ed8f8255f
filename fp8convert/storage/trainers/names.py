"""Find the model among what a trainer saved, under the names that it has on the Hub."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile
from math import prod
from shlex import quote
from typing import Any

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.storage.account import AS_ASKED, Fate, Part, named_by
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.trainers.in_memory import with_saved_names
from fp8convert.storage.trainers.pickles import RESAVE
from fp8convert.storage.trainers.pieces import Key, Pieced, Unread

MEGATRON = (
    "Export it to transformers' format with Megatron Bridge, or with `python -m verl.model_merger "
    "merge --backend megatron`, and convert that."
)
UNMERGED = (
    "Save the adapter with PEFT's save_pretrained(); verl's model_merger writes it to "
    "lora_adapter/. Then give the base model as the source, and add --lora ADAPTER."
)
_TRAINING_STATE = re.compile(
    r"(^|\.)((\w+_)?optim(izers?)?(_state\w*|_\d+)?|(lr_)?schedulers?(_state\w*)?|train_state"
    r"|dataloader|param_groups)(\.|$)"
    r"|\.((max_)?exp_avg(_sq)?|momentum_buffer)$|^(step|global_step|epoch|rng(_states?)?)$"
)
_MODEL_KEYS = ((), ("model",), ("module",), ("state_dict",), ("model_state_dict",))
_ENCLOSING = ("app.", "model.", "state_dict.")
# After a trainer's own prefix, a transformers model has these names, perhaps inside wrappers.
_INSIDE = re.compile(r"((module|_orig_mod|_\w+_wrapped_module)\.)*(model\.|lm_head\.weight$)")
_SECOND_MODEL = re.compile(r"((ref|reference|ema|teacher)(_model)?\.)(model|module|transformer)\.")
_ANOTHER_MODEL = "it is a second model beside the first, and would not be in the output"
_OUTSIDE = "it has weights outside the model, which would not be in the output"
_LIKE_A_PARAMETER = re.compile(r"(weight|bias|logit_scale|temperature|alpha|beta|gamma|gate)$")
_LIKE_A_RECORD = re.compile(
    r"(?<![a-z])(loss(es)?|rng|random|seed|step|epoch|iter|lr|scaler|best|metric|stat|history|acc"
    r"|accuracy|score|reward|ppl|perplexity|grad_norm|count|counter|seen|time)s?(?![a-z])",
    re.IGNORECASE,
)
_FOREIGN = {
    r"(^|\.)(lora_(embedding_)?[AB]|base_layer)(\.|$)": (
        "a LoRA adapter that is not merged",
        UNMERGED,
    ),
    r"self_attention\.linear_(qkv|proj)\.|language_model\.encoder\.layers\.": (
        "Megatron's names",
        MEGATRON,
    ),
    r"^(_orig_mod\.)?tok_embeddings\.weight$": (
        "the names of Meta's code, torchtitan or torchtune",
        "Export it to transformers' format with that tool's script, which also reorders the "
        "rows of q and k, and convert that.",
    ),
    r"flat_param(_\d+)?$": (
        "FSDP's flat parameters, which have no shapes",
        "Save it again with SHARDED_STATE_DICT or FULL_STATE_DICT.",
    ),
}


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.search(name))


def setting(config: Document, key: str) -> Any:
    """Return a key of the decoder's config, which a multimodal model nests."""
    nested = (config.get(name) for name in ("text_config", "llm_config"))
    return next(
        (level[key] for level in (*nested, config) if isinstance(level, dict) and key in level),
        None,
    )


class ModelFinder:
    """Takes the model out of a save's entries, and accounts for each of the others."""

    def __init__(self, files: Files, leave_out: Sequence[str]) -> None:
        self._name, self._label = files.origin.name, files.label()
        self._is_named = named_by(leave_out)
        self.parts: dict[str, Part] = {}

    def _add(self, name: str, fate: Fate, why: str, step: str = "") -> None:
        self.parts[name] = Part(self._name, "key", name, fate, why, step)

    def find(
        self, state: Mapping[Key, Pieced], unread: Unread, config: Document
    ) -> tuple[dict[str, Pieced], list[Note]]:
        for key, why in unread.items():
            if why and not self._is_left_out(key):
                self._add(".".join(key), "stops", why, RESAVE)
            elif not why:
                self._add(_outermost(key), "not needed", "training state, or no tensor")
        tensors = self._model_of(
            {k: tensor for k, tensor in state.items() if not self._is_left_out(k)}
        )
        if "auto_map" not in config:  # a model's own code may use any names
            tensors = self._without_prefix(tensors)
        tensors = self._without_second_model(tensors)
        for pattern, (what, way_out) in _FOREIGN.items():
            if name := next(filter(re.compile(pattern).search, tensors), None):
                raise Fp8ConvertError(f"{self._label} has {what}, such as in {name}. {way_out}")
        if config.get("tie_word_embeddings", setting(config, "tie_word_embeddings")) is not False:
            for head in [name for name in tensors if name.endswith("lm_head.weight")]:
                if any(tensor == tensors[head] for name, tensor in tensors.items() if name != head):
                    self._add(head, "not needed", "the embedding's storage, which is saved once")
                    del tensors[head]
        return with_saved_names(tensors, config, self._label)

    def _is_left_out(self, key: Key) -> bool:
        """Return whether a glob names this entry, or a dict that holds it."""
        for name in accumulate(key, "{}.{}".format):
            if self._is_named(name):
                self._add(name, "left out", AS_ASKED)
                return True
        return False

    def _model_of(self, state: Mapping[Key, Pieced]) -> dict[str, Pieced]:
        """Choose among the state dicts that lie inside each other."""
        groups = defaultdict[Key, dict[str, Pieced]](dict)
        for key, tensor in state.items():
            groups[key[:-1]][key[-1]] = tensor
        found = [path for path in groups if any(map(_is_matrix, groups[path].values()))]
        if not found:
            for part in self.parts.values():
                if part.fate == "stops":
                    raise Fp8ConvertError(f"{part.describe()} {part.step}")
            raise BrokenCheckpoint(
                f"{self._label} has no model's weights. Give the model's checkpoint, not the "
                "optimizer's, and save it with its weights gathered or sharded, not flattened."
            )
        # Only keys that enclose all are passed over, so `ema.module` does not win over `policy`.
        outer = len(list(takewhile(lambda keys: len(set(keys)) == 1, zip(*found, strict=False))))
        chosen = [path for path in found if path[outer:] in _MODEL_KEYS]
        if not chosen:
            raise Fp8ConvertError(
                f"{self._label} has weights under {some(['.'.join(path) for path in found])}. Run "
                "`convert` with --leave-out for all but the model."
            )
        sizes = {path: sum(prod(t.shape) for t in groups[path].values()) for path in found}
        model = max(chosen, key=sizes.__getitem__)
        self._account_for_others(groups, sizes, model)
        return groups[model]

    def _account_for_others(
        self, groups: Mapping[Key, dict[str, Pieced]], sizes: Mapping[Key, int], model: Key
    ) -> None:
        """`sizes` counts the values of each state dict that has matrices."""
        step = f"To convert it instead, add --leave-out {quote('.'.join(model))}." if model else ""
        for path, tensors in groups.items():
            if path in sizes and path != model[: len(path)]:
                if 2 * sizes[path] > sizes[model]:
                    self._add(".".join(path), "stops", _ANOTHER_MODEL, step)
                else:
                    self._add(".".join(path), "stops", _OUTSIDE)
            elif path != model:
                self._set_aside(
                    {".".join((*path, name)): tensor for name, tensor in tensors.items()}
                )

    def _set_aside(self, tensors: Mapping[str, Pieced]) -> None:
        """Account for tensors that lie beside the model, such as a seed or a value head."""
        for name, tensor in tensors.items():
            if _may_be_trained(name, tensor):
                self._add(name, "stops", _OUTSIDE)
            else:
                self._add(name, "not needed", "outside the model, and no weight")

    def _without_prefix(self, tensors: dict[str, Pieced]) -> dict[str, Pieced]:
        """Drop the keys of enclosing dicts and modules, where they are a part of each name."""
        while len(firsts := {n.split(".")[0] for n, t in tensors.items() if len(t.shape) > 1}) == 1:
            prefix = f"{firsts.pop()}."
            inner = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            if prefix not in _ENCLOSING or not any(map(_INSIDE.match, inner)):
                break
            self._set_aside({n: t for n, t in tensors.items() if not n.startswith(prefix)})
            tensors = inner
        return tensors

    def _without_second_model(self, tensors: dict[str, Pieced]) -> dict[str, Pieced]:
        prefixes = tuple({found[1] for found in map(_SECOND_MODEL.match, tensors) if found})
        first = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
        if len(first) == len(tensors) or not first:
            return tensors
        for prefix in sorted(prefixes):
            self._add(f"{prefix}*", "stops", _ANOTHER_MODEL)
        return self._without_prefix(first)


def _is_matrix(tensor: Pieced) -> bool:
    return len(tensor.shape) > 1 and tensor.dtype.startswith(("F", "BF"))


def _may_be_trained(name: str, tensor: Pieced) -> bool:
    """Tell a parameter from a record of training, which is mostly integers or a single number."""
    is_parameter = any(piece.is_parameter for piece in tensor.pieces)
    if is_parameter or _is_matrix(tensor) or _LIKE_A_PARAMETER.search(name):
        return True
    is_vector = tensor.dtype.startswith(("F", "BF")) and prod(tensor.shape) > 1
    return is_vector and not _LIKE_A_RECORD.search(name)


def _outermost(key: Key) -> str:
    """Name training state by the entry that holds all of it, since it has many thousands."""
    name = ".".join(key)
    found = _TRAINING_STATE.search(name)
    return name[: found.end()].rstrip(".") if found else name
