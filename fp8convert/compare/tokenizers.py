"""Compare tokenizers by meaning, whichever version of `tokenizers` and transformers saved them."""

from collections.abc import Iterator
from typing import Any

from fp8convert.compare.configs import Change, Effect, change_of, differing
from fp8convert.model.settings import BOOKKEEPING
from fp8convert.storage.documents import Document

_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
_TOKEN_FLAGS = ("lstrip", "rstrip", "single_word", "special", "normalized")
_TOKENIZING_KEYS = {
    *("tokenizer_class", "auto_map", "fast_tokenizer_files", "fix_mistral_regex"),
    *("add_prefix_space", "split_special_tokens", "do_lower_case", "strip_accents", "keep_accents"),
    *("tokenize_chinese_chars", "do_basic_tokenize", "never_split", "remove_space", "normalize"),
    *("src_lang", "tgt_lang", "language", "task"),
}
# Savers add and drop these, so only two values that disagree count.
_OPTIONAL_KEYS = ("legacy", "model_input_names")
# These default to off in every class. For other keys, each class has its own default.
_OFF_BY_DEFAULT = (
    *("clean_up_tokenization_spaces", "split_special_tokens", "fix_mistral_regex"),
    *("use_default_system_prompt", "predict_timestamps"),
)
_BOOKKEEPING = {
    *("backend", "is_local", "local_files_only", "name_or_path", "errors", "from_slow", "use_fast"),
    *("chat_template", "processor_class", "model_specific_special_tokens", "sp_model_kwargs"),
    *("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id"),
    *("vocab_size", "tokenizer_file", "special_tokens_map_file"),
}
_NO_LIMIT = 10**20  # transformers writes 1e30 for no model_max_length


def tokenizer_meaning(
    core: Document, config: Document, special: Document, added: Document
) -> Document:
    """Merge tokenizer.json, its config, special_tokens_map.json and added_tokens.json."""
    stages = {stage: list(_steps(core.get(stage), stage)) for stage in _STAGES}
    model = dict(core.get("model") or {})
    vocabulary, merges = model.pop("vocab", None), model.pop("merges", None) or []
    if isinstance(vocabulary, dict):
        vocabulary = {str(number): token for token, number in vocabulary.items()}

    # The two older files are read only if the config lists no added tokens.
    config = dict(config)
    if (listed := config.pop("added_tokens_decoder", None)) is None:
        config |= special
        listed = {str(number): {"content": token} for token, number in added.items()}
    in_core = {str(token["id"]): token for token in core.get("added_tokens") or ()}
    tokens = {key: _added(in_core.get(key, {}) | listed.get(key, {})) for key in in_core | listed}
    return {
        "vocabulary": vocabulary,
        "merges": merges,
        "model": _options(model),
        "added token": tokens,
        **stages,
        "config": _config_meaning(config, stages, tokens),
    }


def tokenizer_changes(a: Document, b: Document) -> Iterator[Change]:
    """Yield every difference in the config, and the first one in each other part."""
    for part in (part for part in a if a[part] != b[part]):
        for path, x, y in differing({part: a[part]}, {part: b[part]}):
            if part != "config":
                yield change_of(Effect.SIDE_FILE, f"The tokenizer's {' '.join(path)}", x, y)
                break
            effect = Effect.SIDE_FILE if _matters(path[1], x, y, a["config"]) else Effect.REMARK
            yield change_of(effect, f"The tokenizer's {'.'.join(path[1:])}", x, y)


def _matters(key: str, x: Any, y: Any, config: Document) -> bool:
    """Return whether a change to this key of A's `config` changes the tokens, or stops the load."""
    if key.endswith("_side"):
        return not all(side in (None, "left") for side in (x, y))
    if key == "model_max_length":
        return not all(isinstance(length, int | float | None) for length in (x, y))
    if key in _OPTIONAL_KEYS:
        return None not in (x, y)
    # An old config leaves even its special tokens to its class, and a saver writes them all out.
    if x is None and not any(name.endswith("_token") for name in config):
        return False
    return key in _TOKENIZING_KEYS or key.endswith(("_token", "_tokens"))


def _options(step: Document) -> Document:
    """Drop the options that are off, or that only move a token's offsets."""
    return {key: value for key, value in step.items() if value and key != "trim_offsets"}


def _steps(step: Any, stage: str) -> Iterator[Document]:
    """Flatten a stage, leaving out the steps that change no token."""
    match step:
        case {"type": "Sequence"}:
            for inner in next(value for value in step.values() if isinstance(value, list)):
                yield from _steps(inner, stage)
        case {"type": "ByteLevel"} if stage != "pre_tokenizer":
            if stage != "post_processor":
                yield {"type": "ByteLevel"}
        case {"type": "TemplateProcessing", "special_tokens": dict(ids)}:
            single, pair = (
                [
                    ids[item["SpecialToken"]["id"]]["ids"] if "SpecialToken" in item else "text"
                    for item in step[key]
                ]
                for key in ("single", "pair")
            )
            if (single, pair) != (["text"], ["text", "text"]):
                order = [list(piece.values()) for piece in step["pair"]]
                yield {"template": single, "pair": pair, "pair in full": order}
        case dict():
            yield _options(step)


def _added(token: Document) -> Document:
    return {"content": token.get("content")} | {key: True for key in _TOKEN_FLAGS if token.get(key)}


def _content(token: Any) -> Any:
    return token.get("content", token) if isinstance(token, dict) else token


def _config_meaning(config: Document, stages: Document, tokens: Document) -> Document:
    """Normalize the config, dropping defaults and what only repeats tokenizer.json."""
    template = next((s["template"] for s in stages["post_processor"] if "template" in s), ["text"])
    first = [*stages["normalizer"], *stages["pre_tokenizer"]]
    implied = {
        **dict.fromkeys(_OFF_BY_DEFAULT, False),
        "add_bos_token": template[0] != "text",
        "add_eos_token": template[-1] != "text",
        "add_prefix_space": any(map(_adds_space, first)),
        "padding_side": "right",
        "truncation_side": "right",
        "spaces_between_special_tokens": config.get("spaces_between_special_tokens"),
    }
    meaning = {
        key: _content(value) if key.endswith("_token") else value
        for key, value in config.items()
        if key not in _BOOKKEEPING
        and not BOOKKEEPING.fullmatch(key)
        and value not in (None, implied.get(key))
    }
    specials = {token["content"] for token in tokens.values() if token.get("special")}
    extra: list[Any] = []
    for key in "additional_special_tokens", "extra_special_tokens":
        listed = meaning.pop(key, [])
        meaning |= listed if isinstance(listed, dict) else {}
        extra += map(_content, listed if isinstance(listed, list) else ())
    kind = str(meaning.get("tokenizer_class", "")).removesuffix("Fast")
    longest = meaning.get("model_max_length")
    unlimited = isinstance(longest, int | float) and longest > _NO_LIMIT
    return meaning | {
        "extra_special_tokens": sorted(set(extra) - specials) or None,
        "tokenizer_class": "TokenizersBackend" if kind == "PreTrainedTokenizer" else kind or None,
        "model_max_length": None if unlimited else longest,
    }


def _adds_space(step: Document) -> bool:
    if step.get("type") == "Metaspace":
        return step.get("prepend_scheme") != "never"
    return step.get("type") == "Prepend" or bool(step.get("add_prefix_space"))
