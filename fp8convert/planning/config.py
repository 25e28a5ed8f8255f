"""The output's config: the source's, with a `quantization_config` in DeepSeek's convention."""

import re
from collections.abc import Collection

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.source import Source
from fp8convert.messages import Note
from fp8convert.planning.rules import fused_module, is_weight, module_of
from fp8convert.quant.recipes import Block, Recipe, ScaleRule

KEY = "quantization_config"
_NESTED = ("text_config", "llm_config")  # loaders look for the key in these too


def patch_config(
    source: Source, quantized: Collection[str], block: Block, recipe: Recipe
) -> tuple[Document, list[Note]]:
    ours: Document = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
    }
    # transformers rounds the scales of a checkpoint with this label, and rejects a null.
    if recipe.rule is ScaleRule.POWER_OF_TWO:
        ours["scale_fmt"] = "ue8m0"
    ours["modules_to_not_convert"] = _skip_list(source, quantized)

    config = dict(source.config)
    stale = bool(config.get(KEY))
    for name in _NESTED:
        if isinstance(nested := config.get(name), dict) and nested.get(KEY):
            config[name] = {key: value for key, value in nested.items() if key != KEY}
            stale = True
    config[KEY] = ours
    text = f"The source's tensors are not quantized, so its left-over {KEY} is replaced."
    return config, [Note(text)] if stale else []


def _skip_list(source: Source, quantized: Collection[str]) -> list[str]:
    """Full, literal module names: the only form that every engine matches alike."""
    # A tied head has no tensor, but loaders build it, and would expect its scales.
    names = set() if any(name.endswith("lm_head.weight") for name in quantized) else {"lm_head"}
    for tensor in source.tensors:
        if tensor.name in quantized:
            continue
        if tensor.name.endswith(".weight"):
            names.add(module_of(tensor))
        if is_weight(tensor) and len(tensor.shape) > 1 and (fused := fused_module(tensor)):
            names.add(fused)
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))
