"""Tensors whose bytes depend on their names alone, and safetensors files of them."""

import hashlib
import json
import re
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

# By dtype: the width in bytes, the bits that are random, and those that are always set.
_WEIGHT_BITS = {
    "BF16": (2, 0x83FF, 0x3800),
    "F16": (2, 0x8FFF, 0x2000),
    "F32": (4, 0x83FF_FFFF, 0x3800_0000),
    "F64": (8, 0x807F_FFFF_FFFF_FFFF, 0x3F00_0000_0000_0000),
    "I64": (8, 0x01, 0),
    "F8_E4M3": (1, 0xFE, 0),  # never NaN
    "U8": (1, 0xFF, 0),
    "I8": (1, 0xFF, 0),
}
_SCALE_BITS = {
    "BF16": (2, 0x00FF, 0x3800),
    "F16": (2, 0x07FF, 0x0800),
    "F32": (4, 0x00FF_FFFF, 0x3800_0000),
    "F8_E4M3": (1, 0x0F, 0x60),
    "F8_E8M0": (1, 0x01, 0x72),
    "U8": (1, 0x01, 0x72),
}


class Stored(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


def _random(name, dtype, shape, width, random_bits, set_bits):
    noise = np.frombuffer(
        hashlib.shake_128(name.encode()).digest(prod(shape) * width), f"<u{width}"
    )
    return Stored(dtype, tuple(shape), (noise & random_bits | set_bits).tobytes())


def values(name, dtype, shape):
    return _random(name, dtype, shape, *_WEIGHT_BITS[dtype])


def scales(name, dtype, shape):
    return _random(name, dtype, shape, *_SCALE_BITS[dtype])


def constant(value, shape=()):
    return Stored("F32", shape, np.full(shape, value, "<f4").tobytes())


def expanded(patterns):
    """Spell out the braces in each key, as a shell does."""
    table = {}
    for pattern, value in patterns.items():
        parts = re.split(r"\{(.*?)\}", pattern)
        choices = (part.split(",") if at % 2 else [part] for at, part in enumerate(parts))
        table |= dict.fromkeys(map("".join, product(*choices)), value)
    return table


def write_shard(path, tensors):
    header, start = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        end = start + len(tensor.data)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    contents = (tensor.data for tensor in tensors.values())
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *contents]))


def read_shard(path):
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, last = entry["data_offsets"]
        data = contents[start + first : start + last]
        tensors[name] = Stored(entry["dtype"], tuple(entry["shape"]), data)
    return tensors


def write_checkpoint(folder, tensors, documents, shards=1):
    folder.mkdir()
    names = sorted(tensors)
    files = [f"model-{at + 1:05}-of-{shards:05}.safetensors" for at in range(shards)]
    if shards == 1:
        files = ["model.safetensors"]
    places = {name: files[at * shards // len(names)] for at, name in enumerate(names)}
    for file in files:
        write_shard(folder / file, {name: tensors[name] for name in names if places[name] == file})
    if shards > 1:
        index = {"metadata": {}, "weight_map": places}
        documents = documents | {"model.safetensors.index.json": index}
    for name, document in documents.items():
        text = document if isinstance(document, str) else json.dumps(document, indent=2)
        (folder / name).write_bytes(text.encode())
