"""Asks transformers under which prefixes it saves a family's modules, and under which it loads."""

from collections import defaultdict
from itertools import permutations

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from fp8convert.model.prefixes import split_prefix
from tools.sweep import tiny


def prefixes_of(family):
    """For each outer module: the prefix that it is saved under, then the others that load."""
    config = transformers.CONFIG_MAPPING[family].from_dict(tiny.config_of(family))
    with torch.device("meta"):
        model = getattr(transformers, tiny.CLASSES[family])(config)
    state, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, WeightConverter)]

    def is_found(name):
        renamed, _ = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        return renamed in state or name in state

    saved = defaultdict(dict)
    for name in revert_weight_conversion(model, dict(state)):
        prefix, module = split_prefix(name)
        saved[module].setdefault(prefix, name.removeprefix(prefix))
    modules = defaultdict(list)
    for module, examples in sorted(saved.items()):
        (prefix, rest), *others = examples.items()
        if others or not is_found(prefix + rest):  # then a name does not tell where it belongs
            continue
        words = sorted({"model.", "language_model.", *(f"{w}." for w in prefix.split(".") if w)})
        # transformers also finds some names with a word twice, as serving engines do not.
        tried = ("".join(parts) for length in (1, 2, 3) for parts in permutations(words, length))
        loading = [other for other in tried if other != prefix and is_found(other + rest)]
        modules[" ".join([prefix or ".", *loading])].append(module)
    return {prefixes: " ".join(names) for prefixes, names in modules.items()}
