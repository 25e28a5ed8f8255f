"""Hold a planned output against the engines: stop what they would misread, and warn of the rest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from fp8convert.engines.engines import BF16, ENGINES, Engine, reads
from fp8convert.engines.limits import Cause
from fp8convert.engines.rulings import failing, flags_for, misreaders
from fp8convert.engines.support import EngineSupport
from fp8convert.engines.targets import HEAD
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.messages import Note
from fp8convert.planning.planner import Conversion, Inputs, plan_conversion
from fp8convert.planning.request import Request
from fp8convert.planning.selection import share_quantized
from fp8convert.planning.settings import Settings
from fp8convert.quant.schemes import SCHEMES

_LEAST_SHARE = 0.5
_HEAD_BY_ROWS = "Give lm_head the channel scheme, by --scheme or by a group in --rules"
_REFUSES = {"no": "will not load", "partly": "does not always load", "untested": "may not load"}
_MISREADS = {"no": "will misread", "partly": "may misread", "untested": "may misread"}


def judged(conversion: Conversion, inputs: Inputs) -> Conversion:
    """Raise for a conversion that the engines rule out, or return it with notes on them."""
    support, settings = conversion.support, conversion.settings
    if not support:
        return conversion
    if not settings.is_begun:
        if settings.reader.is_default:
            _check_default(support, conversion, inputs)
        _check_implied_engine(support, settings)
        _check_named_engine(support, settings)
    return conversion.with_notes(_engine_notes(support, settings))


def _check_default(support: EngineSupport, conversion: Conversion, inputs: Inputs) -> None:
    """Raise unless this may be a default output."""
    share = share_quantized(conversion.decisions) if conversion.settings.is_fallback else 1
    if engines := misreaders(support):
        cause = f"{engines[0].name} would misread it: {support.loads(engines[0]).reason}"
    elif engines := failing(support, None):
        reason = support.loads(engines[0]).reason
        cause = f"neither vllm nor sglang would load it. For {engines[0].name}, {reason}"
    elif share <= _LEAST_SHARE:
        cause = f"the one that none misreads would quantize only {share:.0%} of the weights"
    else:
        return
    by_matching = any(_cause(support, engine) is Cause.MATCHING for engine in engines)
    steps = ["For all engines, keep both modules."] if by_matching else []
    if _has_head_in_blocks(support):
        steps.append(f"{_HEAD_BY_ROWS}.")
    for engine in (engine for engine in ENGINES.values() if support.runs(engine).runs):
        with suppress(Fp8ConvertError):
            steps.append(_advice_for(engine, conversion.settings.request, inputs))
    steps.append(f"To write it all the same, add --format {support.variant.setup.format}.")
    raise Fp8ConvertError(f"No output suits every engine: {cause}. {' '.join(steps)}")


def _advice_for(engine: Engine, request: Request, inputs: Inputs) -> str:
    """Plan the same request for one engine, so as to advise only what works. Raise if it fails."""
    trial = plan_conversion(replace(request, engine=engine), inputs)
    if trial.support:
        _check_named_engine(trial.support, trial.settings)
    share = share_quantized(trial.decisions)
    cost = f", which quantizes {share:.0%} of the weights" if share < 0.9 else ""
    return f"For {engine.name}, add --engine {engine.name}{cost}."


def _check_implied_engine(support: EngineSupport, settings: Settings) -> None:
    """Raise if only the KV cache says which engine the output is for, and another misreads it."""
    reader = settings.reader
    if reader.engine or reader.names_output or not (target := reader.target):
        return
    if engine := next(iter(misreaders(support)), None):
        raise Fp8ConvertError(
            f"{engine.name} would misread the output: {support.loads(engine).reason}. Its dynamic "
            f"KV cache is for {target.name} alone. To write it, add --engine {target.name}."
        )


def _check_named_engine(support: EngineSupport, settings: Settings) -> None:
    """Raise if the named engine cannot load the output, or misreads one that we chose for it."""
    if not (engine := settings.reader.engine) or not failing(support, engine):
        return
    loads = support.loads(engine)
    if loads.verdict != "no" and settings.insists:
        return
    step = _step_for(support, engine, settings)
    step = f"{step}, or drop" if step else "No options are known to help, so drop"
    does = "misread" if loads.silent else "not load"
    raise Fp8ConvertError(
        f"{engine.name} would {does} the output: {loads.reason}. {step} --engine."
    )


def _step_for(support: EngineSupport, engine: Engine, settings: Settings) -> str | None:
    cause = _cause(support, engine)
    if cause is Cause.FORMAT and _has_head_in_blocks(support):
        return _HEAD_BY_ROWS
    if cause is Cause.KV_CACHE:
        return "Give it other scales with --kv-cache static and --kv-text"
    if support.loads(engine).of_cache and settings.request.kv_cache:
        return "Convert it without the KV cache's options"
    if cause in (Cause.SKIP_LIST, Cause.MATCHING):
        if support.variant.setup.named_targets:
            return "--like copies the reference's targets, so use --keep in its place"
        return "Keep or quantize both modules"
    if support.loads(engine).verdict == "untested":
        return "Keep no more of the decoder's layers than the family's rules do"
    if cause is Cause.SHAPE:
        if settings.main.why:
            return "Choose a block that it takes and that fits"
        has_channel = reads(engine, COMPRESSED_TENSORS, SCHEMES["channel"])
        return "Add --scheme channel" if has_channel else None
    return _suggestion(support, engine, settings) or (cause and "Change that choice")


def _engine_notes(support: EngineSupport, settings: Settings) -> Iterator[Note]:
    for engine in ENGINES.values():
        loads, cause = support.loads(engine), _cause(support, engine)
        by_list = cause in (Cause.SKIP_LIST, Cause.MATCHING)
        # Shapes have their own warning, and the rarer engines refuse much that we write.
        by_shape = cause is Cause.SHAPE or (loads.verdict == "partly" and support.ragged)
        wrong = loads.verdict in ("no", "partly") or loads.suspect
        matters = by_list or (not by_shape and (engine.common or loads.silent))
        if wrong and (matters or (engine is settings.reader.target and loads.verdict == "no")):
            does = _MISREADS if loads.silent else _REFUSES
            text = f"{engine.name} {does[loads.verdict]} the output: {loads.reason}."
            by_choices = by_list or cause is Cause.SHAPE
            if not by_choices and (step := _suggestion(support, engine, settings)):
                text += f" {step}."
            yield Note(text, warning=settings.reader.engine in (None, engine))
        elif engine is settings.reader.engine and loads.verdict == "untested":
            yield Note(f"{engine.name} is untested with this output: {loads.reason}.")
    if engines := failing(support, settings.reader.engine):
        names = " and ".join(engine.name for engine in engines)
        yield Note(f"`fp8convert verify` will fail this output, because of {names}.", warning=True)


def _has_head_in_blocks(support: EngineSupport) -> bool:
    return "block" in support.variant.setup.schemes(HEAD)


def _cause(support: EngineSupport, engine: Engine) -> Cause | None:
    return next((obstacle.cause for obstacle in support.obstacles(engine)), None)


def _suggestion(support: EngineSupport, engine: Engine, settings: Settings) -> str | None:
    current = support.variant.setup
    run = support.runs(engine).nearest_right(current)
    if not run or not (flags := flags_for(support, engine)):
        return None
    if run.label != current.label == "block" and settings.main.why:
        flags += " --block auto"
    cost = ", with the experts in bf16" if run.experts == BF16 != current.experts else ""
    return f"For it{cost}, convert with {flags}"
