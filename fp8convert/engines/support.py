"""Which engines load an FP8 checkpoint, and at which tensor-parallel sizes. `plan` asks this of the
checkpoint that it would write, and `verify` of one that exists.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from fp8convert.engines import barring
from fp8convert.engines.engines import ENGINES, Engine, was_read, why_unread
from fp8convert.engines.evidence import FamilyRuns, LoadVerdict
from fp8convert.engines.gpus import GPUS
from fp8convert.engines.limits import (
    NO_FP8_EXPERTS,
    Cause,
    Linear,
    Obstacle,
    format_obstacles,
    heads_obstacle,
    is_misread_on_cpu,
    shape_obstacle,
)
from fp8convert.engines.matching import Module, skips_as_fastdeploy, skips_as_unfused
from fp8convert.engines.served import Deployment, ServedModel
from fp8convert.engines.skip_list import BuiltModule, ConfigReader, built_modules
from fp8convert.engines.targets import HEAD
from fp8convert.engines.variants import Variant
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import QuantConfig
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT, SECOND_FILE
from fp8convert.model.names import experts_module, module_of, template_of
from fp8convert.model.patterns import BadRegex
from fp8convert.model.weights import Parameter
from fp8convert.quant.schemes import BLOCK_128, NVFP4, Block

USUAL_SIZES = (1, 2, 4, 8)


@dataclass(frozen=True, kw_only=True)
class EngineVerdict:
    engine: str
    loads: bool  # the verdict is yes
    reason: str | None  # why the verdict is not yes, or what the engine needs
    tensor_parallel: tuple[int, ...]  # the sizes at which the weights split into whole blocks
    blocked: dict[str, str]  # each other size that was tried, and what blocks it
    verdict: str = "untested"  # or yes, no or partly
    evidence: str = "none"  # or ran or source
    version: str | None = None  # of the engine that was run
    command: str | None = None  # the serve command, with MODEL for the checkpoint


def why_unmodelled(model: Checkpoint) -> str | None:
    """Return why we cannot tell how engines read a quantized checkpoint's config, if so."""
    if not (model.schemes and model.quant_config):
        return None
    format, (dense, routed) = model.quant_config.format, model.linear_schemes
    distinct = {scheme.plain for scheme in model.all_schemes}
    only_in_tables = distinct - {scheme.plain for scheme in (model.scheme, *dense, *routed)}
    is_mix = max(len(dense), len(routed)) > 1
    if only_in_tables or (is_mix and format not in (COMPRESSED_TENSORS, MODELOPT)):
        return "it has several schemes"
    if not any(format in engine.formats for engine in ENGINES.values()):
        return f"it is in the {format} format"
    if format == FP8 and NVFP4 in distinct:
        return "it has NVFP4 experts in the fp8 format"
    if any(scheme.slabs > 1 or scheme.shared for scheme in model.all_schemes):
        return "it has slabs or shards with scales of their own"
    return None


