"""The engines as data, from vLLM 0.35, SGLang 1.0, LMDeploy 0.18 and transformers 5.27, and from
single files of TensorRT-LLM and FastDeploy.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fp8convert.arguments import one_of
from fp8convert.engines.matching import (
    Skips,
    skips_as_compressed_tensors,
    skips_as_fastdeploy,
    skips_as_lmdeploy,
    skips_as_modelopt_layers,
    skips_as_sglang,
    skips_as_sglang_compressed_tensors,
    skips_as_sglang_modelopt,
    skips_as_tensorrt_llm,
    skips_as_transformers,
    skips_as_unfused,
    skips_as_vllm,
    skips_as_vllm_modelopt,
)
from fp8convert.engines.targets import HEAD
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.formats.encoding import Encoding
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.quant.schemes import BLOCK_128, SCHEMES, TENSOR, Block, Scheme

DENSE, EXPERTS = "dense", "experts"
BF16 = "bf16"


class SchemeUse(NamedTuple):
    """One way in which a checkpoint stores some of its weights."""

    place: str  # DENSE, EXPERTS (the routed ones) or HEAD
    scheme: str  # its name, or BF16
    activations: str = DYNAMIC


@dataclass(frozen=True)
class FormatSupport:
    """What an engine supports in one format."""

    schemes: str
    skips: Callable[[Sequence[str]], Skips]
    dense_only: str = ""  # the schemes in which it loads no routed experts
    experts_only: str = ""  # further schemes, in which it loads only routed experts
    never_mixed: str = ""  # those that it loads only from a config with one group
    least_expert_block: int | None = None  # it may refine experts' scales to blocks this small
    # Where the config names its targets: how it reads them, and what it does with other modules.
    targets: Callable[[Sequence[str]], Skips] = skips_as_compressed_tensors
    untargeted: Literal["skipped", "error", "FP8"] = "skipped"
    # It tries the target `Linear` before a fused module's parts, and has the block of that group.
    prefers_linear: bool = False
    scale_names: Mapping[str, str] = field(default_factory=dict)  # overrides, by scheme
    static: str = "tensor"  # the FP8 schemes with static activations; for experts only `tensor`
    input_scale: str = "input_scale"  # their scale's name
    # The families whose loaders also take per-tensor scales under transformers' names.
    renames_for: str = ""
    kv_scale: str = "{kind}_scale"  # a static KV scale's name inside the attention module


@dataclass(frozen=True)
class StaticKv:
    """How an engine takes the scales of a static KV cache."""

    reads: str  # an expression for their names
    advice: str
    amax_by_head: bool = False  # in place of one scale for the layer


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    formats: Mapping[str, FormatSupport]
    takes: Callable[[Block], bool] = BLOCK_128.__eq__
    blocks: str = "only 128x128 blocks"  # `takes`, in words
    e8m0: bool = True  # it reads scales of that dtype in a scheme other than MXFP8
    static_kv: StaticKv | None = None
    dynamic_kv: str = ""  # if it has a dynamic KV cache, the advice for serving with one
    common: bool = False  # `convert` says so whenever it would refuse the output
    on_grid: bool = True  # its kernels need whole blocks
    splits_experts_by_blocks: bool = False  # and not into equal parts
    # For an engine that has not been run: the families with an official block-FP8 release for which
    # its source has a model.
    families_by_source: str = ""
    own_format: str = ""  # its maker's, for which its source was not read
    serve: str = ""  # the command, with MODEL for the checkpoint
    tp_flag: str = ""  # that command's flag for the number of GPUs
    length_flag: str = ""  # and for the longest context
    # Extra flags for that command, by need: see `support.serve_flags`.
    flags: Mapping[str, str] = field(default_factory=dict)


_KV_SCALES = r"\.((k|v|kv)_scale|[kv]_proj\.output_scale)$"
_FASTDEPLOY_KV = (
    'FastDeploy takes its cache type from `--quantization \'{{"quantization": "mix_quant", '
    '"dense_quant_type": "block_wise_fp8", "moe_quant_type": "block_wise_fp8", '
    '"kv_cache_quant_type": "{}", "is_quantized": true}}\'`. The versions whose source was read '
    "ignore that flag while config.json has a quantization_config."
)
_ALL = "block channel tensor mx mxfp4 nvfp4"
_IN_MODELOPT = "block channel tensor mx nvfp4"
_STATIC_IN_CT = "tensor channel"
_GPT_OSS = FormatSupport("", skips_as_fastdeploy, experts_only="mxfp4", targets=skips_as_unfused)
_BEST_KNOWN = "deepseek_v3 qwen3 qwen3_moe"
ENGINES = {
    engine.name: engine
    for engine in (
        Engine(
            "vllm",
            {
                FP8: FormatSupport(
                    "block tensor",
                    skips_as_vllm,
                    experts_only="mxfp4",
                    least_expert_block=32,
                    renames_for="mistral3",
                ),
                COMPRESSED_TENSORS: FormatSupport(
                    _ALL, skips_as_compressed_tensors, "tensor", static=_STATIC_IN_CT
                ),
                MODELOPT: FormatSupport(
                    _IN_MODELOPT,
                    skips_as_vllm_modelopt,
                    "block channel",
                    targets=skips_as_modelopt_layers,
                ),
                GPT_OSS: _GPT_OSS,
            },
            takes=lambda block: block.rows == block.cols,
            blocks="only square blocks",
            static_kv=StaticKv(
                _KV_SCALES,
                "Serve it with --kv-cache-dtype fp8, or the cache's scales are not used.",
            ),
            common=True,
            serve="vllm serve MODEL",
            tp_flag="--tensor-parallel-size",
            length_flag="--max-model-len",
            flags={
                "other_blocks": "--linear-backend triton",
                "other_expert_blocks": "--moe-backend triton",
                "static_kv": "--kv-cache-dtype fp8",
                "own_tokenizer": "--trust-remote-code",
            },
        ),
        Engine(
            "sglang",
            {
                FP8: FormatSupport(
                    "block tensor mx",
                    skips_as_sglang,
                    experts_only="mxfp4",
                    least_expert_block=32,
                    renames_for="llama mistral ministral3 mistral3",
                    kv_scale="{kind}_proj.{kind}_scale",
                ),
                COMPRESSED_TENSORS: FormatSupport(
                    "block channel tensor mxfp4 nvfp4",  # it runs mx only on Intel's GPUs
                    skips_as_sglang_compressed_tensors,
                    "tensor",
                    untargeted="error",
                    prefers_linear=True,
                    static=_STATIC_IN_CT,
                ),
                MODELOPT: FormatSupport(
                    _IN_MODELOPT,
                    skips_as_sglang_modelopt,
                    "block channel",
                    never_mixed="block channel mx",
                    targets=skips_as_modelopt_layers,
                ),
                GPT_OSS: _GPT_OSS,
            },
            takes=lambda block: block.rows >= 16,
            blocks="only blocks of 16 rows or more",
            static_kv=StaticKv(
                _KV_SCALES,
                "SGLang drops the cache's scales for some families, such as Qwen3, and logs that.",
            ),
            common=True,
            serve="python -m sglang.launch_server --model-path MODEL",
            tp_flag="--tp-size",
            length_flag="--context-length",
            flags={
                "other_expert_blocks": "--moe-runner-backend triton",
                "other_shared_experts": "--disable-shared-experts-fusion",
                "static_kv": "--kv-cache-dtype fp8_e4m3",
                "own_tokenizer": "--trust-remote-code",
            },
        ),
        Engine(
            "lmdeploy",
            {FP8: FormatSupport("block", skips_as_lmdeploy)},
            splits_experts_by_blocks=True,
            serve="lmdeploy serve api_server MODEL --backend pytorch",
            tp_flag="--tp",
            length_flag="--session-len",
        ),
        Engine(
            "fastdeploy",
            {
                FP8: FormatSupport(
                    "block", skips_as_fastdeploy, kv_scale="cache{kind}_matmul.activation_scale"
                )
            },
            e8m0=False,
            static_kv=StaticKv(
                r"\.(cache_[kv]_scale|cache[kv]_matmul\.activation_scale)$",
                _FASTDEPLOY_KV.format("float8_e4m3fn"),
                amax_by_head=True,  # which its loader inverts to 448 / amax
            ),
            dynamic_kv=_FASTDEPLOY_KV.format("block_wise_fp8"),
            families_by_source=f"{_BEST_KNOWN} glm4_moe",
        ),
        Engine(
            "tensorrt-llm",
            {
                FP8: FormatSupport("block", skips_as_tensorrt_llm),
                COMPRESSED_TENSORS: FormatSupport(
                    "block channel", skips_as_tensorrt_llm, untargeted="FP8"
                ),
            },
            e8m0=False,
            families_by_source=f"{_BEST_KNOWN} qwen3_next qwen3_5_moe",
            own_format=MODELOPT,
        ),
        Engine(
            "transformers",
            {
                FP8: FormatSupport(
                    "block tensor mx",
                    skips_as_transformers,
                    experts_only="mxfp4",
                    scale_names={"tensor": "weight_scale_inv"},
                    static="tensor block",
                    input_scale="activation_scale",
                ),
                COMPRESSED_TENSORS: FormatSupport(
                    _ALL,
                    skips_as_compressed_tensors,
                    "block mx",
                    targets=skips_as_unfused,
                    static=_STATIC_IN_CT,
                ),
                GPT_OSS: _GPT_OSS,
            },
            takes=lambda _: True,
            common=True,
            on_grid=False,
        ),
    )
}


def engine_named(name: str) -> Engine:
    one_of("engine", key := str(name).lower(), ENGINES)
    return ENGINES[key]


def reads(
    engine: Engine, format: str, scheme: Scheme, routed: bool = False, static: bool = False
) -> bool:
    """Return whether the engine loads this scheme and format, with or without routed experts."""
    support = engine.formats.get(format)
    if support and static and not scheme.element.packed:
        able = scheme.name in support.schemes.split() and scheme.name in support.static.split()
        return able and not (routed and scheme.block != TENSOR)
    if not support or (routed and scheme.name in support.dense_only.split()):
        return False
    return scheme.name in support.schemes.split() + (support.experts_only.split() if routed else [])


def why_unread(engine: Engine, format: str, uses: Collection[SchemeUse]) -> str | None:
    """Return why the engine loads no checkpoint in this format that has all of these, if so."""
    quantized = sorted(use for use in uses if use.scheme != BF16)
    has_groups = len({(use.scheme, use.activations) for use in quantized}) > 1
    for place, name, activations in quantized:
        scheme = SCHEMES[name]
        static = activations == STATIC and not scheme.element.packed
        what = f"{name} scheme with static activations" if static else f"{name} scheme"
        if not reads(engine, format, scheme, place == EXPERTS, static):
            where = " for routed experts" if reads(engine, format, scheme, static=static) else ""
        # A serving engine splits all of the head's tensors by the vocabulary, scales included.
        elif place == HEAD and engine.on_grid and (scheme.is_block or format == FP8):
            where = " for the head"
        elif has_groups and name in engine.formats[format].never_mixed.split():
            where = " beside another"
        else:
            continue
        return f"it has no {what}{where} in the {format} format"
    return None


def was_read(engine: Engine, format: str, schemes: Iterable[Scheme], static: bool = False) -> bool:
    """Return whether we know how it takes these. Of those not run, we know only dynamic FP8."""
    is_new = static or format == MODELOPT or any(scheme.element.packed for scheme in schemes)
    return not (is_new and engine.families_by_source)


def encoding_for(
    format: str, scheme: Scheme, engine: Engine | None, static_inputs: bool = False
) -> Encoding:
    """Return how this engine, or any if it is None, expects a weight to be stored."""
    usual = FORMATS[format].encoding(scheme, static_inputs)
    if not (support := engine and engine.formats.get(format)):
        return usual
    if usual.input_scale and not scheme.element.packed:
        usual = usual._replace(input_scale=support.input_scale)
    return usual._replace(scales=support.scale_names.get(scheme.name, usual.scales))


def sole_reader(model: Checkpoint) -> Engine | None:
    """Return the engine that a checkpoint was written for, if no other uses its scale names."""
    if not (config := model.quant_config):
        return None
    usual = encoding_for(config.format, config.scheme, None).scales
    names = [parameter.scales.name for parameter in model.parameters.values() if parameter.scales]
    for engine in ENGINES.values():
        ending = encoding_for(config.format, config.scheme, engine).scales.removeprefix("weight")
        if not usual.endswith(ending) and any(name.endswith(ending) for name in names):
            return engine
    return None
