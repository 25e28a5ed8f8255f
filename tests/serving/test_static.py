"""The real vLLM runs static outputs with our scales, and `eval` predicts what that costs."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8convert import convert, eval
from fp8convert.evaluate.texts import FOR_EVAL, FOR_ROUNDING, built_in
from fp8convert.evaluate.windows import tokenize
from fp8convert.storage.sources import locate
from tests.checkpoints import edited, load
from tests.models import add_tokenizer, tiny_model
from tests.serving.inside.values import logit_error
from tests.serving.test_answers import BROKEN, RIGHT, error_in
from tools.sweep import tiny

VLLM = pytest.mark.parametrize("engine", ["vllm"])
TOKENS = 1024


def shrink_the_input_scales(tensors, config):
    tensors.update({name: t / 64 for name, t in tensors.items() if name.endswith("input_scale")})


def in_vllm(ask, folder, source, windows, scratch):
    """Its KL from the source, and the input scales that its layers hold."""
    found = ask("prompt_logits", folder=folder, windows=[w.tolist() for w in windows], file=scratch)
    assert "error" not in found, found
    model, each = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32), []
    for window, logits in zip(windows, torch.load(scratch), strict=True):
        with torch.no_grad():
            theirs = model(window[None]).logits[0, :-1].log_softmax(-1)
        each.append((theirs.exp() * (theirs - logits.float().log_softmax(-1))).sum(-1))
    return torch.cat(each).mean().item(), found["input_scales"]


@VLLM
@pytest.mark.parametrize("scheme", ["block", "nvfp4"])
def test_vllms_own_logits_show_the_gain_of_calibration(ask, engine, scheme, tmp_path):
    source, text = tmp_path / "source", tmp_path / "text.txt"
    tiny_model("qwen3").save_pretrained(source)
    add_tokenizer(source)
    text.write_text(next(built_in(FOR_ROUNDING).pieces())[:4000])
    convert(source, tmp_path / "plain", scheme=scheme)
    convert(source, tmp_path / "out", scheme=scheme, calibrate=True, calibration_text=text)
    windows = tokenize(built_in(FOR_EVAL), locate(source), 128).windows()
    plain, calibrated = (
        in_vllm(ask, tmp_path / name, source, windows, tmp_path / "logits.pt")[0]
        for name in ("plain", "out")
    )
    assert calibrated < 0.8 * plain


@VLLM
def test_eval_gives_the_kl_of_vllms_own_logits(ask, engine, smollm, tmp_path, dst):
    convert(smollm, dst, activations="static")
    windows = tokenize(built_in(FOR_EVAL), locate(smollm), TOKENS).windows()
    kl, held = in_vllm(ask, dst, smollm, windows, tmp_path / "logits.pt")
    for name, scale in load(dst).items():
        if name.endswith("input_scale"):
            for part in "q_proj", "k_proj", "v_proj":
                name = name.replace(f".{part}", ".qkv_proj")
            name = name.replace(".up_proj", ".gate_proj").replace(".gate_proj", ".gate_up_proj")
            assert held[name] == scale.item(), name
    assert len(held) == 4 * 30

    ours = eval(dst, source=smollm, max_tokens=TOKENS, activations=True)
    weights_only = eval(dst, source=smollm, max_tokens=TOKENS, activations=False).kl
    print(f"KL: vLLM {kl:.4f}, eval {ours.kl:.4f}, without activations {weights_only:.4f}")
    assert ours.activation_scales == "static"
    assert ours.kl == pytest.approx(kl, rel=0.2)
    assert weights_only != pytest.approx(kl, rel=0.2)

    clipped = edited(dst, tmp_path / "clipped", shrink_the_input_scales)
    assert in_vllm(ask, clipped, smollm, windows[:1], tmp_path / "logits.pt")[0] > 10 * kl


@VLLM
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"scheme": "channel"}),
        ("qwen3_moe", {}),
        ("qwen3", {"format": "fp8"}),
        ("qwen3", {"format": "modelopt"}),
    ],
    ids=str,
)
def test_each_format_gives_the_sources_logits_by_our_scales(
    ask, engine, family, options, tmp_path, dst
):
    add_tokenizer(source := tiny.saved(family, tmp_path))
    convert(source, dst, engine=engine, activations="static", **options)
    assert error_in(ask, dst, source) < RIGHT
    assert error_in(ask, edited(dst, tmp_path / "broken", shrink_the_input_scales), source) > BROKEN


@VLLM
def test_an_fp8_cache_holds_its_keys_and_values_by_our_scales(ask, engine, tmp_path):
    source, errors = tiny.saved("qwen3", tmp_path), []

    def logits(folder, dtype):
        given = {"windows": [list(range(5, 30))], "file": tmp_path / "logits.pt"}
        found = ask("prompt_logits", folder=folder, kv_cache_dtype=dtype, **given)
        return found, torch.load(given["file"])[0]

    for scale in 2**-5, 2**-14:  # the second clips
        scales = {f"layers.{n}.self_attn.{kind}_scale": scale for n in (0, 1) for kind in "kv"}
        (file := tmp_path / "kv.json").write_text(json.dumps(scales))
        out = tmp_path / str(scale)
        convert(source, out, engine=engine, kv_cache="static", kv_scales=file)
        found, rounded = logits(out, "fp8")
        assert (found["cache_bytes"], [*found["kv_scales"].values()]) == ([1], [[scale] * 2] * 2)
        errors.append(logit_error(rounded, logits(out, "bfloat16")[1]))
    assert 0 < errors[0] < RIGHT < BROKEN < errors[1]
