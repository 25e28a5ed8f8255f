"""`verify`: whether an FP8 checkpoint is sound, whoever made it."""

import os
import time
from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.checkpoint.source import read_source
from fp8convert.commands.locate import locate
from fp8convert.commands.options import PathLike, parse_sizes, read_rules
from fp8convert.commands.progress import Progress
from fp8convert.comparing import findings
from fp8convert.comparing.findings import Finding, finding
from fp8convert.comparing.pairs import Pair, pair_up, weights_of
from fp8convert.comparing.strips import Comparison
from fp8convert.comparing.walk import size_of, sources_of, walk
from fp8convert.engines.engines import ENGINES, engine_named
from fp8convert.engines.support import EngineSupport, Judge
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.formats.inventory import Inventory
from fp8convert.run.budget import parse_limits
from fp8convert.run.destination import is_unfinished


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    ok: bool  # no finding is an error
    checkpoint: str
    source: str | None
    tensors_checked: int
    seconds: float
    findings: tuple[Finding, ...]  # the errors first
    engines: tuple[EngineSupport, ...]


def verify(
    checkpoint: PathLike,
    *,
    source: PathLike | None = None,
    engine: str | None = None,
    tp: int | None = None,
    rules: PathLike | Document | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    download: bool = False,
    progress: bool = False,
) -> VerifyResult:
    """Check an FP8 checkpoint's files, scales, codes and config.

    Args:
        checkpoint: A folder, a .safetensors file, or a Hub id with an optional `@revision`.
        source: Its bf16 model, to check every value against.
        engine: An engine that must load it.
        tp: A tensor-parallel size at which it must load.

    The other options are those of `convert`.
    """
    start, limits, report = (
        time.perf_counter(),
        parse_limits(threads, max_memory),
        Progress(progress),
    )
    named, sizes, own_rules = (
        engine_named(engine) if engine else None,
        parse_sizes(tp),
        read_rules(rules),
    )
    files = JoinedFiles(locate(checkpoint, download))
    base = Inventory(files.add(locate(source, download)), own_rules) if source else None
    if base and base.quantized:
        raise Fp8ConvertError(
            f"--source {source} is FP8 itself. Give the bf16 model, or use `diff`."
        )

    found: list[Finding] = []
    pairs: list[Pair] = []
    engines: list[EngineSupport] = []
    try:
        if is_unfinished(files.members[0].path):
            raise BrokenCheckpoint(f"{checkpoint} is an unfinished conversion.")
        model = Inventory(read_source(files.members[0]), own_rules)
        found += findings.of_manifest(files.members[0])
    except BrokenCheckpoint as error:
        found.append(finding("files", str(error)))
    else:
        found += findings.of_headers(model)
        if model.declared and model.quantized:
            judge = Judge(model, model.declared)
            found += findings.of_engines(judge, named, tp)
            engines = [
                judge.support(one, sizes) for one in ([named] if named else ENGINES.values())
            ]
        if base:
            pairs, differences = pair_up(base, model)
            found += findings.of_structure(differences, model)
        paired = {pair.b.name for pair in pairs}
        pairs += [
            Pair(None, weight)
            for name, weight in weights_of(model, base).items()
            if name not in paired
        ]
        files.prepare(sources_of(pairs), progress=report.on_terminal)
        with report.counting("checking", size_of(pairs)) as advance:
            tallies = walk(Comparison(base, model, scan=True), pairs, files, limits, advance)
        found += findings.of_values(pairs, tallies)
    return VerifyResult(
        ok=all(one.severity != "error" for one in found),
        checkpoint=os.fspath(checkpoint),
        source=os.fspath(source) if source else None,
        tensors_checked=len(pairs),
        seconds=round(time.perf_counter() - start, 3),
        findings=tuple(sorted(found, key=lambda one: one.severity != "error")),
        engines=tuple(engines),
    )
