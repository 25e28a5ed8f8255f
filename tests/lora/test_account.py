"""Each key, tensor and file of an adapter is used, is known not to matter, or stops the run."""

import copy
import dataclasses
import functools
import json
import random
import re
import shlex
import shutil

import peft
import pytest
import torch
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, LlavaConfig

import fp8convert
from fp8convert.commands.prepare import prepare
from fp8convert.lora import config
from fp8convert.lora.side_files import adapters_template
from fp8convert.lora.trained_config import differences
from fp8convert.storage.sources import find_files
from tests.checkpoints import assert_refused, contents, read_json
from tests.lora.training import (
    WEIGHTS,
    changed,
    save_adapter,
    save_base,
    train,
    update_json,
    without,
)
from tests.models import add_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("account")
    model = save_base(folder, "qwen2")
    (folder / "base/chat_template.jinja").write_text("old")
    update_json(folder / "base/tokenizer_config.json", {"eos_token": "#"})
    settings = {"modules_to_save": ["lm_head"], "bias": "all", "trainable_token_indices": [5]}
    save_adapter(folder, train(model, **settings))
    return folder / "base", folder / "adapter"


def test_every_field_of_pefts_config_is_known():
    for field in dataclasses.fields(peft.LoraConfig):
        assert config.fate_of(field.name, True)[1:] != config._UNKNOWN, field.name


def test_a_trainers_checkpoint_converts_as_the_plain_adapter_and_all_is_accounted(made, tmp_path):
    keys = {"use_next": False, "next_config": None, "lorap_lr_ratio": 16, "unsloth_version": "1"}
    adapter = changed(made[1], tmp_path / "adapter", keys | {"purpose": "answers in French"})
    shutil.copytree(made[1], adapter / "checkpoint-5")
    shutil.copytree(made[1], adapter / "ref")
    shutil.copytree(made[0], adapter / "merged")
    shutil.copy(made[0] / "config.json", adapter)
    for name in "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin", "a.gguf":
        (adapter / name).write_bytes(b"x" * 300)
    (adapter / "all_results.json").write_text("{}")
    assert not fp8convert.convert(made[0], tmp_path / "a", lora=adapter).warnings
    fp8convert.convert(made[0], tmp_path / "b", lora=made[1])
    assert contents(tmp_path / "a") == contents(tmp_path / "b")

    account = prepare(made[0], {"lora": adapter})[0].source.listing.account
    files = {str(path.relative_to(adapter)) for path in adapter.rglob("*") if path.is_file()}
    wanted = [*files, *load_file(adapter / WEIGHTS), *read_json(adapter / "adapter_config.json")]
    assert sorted(part.name for part in account if part.input == "adapter") == sorted(wanted)


def add_tensor(name):
    return lambda tensors: tensors.update({name: torch.ones(2, 384)})


MISTRAL = {
    "base_model_class": "MistralForCausalLM",
    "parent_library": "transformers.models.mistral.modeling_mistral",
}
# What the error says, and the changed keys, tensors and files.
STOPS = {
    "key lora_gain: fp8convert does not know": ({"lora_gain": 2}, None, {}),
    "key init_lora_weights: pissa": ({"init_lora_weights": "pissa"}, None, {}),
    "trained on a mistral model": ({"auto_mapping": MISTRAL}, None, {}),
    "for model.layers.1.self_attn.v_proj, which": ({}, without("1.self_attn.v_proj.lora"), {}),
    "for model.layers.0.self_attn.v_proj, model": ({}, without("v_proj.lora"), {}),
    "not load the factors of model.layers.1.": ({"layers_to_transform": [0]}, None, {}),
    "key modules_to_save: it calls for lm_head.weight": ({}, without("lm_head"), {}),
    "key bias: it calls for": ({}, without("1.self_attn.k_proj.bias"), {}),
    "for trained rows of model.embed_tokens": ({}, without("trainable_tokens"), {}),
    "base has no v_head.weight": ({}, add_tensor("v_head.weight"), {}),
    "file vit.safetensors: it may hold weights": ({}, None, {"vit.safetensors": None}),
    "file extra/projector.safetensors": ({}, None, {"extra/projector.safetensors": None}),
    "file extra_state.pt": ({}, None, {"extra_state.pt": None}),
    "file projector_rank0.pt": ({}, None, {"projector_rank0.pt": None}),
    "file head.npz": ({}, None, {"head.npz": None}),
    "file vit/model.safetensors": (
        {},
        None,
        {"vit/model.safetensors": None, "vit/config.json": {"model_type": "siglip_vision_model"}},
    ),
    "PEFT would guess the modules": ({"target_modules": None}, None, {}),
    "its model_type is llama": ({}, None, {"config.json": {"model_type": "llama"}}),
}


