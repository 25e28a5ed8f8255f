"""`verify`: check that a quantized checkpoint is valid, whichever tool made it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import unmatched_adapter, with_adapter
from fp8convert.commands.options import parse_sizes, read_rules
from fp8convert.commands.sources import read_source
from fp8convert.compare import calibration_bound, checks, engine_checks
from fp8convert.compare.checks import Finding, finding
from fp8convert.compare.engine_checks import LoadResult
from fp8convert.compare.pairs import SOURCE_LABELS, Pairing, alone, pair_up
from fp8convert.compare.passes import Comparison
from fp8convert.compare.side_files import changes_beside_weights
from fp8convert.compare.static_scales import check_static_scales
from fp8convert.compare.value_checks import check_values
from fp8convert.engines.engines import engine_named
from fp8convert.engines.load.client import Loader
from fp8convert.engines.support import EngineSupport, EngineVerdict, why_unmodelled
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoints
from fp8convert.messages import Progress
from fp8convert.model.decoder import Decoder
from fp8convert.storage.account import open_stops
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import recorded_leave_out, recorded_rules
from fp8convert.storage.sources import JoinedFiles, finished, locate
from fp8convert.stream.buffers import parse_limits


@dataclass(frozen=True, kw_only=True)
class VerifyResult:
    ok: bool  # no finding is an error; with `strict`, there is none, and nothing is unchecked
    checkpoint: str
    source: str | None
    tensors_checked: int
    seconds: float
    findings: tuple[Finding, ...]  # the errors first
    engines: tuple[EngineVerdict, ...]
    load: LoadResult | None = None
    strict: bool = False
    unchecked: tuple[str, ...] = ()  # what could not be checked, each with the reason


def verify(
    checkpoint: PathLike,
    *,
    source: PathLike | None = None,
    calibrated: bool = False,
    lora: PathLike | None = None,
    config_from: PathLike | None = None,
    engine: str | None = None,
    tp: int | None = None,
    load: str | None = None,
    python: PathLike | None = None,
    strict: bool = False,
    rules: PathLike | Document | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    download: bool = False,
    progress: bool = False,
) -> VerifyResult:
    """Check a quantized checkpoint's files, shapes, scales, codes and config.

    Args:
        checkpoint: A folder, a .safetensors file, or a Hub id with an optional `@revision`.
        source: The model that it was converted from. Every value, the config and the tokenizer
            are checked against it.
        calibrated: Another tool calibrated its weights, and its files do not say so. They are then
            held to a looser bound.
        lora, config_from: As in `convert`, for `source`.
        engine: An engine that must load it.
        tp: A tensor-parallel size at which it must load.
        load: `transformers` or `vllm`: ask its installed loader, with the headers alone. No value
            is then read, unless there is a `source`.
        python: The Python that has that engine. By default this one.
        strict: Fail on a warning too, and if anything could not be checked.

    The other options are those of `convert`.
    """
    report, limits, sizes = Progress(progress), parse_limits(threads, max_memory), parse_sizes(tp)
    named, own_rules = engine_named(engine) if engine else None, read_rules(rules)
    loader = Loader.parse(load, python)
    checked, files = locate(checkpoint, download), JoinedFiles()
    sources = []
    if source:
        left_out, source_rules = recorded_leave_out(checked), own_rules or recorded_rules(checked)
        listing = read_source(source, download, config_from, left_out, rules=source_rules)
        sources.append(files.add(with_adapter(listing, lora, download, own_rules)))
    elif lora is not None or config_from or calibrated:
        flag = "--calibrated" if calibrated else "--config-from" if lora is None else "--lora"
        raise Fp8ConvertError(f"{flag} applies to --source. Add that.")

    found, unchecked, engines = list[Finding](), list[str](), list[EngineVerdict]()
    loaded, pairs = None, []
    try:
        stored = files.add(finished(checked))
        *bases, model = read_checkpoints([*sources, stored], own_rules)
        found += checks.check_manifest(checked)
    except BrokenCheckpoint as error:
        found.append(finding("files", str(error)))
    else:
        base = bases[0] if bases else None
        _refuse_mistakes(model, base, engine, tp)
        decoder = Decoder(model.model_tensors(), model.listing, model.rules)
        found += [*checks.check_side_files(stored), *checks.check_headers(model, decoder)]
        unchecked += checks.unchecked(model, decoder, compared=bool(base))
        if support := EngineSupport.of(model):
            found += engine_checks.check_engines(support, named, tp, stored)
            engines = support.verdicts(named, sizes)
        if loader:
            report.say(f"asking {loader.engine}")
            loaded, refused = engine_checks.check_load(
                loader.engine, loader.ask(stored), model.rules
            )
            found += refused
        if base or not loader:
            pairing = (
                pair_up(base, model, (), base, SOURCE_LABELS, calibrated) if base else alone(model)
            )
            found += _against_source(pairing, unchecked)
            pairs = pairing.all_pairs
            found += _check_weights(
                Comparison(pairing, files, limits, report, scan=True), unchecked
            )
            found += check_static_scales(model, files)
            if base and (adapter := unmatched_adapter(base, model)):
                fix = f"The adapter {adapter} was merged into it, so add --lora with that."
                found = [replace(f, fix=fix) if f.check == "source" else f for f in found]
        else:
            found += check_static_scales(model)
            unchecked.append("the values, since --load reads them only with --source")
    errors = [problem for problem in found if problem.severity == "error"]
    return VerifyResult(
        ok=not (errors or (strict and (found or unchecked))),
        checkpoint=os.fspath(checkpoint),
        source=os.fspath(source) if source else None,
        tensors_checked=len(pairs),
        seconds=report.seconds,
        findings=tuple(sorted(found, key=lambda problem: problem.severity != "error")),
        engines=tuple(engine_checks.after_checks(engines, errors, loaded)),
        load=loaded,
        strict=strict,
        unchecked=tuple(unchecked),
    )


def _against_source(pairing: Pairing, unchecked: list[str]) -> Iterator[Finding]:
    """Compare all but the values with the source's. What cannot be is added to `unchecked`."""
    if not pairing.from_source:
        return
    source = pairing.a
    changes, left_out = changes_beside_weights(source, pairing.b, source)
    unchecked += left_out
    yield from checks.check_changes(changes)
    yield from checks.check_structure(pairing.differences, pairing.b)
    for part in open_stops(source.listing.account, source.listing.leave_out):
        yield finding("source_part", part.describe(), error=False)


def _check_weights(comparison: Comparison, unchecked: list[str]) -> Iterator[Finding]:
    pairs = comparison.pairing.all_pairs
    tallies = comparison.run(pairs)
    if any(tally.calibrated and tally.beyond for tally in tallies):
        unchecked.append(calibration_bound.NOT_CHECKED)
    return check_values(pairs, tallies, comparison.calibration_hint(pairs, tallies))


def _refuse_mistakes(
    model: Checkpoint, base: Checkpoint | None, engine: str | None, tp: int | None
) -> None:
    if base and base.quantized:
        if not model.quantized:
            raise Fp8ConvertError(
                f"--source {base.name} is quantized, and {model.name} is not. Swap the two."
            )
        base.refuse_faults()
    method = model.unread_method and f"its quant_method is {model.unread_method}"
    if (engine or tp) and (why := why_unmodelled(model) or method):
        raise Fp8ConvertError(
            f"It is not known how engines read this config, since {why}. Drop --engine and --tp, "
            "and ask the engine itself with --load."
        )
