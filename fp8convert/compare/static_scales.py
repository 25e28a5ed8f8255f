"""Check the scales that no source has: those of inputs and of a KV cache, and global ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from math import inf, prod
from operator import attrgetter

import numpy as np

from fp8convert.compare.checks import Finding, finding
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations
from fp8convert.formats.config import DYNAMIC, STATIC
from fp8convert.model.names import is_table, layer_of, module_of, scale_groups
from fp8convert.model.patterns import Patterns
from fp8convert.model.settings import decoder_of
from fp8convert.quant.dtypes import WEIGHT_DTYPES
from fp8convert.quant.schemes import E2M1
from fp8convert.storage.files import Files
from fp8convert.storage.tensors import Tensor

_FLOATS = (*WEIGHT_DTYPES, "F64")
_MOST_VALUES = 1 << 16  # far more than any model has heads or experts
_BY_HEAD = re.compile(r"\.cache_?[kv]_")  # FastDeploy's names
_KV_HEADS = re.compile(r"key_value_heads|kv_heads")  # some families have one for each kind of layer
_Values = dict[str, tuple[float, ...]]  # by each scale's name


def check_static_scales(
    model: Checkpoint, files: Files | None = None, only: Sequence[str] = ()
) -> list[Finding]:
    """Find scales that are missing or fit no engine and, with `files`, those of a bad value.

    A global scale that is missing or misshapen is among the model's `faults`.
    """
    found, scales = [*_check_inputs(model), *_check_kv_cache(model)], static_scales(model)
    if only:
        selected = Patterns(only)
        found = [problem for problem in found if selected(problem.tensor or "")]
        scales = [scale for scale in scales if selected(scale.name)]
    for name, dtype, *_ in scales:
        if dtype not in _FLOATS:
            found.append(finding("scales", f"{name} is {dtype}, where a scale is a float.", name))
    values = _values_of(scales, files) if files else {}
    return [*found, *_bad_values(values), *_unshared(model, values)]


def static_scales(model: Checkpoint) -> list[Tensor]:
    global_scales = (p.global_scale for p in model.parameters.values() if p.global_scale)
    return [*_input_scales(model), *_kv_scales(model), *global_scales]


def _input_scales(model: Checkpoint) -> list[Tensor]:
    names = (name for name in model.tensors if "scale" in name and is_of_activations(name))
    return [model.tensors[name] for name in names if not KV_TENSOR.search(name)]


def _kv_scales(model: Checkpoint) -> list[Tensor]:
    """A family that we do not know may have a learned vector under such a name."""
    certain = model.rules.known or (model.quant_config and model.quant_config.kv_cache)
    return [
        tensor
        for name, tensor in model.tensors.items()
        if "_scale" in name and KV_TENSOR.search(name) and (certain or prod(tensor.shape) == 1)
    ]


def check_scale_values(scales: Iterable[Tensor], files: Files) -> Iterator[Finding]:
    return _bad_values(_values_of(scales, files))


def _values_of(scales: Iterable[Tensor], files: Files) -> _Values:
    """Read each file once and in order, so that a remote one serves neighbours in one request."""
    readable = (t for t in scales if t.dtype in _FLOATS and 0 < prod(t.shape) <= _MOST_VALUES)
    values, alike = _Values(), defaultdict[tuple[str, str], list[Tensor]](list)
    for scale in sorted(readable, key=attrgetter("offset")):
        alike[scale.file, scale.dtype].append(scale)
    for (file, stored), members in alike.items():
        dtype = WEIGHT_DTYPES.get(stored)
        spans = [(scale.offset, scale.offset + scale.size) for scale in members]
        with closing(files.open(file, spans)) as reader:
            data = b"".join([reader.read(end - start, start) for start, end in spans])
        floats = (
            np.frombuffer(data) if dtype is None else dtype.widen(np.frombuffer(data, dtype.bits))
        )
        numbers = iter(floats.tolist())
        values |= {scale.name: tuple(islice(numbers, prod(scale.shape))) for scale in members}
    return values


def _bad_values(values: _Values) -> Iterator[Finding]:
    claim = "where a scale is finite and positive"
    for name, numbers in values.items():
        for number in numbers:
            if not 0 < number < inf:
                yield finding("bad_scale", f"{name} holds {number:g}, {claim}.", name, claim=claim)
                break


def _unshared(model: Checkpoint, values: _Values) -> Iterator[Finding]:
    """Find the NVFP4 weights that engines fuse, and whose global scales differ."""
    scales = {
        name: values[parameter.global_scale.name]
        for name, parameter in model.parameters.items()
        if parameter.global_scale and parameter.global_scale.name in values
    }
    claim = "are fused by engines, but their global scales are"
    for first, *others in scale_groups(scales):
        for other in others:
            both = zip(
                scales[first], scales[other], strict=False
            )  # a stack has one for each expert
            if differing := [f"{x:.6g} and {y:.6g}" for x, y in both if x != y]:
                text = f"{first} and {other} {claim} {differing[0]}."
                yield finding("global_scale", text, first, claim=claim)
                break


def _check_inputs(model: Checkpoint) -> Iterator[Finding]:
    config = model.quant_config
    nvfp4 = any(scheme.has_global_scale for scheme in model.all_schemes)
    if not ((config and STATIC in config.activations) or (nvfp4 and _input_scales(model))):
        return
    for tensor in model.quantized:
        module, stack = module_of(tensor.name), tensor.shape[:-2]
        fp4_stack = bool(stack) and tensor.dtype == E2M1.dtype
        static = config and config.group_of(module).activations == STATIC
        if scale := model.input_scale(tensor.name):
            experts = prod(stack)
            counts = (1, experts, 2 * experts) if fp4_stack else (1, experts)  # gate's and up's
            if prod(scale.shape) not in counts:
                wanted = "one number, or one for each expert" if stack else "one number"
                text = f"{scale.name} is {list(scale.shape)}, but must be {wanted}."
                yield finding("scales", text, tensor.name)
        elif static and not (fp4_stack or is_table(module)):
            text = f"Activations are static, but {module} has no input_scale."
            yield finding("scales", text, module, claim="has no input_scale")


def _check_kv_cache(model: Checkpoint) -> Iterator[Finding]:
    cache = model.quant_config and model.quant_config.kv_cache
    if cache == DYNAMIC:
        for name in filter(KV_TENSOR.search, model.tensors):
            yield finding("kv_unexpected", f"{name} belongs to a static KV cache.", name)
        return
    scales = _kv_scales(model)
    if scales and not cache:
        text = f"{scales[0].name} is a KV cache's scale, but the config has no static cache."
        yield finding("kv_undeclared", text, scales[0].name, error=False)
    if scales or cache:
        reason = "The cache is static" if cache else "It has scales of a KV cache"
        for name in _missing_kv_scales(model, scales):
            yield finding("kv_missing", f"{reason}, but {name} is missing.", name)
    for scale in scales:
        if prod(scale.shape) != 1 and (wanted := _other_kv_shape(model, scale)):
            text = f"{scale.name} is {list(scale.shape)}, but engines take {wanted}."
            yield finding("kv_shape", text, scale.name)


def _other_kv_shape(model: Checkpoint, scale: Tensor) -> str | None:
    """Say what engines take, unless that is this scale, with a value for each head."""
    scheme = (model.quantization or {}).get("kv_cache_scheme")
    by_head = isinstance(scheme, dict) and scheme.get("strategy") == "attn_head"
    if not (by_head or _BY_HEAD.search(scale.name)):
        return "one number"
    architecture, settings = model.rules.architecture, decoder_of(model.config)[1]
    heads = architecture.heads if scale.name.endswith(".q_scale") else architecture.kv_heads
    counts = [heads, *(count for key, count in settings.items() if _KV_HEADS.search(key))]
    if prod(scale.shape) in counts or (scale.size and not heads):
        return None
    return f"one number for each of its {heads} heads"


def _missing_kv_scales(model: Checkpoint, scales: Sequence[Tensor]) -> Iterator[str]:
    names = [scale.name for scale in scales]
    have = {(layer_of(name), kind) for name in names for kind in "kv" if _is_scale_of(kind, name)}
    for name in model.tensors:
        # Outside the decoder's layers, as in an image tokenizer, attention has no cache.
        attention = (
            name.endswith((".k_proj.weight", ".qkv_proj.weight")) and layer_of(name) is not None
        )
        if attention and not (model.rules.in_tower(name) or model.rules.architecture.is_mtp(name)):
            module, layer = name.rsplit(".", 2)[0], layer_of(name)
            yield from (f"{module}.{kind}_scale" for kind in "kv" if (layer, kind) not in have)


def _is_scale_of(kind: str, name: str) -> bool:
    endings = f".{kind}_scale", f"cache_{kind}_scale", f"{kind}_matmul.activation_scale"
    return name.endswith((*endings, f"{kind}_proj.output_scale", ".kv_scale"))
