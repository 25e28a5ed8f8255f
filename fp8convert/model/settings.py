"""Normalize a config: one name for each setting, defaults filled in, bookkeeping left out.

`make facts` writes defaults.json from the config classes of transformers. A formula in it is a sum
of products of a config's keys, such as `2*num_key_value_heads*head_dim`.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

from fp8convert.model.older_keys import ROPE, ROPE_KEYS, rope_of, with_current_keys
from fp8convert.model.rules import NESTED
from fp8convert.storage.documents import Document

# For each form of layer pattern: whether a layer is of the less usual kind. See `layer_pattern`.
FORMS: dict[str, Callable[[int, int], bool]] = {
    "first": lambda layer, step: layer < step,
    "every": lambda layer, step: (layer + 1) % step == 0,
    "from_0_every": lambda layer, step: layer % step == 0,
}
TIED = "tie_word_embeddings"
CHECK_CONFIG = "check_config"
IF_IT_LOADS = f'If it loads as it is, give --rules a file with {{"{CHECK_CONFIG}": false}}.'
# These steer generation, and so are compared as part of the generation config.
GENERATION_DEFAULTS: Document = {
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("temperature", "top_p", "typical_p", "num_beams", "num_beam_groups"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "length_penalty"), 1),
    **dict.fromkeys(("do_sample", "early_stopping", "remove_invalid_values"), False),
    **dict.fromkeys(("bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"), None),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens"), None),
    "exponential_decay_length_penalty": None,
    "num_return_sequences": 1,
    "max_length": 20,
    "top_k": 50,
}
# Keys that only concern training, the tool that saved the model, or how results are returned.
BOOKKEEPING = re.compile(
    r"_.*|transformers[._].*|unsloth_.*|name_or_path|use_cache|gradient_checkpointing"
    r"|.*(dropout|pdrop|layerdrop|drop_path).*|.*initializer_(range|factor)|init_(method_)?std"
    r"|.*(aux|z)_loss.*|seq_aux|.*_jitter_noise|pretraining_tp|ep_size|chunk_size_feed_forward"
    r"|output_(attentions|hidden_states|router_logits|scores|logits)|return_dict_in_generate"
    r"|(attn|cache|experts)_implementation|torchscript|use_bfloat16|tf_legacy_loss"
    r"|label2id|problem_type|finetuning_task|task_specific_params|quantization_config"
)
_IMPLEMENTATIONS = re.compile(
    r"eager|sdpa|(flash|flex)_attention.*|(offloaded_?)?(static|dynamic|hybrid(_chunked)?)?"
    r"|sliding_window|quantized|paged"
)
# transformers 4 wrote these into every inner config.
BOILERPLATE: Document = {
    **dict.fromkeys(("is_decoder", "is_encoder_decoder", "add_cross_attention"), False),
    "tie_encoder_decoder": False,
    "return_dict": True,
    "pruned_heads": {},
    "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
}
SIZE_KEY = re.compile(
    r"(.*_)?(size|dim|rank|layers?|heads?|experts|depth|channels)|d_\w+|n_embd"
    r"|max_position_embeddings|sliding_window|.*_token_id|num_experts_per_tok"
)


def checks_config(rules: Document | None) -> bool:
    """Return whether the facts copied from transformers may change or refuse a model.

    They go stale, so a user's rules can say no. Whatever they find is then only a warning.
    """
    return (rules or {}).get(CHECK_CONFIG) is not False


def keys_of(formula: str) -> list[str]:
    return [factor for factor in re.split("[+*]", formula) if not factor[0].isdecimal()]


def evaluate(formula: str, values: Mapping[str, Any]) -> int | None:
    """Evaluate a formula. Return None unless each of its keys is a positive integer."""
    if not all(is_size(values.get(key)) for key in keys_of(formula)):
        return None
    terms = (term.split("*") for term in formula.split("+"))
    return int(sum(prod(values.get(factor) or float(factor) for factor in term) for term in terms))


def is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 1 << 40


def with_head_sizes(values: Mapping[str, Any]) -> dict[str, Any]:
    """Add the head sizes that all families derive alike. `hidden_per_head` is our own key."""
    hidden, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if not (hidden and heads and is_size(hidden) and is_size(heads)):
        return dict(values)
    return {
        **values,
        "hidden_per_head": hidden // heads,
        "head_dim": values.get("head_dim") or hidden // heads,
        "num_key_value_heads": values.get("num_key_value_heads") or heads,
    }


def layer_pattern(pattern: list[Any], values: Mapping[str, Any]) -> list[Any] | None:
    """Expand `[form, a number or a key, the usual kind, the other kind]` to each layer's kind."""
    form, step, usual, other = pattern
    step, layers = values.get(step, step), values.get("num_hidden_layers")
    least = 0 if form == "first" else 1
    if not (type(step) is type(layers) is int and step >= least and 0 < layers <= 10_000):
        return None
    return [other if FORMS[form](layer, step) else usual for layer in range(layers)]


