"""Which kernel an engine takes on a GPU, and what that kernel computes. None of it ran on a GPU.

It holds for the versions in engines.py with nvcc installed, for a bf16 model on whole blocks, and
with no flags but those of `support.serve_flags`. tests/serving/test_kernels.py asks vLLM itself.
"""

from typing import NamedTuple

from fp8convert.engines.engines import DENSE, EXPERTS, Engine, reads, was_read
from fp8convert.engines.gpus import ADA, AMPERE, B200, CDNA3, CDNA4, HOPPER, RTX_50, GpuType
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS as CT
from fp8convert.formats.config import STATIC, UNQUANTIZED
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.quant.schemes import BLOCK_128, Block, Scheme


class EngineKernel(NamedTuple):
    name: str
    inputs: str  # bf16, float, ue8m0, static, nvfp4 or mxfp4
    emulated: bool = False  # activations are rounded, but the product is in 16 bits
    requantizes: bool = False  # at load, weights with float scales are rounded to powers of two
    refusal: str | None = None  # why the engine does not run this on that GPU
    is_read: bool = True  # from the engine's source; otherwise the other fields are an estimate


# In the tables, `inputs` may also be what the scheme asks for, or what `scale_fmt` says.
_ASKED, _LABELLED = "asked", "labelled"
_CUTLASS, _FLASHINFER, _TRITON, _TORCH = (
    EngineKernel(name, _ASKED) for name in ("CUTLASS", "FlashInfer", "Triton", "torch")
)
_MARLIN, _HUMMING = EngineKernel("Marlin", "bf16"), EngineKernel("Humming", "bf16")
_DEEPGEMM = EngineKernel("DeepGEMM", "ue8m0", requantizes=True)
_TRITON_UE8M0, _FLASHINFER_UE8M0 = (
    EngineKernel("Triton", "ue8m0"),
    EngineKernel("FlashInfer", "ue8m0"),
)
_EITHER = EngineKernel("Triton or FlashInfer", _ASKED)  # by family
DEQUANTIZED = EngineKernel("dequantized at load", "bf16")
_EMULATED = EngineKernel("emulation", _ASKED, emulated=True)
_NO_TRITON = EngineKernel("Triton", "bf16", refusal="it takes Triton, which has no FP8 before Ada")
_NONE = EngineKernel(
    "none", "bf16", refusal="it has no kernel for this scheme and format on this GPU"
)

