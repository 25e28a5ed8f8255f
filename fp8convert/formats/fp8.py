"""DeepSeek's convention, `quant_method: fp8`, and its variants for MXFP8 and for FP4 experts."""

from collections.abc import Collection, Iterator

from fp8convert.formats.config import (
    DYNAMIC,
    EXPERT_DTYPE,
    ROUTED_EXPERTS,
    STATIC,
    Format,
    Group,
    QuantConfig,
    block_in,
    names_in,
    scheme_for,
)
from fp8convert.formats.encoding import Encoding
from fp8convert.quant.schemes import BLOCK_FP8, MXFP4, NVFP4, SCHEMES, TENSOR, Scheme
from fp8convert.storage.documents import Document

FP8 = "fp8"
_METHODS = {"mx": "mxfp8"}  # by scheme, where it is not FP8
# These say that the routed experts are MXFP4: for vLLM and MiMo, for SGLang and Ling, for DeepSeek.
_EXPERTS_KEYS = ("store_dtype", "routed_experts_quant_method", EXPERT_DTYPE)


class Fp8Format(Format):
    name = FP8
    methods = (FP8, *_METHODS.values())
    skip_keys = ("modules_to_not_convert", "ignored_layers")
    scale_suffixes = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
    fixed_names = False
    static_schemes = ("tensor",)

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        """Despite its name, `weight_scale_inv` is the multiplier too."""
        if scheme.block == TENSOR or scheme.element.packed:
            return super().encoding(scheme, static_inputs)
        return Encoding(scheme, "weight_scale_inv")

    def why_not(self, dense: Collection[Scheme], experts: Collection[Scheme]) -> str | None:
        schemes = {scheme.plain for scheme in dense}
        routed = {scheme.plain for scheme in experts}
        # One key says that all quantized experts are MXFP4.
        if not (routed == {MXFP4} and any(scheme.is_block for scheme in schemes)):
            schemes |= routed
        if len(schemes) > 1:
            names = " and ".join(sorted(map(str, schemes)))
            return f"its config has one scheme for all weights, and these have {names}"
        if any(scheme.element.packed for scheme in schemes):
            return "its only FP4 is mxfp4 in all routed experts, with the block scheme in the rest"
        return None

    def read(self, document: Document) -> QuantConfig | None:
        size, method = document.get("weight_block_size"), document.get("quant_method")
        if method == _METHODS["mx"] or size is None:
            scheme = SCHEMES["tensor" if method == FP8 else "mx"]
        elif block := block_in(size):
            scheme = scheme_for(str(document.get("fmt")), block) or BLOCK_FP8.with_block(block)
        else:
            return None
        lists = (names_in(document.get(key)) for key in self.skip_keys)
        static = document.get("kv_cache_quant_algo") or document.get("kv_cache_scheme")
        dynamic = document.get("kv_cache_quant_type") == "block_wise_fp8"
        activations = str(document.get("activation_scheme", DYNAMIC))
        return QuantConfig(
            FP8,
            (Group(scheme, activations=activations), *_expert_groups(document)),
            powers_of_two=document.get("scale_fmt") == "ue8m0" or scheme.fixed_scales,
            skipped=next((names for names in lists if names is not None), None),
            kv_cache="dynamic" if dynamic else "static" if static else None,
        )

    def write(self, config: QuantConfig) -> Document:
        scheme = config.scheme
        document: Document = {
            "quant_method": _METHODS.get(scheme.name, FP8),
            "fmt": scheme.element.name,
            "activation_scheme": STATIC if config.groups[0].activations == STATIC else DYNAMIC,
            "weight_block_size": None if scheme.block == TENSOR else list(scheme.block),
        }
        # transformers rounds the scales of a checkpoint with this label, and rejects a null.
        if config.powers_of_two and scheme.block != TENSOR:
            document["scale_fmt"] = "ue8m0"
        for key in self.skip_keys if scheme.name in _METHODS else self.skip_keys[:1]:
            document[key] = list(config.skipped or ())
        if config.mixed:
            document |= dict.fromkeys(_EXPERTS_KEYS[:2], MXFP4.name) | {"mxfp4_block_size": 32}
        if config.kv_cache == "dynamic":
            document["kv_cache_quant_type"] = "block_wise_fp8"  # FastDeploy's key
        elif config.kv_cache:
            document["kv_cache_quant_algo"] = "FP8"  # SGLang's; vLLM has only a flag
        return document

    def faults(self, document: Document) -> Iterator[str]:
        if (label := document.get("scale_fmt")) not in (None, "float", "ue8m0"):
            yield f"the scale_fmt '{label}', where loaders know only float and ue8m0"


def _expert_groups(document: Document) -> list[Group]:
    """NVIDIA's and MiniMax's hybrids have NVFP4 experts, in the layers that they list or in all."""
    groups = []
    if any(document.get(key) in ("fp4", "mxfp4") for key in _EXPERTS_KEYS):
        groups.append(Group(MXFP4, (ROUTED_EXPERTS,), every_linear=False))
    if str(document.get("moe_quant_algo")).upper() == "NVFP4":
        layers = document.get("quantized_layers")
        targets = tuple(layers) if isinstance(layers, dict) else (ROUTED_EXPERTS,)
        groups.append(Group(NVFP4, targets, every_linear=False, activations=STATIC))
    return groups