@pytest.mark.parametrize(("message", "change"), STOPS.items(), ids=STOPS)
def test_a_stop_names_its_cause_and_a_flag_that_gets_past_it(made, tmp_path, message, change):
    adapter = changed(made[1], tmp_path / "lora", *change[:2])
    for name, keys in change[2].items():
        (path := adapter / name).parent.mkdir(exist_ok=True)
        update_json(path, keys) if keys else save_file({"visual.weight": torch.ones(2)}, path)
    with pytest.raises(fp8convert.Fp8ConvertError, match=re.escape(message)) as error:
        fp8convert.plan(made[0], lora=adapter)
    (glob,) = shlex.split(str(error.value).rpartition("--leave-out")[2][:-1])
    notes = fp8convert.plan(made[0], lora=adapter, leave_out=glob).notes
    assert any(text.startswith("Left out") and glob in text for text in notes)


def test_the_checks_leave_out_what_the_conversion_did_and_stop_where_it_would(made, tmp_path, dst):
    base, adapter = made[0], changed(made[1], tmp_path / "lora")
    fp8convert.convert(base, tmp_path / "before", lora=adapter)
    save_file({"visual.weight": torch.ones(2)}, adapter / "vit.safetensors")
    fp8convert.convert(base, dst, lora=adapter, leave_out="vit.*")
    fp8convert.dequantize(base, tmp_path / "bf16", lora=adapter, leave_out="vit.*")
    checks = [
        lambda out: fp8convert.verify(out, source=base, lora=adapter),
        lambda out: fp8convert.diff(base, out, lora=adapter),
        lambda out: fp8convert.eval(out, source=base, lora=adapter, max_tokens=16),
    ]
    for check in checks:
        assert check(dst).ok
        with pytest.raises(fp8convert.Fp8ConvertError, match=r"vit\.safetensors"):
            check(tmp_path / "before")


def test_a_config_with_other_settings_stops_until_it_is_used(made, tmp_path, dst):
    adapter = changed(made[1], tmp_path / "lora")
    shutil.copy(made[0] / "config.json", adapter)
    update_json(adapter / "config.json", {"max_position_embeddings": 99})
    assert_refused(made[0], dst, f"add --config-from {adapter}", lora=adapter)
    fp8convert.convert(made[0], dst, lora=adapter, config_from=adapter)
    assert read_json(dst / "config.json")["max_position_embeddings"] == 99
    assert (dst / "tokenizer.json").exists()


def test_each_setting_beside_the_adapter_counts_but_not_what_saving_adds():
    base = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    base["vision_config"] = {"model_type": "clip_vision_model"}
    saved = LlavaConfig.from_dict(copy.deepcopy(base)).to_json_string(use_diff=False)
    saved = json.loads(saved) | {"swift_version": "3", "keys_to_ignore_at_inference": ["a"]}
    assert not list(differences(saved, base))
    saved |= {"vision_feature_layer": -1, "image_token_index": 7}
    saved["vision_config"]["hidden_act"] = "relu"
    saved["text_config"]["final_logit_softcapping"] = 30
    assert {key for key, _, _ in differences(saved, base)} == {
        *("vision_feature_layer", "image_token_index"),
        *("vision_config.hidden_act", "final_logit_softcapping"),
    }


