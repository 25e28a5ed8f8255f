"""The conversions of a tiny model that an engine is given."""

import hashlib
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from threading import Lock
from typing import NamedTuple
from unittest.mock import patch

from fp8convert import Fp8ConvertError
from fp8convert.commands.request import parse_request
from fp8convert.engines import evidence
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.targets import HEAD
from fp8convert.engines.variants import Setup, Variant
from fp8convert.evaluate import calibration
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.model.names import module_of, precision_group
from fp8convert.planning.planner import Inputs, plan_conversion
from fp8convert.planning.verdicts import judged
from tests.serving.inside.values import MIXED, STATIC_SCALE

MOST_USED = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma4", "phi3", "qwen2_5_vl", "qwen3_vl"),
    *("qwen3_5", "qwen3_moe", "qwen3_5_moe", "qwen3_next", "qwen3_vl_moe", "mixtral", "gpt_oss"),
    *("deepseek_v3", "glm4_moe", "minimax_m2", "llama4"),
)
_STATIC_KV = {"kv_cache": "static", "kv_scales": Path(__file__).with_name("kv.json")}
_FOR_ALL = [{"block": "128x128"}, {"scheme": "channel"}]
_FOR_MOST_USED = [
    {"scheme": "tensor"},
    {"scheme": "mx"},
    {"block": "64x64"},
    {"block": "128x128", "scale_dtype": "bf16"},
    {"block": "128x128", **_STATIC_KV},
]
_IN_MODELOPT = [{"block": "128x128"}, {"scheme": "channel"}, {"scheme": "mx"}]
WITH_STATIC = (*MOST_USED, "mistral3", "ministral3")
_STATIC = [{"scheme": scheme, "activations": "static"} for scheme in ("tensor", "channel")]
# Families of dense models too, whose verdict a run with misread experts would not give.
WITH_DENSE_KIN = {
    "gemma4": "experts",
    "gemma4_text": "experts",
    "granitemoehybrid": "block_sparse_moe",
}
WITH_FP4 = (*MOST_USED, "deepseek_v4", "mimo_v2_flash")
_W4A4 = {"scheme": "nvfp4", "activations": "static"}
_FP4 = [
    *({"scheme": scheme} for scheme in ("nvfp4", "mxfp4")),
    *(
        {"experts": experts} | rest
        for experts in ("nvfp4", "mxfp4")
        for rest in ({"block": "128x128"}, {"scheme": "bf16"})
    ),
    _W4A4,
]
_NVFP4, _CHANNEL = {"scheme": "nvfp4"}, {"scheme": "channel"}
_AS_RELEASED = [{"match": "layers.0", "scheme": "bf16"}, {"match": "*attn"} | _CHANNEL, _NVFP4]
_WITH_W4A4 = [*_AS_RELEASED[:-1], _W4A4]
_MIXES = {
    "fp8": [[{"match": "lm_head", "scheme": "block"}, {"scheme": "block"}]],
    "compressed-tensors": [
        # Blocks get the target `Linear`, so an engine must find all the rest by name.
        [{"match": r"re:.*(o_proj|wo_b|layers\.1\..*experts)", "scheme": "block"}, _CHANNEL],
        [{"match": "layers.0"} | _CHANNEL, _NVFP4],
        _AS_RELEASED,
        _WITH_W4A4,
        [{"match": "lm_head"} | _NVFP4, _NVFP4],
        [{"match": "lm_head"} | _CHANNEL, _CHANNEL],
    ],
    "modelopt": [
        [{"match": "layers.0", "scheme": "mx"}, _NVFP4],
        _AS_RELEASED,
        _WITH_W4A4,
        [{"match": "lm_head"} | _NVFP4, *_AS_RELEASED],
    ],
}
WAY_BACK = "dequantized"
_PATCHING = Lock()  # the engines' threads share the module


class Output(NamedTuple):
    name: str  # in the evidence
    setup: Setup
    options: dict
    variant: Variant
    block: tuple | None
    static: str | None  # which input scales must be loaded: see `digests`
    digest: str  # of its config and its headers, which with the source decide all of it


