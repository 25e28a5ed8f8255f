"""What matters to a loader in a checkpoint, so that it can be held against those that were run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fp8convert.engines.barring import is_barred
from fp8convert.engines.engines import BF16, DENSE, EXPERTS, SchemeUse
from fp8convert.engines.targets import HEAD, is_head
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED, QuantConfig, names_in
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.modelopt import MODELOPT
from fp8convert.model.names import experts_module, is_weight_matrix, kind_of, layer_of, module_of
from fp8convert.quant.schemes import BLOCK_128, SCHEMES, TENSOR


class Setup(NamedTuple):
    """How a checkpoint is quantized. The evidence has a run of some setups for each family."""

    format: str
    uses: tuple[SchemeUse, ...] = ()  # sorted
    experts: str | None = None  # split, out_in, in_out or bf16; None if the model has none
    kv_cache: str | None = None  # the kind of tensor that holds its static scales
    inverse: bool = False  # per-tensor scales are named weight_scale_inv
    other_names: bool = False  # FP4 or ModelOpt weights are stored otherwise than we store them
    kept_for: tuple[str, ...] = ()  # the engines whose own keep rules it follows
    layers_kept: bool = False  # nearly all of them; such a run has no other field but the format
    # The details, which loaders treat alike in every family.
    block: str | None = None  # if it is not 128x128
    scale_dtype: str | None = None  # if it is not the usual one
    named_targets: bool = False
    barred: bool = False

    @property
    def base(self) -> "Setup":
        return self._replace(block=None, scale_dtype=None, named_targets=False, barred=False)

    @property
    def without_experts(self) -> "Setup":
        uses = tuple(use for use in self.uses if use.place != EXPERTS)
        return self._replace(uses=uses, experts=None)

    def schemes(self, place: str) -> list[str]:
        return sorted({use.scheme for use in self.uses if use.place == place})

    @property
    def label(self) -> str:
        """Its schemes: `block`, or `block+mxfp4` or `bf16+nvfp4` if the experts have their own."""
        dense, experts = (" and ".join(self.schemes(place)) for place in (DENSE, EXPERTS))
        return dense if experts in ("", dense) else f"{dense or BF16}+{experts}"

    @property
    def is_uniform(self) -> bool:
        """Whether the config needs only one group, for every linear layer."""
        kinds = {(use.scheme, use.activations) for use in self.uses}
        return len(kinds) < 2 and not self.schemes(HEAD)

    @property
    def is_mix(self) -> bool:
        """Whether dense layers differ among themselves, or experts do."""
        return len({use.place for use in self.uses}) < len(self.uses)

    @property
    def static_fp8(self) -> bool:
        static = (SCHEMES[use.scheme] for use in self.uses if use.activations == STATIC)
        return not all(scheme.element.packed for scheme in static)

    def __str__(self) -> str:
        if self.layers_kept:
            return f"{self.format} with layers kept"
        activations = " and ".join(sorted({use.activations for use in self.uses}))
        phrases = (
            f"{self.format} {self.label}{'_inv' if self.inverse else ''}",
            *(f"{scheme} head" for scheme in self.schemes(HEAD)),
            self.kv_cache and f"KV cache in {self.kv_cache}",
            activations != DYNAMIC and f"{activations} activations",
            self.other_names and "other tensor names",
            *(f"for {engine}" for engine in self.kept_for),
            self.experts and f"{self.experts} experts",
            self.block,
            self.scale_dtype and f"{self.scale_dtype} scales",
            self.named_targets and "named targets",
            self.barred and "barring transformers",
        )
        return ", ".join(phrase for phrase in phrases if isinstance(phrase, str))


@dataclass(frozen=True)
class Variant:
    setup: Setup
    model_class: str | None  # engines choose their loader by this, and not by the family
    # The kinds of matrices in the decoder's layers. One that is kept in some layers is in both.
    quantized: frozenset[str]
    kept: frozenset[str]
    kept_for_engines: frozenset[str]  # the kinds kept because of an engine's own keep rules

    @classmethod
    def of(cls, model: Checkpoint, config: QuantConfig) -> "Variant":
        kinds = set(_kinds(model))
        quantized = frozenset(kind for kind, is_quantized in kinds if is_quantized)
        kept = frozenset(kind for kind, is_quantized in kinds if not is_quantized)
        followed = {
            engine: matches
            for engine, matches in model.rules.keep_for.items()
            if not any(map(matches, model.schemes))
        }
        setup = _setup_of(model, config, EXPERTS in kept)._replace(kept_for=tuple(followed))
        for_engines = (kind for matches in followed.values() for kind in filter(matches, kept))
        classes = names_in(model.config.get("architectures")) or [None]
        return cls(setup, classes[0], quantized, kept, frozenset(for_engines))


def _kinds(model: Checkpoint) -> Iterator[tuple[str, bool]]:
    """Yield the kind of each matrix but the head, and whether it is quantized."""
    rules = model.rules
    for name, tensor in model.tensors.items():
        if is_head(name) or rules.architecture.is_mtp(name):
            continue
        if not is_weight_matrix(name, tensor.shape):
            continue
        if experts_module(name):
            yield EXPERTS, name in model.schemes
        elif name in model.schemes:
            yield kind_of(name), True
        elif layer_of(name) is not None and len(tensor.shape) == 2 and not rules.in_tower(name):
            yield kind_of(name), False


def _setup_of(model: Checkpoint, config: QuantConfig, keeps_experts: bool) -> Setup:
    scheme, layout = model.scheme, model.experts_layout
    scale = next((p.scales.name for p in model.parameters.values() if p.scales), "")
    cache = min(filter(KV_TENSOR.search, model.tensors), default=None)
    schemes = model.all_schemes
    blocks = (str(s) for s in schemes if s.is_block and s.block != BLOCK_128)
    dtypes = (s.scale_dtype for s in schemes if not s.fixed_scales and s.scale_dtype != "F32")
    return Setup(
        config.format,
        tuple(sorted(_uses(model, config, keeps_experts))),
        experts=layout or (BF16 if keeps_experts else None),
        kv_cache=cache and kind_of(cache),
        inverse=scheme.block == TENSOR and config.format == FP8 and "_inv" in scale,
        other_names=_has_other_names(model, config),
        block=next(blocks, None),
        scale_dtype=next(dtypes, None),
        named_targets=config.targets is not None,
        barred=is_barred(model.config),
    )


def _uses(model: Checkpoint, config: QuantConfig, keeps_experts: bool) -> set[SchemeUse]:
    uses = set()
    for name in model.linears or model.schemes:
        place = EXPERTS if experts_module(name) else HEAD if is_head(name) else DENSE
        group = config.group_of(module_of(name))
        uses.add(SchemeUse(place, model.schemes[name].name, group.activations))
    if keeps_experts and model.has_fp4 and model.experts_layout:
        uses.add(SchemeUse(EXPERTS, BF16, UNQUANTIZED))  # the runs with layers kept are of FP8
    if len(uses) == 1 and not model.has_fp4:  # such a config is that of the dense layers too
        uses |= {use._replace(place=DENSE) for use in uses}
    return uses


def _has_other_names(model: Checkpoint, config: QuantConfig) -> bool:
    kinds = {scheme: name for name, scheme in model.schemes.items()}
    for scheme, name in kinds.items():
        stored = model.parameters[name]
        if stored.scales and (scheme.element.packed or config.format == MODELOPT):
            encoding = FORMATS[config.format].encoding(scheme.plain)
            usual = encoding.parameter(name, stored.tensor.shape, stored.fused)
            if [part[:3] for part in stored.parts] != [part[:3] for part in usual.parts]:
                return True
    return False
