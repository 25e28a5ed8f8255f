"""What real engines did with a tiny model of each family. `make sweep` writes evidence.json."""

import json
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from fp8convert.engines.engines import BF16, DENSE, EXPERTS, Engine, SchemeUse
from fp8convert.engines.targets import HEAD
from fp8convert.engines.variants import Setup, Variant
from fp8convert.formats.fp8 import FP8
from fp8convert.messages import some
from fp8convert.model.names import in_order
from fp8convert.quant.schemes import SCHEMES
from fp8convert.storage.documents import Document

FILE = Path(__file__).with_name("evidence.json")
DEQUANTIZING = "-cpu"  # follows the engine's name in runs that dequantize on load


class Fault(NamedTuple):
    text: str
    silent: bool = False  # the engine raised nothing
    part: Literal["experts", "cache"] | None = None  # where it lies, if in one of these


class Run(NamedTuple):
    setup: Setup
    fault: Fault | None
    cpu_fault: Fault | None  # when the engine dequantizes on load

    @property
    def faults(self) -> list[Fault]:
        return [fault for fault in (self.fault, self.cpu_fault) if fault]

    @property
    def silent_fault(self) -> Fault | None:
        return next((fault for fault in self.faults if fault.silent), None)

    @property
    def speaks_for_dense(self) -> bool:
        """A run that failed in quantized experts says nothing of a model that has none."""
        return self.setup.experts == BF16 or all(fault.part != EXPERTS for fault in self.faults)


class LoadVerdict(NamedTuple):
    verdict: Literal["yes", "partly", "no", "untested"]
    evidence: Literal["ran", "source", "none"]
    reason: str | None = None
    suspect: bool = False  # untested, but it misread a checkpoint much like this one
    silent: bool = False  # it loads wrong values, and raises nothing
    of_cache: bool = False  # the fault is in the scales of the KV cache


@cache
def stored() -> Document:
    return dict(json.loads(FILE.read_bytes()))


@cache
def setup_named(name: str) -> Setup:
    setup = Setup(**stored()["setups"][name])
    uses = tuple(SchemeUse(*use) for use in setup.uses)
    return setup._replace(uses=uses, kept_for=tuple(setup.kept_for))


