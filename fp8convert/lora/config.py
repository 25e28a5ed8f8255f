"""What each key of an adapter_config.json means for the merge."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.model.names import endings
from fp8convert.model.patterns import ByNumbers, Regexes
from fp8convert.storage.account import Fate
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files

ADAPTER_CONFIG = "adapter_config.json"
MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), save that, and convert it."
SERVE_UNMERGED = "PEFT cannot merge it either. Convert the base, and run the adapter unmerged."
B_LAYOUT, BY_EXPERT, BY_RANK = "lora_B_layout", "grouped_by_expert", "rank_major"
_UNSLOTH_LAYOUTS = "unsloth_fused_expert_lora"

_USED = re.compile(
    r"peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|r|lora_alpha"
    r"|(rank|alpha|layers)_pattern|use_(rslora|dora)|fan_in_fan_out|bias|layers_to_transform"
    r"|(target|exclude)_modules|target_parameters|modules_to_save|trainable_token_indices"
    rf"|ensure_weight_tying|{B_LAYOUT}|{_UNSLOTH_LAYOUTS}"
)
_NOT_NEEDED = {
    # `init_lora_weights`, `megatron_config` and `use_qalora` say whether such settings apply.
    "it only steers training": re.compile(
        r"inference_mode|init_lora_weights|megatron_core|qalora_group_size|merge_weights"
        r"|(eva|corda|astra|lora_ga|loftq|runtime|velora|monteclora)_config|lora_dtype"
        r"|(.*_)?(dropout|lr|learning_rate|optimizer|epochs?|steps?|seed|batch_size)(_.*)?"
        r"|(unsloth_)?train(ed|er|ing)(_.*)?"
    ),
    "it only describes the adapter": re.compile(
        r"_.*|revision|(.*_)?(version|name|id|notes?|comments?|remarks?|description|author"
        r"|license|url|date|timestamp|datasets?|tags|metadata)"
        r"|(created|saved|exported|converted)_.*"
    ),
}
# For each variant that is not merged: what it does, and the next step.
_VARIANTS = {
    "lora_bias": (
        "its B has a bias, which --lora does not merge",
        "If the base's layers have biases, merge it with PEFT; else run the adapter unmerged.",
    ),
    "kasa_config": ("KaSA changes the base's weights as it loads", MERGE_WITH_PEFT),
    "use_bdlora": ("--lora does not merge block-diagonal factors", MERGE_WITH_PEFT),
    "megatron_config": ("its factors are for Megatron's layers", "Merge it in Megatron."),
    "layer_replication": ("it adds layers that share the base's weights", SERVE_UNMERGED),
    "alora_invocation_tokens": ("aLoRA acts only after those tokens", SERVE_UNMERGED),
    "arrow_config": ("Arrow picks its factors for each token", SERVE_UNMERGED),
    "use_qalora": ("QA-LoRA pools its inputs, for a GPTQ base", SERVE_UNMERGED),
}
_UNKNOWN = ("fp8convert does not know it, and it may change the merge", "")
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_INITS_FROM_DATA = ("corda", "astra", "lora_ga")  # which PEFT cannot repeat from the base alone
_AS_PLAIN_LORA = "Save it as a plain LoRA, with PEFT's path_initial_model_for_weight_conversion."
_ANY_LIST = r".*\..*"  # PEFT's `layers_pattern`, if the config has none
_FLAGS = re.compile(r"^\(\?[aiLmsux]+\)")


class EndPatterns:
    """Expressions for the end of a name. There may be one for each of a model's modules."""

    def __init__(self, expressions: Iterable[str]) -> None:
        self._index = ByNumbers((f"re:{text}", (at, text)) for at, text in enumerate(expressions))
        self._compiled = cache(lambda text: Regexes({text: rf"(.*\.)?({text})$"}))

    def first_match(self, name: str) -> str | None:
        candidates = sorted(self._index.candidates(name))
        return next((text for _, text in candidates if self._compiled(text)(name)), None)


