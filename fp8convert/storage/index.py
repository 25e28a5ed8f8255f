"""Write model.safetensors.index.json: sorted by name and indented, as transformers does."""

import json
from collections.abc import Iterable, Mapping
from io import BytesIO

from fp8convert.storage.documents import render_document

_BETWEEN = ",\n    "
_AT_ONCE = 1 << 13


def render_index(shards: Mapping[str, Iterable[str]], total_size: int) -> bytes:
    """`shards` has the names of each file's tensors."""
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    frame = render_document({"metadata": {"total_size": total_size}, "weight_map": {"": 0}})
    opening, _, closing = frame.partition(b'"": 0')
    names, text = sorted(weight_map), BytesIO()
    text.write(opening)
    # json takes several times the memory of its text, and with `indent` it is four times slower.
    for start in range(0, len(names), _AT_ONCE):
        entries = {name: weight_map[name] for name in names[start : start + _AT_ONCE]}
        lines = json.dumps(entries, separators=(_BETWEEN, ": "))[1:-1]
        text.write((_BETWEEN + lines if start else lines).encode())
    text.write(closing)
    return text.getvalue()


def index_size(shards: Mapping[str, list[str]], total_size: int) -> int:
    """Return the length of the index, without sorting it or holding it in memory."""
    size = len(render_index({}, total_size)) - len(_BETWEEN)
    for shard, names in shards.items():
        quoted = json.dumps(names, separators=("", ""))[1:-1]
        size += len(quoted) + len(names) * len(f": {json.dumps(shard)}{_BETWEEN}")
    return size
