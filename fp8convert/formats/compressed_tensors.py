"""llm-compressor's format, `quant_method: compressed-tensors`."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from fp8convert.formats.config import (
    DYNAMIC,
    STATIC,
    UNQUANTIZED,
    Format,
    Group,
    QuantConfig,
    block_in,
    names_in,
    scheme_for,
)
from fp8convert.formats.encoding import Encoding
from fp8convert.quant.schemes import CHANNEL, E2M1, E4M3, TENSOR, Scheme
from fp8convert.storage.documents import Document

COMPRESSED_TENSORS = "compressed-tensors"
_EVERY_LINEAR = "Linear"  # a target is a class, a module's name, or `re:` and an expression
_E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
_ELEMENTS = {8: E4M3, 4: E2M1}  # its config gives only the count of bits
_FLOAT, _MIXED = "float-quantized", "mixed-precision"
# By scheme, where it is not _FLOAT.
_OWN_FORMATS = {
    "mx": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}


class CompressedTensorsFormat(Format):
    name = COMPRESSED_TENSORS
    methods = (COMPRESSED_TENSORS,)
    skip_keys = ("ignore",)
    tensor_scale_shape = (1,)
    e8m0_scales = False  # the library has no arithmetic for that dtype
    static_schemes = ("tensor", "channel", "nvfp4")
    matches_whole_names = True

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        inputs = "input_global_scale" if scheme.has_global_scale else "input_scale"
        return Encoding(
            replace(scheme, divides=scheme.has_global_scale),
            codes="weight_packed" if scheme.element.packed else "weight",
            global_scale="weight_global_scale" if scheme.has_global_scale else "",
            input_scale=inputs if static_inputs else "",
            scalar=self.tensor_scale_shape,
        )

    def why_not(self, dense: Collection[Scheme], experts: Collection[Scheme]) -> str | None:
        for scheme in (*dense, *experts):
            if scheme.element not in _ELEMENTS.values():
                return f"it has no {scheme.element.name} weights"
        return None

    def read(self, document: Document) -> QuantConfig | None:
        listed, groups = document.get("config_groups"), []
        if not (listed and isinstance(listed, dict)):
            return None
        for group in listed.values():
            if not (scheme := _scheme_of(group, document.get("format"))):
                return None
            targets = names_in(group.get("targets")) or ()
            named = tuple(target for target in targets if target != _EVERY_LINEAR)
            groups.append(Group(scheme, named, _EVERY_LINEAR in targets, _activations_of(group)))
        return QuantConfig(
            COMPRESSED_TENSORS,
            tuple(groups),
            powers_of_two=all(group.scheme.fixed_scales for group in groups),
            skipped=names_in(document.get("ignore")),
            kv_cache="static" if document.get("kv_cache_scheme") else None,
        )

    def write(self, config: QuantConfig) -> Document:
        groups = {f"group_{n}": _write_group(group) for n, group in enumerate(config.groups)}
        first, *others = {group["format"] for group in groups.values()}
        cache = _E4M3 | {"strategy": "tensor", "dynamic": False}
        return {
            "quant_method": COMPRESSED_TENSORS,
            "quantization_status": "compressed",
            "format": _MIXED if others else first,
            "config_groups": groups,
            "ignore": list(config.skipped or ()),
            "kv_cache_scheme": cache if config.kv_cache else None,
        }

    def faults(self, document: Document) -> Iterator[str]:
        """Early llm-compressor wrote `frozen` and `naive-quantized` for the same files."""
        if (status := document.get("quantization_status")) not in ("compressed", "frozen"):
            yield f"the quantization_status '{status or ''}', where codes need 'compressed'"
        groups = document["config_groups"].values()
        for group in groups:
            for key, value in ("symmetric", True), ("dynamic", False):
                if (found := group["weights"].get(key, value)) is not value:
                    yield f"weights with {key} set to {json.dumps(found)}, unlike FP8's"
        known = (None, "naive-quantized", _FLOAT, _MIXED, *_OWN_FORMATS.values())
        for place in document, *groups:
            if (format := place.get("format")) not in known:
                yield f"the format '{format}', which is not of FP8"
        for group in groups:
            format = group.get("format") or document.get("format")
            if format and format != _MIXED and (scheme := _scheme_of(group, format)):
                is_fp4 = scheme.element.packed or "fp4" in str(format)
                if is_fp4 and format != _OWN_FORMATS.get(scheme.name):
                    yield f"the format '{format}' for {scheme.name} weights"

    def retargeted(self, theirs: Document, output: Document) -> Document:
        """Keep their first group, with our targets, if their groups differ only in targets."""
        (name, first), *others = theirs["config_groups"].items()
        usual, *further = output["config_groups"].values()
        targets = {"targets": usual["targets"]}
        if further or any(group | targets != first | targets for _, group in others):
            return {key: output[key] for key in ("config_groups", "format")}
        return {"config_groups": {name: first | targets}}


def _write_group(group: Group) -> Document:
    scheme, block = group.scheme, group.scheme.block
    element = _E4M3 | {"num_bits": scheme.element.bits}
    weights: Document = {"strategy": scheme.name}
    activations: Document = {"strategy": "token"}
    if scheme.name in _OWN_FORMATS:
        weights = {"strategy": "group", "group_size": block.cols, "scale_dtype": "torch.uint8"}
        if scheme.has_global_scale:
            weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        activations = weights
    elif scheme.is_block:
        weights["block_structure"] = list(block)
        activations = {"strategy": "group", "group_size": block.cols}
    inputs = element | activations | {"dynamic": True}
    if group.activations == STATIC and scheme.has_global_scale:
        inputs["dynamic"] = "local"
    elif group.activations == STATIC:
        inputs |= {"strategy": "tensor", "dynamic": False}
    return {
        "targets": [_EVERY_LINEAR, *group.targets] if group.every_linear else [*group.targets],
        "format": _OWN_FORMATS.get(scheme.name, _FLOAT),
        "weights": element | weights | {"dynamic": False},
        "input_activations": None if group.activations == UNQUANTIZED else inputs,
    }


def _scheme_of(group: Any, format: object) -> Scheme | None:
    match group:
        case {
            "weights": {"num_bits": 4 | 8, "type": "float", "strategy": str(strategy)} as weights
        }:
            by_group = block_in([1, weights.get("group_size")])
        case _:
            return None
    blocks = {
        "tensor": TENSOR,
        "channel": CHANNEL,
        "block": block_in(weights.get("block_structure")),
        "group": by_group,
        "tensor_group": by_group if weights["num_bits"] == 4 else None,
    }
    format = group.get("format") if format == _MIXED else format
    element = _ELEMENTS[weights["num_bits"]].name
    return scheme_for(element, blocks.get(strategy), format == _OWN_FORMATS["mx"])


def _activations_of(group: Document) -> str:
    """Under `local`, groups are scaled as they come, but the global scale is static."""
    match group.get("input_activations"):
        case {"type": "float", "num_bits": bits, **rest} if bits in (
            8,
            group["weights"]["num_bits"],
        ):
            return DYNAMIC if rest.get("dynamic") not in (None, False, "local") else STATIC
        case None:
            return UNQUANTIZED
    return "not FP8"
