"""Tiny models in the layouts of real releases, packed by torch alone: nothing here is ours.

Each release is a bf16 model, a `store` function for each kind of weight, and a config. A `store`
returns a weight's tensors by the endings of their names, and the values that those stand for.
"""

import json
import re
from functools import partial

import torch

from tests.checkpoints import INDEX, gaussian, load, read_json, save
from tools.sweep import tiny

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ROUTED = r"\.experts\.\d+\.\w+\.weight$"
DENSE = r"(attn|shared_experts|mlp)\.(\w+_proj|w[qo]_[ab]|wkv|w[123])\.weight$"


def _nibbles(scaled):
    index = (scaled.abs()[..., None] - MAGNITUDES).abs().argmin(-1)
    codes = (index + 8 * (scaled < 0)).flatten(-2).to(torch.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2], MAGNITUDES[index] * scaled.sign()


def mxfp4(w, codes="weight", scales="weight_scale", dtypes=(torch.uint8, torch.uint8)):
    groups = w.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    packed, values = _nibbles(groups / 2**exponents)
    stored = (exponents[..., 0] + 127).to(torch.uint8).view(dtypes[1])
    return {codes: packed.view(dtypes[0]), scales: stored}, (values * 2**exponents).flatten(-2)


def nvfp4(w, codes="weight", number="weight_scale_2", inputs="input_scale"):
    """Every weight gets the same global scale, so fused ones share it."""
    groups, divides = w.float().unflatten(-1, (-1, 16)), "global" in number
    stored = torch.tensor([13000.0]) if divides else torch.tensor(1 / 13000)
    scales = (groups.abs().amax(-1, keepdim=True) / 6 * 13000).clamp(max=448).to(FP8)
    effective = scales.float() / stored if divides else scales.float() * stored
    packed, values = _nibbles(groups / effective)
    parts = {codes: packed, "weight_scale": scales[..., 0], number: stored}
    return parts | ({inputs: stored * 0 + 0.5} if inputs else {}), (values * effective).flatten(-2)


def fp8(w, block=(128, 128), scales="weight_scale_inv", dtype=torch.float32, shape=None, **more):
    """Exponents as scales are powers of two, and other scales are floats."""
    values, grid = w.float().clone(), []
    codes, (rows, cols) = torch.empty_like(w, dtype=FP8), block
    for top in range(0, len(w), rows):
        grid.append([])
        for left in range(0, w.shape[1], cols):
            at = slice(top, top + rows), slice(left, left + cols)
            scale = values[at].abs().max() / 448
            scale = 2 ** scale.log2().ceil() if dtype.itemsize == 1 else scale.to(dtype).float()
            codes[at] = (values[at] / scale).clamp(-448, 448).to(FP8)
            values[at] = codes[at].float() * scale
            grid[-1].append(scale)
    grid = torch.tensor(grid)
    grid = grid.to(E8M0).view(dtype) if dtype.itemsize == 1 else grid.to(dtype)
    parts = {"weight": codes, scales: grid.reshape(shape(*grid.shape)) if shape else grid}
    return parts | {name: torch.tensor(value) for name, value in more.items()}, values


def in_slabs(w):
    slabs = [fp8(slab) for slab in w.chunk(2)]
    parts = {name: torch.cat([one[name] for one, _ in slabs]) for name in slabs[0][0]}
    return parts, torch.cat([values for _, values in slabs])


def gpt_oss_blocks(w):
    parts, values = mxfp4(w.mT, "_blocks", "_scales")
    return parts | {"_blocks": parts["_blocks"].unflatten(-1, (-1, 16))}, values.mT


