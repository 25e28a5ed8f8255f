"""Names and config keys that disagree with the tensors. transformers is the judge."""

import pytest
import torch
import transformers
from safetensors.torch import save_model

from fp8convert import convert, diff, plan, verify
from fp8convert.commands.sources import read_source
from fp8convert.model.mending import without_mtp
from tests.checkpoints import assert_refused, edited, gaussian, load, read_json, save
from tests.models import tiny_model
from tools.sweep import tiny


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.tiny_model("qwen3_5").save_pretrained(folder / "vl")
    tiny_model("mistral").save_pretrained(folder / "text")
    for name in "vl", "text":
        convert(folder / name, folder / f"{name}-fp8", format="fp8")
    return folder


def renaming(*moves):
    def edit(tensors, _):
        for old, new in moves:
            for name in [name for name in tensors if name.startswith(old)]:
                tensors[new + name.removeprefix(old)] = tensors.pop(name)

    return edit


def setting(**keys):
    return lambda _, config: config.get("text_config", config).update(keys)


TOWER = "model.visual.", "model.language_model.visual."
THRICE = "model.language_model.", "model.language_model.language_model.language_model."


@pytest.mark.parametrize(
    ("model", "moves"),
    [
        ("vl", [TOWER]),
        ("vl", [THRICE, TOWER]),
        ("text", [("", "policy.")]),
        ("text", [("", "base_model.model.")]),
        ("text", [("model.", "model.model.")]),
    ],
)
def test_a_module_that_loaders_do_not_find_is_moved_and_fails_if_it_stays(
    models, tmp_path, dst, model, moves
):
    source = edited(models / model, tmp_path / "moved", renaming(*moves))
    result = convert(source, dst, format="fp8")
    assert any("where loaders look for it" in note for note in result.notes)
    assert load(dst).keys() == load(models / f"{model}-fp8").keys()
    assert verify(dst, source=models / model).ok
    stayed = verify(edited(dst, tmp_path / "stayed", renaming(*moves)))
    assert ("names", "error") in [(one.check, one.severity) for one in stayed.findings]


UNCHECKED = {"check_config": False}


@pytest.mark.parametrize("edit", [renaming(TOWER), setting(intermediate_size=7)])
def test_rules_can_overrule_the_facts_and_later_checks_follow(models, tmp_path, dst, edit):
    source = edited(models / "vl", tmp_path / "newer", edit)
    result = convert(source, dst, format="fp8", rules=UNCHECKED)
    assert any("may not fit its config" in text for text in result.warnings)
    assert load(source).keys() <= load(dst).keys()
    assert verify(dst, source=source).ok
    assert diff(source, dst).ok
    (dst / "fp8convert.json").unlink()
    error = next(found for found in verify(dst).findings if found.severity == "error")
    assert '"check_config": false' in error.fix
    assert verify(dst, rules=UNCHECKED).ok


def test_a_refusal_names_the_override_which_lets_no_missing_layer_through(models, tmp_path, dst):
    source = edited(models / "text", tmp_path / "newer", setting(intermediate_size=7))
    assert_refused(source, dst, '{"check_config": false}')
    source = edited(models / "text", tmp_path / "cut", setting(num_hidden_layers=9))
    assert_refused(source, dst, "is incomplete", rules=UNCHECKED)


def test_transformers_does_not_find_the_moved_tower(models, tmp_path):
    source = edited(models / "vl", tmp_path / "moved", renaming(TOWER))
    loader = transformers.AutoModelForImageTextToText
    _, info = loader.from_pretrained(source, output_loading_info=True)
    assert any("visual" in name for name in info["missing_keys"])


def test_a_tower_that_is_there_twice_stops_until_one_is_left_out(models, tmp_path, dst):
    def twice(tensors, _):
        tower = [name for name in tensors if name.startswith(TOWER[0])]
        tensors.update({name.replace(*TOWER): tensors[name] * 2 for name in tower})

    source = edited(models / "vl", tmp_path / "twice", twice)
    assert_refused(source, dst, "add --leave-out 'model.language_model.visual.*'")
    for glob in TOWER:
        names = {tensor.name for tensor in plan(source, leave_out=f"{glob}*").tensors}
        assert names == load(models / "vl").keys()


def test_an_adapter_that_was_saved_inside_the_model_is_refused(models, tmp_path, dst):
    module = "model.layers.0.mlp.up_proj."
    source = edited(models / "text", tmp_path / "m", renaming((module, f"{module}base_layer.")))
    assert_refused(source, dst, "a LoRA adapter that is not merged")


