import json

import pytest
import torch

import fp8convert
from fp8convert import Fp8ConvertError, convert, dequantize
from fp8convert.cli import views
from fp8convert.evaluate.scoring import mean_of
from tests.checkpoints import UP, edited
from tests.evaluate.serving import perplexity_in_transformers
from tests.models import add_tokenizer, tiny_model

TEXT = "A short text, of which each byte is one token."


def prepared(family, folder, **options):
    tiny_model(family).save_pretrained(folder / "src")
    add_tokenizer(folder / "src")
    (folder / "text.txt").write_text(TEXT)
    convert(folder / "src", folder / "fp8", **options)
    return {"checkpoint": folder / "fp8", "source": folder / "src", "text": folder / "text.txt"}


@pytest.mark.parametrize("family", ["llama", "qwen3_vl_moe", "mixtral"])
def test_the_figures_are_those_of_the_dequantized_model_in_transformers(tmp_path, family):
    arguments = prepared(family, tmp_path)
    result = fp8convert.eval(**arguments, activations=False)
    dequantize(tmp_path / "fp8", tmp_path / "back")
    tokens = add_tokenizer(tmp_path / "src")(TEXT, return_tensors="pt")["input_ids"]
    models = (
        type(tiny_model(family)).from_pretrained(tmp_path / name, dtype=torch.float32)
        for name in ("src", "back")
    )
    theirs, ours = (model(input_ids=tokens, labels=tokens) for model in models)
    assert (result.source_perplexity, result.perplexity) == pytest.approx(
        (theirs.loss.exp().item(), ours.loss.exp().item()), rel=1e-4
    )
    p, q = (
        torch.distributions.Categorical(logits=out.logits[0, :-1].double())
        for out in (theirs, ours)
    )
    assert result.kl == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), rel=0.01
    )
    assert result.top1 == (p.logits.argmax(-1) == q.logits.argmax(-1)).double().mean()
    served = fp8convert.eval(**arguments, max_kl=1.1 * result.kl)  # with activations, unasked
    assert (served.activations, served.ok) == (True, False)


def test_experts_that_were_split_for_engines_are_fused_again(tmp_path):
    arguments = prepared("llama4_text", tmp_path)
    convert(tmp_path / "src", tmp_path / "kept", keep=["experts"])
    kept = fp8convert.eval(**arguments | {"checkpoint": tmp_path / "kept"})
    assert kept.kl < fp8convert.eval(**arguments).kl < 2 * kept.kl


@pytest.mark.parametrize("scales", ["float", "ue8m0"])
def test_activations_are_rounded_in_groups_of_128_as_torch_would(tmp_path, scales):
    def rounded(_, inputs):
        groups = inputs[0].unflatten(-1, (-1, 128))
        scale = groups.abs().amax(-1, keepdim=True) / 448
        scale = scale.log2().ceil().exp2() if scales == "ue8m0" else scale
        return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)

    arguments = prepared("llama", tmp_path)
    dequantize(tmp_path / "fp8", tmp_path / "back")
    model = type(tiny_model("llama")).from_pretrained(tmp_path / "back", dtype=torch.float32)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)
    tokens = add_tokenizer(tmp_path / "src")(TEXT, return_tensors="pt")["input_ids"]
    result = fp8convert.eval(**arguments, activation_scales=scales)
    bare = fp8convert.eval(**arguments, activations=False)
    expected = model(tokens, labels=tokens).loss.exp().item()
    assert abs(result.perplexity - expected) < abs(bare.perplexity - expected) / 4
    assert not result.notes
    assert "Activations were left out" in bare.notes[0]


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_the_inputs_of_nvfp4_are_rounded_under_their_static_global_scale(tmp_path, format):
    options = {"scheme": "NVFP4", "format": format, "calibration_text": tmp_path / "text.txt"}
    arguments = prepared("llama", tmp_path, **options)
    (tmp_path / "text.txt").write_text(TEXT[::-1])  # on which some inputs are clipped
    result, bare = (fp8convert.eval(**arguments, activations=flag) for flag in (True, False))
    expected = perplexity_in_transformers(arguments, activations=True)
    assert abs(result.perplexity - expected) < abs(bare.perplexity - expected) / 20
    assert (result.activation_scales, result.unchecked[1:]) == ("nvfp4", ())
    assert "Activations were left out" in bare.notes[0]
    with pytest.raises(Fp8ConvertError, match="have static scales"):
        fp8convert.eval(**arguments, activation_scales="float")


def test_inputs_that_are_not_modelled_are_named_or_refused(tmp_path):
    arguments = prepared("qwen3_moe", tmp_path, experts="mxfp4", format="fp8")
    result = fp8convert.eval(**arguments, activations=True)
    assert result.activation_scales == "ue8m0"
    assert "inputs of model.layers.0.mlp.experts" in result.unchecked[1]
    convert(tmp_path / "src", tmp_path / "weights", scheme="nvfp4")
    with pytest.raises(Fp8ConvertError, match="leaves activations in 16 bits"):
        fp8convert.eval(**arguments | {"checkpoint": tmp_path / "weights"}, activations=True)


