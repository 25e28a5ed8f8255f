"""Turns `--device` into a back end. Each is imported only when chosen, as torch takes seconds."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.cpu import CpuBackend, runnable_versions
from fp8convert.sizes import format_size

# A GPU takes half a second to start, and the disk limits it as it does the CPU. In
# benchmarks/cuda_command.py it loses at 4 GB and wins narrowly at 16.
GPU_WORTHWHILE_BYTES = 10_000_000_000

NO_CPU_KERNEL = (
    "The C++ kernel is not installed, so the CPU runs the torch reference: the same bytes, but "
    "slow. Install a C++ compiler, then install fp8convert again."
)


@dataclass(frozen=True)
class Device:
    kind: str  # auto, cpu, cuda or reference
    index: int = 0


def parse_device(text: str) -> Device:
    if text in ("auto", "cpu", "reference"):
        return Device(text)
    if found := re.fullmatch(r"cuda(?::(\d{1,4}))?", text):
        return Device("cuda", int(found[1] or 0))
    raise Fp8ConvertError(f"'{text}' is not a device. Give auto, cpu, cuda, cuda:N or reference.")


def open_reference() -> Backend:
    try:
        from fp8convert.quant.reference import ReferenceBackend
    except (ImportError, OSError) as error:
        raise Fp8ConvertError(f"The reference needs torch ({error}). Install torch.") from error
    return ReferenceBackend()


def open_cpu() -> Backend:
    versions = runnable_versions()
    return CpuBackend(versions[0]) if versions else open_reference()


def open_cuda(kernels: Collection[Kernel], index: int = 0) -> Backend:
    try:
        from fp8convert.quant.cuda import CudaBackend
        from fp8convert.quant.gpu import Gpu
    except ImportError as error:
        raise Fp8ConvertError(
            "cuda-bindings is not installed. For an NVIDIA GPU, install fp8convert's `cuda` extra."
        ) from error
    return CudaBackend(Gpu(index), kernels, judge=open_cpu())


def open_backend(device: Device, kernels: Collection[Kernel], size: int) -> tuple[Backend, str]:
    """A back end that is ready to run `kernels` on a source of `size` bytes, and why that one."""
    if device.kind == "auto":
        if size < GPU_WORTHWHILE_BYTES:
            limit = format_size(GPU_WORTHWHILE_BYTES)
            return open_cpu(), f"Below {limit}, a GPU would not repay its start-up."
        try:
            return open_cuda(kernels), "The source is large enough to hide the GPU's start-up."
        except Fp8ConvertError as error:
            return open_cpu(), f"No GPU is usable. {error}"
    reason = "Chosen with --device."
    if device.kind != "cuda":
        return open_cpu() if device.kind == "cpu" else open_reference(), reason
    try:
        return open_cuda(kernels, device.index), reason
    except Fp8ConvertError as error:
        raise Fp8ConvertError(
            f"Cannot use --device cuda. {error} --device cpu writes the same bytes without a GPU."
        ) from error