# A key is a kind of weights (see `_kind`), a place and, if it is an exception, a format. A kernel
# serves its generation and those after it, up to the next entry. None is what was not read.
Row = dict[int, EngineKernel | None]
# fmt: off
_VLLM: dict[tuple[str, ...], Row] = {
    ("block", DENSE): {AMPERE: _MARLIN, HOPPER: _DEEPGEMM, CDNA3: _TRITON},
    ("block", DENSE, CT): {AMPERE: _HUMMING, ADA: _MARLIN, HOPPER: _DEEPGEMM, CDNA3: _TRITON},
    # Wherever DeepGEMM could run, any kernel for experts gets its power-of-two scales.
    ("block", EXPERTS): {AMPERE: _MARLIN, ADA: _TRITON, HOPPER: _TRITON_UE8M0,
                         B200: _FLASHINFER_UE8M0, RTX_50: _DEEPGEMM, CDNA3: _TRITON},
    ("other block", DENSE): {AMPERE: _NO_TRITON, ADA: _TRITON},
    ("other block", DENSE, CT): {AMPERE: _HUMMING, ADA: _TRITON},
    ("other block", EXPERTS): {AMPERE: _NO_TRITON, ADA: _TRITON, HOPPER: _TRITON_UE8M0,
                               CDNA3: _TRITON},
    ("channel", DENSE): {AMPERE: _MARLIN, ADA: _CUTLASS, CDNA3: _TORCH},
    ("channel", DENSE, CT): {AMPERE: _HUMMING, ADA: _CUTLASS, CDNA3: _TORCH},
    ("channel", EXPERTS): {AMPERE: _MARLIN, ADA: _TRITON, HOPPER: _CUTLASS, RTX_50: _TRITON},
    ("tensor", DENSE): {AMPERE: _MARLIN, ADA: _CUTLASS, CDNA3: _TORCH},
    ("tensor", DENSE, CT): {AMPERE: _HUMMING, ADA: _CUTLASS, CDNA3: _TORCH},
    ("tensor", EXPERTS): {AMPERE: _MARLIN, ADA: _TRITON},
    ("static tensor", DENSE): {AMPERE: _MARLIN, ADA: _CUTLASS, B200: _FLASHINFER, CDNA3: _TORCH},
    ("static tensor", DENSE, CT): {AMPERE: _HUMMING, ADA: _CUTLASS, B200: _FLASHINFER,
                                   CDNA3: _TORCH},
    ("static tensor", EXPERTS): {AMPERE: _MARLIN, ADA: _TRITON, HOPPER: _FLASHINFER,
                                 CDNA3: _TRITON},
    ("FP8 weights", DENSE, CT): {AMPERE: _HUMMING, CDNA3: _NONE},
    ("FP8 weights", EXPERTS, CT): {AMPERE: _NONE},
    ("mx", DENSE): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER, CDNA3: DEQUANTIZED,
                    CDNA4: _TRITON},
    ("mx", EXPERTS): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER, RTX_50: _MARLIN,
                      CDNA3: DEQUANTIZED, CDNA4: _TRITON},
    # Humming replaces FP4 activations with FP8 ones where the weights' groups allow that.
    ("mxfp4", DENSE): {AMPERE: _MARLIN, HOPPER: EngineKernel("Humming", "float"), B200: _FLASHINFER,
                       CDNA3: _EMULATED, CDNA4: EngineKernel("AITER", _ASKED)},
    ("mxfp4", EXPERTS): {AMPERE: _MARLIN, B200: _CUTLASS, CDNA3: _NONE},
    ("mxfp4", EXPERTS, FP8): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER_UE8M0,
                              RTX_50: EngineKernel("DeepGEMM", "ue8m0"), CDNA3: None},
    ("mxfp4", EXPERTS, GPT_OSS): {AMPERE: _MARLIN, HOPPER: EngineKernel("Triton", "bf16"),
                                  B200: EngineKernel("FlashInfer", "bf16"), RTX_50: _MARLIN,
                                  CDNA3: EngineKernel("Triton", "bf16")},
    ("nvfp4", DENSE): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER, CDNA3: _EMULATED},
    ("nvfp4", EXPERTS): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER, CDNA3: _EMULATED},
    ("nvfp4 weights", DENSE): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _FLASHINFER,
                               RTX_50: _MARLIN, CDNA3: _NONE},
    ("nvfp4 weights", EXPERTS): {AMPERE: _MARLIN, HOPPER: _HUMMING, B200: _MARLIN, CDNA3: _NONE},
}
_SGLANG_FP8: Row = {AMPERE: _MARLIN, ADA: _CUTLASS, CDNA3: _TORCH}
_SGLANG_EXPERTS: Row = {AMPERE: _NO_TRITON, ADA: _TRITON, B200: _EITHER, RTX_50: _TRITON}
_SGLANG_NVFP4: Row = {AMPERE: _MARLIN, B200: _FLASHINFER, CDNA3: None}
_SGLANG: dict[tuple[str, ...], Row] = {
    ("block", DENSE, FP8): {AMPERE: _MARLIN, ADA: _TRITON,
                            HOPPER: EngineKernel("DeepGEMM", _LABELLED),
                            B200: _DEEPGEMM, RTX_50: _CUTLASS, CDNA3: _TRITON},
    ("block", DENSE, CT): {AMPERE: _NONE, ADA: _TRITON, HOPPER: EngineKernel("DeepGEMM", _ASKED),
                           B200: _DEEPGEMM, RTX_50: _CUTLASS, CDNA3: _TRITON},
    ("block", EXPERTS): _SGLANG_EXPERTS,
    ("other block", DENSE, FP8): {AMPERE: None, ADA: EngineKernel("Triton", _LABELLED)},
    ("other block", DENSE, CT): {AMPERE: _NONE, ADA: _TRITON, RTX_50: None, CDNA3: _TRITON},
    ("other block", EXPERTS): {AMPERE: _NO_TRITON, ADA: _TRITON},
    **{(kind, DENSE, format): _SGLANG_FP8
       for kind in ("channel", "tensor", "static tensor") for format in (FP8, CT)},
    **{(kind, EXPERTS): _SGLANG_EXPERTS for kind in ("channel", "tensor", "static tensor")},
    ("static tensor", DENSE, MODELOPT): {AMPERE: _NONE, ADA: _CUTLASS, HOPPER: _FLASHINFER,
                                         CDNA3: _NONE, CDNA4: _TORCH},
    ("static tensor", EXPERTS, MODELOPT): {**_SGLANG_EXPERTS, CDNA3: _NONE, CDNA4: _TRITON},
    ("mx", DENSE): {AMPERE: _NONE, B200: _FLASHINFER, CDNA3: None, CDNA4: _TRITON},
    ("mx", EXPERTS): {AMPERE: _NONE, B200: _FLASHINFER, RTX_50: None, CDNA4: _TRITON},
    **{("mxfp4", place, CT): {AMPERE: _MARLIN, CDNA3: None} for place in (DENSE, EXPERTS)},
    ("mxfp4", EXPERTS, GPT_OSS): {AMPERE: None, HOPPER: _MARLIN, B200: _FLASHINFER_UE8M0,
                                  CDNA3: _NONE, CDNA4: None},
    **{("nvfp4", place): _SGLANG_NVFP4 for place in (DENSE, EXPERTS)},
    **{("nvfp4 weights", place): {AMPERE: _MARLIN, CDNA3: None} for place in (DENSE, EXPERTS)},
    # It rounds the activations although the checkpoint has no scales for them.
    ("nvfp4 weights", EXPERTS, MODELOPT): {**_SGLANG_NVFP4,
                                           B200: EngineKernel("FlashInfer", "nvfp4")},
}
# Its Triton kernel comes from the Hub, and was not read.
_TRANSFORMERS: Row = {AMPERE: DEQUANTIZED, ADA: None, HOPPER: EngineKernel("DeepGEMM", _ASKED),
                      B200: EngineKernel("DeepGEMM", _LABELLED), RTX_50: None}
