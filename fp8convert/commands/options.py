"""The options that `convert` and `plan` share, from their words to a planned conversion."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fp8convert.checkpoint.documents import Document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.checkpoint.source import read_source
from fp8convert.commands import user_files
from fp8convert.commands.locate import locate
from fp8convert.engines.engines import engine_named
from fp8convert.engines.support import USUAL_SIZES
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.config import FORMATS
from fp8convert.formats.inventory import Inventory
from fp8convert.messages import Note
from fp8convert.model.rules import check_rules
from fp8convert.planning import like
from fp8convert.planning.choices import Choices
from fp8convert.planning.conversion import Conversion, plan_conversion
from fp8convert.planning.kv_cache import parse_kv_scales
from fp8convert.quant.blocks import MX, SCHEMES, TENSOR, Block, BlockName, parse_block
from fp8convert.quant.recipes import DEFAULT_RECIPE, choose_recipe, parse_scale_dtype
from fp8convert.sizes import parse_size

PathLike = str | os.PathLike[str]
LEAST_SHARD = 1000


@dataclass(frozen=True, kw_only=True)
class Options:
    """As `convert` documents them."""

    recipe: str | None = None
    scheme: str | None = None
    block: BlockName = "auto"
    scale_dtype: str | None = None
    format: str | None = None
    engine: str | None = None
    keep: str | Iterable[str] = ()
    quantize: str | Iterable[str] = ()
    rules: PathLike | Document | None = None
    like: PathLike | None = None
    like_base: PathLike | None = None
    restore_mtp: bool = False
    kv_cache: str | None = None
    kv_scales: PathLike | None = None
    kv_text: PathLike | None = None
    round_to_bf16: bool = False
    max_shard_size: int | str | None = None
    base_model: str | None = None

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "Options":
        return cls(**{f.name: arguments[f.name] for f in fields(cls) if f.name in arguments})

    def choices(self) -> Choices:
        """All that needs no checkpoint is checked here, before one is opened."""
        for needing, needed in ("like_base", "like"), ("restore_mtp", "like"):
            if getattr(self, needing) and not getattr(self, needed):
                raise Fp8ConvertError(f"--{needing.replace('_', '-')} needs --{needed}. Add it.")
        if self.base_model and not re.fullmatch(
            r"\w[\w.-]*(/\w[\w.-]*)?", self.base_model, re.ASCII
        ):
            raise Fp8ConvertError(f"--base-model '{self.base_model}' is no Hub id. Give ORG/NAME.")
        _one_of("format", self.format, FORMATS)
        dtype = parse_scale_dtype(self.scale_dtype) if self.scale_dtype else None
        recipe, block = choose_recipe(self.recipe or DEFAULT_RECIPE, self.asked_block(), dtype)
        return Choices(
            recipe,
            block,
            self.format,
            engine_named(self.engine) if self.engine else None,
            as_patterns(self.keep),
            as_patterns(self.quantize),
            read_rules(self.rules),
            restore_mtp=self.restore_mtp,
            kv_cache=self.kv_cache,
            kv_scales=self._kv_scales(),
            round_to_bf16=self.round_to_bf16,
            max_shard_size=parse_shard_size(self.max_shard_size),
            base_model=self.base_model,
        )

    def asked_block(self) -> Block | None:
        _one_of("scheme", self.scheme, ["block", *SCHEMES])
        block = SCHEMES.get(self.scheme or "") if self.block == "auto" else parse_block(self.block)
        block = MX if self.scheme == "mx" and block == Block(*MX) else block
        if self.scheme and block and block.scheme != self.scheme:
            raise Fp8ConvertError(
                f"--block {block} is of the {block.scheme} scheme, not of {self.scheme}. Drop one "
                "of the two."
            )
        return block

    def _kv_scales(self) -> Any:
        _one_of("kv-cache", self.kv_cache, ["dynamic", "static"])
        given = sum(option is not None for option in (self.kv_scales, self.kv_text))
        if self.kv_cache != "static" and given:
            raise Fp8ConvertError("--kv-scales and --kv-text are for --kv-cache static. Add that.")
        if self.kv_cache == "static" and given != 1:
            raise Fp8ConvertError(
                "A static KV cache needs its scales from one place. Give --kv-scales FILE, or "
                "--kv-text FILE to calibrate them."
            )
        if self.kv_scales is None:
            return None
        return parse_kv_scales(user_files.read_numbers(self.kv_scales), str(self.kv_scales))


def _one_of(flag: str, value: str | None, allowed: Iterable[str]) -> None:
    if value is not None and value not in allowed:
        raise Fp8ConvertError(f"There is no --{flag} '{value}'. Give {' or '.join(allowed)}.")


def as_patterns(patterns: str | Iterable[str]) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def read_rules(rules: PathLike | Document | None) -> Document | None:
    if rules is None or isinstance(rules, dict):
        return rules and check_rules(rules, "the rules")
    return check_rules(user_files.read_document(rules), str(rules))


def parse_shard_size(size: int | str | None) -> int | None:
    if size is not None and parse_size(size) < LEAST_SHARD:
        raise Fp8ConvertError(f"--max-shard-size is {size} bytes. Give it a unit, as in 5GB.")
    return None if size is None else parse_size(size)


def parse_sizes(tp: int | None) -> list[int]:
    """The tensor-parallel sizes to try."""
    if tp is not None and tp < 1:
        raise Fp8ConvertError(f"--tp is {tp}. Give 1 or more.")
    return sorted({*USUAL_SIZES, tp or 1})


def plan_for(
    src: PathLike, options: Options, *, download: bool = False, calibrate: bool = False
) -> tuple[Conversion, JoinedFiles]:
    choices = options.choices()
    text = options.kv_text and user_files.read_text(options.kv_text)
    files = JoinedFiles(locate(src, download))
    source = read_source(files.members[0])
    if options.like:
        choices, note = _follow(options, choices, files)
        source = replace(source, notes=(*source.notes, note))
    conversion = plan_conversion(source, choices)
    if text and calibrate:  # only now that nothing else can be refused
        from fp8convert.inference.calibration import calibrate_kv_cache

        scales = calibrate_kv_cache(files, Inventory(source, choices.rules), text)
        conversion = plan_conversion(source, replace(choices, kv_scales=scales))
    return conversion, files


def _follow(options: Options, choices: Choices, files: JoinedFiles) -> tuple[Choices, Note]:
    """What the user has not chosen, the reference does."""
    from fp8convert.comparing import search  # few conversions need it, and all would wait

    assert options.like
    reference = Inventory(files.add(locate(options.like)), choices.rules)
    label = reference.source.origin.name
    if fault := like.fault_of_reference(reference):
        raise Fp8ConvertError(f"{label} cannot be followed. {fault} Give --like another FP8 model.")
    dtype = like.scale_dtype_of(reference)
    block = options.asked_block() or (None if options.scheme else parse_block(reference.block))
    name, how = options.recipe, "as you asked"
    if not name and options.like_base:
        base = Inventory(files.add(locate(options.like_base)), choices.rules)
        name, how = search.identify(files, base, reference)
    elif not name:
        name = like.assumed_recipe(dtype, block == MX or search.has_powers_of_two(files, reference))
        how = "which is assumed from its scales; --like-base finds it, and --recipe overrides it"
    # An explicit recipe keeps its own dtype where the reference's would not hold its scales.
    fits = block != MX and dtype in choose_recipe(name, block, None)[0].arithmetic.exact_dtypes
    stored = (
        parse_scale_dtype(options.scale_dtype) if options.scale_dtype else dtype if fits else None
    )
    recipe, block = choose_recipe(name, block, stored)
    same_scheme = (block.scheme if block else "block") == reference.block.scheme
    format = choices.format or (
        reference.declared.format if reference.declared and same_scheme else None
    )
    note = Note(f"Like {label}, with recipe {recipe.name}, {how}.")
    # Only transformers has a whole tensor's scale under that name.
    inverse = block == TENSOR == reference.block and any(
        s.name.endswith("_inv") for s in reference.scale_of.values()
    )
    engine = choices.engine or (engine_named("transformers") if inverse else None)
    return replace(
        choices, recipe=recipe, block=block, format=format, engine=engine, like=reference
    ), note
