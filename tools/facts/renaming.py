"""Asks transformers which families it holds in memory under other names than it saves."""

from contextlib import suppress

import torch
import transformers
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

from fp8convert.model.rules import Rules, clean_name
from fp8convert.storage.trainers.in_memory import as_saved
from tools.sweep import tiny

CLASSES = {**modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, **tiny.CLASSES}


def is_renamed(family):
    """Whether a trainer's save needs more than our rules, which rename a few and split experts."""
    if (model := _empty_model(family)) is None:
        return bool(get_checkpoint_conversion_mapping(family))
    memory, rules = model.state_dict(), Rules({"model_type": family})
    by_rules = {_outside_experts(clean_name(name, rules)) for name in memory}
    return by_rules != set(map(_outside_experts, as_saved(model, memory)))


def _empty_model(family):
    """Build its tiny config, or else its default one. Some need a package that is missing."""
    kind = transformers.CONFIG_MAPPING[family]
    for config_of in tiny.config_of, lambda _: {}:
        with suppress(Exception), torch.device("meta"):
            return getattr(transformers, CLASSES[family])(kind.from_dict(config_of(family)))
    return None


def _outside_experts(name):
    return name.partition(".experts.")[0]
