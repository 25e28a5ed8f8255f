"""How two models' configs differ in meaning, key by key, and how much each difference matters."""

import json
import re
from collections.abc import Iterator
from enum import IntEnum, auto
from functools import cache
from typing import Any, NamedTuple

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import EXPERT_DTYPE, with_quantization
from fp8convert.model.decoder import layout_of
from fp8convert.model.mending import has_mtp, without_mtp
from fp8convert.model.older_keys import ROPE
from fp8convert.model.rules import NESTED
from fp8convert.model.settings import (
    BOILERPLATE,
    BOOKKEEPING,
    TIED,
    all_facts,
    facts_of,
    inner_kind,
    keys_of_family,
    settings_of,
)
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import WEIGHTS_KEY

_LONGEST_VALUE = 60
_SHAPE_KEYS = re.compile(
    rf"model_type|architectures|{TIED}|.*layer(s_block)?_types?|(attention|mlp|qkv|use)_bias"
    r"|.*(hidden|intermediate|vocab)_size.*|.*(head_dim|lora_rank)|d_model|n_embd|depth"
    r"|n(um)?_(.*_)?(layers?|heads?|experts)|first_k_dense_replace|id2label"
)
# These match _SHAPE_KEYS, but only select among existing tensors.
_NOT_SHAPE_KEYS = re.compile(r"max_window_layers|num_(active|selected)_experts")
# Engines read such keys even where transformers has no use for them.
_LIKE_A_SETTING = re.compile(
    r"rope|rotary|att(n|ention)|expert|moe|router|scor|topk|norm|layer|causal|scal|window|head"
    r"|mtp|compression|quant|logit|token_(id|index)"
)
_FLOATS = ("float32", "bfloat16", "float16", None)


class Effect(IntEnum):
    REMARK = auto()  # worth reporting, but the model gives the same outputs
    SIDE_FILE = auto()  # it tokenizes or samples differently
    PART = auto()  # other weights, code or a processor beside it differ
    SETTING = auto()  # it computes something else
    SHAPE = auto()  # it has different tensors


class Change(NamedTuple):
    effect: Effect
    subject: str
    a: str
    b: str

    def text(self, a: str = "A", b: str = "B") -> str:
        return f"{self.subject} is {self.a} in {a}, and {self.b} in {b}."


def differing(a: Document, b: Document) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Yield each path at which the two differ, with both values. `true` differs from 1."""
    for key in sorted(a.keys() | b.keys()):
        x, y = a.get(key), b.get(key)
        if isinstance(x, dict) and isinstance(y, dict):
            yield from (((key, *path), old, new) for path, old, new in differing(x, y))
        elif json.dumps(x, sort_keys=True) != json.dumps(y, sort_keys=True):
            yield (key,), x, y


def change_of(effect: Effect, subject: str, a: Any, b: Any) -> Change:
    """Describe a change. For two long lists, show only the first item that differs."""
    if isinstance(a, list) and isinstance(b, list) and len(json.dumps(a)) > _LONGEST_VALUE:
        places = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
        if (at := next(places, None)) is None:
            return Change(effect, subject, f"a list of {len(a):,}", f"a list of {len(b):,}")
        return change_of(effect, f"{subject}[{at}]", a[at], b[at])
    return Change(effect, subject, _shown(a), _shown(b))


def _shown(value: Any) -> str:
    text = "not set" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def config_changes(a: Checkpoint, b: Checkpoint) -> list[Change]:
    """Return the changes between the two configs, the most serious first."""
    # A conversion sets these keys, and `verify` checks them there.
    skipped = a.rules.config.keys() | b.rules.config.keys() | {EXPERT_DTYPE, WEIGHTS_KEY}
    first, second = (
        {k: v for k, v in with_quantization(model.config, None).items() if k not in skipped}
        for model in (a, b)
    )
    if repr(first) == repr(second):
        return []
    if not (has_mtp(a.listing) and has_mtp(b.listing)):  # a count of lost layers may be mended
        first, second = without_mtp(first)[0], without_mtp(second)[0]
    return sorted(changes_between(first, second), key=lambda change: -change.effect)


def changes_between(a: Document, b: Document) -> Iterator[Change]:
    first, second = settings_of(a), settings_of(b)
    if a.get("model_type") != b.get("model_type"):  # the other keys now mean something else
        yield change_of(Effect.SHAPE, "model_type", a.get("model_type"), b.get("model_type"))
        return
    layout = layout_of(a)
    for path, x, y in differing(first, second):
        if effect := _effect_of(path, x, y, first, layout["keys"] if layout else []):
            yield change_of(effect, ".".join(path), x, y)


def _effect_of(
    path: tuple[str, ...], x: Any, y: Any, settings: Document, shape_keys: list[str]
) -> Effect | None:
    facts, (key, *rest) = facts_of(settings.get("model_type")), path
    while rest and key in facts.get("inner", ()):
        settings = settings[key]
        facts, (key, *rest) = facts_of(inner_kind(facts, key, settings)), rest
    if key in ("dtype", "torch_dtype") and x in _FLOATS and y in _FLOATS:
        return Effect.REMARK if "float16" in (x, y) else None
    if BOOKKEEPING.fullmatch(key):  # it is only kept if loaders refuse its value
        return Effect.SETTING
    if key == "auto_map" and facts:  # loaders have the family's code themselves
        return Effect.REMARK
    if key == "pad_token_id" and _is_harmless_pad(x, settings) and _is_harmless_pad(y, settings):
        return Effect.REMARK
    return _effect_by_name(key, path[-1], facts, shape_keys, is_missing=None in (x, y))


def _is_harmless_pad(token: Any, settings: Document) -> bool:
    """Without RoPE, positions may count from the pad token. An id outside the vocabulary fails."""
    size = settings.get("vocab_size")
    usable = range(-size, size) if type(size) is int else range(-1, 1 << 40)
    has_rope = not settings.keys().isdisjoint({ROPE, *NESTED})
    return has_rope and (token is None or (type(token) is int and token in usable))


def _effect_by_name(
    key: str, innermost: str, facts: Document, shape_keys: list[str], is_missing: bool
) -> Effect:
    names_shape = _SHAPE_KEYS.fullmatch(innermost) and not _NOT_SHAPE_KEYS.fullmatch(innermost)
    of_family = not facts or key in keys_of_family(facts) or key in facts.get("aliases", ())
    if key in ("model_type", "architectures", "id2label") or (
        of_family and (key in shape_keys or key in facts.get("inner", ()) or names_shape)
    ):
        # A key that one side lacks may follow from others in a way that is not known here.
        unknown = is_missing and key not in facts.get("defaults", ())
        return Effect.SETTING if unknown else Effect.SHAPE
    foreign = key in ("dtype", "torch_dtype", *BOILERPLATE) or key in _keys_of_any_family()
    return Effect.SETTING if of_family or foreign or _LIKE_A_SETTING.search(key) else Effect.REMARK


@cache
def _keys_of_any_family() -> set[str]:
    return set().union(*map(keys_of_family, all_facts().values()))
