"""`kernel_for` and `fp8_cache` agree with vLLM's own choices on each NVIDIA generation."""

import json
import re
import subprocess
from itertools import product
from typing import NamedTuple

import pytest

from fp8convert.engines.engines import ENGINES, reads
from fp8convert.engines.gpus import GPUS
from fp8convert.engines.kernels import fp8_cache, kernel_for
from fp8convert.formats import FORMATS
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED, Group, QuantConfig
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.quant.schemes import BLOCK_FP8, MXFP4, NVFP4, SCHEMES, Block, Scheme
from tests.serving.engine import environment, isolated, python_of, why_not

pytestmark = pytest.mark.xdist_group("kernels")
VLLM = ENGINES["vllm"]
NAMES = "A100-80GB", "RTX 4090", "H100", "B200", "B300", "RTX 5090"
WRITTEN = [name for name in VLLM.formats if name != GPT_OSS]
BLOCK_64 = BLOCK_FP8.with_block(Block(64, 64))
SKIPPED = "lm_head", "model.layers.0.mlp.gate"
SIZES = {
    **dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 1024),
    **dict.fromkeys(("num_experts", "num_local_experts"), 32),
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 256,
    "dtype": "bfloat16",
}
CLASSES = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "gpt_oss": "GptOss"}
# The first that matches a class names it: some have two libraries in their names.
LIBRARIES = {
    "DeepGEMM": "DeepGemm",
    "FlashInfer": "FlashInfer|TrtLlm",
    "CUTLASS": "Cutlass",
    **{name: name for name in ("Marlin", "Humming", "Triton")},
}


class Case(NamedTuple):
    format: str
    scheme: Scheme
    activations: str
    routed: bool
    family: str | None = None

    def __str__(self):
        return " ".join(map(str, self))


def cases():
    for format, scheme, routed in product(WRITTEN, [*SCHEMES.values(), BLOCK_64], (False, True)):
        usual = UNQUANTIZED if scheme == NVFP4 else DYNAMIC
        for activations, static in (usual, False), (STATIC, True):
            writer = FORMATS[format]
            is_written = format == FP8 or not writer.why_not([scheme], [])
            is_written = is_written and writer.has_activations(scheme, static)
            if is_written and reads(VLLM, format, scheme, routed, static):
                yield Case(format, scheme, activations, routed)
    yield Case(GPT_OSS, MXFP4, UNQUANTIZED, True)
    yield from (
        Case(FP8, BLOCK_FP8, DYNAMIC, routed, "qwen3_5_moe_text") for routed in (False, True)
    )


def saved(folder, model_type, quantization):
    model = {"model_type": model_type, "architectures": [f"{CLASSES[model_type]}ForCausalLM"]}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps(SIZES | model | {"quantization_config": quantization})
    )
    return str(folder)


def kernel_job(case, folder):
    if case.format == GPT_OSS:
        path = saved(folder, "gpt_oss", {"quant_method": GPT_OSS})
    else:
        groups = (Group(case.scheme, activations=case.activations),)
        if (case.format, case.scheme) == (FP8, MXFP4):
            groups = Group(BLOCK_FP8), *groups
        config = FORMATS[case.format].write(QuantConfig(case.format, groups, skipped=SKIPPED))
        path = saved(folder, "qwen3_moe" if case.routed else "qwen3", config)
    needs = ("other_blocks", "other_expert_blocks") if case.scheme == BLOCK_64 else ()
    pairs = (VLLM.flags[need].split() for need in needs)
    flags = {flag.removeprefix("--").replace("-", "_"): value for flag, value in pairs}
    return {"folder": path, "flags": flags, "routed": case.routed, "family": case.family}


def cache_jobs(format, folder):
    config = QuantConfig(format, (Group(BLOCK_FP8),), skipped=SKIPPED, kv_cache=STATIC)
    path = saved(folder, "qwen3", FORMATS[format].write(config))
    return [{"folder": path, "flags": flags} for flags in ({}, {"kv_cache_dtype": "fp8"})]


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """vLLM needs a process of its own here, since the other tests give it the CPU's platform."""
    if reason := why_not("vllm"):
        pytest.skip(reason)
    scratch = tmp_path_factory.mktemp("kernels")
    jobs = {
        "kernels": [kernel_job(case, scratch / str(n)) for n, case in enumerate(cases())],
        "caches": [job for format in WRITTEN for job in cache_jobs(format, scratch / format)],
    }
    requests = (["choices", jobs | {"capability": GPUS[name].capability}] for name in NAMES)
    done = subprocess.run(
        isolated(python_of("vllm"), "-m", "tests.serving.inside.worker", "kernels"),
        input="\n".join(map(json.dumps, requests)),
        cwd=scratch,
        env=environment(scratch),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(NAMES, map(json.loads, done.stdout.splitlines()), strict=True))


@pytest.mark.parametrize("name", NAMES)
def test_vllm_takes_the_kernel_that_we_name(answers, name):
    differences = []
    for case, theirs in zip(cases(), answers[name]["kernels"], strict=True):
        ours = kernel_for(
            VLLM, GPUS[name], *case[:3], routed=case.routed, powers_of_two=False, family=case.family
        )
        if "error" in theirs:
            agrees = ours.refusal and "does not support" in theirs["error"]
        else:
            found = (k for k, part in LIBRARIES.items() if re.search(part, theirs["class"], re.I))
            agrees = (ours.name, ours.requantizes) == (next(found, None), theirs["requantizes"])
            if ours.refusal:  # vLLM takes it, and Triton's compiler then refuses
                agrees = agrees and (ours.name, GPUS[name].architecture) == ("Triton", "Ampere")
            else:
                agrees = agrees and theirs["inputs"] in (None, ours.inputs)
        if not (agrees and ours.is_read):
            differences.append(f"{case}: {theirs}, and we say {tuple(ours)}")
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("name", NAMES)
def test_vllm_turns_on_the_cache_and_rounds_queries_where_we_say(answers, name):
    ours, theirs = fp8_cache(VLLM, GPUS[name]), answers[name]["caches"]
    in_fp8 = {"is_fp8": True, "query_scale": 1.0 if ours.rounds_queries else None}
    for format, unasked, asked in zip(WRITTEN, theirs[::2], theirs[1::2], strict=True):
        assert asked == in_fp8, format
        assert unasked["is_fp8"] == (format in ours.automatic_in), format
