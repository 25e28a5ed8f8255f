"""Which weights share one scale."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from fp8convert.errors import Fp8ConvertError

WHOLE = -1  # as a side of a block: all of the weight's


@dataclass(frozen=True, slots=True)
class Block:
    rows: int
    cols: int
    mx: bool = False  # MXFP8 is more than its size: it has its own scale dtype and config

    def __iter__(self) -> Iterator[int]:
        return iter((self.rows, self.cols))

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}" if self.scheme == "block" else self.scheme

    @property
    def scheme(self) -> str:
        return next((name for name, block in SCHEMES.items() if block == self), "block")

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        """The shape of the scales of a [rows, cols] weight. Edge blocks may be cut short."""
        return (
            1 if self.rows == WHOLE else -(-rows // self.rows),
            1 if self.cols == WHOLE else -(-cols // self.cols),
        )


CHANNEL, TENSOR, MX = Block(1, WHOLE), Block(WHOLE, WHOLE), Block(1, 32, mx=True)
SCHEMES = {"channel": CHANNEL, "tensor": TENSOR, "mx": MX}
PORTABLE = Block(128, 128)  # the only size that every engine takes

# The CUDA kernel halves a block among its threads, and holds all of it in registers.
BLOCK_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
BLOCK_COLS = (16, 32, 64, 128, 256)

BlockName = str | int | tuple[int, int] | Block


def parse_block(size: BlockName) -> Block:
    """`128x128`, `128` for short, a pair, or the name of a scheme that has only one block."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    for name, block in SCHEMES.items():
        if text == name or (block.cols == WHOLE and text == f"{block.rows}x{block.cols}"):
            return block
    if found := re.fullmatch(r"(\d{1,3})(?:[xX,\u00d7](\d{1,3}))?", text.replace(" ", "")):
        block = Block(int(found[1]), int(found[2] or found[1]))
        if block.rows in BLOCK_ROWS and block.cols in BLOCK_COLS:
            return block
    raise Fp8ConvertError(
        f"'{text}' is not a block size that the kernels take. Give ROWSxCOLS, such as "
        f"128x128: powers of two up to {BLOCK_COLS[-1]}, with at least {BLOCK_COLS[0]} columns."
    )
