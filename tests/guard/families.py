"""Tiny unquantized models, with the names and configs of real families."""

import string
from dataclasses import dataclass, field, replace

from tests.guard.tensors import expanded, values

HIDDEN, INNER, VOCABULARY, EXPERTS = 128, 256, 64, 3
LAYERS = "model.layers.{0,1}"
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
NUMBERED = "w1", "w3", "w2"
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "BPE",
        "vocab": {letter: at for at, letter in enumerate(string.ascii_lowercase)},
        "merges": [],
    },
}
CARD = "---\nlicense: mit\ntags:\n- tiny\n---\n# Tiny\n\nIt is not trained.\n"


@dataclass(frozen=True)
class Family:
    config: dict
    patterns: dict  # names with braces, to shapes; a later None takes a name out
    dtype: str = "BF16"
    other_dtypes: dict = field(default_factory=dict)
    shards: int = 1
    files: dict = field(default_factory=dict)

    @property
    def shapes(self):
        return {name: shape for name, shape in expanded(self.patterns).items() if shape}

    @property
    def documents(self):
        return {"config.json": self.config, "tokenizer.json": TOKENIZER} | self.files

    def tensors(self):
        dtypes = expanded(self.other_dtypes)
        return {
            name: values(name, dtypes.get(name, self.dtype), shape)
            for name, shape in self.shapes.items()
        }


def config(model_type, architecture=None, **more):
    named = {"architectures": [architecture]} if architecture else {}
    return named | {
        "model_type": model_type,
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "tie_word_embeddings": False,
        **more,
    }


def frame(prefix="model", head="lm_head", hidden=HIDDEN):
    """The embedding, the norms and the head."""
    return {
        f"{prefix}.embed_tokens.weight": (VOCABULARY, hidden),
        f"{prefix}.norm.weight": (hidden,),
        f"{prefix}.layers.{{0,1}}.{{input,post_attention}}_layernorm.weight": (hidden,),
        f"{head}.weight": (VOCABULARY, hidden) if head else None,
    }


