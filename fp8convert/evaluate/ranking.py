"""Estimate the KL divergence that quantizing each group adds, for all groups at once.

A small change `d` of a layer's output at one token adds a KL of about `d' F d / 2`, where `F` is
the Fisher information of the predictions. Send a random vector with the logits' Fisher information
as its covariance back through the model, and the gradient `g` that arrives has the covariance `F`.
So `(g . d)^2 / 2` estimates that KL, and one backward pass gives it for every layer and token.

The tokens' errors count as independent. Summing `g . d` over a window first would not assume that,
but is noisier, and in a trained model gives the same totals within a few percent.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

from fp8convert.evaluate.activations import Activations, Rounding
from fp8convert.evaluate.deferred import Deferred, multiply
from fp8convert.evaluate.memory import logits_at_once
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.windows import batches
from fp8convert.messages import Progress
from fp8convert.model.names import precision_group
from fp8convert.planning.planner import Conversion
from fp8convert.quant.tensor_api import rounded

PROBES = 4  # backward passes
# For the stored name of a weight that is quantized: how it and its inputs are rounded.
Roundings = Callable[[str], tuple[Rounding, Rounding] | None]
_SIGNS = 1 << 20


def added_kl(
    model: Model,
    windows: Sequence[torch.Tensor],
    roundings: Sequence[Roundings],
    at_once: int,
    report: Progress,
) -> list[dict[str, float]]:
    """Return the estimate for each `precision_group` that the text reaches, in nats a token.

    The gradients do not depend on the rounding, so several cost little more than one.
    """
    lengths, totals = list(map(len, windows)), [defaultdict[str, float](float) for _ in roundings]
    anchor = torch.zeros((), device=model.device, requires_grad=True)
    random = torch.Generator().manual_seed(0)
    # A probe is a stretch of one row of random signs. Drawing each anew would cost a whole pass.
    signs = torch.randint(2, (_SIGNS + model.vocabulary,), generator=random) * 2.0 - 1
    probes = signs.to(model.device).unfold(0, model.vocabulary, 1)
    starts = torch.randint(_SIGNS, (sum(lengths), PROBES), generator=random).split(lengths)

    def add(
        sums: dict[str, float], group: str, change: torch.Tensor, gradient: torch.Tensor
    ) -> None:
        sums[group] += torch.linalg.vecdot(gradient, change).square().sum().item()

    def product(inputs: torch.Tensor, weight: Deferred) -> torch.Tensor:
        name = next(weight.sources())
        outputs = multiply(inputs if inputs.requires_grad else inputs + anchor, weight)
        for sums, rounding_of in zip(totals, roundings, strict=True):
            if inputs.numel() and outputs.requires_grad and (both := rounding_of(name)):
                with torch.no_grad():
                    change = functional.linear(both[1](inputs), both[0](weight.value()))
                    change.sub_(outputs)
                outputs.register_hook(partial(add, sums, precision_group(name), change))
        return outputs

    with failures_of(f"take the gradients of {model.checkpoint.name}"), torch.enable_grad():
        for batch, ids, predicts in batches(windows, at_once, report, "ranking"):
            hidden = model.hidden(ids, product)[predicts]
            step = logits_at_once(model.vocabulary, model.device) // 2
            offsets = torch.cat([starts[at][:-1] for at in batch])
            pieces = zip(hidden.detach().split(step), offsets.split(step), strict=True)
            gradients = [_through_head(model, rows, probes, at, product) for rows, at in pieces]
            for gradient in torch.cat(gradients, 1):
                hidden.backward(gradient, retain_graph=True)
            del hidden
    count = 2 * PROBES * (sum(lengths) - len(lengths))
    return [{group: total / count for group, total in sums.items()} for sums in totals]


def _through_head(
    model: Model, hidden: torch.Tensor, probes: torch.Tensor, starts: torch.Tensor, product: Product
) -> torch.Tensor:
    """Return the gradient of each probe at the head's inputs, as [probes, tokens, width].

    For signs `e` and `v = sqrt(p) e`, `v - p sum(v)` has the covariance `diag(p) - p p'`. So has
    the gradient for a label drawn from `p`, but rare labels make that one far noisier.
    """
    logits = model.logits(hidden.requires_grad_(), product)
    likelihoods = logits.detach().softmax(-1)
    roots, gradients = likelihoods.sqrt(), list[torch.Tensor]()
    for start in starts.T:
        probe = probes[start].mul_(roots)
        probe.addcmul_(likelihoods, probe.sum(-1, keepdim=True), value=-1)
        gradients += torch.autograd.grad(logits, hidden, probe, retain_graph=True)
    return torch.stack(gradients)


def roundings_of(conversion: Conversion, activations: Activations) -> Roundings:
    """Round as the conversion would, but in memory."""
    pairs = zip(conversion.decisions, conversion.made, strict=True)
    outputs = {d.tensor.name: (d, units[0].output) for d, units in pairs if d.quantize}

    def roundings(name: str) -> tuple[Rounding, Rounding] | None:
        if name not in outputs:
            return None
        decision, output = outputs[name]
        assert output.scheme and decision.group  # noqa: PT018
        in_bf16 = decision.tensor.dtype == "BF16" or conversion.settings.request.round_to_bf16
        through_codes = partial(rounded, output.scheme, decision.group.recipe.name)
        return (
            lambda weight: through_codes(weight.bfloat16() if in_bf16 else weight),
            activations.rounding(output.tensor.name, output.scheme) or (lambda inputs: inputs),
        )

    return roundings
