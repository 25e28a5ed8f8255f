"""The interface that the reference, the CPU and CUDA share, and the self-check of a back end."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.arithmetic import Arithmetic, Cast, ScaleRule
from fp8convert.quant.dtypes import Bits, Bytes, Dtype, Floats, ScaleDtype
from fp8convert.quant.schemes import CHANNEL, E4M3, TENSOR, WHOLE, Block, Element, Scheme


@dataclass(frozen=True)
class Kernel:
    """One quantize or dequantize operation. Every back end gives the same bits."""

    dtype: Dtype
    block: Block
    arithmetic: Arithmetic
    inverse: bool = False  # it dequantizes
    element: Element = E4M3

    @staticmethod
    @cache
    def to_quantize(dtype: Dtype, scheme: Scheme) -> "Kernel":
        assert scheme.recipe
        return Kernel(dtype, scheme.block, scheme.recipe, element=scheme.element).runnable

    @staticmethod
    @cache
    def to_dequantize(
        dtype: Dtype, block: Block, scales: ScaleDtype = ScaleDtype.FP32, element: Element = E4M3
    ) -> "Kernel":
        cast = Cast.EVEN if element.packed else Cast.TO_E4M3
        arithmetic = Arithmetic(ScaleRule.QUOTIENT, scale_dtype=scales, cast=cast)
        return Kernel(dtype, block, arithmetic, True, element)

    @property
    def runnable(self) -> "Kernel":
        """The kernel to launch: per-tensor quantization runs per row, given the tensor's amax."""
        return replace(self, block=CHANNEL) if self.block == TENSOR and not self.inverse else self

    @property
    def scale_bits(self) -> np.dtype[np.unsignedinteger[Any]]:
        return self.arithmetic.scale_dtype.bits


class Operands(NamedTuple):
    """Codes and their scales, with the kernel that reads or writes them."""

    kernel: Kernel
    codes: Bytes
    scales: Bits

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the weights."""
        rows, cols = self.codes.shape
        return rows, cols << self.kernel.element.packed


class Backend(ABC):
    """Run kernels on host arrays. Any number of threads may call one back end at once."""

    name: str  # cpu, cuda or reference
    detail: str  # the instruction set or the card
    strip_bytes: int = 3 << 20  # of weights, codes and scales; below it, Python's share grows

    def allocate(self, size: int) -> Bytes:
        """Allocate the memory that is fastest for this back end. It outlasts `close`."""
        spare = np.empty(size + 63, np.uint8)
        return spare[-spare.ctypes.data % 64 :][:size]

    @abstractmethod
    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, given: float | None = None
    ) -> None:
        """Fill `codes` and `scales` or, for an inverse kernel, `weights`.

        All three arrays are 2-D, C-contiguous and not empty. A block with a NaN or an infinity gets
        a NaN scale and arbitrary codes. A block that is larger than one call goes through a CHANNEL
        kernel piece by piece, with its amax as `given`.

        For FP4, rows hold whole groups, and `codes` are packed. NVFP4 is `given` its global scale.
        """

    def requantize(self, source: Operands, target: Operands, given: float | None = None) -> None:
        """Fill `target` from the fp32 values of `source`. The rules of `run` apply."""
        weights = self.dequantize(*source)
        self.run(target.kernel, weights, target.codes, target.scales, given)

    def quantize(
        self, kernel: Kernel, weights: Bits, given: float | None = None
    ) -> tuple[Bytes, Bits]:
        codes = np.empty((len(weights), weights.shape[1] >> kernel.element.packed), np.uint8)
        scales = np.empty(kernel.block.grid(*weights.shape), kernel.scale_bits)
        self.run(kernel, np.ascontiguousarray(weights), codes, scales, given)
        return codes, scales

    def dequantize(self, kernel: Kernel, codes: Bytes, scales: Bits) -> Bits:
        weights = np.empty(Operands(kernel, codes, scales).shape, kernel.dtype.bits)
        self.run(kernel, weights, np.ascontiguousarray(codes), np.ascontiguousarray(scales))
        return weights

    def close(self) -> None:  # noqa: B027 (only a GPU holds anything)
        """Release the back end's resources."""