def attention(layers=LAYERS, hidden=HIDDEN, norms=False):
    return {
        f"{layers}.self_attn.{{q,k,v,o}}_proj.weight": (hidden, hidden),
        f"{layers}.self_attn.{{q,k}}_norm.weight": (hidden // 2,) if norms else None,
    }


def mlp(module, inner=INNER, hidden=HIDDEN, names=PROJECTIONS):
    gate, up, down = names
    return {
        f"{module}.{{{gate},{up}}}.weight": (inner, hidden),
        f"{module}.{down}.weight": (hidden, inner),
    }


def routed(module, inner=128, names=PROJECTIONS, count=EXPERTS):
    numbers = ",".join(map(str, range(count)))
    experts = mlp(f"{module}.experts.{{{numbers}}}", inner, names=names)
    return experts | {f"{module}.gate.weight": (count, HIDDEN)}


def fused(module, inner=128, in_out=False):
    order = slice(None, None, -1 if in_out else 1)
    return {
        f"{module}.experts.gate_up_proj": (EXPERTS, *(2 * inner, HIDDEN)[order]),
        f"{module}.experts.down_proj": (EXPERTS, *(HIDDEN, inner)[order]),
    }


def llama(hidden=HIDDEN, inner=INNER, kind="llama", architecture="LlamaForCausalLM", norms=False):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": hidden // 2}
    layers = attention(hidden=hidden, norms=norms) | mlp(f"{LAYERS}.mlp", inner, hidden)
    return Family(config(kind, architecture, **sizes), frame(hidden=hidden) | layers)


def qwen3(hidden=HIDDEN, inner=INNER):
    return llama(hidden, inner, "qwen3", "Qwen3ForCausalLM", norms=True)


def qwen3_moe(experts, inner=128, count=EXPERTS):
    sizes = {"num_experts": count, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    router = {f"{LAYERS}.mlp.gate.weight": (count, HIDDEN)}
    shapes = frame() | attention(norms=True) | router | experts
    return Family(config("qwen3_moe", "Qwen3MoeForCausalLM", **sizes), shapes, shards=3)


def deepseek_v3(mtp):
    layers, sparse = "model.layers.{0,1,2}", "model.layers.{1,2}"
    shapes = frame() | {
        f"{layers}.self_attn.{{q_a,o}}_proj.weight": (128, 128),
        f"{layers}.self_attn.{{q_b,kv_b}}_proj.weight": (256, 128),
        f"{layers}.self_attn.kv_a_proj_with_mqa.weight": (192, 128),
        f"{layers}.self_attn.{{q,kv}}_a_layernorm.weight": (128,),
        f"{sparse}.mlp.gate.e_score_correction_bias": (EXPERTS,),
        "model.layers.2.{input_layernorm,post_attention_layernorm,enorm,hnorm}.weight": (128,),
        "model.layers.2.shared_head.norm.weight": (128,),
        "model.layers.2.{embed_tokens,shared_head.head}.weight": (VOCABULARY, 128),
        "model.layers.2.eh_proj.weight": (128, 256),
    }
    shapes |= mlp("model.layers.0.mlp") | mlp(f"{sparse}.mlp.shared_experts", 128)
    shapes = expanded(shapes | routed(f"{sparse}.mlp"))
    sizes = dict.fromkeys(("q_lora_rank", "kv_lora_rank", "moe_intermediate_size"), 128)
    sizes |= dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 64)
    sizes |= dict.fromkeys(("n_shared_experts", "first_k_dense_replace", "n_group"), 1)
    sizes |= {"n_routed_experts": EXPERTS, "num_nextn_predict_layers": 1}
    return Family(
        config("deepseek_v3", "DeepseekV3ForCausalLM", **sizes),
        {name: shape for name, shape in shapes.items() if mtp or "layers.2." not in name},
        other_dtypes={f"{sparse}.mlp.gate.e_score_correction_bias": "F32"},
        shards=2,
    )


def deepseek_v4():
    layers = "layers.{0,1}"
    wide = {
        "hc_head_base": (4,),
        "hc_head_fn": (4, 512),
        "hc_head_scale": (1,),
        f"{layers}.hc_{{attn,ffn}}_base": (24,),
        f"{layers}.hc_{{attn,ffn}}_fn": (24, 512),
        f"{layers}.hc_{{attn,ffn}}_scale": (3,),
        f"{layers}.attn.attn_sink": (2,),
        f"{layers}.attn.compressor.ape": (128, 128),
        f"{layers}.ffn.gate.bias": (EXPERTS,),
    }
    shapes = {
        "{embed,head}.weight": (VOCABULARY, 128),
        "norm.weight": (128,),
        f"{layers}.{{attn_norm,ffn_norm,attn.q_norm,attn.kv_norm}}.weight": (128,),
        f"{layers}.attn.compressor.norm.weight": (128,),
        f"{layers}.attn.{{wq_a,wkv,compressor.wkv,compressor.wgate}}.weight": (128, 128),
        f"{layers}.attn.{{wq_b,wo_a}}.weight": (256, 128),
        f"{layers}.attn.wo_b.weight": (128, 256),
    }
    shapes |= routed(f"{layers}.ffn", names=NUMBERED)
    shapes |= mlp(f"{layers}.ffn.shared_experts", 128, names=NUMBERED)
    sizes = dict.fromkeys(("head_dim", "q_lora_rank", "o_lora_rank", "moe_intermediate_size"), 128)
    sizes |= {"n_routed_experts": EXPERTS, "n_shared_experts": 1, "o_groups": 2}
    sizes |= {"num_key_value_heads": 1, "num_hash_layers": 0, "compress_ratios": [128, 128]}
    return Family(
        config("deepseek_v4", "DeepseekV4ForCausalLM", **sizes),
        shapes | wide,
        other_dtypes=dict.fromkeys(wide, "F32"),
    )


def gpt_oss():
    biases = {
        f"{LAYERS}.mlp.experts.gate_up_proj_bias": (EXPERTS, 2 * INNER),
        f"{LAYERS}.mlp.experts.down_proj_bias": (EXPERTS, HIDDEN),
        f"{LAYERS}.mlp.router.weight": (EXPERTS, HIDDEN),
        f"{LAYERS}.mlp.router.bias": (EXPERTS,),
        f"{LAYERS}.self_attn.{{q,k,v,o}}_proj.bias": (HIDDEN,),
        f"{LAYERS}.self_attn.sinks": (2,),
    }
    shapes = frame() | attention() | fused(f"{LAYERS}.mlp", INNER, in_out=True) | biases
    return Family(config("gpt_oss", "GptOssForCausalLM", num_local_experts=EXPERTS), shapes)


def llama4():
    sparse = "model.layers.1.feed_forward"
    shapes = frame() | attention() | mlp("model.layers.0.feed_forward")
    shapes |= fused(sparse, INNER, in_out=True) | mlp(f"{sparse}.shared_expert")
    shapes |= {f"{sparse}.router.weight": (EXPERTS, HIDDEN)}
    sizes = {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER, "moe_layers": [1]}
    return Family(config("llama4_text", "Llama4ForCausalLM", **sizes), shapes)


def granitemoe():
    experts = {
        f"{LAYERS}.block_sparse_moe.input_linear.weight": (EXPERTS, 2 * INNER, HIDDEN),
        f"{LAYERS}.block_sparse_moe.output_linear.weight": (EXPERTS, HIDDEN, INNER),
        f"{LAYERS}.block_sparse_moe.router.layer.weight": (EXPERTS, HIDDEN),
    }
    settings = config("granitemoe", "GraniteMoeForCausalLM", num_local_experts=EXPERTS)
    return Family(settings, frame() | attention() | experts)


def mixtral():
    experts = routed(f"{LAYERS}.block_sparse_moe", 128, NUMBERED)
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": 128}
    return Family(config("mixtral", "MixtralForCausalLM", **sizes), frame() | attention() | experts)


def gemma3():
    """It has a tower and a tied head."""
    layers, tower = "language_model.model.layers.{0,1}", "vision_tower.vision_model"
    shapes = frame("language_model.model", head=None) | attention(layers, norms=True)
    shapes |= mlp(f"{layers}.mlp") | {
        f"{layers}.{{pre,post}}_feedforward_layernorm.weight": (HIDDEN,),
        f"{tower}.embeddings.patch_embedding.weight": (64, 3, 4, 4),
        f"{tower}.encoder.layers.0.self_attn.{{q,k,v,out}}_proj.weight": (64, 64),
        f"{tower}.encoder.layers.0.mlp.fc{{1,2}}.weight": (64, 64),
        "multi_modal_projector.mm_input_projection_weight": (64, HIDDEN),
    }
    settings = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": config("gemma3_text", tie_word_embeddings=True),
        "vision_config": {"model_type": "siglip_vision_model", "hidden_size": 64},
    }
    return Family(settings, shapes)


