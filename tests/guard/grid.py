"""The cases. Each is a line such as `convert llama scheme=channel keep=o_proj;down_proj`.

A word without a value is true. `like=--mx` is short for the source's own family in that layout.
The commands are the public functions, but for these: `both` plans and then converts. `stream`,
`model` and `loaded` call `quantize_named` with pairs, a plain module and transformers' model.
"""

import hashlib
import re
from itertools import count, product
from typing import NamedTuple

from tests.guard.families import FAMILIES
from tests.guard.inputs import CONVERSIONS, DOCUMENTS
from tests.guard.releases import RELEASES


class Case(NamedTuple):
    name: str
    command: str
    source: str
    options: dict

    @property
    def family(self):
        return self.source.partition("--")[0]


def parse(line):
    command, source, *words = line.split()
    options = {}
    for word in words:
        key, has_value, value = word.partition("=")
        if value.startswith("--"):
            value = source.partition("--")[0] + value
        if ";" in value:
            value = value.split(";")
        options[key] = value if has_value else True
    return Case(" ".join([command, source, *words]), command, source, options)


def _each(key, choices):
    return [f"{key}={choice}" for choice in choices.split()]


SCHEMES = _each("scheme", "block channel tensor mx mxfp4 nvfp4")
PRESETS = _each("scheme", "mxfp8 FP8_BLOCK FP8_DYNAMIC FP8 NVFP4 NVFP4A16 MXFP4A16")
ENGINES = _each("engine", "vllm sglang transformers lmdeploy fastdeploy tensorrt-llm")
FORMATS = _each("format", "fp8 compressed-tensors modelopt mxfp4")
EXPERTS = _each("experts", "block channel tensor mx mxfp4 nvfp4")
_RECIPES = (
    "ue8m0 float float-bf16 qwen deepgemm transformers-ue8m0 llm-compressor torchao modelopt search"
    " llm-compressor-mx float+deepgemm-mxfp4 qwen+modelopt-nvfp4 scale=product,code=reciprocal"
)
_RULES = [f"rules={name}" for name in DOCUMENTS if re.match(r"(?!kv|wrong).*\.json", name)]
# The options that `quantize_named` takes too. One that is listed twice is drawn twice as often.
_OF_WEIGHTS = [
    SCHEMES,
    SCHEMES + PRESETS,
    ENGINES,
    ENGINES[:3],
    FORMATS + FORMATS[:2],
    _each("block", "128 64 32 1x128 1x32 128x64"),
    _each("recipe", _RECIPES),
    _each("scale_dtype", "fp32 bf16 e8m0"),
    _each("keep", "*.0.* q_proj down_proj;o_proj re:.*attn.* *mlp*") + _each("ignore", "o_proj"),
    _each("quantize", "lm_head k_proj *embed* re:.*"),
    _RULES,
    ["round_to_bf16"],
]
_OF_EXPERTS = [
    EXPERTS,
    [*EXPERTS, "experts=FP8_DYNAMIC", "experts=FP8_BLOCK"],
    [f"scheme=bf16 {experts}" for experts in EXPERTS],
    _each("keep", "*experts* *.1.*experts.1.* *.1.*experts*") + _each("quantize", "gate"),
]
_OF_FILES = [
    [*_each("activations", "static dynamic"), "activations=static calibration_text=text.txt"],
    [
        "kv_cache=dynamic",
        "kv_cache=static kv_scales=kv.json",
        "kv_cache=static kv_scales=kv_heads.json",
        "kv_cache=static kv_text=text.txt",
    ],
    ["max_shard_size=100KB", "base_model=org/name", "lora=--lora"],
]
MIXTURES = [name for name, model in FAMILIES.items() if re.search("expert|moe", str(model.shapes))]

