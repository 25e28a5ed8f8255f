"""A compressed-tensors checkpoint whose groups have different schemes, as the library writes it."""

import pytest
import torch
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization import dequantize as their_dequantize

from fp8convert import convert, dequantize, diff, verify
from fp8convert.formats import FORMATS, read_quant_config
from tests.checkpoints import edited, load, quantization_of
from tests.models import tiny_model

NAMED = "model.layers.1.mlp.down_proj"


@pytest.fixture
def mixed(tmp_path):
    tiny_model("qwen3").save_pretrained(src := tmp_path / "src")
    for scheme in "block", "channel":
        convert(src, tmp_path / scheme, scheme=scheme, format="compressed-tensors", recipe="qwen")

    def mix(tensors, config):
        rows = load(tmp_path / "channel").items()
        tensors |= {name: one for name, one in rows if ".mlp." in name and NAMED not in name}
        groups = {
            "group_0": preset_name_to_scheme("FP8_BLOCK", ["Linear", NAMED]),
            "group_1": preset_name_to_scheme("FP8_DYNAMIC", [r"re:.*\.mlp\..*_proj"]),
        }
        theirs = QuantizationConfig(config_groups=groups).model_dump(mode="json")
        config["quantization_config"]["config_groups"] = theirs["config_groups"]

    return edited(tmp_path / "block", tmp_path / "mixed", mix)


def test_each_weight_is_read_by_its_own_group_as_the_library_reads_it(mixed, tmp_path, dst):
    model, stored = tiny_model("qwen3"), load(mixed)
    apply_quantization_config(model, QuantizationConfig.model_validate(quantization_of(mixed)))
    dequantize(mixed, dst)
    ours = load(dst)
    for name in (name.removesuffix(".weight_scale") for name in stored if "_scale" in name):
        scheme = model.get_submodule(name).quantization_scheme.weights
        scales = stored[f"{name}.weight_scale"].float()
        theirs = their_dequantize(stored[f"{name}.weight"], scales, args=scheme)
        assert torch.equal(ours[f"{name}.weight"], theirs.bfloat16())
    result = verify(mixed, source=tmp_path / "src")
    assert (result.ok, result.findings) == (True, ())


def test_it_is_requantized_to_one_scheme_and_followed_in_all(mixed, tmp_path, dst):
    convert(mixed, dst, requantize=True, scheme="mx")
    assert diff(mixed, dst).ok
    convert(tmp_path / "src", tmp_path / "like", like=mixed, like_base=tmp_path / "src")
    assert diff(mixed, tmp_path / "like").verdict == "bytes"


def test_a_group_that_loses_its_weights_fails(mixed, tmp_path):
    def retarget(_, config):
        config["quantization_config"]["config_groups"]["group_0"]["targets"] = ["Linear"]

    assert verify(edited(mixed, tmp_path / "broken", retarget)).findings[0].tensor.startswith(NAMED)


def test_the_library_reads_the_groups_that_we_write(mixed):
    config = read_quant_config(quantization_of(mixed))
    written = QuantizationConfig.model_validate(FORMATS[config.format].write(config))
    strategies = [group.weights.strategy for group in written.config_groups.values()]
    assert strategies == ["block", "channel"]
