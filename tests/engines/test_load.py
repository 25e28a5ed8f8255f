"""`verify --load`, with the real transformers. vLLM's turn is in tests/serving."""

import sys
import venv

import pytest

from fp8convert import Fp8ConvertError, convert, verify
from tests.checkpoints import edited
from tests.cli.process import run
from tools.sweep import tiny


@pytest.fixture
def converted(tmp_path, dst):
    convert(tiny.saved("qwen3_moe", tmp_path), dst)
    return dst


def test_a_good_checkpoint_passes_and_none_of_its_code_is_run(converted, tmp_path):
    def name_own_code(tensors, config):
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}

    folder = edited(converted, tmp_path / "own", name_own_code)
    for name in "own.py", "torch.py":
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    done = run("verify", folder, "--load", "transformers")
    assert done.returncode == 0, done.stderr
    assert "no value was read" in done.stdout
    assert not (tmp_path / "ran").exists()


def test_what_is_missing_unexpected_and_misshapen_is_reported(converted, tmp_path):
    def damage(tensors, config):
        del tensors[f"{attention}.o_proj.weight_scale_inv"]
        config["quantization_config"]["modules_to_not_convert"].append(f"{attention}.q_proj")
        tensors["model.norm.weight"] = tensors["model.norm.weight"][:100]
        tensors["value_head.weight"] = tensors["model.norm.weight"].clone()

    attention = "model.layers.0.self_attn"
    result = verify(edited(converted, tmp_path / "broken", damage), load="transformers")
    assert result.load.missing == (f"{attention}.o_proj.weight_scale_inv",)
    assert result.load.misshapen == ("model.norm.weight",)
    assert {one.tensor: one.severity for one in result.findings if "no place" in one.text} == {
        f"{attention}.q_proj.weight_scale_inv": "error",
        "value_head.weight": "warning",
    }
    assert not result.ok
    assert (result.engines[-1].verdict, result.engines[-1].evidence) == ("no", "ran")


def test_an_engine_that_is_absent_or_has_changed_is_an_error_and_no_verdict(converted, tmp_path):
    venv.create(tmp_path / "env")
    words = "verify", converted, "--load", "vllm", "--python", tmp_path / "env/bin/python"
    done = run(*words)
    assert (done.returncode, "vllm is not installed" in done.stderr) == (2, True)

    [site] = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "vllm-9.0.dist-info").mkdir()
    (site / "vllm-9.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    done = run(*words)
    assert (done.returncode, "vllm 9.0 cannot judge" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load": "sglang"}, "Choose transformers or vllm"),
        ({"python": sys.executable}, "--python is for --load"),
        ({"load": "vllm", "python": "/no/python"}, "is no program"),
        ({"load": "vllm", "python": "false"}, "ended with no answer"),
    ],
)
def test_wrong_options_are_named(src, dst, options, message):
    convert(src, dst)
    with pytest.raises(Fp8ConvertError, match=message):
        verify(dst, **options)
