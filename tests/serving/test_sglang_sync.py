"""A running SGLang takes a `quantize_named` stream in the block scheme, and in no other of FP8."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp8convert import Fp8ConvertError, convert, in_buckets, quantize_named
from tests.serving.test_answers import TOKENS
from tools.sweep import tiny

pytestmark = pytest.mark.parametrize("engine", ["sglang"])


def trained(source):
    """The model after a step that changes every tensor, and every scale."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 1.5 + torch.randn_like(parameter) / 4
    return model


def send(ask, stream, served):
    files = []
    for bucket in in_buckets(stream, "200kB"):
        files.append(served.with_name(f"{len(files)}.pt"))
        torch.save(bucket, files[-1])
    return ask("synced", folder=served, tokens=TOKENS, buckets=files)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("llama", {}),
        ("qwen3_moe", {"scheme": "block", "engine": "sglang"}),
        ("qwen3_moe", {"format": "compressed-tensors"}),
    ],
    ids=str,
)
def test_the_logits_are_those_of_the_new_checkpoint(ask, engine, family, options, tmp_path):
    source, served, new = tiny.saved(family, tmp_path), tmp_path / "served", tmp_path / "new"
    convert(source, served, **options)
    model = trained(source)
    found = send(ask, quantize_named(model, like=served, engine=engine), served)
    assert "error" not in found, found

    model.save_pretrained(tmp_path / "trained")
    convert(tmp_path / "trained", new, **options)
    assert found["after"] == ask("logits", folder=new, tokens=TOKENS)["logits"]
    assert found["after"] != found["before"]


@pytest.mark.parametrize("scheme", ["channel", "tensor"])
def test_we_refuse_the_schemes_that_it_would_raise_on(ask, engine, scheme, tmp_path):
    source, served = tiny.saved("qwen3", tmp_path), tmp_path / "served"
    convert(source, served, scheme=scheme, engine=engine)
    model = trained(source)
    with pytest.raises(Fp8ConvertError, match="--scheme block --engine sglang"):
        next(quantize_named(model, like=served, engine=engine))
    assert "'weight_loader'" in send(ask, quantize_named(model, like=served), served)["error"]
