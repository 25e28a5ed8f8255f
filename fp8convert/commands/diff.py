"""`diff`: how two checkpoints differ, and which recipes make a quantized one from its source."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import with_adapter
from fp8convert.commands.diff_sides import read_sides
from fp8convert.commands.options import as_patterns, one_of, parse_share, read_rules
from fp8convert.compare.calibration_bound import NOT_CHECKED
from fp8convert.compare.calibration_marks import BY_MANIFEST, who_says_calibrated
from fp8convert.compare.checks import Finding, check_structure, unknown_in_config
from fp8convert.compare.configs import Change, Effect
from fp8convert.compare.explanations import Input, explanation_of
from fp8convert.compare.pairs import Difference, Pair, Pairing, pair_up, sampled, uncompared_scales
from fp8convert.compare.passes import Comparison
from fp8convert.compare.recipe_search import Search
from fp8convert.compare.report_files import check_writable, write_reports
from fp8convert.compare.results import DiffResult, Explanation, fails_at, summary_of, worst_verdict
from fp8convert.compare.side_files import changes_beside_weights
from fp8convert.compare.static_scales import check_static_scales
from fp8convert.compare.structure import config_differences, config_errors, in_side, load_faults
from fp8convert.compare.tallies import LEVELS, Tally, TensorDiff
from fp8convert.compare.value_checks import check_scales
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import read_checkpoints
from fp8convert.messages import Progress, percent, some
from fp8convert.quant.recipes import check_recipe_is_used, recipe_named
from fp8convert.storage.account import open_stops
from fp8convert.storage.documents import Document
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import parse_limits

_MOST_TUNING = 0.5  # the most that a fine-tune moves a weight; unrelated weights are 140% apart
_SAMPLED_WEIGHTS = 1 << 22  # the most that a sample reads from one tensor
_WHOLE_BLOCKS = 768  # rows, a multiple of every usual block's


def diff(
    a: PathLike,
    b: PathLike,
    *,
    level: str | None = None,
    calibrated: bool = False,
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
        level: What passes: `bytes`, `values`, `close`, or `structure` for a fine-tune. By default
            `bytes`, or `calibrated` if a side is.
        calibrated: Another tool calibrated a side's weights, and its files do not say so.
        max_error: Fail if a tensor's relative error is above this, such as `0.05` or `"5%"`.
        strict: Fail on a warning too, and if anything was not compared.
        source: The model behind two quantized ones, to find the recipe of each.
        lora, config_from: As in `convert`, for `source` or else the side that is the source.
        recipe: The one recipe that must reproduce the quantized side.
        only: Globs for the tensors to compare.
        sample: Compare only this many tensors, and of a large one only a part.
        seed: Chooses the sample.
        junit, markdown, html: Files to write reports to. Markdown is added to its file.

    The other options are those of `convert`.
    """
    report = Progress(progress)
    limits, own_rules = parse_limits(threads, max_memory), read_rules(rules)
    if level is not None:
        one_of("--level", str(level), (*LEVELS[:-1], "structure"))
    if sample is not None and sample < 1:
        raise Fp8ConvertError(f"--sample is {sample}. Give the number of tensors, 1 or more.")
    limit = parse_share("--max-error", max_error)
    if recipe:
        recipe_named(recipe)
    reports = {"junit": junit, "markdown": markdown, "html": html}
    check_writable(reports, (a, b, source, rules, lora, config_from))

    files, places = JoinedFiles(), {"a": a, "b": b} | ({"source": source} if source else {})
    listings, trained = read_sides(places, download, config_from, own_rules)
    listings[trained] = with_adapter(listings[trained], lora, download, own_rules)
    models = read_checkpoints(list(map(files.add, listings.values())), own_rules)
    inputs = {
        key: Input(key, os.fspath(places[key]), model, [])
        for key, model in zip(listings, models, strict=True)
    }
    for flag, place in ("--lora", lora), ("--config-from", config_from):
        if place:
            inputs[trained].flags.extend([flag, os.fspath(place)])

    first, second, base, only = inputs["a"], inputs["b"], inputs.get("source"), as_patterns(only)
    if base and not (first.model.quantized and second.model.quantized):
        raise Fp8ConvertError(
            "--source is the model behind two quantized checkpoints. With one, give its source as "
            "the other side."
        )
    # These come first, while memory holds no more than the headers.
    scales = [check_static_scales(m, files, only) if m.quantized else [] for m in models[:2]]
    comparison = partial(Comparison, files=files, limits=limits, report=report)
    calibrated = calibrated or level == "calibrated"
    run = _Diff(
        first, second, base, comparison, level, calibrated, limit, only, sample, seed, recipe
    )
    run.compare_weights(merged=inputs[trained] if lora is not None else None)
    run.check_loading(scales)
    result = run.result(run.compare_side_files(), strict, report)
    write_reports(result, reports)
    return result


