"""What `eval` checks beside its figures, since a text shows only what it runs."""

from collections.abc import Collection, Iterator, Sequence

from fp8convert.commands.adapters import unmatched_adapter
from fp8convert.compare.configs import Effect
from fp8convert.compare.pairs import SOURCE_LABELS, Difference, Pair, Pairing
from fp8convert.compare.passes import Comparison
from fp8convert.compare.side_files import changes_beside_weights
from fp8convert.compare.static_scales import check_static_scales
from fp8convert.compare.structure import load_errors
from fp8convert.compare.tallies import Tally
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Progress, counted, percent, some
from fp8convert.model.names import experts_module, in_order, is_weight_matrix, module_of
from fp8convert.storage.migrations import read_manifest
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import parse_limits


def changes_from(
    source: Checkpoint, model: Checkpoint, differences: Sequence[Difference]
) -> Iterator[str]:
    """Warn of what a short text may not show, such as another tokenizer or a sliding window."""
    changes, _ = changes_beside_weights(source, model, source)
    for change in changes:
        if change.effect is not Effect.REMARK:
            yield f"{change.text(*SOURCE_LABELS)} The figures may not show that."
    if missing := [str(found.tensor) for found in differences if found.kind == "only_in_a"]:
        yield f"Only the source has {some(missing)}. The figures may not show that."


def forgotten_adapter(source: Checkpoint, model: Checkpoint) -> Iterator[str]:
    """Against the base alone, the figures would be of the adapter and not of the rounding."""
    if not (adapter := unmatched_adapter(source, model)):
        return
    text = f"{model.name} has the adapter {adapter} merged in"
    if read_manifest(model.files)["source"].get("name") == source.name:
        raise Fp8ConvertError(f"{text}, and {source.name} does not. Add --lora with it.")
    yield f"{text}. Unless {source.name} has it too, add --lora."


def faults_for_loaders(model: Checkpoint, files: JoinedFiles) -> Iterator[str]:
    """Our own reader tolerates these."""
    if errors := load_errors(model):
        yield f"Loaders would not get these weights. {errors[0].text}"
    findings = check_static_scales(model, files)
    yield from [found.text for found in findings if found.severity == "error"][:1]


def check_weights(
    pairing: Pairing, read: Collection[str], kind: str, files: JoinedFiles, report: Progress
) -> tuple[list[str], list[str]]:
    """Return the failures and what is unchecked, after a run that has `read` these tensors.

    Weights that never ran are compared with the source's, which finds damage but not their cost.
    So are all routed experts, as some see few tokens or none. There the others show the cost.
    And so are towers, since a decoder guesses much of an answer without them. So is all of a
    model that is no decoder: a label or an order can survive the loss of a whole layer.
    """
    model, failures, unchecked = pairing.b, [], []
    # A sparse attention's indexer runs, but in a short window it picks every token.
    ran = {_unit(name) for name in read if ".indexer." not in name}
    if idle := {_unit(name) for name in model.schemes} - ran:
        unchecked.append(
            f"the cost of weights that the inputs do not exercise: {some(in_order(idle))}"
        )
    pairs = [
        pair
        for pair in pairing.pairs
        if kind != "decoder" or _may_not_have_run(pair.b.tensor.name, model, ran)
    ]
    tallies = Comparison(pairing, files, parse_limits(None, None), report).run(pairs)
    far = [(pair, tally) for pair, tally in zip(pairs, tallies, strict=True) if _is_far(tally)]
    weights = [(pair, tally) for pair, tally in far if _is_weight(pair, model)]
    if weights and len(weights) < len(far):
        # Smoothing and rotation change the norms too, and leave the model's function as it was.
        unchecked.append(
            f"weights that the inputs may not have run, such as {weights[0][0].name}, since this "
            "model is no plain rounding of the source"
        )
    elif weights:
        (pair, tally), others = weights[0], len(weights) - 1
        more = f", like {counted(others, 'other weight')}" if others else ""
        failures.append(
            f"{pair.name} is {percent(tally.relative_error)} off the source's{more}, and the "
            "figures may not show that. `fp8convert verify --source` says more."
        )
    elif count := sum(bool(pair.b.scheme) for pair in pairs):
        report.note(
            f"The figures may not show damage to {counted(count, 'quantized weight')}, so each was "
            "compared with the source's. All are close to it."
        )
    return failures, unchecked


def _unit(name: str) -> str:
    return experts_module(name) or module_of(name)


def _may_not_have_run(name: str, model: Checkpoint, ran: Collection[str]) -> bool:
    return bool(experts_module(name)) or model.rules.in_tower(name) or _unit(name) not in ran


def _is_weight(pair: Pair, model: Checkpoint) -> bool:
    """The decoder's small tensors, such as norms, always run, and the figures judge them."""
    name, _, shape, *_ = pair.b.tensor
    apart = model.rules.in_tower(name) or model.rules.architecture.is_mtp(name)
    return bool(apart or pair.b.scheme or experts_module(name) or is_weight_matrix(name, shape))


def _is_far(tally: Tally) -> bool:
    """Judge a weight as a whole, since a tool that calibrates need not round to the nearest."""
    return tally.verdict == "different" and not tally.relative_error <= tally.most_error
