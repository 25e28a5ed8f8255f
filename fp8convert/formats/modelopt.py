"""NVIDIA ModelOpt's format, `quant_method: modelopt`."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from fp8convert.formats.config import (
    DYNAMIC,
    STATIC,
    UNQUANTIZED,
    Format,
    Group,
    QuantConfig,
    names_in,
)
from fp8convert.formats.encoding import Encoding
from fp8convert.quant.schemes import CHANNEL, NVFP4, SCHEMES, TENSOR, Scheme
from fp8convert.storage.documents import Document

MODELOPT = "modelopt"
SECOND_FILE = "hf_quant_config.json"  # older releases have only this, and TensorRT-LLM reads it
_MIXED = "MIXED_PRECISION"
# Each quant_algo's scheme and activations. We write the first that fits.
_ALGOS = {
    "FP8": ("tensor", STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": ("channel", DYNAMIC),
    "FP8_PB_WO": ("block", DYNAMIC),
    "FP8_BLOCK_SCALES": ("block", DYNAMIC),
    "MXFP8": ("mx", DYNAMIC),
    "NVFP4": ("nvfp4", STATIC),
    "W4A16_NVFP4": ("nvfp4", UNQUANTIZED),
    "MXFP4": ("mxfp4", DYNAMIC),
    "W4A8_MXFP4_FP8": ("mxfp4", STATIC),
    "W4A8_NVFP4_FP8": ("nvfp4", STATIC),
}


class ModelOptFormat(Format):
    name = MODELOPT
    methods = (MODELOPT, "modelopt_fp8", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")
    skip_keys = ("ignore", "exclude_modules")
    e8m0_scales = False
    flat_scales = True
    static_schemes = ("tensor", "nvfp4")

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        usual = super().encoding(scheme, static_inputs)
        if scheme.is_block:
            return usual._replace(grid="padded")
        return usual._replace(grid="flat") if scheme.block == CHANNEL else usual

    def why_not(self, dense: Collection[Scheme], experts: Collection[Scheme]) -> str | None:
        named = {SCHEMES[name] for name, _ in _ALGOS.values()}
        for scheme in (*dense, *experts):
            if scheme.plain not in named:
                return f"it has no quant_algo for {scheme} weights"
        return None

    def has_activations(self, scheme: Scheme, static: bool) -> bool:
        """Its per-tensor FP8 is always static."""
        return super().has_activations(scheme, static) if static else scheme.block != TENSOR

    def read(self, document: Document) -> QuantConfig | None:
        document = flattened(document)
        algo, layers = str(document.get("quant_algo")).upper(), document.get("quantized_layers")
        targets = defaultdict[str, list[str]](list)
        if algo == _MIXED and isinstance(layers, dict):
            for module, entry in layers.items():
                name = entry.get("quant_algo") if isinstance(entry, dict) else None
                targets[str(name).upper()].append(module)
        else:
            targets["W4A16_NVFP4" if algo == "NVFP4" and _weights_only(document) else algo] = []
        if not targets or targets.keys() - _ALGOS.keys():
            return None
        groups = tuple(
            Group(SCHEMES[_ALGOS[name][0]], tuple(modules), not modules, _ALGOS[name][1])
            for name, modules in targets.items()
        )
        lists = (names_in(document.get(key)) for key in self.skip_keys)
        static = document.get("kv_cache_quant_algo") or document.get("kv_cache_scheme")
        return QuantConfig(
            MODELOPT,
            groups,
            skipped=next((names for names in lists if names is not None), None),
            kv_cache=STATIC if static else None,
        )

    def write(self, config: QuantConfig) -> Document:
        first, *others = algos = list(map(_algo_of, config.groups))
        document: Document = {
            "quant_method": MODELOPT,
            "quant_algo": _MIXED if others else first,
            "ignore": list(config.skipped or ()),
            "producer": {"name": "fp8convert"},
        }
        if any(group.scheme.has_global_scale for group in config.groups):
            document["group_size"] = NVFP4.block.cols
        if others:
            document["quantized_layers"] = {
                module: {"quant_algo": algo}
                | ({"group_size": NVFP4.block.cols} if group.scheme.has_global_scale else {})
                for algo, group in zip(algos, config.groups, strict=True)
                for module in group.modules
            }
        if config.kv_cache:
            document["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return document

    def files(self, document: Document) -> dict[str, Document]:
        config = self.read(document)
        assert config
        inner = {
            "quant_algo": _algo_of(config.groups[0]) if config.targets is None else _MIXED,
            "kv_cache_quant_algo": "FP8" if config.kv_cache else None,
            "group_size": max(min(group.scheme.block.cols for group in config.groups), 0) or None,
            "exclude_modules": list(config.skipped or ()),
        }
        if layers := flattened(document).get("quantized_layers"):
            inner["quantized_layers"] = layers
        producer = document.get("producer") or {"name": "fp8convert"}
        return {SECOND_FILE: {"producer": producer, "quantization": inner}}

    def faults(self, document: Document) -> Iterator[str]:
        document = flattened(document)
        layers = document.get("quantized_layers")
        for entry in document, *(layers.values() if isinstance(layers, dict) else ()):
            is_nvfp4 = isinstance(entry, dict) and str(entry.get("quant_algo")).endswith("NVFP4")
            if is_nvfp4 and (size := entry.get("group_size")) not in (None, NVFP4.block.cols):
                yield f"the group_size {size}, where NVFP4 has {NVFP4.block.cols}"
                return

    def retargeted(self, theirs: Document, output: Document) -> Document:
        return {key: output[key] for key in ("quant_algo", "quantized_layers") if key in output}


def flattened(document: Document) -> Document:
    """Return a config, or the contents of SECOND_FILE, as one level of keys."""
    inner = document.get("quantization")
    outer = {key: value for key, value in document.items() if key != "quantization"}
    return {"quant_method": MODELOPT} | outer | (inner if isinstance(inner, dict) else {})


def _weights_only(document: Document) -> bool:
    groups = document.get("config_groups")
    listed = list(groups.values()) if isinstance(groups, dict) else []
    return bool(listed) and not any(
        not isinstance(group, dict) or group.get("input_activations") for group in listed
    )


def _algo_of(group: Group) -> str:
    alike = [algo for algo, (scheme, _) in _ALGOS.items() if scheme == group.scheme.name]
    return next((algo for algo in alike if _ALGOS[algo][1] == group.activations), alike[0])
