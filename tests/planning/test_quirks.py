"""What single families need beyond the general rules. The sweep shows that engines take it."""

import json

import pytest

from fp8convert import convert, dequantize, diff, plan, verify
from tests.checkpoints import contents, edited, load, quantization_of, read_json
from tools.sweep import tiny


@pytest.fixture
def saved(tmp_path):
    return lambda family: tiny.saved(family, tmp_path / "models")


def quantized_kinds(source):
    names = (tensor.name for tensor in plan(source).tensors if tensor.action == "quantize")
    return {name.removesuffix(".weight").rpartition(".")[2] for name in names}


@pytest.mark.parametrize(
    "family",
    ["gemma4", "mistral4", "hy_v4", "step3p5", "granitemoehybrid", "llama4", "deepseek_v4"],
)
@pytest.mark.parametrize("scheme", ["block", "channel"])
def test_experts_are_in_fp8_and_every_command_reads_them(saved, tmp_path, dst, family, scheme):
    result = convert(
        source := saved(family),
        dst,
        scheme=scheme,
        engine="vllm" if scheme == "channel" and family == "llama4" else None,
    )
    experts = [t for t in plan(source).tensors if len(t.shape) == 3 and t.shape[0] == 4]
    assert all(tensor.action == "quantize" for tensor in experts)
    assert not [text for text in result.warnings if "Kept, since" in text or "stay as" in text]
    assert diff(source, dst).verdict == "bytes"
    assert verify(dst, source=source).ok
    dequantize(dst, tmp_path / "back")
    assert diff(source, tmp_path / "back", level="values").ok  # FP8 holds these weights exactly


def test_steps_experts_keep_their_names_and_like_follows_them(saved, tmp_path, dst):
    convert(source := saved("step3p5"), dst)
    assert load(dst)["model.layers.1.moe.gate_proj.weight_scale_inv"].shape == (4, 3, 2)
    convert(source, tmp_path / "like", like=dst)
    assert diff(dst, tmp_path / "like").verdict == "bytes"
    convert(source, tmp_path / "kept", keep="moe")
    assert (
        "model.layers.1.moe.experts" in quantization_of(tmp_path / "kept")["modules_to_not_convert"]
    )


def test_deepseek_v4_says_that_its_experts_are_fp8_and_has_the_releases_set(saved, dst):
    convert(source := saved("deepseek_v4"), dst)
    assert read_json(source / "config.json")["expert_dtype"] == "fp4"
    assert read_json(dst / "config.json")["expert_dtype"] == "fp8"
    assert quantized_kinds(source) == {"wq_a", "wq_b", "wkv", "wo_a", "wo_b", "w1", "w2", "w3"}
    assert not [name for name in load(dst) if "compressor" in name and "_scale" in name]


def test_ernies_routers_are_listed_under_the_engines_names(saved, dst):
    convert(saved("ernie4_5_vl_moe"), dst)
    names = {f"model.layers.1.mlp.{kind}_experts_gate" for kind in ("text", "vision")}
    assert names <= set(quantization_of(dst)["modules_to_not_convert"])


def test_gemma_4s_layers_that_share_a_cache_are_whole(saved, tmp_path, dst):
    def share(tensors, config):
        config["num_kv_shared_layers"] = 1
        for part in "k_proj", "v_proj", "k_norm":
            del tensors[f"model.layers.1.self_attn.{part}.weight"]

    result = convert(edited(saved("gemma4_text"), tmp_path / "shared", share), dst, engine="vllm")
    assert result.warnings == ()
    assert verify(dst).ok


@pytest.mark.parametrize(
    ("family", "kinds"), [("t5", "q k v o wi_0 wi_1"), ("bert", "query key value dense")]
)
def test_encoders_get_their_linear_layers_quantized(saved, family, kinds):
    assert quantized_kinds(saved(family)) == set(kinds.split())


def test_a_folder_from_before_a_familys_mend_is_unchanged_with_a_warning(saved, dst):
    source = saved("falcon_h1")
    convert(source, dst)
    (source / "spk_dict.pt").write_bytes(b"voices")
    config = read_json(dst / "config.json")
    entries = config["quantization_config"]["modules_to_not_convert"]
    entries[:] = [entry for entry in entries if ".mixer" not in entry]
    (dst / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    before, result = contents(dst), convert(source, dst)
    assert (result.written, contents(dst)) == (False, before)
    assert any(
        "spk_dict.pt, config.json" in text and "--overwrite" in text for text in result.warnings
    )
