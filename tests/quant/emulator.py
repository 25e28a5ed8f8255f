"""Stands in for the CUDA driver of an sm_80 card, and runs the real CUDA source on the CPU."""

import ctypes
import os
import subprocess
import tempfile
import threading
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from fp8convert.quant.backend import kernels_folder

real = pytest.importorskip("cuda.bindings.driver")
OK = real.CUresult.CUDA_SUCCESS


def emulate(monkeypatch):
    driver = Driver()
    monkeypatch.setattr("fp8convert.quant.cuda.driver", driver)
    monkeypatch.setattr("fp8convert.quant.cuda.cubin", _macros)
    return driver


def _macros(variant):
    return (*variant.macros, f'-DSOURCE="{variant.source}"')


@cache
def _build(macros):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"kernel{abs(hash(macros))}.so")
        flags = "-std=c++17 -O1 -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
        flags += " -fsanitize=alignment -fsanitize-undefined-trap-on-error"  # as a GPU would fault
        source = Path(__file__).with_name("cuda_on_cpu.cpp")
        command = [os.environ.get("CXX", "c++"), *flags.split(), *macros, source, "-o", library]
        subprocess.run([*command, "-I", kernels_folder()], check=True)
        return ctypes.CDLL(str(library))


class Card(int):
    """A GPU's handle, and its context's. Pinned memory may outlast a test, and the next has another
    `Driver`, so the handle says whose it is.
    """

    def __new__(cls, index, driver):
        card = super().__new__(cls, index)
        card.driver, card.holders, card.pinned = driver, 0, set()
        return card


class Driver:
    CUresult, CUdevice_attribute = real.CUresult, real.CUdevice_attribute

    def __init__(self):
        self.major, self.count, self.free = 8, 1, 1 << 40
        self.cuda_version = 13000
        self.launches = Counter()  # by GPU
        self.after_launch = lambda codes_address=None: OK
        self.memory = {}
        self.streams = set()
        self.cards = {}
        self._one_kernel = threading.Lock()
        self._contexts = threading.local()

    def __getattr__(self, name):
        """Every call but those that find the card and enter its context needs that context."""
        function = object.__getattribute__(self, f"_{name}")

        def in_context(*arguments):
            assert getattr(self._contexts, "depth", 0), f"{name} without a current context"
            return OK, function(*arguments)

        return in_context

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.cuda_version

    def cuDeviceGetCount(self):
        return OK, self.count

    def cuDeviceGet(self, index):
        return OK, self.cards.setdefault(index, Card(index, self))

    def cuDeviceGetName(self, length, device):
        return OK, b"Emulator\0".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, self.major if attribute.name.endswith("MAJOR") else 0

    def cuDevicePrimaryCtxRetain(self, device):
        device.holders += 1
        return OK, device

    def cuDevicePrimaryCtxRelease(self, device):
        device.holders -= 1
        while device.pinned and not device.holders:  # the context ends, and its memory with it
            del device.driver.memory[device.pinned.pop()]
        return (OK,)

    def cuCtxPushCurrent(self, context):
        self._contexts.current = context
        self._contexts.depth = getattr(self._contexts, "depth", 0) + 1
        return (OK,)

    def cuCtxPopCurrent(self):
        self._contexts.depth -= 1

    def cuLaunchKernel(self, function, grid_x, grid_y, *rest):
        *_, stream, (values, types), _ = rest
        assert stream in self.streams
        pairs = zip(types, values, strict=True)
        with self._one_kernel:
            self.launches[self._contexts.current] += 1
            function(
                grid_x, grid_y, *(t(value) if t else ctypes.byref(value) for t, value in pairs)
            )
        return (self.after_launch(*values[1:2]),)

    def cuMemAlloc(self, size):
        if size > self.free:
            return (real.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
        return self.allocate(size)

    def _cuModuleLoadData(self, macros):
        return _build(macros)

    def _cuModuleGetFunction(self, module, name):
        return module.launch

    def _cuStreamCreate(self, flags):
        self.streams.add(stream := object())
        return stream

    def _cuStreamDestroy(self, stream):
        self.streams.remove(stream)

    def _allocate(self, size):
        # 0xFF is NaN in every format here, so a stray read or a missing write shows.
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        return block.ctypes.data

    def _cuMemHostAlloc(self, size, flags):
        self._contexts.current.pinned.add(address := self._allocate(size))
        return address

    def _cuMemFreeHost(self, address):
        self._contexts.current.pinned.remove(address)
        del self._contexts.current.driver.memory[address]

    def _cuMemFree(self, address):
        del self.memory[address]

    def _cuMemcpyHtoDAsync(self, to, source, size, stream):
        ctypes.memmove(to, source, size)

    def _cuModuleUnload(self, handle):
        pass

    _cuMemcpyDtoHAsync, _cuStreamSynchronize = _cuMemcpyHtoDAsync, _cuModuleUnload
