"""Build the files that a case names, in the current folder, when they are first needed.

`FAMILY` is an unquantized model, `FAMILY--LAYOUT` a quantized one, and `FAMILY--lora` an adapter.
"""

import json
import re
from pathlib import Path

import fp8convert
from tests.guard.families import FAMILIES
from tests.guard.releases import RELEASES, released
from tests.guard.tensors import values, write_checkpoint, write_shard

# Layouts that fp8convert writes itself.
CONVERSIONS = {
    "default": {},
    "fp8": {"format": "fp8"},
    "ct": {"format": "compressed-tensors"},
    "float": {"recipe": "float"},
    "float_bf16": {"recipe": "float-bf16", "format": "compressed-tensors"},
    "deepgemm": {"recipe": "deepgemm", "keep": "layers.0.self_attn"},
    "e8m0": {"scale_dtype": "e8m0"},
    "block64": {"block": "64"},
    "channel": {"scheme": "channel"},
    "channel_peer": {"scheme": "FP8_DYNAMIC", "recipe": "llm-compressor"},
    "tensor": {"scheme": "tensor"},
    "tensor_fp8": {"scheme": "tensor", "format": "fp8", "recipe": "float"},
    "mx": {"scheme": "mx"},
    "mxfp4": {"scheme": "mxfp4"},
    "nvfp4": {"scheme": "nvfp4"},
    "nvfp4_modelopt": {"scheme": "nvfp4", "format": "modelopt", "recipe": "modelopt"},
    "transformers": {"engine": "transformers"},
    "sglang": {"engine": "sglang"},
    "fastdeploy": {"engine": "fastdeploy", "kv_cache": "dynamic"},
    "static_kv": {"kv_cache": "static", "kv_scales": "kv.json"},
    "ruled": {"rules": "keep.json"},
    "experts_mxfp4": {"experts": "mxfp4", "engine": "vllm"},
    "experts_nvfp4": {"experts": "nvfp4"},
    "experts_block": {"scheme": "channel", "experts": "block", "recipe": "float"},
    "only_nvfp4": {"scheme": "bf16", "experts": "nvfp4"},
    "only_block": {"scheme": "bf16", "experts": "block"},
}
_KV = {f"model.layers.{layer}.self_attn.{kind}_scale": 0.02 for layer in (0, 1) for kind in "kv"}
DOCUMENTS = {
    "kv.json": _KV,
    "kv_heads.json": {name: [0.01, 0.03] for name in _KV},
    "kv_short.json": dict(list(_KV.items())[:2]),
    "keep.json": {"keep": ["o_proj", "*.0.*"]},
    "reasons.json": {"keep": {"it is sensitive": ["k_proj"]}, "also_skip": ["re:.*extra.*"]},
    "quantize.json": {"quantize": ["lm_head"]},
    "both.json": {"keep": ["q_proj"], "quantize": ["*_proj"], "must_list": ["gate"]},
    "keep_for.json": {"keep_for": {"vllm": ["o_proj"], "sglang": ["down_proj"]}},
    "aliases.json": {"aliases": {"lm_head": "output"}, "rename": {"mix": "out_proj"}},
    "split.json": {"experts": {"write": "split"}},
    "out_in.json": {"experts": {"write": "out_in", "write_for": {"channel": "keep"}}},
    "in_out.json": {"experts": {"write": "in_out", "write_for": {"sglang": "split"}}},
    "no_experts.json": {"experts": {"write": "keep"}},
    "wrong.json": {"experts": {"write": "sideways"}},
    "text.txt": "the quick brown fox jumps over the lazy dog\n" * 2,
    "other.txt": "pack my box with five dozen liquor jugs\n",
}
_NAMING_MODELS = "like", "like_base", "lora", "source", "config_from"


def build(name):
    path = Path(name)
    if path.exists():
        return
    family, _, layout = name.partition("--")
    if name in DOCUMENTS:
        document = DOCUMENTS[name]
        path.write_bytes((document if name.endswith(".txt") else json.dumps(document)).encode())
    elif layout == "lora":
        _write_adapter(path, FAMILIES[family])
    elif layout in CONVERSIONS:
        build_for(family, CONVERSIONS[layout])
        fp8convert.convert(family, name, device="cpu", threads=1, **CONVERSIONS[layout])
    elif layout:
        write_checkpoint(path, *released(FAMILIES[family], RELEASES[layout]), shards=2)
    else:
        model = FAMILIES[family]
        write_checkpoint(path, model.tensors(), model.documents, model.shards)


def build_for(source, options):
    build(source)
    for key, value in options.items():
        if key in _NAMING_MODELS or "--" in str(value) or str(value) in DOCUMENTS:
            build(value)


def _write_adapter(folder, family):
    tensors, targets = {}, set()
    for name, shape in family.shapes.items():
        if found := re.fullmatch(r"(.*\.layers\..*\.([qo]_proj|down_proj))\.weight", name):
            targets.add(found[2])
            for side, size in ("A", (4, shape[1])), ("B", (shape[0], 4)):
                key = f"base_model.model.{found[1]}.lora_{side}.weight"
                tensors[key] = values(key, "F32", size)
    folder.mkdir()
    write_shard(folder / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 64, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
