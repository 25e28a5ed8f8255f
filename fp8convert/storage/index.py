"""Write model.safetensors.index.json: sorted by name and indented, as transformers does."""

import json
from collections.abc import Mapping
from io import BytesIO
from json.encoder import encode_basestring_ascii
from operator import itemgetter

from fp8convert.storage.documents import render_document

_BETWEEN = ",\n    "


def render_index(shards: Mapping[str, list[str]], total_size: int) -> bytes:
    """`shards` has the names of each file's tensors.

    For a large model, json alone would be slower and take several times the memory.
    """
    frame = render_document({"metadata": {"total_size": total_size}, "weight_map": {"": 0}})
    before, _, closing = frame.decode().partition('"": 0')
    quoted = {json.dumps(shard): names for shard, names in shards.items()}
    entries = [(name, shard) for shard, names in quoted.items() for name in names]
    text = BytesIO()
    for name, shard in sorted(entries, key=itemgetter(0)):
        text.write(f"{before}{encode_basestring_ascii(name)}: {shard}".encode())
        before = _BETWEEN
    text.write(closing.encode())
    return text.getvalue()


def index_size(shards: Mapping[str, list[str]], total_size: int) -> int:
    """Return the length of the index, without sorting it or holding it in memory."""
    size = len(render_index({"": [""]}, total_size)) - len(f'"": ""{_BETWEEN}')
    for shard, names in shards.items():
        escaped = encode_basestring_ascii("".join(names))[1:-1]
        size += len(escaped) + len(names) * len(f'"": {json.dumps(shard)}{_BETWEEN}')
    return size
