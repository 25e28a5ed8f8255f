"""Compile kernels/cuda with NVRTC, which needs no toolkit, and cache the result."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from fp8convert.arguments import expand
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.quant.backend import Kernel, kernels_folder
from fp8convert.quant.schemes import WHOLE

# Each float32 operation rounds once, as on the CPU.
_EXACT = ("--fmad=false", "--prec-div=true", "--ftz=false")
# Up to 13.1, NVRTC would take a generic lambda for host code and refuse it. Warnings would
# bury the cause of an error.
_LANGUAGE = ("--std=c++17", "--device-as-default-execution-space", "--disable-warnings")
_HEADERS = ("fp8.h", "recipe.h", "fp4.h", "feedback.h", "runs.h")


@dataclass(frozen=True)
class KernelVariant:
    """One compiled form of the kernel."""

    kernel: Kernel
    arch: int  # 90 for sm_90
    hardware_cast: bool
    inputs: int = 1  # the most matrices in one launch

    @property
    def source(self) -> str:
        if self.kernel.inverse:
            return "dequantize.cu"
        if self.kernel.element.packed:
            return "quantize_fp4.cu"
        return "quantize_rows.cu" if self.kernel.block.cols == WHOLE else "quantize_blocks.cu"

    @property
    def run(self) -> int:
        """Neighbouring weights that a thread moves at once."""
        size = self.kernel.dtype.bits.itemsize
        if self.kernel.inverse:
            return 16 // size  # one store, so that a warp's has no gaps
        if self.kernel.element.packed:
            return 16
        # In a block of one row a thread has only one run, which must repay the scale's arithmetic.
        return 32 // size if self.passes == 1 else 8

    @property
    def passes(self) -> int:
        """Runs that a thread has in flight, to keep the memory bus busy."""
        block = self.kernel.block
        return 4 if self.kernel.inverse or block.cols == WHOLE else min(block.rows, 8)

    @property
    def team(self) -> int:
        """Threads for one block."""
        block = self.kernel.block
        if self.kernel.inverse or block.cols == WHOLE:
            return 256
        return block.rows * block.cols // (self.run * self.passes)

    @property
    def threads(self) -> int:
        # Threads with few runs each come in larger thread blocks, which take time to start.
        return max(self.team, 128 if self.kernel.block.rows >= 8 else 256)

    def grid(self, rows: int, cols: int) -> int:
        """Return the number of thread blocks for one matrix."""
        if self.kernel.inverse:
            down, across, team = -(-rows // self.passes), -(-cols // self.run), 1
        else:
            (down, across), team = self.kernel.block.grid(rows, cols), self.team
        if down * across >= 1 << 32:  # the kernels count them in 32 bits
            raise Fp8ConvertError(f"{rows}x{cols} is too large for one launch. Split the tensor.")
        return -(-down * across * team // self.threads)

    @property
    def macros(self) -> list[str]:
        fields = self.kernel.arithmetic.fields
        recipe = (f"{f.hex()}f" if isinstance(f, float) else str(int(f)) for f in fields)
        return [
            f"-DDTYPE={self.kernel.dtype.value}",
            f"-DRECIPE={','.join(recipe)}",
            f"-DBLOCK_ROWS={self.kernel.block.rows}",
            f"-DBLOCK_COLS={self.kernel.block.cols}",
            f"-DRUN={self.run}",
            f"-DPASSES={self.passes}",
            f"-DTEAM={self.team}",
            f"-DTHREADS={self.threads}",
            f"-DINPUTS={self.inputs}",
            f"-DHARDWARE_CAST={int(self.hardware_cast)}",
        ]


@dataclass(frozen=True)
class PanelVariant:
    """One compiled form of calibrated rounding's step."""

    format: int  # a PanelKind of feedback.py
    arch: int
    source = "round_panel.cu"
    threads = 64  # a thread takes a row, and larger thread blocks would leave multiprocessors idle

    @property
    def macros(self) -> list[str]:
        return [f"-DFORMAT={int(self.format)}", f"-DTHREADS={self.threads}"]


def version() -> tuple[int, int]:
    """Return the NVRTC version in use: one already in the process, else the newest wheel's."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # the bindings load the library at the first call
        raise Fp8ConvertError(
            "NVRTC, CUDA's run-time compiler, is missing. Install fp8convert's `cuda` extra, or "
            "`cuda12` for a CUDA 12 driver."
        ) from error
    return major, minor


def check_driver(cuda_version: int) -> None:
    """Check that the driver can load NVRTC's output: its own major version, or an earlier one.

    `cuda_version` is the driver's: 12080 for CUDA 12.8.
    """
    (major, minor), supported = version(), cuda_version // 1000
    if major > supported:
        instead = ", or install fp8convert's `cuda12` extra and uninstall nvidia-cuda-nvrtc"
        raise Fp8ConvertError(
            f"NVRTC {major}.{minor} needs a driver for CUDA {major}, and this one is for CUDA "
            f"{supported}.{cuda_version % 1000 // 10}. Upgrade the NVIDIA driver"
            f"{instead if supported == 12 else ''}."
        )


def cubin(variant: KernelVariant | PanelVariant) -> bytes:
    """Return the variant's machine code, from the cache if it has an intact copy."""
    with explained("read the CUDA source; install fp8convert again"):
        source, *headers = (
            (kernels_folder() / name).read_bytes() for name in (variant.source, *_HEADERS)
        )
    options = [f"--gpu-architecture=sm_{variant.arch}", *_LANGUAGE, *_EXACT, *variant.macros]
    key = hashlib.sha256(repr((source, headers, options, version())).encode())
    cache = os.environ.get("XDG_CACHE_HOME") or expand("~/.cache")
    path = Path(cache, "fp8convert", f"{key.hexdigest()[:32]}.kernel")

    # The driver may crash on damaged code, so a file starts with the digest of the rest. That also
    # makes it safe for two processes to write one at once. A cache that fails only costs time.
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    code = _compile(source, headers, options)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(code).digest() + code)
    return code


def _compile(source: bytes, headers: list[bytes], options: list[str]) -> bytes:
    names = [name.encode() for name in _HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernel.cu", len(names), headers, names)

    def output(size_of: Any, read: Any) -> bytes:
        buffer = bytearray(size_of(program)[1])
        read(program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            reason = log.decode(errors="replace").strip("\0\n")
            raise Fp8ConvertError(
                f"NVRTC cannot compile the kernel for this GPU ({reason}). Upgrade NVRTC."
            )
        return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
