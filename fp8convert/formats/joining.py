"""Join each tensor of codes to its scales, find its scheme, and say what does not fit."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

from fp8convert.formats import FORMATS
from fp8convert.formats.config import QuantConfig
from fp8convert.formats.encoding import stored_name
from fp8convert.model.names import TABLE_SHARD, is_table, module_of
from fp8convert.model.rules import Architecture
from fp8convert.model.weights import Parameter
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.schemes import (
    BLOCK_FP8,
    E2M1,
    E4M3,
    ELEMENTS,
    MXFP4,
    NVFP4,
    SCALE_DTYPES,
    SCHEMES,
    Block,
    Scheme,
)
from fp8convert.storage.tensors import Tensor

GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")  # a multiplier, and a divisor
SCALES = tuple(dict.fromkeys(chain(*(format.scale_suffixes for format in FORMATS.values()))))
# Tried in turn where no config says what the scheme is.
_USUAL_SCHEMES = (
    *(SCHEMES[name] for name in ("block", "tensor", "channel", "mx")),
    *(BLOCK_FP8.with_block(Block(*size)) for size in ((64, 64), (32, 32), (1, 128))),
)
_DIVIDING, _SHARED = replace(NVFP4, divides=True), replace(SCHEMES["tensor"], shared=True)
_PACKED_DTYPES = ("U8", "I8", E2M1.dtype)
_PACKED_NAME = re.compile(r"(.*\.weight|.*\.experts\.\w+_proj)(_packed|_blocks)?")


def join_scales(tensors: Mapping[str, Tensor], config: QuantConfig | None) -> dict[str, Parameter]:
    """Return every tensor but the scales, with its scales. Packed codes get their weight's name."""
    declared = bool(config and any(group.scheme.element.packed for group in config.groups))
    # NVFP4's scales are e4m3 themselves, so they go before anything takes them for codes.
    left, fp4 = dict(tensors), {}
    for name, tensor in tensors.items():
        if tensor.dtype in _PACKED_DTYPES and (weight := _unpacked(tensor, tensors)):
            scales = _find(weight.name, SCALES, left)
            if declared or _are_of_fp4(scales, weight, config):
                number = _find(weight.name, GLOBAL_SCALES, left)
                fp4[name] = Parameter(weight, scales, None, None, number, tensor)
                _remove(left, scales, number)
    parameters = {}
    for name, tensor in left.items():
        parameter = fp4.get(name) or Parameter(tensor)
        if tensor.dtype in ELEMENTS and not parameter.stored:
            parameter = Parameter(tensor, _find(name, SCALES, left) or _shared_scale(name, left))
        parameters[parameter.tensor.name] = parameter
    _remove(parameters, *[p.scales for p in parameters.values() if p.scales and not p.stored])
    return parameters


def _find(name: str, endings: Iterable[str], tensors: Mapping[str, Tensor]) -> Tensor | None:
    for ending in endings:
        if found := tensors.get(stored_name(name, ending)):
            return found
    return None