def test_prediction_layers_that_a_trainer_dropped_leave_the_config(models, tmp_path, dst):
    source = edited(models / "vl", tmp_path / "m", setting(mtp_num_hidden_layers=1))
    assert any("mtp_num_hidden_layers" in note for note in convert(source, dst).notes)
    assert read_json(dst / "config.json")["text_config"]["mtp_num_hidden_layers"] == 0
    assert verify(dst, source=source).ok
    tensors = load(source) | {"mtp.fc.weight": gaussian(128, 256)}
    whole = save(tmp_path / "whole", tensors, config=read_json(source / "config.json"))
    assert read_source(whole).config == read_json(source / "config.json")
    assert read_source(source, restores_mtp=True).config == read_json(source / "config.json")


def test_lists_that_were_padded_for_prediction_layers_are_trimmed_with_the_count():
    kinds = {"layer_types": ["full_attention"] * 3, "mlp_layer_types": ["dense"] * 3}
    config, _ = without_mtp({"num_hidden_layers": 2, "num_nextn_predict_layers": 1} | kinds)
    assert transformers.Step3p7TextConfig(**config).layer_types == ["full_attention"] * 2


@pytest.mark.parametrize("key", ["num_key_value_heads", "intermediate_size", "vocab_size"])
def test_a_size_that_is_null_is_taken_from_the_tensors(models, tmp_path, dst, key):
    source = edited(models / "text", tmp_path / "m", setting(**{key: None}))
    assert any(key in note for note in convert(source, dst, format="fp8").notes)
    assert read_json(dst / "config.json") == read_json(models / "text-fp8" / "config.json")
    assert verify(dst, source=source).ok
    assert diff(source, dst).ok


FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize(
    ("kinds", "layers", "leave_out"),
    [([FULL] * 3, 2, ()), ([FULL], 2, ()), ([FULL, SLIDING], 1, "model.layers.1.*")],
)
def test_a_list_of_layers_is_fitted_to_the_tensors(models, tmp_path, dst, kinds, layers, leave_out):
    edit = setting(layer_types=kinds, num_hidden_layers=layers, sliding_window=None)
    source = edited(models / "text", tmp_path / "m", edit)
    convert(source, dst, leave_out=leave_out)
    assert transformers.AutoConfig.from_pretrained(dst).layer_types == [FULL] * layers
    assert verify(dst, source=source).ok
    uneven = edited(dst, tmp_path / "uneven", edit)
    assert not verify(uneven).ok
    with pytest.raises(Exception, match="layer_types"):
        transformers.AutoConfig.from_pretrained(uneven)


def test_a_list_that_does_not_show_which_layers_were_pruned_stops(models, tmp_path, dst):
    source = edited(models / "text", tmp_path / "m", setting(layer_types=[FULL, SLIDING, FULL]))
    assert_refused(source, dst, "layer_types is a list of 3, but the config has 2 layers")


def test_a_null_that_loaders_fill_in_rightly_stays(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "m")
    config = read_json(tmp_path / "m" / "config.json")
    assert config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]
    source = edited(tmp_path / "m", tmp_path / "null", setting(head_dim=None))
    assert read_source(source).config["head_dim"] is None


def test_a_tied_head_that_differs_stops_until_the_user_chooses(models, tmp_path, dst):
    source = edited(models / "text", tmp_path / "m", setting(tie_word_embeddings=True))
    assert_refused(source, dst, "differs from the embedding")
    convert(source, dst, leave_out="lm_head.weight")
    assert "lm_head.weight" not in load(dst)
    convert(source, tmp_path / "untied", config_from=models / "text", format="fp8")
    untied = load(tmp_path / "untied")["lm_head.weight"]
    assert torch.equal(untied, load(source)["lm_head.weight"])


def test_fp32_weights_in_safetensors_get_the_note_on_rounding(tmp_path):
    tiny_model("mistral").float().save_pretrained(tmp_path)
    assert any("With --round-to-bf16" in note for note in plan(tmp_path).notes)
    assert not any("are fp32" in note for note in plan(tmp_path, round_to_bf16=True).notes)


def test_a_tied_embedding_that_was_saved_as_the_head_gets_its_name(tmp_path, dst):
    (model := tiny_model("llama")).save_pretrained(tmp_path / "whole")
    model.config.save_pretrained(source := tmp_path / "m")
    save_model(model, source / "model.safetensors")
    assert "model.embed_tokens.weight" not in load(source)
    convert(source, dst)
    assert torch.equal(load(dst)["model.embed_tokens.weight"], model.lm_head.weight)
    assert verify(dst, source=source).ok
