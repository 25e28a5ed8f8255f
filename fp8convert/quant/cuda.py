"""The CUDA back end: host arrays to a GPU, through the fused kernel, and back.

Each calling thread has its own stream and device memory, and `allocate` gives pinned memory. So
one thread's upload, another's kernel and a third's download run at the same time.
"""

import ctypes
import threading
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.backend import Backend, Bits, Bytes, Kernel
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
            mine.address = int(self._hold("cuMemFree", call("cuMemAlloc", 2 * size)))
            mine.size = 2 * size
        return mine.stream, mine.address

    def run(
        self, kernel: Kernel, weights: Bits, codes: Bytes, scales: Bits, amax: float | None = None
    ) -> None:
        given = np.array([] if amax is None else [amax], np.float32)
        source, target = (codes, weights) if kernel.inverse else (weights, codes)
        arrays = source, target, scales, given
        *offsets, size = accumulate((-(-a.nbytes // 256) * 256 for a in arrays), initial=0)
        inward = True, False, kernel.inverse, True
        with self._gpu:
            stream, base = self._lane(size)
            at = [base + offset for offset in offsets]
            for array, address, goes_in in zip(arrays, at, inward, strict=True):
                if goes_in and array.size:
                    call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, stream)
            launch = self._gpu.load(kernel)
            launch(at[:1], at[1], at[2], weights.shape, stream, at[3] if given.size else 0)
            for array, address, goes_in in zip(arrays, at, inward, strict=True):
                if not goes_in:
                    call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, stream)
            call("cuStreamSynchronize", stream)

    def close(self) -> None:
        # After a fault the driver repeats it on every call; the first report is the one to keep.
        with suppress(Fp8ConvertError), self._gpu:
            while self._held:
                call(*self._held.pop())
        with suppress(Fp8ConvertError):
            self._gpu.close()
