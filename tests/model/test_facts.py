"""The facts about families, against the installed transformers."""

import json
from copy import deepcopy

import pytest
import transformers

from fp8convert.compare.configs import Effect, changes_between, differing
from fp8convert.model.settings import BOOKKEEPING
from fp8convert.storage.trainers.in_memory import RENAMED
from tools.facts.__main__ import DATA, probed
from tools.facts.renaming import is_renamed
from tools.sweep import tiny


def built(config, whole=True):
    parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(deepcopy(config))
    return json.loads(parsed.to_json_string(use_diff=not whole))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_stored_facts_are_what_transformers_gives(family):
    facts, layout = json.loads(json.dumps(probed(family)))
    assert facts[family] == json.loads((DATA / "defaults.json").read_bytes())[family]
    assert layout == json.loads((DATA / "layouts.json").read_bytes())[family]


@pytest.mark.parametrize(
    ("family", "renamed"),
    [("llava", True), ("voxtral", True), ("qwen3_moe", False), ("mixtral", False)],
)
def test_the_stored_list_of_renamed_families_is_what_transformers_gives(family, renamed):
    assert is_renamed(family) == (family in json.loads(RENAMED.read_bytes())) == renamed


@pytest.mark.parametrize("family", ["mistral", "qwen3", "deepseek_v3", "gemma3", "qwen3_next"])
def test_leaving_a_key_out_is_a_change_just_if_transformers_then_builds_another_config(family):
    config, outcomes = built(tiny.config_of(family)), set()
    for key in config.get("text_config", config).keys() - {"model_type"}:
        shorter = deepcopy(config)
        del shorter.get("text_config", shorter)[key]
        try:
            paths = [path for path, _, _ in differing(config, built(shorter))]
        except Exception:  # the other keys do not fit its default
            paths = [(key,)]
        changed = any(not BOOKKEEPING.fullmatch(path[-1]) for path in paths)
        assert bool(list(changes_between(config, shorter))) == changed, key
        outcomes.add(changed)
    assert outcomes == {True, False}


_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32}
_MROPE = {"type": "mrope", "mrope_section": [16, 24, 24]}
# Keys in the spellings of these families' releases.
RELEASED = {
    "qwen2": {"rope_theta": 1e6, "sliding_window": 32768, "torch_dtype": "bfloat16"},
    "deepseek_v3": {"rope_scaling": _YARN, "ep_size": 1, "scoring_func": "sigmoid"},
    "gemma3_text": {"rope_local_base_freq": 2e4, "rope_theta": 5e5, "sliding_window_pattern": 2},
    "qwen2_5_vl": {"hidden_size": 2048, "num_attention_heads": 16, "rope_scaling": _MROPE},
    "qwen3_next": {"full_attention_interval": 2, "partial_rotary_factor": 0.5},
    "phi3": {"partial_rotary_factor": 0.75, "rope_scaling": None},
    "t5": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    "minimax_m2": {"rotary_dim": 64, "head_dim": 128},
    "nemotron_h": {"hybrid_override_pattern": "M-M*E", "num_hidden_layers": 5},
    "glm_moe_dsa": {"head_dim": 192, "qk_rope_head_dim": 64},
    "llama4_text": {"num_hidden_layers": 8, "interleave_moe_layer_step": 2, "no_rope_layers": []},
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 64,
    },
    "gemma4_text": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
    },
}


@pytest.mark.parametrize("family", RELEASED)
def test_a_release_means_the_same_after_transformers_has_saved_it(family):
    config = {"model_type": family} | RELEASED[family]
    config |= {"vision_config": {}} if family.endswith("_vl") else {}
    assert list(changes_between(config, built(config, whole=False))) == []


@pytest.mark.parametrize(
    ("change", "effect"),
    [
        ({"hidden_size": 4096.0}, Effect.SHAPE),
        ({"attention_bias": 0}, Effect.SHAPE),
        ({"num_key_value_heads": 8}, Effect.SHAPE),
        ({"rope_scaling": {"type": "default"}}, Effect.SETTING),  # this replaces the theta too
        ({"rope_theta": 1e4}, Effect.SETTING),  # older engines read this one
        ({"sliding_window": 16}, Effect.SETTING),
        ({"pad_token_id": 32000}, Effect.SETTING),
        ({"use_cache": None}, Effect.SETTING),
        ({"max_position_embeddings": 2048.0}, Effect.SETTING),
        ({"initializer_range": None}, Effect.SETTING),
        ({"pad_token_id": 0}, Effect.REMARK),
        ({"trained_by": "us"}, Effect.REMARK),
    ],
)
def test_a_change_weighs_by_what_it_does(change, effect):
    config = {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5}}
    assert max(one.effect for one in changes_between(config, config | change)) is effect


@pytest.mark.parametrize(("family", "derives"), [("mixtral", True), ("ministral", False)])
def test_head_dim_may_be_left_out_only_where_the_model_derives_it(family, derives):
    config = {"model_type": family, "hidden_size": 256, "num_attention_heads": 2}
    assert (not list(changes_between(config | {"head_dim": 128}, config))) == derives


def test_in_a_family_that_transformers_lacks_every_setting_counts():
    config = {"model_type": "novel", "temperature_of_gates": 2, "use_cache": True}
    (change,) = changes_between(config, {"model_type": "novel"})
    assert (change.effect, change.subject) == (Effect.SETTING, "temperature_of_gates")
