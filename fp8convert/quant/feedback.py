"""The inner step of calibrated rounding, on the CPU's and CUDA's kernels.

`round_panel` in fp8convert/rounding/method.py is the specification.
"""

from typing import NamedTuple

from torch import Tensor

from fp8convert.quant.schemes import Scheme

PANEL = 128  # the most columns in one step


class Panel(NamedTuple):
    """Some columns of a weight, transposed. All are contiguous, and on one device."""

    scheme: Scheme
    values: Tensor  # [columns, rows] in float32, which the step replaces by the rounded values
    feedback: Tensor  # [columns, columns]: at [i, j], the share of i's error that j < i gives up
    importance: Tensor  # [columns]
    scales: Tensor  # FP8's are given, as float32 like `values`. FP4's are bytes, [groups, rows]
    global_scale: float  # NVFP4's, as a multiplier
    codes: Tensor  # a byte for each of `values`
