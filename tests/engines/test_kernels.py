"""How the tables are read. tests/serving/test_kernels.py compares vLLM's with vLLM."""

from dataclasses import replace
from itertools import product

import pytest

from fp8convert.engines.engines import ENGINES
from fp8convert.engines.gpus import GPUS
from fp8convert.engines.kernels import fp8_cache, kernel_for
from fp8convert.formats import FORMATS
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED
from fp8convert.quant.schemes import BLOCK_FP8, SCHEMES, Block


def block_kernel(engine, gpu, format="fp8", scheme=BLOCK_FP8, labelled=False):
    where = ENGINES[engine], GPUS.get(gpu, gpu)
    return kernel_for(*where, format, scheme, DYNAMIC, routed=False, powers_of_two=labelled)


def test_no_gpu_multiplies_in_a_format_that_it_lacks():
    least = {"bf16": 0, "float": 89, "static": 89, "ue8m0": 89, "nvfp4": 100, "mxfp4": 100}
    gpus = {gpu.generation: gpu for gpu in GPUS.values()}.values()
    activations = DYNAMIC, STATIC, UNQUANTIZED
    for case in product(ENGINES.values(), gpus, FORMATS, SCHEMES.values(), activations):
        for routed in False, True:
            kernel = kernel_for(*case, routed=routed, powers_of_two=True)
            capability = case[1].capability or {"CDNA3": 89, "CDNA4": 100}[case[1].architecture]
            assert kernel.emulated or capability >= least[kernel.inputs], case


def test_only_float_scales_are_requantized():
    assert block_kernel("vllm", "H100").requantizes
    assert not block_kernel("vllm", "H100", labelled=True).requantizes


def test_sglang_on_hopper_follows_the_label_of_the_fp8_format_only():
    assert block_kernel("sglang", "H100").inputs == "float"
    assert block_kernel("sglang", "H100", labelled=True).inputs == "ue8m0"
    assert block_kernel("sglang", "H100", "compressed-tensors", labelled=True).inputs == "float"


def test_what_an_engine_does_not_load_is_refused():
    assert "channel" in block_kernel("lmdeploy", "H100", scheme=SCHEMES["channel"]).refusal
    oblong = BLOCK_FP8.with_block(Block(1, 128))
    assert "square" in block_kernel("vllm", "H100", scheme=oblong).refusal


@pytest.mark.parametrize(
    ("engine", "gpu"), [("tensorrt-llm", "H100"), ("vllm", replace(GPUS["H100"], capability=130))]
)
def test_an_unread_engine_or_generation_is_an_estimate(engine, gpu):
    kernel = block_kernel(engine, gpu)
    assert (kernel.inputs, kernel.refusal, kernel.is_read) == ("float", None, False)
    assert not fp8_cache(ENGINES[engine], GPUS.get(gpu, gpu)).is_read
