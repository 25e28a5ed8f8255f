"""The gain of keeping what `sensitivity` picks, on a text that the ranking did not see."""

from collections.abc import Iterator

import fp8convert
from benchmarks.inputs import real_model
from benchmarks.measure import Settings
from fp8convert.evaluate.groups import KeepCandidate, best_within

BUDGETS = (0.02, 0.05, 0.1, 0.2, 0.5)
ENDS = {"the first two layers and the last": (0, 1, 29), "the first and the last two": (0, 28, 29)}


def run(settings: Settings) -> None:
    columns = ["kept in bf16", "size, MB", "KL, nats", "cut", "the ranking's estimate of the cut"]
    settings.table("sensitivity", columns, _rows(settings))


def _rows(settings: Settings) -> Iterator[list[str]]:
    model, out = real_model(), settings.scratch / "out"
    ranking = fp8convert.sensitivity(model)
    # The ranking does not depend on the budget, so it runs once.
    kl = {one.name: one.kl for one in ranking.groups}
    groups = {
        one.name: KeepCandidate(one.name, (), one.weights, 0, False) for one in ranking.groups
    }
    sets = {"nothing": []} | {f"`--budget {b:.0%}`": best_within(groups, kl, b) for b in BUDGETS}
    for title, layers in ENDS.items():
        sets[f"{title}, 10%"] = [one.name for one in ranking.groups if one.layer in layers]
    first = None
    for title, kept in sets.items():
        keep = [name.replace("qkv", "[qkv]").replace("gate_up", "{gate,up}") for name in kept]
        size = fp8convert.convert(model, out, keep=keep, overwrite=True).output_bytes
        result = fp8convert.eval(out, source=model, activations=True)
        assert result.kl is not None
        first = first or result.kl
        cuts = 1 - result.kl / first, sum(kl[name] for name in kept) / ranking.kl
        measured = f"{result.kl:.4f} ± {result.kl_error:.4f}"
        yield [title, f"{size / 1e6:.0f}", measured, *(f"{cut:.0%}" for cut in cuts)]
