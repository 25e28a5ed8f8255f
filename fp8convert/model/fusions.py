"""Sibling modules that engines run as one matrix product, and so in one precision."""

from dataclasses import dataclass

from fp8convert.model.names import experts_module, module_of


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


def _split(name: str) -> tuple[str, str, Fusion | None]:
    parent, dot, last = module_of(name).rpartition(".")
    return parent + dot, last, _FUSION_OF.get(last)


def fused_module(name: str) -> str | None:
    """The name that engines give to the module which the tensor becomes part of."""
    parent, _, fusion = _split(name)
    return experts_module(name) or (parent + fusion.name if fusion and fusion.name else None)


def precision_group(name: str) -> str:
    """A key that is equal for the tensors which must share one precision."""
    if experts := experts_module(name):
        return experts
    parent, last, fusion = _split(name)
    return parent + (fusion.parts[0] if fusion else last)


def siblings(name: str) -> list[str]:
    """The weights that engines would fuse with this one, if the model has them."""
    parent, last, fusion = _split(name)
    return [f"{parent}{part}.weight" for part in (fusion.parts if fusion else ()) if part != last]


def rows_must_be_on_grid(name: str) -> bool:
    """In a fused module, a part with ragged rows would shift the next part off its scales."""
    _, last, fusion = _split(name)
    return fusion is not None and not (fusion.ragged_last and last == fusion.parts[-1])
