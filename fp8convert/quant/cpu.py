"""The CPU back end: kernels/cpu through ctypes, which releases the GIL for each call."""

import ctypes
import struct
from functools import cache
from typing import Any

from numpy.typing import NDArray

from fp8convert.quant.backend import Backend, Kernel, Operands, kernels_folder
from fp8convert.quant.dtypes import Bits, Bytes
from fp8convert.quant.schemes import E2M1, E4M3, WHOLE

VERSIONS = ("avx512", "avx2", "portable")  # fastest first
COMPILED = E4M3, E2M1  # any other element runs on the reference
_COMPILED_DTYPES = {element.dtype for element in COMPILED}

_JOB = struct.Struct("PPPqqiii iiifffii P")  # kernels/cpu/job.h, with recipe.h in its middle


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(kernels_folder() / "cpu.so"))
    except OSError:
        return None


def runnable_versions() -> list[str]:
    """Return the built versions that this processor can run. Empty without the library."""
    checks = {version: getattr(library(), f"fp8_runs_{version}", None) for version in VERSIONS}
    return [version for version, runs in checks.items() if runs and runs()]


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, version: str) -> None:
        self.detail = version
        self._quantize, self._dequantize, self._requantize = (
            getattr(library(), f"fp8_{name}_{version}")
            for name in ("quantize", "dequantize", "requantize")
        )

    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, given: float | None = None
    ) -> None:
        if not _is_compiled(kernel):
            _reference().run(kernel, weights, codes, scales, given)
            return
        number = None if given is None else ctypes.c_float(given)
        pointer = 0 if number is None else ctypes.addressof(number)
        job = packed_job(kernel, codes, scales, address_of(weights), pointer)
        (self._dequantize if kernel.inverse else self._quantize)(job)

    def requantize(self, source: Operands, target: Operands, given: float | None = None) -> None:
        # A whole row may be longer than the kernel's panel.
        fits = target.kernel.block.cols != WHOLE and target.kernel.element == E4M3
        if not (fits and _is_compiled(source.kernel)):
            super().requantize(source, target, given)
        else:
            self._requantize(packed_job(*source), packed_job(*target))


def _is_compiled(kernel: Kernel) -> bool:
    return kernel.element.dtype in _COMPILED_DTYPES


def _reference() -> Backend:
    from fp8convert.quant.reference import ReferenceBackend  # which imports torch

    return ReferenceBackend()


def packed_job(
    kernel: Kernel, codes: Bytes, scales: Bits, weights: int = 0, given: int = 0
) -> bytes:
    """Pack the job with `struct`, which is five times faster than a ctypes structure."""
    rows, cols = codes.shape
    places = weights, address_of(codes), address_of(scales)
    return _JOB.pack(
        *places,
        rows,
        cols << kernel.element.packed,
        *kernel.block,
        kernel.dtype,
        *kernel.arithmetic.fields,
        given,
    )


def address_of(array: NDArray[Any]) -> int:
    """Return a writable, C-contiguous array's address, three times faster than `array.ctypes`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]


_COPIED_BYTES = 1 << 15  # below it, copying is quicker than a foreign call
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def same_bytes(a: Bits, b: Bits) -> bool:
    """Compare two C-contiguous arrays. numpy would build a third, and is several times slower."""
    if a.nbytes < _COPIED_BYTES:
        return a.tobytes() == b.tobytes()
    return a.nbytes == b.nbytes and not _memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
