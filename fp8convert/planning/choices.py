"""The options that decide the output's bytes. Devices, threads and memory are not among them."""

from collections.abc import Mapping
from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.engines.engines import ENGINES, Engine
from fp8convert.formats.inventory import Inventory
from fp8convert.quant.blocks import Block
from fp8convert.quant.recipes import Recipe

# By layer, then `k` or `v`: the largest magnitude over 448, for the layer or for each KV head.
KvScales = Mapping[int, Mapping[str, tuple[float, ...]]]


@dataclass(frozen=True)
class Choices:
    recipe: Recipe
    block: Block | None = None  # None lets the shapes decide
    format: str | None = None  # None takes the first that loads
    engine: Engine | None = None
    keep: tuple[str, ...] = ()
    quantize: tuple[str, ...] = ()
    rules: Document | None = None
    like: Inventory | None = None
    restore_mtp: bool = False
    kv_cache: str | None = None  # dynamic or static
    kv_scales: KvScales | None = None  # None while only their sizes are wanted
    round_to_bf16: bool = False
    max_shard_size: int | None = None
    base_model: str | None = None

    @property
    def target(self) -> Engine | None:
        """The engine that was named, or the only one that has the KV cache."""
        return self.engine or (ENGINES["fastdeploy"] if self.kv_cache == "dynamic" else None)

    @property
    def engine_name(self) -> str | None:
        return self.engine.name if self.engine else None
