"""Say in a config which modules have which scheme, in a way that every engine reads alike.

Engines match a target against their own name for a module. They fuse siblings, and put a multimodal
model's decoder under another prefix. So a target names the fused module too, and has no prefix.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from fp8convert.formats.config import ROUTED_EXPERTS, Group
from fp8convert.model.names import fused_module, in_order, is_table, replace_parts
from fp8convert.model.rules import Rules
from fp8convert.quant.schemes import Scheme

HEAD = "lm_head"
_IN_LAYER = re.compile(r"(?:.*?\.)??(?P<stack>\w+)\.(?P<layer>\d+)\.(?P<rest>.+)")


def is_head(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] == HEAD


def config_groups(modules: Mapping[str, tuple[Scheme, str]], rules: Rules) -> tuple[Group, ...]:
    """Group the quantized modules, each given with its scheme and its activations.

    A layer's routed experts are one module, `...experts`. The first group takes every linear layer
    that no other names.
    """
    members = defaultdict[tuple[Scheme, str], list[str]](list)
    for module in [module for module in modules if not is_table(module)] or modules:
        scheme, activations = modules[module]
        members[scheme.plain, activations].append(module)

    def rank(key: tuple[Scheme, str]) -> tuple[bool, bool, int]:
        """SGLang takes the size of blocks from the group of every linear layer."""
        layers = [module for module in members[key] if not is_head(module)]
        has_dense = not all(map(_is_experts, layers))
        return has_dense, has_dense and key[0].is_block, len(layers)

    dense_kinds = sum(rank(key)[0] for key in members)
    groups: list[Group] = []
    for key in sorted(members, key=rank, reverse=True):
        names = members[key]
        # To vLLM and SGLang, the head is no linear layer.
        named = names if groups else list(filter(is_head, names))
        targets = _targets(named, modules.keys() - set(names), rules)
        if dense_kinds > 1 or all(map(_is_experts, names)):
            names = list({name for module in names for name in _engines_names(module, rules)})
        groups.append(Group(key[0], targets, not groups, key[1], tuple(in_order(names))))
    return tuple(groups)


def _is_experts(module: str) -> bool:
    return module.endswith(".experts")


def _engines_names(module: str, rules: Rules) -> set[str]:
    names = {module, fused_module(module) or module}
    if module.endswith(".q_a_proj"):
        names.add(replace_parts(module, "q_a_proj", "fused_qkv_a_proj_with_mqa"))  # SGLang's
    return names | {alias for name in names for alias in rules.aliases(name)}


def _targets(modules: Collection[str], others: Collection[str], rules: Rules) -> tuple[str, ...]:
    """Return one expression for each kind of module, with the numbers of its layers.

    Where that would match one of `others` too, as in a prediction layer, give the full names.
    """
    has_all_experts = not any(map(_is_experts, others))
    taken = {_place_of(name) for module in others for name in _engines_names(module, rules)}
    targets, layers = set(), defaultdict[tuple[str, str], set[int]](set)
    for name in (name for module in modules for name in _engines_names(module, rules)):
        place = _place_of(name)
        if is_head(name):
            targets.add(f"re:.*{HEAD}$")
        elif _is_experts(name) and has_all_experts:
            targets.add(ROUTED_EXPERTS)
        elif place and place not in taken:
            stack, layer, rest = place
            layers[stack, rest].add(layer)
        else:
            targets.add(f"re:{re.escape(name)}\\..*" if _is_experts(name) else name)
    for (stack, rest), numbers in layers.items():
        targets.add(rf"re:(.*\.)?{stack}\.({'|'.join(map(str, sorted(numbers)))})\.{rest}")
    return tuple(in_order(targets))


def _place_of(module: str) -> tuple[str, int, str] | None:
    """Return the list of layers that a module is in, its layer, and an expression for the rest."""
    if not (found := _IN_LAYER.fullmatch(module)):
        return None
    # Engines have several names for the parent of the experts.
    rest = r"(.*\.)?experts\..*" if _is_experts(module) else re.escape(found["rest"]) + "$"
    return found["stack"], int(found["layer"]), rest
