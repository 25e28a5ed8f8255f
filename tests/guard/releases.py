"""Quantized models in other makers' layouts. The codes are noise, and no code of ours wrote them.

A store takes a weight's name and shape, and returns its tensors by the endings of their names.
"""

import re
from functools import partial
from typing import NamedTuple

from tests.guard.tensors import constant, scales, values

ROUTED = r"\.experts\.\d+\.\w+\.weight$"
STACKS = r"\.experts\.\w+_proj$"
ATTENTION = r"attn\.(\w*_proj\w*|w[qo]_[ab]|wkv)\.weight$"
MLP = r"(mlp|shared_experts)\.(\w+_proj|w[123])\.weight$"
DENSE = f"{ATTENTION}|{MLP}"
LINEAR = f"{DENSE}|{ROUTED}"
WHOLE = 9999
KEPT = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]


class Release(NamedTuple):
    quantization: dict | None
    stores: dict  # by a pattern of names; the first match wins
    settings: dict | None = None
    files: dict | None = None


def fp8(name, shape, block=(128, 128), ending="weight_scale_inv", dtype="F32", grid=None, **more):
    sides = [-(-side // step) for side, step in zip(shape, block, strict=True)]
    return {
        "weight": values(name, "F8_E4M3", shape),
        ending: scales(name, dtype, grid(*sides) if grid else sides),
    } | {key: constant(0.125, size) for key, size in more.items()}


def mxfp4(name, shape, codes="weight", ending="weight_scale", dtypes=("U8", "U8")):
    rows, cols = shape
    return {
        codes: values(name, dtypes[0], (rows, cols // 2)),
        ending: scales(name, dtypes[1], (rows, cols // 32)),
    }


def nvfp4(name, shape, codes="weight", number="weight_scale_2", inputs="input_scale"):
    rows, cols = shape
    value, size = (13000, (1,)) if "global" in number else (1 / 13000, ())
    parts = {
        codes: values(name, "U8", (rows, cols // 2)),
        "weight_scale": scales(name, "F8_E4M3", (rows, cols // 16)),
        number: constant(value, size),
    }
    return parts | ({inputs: constant(0.5, size)} if inputs else {})


def in_slabs(name, shape):
    return fp8(name, shape, grid=lambda _, cols: (2 * -(-shape[0] // 256), cols))


def gpt_oss_blocks(name, shape):
    experts, cols, rows = shape
    return {
        "_blocks": values(name, "U8", (experts, rows, cols // 32, 16)),
        "_scales": scales(name, "U8", (experts, rows, cols // 32)),
    }


def static_stack(name, shape):
    return {
        "": values(name, "F8_E4M3", shape),
        "_scale_inv": scales(name, "F32", (shape[0], 1, 1)),
        "_activation_scale": constant(0.125, shape[:1]),
    }


def with_kv_scales(store, size):
    def stored(name, shape):
        extra = {f"../{kind}_scale": constant(0.25, size) for kind in "kv" if "k_proj" in name}
        return store(name, shape) | extra

    return stored


def _fp8(size=128, **more):
    blocks = {"weight_block_size": [size, size]} if size else {}
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"} | blocks | more


def _quark(weight, inputs, **more):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
        "exclude": KEPT,
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    } | more


def _modelopt(algo, **more):
    return {"quant_method": "modelopt", "quant_algo": algo, "ignore": ["lm_head", "*.gate"]} | more


def _compressed(format, *groups, ignore=KEPT, **more):
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {f"group_{at}": group for at, group in enumerate(groups)},
        "ignore": ignore,
    } | more


def _group(weights, inputs, targets="Linear", **more):
    return {"targets": [targets], "weights": weights, "input_activations": inputs} | more


def _floats(strategy, bits=8, dynamic=False, **more):
    numbers = {"num_bits": bits, "type": "float", "symmetric": True}
    return numbers | {"strategy": strategy, "dynamic": dynamic} | more


def _layers(algo, *modules):
    entry = {"quant_algo": algo} | ({"group_size": 16} if algo == "NVFP4" else {})
    return {f"model.layers.{layer}.{module}": entry for layer in (0, 1) for module in modules}


_SCALAR = partial(fp8, block=(WHOLE, WHOLE), grid=lambda *_: ())
_STATIC = partial(_SCALAR, ending="weight_scale", input_scale=())
_STATIC_CT = partial(fp8, block=(WHOLE, WHOLE), ending="weight_scale", grid=lambda *_: (1,))
_CHANNELS = partial(fp8, block=(1, WHOLE), ending="weight_scale")
_ROWS = partial(_CHANNELS, grid=lambda rows, _: (rows,))
_MXFP8 = partial(fp8, block=(1, 32), ending="weight_scale", dtype="U8")
_V4_DENSE = partial(fp8, ending="scale", dtype="F8_E8M0")
_V4_EXPERTS = partial(mxfp4, ending="scale", dtypes=("I8", "F8_E8M0"))
_NVFP4_CT = partial(
    nvfp4, codes="weight_packed", number="weight_global_scale", inputs="input_global_scale"
)

_TOKENS, _TENSOR = _floats("token", dynamic=True), _floats("tensor")
_NVFP4 = _floats("tensor_group", 4, group_size=16)
_NVFP4_INPUTS = _NVFP4 | {"dynamic": "local"}
_QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "is_dynamic": False}
_QUARK_ROWS = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}
_QUARK_TENSOR = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
_NVFP4_EXPERTS = _layers("NVFP4", "mlp.experts")
_ATTENTION = [f"self_attn.{part}_proj" for part in "qkvo"]
_O_PROJS = [f"model.layers.{layer}.self_attn.o_proj" for layer in (0, 1)]
_FLOAT, _PACKED = "float-quantized", "nvfp4-pack-quantized"

# fmt: off
RELEASES = {
    "deepseek": Release(_fp8(), {LINEAR: fp8}),
    "qwen": Release(_fp8(modules_to_not_convert=KEPT), {LINEAR: partial(fp8, dtype="BF16")}),
    "fp16_scales": Release(_fp8(modules_to_not_convert=KEPT), {LINEAR: partial(fp8, dtype="F16")}),
    "odd_blocks": Release(_fp8(24), {LINEAR: partial(fp8, block=(24, 24))}),
    "no_config": Release(None, {LINEAR: fp8}),
    "static_blocks": Release(
        _fp8(activation_scheme="static"), {LINEAR: partial(fp8, input_scale=())}),
    "static_fp8": Release(
        _fp8(None, activation_scheme="static", ignored_layers=KEPT), {LINEAR: _STATIC}),
    "static_stacks": Release(
        _fp8(None, activation_scheme="static", weight_block_size=None),
        {STACKS: static_stack, DENSE: partial(_SCALAR, activation_scale=())}),
    "ct_static": Release(
        _compressed(_FLOAT, _group(_TENSOR, _TENSOR)),
        {LINEAR: partial(_STATIC_CT, dtype="BF16", input_scale=(1,))}),
    "ct_static_kv": Release(
        _compressed(_FLOAT, _group(_floats("channel"), _TOKENS), kv_cache_scheme=_TENSOR),
        {LINEAR: with_kv_scales(partial(_CHANNELS, dtype="BF16"), (1,))}),
    "ct_nvfp4": Release(_compressed(_PACKED, _group(_NVFP4, _NVFP4_INPUTS)), {LINEAR: _NVFP4_CT}),
    "ct_mixed": Release(
        _compressed("mixed-precision",
                    _group(_floats("channel"), _TOKENS, "re:.*self_attn.*_proj$", format=_FLOAT),
                    _group(_NVFP4, None, "re:.*mlp.*_proj$", format=_PACKED)),
        {ATTENTION: _CHANNELS, LINEAR: partial(_NVFP4_CT, inputs=None)}),
    "ct_head": Release(
        _compressed(_FLOAT, _group(_floats("channel"), _TOKENS), ignore=KEPT[1:]),
        {f"{LINEAR}|lm_head": _CHANNELS}),
    "kimi_k3": Release(
        _compressed("mxfp4-pack-quantized", _group(_floats("group", 4, group_size=32), None),
                    ignore=["re:.*self_attn.*", "re:.*shared_experts.*", *KEPT]),
        {ROUTED: partial(mxfp4, codes="weight_packed")}),
    "nested_config": Release(
        None, {LINEAR: fp8},
        {"text_config": {"quantization_config": _fp8(modules_to_not_convert=KEPT)}}),
    "table_in_bf16_scales": Release(
        _fp8(modules_to_not_convert=KEPT),
        {LINEAR: fp8, "engram": partial(fp8, block=(1, WHOLE), dtype="BF16")}),
    "unstated_kv": Release(_fp8(modules_to_not_convert=KEPT), {LINEAR: with_kv_scales(fp8, ())}),
    "v4": Release(
        _fp8(scale_fmt="ue8m0"), {ROUTED: _V4_EXPERTS, DENSE: _V4_DENSE}, {"expert_dtype": "fp4"}),
    "v41": Release(
        _fp8(32, scale_fmt="ue8m0", expert_dtype="fp4"),
        {ROUTED: _V4_EXPERTS, DENSE: partial(_V4_DENSE, block=(32, 32)),
         "engram": partial(_V4_DENSE, block=(1, 32))}),
    "v4_nvidia": Release(
        _fp8(scale_fmt="ue8m0", moe_quant_algo="NVFP4", quant_algo="MIXED_PRECISION",
             quantized_layers=_NVFP4_EXPERTS),
        {ROUTED: nvfp4, DENSE: _V4_DENSE}, {"expert_dtype": "fp4"}),
    "openai": Release(
        {"quant_method": "mxfp4", "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
            "lm_head"]},
        {STACKS: gpt_oss_blocks}),
    "xiaomi": Release(
        _fp8(store_dtype="mxfp4", mxfp4_block_size=32, ignored_layers=_O_PROJS),
        {ROUTED: mxfp4, "qkv_proj": in_slabs, MLP: fp8}),
    "ling": Release(
        _fp8(routed_experts_quant_method="mxfp4", modules_to_not_convert=KEPT),
        {ROUTED: partial(mxfp4, ending="weight_scale_inv"), DENSE: fp8}),
    "minimax": Release(
        {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "group_size": 16,
         "moe_quant_format": _PACKED},
        {ROUTED: _NVFP4_CT, DENSE: partial(_MXFP8, ending="weight_scale_inv")}),
    "modelopt_mixed": Release(
        _modelopt("MIXED_PRECISION",
                  quantized_layers=_NVFP4_EXPERTS | _layers("MXFP8", *_ATTENTION)),
        {ROUTED: nvfp4, ATTENTION: _MXFP8}),
    "modelopt_static_mixed": Release(
        _modelopt("MIXED_PRECISION", quantized_layers=_NVFP4_EXPERTS | _layers("FP8", *_ATTENTION)),
        {ROUTED: nvfp4, ATTENTION: _STATIC}),
    "modelopt_nvfp4": Release(None, {LINEAR: nvfp4}, files={"hf_quant_config.json": {
        "quantization": {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None,
                         "exclude_modules": KEPT}}}),
    "modelopt_fp8": Release(_modelopt("FP8"), {LINEAR: _STATIC}),
    "modelopt_rows": Release(_modelopt("FP8_PER_CHANNEL_PER_TOKEN"), {LINEAR: _ROWS}),
    "modelopt_blocks": Release(_modelopt("fp8_pb_wo"), {LINEAR: partial(
        fp8, ending="weight_scale", grid=lambda rows, cols: (rows, 1, cols, 1))}),
    "quark_fp8": Release(_quark(_QUARK_TENSOR, _QUARK_TENSOR), {LINEAR: _STATIC}),
    "quark_kv": Release(
        _quark(_QUARK_ROWS, _QUARK_ROWS,
               export={"kv_cache_group": ["*k_proj", "*v_proj"], "pack_method": "reorder"}),
        {LINEAR: with_kv_scales(_ROWS, ())}),
    "quark_mixed": Release(
        _quark(_QUARK_FP4 | {"group_size": 32}, None, layer_quant_config={
            "*self_attn*": {"weight": _QUARK_ROWS, "input_tensors": _QUARK_ROWS}}),
        {ATTENTION: _ROWS, LINEAR: mxfp4}),
    "quark_nvfp4": Release(
        _quark([_QUARK_FP4 | {"group_size": 16}, _QUARK_TENSOR], [_QUARK_ROWS, _QUARK_TENSOR]),
        {LINEAR: partial(nvfp4, inputs="input_scale_2")}),
    "fbgemm": Release(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0,
         "modules_to_not_convert": KEPT},
        {LINEAR: _CHANNELS}),
    "mistral": Release(
        None, {LINEAR: partial(_SCALAR, ending="qscale_weight", dtype="BF16", qscale_act=())},
        files={"params.json": {"dim": 128, "quantization": {"qformat_weight": "fp8_e4m3"}}}),
}
# fmt: on


def released(family, release):
    """Return the tensors and the documents of a family's model in this layout."""
    tensors = {}
    for name, tensor in family.tensors().items():
        matches = (store for pattern, store in release.stores.items() if re.search(pattern, name))
        if store := next(matches, None):
            for ending, part in store(name, tensor.shape).items():
                tensors[re.sub(r"\w+\.\.\./", "", name.removesuffix("weight") + ending)] = part
        else:
            tensors[name] = tensor
    config = family.config | (release.settings or {})
    if release.quantization:
        config["quantization_config"] = release.quantization
    return tensors, family.documents | {"config.json": config} | (release.files or {})