def _shared_scale(name: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the one scale of all shards of a table."""
    scale, is_shard = TABLE_SHARD.subn(".weight_scale", name)
    return tensors.get(scale) if is_shard else None


def _remove(by_name: dict[str, Any], *tensors: Tensor | None) -> None:
    for tensor in filter(None, tensors):
        by_name.pop(tensor.name, None)


def _unpacked(tensor: Tensor, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Return the weight that these bytes hold, if they are FP4."""
    found, shape = _PACKED_NAME.fullmatch(tensor.name), tensor.shape
    if not found or len(shape) < 2 or (found[2] and found[1] in tensors):
        return None
    shape = _unpacked_shape(shape, found[2] == "_blocks", tensor.dtype)
    return Tensor(found[1], E2M1.dtype, shape, tensor.offset, tensor.file)


@lru_cache(maxsize=1024)  # a model has many weights, which then share a few shapes
def _unpacked_shape(shape: tuple[int, ...], in_blocks: bool, dtype: str) -> tuple[int, ...]:
    if in_blocks:
        shape = (*shape[:-2], shape[-2] * shape[-1])
    return shape if dtype == E2M1.dtype else (*shape[:-1], 2 * shape[-1])


def _are_of_fp4(scales: Tensor | None, weight: Tensor, config: QuantConfig | None) -> bool:
    """Tell by the scales, where the config does not say that any weight is FP4."""
    groups = {"U8": 32, "F8_E8M0": 32} | ({E4M3.dtype: 16} if config else {})
    if not scales or scales.dtype not in groups:
        return False
    return scales.shape == (*weight.shape[:-1], weight.shape[-1] // groups[scales.dtype])


def add_schemes(
    parameters: dict[str, Parameter], config: QuantConfig | None, model: Architecture
) -> None:
    """FP4's tensors show its scheme. FP8's is the config's, or else the first usual one to fit."""
    codes = {name: p for name, p in parameters.items() if p.tensor.dtype in ELEMENTS}
    usual = BLOCK_FP8
    if not (config and any(not group.scheme.element.packed for group in config.groups)):
        fp8 = [p for name, p in codes.items() if p.scales and not (p.stored or is_table(name))]
        usual = _first_fitting(fp8)
    for name, parameter in codes.items():
        tensor, scales, _, fused, global_scale, stored = parameter
        scheme = config.group_of(module_of(name)).scheme if config else usual
        if stored:
            scheme = _fp4_scheme(parameter, scheme)
        else:
            scheme = _fp8_scheme(parameter, usual if scheme.element.packed else scheme, model)
        scheme = _as_stored(scheme, tensor.dtype, scales.dtype if scales else "")
        parameters[name] = Parameter(tensor, scales, scheme, fused, global_scale, stored)


def _fp8_scheme(parameter: Parameter, declared: Scheme, model: Architecture) -> Scheme:
    name = parameter.tensor.name
    if not parameter.scales:
        return declared
    if not parameter.scales.name.startswith(module_of(name)):
        return _SHARED
    if is_table(name) and fault_of(parameter._replace(scheme=declared)):
        return _first_fitting([parameter], declared)
    return (
        _with_slabs(parameter, declared, model) if name.endswith(".qkv_proj.weight") else declared
    )


def _first_fitting(parameters: Sequence[Parameter], otherwise: Scheme = BLOCK_FP8) -> Scheme:
    fitting = (
        s for s in _USUAL_SCHEMES if not any(fault_of(p._replace(scheme=s)) for p in parameters)
    )
    return next(fitting, otherwise)


def _fp4_scheme(parameter: Parameter, declared: Scheme) -> Scheme:
    _, scales, _, _, global_scale, _ = parameter
    if global_scale:
        return _DIVIDING if global_scale.name.endswith("global_scale") else NVFP4
    if scales and scales.dtype in (E4M3.dtype, "U8", "F8_E8M0"):
        return NVFP4 if scales.dtype == E4M3.dtype else MXFP4
    return declared if declared.element.packed else MXFP4


def _with_slabs(parameter: Parameter, scheme: Scheme, model: Architecture) -> Scheme:
    """MiMo stacks one [q, k, v] slab for each KV head, and quantizes each alone."""
    slabs, rows = model.kv_heads or 1, parameter.shape[0]
    if not scheme.is_block or rows % slabs or not rows // slabs % scheme.block.rows:
        return scheme
    stacked = replace(scheme, slabs=slabs)
    is_mimo = (model.model_type or "").startswith("mimo_v2")
    wanted = is_mimo or fault_of(parameter._replace(scheme=scheme))
    return stacked if wanted and not fault_of(parameter._replace(scheme=stacked)) else scheme


@lru_cache  # weights of one kind then share one scheme
def _as_stored(scheme: Scheme, codes: str, scales: str) -> Scheme:
    return replace(scheme, element=ELEMENTS[codes], scale_dtype=scales or scheme.scale_dtype)


def fault_of(parameter: Parameter) -> str | None:
    """Return why a quantized weight cannot be read, if it cannot."""
    codes, scales, scheme, _, global_scale, stored = parameter
    kind = "FP4" if stored else "FP8"
    if not (scales and scheme):
        return f"{codes.name} is {kind}, but has no scales."
    dtype, usual = SCALE_DTYPES.get(scales.dtype), SCALE_DTYPES[SCHEMES[scheme.name].scale_dtype]
    if not dtype or (dtype is not usual if stored else dtype is ScaleDtype.E4M3):
        of = f"{scheme.name} scales" if stored else "scales"
        return f"{scales.name} is {scales.dtype}, which is not a valid dtype for {of}."
    if len(codes.shape) < 2:
        return f"{codes.name} is {kind}, but is not a matrix."
    if stored and codes.shape[-1] % scheme.block.cols:
        return (
            f"{codes.name} {list(codes.shape)} does not hold whole groups of {scheme.block.cols}."
        )
    if not _fits(scales.shape, wanted := parameter.scale_shape(scheme)):
        needs = f"{codes.name} {list(codes.shape)} in {scheme} blocks needs {list(wanted)}"
        return f"{scales.name} is {list(scales.shape)}, but {needs}."
    if scheme.has_global_scale and not global_scale:
        return f"{codes.name} is NVFP4, but has no global scale."
    counts = 1, prod(codes.shape[:-2])
    if global_scale and (global_scale.dtype != "F32" or prod(global_scale.shape) not in counts):
        found = f"{global_scale.dtype} {list(global_scale.shape)}"
        return f"{global_scale.name} is {found}, where a global scale is one F32 number."
    return None


def _fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Compare shapes, allowing for dimensions of size 1 that tools leave out or ModelOpt adds."""
    if shape == wanted or (len(wanted) == 2 and shape == (wanted[0], 1, wanted[1], 1)):
        return True
    return len(shape) < len(wanted) and [n for n in shape if n != 1] == [
        n for n in wanted if n != 1
    ]