def test_scales_that_a_dynamic_config_leaves_unused_are_not_used(tmp_path):
    options = {"format": "fp8", "activations": "static", "calibration_text": tmp_path / "text.txt"}
    arguments = prepared("llama", tmp_path, **options) | {"activations": True}
    convert(tmp_path / "src", tmp_path / "dynamic", format="fp8", scheme="tensor")

    def to_dynamic(_, config):
        config["quantization_config"]["activation_scheme"] = "dynamic"

    left = edited(tmp_path / "fp8", tmp_path / "left", to_dynamic)
    ours, expected = (
        fp8convert.eval(**arguments | {"checkpoint": one}) for one in (left, tmp_path / "dynamic")
    )
    assert (ours.kl, ours.activation_scales) == (expected.kl, "float")
    assert fp8convert.eval(**arguments).activation_scales == "static"


@pytest.mark.filterwarnings("error::FutureWarning")
def test_calibrating_the_cache_uses_nothing_that_transformers_deprecates(tmp_path):
    prepared("llama", tmp_path, kv_cache="static", calibration_text=tmp_path / "text.txt")


def test_a_model_is_not_its_own_source_and_a_quantized_source_is_named(tmp_path):
    arguments = prepared("llama", tmp_path)
    (tmp_path / "link").symlink_to("fp8")
    with pytest.raises(Fp8ConvertError, match="itself"):
        fp8convert.eval(**arguments | {"source": tmp_path / "link"}, max_kl=0.01)
    convert(tmp_path / "src", tmp_path / "other", recipe="float")
    result = fp8convert.eval(**arguments | {"source": tmp_path / "other"}, update_card=True)
    assert "The source is quantized too" in result.notes[0]
    assert "`other`, itself quantized" in (tmp_path / "fp8" / "README.md").read_text()


def test_the_error_is_the_spread_of_the_mean_though_neighbours_are_alike():
    torch.manual_seed(0)
    means = [mean_of(torch.rand(256).repeat_interleave(20)) for _ in range(200)]
    values, errors = torch.tensor(means).T
    assert errors.mean().item() == pytest.approx(values.std().item(), rel=0.15)


def test_thresholds_make_it_a_check(tmp_path):
    arguments = prepared("llama", tmp_path, format="fp8")
    limits = {"max_kl": 0.01, "min_top1": 0.8, "max_perplexity_ratio": 1.05}
    assert fp8convert.eval(**arguments, **limits).ok
    broken = edited(
        tmp_path / "fp8", tmp_path / "broken", lambda t, _: t[f"{UP}_scale_inv"].mul_(100)
    )
    assert (
        "KL divergence"
        in fp8convert.eval(**arguments | {"checkpoint": broken}, **limits).failures[0]
    )
    nan = edited(
        tmp_path / "fp8", tmp_path / "nan", lambda t, _: t[f"{UP}_scale_inv"].mul_(torch.nan)
    )
    result = fp8convert.eval(**arguments | {"checkpoint": nan})
    assert (result.ok, result.kl) == (False, None)


def test_a_family_that_needs_its_own_code_is_refused_and_none_is_run(tmp_path):
    arguments = prepared("llama", tmp_path)
    (tmp_path / "src" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "src" / "config.json").write_text(
        json.dumps(
            {
                "model_type": "own",
                "auto_map": {"AutoConfig": "own.C", "AutoTokenizer": ["own.T", None]},
            }
        )
    )
    with pytest.raises(Fp8ConvertError, match="without trust_remote_code"):
        fp8convert.eval(**arguments)
    assert not (tmp_path / "ran").exists()


def test_without_a_threshold_it_only_measures_but_fails_a_destroyed_model(tmp_path, capsys):
    arguments = prepared("llama", tmp_path)
    views.eval(result := fp8convert.eval(**arguments))
    assert (result.ok, capsys.readouterr().out.split()[0]) == (True, "Measured:")
    assert not fp8convert.eval(**arguments, strict=True).ok

    def enlarge(tensors, _):
        tensors["model.norm.weight"] *= -50

    arguments["checkpoint"] = edited(tmp_path / "fp8", tmp_path / "broken", enlarge)
    (arguments["checkpoint"] / "chat_template.jinja").write_text("Hello")
    result = fp8convert.eval(**arguments, min_top1=0)
    assert (result.ok, "destroyed" in result.failures[0]) == (False, True)
    assert "chat template" in result.warnings[0]
    assert fp8convert.eval(**arguments, max_kl=1000).ok

    bare = edited(tmp_path / "fp8", tmp_path / "bare", lambda _, c: c.pop("quantization_config"))
    result = fp8convert.eval(**arguments | {"checkpoint": bare}, max_kl=1000)
    assert (result.ok, "quantization_config" in result.failures[0]) == (False, True)
