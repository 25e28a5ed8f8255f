"""The formula of a config's keys that gives a size in every probe."""

from itertools import combinations

import numpy as np

from fp8convert.model.settings import evaluate, is_size

_FACTORS = (0.5, 1, 2, 3, 4, 6, 8)
_OF_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim", "hidden_per_head")


def formula_for(probes):
    """A probe is the key that it changed, the config's values, and the size. The first is the base.

    A size that no key changes gets no formula: it may depend on something that was not probed.
    """
    (_, _, size), *others = probes
    keys = sorted({key for key, _, found in others if found != size})
    if {*keys} & {*_OF_HEADS}:
        keys += [key for key in _OF_HEADS if key not in keys]
    keys = [key for key in keys if all(is_size(values.get(key)) for _, values, _ in probes)]
    terms = [*combinations(keys, 1), *combinations(keys, 2)]
    columns = {t: [np.prod([values[key] for key in t]) for _, values, _ in probes] for t in terms}
    sizes = np.array([found for _, _, found in probes], float)
    for count in range(1, 4 if len(keys) < 7 else 3):
        for chosen in combinations(terms, count):
            factors = np.linalg.lstsq(np.array([columns[t] for t in chosen], float).T, sizes)[0]
            if all(round(factor, 6) in _FACTORS for factor in factors):
                parts = zip(factors.round(6), chosen, strict=True)
                text = "+".join("*".join([f"{n:g}"] * bool(n != 1) + [*term]) for n, term in parts)
                if all(evaluate(text, values) == found for _, values, found in probes):
                    return text
    return None


def other_values(value):
    """Groups of values to try for a key. Of each group, the first that is accepted is used."""
    if type(value) is bool:
        return [[not value]]
    if value is None:
        return [[96, 1, True]]
    if type(value) is not int:
        return []
    # An odd step shows a size that is rounded.
    return [[2 * value or 1, value // 2], [value + 3, value + 2, value + 8, value - 1]]
