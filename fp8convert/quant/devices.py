"""Turn `--device` into a back end. Each is imported only when chosen, as torch takes seconds."""

import os
import re
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass

from fp8convert.errors import Fp8ConvertError, shortage
from fp8convert.messages import did_you_mean, format_size
from fp8convert.quant.backend import Backend, Kernel
from fp8convert.quant.cpu import CpuBackend, runnable_versions

# A GPU takes half a second to start, and the disk limits it as it does the CPU. In
# benchmarks/cuda_command.py it loses at 4 GB and wins narrowly at 16.
GPU_WORTHWHILE_BYTES = 10_000_000_000

NO_BINDINGS = (
    "cuda-bindings is not installed. For an NVIDIA GPU, install fp8convert's `cuda` extra, or "
    "`cuda12` for a CUDA 12 driver."
)
ONLY_DEVICE = "It is the only one here."
NO_CPU_KERNEL = (
    "The C++ kernel is not installed, so the CPU runs the torch reference: the same bytes, but "
    "slow. Install a C++ compiler, then install fp8convert again."
)


@dataclass(frozen=True)
class Device:
    kind: str  # auto, cpu, cuda or reference
    indices: tuple[int, ...] = ()  # GPU indices; if empty, use the GPU for `local_rank`
    local_rank: int = 0


_ANY_GPU = Device("cuda")


def parse_device(device: object) -> Device:
    """Parse a name, or a `torch.device`."""
    text = str(device).replace("cpu:0", "cpu")
    if text in ("auto", "cpu", "reference"):
        return Device(text)
    if re.fullmatch(r"cuda(:\d{1,4}(, ?(cuda:)?\d{1,4})*)?", text):
        return Device("cuda", tuple(dict.fromkeys(map(int, re.findall(r"\d+", text)))))
    hint = did_you_mean(text.replace("gpu", "cuda"), ["auto", "cpu", "cuda", "reference"])
    raise Fp8ConvertError(
        f"'{text}' is not a device. {hint}Choose auto, cpu, cuda, cuda:N, cuda:N,M or reference."
    )


def shows_gpu() -> bool:
    """Look for NVIDIA's device file, or WSL's. Asking the driver would take half a second."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg")))


def open_reference() -> Backend:
    try:
        from fp8convert.quant.reference import ReferenceBackend
    except (ImportError, OSError) as error:
        message = shortage(error) or f"The reference needs torch ({error}). Install torch."
        raise Fp8ConvertError(message) from error
    return ReferenceBackend()


def open_cpu() -> Backend:
    versions = runnable_versions()
    return CpuBackend(versions[0]) if versions else open_reference()


def open_cuda(kernels: Collection[Kernel], device: Device = _ANY_GPU) -> list[Backend]:
    try:
        from fp8convert.quant.cuda import CudaBackend, Gpu, count_gpus
    except ImportError as error:
        raise Fp8ConvertError(NO_BINDINGS) from error
    with ExitStack() as opened:
        backends: list[Backend] = [
            opened.enter_context(closing(CudaBackend(Gpu(index), kernels, trusted=open_cpu())))
            for index in device.indices or [device.local_rank % count_gpus()]
        ]
        opened.pop_all()
    return backends


def open_backends(
    device: Device, kernels: Collection[Kernel], size: int
) -> tuple[list[Backend], str]:
    """Open back ends to run `kernels` on `size` source bytes. Also return why they were chosen."""
    if device.kind == "auto":
        if size < GPU_WORTHWHILE_BYTES:
            limit = format_size(GPU_WORTHWHILE_BYTES)
            reason = f"Below {limit}, a GPU would not repay its start-up."
            return [open_cpu()], reason if shows_gpu() else ONLY_DEVICE
        reason = "The source is large enough to hide the GPU's start-up."
        try:
            return open_cuda(kernels, device), reason
        except Fp8ConvertError as error:
            return [open_cpu()], f"No GPU is usable. {error}" if shows_gpu() else ONLY_DEVICE
    reason = "Chosen with --device."
    if device.kind != "cuda":
        return [{"cpu": open_cpu, "reference": open_reference}[device.kind]()], reason
    try:
        return open_cuda(kernels, device), reason
    except Fp8ConvertError as error:
        raise Fp8ConvertError(
            f"Cannot use --device cuda. {error} --device cpu writes the same bytes without a GPU."
        ) from error
