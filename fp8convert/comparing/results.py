"""What `diff` returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from fp8convert.comparing.pairs import Difference
from fp8convert.comparing.tallies import LEVELS, TensorDiff

_SUMMARIES = {
    "bytes": "have the same bytes",
    "values": "have the same values, in other bytes",
    "close": "are close",
    "different": "are different",
}
# Another layout moves the same bytes; what else is allowed shows in the values, if at all.
_BEST_VERDICTS = {
    "layout": "bytes",
    "recipe": "bytes",
    "dtype": "values",
    "config": "values",
    "quantized": "close",
}


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How one FP8 side comes from the bf16 one."""

    side: str  # a or b
    recipes: tuple[str, ...]  # each gives every code and scale that was compared
    nearest: str | None  # if none does
    command: str | None  # that reproduces the side
    text: str


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    ok: bool  # it passes at `level`
    level: str
    verdict: str  # bytes, values, close or different
    summary: str
    a: str
    b: str
    sampled: bool
    tensors_compared: int
    bytes_compared: int  # of B
    seconds: float
    structure: tuple[Difference, ...]
    explanations: tuple[Explanation, ...]
    tensors: tuple[TensorDiff, ...]  # the worst first

    def fails(self, item: Difference | TensorDiff) -> bool:
        """Whether this one thing would fail the result's level."""
        return fails_at(self.level, item)


def fails_at(level: str, item: Difference | TensorDiff) -> bool:
    if isinstance(item, Difference) and (level == "structure" or item.kind == "recipe"):
        return True
    if level == "structure":  # NaN is no drift
        return isinstance(item, TensorDiff) and item.relative_error is None
    return LEVELS.index(verdict_of(item)) > LEVELS.index(level)


def verdict_of(item: Difference | TensorDiff) -> str:
    """The best verdict that two checkpoints can have with it."""
    if isinstance(item, TensorDiff):
        return item.verdict
    return _BEST_VERDICTS.get(item.kind, "different")


def summary_of(
    verdict: str,
    tensors: Sequence[TensorDiff],
    structure: Sequence[Difference],
    scope: str,
    explained: bool,
) -> str:
    """`explained` says that one side was held against the other as its source."""
    if not tensors:
        return "A and B have no tensor in common."
    exact = explained and verdict != "different" and all(t.verdict == "bytes" for t in tensors)
    claim = "are a model and its exact conversion" if exact else _SUMMARIES[verdict]
    if structure and (exact or verdict == "bytes"):
        what = "the recipe" if structure[0].kind == "recipe" else "structure or config"
        return f"A and B {claim}{scope}, but differ in {what}."
    return f"A and B {claim}{scope}."
