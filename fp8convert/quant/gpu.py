"""One GPU through the CUDA driver: its context, and launches of the kernel on device pointers."""

import ctypes
from typing import Any

from cuda.bindings import driver

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Kernel
from fp8convert.quant.nvrtc import Variant, cubin

OLDEST_ARCH = 80
FIRST_ARCH_WITH_CAST = 89

_ARGUMENT_TYPES = (ctypes.c_void_p,) * 3 + (ctypes.c_int64,) * 2 + (ctypes.c_float,)


def call(function: str, *arguments: Any) -> Any:
    """A driver function's result, or our error in place of its status."""
    status, *results = getattr(driver, function)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise Fp8ConvertError("The NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES.")
    if status:
        raise Fp8ConvertError(
            f"CUDA's {function} failed with {status.name}. Check the GPU with nvidia-smi."
        )
    return results[0] if results else None


class Gpu:
    def __init__(self, index: int = 0, *, software_cast: bool = False) -> None:
        """`software_cast` takes the path of an sm_80 card on a newer one, to test it there."""
        try:
            call("cuInit", 0)
        except RuntimeError as error:  # the bindings load the library at the first call
            raise Fp8ConvertError("No NVIDIA driver is installed.") from error
        if index >= (count := call("cuDeviceGetCount")):
            raise Fp8ConvertError(f"There is no cuda:{index}; the last GPU is cuda:{count - 1}.")
        self._device = call("cuDeviceGet", index)
        self.name: str = call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.arch = 10 * self._capability("MAJOR") + self._capability("MINOR")
        if self.arch < OLDEST_ARCH:
            raise Fp8ConvertError(
                f"The {self.name} is sm_{self.arch}; the kernel needs sm_{OLDEST_ARCH} or later."
            )
        self.hardware_cast = self.arch >= FIRST_ARCH_WITH_CAST and not software_cast
        # The primary context is torch's too, so its pointers and streams are valid here.
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._modules: list[Any] = []
        self._functions: dict[Kernel, tuple[Variant, Any]] = {}

    def _capability(self, part: str) -> int:
        name = f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}"
        attribute = getattr(driver.CUdevice_attribute, name)
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    def __enter__(self) -> None:
        """Make the context current in this thread, which every call below needs."""
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()

    def load(self, kernel: Kernel) -> None:
        variant = Variant(kernel, self.arch, self.hardware_cast)
        module = call("cuModuleLoadData", cubin(variant))
        self._modules.append(module)
        self._functions[kernel] = variant, call("cuModuleGetFunction", module, b"quantize")

    def launch(
        self, kernel: Kernel, pointers: tuple[int, int, int], shape: tuple[int, ...], stream: Any
    ) -> None:
        """Queue a loaded kernel. The pointers are to the weights, the codes and the scales."""
        variant, function = self._functions[kernel]
        down, across = kernel.block.grid(*shape)
        grid = -(-down * across * variant.team // variant.threads)
        arguments = (*pointers, *shape, kernel.recipe.floor), _ARGUMENT_TYPES
        call("cuLaunchKernel", function, grid, 1, 1, variant.threads, 1, 1, 0, stream, arguments, 0)

    def close(self) -> None:
        with self:
            for module in self._modules:
                driver.cuModuleUnload(module)
        driver.cuDevicePrimaryCtxRelease(self._device)
