"""A model's tensors with each quantized weight joined to its scales, from its headers alone."""

import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice

import numpy as np

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import (
    find_quantization,
    foreign_layout,
    format_of,
    has_codes,
    read_quant_config,
)
from fp8convert.formats.compressed_tensors import COMPRESSED_TENSORS
from fp8convert.formats.config import EXPERT_DTYPE, STATIC, QuantConfig, quantization_config
from fp8convert.formats.fp8 import FP8
from fp8convert.formats.joining import add_schemes, fault_of, join_scales
from fp8convert.messages import Note
from fp8convert.model.names import experts_module, is_later_expert, is_table, module_of
from fp8convert.model.rules import Rules, check_rules, clean_names, unwrapped
from fp8convert.model.weights import Fused, Parameter, as_fused
from fp8convert.quant.dtypes import Floats
from fp8convert.quant.schemes import BLOCK_FP8, WHOLE, Scheme
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import Listing
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import Tensor

# The scales and zero points of a KV cache, in vLLM's, ModelOpt's and FastDeploy's spellings.
KV_TENSOR = re.compile(
    r"\.(?:(?:k|v|kv|q|prob)_(?:scale|zero_point)|[kv]_proj\.output_(?:scale|zero_point)"
    r"|cache_[kv]_(?:scale|out_scale|zp)|cache[kv]_matmul\.activation_(?:scale|zero_point))$"
)
INPUT_SCALES = (
    "input_scale",
    "activation_scale",
    "input_global_scale",
    "input_scale_2",
    "qscale_act",
)
_OF_INPUTS = tuple(
    before + ending for before in (".", "_proj_") for ending in (*INPUT_SCALES, "input_zero_point")
)
_SCALE_NAME = re.compile(r"(.*?)(_scale(_inv|_2|s)?|_global_scale)")


