import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from fp8convert import Fp8ConvertError, convert, verify
from fp8convert.rounding import streams
from tests.checkpoints import contents, read_json
from tests.models import FAMILIES, add_tokenizer
from tests.output.killing import run_killed_at


def interrupted_at(name, monkeypatch, *arguments, **options):
    answer = streams.Streams._answer

    def until(self, weight, due):
        if name in next(weight.sources()):
            raise KeyboardInterrupt
        answer(self, weight, due)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(streams.Streams, "_answer", until)
        convert(*arguments, **options)


def weights_run(monkeypatch):
    answer, names = streams.Streams._answer, []

    def noting(self, weight, due):
        names.append(next(weight.sources()))
        answer(self, weight, due)

    monkeypatch.setattr(streams.Streams, "_answer", noting)
    return names


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_it_goes_on_after_the_finished_layers_to_the_same_bytes(
    model_of, tmp_path, dst, calibrated, monkeypatch, family
):
    source = model_of(family)
    options = calibrated | {"activations": "static", "kv_cache": "static", "engine": "vllm"}
    convert(source, tmp_path / "whole", **options)
    interrupted_at("layers.1.self_attn.o_proj", monkeypatch, source, dst, **options)
    assert "unfinished conversion" in str(verify(dst))
    with pytest.raises(Fp8ConvertError, match="an unfinished conversion that is not this one"):
        convert(source, dst)
    names = weights_run(monkeypatch)
    result = convert(source, dst, **options)
    assert names[0] == "model.layers.1.self_attn.q_proj.weight"
    assert any("after 1 layer and" in note for note in result.notes)
    assert contents(dst) == contents(tmp_path / "whole")


def test_a_layer_whose_keys_a_later_one_shares_is_run_again(tmp_path, dst, calibrated, monkeypatch):
    sizes = FAMILIES["gemma3_text"] | {
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": ["full_attention"] * 3,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    }
    config, source = AutoConfig.for_model("gemma4_text", **sizes), tmp_path / "source"
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(source)
    add_tokenizer(source)
    convert(source, tmp_path / "whole", **calibrated)
    interrupted_at("layers.2.mlp", monkeypatch, source, dst, **calibrated)
    assert any("after 1 layer and" in note for note in convert(source, dst, **calibrated).notes)
    assert contents(dst) == contents(tmp_path / "whole")


def test_a_source_that_was_trained_on_begins_anew(model_of, tmp_path, dst, calibrated, monkeypatch):
    source = shutil.copytree(model_of("llama"), tmp_path / "source")
    interrupted_at("layers.1.mlp", monkeypatch, source, dst, **calibrated)
    tensors = load_file(source / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"][77, 5] += 0.25
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    convert(source, dst, overwrite=True, **calibrated)
    convert(source, tmp_path / "whole", **calibrated)
    assert contents(dst) == contents(tmp_path / "whole")


def test_a_changed_config_begins_anew(model_of, tmp_path, dst, calibrated, monkeypatch):
    source = shutil.copytree(model_of("llama"), tmp_path / "source")
    interrupted_at("layers.1.mlp", monkeypatch, source, dst, **calibrated)
    config = read_json(source / "config.json") | {"hidden_act": "relu"}
    (source / "config.json").write_text(json.dumps(config))
    convert(source, dst, **calibrated)
    convert(source, tmp_path / "whole", **calibrated)
    assert contents(dst) == contents(tmp_path / "whole")


def zero_a_part(path):
    data = path.read_bytes()
    path.write_bytes(data[:9000] + bytes(512) + data[9512:])


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("[0-9a-f]*", zero_a_part),
        ("[0-9a-f]*", Path.unlink),
        (".states/*", zero_a_part),
        (".states/*", lambda path: path.write_bytes(b"")),
        (".states/*", lambda path: shutil.copy(path, f"{path}.bak")),
    ],
)
def test_a_damaged_file_is_made_again(
    model_of, tmp_path, dst, calibrated, monkeypatch, pattern, damage
):
    convert(model_of("llama"), tmp_path / "whole", **calibrated)
    interrupted_at("layers.1.self_attn.o_proj", monkeypatch, model_of("llama"), dst, **calibrated)
    damage(min(dst.glob(f".*/rounded/*/{pattern}"), key=lambda path: path.stat().st_mtime_ns))
    convert(model_of("llama"), dst, **calibrated)
    assert contents(dst) == contents(tmp_path / "whole")


def test_a_finished_folder_is_compared_and_one_in_the_way_stops_it_at_once(
    model_of, dst, calibrated, monkeypatch
):
    convert(model_of("llama"), dst, **calibrated)
    before = contents(dst)
    assert not convert(model_of("llama"), dst, **calibrated).written
    names = weights_run(monkeypatch)
    with pytest.raises(Fp8ConvertError, match="Add --overwrite"):
        convert(model_of("llama"), dst, scheme="nvfp4", **calibrated)
    assert not names
    assert contents(dst) == before


def test_a_kill_leaves_no_wrong_model_and_resumes(
    model_of, tmp_path, calibrated, monkeypatch, request
):
    """`make faults` takes more steps."""
    monkeypatch.undo()  # the killed processes run the whole check
    source, killed = model_of("llama"), 0
    convert(source, tmp_path / "whole", **calibrated)
    for step in range(0, 90, 5) if request.config.getoption("kills") > 100 else [20]:
        killed += run_killed_at(step, source, dst := tmp_path / str(step), **calibrated)
        if (dst / "config.json").exists():
            assert verify(dst, source=source).ok
        convert(source, dst, **calibrated)
        assert contents(dst) == contents(tmp_path / "whole")
    assert killed
