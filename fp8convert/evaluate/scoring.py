"""Score one model's predictions against another's, token by token."""

from collections.abc import Sequence

import torch

from fp8convert.evaluate.deferred import multiply
from fp8convert.evaluate.memory import logits_at_once, tokens_at_once
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.windows import WINDOW, batches
from fp8convert.messages import Progress

_PARTS = 16


def score(
    source: Model,
    model: Model,
    windows: Sequence[torch.Tensor],
    report: Progress,
    product: Product = multiply,
) -> dict[str, tuple[float, float]]:
    """Return a decoder's figures, each with its error, by their fields in `EvalResult`."""
    at_once = tokens_at_once(source.checkpoint, WINDOW, source.device)
    return _means(*token_terms(source, [(model, product)], windows, at_once, report))


def token_terms(
    source: Model,
    models: Sequence[tuple[Model, Product]],
    windows: Sequence[torch.Tensor],
    at_once: int,
    report: Progress,
) -> tuple[torch.Tensor, ...]:
    """Return each model's `_terms` for all tokens, from one run of the source."""
    terms = dict[int, torch.Tensor]()  # of each window: [tokens, models, terms]
    with failures_of("run the model"), torch.no_grad():
        for batch, ids, predicts in batches(windows, at_once, report, "scoring"):
            states = [source.hidden(ids)[predicts]]
            states += (model.hidden(ids, product)[predicts] for model, product in models)
            following = ids.roll(-1, 1)[predicts].to(source.device)
            step, found = logits_at_once(source.vocabulary, source.device), []
            pieces = (rows.split(step) for rows in (following, *states))
            for targets, of_source, *others in zip(*pieces, strict=True):
                expected = source.logits(of_source)
                each = [
                    _terms(expected, model.logits(hidden, product), targets)
                    for (model, product), hidden in zip(models, others, strict=True)
                ]
                found.append(torch.stack(each, 1))
            terms |= zip(batch, torch.cat(found).split(predicts.sum(1).tolist()), strict=True)
    return torch.cat([terms[at] for at in sorted(terms)]).unbind(1)


def figures_of(terms: torch.Tensor) -> dict[str, float]:
    return with_errors(_means(terms))


def _means(terms: torch.Tensor) -> dict[str, tuple[float, float]]:
    kl, top1, expected, actual = terms.T
    return {
        "kl": mean_of(kl),
        "top1": mean_of(top1),
        "source_perplexity": _perplexity(expected),
        "perplexity": _perplexity(actual),
        # Far more certain than either, since both models saw the same text.
        "perplexity_ratio": _perplexity(actual - expected),
    }


def with_errors(means: dict[str, tuple[float, float]]) -> dict[str, float]:
    errors = {f"{name}_error": error for name, (_, error) in means.items()}
    return {name: value for name, (value, _) in means.items()} | errors


def _terms(expected: torch.Tensor, actual: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return each token's KL divergence, top-1 agreement, and loss under both models."""
    expected, actual = expected.log_softmax(-1), actual.log_softmax(-1)
    losses = (-side.gather(1, targets[:, None])[:, 0] for side in (expected, actual))
    return _columns(*_differences(expected, actual), *losses)


def divergence(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Return the KL divergence and the top-1 agreement of each row of logits."""
    return _columns(*_differences(expected.log_softmax(-1), actual.log_softmax(-1)))


def _differences(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, ...]:
    kl = (expected - actual).masked_fill_(expected == -torch.inf, 0).mul_(expected.exp()).sum(-1)
    return kl, actual.argmax(-1) == expected.argmax(-1)


def _columns(*terms: torch.Tensor) -> torch.Tensor:
    return torch.stack([term.cpu().double() for term in terms], 1)


def mean_of(terms: torch.Tensor) -> tuple[float, float]:
    """Return the mean and its standard error, which is NaN if the text is too short for one.

    Neighbouring tokens are alike, so the error comes from the spread of parts of the text.
    """
    means = torch.stack([part.mean() for part in terms.tensor_split(_PARTS)])
    spread = means.std().item() if len(terms) >= 2 * _PARTS else torch.nan
    return terms.mean().item(), spread / _PARTS**0.5


def _perplexity(losses: torch.Tensor) -> tuple[float, float]:
    value = losses.mean().exp().item()
    return value, value * mean_of(losses)[1]