def moe(prefix="model.layers", ffn="mlp", experts=("gate_proj", "up_proj", "down_proj"), **extra):
    """One layer, with a shared expert and two routed ones."""
    shapes = {f"self_attn.{part}_proj": (256, 256) for part in "qkvo"} | {f"{ffn}.gate": (2, 256)}
    for owner in "shared_experts", "experts.0", "experts.1":
        sizes = (128, 256), (128, 256), (256, 128)
        shapes |= {f"{ffn}.{owner}.{n}": size for n, size in zip(experts, sizes, strict=True)}
    shapes = {
        f"{prefix}.0.{name}.weight": shape for name, shape in (shapes | extra).items() if shape
    }
    shapes |= {"model.embed_tokens.weight": (64, 256), "lm_head.weight": (64, 256)}
    return {name: gaussian(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def write(folder, tensors, config, stores, files=()):
    """Returns the values of the model, in fp32."""
    stored, values = {}, {}
    for name, weight in tensors.items():
        store = next((one for pattern, one in stores.items() if re.search(pattern, name)), None)
        parts, values[name] = store(weight) if store else ({None: weight}, weight.float())
        stem = name.removesuffix("weight")
        stored |= {stem + end if end else name: one.contiguous() for end, one in parts.items()}
    save(folder, stored, shards=3, config=config)
    files = dict(files) | {INDEX: read_json(folder / INDEX) | {"metadata": {}}}
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    return values


def _config(model_type, quantization, **more):
    return {"model_type": model_type, **more} | (
        {"quantization_config": quantization} if quantization else {}
    )


def _fp8(size=128, **more):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": [size, size],
    } | more


def _quark(weight, inputs, **more):
    spec = {"weight": weight, "input_tensors": inputs}
    export = {"kv_cache_group": [], "pack_method": "reorder"}
    return {
        "quant_method": "quark",
        "global_quant_config": spec,
        "exclude": KEPT,
        "export": export,
    } | more


def _modelopt(algo, **more):
    return {"quant_method": "modelopt", "quant_algo": algo, "ignore": ["lm_head", "*.gate"]} | more


KEPT = ["lm_head", "model.layers.0.mlp.gate"]
W = "w1", "w3", "w2"
_V4_EXPERTS = partial(mxfp4, scales="scale", dtypes=(torch.int8, E8M0))
_V4_DENSE = partial(fp8, scales="scale", dtype=E8M0)
_V4_CONFIG = _fp8(scale_fmt="ue8m0")
_NO_QKV = dict.fromkeys(f"self_attn.{part}_proj" for part in "qkv")
_NO_EXPERTS = dict.fromkeys(
    f"mlp.experts.{n}.{part}_proj" for n in (0, 1) for part in ("gate", "up", "down")
)
_WHOLE, _ROWS = (999, 999), (1, 999)
_PER_TENSOR = partial(
    fp8, block=_WHOLE, scales="weight_scale", shape=lambda *_: (), input_scale=0.1
)
_PER_ROW = partial(fp8, block=_ROWS, scales="weight_scale", shape=lambda rows, _: (rows,))
_MXFP8 = partial(fp8, block=(1, 32), scales="weight_scale", dtype=torch.uint8)
_FP4_GROUPS = {"dtype": "fp4", "qscheme": "per_group", "is_dynamic": False}
_DYNAMIC = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}
_STATIC = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_LAYERS = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
_DENSE_LAYERS = {
    name.removesuffix(".weight"): {"quant_algo": "MXFP8"}
    for name in moe()
    if re.search(DENSE, name)
}
_K3 = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "format": "mxfp4-pack-quantized",
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
        }
    },
    "ignore": ["re:.*self_attn.*", "re:.*shared_experts.*", "re:.*lm_head.*"],
}


def _real(family, folder):
    source = tiny.saved(family, folder)
    return load(source), read_json(source / "config.json")


def deepseek_v4(scratch):
    tensors, config = _real("deepseek_v4", scratch)
    config |= {"expert_dtype": "fp4", "quantization_config": _V4_CONFIG}
    return tensors, config, {ROUTED: _V4_EXPERTS, rf"{DENSE}|indexer\.wq_b": _V4_DENSE}


def gpt_oss(scratch):
    tensors, config = _real("gpt_oss", scratch)
    skipped = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    return tensors, config, {r"experts\.\w+_proj$": gpt_oss_blocks}