def probe(dtype: Dtype, rows: int, cols: int) -> Bits:
    """Return test weights of both signs over about 20 binades: ties, subnormal codes, underflow.

    The magnitudes fall from the largest finite one in the first column to zero in the last.
    """
    binade = dtype.infinity & -dtype.infinity
    top = np.linspace(dtype.infinity - 1, 0, cols).astype(np.int64)
    count = np.arange(rows * cols, dtype=np.int64).reshape(rows, cols)
    scattered = count * 2654435761  # a prime near 2^32 / golden ratio, so residues spread evenly
    magnitudes = np.maximum(top - scattered % (20 * binade), 0)
    return np.array(magnitudes + (scattered >> 31 & 1) * dtype.sign, dtype.bits)


def self_check(backend: Backend, trusted: Backend, kernel: Kernel) -> None:
    """Refuse a back end that differs from `trusted`. Kernels take another path at an odd width."""
    block = kernel.block
    rows, cols = (64, 512) if block.cols == WHOLE else (block.rows + 3, block.cols * 8)
    for width in cols, cols + (block.cols if kernel.element.packed else 5):
        found, right = (_results(each, kernel, rows, width) for each in (backend, trusted))
        for what, got in found.items():
            if len(wrong := np.argwhere(got != right[what])):
                at = tuple(wrong[0].tolist())
                task = "dequantizing" if kernel.inverse else kernel.arithmetic.formula
                raise Fp8ConvertError(
                    f"The {backend.name} back end ({backend.detail}) failed its self-check: {what} "
                    f"{list(at)} is {got[at]:#x}, not {right[what][at]:#x}, for {task} with "
                    f"{kernel.dtype.name} in {block} blocks. Please report this."
                )


def _results(backend: Backend, kernel: Kernel, rows: int, cols: int) -> dict[str, Bits]:
    if kernel.inverse:
        packed = kernel.element.packed
        codes = np.resize(np.r_[0:0x7F, 0x80:0xFF].astype(np.uint8), (rows, cols >> packed))
        floats = probe(Dtype.F32, *kernel.block.grid(rows, cols)) & 0x7FFFFFFF
        stored = floats >> kernel.arithmetic.scale_dtype.shift
        return {"weight": backend.dequantize(kernel, codes, stored.astype(kernel.scale_bits))}
    # Whole rows get the probe's transpose, or they would all have the same scale.
    whole = kernel.block.cols == WHOLE
    weights = probe(kernel.dtype, cols, rows).T if whole else probe(kernel.dtype, rows, cols)
    given, recipe = None, kernel.arithmetic
    if recipe.has_global_scale:  # its scales span only 18 binades
        weights = _bits_in(kernel.dtype, Dtype.F16.widen(probe(Dtype.F16, rows, cols)))
        given = recipe.own_form(recipe.multiplier(kernel.dtype.amax(weights)))
    codes, scales = backend.quantize(kernel, weights, given)
    return {"scale": scales, "code": codes}


def _bits_in(dtype: Dtype, values: Floats) -> Bits:
    if dtype is Dtype.F16:
        return values.astype(np.float16).view(np.uint16)
    return ScaleDtype(dtype.bits.itemsize).narrow(values)


@cache
def kernels_folder() -> Path:
    """Return the folder with the CUDA source and, if there was a C++ compiler, the CPU library.

    It is inside the package, unless the package was imported from a checkout: then it is inside
    the installed copy, further down the path.
    """
    roots = [Path(__file__).parents[2], *map(Path, sys.path)]
    folders = [root / "fp8convert" / "_kernels" for root in roots]
    return next((folder for folder in folders if folder.is_dir()), folders[0])