@dataclass
class _Diff:
    """One run's inputs and options, and what its steps have found so far."""

    first: Input
    second: Input
    base: Input | None  # --source
    comparison: Callable[[Pairing], Comparison]
    level: str | None  # until the sides are paired, if it was not given
    calibrated: bool  # as the user says
    max_error: float | None
    only: Sequence[str]
    sample: int | None
    seed: int
    recipe: str | None

    source: Input | None = None  # the side that the other was converted from
    scope: str = ""  # says in the summary which tensors were compared
    size: int = 0  # their bytes
    hint: str | None = None  # that a side may be calibrated, though nothing says so
    tensors: list[TensorDiff] = field(default_factory=list)
    structure: list[Difference] = field(default_factory=list)
    anomalies: dict[Difference, str] = field(default_factory=dict)  # with each one's severity
    explanations: list[Explanation] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)

    def compare_weights(self, merged: Input | None) -> None:
        """`merged` is the input that --lora was merged into."""
        first, second = self.first, self.second
        self.source, pairing = self._pair_sides(merged)
        self.level = self.level or ("calibrated" if pairing.calibrated else "bytes")
        if self.recipe and not (self.base or self.source):
            raise Fp8ConvertError(
                "--recipe needs a quantized model and its source. Give those, or add --source."
            )
        pairs = self._choose(pairing)
        self.size = sum(pair.size for pair in pairs)
        self.structure += pairing.differences
        if self.only:
            self.scope += ", in the tensors that --only selects"
            self.unchecked.append("the tensors that --only does not select")
        if self.sample:
            self.scope += f", by a sample of {len(pairs):,} of {len(pairing.pairs):,} tensors"
        if pairs != pairing.pairs:
            self.unchecked.append("the weights outside the sample")
        if self.source:
            self._compare_with_source(
                pairing, self.source, second if self.source is first else first
            )
        else:
            tallies = self.comparison(pairing).run(pairs)
            self.tensors = self._summarize(pairs, tallies, first, second)
            if self.level != "structure" and not self.base:
                self.hint = self.comparison(pairing).calibration_hint(pairs, tallies)
            self.structure += config_differences(first.model, second.model)
        if self.base:
            self._trace(self.base, first)
            self._trace(self.base, second)
        for explanation in self.explanations:
            if self.recipe and not explanation.recipes:
                self.structure.append(Difference(kind="recipe", text=explanation.text))

    def _pair_sides(self, merged: Input | None) -> tuple[Input | None, Pairing]:
        """Return the side that the other was converted from, if any, and their pairing.

        A quantized model is a source only if the other's manifest says that it was requantized, and
        a sample confirms it. Two outputs of the same command are compared as peers.
        """
        first, second = self.first, self.second

        def paired(source: Input | None) -> Pairing:
            model = source and source.model
            return pair_up(first.model, second.model, self.only, model, calibrated=self.calibrated)

        if bool(first.model.quantized) != bool(second.model.quantized):
            origin = second if first.model.quantized else first
            return origin, paired(origin)
        if self.base or not first.model.quantized:
            return None, paired(None)
        if merged:  # the adapter left some codes alone
            return merged, paired(merged)
        for base, other in (first, second), (second, first):
            recorded = other.model.listing.recorded or {}
            if recorded.get("requantize") and recorded != base.model.listing.recorded:
                pairing = paired(base)
                if who_says_calibrated(other.model) == BY_MANIFEST:  # so no recipe can confirm it
                    if "requantize" not in (base.model.listing.recorded or {}):
                        return base, pairing
                    continue
                fits = Search(self.comparison(pairing)).sample(pairing.all_pairs)
                if fits and all(fit.recipes for fit in fits):
                    return base, pairing
        return None, paired(None)

    def _choose(self, pairing: Pairing) -> list[Pair]:
        if not self.sample:
            return pairing.pairs
        picked = sampled(pairing.pairs, self.sample, self.seed)
        return [pair.band(self.seed, _SAMPLED_WEIGHTS, _WHOLE_BLOCKS) for pair in picked]

    def _compare_with_source(self, pairing: Pairing, source: Input, side: Input) -> None:
        self.tensors = self._explain(pairing, source, side)
        self.structure += config_errors(side, source.model, self.explanations[-1].recipes)
        if source.model.quantized and self.level == "values":  # it asks whether nothing was lost
            for at, tensor in enumerate(self.tensors):
                if tensor.relative_error and tensor.verdict in ("bytes", "values"):
                    self.tensors[at] = replace(tensor, verdict="close")
        if uncompared_scales(source.model, side.model) & side.model.tensors.keys():
            self.unchecked.append(
                f"the static scales of {side.letter}, which are not compared with a source's"
            )

    def _explain(self, pairing: Pairing, source: Input, side: Input) -> list[TensorDiff]:
        """Add the side's explanation, and return how it differs from what its recipes give."""
        model, pairs = side.model, self._choose(pairing)
        if self.recipe:
            check_recipe_is_used(self.recipe, dict.fromkeys(s.name for s in model.all_schemes))
        search = Search(self.comparison(pairing), self.recipe)
        tallies, fits = search.run(pairs)
        unpaired = any(pair.b.scheme and not pair.a for pair in pairing.all_pairs)
        in_part = bool(self.scope or model.faults or unpaired)
        clause = None
        if said := who_says_calibrated(model, self.calibrated, source.model):
            clause = f"it is calibrated, as {said} says"
        elif hint := self.comparison(pairing).calibration_hint(pairs, tallies):
            self.hint, clause = hint, "it is calibrated, or from a slightly different model"
        self.explanations.append(explanation_of(search, fits, source, side, in_part, clause))
        return self._summarize(pairs, tallies, source, side)

    def _summarize(
        self, pairs: Sequence[Pair], tallies: Sequence[Tally], a: Input, b: Input
    ) -> list[TensorDiff]:
        for place, side in ("a", a), ("b", b):
            for found in check_scales(pairs, tallies, place):
                self.anomalies[in_side(side, "magnitude", found)] = found.severity
        tensors = list(map(Tally.summary, tallies, pairs))
        is_loose = self.level != "structure" and any(t.verdict == "calibrated" for t in tensors)
        if is_loose and NOT_CHECKED not in self.unchecked:
            self.unchecked.append(NOT_CHECKED)
        return tensors

    def _trace(self, base: Input, side: Input) -> None:
        """Explain a side by --source, and report the first sign that it was not made from that."""
        labels = "the source", side.letter
        pairing = pair_up(base.model, side.model, self.only, base.model, labels, self.calibrated)
        tensors = self._explain(pairing, base, side)
        findings = check_structure(pairing.differences, side.model)
        signs = [found.text for found in findings if found.severity == "error"]
        # Another tool's arithmetic may be unknown, while ours must be reproduced.
        recorded = side.model.listing.recorded
        allowed: Sequence[str] = LEVELS[:-1]
        if recorded and "requantize" not in recorded:
            allowed = ("bytes", "values", "calibrated") if pairing.calibrated else ("bytes",)
        signs += (f"{t.name} differs." for t in tensors if t.verdict not in allowed)
        changes, _ = changes_beside_weights(
            base.model, side.model, base.model, large=not self.scope
        )
        signs += (change.text(*labels) for change in changes if change.effect >= Effect.PART)
        if signs:
            text = f"{side.letter} was not made from --source: {signs[0]}"
            self.structure.append(Difference(kind="source", text=text))

    def check_loading(self, scale_findings: Sequence[Sequence[Finding]]) -> None:
        """Find what would keep either side from loading or running."""
        sides = self.first, self.second
        failures, self.warnings = load_faults(sides, self.source, self.structure, bool(self.only))
        self.structure += failures
        for side, findings in zip(sides, scale_findings, strict=True):
            self.unchecked += unknown_in_config(side.model, f" of {side.letter}")
            # No model runs with a bad static scale, so it fails even if both sides have it.
            errors = (f for f in findings if f.severity == "error" and side is not self.source)
            self.structure += (in_side(side, "static_scale", error) for error in errors)
        for side in filter(None, (*sides, self.base)):
            listing = side.model.listing
            self.warnings += (p.describe() for p in open_stops(listing.account, listing.leave_out))
        for anomaly, severity in self.anomalies.items():
            if severity == "error":
                self.structure.append(anomaly)
            else:
                self.warnings.append(anomaly.text)

    def compare_side_files(self) -> set[Effect]:
        """Compare those and the configs. List the changes first, and return their effects."""
        models = self.first.model, self.second.model, self.source and self.source.model
        changes, self.unchecked[:0] = changes_beside_weights(*models, large=not self.scope)
        # A fine-tune may have other settings, so at `structure` they are only warnings.
        least = Effect.SHAPE if self.level == "structure" else Effect.PART
        self.structure[:0] = (_difference(change) for change in changes if change.effect >= least)
        self.warnings[:0] = (change.text() for change in changes if change.effect < least)
        return {change.effect for change in changes}

    def result(self, effects: set[Effect], strict: bool, report: Progress) -> DiffResult:
        tensors, structure, level, limit = self.tensors, self.structure, self.level, self.max_error
        assert level
        source = self.source and self.source.model
        summary = summary_of(tensors, structure, effects, self.scope, level, source)
        if limit is None:
            self.warnings += _far_apart(tensors) if level == "structure" else ()
        elif over := sum(fails_at("structure", tensor, limit) for tensor in tensors):
            summary += (
                f" {over:,} of {len(tensors):,} tensors are above --max-error {percent(limit)}."
            )
        found: list[Difference | TensorDiff] = [*structure, *tensors]
        failed = not tensors or any(fails_at(level, item, limit) for item in found)
        if failed and self.hint:
            summary += f" {self.hint} If a method such as GPTQ made them, add --calibrated."
        is_other_model = max(effects, default=Effect.REMARK) >= Effect.PART
        return DiffResult(
            ok=not (failed or (strict and (self.warnings or self.unchecked))),
            level=level,
            verdict="different" if is_other_model else worst_verdict(tensors, structure),
            summary=summary,
            a=self.first.label,
            b=self.second.label,
            sampled=bool(self.sample),
            tensors_compared=len(tensors),
            bytes_compared=self.size,
            seconds=report.seconds,
            structure=tuple(structure),
            explanations=tuple(self.explanations),
            tensors=tuple(sorted(tensors, key=_badness)),
            max_error=limit,
            strict=strict,
            warnings=tuple(self.warnings),
            unchecked=tuple(self.unchecked),
        )


def _difference(change: Change) -> Difference:
    kind = {Effect.SHAPE: "architecture", Effect.PART: "side_file"}.get(change.effect, "setting")
    return Difference(kind=kind, text=change.text())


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
