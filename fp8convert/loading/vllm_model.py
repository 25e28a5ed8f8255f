"""Builds vLLM's model for a checkpoint with no GPU, from the CUDA wheel too.

vLLM picks a kernel for each layer as it builds it, and its CPU kernels refuse what its GPU kernels
take. So the CPU platform is offered the GPU's Triton kernels. None of them is run here.
"""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    TRITON_INTERPRET="1",  # without a driver, vLLM would take Triton for absent
    TORCHDYNAMO_DISABLE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)

import torch
from vllm import EngineArgs
from vllm.config import model as model_config
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from fp8convert.loading.meta import Tracer
from fp8convert.loading.patching import replace

SMALLEST = {
    "enforce_eager": True,
    "max_model_len": 128,
    "enable_prefix_caching": False,
    "compilation_config": {"custom_ops": ["none"]},
    "use_tqdm_on_load": False,
}


def use_gpu_kernels() -> None:
    for table, kernel in (
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, linear.TritonFp8BlockScaledMMKernel),
        (linear._POSSIBLE_FP8_KERNELS, linear.TritonFP8ScaledMMLinearKernel),
        (linear._POSSIBLE_MXFP8_KERNELS, linear.EmulationMxfp8LinearKernel),
    ):
        table[PlatformEnum.CPU] = [kernel]
        replace(kernel, "is_supported", classmethod(lambda *_, **__: (True, None)))
    replace(CpuPlatform, "supports_fp8", classmethod(lambda _: True))
    replace(TritonExperts, "_supports_current_device", staticmethod(lambda: True))
    triton = [unquantized.UnquantizedMoeBackend.TRITON]
    replace(unquantized, "_get_priority_backends", lambda *_, **__: list(triton))
    # The same path on every processor.
    replace(torch.cpu, "_is_amx_tile_supported", lambda: False)
    replace(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    # It would inspect the model's class in a new process, without any of this.
    replace(registry, "_run_in_subprocess", lambda inspect: inspect())


def allow_any_layer() -> None:
    """For a model that is loaded and never run."""

    def backend(_: object, attn_selector_config: Any, **__: object) -> str:
        name = "CPU_MLA" if attn_selector_config.use_mla else "CPU_ATTN"
        return str(AttentionBackendEnum[name].get_path())

    replace(CpuPlatform, "get_attn_backend_cls", staticmethod(backend))
    replace(CPUMLAImpl, "is_sparse", True)
    # It only chooses a class for speech models, and needs the processor's own packages to.
    replace(model_config, "processor_has_attr", lambda *_, **__: False)
    for name in "gelu_new", "gelu_quick", "gelu_fast":  # layers look up these compiled operators
        setattr(torch.ops._C, name, None)
    check = FusedMoEConfig.__post_init__

    def lenient(config: Any) -> None:
        with suppress(NotImplementedError):  # its last check: no CPU kernel for ungated experts
            check(config)

    replace(FusedMoEConfig, "__post_init__", lenient)


@contextmanager
def built(folder: str, device: str) -> Iterator[tuple[Any, Any]]:
    """The model with no weight loaded, and vLLM's config, which is current inside the block."""
    config = EngineArgs(folder, skip_tokenizer_init=True, **SMALLEST).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            meeting = f"file://{tempfile.mkdtemp()}/meeting"
            init_worker_distributed_environment(config, 0, meeting, 0, "gloo")
        # On meta, some models read a value of a constant that they have just made.
        with torch.device(device), Tracer() if device == "meta" else nullcontext():
            model = initialize_model(config)
        yield model, config
