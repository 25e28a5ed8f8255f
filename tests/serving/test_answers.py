"""Converted models run in the real vLLM and the real SGLang, and broken ones are seen to fail."""

import re
import shlex
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8convert import convert, dequantize, plan
from tests.checkpoints import edited
from tests.serving.inside.values import logit_error
from tools.sweep import tiny

BOTH = pytest.mark.parametrize("engine", ["vllm", "sglang"])
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
QUESTION = "What is the capital of France?"
TOKENS = [(i * 37 + 11) % 500 + 3 for i in range(12)]
RIGHT, BROKEN = 0.2, 0.5  # logit errors


def command_in_card(folder, engine):
    [line] = re.findall(rf"^.*{engine}.* MODEL.*$", (folder / "README.md").read_text(), re.M)
    return [str(folder) if word == "MODEL" else word for word in shlex.split(line)]


@pytest.mark.parametrize(
    ("engine", "options"),
    [("vllm", {}), ("vllm", {"scheme": "nvfp4"}), ("sglang", {})],
    ids=str,
)
def test_the_readmes_model_answers_by_the_cards_command(ask, engine, options, smollm, dst):
    assert convert(smollm, dst, **options).device == "cpu"
    reply = ask("answer", command=command_in_card(dst, engine), folder=dst, question=QUESTION)
    assert "The capital of France is Paris" in reply.get("text", ""), reply


@pytest.mark.parametrize("engine", ["sglang"])
def test_sglang_gives_no_answer_from_the_fp8_format_and_we_warn_of_it(ask, engine, smollm, dst):
    assert any("--engine sglang" in text for text in convert(smollm, dst, format="fp8").warnings)
    command = ["python", "-m", "sglang.launch_server", "--model-path", dst]
    assert "Paris" not in ask("answer", command=command, folder=dst, question=QUESTION)["text"]


@pytest.fixture(scope="module")
def granite():
    patterns = ["*.json", "*.txt", "*.md", "*.safetensors"]
    return snapshot_download(GRANITE, revision=GRANITE_REVISION, allow_patterns=patterns)


@pytest.mark.parametrize("engine", ["vllm"])
def test_a_real_mixture_answers_in_vllm(ask, engine, granite, dst):
    convert(granite, dst, engine=engine)
    reply = ask("answer", command=command_in_card(dst, engine), folder=dst, question=QUESTION)
    assert "Paris" in reply.get("text", ""), reply


def test_transformers_refuses_that_mixture_with_commands_that_make_it_answer(
    granite, tmp_path, dst
):
    convert(granite, dst)
    with pytest.raises(ValueError, match=r"fp8convert dequantize.*--engine transformers"):
        AutoModelForCausalLM.from_pretrained(dst)
    folder = tmp_path / "for transformers"
    for command in partial(dequantize, dst), partial(convert, granite, engine="transformers"):
        command(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer("The capital of France is", return_tensors="pt")
        tokens = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt, max_new_tokens=3)
        assert "Paris" in tokenizer.decode(tokens[0])
        shutil.rmtree(folder)


def error_in(ask, folder, source, size=1):
    found = ask("logits", folder=folder, tokens=TOKENS, size=size)
    assert "error" not in found, found
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        expected = model(torch.tensor([found["tokens"]])).logits[0, len(TOKENS) - 1 :]
    return logit_error(torch.tensor(found["logits"]), expected)


CASES = [
    ("qwen3", 1, {}),
    ("qwen3", 1, {"scheme": "channel"}),
    ("qwen3", 2, {"block": "64x64"}),
    ("qwen3_moe", 1, {"format": "compressed-tensors"}),
    ("qwen3_moe", 2, {}),  # a block and a half of each expert on a GPU
]


# Off CUDA, SGLang's DeepSeek applies routed_scaling_factor itself, and its Triton runner once more.
@pytest.mark.parametrize(
    ("engine", "family", "size", "options"),
    [("vllm", "deepseek_v3", 1, {}), *((e, *case) for e in ("vllm", "sglang") for case in CASES)],
    ids=str,
)
def test_the_logits_are_the_sources(ask, engine, family, size, options, tmp_path, dst):
    source = tiny.saved(family, tmp_path)
    [row] = plan(source, engine=engine, **options).engines
    assert (row.verdict, row.evidence, size in row.tensor_parallel) == ("yes", "ran", True)
    convert(source, dst, engine=engine, **options)
    assert error_in(ask, dst, source, size) < RIGHT


@pytest.mark.parametrize("engine", ["vllm"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"scheme": "nvfp4", "format": "modelopt"}),
        ("qwen3_moe", {"scheme": "nvfp4"}),
        ("qwen3_moe", {"experts": "nvfp4"}),
        ("qwen3_moe", {"experts": "mxfp4"}),
    ],
    ids=str,
)
def test_fp4_gives_the_logits_of_a_source_that_it_holds(
    ask, engine, family, options, tmp_path, dst
):
    source = tiny.for_fp4(tiny.saved(family, tmp_path))
    [row] = plan(source, engine=engine, **options).engines
    assert (row.verdict, row.evidence) == ("yes", "ran")
    convert(source, dst, engine=engine, **options)
    assert error_in(ask, dst, source) < RIGHT
    if options == {"scheme": "nvfp4"}:
        assert error_in(ask, edited(dst, tmp_path / "broken", misplace_the_scales), source) > BROKEN


def misplace_the_scales(tensors, config):
    tensors.update(
        {
            name: t.view(torch.uint8).flip(-1).view(t.dtype) if t.itemsize == 1 else t.flip(-1)
            for name, t in tensors.items()
            if "_scale" in name
        }
    )


def swap_the_experts_scales(tensors, config):
    for name in [name for name in tensors if re.search(r"experts\.[02]\..*_scale", name)]:
        other = name.replace("experts.0", "experts.1").replace("experts.2", "experts.3")
        tensors[name], tensors[other] = tensors[other], tensors[name]


@BOTH
@pytest.mark.parametrize(
    ("family", "edit"), [("qwen3", misplace_the_scales), ("qwen3_moe", swap_the_experts_scales)]
)
def test_a_broken_checkpoint_gives_other_logits(ask, engine, family, edit, tmp_path, dst):
    source = tiny.saved(family, tmp_path)
    convert(source, dst)
    assert error_in(ask, edited(dst, tmp_path / "broken", edit), source) > BROKEN
