"""Run a comparison: read each pair of weights, and tally how they differ."""

import math
from collections.abc import Sequence
from itertools import chain

from fp8convert.compare.pairs import Pair
from fp8convert.compare.strips import CompareStrip, Comparison
from fp8convert.compare.tallies import Tally
from fp8convert.messages import Advance, Progress
from fp8convert.quant.devices import Device
from fp8convert.storage.sources import JoinedFiles
from fp8convert.stream.buffers import Limits
from fp8convert.stream.executor import Machine, Requirements, Task, open_machine


def compare_pairs(
    comparison: Comparison,
    pairs: Sequence[Pair],
    files: JoinedFiles,
    limits: Limits,
    report: Progress,
) -> list[Tally]:
    """Return a tally for each pair."""
    groups = comparison.search.groups if comparison.search else {}
    members = (weight for pair in pairs for weight, _ in groups.get(pair.b.name, ()))
    weights = chain(members, *(pair.weights for pair in pairs))
    sources = list({part.file for weight in weights for part in weight.parts})
    files.prepare(sources, progress=report.on_terminal)
    size = sum(map(size_of, pairs))
    needs = Requirements((), map(comparison.tiling, pairs), sources, 3 * size)
    with (
        report.counting("checking" if comparison.scan else "comparing", size) as advance,
        open_machine(files, needs, Device("cpu"), limits) as machine,
    ):
        tallies = _tallies(comparison, pairs, machine, advance)
    files.check_unchanged(sources)
    return tallies


def size_of(pair: Pair) -> int:
    size = pair.b.values.size
    return size if pair.rows is None else len(pair.rows) * size // max(pair.length, 1)


def _tallies(
    comparison: Comparison, pairs: Sequence[Pair], machine: Machine, advance: Advance
) -> list[Tally]:
    strips = (strip for pair in pairs for strip in comparison.strips(pair, machine.budget))
    machine.executor(advance).run([Task(strips)])
    tallies = [comparison.tallies[pair.b.name] for pair in pairs]

    # The relative error of a weight that differs in places needs the norm of its equal tiles.
    rest = Comparison(comparison.a, comparison.b, comparison.from_source, skip_equal=False)
    again = [(pair, tally) for pair, tally in zip(pairs, tallies, strict=True) if tally.error]
    strips = (CompareStrip(rest, pair, tile) for pair, tally in again for tile in tally.unmeasured)
    machine.executor(_unseen).run([Task(strips)])
    for pair, tally in again:
        if math.isfinite(norm := rest.tallies[pair.b.name].norm):
            tally.norm += norm
    return tallies


def _unseen(size: int) -> None:
    """Stands for the progress, when bytes are read a second time."""