@cache
def all_facts() -> dict[str, Document]:
    return dict(json.loads(Path(__file__).with_name("defaults.json").read_bytes()))


def facts_of(kind: object) -> Document:
    return all_facts().get(kind, {}) if isinstance(kind, str) else {}


def keys_of_family(facts: Document) -> set[str]:
    return {key for part in ("defaults", "derived", "old", "inner") for key in facts.get(part, ())}


def inner_kind(facts: Document, key: str, inner: Document) -> object:
    """Return the model type that a nested config is read as. Some classes ignore the stated one."""
    usual, fixed = facts.get("inner", {}).get(key, (None, False))
    kind = usual if fixed else inner.get("model_type", usual)
    return "deepseek_v3" if kind == "kimi_k2" else kind


def settings_of(config: Document, kind: object = None) -> Document:
    """Normalize a config, omitting settings that are off or are derived in an unknown way."""
    facts = facts_of(kind := kind or config.get("model_type"))
    given = with_current_keys(_given(config, facts), kind)
    if facts.get("flat") and not any(given.get(key) for key in NESTED):
        outer = {"model_type", "architectures", "auto_map", "dtype", *keys_of_family(facts)}
        given[NESTED[0]] = {key: given.pop(key) for key in list(given) if key not in outer}
    inner = {
        key: _inner(value, inner_kind(facts, key, value))
        for key, value in given.items()
        if isinstance(value, dict) and (key in facts.get("inner", ()) or key.endswith("_config"))
    }
    decoder: Document = next((inner[key] for key in NESTED if key in inner), {})
    if facts.get("tied_inside") and TIED in decoder:
        given[TIED] = given.get(TIED) or decoder[TIED]
    settings = _complete(given, facts)
    if decoder:
        _drop_repeats(settings, decoder, given, keys_of_family(facts))
    return {key: value for key, value in (settings | inner).items() if value is not None}


def decoder_of(config: Document) -> tuple[object, Document]:
    """Return the decoder's model type, and its settings under all of their aliases."""
    kind, settings = config.get("model_type"), settings_of(config)
    if key := next((key for key in NESTED if isinstance(settings.get(key), dict)), None):
        kind = inner_kind(facts_of(kind), key, settings[key])
        settings = settings[key] | {TIED: settings.get(TIED, settings[key].get(TIED))}
    aliases = facts_of(kind).get("aliases", {})
    named = {alias: settings[key] for alias, key in aliases.items() if key in settings}
    return kind, with_head_sizes(named | settings)


def is_bookkeeping(key: str, value: Any) -> bool:
    """Return whether a key can be ignored. It cannot if loaders would refuse its value."""
    if not BOOKKEEPING.fullmatch(key):
        return False
    if key == "use_cache":
        return isinstance(value, bool)
    if key == "initializer_range":
        return isinstance(value, int | float)
    if key in ("attn_implementation", "cache_implementation"):
        return value is None or bool(_IMPLEMENTATIONS.fullmatch(str(value)))
    return not (isinstance(value, str) and key.endswith(("dropout", "_coef")))


