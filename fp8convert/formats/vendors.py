"""Formats that one maker uses for one scheme: Meta's fbgemm, Mistral's own, and gpt-oss's."""

from collections.abc import Collection

from fp8convert.formats.config import (
    DYNAMIC,
    ROUTED_EXPERTS,
    STATIC,
    UNQUANTIZED,
    Format,
    Group,
    QuantConfig,
    block_in,
    names_in,
    scheme_for,
)
from fp8convert.formats.encoding import BLOCKS, Encoding
from fp8convert.quant.schemes import MXFP4, SCHEMES, TENSOR, Block, Scheme
from fp8convert.storage.documents import Document

GPT_OSS = "mxfp4"
MISTRAL = "mistral"  # no config has this quant_method: it stands for `quantization` in params.json


class FbgemmFormat(Format):
    name = "fbgemm_fp8"
    methods = ("fbgemm_fp8",)
    skip_keys = ("modules_to_not_convert",)
    writable = False

    def read(self, document: Document) -> QuantConfig | None:
        skipped = names_in(document.get(self.skip_keys[0]))
        return QuantConfig(self.name, (Group(SCHEMES["channel"]),), skipped=skipped)


class MistralFormat(Format):
    name = MISTRAL
    methods = (MISTRAL,)
    skip_keys = ("ignore",)
    scale_suffixes = ("qscale_weight",)
    writable = False

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        return Encoding(scheme, "qscale_weight")

    def read(self, document: Document) -> QuantConfig | None:
        block: Block | None = TENSOR
        if document.get("qscheme_weight") == "BLOCK":
            block = block_in([document.get("block_size_out"), document.get("block_size_in")])
        element = str(document.get("qformat_weight")).removeprefix("fp8_")
        dynamic = document.get("qscheme_act") in ("NO_SCALES", "BLOCK")
        scheme = scheme_for(element, block)
        activations = DYNAMIC if dynamic else STATIC
        return QuantConfig(self.name, (Group(scheme, activations=activations),)) if scheme else None


class GptOssFormat(Format):
    """Fused MXFP4 experts, with gate and up interleaved. All else is bf16."""

    name = GPT_OSS
    methods = (GPT_OSS,)
    skip_keys = ("modules_to_not_convert",)
    scale_suffixes = ("weight_scales",)

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        return Encoding(scheme, "weight_scales", BLOCKS)

    def why_not(self, dense: Collection[Scheme], experts: Collection[Scheme]) -> str | None:
        if dense or {scheme.plain for scheme in experts} != {MXFP4}:
            return "it holds mxfp4 experts, with all else in bf16"
        return None

    def read(self, document: Document) -> QuantConfig | None:
        group = Group(MXFP4, (ROUTED_EXPERTS,), every_linear=False, activations=UNQUANTIZED)
        return QuantConfig(GPT_OSS, (group,), skipped=names_in(document.get(self.skip_keys[0])))

    def write(self, config: QuantConfig) -> Document:
        return {"quant_method": GPT_OSS} | super().write(config)
