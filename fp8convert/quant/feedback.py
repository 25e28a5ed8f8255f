"""The inner step of calibrated rounding, on the CPU's and CUDA's kernels.

`round_panel` in fp8convert/rounding/method.py is the specification.
"""

import ctypes
import struct
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8convert.quant.cpu import COMPILED, library, runnable_versions
from fp8convert.quant.schemes import Scheme

PANEL = 128  # the most columns in one step

_JOB = struct.Struct("PPPPPPqif")  # FeedbackJob in kernels/feedback.h


class Format(IntEnum):
    FP8, NVFP4, MXFP4 = range(3)

    @staticmethod
    def of(scheme: Scheme) -> "Format":
        if not scheme.element.packed:
            return Format.FP8
        return Format.NVFP4 if scheme.has_global_scale else Format.MXFP4


class Panel(NamedTuple):
    """Some columns of a weight, transposed. All are contiguous, and on one device."""

    scheme: Scheme
    values: Tensor  # [columns, rows] in float32, which the step replaces by the rounded values
    feedback: Tensor  # [columns, columns]: at [i, j], the share of i's error that j < i gives up
    importance: Tensor  # [columns]
    scales: Tensor  # FP8's are given, as float32 like `values`. FP4's are bytes, [groups, rows]
    global_scale: float  # NVFP4's, as a multiplier
    codes: Tensor  # a byte for each of `values`


def has_kernel(scheme: Scheme, device: torch.device) -> bool:
    return scheme.element in COMPILED and device.type == "cpu" and bool(runnable_versions())


def kernel_step(panel: Panel) -> None:
    """Do what `round_panel` does, to the same bits, on the tensors' own device."""
    on_cpu(panel, runnable_versions()[0])


def on_cpu(panel: Panel, version: str) -> None:
    _cpu_kernel(version)(_packed_job(panel), Format.of(panel.scheme), 0, panel.values.shape[1])


@cache
def _cpu_kernel(version: str) -> Any:
    kernel = getattr(library(), f"fp8_round_panel_{version}")
    kernel.argtypes = ctypes.c_char_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int64
    return kernel


def _packed_job(panel: Panel) -> bytes:
    """The kernels trust their addresses, so check what lies there."""
    scheme, values, feedback, importance, scales, global_scale, codes = panel
    (columns, rows), packed = values.shape, scheme.element.packed
    group = scheme.block.cols if packed else 1
    assert columns <= PANEL and columns % group == 0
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
    return _JOB.pack(*(tensor.data_ptr() for tensor in tensors), rows, columns, global_scale)