def plain(value: Any, key: str = "") -> Any:
    """Normalize a value: 1.0 becomes 1, except in sizes, which loaders take only as integers."""
    match value:
        case float() if value.is_integer() and not SIZE_KEY.fullmatch(key):
            return int(value)
        case {"__float__": "Infinity" | "-Infinity" | "NaN" as text}:
            return float(text)
        case dict():
            return {name: plain(item, name) for name, item in value.items()}
        case list() if key == "eos_token_id" and all(type(item) is int for item in value):
            return sorted(set(value)) if len(set(value)) != 1 else value[0]
        case list():
            return [plain(item, key) for item in value]
    return value


def _given(config: Document, facts: Document) -> Document:
    known = keys_of_family(facts)
    given: Document = {
        key: "null" if value is None and BOOKKEEPING.fullmatch(key) else value
        for key, value in plain(config).items()
        if not (is_bookkeeping(key, value) or key in GENERATION_DEFAULTS.keys() - known)
        and (key in known or BOILERPLATE.get(key) != value)
    }
    for alias, key in (facts.get("aliases", {}) | {"torch_dtype": "dtype"}).items():
        # If the two disagree, both stay, since loaders differ in which one they take.
        if alias in given and given.setdefault(key, given[alias]) == given[alias]:
            del given[alias]
    return given


def _inner(config: Document, kind: object) -> Document:
    settings = settings_of(config, kind)
    for key in "architectures", "auto_map", "dtype", "model_type":
        settings.pop(key, None)
    return settings | ({"model_type": kind} if kind else {})


def _complete(given: Document, facts: Document) -> Document:
    defaults = _given(facts.get("defaults", {}), facts)
    rope = rope_of(given, defaults, facts.get("rope", {}))
    settings = {k: v for k, v in (defaults | given).items() if k not in ROPE_KEYS}
    for key, _ in facts.get("rope", {}).values():
        settings.pop(key, None)
    if settings.get("use_sliding_window") is False:
        for key in "sliding_window", "max_window_layers":
            if type(settings.get(key)) is int:
                del settings[key]
    if defaults.get("head_dim") and settings["head_dim"] is None:
        settings["head_dim"] = "null"  # this family refuses a null, so keep it visible
    _fill_derived(settings, defaults, facts)
    old = facts.get("old", {})
    settings = {key: value for key, value in settings.items() if old.get(key) != value}
    sizes = with_head_sizes(settings)
    sizes.pop("hidden_per_head", None)
    return sizes | rope


def _fill_derived(settings: Document, defaults: Document, facts: Document) -> None:
    """Fill in the keys that the config class derives, where the facts say how."""
    old = facts.get("old", {})
    for key, how in facts.get("derived", {}).items():
        # The effect of an older key that has no default was not probed.
        causes = [*how.get("unless", ()), *(k for k in old if old[k] is None and "pattern" in how)]
        inputs = old | settings
        inputs |= {alias: inputs.get(name) for alias, name in facts.get("aliases", {}).items()}
        changed = (inputs.get(cause) != (old | defaults).get(cause) for cause in causes)
        derived = None if any(changed) else _derived(how, with_head_sizes(inputs))
        if settings.get(key) in (None, []) and not BOOKKEEPING.fullmatch(key):
            settings[key] = derived
        step = how.get("pattern", [None, None])[1]
        if step in old and settings.get(key) == derived:  # the older key says the same
            settings.pop(step, None)


def _derived(how: Document, inputs: Document) -> Any:
    if "formula" in how:
        return evaluate(how["formula"], inputs)
    if "pattern" in how:
        return None if inputs.get("use_sliding_window") else layer_pattern(how["pattern"], inputs)
    return plain(how.get("value"))


def _drop_repeats(settings: Document, decoder: Document, given: Document, known: set[str]) -> None:
    """Drop top-level copies of the decoder's settings. Only a copy that disagrees matters."""
    if TIED in known:
        decoder.pop(TIED, None)
    for key in settings.keys() - known - {"model_type"}:
        outer, inner = settings[key], decoder.get(key)
        if key == ROPE and isinstance(outer, dict) and isinstance(inner, dict):
            repeated = all(inner.get(name) == value for name, value in outer.items())
        else:
            repeated = outer == inner or key not in given
        if repeated:
            del settings[key]