# fmt: off
RELEASES = {
    "DeepSeek-V4": deepseek_v4,
    "gpt-oss": gpt_oss,
    "DeepSeek-V4.1": lambda _: (
        moe("layers", "ffn", W, **{"engram.embed": (70, 64)}),
        _config("deepseek_v41", _fp8(32, scale_fmt="ue8m0", expert_dtype="fp4")),
        {ROUTED: _V4_EXPERTS, DENSE: partial(_V4_DENSE, block=(32, 32)),
         "engram": partial(_V4_DENSE, block=(1, 32))},
    ),
    "MiMo": lambda _: (
        moe(**_NO_QKV, **{"self_attn.qkv_proj": (2 * 320, 256)}),
        _config("mimo_v2", _fp8(store_dtype="mxfp4", mxfp4_block_size=32,
                                ignored_layers=["model.layers.0.self_attn.o_proj"]),
                num_attention_heads=4, num_key_value_heads=2),
        {ROUTED: mxfp4, "qkv_proj": in_slabs, "shared_experts": fp8},
    ),
    "Kimi-K3": lambda _: (
        moe("language_model.model.layers", "block_sparse_moe", W),
        _config("kimi_k3", None, text_config={"quantization_config": _K3}),
        {ROUTED: partial(mxfp4, codes="weight_packed")},
    ),
    "Ling": lambda _: (
        moe(), _config("bailing_moe_v3", _fp8(routed_experts_quant_method="mxfp4")),
        {ROUTED: partial(mxfp4, scales="weight_scale_inv"), DENSE: fp8},
    ),
    "NVIDIA's DeepSeek-V4": lambda _: (
        moe(),
        _config("v4", _V4_CONFIG | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION",
                                    "quantized_layers": _LAYERS}, expert_dtype="fp4"),
        {ROUTED: nvfp4, DENSE: _V4_DENSE},
    ),
    "MiniMax-M3.1": lambda _: (
        moe(), _config("m3", {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "group_size": 16,
                              "moe_quant_format": "nvfp4-pack-quantized"}),
        {ROUTED: partial(nvfp4, codes="weight_packed", number="weight_global_scale",
                         inputs="input_global_scale"),
         DENSE: partial(_MXFP8, scales="weight_scale_inv")},
    ),
    "ModelOpt mixed": lambda _: (
        moe(), _config("m", _modelopt("MIXED_PRECISION", quantized_layers=_LAYERS | _DENSE_LAYERS)),
        {ROUTED: nvfp4, DENSE: _MXFP8},
    ),
    "ModelOpt NVFP4, in its second file alone": lambda _: (
        moe(), _config("m", None), {ROUTED: nvfp4, DENSE: nvfp4},
        {"hf_quant_config.json": {"quantization": {
            "quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None,
            "exclude_modules": KEPT}}},
    ),
    "ModelOpt FP8": lambda _: (
        moe(), _config("m", _modelopt("FP8")), {ROUTED: _PER_TENSOR, DENSE: _PER_TENSOR},
    ),
    "ModelOpt rows": lambda _: (
        moe(**_NO_EXPERTS), _config("m", _modelopt("FP8_PER_CHANNEL_PER_TOKEN")), {DENSE: _PER_ROW},
    ),
    "ModelOpt blocks": lambda _: (
        moe(**_NO_EXPERTS), _config("m", _modelopt("fp8_pb_wo")),
        {DENSE: partial(fp8, scales="weight_scale", shape=lambda rows, cols: (rows, 1, cols, 1))},
    ),
    "Quark FP8": lambda _: (
        moe(), _config("q", _quark(_STATIC, _STATIC)), {ROUTED: _PER_TENSOR, DENSE: _PER_TENSOR},
    ),
    "Quark MXFP4, with FP8 attention": lambda _: (
        moe(),
        _config("q", _quark(_FP4_GROUPS | {"group_size": 32}, None, layer_quant_config={
            "*self_attn*": {"weight": _DYNAMIC, "input_tensors": _DYNAMIC}})),
        {"self_attn": _PER_ROW, ROUTED: mxfp4, DENSE: mxfp4},
    ),
    "Quark NVFP4": lambda _: (
        moe(),
        _config("q", _quark([_FP4_GROUPS | {"group_size": 16}, _STATIC], [_DYNAMIC, _STATIC])),
        dict.fromkeys((ROUTED, DENSE), partial(nvfp4, inputs="input_scale_2")),
    ),
    "fbgemm": lambda _: (
        moe(**_NO_EXPERTS),
        _config("f", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0,
                      "modules_to_not_convert": KEPT}),
        {DENSE: partial(fp8, block=_ROWS, scales="weight_scale")},
    ),
    "Mistral": lambda _: (
        moe(**_NO_EXPERTS), {},
        {DENSE: partial(fp8, block=_WHOLE, scales="qscale_weight", dtype=torch.bfloat16,
                        shape=lambda *_: (), qscale_act=0.1)},
        {"params.json": {"dim": 256, "quantization": {"qformat_weight": "fp8_e4m3"}}},
    ),
}
# fmt: on


def release(name, folder):
    """Writes it into `folder`, and returns its values."""
    return write(folder, *RELEASES[name](folder.parent / "tiny"))
