"""The CUDA back end: upload host arrays, run a kernel and download, all through the driver API.

Each calling thread has its own stream and device memory, and `allocate` gives pinned memory. So
one thread's upload, another's kernel and a third's download run at the same time.
"""

import ctypes
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from cuda.bindings import driver

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Kernel, Operands, self_check
from fp8convert.quant.cpu import COMPILED
from fp8convert.quant.dtypes import Bits, Bytes
from fp8convert.quant.nvrtc import KernelVariant, PanelVariant, check_driver, cubin

OLDEST_ARCH = 80
FIRST_ARCH_WITH_CAST = 89
MOST_INPUTS = 384  # their addresses fit in the 4 kB limit on a launch's arguments

# The types of the kernels' arguments. A structure needs none.
_TYPES = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def call(function: str, *arguments: Any) -> Any:
    """Call a driver function and return its result. Raise our own error if it fails."""
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # the bindings load the library at the first call
        raise Fp8ConvertError(
            "No NVIDIA driver is installed."
            if function == "cuInit"
            else f"The NVIDIA driver lacks {function}. Upgrade it."
        ) from error
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise Fp8ConvertError("The NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES.")
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise Fp8ConvertError(
            "The GPU is out of memory. Lower --max-memory or --threads, free the GPU, or use "
            "--device cpu."
        )
    if status:
        raise Fp8ConvertError(
            f"CUDA's {function} failed with {status.name}. Check the GPU with nvidia-smi."
        )
    return results[0] if results else None


def count_gpus() -> int:
    call("cuInit", 0)
    return int(call("cuDeviceGetCount"))


class Gpu:
    def __init__(self, index: int = 0, *, software_cast: bool = False) -> None:
        """`software_cast` forces the sm_80 code path, so that a newer card can test it."""
        if index >= (count := count_gpus()):
            raise Fp8ConvertError(f"There is no cuda:{index}; the last GPU is cuda:{count - 1}.")
        self._device = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.arch = 10 * self._capability("MAJOR") + self._capability("MINOR")
        if self.arch < OLDEST_ARCH:
            raise Fp8ConvertError(
                f"The {self.name} is sm_{self.arch}; the kernel needs sm_{OLDEST_ARCH} or later."
            )
        check_driver(call("cuDriverGetVersion"))
        self.hardware_cast = self.arch >= FIRST_ARCH_WITH_CAST and not software_cast
        # The primary context is torch's too, so its pointers and streams are valid here.
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._modules: list[Any] = []
        self._launchers: dict[tuple[Kernel, bool], Launcher] = {}

    def _capability(self, part: str) -> int:
        name = f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"
        attribute = getattr(driver.CUdevice_attribute, name)
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    def __enter__(self) -> None:
        """Make the context current in this thread, which every call below needs."""
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def load(self, kernel: Kernel, many: bool = False) -> "Launcher":
        """Load the kernel, compiling it if needed. With `many`, it takes a list of matrices."""
        key = kernel, many
        if key not in self._launchers:
            if kernel.element not in COMPILED:
                raise Fp8ConvertError(f"There is no CUDA kernel for {kernel.element.name}.")
            variant = KernelVariant(
                kernel, self.arch, self.hardware_cast, MOST_INPUTS if many else 1
            )
            self._launchers[key] = Launcher(variant, self.function(variant))
        return self._launchers[key]

    def function(self, variant: KernelVariant | PanelVariant) -> Any:
        self._modules.append(module := call("cuModuleLoadData", cubin(variant)))
        return call("cuModuleGetFunction", module, b"kernel")

    def pin(self, size: int) -> Bytes:
        """Allocate pinned memory that lives as long as any view of it, such as a traceback's."""
        with self:
            address = call("cuMemHostAlloc", size, 0)
        call("cuDevicePrimaryCtxRetain", self._device)  # a context takes its memory with it
        block = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(block, self._unpin, address).atexit = False
        return np.frombuffer(memoryview(block), np.uint8)

    def _unpin(self, address: int) -> None:
        with suppress(Fp8ConvertError):
            with self:
                driver.cuMemFreeHost(address)
            driver.cuDevicePrimaryCtxRelease(self._device)

    def close(self) -> None:
        with self:
            for module in self._modules:
                driver.cuModuleUnload(module)
        driver.cuDevicePrimaryCtxRelease(self._device)


