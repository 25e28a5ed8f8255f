"""Any family's default config, shrunk to a few layers on the 128 grid."""

import re

HIDDEN, INNER, HEAD, EXPERTS, VOCABULARY = 256, 384, 128, 4, 512

# The first pattern that matches a key gives its largest value. None leaves it as it is. The inner
# width is neither the hidden one nor its half, so no expert's matrix is square, fused or not.
_LIMITS = [
    (r"(.*_)?vocab(_size.*)?|codebook_size", VOCABULARY),
    (r"(.*_)?(image|img|patch|window|chunk|kernel|block|crop)_size|sliding_window.*", None),
    (r"kv_lora_rank|qk_.*head_dim|rotary_dim|v_head_dim|(linear|mamba|index).*_head_dim", None),
    (r"(.*_)?head_dim|d_head|dim_head|d_kv|kv_channels|query_pre_attn_scalar", HEAD),
    (r".*(intermediate|ffn?|mlp|inner|feed_forward|expert).*_(size|dim)(_mlp)?", INNER),
    (r"d_ff|dff|dim_ff|d_inner|moe_hidden_size", INNER),
    (r"(.*_)?n(um)?_(.*_)?(kv|key_value)_heads|num_query_groups", 2),
    (r"mamba_.*heads", None),
    (r"(.*_)?heads|n_head", 2),
    (r"(moe_)?n(um)?_(local_|routed_)?experts|zero_expert_num", EXPERTS),
    (r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts", EXPERTS),
    (
        r"n_group|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index",
        1,
    ),
    (r"num_nextn_predict_layers|num_mtp_.*|mtp_num_.*|num_kv_shared_layers", 0),
    (r"max_position_embeddings|n_positions|max_seq_len|model_max_length", 4096),
    (r"(.*_)?(size|dim|channels?|rank|width)(_global)?|d_model|n_embd|num_embeddings", HIDDEN),
]
# Defaults that are None, though no model works without them.
_UNSET = {"num_experts_per_tok": EXPERTS, "n_routed_experts": EXPERTS, "pad_token_id": 0}
_LAYER_COUNT = re.compile(
    r"(.*_)?n(um)?_(hidden_|.*coder_)?layers?|(.*coder_)?layers|depth|num_blocks"
)
_LAYER_INDICES = re.compile(
    r".*_(indexes|indices|idxs|layer_ids)|(cross_attention|moe|mlp_only|spatial_target)_layers"
)
_TOKEN = re.compile(r".*token.*_(id|index)|(im|image|point|center|seg)_.*_id|.*_index")


def shrunk(config):
    """From a config as a dict, and likewise from the configs inside it."""
    small = {key: _value(key, value) for key, value in config.items()}
    if 0 < (small.get("head_dim") or 0) < HEAD and "qk_rope_head_dim" not in small:
        small["head_dim"] = HEAD
    counts = {k: n for k, n in config.items() if type(n) is int and _LAYER_COUNT.fullmatch(k)}
    for key, count in counts.items():
        if small[key] == count > 2:
            lists = {k: v for k, v in config.items() if isinstance(v, list) and len(v) == count}
            layers = _one_of_each_kind(count, [v for k, v in lists.items() if _names_kinds(k, v)])
            small |= {k: [_value(k, v[layer]) for layer in layers] for k, v in lists.items()}
            small[key] = len(layers)
            if own := {int(k): v for k, v in (config.get("per_layer_config") or {}).items()}:
                found = (at for at, layer in enumerate(layers) if layer in own)
                small["per_layer_config"] = {at: shrunk(own[layers[at]]) for at in found}
    return small


def _names_kinds(key, values):
    return isinstance(values[0], str) or key == "no_rope_layers"


def _one_of_each_kind(count, lists):
    kinds = {}
    for layer in range(count):
        kinds.setdefault(tuple(one[layer] for one in lists), layer)
    return sorted({0, 1, *kinds.values()} if len(kinds) < 2 else kinds.values())


def _value(key, value):
    if isinstance(value, dict):
        return shrunk(value) if all(isinstance(name, str) for name in value) else value
    if isinstance(value, list) and value and type(value[0]) is int:
        return [1] if _LAYER_INDICES.fullmatch(key) else [_value(key, item) for item in value]
    if value is None and key in _UNSET:
        return _UNSET[key]
    if type(value) is not int:
        return value
    if _TOKEN.fullmatch(key):
        return value if value < VOCABULARY else 256 + value % 256
    limit = next((limit for pattern, limit in _LIMITS if re.fullmatch(pattern, key)), None)
    return value if limit is None else min(value, limit)
