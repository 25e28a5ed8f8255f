"""Generated weights and checkpoints, written piece by piece so that any size fits in memory."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fp8convert.checkpoint.documents import CONFIG, INDEX, render_document
from fp8convert.checkpoint.header import Tensor, lay_out
from fp8convert.checkpoint.index import build_index, shard_name


@cache
def gaussian() -> NDArray[np.uint16]:
    """bf16 bits. The count is odd, so repeating them gives every block other values."""
    values = np.random.default_rng(0).standard_normal((1 << 23) + 9, np.float32) * 0.02
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def _weight(name: str, *shape: int) -> Tensor:
    return Tensor(f"{name}.weight", "BF16", shape)


def dense(layers: int = 9) -> list[list[Tensor]]:
    """Llama 3 8B's layers, two to a shard, and a smaller embedding: 4.2 GB with 9 of them."""
    shapes = {
        **{f"self_attn.{part}_proj": (4096, 4096) for part in "qo"},
        **{f"self_attn.{part}_proj": (1024, 4096) for part in "kv"},
        **{f"mlp.{part}_proj": (14336, 4096) for part in ("gate", "up")},
        "mlp.down_proj": (4096, 14336),
        "input_layernorm": (4096,),
    }
    tensors = [_weight("model.embed_tokens", 32000, 4096)] + [
        _weight(f"model.layers.{layer}.{name}", *shape)
        for layer in range(layers)
        for name, shape in shapes.items()
    ]
    return [tensors[start : start + 17] for start in range(0, len(tensors), 17)]


def one_weight(rows: int, cols: int) -> list[list[Tensor]]:
    return [[_weight("model.layers.0.mlp.down_proj", rows, cols)]]


def write_model(folder: Path, shards: Sequence[Sequence[Tensor]]) -> Path:
    folder.mkdir()
    named = {shard_name(i, len(shards)): tensors for i, tensors in enumerate(shards, 1)}
    data = gaussian().view(np.uint8)
    for name, tensors in named.items():
        size = sum(tensor.size for tensor in tensors)
        with (folder / name).open("wb") as file:
            file.write(lay_out(tensors)[0])
            for start in range(0, size, len(data)):
                file.write(data[: size - start])
    (folder / INDEX).write_bytes(render_document(build_index(named)))
    (folder / CONFIG).write_bytes(render_document({"model_type": "llama"}))
    os.sync()
    return folder
