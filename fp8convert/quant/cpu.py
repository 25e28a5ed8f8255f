"""The CPU back end: kernels/cpu through ctypes, which releases the GIL for each call."""

import ctypes
from functools import cache

from fp8convert.quant.backend import Backend, Bits, Bytes, Kernel, Scales
from fp8convert.quant.installed import kernels_folder

VERSIONS = ("avx512", "avx2", "portable")  # fastest first


class _Job(ctypes.Structure):
    """kernels/cpu/job.h"""

    _fields_ = (
        ("weights", ctypes.c_void_p),
        ("codes", ctypes.c_void_p),
        ("scales", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("cols", ctypes.c_int64),
        ("block_rows", ctypes.c_int32),
        ("block_cols", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
        ("rule", ctypes.c_int32),
        ("floor", ctypes.c_float),
    )


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(kernels_folder() / "cpu.so"))
    except OSError:
        return None


def runnable_versions() -> list[str]:
    """The versions that were built and that this processor runs. None without the library."""
    checks = {version: getattr(_library(), f"fp8_runs_{version}", None) for version in VERSIONS}
    return [version for version, runs in checks.items() if runs and runs()]


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, version: str) -> None:
        self.detail = version
        self._quantize = getattr(_library(), f"fp8_quantize_{version}")
        self._quantize.restype = None

    def quantize_into(self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Scales) -> None:
        job = _Job(
            weights.ctypes.data,
            codes.ctypes.data,
            scales.ctypes.data,
            *weights.shape,
            *kernel.block,
            kernel.dtype,
            kernel.recipe.rule,
            kernel.recipe.floor,
        )
        self._quantize(ctypes.byref(job))
