import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8convert import Fp8ConvertError, convert, dequantize
from tests.checkpoints import CONFIG, UP, edited, gaussian, load, read_json, save
from tests.models import tiny_model


@pytest.mark.parametrize(
    "stored", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu]
)
@pytest.mark.parametrize("block", [(128, 128), (96, 48), (1, 16)])
def test_any_block_and_scale_dtype_gives_code_times_scale(tmp_path, dst, stored, block):
    codes = (gaussian(576, 1100) * 4000).to(torch.float8_e4m3fn)
    scales = (gaussian(-(-576 // block[0]), -(-1100 // block[1])).abs() + 0.01).to(stored)
    config = CONFIG | {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    tensors = {
        UP: codes,
        f"{UP}_scale_inv": scales,
        UP.replace("weight", "input_scale"): torch.ones(()),
    }
    dequantize(save(tmp_path / "src", tensors, shards=3, config=config), dst, max_memory="1MB")
    spread = (
        scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:576, :1100]
    )
    assert load(dst).keys() == {UP}
    assert torch.equal(load(dst)[UP], (codes.float() * spread).bfloat16())
    assert read_json(dst / "config.json") == CONFIG


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "mixtral"])
def test_transformers_loads_the_result_as_a_plain_model(tmp_path, dst, family):
    tiny_model(family).save_pretrained(tmp_path / "src", save_original_format=False)
    convert(tmp_path / "src", tmp_path / "fp8", scheme="channel")
    assert dequantize(tmp_path / "fp8", dst).written
    assert not dequantize(tmp_path / "fp8", dst).written
    model, info = AutoModelForCausalLM.from_pretrained(dst, output_loading_info=True)
    assert not any(info.values())
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda t, c: c["quantization_config"].update(weight_block_size=[64, 64]),
            "in 64x64 blocks needs",
        ),
        (
            lambda t, c: t[UP].view(torch.uint8)[300, 7:8].fill_(0xFF),
            rf"{UP} has NaN at \[300, 7\]",
        ),
        (lambda t, c: t.update({n: t[n].bfloat16() for n in t}), "has no e4m3 weight"),
        (lambda t, c: t[f"{UP}_scale_inv"].neg_(), "negative or not finite"),
        (lambda t, c: t.update({UP: t[UP].view(torch.float8_e5m2)}), "only e4m3fn can be read"),
    ],
)
def test_a_checkpoint_that_cannot_be_read_is_refused(src, tmp_path, dst, edit, message):
    convert(src, tmp_path / "fp8")
    with pytest.raises(Fp8ConvertError, match=message):
        dequantize(edited(tmp_path / "fp8", tmp_path / "broken", edit), dst)
    assert not dst.exists()
