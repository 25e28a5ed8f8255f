"""Tiny models that transformers saved must load back into transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fp8convert import convert
from tests.models import FAMILIES, tiny_model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_loaded_weight_is_within_fp8s_error(tmp_path, dst, family):
    source = tiny_model(family)
    source.save_pretrained(tmp_path / "src", max_shard_size="1MB")
    assert not convert(tmp_path / "src", dst).warnings
    model, info = AutoModelForCausalLM.from_pretrained(
        dst, output_loading_info=True, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    assert not any(info.values())
    loaded = model.state_dict()
    for name, weight in source.state_dict().items():
        error = (loaded[name].float() - weight.float()).norm()
        if "proj" in name and weight.ndim > 1:
            assert 0.02 < error / weight.float().norm() < 0.03, name
        else:
            assert error == 0, name


@pytest.mark.parametrize("keep", [(), ("layers.0.*o_proj", "layers.1")])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_skip_list_fits_the_tensors(tmp_path, dst, monkeypatch, family, keep):
    # A CPU load ignores the list. Without this check of the hardware, the GPU's load path runs.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    tiny_model(family).save_pretrained(tmp_path / "src")
    convert(tmp_path / "src", dst, keep=keep)
    model, info = AutoModelForCausalLM.from_pretrained(dst, output_loading_info=True)
    assert not any(info.values())
    assert any(weight.dtype == torch.float8_e4m3fn for weight in model.parameters())
