"""Judge `eval`'s figures: by the user's thresholds, and by those of a destroyed model."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fp8convert.arguments import flag_of
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.eval_result import FIGURES, Threshold
from fp8convert.messages import listed

Limits = Mapping[str, float]  # by the name of `eval`'s parameter


class _Measure(NamedTuple):
    option: str
    name: str  # in a threshold
    sentence: str  # a failure's start, with a place for the figure
    least: float | None = None  # below it, a model is destroyed


_MEASURES = {  # by the field of `EvalResult`
    "kl": _Measure("max_kl", "KL", "The KL divergence, {:.4g}, is"),
    "top1": _Measure("min_top1", "top-1", "The top-1 agreement, {:.4g}, is"),
    "perplexity_ratio": _Measure(
        "max_perplexity_ratio", "perplexity ratio", "The perplexity is {:.4g} times the source's,"
    ),
    "cosine": _Measure("min_cosine", "cosine", "The mean cosine, {:.6g}, is", 0.8),
    "neighbours": _Measure(
        "min_agreement", "neighbours", "The agreement of neighbours, {:.4g}, is", 0.5
    ),
    "order": _Measure("min_agreement", "order", "The agreement of order, {:.4g}, is", 0.75),
}


def limits_of(**options: float | None) -> Limits:
    limits = {option: limit for option, limit in options.items() if limit is not None}
    for option, limit in limits.items():
        if option.startswith("min") and not 0 <= limit <= 1:
            raise Fp8ConvertError(f"Set {flag_of(option)} between 0 and 1.")
    return limits


def check_limits(limits: Limits, kind: str, model: str) -> None:
    options = [_MEASURES[figure].option for figure in FIGURES[kind] if figure in _MEASURES]
    for option in limits:
        if option not in options:
            raise Fp8ConvertError(
                f"{flag_of(option)} does not apply to {model}, whose kind is '{kind}'. Use "
                f"{listed(list(map(flag_of, options)), 'or')}."
            )


def judged(scores: Mapping[str, float], limits: Limits) -> Iterator[Threshold]:
    for figure, (option, name, sentence, _) in _MEASURES.items():
        if figure not in scores or option not in limits:
            continue
        value, limit = scores[figure], limits[option]
        if option.startswith("max"):
            words, is_met, side = f"{name} at most {limit:g}", value <= limit, "above"
        else:
            shown = f"{limit:g}" if figure == "cosine" else f"{100 * limit:g}%"
            words, is_met, side = f"{name} at least {shown}", value >= limit, "below"
        yield Threshold(words, None if is_met else f"{sentence.format(value)} {side} {limit}.")


def destruction(scores: Mapping[str, float], limits: Limits, most_kl: float) -> Iterator[str]:
    """Yield the failures that need no threshold. A figure that has one is left to that."""
    if not all(math.isfinite(scores[name]) for name in scores if not name.endswith("_error")):
        yield "A figure is not a finite number, so one of the models is broken."
    for figure, (option, _, sentence, least) in _MEASURES.items():
        if figure not in scores or option in limits:
            continue
        value, error = scores[figure], scores[f"{figure}_error"]
        doubt = 2 * error if math.isfinite(error) else 0  # one input has no error
        if figure == "kl" and value > most_kl:
            beyond = f"above {most_kl:g}"
        elif least and value + doubt < least:
            beyond = f"below {least:g}"
        else:
            continue
        yield (
            f"{sentence.format(value)} {beyond}, so the model is destroyed. `fp8convert verify "
            "--source` finds the cause."
        )
        return
