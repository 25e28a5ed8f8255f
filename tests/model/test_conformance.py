"""Tensors against the config. What is refused, transformers does not load either."""

import json
from contextlib import suppress

import pytest
import torch
import transformers

from fp8convert import Fp8ConvertError, convert, diff, plan, verify
from tests.checkpoints import assert_refused, edited, load, save
from tests.models import tiny_model
from tools.sweep import tiny


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_model("mistral").save_pretrained(folder / "bf16")
    convert(folder / "bf16", folder / "fp8")
    return folder / "bf16", folder / "fp8"


def loads(folder):
    with suppress(RuntimeError):
        load = transformers.AutoModelForCausalLM.from_pretrained
        return not load(folder, output_loading_info=True)[1]["missing_keys"]
    return False


def drop(part):
    return lambda tensors, _: [tensors.pop(name) for name in list(tensors) if part in name]


def setting(**keys):
    return lambda _, config: config.update(keys)


def halve(tensors, _):
    tensors.update({name: t[: len(t) // 2] for name, t in tensors.items() if t.ndim == 2})


def prefix(part):
    return lambda tensors, _: tensors.update({part + n: tensors.pop(n) for n in list(tensors)})


REFUSED = {
    "one rank's shard": (halve, "but the config gives"),
    "no final norm": (drop("model.norm."), "lacks model.norm"),
    "no down_proj in any layer": (drop("down_proj"), "lacks model.layers.0.mlp.down_proj"),
    "no MLP in one layer": (drop("layers.1.mlp"), "lacks model.layers.1.mlp"),
    "no head": (drop("lm_head"), "though tie_word_embeddings is false"),
    "another vocabulary": (setting(vocab_size=321), "by vocab_size 321"),
    "other KV heads": (setting(num_key_value_heads=3), "num_key_value_heads 3"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_what_no_loader_takes_is_refused_and_fails(models, tmp_path, dst, fault):
    edit, words = REFUSED[fault]
    source = edited(models[0], tmp_path / "bf16", edit)
    assert not loads(source)
    with pytest.raises(Fp8ConvertError, match=words):
        convert(source, dst)
    assert not dst.exists()
    errors = verify(edited(models[1], tmp_path / "fp8", edit)).findings
    assert any(words in one.text and one.severity == "error" for one in errors)


def under_actor(tensors, _):
    tensors.update({f"actor.{n}": tensors.pop(n) for n in list(tensors) if ".layers." in n})


@pytest.mark.parametrize(
    ("edit", "words", "way_past"),
    [
        (
            setting(num_hidden_layers=1),
            "no place for model.layers.1",
            {"leave_out": "*.layers.1.*"},
        ),
        (under_actor, "such as actor.", {"rules": {"rename": {"^actor.model": "model"}}}),
    ],
)
def test_what_some_loaders_fail_on_is_refused_with_a_way_past_and_fails(
    models, tmp_path, dst, edit, words, way_past
):
    assert_refused(source := edited(models[0], tmp_path / "m", edit), dst, words)
    convert(source, dst, **way_past)
    assert verify(dst).ok
    findings = verify(edited(models[1], tmp_path / "fp8", edit)).findings
    assert any(words in one.text and one.severity == "error" for one in findings)


@pytest.mark.parametrize(
    "keys",
    [{"auto_map": {"AutoModel": "own.Model"}}, {"architectures": ["Draft"]}, {"model_type": "new"}],
)
def test_a_model_whose_code_we_do_not_know_only_gets_a_warning(models, tmp_path, dst, keys):
    source = edited(models[0], tmp_path / "m", setting(vocab_size=321, **keys))
    assert any("vocab_size 321" in text for text in convert(source, dst).warnings)
    assert verify(dst).ok
    assert not verify(dst, strict=True).ok


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_model_without_a_language_head_is_whole(tmp_path, kind):
    model = getattr(transformers, kind).from_config(tiny_model("mistral").config)
    model.bfloat16().save_pretrained(tmp_path)
    assert not any("config" in text for text in plan(tmp_path).warnings)


def test_a_draft_model_under_its_targets_class_still_converts(models, tmp_path, dst):
    def make_draft(tensors, config):
        for part in "model.norm.", "lm_head", "layers.0.input_layernorm":
            drop(part)(tensors, config)
        tensors["model.fc.weight"] = torch.ones(384, 768)

    assert convert(edited(models[0], tmp_path / "m", make_draft), dst).warnings


def test_a_lost_tower_is_a_warning_and_one_that_is_there_is_not_checked(tmp_path, dst):
    tiny_model("gemma3").save_pretrained(source := tmp_path / "m")
    convert(source, dst)
    assert any("towers" in text for text in verify(dst).unchecked)
    blind = edited(
        source, tmp_path / "blind", lambda *s: [drop(p)(*s) for p in ("vis", "projector")]
    )
    assert any("vision_config" in text for text in plan(blind).warnings)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "exaone_moe"])
def test_a_model_that_was_saved_as_transformers_holds_it_is_whole(tmp_path, dst, family):
    tiny.tiny_model(family).save_pretrained(tmp_path / "m", save_original_format=False)
    convert(tmp_path / "m", dst)
    assert verify(dst).ok

    def lose(tensors, _):
        for name in [name for name in tensors if ".experts." in name and "down_proj" in name]:
            del tensors[name]

    assert not verify(edited(dst, tmp_path / "lost", lose)).ok


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    tiny_model("qwen3_moe").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("number", ["{count}", "01"])
def test_an_expert_that_the_config_has_no_place_for_fails(mixture, tmp_path, dst, number):
    number = number.format(count=transformers.AutoConfig.from_pretrained(mixture).num_experts)

    def add(tensors, _):
        for name in [name for name in tensors if ".experts.1." in name]:
            tensors[name.replace(".experts.1.", f".experts.{number}.")] = tensors[name].clone()

    source = edited(mixture, tmp_path / "more", add)
    assert loads(mixture)
    assert not loads(source)
    assert_refused(source, dst, "leaves no place for")
    convert(source, dst, leave_out=f"*.experts.{number}.*")
    result = verify(edited(dst, tmp_path / "fp8", add))
    assert not result.ok
    assert f".experts.{number}." in result.findings[0].text


@pytest.mark.parametrize("options", [{"scheme": "nvfp4"}, {"keep": ["layers.1.mlp.experts"]}])
def test_the_first_expert_may_be_stored_last(mixture, tmp_path, dst, options):
    tensors = dict(sorted(load(mixture).items(), key=lambda item: ".experts.0." in item[0]))
    config = json.loads((mixture / "config.json").read_text())
    source = save(tmp_path / "last", tensors, len(tensors), config=config)
    assert not any("its config" in text for text in plan(source, **options).warnings)
    convert(source, dst)
    assert not diff(source, dst, only=["*.experts.*"]).warnings


def test_diff_claims_no_more_than_it_compared(mixture, tmp_path, dst):
    convert(mixture, dst)
    more = edited(dst, tmp_path / "more", setting(num_experts=64, num_local_experts=64))
    assert diff(dst, more).summary.startswith("The tensors that were compared have the same bytes")
    assert "that was compared" not in diff(mixture, dst).explanations[0].text
    for at, part in enumerate([".1.up_proj.weight_scale", ".1.up_proj.weight"]):
        a, b = (mixture, dst)[:: 1 if at else -1]
        lacking = edited(a, tmp_path / str(at), drop(part))
        assert "that was compared" in diff(lacking, b).explanations[0].text


def test_layers_that_share_an_indexer_are_whole(tmp_path):
    config = tiny_model("glm_moe_dsa").config
    config.indexer_types = ["full", "shared"]
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert not any("config" in text for text in plan(tmp_path).warnings)


def test_the_files_of_two_ranks_are_to_be_merged_and_not_deleted(models, tmp_path, dst):
    source = save(tmp_path / "m", {name: t[: len(t) // 2] for name, t in load(models[0]).items()})
    for rank in 0, 1:
        (source / f"rank{rank}.safetensors").hardlink_to(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    with pytest.raises(Fp8ConvertError, match="Merge them"):
        convert(source, dst)


def test_an_fp8_checkpoint_is_judged_under_its_stored_names(models, tmp_path):
    wrap = prefix("_orig_mod.")
    wrapped = edited(models[1], tmp_path / "wrapped", wrap)
    assert [one.check for one in verify(wrapped).findings] == ["names"]
    assert not verify(wrapped).ok
    assert not any(diff(one, wrapped, level="structure").ok for one in models)
    assert diff(edited(models[0], tmp_path / "source", wrap), models[1]).ok


def test_a_saved_tied_head_must_be_the_embedding(tmp_path, dst):
    tiny_model("llama").save_pretrained(source := tmp_path / "m")
    convert(source, dst)
    embedding = load(dst)["model.embed_tokens.weight"]
    for same, head in (True, embedding), (False, torch.zeros_like(embedding)):
        saved = edited(
            dst, tmp_path / str(same), lambda t, _, head=head: t.update({"lm_head.weight": head})
        )
        assert verify(saved, source=source).ok == diff(dst, saved).ok == same
