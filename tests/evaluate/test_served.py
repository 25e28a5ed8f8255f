import json
from functools import partial

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fp8convert
from fp8convert import Fp8ConvertError, convert
from tests.checkpoints import load
from tests.evaluate.serving import e4m3, exact_weight
from tests.lora.training import save_adapter, train
from tests.models import add_tokenizer, tiny_model

TEXT = "An engine rounds more than the weights, and each GPU rounds in its own way. " * 2


def saved(family, folder):
    tiny_model(family).save_pretrained(source := folder / family)
    add_tokenizer(source)
    (folder / "text.txt").write_text(TEXT)
    return source, partial(fp8convert.eval, source=source, text=folder / "text.txt")


def test_a_gpu_picks_the_arithmetic_that_the_flags_would_give(tmp_path, dst):
    source, measure = saved("qwen3", tmp_path)
    convert(source, dst)
    by_flags = {scales: measure(dst, activation_scales=scales).kl for scales in ("float", "ue8m0")}
    by_flags[None] = measure(dst, activations=False).kl
    assert len(set(by_flags.values())) == 3
    for gpu, engine, scales, precision in [
        ("H100", None, "ue8m0", "W8A8"),
        ("RTX 4090", "sglang", "float", "W8A8"),
        ("A100-80GB", "vllm", None, "W8A16"),
    ]:
        result = measure(dst, gpu=gpu, engine=engine)
        assert (result.activation_scales, result.precision) == (scales, precision)
        assert result.kl == by_flags[scales]
        assert result.served_by == f"{engine or 'vllm'} on {gpu}"


def test_float_scales_are_rounded_again_where_the_engine_does_that(tmp_path, dst):
    source, measure = saved("qwen3", tmp_path)
    convert(source, dst, recipe="float")
    convert(dst, tmp_path / "again", requantize=True)
    served = measure(dst, gpu="H100").kl
    assert served == pytest.approx(measure(tmp_path / "again", activations=True).kl, rel=1e-3)
    assert served > 1.1 * measure(dst, activation_scales="ue8m0").kl


def test_only_blackwell_rounds_nvfp4s_activations(tmp_path, dst):
    source, measure = saved("qwen3", tmp_path)
    text = tmp_path / "text.txt"
    convert(source, dst, scheme="nvfp4", activations="static", calibration_text=text)
    hopper, blackwell = (measure(dst, gpu=gpu, max_kl=1) for gpu in ("H100", "B200"))
    weights_only = measure(dst, activations=False).kl
    assert (hopper.precision, hopper.kl, hopper.unchecked) == ("W4A16", weights_only, ())
    assert (blackwell.precision, blackwell.kl) == ("W4A4", measure(dst, activations=True).kl)


def perplexity_with_fp8_attention(folder, source, scale, rounds_queries):
    def attend(module, query, key, value, *rest, **named):
        key, value = (e4m3(states / scale) * scale for states in (key, value))
        query = e4m3(query) if rounds_queries else query
        return sdpa_attention_forward(module, query, key, value, *rest, **named)

    AttentionInterface.register("fp8", attend)
    model = AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, attn_implementation="fp8"
    )
    stored = load(folder)
    for name, module in model.named_modules():
        if f"{name}.weight_scale" in stored:
            module.weight.data = exact_weight(stored, name)
    ids = AutoTokenizer.from_pretrained(source)(TEXT.strip(), return_tensors="pt")["input_ids"]
    return model(ids, labels=ids).loss.exp().item()


@pytest.mark.parametrize(
    ("scale", "options"),
    [(None, {"kv_cache": True}), (2**-10, {"gpu": "L40S"}), (2**-10, {"gpu": "H100"})],
)
def test_the_cache_is_rounded_by_its_scales_and_on_hopper_the_queries_too(
    tmp_path, dst, scale, options
):
    source, measure = saved("qwen3", tmp_path)
    scales = {f"layers.{n}.self_attn.{kind}_scale": scale for n in (0, 1) for kind in "kv"}
    (file := tmp_path / "kv.json").write_text(json.dumps(scales))
    cache = {"kv_cache": "static", "kv_scales": file} if scale else {}
    convert(source, dst, scheme="nvfp4", engine="vllm", **cache)
    result, is_hopper = measure(dst, max_kl=9, **options), options.get("gpu") == "H100"
    assert (result.kv_cache, result.unchecked) == ("static" if scale else "unit", ())
    right, wrong = (
        perplexity_with_fp8_attention(dst, source, scale or 1, queries)
        for queries in (is_hopper, not is_hopper)
    )
    assert abs(result.perplexity - right) < 0.1 * abs(result.perplexity - wrong)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "gpt_oss"])
def test_latent_hybrid_and_eager_attention_take_an_fp8_cache(tmp_path, dst, family):
    source, measure = saved(family, tmp_path)
    convert(source, dst)
    plain, rounded = (measure(dst, gpu="H100", max_tokens=24, kv_cache=on) for on in (False, True))
    assert rounded.kl != plain.kl
    assert bool(set(rounded.unchecked) - set(plain.unchecked)) == (family == "deepseek_v3")


def test_each_deployment_has_its_own_entry_in_the_card(tmp_path, dst):
    source, measure = saved("qwen3", tmp_path)
    convert(source, dst)
    for gpu in "H100", "B200", "H100":
        measure(dst, gpu=gpu, max_tokens=8, update_card=True)
    card = (dst / "README.md").read_text()
    assert [card.count(f"W8A8, by vllm on {gpu}") for gpu in ("H100", "B200")] == [1, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "H100", "activation_scales": "float"}, "Drop --activation-scales"),
        ({"gpu": "H100", "activations": True}, "Drop --activations"),
        ({"gpu": "H100", "activations": False}, "--no-activations"),
        ({"activation_scales": "float", "activations": False}, "--no-activations"),
        ({"engine": "vllm"}, "Add --gpu"),
        ({"gpu": "MI300X"}, "vllm on MI300X does not run"),
        ({"gpu": "H100", "engine": "lmdeploy"}, "lmdeploy on H100 does not run"),
    ],
)
def test_what_would_not_be_served_is_refused(tmp_path, dst, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    source, measure = saved("qwen3", tmp_path)
    convert(source, dst, scheme="nvfp4")
    with pytest.raises(Fp8ConvertError, match=message):
        measure(dst, **options)


def test_a_merged_model_is_not_measured_against_its_base_alone(tmp_path, dst):
    source, measure = saved("llama", tmp_path)
    save_adapter(tmp_path, train(tiny_model("llama")))
    convert(source, dst, lora=(adapter := tmp_path / "adapter"))
    with pytest.raises(Fp8ConvertError, match="Add --lora"):
        measure(dst)
    assert "add --lora" in fp8convert.verify(dst, source=source).findings[0].fix
    assert not measure(dst, lora=adapter, max_tokens=8).warnings
    renamed = source.rename(tmp_path / "other")
    assert "add --lora" in measure(dst, source=renamed, max_tokens=8).warnings[0]