_OWN_DENSE = [name for name, options in CONVERSIONS.items() if "experts" not in options]
_SPECIAL = {
    "static_stacks": "inkling",
    "deepseek": "deepseek_v3",
    "v4": "deepseek_v4",
    "v41": "tables",
    "table_in_bf16_scales": "tables",
    "nested_config": "nested",
    "openai": "gpt_oss",
    "xiaomi": "mimo",
}
_FOR_EXPERTS = {
    "kimi_k3",
    "v4_nvidia",
    "ling",
    "minimax",
    "modelopt_mixed",
    "modelopt_static_mixed",
}
# Each layout once, and then in the other families where it means something else.
QUANTIZED = [
    *(f"{_SPECIAL.get(layout, 'qwen3_moe')}--{layout}" for layout in RELEASES),
    *(f"{'qwen3' if layout in _OWN_DENSE else 'qwen3_moe'}--{layout}" for layout in CONVERSIONS),
]
_MORE_QUANTIZED = [
    *(f"llama--{one}" for one in RELEASES if one not in _SPECIAL.keys() | _FOR_EXPERTS),
    *(f"unknown_moe--{layout}" for layout in sorted(_FOR_EXPERTS)),
    *(f"qwen3_moe--{layout}" for layout in _OWN_DENSE),
    *(f"{family}--default" for family in FAMILIES),
    *map(
        "--".join,
        product(
            ("llama4", "qwen3_vl_moe", "inkling", "qwen3_moe_fused", "deepseek_v3", "granitemoe"),
            ("fp8", "channel", "transformers", "experts_mxfp4"),
        ),
    ),
]
_CALIBRATES = re.compile(
    r"activations=static|scheme=(FP8|NVFP4)( |$)|like=\S*--(\w*static|\w+_fp8)"
)
_RUN_BY_TRANSFORMERS = "llama", "qwen3", "qwen3_moe", "mixtral", "tied", "fits_64", "fp32"


class Draws:
    """Choices that depend on the seed alone, whatever the version of Python."""

    def __init__(self, seed):
        self._seed, self._counter = seed, count()

    def pick(self, choices):
        noise = hashlib.sha256(f"{self._seed} {next(self._counter)}".encode()).digest()
        return choices[int.from_bytes(noise[:4], "little") % len(choices)]

    def options(self, family, how_many, live=False):
        axes = (
            _OF_WEIGHTS + (_OF_EXPERTS if family in MIXTURES else []) + ([] if live else _OF_FILES)
        )
        words = " ".join(self.pick(self.pick(axes)) for _ in range(how_many)).split()
        if self.pick([True, False, False, False]):  # without a reader, many outputs are refused
            words.insert(0, "engine=vllm")
        return " ".join(sorted({word.partition("=")[0]: word for word in words}.values()))


def _written(source, options, command="convert"):
    """Only plan what would be calibrated on the long built-in text, or cannot be run."""
    has_text = "text.txt" in options
    if has_text and source.partition("--")[0] in _RUN_BY_TRANSFORMERS:
        return f"{command} {source} {options}"
    return f"{'plan' if has_text or _CALIBRATES.search(options) else command} {source} {options}"


def _drawn(seed):
    draws = Draws(seed)
    quantized = draws.pick(draws.pick([QUANTIZED, _MORE_QUANTIZED]))
    family, _, layout = quantized.partition("--")
    other, few = draws.pick(list(FAMILIES)), draws.pick([1, 1, 2])
    command, live = draws.pick(["convert", "convert", "both"]), draws.pick(["stream", "model"])
    like = f"like=--{layout}" + draws.pick(["", "", f" like_base={family}"])
    kind = draws.pick(
        ["plain"] * 8 + ["like"] * 4 + ["requantize"] * 4 + ["live"] * 2 + ["rare"] * 4
    )
    if kind == "plain":
        return _written(other, draws.options(other, few + 1), command)
    if kind == "like":
        return _written(family, f"{like} {draws.options(family, few)}", command)
    if kind == "requantize":
        return _written(quantized, f"requantize {draws.options(family, few)}", command)
    if kind == "live":
        return f"{live} {other} {draws.options(other, few, live=True)}"
    sibling = draws.pick([one for one in QUANTIZED + _MORE_QUANTIZED if f"{family}--" in one])
    return draws.pick(
        [
            f"{live} {family} {like} {draws.options(family, 1, live=True)}",
            f"{live} {family} served=--{layout} {draws.options(family, few, live=True)}",
            _written(quantized, f"requantize like={sibling} {draws.options(family, few - 1)}"),
        ]
    )


