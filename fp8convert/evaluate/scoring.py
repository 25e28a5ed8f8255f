"""Score one model's predictions against another's, token by token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fp8convert.evaluate.deferred import multiply
from fp8convert.evaluate.memory import logits_at_once, tokens_at_once
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.windows import WINDOW, batches, padded
from fp8convert.messages import Progress

_PARTS = 16


class Mean(NamedTuple):
    value: float
    error: float  # its standard error, or NaN if the text is too short for one

    def exp(self) -> "Mean":
        value = torch.tensor(self.value, dtype=torch.float64).exp().item()
        return Mean(value, value * self.error)


class Scores(NamedTuple):
    tokens: int  # that were predicted
    kl: Mean
    top1: Mean
    source_perplexity: Mean
    perplexity: Mean
    perplexity_ratio: Mean  # far more certain than either, since both models saw the same text

    @property
    def means(self) -> dict[str, Mean]:
        return {name: mean for name, mean in self._asdict().items() if name != "tokens"}


def score(
    source: Model,
    model: Model,
    windows: Sequence[torch.Tensor],
    report: Progress,
    product: Product = multiply,
) -> Scores:
    lengths, terms = list(map(len, windows)), dict[int, torch.Tensor]()
    at_once = tokens_at_once(source.checkpoint, WINDOW, source.device)
    with (
        failures_of("run the model"),
        torch.no_grad(),
        report.counting("scoring", sum(lengths), "tokens") as advance,
    ):
        for batch in batches(lengths, at_once):
            ids = padded([windows[at] for at in batch]).to(source.device)
            predicts = predicting([lengths[at] for at in batch]).to(source.device)
            expected, actual = source.hidden(ids)[predicts], model.hidden(ids, product)[predicts]
            step = logits_at_once(source.vocabulary, source.device)
            pieces = (rows.split(step) for rows in (expected, actual, ids.roll(-1, 1)[predicts]))
            found = [
                _terms(source.logits(a), model.logits(b, product), targets)
                for a, b, targets in zip(*pieces, strict=True)
            ]
            terms |= zip(batch, torch.cat(found).split(predicts.sum(1).tolist()), strict=True)
            advance(sum(lengths[at] for at in batch))
    kl, top1, expected, actual = torch.cat([terms[at] for at in sorted(terms)]).T
    perplexities = (mean_of(losses).exp() for losses in (expected, actual, actual - expected))
    return Scores(len(kl), mean_of(kl), mean_of(top1), *perplexities)


def predicting(lengths: Sequence[int]) -> torch.Tensor:
    """Return which places of a padded batch have a next token."""
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] - 1


def _terms(expected: torch.Tensor, actual: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each token's KL divergence, top-1 agreement, and loss under both models."""
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    losses = (-side.gather(1, targets[:, None])[:, 0] for side in (expected, actual))
    kl = (expected - actual).masked_fill_(expected == -torch.inf, 0).mul_(expected.exp()).sum(-1)
    terms = kl, actual.argmax(-1) == expected.argmax(-1), *losses
    return torch.stack([term.cpu().double() for term in terms], 1)


def mean_of(terms: torch.Tensor) -> Mean:
    """Neighbouring tokens are alike, so the error comes from the spread of parts of the text."""
    if len(terms) < 2 * _PARTS:
        return Mean(terms.mean().item(), torch.nan)
    means = torch.stack([part.mean() for part in terms.tensor_split(_PARTS)])
    return Mean(terms.mean().item(), means.std().item() / _PARTS**0.5)
