"""What an engine cannot load, whatever the skip list: formats, scales, and split shapes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from math import gcd
from typing import NamedTuple

from fp8convert.engines.engines import ENGINES, Engine, FormatSupport, encoding_for
from fp8convert.engines.targets import is_head
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint
from fp8convert.formats.config import STATIC, QuantConfig
from fp8convert.formats.encoding import input_scale_name, stored_name
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.vendors import GPT_OSS
from fp8convert.model.names import module_of, rows_must_be_on_grid
from fp8convert.model.rules import Architecture
from fp8convert.quant.schemes import TENSOR, Block, Scheme

# Tensor parallelism splits these modules by their inputs, and most others by their outputs.
_BY_INPUTS = (
    *("o_proj", "out_proj", "wo", "dense", "c_proj"),
    *("down_proj", "w2", "fc2", "dense_4h_to_h", "output_linear"),
)
_NOT_SPLIT = ("q_a_proj", "kv_a_proj_with_mqa", "wq_b", "lm_head")  # the vocabulary is padded
_KV = ("k_proj", "v_proj", "wk", "wv")
EXPERT_LAYOUTS = {"split": "one by one", "out_in": "as [E, out, in]", "in_out": "as [E, in, out]"}


class Cause(Enum):
    FORMAT = auto()  # the engine does not read this kind of checkpoint
    KV_CACHE = auto()  # nor these scales of a KV cache
    SKIP_LIST = auto()  # the skip list or the targets are wrong
    MATCHING = auto()  # they are right, but this engine misreads them
    SHAPE = auto()


class Obstacle(NamedTuple):
    cause: Cause
    text: str
    tensor: str | None = None  # or a module, or an entry of the config
    silent: bool = False  # the engine loads wrong values, and raises nothing


NO_FP8_EXPERTS = Obstacle(Cause.FORMAT, "it loads no FP8 experts for this family")


class Linear(NamedTuple):
    name: str
    rows: int
    cols: int
    routed: bool = False


def heads_obstacle(model: Architecture, size: int) -> Obstacle | None:
    heads, kv_heads = model.heads or size, model.kv_heads or size
    if heads % size or (kv_heads % size and size % kv_heads):
        counts = f"{heads} attention heads and {kv_heads} KV heads"
        return Obstacle(Cause.SHAPE, f"{counts} do not divide among {size} GPUs")
    return None


def ways_split(name: str, size: int, model: Architecture) -> int:
    """Return how many GPUs share a weight under tensor parallelism. Further ones get copies."""
    last = module_of(name).rpartition(".")[2]
    if (last in _NOT_SPLIT and not is_head(name)) or ".indexer." in name:
        return 1
    return min(size, model.kv_heads or size) if last in _KV else size


def shape_obstacle(
    linear: Linear,
    size: int,
    scheme: Scheme,
    model: Architecture,
    engine: Engine,
    support: FormatSupport,
) -> str | None:
    """Return why the weight cannot be served at this tensor-parallel size, if it cannot."""
    name, rows, cols, routed = linear
    last = module_of(name).rpartition(".")[2]
    unit = Block(*map(abs, scheme.block))  # a whole side becomes 1, which always fits
    by_blocks = routed and engine.splits_experts_by_blocks
    ways = 1 if last in _NOT_SPLIT or ".indexer." in name or by_blocks else size
    # Each count of rows or columns, the GPUs that share it, and the side of a block there.
    sides = [(cols, ways if last in _BY_INPUTS else 1, unit.cols)]
    if last not in _BY_INPUTS:
        parts = _parts(last, rows, ways, model)
        if ways > 1 or len(parts) > 1 or rows_must_be_on_grid(name):
            sides += [(count, shared, unit.rows) for count, shared in parts]
    for count, shared, side in sides:
        share, odd = divmod(count, shared)
        whole_blocks = scheme.is_block and not count % side
        refined = routed and whole_blocks and support.least_expert_block
        if odd or (share % side and not (refined and gcd(share, *unit) >= refined)):
            each = f"leaves each GPU {count / shared:g} of" if shared > 1 else "has a side of"
            return f"{name} [{rows}, {cols}] {each} {count}, which is no multiple of {side}"
    return None


def in_parts(linears: Iterable[Linear], model: Architecture) -> list[Linear]:
    """Give a weight that holds several modules, such as q, k and v, once with the rows of each."""
    return [
        linear._replace(rows=rows)
        for linear in linears
        for rows, _ in _parts(module_of(linear.name).rpartition(".")[2], linear.rows, 1, model)
    ]


def _parts(last: str, rows: int, ways: int, model: Architecture) -> list[tuple[int, int]]:
    """Return the rows of each module in a weight, and how many ways they are split."""
    kv_ways = min(ways, model.kv_heads or ways)  # further GPUs get copies of a KV head
    if last in ("gate_up_proj", "input_linear"):
        return [(rows // 2, ways)] * 2
    if last == "qkv_proj" and model.heads and model.kv_heads:
        head = rows // (model.heads + 2 * model.kv_heads)
        return [(head * model.heads, ways), (head * model.kv_heads, kv_ways)]
    return [(rows, kv_ways if last in _KV else ways)]


def is_misread_on_cpu(weights: Iterable[tuple[Linear, Block]]) -> bool:
    """When transformers dequantizes the fp8 format, it takes a block's side to be the weight's over
    the count of scales. It raises if that leaves a rest, and else gets a ragged weight wrong.
    """
    misread = False
    for weight, block in weights:
        for size, side in (weight.rows, block.rows), (weight.cols, block.cols):
            count = max(-(-size // side), 1)
            if size % count:
                return False
            misread |= count > 1 and size % side > 0
    return misread


def format_obstacles(
    engine: Engine, model: Checkpoint, quant: QuantConfig, linears: Sequence[Linear]
) -> Iterator[Obstacle]:
    """Yield why the engine cannot read a checkpoint whose schemes it has in that format.

    `linears` has one weight of each kind.
    """
    names = [linear.name for linear in linears]
    texts = chain(
        *(_scale_obstacles(engine, model, quant, name) for name in names),
        _module_obstacles(model, names),
        _key_obstacles(engine, model, quant.format),
    )
    yield from (Obstacle(Cause.FORMAT, text) for text in texts)
    for text in _kv_cache_obstacles(engine, model):
        yield Obstacle(Cause.KV_CACHE, text)
    yield from _expert_obstacles(engine, model, quant.format, linears)


def _module_obstacles(model: Checkpoint, names: Sequence[str]) -> Iterator[str]:
    for name in names:
        if "embed_tokens" in name and "modules_to_convert" not in (model.quantization or {}):
            yield f"it builds {name} unquantized"
        if is_head(name) and model.rules.architecture.tied:
            yield f"it ties {name} to the embedding, and so cannot hold it quantized"


def _key_obstacles(engine: Engine, model: Checkpoint, format: str) -> Iterator[str]:
    config = model.quantization or {}
    if engine.name == "transformers" and format == FP8:
        if model.scheme.block == TENSOR and "weight_block_size" not in config:
            yield "it takes an absent weight_block_size for 128x128"
        if config.get("scale_fmt", "float") is None:
            yield "it raises on a scale_fmt of null"
    if engine.name == "transformers" and config.get("quantization_status") == "frozen":
        yield "it ignores the scales under the quantization_status 'frozen'"
    if engine.name == "lmdeploy" and (fmt := config.get("fmt")) not in (None, "e4m3", "e5m2"):
        yield f"it raises on the fmt '{fmt}'"


def _kv_cache_obstacles(engine: Engine, model: Checkpoint) -> Iterator[str]:
    scales = [name for name in model.tensors if "_scale" in name and KV_TENSOR.search(name)]
    if scales and engine.name == "lmdeploy":
        yield "it raises on the scales of a KV cache"
    patterns = {name: e.static_kv.reads for name, e in ENGINES.items() if e.static_kv}
    for name in scales if engine.static_kv else ():
        readers = [reader for reader, pattern in patterns.items() if re.search(pattern, name)]
        if readers and engine.name not in readers:
            yield f"it does not read {name}, a KV cache's scale for {' and '.join(readers)}"


def _scale_obstacles(
    engine: Engine, model: Checkpoint, quant: QuantConfig, name: str
) -> Iterator[str]:
    if not (scales := model.parameters[name].scales):
        return
    scheme = model.schemes[name]
    static = quant.group_of(module_of(name)).activations == STATIC and not scheme.element.packed
    encoding = encoding_for(quant.format, scheme, engine, static)
    wanted, family = stored_name(name, encoding.scales), model.rules.architecture.model_type or ""
    # Loaders rename DeepSeek-V4's `.scale`, and each family's own name for the scales of FP4.
    is_v4 = family.startswith("deepseek_v4")
    renamed = scheme.element.packed or (is_v4 and scales.name.endswith(".scale"))
    lenient = scheme.block == TENSOR and family in engine.formats[quant.format].renames_for.split()
    if scales.name != wanted and not (renamed or (lenient and scales.name == f"{wanted}_inv")):
        yield f"it looks for {wanted}, not {scales.name}"
    if encoding.input_scale and (inputs := model.input_scale(name)):
        wanted = input_scale_name(name, encoding.input_scale)
        if inputs.name != wanted and not (lenient and inputs.name.endswith(".activation_scale")):
            yield f"it looks for {wanted}, not {inputs.name}"
    # Engines convert scales by value, so they misread exponents stored as plain bytes.
    unread = {"F8_E8M0": not engine.e8m0, "U8": engine.on_grid}
    if not scheme.fixed_scales and unread.get(scales.dtype):
        yield f"it does not read scales stored as {scales.dtype}"


def _expert_obstacles(
    engine: Engine, model: Checkpoint, format: str, linears: Sequence[Linear]
) -> Iterator[Obstacle]:
    if not (experts := model.rules.experts) or format == GPT_OSS:
        return
    kept = (name for name in model.tensors if name not in model.schemes)
    if engine.name == "transformers" and any(map(experts.stack_of, kept)):
        text = "it finds this family's experts only fused, and leaves split ones random"
        yield Obstacle(Cause.FORMAT, text, silent=True)
    for name in (linear.name for linear in linears if linear.routed):
        wanted = experts.layout(engine.name, format, model.schemes[name].name)
        layout = model.fused[name].layout if name in model.fused else "split"
        # vLLM and transformers also take fused experts where the others want them split.
        also = (wanted, layout) == ("split", "out_in") and engine.name in ("vllm", "transformers")
        if wanted == "keep":
            yield NO_FP8_EXPERTS
        elif layout != wanted and not also:
            text = f"it wants the experts {EXPERT_LAYOUTS[wanted]}, not {EXPERT_LAYOUTS[layout]}"
            yield Obstacle(Cause.FORMAT, text)
