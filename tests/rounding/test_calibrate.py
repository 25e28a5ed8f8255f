import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import fp8convert
from fp8convert import Fp8ConvertError, convert
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text
from fp8convert.rounding import method, resources
from tests.checkpoints import load, raw
from tests.models import add_tokenizer, tiny_model
from tests.rounding.conftest import GENERAL_TOKENS

GENERAL = Path(fp8convert.__file__).parent / "evaluate" / FOR_CALIBRATION
MIX = {
    "quantize": ["lm_head"],
    "groups": [
        {"match": ["self_attn", "lm_head"], "scheme": "channel"},
        {"match": ["layers.0.mlp"], "scheme": "bf16"},
        {"scheme": "nvfp4"},
    ],
}


def stored(folder):
    return {name: raw(tensor).tobytes() for name, tensor in load(folder).items()}


def changed(a, b):
    a, b = stored(a), stored(b)
    assert {name: len(t) for name, t in a.items()} == {name: len(t) for name, t in b.items()}
    return {name for name in a if a[name] != b[name]}


def kl_of(folder, source, **options):
    text = {"text": GENERAL, "max_tokens": GENERAL_TOKENS, "activations": False}
    return fp8convert.eval(folder, source=source, **text | options).kl


def check_figures(result, source, **options):
    """The figure that was printed is that of the folder that was written."""
    general, *_ = result.calibration.held_back
    assert result.calibration.applied
    assert general.kl < 0.8 * general.plain_kl
    assert kl_of(result.destination, source, **options) == pytest.approx(general.kl, rel=0.01)
    return general


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recipe": "float", "block": "64x64"},
        *({"scheme": scheme} for scheme in ("channel", "tensor", "mx", "mxfp4", "nvfp4")),
        {"rules": MIX},
    ],
    ids=str,
)
def test_each_scheme_keeps_its_format_and_has_less_error(model_of, tmp_path, calibrated, options):
    source, plain, out = model_of("qwen3"), tmp_path / "plain", tmp_path / "out"
    count = convert(source, plain, **options).tensors_quantized
    result = convert(source, out, **options, **calibrated)
    general = check_figures(result, source)
    assert kl_of(plain, source) == pytest.approx(general.plain_kl, rel=0.01)
    assert (result.calibration.weights, result.calibration.nearest) == (count, 0)
    assert {path.name for path in out.iterdir()} == {path.name for path in plain.iterdir()}
    assert (out / "config.json").read_bytes() == (plain / "config.json").read_bytes()
    scales = {name for name in changed(plain, out) if "scale" in name}
    assert len(changed(plain, out) - scales) == count
    assert bool(scales) == ("fp4" in str(options))
    assert not any(name.endswith(("global_scale", "scale_2")) for name in scales)
    assert fp8convert.verify(out, source=source).ok


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {}),  # stored fused
        ("gemma2", {}),  # norms between the layers and the residual stream
        ("mixtral", {"scheme": "nvfp4", "format": "modelopt"}),
        ("deepseek_v3", {}),
        ("llama4_text", {}),  # experts stored as [E, in, out], which all tokens pass
        ("qwen3_vl_moe", {}),
        ("qwen3_moe", {"experts": "mxfp4", "engine": "vllm"}),
    ],
    ids=str,
)
def test_each_kind_of_model_is_calibrated(model_of, tmp_path, calibrated, family, options):
    result = convert(model_of(family), tmp_path, **options, **calibrated)
    check_figures(result, model_of(family))
    assert result.calibration.weights > 3 * result.calibration.nearest


def test_transformers_itself_sees_the_gain(model_of, tmp_path, calibrated):
    source = model_of("llama")
    convert(source, tmp_path / "plain", scheme="nvfp4")
    convert(source, tmp_path / "out", scheme="nvfp4", **calibrated)
    ids = torch.tensor([list(GENERAL.read_bytes()[3000:3200])]) - 33  # the tokenizer's order
    with torch.no_grad():
        right, plain, out = (
            AutoModelForCausalLM.from_pretrained(folder)(ids.clamp(min=0)).logits.float()
            for folder in (source, tmp_path / "plain", tmp_path / "out")
        )
    assert (out - right).norm() < 0.9 * (plain - right).norm()


def test_an_expert_that_sees_no_token_is_rounded_to_nearest(tmp_path, calibrated):
    model, source = tiny_model("deepseek_v3"), tmp_path / "source"
    model.model.layers[1].mlp.gate.e_score_correction_bias[2] = -100
    model.save_pretrained(source)
    add_tokenizer(source)
    convert(source, tmp_path / "plain")
    result = convert(source, tmp_path / "out", **calibrated)
    experts = {
        n.split(".")[5] for n in changed(tmp_path / "plain", tmp_path / "out") if ".experts." in n
    }
    assert experts == {"0", "1", "3"}
    assert result.calibration.nearest == 3


@pytest.mark.parametrize("scheme", ["block", "nvfp4"])
def test_outliers_and_tiny_rows_leave_an_output_that_verifies(tmp_path, dst, calibrated, scheme):
    model, source = tiny_model("qwen3"), tmp_path / "source"
    model.model.layers[0].post_attention_layernorm.weight.data[:4] = 300
    model.model.layers[1].self_attn.o_proj.weight.data[:128] *= 1e-3
    model.save_pretrained(source)
    add_tokenizer(source)
    assert convert(source, dst, scheme=scheme, **calibrated).calibration.applied
    assert not [
        f.text for f in fp8convert.verify(dst, source=source).findings if f.severity == "error"
    ]


