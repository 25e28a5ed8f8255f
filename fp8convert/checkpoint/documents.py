"""JSON files: the config, the index and our own records."""

import json
from typing import Any

from fp8convert.errors import BrokenCheckpoint

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
CARD = "README.md"
MANIFEST = "fp8convert.json"

MAX_DOCUMENT_BYTES = 256_000_000  # the index of a 1T model has some 15 MB
_MAX_NESTING = 100

Document = dict[str, Any]


def parse_document(data: bytes, label: str) -> Document:
    """Given bytes, `json` takes what people save: a byte-order mark, UTF-16, NaN, Infinity."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise BrokenCheckpoint(
            f"{label} is not valid JSON ({error}). Mend it, or download it again."
        ) from error
    if not isinstance(document, dict):
        raise BrokenCheckpoint(f"{label} is not a JSON object. Mend it, or download it again.")
    level: list[Any] = [document]
    for _ in range(_MAX_NESTING):
        children = (one.values() if isinstance(one, dict) else one for one in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise BrokenCheckpoint(
            f"{label} is nested more than {_MAX_NESTING} deep. Check that it is the right file."
        )
    return document


def render_document(document: Document) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def decode_text(data: bytes) -> str:
    """Text as people save it: UTF-8, UTF-16 or Windows-1252, with any line ends."""
    utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
