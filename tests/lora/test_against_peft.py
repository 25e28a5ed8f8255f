import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fp8convert
from tests.checkpoints import contents, load, read_json
from tests.lora.training import (
    LINEARS,
    save_adapter,
    save_base,
    save_merged,
    share_equal,
    train,
    trained,
)
from tests.models import add_tokenizer, tiny_model

EXPERTS = {"target_modules": LINEARS, "target_parameters": ["gate_up_proj", "down_proj"]}
FUSED = {"save_original_format": False}
PATTERNS = {
    "rank_pattern": {"q_proj": 3, r"layers\.1\..*_proj": 5},
    "alpha_pattern": {r"^model\.layers\.0\.mlp\.up_proj": 40, "roj": 1},
}
CASES = {
    "every linear": ("qwen3", None, {"target_modules": "all-linear"}),
    "in shards": ("qwen3", {"max_shard_size": "1MB"}, {"target_modules": "all-linear", "r": 33}),
    "rsLoRA": ("phi3", None, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": ("qwen3", None, {"target_modules": "all-linear", **PATTERNS}),
    "biases": ("qwen2", None, {"target_modules": LINEARS, "bias": "all"}),
    "embeddings": ("qwen3", None, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "whole modules": ("qwen3", None, {"modules_to_save": ["lm_head", "mlp", "input_layernorm"]}),
    "split experts": ("qwen3_moe", None, EXPERTS),
    "fused experts": ("qwen3_moe", FUSED, EXPERTS | {"rank_pattern": {"gate_up_proj": 4}}),
    "renamed experts": ("mixtral", None, {"target_modules": ["w1", "w2", "w3", "gate", "q_proj"]}),
    "shared experts": ("deepseek_v3", None, {"target_modules": "all-linear"}),
    "experts stored [in, out]": ("llama4_text", None, EXPERTS),
    "experts stored either way": ("qwen3_vl_moe", None, EXPERTS),
    "interleaved experts": ("gpt_oss", None, EXPERTS),
    "a tower": ("gemma3", None, {"target_modules": LINEARS}),
    "a renamed decoder": ("qwen2_5_vl", None, {"target_modules": "all-linear"}),
}


@pytest.mark.parametrize(("family", "saving", "settings"), CASES.values(), ids=CASES)
def test_the_output_is_that_of_merging_with_peft_first(tmp_path, family, saving, settings):
    base, adapter, merged = trained(tmp_path, family, saving, **settings)
    result = fp8convert.convert(base, tmp_path / "ours", lora=adapter, max_memory="1MiB")
    fp8convert.convert(merged, tmp_path / "theirs")
    fp8convert.convert(base, tmp_path / "plain")
    assert share_equal(tmp_path / "ours", tmp_path / "theirs") >= 0.999
    assert share_equal(tmp_path / "ours", tmp_path / "plain") < 0.9
    assert result.lora.survived > 0.97
    assert fp8convert.verify(tmp_path / "ours", source=base, lora=adapter).ok
    assert not fp8convert.verify(tmp_path / "plain", source=base, lora=adapter).ok


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "tensor", "recipe": "float"},
        {"scheme": "channel"},
        {"scheme": "nvfp4"},
        {"device": "reference"},
    ],
    ids=str,
)
def test_every_scheme_and_device_reads_the_merged_values(tmp_path, experts, options):
    base, adapter, _ = experts
    fp8convert.dequantize(base, tmp_path / "bf16", lora=adapter)
    fp8convert.convert(tmp_path / "bf16", tmp_path / "two steps", **options)
    fp8convert.convert(base, tmp_path / "one", lora=adapter, max_memory="1MiB", **options)
    assert share_equal(tmp_path / "one", tmp_path / "two steps") == 1


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    saving = {"max_shard_size": "2MB"}
    return trained(tmp_path_factory.mktemp("experts"), "qwen3_moe", saving, **EXPERTS)