def test_it_follows_a_release_and_merges_an_adapter(model_of, tmp_path, calibrated):
    source, release, adapter = model_of("qwen3"), tmp_path / "release", tmp_path / "adapter"
    convert(source, release, recipe="qwen", keep="layers.0.mlp")
    config = LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(tiny_model("qwen3"), config).save_pretrained(adapter)
    result = convert(source, tmp_path / "out", like=release, lora=adapter, **calibrated)
    check_figures(result, source, lora=adapter)
    assert fp8convert.diff(tmp_path / "out", release, level="structure").ok
    assert result.lora.survived > 0.9
    assert "--recipe" not in (tmp_path / "out" / "README.md").read_text()  # it would be refused


def test_a_quantized_source_keeps_the_codes_that_are_exact(model_of, tmp_path, calibrated):
    convert(model_of("mixtral"), source := tmp_path / "fp8")
    result = convert(source, tmp_path / "out", requantize=True, experts="nvfp4", **calibrated)
    check_figures(result, source)
    before, after = stored(source), stored(tmp_path / "out")
    attention = [name for name in before if "self_attn" in name and name.endswith(".weight")]
    assert all(before[name] == after[name] for name in attention)
    assert result.calibration.nearest == len(attention) == 8


def test_the_same_run_gives_the_static_scales(model_of, tmp_path, calibrated):
    static = {"activations": "static", "kv_cache": "static", "engine": "vllm"}
    source, text = model_of("qwen3"), calibrated["calibration_text"]
    convert(source, tmp_path / "plain", **static, calibration_text=text)
    convert(source, tmp_path / "out", **static, **calibrated)
    kinds = {name.rpartition(".")[2] for name in stored(tmp_path / "out")}
    assert kinds >= {"input_scale", "k_scale", "v_scale"}
    assert all(name.endswith(".weight") for name in changed(tmp_path / "plain", tmp_path / "out"))


def test_a_calibration_that_does_harm_gives_the_plain_model(
    model_of, tmp_path, calibrated, monkeypatch
):
    monkeypatch.setattr(method, "_TRUST", -20.0)
    monkeypatch.setattr(method, "FP8_LEASH", method.Leash(1, 1, 1, 1))
    source, out = model_of("llama"), tmp_path / "out"
    convert(source, tmp_path / "plain")
    result = convert(source, out, **calibrated)
    assert not changed(tmp_path / "plain", out)
    assert any("this is the plain model" in warning for warning in result.warnings)
    recorded = json.loads((out / "fp8convert.json").read_text())["choices"]["calibration"]
    assert recorded["applied"] is result.calibration.applied is False
    assert "calibration was not better" in (out / "README.md").read_text()


def test_a_part_of_a_long_text_is_held_back_too(model_of, tmp_path, words):
    lines = (json.dumps({"text": words[at : at + 300]}) for at in range(0, 2400, 300))
    (text := tmp_path / "text.jsonl").write_text("\n".join(lines))
    found = convert(model_of("llama"), tmp_path / "out", calibrate=True, calibration_text=text)
    assert [(part.text, part.tokens) for part in found.calibration.held_back] == [
        ("general", GENERAL_TOKENS - 1),
        ("own", 511),
    ]
    assert found.calibration.tokens == len(words[:2400].encode()) - 512


def test_the_folder_has_the_method_and_the_digest_but_not_the_text(model_of, tmp_path, calibrated):
    convert(model_of("llama"), tmp_path, activations="static", **calibrated)
    text = calibrated["calibration_text"]
    for name in "fp8convert.json", "README.md":
        written = (tmp_path / name).read_text()
        assert method.NAME in written
        assert Text(text).digest in written
        assert "private" not in written
        assert text.read_text()[:30] not in written
    assert json.loads((tmp_path / "fp8convert.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"rank": 0, "world_size": 2}, "ranks"),
        ({"ray": "local"}, "--ray"),
        ({"recipe": "llm-compressor"}, "recipe llm-compressor"),
        ({"rules": {"groups": [{"scheme": "nvfp4", "recipe": "modelopt"}]}}, "recipe modelopt"),
        ({"like": "a", "like_base": "b"}, "--like-base"),
    ],
)
def test_what_cannot_be_calibrated_is_refused_by_name(model_of, dst, options, named):
    with pytest.raises(Fp8ConvertError, match=named):
        convert(model_of("llama"), dst, calibrate=True, **options)
    assert not dst.exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_too_little_memory_stops_it_before_it_starts(model_of, dst, monkeypatch, dry_run):
    monkeypatch.setattr(resources, "available_memory", lambda device: 100_000_000)
    with pytest.raises(
        Fp8ConvertError, match=r"100\.0 MB of memory left.*--calibration-text of \d,\d{3} "
    ):
        convert(model_of("llama"), dst, calibrate=True, dry_run=dry_run)
    assert not dst.exists()


def test_a_dry_run_asks_for_as_much_disk_as_the_run(model_of, dst, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    needs = []
    for dry_run in True, False:
        with pytest.raises(Fp8ConvertError, match="The output needs") as refusal:
            convert(model_of("llama"), dst, calibrate=True, dry_run=dry_run)
        needs.append(str(refusal.value).partition(",")[0])
    assert needs[0] == needs[1]


def test_a_broken_weight_is_named_and_leaves_nothing(model_of, tmp_path, dst, calibrated):
    source = shutil.copytree(model_of("llama"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(Fp8ConvertError, match=r"layers.1.mlp.up_proj.weight has NaN at \[3, 5\]"):
        convert(source, dst, **calibrated)
    assert not dst.exists()
