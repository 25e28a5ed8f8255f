"""Which engines load an FP8 checkpoint, and at which tensor-parallel sizes. `plan` asks this of the
checkpoint that it would write, and `verify` of one that exists.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from fp8convert.checkpoint.header import Tensor
from fp8convert.engines.engines import ENGINES, Engine, reads
from fp8convert.engines.parallel import Linear, obstacle
from fp8convert.engines.skip_list import Built, built_modules, misreadings
from fp8convert.formats.config import FORMATS
from fp8convert.formats.declared import FP8, Declared
from fp8convert.formats.inventory import KV_TENSOR, Inventory
from fp8convert.model.names import template_of
from fp8convert.quant.blocks import MX, PORTABLE, TENSOR

USUAL_SIZES = (1, 2, 4, 8)


class Cause(Enum):
    FORMAT = auto()  # the engine does not read this kind of checkpoint
    SKIP_LIST = auto()
    SHAPE = auto()


class Obstacle(NamedTuple):
    cause: Cause
    text: str
    tensor: str | None = None


@dataclass(frozen=True, kw_only=True)
class EngineSupport:
    engine: str
    loads: bool
    reason: str | None  # why it does not load, or what it needs in order to
    tensor_parallel: tuple[int, ...]  # the sizes that work
    blocked: dict[str, str]  # each other size that was tried, and what blocks it


class Judge:
    def __init__(self, inventory: Inventory, declared: Declared) -> None:
        self._inventory, self._declared = inventory, declared
        self._found: dict[str, list[Obstacle]] = {}

    @cached_property
    def _modules(self) -> list[Built]:
        return built_modules(self._inventory)

    @cached_property
    def _linears(self) -> list[Linear]:
        """One for each kind of quantized weight."""
        kinds: dict[object, Tensor] = {}
        for tensor in self._inventory.quantized:
            scale = self._inventory.scale_of.get(tensor.name, tensor)
            kind = template_of(scale.name), scale.dtype, tensor.shape
            kinds.setdefault(kind, tensor)
        linears = []
        for tensor in kinds.values():
            fused = self._inventory.fused(tensor)
            rows, cols = fused.shape if fused else (1, 1, *tensor.shape)[-2:]
            linears.append(Linear(tensor.name, rows, cols, ".experts." in tensor.name))
        return linears

    def obstacles(self, engine: Engine) -> list[Obstacle]:
        """What keeps the engine from loading it on one GPU."""
        if engine.name not in self._found:
            self._found[engine.name] = self._obstacles(engine)
        return list(self._found[engine.name])

    def _obstacles(self, engine: Engine) -> list[Obstacle]:
        if text := next(self._unread(engine), None):
            return [Obstacle(Cause.FORMAT, text)]
        dialect = engine.dialects[self._declared.format]
        wrong = misreadings(self._modules, self._entries(engine), engine, dialect)
        found = [Obstacle(Cause.SKIP_LIST, text, name) for name, text in wrong]
        block = self._declared.block
        if block.scheme == "block" and not engine.takes(block):
            return [*found, Obstacle(Cause.SHAPE, f"it takes {engine.blocks}")]
        return [*found, *filter(None, [self.split_obstacle(engine, 1)])]

    def unlisted_towers(self) -> list[str]:
        """Kept linear layers of towers, which no engine would find in the skip list."""
        format, rules = self._declared.format, self._inventory.rules
        tests = []
        for engine in (engine for engine in ENGINES.values() if format in engine.dialects):
            with suppress(re.error):
                tests.append(engine.dialects[format].skips(self._entries(engine)))
        kept = (module for module, quantized, _ in self._modules if quantized is False)
        towers = (
            m for m in kept if rules.in_tower(m.name) and not re.search("emb|norm|conv", m.name)
        )
        return [module.name for module in towers if not any(skips(module) for skips in tests)]

    def _entries(self, engine: Engine) -> Sequence[str]:
        """Engines differ in the key that they read, and in which of two wins."""
        keys = list(FORMATS[self._declared.format].SKIP_KEYS)
        if self._declared.format == FP8 and engine.name != "transformers":
            keys = keys[:1] if engine.name in ("fastdeploy", "tensorrt-llm") else keys[::-1]
        lists = ((self._inventory.quantization or {}).get(key) for key in keys)
        return next(
            ([*map(str, names)] for names in lists if isinstance(names, list) and names), []
        )

    def _unread(self, engine: Engine) -> Iterator[str]:
        inventory, (format, block) = self._inventory, (self._declared.format, self._declared.block)
        routed = any(linear.routed for linear in self._linears)
        if not reads(engine, format, block, routed):
            subject = " for routed experts" * reads(engine, format, block)
            yield f"it has no {block.scheme} scheme{subject} in the {format} format"
        suffix = (
            engine.dialects[format].tensor_suffix
            if block == TENSOR
            else FORMATS[format].scale_suffix(block, None)
        )
        for name in (linear.name for linear in self._linears if linear.name in inventory.scale_of):
            scale = inventory.scale_of[name]
            # DeepSeek-V4's `.scale` is renamed by the loaders.
            renamed = (
                scale.name.endswith(".scale")
                and inventory.rules.architecture.model_type == "deepseek_v4"
            )
            if scale.name != name + suffix and not renamed:
                yield f"it looks for {name}{suffix}, not {scale.name}"
            # Engines convert scales by value, which for plain bytes is not the exponent's.
            unread = {"F8_E8M0": not engine.e8m0, "U8": engine.on_grid}.get(scale.dtype)
            if unread and block != MX:
                yield f"it does not read scales stored as {scale.dtype}"
        embeddings = (one.name for one in self._linears if "embed_tokens" in one.name)
        if "modules_to_convert" not in (inventory.quantization or {}):
            yield from (f"it builds {name} unquantized" for name in embeddings)
        if engine.name == "lmdeploy":
            if (fmt := (inventory.quantization or {}).get("fmt")) not in (None, "e4m3", "e5m2"):
                yield f"it raises on the fmt '{fmt}'"
            if any("_scale" in name and KV_TENSOR.search(name) for name in inventory.tensors):
                yield "it raises on the scales of a KV cache"
        if experts := inventory.rules.experts:
            wanted = experts.write_for.get(engine.name, experts.write)
            if routed and wanted == "keep":
                yield "it loads no FP8 experts for this family"
            kinds = (inventory.tensors[linear.name] for linear in self._linears)
            fused = next(filter(None, map(inventory.fused, kinds)), None)
            layout = ("in_out" if fused.in_out else "out_in") if fused else "split"
            # vLLM and transformers also take fused experts where the others want them split.
            also = (
                wanted == "split" and layout == "out_in" and engine.name in ("vllm", "transformers")
            )
            if fused and format != FP8 and engine.name != "vllm":
                yield f"it is not known to load fused experts in the {format} format"
            if routed and layout != wanted and not also:
                yield f"it wants the experts {_LAYOUTS[wanted]}, not {_LAYOUTS[layout]}"

    def split_obstacle(self, engine: Engine, size: int) -> Obstacle | None:
        if not engine.on_grid:
            return None
        model, dialect = self._inventory.rules.architecture, engine.dialects[self._declared.format]
        heads, kv_heads = model.heads or size, model.kv_heads or size
        if heads % size or (kv_heads % size and size % kv_heads):
            counts = f"{heads} attention heads and {kv_heads} KV heads"
            return Obstacle(Cause.SHAPE, f"{counts} do not divide among {size} GPUs")
        # Dense weights first: if they split, only the experts are in the way.
        for linear in sorted(self._linears, key=lambda linear: linear.routed):
            block = self._declared.block
            if text := obstacle(linear, size, block, model, engine, dialect):
                way_out = linear.routed and not obstacle(linear, 1, block, model, engine, dialect)
                hint = "; expert parallelism keeps each expert whole" * way_out
                return Obstacle(Cause.SHAPE, text + hint, linear.name)
        return None

    def support(self, engine: Engine, sizes: Iterable[int] = USUAL_SIZES) -> EngineSupport:
        found = self.obstacles(engine)
        block = self._declared.block
        needs = engine.other_blocks if block.scheme == "block" and block != PORTABLE else ""
        # How transformers splits a model is not modelled.
        tried = {
            n: self.split_obstacle(engine, n)
            for n in ([] if found else sizes)
            if engine.on_grid or n == 1
        }
        return EngineSupport(
            engine=engine.name,
            loads=not found,
            reason=found[0].text if found else needs or None,
            tensor_parallel=tuple(size for size, blocked in tried.items() if not blocked),
            blocked={str(size): blocked.text for size, blocked in tried.items() if blocked},
        )


_LAYOUTS = {"split": "one by one", "out_in": "as [E, out, in]", "in_out": "as [E, in, out]"}
