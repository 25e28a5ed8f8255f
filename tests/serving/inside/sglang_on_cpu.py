"""SGLang's CUDA wheel on a CPU. Import it before sglang.

Its loaders and its quantization take the GPU's branches, and its Triton kernels do the FP8
products. Attention is its own `torch_native` back end, and the glue around the kernels is torch's.
"""

import os
import sys

os.environ.update(SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")

import torch

from tests.serving.inside import absent, interpreter
from tests.serving.inside.operators import block_matmul, by_groups, by_tensor, sort_by_expert

interpreter.install()
absent.stand_in_for(
    "sgl_kernel",
    "torchvision",
    "torchaudio",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
)
torch.cpu._is_amx_tile_supported = lambda: False  # the same path on every processor
# Models look operators up on import. If that failed, SGLang would take transformers' model instead.
_kernels, _ANY_KERNEL = torch.ops.sgl_kernel, absent.Absent("sgl_kernel", (), {})
torch.ops.sgl_kernel = _ANY_KERNEL

import sglang.benchmark.model_batch  # noqa: E402
import sglang.srt.layers.quantization.compressed_tensors.compressed_tensors  # noqa: E402
import sglang.srt.models.registry  # noqa: E402, F401
from sglang.kernels.ops.gemm import fp8_kernel  # noqa: E402
from sglang.srt.configs import update_config  # noqa: E402
from sglang.srt.layers.quantization import fp8_utils  # noqa: E402
from sglang.srt.layers.rotary_embedding import factory  # noqa: E402


def _take_gpu_branches(*packages):
    """The CPU's pad shards, and need AMX."""
    for name, module in list(sys.modules.items()):
        if name.removeprefix("sglang.srt.").startswith(packages) and vars(module).get("_is_cpu"):
            module._is_cpu = False


def _replace_everywhere(function, replacement):
    """Modules import these by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def _run_triton_launchers_on_cpu():
    """SGLang registers its Python operators for CUDA only."""
    library = torch.library.Library("sglang", "IMPL")
    cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    for name in torch._C._dispatch_get_all_op_names():
        space, _, short = name.partition("::")
        wanted = space == "sglang" and "." not in short
        if wanted and not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
            op = getattr(torch.ops.sglang, short).default
            library.impl(short, lambda *a, op=op, **k: op.redispatch(cuda, *a, **k), "CPU")
    return library


_take_gpu_branches(
    "layers.linear", "layers.parameter", "layers.quantization", "layers.moe.fused_moe_triton"
)
torch.ops.sgl_kernel = _kernels  # a forward pass asks which ones there are
_replace_everywhere(update_config.adjust_config_with_unaligned_cpu_tp, lambda config, *_: config)
_replace_everywhere(fp8_kernel.get_device_name, lambda *_: "cpu")
torch.cuda.get_device_capability = lambda *_: (9, 0)
_LIBRARY = _run_triton_launchers_on_cpu()  # its registrations last as long as it does

for _owner in _kernels, _ANY_KERNEL:
    _owner.sgl_per_token_group_quant_8bit_cpu = lambda x, size, *_: by_groups(x, size)
    _owner.sgl_per_token_quant_fp8_cpu = lambda x: by_groups(x, x.shape[-1])
    _owner.sgl_per_tensor_quant_fp8_cpu = by_tensor
fp8_utils.sglang_per_token_group_quant_fp8 = lambda x, size, scale_ue8m0=False, **_: by_groups(
    x, size, scale_ue8m0
)
# Expert -1 stands for the tokens of other ranks.
_aligning = sys.modules["sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size"]
_aligning.sgl_moe_align_block_size = lambda chosen, count, *rest: sort_by_expert(
    chosen, range(-1, count - 1), *rest[:4]
)
factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:8])


def allow_any_layer():
    """For a model that is loaded and never run."""
    _take_gpu_branches("models")
    torch.ops.sgl_kernel = _ANY_KERNEL


def multiply_in_torch():
    fp8_utils.w8a8_block_fp8_matmul_triton = block_matmul
