"""What decides the bytes of a quantized weight: the recipe and the block."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fp8convert.errors import Fp8ConvertError

E4M3_MAX = 448.0


class ScaleRule(IntEnum):
    """How a scale comes from `a`, a block's largest magnitude. kernels/fp8.h has these numbers."""

    POWER_OF_TWO = 0  # a / 448, rounded up to a power of two
    QUOTIENT = 1  # a / 448


@dataclass(frozen=True)
class Recipe:
    name: str
    rule: ScaleRule
    # A smaller `a` counts as this, so that no scale is zero. With QUOTIENT it must be above
    # 2^-81: see `divide` in kernels/cuda/quantize.cu.
    floor: float

    @cached_property
    def least_scale(self) -> np.float32:
        """The scale of a block with nothing above the floor."""
        quotient = np.float32(self.floor) / np.float32(E4M3_MAX)
        if self.rule is ScaleRule.QUOTIENT:
            return quotient
        return np.float32(2.0 ** math.ceil(math.log2(quotient)))


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("ue8m0", ScaleRule.POWER_OF_TWO, floor=1e-4),
        Recipe("float", ScaleRule.QUOTIENT, floor=1e-4),
    )
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise Fp8ConvertError(f"There is no recipe '{name}'. Choose one of: {', '.join(RECIPES)}.")
    return RECIPES[name]


class Block(NamedTuple):
    """The weights that share one scale."""

    rows: int
    cols: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, cols] weight. Edge blocks may be cut short."""
        return -(-rows // self.rows), -(-cols // self.cols)


# The CUDA kernel halves a block among its threads, and holds all of it in registers.
BLOCK_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
BLOCK_COLS = (16, 32, 64, 128, 256)


def parse_block(size: str | tuple[int, int]) -> Block:
    """`128x128`, `128` for short, or a pair."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if found := re.fullmatch(r"(\d{1,3})(?:[xX,\u00d7](\d{1,3}))?", text.replace(" ", "")):
        block = Block(int(found[1]), int(found[2] or found[1]))
        if block.rows in BLOCK_ROWS and block.cols in BLOCK_COLS:
            return block
    raise Fp8ConvertError(
        f"'{text}' is not a block size that the kernels take. Give auto, or ROWSxCOLS such as "
        f"128x128: powers of two up to {BLOCK_COLS[-1]}, with at least {BLOCK_COLS[0]} columns."
    )
