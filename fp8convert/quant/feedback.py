"""The inner step of calibrated rounding, on the CPU's and CUDA's kernels.

`round_panel` in fp8convert/rounding/method.py is the specification.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant import launch
from fp8convert.quant.cpu import COMPILED, library, runnable_versions
from fp8convert.quant.schemes import Scheme

if TYPE_CHECKING:
    from fp8convert.quant.cuda import Gpu, PanelLauncher

PANEL = 128  # the most columns in one step
# Some milliseconds of work, since a thread must start, and then win a core from OpenMP's, which
# still spin after the last matrix product.
_ROWS_FOR_A_THREAD = 4096


class PanelKind(IntEnum):
    FP8, NVFP4, MXFP4 = range(3)

    @staticmethod
    def of(scheme: Scheme) -> "PanelKind":
        if not scheme.element.packed:
            return PanelKind.FP8
        return PanelKind.NVFP4 if scheme.has_global_scale else PanelKind.MXFP4


class Panel(NamedTuple):
    """Some columns of a weight, transposed. All are contiguous, and on one device."""

    scheme: Scheme
    values: Tensor  # [columns, rows] in float32, which the step replaces by the rounded values
    feedback: Tensor  # [columns, columns]: at [i, j], the share of i's error that j < i gives up
    importance: Tensor  # [columns]
    scales: Tensor  # FP8's are given, as float32 like `values`. FP4's are bytes, [groups, rows]
    global_scale: float  # NVFP4's, as a multiplier
    codes: Tensor  # a byte for each of `values`


class _Job(ctypes.Structure):
    """FeedbackJob in kernels/feedback.h."""

    _fields_ = (
        ("addresses", ctypes.c_void_p * 6),
        ("rows", ctypes.c_int64),
        ("columns", ctypes.c_int),
        ("global_scale", ctypes.c_float),
    )


def has_kernel(scheme: Scheme, device: torch.device) -> bool:
    """A GPU needs the C++ library too, for its self-check."""
    is_compiled = scheme.element in COMPILED and bool(runnable_versions())
    return is_compiled and device.type in ("cpu", "cuda")


def kernel_step(panel: Panel) -> None:
    """Do what `round_panel` does, to the same bits, on the tensors' own device."""
    if not panel.values.numel():
        return
    if panel.values.is_cuda:
        on_gpu(panel)
    else:
        on_cpu(panel, runnable_versions()[0])


def on_cpu(panel: Panel, version: str) -> None:
    round_rows = partial(_cpu_kernel(version), _job(panel), PanelKind.of(panel.scheme))
    rows = panel.values.shape[1]
    threads = min(torch.get_num_threads(), rows // _ROWS_FOR_A_THREAD)
    if threads < 2:
        round_rows(0, rows)
        return
    edges = [rows * thread // threads for thread in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(round_rows, edges[:-1], edges[1:]))


def on_gpu(panel: Panel) -> None:
    """Queue the step on torch's current stream. Only the first in a scheme waits, for its check."""
    gpu, stream = launch.gpu_and_stream(panel.values.device)
    _checked_launcher(gpu, panel.values.device, panel.scheme.plain)(_job(panel), stream)


@cache
def _cpu_kernel(version: str) -> Any:
    kernel = getattr(library(), f"fp8_round_panel_{version}")
    kernel.argtypes = ctypes.POINTER(_Job), ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    return kernel


@cache
def _checked_launcher(gpu: "Gpu", device: torch.device, scheme: Scheme) -> "PanelLauncher":
    from fp8convert.quant.cuda import PanelLauncher

    launcher = PanelLauncher(gpu, PanelKind.of(scheme))
    found, right = probe(scheme, PANEL, 200, device), probe(scheme, PANEL, 200)
    launcher(_job(found), launch.gpu_and_stream(device)[1])
    on_cpu(right, runnable_versions()[0])
    if mismatch := first_mismatch(found, right):
        raise Fp8ConvertError(
            f"The cuda back end ({gpu.name}, sm_{gpu.arch}) failed its self-check: {mismatch}, for "
            f"calibrated rounding in {PanelKind.of(scheme).name}. Please report this."
        )
    return launcher


def probe(scheme: Scheme, columns: int, rows: int, device: torch.device | str = "cpu") -> Panel:
    """Return a seeded panel. Its rows span 20 binades, a little more than NVFP4's scales do."""
    random = np.random.default_rng(0)
    sizes = 2 ** random.uniform(-20, 0, rows)
    floats = (
        random.normal(0, sizes, (columns, rows)),
        random.normal(0, 0.1, (columns, columns)),
        random.uniform(0.1, 1, columns),
        random.uniform(sizes / 200, sizes, (columns, rows)),
    )
    values, feedback, importance, scales = (
        torch.tensor(array, dtype=torch.float32, device=device) for array in floats
    )
    codes = torch.full_like(values, 0xFF, dtype=torch.uint8)  # no step writes that byte
    if scheme.element.packed:
        scales = codes[: columns // scheme.block.cols].clone()
    return Panel(scheme, values, feedback, importance, scales, 7e-4, codes)


def first_mismatch(found: Panel, right: Panel) -> str | None:
    """Compare the bits of two results, from the last column on, as they were computed."""
    for name in "scales", "codes", "values":
        got, wanted = (launch.bits_of(getattr(panel, name).cpu()) for panel in (found, right))
        if len(wrong := np.argwhere(got != wanted)):
            at = tuple(wrong[-1].tolist())
            return f"{name}{list(at)} is {got[at]:#x}, not {wanted[at]:#x}"
    return None


def _job(panel: Panel) -> _Job:
    """The kernels trust their addresses, so check what lies there."""
    scheme, values, feedback, importance, scales, global_scale, codes = panel
    (columns, rows), packed = values.shape, scheme.element.packed
    group = scheme.block.cols if packed else 1
    assert columns <= PANEL
    assert columns % group == 0
    layouts = (
        (values, torch.float32, (columns, rows)),
        (feedback, torch.float32, (columns, columns)),
        (importance, torch.float32, (columns,)),
        (scales, torch.uint8 if packed else torch.float32, (columns // group, rows)),
        (codes, torch.uint8, (columns, rows)),
    )
    for tensor, dtype, shape in layouts:
        assert (tensor.dtype, tensor.shape, tensor.device) == (dtype, shape, values.device)
        assert tensor.is_contiguous()
    tensors = values, feedback, importance, scales, scales, codes
    return _Job(tuple(tensor.data_ptr() for tensor in tensors), rows, columns, global_scale)