def outputs_of(source, family, engine, fp4=False):
    """Each distinct one: in each format and by default, without `--engine` and with it."""
    found = {}
    usual = _FOR_ALL + _FOR_MOST_USED * (family in MOST_USED) + _STATIC * (family in WITH_STATIC)
    if family in ("gpt2", "gpt-sw3"):
        usual = [{"scheme": "tensor"}]
    renames = family in ENGINES[engine].formats["fp8"].renames_for.split()

    def add(options, setup=None):
        with suppress(Fp8ConvertError):  # the family or the format does not have that
            conversion = _planned(source, options)
            # With no support, no verdict would rest on the run. FP4 needs the model that it holds.
            if conversion.support and conversion.output.has_fp4 == fp4:
                output = _output(conversion, options, setup)
                return conversion if found.setdefault(output.name, output) is output else None
        return None

    for choice in _FP4 if fp4 else usual:
        in_modelopt = fp4 or choice in _STATIC or (family in MOST_USED and choice in _IN_MODELOPT)
        for format in "fp8", "compressed-tensors", *["modelopt"] * in_modelopt:
            for named in None, engine, *["transformers"] * (renames and choice in _STATIC):
                options = choice | {"format": format, "engine": named}
                if (conversion := add(options)) and choice is usual[0] and not (fp4 or named):
                    keep = _all_but_one(conversion)
                    add(options | {"keep": keep}, Setup(format, layers_kept=True))
                    if family in WITH_DENSE_KIN:
                        add(options | {"keep": WITH_DENSE_KIN[family]})
        if not {"scale_dtype"} & choice.keys():
            add({key: value for key, value in choice.items() if key != "block"})
    if engine in ("vllm", "sglang"):
        add(_STATIC_KV)
    add({})
    add({"engine": engine})
    return list(found.values())


def mixes_of(source, engine):
    """Each distinct one that has several dense schemes, several in its experts, or a head."""
    found = {}
    for format, mixes in _MIXES.items():
        for groups, named in product(mixes, (None, engine)):
            options = {"rules": {"groups": groups}, "format": format, "engine": named}
            with suppress(Fp8ConvertError):
                output = _output(_planned(source, options), options)._replace(block=MIXED)
                if output.setup.is_mix or output.setup.schemes(HEAD):
                    found.setdefault(output.name, output)
    return list(found.values())


def way_back_of(default):
    """The default output, which is then dequantized."""
    output = _output(default, {})
    return output._replace(name=WAY_BACK, digest=f"{output.digest}-back", block=None)


def default_of(source):
    """The output with no options, if the family has a weight to quantize."""
    with suppress(Fp8ConvertError):
        return _planned(source, {})


@contextmanager
def without_evidence():
    """With it, `convert` would refuse what was wrong the last time."""
    with _PATCHING, patch.object(evidence, "stored", lambda: {"engines": {}, "families": {}}):
        yield


def without_calibration():
    """Tiny models have no tokenizer, and an engine's input scales must be known to be checked."""

    def calibrate(*_, inputs, **__):
        return calibration.Calibration({}, dict.fromkeys(inputs, STATIC_SCALE), 0)

    return patch.object(calibration, "calibrate", calibrate)


def _planned(source, options):
    with without_evidence():
        inputs = Inputs(read_checkpoint(source))
        return judged(plan_conversion(parse_request(options), inputs), inputs)


def _output(conversion, options, setup=None):
    digest = hashlib.sha256()
    for file in conversion.plan.files:
        if file.name.endswith((".safetensors", "config.json")):
            digest.update(b"".join(data for _, data in file.known))
    scheme, variant = conversion.settings.main.scheme, conversion.support.variant
    sides = None if scheme.name == "tensor" else tuple(scheme.block)
    return Output(
        str(setup or variant.setup),
        setup or variant.setup,
        options,
        variant,
        sides,
        "all"
        if conversion.settings.static_inputs
        else "experts"
        if options.get("experts") == "nvfp4"
        else None,
        digest.hexdigest()[:16],
    )


def _all_but_one(conversion):
    """Then every kind of module is in the skip list, under the names that we give it."""
    names = [decision.tensor.name for decision in conversion.decisions if decision.quantize]
    dense = [name for name in names if "expert" not in name] or names
    last = precision_group(max(dense, key=lambda name: ("o_proj" in name, name)))
    return [f"^{module_of(name)}" for name in names if precision_group(name) != last]
