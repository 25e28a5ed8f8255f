"""`diff`: how two checkpoints differ, and which recipe makes an FP8 one from its source."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.comparing.configs import config_differences, untrue_config
from fp8convert.comparing.explanation import Operand, explanation_of
from fp8convert.comparing.pairs import Difference, Pair, pair_up, sampled
from fp8convert.comparing.results import DiffResult, Explanation, fails_at, summary_of, verdict_of
from fp8convert.comparing.search import search
from fp8convert.comparing.strips import Comparison
from fp8convert.comparing.tallies import LEVELS, TensorDiff
from fp8convert.comparing.walk import files_of, size_of, walk
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.inventory import Inventory
from fp8convert.paths import PathLike
from fp8convert.quant.blocks import TENSOR
from fp8convert.quant.naming import recipe_named
from fp8convert.reports import check_writable, write_reports
from fp8convert.run.budget import Limits, parse_limits
from fp8convert.steps.locate import locate
from fp8convert.steps.options import as_patterns, read_rules
from fp8convert.steps.progress import Progress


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
    report = Progress(progress)
    limits, own_rules = parse_limits(threads, max_memory), read_rules(rules)
    if level not in (*LEVELS[:-1], "structure"):
        raise Fp8ConvertError(
            f"There is no --level '{level}'. Give bytes, values, close or structure."
        )
    if sample is not None and sample < 1:
        raise Fp8ConvertError(f"--sample is {sample}. Give the number of tensors, 1 or more.")
    if recipe:
        recipe_named(recipe)
    reports = {"junit": junit, "markdown": markdown, "html": html}
    check_writable(reports)

    files = JoinedFiles()

    def operand(key: str, place: PathLike) -> Operand:
        model = Inventory(files.add(locate(place, download)), own_rules)
        return Operand(key, os.fspath(place), model)

    first, second = operand("a", a), operand("b", b)
    base = operand("source", source) if source else None
    fp8 = [side for side in (first, second) if side.model.quantized]
    if base and (len(fp8) < 2 or base.model.quantized):
        raise Fp8ConvertError(
            "--source is the bf16 model behind two FP8 checkpoints. With one, give the bf16 model "
            "as the other side."
        )
    if recipe and not base and len(fp8) != 1:
        raise Fp8ConvertError(
            "--recipe needs a bf16 model and an FP8 one. Give those, or add --source."
        )

    run = _Run(files, as_patterns(only), sample, seed, recipe, limits, report)
    pairs, structure = pair_up(first.model, second.model, run.only)
    if len(fp8) == 1:
        bf16 = second if fp8[0] is first else first
        tensors, size, explanation = run.explain(bf16, fp8[0])
        explanations = [explanation]
        structure += untrue_config(fp8[0], bf16.model, explanation.recipes)
    else:
        tensors, size = run.compare(Comparison(first.model, second.model), run.choose(pairs))
        explanations = [run.explain(base, side)[2] for side in fp8] if base else []
        structure += sorted(config_differences(first.model, second.model), key=lambda one: one.text)
    unmet = (one for one in explanations if recipe and not one.recipes)
    structure += (Difference(kind="recipe", tensor=None, text=one.text) for one in unmet)

    found: list[Difference | TensorDiff] = [*structure, *tensors]
    verdict = max(map(verdict_of, found), key=LEVELS.index) if tensors else "different"
    scope = ", in the tensors that --only selects" if run.only else ""
    scope += f", by a sample of {len(tensors):,} of {len(pairs):,} tensors" if sample else ""
    result = DiffResult(
        ok=bool(tensors) and not any(fails_at(level, item) for item in found),
        level=level,
        verdict=verdict,
        summary=summary_of(verdict, tensors, structure, scope, explained=len(fp8) == 1),
        a=first.label,
        b=second.label,
        sampled=bool(sample),
        tensors_compared=len(tensors),
        bytes_compared=size,
        seconds=report.seconds,
        structure=tuple(structure),
        explanations=tuple(explanations),
        tensors=tuple(sorted(tensors, key=_badness)),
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

    def choose(self, pairs: list[Pair], whole: bool = False) -> list[Pair]:
        return sampled(pairs, self.sample, self.seed, whole) if self.sample else pairs

    def compare(
        self, comparison: Comparison, pairs: Sequence[Pair]
    ) -> tuple[list[TensorDiff], int]:
        self.files.prepare(files_of(pairs), progress=self.report.on_terminal)
        with self.report.counting("comparing", size := size_of(pairs)) as advance:
            tallies = walk(comparison, pairs, self.files, self.limits, advance)
        return [tally.summary(pair) for pair, tally in zip(pairs, tallies, strict=True)], size

    def explain(self, base: Operand, fp8: Operand) -> tuple[list[TensorDiff], int, Explanation]:
        pairs = pair_up(base.model, fp8.model, self.only)[0]
        pairs = self.choose(pairs, whole=fp8.model.block == TENSOR)
        found = search(self.files, pairs, fp8.model, self.recipe)
        tensors, size = self.compare(Comparison(base.model, fp8.model, found), pairs)
        if found and found.fitting:
            # The strips judged by the sample's best recipe, which another may have outlived.
            tensors = [
                t.reproduced() if pair.b.scales else t
                for t, pair in zip(tensors, pairs, strict=True)
            ]
        partial = bool(self.sample or self.only)
        return tensors, size, explanation_of(found, pairs, base, fp8, self.recipe, partial)


def _badness(tensor: TensorDiff) -> tuple[int, float, str]:
    error = math.inf if tensor.relative_error is None else tensor.relative_error
    return -LEVELS.index(tensor.verdict), -error, tensor.name
