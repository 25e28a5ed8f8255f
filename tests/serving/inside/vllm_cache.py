"""The cache that vLLM plans for a model on the meta device, with the defaults of an H100 server."""

from vllm import distributed
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.core import kv_cache_planning as planning
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from fp8convert.engines.load import in_vllm, patch


def _as_on_gpus(size):
    """One process stands for the first of `size`. The CPU's kernels keep no checkpoints of a
    state, and take larger blocks than FlashAttention.
    """
    blocks = staticmethod(lambda *_, **__: [MultipleOf(16)])
    patch(CPUAttentionBackend, "get_supported_kernel_block_sizes", blocks)
    chunk = delta_net.FLASHINFER_GDN_CHECKPOINT_ALIGNMENT
    patch(delta_net.QwenGatedDeltaNetAttention, "get_cache_checkpoint_alignment", lambda _: chunk)
    patch(ShortConv, "get_cache_checkpoint_alignment", lambda _: 1)
    build = in_vllm.initialize_model

    def build_one_part(config):
        config.parallel_config.tensor_parallel_size = distributed.get_tp_group().world_size = size
        return build(config)

    patch(in_vllm, "initialize_model", build_one_part)


def cache_needs(folder, lengths, size, dtype):
    """The bytes that it demands for each --max-model-len, and its default for that."""
    in_vllm.allow_any_layer()
    _as_on_gpus(size)
    in_vllm.SMALLEST |= {
        "max_model_len": None,
        "enable_prefix_caching": True,
        "language_model_only": True,
        "block_size": 16,
        "kv_cache_dtype": dtype,
    }
    with in_vllm.built(folder, "meta") as (_, config):
        config.scheduler_config.max_num_batched_tokens = 8192
        config.scheduler_config.async_scheduling = True
        config.cache_config.kv_cache_layout = "LBNHC"
        current_platform.update_block_size_for_backend(config)
        groups = planning.get_global_kv_cache_groups(config, [get_kv_cache_layer_configs(config)])
        builder = planning.get_kv_cache_config_builder(config)
        found = {"longest": config.model_config.max_model_len, "bytes": []}
        for length in lengths:
            config.model_config.max_model_len = length
            found["bytes"] += [
                planning._max_memory_usage_bytes_from_groups(builder, config, groups)
            ]
    return found