def test_other_weights_stop_in_a_folder_with_both_the_base_and_the_adapter(made, tmp_path, dst):
    both = shutil.copytree(made[0], changed(made[1], tmp_path / "both"), dirs_exist_ok=True)
    for name in "vit.safetensors", "spk_dict.pt":
        save_file({"visual.weight": torch.ones(2)}, both / name)
    assert_refused(both, dst, "add --leave-out vit.safetensors.", lora=both)
    fp8convert.convert(both, dst, lora=both, leave_out="vit.safetensors")
    assert (dst / "spk_dict.pt").exists()


def test_an_adapter_in_a_subfolder_stops_until_it_is_merged_or_left_out(made, tmp_path, dst):
    base = shutil.copytree(made[0], tmp_path / "base")
    adapter = changed(made[1], base / "adapter")
    assert_refused(base, dst, f"add --lora {adapter}.")
    assert fp8convert.convert(base, dst, lora=adapter).lora.tensors_updated
    assert not fp8convert.verify(dst, source=base, lora=adapter).findings
    fp8convert.convert(base, tmp_path / "plain", leave_out=f"adapter/{WEIGHTS}")
    assert not (tmp_path / "plain/adapter").exists()


def test_the_bases_template_stays_unless_the_adapters_tokenizer_lacks_its_tokens(made, tmp_path):
    base, adapter = shutil.copytree(made[0], tmp_path / "base"), changed(made[1], tmp_path / "lora")
    (base / "chat_template.jinja").unlink()
    with_tokenizer(base, bos_token="<|user|>")
    update_json(base / "tokenizer_config.json", {"chat_template": "<|user|>"})
    for token, template in ("<|user|>", "<|user|>"), ("<|other|>", None):
        with_tokenizer(adapter, bos_token=token)
        result = fp8convert.convert(base, out := tmp_path / token[2:-2], lora=adapter)
        assert AutoTokenizer.from_pretrained(out).chat_template == template
        assert any("no chat template" in text for text in result.warnings) == (not template)


def with_tokenizer(adapter, **tokens):
    tokenizer = add_tokenizer(adapter)
    tokenizer.add_special_tokens(tokens)
    tokenizer.save_pretrained(adapter)


def template_inside(adapter):
    with_tokenizer(adapter, eos_token="#")
    update_json(adapter / "tokenizer_config.json", {"chat_template": "new"})


def only_a_config(adapter):
    update_json(adapter / "tokenizer_config.json", {"chat_template": "new", "eos_token": "$"})


def own_generation(adapter):
    update_json(adapter / "generation_config.json", {"eos_token_id": [7, 2], "top_k": 5})


def new_end(adapter):
    with_tokenizer(adapter, eos_token="<|end|>", pad_token="<|pad|>")
    (adapter / "chat_template.jinja").write_text("new")


def new_end_and_old_generation(adapter):
    new_end(adapter)
    update_json(adapter / "generation_config.json", {"eos_token_id": 2})


