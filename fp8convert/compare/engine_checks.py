"""The engine checks of `verify`, from recorded evidence and from the loader that `--load` runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fp8convert.compare.checks import Finding, finding
from fp8convert.engines.engines import ENGINES, Engine
from fp8convert.engines.limits import Cause
from fp8convert.engines.load import Answer
from fp8convert.engines.rulings import failing, mend, misreaders, recorded_engine
from fp8convert.engines.support import EngineSupport, EngineVerdict, untested_verdicts
from fp8convert.formats.checkpoint import is_of_activations
from fp8convert.model.rules import Rules
from fp8convert.storage.listing import Listing

# Checks whose errors say nothing of how other engines load the checkpoint.
_ENGINE_SPECIFIC = {"engine", "skip_list", "load", "source", "source_files"}


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    engine: str
    version: str
    ok: bool
    missing: tuple[str, ...]  # parameters that the engine builds and gets no values for
    unexpected: tuple[str, ...]  # tensors for which it has no place
    misshapen: tuple[str, ...]
    error: str | None  # if the loader raised, the three lists are incomplete


def check_engines(
    support: EngineSupport, named: Engine | None, tp: int | None, source: Listing
) -> Iterator[Finding]:
    engines = [named] if named else list(ENGINES.values())
    # A correct skip list that one engine misreads is an error only if the user names that engine.
    list_causes = {Cause.SKIP_LIST, Cause.MATCHING} if named else {Cause.SKIP_LIST}
    yield from _check_skip_list(support, engines, list_causes)
    for name in support.unlisted_towers():  # some engines never quantize a tower, or rename entries
        text = f"The skip list does not name {name}, which is not quantized."
        yield finding("skip_list", text, name, error=source.has_own_config)
    made_for = named or recorded_engine(source)
    failed = failing(support, made_for)
    for engine in dict.fromkeys([*failed, *([] if named else misreaders(support))]):
        obstacle = next(iter(support.obstacles(engine)), None)
        if not (obstacle and obstacle.cause in list_causes):  # those are reported above
            text = _fault(support, engine, is_target=engine is made_for and not named)
            yield finding("engine", text, obstacle and obstacle.tensor, error=engine in failed)
    if named and not failed and (loads := support.loads(named)).verdict != "yes":
        check = "untested" if loads.verdict == "untested" else "engine"
        state = "is untested with it" if check == "untested" else "does not always load it"
        yield finding(check, f"{named.name} {state}: {loads.reason}.", error=False)
    if tp and not failed:
        yield from _check_split(support, named, tp)


def _fault(support: EngineSupport, engine: Engine, is_target: bool) -> str:
    loads, version = support.loads(engine), support.runs(engine).version
    subject = f"It was converted for {engine.name}, which" if is_target else engine.name
    does = "misreads it" if loads.silent else "does not load it"
    if loads.verdict == "untested":
        does = "may misread it"
    where = f"in {version}, " if loads.evidence == "ran" and not support.obstacles(engine) else ""
    text = f"{subject} {does}: {where}{loads.reason}."
    return f"{text} To mend that, run `{command}`." if (command := mend(support, engine)) else text


def _check_split(support: EngineSupport, named: Engine | None, tp: int) -> Iterator[Finding]:
    """The named engine must take this size; if none is named, one of those that load it."""
    serving = [engine for engine in ENGINES.values() if engine.on_grid]
    engines = [named] if named else [e for e in serving if support.loads(e).verdict != "no"]
    obstacles = {engine.name: support.split_obstacle(engine, tp) for engine in engines}
    for reader, obstacle in obstacles.items() if all(obstacles.values()) else ():
        assert obstacle
        text = f"{reader} does not load it at --tp {tp}: {obstacle.text}."
        yield finding("engine", text, obstacle.tensor)


def _check_skip_list(
    support: EngineSupport, engines: Sequence[Engine], list_causes: set[Cause]
) -> Iterator[Finding]:
    misread = defaultdict[str | None, list[tuple[str, str]]](list)
    for engine in engines:
        for cause, text, name, _ in support.obstacles(engine):
            if cause in list_causes:
                misread[name].append((engine.name, text))
    for name, readings in misread.items():
        readers = ", ".join(reader for reader, _ in readings)
        yield finding("skip_list", f"As read by {readers}, {readings[0][1]}.", name)


def check_load(engine: str, answer: Answer, rules: Rules) -> tuple[LoadResult, list[Finding]]:
    who, found = f"{engine} {answer.version}", []
    if answer.raised:
        at = f" at {answer.raised_at}" if answer.raised_at else ""
        found.append(finding("load", f"{who} raises{at}: {answer.raised}", answer.raised_at))
    for name in answer.missing:
        text = f"{who} builds {name}, and finds all or part of it missing."
        found.append(finding("load", text, name))
    for name, how in answer.misshapen.items():
        found.append(finding("load", f"In {who}, {name} is misshapen: {how}.", name))
    # Prediction layers are loaded separately, for speculative decoding.
    unexpected = dict.fromkeys(n for n in answer.unexpected if not rules.architecture.is_mtp(n))
    for name in unexpected:
        weight, is_scale, _ = name.rpartition("_scale")
        if is_scale and weight not in unexpected and not is_of_activations(name):
            text = f"{who} has no place for {name}, so its weight is not scaled."
            found.append(finding("load", text, name))
        else:
            found.append(
                finding("load_unused", f"{who} has no place for {name}.", name, error=False)
            )
    return LoadResult(
        engine=engine,
        version=answer.version,
        ok=all(problem.severity != "error" for problem in found),
        missing=tuple(answer.missing),
        unexpected=tuple(unexpected),
        misshapen=tuple(answer.misshapen),
        error=answer.raised,
    ), found


def after_checks(
    verdicts: Sequence[EngineVerdict], errors: Sequence[Finding], load: LoadResult | None
) -> Iterator[EngineVerdict]:
    """Revise the engines' verdicts. A load that succeeds proves nothing: values may be wrong."""
    broken = any(error.check not in _ENGINE_SPECIFIC for error in errors)
    for known in verdicts:
        if load and not load.ok and known.engine == load.engine:
            reason = "its own loader did not take this checkpoint"
            (refused,) = untested_verdicts(ENGINES[load.engine], reason)
            yield replace(refused, verdict="no", evidence="ran", version=load.version)
        elif broken and known.verdict not in ("no", "untested"):
            reason = "no run had a checkpoint with these errors"
            (untested,) = untested_verdicts(ENGINES[known.engine], reason)
            yield replace(untested, tensor_parallel=known.tensor_parallel, blocked=known.blocked)
        else:
            yield known
