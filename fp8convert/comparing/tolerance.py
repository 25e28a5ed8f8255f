"""A tile as it was read, and how far its values may honestly lie from another's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.formats.inventory import Inventory, Weight, widen_scales
from fp8convert.model.rules import Role
from fp8convert.quant.backend import Bits, Dtype
from fp8convert.quant.measure import Side

_BF16_ROUNDING = 1.04 * 2.0**-8  # of a scale, a quotient or a weight; and a little for its effects
_FP32_ROUNDING = 2.0**-20
_TINY = 1e-35  # in blocks below it, scales are subnormal, and tools differ at will


class Read(NamedTuple):
    weight: Weight
    model: Inventory
    values: Bits
    scales: Bits | None

    @property
    def scale_values(self) -> NDArray[np.float32] | None:
        stored = self.weight.scale_tensor
        if not stored or self.scales is None:
            return None
        return widen_scales(stored.dtype, self.scales)


def side_of(read: Read, other: Read) -> Side:
    """With how far its values may honestly lie from the weights that they were made from."""
    model = read.model
    if (scales := read.scale_values) is not None:
        exact = model.declared and model.declared.powers_of_two
        rounding = _FP32_ROUNDING if exact else _BF16_ROUNDING
        return Side(read.values, Dtype.BF16, scales, model.block, rounding, _TINY)
    dtype = Dtype[read.weight.tensor.dtype]
    if other.scales is not None:  # this may be the source, or the fp32 master of one
        return Side(read.values, dtype, relative=0 if dtype is Dtype.BF16 else _BF16_ROUNDING)
    linear = model.rules.judge(read.weight.tensor).role in (Role.LINEAR, Role.FUSED_EXPERTS)
    if linear and not (model.quantized or other.model.quantized):  # either may be dequantized
        return Side(
            read.values, dtype, relative=1 / 15, absolute=dtype.amax(read.values) * 2.0**-16 + _TINY
        )
    return Side(read.values, dtype, relative=_BF16_ROUNDING / 2, absolute=_TINY)