def _uses_of(quantized):
    family, _, layout = quantized.partition("--")
    yield _written(family, f"like=--{layout}")
    yield f"convert {quantized} requantize"
    yield f"stream {family} like=--{layout}"
    yield f"stream {family} served=--{layout}"
    if layout in RELEASES:
        yield f"dequantize {quantized}"


def _single_options():
    return dict.fromkeys(one for axis in _OF_WEIGHTS + _OF_EXPERTS + _OF_FILES for one in axis)


def _recorded():
    for family in FAMILIES:
        yield f"both {family}"
        yield f"model {family}"
    for option in _single_options():
        yield _written("qwen3_moe", option)
    for quantized in QUANTIZED:
        yield from _uses_of(quantized)
    yield from CHOSEN.strip().splitlines()
    yield from (_drawn(f"recorded {seed}") for seed in range(60))


def _wide(draws):
    for family in FAMILIES:
        yield f"stream {family}"
        experts = [*EXPERTS, "scheme=bf16 experts=block"] if family in MIXTURES else []
        for option in *SCHEMES, *ENGINES[:3], *FORMATS[:2], *experts, "activations=static":
            yield _written(family, option)
    for family, option in product(_RUN_BY_TRANSFORMERS, ["", *SCHEMES, *ENGINES[:3]]):
        yield f"loaded {family} {option}"
    for quantized in QUANTIZED + _MORE_QUANTIZED:
        family, _, layout = quantized.partition("--")
        yield from _uses_of(quantized)
        yield f"dequantize {quantized}"
        yield f"verify {quantized}" + ("" if layout in RELEASES else f" source={family}")
        yield f"diff {family} b={quantized}"
    yield from (_drawn(f"wide {seed}") for seed in range(draws))


def cases(wide=None):
    """Return the recorded cases or, with `wide`, many more, of which that many are drawn by lot."""
    lines = [*_recorded(), *([] if wide is None else _wide(wide))]
    return list({case.name: case for case in map(parse, lines)}.values())


