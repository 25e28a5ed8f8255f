"""A checkpoint with a scheme for each group, in `eval`, `sensitivity` and the calibration."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8convert
from tests.checkpoints import edited, load
from tests.commands.test_groups import MIXES, rules_of, sources  # noqa: F401
from tests.evaluate.serving import perplexity_in_transformers

TEXT = "Each group rounds the inputs of its layers in a way of its own."
STATIC = [
    {"match": "layers.1.mlp", "scheme": "NVFP4"},
    {"match": "down_proj", "scheme": "nvfp4"},
    {"match": "o_proj", "scheme": "FP8"},
    {"match": "layers.0.self_attn", "scheme": "bf16"},
    {"match": "self_attn", "scheme": "channel"},
    {"scheme": "block"},
]


def converted(source, groups, folder, **more):
    (text := folder / "text.txt").write_text(TEXT)
    is_static = any(group["scheme"].isupper() for group in groups)
    options = {"calibration_text": text} if is_static else {}
    fp8convert.convert(source, folder / "mix", rules=rules_of(groups, **more), **options)
    return {"checkpoint": folder / "mix", "source": source, "text": text}


@pytest.mark.parametrize("family", MIXES)
def test_the_figures_are_those_of_the_dequantized_mix(sources, tmp_path, family):  # noqa: F811
    arguments = converted(sources[family], MIXES[family], tmp_path)
    result = fp8convert.eval(**arguments, max_kl=0.5, activations=False)
    assert (result.ok, result.unchecked, result.warnings) == (True, (), ())
    assert result.perplexity == pytest.approx(perplexity_in_transformers(arguments), rel=1e-3)
    assert fp8convert.eval(**arguments, activations=True).activation_scales == "float"


@pytest.mark.parametrize("head", ["FP8", "NVFP4", "channel"])
def test_each_group_has_its_own_activations(sources, tmp_path, head):  # noqa: F811
    groups = [{"match": "lm_head", "scheme": head}, *STATIC]
    arguments = converted(sources["qwen3"], groups, tmp_path)
    result, bare = (fp8convert.eval(**arguments, activations=flag) for flag in (True, False))
    expected = perplexity_in_transformers(arguments, activations=True)
    assert abs(result.perplexity - expected) < abs(bare.perplexity - expected) / 20
    assert (result.activation_scales, result.unchecked[1:]) == ("float+nvfp4+static", ())
    powers = fp8convert.eval(**arguments, activation_scales="ue8m0")
    assert (powers.activation_scales, powers.kl != result.kl) == ("nvfp4+static+ue8m0", True)


@pytest.mark.parametrize("scheme", ["FP8", "NVFP4"])
def test_the_heads_scale_is_that_of_its_inputs_and_is_used(sources, tmp_path, scheme):  # noqa: F811
    groups = [{"match": "lm_head", "scheme": scheme}, {"scheme": "block"}]
    arguments = converted(source := sources["qwen3"], groups, tmp_path)
    ((name, scale),) = (
        (n, t) for n, t in load(tmp_path / "mix").items() if ".input_" in n and "scale" in n
    )
    tokens = AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    peak = model.model(tokens).last_hidden_state.abs().max()
    top = scale * 448 if scheme == "FP8" else 448 * 6 / scale
    assert name.startswith("lm_head.")
    assert peak <= top * 1.0001 <= peak * 1.13

    factor = 1 / 64 if scheme == "FP8" else 64
    clipping = edited(tmp_path / "mix", tmp_path / "clipping", lambda t, _: t[name].mul_(factor))
    good, bad = (
        fp8convert.eval(**arguments | {"checkpoint": folder}, activations=True).kl
        for folder in (tmp_path / "mix", clipping)
    )
    assert bad > 3 * good


def test_each_layers_experts_have_their_own_activations(sources, tmp_path):  # noqa: F811
    """A mix costs about the sum of what its groups cost alone."""
    first = {"match": "layers.0.mlp.experts", "scheme": "NVFP4"}
    second = {"match": "layers.1.mlp.experts", "scheme": "FP8"}
    results = []
    for groups in [first], [second], [first, second]:
        (folder := tmp_path / str(len(results))).mkdir()
        arguments = converted(sources["qwen3_moe"], [*groups, {"scheme": "bf16"}], folder)
        results.append(fp8convert.eval(**arguments, activations=True))
        assert results[-1].kl > 1.2 * fp8convert.eval(**arguments, activations=False).kl
    assert [r.activation_scales for r in results] == ["nvfp4", "static", "nvfp4+static"]
    assert results[2].kl == pytest.approx(results[0].kl + results[1].kl, rel=0.1)


def test_sensitivity_estimates_the_cost_of_a_mix(sources, tmp_path):  # noqa: F811
    groups = [{"match": "lm_head", "scheme": "NVFP4"}, *STATIC]
    arguments = converted(sources["qwen3"], groups, tmp_path)
    text = arguments["text"]
    ranking = fp8convert.sensitivity(
        sources["qwen3"], rules=rules_of(groups), text=text, calibration_text=text, budget=0.3
    )
    assert ranking.kl == pytest.approx(fp8convert.eval(**arguments, activations=True).kl, rel=0.3)
    assert "lm_head" in [group.name for group in ranking.groups]
    assert ranking.output_bytes_with_kept > ranking.output_bytes