@dataclass(frozen=True)
class Checkpoint:
    """A stored model, by `read_checkpoint`, or the one that a conversion is going to write."""

    listing: Listing
    config: Document
    rules: Rules
    # Each tensor with its scales, if it has any, under the name that loaders expect.
    parameters: Mapping[str, Parameter]
    quantization: Document | None  # the `quantization_config`, or what stands in for it
    renamed: Mapping[str, str] = field(default_factory=dict)  # by the stored name
    misshapen: Mapping[str, str] = field(default_factory=dict)  # fused experts, and what is wrong
    base: "Checkpoint | None" = None  # the model before an adapter was merged, as bf16, into it

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """All but the scales. FP4 weights are as `Parameter.tensor` has them."""
        return {name: parameter.tensor for name, parameter in self.parameters.items()}

    @cached_property
    def schemes(self) -> dict[str, Scheme]:
        """The scheme of each quantized weight."""
        return {name: p.scheme for name, p in self.parameters.items() if p.scheme}

    @cached_property
    def fused(self) -> dict[str, Fused]:
        return {name: p.fused for name, p in self.parameters.items() if p.fused}

    @property
    def unmerged(self) -> "Checkpoint":
        """The model that says how this one was quantized, if it was."""
        return self.base or self

    @property
    def name(self) -> str:
        return self.listing.origin.name

    @property
    def files(self) -> Files:
        return self.listing.files

    @property
    def notes(self) -> Iterator[Note]:
        yield from self.listing.notes
        for old, new in islice(self.renamed.items(), 1):
            count = len(self.renamed)
            yield Note(f"{count} tensors get the names that loaders expect: {old} becomes {new}.")

    @cached_property
    def quant_config(self) -> QuantConfig | None:
        implied = "fp4" if self.has_fp4 and EXPERT_DTYPE in self.rules.config else None
        return read_quant_config(self.quantization, self.config.get(EXPERT_DTYPE, implied))

    @cached_property
    def quantized(self) -> list[Tensor]:
        return [parameter.tensor for parameter in self.parameters.values() if parameter.scheme]

    @cached_property
    def linears(self) -> list[str]:
        """The quantized weights but for tables, with one expert for each layer."""
        return [name for name in self.schemes if not (is_table(name) or is_later_expert(name))]

    @cached_property
    def linear_schemes(self) -> tuple[list[Scheme], list[Scheme]]:
        """The distinct schemes outside the routed experts, and in them. Tables are left out."""
        found: tuple[dict[Scheme, Scheme], ...] = {}, {}
        for name in self.linears:
            scheme = self.schemes[name]
            found[bool(experts_module(name))].setdefault(scheme.plain, scheme)
        return list(found[0].values()), list(found[1].values())

    @cached_property
    def scheme(self) -> Scheme:
        """The scheme of the first quantized weight, and not an expert's if there is another."""
        return next(chain(*self.linear_schemes, self.schemes.values()), BLOCK_FP8)

    @cached_property
    def experts_scheme(self) -> Scheme | None:
        """The routed experts' scheme, if it is not the others'."""
        return next((s for s in self.linear_schemes[1][:1] if s.plain != self.scheme.plain), None)

    @cached_property
    def all_schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(self.schemes.values()))

    @cached_property
    def own_tables(self) -> set[str]:
        """The embeddings whose scheme is not that of the linear layers."""
        tables = ((name, scheme) for name, scheme in self.schemes.items() if is_table(name))
        return {
            name for name, scheme in tables if scheme.shared or scheme.plain != self.scheme.plain
        }

    @cached_property
    def has_fp4(self) -> bool:
        return any(parameter.stored for parameter in self.parameters.values())

    @cached_property
    def experts_layout(self) -> str | None:
        """How its quantized experts are stored: split, out_in or in_out."""
        experts = next((t for t in self.quantized if experts_module(t.name)), None)
        if experts and (fused := self.fused.get(experts.name)):
            return fused.layout
        return "split" if experts and len(experts.shape) == 2 else None

    @property
    def unread_method(self) -> str | None:
        """The quant_method, if it is one whose tensors we read but whose config we do not."""
        format = format_of(self.quantization)
        lenient = format and format.name not in (FP8, COMPRESSED_TENSORS) and not self.has_fp4
        unread = lenient and self.quantized and not self.quant_config
        return str((self.quantization or {})["quant_method"]) if unread else None

    def parameter(self, tensor: Tensor) -> Parameter:
        found = self.parameters.get(tensor.name) or Parameter(tensor)
        return found if found.tensor is tensor else found._replace(tensor=tensor)

    def input_scale(self, name: str) -> Tensor | None:
        """Return the static scale of a weight's inputs. Fused experts may have one for each."""
        if not self._has_input_scales:
            return None
        names = (f"{module_of(name)}{mark}{ending}" for mark in "._" for ending in INPUT_SCALES)
        return next(filter(None, map(self.tensors.get, names)), None)

    @cached_property
    def _has_input_scales(self) -> bool:
        return any(name.endswith(INPUT_SCALES) for name in self.parameters)

    @cached_property
    def static_fp8(self) -> list[str]:
        """Those of `linears` that are FP8, and whose inputs the config says have a static scale."""
        if not (config := self.quant_config) or STATIC not in config.activations:
            return []
        fp8 = (name for name in self.linears if not self.parameters[name].stored)
        return [name for name in fp8 if config.group_of(module_of(name)).activations == STATIC]

    def with_parameters(self, parameters: Iterable[Parameter], config: Document) -> "Checkpoint":
        named = {parameter.tensor.name: parameter for parameter in parameters}
        quantization = quantization_config(config)
        return replace(self, config=config, quantization=quantization, parameters=named)

    def model_tensors(self) -> list[Tensor]:
        """Return the tensors that the bf16 model has too."""
        stray = self.stray_scales()
        return [
            t for name, t in self.tensors.items() if not (name in stray or is_of_activations(name))
        ]

    @cached_property
    def faults(self) -> dict[str, str]:
        """The weights that cannot be read, each with a sentence that says why."""
        faults, sound = dict(self.misshapen), set()
        for name, parameter in self.parameters.items():
            tensor, scales, scheme, fused, number, _ = parameter
            if scheme:
                # Only the dtypes and shapes matter, and most weights share theirs with many.
                kind = tensor.shape, scales and scales[1:3], scheme, fused, number and number[1:3]
                if kind in sound:
                    continue
                if fault := fault_of(parameter):
                    faults[name] = fault
                else:
                    sound.add(kind)
            elif tensor.dtype.startswith("F8_E5M2") or tensor.dtype.endswith("FNUZ"):
                faults[name] = f"{name} is {tensor.dtype}, and only e4m3fn can be read."
        return faults

    def stray_scales(self) -> dict[str, str]:
        """Return the scales that belong to no FP8 weight, each with a message."""
        stray = {}
        for name in self.tensors:
            found = "_scale" in name and _SCALE_NAME.fullmatch(name)
            if found and ((weight := found[1]).endswith(".weight") or weight in self.tensors):
                has_one = weight in self.parameters and self.parameters[weight].scales
                what = "a second scale" if has_one else "the scale of no FP8 weight"
                stray[name] = f"{name} is {what}."
        return stray

    def wrapped_name(self) -> str | None:
        """Return a stored name that contains a trainer's wrapper, which no loader would find."""
        return next((name for name in self.renamed if unwrapped(name) != name), None)

    def refuse_faults(self) -> None:
        if fault := next(iter((self.faults or self.stray_scales()).values()), None):
            raise Fp8ConvertError(
                f"{self.name} cannot be read. {fault} `fp8convert verify` says more."
            )

    def can_split_experts(self) -> bool:
        """Return True if no block of fused experts holds rows of both gate and up."""
        for name, fused in self.fused.items():
            stack = self.parameters[name]
            if stack.scheme and len(fused.parts) > 1:
                rows = stack.scheme.block.rows
                if rows == WHOLE or stack.shape[0] // 2 % rows:
                    return False
        return True