def test_diff_plan_and_eval_see_the_merged_model(tmp_path, experts):
    base, adapter, _ = experts
    out = tmp_path / "out"
    result = fp8convert.convert(base, out, lora=adapter)
    planned = fp8convert.plan(base, lora=adapter)
    assert (planned.output_bytes, planned.lora.tensors_updated) == (result.output_bytes, 32)
    assert fp8convert.diff(base, out, lora=adapter).ok
    assert fp8convert.diff(out, base, lora=adapter).ok
    assert fp8convert.diff(out, out, source=base, lora=adapter).explanations[0].recipes
    assert not fp8convert.diff(base, out).ok
    merged = fp8convert.eval(out, source=base, lora=adapter, max_tokens=64)
    renamed = shutil.copytree(base, tmp_path / "renamed")  # under its own name, it is refused
    assert merged.kl < fp8convert.eval(out, source=renamed, max_tokens=64).kl / 3
    card = (out / "README.md").read_text()
    assert "--lora adapter" in card
    assert str(tmp_path.parent) not in card + (out / "fp8convert.json").read_text()


def test_ranks_give_the_folder_of_one_process(tmp_path, experts):
    base, adapter, _ = experts
    fp8convert.convert(base, tmp_path / "one", lora=adapter)
    for rank in range(3):
        result = fp8convert.convert(base, tmp_path / "three", lora=adapter, rank=rank, world_size=3)
    assert contents(tmp_path / "three") == contents(tmp_path / "one")
    assert result.lora.survived > 0.97


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(300, 320)[None]).logits.float()


TIES = {
    "the embedding": ({"target_modules": ["embed_tokens"]}, False),
    "the head": ({"target_modules": ["lm_head"]}, False),
    "a copy of the head": ({"modules_to_save": ["lm_head"]}, False),
    "copies of both": ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "one copy": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "two updates": ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "neither": ({}, True),
}


@pytest.mark.parametrize("grown", [False, True])
@pytest.mark.parametrize(("settings", "tied"), TIES.values(), ids=TIES)
def test_a_tied_head_computes_what_it_did_in_training(tmp_path, settings, tied, grown):
    model = save_base(tmp_path, "llama")
    if grown:
        model.resize_token_embeddings(330, mean_resizing=False)
    model = train(model, **settings)
    save_adapter(tmp_path, model, save_embedding_layers=grown)
    result = fp8convert.dequantize(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter")
    ours, wanted = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), logits(model)
    assert (logits(ours) - wanted).norm() < 0.03 * wanted.norm()
    assert (
        ours.config.tie_word_embeddings == tied == ("lm_head.weight" not in load(tmp_path / "out"))
    )
    assert any("has no tokenizer" in text for text in result.warnings) == grown


def test_a_head_that_shares_the_embeddings_factors_stays_tied(tmp_path):
    model = save_base(tmp_path, "llama").float()
    model = train(model, target_modules=["embed_tokens"], ensure_weight_tying=True)
    save_adapter(tmp_path, model)
    assert assert_computes_the_same(tmp_path, model).config.tie_word_embeddings


def assert_computes_the_same(folder, model):
    fp8convert.dequantize(folder / "base", folder / "out", lora=folder / "adapter")
    ours, wanted = AutoModelForCausalLM.from_pretrained(folder / "out"), logits(model)
    assert (logits(ours) - wanted).norm() < 0.03 * wanted.norm()
    return ours


def test_a_head_that_was_untied_by_hand_is_kept(tmp_path):
    model = save_base(tmp_path, "llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    save_adapter(tmp_path, model := train(model), save_embedding_layers=True)
    assert_computes_the_same(tmp_path, model)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["attn.c_proj", "lm_head"]),
        ("gpt2", ["c_attn", "c_proj"]),
        ("gpt_neox", ["dense"]),
    ],
)
def test_older_families_are_merged_the_right_way_round(tmp_path, family, targets):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 320}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    model.save_pretrained(tmp_path / "base")
    model = train(model, size=0.1, target_modules=targets)
    save_adapter(tmp_path, model, save_embedding_layers=family == "gpt_neox")
    assert_computes_the_same(tmp_path, model)


def test_the_decoders_adapter_finds_its_weights_beside_a_tower(tmp_path):
    save_base(tmp_path, "llama4")
    save_adapter(tmp_path, train(tiny_model("llama4_text"), target_modules=LINEARS))
    planned = fp8convert.plan(tmp_path / "base", lora=tmp_path / "adapter")
    assert planned.lora.tensors_updated == 8


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_head_that_grew_without_its_embedding_is_refused(tmp_path, family):
    model = save_base(tmp_path, family)
    model.resize_token_embeddings(330, mean_resizing=False)
    save_adapter(tmp_path, train(model, modules_to_save=["lm_head"]))
    with pytest.raises(fp8convert.Fp8ConvertError, match="save_embedding_layers=True"):
        fp8convert.dequantize(tmp_path / "base", tmp_path / "out", lora=tmp_path / "adapter")


