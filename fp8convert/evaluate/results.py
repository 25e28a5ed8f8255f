"""What `eval` and `sensitivity` return."""

from collections.abc import Iterator
from dataclasses import dataclass

from fp8convert.messages import format_size, percent

GROUP_COLUMNS = "group", "KL", "of all KL", "of weights", "action"
CURVE_COLUMNS = "weights kept", "size", "KL"
_ROUNDINGS = {
    "ue8m0": "FP8, with power-of-two scales",
    "float": "FP8, with float scales",
    "static": "FP8, with static scales",
    "nvfp4": "NVFP4, with static global scales",
}


def _activations(scales: str | None) -> str:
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
            "activations": _activations(self.activation_scales),
            "text": f"{self.tokens:,} tokens of {self.text}, in windows of {self.window}",
        } | ({"card": self.card} if self.card else {})


@dataclass(frozen=True, kw_only=True)
class RankedGroup:
    """Weights that engines fuse, and that are so kept or quantized together."""

    name: str  # such as model.layers.3.self_attn.qkv_proj
    layer: int | None
    kind: str  # such as self_attn.qkv_proj
    weights: int
    kl: float  # the estimate of what quantizing it adds, in nats
    keep: bool


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    kept_share: float  # of the quantizable weights
    output_bytes: int
    kl: float  # estimated

    def cells(self) -> tuple[str, str, str]:
        return percent(self.kept_share), format_size(self.output_bytes), f"{self.kl:.5f}"


@dataclass(frozen=True, kw_only=True)
class SensitivityResult:
    source: str
    recipe: str
    scheme: str
    activation_scales: str | None  # as in `EvalResult`
    text: str
    tokens: int
    budget: float
    kept_share: float
    # Estimates on this text, on which the choice was made. `eval` measures them on another.
    kl: float  # with every group quantized
    kl_with_kept: float
    output_bytes: int
    output_bytes_with_kept: int
    rules_file: str | None
    html: str | None
    keep: tuple[str, ...]  # patterns, as --keep takes them
    curve: tuple[CurvePoint, ...]  # the best set for several budgets
    groups: tuple[RankedGroup, ...]  # the most KL for each weight first
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def describe(self) -> dict[str, str]:
        kept = sum(group.keep for group in self.groups)
        cut = (self.kl - self.kl_with_kept) / (self.kl or 1)
        sizes = map(format_size, (self.output_bytes, self.output_bytes_with_kept))
        facts = {
            "keep": f"{kept:,} of the groups, with {percent(self.kept_share)} of the weights",
            "KL": f"{self.kl:.5f} to {self.kl_with_kept:.5f} ({cut:.0%} less), estimated on "
            f"{self.tokens:,} tokens of {self.text}",
            "size": " to ".join(sizes),
            "format": f"{self.scheme}, recipe {self.recipe}",
            "inputs": _activations(self.activation_scales),
            "rules": self.rules_file,
            "html": self.html,
        }
        return {name: text for name, text in facts.items() if text}

    def group_rows(self) -> Iterator[tuple[str, ...]]:
        weights = sum(group.weights for group in self.groups)
        for group in self.groups:
            shares = percent(group.kl / (self.kl or 1)), percent(group.weights / weights)
            yield group.name, f"{group.kl:.5f}", *shares, "keep" if group.keep else "quantize"
