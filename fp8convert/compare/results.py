"""What `diff` returns, and its summary."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from fp8convert.compare.configs import Effect
from fp8convert.compare.pairs import Difference
from fp8convert.compare.tallies import LEVELS, TensorDiff
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import percent

# The best verdict that each kind of difference allows. Any other kind means "different".
_BEST_VERDICTS = {
    "layout": "bytes",
    "recipe": "bytes",
    "dtype": "values",
    "config": "values",
    "quantized": "close",
}
_CLAIMS = {
    "bytes": "have the same bytes",
    "values": "have the same values, in other bytes",
    "calibrated": "are as close as calibration allows",
    "close": "are close",
    "different": "are different",
}
_BESIDE_WEIGHTS = ("architecture", "setting", "side_file", "source")


@dataclass(frozen=True)
class RecipeGroup:
    scheme: str
    recipes: tuple[str, ...]  # each gives all of these modules; empty if none does
    modules: tuple[str, ...]  # with a layer's routed experts as one


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The recipes that reproduce one quantized side from its source."""

    side: str  # a or b
    recipes: tuple[str, ...] = ()  # each gives every code and scale that was compared
    nearest: str | None = None  # if none does
    command: str | None = None  # that reproduces the side
    text: str
    groups: tuple[RecipeGroup, ...] = ()  # if its weights have several schemes or recipes


@dataclass(frozen=True, kw_only=True)
class DiffResult:
    ok: bool  # it passes at `level`, within `max_error`
    level: str
    verdict: str  # bytes, values, calibrated, close or different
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
    max_error: float | None = None
    strict: bool = False
    warnings: tuple[str, ...] = ()  # differences that fail only with `strict`
    unchecked: tuple[str, ...] = ()  # what was not compared, each with the reason

    def fails(self, item: Difference | TensorDiff) -> bool:
        """Return whether this item fails the result's level or its `max_error`."""
        return fails_at(self.level, item, self.max_error)


def fails_at(level: str, item: Difference | TensorDiff, max_error: float | None = None) -> bool:
    if isinstance(item, Difference):
        if level == "structure" or item.kind == "recipe":
            return True
        if level == "calibrated":  # it loosens the bound on codes and scales, and nothing else
            level = "bytes"
    elif item.verdict != "bytes" or max_error is not None:
        error = item.relative_error
        if error is None or (max_error is not None and error > max_error):  # NaN always fails
            return True
    return level != "structure" and LEVELS.index(verdict_of(item)) > LEVELS.index(level)


def verdict_of(item: Difference | TensorDiff) -> str:
    """Return the best verdict that two checkpoints can get, given this item."""
    if isinstance(item, TensorDiff):
        return item.verdict
    return _BEST_VERDICTS.get(item.kind, "different")


def worst_verdict(tensors: Sequence[TensorDiff], structure: Sequence[Difference]) -> str:
    verdicts = {tensor.verdict for tensor in tensors}.union(map(verdict_of, structure))
    return max(verdicts, key=LEVELS.index) if tensors else "different"


def summary_of(
    tensors: Sequence[TensorDiff],
    structure: Sequence[Difference],
    effects: Set[Effect],
    scope: str,
    level: str,
    source: Checkpoint | None,
) -> str:
    """`effects` are those of the changes beside the weights. `source` is a side, if either is."""
    if not tensors:
        return "A and B have no tensor in common."
    of_weights = [found for found in structure if found.kind not in _BESIDE_WEIGHTS]
    if worst_verdict(tensors, ()) == "bytes":
        verdict, others = "bytes", _other_parts(of_weights, effects)
    else:  # the verdict then covers the structure too
        verdict, others = worst_verdict(tensors, of_weights), _other_parts((), effects)
    if level == "structure" and not structure and verdict in ("calibrated", "close", "different"):
        claim = "A and B have the same structure"
    else:
        claim = _claim(verdict, source, of_tensors=bool(others))
    sentences = [f"{claim}{scope}."]
    if others:
        sentences.append(f"A and B differ in {' and in '.join(others)}.")
    if any(found.kind == "source" for found in structure):
        sentences.append("--source is not the model behind both.")
    has_drift = verdict == "calibrated" or (level == "structure" and verdict != "bytes")
    if has_drift or (source and source.quantized):
        sentences += _drift(tensors)
    return " ".join(sentences)


def _claim(verdict: str, source: Checkpoint | None, of_tensors: bool) -> str:
    subject = "The tensors that were compared" if of_tensors else "A and B"
    if not (source and verdict == "bytes"):
        return f"{subject} {_CLAIMS[verdict]}"
    made = "requantization" if source.quantized else "exact conversion"
    return (
        f"{subject} match their source" if of_tensors else f"{subject} are a model and its {made}"
    )


def _other_parts(of_weights: Sequence[Difference], effects: Set[Effect]) -> list[str]:
    kinds = {found.kind for found in of_weights}
    parts = {
        "structure": kinds - {"recipe"},
        "the recipe": "recipe" in kinds,
        "the config": effects & {Effect.SHAPE, Effect.SETTING},
        "the tokenizer or another side file": effects & {Effect.SIDE_FILE, Effect.PART},
    }
    return [part for part, differs in parts.items() if differs]


def _drift(tensors: Sequence[TensorDiff]) -> list[str]:
    errors = [tensor.relative_error for tensor in tensors]
    if None in errors:
        return ["Some weights are not finite."]
    most = max(filter(None, errors), default=0)
    return [f"Weights differ by up to {percent(most)}."] if most else []
