"""The formats that we read and write, and the signs of quantized layouts that we do not know."""

import re
from collections.abc import Collection

from fp8convert.formats.compressed_tensors import CompressedTensorsFormat
from fp8convert.formats.config import EXPERT_DTYPE, Format, QuantConfig, quantization_config
from fp8convert.formats.fp8 import Fp8Format
from fp8convert.formats.modelopt import MODELOPT, SECOND_FILE, ModelOptFormat, flattened
from fp8convert.formats.quark import QuarkFormat
from fp8convert.formats.vendors import MISTRAL, FbgemmFormat, GptOssFormat, MistralFormat
from fp8convert.quant.schemes import ELEMENTS, Scheme
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import Listing
from fp8convert.storage.tensors import Tensor

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(Fp8Format(), CompressedTensorsFormat(), ModelOptFormat()),
        *(GptOssFormat(), QuarkFormat(), FbgemmFormat(), MistralFormat()),
    )
}
_BY_METHOD = {method: format for format in FORMATS.values() for method in format.methods}
_FP8_DTYPES = {dtype for dtype, element in ELEMENTS.items() if not element.packed}
PARAMS = "params.json"
_SIGNS = {
    r"qweight|qzeros": "GPTQ or AWQ",
    r"pre_quant_scale": "AWQ or SmoothQuant",
    r"absmax|SCB": "bitsandbytes",
    r"comfy_quant": "ComfyUI's",
    r"weight_packed": "INT4 or other integer compressed-tensors",
    r"\w+_proj_blocks": "MXFP4",
}
_SIGN = re.compile("|".join(f"({sign})" for sign in _SIGNS))


def foreign_layout(tensors: Collection[Tensor], quantization: Document | None) -> str | None:
    """Return the evidence that a checkpoint is in an unsupported quantized layout, if any.

    FP4 weights must have been joined already.
    """
    fp8 = {tensor.name for tensor in tensors if tensor.dtype in _FP8_DTYPES}
    quantized = False
    for name, dtype, shape, _, _ in tensors:
        module, _, last = name.rpartition(".")
        if last != "weight" and (sign := _SIGN.fullmatch(last)):
            return f"{name} belongs to {list(_SIGNS.values())[(sign.lastindex or 1) - 1]} weights"
        if last in ("weight_scale_2", "weight_global_scale") and f"{module}.weight" in fp8:
            return f"{name} is a second level of scales, which only NVFP4 has"
        quantized |= dtype in ELEMENTS
        weight = last == "weight" or (module.endswith("experts") and last.endswith("_proj"))
        if weight and len(shape) > 1 and dtype.startswith(("F6_", "I", "U")):
            return f"{name} is {dtype}, so it holds INT8, INT4 or other packed weights"
    return _foreign_config(quantization) if quantized and quantization else None


def _foreign_config(quantization: Document) -> str | None:
    method = quantization.get("quant_method")
    if method is not None and str(method) not in _BY_METHOD:
        *most, last = (name for name in FORMATS if name != MISTRAL)
        return f"its quant_method is '{method}', and not {', '.join(most)} or {last}"
    if re.search(r"'location': '(in|out)put'", str(quantization.get("transform_config"))):
        return "its transform_config rotates activations as the model runs"
    return None


def find_quantization(listing: Listing) -> Document | None:
    """Return the `quantization_config`, or what ModelOpt and Mistral keep in another file."""
    found, files = quantization_config(listing.config), listing.files
    if found:
        flat = flattened(found)
        is_modelopt = format_of(flat) is FORMATS[MODELOPT] and "quant_algo" in flat
        return flat if is_modelopt else found
    if not has_codes(listing):
        return None
    if SECOND_FILE in files.sizes:
        return flattened(files.document(SECOND_FILE))
    if PARAMS in files.sizes and any(t.name.endswith(".qscale_weight") for t in listing.tensors):
        stated = files.document(PARAMS).get("quantization")
        return stated | {"quant_method": MISTRAL} if isinstance(stated, dict) else None
    return None


def has_codes(listing: Listing) -> bool:
    packed = ("U8", "I8")
    return any(
        t.dtype in ELEMENTS or (t.dtype in packed and len(t.shape) > 1) for t in listing.tensors
    )


def has_static_form(scheme: Scheme) -> bool:
    return any(format.has_activations(scheme, static=True) for format in FORMATS.values())


def format_of(document: Document | None) -> Format | None:
    return _BY_METHOD.get(str((document or {}).get("quant_method")))


def read_quant_config(document: Document | None, expert_dtype: object = None) -> QuantConfig | None:
    """Parse a `quantization_config`, given the key beside it. Return None if it is unsupported."""
    format = format_of(document)
    return format.read({EXPERT_DTYPE: expert_dtype} | document) if format and document else None
