"""The CUDA back end: host arrays to a GPU, through the fused kernel, and back.

Each calling thread has its own stream and device memory, and `allocate` gives pinned memory. So
one thread's upload, another's kernel and a third's download run at the same time.
"""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Bits, Bytes, Kernel, Scales
from fp8convert.quant.gpu import Gpu, call
from fp8convert.quant.probe import self_check

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING: never wait for the default stream


class CudaBackend(Backend):
    name = "cuda"
    strip_bytes = 6 << 20

    def __init__(self, gpu: Gpu, kernels: Iterable[Kernel], judge: Backend) -> None:
        """Take over `gpu` and load `kernels`, each of which must give `judge`'s bytes."""
        self.detail = f"{gpu.name}, sm_{gpu.arch}"
        self._gpu = gpu
        self._thread = threading.local()
        self._held: list[tuple[str, Any]] = []  # the driver function that frees it, and a handle
        try:
            for kernel in kernels:
                with gpu:
                    gpu.load(kernel)
                self_check(self, judge, kernel)
        except BaseException:
            self.close()
            raise

    def _hold(self, free: str, handle: Any) -> Any:
        self._held.append((free, handle))
        return handle

    def allocate(self, size: int) -> Bytes:
        with self._gpu:
            address = self._hold("cuMemFreeHost", call("cuMemHostAlloc", size, 0))
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)

    def _lane(self, size: int) -> tuple[Any, int]:
        """This thread's stream, and the address of at least `size` bytes on the device."""
        mine = self._thread
        if not hasattr(mine, "stream"):
            mine.stream = self._hold("cuStreamDestroy", call("cuStreamCreate", _NON_BLOCKING))
            mine.size = 0
        if size > mine.size:
            # Freeing would stall every stream. With doubling, the outgrown ones stay small.
            mine.size = 2 * size
            mine.address = int(self._hold("cuMemFree", call("cuMemAlloc", mine.size)))
        return mine.stream, mine.address

    def quantize_into(self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Scales) -> None:
        codes_at = -(-weights.nbytes // 256) * 256
        scales_at = codes_at + -(-codes.nbytes // 256) * 256
        with self._gpu:
            stream, base = self._lane(scales_at + scales.nbytes)
            pointers = base, base + codes_at, base + scales_at
            call("cuMemcpyHtoDAsync", base, weights.ctypes.data, weights.nbytes, stream)
            self._gpu.launch(kernel, pointers, weights.shape, stream)
            call("cuMemcpyDtoHAsync", codes.ctypes.data, pointers[1], codes.nbytes, stream)
            call("cuMemcpyDtoHAsync", scales.ctypes.data, pointers[2], scales.nbytes, stream)
            call("cuStreamSynchronize", stream)

    def close(self) -> None:
        # After a fault the driver repeats it on every call; the first report is the one to keep.
        with suppress(Fp8ConvertError), self._gpu:
            while self._held:
                call(*self._held.pop())
        with suppress(Fp8ConvertError):
            self._gpu.close()
