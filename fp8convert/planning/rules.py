"""What a tensor is, judged by its name and shape.

A weight is quantized only if its name is known to be a decoder's linear layer: one that is kept by
mistake costs some space, while one that is quantized by mistake breaks the model.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.header import Tensor
from fp8convert.quant.backend import Dtype


class Role(Enum):
    LINEAR = auto()  # the only role that is quantized by default
    SENSITIVE = auto()  # a matrix that engines expect unquantized
    UNKNOWN = auto()  # a matrix that no rule knows
    FUSED_EXPERTS = auto()  # all of a layer's experts in one tensor
    OTHER = auto()  # nothing that the kernels take: norms, biases, convolutions


# Found anywhere in a module's name. These win over LINEARS.
SENSITIVE = re.compile(
    "|".join(
        (
            r"embed|(^|\.)(wte|wpe|shared|relative_attention_bias)$",
            r"norm",
            r"(^|\.)(lm_head|shared_head|head|score|classifier|pooler|cls)(\.|$)|^output(_layer)?$",
            r"(^|\.)(gate|router|shared_expert_gate)(\.|$)",
            # Vision and audio towers, and what joins them to the decoder.
            r"vision|visual|image|audio|speech|projector|connector|merger|resampler|aligner",
            r"(^|\.)(vit|vpm|apm|mlp1)(\.|$)",
            # Small projections that the official releases keep.
            r"(^|\.)(eh_proj|mtp\.fc|weights_proj|in_proj_a|in_proj_b|in_proj_ba)$",
        )
    )
)

# The last part of a module's name.
LINEARS = frozenset(
    name
    for names in (
        "q_proj k_proj v_proj o_proj qkv_proj out_proj",
        "wq wk wv wo wqkv W_pack query_key_value dense c_attn c_proj",
        "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj wq_b",
        "in_proj_qkvz in_proj_qkv in_proj_z",
        "gate_proj up_proj down_proj gate_up_proj",
        "w1 w2 w3 fc1 fc2 c_fc dense_h_to_4h dense_4h_to_h",
    )
    for name in names.split()
)

# Their layers have some of the names above, but are Conv1D: stored [in, out], with no FP8 form.
CONV1D_FAMILIES = ("gpt2", "openai-gpt", "imagegpt")


@dataclass(frozen=True)
class Fusion:
    """Sibling modules that engines run as one matrix product, and so in one precision."""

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
)
_FUSION_OF = {part: fusion for fusion in FUSIONS for part in fusion.parts}


def module_of(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def is_matrix(tensor: Tensor) -> bool:
    """Whether it can be quantized at all."""
    return (
        tensor.name.endswith(".weight")
        and len(tensor.shape) == 2
        and tensor.dtype in Dtype.__members__
    )


def role_of(tensor: Tensor, config: Document) -> Role:
    module = module_of(tensor)
    if not is_matrix(tensor):
        fused = len(tensor.shape) > 1 and re.search(r"experts|moe", module) and "bias" not in module
        return Role.FUSED_EXPERTS if fused else Role.OTHER
    if SENSITIVE.search(module) or config.get("model_type") in CONV1D_FAMILIES:
        return Role.SENSITIVE
    return Role.LINEAR if module.rpartition(".")[2] in LINEARS else Role.UNKNOWN


def experts_module(tensor: Tensor) -> str | None:
    """The one module that engines make of a layer's routed experts, if the tensor is in it."""
    layer, found, _ = tensor.name.partition(".experts.")
    return f"{layer}.experts" if found else None


def is_weight(tensor: Tensor) -> bool:
    """Other tensors are biases, or masks and clipping bounds, where infinity has its place."""
    return tensor.name.endswith(".weight") or experts_module(tensor) is not None


def fused_module(tensor: Tensor) -> str | None:
    """The name that engines give to the module which the tensor becomes part of."""
    parent, dot, last = module_of(tensor).rpartition(".")
    fusion = _FUSION_OF.get(last)
    return experts_module(tensor) or (
        parent + dot + fusion.name if fusion and fusion.name else None
    )


def precision_group(tensor: Tensor) -> str:
    """A key that is equal for the tensors which must share one precision."""
    parent, _, last = module_of(tensor).rpartition(".")
    fusion = _FUSION_OF.get(last)
    return experts_module(tensor) or f"{parent}.{fusion.parts[0] if fusion else last}"


def rows_must_be_on_grid(tensor: Tensor) -> bool:
    """In a fused module, a part with ragged rows would shift the next part off its scales."""
    last = module_of(tensor).rpartition(".")[2]
    fusion = _FUSION_OF.get(last)
    return fusion is not None and not (fusion.ragged_last and last == fusion.parts[-1])