# Branches that the rest of the recorded grid misses.
CHOSEN = """
convert deepseek_v3_no_mtp like=deepseek_v3--deepseek
convert deepseek_v3_no_mtp like=deepseek_v3--deepseek restore_mtp
convert deepseek_v3_no_mtp like=deepseek_v3--default restore_mtp block=64
convert deepseek_v3_no_mtp like=deepseek_v3--experts_nvfp4 restore_mtp
plan deepseek_v3_no_mtp like=deepseek_v3--tensor restore_mtp activations=static
convert qwen3 like=qwen3_mtp--default restore_mtp
convert qwen3 like=qwen3_mtp--nvfp4 restore_mtp
convert qwen3 like=qwen3_mtp--ct_static restore_mtp calibration_text=text.txt
convert qwen3 like=qwen3_mtp--ct_static restore_mtp activations=dynamic
plan deepseek_v3 like=--default restore_mtp
plan deepseek_v3 activations=static
plan deepseek_v3 activations=static keep=layers.0;layers.1
plan deepseek_v3 kv_cache=static kv_scales=kv.json
plan llama like=gpt2--default
convert fits_64 like=qwen3--default
convert tied like=llama--default
convert qwen3 like=--deepgemm like_base=qwen3
convert qwen3 like=qwen3
convert qwen3 requantize
convert qwen3--default
convert qwen3--channel requantize like=--mx
convert qwen3--default requantize lora=--lora
dequantize qwen3 lora=--lora
dequantize qwen3--nvfp4 max_shard_size=100KB
dequantize llama4--default
dequantize qwen3_vl_moe--default
dequantize granitemoe--default
convert llama activations=static calibration_text=text.txt kv_cache=static engine=vllm
convert llama scheme=NVFP4 calibration_text=text.txt
convert qwen3_moe like=--modelopt_fp8 calibration_text=text.txt
convert qwen3_moe like=--modelopt_static_mixed calibration_text=text.txt
convert qwen3_moe like=--ct_nvfp4 activations=static calibration_text=text.txt
convert llama config_from=tied leave_out=lm_head.weight
plan llama like_base=llama
plan llama base_model=name
plan llama scheme=bf16
plan llama scheme=fp8
plan llama scheme=channel block=64
plan llama scheme=FP8_BLOCK block=64
plan llama scheme=FP8 activations=dynamic
plan llama experts=NVFP4
plan llama format=compressed_tensors
plan llama kv_scales=kv.json
plan llama kv_cache=static
plan llama kv_cache=static kv_scales=kv_short.json engine=vllm
plan llama calibration_text=text.txt
plan llama kv_cache=static kv_text=text.txt calibration_text=other.txt
plan llama max_shard_size=5
plan llama rules=wrong.json
plan llama keep=*
plan llama keep=nothing
plan llama experts=mxfp4
plan llama4 experts=mxfp4 engine=transformers
plan gpt_oss like=--default experts=mx
plan gpt2 scheme=block
plan llama scheme=block activations=static
plan llama engine=lmdeploy activations=static
plan llama engine=fastdeploy scheme=nvfp4
plan llama engine=lmdeploy kv_cache=static kv_scales=kv.json
plan llama kv_cache=dynamic
convert llama kv_cache=static kv_scales=llama--static_kv engine=fastdeploy
plan qwen3_moe scheme=channel activations=static
plan gpt_oss experts=mxfp4 quantize=o_proj
plan gpt_oss--openai requantize scheme=block
plan fits_none scheme=nvfp4
plan fits_64 engine=lmdeploy
plan fits_64 engine=fastdeploy block=64
plan mimo--xiaomi requantize scheme=tensor format=fp8
plan qwen3 like=qwen3_mtp--default restore_mtp block=64
plan qwen3 like=qwen3_mtp--tensor restore_mtp activations=static
plan qwen3_moe--ct_static requantize activations=static
convert qwen3--fastdeploy requantize scheme=channel
convert qwen3--static_kv requantize engine=vllm
convert qwen3_moe--ling requantize engine=vllm
convert qwen3_moe--kimi_k3 requantize engine=vllm
convert qwen3_moe--ct_mixed requantize scheme=block
convert qwen3_moe--ct_head requantize scheme=block format=fp8
convert unknown_moe--quark_mixed requantize scheme=block
convert tables--v41 requantize scheme=channel experts=mxfp4 format=compressed-tensors
convert tables like=--table_in_bf16_scales recipe=float
convert qwen3_moe like=--modelopt_mixed keep=o_proj
convert qwen3_moe like=--qwen keep=*.1.*experts*
convert qwen3 like=--channel keep=q_proj
convert qwen3_moe keep=*.1.*experts.1.* engine=vllm
convert qwen3_moe experts=mxfp4 engine=vllm recipe=float+deepgemm-mxfp4
convert qwen3_moe scheme=nvfp4 experts=block block=64 engine=vllm
convert fp32 recipe=llm-compressor
convert fp32 round_to_bf16 recipe=llm-compressor
convert llama4--default requantize engine=transformers
convert inkling_split scheme=channel engine=vllm
dequantize llama
loaded qwen3_moe
loaded qwen3_moe scheme=nvfp4
loaded qwen3_moe like=--experts_nvfp4
loaded mixtral
loaded gpt_oss
loaded tied
stream llama scheme=FP8
stream qwen3 like=--channel engine=sglang
stream qwen3 like=--float like_base=qwen3
stream qwen3_moe_fused like=qwen3_moe--default
stream qwen3_vl_moe like=--transformers
stream qwen3 served=--float scale_dtype=bf16
stream llama served=
stream llama served= scheme=channel
stream llama like=tied--default
stream tied like=llama--default
model tied like=llama--default
stream fits_64 like=qwen3--default
verify llama--default source=llama
verify llama--default source=qwen3
verify llama--default engine=fastdeploy
verify qwen3_moe--experts_nvfp4 source=qwen3_moe
verify qwen3_moe--qwen source=qwen3_moe
verify qwen3_moe--ct_mixed
verify qwen3_moe--no_config
verify gpt_oss--default source=gpt_oss strict
diff qwen3 b=--deepgemm
diff qwen3--default b=--float
diff qwen3--fp8 b=--ct level=values
diff qwen3_moe b=--experts_nvfp4
diff qwen3_moe--experts_mxfp4 b=--experts_nvfp4 source=qwen3_moe
diff qwen3_moe_fused b=--default
"""