def qwen3_vl_moe():
    layers = "model.language_model.layers.{0,1}"
    shapes = frame("model.language_model") | attention(layers, norms=True)
    shapes |= fused(f"{layers}.mlp", INNER, in_out=True) | {
        f"{layers}.mlp.gate.weight": (EXPERTS, HIDDEN),
        "model.visual.blocks.0.attn.qkv.weight": (384, 128),
        "model.visual.{blocks.0.attn.proj,merger.linear_fc1}.weight": (128, 128),
    }
    settings = {
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "tie_word_embeddings": False,
        "text_config": config(
            "qwen3_vl_moe_text", num_experts=EXPERTS, moe_intermediate_size=INNER
        ),
        "vision_config": {"model_type": "qwen3_vl_moe_vision", "hidden_size": 128},
    }
    return Family(settings, shapes)


def stacked(model_type):
    """For families whose bf16 experts are always fused."""
    shapes = frame() | attention() | fused(f"{LAYERS}.mlp", INNER)
    return Family({"model_type": model_type, "tie_word_embeddings": False}, shapes)


def gpt2(model_type="gpt2", architecture="GPT2LMHeadModel", in_out=True):
    order, layers = slice(None, None, -1 if in_out else 1), "transformer.h.{0,1}"
    shapes = {
        "transformer.{wte,wpe}.weight": (VOCABULARY, 128),
        "transformer.{ln_f,h.0.ln_1,h.0.ln_2,h.1.ln_1,h.1.ln_2}.{weight,bias}": (128,),
        f"{layers}.{{attn,mlp}}.c_proj.bias": (128,),
        f"{layers}.attn.c_proj.weight": (128, 128),
        f"{layers}.mlp.c_proj.weight": (128, 384)[order],
        f"{layers}.{{attn.c_attn,mlp.c_fc}}.weight": (384, 128)[order],
        f"{layers}.{{attn.c_attn,mlp.c_fc}}.bias": (384,),
    }
    sizes = {"n_embd": 128, "n_inner": 384, "n_head": 1, "n_layer": 2, "n_positions": VOCABULARY}
    settings = {"architectures": [architecture], "model_type": model_type, "vocab_size": VOCABULARY}
    return Family(settings | sizes, shapes)


def bloom():
    layers = "transformer.h.{0,1}"
    shapes = {
        "transformer.word_embeddings.weight": (VOCABULARY, 128),
        "transformer.{ln_f,word_embeddings_layernorm}.{weight,bias}": (128,),
        f"{layers}.{{input,post_attention}}_layernorm.{{weight,bias}}": (128,),
    }
    for name, shape in {
        "self_attention.query_key_value": (384, 128),
        "self_attention.dense": (128, 128),
        "mlp.dense_h_to_4h": (512, 128),
        "mlp.dense_4h_to_h": (128, 512),
    }.items():
        shapes |= {f"{layers}.{name}.weight": shape, f"{layers}.{name}.bias": shape[:1]}
    sizes = {"hidden_size": 128, "n_head": 2, "n_layer": 2, "vocab_size": VOCABULARY}
    return Family({"architectures": ["BloomForCausalLM"], "model_type": "bloom"} | sizes, shapes)