def contradicted_skips(model: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yield a message and a quantized module for each skip list that `EngineSupport` does not read
    and that names one. That is wrong in any engine.
    """
    if not (config := model.quant_config):
        return
    lists = {"The skip list": config} if why_unmodelled(model) else {}
    if config.format == MODELOPT and SECOND_FILE in model.files.sizes:
        second = FORMATS[MODELOPT].read(model.files.document(SECOND_FILE))
        lists |= {f"The skip list in {SECOND_FILE}": second} if second else {}
    matcher = (
        skips_as_unfused if config.format in (FP8, COMPRESSED_TENSORS) else skips_as_fastdeploy
    )
    modules = [Module(module, (module,)) for module in map(module_of, model.linears)]
    for label, listed in lists.items():
        try:
            found = next(filter(matcher(listed.skipped or ()), modules), None)
        except BadRegex as error:
            yield f"{label} has an entry that cannot be used: {error.text}.", modules[0].name
        else:
            if found:
                yield f"{label} matches {found.name}, which is quantized.", found.name


def untested_verdicts(named: Engine | None, reason: str) -> list[EngineVerdict]:
    return [
        EngineVerdict(engine=name, loads=False, reason=reason, tensor_parallel=(), blocked={})
        for name in ([named.name] if named else ENGINES)
    ]


def _with_sample_experts(model: Checkpoint) -> Checkpoint:
    """Leave out each expert's tensor that only repeats one of an earlier expert in its layer."""
    samples: dict[object, tuple[str, Parameter]] = {}
    for name, parameter in model.parameters.items():
        layer, _, rest = name.partition(".experts.")
        index, _, part = rest.partition(".")
        key: object = name
        if index.isdecimal():
            tensor, scales = parameter.tensor, parameter.scales
            stored = scales and (scales.name.rpartition(".")[2], scales.dtype, scales.shape)
            key = layer, part, tensor.dtype, tensor.shape, stored
        if key not in samples or index == "0":
            samples[key] = name, parameter
    return replace(model, parameters=dict(samples.values()))


class EngineSupport:
    """Check one checkpoint against each engine."""

    def __init__(self, model: Checkpoint, config: QuantConfig) -> None:
        self.model, self._config = _with_sample_experts(model), config
        self.runs = cache(lambda engine: FamilyRuns(engine, model.rules.architecture.model_type))
        self.obstacles, self.loads = cache(self._obstacles), cache(self._loads)

    @classmethod
    def of(cls, model: Checkpoint) -> "EngineSupport | None":
        """Return None if it is not known how engines read the config."""
        known = model.quantized and not why_unmodelled(model)
        return cls(model, model.quant_config) if known and model.quant_config else None

    @cached_property
    def variant(self) -> Variant:
        return Variant.of(self.model, self._config)

    @cached_property
    def _modules(self) -> list[BuiltModule]:
        return built_modules(self.model)

    @cached_property
    def _readers(self) -> dict[str, ConfigReader]:
        able = (engine for engine in ENGINES.values() if self._config.format in engine.formats)
        return {engine.name: ConfigReader(self.model, self._config, engine) for engine in able}

    @cached_property
    def _linears(self) -> list[Linear]:
        """One quantized weight of each kind."""
        kinds: dict[object, Linear] = {}
        for name, scheme in self.model.schemes.items():
            parameter = self.model.parameters[name]
            kind = template_of((parameter.scales or parameter.tensor).name), scheme, parameter.shape
            kinds.setdefault(kind, Linear(name, *parameter.shape, bool(experts_module(name))))
        return list(kinds.values())

    def _unread_part(self, engine: Engine) -> str | None:
        """Return what the checkpoint has for which the engine's source was not read."""
        model, setup = self.model, self.variant.setup
        if not was_read(engine, setup.format, model.all_schemes, setup.static_fp8):
            if setup.static_fp8:
                return "static activations"
            return "FP4" if model.has_fp4 else f"the {setup.format} format"
        layers = [use for use in setup.uses if use.place != HEAD]
        is_run = not engine.families_by_source
        if is_run or setup.is_uniform or why_unread(engine, setup.format, layers):
            return None
        return "a quantized head" if setup.schemes(HEAD) else "several schemes"

    def _obstacles(self, engine: Engine) -> list[Obstacle]:
        """Return what stops the engine from loading it on one GPU, according to its source."""
        setup = self.variant.setup
        if setup.barred and engine.name == "transformers":
            return [Obstacle(Cause.FORMAT, barring.REASON)]
        if self._unread_part(engine):
            return []
        if text := why_unread(engine, setup.format, setup.uses):
            return [Obstacle(Cause.FORMAT, text)]
        first = next(format_obstacles(engine, self.model, self._config, self._linears), None)
        # The rules keep a family's experts in every format, though some runs load them.
        if first == NO_FP8_EXPERTS and self.runs(engine).of(self.variant).verdict == "yes":
            first = None
        if first:
            return [first]
        found = list(self._readers[engine.name].misreadings(self._modules))
        if any(s.is_block and not engine.takes(s.block) for s in self.model.all_schemes):
            return [*found, Obstacle(Cause.SHAPE, f"it takes {engine.blocks}")]
        return [*found, *filter(None, [self.split_obstacle(engine, 1)])]

    def unlisted_towers(self) -> list[str]:
        """Return the kept linear layers of towers that no engine would find in the skip list."""
        rules, readers = self.model.rules, self._readers.values()
        kept = (built.module for built in self._modules if built.schemes == {None})
        towers = (m for m in kept if rules.in_tower(m.name))
        linears = (m for m in towers if not re.search("emb|norm|conv", m.name))
        return [m.name for m in linears if not any(reader.leaves_out(m) for reader in readers)]

    def split_obstacle(self, engine: Engine, size: int) -> Obstacle | None:
        if not engine.on_grid or self._unread_part(engine):
            return None
        model, support = self.model.rules.architecture, engine.formats[self._config.format]
        if obstacle := heads_obstacle(model, size):
            return obstacle

        def at_size(linear: Linear, size: int) -> str | None:
            scheme = self.model.schemes[linear.name]
            return shape_obstacle(linear, size, scheme, model, engine, support)

        # Dense weights first: if they split, only the experts are in the way.
        for linear in sorted(self._linears, key=lambda linear: linear.routed):
            if text := at_size(linear, size):
                if linear.routed and not at_size(linear, 1):
                    text += "; expert parallelism keeps each expert whole"
                return Obstacle(Cause.SHAPE, text, linear.name)
        return None

    def verdicts(self, named: Engine | None, sizes: Sequence[int]) -> list[EngineVerdict]:
        """Return the named engine's verdict, or every engine's if none is named."""
        engines = [named] if named else ENGINES.values()
        return [self.verdict(engine, sizes) for engine in engines]

    def verdict(self, engine: Engine, sizes: Iterable[int] = USUAL_SIZES) -> EngineVerdict:
        loads, flags = self.loads(engine), serve_flags(self.model, engine)
        if loads.verdict == "no" or self._unread_part(engine):
            sizes = []
        elif not engine.on_grid:  # how transformers splits a model is not modelled
            sizes = [1]
        tried = {size: self.split_obstacle(engine, size) for size in sizes}
        can_serve = loads.verdict == "yes" and engine.serve
        return EngineVerdict(
            engine=engine.name,
            loads=loads.verdict == "yes",
            reason=loads.reason or (self._needs(engine, flags) if flags else None),
            tensor_parallel=tuple(size for size, blocked in tried.items() if not blocked),
            blocked={str(size): blocked.text for size, blocked in tried.items() if blocked},
            verdict=loads.verdict,
            evidence=loads.evidence,
            version=self.runs(engine).version if loads.evidence == "ran" else None,
            command=f"{engine.serve} {flags}".strip() if can_serve else None,
        )

    def _needs(self, engine: Engine, flags: str) -> str:
        """The flags for other blocks choose Triton, which has no FP8 before Ada."""
        on_ampere = ServedModel(self.model, Deployment(engine, GPUS["A100-80GB"]))
        is_refused = "triton" in flags and on_ampere.refusal
        return f"serve it with {flags}{', on a GPU newer than the A100' if is_refused else ''}"

    def _loads(self, engine: Engine) -> LoadVerdict:
        """Combine the family's recorded runs with checks of this model's shapes and skip list."""
        if part := self._unread_part(engine):
            return LoadVerdict("untested", "none", f"its source was not read for {part}")
        runs = self.runs(engine)
        loads, obstacles = runs.of(self.variant), self.obstacles(engine)
        if obstacles:
            cause, text, _, silent = obstacles[0]
            # An engine casts the codes of a module that it takes for bf16, if it has the family.
            silent = loads.silent or (silent and bool(runs.runs or cause is Cause.FORMAT))
            silent = silent and text != barring.REASON
            return LoadVerdict(
                "no", "ran" if loads.verdict == "no" else "source", text, silent=silent
            )
        if loads.silent or loads.verdict not in ("yes", "partly") or not runs.version:
            return loads
        return self._doubt(engine, loads) or loads

    def _doubt(self, engine: Engine, loads: LoadVerdict) -> LoadVerdict | None:
        """Return a lesser verdict if this model differs from the tiny one that loaded."""
        if name := self._readers[engine.name].first_unlisted():
            reason = f"the skip list lacks {name}, which it had in the runs of this family"
            return LoadVerdict("untested", "none", reason)
        if not engine.on_grid and self.ragged:
            evidence = loads.evidence if loads.verdict == "partly" else "source"
            silent = self._config.format == FP8 and is_misread_on_cpu(self._in_blocks)
            reason = f"on a CPU it {'misreads' if silent else 'refuses'} {self.ragged}"
            return LoadVerdict("partly", evidence, reason, silent=silent)
        return None

    @property
    def _in_blocks(self) -> list[tuple[Linear, Block]]:
        schemes = ((linear, self.model.schemes[linear.name]) for linear in self._linears)
        return [(linear, scheme.block) for linear, scheme in schemes if scheme.is_block]

    @cached_property
    def ragged(self) -> str | None:
        for (name, rows, cols, _), block in self._in_blocks:
            if rows % block.rows or cols % block.cols:
                return f"{name} [{rows}, {cols}], which is off the {block} grid"
        return None


def serve_flags(model: Checkpoint, engine: Engine) -> str:
    """Return what the engine's command needs for this model."""
    files, schemes, config = model.listing.side_files, model.schemes, model.quant_config
    others = [n for n in model.linears if schemes[n].is_block and schemes[n].block != BLOCK_128]
    shared = {scheme.plain for name, scheme in schemes.items() if ".shared_experts." in name}
    routed = {scheme.plain for scheme in model.linear_schemes[1]}
    has_other_shared = bool(shared and routed) and len(shared | routed) > 1
    needs = {
        "other_blocks": others,
        "other_expert_blocks": any(map(experts_module, others)),
        # On a GPU, SGLang loads a shared expert as one more routed one, whatever its group.
        "other_shared_experts": config and config.format == COMPRESSED_TENSORS and has_other_shared,
        "static_kv": config and config.kv_cache == "static",
        "own_tokenizer": "tokenizer.json" not in files
        and any(re.fullmatch(r"tokenization\w*\.py", name) for name in files),
    }
    return " ".join(flag for need, flag in engine.flags.items() if needs[need])
