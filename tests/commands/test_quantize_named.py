import pytest
import torch

from fp8convert import Fp8ConvertError, convert, quantize_named
from tests.checkpoints import decoder, load, raw
from tests.models import tiny_model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"keep": ["layers.0.*.v_proj", "up_proj"], "recipe": "qwen"}),
        ("qwen3", {"scheme": "tensor"}),
        ("qwen3", {"scheme": "mx", "format": "compressed-tensors"}),
        ("mixtral", {"scheme": "channel"}),
        ("deepseek_v32", {"keep": "experts.down_proj", "round_to_bf16": True}),
        ("qwen3_vl_moe", {}),
        ("qwen3_vl_moe", {"engine": "transformers", "block": "64x128"}),
        ("gpt_oss", {}),
    ],
)
def test_it_yields_what_convert_writes(tmp_path, dst, family, options):
    model = tiny_model(family)
    model.save_pretrained(tmp_path / "src", save_original_format=False)
    convert(tmp_path / "src", dst, **options)
    ours, written = (
        dict(quantize_named(model.state_dict().items(), model.config, **options)),
        load(dst),
    )
    assert ours.keys() == written.keys()
    for name, tensor in written.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert (raw(ours[name]) == raw(tensor)).all(), name


def test_each_tensor_is_yielded_before_the_next_is_asked_for():
    asked = []
    stream = quantize_named(
        (asked.append(name) or (name, torch.nn.Parameter(t)) for name, t in decoder().items())
    )
    for name, tensor in stream:
        assert name.startswith(asked[-1])
        assert not tensor.requires_grad


def test_a_pattern_that_matches_nothing_or_splits_the_experts_is_an_error():
    with pytest.raises(Fp8ConvertError, match="matches no tensor"):
        list(quantize_named(decoder(), keep="dwon_proj"))
    experts = {f"mlp.experts.{i}.up_proj.weight": torch.ones(128, 128) for i in range(3)}
    with pytest.raises(Fp8ConvertError, match="needs one precision"):
        list(quantize_named(experts, keep="experts.2"))
