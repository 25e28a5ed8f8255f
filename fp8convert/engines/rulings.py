"""What the engines' verdicts mean for a checkpoint. `convert` and `verify` share these rulings."""

from fp8convert.engines.engines import ENGINES, Engine
from fp8convert.engines.limits import Cause
from fp8convert.engines.support import EngineSupport
from fp8convert.formats import FORMATS
from fp8convert.storage.listing import Listing

_MAIN = ENGINES["vllm"], ENGINES["sglang"]


def recorded_engine(listing: Listing) -> Engine | None:
    """Return the engine that a checkpoint's manifest says it was made for."""
    return ENGINES.get(str((listing.recorded or {}).get("engine")))


def misreaders(support: EngineSupport) -> list[Engine]:
    """Return the engines that are known to load wrong values and raise nothing."""
    return [engine for engine in ENGINES.values() if support.loads(engine).silent]


def failing(support: EngineSupport, made_for: Engine | None) -> list[Engine]:
    """Return the engines for which the checkpoint fails: its own, or else both of the main two."""
    if made_for:
        loads = support.loads(made_for)
        return [made_for] if loads.verdict == "no" or loads.silent else []
    return list(_MAIN) if all(support.loads(engine).verdict == "no" for engine in _MAIN) else []


def mend(support: EngineSupport, engine: Engine) -> str | None:
    """Return the command that makes the checkpoint into one that the engine loads right."""
    causes = {obstacle.cause for obstacle in support.obstacles(engine)}
    if causes & {Cause.SHAPE, Cause.SKIP_LIST, Cause.MATCHING}:  # the user's choices decide those
        return None
    if flags := flags_for(support, engine):
        return f"fp8convert convert MODEL DST --requantize {flags}"
    return "fp8convert dequantize MODEL DST" if support.runs(engine).version else None


def flags_for(support: EngineSupport, engine: Engine) -> str | None:
    """Return the flags of the nearest output that the engine was seen to load right, if any."""
    current, scheme = support.variant.setup, support.model.scheme
    if not (run := support.runs(engine).nearest_right(current)):
        return None
    flags = [f"--engine {engine.name}"]
    if run.label != current.label:
        flags.append(f"--scheme {run.label}")
    if run.format != current.format:
        flags.append(f"--format {run.format}")
    has_e8m0 = scheme.scale_dtype == "F8_E8M0" and not scheme.fixed_scales
    if has_e8m0 and not FORMATS[run.format].e8m0_scales:
        flags.append("--scale-dtype fp32")
    return " ".join(flags)
