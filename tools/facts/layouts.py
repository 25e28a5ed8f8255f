"""Builds a family's tiny model without memory, again for each key of its config that is changed,
and notes which tensors its decoder has and how their shapes follow from the keys.
"""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from fp8convert.model.decoder import modules_in, without_prefix
from fp8convert.model.names import layer_of, template_of
from fp8convert.model.rules import NESTED, Rules
from fp8convert.model.settings import with_head_sizes
from tools.facts.fitting import formula_for, other_values
from tools.sweep import tiny

TIED, LAYERS = "tie_word_embeddings", "num_hidden_layers"
_in_tower = Rules({}).in_tower


class Probe(NamedTuple):
    key: str | None
    values: dict
    forms: list  # shapes by name: as save_pretrained writes them, and as they are in memory
    sized: bool = True  # False if a count was taken away, which only shows what is optional
    alone: bool = True  # no other key was changed


def _decoder_of(config):
    return next((config[key] for key in NESTED if type(config.get(key)) is dict), config)


def _forms(family, config):
    built = transformers.CONFIG_MAPPING[family].from_dict(deepcopy(config))
    with torch.device("meta"):
        model = getattr(transformers, tiny.CLASSES[family])(built)
    state = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    forms = []
    for tensors in revert_weight_conversion(model, dict(state)), state:
        shapes = {without_prefix(n): tuple(t.shape) for n, t in tensors.items() if not _in_tower(n)}
        shapes = {n: s for n, s in shapes.items() if layer_of(n) is not None or n.count(".") < 3}
        forms.append(shapes)
    return forms


def _keys_read(family, config):
    read, original = set(), transformers.PreTrainedConfig.__getattribute__

    def spy(self, key):
        read.add(type(self).attribute_map.get(key, key))
        return original(self, key)

    with mock.patch.object(transformers.PreTrainedConfig, "__getattribute__", spy):
        _forms(family, config)
    keys = (key for key in _decoder_of(config) if key in read and key[0] != "_")
    return sorted({TIED, *(key for key in keys if "token_id" not in key and "output_" not in key)})


def _probes(family):
    base = tiny.config_of(family)
    decoder = _decoder_of(base)
    decoder[TIED] = base[TIED] = False

    def probe(key, choices, sized=True, start=base, **others):
        for value in choices:
            config = deepcopy(start)
            _decoder_of(config).update({key: value} | others)
            config[TIED] = _decoder_of(config)[TIED]
            with suppress(Exception):
                forms = _forms(family, config)
                if any(layer_of(name) is not None for name in forms[0]):
                    values = with_head_sizes(_named(family, config))
                    return [Probe(key, values, forms, sized, alone=not others)]
        return []

    probes = [Probe(None, with_head_sizes(_named(family, base)), _forms(family, base))]
    keys = _keys_read(family, base)
    for key in keys:
        first, *rest = other_values(decoder[key]) or [[]]
        probes += (found := probe(key, first))
        if rest and found and found[0].forms != probes[0].forms:
            probes += probe(key, rest[0]) + probe(key, [0], False) + probe(key, [None], False)
    # A count of layers changes only together with the lists that have an item for each.
    if layers := decoder.get(LAYERS):
        lists = {k: 3 * v for k, v in decoder.items() if type(v) is list and len(v) == layers}
        probes += probe(LAYERS, [3 * layers], **lists)
        # Some switches act only on a part that the tiny model lacks.
        absent = (key for key in keys if decoder[key] == 0 and type(decoder[key]) is int)
        for key, switch in product(absent, (key for key in keys if type(decoder[key]) is bool)):
            probes += probe(key, [1], **lists, **{LAYERS: 3 * layers, switch: not decoder[switch]})
    # The family's full size tells a factor from a key that happens to have its value.
    full = transformers.AutoConfig.for_model(family).to_dict()
    return probes + probe(TIED, [False], start=full)


def _named(family, config):
    """The decoder's values, also under the usual names where the family has others."""
    decoder = _decoder_of(config)
    kind = transformers.CONFIG_MAPPING[decoder.get("model_type") or family]
    aliases = {alias: decoder[key] for alias, key in kind.attribute_map.items() if key in decoder}
    return decoder | aliases


def _shapes(probes, form):
    seen = defaultdict(lambda: defaultdict(set))
    for at, probe in enumerate(probes):
        for name, shape in probe.forms[form].items():
            seen[template_of(name)][at].add(shape)

    @cache
    def fitted(sizes):
        return formula_for([(probes[at].key, probes[at].values, size) for at, size in sizes])

    shapes = {}
    for template, found in seen.items():
        found = {at: some for at, some in found.items() if probes[at].sized}
        shapes[template] = []
        for axis in range(min((len(one) for some in found.values() for one in some), default=0)):
            sizes = [(at, {shape[axis] for shape in some}) for at, some in found.items()]
            alike = all(len(some) == 1 for _, some in sizes)
            shapes[template] += [fitted(tuple((at, *s) for at, s in sizes)) if alike else None]
    return shapes


def _parts(probes, form):
    """For each module, the sets of parts that it had; and the parts that one switch decides."""
    seen = defaultdict(list)
    for probe in probes:
        for module, parts in modules_in(probe.forms[form]).items():
            seen[template_of(module)].append((probe.values, frozenset(parts)))
    switches = sorted({one.key for one in probes if type(one.values.get(one.key)) is bool})
    variants, when = {}, {}
    for module, found in seen.items():
        if len(kinds := {parts for _, parts in found}) > 1:
            variants[module] = sorted(" ".join(sorted(parts)) for parts in kinds)
        for part in sorted(frozenset.union(*kinds) - frozenset.intersection(*kinds)):
            for key, value in ((key, value) for key in switches for value in (True, False)):
                if all((values.get(key) is value) == (part in parts) for values, parts in found):
                    when[f"{module}.{part}".lstrip(".")] = [key, value]
    return {"variants": variants, "when": when}


def layout_of(family):
    """None for a family whose layers are no single stack."""
    probes = _probes(family)
    layers = (template_of(name) for name in probes[0].forms[0] if layer_of(name) is not None)
    if len({name.partition(".*.")[0] for name in layers}) != 1:
        return None
    forms = [{"shapes": _shapes(probes, form), **_parts(probes, form)} for form in (0, 1)]
    return {
        "class": tiny.CLASSES[family],
        "decoder": probes[0].values.get("model_type") or family,
        "keys": sorted({one.key for one in probes if one.alone and one.forms != probes[0].forms}),
        "forms": forms[:1] if forms[0] == forms[1] else forms,
    }
