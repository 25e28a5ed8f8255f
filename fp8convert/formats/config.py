"""A format-independent view of `quantization_config`, and where it sits in a model's config."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from fp8convert.formats.encoding import Encoding
from fp8convert.model.names import experts_module
from fp8convert.model.patterns import Regexes
from fp8convert.model.rules import NESTED
from fp8convert.quant.schemes import BLOCK_FP8, E4M3, SCHEMES, Block, Scheme
from fp8convert.storage.documents import Document

KEY = "quantization_config"
# Beside it, or inside, DeepSeek-V4 says whether its experts are fp8 or fp4.
EXPERT_DTYPE = "expert_dtype"
ROUTED_EXPERTS = r"re:.*\.experts\..*"  # as a target
DYNAMIC, STATIC, UNQUANTIZED = "dynamic", "static", "not quantized"
_LARGEST_SIDE = 1024


class Group(NamedTuple):
    scheme: Scheme
    targets: tuple[str, ...] = ()  # names and `re:` expressions
    every_linear: bool = True  # it also takes each linear that no group names
    activations: str = DYNAMIC  # or STATIC, UNQUANTIZED, or what else the config says
    modules: tuple[str, ...] = ()  # for a writer: all that it covers, a layer's experts as one


@dataclass(frozen=True)
class QuantConfig:
    format: str
    groups: tuple[Group, ...]
    powers_of_two: bool = False  # the config says that the scales are powers of two
    skipped: tuple[str, ...] | None = None  # None if it has no skip list
    kv_cache: str | None = None  # dynamic or static

    @property
    def scheme(self) -> Scheme:
        """The first group's scheme. All groups share it unless the config is `mixed`."""
        return self.groups[0].scheme

    @cached_property
    def mixed(self) -> bool:
        return any(group.scheme != self.scheme for group in self.groups)

    @cached_property
    def activations(self) -> str:
        return " and ".join(sorted({group.activations for group in self.groups}))

    @cached_property
    def targets(self) -> tuple[str, ...] | None:
        """None if every linear is a target."""
        return None if any(group.every_linear for group in self.groups) else tuple(self._by_target)

    def group_of(self, module: str) -> Group:
        """Prefer an exact name, then a regex, then `Linear`, as compressed-tensors does."""
        if len(self.groups) == 1:
            return self.groups[0]
        found = chain(
            filter(None, map(self._by_target.get, (module, experts_module(module) or module))),
            (group for matches, group in self._expressions if matches(module)),
            (group for group in reversed(self.groups) if group.every_linear),
        )
        return next(found, self.groups[0])

    @cached_property
    def _by_target(self) -> dict[str, Group]:
        return {name: group for group in self.groups for name in group.targets}

    @cached_property
    def _expressions(self) -> list[tuple[Regexes, Group]]:
        names = sorted(name for name in self._by_target if name.startswith("re:"))
        return [(Regexes({name: name[3:]}), self._by_target[name]) for name in names]


class Format(ABC):
    """One dialect: how its checkpoints name their scales, and describe themselves in the config."""

    name: str  # as in --format
    methods: tuple[str, ...]  # the values of quant_method that it reads
    skip_keys: tuple[str, ...]  # of the skip list; the first is the one that we write
    scale_suffixes: tuple[str, ...] = ("weight_scale",)  # each replaces `weight` in a name
    writable = True  # without --like
    fixed_names = True  # loaders find tensors only under the names that `encoding` gives
    flat_scales = False  # a scale for each row has one dimension
    tensor_scale_shape: tuple[int, ...] = ()
    e8m0_scales = True  # it allows that dtype where the scheme does not demand it
    static_schemes: tuple[str, ...] = ()  # those that engines load with calibrated input scales
    matches_whole_names = False  # a skip entry is a module's full name, or `re:` and an expression

    def encoding(self, scheme: Scheme, static_inputs: bool = False) -> Encoding:
        """Return how it stores a weight. The default is ModelOpt's way."""
        return Encoding(
            scheme,
            global_scale="weight_scale_2" if scheme.has_global_scale else "",
            input_scale="input_scale" if static_inputs else "",
            scalar=self.tensor_scale_shape,
        )

    def why_not(self, dense: Collection[Scheme], experts: Collection[Scheme]) -> str | None:
        """Return why we cannot write a config for these schemes, as a clause about the format."""
        return None if self.writable else "only --like writes it"

    def has_activations(self, scheme: Scheme, static: bool) -> bool:
        """Return whether we can write this scheme with, or without, calibrated input scales."""
        return scheme.name in self.static_schemes if static else True

    @abstractmethod
    def read(self, document: Document) -> QuantConfig | None:
        """Parse the config. Return None if it describes weights that we cannot read."""

    def write(self, config: QuantConfig) -> Document:
        """Return the config. A format that only --like writes needs no more than its skip list."""
        return {self.skip_keys[0]: list(config.skipped or ())}

    def files(self, document: Document) -> dict[str, Document]:
        """Return the files that repeat this config, by their names."""
        return {}

    def faults(self, document: Document) -> Iterator[str]:
        """Yield the values that loaders refuse, in a document that `read` has accepted."""
        return iter(())

    def retargeted(self, theirs: Document, output: Document) -> Document:
        """Return the changes, besides the skip list, that `theirs` needs to cover our weights."""
        return {}


def scheme_for(element: str, block: Block | None, exponents: bool = False) -> Scheme | None:
    """Return the scheme with these blocks. `exponents` says that scales are e8m0 bytes."""
    alike = (s for s in SCHEMES.values() if (s.element.name, s.block) == (element, block))
    found = next((scheme for scheme in alike if exponents or scheme.name != "mx"), None)
    return found or (BLOCK_FP8.with_block(block) if block and element == E4M3.name else None)


def globs_as_targets(globs: Iterable[str]) -> tuple[str, ...]:
    """Turn each glob into an expression that also matches the modules inside its matches."""
    return tuple("re:" + re.escape(glob).replace(r"\*", ".*") + r"(?:\.|$)" for glob in globs)


def block_in(value: Any) -> Block | None:
    match value:
        case [int(rows), int(cols)] if 0 < rows <= _LARGEST_SIDE and 0 < cols <= _LARGEST_SIDE:
            return Block(rows, cols)
    return None


def names_in(value: Any) -> tuple[str, ...] | None:
    return tuple(map(str, value)) if isinstance(value, list) else None


def quantization_config(config: Document) -> Document | None:
    """Find it at the top level or in the decoder's config, as loaders do."""
    for place in (config, *(config.get(name) for name in NESTED)):
        if isinstance(place, dict) and isinstance(found := place.get(KEY), dict) and found:
            return found
    return None


def with_quantization(config: Document, quantization: Document | None) -> Document:
    """Return a copy of the config with this `quantization_config`, or with none."""
    patched = dict(config)
    for name in NESTED:
        if isinstance(nested := config.get(name), dict) and nested.get(KEY):
            patched[name] = {key: value for key, value in nested.items() if key != KEY}
    if quantization is None:
        patched.pop(KEY, None)
        return patched
    return patched | {KEY: quantization}


def without_fp4_experts(config: Document) -> Document:
    is_fp4 = "fp4" in str(config.get(EXPERT_DTYPE))
    return {key: value for key, value in config.items() if not (is_fp4 and key == EXPERT_DTYPE)}


def with_bf16_dtype(config: Document) -> Document:
    """Change float32 to bfloat16 in the keys from which loaders take the model's dtype."""
    patched = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value == "float32":
            patched[key] = "bfloat16"
        elif key.endswith("_config") and isinstance(value, dict):
            patched[key] = with_bf16_dtype(value)
    return patched
