"""Triton's interpreter runs the engines' own GPU kernels. It gets exact casts and a bf16 dot."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_DTYPES = {
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.bfloat16: torch.bfloat16,
    tl.float16: torch.float16,
    tl.float32: torch.float32,
}
_own_cast, _own_dot = interpreter._convert_float, interpreter.InterpreterBuilder.create_dot


def _cast(bits, source, target, rounding=None):
    if not {source.scalar, target.scalar} <= _DTYPES.keys():
        return _own_cast(bits, source, target, rounding)
    values = torch.from_numpy(np.array(bits).ravel()).view(_DTYPES[source.scalar]).float()
    dtype = _DTYPES[target.scalar]
    values = values.clamp(-448, 448) if dtype.itemsize == 1 else values  # a GPU saturates
    raw = values.to(dtype).view(torch.uint8).numpy()
    return raw.view(f"u{dtype.itemsize}").reshape(np.shape(bits))


def _widened(operand):
    if operand.dtype.scalar not in _DTYPES:
        return operand
    values = _cast(operand.data, operand.dtype, tl.float32).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


def install():
    interpreter._convert_float = _cast
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: _own_dot(
        self, _widened(a), _widened(b), *rest
    )
