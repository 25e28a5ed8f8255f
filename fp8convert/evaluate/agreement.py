"""The figures of models that do not chat, from the source's outputs and the quantized model's."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from fp8convert.evaluate.scoring import divergence, mean_of

Figures = dict[str, tuple[float, float]]  # by the field of `EvalResult`: a mean and its error
_NEIGHBOURS = 10
_FEW_TOKENS = 31  # too few to be cut into parts


def _of_independent(terms: torch.Tensor) -> tuple[float, float]:
    error = terms.double().std().item() / len(terms) ** 0.5 if len(terms) > 1 else torch.nan
    return terms.double().mean().item(), error


def of_embeddings(expected: torch.Tensor, actual: torch.Tensor) -> Figures:
    """Each side is [passages, width], and finds neighbours among its own embeddings."""
    sides = [functional.normalize(side.double(), dim=1) for side in (expected, actual)]
    count = min(_NEIGHBOURS, max(len(expected) // 4, 1))  # of all, chance would find most
    wanted, found = ((s @ s.T).fill_diagonal_(-torch.inf).topk(count).indices for s in sides)
    return {
        "cosine": _of_independent((sides[0] * sides[1]).sum(1)),
        "neighbours": _of_independent((wanted[:, :, None] == found[:, None]).sum((1, 2)) / count),
        "top1": _of_independent(wanted[:, 0] == found[:, 0]),
    }


def of_rankings(expected: torch.Tensor, actual: torch.Tensor, groups: list[list[int]]) -> Figures:
    """Each side has a score for each pair. A group has the places of one query's pairs."""
    orders, firsts, kls = [], [], []
    for group in groups:
        wanted, found = expected[group], actual[group]
        one, other = torch.triu_indices(len(group), len(group), 1)
        is_same = (wanted[one] - wanted[other]).sign() == (found[one] - found[other]).sign()
        orders.append(is_same.double().mean())
        firsts.append(((wanted == wanted.max()) == (found == found.max())).all())
        # An order does not show that all scores have moved, which a cut-off would feel.
        kls.append(divergence(yes_or_no(wanted), yes_or_no(found))[:, 0].mean().clamp(min=0))
    return {
        "order": _of_independent(torch.stack(orders)),
        "top1": _of_independent(torch.stack(firsts)),
        "kl": _of_independent(torch.stack(kls)),
    }


def yes_or_no(logits: torch.Tensor) -> torch.Tensor:
    """Return two logits for each, whose softmax is its sigmoid."""
    return functional.pad(logits.reshape(-1, 1), (1, 0))


def of_predictions(terms: Sequence[torch.Tensor]) -> Figures:
    """Each input has a `divergence`, with a row for its label or for each of its tokens."""
    rows = torch.cat([*terms])
    is_long = len(rows) > max(len(terms), _FEW_TOKENS)
    mean = mean_of if is_long else _of_independent
    return {"kl": mean(rows[:, 0]), "top1": mean(rows[:, 1])}


def blind_kl(expected: torch.Tensor) -> float:
    """Return the least KL divergence of a model that ignores its input."""
    usual = expected.softmax(-1).mean(0).log().expand_as(expected)
    return divergence(expected, usual)[:, 0].mean().item()
