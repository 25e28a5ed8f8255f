"""`eval` rounds FP4 activations and the KV cache as the real vLLM does."""

import pytest
import torch

from fp8convert import convert, eval
from fp8convert.evaluate.activations import Activations, static_scales
from fp8convert.evaluate.texts import FOR_EVAL, built_in
from fp8convert.evaluate.windows import tokenize
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.storage.listing import read_listing
from fp8convert.storage.sources import locate
from tests.checkpoints import load
from tests.models import add_tokenizer, tiny_model
from tests.serving.test_static import VLLM, in_vllm

DOWN = "model.layers.0.mlp.down_proj"
TOKENS = 512


@VLLM
def test_fp4_activations_are_those_of_vllms_reference_function(ask, engine, tmp_path, dst):
    tiny_model("qwen3").save_pretrained(source := tmp_path / "source")
    add_tokenizer(source)
    (text := tmp_path / "text.txt").write_text("A few words to calibrate on.")
    convert(source, dst, scheme="nvfp4", activations="static", calibration_text=text)
    model = read_checkpoint(read_listing(locate(dst)))
    inputs = Activations(model, static_scales(model.files, model))
    stored = load(dst)[f"{DOWN}.input_global_scale"].item()
    # Rows from far under the calibrated range to over it, in bf16 as an engine has them.
    values = torch.randn(512, 256, generator=torch.Generator().manual_seed(0))
    values = (values * torch.logspace(-7, 0.5, 512)[:, None] * 448 * 6 / stored).bfloat16().float()
    values[0] = 0
    torch.save(values, file := tmp_path / "inputs.pt")
    assert ask("nvfp4_inputs", file=file, global_scale=stored, out=tmp_path / "out.pt") == {}
    ours = inputs.rounding(f"{DOWN}.weight", model.schemes[f"{DOWN}.weight"])(values)
    torch.testing.assert_close(ours, torch.load(tmp_path / "out.pt"), rtol=1e-6, atol=0)


@VLLM
def test_the_kl_with_an_fp8_cache_is_that_of_vllms_own_logits(ask, engine, smollm, tmp_path, dst):
    # With few weights quantized, most of the KL is the cache's.
    rules = {"groups": [{"match": "layers.5.mlp", "scheme": "channel"}, {"scheme": "bf16"}]}
    (text := tmp_path / "text.txt").write_text(next(built_in("calibration.txt").pieces())[:2000])
    convert(smollm, dst, rules=rules, engine="vllm", kv_cache="static", kv_text=text)
    windows = tokenize(built_in(FOR_EVAL), locate(smollm), TOKENS).windows()
    kl, _ = in_vllm(ask, dst, smollm, windows, tmp_path / "logits.pt")
    ours = eval(dst, source=smollm, max_tokens=TOKENS, gpu="L40S")  # queries keep 16 bits there
    without = eval(dst, source=smollm, max_tokens=TOKENS, activations=True).kl
    print(f"KL: vLLM {kl:.5f}, eval {ours.kl:.5f}, with a cache of 16 bits {without:.5f}")
    assert ours.kv_cache == "static"
    assert ours.kl == pytest.approx(kl, rel=0.2)
    assert without < kl / 2
