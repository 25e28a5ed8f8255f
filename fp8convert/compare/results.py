"""What `diff` returns, and its summary."""

from collections.abc import Collection, Sequence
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
    effects: Collection[Effect],
    scope: str,
    level: str,
    source: Checkpoint | None,
) -> str:
    """`effects` are those of the changes beside the weights. `source` is a side, if either is."""
    if not tensors:
        return "A and B have no tensor in common."
    of_weights = [found for found in structure if found.kind not in _BESIDE_WEIGHTS]
    verdict, others = worst_verdict(tensors, of_weights), _other_parts(effects)
    same = worst_verdict(tensors, ()) == "bytes"
    exact = source if same and verdict != "different" else None
    if of_weights and (exact or verdict == "bytes"):
        others.insert(0, "the recipe" if of_weights[0].kind == "recipe" else "structure")
    only_drifts = level == "structure" and not structure

    if only_drifts and verdict in ("close", "different"):
        claim = "A and B have the same structure"
    elif others and same and {found.kind for found in of_weights} == {"unloadable"}:
        claim = "The tensors that were compared have the same bytes"
    else:
        claim = _claim(verdict, exact, of_shards=bool(others))
    summary = claim + scope + _ending(claim, others, verdict == "different" and not only_drifts)
    return summary + _afterword(
        tensors, structure, source, level == "structure" and verdict != "bytes"
    )


def _other_parts(effects: Collection[Effect]) -> list[str]:
    parts = {
        "the config": (Effect.SHAPE, Effect.SETTING),
        "the tokenizer or another side file": (Effect.SIDE_FILE, Effect.PART),
    }
    return [part for part, causes in parts.items() if any(cause in effects for cause in causes)]


def _claim(verdict: str, exact_source: Checkpoint | None, of_shards: bool) -> str:
    if not exact_source:
        return f"{'The tensors of the shards' if of_shards else 'A and B'} {_CLAIMS[verdict]}"
    if of_shards:
        return "The tensors of the shards match their source"
    made = "requantization" if exact_source.quantized else "exact conversion"
    return f"A and B are a model and its {made}"


def _ending(claim: str, others: Sequence[str], claim_is_bad: bool) -> str:
    if not others:
        return "."
    subject = "they" if claim.startswith("A and B") else "A and B"
    return f", {'and' if claim_is_bad else 'but'} {subject} differ in {' and in '.join(others)}."


def _afterword(
    tensors: Sequence[TensorDiff],
    structure: Sequence[Difference],
    source: Checkpoint | None,
    may_drift: bool,
) -> str:
    strange = any(found.kind == "source" for found in structure)
    text = " --source is not the model behind both." if strange else ""
    if not (may_drift or (source and source.quantized)):
        return text
    errors = [tensor.relative_error for tensor in tensors]
    if None in errors:
        return f"{text} Some weights are not finite."
    most = max(filter(None, errors), default=0)
    return f"{text} Weights differ by up to {percent(most)}." if most else text
