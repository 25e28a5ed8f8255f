"""A running vLLM takes a `quantize_named` stream, and is then the conversion of the new weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8convert import convert, in_buckets, quantize_named
from tests.live.streams import with_lora
from tests.serving.test_answers import TOKENS
from tools.sweep import tiny

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize("engine", ["vllm"])
@pytest.mark.parametrize(
    ("family", "options", "lora"),
    [
        ("qwen3", {"recipe": "qwen"}, None),
        ("qwen3", {"scheme": "channel"}, {}),
        ("qwen3", {"scheme": "nvfp4"}, None),
        ("qwen3_moe", {}, {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
        ("deepseek_v3", {}, None),
    ],
    ids=str,
)
def test_the_logits_are_those_of_the_new_checkpoint(ask, engine, family, options, lora, tmp_path):
    source, served, new = tiny.saved(family, tmp_path), tmp_path / "served", tmp_path / "new"
    convert(source, served, **options)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    if lora is None:  # a step that changes every tensor, and every scale
        torch.manual_seed(0)
        for parameter in model.parameters():
            parameter.data *= 1.5 + torch.randn_like(parameter) / 4
    else:
        model = with_lora(model, lora_alpha=64, **lora)

    files = []
    for bucket in in_buckets(quantize_named(model, like=served), "200kB"):
        files.append(tmp_path / f"{len(files)}.pt")
        torch.save(bucket, files[-1])
    found = ask("synced", folder=served, tokens=TOKENS, buckets=files)
    assert "error" not in found, found

    (model if lora is None else model.merge_and_unload()).save_pretrained(tmp_path / "trained")
    convert(tmp_path / "trained", new, **options)
    assert found["after"] == ask("logits", folder=new, tokens=TOKENS)
    assert found["after"] != found["before"]
