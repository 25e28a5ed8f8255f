"""Join each tensor of codes to its scales, find its scheme, and say what does not fit."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from math import prod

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


def take_codes(tensors: dict[str, Tensor], config: QuantConfig | None) -> list[Parameter]:
    """Move each weight's scales out of `tensors`, and give packed codes their weight's entry."""
    packed = {t.name: t for t in tensors.values() if t.dtype in _PACKED_DTYPES}
    unpacked = {n: one for n, t in packed.items() if (one := _as_fp4(t, tensors, config))}
    stored = {one.name: packed[name] for name, one in unpacked.items()}
    if unpacked:
        entries = [unpacked.get(name, tensor) for name, tensor in tensors.items()]
        tensors.clear()
        tensors.update((tensor.name, tensor) for tensor in entries)
    codes = [tensor for tensor in tensors.values() if tensor.dtype in ELEMENTS]
    # NVFP4's scales are e4m3 themselves, so they go before anything takes them for codes.
    scales = {name: _take(name, SCALES, tensors) for name in stored}
    parameters = [
        Parameter(t, scales[t.name], None, None, _take(t.name, GLOBAL_SCALES, tensors), own)
        if (own := stored.get(t.name))
        else Parameter(t, _take(t.name, SCALES, tensors))
        for t in codes
        if t.name in tensors
    ]
    shards = {
        at: TABLE_SHARD.sub(".weight_scale", one.tensor.name)
        for at, one in enumerate(parameters)
        if not one.scales and TABLE_SHARD.search(one.tensor.name)
    }
    shared = {name: tensors.pop(name, None) for name in set(shards.values())}
    for at, name in shards.items():
        parameters[at] = parameters[at]._replace(scales=shared[name])
    return parameters


def _take(name: str, endings: Iterable[str], tensors: dict[str, Tensor]) -> Tensor | None:
    for ending in endings:
        if (own := stored_name(name, ending)) in tensors:
            return tensors.pop(own)
    return None


def _as_fp4(
    tensor: Tensor, tensors: Mapping[str, Tensor], config: QuantConfig | None
) -> Tensor | None:
    """Return the weight that these bytes hold, if the config or their scales say that it is FP4."""
    found, shape = _PACKED_NAME.fullmatch(tensor.name), tensor.shape
    if not found or len(shape) < 2 or (found[2] and found[1] in tensors):
        return None
    if found[2] == "_blocks":
        shape = (*shape[:-2], shape[-2] * shape[-1])
    if tensor.dtype != E2M1.dtype:
        shape = (*shape[:-1], 2 * shape[-1])
    name = found[1]
    scales = next(filter(None, (tensors.get(stored_name(name, one)) for one in SCALES)), None)
    declared = config and any(group.scheme.element.packed for group in config.groups)
    group = {"U8": 32, "F8_E8M0": 32, E4M3.dtype: 16 if config else 0}.get(
        scales.dtype if scales else ""
    )
    fits = scales and group and scales.shape == (*shape[:-1], shape[-1] // group)
    return tensor._replace(name=name, dtype=E2M1.dtype, shape=shape) if declared or fits else None


def with_schemes(
    parameters: Sequence[Parameter], config: QuantConfig | None, model: Architecture
) -> dict[str, Parameter]:
    """FP4's tensors show its scheme. FP8's is the config's, or else the first usual one to fit."""
    fp8 = [one for one in parameters if one.scales and not one.stored]
    declared = config and any(not group.scheme.element.packed for group in config.groups)
    usual = (
        BLOCK_FP8 if declared else _first_fitting([p for p in fp8 if not is_table(p.tensor.name)])
    )
    joined = {}
    for one in parameters:
        name, scales = one.tensor.name, one.scales
        scheme = config.group_of(module_of(name)).scheme if config else usual
        if one.stored:
            scheme = _fp4_scheme(one, scheme)
        else:
            scheme = usual if scheme.element.packed else scheme
            if scales and not scales.name.startswith(module_of(name)):
                scheme = _SHARED
            elif scales and is_table(name) and fault_of(one._replace(scheme=scheme)):
                scheme = _first_fitting([one], scheme)
            elif scales and name.endswith(".qkv_proj.weight"):
                scheme = _with_slabs(one, scheme, model)
        scheme = _as_stored(scheme, one.tensor.dtype, scales.dtype if scales else "")
        joined[name] = Parameter(one.tensor, scales, scheme, *one[3:])
    return joined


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
    short = len(shape) < len(wanted)
    return shape in (wanted, (wanted[0], 1, wanted[-1], 1) * (len(wanted) == 2) or wanted) or (
        short and [n for n in shape if n != 1] == [n for n in wanted if n != 1]
    )
