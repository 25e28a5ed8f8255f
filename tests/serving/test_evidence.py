"""A short sweep: the engines still do what the package's evidence says."""

import pytest
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from fp8convert import convert, plan, verify
from fp8convert.engines.evidence import stored
from tests.checkpoints import edited
from tests.serving.engine import version_of
from tools.sweep import tiny
from tools.sweep.judging import fault_of
from tools.sweep.outputs import without_calibration
from tools.sweep.running import results_of

BOTH = pytest.mark.parametrize("engine", ["vllm", "sglang"])


@BOTH
@pytest.mark.parametrize(
    "family", ["llama", "falcon_h1", "granitemoehybrid", "gemma4_text", "step3p5"]
)
def test_a_family_loads_as_recorded(ask, engine, family, tmp_path):
    assert version_of(engine) == stored()["engines"][engine]
    found = results_of(ask, engine, family, tiny.saved(family, tmp_path), tmp_path / "answers.json")
    assert found[engine] == stored()["families"][family][engine]


@pytest.mark.parametrize("engine", ["vllm"])
@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt"])
def test_a_run_of_w4a4_fails_if_an_input_scale_is_not_the_calibrated_one(
    ask, engine, format, tmp_path, dst
):
    def invert_one(tensors, _):
        name = next(name for name in tensors if "o_proj.input_" in name)
        tensors[name] = 1 / tensors[name]

    source = tiny.for_fp4(tiny.saved("qwen3", tmp_path))
    with without_calibration():
        convert(source, dst, scheme="nvfp4", activations="static", format=format, engine=engine)
    outputs = dst, edited(dst, tmp_path / "inverted", invert_one)
    found = ask("load", source=source, outputs=[(one, None, "all") for one in outputs])
    right, wrong = (fault_of(one["gpu"], found["source"]) for one in found["outputs"])
    assert right is None
    assert "o_proj.input_" in wrong.text


@BOTH
def test_fused_weights_off_the_grid_are_refused_or_silently_misread(ask, engine, tmp_path, dst):
    """SmolLM2's shapes. With 128x128 blocks vLLM even answers, from scales in the wrong places."""
    sizes = {"hidden_size": 576, "intermediate_size": 256, "head_dim": 64, "vocab_size": 512}
    config = Qwen3Config(num_hidden_layers=1, num_attention_heads=9, num_key_value_heads=3, **sizes)
    model = Qwen3ForCausalLM(config).to(torch.bfloat16)
    for matrix in (parameter for parameter in model.parameters() if parameter.ndim == 2):
        matrix.data.copy_(tiny.exact_in_fp8(matrix.shape))
    model.save_pretrained(source := tmp_path / "source")
    convert(source, dst, block="128x128")
    convert(source, fitting := tmp_path / "fitting")
    found = ask(
        "load", source=source, outputs=[(dst, (128, 128), False), (fitting, (64, 64), False)]
    )
    ragged, right = (fault_of(one["gpu"], found["source"]) for one in found["outputs"])
    assert {"vllm": "wrong values into self_attn.qkv_proj", "sglang": "raises"}[
        engine
    ] in ragged.text
    assert right is None
    assert not verify(dst, engine=engine).ok
    assert plan(source, engine=engine).engines[0].loads
