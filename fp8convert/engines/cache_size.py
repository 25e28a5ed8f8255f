"""The bytes that vLLM sets aside for one sequence's cache on one GPU, from a config and headers.

They are those of its check at start-up and of its "maximum concurrency", with its defaults.
"""

import re
from bisect import bisect_right
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from math import ceil, inf

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.names import layer_of
from fp8convert.model.older_keys import ROPE
from fp8convert.model.settings import decoder_of, facts_of
from fp8convert.storage.documents import Document

_LATENT = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite", "deepseek_v32")
_DELTA_NETS = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# The decoders' model types that the tests hold against vLLM.
CHECKED = (
    *("llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen2_5_vl_text"),
    *("qwen3_vl_text", "qwen3_vl_moe_text", "glm4_moe", "minimax_m2", "gpt_oss", "llama4_text"),
    *("gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", *_LATENT, *_DELTA_NETS),
    *("nemotron_h", "granitemoehybrid", "falcon_h1", "lfm2", "lfm2_moe"),
)
# In any other family, such a key may change the cache.
_UNMODELLED = re.compile(
    "mamba|ssm|conv|linear|kv_|index|compress|chunk|swa|local_att|window_|cross|loop"
    "|recur|cycle|encoder|per_layer|(attn|attention|block)_type|layer_pattern|(qk|v)_head_dim"
)
_LENGTHS = "max_position_embeddings n_positions max_seq_len seq_length max_sequence_length seq_len"
_HOLD_THEIR_FACTOR = ("su", "longrope", "llama3", "yarn", "deepseek_yarn", "deepseek_llama_scaling")
_FULL, _SLIDING, _CHUNKED, _STATE = "full", "sliding", "chunked", "state"
_KINDS = {"full_attention": _FULL, "indexed_attention": _FULL, "sliding_attention": _SLIDING}
_KINDS |= {"linear_attention": _STATE, "conv": _STATE, "mlp": "", "moe": ""}
# The keys for a state's heads, their width, its groups, its size, and the convolution's length.
_MAMBA = "mamba_n_heads mamba_d_head mamba_n_groups mamba_d_state mamba_d_conv"
_DELTA = "num_value_heads value_head_dim num_key_heads key_head_dim conv_kernel_dim"
_STATE_KEYS = {
    "nemotron_h": [
        "mamba_num_heads",
        "mamba_head_dim",
        "n_groups",
        "ssm_state_size",
        "conv_kernel",
    ],
    **dict.fromkeys(("granitemoehybrid", "falcon_h1"), _MAMBA.split()),
    **{family: [f"linear_{key}" for key in _DELTA.split()] for family in _DELTA_NETS},
}
_BLOCK, _DELTA_CHUNK = 16, 64  # tokens
_STATES = 3  # with prefix caching: the last step's, the next one's, and a checkpoint


@dataclass(frozen=True)
class CacheSize:
    token_bytes: int  # what a token adds in the layers that keep all tokens
    window_bytes: int  # and in the layers with a window or chunks,
    window: int  # up to this many tokens: the window, and two steps of the scheduler
    state_bytes: int  # of one sequence, in Mamba and linear-attention layers
    block: int  # tokens are counted in whole blocks of this many
    longest: int | None  # vLLM's default --max-model-len
    is_checked: bool

    def bytes_for(self, tokens: int) -> int:
        held = _rounded_up(tokens, self.block)
        windowed = self.window_bytes * (min(held, self.window) + _BLOCK)  # it may straddle blocks
        return self.token_bytes * held + windowed + self.state_bytes

    def tokens_in(self, room: int) -> int | None:
        """Return the longest sequence that fits, or None if one of any length does."""
        if not self.token_bytes and self.bytes_for(self.window) <= room:
            return None
        return bisect_right(range(1, room + 1), room, key=self.bytes_for)


def cache_size(
    model: Checkpoint, gpus: int = 1, fp8: bool = False, step: int = 8192
) -> CacheSize | None:
    """Return None if it is not known, there is no cache, or the heads cannot be split that way.

    `step` is --max-num-batched-tokens. The server's default is 8192 on an H100 or H200, 16384
    from 160 GiB, and 2048 on an A100 and under 70 GiB.
    """
    family, config = decoder_of(model.config)
    is_encoder = config.get("use_bidirectional_attention") in (True, "all")
    if is_encoder or config.get("is_causal") is False or config.get("use_sliding_window"):
        return None
    # A size is missing or does not split, or a kind of layer is not known.
    with suppress(LookupError, TypeError, ValueError):
        if family in CHECKED or _is_plain(model, config):
            return _size(str(family), config, gpus, fp8, step)
    return None