class AdapterConfig:
    def __init__(self, files: Files) -> None:
        self.values, self._label = files.document(ADAPTER_CONFIG), files.label(ADAPTER_CONFIG)
        if not isinstance(kind := self.values.get("peft_type"), str):
            raise self._invalid("peft_type")
        if kind != "LORA":
            raise Fp8ConvertError(
                f"{files.label()} has peft_type {kind}, and --lora merges only LORA. If PEFT can "
                "merge that kind, save the result of its merge_and_unload(), and convert that."
            )
        self._names: Callable[[str], frozenset[str]] = cache(self._read_names)
        self.auto_mapping = self._table("auto_mapping")
        self._patterns = {
            key: EndPatterns(self._table(key)) for key in ("rank_pattern", "alpha_pattern")
        }
        self._is_target = self._selector("target_modules")
        self._is_excluded = self._selector("exclude_modules")
        lists = self.values.get("layers_pattern")
        lists = [lists] if lists and type(lists) is str else self._names("layers_pattern")
        self._lists_of_layers = EndPatterns(lists or [_ANY_LIST])

    @property
    def version(self) -> tuple[int, ...]:
        """PEFT's, or nothing for one that did not record it."""
        return tuple(map(int, re.findall(r"\d{1,6}", str(self.values.get("peft_version")))[:3]))

    def is_set(self, key: str) -> bool:
        if (value := self.values.get(key)) not in (True, False, None):
            raise self._invalid(key)
        return bool(value)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank_key, rank = self._number("r", "rank_pattern", module)
        alpha_key, alpha = self._number("lora_alpha", "alpha_pattern", module)
        if type(rank) is not int or rank < 1:
            raise self._invalid(rank_key)
        if alpha == 0 and alpha_key == "lora_alpha":
            raise Fp8ConvertError(
                f"{self._label} has lora_alpha 0, so the adapter would change nothing. verl's "
                "model_merger writes that as a placeholder. Set it to the value used in training."
            )
        return rank, alpha / (math.sqrt(rank) if self.is_set("use_rslora") else rank)

    def b_layout(self, parameter: str) -> str | None:
        """Return the order of B's columns for fused experts, if Unsloth has recorded it."""
        record = self._table(_UNSLOTH_LAYOUTS)
        match record.get("parameters"):
            case dict(by_name) if isinstance(by_name.get(parameter), dict):
                record = record | by_name[parameter]
        if record.get("lora_A_layout", BY_EXPERT) != BY_EXPERT:
            raise self._invalid(_UNSLOTH_LAYOUTS)
        layout: str | None = record.get(B_LAYOUT) or self.values.get(B_LAYOUT)
        if layout not in (BY_EXPERT, BY_RANK, None):
            raise Fp8ConvertError(
                f"{self._label} has the {B_LAYOUT} {layout}. Give {BY_EXPERT} or {BY_RANK}."
            )
        return layout

    def token_indices(self, module: str, is_embedding: bool) -> tuple[int, ...] | None:
        """Return the rows of a module that were trained, if any."""
        indices = self.values.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((indices[end] for end in endings(module) if end in indices), None)
        elif not is_embedding:
            return None
        if not indices:
            return None
        if not (isinstance(indices, list) and all(type(i) is int and i >= 0 for i in indices)):
            raise self._invalid("trainable_token_indices")
        return tuple(indices)

    def saved_module(self, name: str) -> str | None:
        """Return the entry of `modules_to_save` that names a module above this tensor."""
        while (saved := self._names("modules_to_save")) and (name := name.rpartition(".")[0]):
            if entries := saved.intersection(endings(name)):
                return min(entries)
        return None

    def targets_parameter(self, name: str) -> bool:
        return not self._names("target_parameters").isdisjoint(endings(name))

    def targets_module(self, module: str) -> bool | None:
        """Return whether PEFT gives it factors, or None if that depends on the module's class."""
        targets = self.values.get("target_modules")
        if self._is_excluded(module) or self.saved_module(f"{module}.weight"):
            return False
        if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
            return None
        if isinstance(targets, str) or self._is_in_chosen_layer(module):
            return self._is_target(module)
        return module in self._names("target_modules")  # a full name counts in any layer

    def _invalid(self, key: str) -> Fp8ConvertError:
        return Fp8ConvertError(f"{self._label} has no valid {key}. Use the one that PEFT saved.")

    def _selector(self, key: str) -> Callable[[str], bool]:
        if isinstance(expression := self.values.get(key), str):
            rest = _FLAGS.sub("", expression)  # they must stay at the start
            return Regexes({expression: rf"{expression.removesuffix(rest)}(?:{rest})\Z"})
        names = self._names(key)
        return lambda module: not names.isdisjoint(endings(module))

    def _is_in_chosen_layer(self, module: str) -> bool:
        chosen = self.values.get("layers_to_transform")
        if chosen in (None, []):
            return True
        for number in re.finditer(r"\.(\d{1,9})(?=\.)", module):
            if self._lists_of_layers.first_match(module[: number.start()]):
                return int(number[1]) in (chosen if isinstance(chosen, list) else [chosen])
        return False

    def _number(self, key: str, patterns: str, module: str) -> tuple[str, Any]:
        """Return the key that decides, and its value. PEFT's defaults are both 8."""
        value = self.values.get(key, 8)
        if (entry := self._patterns[patterns].first_match(module)) is not None:
            key, value = patterns, self.values[patterns][entry]
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise self._invalid(key)
        return key, value

    def _table(self, key: str) -> Document:
        if not isinstance(table := self.values.get(key) or {}, dict):
            raise self._invalid(key)
        return table

    def _read_names(self, key: str) -> frozenset[str]:
        names = self.values.get(key) or []
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise self._invalid(key)
        return frozenset(names)


def fate_of(key: str, value: Any) -> tuple[Fate, str, str]:
    if _USED.fullmatch(key):
        return "used", "it steers the merge", ""
    if not value:
        return "not needed", "it is off", ""
    if key == "init_lora_weights" and value not in _PLAIN_INITS:
        why = f"{value} changes the base's weights, and the factors are for the changed ones"
        return "stops", why, _AS_PLAIN_LORA if value in _INITS_FROM_DATA else MERGE_WITH_PEFT
    for why, keys in _NOT_NEEDED.items():
        if keys.fullmatch(key) and not key.startswith("use_"):
            return "not needed", why, ""
    if isinstance(value, str) and len(value.split()) > 1 and key not in _VARIANTS:
        return "not needed", "it is text for people", ""
    return "stops", *_VARIANTS.get(key, _UNKNOWN)
