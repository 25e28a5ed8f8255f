"""The cache's size is vLLM's. tests/serving/test_cache_size.py holds caches.json against vLLM."""

import json
from pathlib import Path

import pytest

from fp8convert.engines.cache_size import CHECKED, cache_size
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.model.settings import decoder_of
from fp8convert.storage.listing import read_listing
from fp8convert.storage.sources import locate
from tests.checkpoints import decoder, save

# Configs in the shape of well-known models, and the bytes that vLLM asks for LENGTHS.
MODELS = json.loads(Path(__file__).with_name("caches.json").read_bytes())
LENGTHS = 4096, 131072
WAYS = {"bf16": (1, False), "fp8_on_two": (2, True)}
NOVEL = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
NOVEL |= {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}


@pytest.fixture
def size_of(tmp_path):
    save(tmp_path, decoder())

    def size(config, *options, **named):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cache_size(read_checkpoint(read_listing(locate(tmp_path))), *options, **named)

    return size


def config_of(name):
    return MODELS[name]["config"]


@pytest.mark.parametrize("name", MODELS)
def test_a_sequence_takes_the_bytes_that_vllm_asks_for(name, size_of):
    for way, options in WAYS.items():
        size = size_of(config_of(name), *options)
        assert (size.longest, size.is_checked) == (MODELS[name]["longest"], True)
        assert list(map(size.bytes_for, LENGTHS)) == pytest.approx(MODELS[name][way], rel=0.003)


def test_each_family_that_is_called_checked_has_vllms_figures():
    assert {decoder_of(config_of(name))[0] for name in MODELS} == set(CHECKED)


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "gemma-3-27b", "Qwen3.5-27B", "Mistral-7B-v0.1"])
def test_the_tokens_in_a_room_are_the_most_that_fit(name, size_of):
    size = size_of(config_of(name))
    tokens = size.tokens_in(room := 10**9)
    assert size.bytes_for(tokens) <= room < size.bytes_for(tokens + 1)
    assert size.tokens_in(1000) == size.tokens_in(-1) == 0


def test_any_length_fits_once_the_window_of_every_layer_does(size_of):
    assert size_of(config_of("Mistral-7B-v0.1")).tokens_in(10**10) is None


def test_a_plain_decoder_of_another_family_has_a_size_that_is_not_checked(size_of):
    size = size_of(NOVEL)
    assert (size.token_bytes, size.longest, size.is_checked) == (2 * 2 * 256 * 2, None, False)


@pytest.mark.parametrize(
    "config",
    [
        NOVEL | {"architectures": ["NovelForMaskedLM"]},
        NOVEL | {"num_key_value_heads": 2},  # unlike its k_proj
        NOVEL | {"num_hidden_layers": 3},
        NOVEL | {"mamba_d_state": 16},
        NOVEL | {"layer_types": ["full_attention", "novel_attention"]},
        config_of("Qwen2.5-3B") | {"use_sliding_window": True},
        config_of("gemma-3-1b") | {"use_bidirectional_attention": True},
        config_of("Qwen3-0.6B") | {"head_dim": "128"},
    ],
)
def test_an_encoder_or_a_config_that_is_not_understood_has_no_size(config, size_of):
    assert size_of(config) is None


def test_heads_that_the_gpus_cannot_share_have_no_size(size_of):
    assert size_of(config_of("Qwen2.5-VL-7B"), 8) is None
    assert size_of(config_of("Llama-4-Scout"), 10) is None
