"""Write model.safetensors.index.json: sorted by name and indented, as transformers does."""

import json
from collections.abc import Iterable, Mapping

from fp8convert.storage.documents import render_document

_BETWEEN = ",\n    "


def render_index(shards: Mapping[str, Iterable[str]], total_size: int) -> bytes:
    """`shards` has the names of each file's tensors."""
    weight_map = {name: shard for shard, names in shards.items() for name in names}
    # With `indent`, json falls back to an encoder in Python, which is four times slower.
    entries = json.dumps(weight_map, separators=(_BETWEEN, ": "), sort_keys=True)[1:-1]
    frame = render_document({"metadata": {"total_size": total_size}, "weight_map": {"": 0}})
    return frame.replace(b'"": 0', entries.encode())


def index_size(shards: Mapping[str, Iterable[str]], total_size: int) -> int:
    """Return the length of the index, without sorting it or holding it in memory."""
    parts = (dict.fromkeys(names, shard) for shard, names in shards.items())
    texts = (json.dumps(part, separators=(_BETWEEN, ": "))[1:-1] + _BETWEEN for part in parts)
    return len(render_index({}, total_size)) + sum(map(len, texts)) - len(_BETWEEN)