@dataclass(frozen=True)
class FamilyRuns:
    """One engine's runs of one family."""

    engine: Engine
    family: str | None

    @property
    def version(self) -> str | None:
        version: str | None = stored()["engines"].get(self.engine.name)
        return version

    @property
    def _entry(self) -> Document:
        entry: Document = stored()["families"].get(self.family, {})
        return entry

    @cached_property
    def runs(self) -> dict[Setup, Run]:
        results = self._entry.get(self.engine.name)
        on_cpu = self._entry.get(self.engine.name + DEQUANTIZING, {})
        runs = {}
        for name, result in results.items() if isinstance(results, dict) else ():
            fault = None if result is True else Fault(**result)
            cpu_fault = Fault(**on_cpu[name]) if name in on_cpu else None
            runs[setup_named(name)] = Run(setup_named(name), fault, cpu_fault)
        return runs

    def nearest_right(self, setup: Setup) -> Setup | None:
        """Return the most similar run that passed; on the CPU path too, if `setup` loads."""
        partly = setup.base in self.runs and not self.runs[setup.base].fault
        runs = (run for run in self.runs.values() if not (run.fault or run.silent_fault))
        right = (run.setup for run in runs if not (partly and run.cpu_fault))

        def distance(other: Setup) -> tuple[bool, ...]:
            return other.label != setup.label, other.experts == BF16, other.format != setup.format

        return min(
            (other for other in right if _can_replace(other, setup)), key=distance, default=None
        )

    def of(self, variant: Variant) -> LoadVerdict:
        setup = variant.setup
        if self.version is None:
            return self._by_source(setup)
        if not self.runs:
            if self.engine.name in self._entry:
                return _untested("it did not load our tiny model of this family even in bf16")
            return _untested("no model of this family has been run")
        if variant.model_class not in (None, ran := self._entry["class"]):
            return _untested(f"the config names {variant.model_class}, and the runs had {ran}")
        if run := self._nearest(setup):
            return self._by_run(run, variant)
        if setup.kv_cache and (fault := self._with_cache(variant)):
            return fault
        found = self._by_format(variant) or self._by_uses(variant)
        return found or _untested(f"no run of this family was in {setup.base}")

    def _by_source(self, setup: Setup) -> LoadVerdict:
        if setup.kv_cache and not self.engine.static_kv:
            return _untested("its source was not read for the scales of a KV cache")
        if self.family in self.engine.families_by_source.split():
            return LoadVerdict("yes", "source")
        return _untested("it has not been run, and its source was not read for this family")

    def _with_layers_kept(self, format: str) -> Run | None:
        return self.runs.get(Setup(format, layers_kept=True))

    def _has_kept_layers(self, format: str) -> bool:
        """The mix with bf16 experts has a whole layer in bf16."""
        right = (s for s, run in self.runs.items() if s.format == format and not run.fault)
        return any(setup.layers_kept or BF16 in setup.schemes(EXPERTS) for setup in right)

    def _by_format(self, variant: Variant) -> LoadVerdict | None:
        """Return a misreading that comes from the format's names, and so holds in any scheme."""
        with_kept = self._with_layers_kept(format := variant.setup.format)
        keeps_some = variant.kept & (set(self._entry["quantized"]) - variant.kept_for_engines)
        if keeps_some - {EXPERTS} and with_kept and with_kept.fault and with_kept.fault.silent:
            return _misses_kept_layers(with_kept.fault)
        faults = [
            run.fault
            for run in self.runs.values()
            if run.setup.format == format and not run.setup.layers_kept
            if EXPERTS in variant.quantized or run.speaks_for_dense
        ]
        silent = [fault for fault in faults if fault and fault.silent]
        if silent and all(faults):
            return _refusal(silent[0], "source", "in the other schemes, ")
        return None

    def _with_cache(self, variant: Variant) -> LoadVerdict | None:
        """An engine reads the weights and the cache's scales apart, so a fault of either holds."""
        weights = self.of(replace(variant, setup=variant.setup._replace(kv_cache=None)))
        if weights.verdict == "no" or weights.silent:
            return weights
        faults = (run.fault for run in self.runs.values() if run.fault)
        return next((_refusal(fault, "ran") for fault in faults if fault.part == "cache"), None)

    def _by_uses(self, variant: Variant) -> LoadVerdict | None:
        """An engine loads each group of a config on its own, so a checkpoint with several loads
        if each of them did in some run, and if the engine found the modules of a mix.
        """
        setup = variant.setup
        if setup.is_uniform:
            return None
        runs = [run for run in self.runs.values() if _differs_in_uses(run.setup, setup)]
        loaded = {use for run in runs if not run.faults for use in run.setup.uses}
        failed = [run for run in runs if run.faults and _bears_on(run, setup, loaded)]
        mixes = [run for run in runs if run.setup.is_mix and not run.faults]
        worst = max(failed, key=lambda run: (bool(run.silent_fault), bool(run.fault)), default=None)
        if worst and (worst.fault or not loaded.issuperset(setup.uses)):
            fault = worst.silent_fault or worst.faults[0]
            reason = f"in {worst.setup.base}, {fault.text}"
            return LoadVerdict("untested", "none", reason, suspect=True, silent=fault.silent)
        if not ((worst or mixes) and loaded.issuperset(setup.uses)):
            return None
        return self._by_run(worst or mixes[0], variant, "source")

    def _nearest(self, setup: Setup) -> Run | None:
        if run := self.runs.get(setup) or self.runs.get(setup.base):
            return run
        if setup.base == Setup(setup.format, (SchemeUse(DENSE, "block"),), BF16):
            return self._with_layers_kept(setup.format)  # the experts were kept by --keep
        # A dense model, where the tiny one has experts.
        runs = (run for run in self.runs.values() if run.setup.label == setup.label)
        alike = (run for run in runs if run.setup.without_experts == setup.base)
        return next((run for run in alike if run.speaks_for_dense), None)

    def _by_run(
        self, run: Run, variant: Variant, evidence: Literal["ran", "source"] = "ran"
    ) -> LoadVerdict:
        setup, with_kept = variant.setup, self._with_layers_kept(variant.setup.format)
        kept_fault = with_kept.fault if with_kept else None
        quantized, kept = self._kinds_in(run, variant)
        if run.fault:
            fault = self._main_fault(run, run.fault)
            if quantized <= variant.quantized or (kept_fault and run is not with_kept):
                return _refusal(fault, "ran")
            reason = f"with other layers of this family in FP8, {fault.text}"
            return LoadVerdict("untested", "none", reason, suspect=True)
        if new := (variant.quantized - quantized) | (variant.kept - quantized - kept):
            return _untested(f"no run of this family had {some(in_order(new))} as they are here")
        if variant.kept & quantized and (kept_fault or not self._has_kept_layers(setup.format)):
            return _misses_kept_layers(kept_fault)
        if run.cpu_fault:
            return LoadVerdict(
                "partly", evidence, _on_cpu(run.cpu_fault), silent=run.cpu_fault.silent
            )
        # A block's size and the scales' dtype are read by code that families share.
        return LoadVerdict("yes", evidence if setup in (setup.base, run.setup) else "source")

    def _kinds_in(self, run: Run, variant: Variant) -> tuple[set[str], set[str]]:
        """Return the kinds of matrices that a run had quantized, and those that it kept."""
        quantized = set(self._entry["quantized"]) - variant.kept_for_engines
        kept = set(self._entry["kept"])
        if run.setup.experts == BF16 or not variant.setup.experts:
            quantized.discard(EXPERTS)
        if run.setup.uses and not run.setup.schemes(DENSE):
            return {EXPERTS}, kept | quantized
        return quantized, kept

    def _main_fault(self, run: Run, fault: Fault) -> Fault:
        """A silent fault on one of transformers' two paths outweighs an error on the other."""
        if run.cpu_fault and run.cpu_fault.silent and not fault.silent:
            return run.cpu_fault._replace(text=_on_cpu(run.cpu_fault))
        if self.engine.name == "transformers" and run.setup.format == FP8 and not run.cpu_fault:
            return fault._replace(text=f"on a GPU, {fault.text}")
        return fault


