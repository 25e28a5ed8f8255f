"""Parse tensor names, and list the sibling modules that engines fuse into one matrix product."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from fp8convert.model.families import built_in

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
# Fused experts under other names than `experts.`, such as Step's and Granite's.
_STACKS = {
    f".{stored}": f".{usual}"
    for rules in built_in()[1].values()
    for stored, usual in rules.get("experts", {}).get("stacks", {}).items()
}
_STACK_ENDINGS = tuple(_STACKS)
# Older versions of transformers saved these, and loaders compute them anew.
OLD_BUFFER = re.compile(r"rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$")
INPUT_EMBEDDING = re.compile(
    r"(^|[._])(embed_tokens|(?<!position_)embeddings?|embed_in|wte|shared)\.weight$"
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks|h)\.(\d{1,6})\.")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def template_of(name: str) -> str:
    """Replace each layer or expert index with `*`."""
    layer, _, rest = name.partition(".experts.")
    index, dot, last = rest.partition(".")
    if index.isdecimal() and dot:  # most names are experts', whose pieces repeat and are cached
        return _of_expert(layer, last)
    return _INDEX.sub("*", name)


@lru_cache(maxsize=256)
def _of_expert(layer: str, last: str) -> str:
    return _INDEX.sub("*", f"{layer}.experts.*.{last}")


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def experts_module(name: str) -> str | None:
    """Return the module into which engines fuse this routed expert; None for other tensors."""
    layer, found, _ = usual_name(name).partition(".experts.")
    return f"{layer}.experts" if found else None


def usual_name(name: str) -> str:
    """Rename fused experts as most families name them. Other names are unchanged."""
    if not name.endswith(_STACK_ENDINGS):
        return name
    ending = next(filter(name.endswith, _STACKS))
    return name.removesuffix(ending) + _STACKS[ending]


def is_later_expert(name: str) -> bool:
    """Return whether this is an expert after the first, which engines treat like the first."""
    return "1" <= name.partition(".experts.")[2][:1] <= "9"


def as_first_expert(name: str) -> str:
    """Return the name that an expert's tensor has in expert 0. Other names are unchanged."""
    layer, found, rest = name.partition(".experts.")
    index, dot, last = rest.partition(".")
    return f"{layer}{found}0.{last}" if dot and index.isdecimal() else name


def is_weight(name: str) -> bool:
    """Tell weights from biases, masks and clipping bounds, which may hold infinities."""
    return name.endswith(".weight") or ".experts." in name


def is_weight_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """The biases of fused experts have two dimensions too."""
    return len(shape) > 1 and is_weight(name) and not name.endswith("bias")


def in_order(names: Iterable[str]) -> list[str]:
    """Sort names with layer 2 before layer 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))


def replace_parts(name: str, old: str, new: str) -> str:
    """Replace the first run of dotted parts that equals `old`; with a `^`, only at the start."""
    if old.startswith("^"):
        return new + name[len(old) - 1 :] if f"{name}.".startswith(f"{old[1:]}.") else name
    return f".{name}.".replace(f".{old}.", f".{new}.", 1)[1:-1]


def kind_of(name: str) -> str:
    """Return the last two parts of a module's name without indices, such as `mlp.down_proj`."""
    return ".".join([part for part in module_of(name).split(".") if not part.isdecimal()][-2:])


@dataclass(frozen=True)
class Fusion:
    parts: tuple[str, ...]
    name: str | None = None  # the fused module's, where engines agree on one
    ragged_last: bool = False  # engines accept a last part whose rows are off the block grid