class Launcher:
    """A loaded kernel."""

    def __init__(self, variant: KernelVariant, function: Any) -> None:
        self._variant, self._function = variant, function
        self._threads, self.most = variant.threads, variant.inputs
        fields = (("at", ctypes.c_void_p * variant.inputs),)
        self._inputs = type("Inputs", (ctypes.Structure,), {"_fields_": fields})

    def __call__(
        self,
        inputs: Sequence[int],
        outputs: int,
        scales: int,
        shape: Sequence[int],
        stream: Any,
        amax: int = 0,
    ) -> None:
        """Queue the kernel on matrices of one shape, given by address (kernels/cuda/runs.h)."""
        values = self._inputs(tuple(inputs)), outputs, scales, *shape, amax
        grid, threads = (self._variant.grid(*shape), len(inputs), 1), (self._threads, 1, 1)
        call("cuLaunchKernel", self._function, *grid, *threads, 0, stream, (values, _TYPES), 0)


class PanelLauncher:
    """The loaded step of calibrated rounding."""

    def __init__(self, gpu: Gpu, format: int) -> None:
        self._gpu = gpu
        with gpu:
            self._function = gpu.function(PanelVariant(format, gpu.arch))

    def __call__(self, job: ctypes.Structure, stream: Any) -> None:
        threads = PanelVariant.threads
        sizes = -(-job.rows // threads), 1, 1, threads, 1, 1
        with self._gpu:
            call("cuLaunchKernel", self._function, *sizes, 0, stream, ((job,), (None,)), 0)


_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: never wait for the default stream


class CudaBackend(Backend):
    name = "cuda"
    strip_bytes = 6 << 20

    def __init__(self, gpu: Gpu, kernels: Iterable[Kernel], trusted: Backend) -> None:
        """Take over `gpu` and load `kernels`, each of which must give `trusted`'s bytes."""
        self.detail = f"{gpu.name}, sm_{gpu.arch}"
        self._gpu = gpu
        self._thread = threading.local()
        self._held: list[tuple[str, Any]] = []  # the driver function that frees it, and a handle
        try:
            for kernel in kernels:
                self_check(self, trusted, kernel)
        except BaseException:
            self.close()
            raise

    def _hold(self, free: str, handle: Any) -> Any:
        self._held.append((free, handle))
        return handle

    def allocate(self, size: int) -> Bytes:
        return self._gpu.pin(size)

    def _lane(self, size: int) -> tuple[Any, int]:
        """Return this thread's stream, and the address of at least `size` bytes on the device."""
        lane = self._thread
        if not hasattr(lane, "stream"):
            lane.stream = self._hold("cuStreamDestroy", call("cuStreamCreate", _NON_BLOCKING))
            lane.size = 0
        if size > lane.size:
            # Freeing would stall every stream. With doubling, the old buffers stay small.
            lane.address = int(self._hold("cuMemFree", call("cuMemAlloc", 2 * size)))
            lane.size = 2 * size
        return lane.stream, lane.address

    @contextmanager
    def _on_device(
        self, inputs: Sequence[Bits], outputs: Sequence[Bits], scratch: int = 0
    ) -> Iterator[tuple[Any, list[int]]]:
        """Upload `inputs` before the block, and download `outputs` after it.

        Yields the stream, and the device addresses of both and of `scratch` more bytes.
        """
        sizes = *(array.nbytes for array in (*inputs, *outputs)), scratch
        *offsets, size = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
        with self._gpu:
            stream, base = self._lane(size)
            at = [base + offset if n else 0 for offset, n in zip(offsets, sizes, strict=True)]
            for array, address in zip(inputs, at, strict=False):
                if array.size:
                    call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)
            yield stream, at
            for array, address in zip(outputs, at[len(inputs) :], strict=False):
                call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
            call("cuStreamSynchronize", stream)

    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, given: float | None = None
    ) -> None:
        if kernel.inverse:
            with self._on_device([codes, scales], [weights]) as (stream, at):
                self._gpu.load(kernel)(at[:1], at[2], at[1], weights.shape, stream)
        else:
            with self._on_device([weights, _as_array(given)], [codes, scales]) as (stream, at):
                self._gpu.load(kernel)(at[:1], at[2], at[3], weights.shape, stream, at[1])

    def requantize(self, source: Operands, target: Operands, given: float | None = None) -> None:
        """Requantize with the intermediate fp32 values kept on the device."""
        inputs, shape = (source.codes, source.scales, _as_array(given)), source.shape
        outputs = target.codes, target.scales
        with self._on_device(inputs, outputs, 4 * prod(shape)) as (stream, at):
            old_codes, old_scales, number, codes, scales, weights = at
            self._gpu.load(source.kernel)([old_codes], weights, old_scales, shape, stream)
            self._gpu.load(target.kernel)([weights], codes, scales, shape, stream, number)

    def close(self) -> None:
        # After a fault the driver repeats it on every call; the first report is the one to keep.
        with suppress(Fp8ConvertError), self._gpu:
            while self._held:
                call(*self._held.pop())
        with suppress(Fp8ConvertError):
            self._gpu.close()


def _as_array(given: float | None) -> Bits:
    return np.array([] if given is None else [given], np.float32).view(np.uint32)