def _can_replace(other: Setup, setup: Setup) -> bool:
    """Return whether other flags could turn `setup` into `other`, which serves the same purpose."""
    if other.layers_kept or other.base == setup.base or other.schemes(HEAD) != setup.schemes(HEAD):
        return False
    if (bool(other.kv_cache), other.static_fp8) != (bool(setup.kv_cache), setup.static_fp8):
        return False
    if other.label != setup.label:
        return other.label == "channel" and setup.is_uniform and setup.label in SCHEMES
    # Within one format, flags change only the layout of experts and the names of scales.
    has_other_forms = setup.experts or (not other.experts and (setup.inverse or setup.kv_cache))
    return other.format != setup.format or bool(has_other_forms)


def _differs_in_uses(other: Setup, setup: Setup) -> bool:
    """Return whether a run is like `setup` in all but the schemes."""
    layouts = {other.experts, setup.experts} - {None, BF16}
    rest = other.base._replace(uses=setup.uses, experts=setup.experts)
    return rest == setup.base and len(layouts) < 2 and not other.barred


def _bears_on(run: Run, setup: Setup, loaded: set[SchemeUse]) -> bool:
    """Return whether `setup` has all that may have failed a run. `loaded` passed in other runs."""
    suspects = set(run.setup.uses) - loaded
    if not suspects:
        return run.setup.is_mix
    if fault := run.silent_fault:  # wrong values show where they are
        suspects = {use for use in suspects if (use.place == EXPERTS) == (fault.part == EXPERTS)}
    return bool(suspects) and suspects <= set(setup.uses)


def _on_cpu(fault: Fault) -> str:
    return f"when it dequantizes on load, as on a CPU, {fault.text}"


def _refusal(fault: Fault, evidence: Literal["ran", "source"], when: str = "") -> LoadVerdict:
    of_cache = fault.part == "cache"
    return LoadVerdict("no", evidence, when + fault.text, silent=fault.silent, of_cache=of_cache)


def _misses_kept_layers(fault: Fault | None) -> LoadVerdict:
    """An engine that misread that run does not find the family's modules in the skip list."""
    if not fault:
        return _untested("with nearly all layers kept, it has not been run")
    reason = f"with nearly all layers kept, {fault.text}"
    return LoadVerdict("untested", "none", reason, suspect=True, silent=fault.silent)


def _untested(reason: str) -> LoadVerdict:
    return LoadVerdict("untested", "none", reason)
