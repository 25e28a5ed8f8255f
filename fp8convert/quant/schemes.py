"""How a weight is quantized: its element type, the blocks that share a scale, and the scales."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import did_you_mean
from fp8convert.quant.aliases import ALIASES, alias_of
from fp8convert.quant.arithmetic import LARGEST_SCALE, Arithmetic
from fp8convert.quant.dtypes import Bits, Dtype, Floats, ScaleDtype, largest
from fp8convert.quant.recipes import DEFAULT_RECIPE, Recipe, names_in_recipe, recipe_named

WHOLE = -1  # a block side that spans the weight's whole dimension


@dataclass(frozen=True)
class Element:
    """The number format of the codes: a small float, with its sign in the top bit."""

    name: str
    dtype: str  # in a safetensors header
    torch_dtype: str
    exponent_bits: int
    mantissa_bits: int
    maximum: float  # codes above it are not finite

    @cached_property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @cached_property
    def packed(self) -> bool:
        """Whether two codes share a byte. The even column's is the low nibble."""
        return self.bits == 4

    def unpack(self, stored: Bits) -> Bits:
        """Return one byte for each code."""
        if not self.packed:
            return stored
        pairs = stored.astype(np.uint16)
        return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)

    @cached_property
    def values(self) -> Floats:
        """The value of each code."""
        exponents, mantissas = divmod(np.arange(1 << self.bits - 1), 1 << self.mantissa_bits)
        bias = (1 << self.exponent_bits - 1) - 1
        fractions = (exponents > 0) + mantissas / (1 << self.mantissa_bits)
        magnitudes = np.ldexp(fractions, np.maximum(exponents, 1) - bias).astype(np.float32)
        magnitudes[magnitudes > self.maximum] = np.nan
        return np.concatenate([magnitudes, -magnitudes])

    @cached_property
    def _top_code(self) -> int:
        return int(np.nanargmax(self.values))

    def has_nan(self, codes: Bits) -> bool:
        if self.packed:
            return False
        # The signed max finds the largest positive code, and the unsigned max the most negative.
        top = max(largest(codes.view(np.int8)), largest(codes) - 0x80)
        return top > self._top_code


E4M3 = Element("e4m3", "F8_E4M3", "float8_e4m3fn", 4, 3, maximum=448.0)
E2M1 = Element("e2m1", "F4", "uint8", 2, 1, maximum=6.0)
ELEMENTS = {element.dtype: element for element in [E4M3, E2M1]}


class Block(NamedTuple):
    """The weights that share one scale."""

    rows: int
    cols: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """Return the scale shape for a [rows, cols] weight. Edge blocks may be partial."""
        return (
            1 if self.rows == WHOLE else -(-rows // self.rows),
            1 if self.cols == WHOLE else -(-cols // self.cols),
        )

    @property
    def unit(self) -> "Block":
        """The smallest tile. A block with a WHOLE side is larger, and is processed in pieces."""
        if WHOLE not in self:
            return self
        return Block(
            1 if self.rows == WHOLE else self.rows, 64 if self.cols == WHOLE else self.cols
        )

    @property
    def has_kernel(self) -> bool:
        """Whether the kernels can quantize with this block size. They can dequantize any size."""
        return self in (CHANNEL, TENSOR) or (self.rows in BLOCK_ROWS and self.cols in BLOCK_COLS)


CHANNEL, TENSOR, ONE_WEIGHT = Block(1, WHOLE), Block(WHOLE, WHOLE), Block(1, 1)
BLOCK_128 = Block(128, 128)  # the only size that every engine takes

# The CUDA kernel halves a block among its threads, and holds all of it in registers.
BLOCK_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
BLOCK_COLS = (16, 32, 64, 128, 256)

# Keyed by safetensors dtype. We write the first name listed for each; fp16 is only read.
SCALE_DTYPES = {
    "F32": ScaleDtype.FP32,
    "F16": ScaleDtype.FP32,
    "BF16": ScaleDtype.BF16,
    "F8_E8M0": ScaleDtype.E8M0,
    "U8": ScaleDtype.E8M0,
    "F8_E4M3": ScaleDtype.E4M3,
}


_LARGEST_SCALE_BITS = np.float32(LARGEST_SCALE).view(np.uint32)
_LEAST_E8M0_BITS = np.float32(2.0**-127).view(np.uint32)  # a subnormal, so it has a mantissa


@dataclass(frozen=True)
class Scheme:
    """How one weight is quantized."""

    name: str  # as in --scheme
    element: Element
    block: Block
    scale_dtype: str = "F32"  # one of SCALE_DTYPES
    recipe: Arithmetic | None = None  # None for a stored weight, whose recipe is not known
    fixed_scales: bool = False  # its standard allows no other scale dtype
    has_global_scale: bool = False  # one more scale, for the weights that engines fuse
    divides: bool = False  # that scale is stored as a divisor, and not as a multiplier
    slabs: int = 1  # the weight is a stack of this many matrices, each with its own blocks
    shared: bool = False  # the shards of a table have one scale between them

    def __hash__(self) -> int:  # quick, since each strip looks up its kernel by the scheme
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Of numbers only, so that it stays right in another process that unpickles it."""
        return hash((self.block, self.recipe.fields if self.recipe else ()))

    def __str__(self) -> str:
        return str(self.block) if self.is_block else self.name

    @property
    def is_block(self) -> bool:
        """Whether it is the block scheme, the only one with a configurable block size."""
        return self.name == BLOCK_FP8.name

    @cached_property
    def plain(self) -> "Scheme":
        """The scheme as --scheme and --block would choose it, without how it is stored."""
        return SCHEMES[self.name].with_block(self.block)

    def with_block(self, block: Block) -> "Scheme":
        return replace(self, block=block)

    def with_recipe(self, recipe: Arithmetic) -> "Scheme":
        names = (name for name, dtype in SCALE_DTYPES.items() if dtype is recipe.scale_dtype)
        stored = self.scale_dtype if self.fixed_scales else next(names)
        return replace(self, recipe=recipe, scale_dtype=stored)

    def widen(self, scales: Bits) -> Floats:
        """Decode its stored scales to float32."""
        if self.scale_dtype == E4M3.dtype:
            return E4M3.values.take(scales)
        dtype = Dtype.F16 if self.scale_dtype == "F16" else SCALE_DTYPES[self.scale_dtype]
        return dtype.widen(scales)

    def can_store(self, scales: Floats) -> NDArray[np.bool_]:
        """Return a mask of another checkpoint's scales that this scheme can store unchanged."""
        dtype, bits = SCALE_DTYPES[self.scale_dtype], scales.view(np.uint32)
        powers = self.recipe and self.recipe.has_powers_of_two
        lost = (1 << (ScaleDtype.E8M0 if powers else dtype).shift) - 1  # bits of the mantissa
        usable = bits - np.uint32(1) < _LARGEST_SCALE_BITS  # neither zero nor negative
        return np.asarray((bits & lost == 0) & usable | (bits == _LEAST_E8M0_BITS))


BLOCK_FP8 = Scheme("block", E4M3, BLOCK_128)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        BLOCK_FP8,
        Scheme("channel", E4M3, CHANNEL),
        Scheme("tensor", E4M3, TENSOR),
        # Engines hold these e8m0 scales as plain bytes, and would convert any other dtype by value.
        Scheme("mx", E4M3, Block(1, 32), "U8", fixed_scales=True),
        Scheme("mxfp4", E2M1, Block(1, 32), "U8", fixed_scales=True),
        Scheme("nvfp4", E2M1, Block(1, 16), E4M3.dtype, fixed_scales=True, has_global_scale=True),
    )
}
MXFP4, NVFP4 = SCHEMES["mxfp4"], SCHEMES["nvfp4"]

