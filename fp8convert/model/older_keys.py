"""Translate the config keys of transformers 4, or of a family's release, to transformers 5."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

from fp8convert.storage.documents import Document

ROPE = "rope_parameters"
_THETA, _PARTIAL = "rope_theta", "partial_rotary_factor"
_ORIGINAL = "original_max_position_embeddings"
ROPE_KEYS = (ROPE, "rope_scaling", _THETA, _PARTIAL)
_NEUTRAL: Document = {_PARTIAL: 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_LAYER_TYPES = {
    "mamba": "linear_attention",
    "attention": "full_attention",
    **dict.fromkeys(
        ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"),
        "indexed_attention",
    ),
}
_NEMOTRON_LAYERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_COMPRESSED = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def rope_of(given: Document, defaults: Document, old_keys: Document) -> Document:
    """Return `rope_parameters`, plus any older key that disagrees: some engines read those."""
    usual, scaling, new = defaults.get(ROPE) or {}, given.get("rope_scaling"), given.get(ROPE)
    if not all(isinstance(value or {}, dict) for value in (scaling, new)):
        return _taken(given, ROPE_KEYS)
    outer, stated = defaults | given, scaling or new or {}
    if old_keys:
        return _rope_by_older_keys(given, usual, outer, old_keys)
    by_kind = {
        kind: _normalize_rope(rope, {}, outer)
        for kind, rope in stated.items()
        if isinstance(rope, dict)
    }
    if by_kind:
        return {ROPE: stated | by_kind} | _taken(given, (_THETA, _PARTIAL))
    if not (usual or any(outer.get(key) for key in ROPE_KEYS)):
        return {}
    rope = _normalize_rope(stated, usual, outer)
    found = {ROPE: rope} | _disagreeing(given, {_THETA: rope.get(_THETA), _PARTIAL: 1} | rope)
    if scaling and new and (other := _normalize_rope(new, usual, outer)) != rope:
        found["rope_parameters_beside_rope_scaling"] = other
    return found


def _taken(given: Document, keys: tuple[str, ...]) -> Document:
    return {key: given[key] for key in keys if key in given}


def _rope_by_older_keys(
    given: Document, usual: Document, outer: Document, old_keys: Document
) -> Document:
    """`old_keys` has for each kind of layer its theta's older key, and whether it is scaled."""
    rope, scaling = dict(given.get(ROPE) or {}), given.get("rope_scaling") or {}
    for kind, (key, scaled) in old_keys.items():
        stated = rope[kind] if isinstance(rope.get(kind), dict) else {}
        if scaled:
            stated = stated | scaling
        filled = (usual.get(kind) or {}) if key or not stated else {}
        rope[kind] = _normalize_rope(stated, filled, outer | {_THETA: outer.get(key)})
    thetas = {key: rope[kind].get(_THETA) for kind, (key, _) in old_keys.items() if key}
    return {ROPE: rope} | _disagreeing(given, thetas)


def _normalize_rope(stated: Document, usual: Document, outer: Document) -> Document:
    rope = {key: value for key, value in (stated or usual).items() if value is not None}
    for key in _THETA, _PARTIAL:
        values = stated.get(key), outer.get(key), usual.get(key)
        rope[key] = next((value for value in values if value is not None), None)
    older: Any = rope.pop("type", None)
    # mrope and axial are the default type of the families that have them.
    kind, older = (
        "default" if name in ("mrope", "axial") else name
        for name in (rope.get("rope_type", older or "default"), older)
    )
    rope |= {"rope_type": kind, "type": older if older != kind else None}
    if kind in ("llama3", "yarn", "longrope"):
        longest = outer.get("max_position_embeddings")
        rope.setdefault(_ORIGINAL, outer.get(_ORIGINAL, longest))
    return {key: value for key, value in rope.items() if value not in (None, _NEUTRAL.get(key))}


def _disagreeing(given: Document, meant: Document) -> Document:
    keys = (key for key in meant if key.endswith(("theta", "freq", _PARTIAL)))
    return {key: given[key] for key in keys if given.get(key) not in (None, meant[key])}


