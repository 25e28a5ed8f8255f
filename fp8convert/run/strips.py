"""Cuts jobs into strips: pieces that fit one buffer and depend on no other piece."""

from collections.abc import Iterator
from dataclasses import dataclass

from fp8convert.planning.plan import Copy, Job, Quantize
from fp8convert.quant.backend import Kernel

ALIGNMENT = 64  # of the weights, the codes and the scales in a buffer


@dataclass(frozen=True, slots=True)
class CopyStrip:
    job: Copy
    start: int  # in the tensor's bytes
    size: int


@dataclass(frozen=True, slots=True)
class BlockStrip:
    """Whole rows of blocks or, of a weight too wide for that, a run of blocks in one row."""

    job: Quantize
    row: int
    rows: int
    col: int
    cols: int

    @property
    def size(self) -> int:
        return self.rows * self.cols * self.job.kernel.dtype.bits.itemsize


Strip = CopyStrip | BlockStrip


def buffer_needed(kernel: Kernel, rows: int, cols: int) -> int:
    """Bytes for [rows, cols] weights, their codes and their scales."""
    down, across = kernel.block.grid(rows, cols)
    return rows * cols * (kernel.dtype.bits.itemsize + 1) + 4 * down * across + 2 * ALIGNMENT


def cut(job: Job, strip_bytes: int, buffer_bytes: int) -> Iterator[Strip]:
    size = job.tensor.size
    if isinstance(job, Copy):
        step = strip_bytes // ALIGNMENT * ALIGNMENT
        for start in range(0, size, step):
            yield CopyStrip(job, start, min(step, size - start))
    elif size:
        rows, cols = job.tensor.shape
        block = job.kernel.block
        block_rows = min(block.rows, rows)
        row_of_blocks = buffer_needed(job.kernel, block_rows, cols)
        height, width = block.rows * max(strip_bytes // row_of_blocks, 1), cols
        if row_of_blocks > buffer_bytes:
            width = block.cols * (buffer_bytes // buffer_needed(job.kernel, block_rows, block.cols))
        for row in range(0, rows, height):
            for col in range(0, cols, width):
                yield BlockStrip(job, row, min(height, rows - row), col, min(width, cols - col))
