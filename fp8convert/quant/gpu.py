"""One GPU through the CUDA driver: its context, and launches of the kernels on device pointers."""

import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Kernel
from fp8convert.quant.nvrtc import Variant, check_driver, cubin

OLDEST_ARCH = 80
FIRST_ARCH_WITH_CAST = 89
MOST_INPUTS = 384  # their addresses fit in the 4 kB that a launch's arguments may have

# Of the kernels' arguments. A structure needs none.
_TYPES = (None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def call(function: str, *arguments: Any) -> Any:
    """A driver function's result, or our error in place of its status."""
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
        """`software_cast` takes the path of an sm_80 card on a newer one, to test it there."""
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
        """Compile the kernel, if that is still to do. With `many`, for lists of matrices."""
        key = kernel, many
        if key not in self._launchers:
            variant = Variant(kernel, self.arch, self.hardware_cast, MOST_INPUTS if many else 1)
            self._modules.append(module := call("cuModuleLoadData", cubin(variant)))
            self._launchers[key] = Launcher(variant, call("cuModuleGetFunction", module, b"kernel"))
        return self._launchers[key]

    def close(self) -> None:
        with self:
            for module in self._modules:
                driver.cuModuleUnload(module)
        driver.cuDevicePrimaryCtxRelease(self._device)


class Launcher:
    """A loaded kernel."""

    def __init__(self, variant: Variant, function: Any) -> None:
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
        """Queue it on matrices of one shape, by their addresses (kernels/cuda/runs.h)."""
        values = self._inputs(tuple(inputs)), outputs, scales, *shape, amax
        grid, threads = (self._variant.grid(*shape), len(inputs), 1), (self._threads, 1, 1)
        call("cuLaunchKernel", self._function, *grid, *threads, 0, stream, (values, _TYPES), 0)