def with_current_keys(config: Document, kind: object) -> Document:
    """Translate older keys. A family's translation is skipped if a value has the wrong type."""
    current = deepcopy(config)
    for key in "layer_types", "mtp_layer_types", "layers_block_type", "mtp_layers_block_type":
        if isinstance(current.get(key), list):
            current[key] = [_LAYER_TYPES.get(str(name), name) for name in current[key]]
    with suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        if str(kind) in _FAMILIES and config.get("num_hidden_layers", 0) <= 10_000:
            _FAMILIES[str(kind)](changed := deepcopy(current))
            return changed
    return current


def _move(config: Document, old: str, new: str, value: object) -> None:
    """Replace the old key with the new one. If both are set and disagree, keep both."""
    if config.get(new) in (None, value):
        config[new] = value
        config.pop(old, None)


def _nemotron(config: Document) -> None:
    for prefix in "", "mtp_":
        if pattern := config.get(old := f"{prefix}hybrid_override_pattern"):
            _move(config, old, f"{prefix}layers_block_type", [_NEMOTRON_LAYERS[c] for c in pattern])
    config.setdefault("num_hidden_layers", len(config["layers_block_type"]))


def _minimax(config: Document) -> None:
    share = config["rotary_dim"] / config["head_dim"]
    _move(config, "rotary_dim", "partial_rotary_factor", 1 if share == 1 else share)


def _llama4(config: Document) -> None:
    step = config.get("interleave_moe_layer_step", 1)
    if config.get("moe_layers") is None:
        config["moe_layers"] = list(range(step - 1, config["num_hidden_layers"], step))


def _gemma4(config: Document) -> None:
    if "per_layer_config" not in config:
        sizes = {"head_dim": config.pop("global_head_dim", 512)}
        heads = config.pop("num_global_key_value_heads", None)
        if heads and config.get("attention_k_eq_v"):
            sizes["num_key_value_heads"] = heads
        full = (at for at, kind in enumerate(config["layer_types"]) if kind == "full_attention")
        config["per_layer_config"] = dict.fromkeys(full, sizes)
    config["per_layer_config"] = {
        str(int(layer)): {key: value for key, value in sizes.items() if value != config.get(key)}
        for layer, sizes in config["per_layer_config"].items()
    }


def _t5(config: Document) -> None:
    """T5 always ties embeddings. Its releases set the key to false to mean unscaled outputs."""
    kind = config.get("feed_forward_proj", "relu")
    config.setdefault("dense_act_fn", "gelu_new" if kind == "gated-gelu" else kind.split("-")[-1])
    config.setdefault("is_gated_act", kind.startswith("gated-"))
    config.setdefault("scale_decoder_outputs", config.get("tie_word_embeddings") is not False)
    config["tie_word_embeddings"] = True


def _needs_head_dim(config: Document) -> None:
    """Mark a missing head_dim: these families fail to load without it, while others derive it."""
    config["head_dim"] = config.get("head_dim") or "null"


def _glm(config: Document) -> None:
    config["head_dim"] = config["qk_rope_head_dim"]  # whatever the config says


def _deepseek_v4(config: Document) -> None:
    layers = config["num_hidden_layers"]
    config["compress_rates"] = config.get("compress_rates") or _COMPRESSED
    if ratios := config.get("compress_ratios"):
        kinds = {0: "sliding_attention"} | {ratio: kind for kind, ratio in _COMPRESSED.items()}
        _move(config, "compress_ratios", "layer_types", [kinds[n] for n in ratios[:layers]])
    if (hashed := config.get("num_hash_layers")) is not None:
        mlps = ["hash_moe" if layer < hashed else "moe" for layer in range(layers)]
        _move(config, "num_hash_layers", "mlp_layer_types", mlps)
    if (scaling := config.get("rope_scaling")) and "yarn" in scaling.values():
        scaling.setdefault("attention_factor", 1)


_FAMILIES: dict[str, Callable[[Document], None]] = {
    "nemotron_h": _nemotron,
    "minimax_m2": _minimax,
    "llama4_text": _llama4,
    "gemma4_text": _gemma4,
    "glm_moe_dsa": _glm,
    "t5": _t5,
    **dict.fromkeys(("ministral", "hunyuan_v1_dense", "hunyuan_v1_moe"), _needs_head_dim),
    "deepseek_v4": _deepseek_v4,
}
