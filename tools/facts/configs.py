"""Builds a config class again for each key that is changed, and notes what an absent key means."""

import ast
import dataclasses
import inspect
import json
import re
from contextlib import suppress

import transformers

from fp8convert.model.rules import NESTED
from fp8convert.model.settings import FORMS, layer_pattern, with_head_sizes
from tools.facts.fitting import formula_for

ROPE = "rope_parameters"
_MARK = 12348  # a value that no default has
_KWARG = re.compile(r'kwargs\.(?:pop|get|setdefault)\(\s*"(\w+)"(?:,\s*([\w.]+)\s*\))?')
_ROOT = transformers.PreTrainedConfig
_COMMON = {*_ROOT().to_dict(), "torch_dtype", "rope_scaling", "num_labels"}


def _built(kind, **changes):
    with suppress(Exception):
        config = json.loads(kind(**changes).to_json_string(use_diff=False))
        common = _COMMON - {"is_encoder_decoder"} if config["is_encoder_decoder"] else _COMMON
        return {key: value for key, value in config.items() if key not in common and key[0] != "_"}
    return None


def _old_keys(kind, base):
    """The keys that it reads and does not keep, with their defaults."""
    sources = (inspect.getsource(one) for one in kind.__mro__[: kind.__mro__.index(_ROOT)])
    keys = {}
    for key, default in _KWARG.findall("".join(sources)):
        if key not in base and key not in _COMMON and key[0] != "_":
            keys.setdefault(key, None)
            with suppress(ValueError, SyntaxError):
                keys[key] = ast.literal_eval(default)
    return keys


def _probes(kind, inputs):
    for key, value in inputs.items():
        numbers = [2 * value or 2, value + 1, 3] if type(value) is int else []
        for other in [not value] if type(value) is bool else [96] if value is None else numbers:
            if built := _built(kind, **{key: other}):
                yield key, inputs | {key: other}, built


def _derivation(key, inputs, base, probes):
    """The formula or pattern that gives the key. `unless` has the inputs that it does not cover."""
    probes = [(None, inputs, base), *(one for one in probes if one[0] != key)]
    causes = {cause for cause, _, built in probes if built.get(key) != base[key]}
    if not causes:
        return {"value": base[key]}
    if type(base[key]) is int:
        sized = [
            (cause, {k: v for k, v in with_head_sizes(values).items() if k != key}, built[key])
            for cause, values, built in probes
            if type(inputs.get(cause, 0)) is int and type(built.get(key)) is int
        ]
        if formula := formula_for(sized):
            return {"formula": formula, "unless": sorted(causes - {one[0] for one in sized})}
    if type(base[key]) is list and base[key]:
        kinds = [one for at, one in enumerate(base[key]) if one not in base[key][:at]]
        steps = [*sorted(causes), *range(13)]
        patterns = [[f, s, *k] for s in steps for f in FORMS for k in (kinds, kinds[::-1])]
        patterns = [["first", 0, *kinds * 2]] if len(kinds) == 1 else patterns * (len(kinds) == 2)

        def misses(pattern):
            return {
                c for c, values, built in probes if layer_pattern(pattern, values) != built[key]
            }

        fitting = [one for one in patterns if not misses(one) & {None, "num_hidden_layers"}]
        if best := min(fitting, key=lambda one: len(misses(one)), default=None):
            return {"pattern": best, "unless": sorted(misses(best))}
    return {}


def _old_rope(kind, base, keys):
    """For each kind of layer: the old key of its theta, and whether `rope_scaling` applies."""
    scaled = _built(kind, rope_scaling={"rope_type": "linear", "factor": 3.0}) or {}
    marked = {key: _built(kind, **{key: float(_MARK)}) or {} for key in ("rope_theta", *keys)}

    def has(built, label, key, value):
        return ((built.get(ROPE) or {}).get(label) or {}).get(key) == value

    return {
        label: [
            next((key for key in marked if has(marked[key], label, "rope_theta", _MARK)), None),
            has(scaled, label, "factor", 3.0),
        ]
        for label, rope in (base.get(ROPE) or {}).items()
        if type(rope) is dict
    }


def _facts(kind, base):
    fields = {f.name: f.default for f in dataclasses.fields(kind)}
    own = {key: value for key, value in base.items() if key not in kind.sub_configs}
    old = _old_keys(kind, base)
    aliases = {alias: key for alias, key in kind.attribute_map.items() if key in own}
    for alias in old:
        built = _built(kind, **{alias: _MARK}) or {}
        taken = [key for key in own if built.get(key) == _MARK]
        if len(taken) == 1:
            aliases[alias] = taken[0]
    old = {key: value for key, value in old.items() if key not in aliases}
    # A key that is off by default keeps its value, though the built config hides it.
    hidden = {key: fields[key] for key in own if own[key] is None and type(fields.get(key)) is int}
    filled = [key for key in own if own[key] is not None and fields.get(key) in (None, "auto", -1)]
    filled = [key for key in filled if key != ROPE and own[key] != fields.get(key)]
    defaults = {key: value for key, value in (own | hidden).items() if key not in filled}
    inputs = defaults | old
    inputs |= {alias: inputs[key] for alias, key in aliases.items() if key in inputs}
    probes = list(_probes(kind, defaults | old)) if filled else []
    probes = [(c, v | {a: v[k] for a, k in aliases.items() if k in v}, b) for c, v, b in probes]
    facts = {
        "defaults": defaults,
        "derived": {key: _derivation(key, inputs, base, probes) for key in filled},
        "aliases": aliases,
        "old": old,
        "rope": _old_rope(
            kind, base, [key for key in (*old, *own) if re.search("theta|freq", key)]
        ),
    }
    for key in (key for key in NESTED if base.get(key)):
        flat = (_built(kind, vocab_size=_MARK) or {}).get(key, {})
        facts["flat"] = flat.get("vocab_size") == _MARK
        tied = not base.get("tie_word_embeddings")
        built = _built(kind, **{key: base[key] | {"tie_word_embeddings": tied}}) or {}
        facts["tied_inside"] = built.get("tie_word_embeddings") is tied
    return facts


def facts_of(kind, name):
    """By name: of this class, and of the classes of the configs inside it."""
    if not (base := _built(kind)):
        return {}
    table, inner, config = {}, {}, kind()
    for key, declared in kind.sub_configs.items():
        fixed = isinstance(declared, type) and issubclass(declared, _ROOT) and declared is not _ROOT
        default = getattr(config, key, None)
        if fixed or default is not None:
            own = declared if fixed else type(default)
            named = own.model_type in transformers.CONFIG_MAPPING
            named = named and transformers.CONFIG_MAPPING[own.model_type] is own
            inner[key] = [own.model_type if named else f"{name}.{key}", fixed]
            table |= facts_of(own, inner[key][0])
    facts = _facts(kind, base) | {"inner": inner}
    return table | {name: {key: value for key, value in facts.items() if value}}
