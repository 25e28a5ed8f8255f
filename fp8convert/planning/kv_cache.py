"""Plan an FP8 KV cache. A static one stores scales, in the engine's layout; a dynamic one none."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

import numpy as np

from fp8convert.engines.engines import ENGINES, Engine, reads
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.model.names import layer_of
from fp8convert.model.rules import Rules
from fp8convert.model.weights import Parameter
from fp8convert.planning.request import KvScales
from fp8convert.planning.settings import Settings
from fp8convert.planning.units import Unit
from fp8convert.quant.schemes import E4M3
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor


def check_kv_choice(settings: Settings) -> list[Note]:
    engine = _reader(settings)
    if settings.request.kv_cache == "static":
        if not engine.static_kv:
            able = " or ".join(name for name, other in ENGINES.items() if other.static_kv)
            raise Fp8ConvertError(
                f"{engine.name} reads no KV cache scales. Drop --kv-cache, or give --engine {able}."
            )
        return [Note(engine.static_kv.advice)]
    if settings.request.kv_cache is None:
        return []
    if not engine.dynamic_kv:
        raise Fp8ConvertError(
            f"A dynamic KV cache is FastDeploy's; {engine.name} would use a scale of 1.0. "
            "Use --kv-cache static, with --kv-text or --kv-scales."
        )
    if not _reads_all(engine, settings):
        raise Fp8ConvertError(
            "A dynamic KV cache is FastDeploy's, which loads only --format fp8 with --scheme "
            "block. Choose those, or use --kv-cache static."
        )
    text = "The dynamic KV cache is for FastDeploy; other engines would use a scale of 1.0."
    return [Note(f"{text} {engine.dynamic_kv}", warning=settings.reader.engine is None)]


def output_kv_cache(settings: Settings) -> tuple[str | None, list[Note]]:
    """Return the chosen KV cache, or else a quantized source's if it can be carried over."""
    config = settings.source.quant_config if settings.source else None
    theirs = config.kv_cache if config else None
    if settings.request.kv_cache or theirs != "dynamic":
        return settings.request.kv_cache or theirs, []
    engines = [settings.reader.engine] if settings.reader.engine else ENGINES.values()
    if any(engine.dynamic_kv and _reads_all(engine, settings) for engine in engines):
        return theirs, []
    text = "The source has FastDeploy's dynamic KV cache, which this output cannot have."
    return None, [Note(text, warning=True)]


def _reads_all(engine: Engine, settings: Settings) -> bool:
    return all(reads(engine, settings.format.name, group.scheme) for group in settings.used)


def _reader(settings: Settings) -> Engine:
    return settings.reader.target or next(engine for engine in ENGINES.values() if engine.static_kv)


def attention_modules(tensors: Iterable[Tensor], rules: Rules) -> dict[int, str]:
    """Map each decoder layer to its attention module that has a KV cache."""
    modules = {}
    for tensor in tensors:
        found = re.fullmatch(r"(.*)\.(k_proj|qkv_proj|kv_a_proj_with_mqa)\.weight", tensor.name)
        if not found or rules.in_tower(tensor.name) or rules.architecture.is_mtp(tensor.name):
            continue
        if found[2] == "kv_a_proj_with_mqa":
            raise Fp8ConvertError(
                f"{found[1]} is latent attention, for whose cache engines have no common scale "
                "tensor. Drop --kv-cache static."
            )
        if (layer := layer_of(tensor.name)) is not None:
            modules[layer] = found[1]
    if not modules:
        raise Fp8ConvertError("No layer has a k_proj or a qkv_proj. Drop --kv-cache static.")
    return modules


def parse_kv_scales(values: Document, label: str) -> KvScales:
    """Parse entries such as layers.0.self_attn.k_scale: one number, or one for each head."""
    scales: dict[int, dict[str, tuple[float, ...]]] = {}
    for name, value in values.items():
        found, layer = re.search(r"\.([kv])_scale$", name), layer_of(name)
        if not found or layer is None or ".mtp." in f".{name}":
            continue
        numbers = value if isinstance(value, list) else [value]
        if not numbers or not all(type(n) in (int, float) and 1e-30 < n < 1e30 for n in numbers):
            raise Fp8ConvertError(
                f"In {label}, {name} is not a positive number or a list of them. "
                "Give the largest magnitude divided by 448."
            )
        scales.setdefault(layer, {})[found[1]] = tuple(map(float, numbers))
    return scales


def static_units(
    tensors: Sequence[Tensor], settings: Settings, scales: KvScales | None
) -> list[Unit]:
    """Without `scales`, only the units' sizes are right."""
    engine, format = _reader(settings), settings.format
    if not (support := engine.formats.get(format.name)):
        raise Fp8ConvertError(f"The {format.name} format has no static KV cache. Drop --kv-cache.")
    modules, heads = (
        attention_modules(tensors, settings.rules),
        settings.rules.architecture.kv_heads,
    )
    if scales is not None:
        _refuse_other_layers(scales, tensors)
        _refuse_gaps(scales, modules, heads)
    units = []
    for layer, kind in product(sorted(modules), "kv"):
        given = (1.0,) if scales is None else scales[layer][kind]
        if engine.static_kv and engine.static_kv.amax_by_head:
            values = np.resize(np.array(given) * E4M3.maximum, heads or len(given))
        else:
            values = np.full(format.tensor_scale_shape, max(given))
        name = f"{modules[layer]}.{support.kv_scale.format(kind=kind)}"
        output = Parameter(Tensor(name, "F32", values.shape))
        units.append(Unit(output, values.astype("<f4").tobytes()))
    return units


def _refuse_other_layers(scales: KvScales, tensors: Sequence[Tensor]) -> None:
    last = max(layer_of(tensor.name) or 0 for tensor in tensors)
    if max(scales, default=0) > last + 1:  # one layer more is a multi-token-prediction layer
        raise Fp8ConvertError(
            f"There are KV cache scales for layer {max(scales)}, and the model ends at {last}. "
            "Give this model's scales."
        )


def _refuse_gaps(scales: KvScales, modules: Mapping[int, str], heads: int | None) -> None:
    missing = []
    for layer, kind in product(sorted(modules), "kv"):
        name, given = f"{modules[layer]}.{kind}_scale", scales.get(layer, {}).get(kind)
        if not given:
            missing.append(name)
        elif heads and len(given) not in (1, heads):
            raise Fp8ConvertError(
                f"{name} has {len(given)} values, and the model {heads} KV heads. Give one value, "
                "or one for each head."
            )
    if missing:
        raise Fp8ConvertError(
            f"The KV cache's scales lack {some(missing)}. Give every layer's, or calibrate them "
            "with --kv-text."
        )
