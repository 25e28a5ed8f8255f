"""Write the skip list, and check whether an engine reads a checkpoint's list correctly."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from fp8convert.engines.engines import Engine
from fp8convert.engines.limits import Cause, Obstacle
from fp8convert.engines.matching import Module, Skips, exact_or_regex
from fp8convert.engines.targets import is_head
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import Group, QuantConfig, names_in
from fp8convert.formats.fp8 import FP8
from fp8convert.model.names import (
    experts_module,
    fused_module,
    in_order,
    is_weight,
    is_weight_matrix,
    module_of,
    precision_group,
    replace_parts,
)
from fp8convert.model.patterns import BadRegex, unmatched
from fp8convert.model.rules import Experts, Role, Rules
from fp8convert.quant.schemes import Scheme
from fp8convert.storage.tensors import Tensor

_DECODER = re.compile(r"^(language_model\.model\.|model\.(?=layers\.))")
_ANY_TOWER = r".*(vision|visual|image|audio|projector|connector|merger|resampler).*"
_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")
_OF_EXPERTS = re.compile("re:.*experts")
_NEVER_FP8 = re.compile("emb|norm|conv|head")


def write_skip_list(
    kept: Iterable[Tensor], quantized: Collection[str], rules: Rules, format: str
) -> tuple[str, ...]:
    """Return full, literal module names: the only form that every engine matches alike."""
    whole_names = FORMATS[format].matches_whole_names
    names = set(_kept_modules(kept, quantized, rules, whole_names))
    if not any(map(is_head, quantized)):  # a tied head has no tensor, but loaders build it
        names.add("lm_head")
    names |= {alias for name in names for alias in rules.aliases(name)}
    if whole_names:
        renames = rules.renamed_by_transformers.items()
        names |= {replace_parts(name, old, new) for name in names for old, new in renames}
        names |= _for_compressed_tensors(names, quantized, rules)
    names.update(unmatched([e for e in rules.also_skip if not e.startswith("re:")], quantized))
    return tuple(in_order(names))


def _kept_modules(
    kept: Iterable[Tensor], quantized: Collection[str], rules: Rules, whole_names: bool
) -> Iterator[str]:
    # A single entry inside an experts module would make vLLM skip all of a layer's experts.
    quantized_experts = set(filter(None, map(experts_module, quantized)))
    for tensor in kept:
        experts = experts_module(tensor.name)
        if experts in quantized_experts:
            continue
        if tensor.name.endswith(".weight"):
            yield module_of(tensor.name)
        matrix = is_weight(tensor.name) and len(tensor.shape) > 1
        if matrix and (fused := fused_module(tensor.name)):
            yield fused
            if experts and whole_names:  # engines look up only the first expert
                yield from (*first_expert(experts, rules), *first_expert(experts, None))


def _for_compressed_tensors(names: set[str], quantized: Collection[str], rules: Rules) -> set[str]:
    """Add entries: this format matches full names, and transformers does not rename them."""
    # vLLM asks for experts under each of the names that families give them.
    added = {f"re:{re.escape(name)}\\..*" for name in names if name.endswith(".experts")}
    if any(map(rules.in_tower, names)):
        # SGLang renames the entries of a multimodal model, but matches these as endings.
        added |= {name.removeprefix("model.") for name in names}
        added |= {_DECODER.sub("model.language_model.", name) for name in names}
        if not any(re.match(_ANY_TOWER, name) for name in quantized):
            added.add(f"re:{_ANY_TOWER}")
    for entry in rules.also_skip:  # no other format reads expressions
        if entry.startswith("re:") and not any(map(exact_or_regex([entry]), quantized)):
            added.add(entry)
    return added


def first_expert(experts: str, rules: Rules | None) -> tuple[str, ...]:
    return tuple(f"{experts}.0.{part}" for part in ((rules and rules.experts) or Experts()).names)


class BuiltModule(NamedTuple):
    module: Module
    schemes: set[Scheme | None]  # of its parts, with None for one that is kept
    must_be_listed: bool  # if it is kept


def built_modules(model: Checkpoint) -> list[BuiltModule]:
    rules, groups = model.rules, defaultdict[str, list[Tensor]](list)
    for name, tensor in model.tensors.items():
        if is_weight_matrix(name, tensor.shape):
            groups[precision_group(name)].append(tensor)
    built = []
    for tensors in groups.values():
        first, role = tensors[0].name, rules.classify(tensors[0]).role
        if experts := experts_module(first):
            module = Module(experts, first_expert(experts, rules), routed=True)
        else:
            parts = tuple(module_of(tensor.name) for tensor in tensors)
            module = Module((len(parts) > 1 and fused_module(first)) or parts[0], parts)
        stored = {model.schemes.get(tensor.name) for tensor in tensors}
        linear = role is Role.LINEAR or bool(experts) or rules.must_list(first)
        built.append(BuiltModule(module, {scheme and scheme.plain for scheme in stored}, linear))
    if not any(map(is_head, model.tensors)):  # it is tied
        built.append(BuiltModule(Module("lm_head", ("lm_head",)), {None}, False))
    return built


class ConfigReader:
    """Simulate how one engine reads a checkpoint's config. The engine must support the format."""

    def __init__(self, model: Checkpoint, config: QuantConfig, engine: Engine) -> None:
        self._model, self._config, self._engine = model, config, engine
        self._support = engine.formats[config.format]
        self._has_bad_regex = False
        self._kind = "quantized" if model.has_fp4 else "FP8"

    def misreadings(self, modules: Sequence[BuiltModule]) -> Iterator[Obstacle]:
        """Yield each module that the engine would build in the wrong precision, or refuse."""
        try:
            yield from filter(None, map(self._misreading, modules))
            if self._config.format == COMPRESSED_TENSORS:
                yield from filter(None, map(self._in_other_group, modules))
        except BadRegex as error:
            self._has_bad_regex = True
            place = "skip list's entry" if error.entry in self._entries else "config's target"
            yield Obstacle(Cause.SKIP_LIST, f"the {place} {error.text}", error.entry)

    def leaves_out(self, module: Module) -> bool:
        """Return whether the engine would build the module unquantized."""
        if self._has_bad_regex:
            return False
        try:
            untargeted = self._support.untargeted == "skipped" and self._targets(module) is False
            return untargeted or bool(self._skips(module))
        except BadRegex:
            self._has_bad_regex = True
            return False

    def first_unlisted(self) -> str | None:
        """Return a kept linear layer that we would list, and that the engine would not skip."""
        kept = [t for t in self._kept if len(t.shape) > 1 and not _NEVER_FP8.search(t.name)]
        # Listing a fused module's parts is enough for engines.
        implied = {"lm_head", *self._entries, *(fused_module(tensor.name) for tensor in kept)}
        lacking = (name for name in self._our_list(kept) if name not in implied)
        if self._config.targets is not None:  # our expressions only repeat names in the list
            lacking = (name for name in lacking if not name.startswith("re:"))
        return next((name for name in lacking if not self.leaves_out(Module(name, (name,)))), None)

    def _misreading(self, built: BuiltModule) -> Obstacle | None:
        module, (scheme, *others), must_be_listed = built
        name, skipped = module.name, self._skips(module)
        if others:
            text = f"only some parts of {name} are FP8, and it fuses them"
            if None not in built.schemes:
                text = f"the parts of {name} have different schemes, and it fuses them"
            fuses = self._engine.on_grid or module.routed
            return Obstacle(Cause.SKIP_LIST, text, name) if fuses else None
        if skipped is None or (scheme and skipped):
            does = f"matches {name}, which is {self._kind}"
            text = f"the skip list {does if skipped else f'names only some parts of {name}'}"
            if scheme and self._collides(module):
                return Obstacle(Cause.MATCHING, text, name, silent=True)
            return Obstacle(Cause.SKIP_LIST, text, name)
        if scheme:
            return self._if_untargeted(module)
        # transformers skips the head by default only in the fp8 format, and only with no list.
        listed = bool(self._entries) or self._config.format != FP8
        head = self._engine.name == "transformers" and listed and name == "lm_head"
        return self._unlisted(module) if (must_be_listed or head) and not skipped else None

    def _if_untargeted(self, module: Module) -> Obstacle | None:
        if self._support.untargeted == "FP8" or (targeted := self._targets(module)):
            return None
        what = module.name if targeted is False else f"some parts of {module.name}"
        text = f"no group of the config targets {what}, which is {self._kind}"
        return Obstacle(Cause.SKIP_LIST, text, module.name)

    def _in_other_group(self, built: BuiltModule) -> Obstacle | None:
        """Follow the engine through compressed-tensors' groups, to the scheme that it builds."""
        module, name = built.module, built.module.name
        scheme = self._config.group_of(module.parts[0]).scheme
        # Other checks find a module that is untargeted, or whose group is wrong in any engine.
        if built.schemes != {scheme} or not self._targets(module):
            return None
        linear = [group.scheme for group in reversed(self._config.groups) if group.every_linear]
        found = next(iter(self._schemes_in_order(module, linear)), "bf16")
        if found != scheme:
            text = f"it takes {name} for {found}, and not for {scheme}"
            return Obstacle(Cause.MATCHING, text, name, silent=self._engine.on_grid)
        is_fused_block = scheme.is_block and len(module.parts) > 1 and not module.routed
        if is_fused_block and self._support.prefers_linear and linear[:1] != [scheme]:
            text = f"it takes the block of {name} from a group that targets Linear"
            return Obstacle(Cause.MATCHING, text, name)
        return None

    def _schemes_in_order(self, module: Module, linear: list[Scheme]) -> list[Scheme]:
        """Return the schemes of the groups that match a module. The engine takes the first."""
        groups, engine = self._config.groups, self._engine.name
        if engine == "transformers" and module.routed:  # one group serves all layers' experts
            named = [g.scheme for g in groups if any(map(_OF_EXPERTS.match, g.targets))]
            return named + linear + [self._config.scheme]
        if engine not in ("vllm", "sglang"):
            return [self._config.group_of(module.parts[0]).scheme]
        by_name, by_parts = self._schemes_naming(module.name), self._schemes_naming(module.parts[0])
        if module.routed:
            return by_parts + linear
        if is_head(module.name):  # which is no `Linear` to them
            return by_name
        return by_name + (linear + by_parts if self._support.prefers_linear else by_parts + linear)

    def _schemes_naming(self, name: str) -> list[Scheme]:
        return [group.scheme for group, matches in self._groups if matches(name)]

    def _unlisted(self, module: Module) -> Obstacle | None:
        """Judge a kept module that the skip list does not match."""
        name, untargeted = module.name, self._support.untargeted
        if self._targets(module) is not False:
            return Obstacle(Cause.SKIP_LIST, f"the skip list misses {name}, which is not FP8", name)
        if untargeted == "skipped":
            return None
        does = "raises on" if untargeted == "error" else "reads no targets, and so quantizes"
        text = f"it {does} {name}, which is neither targeted nor ignored"
        return Obstacle(Cause.MATCHING, text, name, silent=untargeted != "error")

    def _collides(self, module: Module) -> bool:
        """Return whether an FP8 module is matched only by valid entries for kept modules."""
        named = not {module.name, *module.parts}.isdisjoint(self._entries)
        return not named and self._skips_by_other_entries(module) is False

    @cached_property
    def _entries(self) -> dict[str, None]:
        """The skip list. Engines differ in the key that they read, and in which of two wins."""
        format, engine = self._config.format, self._engine.name
        keys = list(FORMATS[format].skip_keys)
        if format == FP8 and engine != "transformers":
            keys = keys[:1] if engine in ("fastdeploy", "tensorrt-llm") else keys[::-1]
        lists = (names_in((self._model.quantization or {}).get(key)) for key in keys)
        # Later experts act as the first does, and leaving them out keeps the time linear.
        entries: Sequence[str] = next(filter(None, lists), ())
        return dict.fromkeys(_LATER_EXPERT.sub(".experts.0.", entry) for entry in entries)

    @cached_property
    def _skips(self) -> Skips:
        return self._support.skips(list(self._entries))

    @cached_property
    def _skips_by_other_entries(self) -> Skips:
        """The engine's matcher for only the entries that we would not write ourselves."""
        usual = set(self._our_list(self._kept))
        return self._support.skips([entry for entry in self._entries if entry not in usual])

    @cached_property
    def _targets(self) -> Skips:
        targets = self._config.targets
        return (lambda _: True) if targets is None else self._support.targets(targets)

    @cached_property
    def _groups(self) -> list[tuple[Group, Callable[[str], bool]]]:
        return [(group, exact_or_regex(group.targets)) for group in self._config.groups]

    @cached_property
    def _kept(self) -> list[Tensor]:
        return [t for name, t in self._model.tensors.items() if name not in self._model.schemes]

    def _our_list(self, kept: Sequence[Tensor]) -> Sequence[str]:
        return write_skip_list(kept, self._model.schemes, self._model.rules, self._config.format)
