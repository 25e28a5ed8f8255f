"""Asks vLLM's CUDA platform which kernels it takes at a compute capability. None of them is run.

The choice is vLLM's own code. What stands in: the driver, the compiled operators that say which
GPUs CUTLASS was built for, and the packages that the wheel requires, as if nvcc were there.
"""

# ruff: noqa: E402 (the stand-ins come before vLLM)
import os

os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1", VLLM_PLUGINS="")
os.environ.update(VLLM_HAS_FLASHINFER_CUBIN="1")  # or it would ask NVIDIA's server for them

import gc
import tempfile
from contextlib import contextmanager, suppress
from functools import _lru_cache_wrapper
from types import SimpleNamespace

import torch

from tests.serving.inside import absent
from tests.serving.inside.worker import caught

_gpu = SimpleNamespace(capability=90)
torch.cuda.get_device_capability = lambda *_: divmod(_gpu.capability, 10)
torch.cuda.get_device_name = lambda *_: "GPU"
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(
    total_memory=80 << 30, multi_processor_count=128
)
for _name, _least in {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}.items():
    setattr(torch.ops._C, _name, lambda capability, least=_least: capability >= least)
torch.ops._C.silu_and_mul = None  # a layer looks it up
absent.stand_in_for(
    *("torchvision", "torchaudio", "cv2", "cutlass", "quack", "cuda"),
    *("flashinfer", "humming", "deep_gemm", "vllm._C_stable_libtorch"),
    *("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
)

from vllm import platforms

platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.scaled_mm import cutlass
from vllm.model_executor.layers.fused_moe.experts.fused_humming_moe import HummingIndexedExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import fp8_utils, quant_utils
from vllm.model_executor.layers.quantization.utils.humming import schema
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import gpt_oss, qwen3, qwen3_moe, registry  # noqa: F401 (slow)
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import flashinfer

get_quantization_config("fp8")
registry._run_in_subprocess = lambda inspect: inspect()
deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
deep_gemm._nvcc_version = lambda _: (13, 0)
flashinfer._get_multi_ctas_kv_counter_buffer = lambda *_: None
# Humming's own package decides what replaces the activations that a GPU cannot multiply.
_UNTOLD = "untold"
schema.check_and_fallback_input_schema = lambda *_, **__: None
schema.input_schema_to_quant_key = lambda _: _UNTOLD
HummingIndexedExperts.humming_gemm_type = staticmethod(lambda: SimpleNamespace(value="indexed"))

_seen = {}  # what vLLM has settled on while it built the last model
_supports_experts = FusedMoEExperts.is_supported_config


def _note_linear(kernel, asked):
    _seen[kernel.__name__] = kernel.executed_activation_key(asked)


def _note_experts(cls, config, weights, activations, *more):
    _seen[cls.__name__] = cls.executed_activation_key(weights, activations)
    return _supports_experts(cls, config, weights, activations, *more)


linear._check_activation_fallback = _note_linear  # it only warns, unless asked to be strict
FusedMoEExperts.is_supported_config = staticmethod(_note_experts)
fp8_utils.requant_weight_ue8m0_inplace = lambda *_, **__: _seen.update(requantizes=True)


def _become(capability):
    """Also forget what vLLM learned of the GPU while it was imported."""
    _gpu.capability = capability
    gc.unfreeze()
    for cached in gc.get_objects():
        if type(cached) is _lru_cache_wrapper and cached.__module__.startswith("vllm"):
            cached.cache_clear()
    gc.freeze()
    cutlass.CUTLASS_BLOCK_FP8_SUPPORTED = capability >= 90
    rendezvous = f"file://{tempfile.mkdtemp()}/rendezvous"
    distributed.init_distributed_environment(1, 0, rendezvous, 0, "gloo")


@contextmanager
def _first_layer(folder, flags, device, family=None):
    small = {"skip_tokenizer_init": True, "max_model_len": 128, "enforce_eager": True}
    config = EngineArgs(folder, **small, **flags).create_engine_config()
    if family:
        config.model_config.hf_text_config.model_type = family
    _seen.clear()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.destroy_model_parallel()  # only a model with experts gets their group
        distributed.initialize_model_parallel(backend="gloo")
        with torch.device(device):
            yield initialize_model(config).model.layers[0]


def _inputs(key, has_powers_of_two):
    named = {
        None: "bf16",
        _UNTOLD: None,
        quant_utils.kMxfp8Dynamic: "ue8m0",
        quant_utils.kMxfp4Dynamic: "mxfp4",
        quant_utils.kNvfp4Dynamic: "nvfp4",
    }
    if key in named:
        return named[key]
    if key.scale.static:
        return "static"
    return "ue8m0" if key.scale.group_shape.is_per_group() and has_powers_of_two else "float"


def _kernel(folder, flags, routed, family):
    """`inputs` is None where vLLM's choice does not tell them."""
    with _first_layer(folder, flags, "meta", family) as layer:
        module = layer.mlp.experts.routed_experts if routed else layer.self_attn.o_proj
        method = getattr(module, "scheme", module.quant_method)
        if routed:
            name = method.experts_cls.__name__
            key = [_UNTOLD, *_seen.values()][-1]  # the last that it tried is the one that it took
            inputs = _inputs(key, deep_gemm.is_deep_gemm_e8m0_used())  # its quantizer's default
        else:
            [kernel] = (part for part in vars(method).values() if "Kernel" in type(part).__name__)
            name = type(kernel).__name__
            quantizer = getattr(getattr(kernel, "fallback", kernel), "quant_fp8", None)
            inputs = _inputs(_seen.get(name), quantizer and quantizer.use_ue8m0)
        with suppress(Exception):  # it requantizes before it reaches a compiled operator
            module.quant_method.process_weights_after_loading(module)
    return {"class": name, "inputs": inputs, "requantizes": "requantizes" in _seen}


def _cache(folder, flags):
    with _first_layer(folder, flags, "cpu") as layer:
        attention = layer.self_attn.attn
        attention.k_scale.data.fill_(0.25)
        attention.v_scale.data.fill_(0.5)
        attention.quant_method.process_weights_after_loading(attention)
    return {
        "is_fp8": attention.kv_cache_dtype.startswith("fp8"),
        "query_scale": attention._q_scale.item() if attention.query_quant else None,
    }


def choices(capability, kernels, caches):
    _become(capability)
    return {
        "kernels": [caught(_kernel, **case) for case in kernels],
        "caches": [caught(_cache, **case) for case in caches],
    }
