"""The groups that a conversion quantizes, and the best of them to keep within a budget."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import NamedTuple

from fp8convert.evaluate.knapsack import Offer, least_kl
from fp8convert.evaluate.results import CurvePoint, RankedGroup
from fp8convert.model.names import fused_module, kind_of, layer_of, module_of, precision_group
from fp8convert.planning.assign import By
from fp8convert.planning.planner import Conversion
from fp8convert.quant.schemes import ELEMENTS
from fp8convert.storage.documents import Document

WHY = "sensitive to quantization"  # in a rules file, and so in `plan`
_BUDGETS = (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5)


class KeepCandidate(NamedTuple):
    name: str
    patterns: tuple[str, ...]
    weights: int
    saved_bytes: int  # by quantizing it
    forced: bool  # --quantize names it, which is stronger than any rules


Groups = dict[str, KeepCandidate]  # by `precision_group`


def groups_of(conversion: Conversion) -> Groups:
    members = defaultdict(list)
    for decision, units in zip(conversion.decisions, conversion.made, strict=True):
        if decision.quantize:
            members[precision_group(decision.tensor.name)].append((decision, units))
    groups, to_bf16 = (
        {},
        {*ELEMENTS, "F32"} if conversion.settings.request.round_to_bf16 else ELEMENTS,
    )
    for key, planned in members.items():
        tensors = [decision.tensor for decision, _ in planned]
        before = sum(2 * prod(t.shape) if t.dtype in to_bf16 else t.size for t in tensors)
        after = sum(
            part.size for _, units in planned for unit in units for part in unit.output.parts
        )
        first, *others = (module_of(tensor.name) for tensor in tensors)
        fused = (others or len(tensors[0].shape) > 2) and fused_module(tensors[0].name)
        groups[key] = KeepCandidate(
            fused or "+".join([first, *(other.rpartition(".")[2] for other in others)]),
            tuple(dict.fromkeys(_pattern(tensor.name) for tensor in tensors)),
            sum(prod(tensor.shape) for tensor in tensors),
            before - after,
            any(decision.by == By.QUANTIZE for decision, _ in planned),
        )
    return groups


def _pattern(name: str) -> str:
    layer, experts, _ = name.partition(".experts.")
    return "^" + re.sub(r"[*?[{]", r"[\g<0>]", f"{layer}.experts" if experts else module_of(name))


def best_within(groups: Groups, kl: Mapping[str, float], budget: float) -> list[str]:
    """Return the groups to keep, the one with the most KL for each weight first."""
    room = int(budget * sum(group.weights for group in groups.values()))
    order = [key for key in _by_density(groups, kl) if not groups[key].forced]
    offers = {key: (Offer(0, kl[key]), Offer(groups[key].weights, 0)) for key in order}
    return [key for key, is_kept in least_kl(offers, room).items() if is_kept]


def _by_density(groups: Groups, kl: Mapping[str, float]) -> list[str]:
    return sorted(kl, key=lambda key: -kl[key] / groups[key].weights)


def ranked(
    groups: Groups, kl: Mapping[str, float], kept: Collection[str]
) -> tuple[RankedGroup, ...]:
    return tuple(
        RankedGroup(
            name=(name := groups[key].name),
            layer=layer_of(name),
            kind=kind_of(name),
            weights=groups[key].weights,
            kl=kl[key],
            keep=key in kept,
        )
        for key in _by_density(groups, kl)
    )


def point_of(
    groups: Groups, kl: Mapping[str, float], kept: Collection[str], least_bytes: int
) -> CurvePoint:
    total = sum(group.weights for group in groups.values())
    return CurvePoint(
        kept_share=sum(groups[key].weights for key in kept) / total,
        output_bytes=least_bytes + sum(groups[key].saved_bytes for key in kept),
        kl=sum(value for key, value in kl.items() if key not in kept),
    )


def curve_of(
    groups: Groups, kl: Mapping[str, float], budget: float, least_bytes: int
) -> tuple[CurvePoint, ...]:
    choices = (set(best_within(groups, kl, share)) for share in sorted({*_BUDGETS, budget}))
    return tuple(dict.fromkeys(point_of(groups, kl, kept, least_bytes) for kept in choices))


def rules_keeping(patterns: Sequence[str], rules: Document | None, why: str = WHY) -> Document:
    """Add to a user's rules, whose kept weights stay kept."""
    keep = (rules or {}).get("keep", {})
    keep = keep if isinstance(keep, dict) else {"kept by your rules": keep}
    return (rules or {}) | {"keep": keep | {why: [*keep.get(why, ()), *patterns]}}
