"""Parse JSON files: the config, the index, our own records and the user's inputs."""

import json
from functools import partial
from typing import Any

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
CARD = "README.md"
MANIFEST = "fp8convert.json"
STAGING = ".fp8convert-unfinished"  # the hidden folder of a conversion in progress

MAX_DOCUMENT_BYTES = 256_000_000  # the index of a 1T model has about 15 MB
_MAX_NESTING = 100

Document = dict[str, Any]


def parse_document(data: bytes, label: str, *, typed: bool = False) -> Document:
    """Parse a JSON object. A byte-order mark, UTF-16, NaN and Infinity are accepted.

    If a user `typed` the file, refuse a key with two values. Else the last wins, as in loaders.
    """
    step = "Correct it." if typed else "Fix it, or download it again."
    try:
        document = json.loads(data, object_pairs_hook=partial(_unique, label) if typed else None)
    except (ValueError, RecursionError) as error:
        raise BrokenCheckpoint(f"{label} is not valid JSON ({error}). {step}") from error
    if not isinstance(document, dict):
        raise BrokenCheckpoint(f"{label} is not a JSON object. {step}")
    level: list[Any] = [document]
    for _ in range(_MAX_NESTING):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise BrokenCheckpoint(
            f"{label} is nested more than {_MAX_NESTING} deep. Check that it is the right file."
        )
    return document


def _unique(label: str, pairs: list[tuple[str, Any]]) -> Document:
    document: Document = {}
    for key, value in pairs:
        if (first := document.setdefault(key, value)) is not value and first != value:
            raise Fp8ConvertError(f'{label} has "{key}" twice. Merge the two, or remove one.')
    return document


def render_document(document: Document) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()
