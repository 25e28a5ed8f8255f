"""`diff`: how two checkpoints differ, and which recipe makes an FP8 one from its source."""

import math
import os
import shlex
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.checkpoint.source import read_source
from fp8convert.commands.locate import locate
from fp8convert.commands.options import PathLike, as_patterns, read_rules
from fp8convert.commands.progress import Progress
from fp8convert.comparing.configs import config_differences, false_label
from fp8convert.comparing.pairs import Difference, Pair, pair_up, sampled
from fp8convert.comparing.results import DiffResult, Explanation, verdict_of
from fp8convert.comparing.search import names_of, search
from fp8convert.comparing.strips import Comparison
from fp8convert.comparing.tallies import LEVELS, TensorDiff
from fp8convert.comparing.walk import size_of, sources_of, walk
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.inventory import KV_TENSOR, Inventory
from fp8convert.quant.blocks import TENSOR
from fp8convert.quant.recipes import recipe_named
from fp8convert.reports import write_reports
from fp8convert.run.budget import Limits, parse_limits

_SUMMARIES = {
    "bytes": "have the same bytes",
    "values": "have the same values, in other bytes",
    "close": "are close",
    "different": "are different",
}


def diff(
    a: PathLike,
    b: PathLike,
    *,
    level: str = "bytes",
    source: PathLike | None = None,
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
    """Compare two checkpoints. If one is the bf16 source of the other, find the recipe.

    Args:
        a, b: Each a folder, a .safetensors file, or a Hub id with an optional `@revision`.
        level: What passes: `bytes`, `values`, `close`, or `structure` for a fine-tune.
        source: The bf16 model behind two FP8 ones, to find the recipe of each.
        recipe: The one recipe that must reproduce the FP8 side.
        only: Globs for the tensors to compare.
        sample: Compare only this many tensors, and of a large one only a part.
        seed: Chooses the sample.
        junit, markdown, html: Files to write reports to. Markdown is added to its file.

    The other options are those of `convert`.
    """
    start, limits, own_rules = (
        time.perf_counter(),
        parse_limits(threads, max_memory),
        read_rules(rules),
    )
    if level not in (*LEVELS[:-1], "structure"):
        raise Fp8ConvertError(
            f"There is no --level '{level}'. Give bytes, values, close or structure."
        )
    if sample is not None and sample < 1:
        raise Fp8ConvertError(f"--sample is {sample}. Give the number of tensors, 1 or more.")
    if recipe:
        recipe_named(recipe)
    reports = {"junit": junit, "markdown": markdown, "html": html}
    write_reports(None, reports)
    files = JoinedFiles(locate(a, download))
    sides = {
        "a": _Side(os.fspath(a), Inventory(read_source(files.members[0]), own_rules)),
        "b": _Side(os.fspath(b), Inventory(files.add(locate(b, download)), own_rules)),
    }
    fp8 = [name for name, side in sides.items() if side.model.quantized]
    if source and len(fp8) < 2:
        raise Fp8ConvertError(
            "--source explains two FP8 checkpoints. With one, give the bf16 model as the other "
            "side."
        )
    if recipe and not source and len(fp8) != 1:
        raise Fp8ConvertError(
            "--recipe needs a bf16 model and an FP8 one. Give those, or add --source."
        )
    run = _Run(files, as_patterns(only), sample, seed, recipe, limits, Progress(progress))

    pairs, structure = pair_up(sides["a"].model, sides["b"].model, run.only)
    structure += sorted(
        config_differences(sides["a"].model, sides["b"].model), key=lambda d: d.text
    )
    explanations = []
    if len(fp8) == 1:
        structure = [one for one in structure if not KV_TENSOR.search(one.tensor or "")]
        base = sides["b" if fp8 == ["a"] else "a"]
        tensors, size, explanation = run.explain(base, sides[fp8[0]], fp8[0])
        explanations = [explanation]
        structure += false_label(sides[fp8[0]].model, explanation.recipes[:1])
    else:
        tensors, size = run.compare(
            Comparison(sides["a"].model, sides["b"].model), run.choose(pairs)
        )
    if source:
        base = _Side(os.fspath(source), Inventory(files.add(locate(source, download)), own_rules))
        if base.model.quantized:
            raise Fp8ConvertError(f"--source {source} is FP8 itself. Give the bf16 model.")
        explanations = [run.explain(base, side, name)[2] for name, side in sides.items()]

    found: list[Difference | TensorDiff] = [*structure, *tensors]
    verdict = max(map(verdict_of, found), key=LEVELS.index) if tensors else "different"
    result = DiffResult(
        ok=False,
        level=level,
        verdict=verdict,
        summary=_summary(verdict, len(tensors), len(pairs), bool(sample), len(fp8) == 1),
        a=sides["a"].label,
        b=sides["b"].label,
        sampled=bool(sample),
        tensors_compared=len(tensors),
        bytes_compared=size,
        seconds=round(time.perf_counter() - start, 3),
        structure=tuple(structure),
        explanations=tuple(explanations),
        tensors=tuple(sorted(tensors, key=_badness)),
    )
    pinned = not (recipe and source) or all(explanation.recipes for explanation in explanations)
    result = replace(result, ok=bool(tensors) and pinned and not any(map(result.fails, found)))
    write_reports(result, reports)
    return result


@dataclass(frozen=True)
class _Side:
    label: str
    model: Inventory


@dataclass(frozen=True)
class _Run:
    files: JoinedFiles
    only: Sequence[str]
    sample: int | None
    seed: int
    recipe: str | None
    limits: Limits
    report: Progress

    def choose(self, pairs: list[Pair], whole: bool = False) -> list[Pair]:
        return sampled(pairs, self.sample, self.seed, whole) if self.sample else pairs

    def compare(
        self, comparison: Comparison, pairs: Sequence[Pair]
    ) -> tuple[list[TensorDiff], int]:
        self.files.prepare(sources_of(pairs), progress=self.report.on_terminal)
        with self.report.counting("comparing", size := size_of(pairs)) as advance:
            tallies = walk(comparison, pairs, self.files, self.limits, advance)
        return [tally.summary(pair) for pair, tally in zip(pairs, tallies, strict=True)], size

    def explain(
        self, base: _Side, fp8: _Side, side: str
    ) -> tuple[list[TensorDiff], int, Explanation]:
        pairs = self.choose(
            pair_up(base.model, fp8.model, self.only)[0], whole=fp8.model.block == TENSOR
        )
        candidates = search(self.files, pairs, fp8.model, self.recipe)
        tensors, size = self.compare(Comparison(base.model, fp8.model, candidates), pairs)
        names = names_of(candidates.fitting) if candidates else []
        if not names:
            nearest = candidates.best.name if candidates else None
            subject = (
                f"Recipe {self.recipe} does not reproduce"
                if self.recipe
                else "No recipe reproduces"
            )
            text = f"{subject} {side.upper()}." + f" The nearest is {nearest}." * bool(
                nearest and not self.recipe
            )
            if not any(pair.b.scales for pair in pairs):
                text = f"No FP8 weight of {side.upper()} was compared, so no recipe was tried."
            return (
                tensors,
                size,
                Explanation(side=side, recipes=(), nearest=nearest, command=None, text=text),
            )

        # The strips judged by the sample's best recipe, which another may have outlived.
        quantized = {pair.b.name for pair in pairs if pair.b.scales}
        exact: dict[str, Any] = {
            "codes_differing": 0.0,
            "mean_steps": 0.0,
            "max_steps": 0,
            "scale_ratio": (1.0, 1.0),
            "first_mismatch": None,
            "values_beyond": 0,
        }
        tensors = [
            replace(t, verdict="bytes", **exact) if t.name in quantized else t for t in tensors
        ]
        words = [
            "fp8convert",
            "convert",
            base.label,
            "DST",
            "--like",
            fp8.label,
            "--recipe",
            names[0],
        ]
        others = (
            f" So {'does' if len(names) == 2 else 'do'} {', '.join(names[1:])}."
            if names[1:]
            else ""
        )
        text = (
            f"Recipe {names[0]} reproduces every code and scale of "
            f"{side.upper()}{' that was compared' * bool(self.sample or self.only)}.{others}"
        )
        return (
            tensors,
            size,
            Explanation(
                side=side, recipes=tuple(names), nearest=None, command=shlex.join(words), text=text
            ),
        )


def _summary(verdict: str, compared: int, common: int, sample: bool, explained: bool) -> str:
    if not compared:
        return "A and B have no tensor in common."
    words = (
        "are a model and its exact conversion"
        if explained and verdict == "bytes"
        else _SUMMARIES[verdict]
    )
    return (
        f"A and B {words}" + f", by a sample of {compared:,} of {common:,} tensors" * sample + "."
    )


def _badness(tensor: TensorDiff) -> tuple[int, float, str]:
    error = math.inf if tensor.relative_error is None else tensor.relative_error
    return -LEVELS.index(tensor.verdict), -error, tensor.name
