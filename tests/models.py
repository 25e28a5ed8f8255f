"""Tiny random models of real families, built by transformers."""

from copy import deepcopy

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

# Widths are on the block grid, even those that real models have off it, so that a rule and not a
# shape has to keep them. No expert matrix is square, fused or not, so a transposition shows.
_TEXT = {
    "vocab_size": 320,
    "hidden_size": 384,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = _TEXT | {"num_experts_per_tok": 2}
_MIXTRAL = _MOE | {"num_local_experts": 4}
_QWEN_MOE = _MOE | {"num_experts": 4, "moe_intermediate_size": 128}
_SHARED = {"shared_expert_intermediate_size": 256}
_GROUPED = _MOE | {
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT = _GROUPED | {
    "num_key_value_heads": 3,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_rope_head_dim": 128,
    "qk_nope_head_dim": 128,
}
_INDEXED = _LATENT | {"index_n_heads": 128, "index_head_dim": 128, "index_topk": 4}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 128,  # the width of in_proj_a and in_proj_b
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 2,
}
_QWEN3_NEXT = _QWEN_MOE | _SHARED | _DELTA
_LLAMA4 = _MIXTRAL | {"intermediate_size_mlp": 256, "interleave_moe_layer_step": 2}
_KIMI_DELTA = {"layer_types": _DELTA["layer_types"], "linear_num_heads": 2, "num_experts": 4}
_JAMBA = {"num_experts": 4, "attn_layer_offset": 1, "mamba_dt_rank": 128, "mamba_d_state": 64}
_NEMOTRON = {
    "layers_block_type": ["mamba", "moe", "attention", "mlp"],
    "mamba_head_dim": 2,
    "ssm_state_size": 8,
    "moe_shared_expert_intermediate_size": 256,
}
_MAMBA2 = _TEXT | {"mamba_n_heads": 128, "mamba_d_head": 6, "mamba_d_state": 64}
_TOWER = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 16,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_heads": 2,
    "out_hidden_size": 384,
}
_SIGLIP = _TOWER | {"vision_use_head": False}
_LLAMA4_TOWER = _TOWER | {
    "intermediate_size": 512,
    "projector_input_dim": 256,
    "projector_output_dim": 256,
    "vision_output_dim": 256,
}
_AUDIO = {"d_model": 128, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 256}
_DEEPSTACK = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}}

FAMILIES = {
    "llama": _TEXT | {"tie_word_embeddings": True},
    "mistral": _TEXT,
    "qwen2": _TEXT,
    "qwen3": _TEXT,
    "gemma": _TEXT,
    "gemma2": _TEXT,
    "gemma3_text": _TEXT,
    "phi": _TEXT,
    "phi3": _TEXT,
    "glm4": _TEXT,
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "gpt_oss": _MIXTRAL,
    "llama4_text": _LLAMA4,
    "qwen2_moe": _QWEN_MOE | _SHARED,
    "qwen3_moe": _QWEN_MOE,
    "glm4_moe": _GROUPED,
    "deepseek_v3": _LATENT,
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED,
    "kimi_linear": _LATENT | _KIMI_DELTA,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_5_text": _TEXT | _DELTA,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "jamba": _MOE | _JAMBA,
    "bamba": _MAMBA2 | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 768},
    "granitemoehybrid": _MAMBA2 | _MIXTRAL | {"layer_types": ["mamba", "attention"]},
    "nemotron_h": _GROUPED | _NEMOTRON,
    "gemma3": {"text_config": _TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": _TEXT, "vision_config": _TOWER},
    "llama4": {"text_config": _LLAMA4, "vision_config": _LLAMA4_TOWER},
    "kimi_k25": {"text_config": _LATENT, "vision_config": _TOWER, "projection_hidden_size": 128},
    "qwen2_5_vl": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_TOWER},
    "qwen3_vl": {"text_config": _TEXT, "vision_config": _DEEPSTACK},
    "qwen3_vl_moe": {"text_config": _QWEN_MOE, "vision_config": _DEEPSTACK},
    "qwen3_5": {"text_config": _TEXT | _DELTA, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _QWEN3_NEXT, "vision_config": _QWEN_TOWER},
    "qwen2_audio": {"text_config": _TEXT, "audio_config": _AUDIO},
}


def tiny_model(family):
    torch.manual_seed(0)
    sizes = deepcopy(FAMILIES[family])  # the entries share their dicts
    auto = AutoModelForMultimodalLM if "text_config" in sizes else AutoModelForCausalLM
    return auto.from_config(AutoConfig.for_model(family, **sizes), dtype=torch.bfloat16)


def add_tokenizer(folder):
    """One token for each byte."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder)
