"""JSON files: the config, the index and our own records."""

import json
from typing import Any

from fp8convert.errors import Fp8ConvertError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MANIFEST = "fp8convert.json"

MAX_DOCUMENT_BYTES = 256_000_000  # the index of a 1T model has some 15 MB

Document = dict[str, Any]


def parse_document(data: bytes, label: str) -> Document:
    """Given bytes, `json` takes what people save: a byte-order mark, UTF-16, NaN, Infinity."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Fp8ConvertError(
            f"{label} is not valid JSON ({error}). Mend it, or download it again."
        ) from error
    if not isinstance(document, dict):
        raise Fp8ConvertError(f"{label} is not a JSON object. Mend it, or download it again.")
    return document


def render_document(document: Document) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
