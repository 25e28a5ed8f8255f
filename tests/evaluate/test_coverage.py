"""`eval` passes nothing that its text did not show, and says why a model cannot be run."""

import pytest
import torch
import transformers

import fp8convert
from fp8convert import Fp8ConvertError, convert
from fp8convert.cli import views
from tests.checkpoints import edited
from tests.evaluate.test_eval import prepared
from tests.models import add_tokenizer

SIZES = {"vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


def changed(arguments, folder, edit):
    return arguments | {"checkpoint": edited(arguments["checkpoint"], folder, edit)}


def zeroing(part):
    def edit(tensors, _):
        for name in tensors:
            if part in name and tensors[name].dtype == torch.float8_e4m3fn:
                tensors[name] = torch.zeros_like(tensors[name])

    return edit


def test_a_quantized_tower_is_no_pass_and_fails_if_it_is_damaged(tmp_path, capsys):
    arguments = prepared("gemma3", tmp_path, quantize="*vision*mlp.fc*") | {"max_kl": 0.05}
    views.eval(result := fp8convert.eval(**arguments, update_card=True))
    assert (result.ok, capsys.readouterr().out.split()[0]) == (True, "Measured:")
    assert "vision_tower" in result.unchecked[0]
    assert "0.05: **inconclusive**" in (tmp_path / "fp8" / "README.md").read_text()
    assert not fp8convert.eval(**arguments, strict=True).ok

    damaged = fp8convert.eval(**changed(arguments, tmp_path / "zero", zeroing("vision")))
    assert (damaged.ok, damaged.kl) == (False, result.kl)
    assert "fc1.weight is 100% off the source's, like 1 other weight" in damaged.failures[0]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """One token is predicted, so two of a layer's four experts run for it."""
    folder = tmp_path_factory.mktemp("mixture")
    return prepared("qwen3_moe", folder) | {"max_kl": 0.05, "max_tokens": 2}


def test_a_mixture_passes_on_a_short_text_unless_any_expert_is_damaged(mixture, tmp_path):
    passed = fp8convert.eval(**mixture, strict=True)
    assert passed.ok
    unseen = 0
    for expert in range(4):
        name = f"layers.1.mlp.experts.{expert}.down_proj"
        result = fp8convert.eval(**changed(mixture, tmp_path / name, zeroing(name)))
        assert name in result.failures[-1]
        unseen += result.kl == passed.kl
    assert unseen == 2


def test_a_smoothed_mixture_is_not_called_damaged(mixture, tmp_path):
    def smooth(tensors, _):
        tensors["model.layers.1.post_attention_layernorm.weight"] *= 2
        for name in filter(lambda name: "layers.1.mlp" in name, tensors):
            if "gate.weight" in name or ("_scale" in name and "down" not in name):
                tensors[name] = tensors[name] / 2

    result = fp8convert.eval(**changed(mixture, tmp_path / "smoothed", smooth))
    assert result.kl == pytest.approx(fp8convert.eval(**mixture).kl, abs=1e-6)
    assert (result.ok, "no plain rounding" in result.unchecked[0]) == (True, True)


def test_a_setting_that_only_a_long_text_shows_is_a_warning(mixture, tmp_path):
    def shorten(_, config):
        config["max_position_embeddings"] = 600
        config["transformers_weights"] = "This key makes from_pretrained raise."

    result = fp8convert.eval(**changed(mixture, tmp_path / "short", shorten), strict=True)
    assert (result.ok, result.failures) == (False, ())
    assert "max_position_embeddings" in " ".join(result.warnings)


def test_static_scales_must_be_sound_and_are_no_pass_unless_they_ran(tmp_path):
    options = {"activations": "static", "kv_cache": "static", "engine": "vllm"}
    arguments = prepared("qwen3", tmp_path, calibration_text=tmp_path / "text.txt", **options)
    arguments["max_kl"] = 0.05
    of_cache, of_inputs = fp8convert.eval(**arguments, activations=False).unchecked
    assert ("KV cache" in of_cache, "activations" in of_inputs) == (True, True)
    assert fp8convert.eval(**arguments).unchecked == (of_cache,)

    for ending, value in [
        ("input_scale", [torch.nan]),
        ("input_scale", [0.0]),
        ("k_scale", [-1.0]),
        ("v_scale", [1.0, 1.0, 1.0]),
    ]:

        def edit(tensors, _, ending=ending, value=value):
            tensors[next(name for name in tensors if name.endswith(ending))] = torch.tensor(value)

        result = fp8convert.eval(**changed(arguments, tmp_path / f"{ending}{value[0]}", edit))
        assert (result.ok, ending in result.failures[-1]) == (False, True)


def converted(model, folder, weights):
    model.bfloat16().save_pretrained(folder / "src")
    add_tokenizer(folder / "src")
    convert(folder / "src", folder / "fp8", quantize=weights, format="compressed-tensors")
    return {"checkpoint": folder / "fp8", "source": folder / "src", "max_tokens": 9}


@pytest.mark.parametrize(
    ("name", "weights", "cause"),
    [
        ("BertModel", "*output.dense", "a BertModel"),
        ("T5ForConditionalGeneration", "*wo", "an encoder-decoder"),
    ],
)
def test_a_model_that_is_no_decoder_cannot_be_ranked_and_is_told_so(tmp_path, name, weights, cause):
    kind = getattr(transformers, name)
    arguments = converted(kind(kind.config_class(**SIZES)), tmp_path, weights)
    with pytest.raises(Fp8ConvertError, match=f"is {cause}, and only a decoder.*verify --source"):
        fp8convert.sensitivity(arguments["source"], quantize=weights, format="compressed-tensors")
    assert fp8convert.verify(tmp_path / "fp8", source=tmp_path / "src").tensors_checked


def test_a_masked_model_that_runs_as_a_decoder_is_no_pass(tmp_path):
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))
    arguments = converted(model, tmp_path, "*output.dense")
    assert "BertForMaskedLM" in fp8convert.eval(**arguments, max_kl=1).unchecked[0]

    for path in (tmp_path / "src").glob("tokenizer*"):
        path.unlink()
    with pytest.raises(Fp8ConvertError, match=r"has no tokenizer.*--config-from"):
        fp8convert.eval(**arguments)
    model.save_pretrained(tmp_path / "whole")
    add_tokenizer(tmp_path / "whole")
    assert fp8convert.eval(**arguments, config_from=tmp_path / "whole").ok


def test_a_source_is_not_mended_if_the_recorded_rules_say_so(tmp_path):
    def only_head(tensors, config):
        config["tie_word_embeddings"] = True
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    arguments = prepared("llama", tmp_path)
    arguments["source"] = edited(tmp_path / "src", tmp_path / "tied", only_head)
    convert(arguments["source"], tmp_path / "fp8", rules={"check_config": False}, overwrite=True)
    result = fp8convert.eval(**arguments, max_kl=0.05)
    assert (result.ok, result.warnings) == (True, ())