FUSIONS = (
    Fusion(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    Fusion(("gate_proj", "up_proj"), "gate_up_proj"),
    Fusion(("in_proj_qkv", "in_proj_z"), "in_proj_qkvz"),
    Fusion(("in_proj_b", "in_proj_a"), "in_proj_ba"),
    Fusion(("q_a_proj", "kv_a_proj_with_mqa"), ragged_last=True),
    Fusion(("wq", "wk", "wv")),
    Fusion(("w1", "w3")),
    Fusion(("wq_a", "wkv")),
    Fusion(("c_fc_0", "c_fc_1"), "gate_up_proj"),
    Fusion(("query", "key", "value")),
)
_FUSION_OF = {part: fusion for fusion in FUSIONS for part in fusion.parts}


# NVFP4 weights that share a global scale, besides those above: the modules that must all be there,
# and those that join them. The first that fits wins. The source is llm-compressor's list.
_SCALE_GROUPS = (
    ("q_proj k_proj v_proj b_proj f_a_proj", "g_proj"),
    ("q_a_proj kv_a_proj_with_mqa", "g_proj"),
    *((" ".join(fusion.parts[:2]), " ".join(fusion.parts[2:])) for fusion in FUSIONS),
    *((pair, "") for pair in ("wq_a wkv_a_with_mqa", "q_a_proj kv_proj", "kv_proj gate_proj")),
    *((pair, "") for pair in ("wkv wgate", "wk weights_proj")),
)
TABLE_SHARD = re.compile(r"\.shard_\d+\.weight$")


def scale_groups(names: Iterable[str]) -> Iterator[list[str]]:
    """Yield the weights in groups that share a global scale, since engines fuse them."""
    children = defaultdict[str, dict[str, str]](dict)
    for name in names:
        parent, _, last = module_of(name).rpartition(".")
        children[parent][last] = name
    for by_last in children.values():
        for group in _groups_among(tuple(by_last)):
            yield [by_last[last] for last in group]


@lru_cache(maxsize=256)
def _groups_among(modules: tuple[str, ...]) -> list[list[str]]:
    left, groups = list(modules), []
    shards = [last for last in modules if TABLE_SHARD.search(f".{last}.weight")]
    for required, optional in (*_SCALE_GROUPS, (" ".join(shards), "")):
        if required and set(required.split()) <= set(left):
            groups.append([last for last in left if last in f"{required} {optional}".split()])
            left = [last for last in left if last not in groups[-1]]
    return groups + [[last] for last in left]


def is_table(name: str) -> bool:
    """Return whether a weight is an embedding. A release may give those a scheme of their own."""
    return "embed" in name


def _split(name: str) -> tuple[str, str, Fusion | None]:
    parent, dot, last = module_of(name).rpartition(".")
    return parent + dot, last, _FUSION_OF.get(last)


def fused_module(name: str) -> str | None:
    """Return the name of the module into which engines fuse this tensor, if any."""
    parent, _, fusion = _split(name)
    return experts_module(name) or (parent + fusion.name if fusion and fusion.name else None)


def precision_group(name: str) -> str:
    """Return a key that is equal for tensors that must share one precision."""
    if experts := experts_module(name):
        return experts
    parent, last, fusion = _split(name)
    return parent + (fusion.parts[0] if fusion else last)


def input_group(name: str) -> str:
    """Return a key that is equal for weights whose inputs engines quantize with one scale."""
    if not (experts := experts_module(name)):
        return precision_group(name)
    last = module_of(usual_name(name)).rpartition(".")[2]
    return f"{experts}.{'down_proj' if last.startswith(('down', 'w2')) else 'gate_up_proj'}"


def siblings(name: str) -> list[str]:
    """Return the weights that engines would fuse with this one, if the model has them."""
    parent, last, fusion = _split(name)
    return [f"{parent}{part}.weight" for part in (fusion.parts if fusion else ()) if part != last]


def rows_must_be_on_grid(name: str) -> bool:
    """In a fused module, a part with ragged rows would shift the next part off its scales."""
    parent, last, fusion = _split(name)
    if last == "gate_proj" and parent.endswith("attn."):  # attention's gate has no up_proj
        return False
    if last in ("qkv_proj", "gate_up_proj", "input_linear"):  # fused in the checkpoint already
        return True
    return fusion is not None and not (fusion.ragged_last and last == fusion.parts[-1])


def endings(name: str) -> Iterator[str]:
    """Yield `a.b.c`, `b.c` and `c`."""
    while name:
        yield name
        name = name.partition(".")[2]
