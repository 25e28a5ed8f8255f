"""The conversions that `recommend` weighs: each is planned once, and held against an engine."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, cast

from fp8convert.arguments import PathLike
from fp8convert.commands.command_lines import (
    as_flags,
    as_place,
    command_line,
    output_folder,
    serving,
)
from fp8convert.commands.options import Options
from fp8convert.commands.prepare import open_source, prepare
from fp8convert.commands.request import parse_request
from fp8convert.engines.engines import Engine
from fp8convert.engines.evidence import FamilyRuns, LoadVerdict
from fp8convert.engines.fitting import Fit, Footprint
from fp8convert.engines.limits import heads_obstacle
from fp8convert.engines.served import Deployment, ServedModel
from fp8convert.engines.support import EngineSupport, serve_flags, why_unmodelled
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Note, listed
from fp8convert.planning.planner import Conversion
from fp8convert.planning.source import check_source
from fp8convert.quant.schemes import Scheme
from fp8convert.storage.listing import SHARD

Said = Mapping[str, Any]  # options of `convert`


@dataclass(frozen=True, eq=False)
class Trial:
    model: Checkpoint
    support: EngineSupport | None
    weight_bytes: int
    options: Said | None = None  # None for the source as it is
    notes: tuple[Note, ...] = ()

    @classmethod
    def of(cls, conversion: Conversion, options: Said) -> "Trial":
        assert conversion.output
        plan = conversion.plan
        return cls(conversion.output, conversion.support, plan.weight_bytes, options, plan.notes)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint(self.model)

    @cached_property
    def name(self) -> str:
        def kinds(schemes: Iterable[Scheme]) -> str:
            names = (scheme.name.upper() if scheme.element.packed else "FP8" for scheme in schemes)
            return listed(sorted(set(names)))

        if not self.model.quantized:
            largest = max(self.model.tensors.values(), key=lambda tensor: tensor.size)
            return {"F32": "fp32", "F16": "fp16"}.get(largest.dtype, "bf16")
        if self.options is None:
            return "as it is"
        dense, routed = map(kinds, self.model.linear_schemes)
        if routed in ("", dense):
            return dense
        return f"{dense}+{routed} experts" if dense else f"{routed} experts"

    def loads(self, engine: Engine, gpus: int, on: Deployment | None) -> LoadVerdict:
        """Whether the engine loads it, splits it over that many GPUs, and has a kernel for them."""
        if not self.support:
            blocked = heads_obstacle(self.model.rules.architecture, gpus)
            loads = self._loads_unjudged(engine)
        elif (loads := self.support.loads(engine)).verdict == "no":
            return loads
        else:
            blocked = self.support.split_obstacle(engine, gpus)
        if reason := blocked.text if blocked else on and ServedModel(self.model, on).refusal:
            return LoadVerdict("no", "source", reason)
        return loads

    def _loads_unjudged(self, engine: Engine) -> LoadVerdict:
        if self.model.quantized:
            cause = why_unmodelled(self.model) or "it has no config that we read"
            return LoadVerdict("untested", "none", f"how it is read is not known, since {cause}")
        # A family has runs only if the engine loaded its tiny model in bf16.
        if FamilyRuns(engine, self.model.rules.architecture.model_type).runs:
            return LoadVerdict("yes", "ran")
        return LoadVerdict("untested", "none", "no model of this family has been run")


def is_usable(loads: LoadVerdict) -> bool:
    """Untested will do, unless the engine failed on a checkpoint much like this one."""
    return loads.verdict != "no" and not (loads.suspect or loads.silent)


class Trials:
    """Plans conversions of one source, whose headers it reads once."""

    def __init__(self, src: PathLike, given: Said, engine: Engine, is_named: bool) -> None:
        """`given` are the user's options, which each conversion repeats."""
        self.src, self.given, self.engine, self._is_named = src, dict(given), engine, is_named
        self._opened = open_source(src, cast(Options, given), parse_request(given))
        self.source = self._opened.inputs.source
        if self.source.unmerged.quantized:
            self.given["requantize"] = True
        self._plan = cache(self._planned)

    def check_source(self) -> None:
        """Raise what `convert` would under any scheme."""
        check_source(self.source, parse_request(self.given), "requantize" in self.given)

    @cached_property
    def as_it_is(self) -> Trial:
        model = self.source.unmerged
        size = sum(model.files.sizes[name] for name in model.listing.shards)
        return Trial(model, EngineSupport.of(model), size)

    def plan(self, options: Said) -> Trial | Fp8ConvertError:
        return self._plan(tuple(options.items()))

    def _planned(self, items: tuple[tuple[str, Any], ...]) -> Trial | Fp8ConvertError:
        options = self.given | dict(items)
        try:
            conversion, _ = prepare(self.src, cast(Options, options), opened=self._opened)
        except Fp8ConvertError as error:
            return error
        return Trial.of(conversion, options)

    def for_engine(self, variants: Iterable[Said]) -> Iterator[Said]:
        """Unless the user named the engine, an output that no engine misreads comes first."""
        for options in variants:
            if not self._is_named:
                yield options
            yield {**options, "engine": self.engine.name}

    def best(
        self, trials: Iterable[Trial | Fp8ConvertError], gpus: int, on: Deployment | None
    ) -> Trial | Fp8ConvertError:
        """Return the first that loads; or else the first that may, or that has a plan at all."""
        ranked: list[tuple[int, Trial | Fp8ConvertError]] = []
        for trial in trials:
            if isinstance(trial, Fp8ConvertError):
                ranked.append((2, trial))
            elif (loads := trial.loads(self.engine, gpus, on)).verdict == "yes":
                return trial
            else:
                ranked.append((0 if is_usable(loads) else 1, trial))
        return min(ranked, key=lambda pair: pair[0])[1]

    def flags(self, trial: Trial) -> tuple[str, ...] | None:
        return None if trial.options is None else as_flags(trial.options)

    def commands(
        self, trial: Trial, gpus: int, fit: Fit | None, ending: str
    ) -> tuple[str | None, str | None]:
        """Return the commands that convert it, into a folder with this ending, and serve it."""
        source, origin = as_place(self.src), self.source.listing.origin
        if trial.options is not None:
            folder = as_place(output_folder(self.src, ending))
            convert = command_line("convert", source, folder, **trial.options)
            return convert, self._serve(trial, [folder], gpus, fit)
        if not self.is_servable:
            return None, None
        is_pinned = origin.revision and "@" in source
        model = [origin.name, "--revision", str(origin.revision)] if is_pinned else [source]
        return None, self._serve(trial, model, gpus, fit)

    @property
    def is_servable(self) -> bool:
        """Whether an engine would read from `src` the model that we read."""
        source, changing = self.source, {"lora", "config_from", "leave_out"}
        if source.quantized:
            changing |= {"keep", "quantize", "rules"}
        if self.given.keys() & changing or source.renamed or source.files.only_shard:
            return False
        return all(map(SHARD.fullmatch, source.listing.shards))

    def _serve(self, trial: Trial, model: list[str], gpus: int, fit: Fit | None) -> str | None:
        if not (engine := self.engine).serve:
            return None
        words = [serving(engine.serve, *model), serve_flags(trial.model, engine)]
        if gpus > 1:
            words.append(f"{engine.tp_flag} {gpus}")
        if fit and fit.shorter_context:
            words.append(f"{engine.length_flag} {fit.shorter_context}")
        return " ".join(filter(None, words))