_LMDEPLOY: Row = {AMPERE: _NO_TRITON, ADA: EngineKernel("Triton", _LABELLED), CDNA3: None}
_TABLES: dict[str, dict[tuple[str, ...], Row]] = {
    "vllm": _VLLM,
    "sglang": _SGLANG,
    "transformers": {("block", place, FP8): _TRANSFORMERS for place in (DENSE, EXPERTS)},
    "lmdeploy": {("block", place): _LMDEPLOY for place in (DENSE, EXPERTS)},
}
# fmt: on
# The families in which vLLM gives up DeepGEMM, and on which generations.
_WITHOUT_DEEPGEMM = {
    "qwen3_5": (B200, RTX_50),
    "qwen3_5_moe": (B200, RTX_50),
    "kolibri1": (RTX_50,),
}


def _kind(scheme: Scheme, activations: str) -> str:
    if scheme.name in ("mx", "mxfp4"):  # engines do not look at these schemes' activations
        return scheme.name
    if activations == UNQUANTIZED:
        return "nvfp4 weights" if scheme.element.packed else "FP8 weights"
    if scheme.is_block and scheme.block != BLOCK_128:
        return "other block"
    return "static tensor" if (scheme.name, activations) == ("tensor", STATIC) else scheme.name


def _asked(scheme: Scheme, activations: str) -> str:
    if scheme.name == "mx":
        return "ue8m0"
    if activations == UNQUANTIZED and scheme.name != "mxfp4":
        return "bf16"
    return scheme.name if scheme.element.packed else "static" if activations == STATIC else "float"


