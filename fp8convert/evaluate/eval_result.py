"""What `eval` returns."""

from dataclasses import dataclass

_ROUNDINGS = {
    "ue8m0": "FP8, with power-of-two scales",
    "float": "FP8, with float scales",
    "static": "FP8, with static scales",
    "nvfp4": "NVFP4, with static global scales",
}


def activations_in_words(scales: str | None) -> str:
    if not scales:
        return "left out: only the weights are quantized"
    return "; ".join(_ROUNDINGS[kind] for kind in scales.split("+"))


def _figure(value: float | None, error: float | None, form: str) -> str:
    if value is None:
        return "not finite"
    return format(value, form) + ("" if error is None else f" +/- {error:{form}}")


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    ok: bool  # the figures are finite, and within the thresholds
    checkpoint: str
    source: str
    tokens: int  # that were predicted
    activations: bool
    dtype: str  # in which both models ran
    # Each is None if it is not a finite number.
    kl: float | None  # the mean divergence from the source's predictions, in nats
    top1: float | None  # top-1 agreement, as a share of the tokens
    source_perplexity: float | None
    perplexity: float | None
    failures: tuple[str, ...]
    seconds: float
    notes: tuple[str, ...]
    strict: bool = False
    warnings: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    perplexity_ratio: float | None = None
    # Standard errors, from the spread between 16 parts of the text. None for under 32 tokens.
    kl_error: float | None = None
    top1_error: float | None = None
    source_perplexity_error: float | None = None
    perplexity_error: float | None = None
    perplexity_ratio_error: float | None = None
    # static, float, ue8m0 or nvfp4, or several joined by `+`. None if they were left out.
    activation_scales: str | None = None
    text: str = ""  # its name, without a folder
    text_digest: str = ""  # the start of its SHA-256
    window: int = 0  # the most tokens that a model saw at once
    device: str = "cpu"
    card: str | None = None  # the file that got the figures

    def describe(self) -> dict[str, str]:
        of_source = _figure(self.source_perplexity, self.source_perplexity_error, ".2f")
        ratio = _figure(self.perplexity_ratio, self.perplexity_ratio_error, ".4f")
        return {
            "KL": f"{_figure(self.kl, self.kl_error, '.5f')} nats",
            "top-1": f"{_figure(self.top1, self.top1_error, '.1%')} agreement",
            "perplexity": f"{_figure(self.perplexity, self.perplexity_error, '.2f')}; the "
            f"source's is {of_source}",
            "ratio": f"{ratio} times the source's perplexity",
            "activations": activations_in_words(self.activation_scales),
            "text": f"{self.tokens:,} tokens of {self.text}, in windows of {self.window}",
        } | ({"card": self.card} if self.card else {})