def _size(family: str, config: Document, gpus: int, fp8: bool, step: int) -> CacheSize:
    layers = _layers(family, config)
    counts = Counter(kind for _, kind in layers)
    # vLLM pads the layers of each kind to whole groups of one size.
    least, most = min(counts.values()), max(counts.values())
    group = most if most < 1.5 * least else least
    widths = dict.fromkeys((_FULL, _SLIDING, _CHUNKED), 0)
    for layer, kind in layers:
        own = config | config.get("per_layer_config", {}).get(str(layer), {})
        widths[kind] = _token_bytes(family, own, gpus, fp8)
    if _STATE in counts:  # a state takes a page of the attention layers, which grows to hold it
        tokens = ceil(_state_bytes(family, config, gpus) / _whole(widths[_FULL]))
        block = _rounded_up(tokens, _DELTA_CHUNK if family in _DELTA_NETS else _BLOCK)
        widths[_STATE] = _STATES * block * widths[_FULL]
    else:
        block = _BLOCK
    totals = Counter({kind: _rounded_up(counts[kind], group) * widths[kind] for kind in counts})
    keys = {_SLIDING: "sliding_window", _CHUNKED: "attention_chunk_size"}
    window = sum(_whole(config[keys[kind]]) + 2 * step for kind in keys if kind in counts)
    sizes = totals[_FULL], totals[_SLIDING] + totals[_CHUNKED], window, totals[_STATE]
    return CacheSize(*sizes, block, _longest(family, config), family in CHECKED)


def _layers(family: str, config: Document) -> list[tuple[int, str]]:
    """Return each cache's layer and kind. A layer that reads an earlier one's cache has none."""
    count, window = _whole(config["num_hidden_layers"], most=10_000), config.get("sliding_window")
    if family == "falcon_h1":
        return list(product(range(count), (_FULL, _STATE)))
    if family == "llama4_text":
        chunks = config.get("attention_chunk_size")
        kinds = [_CHUNKED if rope and chunks else _FULL for rope in config["no_rope_layers"]]
    elif "full_attn_idxs" in config:
        kinds = [_FULL if n in config["full_attn_idxs"] else _STATE for n in range(count)]
    elif "layer_types" in config or "layer_types" in facts_of(family).get("derived", ()):
        kinds = [_KINDS[name] for name in config["layer_types"]]
    else:
        slides = window and window < config.get("max_position_embeddings", inf)
        kinds = [_SLIDING if slides else _FULL] * count
    own = range(count - config.get("num_kv_shared_layers", 0))
    return [(layer, kinds[layer]) for layer in own if kinds[layer]]


def _token_bytes(family: str, config: Document, gpus: int, fp8: bool) -> int:
    _whole(config["num_attention_heads"], gpus)
    if family not in _LATENT:
        return (
            2
            * _share(config["num_key_value_heads"], gpus)
            * _whole(config["head_dim"])
            * (1 if fp8 else 2)
        )
    rank, rope = _whole(config["kv_lora_rank"]), _whole(config["qk_rope_head_dim"])
    if "index_topk" not in config:
        return (rank + rope) * (1 if fp8 else 2)
    # FP8 here has a float32 scale for each 128 values, and the indexer's keys are always FP8.
    # The rotary part stays in bf16 for FlashMLA; FlashInfer on a B200 needs a tenth less.
    latent = rank + rank // 32 if fp8 else 2 * rank
    return latent + 2 * rope + _whole(config["index_head_dim"]) * 33 // 32


def _state_bytes(family: str, config: Document, gpus: int) -> int:
    """Return one layer's: the last inputs of its convolution, and its recurrent state."""
    if family.startswith("lfm2"):
        return 2 * _whole(config["hidden_size"], gpus) * (_whole(config["conv_L_cache"]) - 1)
    heads, width, groups, state, kernel = (_whole(config[key]) for key in _STATE_KEYS[family])
    channels = _whole(heads, gpus) * width
    inputs = channels + 2 * _share(groups, gpus) * state
    dtype = config.get("mamba_ssm_cache_dtype" if family == "nemotron_h" else "mamba_ssm_dtype")
    is_wide = dtype == "float32" and family.startswith(("nemotron_h", "qwen3_5"))
    return 2 * inputs * (kernel - 1) + (4 if is_wide else 2) * channels * state


def _longest(family: str, config: Document) -> int | None:
    stated = [config[key] for key in _LENGTHS.split() if key in config]
    if not (length := config.get("model_max_length") or min(stated, default=None)):
        return None
    rope, factor = config.get(ROPE, {}), 1
    for part in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        if part.get("rope_type") == "longrope":
            return _whole(config.get("original_max_position_embeddings", length))
        if part.get("rope_type") not in _HOLD_THEIR_FACTOR and "gemma3" not in family:
            factor = part.get("factor", factor)
    return int(_whole(length) * factor)


def _is_plain(model: Checkpoint, config: Document) -> bool:
    """Return whether it is a decoder in which each layer makes the keys that the config says."""
    rows = _whole(config["num_key_value_heads"]) * _whole(config["head_dim"])
    names = (name for name in model.tensors if name.endswith(".k_proj.weight"))
    found = {
        (layer_of(name), *model.tensors[name].shape[:1])
        for name in names
        if not model.rules.in_tower(name)
    }
    return (
        re.search("ForCausalLM|ForConditional", str(model.config.get("architectures"))) is not None
        and not any(_UNMODELLED.search(key) for key in config if config[key])
        and all((layer, rows) in found for layer in range(config["num_hidden_layers"]))
    )


def _share(heads: int, gpus: int) -> int:
    """Return one GPU's heads. Where there are fewer than GPUs, several GPUs have the same one."""
    _whole(max(heads, gpus), min(_whole(heads), gpus))
    return max(heads // gpus, 1)


def _whole(size: object, parts: int = 1, most: float = inf) -> int:
    """Return one of the equal parts of a config's size."""
    if not (isinstance(size, int) and 0 < size <= most and size % parts == 0):
        raise ValueError(size)
    return size // parts


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
