import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fp8convert import convert, diff, verify
from tests.checkpoints import CONFIG, assert_refused, decoder, gaussian, load, quantization_of, save
from tests.models import add_tokenizer, tiny_model
from tools.sweep import tiny

ATTENTION = "model.layers.1.self_attn"
SCALES = {
    f"model.layers.{i}.self_attn.{kind}_scale": [0.25, 0.5 + i] for i in (0, 1) for kind in "kv"
}
STALE = [
    f"{ATTENTION}.{name}"
    for name in (
        "k_scale",
        "v_proj.output_scale",
        "attn.cache_k_out_scale",
        "attn.cache_v_zp",
        "cachek_matmul.activation_zero_point",
    )
]


@pytest.fixture
def src(tmp_path):
    stale = {name: torch.ones(2) for name in STALE}
    return save(tmp_path / "src", decoder() | stale, config=CONFIG | {"num_key_value_heads": 2})


@pytest.fixture
def scales(tmp_path):
    (tmp_path / "scales.json").write_text(json.dumps(SCALES))
    return tmp_path / "scales.json"


def cache_tensors(folder):
    return {name: t.tolist() for name, t in load(folder).items() if ".weight" not in name}


def test_a_dynamic_cache_has_no_tensor_and_is_for_fastdeploy(src, dst):
    result = convert(src, dst, kv_cache="dynamic")
    assert not cache_tensors(dst)
    assert quantization_of(dst)["kv_cache_quant_type"] == "block_wise_fp8"
    assert "is for FastDeploy" in result.warnings[0]
    assert "Dropped" in result.notes[0]
    assert verify(dst, source=src).findings == ()


@pytest.mark.parametrize(
    ("options", "name", "value"),
    [
        ({}, "v_scale", 1.5),
        ({"format": "compressed-tensors"}, "v_scale", [1.5]),
        ({"engine": "sglang"}, "v_proj.v_scale", 1.5),
        ({"engine": "fastdeploy"}, "cachev_matmul.activation_scale", [0.25 * 448, 1.5 * 448]),
    ],
)
def test_a_static_cache_has_the_engines_tensors_and_none_of_the_sources(
    src, dst, scales, options, name, value
):
    # SGLang reads Gemma 3's scales, and FastDeploy's source was read for Qwen3.
    family = "qwen3" if options.get("engine") == "fastdeploy" else "gemma3"
    (src / "config.json").write_text(json.dumps({"model_type": family}))
    convert(src, dst, kv_cache="static", kv_scales=scales, **options)
    written = cache_tensors(dst)
    assert (len(written), written[f"{ATTENTION}.{name}"]) == (4, value)
    assert verify(dst, source=src, engine=options.get("engine", "vllm")).findings == ()


def test_the_command_that_diff_prints_brings_the_scales_along(src, dst, scales, tmp_path):
    convert(src, dst, kv_cache="static", kv_scales=scales)
    assert (
        diff(src, dst)
        .explanations[0]
        .command.endswith(f"--kv-cache static --kv-scales {dst} --recipe ue8m0")
    )
    convert(src, tmp_path / "again", like=dst, kv_cache="static", kv_scales=dst)
    assert diff(dst, tmp_path / "again").ok


def test_a_dynamic_cache_does_not_let_a_misread_output_through(tmp_path, dst):
    config = CONFIG | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    source = save(tmp_path / "llama", decoder(), config=config)
    assert_refused(source, dst, "add --engine fastdeploy", kv_cache="dynamic")
    convert(source, dst, kv_cache="dynamic", engine="fastdeploy")
    assert quantization_of(dst)["kv_cache_quant_type"] == "block_wise_fp8"


def test_a_dynamic_cache_keeps_the_block_that_fastdeploy_takes_or_warns(tmp_path, dst):
    result = convert(save(tmp_path / "narrow", decoder(hidden=64)), dst, kv_cache="dynamic")
    assert (result.block, "fastdeploy will not load" in " ".join(result.warnings)) == (
        (128, 128),
        True,
    )


def test_another_checkpoints_scales_serve_too(src, tmp_path, dst):
    save_file(
        {name: torch.tensor(v).bfloat16() for name, v in SCALES.items()},
        tmp_path / "kv.safetensors",
    )
    convert(src, dst, kv_cache="static", kv_scales=tmp_path / "kv.safetensors")
    assert cache_tensors(dst) == {name: max(values) for name, values in SCALES.items()}


@pytest.mark.parametrize(
    ("options", "values", "message"),
    [
        ({"kv_cache": "static"}, None, "needs its scales"),
        (
            {"kv_cache": "dynamic", "engine": "vllm"},
            None,
            "would use a scale of 1.0. Use --kv-cache static",
        ),
        ({"kv_cache": "dynamic", "scheme": "channel"}, None, "loads only --format fp8"),
        ({}, SCALES, "are for --kv-cache static"),
        ({"kv_cache": "static", "engine": "lmdeploy"}, SCALES, "reads no KV cache scales"),
        ({"kv_cache": "static"}, {}, "lack model.layers.0.self_attn.k_scale"),
        ({"kv_cache": "static"}, SCALES | {f"{ATTENTION}.k_scale": 0}, "is not a positive number"),
        ({"kv_cache": "static"}, SCALES | {f"{ATTENTION}.k_scale": [1, 2, 3]}, "has 3 values"),
    ],
)
def test_a_cache_that_would_not_work_is_refused(src, dst, scales, options, values, message):
    scales.write_text(json.dumps(values))
    assert_refused(src, dst, message, kv_scales=None if values is None else scales, **options)


def test_latent_attention_has_no_static_cache(tmp_path, dst, scales):
    src = save(tmp_path / "mla", {f"{ATTENTION}.kv_a_proj_with_mqa.weight": gaussian(128, 128)})
    assert_refused(src, dst, "latent attention", kv_cache="static", kv_scales=scales)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_next"])
def test_calibrated_scales_cover_what_transformers_puts_in_its_cache(tmp_path, dst, family):
    model, text = tiny_model(family), "the cache holds keys and values"
    model.save_pretrained(tmp_path / "src")
    tokens = add_tokenizer(tmp_path / "src")(text, return_tensors="pt")["input_ids"]
    (tmp_path / "text.txt").write_text(text)
    convert(tmp_path / "src", dst, kv_cache="static", kv_text=tmp_path / "text.txt", engine="vllm")
    layer = model.float()(tokens, use_cache=True).past_key_values.layers[1]
    for kind, states in ("k", layer.keys), ("v", layer.values):
        assert 1 <= 448 * load(dst)[f"{ATTENTION}.{kind}_scale"] / states.abs().max() <= 1.125


def test_attention_outside_the_decoders_layers_needs_no_scales(tiny_source, dst):
    scales = Path(tiny.__file__).with_name("kv.json")
    convert(tiny_source("emu3"), dst, kv_cache="static", kv_scales=scales, engine="vllm")
    assert verify(dst).ok
