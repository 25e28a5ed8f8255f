"""`diff`: how two checkpoints differ, and which recipe makes an FP8 one from its source."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import with_adapter
from fp8convert.commands.diff_sides import as_source_of, read_sides
from fp8convert.commands.options import as_patterns, one_of, parse_share, read_rules
from fp8convert.compare.anomalies import Anomaly, anomalies_in, scale_faults
from fp8convert.compare.checks import check_structure
from fp8convert.compare.configs import Change, Effect
from fp8convert.compare.explanations import Input, explanation_of
from fp8convert.compare.pairs import Difference, Pair, pair_up, sampled
from fp8convert.compare.passes import compare_pairs, size_of
from fp8convert.compare.recipe_search import search
from fp8convert.compare.report_files import check_writable, write_reports
from fp8convert.compare.results import DiffResult, Explanation, fails_at, summary_of, verdict_of
from fp8convert.compare.rounded import RoundingFiles, as_converted
from fp8convert.compare.side_files import changes_beside_weights
from fp8convert.compare.strips import Comparison
from fp8convert.compare.structure import config_differences, config_errors, faults_of, scale_errors
from fp8convert.compare.tallies import LEVELS, Tally, TensorDiff
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import read_checkpoints
from fp8convert.messages import Progress, percent, some
from fp8convert.quant.recipes import check_recipe_is_used, recipe_named
from fp8convert.quant.schemes import TENSOR
from fp8convert.storage.account import open_stops
from fp8convert.storage.documents import Document
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import Limits, parse_limits

_MOST_TUNING = 0.5  # the most that a fine-tune moves a weight; unrelated weights are 140% apart


def diff(
    a: PathLike,
    b: PathLike,
    *,
    level: str = "bytes",
    max_error: float | str | None = None,
    strict: bool = False,
    source: PathLike | None = None,
    lora: PathLike | None = None,
    config_from: PathLike | None = None,
    recipe: str | None = None,
    only: str | Iterable[str] = (),
    sample: int | None = None,
    seed: int = 0,
    rules: PathLike | Document | None = None,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
    html: PathLike | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    download: bool = False,
    progress: bool = False,
) -> DiffResult:
    """Compare two checkpoints. If one is the source of the other, find the recipe.

    Args:
        a, b: Each a folder, a .safetensors file, or a Hub id with an optional `@revision`.
        level: What passes: `bytes`, `values`, `close`, or `structure` for a fine-tune.
        max_error: Fail if a tensor's relative error is above this, such as `0.05` or `"5%"`.
        strict: Fail on a warning too, and if anything was not compared.
        source: The model behind two FP8 ones, to find the recipe of each.
        lora, config_from: As in `convert`, for `source` or else the side that is the source.
        recipe: The one recipe that must reproduce the FP8 side.
        only: Globs for the tensors to compare.
        sample: Compare only this many tensors, and of a large one only a part.
        seed: Chooses the sample.
        junit, markdown, html: Files to write reports to. Markdown is added to its file.

    The other options are those of `convert`.
    """
    report = Progress(progress)
    limits, own_rules = parse_limits(threads, max_memory), read_rules(rules)
    one_of("--level", str(level), (*LEVELS[:-1], "structure"))
    if sample is not None and sample < 1:
        raise Fp8ConvertError(f"--sample is {sample}. Give the number of tensors, 1 or more.")
    limit = parse_share("--max-error", max_error)
    if recipe:
        recipe_named(recipe)
    reports = {"junit": junit, "markdown": markdown, "html": html}
    check_writable(reports, (a, b, source, rules, lora, config_from))

    files, places = RoundingFiles(), {"a": a, "b": b} | ({"source": source} if source else {})
    listings, trained = read_sides(places, download, config_from)
    flags = [("--lora", lora), ("--config-from", config_from)]
    as_trained = tuple(word for flag, one in flags if one for word in (flag, os.fspath(one)))
    listings[trained] = with_adapter(listings[trained], lora, download, own_rules)
    only, joined = as_patterns(only), list(map(files.add, listings.values()))
    models = read_checkpoints(joined, own_rules)
    first, second, *bases = (
        Input(key, os.fspath(place), model, as_trained if key == trained else ())
        for (key, place), model in zip(places.items(), models, strict=True)
    )
    base = bases[0] if bases else None
    fp8 = [side for side in (first, second) if side.model.quantized]
    if base and len(fp8) < 2:
        raise Fp8ConvertError(
            "--source is the model behind two FP8 checkpoints. With one, give its source as the "
            "other side."
        )
    run = _Run(files, only, sample, seed, recipe, limits, report)
    origin = None if base else run.source_among(first, second)
    if lora is not None and len(fp8) == 2 and not base:  # the adapter left some codes alone
        origin = first if trained == "a" else second
    if recipe and not (base or origin):
        raise Fp8ConvertError(
            "--recipe needs an FP8 model and its source. Give those, or add --source."
        )
    if origin is first:
        first = origin = as_source_of(first, second)
    elif origin:
        second = origin = as_source_of(second, first)
    pairs, structure = pair_up(first.model, second.model, run.only, origin and origin.model)
    if origin:
        converted = second if origin is first else first
        tensors, size, explanation = run.explain(origin, converted)
        explanations = [explanation]
        if origin.model.quantized and level == "values":  # it asks whether nothing was lost
            tensors = [t.rounded() if t.relative_error else t for t in tensors]
        structure += config_errors(converted, origin.model, explanation.recipes)
    else:
        comparison = Comparison(first.model, second.model)
        tensors, size = run.compare(comparison, run.choose(pairs), "AB")
        explanations = []
        structure += sorted(config_differences(first.model, second.model), key=lambda one: one.text)
    for side in fp8 if base else ():
        explanation, mismatch = run.trace(as_source_of(bases[0], side), side)
        explanations.append(explanation)
        if mismatch:
            text = f"{side.key.upper()} was not made from --source: {mismatch}"
            structure.append(Difference(kind="source", tensor=None, text=text))
    unmet = (one for one in explanations if recipe and not one.recipes)
    structure += (Difference(kind="recipe", tensor=None, text=one.text) for one in unmet)

    failures, load_warnings, load_unchecked = faults_of(
        (first, second), origin and origin.model, structure, selective=bool(run.only)
    )
    structure += failures
    for side in first, second:
        if side.model.quantized and side is not origin:
            structure += scale_errors(side, files, run.only)
    errors = (one for one in run.anomalies if one.error)
    structure += (Difference(kind="magnitude", tensor=one.name, text=one.text) for one in errors)

    changes, unchecked = changes_beside_weights(
        first.model, second.model, origin and origin.model, large=not run.partial
    )
    # A fine-tune may have other settings, so at `structure` they are only warnings.
    least = Effect.SHAPE if level == "structure" else Effect.PART
    structure[:0] = (_difference(change) for change in changes if change.effect >= least)
    warnings = [change.text() for change in changes if change.effect < least] + load_warnings
    for listing in listings.values():
        warnings += (part.describe() for part in open_stops(listing.account, listing.leave_out))
    warnings += (anomaly.text for anomaly in run.anomalies if not anomaly.error)
    if level == "structure" and limit is None:
        warnings += _far_apart(tensors)
    scope = ", in the tensors that --only selects" if run.only else ""
    scope += f", by a sample of {len(tensors):,} of {len(pairs):,} tensors" if sample else ""
    unchecked += ["the tensors that --only does not select"] * bool(run.only)
    unchecked += ["the weights outside the sample"] * bool(sample and run.choose(pairs) != pairs)
    unchecked += load_unchecked

    found: list[Difference | TensorDiff] = [*structure, *tensors]
    verdict = max(map(verdict_of, found), key=LEVELS.index) if tensors else "different"
    if any(change.effect >= Effect.PART for change in changes):
        verdict = "different"
    summary = summary_of(tensors, structure, changes, scope, level, origin and origin.model)
    if limit is not None and (over := sum(fails_at("structure", t, limit) for t in tensors)):
        summary += f" {over:,} of {len(tensors):,} tensors are above --max-error {percent(limit)}."
    failed = not tensors or any(fails_at(level, item, limit) for item in found)
    result = DiffResult(
        ok=not (failed or (strict and (warnings or unchecked))),
        level=level,
        verdict=verdict,
        summary=summary,
        a=first.label,
        b=second.label,
        sampled=bool(sample),
        tensors_compared=len(tensors),
        bytes_compared=size,
        seconds=report.seconds,
        structure=tuple(structure),
        explanations=tuple(explanations),
        tensors=tuple(sorted(tensors, key=_badness)),
        max_error=limit,
        strict=strict,
        warnings=tuple(warnings),
        unchecked=tuple(unchecked),
    )
    write_reports(result, reports)
    return result


@dataclass(frozen=True)
class _Run:
    files: JoinedFiles
    only: Sequence[str]
    sample: int | None
    seed: int
    recipe: str | None
    limits: Limits
    report: Progress
    anomalies: dict[Anomaly, None] = field(default_factory=dict)  # an ordered set

    @property
    def partial(self) -> bool:
        return bool(self.sample or self.only)

    def source_among(self, first: Input, second: Input) -> Input | None:
        """Return the one that the other was converted from, if any.

        An FP8 model is a source only if the other's manifest says that it was requantized, and a
        sample confirms it. Two outputs of the same command are compared as peers.
        """
        for base, other in (first, second), (second, first):
            if other.model.quantized and not base.model.quantized:
                return base
        for base, other in (first, second), (second, first):
            recorded = other.model.listing.recorded or {}
            if recorded.get("requantize") and recorded != base.model.listing.recorded:
                source = as_converted(base.model, other.model)
                pairs = pair_up(source, other.model, source=source)[0]
                found = search(self.files, pairs, source, other.model)
                if found and found.names:
                    return base
        return None

    def choose(self, pairs: list[Pair], whole: bool = False) -> list[Pair]:
        return sampled(pairs, self.sample, self.seed, whole) if self.sample else pairs

    def compare(
        self, comparison: Comparison, pairs: Sequence[Pair], letters: Sequence[str]
    ) -> tuple[list[TensorDiff], int]:
        """Return each pair's diff and the bytes compared. `letters` name the sides in messages."""
        tallies = compare_pairs(comparison, pairs, self.files, self.limits, self.report)
        for side, letter in zip("ab", letters, strict=True):
            found = list(anomalies_in(pairs, tallies, side))
            if side == "b" or not comparison.from_source:  # requantizing mends a source's
                found += scale_faults(pairs, tallies, side)
            for anomaly in found:
                self.anomalies[anomaly._replace(text=f"In {letter}, {anomaly.text}")] = None
        return list(map(Tally.summary, tallies, pairs)), sum(map(size_of, pairs))

    def explain(self, base: Input, fp8: Input) -> tuple[list[TensorDiff], int, Explanation]:
        pairs, differences = pair_up(base.model, fp8.model, self.only, base.model)
        unpaired = {one.tensor for one in differences} & fp8.model.schemes.keys()
        unpaired -= {pair.b.name for pair in pairs}
        if self.recipe:
            check_recipe_is_used(self.recipe, dict.fromkeys(s.name for s in fp8.model.all_schemes))
        pairs = self.choose(pairs, whole=fp8.model.scheme.block == TENSOR)
        found = search(self.files, pairs, base.model, fp8.model, self.recipe)
        comparison = Comparison(base.model, fp8.model, True, found)
        tensors, size = self.compare(comparison, pairs, (base.key.upper(), fp8.key.upper()))
        if found and found.names:
            # The strips used the sample's best recipe, but the one that fits may be another.
            tensors = [
                t if t.verdict == "bytes" or t.codes_differing is None else t.reproduced()
                for t in tensors
            ]
        partial = self.partial or bool(unpaired or fp8.model.faults)
        return tensors, size, explanation_of(found, pairs, base, fp8, self.recipe, partial)

    def trace(self, base: Input, fp8: Input) -> tuple[Explanation, str | None]:
        """Explain a side by --source, and give the first sign that it was not made from that."""
        tensors, _, explanation = self.explain(base, fp8)
        labels = "the source", fp8.key.upper()
        differences = pair_up(base.model, fp8.model, self.only, base.model, labels)[1]
        signs = [
            one.text for one in check_structure(differences, fp8.model) if one.severity == "error"
        ]
        # Another tool's arithmetic may be unknown, while ours must be reproduced.
        recorded = fp8.model.listing.recorded
        allowed = LEVELS[:1] if recorded and "requantize" not in recorded else LEVELS[:-1]
        signs += (f"{t.name} differs." for t in tensors if t.verdict not in allowed)
        changes = changes_beside_weights(base.model, fp8.model, base.model, large=not self.partial)[
            0
        ]
        signs += (change.text(*labels) for change in changes if change.effect >= Effect.PART)
        return explanation, next(iter(signs), None)


def _difference(change: Change) -> Difference:
    kind = {Effect.SHAPE: "architecture", Effect.PART: "side_file"}.get(change.effect, "setting")
    return Difference(kind=kind, tensor=None, text=change.text())


def _far_apart(tensors: Sequence[TensorDiff]) -> list[str]:
    far = [
        tensor.name
        for tensor in tensors
        if tensor.name.endswith(".weight") and (tensor.relative_error or 0) > _MOST_TUNING
    ]
    text = f"These differ by more than {percent(_MOST_TUNING)}, too much for a fine-tune: "
    return [f"{text}{some(far)}. --max-error makes that a failure."] if far else []


def _badness(tensor: TensorDiff) -> tuple[int, float, str]:
    error = math.inf if tensor.relative_error is None else tensor.relative_error
    return -LEVELS.index(tensor.verdict), -error, tensor.name
