"""What `eval` returns."""

from dataclasses import dataclass

from fp8convert.messages import counted, strict_causes

_OF_PREDICTIONS = "kl", "top1"
FIGURES = {  # the fields that each kind of model fills
    "decoder": (*_OF_PREDICTIONS, "perplexity", "source_perplexity", "perplexity_ratio"),
    "embedding": ("cosine", "neighbours", "top1"),
    "reranker": ("order", "top1", "kl"),
    **dict.fromkeys(["classifier", "encoder-decoder", "speech", "image-text"], _OF_PREDICTIONS),
}
_SHOWN = {  # a figure's name, format and unit
    "kl": ("KL", ".5f", " nats"),
    "top1": ("top-1", ".1%", " agreement"),
    "perplexity": ("perplexity", ".2f", ""),
    "perplexity_ratio": ("ratio", ".4f", " times the source's perplexity"),
    "cosine": ("cosine", ".5f", ""),
    "neighbours": ("neighbours", ".1%", " agreement"),
    "order": ("order", ".1%", " agreement"),
}
_ROUNDINGS = {
    "ue8m0": "FP8, with power-of-two scales",
    "float": "FP8, with float scales",
    "static": "FP8, with static scales",
    "nvfp4": "NVFP4, with static global scales",
    "mxfp4": "MXFP4",
}
_CACHES = {"static": "FP8, with static scales", "unit": "FP8, with scales of 1"}


def activations_in_words(scales: str | None) -> str:
    if not scales:
        return "left out: only the weights are quantized"
    return "; ".join(_ROUNDINGS[kind] for kind in scales.split("+"))


@dataclass(frozen=True)
class Threshold:
    text: str  # such as `KL at most 0.05`
    failure: str | None  # None if it is met


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    ok: bool  # the figures are finite, and within the thresholds
    checkpoint: str
    source: str
    tokens: int  # that were predicted; for a model that takes passages, that it read
    activations: bool
    dtype: str  # in which both models ran
    # Each is None if it is not a finite number, or if this kind of model lacks it.
    kl: float | None = None  # the mean divergence from the source's predictions, in nats
    top1: float | None = None  # how often the best token, label, document or neighbour agrees
    source_perplexity: float | None = None
    perplexity: float | None = None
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
    text: str = ""  # its name, without a folder; or the number of audio and image files
    text_digest: str = ""  # the start of its SHA-256
    window: int = 0  # the most tokens that a model saw at once; 0 for audio and images
    device: str = "cpu"
    card: str | None = None  # the file that got the figures
    kind: str = "decoder"  # or another key of `FIGURES`
    inputs: int = 0  # windows, passages, pairs, images or clips
    cosine: float | None = None  # the mean, between a passage's two embeddings
    neighbours: float | None = None  # the share of a passage's nearest ones that stay so
    order: float | None = None  # the share of a query's pairs of documents that keep their order
    cosine_error: float | None = None
    neighbours_error: float | None = None
    order_error: float | None = None
    thresholds: tuple[Threshold, ...] = ()
    kv_cache: str | None = None  # the scales of an FP8 cache: static or unit
    served_by: str | None = None  # the engine and the GPU whose arithmetic was taken
    precision: str | None = None  # there, such as W8A16

    @property
    def outcome(self) -> str:
        return "Failed" if not self.ok else "Measured" if self.unchecked else "Passed"

    def causes(self) -> tuple[str, ...]:
        """Say why it failed, if it did."""
        if self.ok or self.failures:
            return self.failures
        return (
            f"Only --strict fails it, for {strict_causes(len(self.warnings), self.unchecked)}.",
        )

    def figures(self) -> dict[str, str]:
        shown = (_SHOWN[field] + (field,) for field in FIGURES[self.kind] if field in _SHOWN)
        figures = {name: self._figure(field, form) + unit for name, form, unit, field in shown}
        if "perplexity" in figures:
            figures["perplexity"] += f"; the source's is {self._figure('source_perplexity', '.2f')}"
        return figures

    def _figure(self, field: str, form: str) -> str:
        value, error = getattr(self, field), getattr(self, f"{field}_error")
        if value is None:
            return "not finite"
        return format(value, form) + ("" if error is None else f" +/- {error:{form}}")

    def extent(self, name: str) -> str:
        """Say how much the models were run on, of the text or files with this name."""
        if self.kind == "decoder":
            return f"{self.tokens:,} tokens of {name}, in windows of {self.window}"
        if self.window:
            return f"{self.tokens:,} tokens of {name}, in {counted(self.inputs, 'input')}"
        return f"{counted(self.tokens, 'prediction')} for {name}"

    def arithmetic(self) -> dict[str, str]:
        keeps_inputs = self.served_by and not self.activation_scales
        facts = {
            "as served": self.served_by and f"{self.precision}, by {self.served_by}",
            "activations": "16 bits"
            if keeps_inputs
            else activations_in_words(self.activation_scales),
            "KV cache": self.kv_cache and _CACHES[self.kv_cache],
        }
        return {name: text for name, text in facts.items() if text}

    def describe(self) -> dict[str, str]:
        facts = {
            "kind": "" if self.kind == "decoder" else self.kind,
            **self.figures(),
            **self.arithmetic(),
            "text" if self.window else "files": self.extent(self.text),
            "card": self.card,
        }
        return {name: text for name, text in facts.items() if text}
