"""What the user said. Nothing here has a default: `resolve` fills in the rest.

An option that no template can suggest is a key of `Options` and a field of `PlainOptions`. It is
then parsed, documented and kept in the manifest.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from fp8convert.arguments import PathLike
from fp8convert.engines.engines import Engine
from fp8convert.formats.encoding import Encoding
from fp8convert.quant.dtypes import ScaleDtype
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.quant.schemes import SCHEMES, Scheme, scheme_in_name
from fp8convert.storage.documents import Document

BF16 = "bf16"  # as a scheme: not quantized
ALL_EXPERTS = "experts"  # the pattern for all routed experts
UNIT = "unit"  # as the activations of NVFP4 experts in a rules file: FP4, at a scale of 1
# By layer, then `k` or `v`: the largest magnitude over 448, for the layer or for each KV head.
KvScales = Mapping[int, Mapping[str, tuple[float, ...]]]


class WeightOptions(TypedDict, total=False):
    """
    recipe: A name from `recipes()`. By default `ue8m0`, or what `like` suggests.
    scheme: `block` (the default), `channel`, `tensor`, `mx`, `mxfp4` or `nvfp4`; or `bf16`, to
        quantize only the experts or the rules' groups. Also `mxfp8`, or a preset such as
        `FP8_DYNAMIC`.
    experts: Another of those schemes, for the routed experts.
    block: `auto`, or a size such as `128x128` or `(128, 128)`.
    scale_dtype: `fp32`, `bf16` or `e8m0`. By default the recipe's own.
    format: `fp8`, `compressed-tensors` or `modelopt`. By default one that no engine misreads.
    engine: The engine that must load the output. It decides where engines disagree.
    keep: Globs or `re:` patterns for weights to leave as they are. These win over `quantize`.
    ignore: llm-compressor's name for `keep`.
    quantize: Patterns for weights to quantize beyond the default ones.
    rules: A JSON file, or its contents: a scheme for each group, and rules for the family.
    round_to_bf16: Round fp32 tensors to bf16 first.
    """

    recipe: str | None
    scheme: str | None
    experts: str | None
    block: str | tuple[int, int]
    scale_dtype: str | None
    format: str | None
    engine: str | None
    keep: str | Iterable[str]
    ignore: str | Iterable[str]
    quantize: str | Iterable[str]
    rules: PathLike | Document | None
    round_to_bf16: bool


class Options(WeightOptions, total=False):
    """
    lora: A PEFT adapter, as a folder or a Hub id, to merge into the source.
    config_from: The model whose config and tokenizer the source takes.
    leave_out: Globs of files or tensors to read the source without.
    requantize: Take a quantized source. Options that are not given follow the source.
    like: A quantized checkpoint whose tensors, schemes, scales and config to follow.
    like_base: The bf16 source of `like`, from which its recipe is found.
    restore_mtp: Copy multi-token-prediction layers that the source lacks from `like`.
    kv_cache: `dynamic`, or `static` with one of the next two.
    kv_scales: A JSON file or a checkpoint that holds the cache's scales.
    kv_text: A text file on which to calibrate them.
    activations: `dynamic`, or `static` to calibrate a scale for each layer's inputs. By default
        `dynamic`, or as `like` has them. Without a `scheme`, `static` takes `tensor`.
    calibrate: Run the model on a text, and choose the codes that keep its outputs best. The
        format stays the same. If that is not better on held-back text, the output is the plain one.
    calibration_text: A text, or JSON Lines of chats, for `calibrate` and for static scales. By
        default a built-in text.
    max_shard_size: Reshard, to files of at most this size, such as `5GB`.
    base_model: The Hub id that the model card names as its base.
    """

    lora: PathLike | None
    config_from: PathLike | None
    leave_out: str | Iterable[str]
    requantize: bool
    like: PathLike | None
    like_base: PathLike | None
    restore_mtp: bool
    kv_cache: str | None
    kv_scales: PathLike | None
    kv_text: PathLike | None
    activations: str | None
    calibrate: bool
    calibration_text: PathLike | None
    max_shard_size: int | str | None
    base_model: str | None


@dataclass(frozen=True, kw_only=True)
class PlainOptions:
    """The manifest records each of these that is set, in this order."""

    round_to_bf16: bool = False
    max_shard_size: int | None = None
    base_model: str | None = None
    calibrate: bool = False


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Some weights, and what is said of how to quantize them."""

    matches: Callable[[str], bool] = bool  # by a weight's name; `bool` takes every one
    patterns: tuple[str, ...] = ()  # a group of the user's rules has these in place of `matches`
    routed: bool = False  # it takes only routed experts
    scheme: str | None = None
    block: Scheme | None = None  # what --block says, which implies a scheme
    recipe: str | None = None
    scale_dtype: ScaleDtype | None = None
    activations: str | None = None
    unit_scales: bool = False  # under NVFP4, inputs that are not calibrated get a scale of 1
    encoding: Encoding | None = None  # how a checkpoint stores these weights

    @property
    def exact_scheme(self) -> Scheme | None:
        """The scheme, unless it is open or the model's shapes are to decide its block."""
        named = SCHEMES.get(self.scheme or "")
        return self.block or (named if named and not named.is_block else None)

    @property
    def scheme_name(self) -> str | None:
        """The scheme that it names, or that its block or its recipe implies."""
        implied = self.block.name if self.block else scheme_in_name(self.recipe or DEFAULT_RECIPE)
        return self.scheme or implied

    @property
    def has_all_experts(self) -> bool:
        """Whether --experts would say the same of the same weights, and so replaces it."""
        return self.routed and self.patterns in ((), (ALL_EXPERTS,))

    @property
    def names_scheme(self) -> bool:
        return bool(self.scheme or self.block)


@dataclass(frozen=True, kw_only=True)
class Template:
    """What one party suggests: the flags, a rules file, a checkpoint, a config or a family."""

    groups: tuple[Choice, ...] = ()  # the first that matches a weight decides
    experts: Choice | None = None  # the routed experts that no group takes
    rest: Choice = Choice()
    format: str | None = None
    engine: Engine | None = None


class TextOrigin(NamedTuple):
    name: str  # without its folder
    digest: str


@dataclass(frozen=True, kw_only=True)
class Request(Template, PlainOptions):
    """The options that decide the output's bytes. Devices, threads and memory do not."""

    rules: Document | None = None
    in_rules: Template = Template()
    keep: tuple[str, ...] = ()
    quantize: tuple[str, ...] = ()
    leave_out: tuple[str, ...] = ()
    for_peer: bool = False  # the scheme or the recipe was given by another tool's name for it
    requantize: bool = False
    restore_mtp: bool = False
    kv_cache: str | None = None
    kv_scales: KvScales | None = None
    calibration_text: TextOrigin | None = None  # None for the built-in one

    @property
    def named_block(self) -> Scheme | None:
        return self.rest.block or (self.experts.block if self.experts else None)
