"""`verify`: whether an FP8 checkpoint is sound, whoever made it."""

import os
from dataclasses import dataclass

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.comparing import checks, engine_checks
from fp8convert.comparing.engine_checks import LoadResult
from fp8convert.comparing.findings import Finding, finding
from fp8convert.comparing.pairs import Pair, pair_up, weights_of
from fp8convert.comparing.strips import Comparison
from fp8convert.comparing.walk import files_of, size_of, walk
from fp8convert.engines.engines import engine_named
from fp8convert.engines.support import EngineSupport, Judge
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.formats.inventory import Inventory
from fp8convert.loading.ask import Loader
from fp8convert.paths import PathLike
from fp8convert.run.budget import parse_limits
from fp8convert.run.inspection import is_unfinished
from fp8convert.steps.locate import locate
from fp8convert.steps.options import parse_sizes, read_rules
from fp8convert.steps.progress import Progress


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    ok: bool  # no finding is an error
    checkpoint: str
    source: str | None
    tensors_checked: int
    seconds: float
    findings: tuple[Finding, ...]  # the errors first
    engines: tuple[EngineSupport, ...]
    load: LoadResult | None = None


def verify(
    checkpoint: PathLike,
    *,
    source: PathLike | None = None,
    engine: str | None = None,
    tp: int | None = None,
    load: str | None = None,
    python: PathLike | None = None,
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
        load: `transformers` or `vllm`: ask its installed loader, with the headers alone. No value
            is then read, unless there is a `source`.
        python: The Python that has that engine. By default this one.

    The other options are those of `convert`.
    """
    report, limits, sizes = Progress(progress), parse_limits(threads, max_memory), parse_sizes(tp)
    named, own_rules = engine_named(engine) if engine else None, read_rules(rules)
    loader = Loader.parse(load, python)
    checked, files = locate(checkpoint, download), JoinedFiles()
    base = Inventory(files.add(locate(source, download)), own_rules) if source else None
    if base and base.quantized:
        raise Fp8ConvertError(
            f"--source {source} is FP8 itself. Give the bf16 model, or use `diff`."
        )

    found: list[Finding] = []
    pairs: list[Pair] = []
    engines: list[EngineSupport] = []
    loaded = None
    try:
        if is_unfinished(checked.path):
            raise BrokenCheckpoint(f"{checkpoint} is an unfinished conversion.")
        stored = files.add(checked)
        model = Inventory(stored, own_rules)
        found += checks.of_manifest(checked)
    except BrokenCheckpoint as error:
        found.append(finding("files", str(error)))
    else:
        found += checks.of_headers(model)
        if model.declared and model.quantized:
            judge = Judge(model, model.declared)
            found += engine_checks.of_engines(judge, named, tp)
            engines = judge.supports(named, sizes)
        if loader:
            report.say(f"asking {loader.engine}")
            loaded, refused = engine_checks.of_load(
                loader.engine, loader.ask(stored, checked), model.rules
            )
            found += refused
        if base:
            pairs, differences = pair_up(base, model)
            found += checks.of_structure(differences, model)
        if base or not loader:
            paired = {pair.b.name for pair in pairs}
            weights = weights_of(model, base).items()
            pairs += [Pair(None, weight) for name, weight in weights if name not in paired]
            files.prepare(files_of(pairs), progress=report.on_terminal)
            with report.counting("checking", size_of(pairs)) as advance:
                tallies = walk(Comparison(base, model, scan=True), pairs, files, limits, advance)
            found += checks.of_values(pairs, tallies)
    return VerifyResult(
        ok=all(one.severity != "error" for one in found),
        checkpoint=os.fspath(checkpoint),
        source=os.fspath(source) if source else None,
        tensors_checked=len(pairs),
        seconds=report.seconds,
        findings=tuple(sorted(found, key=lambda one: one.severity != "error")),
        engines=tuple(engine_checks.after_checks(one, found, loaded) for one in engines),
        load=loaded,
    )
