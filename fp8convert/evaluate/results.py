"""What `sensitivity` returns."""

from collections.abc import Iterator
from dataclasses import dataclass

from fp8convert.evaluate.eval_result import activations_in_words
from fp8convert.messages import format_size, percent

GROUP_COLUMNS = "group", "KL", "of all KL", "of weights", "action"
CURVE_COLUMNS = "weights kept", "size", "KL"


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
            "inputs": activations_in_words(self.activation_scales),
            "rules": self.rules_file,
            "html": self.html,
        }
        return {name: text for name, text in facts.items() if text}

    def group_rows(self) -> Iterator[tuple[str, ...]]:
        weights = sum(group.weights for group in self.groups)
        for group in self.groups:
            shares = percent(group.kl / (self.kl or 1)), percent(group.weights / weights)
            yield group.name, f"{group.kl:.5f}", *shares, "keep" if group.keep else "quantize"