@dataclass(frozen=True, kw_only=True)
class MergedListing(Listing):
    base: Checkpoint


def read_checkpoint(listing: Listing, own_rules: Document | None = None) -> Checkpoint:
    """Join weights to their scales. `own_rules` defaults to the rules in the manifest, if any."""
    own_rules = own_rules or _recorded_rules(listing)
    if own_rules and own_rules == listing.recorded_rules:
        own_rules = _after_conversion(own_rules)
    rules, name = Rules(listing.config, own_rules), listing.origin.name
    stored, renamed = clean_names(listing.tensors, rules, name)
    tensors = {tensor.name: tensor for tensor in stored}
    quantization = find_quantization(listing)
    quant_config = read_quant_config(quantization, listing.config.get(EXPERT_DTYPE))
    parameters = join_scales(tensors, quant_config)
    tensors = {name: parameter.tensor for name, parameter in parameters.items()}
    if sign := foreign_layout(tensors.values(), quantization):
        raise Fp8ConvertError(
            f"{name} is already quantized, in a layout that is not understood: {sign}. Give an "
            "FP8, FP4 or bf16 checkpoint, or use the tool that made this one."
        )
    misshapen = {}
    for tensor in (tensor for tensor in tensors.values() if len(tensor.shape) == 3):
        try:
            fused = as_fused(tensor, rules, tensors)
            parameters[tensor.name] = parameters[tensor.name]._replace(fused=fused)
        except Fp8ConvertError as error:
            misshapen[tensor.name] = str(error)
    add_schemes(parameters, quant_config, rules.architecture)
    return Checkpoint(
        listing,
        listing.config,
        rules,
        parameters,
        quantization,
        renamed,
        misshapen,
        listing.base if isinstance(listing, MergedListing) else None,
    )


def read_checkpoints(listings: Sequence[Listing], own_rules: Document | None) -> list[Checkpoint]:
    """Read checkpoints for comparison. One's recorded rules also apply to its bf16 source."""
    shared = own_rules or next(filter(None, map(_recorded_rules, listings)), None)

    def rules_for(listing: Listing) -> Document | None:
        return own_rules if shared and has_codes(listing) else shared

    return [read_checkpoint(listing, rules_for(listing)) for listing in listings]


def _recorded_rules(listing: Listing) -> Document | None:
    label = f"the manifest of {listing.origin.name}"
    return listing.recorded_rules and check_rules(listing.recorded_rules, label)


def _after_conversion(rules: Document) -> Document:
    """Adapt a source's rules to its conversion, which has the new names and experts layout."""
    after: Document = rules | ({"rename": {}} if "rename" in rules else {})
    if (experts := rules.get("experts")) is not None:
        stored, written = experts.get("stored"), experts.get("write")
        if experts.get("write_for"):
            stored = "either"
        elif written in ("out_in", "in_out"):
            stored = written
        after["experts"] = experts | ({"stored": stored} if stored else {})
    return after


def is_of_activations(name: str) -> bool:
    """Return whether a tensor is a static scale or zero point of a layer's input or a KV cache."""
    if name.endswith("weight"):  # most are, and the search is slow
        return False
    return name.endswith(_OF_INPUTS) or bool(KV_TENSOR.search(name))


def sample_scales(files: Files, model: Checkpoint) -> Floats:
    """Return a fixed sample of FP8's nonzero scales: the config's label may be missing or wrong."""
    candidates = [
        (scales, scheme)
        for name, (_, scales, scheme, _, _, stored) in model.parameters.items()
        if scales and scheme and scales.size
        if not (stored or is_table(name) or is_later_expert(name))
    ]
    found = [np.empty(0, np.float32)]
    for tensor, scheme in random.Random(0).sample(candidates, min(len(candidates), 8)):
        row = Matrix.flat(tensor)
        found.append(scheme.widen(read_matrix(files, row.tile(0, 0, 1, min(row.cols, 4096))))[0])
    scales = np.concatenate(found)
    return np.asarray(scales[scales != 0])