BlockName = str | int | tuple[int, int]


def parse_scheme(size: BlockName) -> Scheme:
    """Parse `128x128`, `128` for short, a pair, or the name of a scheme that has only one block."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if alias := alias_of(text):
        text = alias.block or alias.scheme
    for name, scheme in SCHEMES.items():
        whole_rows = scheme.block.cols == WHOLE and text == str(scheme.block)
        if whole_rows or (text == name and not scheme.is_block):
            return scheme
    found = re.fullmatch(r"(\d{1,3})(?:[xX,\u00d7](\d{1,3}))?", text.replace(" ", ""))
    if found and (block := Block(int(found[1]), int(found[2] or found[1]))).has_kernel:
        return BLOCK_FP8.with_block(block)
    names = (name for name in (*SCHEMES, *ALIASES, "auto") if name not in (BLOCK_FP8.name, text))
    hint = did_you_mean(text, names) if text[:1].isalpha() and text != BLOCK_FP8.name else ""
    raise Fp8ConvertError(
        f"'{text}' is not a block size that the kernels take. {hint}Give ROWSxCOLS, such as "
        f"128x128: powers of two up to {BLOCK_COLS[-1]}, with at least {BLOCK_COLS[0]} columns."
    )


def are_powers_of_two(scales: Floats) -> NDArray[np.bool_]:
    return np.asarray(np.frexp(scales)[0] == 0.5)


def scheme_in_name(recipe: str) -> str | None:
    """Return the scheme that a recipe such as `torchao-mx` brings, if it does."""
    first, *others = names_in_recipe(recipe)
    ending = first.rpartition("-")[2]
    return ending if ending in SCHEMES and not others else None


def choose_recipe(
    name: str, scheme: Scheme | None, dtype: ScaleDtype | None
) -> tuple[Recipe, Scheme]:
    """Return the recipe and its scheme with scales in `dtype`, which must hold them exactly.

    Without a scheme, a recipe such as `torchao-mx` brings its own, and any other gets 128x128.
    """
    recipe = recipe_named(name, scheme.name if scheme else scheme_in_name(name) or "")
    scheme = scheme or SCHEMES.get(recipe.name.rpartition("-")[2], BLOCK_FP8)
    arithmetic, exact = recipe.arithmetic, recipe.arithmetic.exact_dtypes
    if scheme.fixed_scales:
        fixed = SCALE_DTYPES[scheme.scale_dtype]
        if fixed not in exact or dtype not in (None, fixed):
            powers = f", which are powers of two. Choose a recipe such as {DEFAULT_RECIPE} or "
            step = ". Choose" if scheme.element.packed else f"{powers}torchao-mx, and"
            raise Fp8ConvertError(
                f"The {scheme.name} scheme has {fixed} scales{step} no other scale dtype."
            )
        dtype = fixed
    dtype = dtype or arithmetic.scale_dtype
    if dtype not in exact:
        other = "float-bf16 or qwen" if dtype is ScaleDtype.BF16 else DEFAULT_RECIPE
        raise Fp8ConvertError(
            f"Storing the scales of recipe {recipe.name} as {dtype} would change their values. "
            f"Store them as {' or '.join(map(str, exact))}, or choose a recipe such as {other}."
        )
    arithmetic = replace(arithmetic, scale_dtype=dtype)
    return replace(recipe, arithmetic=arithmetic), scheme.with_recipe(arithmetic)
