"""`dequantize` and `--requantize` give experts the layout that their readers need."""

import pytest
import torch
import transformers

from fp8convert import convert, dequantize, diff, verify
from fp8convert.engines.evidence import stored
from tests.checkpoints import edited, load, read_json
from tools.sweep import tiny
from tools.sweep.outputs import WAY_BACK

FAMILIES = pytest.mark.parametrize("family", ["granitemoe", "llama4_text"])


def assert_same_tensors(folder, source):
    ours, theirs = load(folder), load(source)
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_in_the_sweep_transformers_loaded_every_dequantized_model_whole():
    tried = {
        family: entry.get(WAY_BACK)
        for family, entry in stored()["families"].items()
        if entry.get("default") and isinstance(entry["transformers"], dict)
    }
    assert {family: fault for family, fault in tried.items() if fault is not True} == {}


@FAMILIES
@pytest.mark.parametrize("options", [{}, {"scheme": "channel", "max_shard_size": "300KB"}])
def test_dequantize_gives_the_source_back(tiny_source, tmp_path, dst, family, options):
    convert(
        source := tiny_source(family), dst, engine="vllm", **options
    )  # FP8 holds its weights exactly
    assert any(".experts.1." in name for name in load(dst))
    dequantize(dst, back := tmp_path / "back")
    assert_same_tensors(back, source)
    assert read_json(back / "config.json") == read_json(source / "config.json")


@FAMILIES
def test_requantizing_for_transformers_joins_the_experts(tiny_source, tmp_path, dst, family):
    convert(source := tiny_source(family), dst)
    convert(dst, ours := tmp_path / "requantized", requantize=True, engine="transformers")
    assert verify(ours, source=source).engines[-1].loads
    models = (transformers.AutoModelForCausalLM.from_pretrained(one) for one in (ours, source))
    found, expected = (model.state_dict() for model in models)
    assert all(torch.equal(found[name].to(value.dtype), value) for name, value in expected.items())


@pytest.mark.parametrize(
    ("family", "split", "fused"),
    [
        ("hy_v4", {"engine": "sglang"}, {"engine": "vllm"}),
        (
            "qwen3_vl_moe",
            {"format": "fp8", "rules": {"experts": {"write": "split"}}},
            {"engine": "vllm", "rules": {"experts": {}}},
        ),
    ],
)
def test_requantizing_joins_quantized_experts_too(tiny_source, tmp_path, dst, family, split, fused):
    convert(source := tiny_source(family), dst, **split)
    convert(dst, joined := tmp_path / "joined", requantize=True, **fused)
    convert(source, direct := tmp_path / "direct", engine="vllm")
    ours, theirs = load(joined), load(direct)
    assert {name: t.shape for name, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    assert diff(joined, direct, level="values").ok


def test_split_experts_in_bf16_are_no_yes_for_transformers(tiny_source, tmp_path, dst):
    def split(tensors, config):
        for name in [name for name in tensors if name.endswith("put_linear.weight")]:
            parts = ["gate_proj", "up_proj"] if "input" in name else ["down_proj"]
            for index, expert in enumerate(tensors.pop(name)):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    tensors[f"{name.rsplit('.', 2)[0]}.experts.{index}.{part}.weight"] = (
                        rows.clone()
                    )

    convert(tiny_source("granitemoe"), dst, engine="transformers")
    result = verify(edited(dst, tmp_path / "split", split), engine="transformers")
    assert (result.ok, "leaves split ones random" in result.engines[0].reason) == (False, True)


@pytest.mark.parametrize("inner", [128, 256])
def test_square_experts_come_back_the_way_round_that_transformers_takes_them(tmp_path, dst, inner):
    config = tiny.config_of("qwen3_vl_moe")
    config["text_config"]["moe_intermediate_size"] = inner
    loader = transformers.Qwen3VLMoeForConditionalGeneration
    source = loader._from_config(loader.config_class.from_dict(config), dtype=torch.bfloat16)
    source.save_pretrained(tmp_path / "src")
    convert(tmp_path / "src", dst)
    dequantize(dst, tmp_path / "back")
    found = loader.from_pretrained(tmp_path / "back").state_dict()
    for name, weight in source.state_dict().items():
        assert (found[name] - weight).float().norm() <= 0.03 * weight.float().norm(), name
