"""The figures that `cache_size` is tested with are the real vLLM's."""

import json

import pytest

from tests.engines.test_cache_size import LENGTHS, MODELS, WAYS


@pytest.mark.parametrize("engine", ["vllm"])
@pytest.mark.parametrize("name", MODELS)
def test_vllm_asks_for_the_recorded_bytes(ask, engine, name, tmp_path):
    model = MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(model["config"]))
    narrow = "fp8_ds_mla" if "index_topk" in model["config"] else "fp8"  # as FlashMLA takes it
    for way, (size, fp8) in WAYS.items():
        dtype = narrow if fp8 else "auto"
        found = ask("cache_needs", folder=tmp_path, lengths=LENGTHS, size=size, dtype=dtype)
        assert found == {"longest": model["longest"], "bytes": model[way]}