def test_a_grown_vocabulary_brings_its_tokenizer(tmp_path):
    model = save_base(tmp_path, "qwen3")
    (tmp_path / "base/chat_template.jinja").write_text("old")
    model.resize_token_embeddings(384, mean_resizing=False)
    model = train(model, target_modules=LINEARS)
    save_adapter(tmp_path, model, save_embedding_layers=True)
    tokenizer = add_tokenizer(tmp_path / "adapter")
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    save_merged(tmp_path, model)
    base, adapter, out = (tmp_path / name for name in ("base", "adapter", "out"))
    assert not fp8convert.convert(base, out, lora=adapter).warnings
    fp8convert.convert(tmp_path / "merged", tmp_path / "theirs")
    assert share_equal(out, tmp_path / "theirs") >= 0.999
    assert read_json(out / "config.json")["vocab_size"] == 384
    assert AutoTokenizer.from_pretrained(out).encode("<think>") == [256]
    assert AutoTokenizer.from_pretrained(out).chat_template == "old"
    assert fp8convert.verify(out, source=base, lora=adapter).ok


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"scheme": "mx"}),
        ("qwen3_moe", {"scheme": "mxfp4"}),
        ("llama4_text", {"format": "compressed-tensors"}),
        ("gpt_oss", {"scheme": "bf16", "experts": "mxfp4"}),
    ],
    ids=str,
)
def test_a_quantized_base_is_merged_as_its_bf16_copy_would_be(tmp_path, family, options):
    base, adapter, _ = trained(tmp_path, family, **EXPERTS | {"target_modules": ["q_proj"]})
    fp8, bf16, ours, theirs = (tmp_path / name for name in ("fp8", "bf16", "ours", "theirs"))
    fp8convert.convert(base, fp8, **options)
    with pytest.raises(fp8convert.Fp8ConvertError, match="--requantize"):
        fp8convert.convert(fp8, ours, lora=adapter)
    fp8convert.convert(
        fp8, ours, lora=adapter, requantize=True, max_memory="1MiB", format=options.get("format")
    )
    fp8convert.dequantize(fp8, bf16)
    fp8convert.convert(bf16, theirs, lora=adapter, **options)
    ours_in_bf16, theirs_in_bf16 = tmp_path / "a", tmp_path / "b"
    fp8convert.dequantize(ours, ours_in_bf16)
    fp8convert.dequantize(theirs, theirs_in_bf16)
    assert share_equal(ours_in_bf16, theirs_in_bf16) == 1
    assert read_json(ours / "config.json") == read_json(fp8 / "config.json")
    assert fp8convert.verify(ours, source=fp8, lora=adapter).ok
    assert not fp8convert.verify(fp8, source=fp8, lora=adapter).ok
    assert (found := fp8convert.diff(ours, fp8, lora=adapter)).ok
    assert f"--lora {adapter} --requantize" in found.explanations[0].command


@pytest.mark.parametrize(("size", "quantized"), [(2e-3, False), (2e-4, False), (2e-3, True)])
def test_the_share_that_survived_is_that_of_the_whole_model(tmp_path, size, quantized):
    base, adapter, _ = trained(tmp_path, size=size, target_modules="all-linear")
    fp8convert.convert(base, fp8 := tmp_path / "fp8")
    result = fp8convert.convert(
        fp8 if quantized else base, tmp_path / "out", lora=adapter, requantize=quantized
    )
    values = []
    for folder in fp8, tmp_path / "out":
        fp8convert.dequantize(folder, tmp_path / f"{folder.name}-bf16")
        values.append(load(tmp_path / f"{folder.name}-bf16"))
    found = total = 0
    for key, a in (factors := load(adapter)).items():
        if "lora_A" in key:
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            update = factors[key.replace("lora_A", "lora_B")] @ a * 12 / 8
            found += ((values[1][name].float() - values[0][name].float()) * update).sum().item()
            total += update.square().sum().item()
    assert result.lora.survived == pytest.approx(found / total, abs=0.08)
    assert any("survived" in text for text in result.warnings) == (size < 1e-3 or quantized)
