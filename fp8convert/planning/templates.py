"""What a checkpoint, a served config or a family suggests. `resolve` weighs them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fp8convert.engines.engines import sole_reader
from fp8convert.formats import FORMATS
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import STATIC
from fp8convert.formats.encoding import Encoding
from fp8convert.formats.fp8 import FP8
from fp8convert.model.names import experts_module, is_table, module_of, precision_group
from fp8convert.planning.request import Choice, Template
from fp8convert.quant.dtypes import Floats, ScaleDtype
from fp8convert.quant.schemes import NVFP4, SCALE_DTYPES, Scheme, are_powers_of_two

RECIPES_KEY = "recipes"  # in the manifest of a mix: the precision groups that each recipe made


@dataclass(frozen=True, kw_only=True)
class Followed(Template):
    """A quantized checkpoint: a --like reference, or the source of --requantize."""

    model: Checkpoint
    scales: Floats  # a sample of FP8's
    tables: tuple[Choice, ...]  # quantized embeddings, which `groups` leaves out
    is_mix: bool  # --scheme and --experts cannot describe it
    found_by: str | None  # how the recipe is known, or None if it is only assumed

    @property
    def is_plain(self) -> bool:
        return has_one_fp8_scheme(self.model) and not self.is_mix

    @property
    def has_static_inputs(self) -> bool:
        return any(group.activations == STATIC for group in self.groups)

    def has_inputs_like(self, static: bool) -> bool:
        """Whether an output with, or without, a calibration can store its inputs as this does."""
        model, config = self.model, self.model.quant_config
        if not static:
            return not (model.static_fp8 or calibrated_fp4_layer(model))
        # Quark's input scales for FP4 are not known to mean what ours do.
        has_nvfp4 = any(scheme.has_global_scale for scheme in model.all_schemes)
        is_known = FORMATS[str(self.format)].writable or not has_nvfp4
        return is_known and config is not None and STATIC in config.activations


@dataclass(frozen=True, kw_only=True)
class ServedConfig(Template):
    """The `quantization_config` of a model that an engine is running."""

    allows: Callable[[str], bool]  # whether it has a weight quantized


class Templates(NamedTuple):
    """In the order of their strength. The user's rules and the family's join them in `resolve`."""

    begun: Template | None = None  # an unfinished run in the destination
    served: ServedConfig | None = None
    reference: Followed | None = None
    source: Followed | None = None


def has_one_fp8_scheme(model: Checkpoint) -> bool:
    """Return whether it is FP8 in one scheme, in the fp8 or the compressed-tensors format."""
    is_usual = model.quant_config and model.quant_config.format in (FP8, COMPRESSED_TENSORS)
    alike = all(s.plain == model.scheme.plain and s.slabs == 1 for s in model.all_schemes)
    return bool(is_usual) and alike and not model.has_fp4


def is_routed(name: str) -> bool:
    return experts_module(name) is not None


def experts_in(scheme: str, block: Scheme | None = None) -> Choice:
    return Choice(matches=is_routed, routed=True, scheme=scheme, block=block, unit_scales=True)


def followed(
    model: Checkpoint,
    sample: Callable[[Checkpoint], Floats],
    recipe: str | None = None,
    found_by: str | None = None,
) -> Followed:
    """Describe a checkpoint. Without a `recipe`, one is assumed from a `sample` of its scales."""
    kinds = _kinds_in(model)
    linears = [kind for kind in kinds if not kind.table]
    places = {(k.routed, k.encoding.scheme.plain, bool(k.encoding.input_scale)) for k in linears}
    is_mix = len(places) > len({kind.routed for kind in linears})
    is_mix |= any(kind.recipe for kind in linears)
    scales = np.concatenate([np.empty(0, np.float32), *map(sample, _fp8_parts(model, kinds))])
    dtype = SCALE_DTYPES[model.scheme.scale_dtype] if is_mix else _usual_scale_dtype(model)
    recipe = recipe or assumed_recipe(dtype, bool(are_powers_of_two(scales).all()))
    groups = [kind.choice(_among(kinds[kind])) for kind in linears]
    experts = _experts_of(model)
    return Followed(
        model=model,
        scales=scales,
        groups=(*groups, *_for_other_weights(linears)),
        tables=tuple(kind.choice(_among(kinds[kind])) for kind in kinds if kind.table),
        experts=experts_in(experts.name, experts) if experts else None,
        rest=Choice(block=model.scheme.plain, recipe=recipe, scale_dtype=dtype),
        format=model.quant_config.format if model.quant_config else None,
        engine=sole_reader(model),
        is_mix=is_mix,
        found_by=found_by,
    )


def assumed_recipe(dtype: ScaleDtype, powers_of_two: bool) -> str:
    """Guess the recipe. Scales alone cannot tell the float recipes apart."""
    if powers_of_two:
        return "ue8m0"
    return "qwen" if dtype is ScaleDtype.BF16 else "float"


class _Kind(NamedTuple):
    encoding: Encoding
    recipe: str | None  # if the manifest records it
    routed: bool
    table: bool

    def choice(self, matches: Callable[[str], bool]) -> Choice:
        static = bool(self.encoding.input_scale)
        return Choice(
            matches=matches,
            routed=self.routed,
            block=self.encoding.scheme.plain,
            recipe=self.recipe,
            scale_dtype=SCALE_DTYPES[self.encoding.scheme.scale_dtype],
            activations=STATIC if static else None,
            unit_scales=static and self.routed,
            encoding=self.encoding,
        )


def recorded_recipes(model: Checkpoint) -> dict[str, str]:
    """Return the recipe of each precision group, if the manifest of a mix has them."""
    recorded = (model.listing.recorded or {}).get(RECIPES_KEY)
    entries = recorded.items() if isinstance(recorded, dict) else ()
    listed = ((recipe, groups) for recipe, groups in entries if isinstance(groups, list))
    return {str(group): recipe for recipe, groups in listed for group in groups}


def _kinds_in(model: Checkpoint) -> Mapping[_Kind, Collection[str]]:
    """Return the precision groups by how they are stored."""
    recipes = recorded_recipes(model)
    firsts = {precision_group(tensor.name): tensor.name for tensor in reversed(model.quantized)}
    kinds, config = defaultdict[_Kind, set[str]](set), model.quant_config
    for name in filter(set(firsts.values()).__contains__, model.parameters):
        parameter, group = model.parameters[name], precision_group(name)
        static = config and config.group_of(module_of(name)).activations == STATIC
        inputs = model.input_scale(name) if static or parameter.global_scale else None
        encoding = Encoding.of(parameter, inputs)
        kinds[_Kind(encoding, recipes.get(group), is_routed(name), is_table(name))].add(group)
    return kinds


def _fp8_parts(model: Checkpoint, kinds: Mapping[_Kind, Collection[str]]) -> Iterator[Checkpoint]:
    """Yield the FP8 weights of each scheme and recipe as a model, so that each gets a sample."""
    parts = defaultdict[object, set[str]](set)
    for kind, groups in kinds.items():
        if not (kind.table or kind.encoding.scheme.element.packed):
            parts[kind.encoding.scheme.plain, kind.recipe].update(groups)
    for groups in parts.values():
        names = filter(_among(groups), model.linears)
        yield model.with_parameters(map(model.parameters.__getitem__, names), model.config)


def _among(groups: Collection[str]) -> Callable[[str], bool]:
    return lambda name: precision_group(name) in groups


def _for_other_weights(kinds: Collection[_Kind]) -> Iterator[Choice]:
    """A weight that the checkpoint lacks, or keeps, is stored as the first of its place."""
    usual = [kind for kind in kinds if kind.encoding.scheme.slabs == 1]
    if routed := next((kind for kind in usual if kind.routed), None):
        yield routed.choice(is_routed)
    if dense := next((kind for kind in usual if not kind.routed), None):
        yield dense.choice(lambda name: not is_routed(name))


def calibrated_fp4_layer(model: Checkpoint) -> str | None:
    """Return an NVFP4 weight outside the experts whose inputs have a scale, if there is one."""
    nvfp4 = (name for name in model.linears if model.parameters[name].global_scale)
    return next((name for name in nvfp4 if not is_routed(name) and model.input_scale(name)), None)


def _experts_of(model: Checkpoint) -> Scheme | None:
    """Return what --experts would be: a scheme of their own, or NVFP4 with static activations."""
    with_global_scale = (name for name in model.linears if model.parameters[name].global_scale)
    first = next(filter(is_routed, with_global_scale), None)
    if first and model.input_scale(first):
        return NVFP4
    return model.experts_scheme and model.experts_scheme.plain


def _usual_scale_dtype(model: Checkpoint) -> ScaleDtype:
    """Return the commonest dtype of FP8's scales or, without those, of FP4's."""
    fp8 = (weight for weight in model.parameters.values() if not weight.stored)
    counts = Counter(weight.scales.dtype for weight in fp8 if weight.scales)
    return SCALE_DTYPES[counts.most_common(1)[0][0] if counts else model.scheme.scale_dtype]
