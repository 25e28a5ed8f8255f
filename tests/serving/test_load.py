"""`verify --load`, with the real vLLM in an environment of its own."""

import json
import subprocess
import sys

import pytest

from fp8convert import convert
from tests.checkpoints import edited
from tests.planning.releases import write_deepseek_v3
from tests.serving.engine import environment, isolated, python_of, why_not
from tools.sweep import tiny


def verified(folder, engine="vllm"):
    if reason := why_not(engine):
        pytest.skip(reason)
    words = "verify", folder, "--load", engine, "--python", python_of(engine), "--json"
    done = subprocess.run(
        isolated(sys.executable, "-m", "fp8convert", *words),
        env=environment(folder.parent),
        stdout=subprocess.PIPE,
    )
    return done.returncode, json.loads(done.stdout)


def without_mambas_other_names(tensors, config):
    entries = config["quantization_config"]["modules_to_not_convert"]
    entries[:] = [entry for entry in entries if ".mixer" not in entry]


@pytest.mark.parametrize("family", ["falcon_h1", "granitemoehybrid"])
def test_a_kept_mamba_projection_that_vllm_builds_as_fp8_is_found(family, tmp_path, dst):
    convert(tiny.saved(family, tmp_path), dst)
    code, result = verified(edited(dst, tmp_path / "old", without_mambas_other_names))
    assert code == 1
    assert result["load"]["missing"][0].endswith("mamba.in_proj.weight_scale_inv")
    assert (result["engines"][0]["verdict"], result["engines"][0]["evidence"]) == ("no", "ran")


def test_one_experts_missing_scale_and_a_misshapen_weight_are_found(tmp_path, dst):
    def damage(tensors, config):
        del tensors["model.layers.1.mlp.experts.2.up_proj.weight_scale_inv"]
        tensors[twice] = tensors[twice].repeat(2, 1)

    twice = "model.layers.0.self_attn.q_proj.weight"
    convert(tiny.saved("qwen3_moe", tmp_path), dst)
    code, result = verified(edited(dst, tmp_path / "broken", damage))
    [missing] = result["load"]["missing"]
    assert missing.startswith("model.layers.1.mlp.experts")
    assert missing.endswith("w13_weight_scale_inv")
    assert (code, result["load"]["misshapen"]) == (1, [twice])


@pytest.mark.parametrize(
    "options", [{"scheme": "nvfp4", "format": "modelopt"}, {"experts": "nvfp4"}], ids=str
)
def test_fp4_passes_and_a_missing_global_scale_is_found(options, tmp_path, dst):
    def damage(tensors, _):
        tensors.pop(f"{expert}_global_scale", None)
        tensors.pop(f"{expert}_scale_2", None)

    expert = "model.layers.0.mlp.experts.2.down_proj.weight"
    convert(tiny.saved("qwen3_moe", tmp_path), dst, **options)
    code, result = verified(dst)
    assert (code, result["findings"]) == (0, [])
    [missing] = verified(edited(dst, tmp_path / "broken", damage))[1]["load"]["missing"]
    assert "w2_weight" in missing


@pytest.mark.parametrize("loader", ["vllm", "transformers"])
def test_deepseek_v3_is_judged_with_no_weight_on_disk(loader, tmp_path):
    code, result = verified(write_deepseek_v3(tmp_path / "model"), loader)
    assert (code, result["findings"], result["load"]["ok"]) == (0, [], True)
