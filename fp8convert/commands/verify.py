"""`verify`: check that an FP8 checkpoint is valid, whichever tool made it."""

import os
from dataclasses import dataclass

from fp8convert.arguments import PathLike
from fp8convert.commands.adapters import with_adapter
from fp8convert.commands.options import parse_sizes, read_rules
from fp8convert.commands.sources import read_source
from fp8convert.compare import checks, engine_checks
from fp8convert.compare.checks import Finding, finding
from fp8convert.compare.engine_checks import LoadResult
from fp8convert.compare.pairs import Pair, pair_up, weights_of
from fp8convert.compare.passes import compare_pairs
from fp8convert.compare.rounded import RoundingFiles, as_converted
from fp8convert.compare.side_files import changes_beside_weights
from fp8convert.compare.static_scales import check_static_scales
from fp8convert.compare.strips import Comparison
from fp8convert.engines.engines import engine_named
from fp8convert.engines.load.client import Loader
from fp8convert.engines.support import EngineSupport, EngineVerdict, why_unmodelled
from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoints
from fp8convert.messages import Progress
from fp8convert.model.decoder import Decoder
from fp8convert.storage.account import open_stops
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import recorded_leave_out
from fp8convert.storage.sources import finished, locate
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
    """Check an FP8 checkpoint's files, shapes, scales, codes and config.

    Args:
        checkpoint: A folder, a .safetensors file, or a Hub id with an optional `@revision`.
        source: The bf16 or FP8 model that it was converted from. Every value, the config and the
            tokenizer are checked against it.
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
    checked, files = locate(checkpoint, download), RoundingFiles()
    sources = []
    if source:
        listing = read_source(source, download, config_from, recorded_leave_out(checked))
        sources.append(files.add(with_adapter(listing, lora, download, own_rules)))
    elif flag := "--lora" if lora is not None else config_from and "--config-from":
        raise Fp8ConvertError(f"{flag} applies to --source. Add that.")

    found: list[Finding] = []
    unchecked: list[str] = []
    pairs: list[Pair] = []
    engines: list[EngineVerdict] = []
    loaded, count = None, 0
    try:
        stored = files.add(finished(checked))
        *bases, model = read_checkpoints([*sources, stored], own_rules)
        found += checks.check_manifest(checked)
    except BrokenCheckpoint as error:
        found.append(finding("files", str(error)))
    else:
        base = as_converted(bases[0], model) if bases else None
        _refuse_mistakes(model, base, asks_engine=bool(engine or tp))
        decoder = Decoder(model.model_tensors(), model.listing, model.rules)
        found += [*checks.check_side_files(stored), *checks.check_headers(model, decoder)]
        unchecked += checks.unchecked(model, decoder, compared=bool(base))
        if support := EngineSupport.of(model):
            found += engine_checks.check_engines(support, named, tp, stored)
            engines = support.verdicts(named, sizes)
        if loader:
            report.say(f"asking {loader.engine}")
            answer = loader.ask(stored)
            loaded, refused = engine_checks.check_load(loader.engine, answer, model.rules)
            found += refused
        if base:
            changes, left_out = changes_beside_weights(base, model, source=base)
            labels = "the source", "the FP8 model"
            pairs, differences = pair_up(base, model, source=base, labels=labels)
            found += [*checks.check_changes(changes), *checks.check_structure(differences, model)]
            unchecked += left_out
            stops = open_stops(base.listing.account, base.listing.leave_out)
            found += (finding("source_part", part.describe(), error=False) for part in stops)
        if base or not loader:
            paired = {pair.b.name for pair in pairs}
            weights = weights_of(model, base).items()
            pairs += [Pair(None, weight) for name, weight in weights if name not in paired]
            comparison = Comparison(base, model, from_source=True, scan=True)
            tallies = compare_pairs(comparison, pairs, files, limits, report)
            found += checks.check_values(pairs, tallies)
            count = len(pairs)
            found += check_static_scales(model, files)
        else:
            found += check_static_scales(model)
            unchecked.append("the values, since --load reads them only with --source")
    errors = any(one.severity == "error" for one in found)
    return VerifyResult(
        ok=not (errors or (strict and (found or unchecked))),
        checkpoint=os.fspath(checkpoint),
        source=os.fspath(source) if source else None,
        tensors_checked=count,
        seconds=report.seconds,
        findings=tuple(sorted(found, key=lambda one: one.severity != "error")),
        engines=tuple(engine_checks.after_checks(one, found, loaded) for one in engines),
        load=loaded,
        strict=strict,
        unchecked=tuple(unchecked),
    )


def _refuse_mistakes(model: Checkpoint, base: Checkpoint | None, asks_engine: bool) -> None:
    if base and base.quantized:
        if not model.quantized:
            raise Fp8ConvertError(
                f"--source {base.name} is FP8, and {model.name} is not. Give the FP8 model first."
            )
        base.refuse_faults()
    method = model.unread_method and f"its quant_method is {model.unread_method}"
    if asks_engine and (why := why_unmodelled(model) or method):
        raise Fp8ConvertError(
            f"It is not known how engines read this config, since {why}. Drop --engine and --tp, "
            "and ask the engine itself with --load."
        )