def phi3():
    shapes = {
        f"{LAYERS}.self_attn.qkv_proj.weight": (3 * HIDDEN, HIDDEN),
        f"{LAYERS}.self_attn.o_proj.weight": (HIDDEN, HIDDEN),
        f"{LAYERS}.mlp.gate_up_proj.weight": (2 * INNER, HIDDEN),
        f"{LAYERS}.mlp.down_proj.weight": (HIDDEN, INNER),
    }
    return Family(config("phi3", "Phi3ForCausalLM"), frame() | shapes)


def shared_moe(model_type, **settings):
    """Routed experts beside a shared one, under a config that says next to nothing."""
    experts = routed(f"{LAYERS}.mlp") | mlp(f"{LAYERS}.mlp.shared_experts", 128)
    return Family({"model_type": model_type, **settings}, frame() | attention() | experts)


def changed(family, patterns=None, settings=None, **fields):
    patterns, settings = family.patterns | (patterns or {}), family.config | (settings or {})
    return replace(family, patterns=patterns, config=settings, **fields)


_LEFT_OVER = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
_SPARSE = f"{LAYERS}.mlp"
FAMILIES = {
    "llama": changed(llama(), shards=2, files={"README.md": CARD, "generation_config.json": {}}),
    "qwen3": qwen3(),
    "qwen3_mtp": changed(qwen3(), attention("mtp.layers.0") | {"mtp.fc.weight": (128, 256)}),
    "qwen3_moe": qwen3_moe(routed(_SPARSE)),
    "qwen3_moe_fused": qwen3_moe(fused(_SPARSE, INNER), INNER),
    "qwen3_moe_12": qwen3_moe(routed(_SPARSE, count=12), count=12),
    "qwen3_moe_64": qwen3_moe(routed(_SPARSE, 192), 192),
    "qwen3_moe_ragged": qwen3_moe(routed(_SPARSE, 80), 80),
    "deepseek_v3": deepseek_v3(mtp=True),
    "deepseek_v3_no_mtp": deepseek_v3(mtp=False),
    "deepseek_v4": deepseek_v4(),
    "gpt_oss": gpt_oss(),
    "llama4": llama4(),
    "granitemoe": granitemoe(),
    "mixtral": mixtral(),
    "gemma3": gemma3(),
    "qwen3_vl_moe": qwen3_vl_moe(),
    "inkling": stacked("inkling_text"),
    "inkling_split": changed(shared_moe("inkling_text"), settings={"tie_word_embeddings": False}),
    "zaya": stacked("zaya"),
    "gpt2": gpt2(),
    "gpt_bigcode": gpt2("gpt_bigcode", "GPTBigCodeForCausalLM", in_out=False),
    "bloom": bloom(),
    "phi3": phi3(),
    "beam": shared_moe("beam"),
    "unknown": changed(
        llama(kind="novel", architecture=None), {f"{LAYERS}.mix.weight": (128, 128)}
    ),
    "unknown_moe": shared_moe("novel_moe"),
    "unknown_fused": stacked("novel_fused"),
    "tables": changed(shared_moe("novel_moe"), {"model.layers.0.engram.embed.weight": (70, 64)}),
    "nested": shared_moe("novel_vl", text_config={}),
    "mimo": changed(
        shared_moe("mimo_v2", num_attention_heads=4, num_key_value_heads=2),
        {
            f"{LAYERS}.self_attn.{{q,k,v}}_proj.weight": None,
            f"{LAYERS}.self_attn.qkv_proj.weight": (640, 128),
        },
    ),
    "tied": changed(llama(), {"lm_head.weight": None}, {"tie_word_embeddings": True}),
    "fits_64": qwen3(inner=192),
    "fits_32": llama(inner=160),
    "fits_16": qwen3(inner=144),
    "fits_none": llama(hidden=72, inner=100),
    "fp16": changed(qwen3(), settings={"dtype": "float16"}, dtype="F16"),
    "fp32": changed(qwen3_moe(routed(_SPARSE)), settings={"dtype": "float32"}, dtype="F32"),
    "fp64": changed(qwen3(), other_dtypes={"model.layers.0.self_attn.q_proj.weight": "F64"}),
    "left_over": changed(qwen3(), settings={"quantization_config": _LEFT_OVER}),
}