def _estimate(gpu: GpuType, format: str, scheme: Scheme) -> EngineKernel:
    """Assume that the GPU multiplies in the scheme's format if it has the hardware."""
    if scheme.fixed_scales:
        is_native = format == CT or not scheme.element.packed or scheme.has_global_scale
        is_native = is_native and gpu.capability >= 100
    else:
        is_native = not 0 < gpu.capability < 89
    return EngineKernel("unknown", _ASKED if is_native else "bf16", is_read=False)


def kernel_for(
    engine: Engine,
    gpu: GpuType,
    format: str,
    scheme: Scheme,
    activations: str,
    *,
    routed: bool,
    powers_of_two: bool,
    family: str | None = None,
) -> EngineKernel:
    """Return the kernel for dense weights, or for routed experts.

    `powers_of_two` is the config's label. Weights that have it lose nothing by being requantized.
    """
    static = activations == STATIC
    is_known = format != engine.own_format and was_read(engine, format, [scheme], static)
    if is_known and not reads(engine, format, scheme, routed, static):
        return _NONE._replace(refusal=f"it has no such {scheme.name} weights in this format")
    if is_known and scheme.is_block and not engine.takes(scheme.block):
        return _NONE._replace(refusal=f"it takes {engine.blocks}")

    table, key = (
        _TABLES.get(engine.name, {}),
        (_kind(scheme, activations), EXPERTS if routed else DENSE),
    )
    row, generation = table.get((*key, format)) or table.get(key), gpu.generation
    found = row[max(first for first in row if first <= generation)] if row and generation else None
    kernel = found or _estimate(gpu, format, scheme)

    without = _WITHOUT_DEEPGEMM.get(str(family).removesuffix("_text"), ())
    if engine.name == "vllm" and kernel == _DEEPGEMM and generation in without:
        kernel = _TRITON_UE8M0 if routed else _CUTLASS
    if engine.name == "sglang" and key[0] == "other block" and scheme.block != Block(64, 64):
        kernel = kernel._replace(is_read=False)  # several sizes have a path of their own
    if engine.name == "transformers" and generation == B200 and not powers_of_two:
        kernel = _estimate(gpu, format, scheme)  # there DeepGEMM takes no float scales
    meanings = {
        _ASKED: _asked(scheme, activations),
        _LABELLED: "ue8m0" if powers_of_two else "float",
    }
    return kernel._replace(
        inputs=meanings.get(kernel.inputs, kernel.inputs),
        requantizes=kernel.requantizes and not powers_of_two,
    )


class Fp8Cache(NamedTuple):
    """What an FP8 cache means on a GPU, for attention that is not latent."""

    rounds_queries: bool = False  # to FP8 too, with a scale of 1 unless vLLM finds a `q_scale`
    automatic_in: tuple[str, ...] = ()  # the formats whose static KV scheme turns it on unasked
    is_read: bool = True  # that it has one on this GPU, and the above


def fp8_cache(engine: Engine, gpu: GpuType) -> Fp8Cache:
    """Return what the engine's `--kv-cache-dtype` does with e4m3."""
    automatic = {"vllm": (CT, MODELOPT), "sglang": (FP8, CT, MODELOPT)}.get(engine.name)
    if not automatic:
        return Fp8Cache(is_read=False)
    # FlashAttention 3 and TensorRT-LLM's attention multiply in FP8. FlashInfer's widens keys.
    is_read = gpu.generation in (AMPERE, ADA, HOPPER, B200, RTX_50)
    return Fp8Cache(gpu.generation in (HOPPER, B200), automatic, is_read=is_read)
