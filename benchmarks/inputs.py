"""Generated weights and checkpoints, written piece by piece so that any size fits in memory."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fp8convert.quant.backend import Kernel
from fp8convert.quant.dtypes import Dtype
from fp8convert.quant.schemes import choose_recipe
from fp8convert.storage.documents import CONFIG, INDEX, render_document
from fp8convert.storage.header import Layout
from fp8convert.storage.index import render_index
from fp8convert.storage.listing import shard_name
from fp8convert.storage.tensors import Tensor

# One for each loop: the others differ from these only in a constant or a tie.
FP4_RECIPES = "llm-compressor-mxfp4", "llm-compressor-nvfp4", "torchao-nvfp4", "search-nvfp4"


def fp4_kernel(recipe: str) -> tuple[Kernel, float | None]:
    """With the global scale of weights such as `gaussian`'s, if it has one."""
    kernel = Kernel.to_quantize(Dtype.BF16, choose_recipe(recipe, None, None)[1])
    rule = kernel.arithmetic
    return kernel, rule.own_form(rule.multiplier(0.125)) if rule.has_global_scale else None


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


def moe(
    layers: int = 24, experts: int = 128, hidden: int = 512, inner: int = 256, shards: int = 4
) -> list[list[Tensor]]:
    """By default 3,072 experts, in 9,216 weights of 262 kB."""
    shapes = {"down": (hidden, inner), "gate": (inner, hidden), "up": (inner, hidden)}
    tensors = [
        _weight(f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj", *shape)
        for layer in range(layers)
        for expert in range(experts)
        for part, shape in shapes.items()
    ]
    size = -(-len(tensors) // shards)
    return [tensors[start : start + size] for start in range(0, len(tensors), size)]


REAL = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct@31b70e2e869a7173562077fd711b654946d38674",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct@0da7a48b0276d500ce5922fd2b33944091fc6c09",
}


def real_model(key: str = "135m") -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.md", "model.safetensors"]
    name, commit = REAL[key].split("@")
    return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))


def write_model(folder: Path, shards: Sequence[Sequence[Tensor]], sparse: bool = False) -> Path:
    """A `sparse` one has zeros, which take no room."""
    folder.mkdir()
    named = {shard_name(i, len(shards)): tensors for i, tensors in enumerate(shards, 1)}
    data, total = gaussian().view(np.uint8), 0
    for name, tensors in named.items():
        layout = Layout(tensors)
        head, size = layout.header(), layout.size
        total += size - len(head)
        with (folder / name).open("wb") as file:
            file.write(head)
            while not sparse and file.tell() < size:
                file.write(data[: size - file.tell()])
            file.truncate(size)
    names = {shard: [tensor.name for tensor in tensors] for shard, tensors in named.items()}
    (folder / INDEX).write_bytes(render_index(names, total))
    (folder / CONFIG).write_bytes(render_document({"model_type": "llama"}))
    os.sync()
    return folder
