"""KL against size: `recommend --size` against NVFP4 with what `sensitivity` keeps in bf16, at the
same sizes and on texts that the ranking did not see.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fp8convert
from benchmarks.calibration import Terms, joined, made, measured, ratios, texts_of
from benchmarks.chart import write_curves
from benchmarks.inputs import real_model
from benchmarks.measure import FP8CONVERT, Settings
from fp8convert.evaluate import ranking

BUDGETS = (0.1, 0.05, 0.25)
TOKENS = 1536  # of each text
WAYS = {"kept": "NVFP4 and bf16", "mix": "the mix"}
ROUNDINGS = {"plain": [], "calibrated": ["--calibrate"]}


def run(settings: Settings) -> None:
    texts, source = texts_of(settings), real_model()
    write_rules(settings)
    folders = {
        (budget, rounding, way): converted(settings, budget, rounding, way)
        for rounding in ROUNDINGS
        for budget in sorted(BUDGETS)
        for way in WAYS
    }
    found = measured(source, [(folder, True) for folder in folders.values()], texts, TOKENS)
    terms = dict(zip(folders, found, strict=True))
    sizes = {key: size_of(folder) for key, folder in folders.items()}
    columns = ["`--budget`", "MB", "rounding", "KL with it", "KL of the mix", *texts, "all"]
    settings.table("mixes", columns, _rows(terms, sizes))
    curves: dict[str, list[tuple[float, float]]] = {}
    for key, of_texts in terms.items():
        point = sizes[key] / 1e6, joined(of_texts).mean().item()
        curves.setdefault(f"{WAYS[key[2]]}, {key[1]}", []).append(point)
    if settings.page:
        write_curves(settings.page.with_name("mixes.svg"), curves, "MB of weights", "KL, nats")


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def write_rules(settings: Settings) -> None:
    source, rank, known = real_model(), ranking.added_kl, {}

    def once(model: Any, windows: Any, roundings: Any, *rest: Any) -> Any:
        """The ranking does not depend on the size."""
        if len(roundings) not in known:
            known[len(roundings)] = rank(model, windows, roundings, *rest)
        return known[len(roundings)]

    with patch.object(ranking, "added_kl", once):
        for budget in BUDGETS:
            kept, mix = (settings.scratch / f"{way}-{budget}.json" for way in WAYS)
            if not mix.exists():
                fp8convert.sensitivity(source, scheme="nvfp4", budget=budget, write_rules=kept)
                size = size_of(converted(settings, budget, "plain", "kept"))
                fp8convert.recommend(source, size=size, write_rules=mix)


def converted(settings: Settings, budget: float, rounding: str, way: str) -> Path:
    name = f"{way}-{budget}"
    folder, rules = settings.scratch / f"{name}-{rounding}", settings.scratch / f"{name}.json"
    command = [*FP8CONVERT, "convert", real_model(), folder, "--rules", rules]
    return made(folder, [*command, *ROUNDINGS[rounding]])


def _rows(
    terms: dict[tuple[float, str, str], Terms], sizes: dict[tuple[float, str, str], int]
) -> Iterator[list[str]]:
    for budget, rounding in dict.fromkeys(key[:2] for key in terms):
        kept, mix = ((budget, rounding, way) for way in WAYS)
        assert sizes[mix] <= sizes[kept]
        means = (f"{joined(terms[key]).mean():.4f}" for key in (kept, mix))
        size = f"{sizes[kept] / 1e6:.1f}"
        yield [f"{budget:.0%}", size, rounding, *means, *ratios(terms[mix], terms[kept])]
