"""What `diff` returns."""

from dataclasses import dataclass

from fp8convert.comparing.pairs import Difference
from fp8convert.comparing.tallies import LEVELS, TensorDiff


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
    # Another layout moves the same bytes; what else is allowed shows in the values, if at all.
    return {
        "layout": "bytes",
        "recipe": "bytes",
        "dtype": "values",
        "config": "values",
        "quantized": "close",
    }.get(item.kind, "different")