@pytest.mark.parametrize(
    ("change", "template", "end", "ends"),
    [
        (template_inside, "new", 2, 2),
        (only_a_config, "new", 3, [3, 2]),
        (functools.partial(with_tokenizer, eos_token="#"), "old", 2, 2),
        (own_generation, "old", 7, [7, 2]),
        (new_end, "new", 256, [256, 2]),
        (new_end_and_old_generation, "new", 256, [256, 2]),
    ],
)
def test_the_adapters_side_files_win_with_ids_that_agree(
    made, tmp_path, dst, change, template, end, ends
):
    change(adapter := changed(made[1], tmp_path / "lora"))
    fp8convert.convert(made[0], dst, lora=adapter)
    tokenizer, model = AutoTokenizer.from_pretrained(dst), AutoConfig.from_pretrained(dst)
    generation = GenerationConfig.from_pretrained(dst)
    assert tokenizer.apply_chat_template(CHAT, tokenize=False) == template
    assert adapters_template(prepare(made[0], {"lora": adapter})[0].source.files) == template
    assert (model.eos_token_id, generation.eos_token_id) == (end, ends)
    assert tokenizer.eos_token_id == (2 if change is own_generation else end)
    assert (generation.top_k == 5) == (change is own_generation)
    if end == 256:
        assert model.pad_token_id == generation.pad_token_id == tokenizer.pad_token_id == 257
    assert fp8convert.verify(dst, source=made[0], lora=adapter).ok


def test_the_adapters_image_processor_is_not_shadowed_by_the_bases(made, tmp_path, dst):
    base, adapter = shutil.copytree(made[0], tmp_path / "base"), changed(made[1], tmp_path / "lora")
    update_json(base / "processor_config.json", {"image_processor": {"size": 1}, "patch_size": 4})
    update_json(adapter / "preprocessor_config.json", {"size": 2})
    fp8convert.convert(base, dst, lora=adapter)
    assert read_json(dst / "processor_config.json") == {"patch_size": 4}
    assert read_json(dst / "preprocessor_config.json") == {"size": 2}


MODULES = [
    f"{stack}.{layer}.{part}"
    for stack in ("model.layers", "visual.blocks")
    for layer in (0, 1, 11)
    for part in ("attn.q_proj", "attn.qxproj", "mlp.experts.1.up_proj", "mlp.up_proj")
]


def test_the_pattern_that_wins_is_pefts():
    patterns = ["q.proj", r"^model\.layers\.1\.mlp.up_proj$", "1.mlp.up_proj", "roj", "a|up_proj"]
    patterns += [r"layers\.\d+\.attn\.q_proj", r".*1\.attn\.q\w+", r"up_pro\w", "attn.q[x_]proj"]
    for seed in range(20):
        chosen = random.Random(seed).sample(patterns, 4)
        found = config.EndPatterns(chosen)
        for module in MODULES:
            assert (found.first_match(module) or module) == get_pattern_key(chosen, module)


def test_a_pattern_for_each_module_is_tried_only_where_its_numbers_occur(monkeypatch):
    names = [f"model.layers.{n}.experts.{e}.up" for n in range(20, 40) for e in range(50, 70)]
    tried = []

    def regexes(by_entry):
        (source,) = by_entry.values()
        return lambda name: tried.append(name) or re.match(source, name)

    monkeypatch.setattr(config, "Regexes", regexes)
    patterns = config.EndPatterns(f"^{re.escape(name)}" for name in names)
    assert [patterns.first_match(name) for name in names] == [f"^{re.escape(n)}" for n in names]
    assert tried == names


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "1.up_proj"], "exclude_modules": ["11.attn.q_proj"]},
        {"target_modules": r"(?i)MODEL.*\.(q|up)_proj|visual", "exclude_modules": ".*experts.*"},
        {"target_modules": ["up_proj", MODULES[0]], "layers_to_transform": [1]},
        {"target_modules": ["up_proj"], "layers_to_transform": 0, "layers_pattern": "blocks"},
        {"target_modules": ["up_proj", "q_proj"], "modules_to_save": ["mlp"]},
    ],
    ids=str,
)
def test_the_modules_that_a_config_targets_are_pefts(tmp_path, settings):
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {"peft_type": "LORA"}))
    read, theirs = config.AdapterConfig(find_files(tmp_path, False)), peft.LoraConfig(**settings)
    targeted = [module for module in MODULES if read.targets_module(module)]
    assert targeted == [module for module in MODULES if check_target_module_exists(theirs, module)]
    assert targeted
