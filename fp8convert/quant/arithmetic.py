"""The parts of a recipe. kernels/recipe.h has the same enums and fields.

`a` is a block's largest magnitude, `w` a weight, `s` the scale, `Q` the cast to e4m3fn, `F` that to
E2M1, and `bf` the rounding to bf16. NVFP4 also has a global scale, `g` or the divisor `G`, from
the largest magnitude `A` of all weights that share it. Each step is one float32 operation.
"""

import math
from dataclasses import astuple, dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np

from fp8convert.quant.dtypes import ScaleDtype

# 2^128 / 448, rounded up to a power of two. A larger scale comes from no finite weight.
LARGEST_SCALE = 2.0**120
# Under this A, NVFP4's products would leave float32's normal range, so the global scale is 1.
LEAST_GLOBAL_AMAX = 2.0**-100


class ScaleRule(IntEnum):
    POWER_OF_TWO = 0
    MX_FLOOR = 1
    MX_ROUNDED = 2
    QUOTIENT = 3
    PRODUCT = 4
    INVERSE = 5
    INVERSE_PRODUCT = 6
    NV_DIVISOR = 7
    NV_PRODUCT = 8
    NV_QUOTIENT = 9
    NV_SEARCH = 10


class CodeRule(IntEnum):
    DIVIDE = 0  # the only rule for powers of two, where all would agree
    DIVIDE_TO_BF16 = 1
    PRESCALE = 2
    RECIPROCAL = 3
    MULTIPLIER = 4


class Rounding(IntEnum):
    """When the scale is rounded to bf16: before the codes are made with it, or after."""

    NEVER = 0
    FIRST = 1
    LAST = 2


class Cast(IntEnum):
    """All but the first are to E2M1, and say where ties go and which sign a zero gets."""

    TO_E4M3 = 0
    EVEN = 1  # the weight's own sign
    EVEN_ZERO_IS_POSITIVE = 2  # the sign is set if w < 0
    DOWN_ZERO_IS_NEGATIVE = 3  # if w <= 0
    DOWN_ONE_ZERO = 4  # if w < 0 and the code is not zero


_FP4_FORMULAS = {
    ScaleRule.POWER_OF_TWO: "s=2^ceil(log2(a/6)); F(w/s)",
    ScaleRule.MX_FLOOR: "s=2^(floor(log2(a))-2); F(w/s)",
    ScaleRule.MX_ROUNDED: "s=2^(floor(log2(a/0.875))-2); F(w/s)",
    ScaleRule.NV_DIVISOR: "G=bf(bf(1/A)*2688); s=Q(G*bf(a/6)); F(w/(s/G))",
    ScaleRule.NV_PRODUCT: "g=A/2688; s=Q(a/(6*g)); F(w/(s*g))",
    ScaleRule.NV_QUOTIENT: "g=A/2688; s=Q(a/6/g); F(w*(1/g/s))",
    ScaleRule.NV_SEARCH: "g=A/1536; s=best of 9 near Q(a/g/6); F(w*(1/(s*g)))",
}
_SCALES = {
    ScaleRule.POWER_OF_TWO: "2^ceil(log2(a/448))",
    ScaleRule.MX_FLOOR: "2^(floor(log2(a))-8)",
    ScaleRule.MX_ROUNDED: "2^(floor(log2(a/0.875))-8)",
    ScaleRule.QUOTIENT: "a/448",
    ScaleRule.PRODUCT: "a*(1/448)",
    ScaleRule.INVERSE: "1/(448/a)",
    ScaleRule.INVERSE_PRODUCT: "1/((1/a)*448)",
}
_CODES = {
    CodeRule.DIVIDE: "Q(w/s)",
    CodeRule.DIVIDE_TO_BF16: "Q(bf(w/s))",
    CodeRule.PRESCALE: "Q((w*448)/a)",
    CodeRule.RECIPROCAL: "Q(w*(1/s))",
    CodeRule.MULTIPLIER: "Q(w*(448/a))",
}


@dataclass(frozen=True)
class Arithmetic:
    """Everything that determines a weight's bytes, except the block size. No scale may be zero."""

    scale_rule: ScaleRule
    code_rule: CodeRule = CodeRule.DIVIDE
    rounding: Rounding = Rounding.NEVER
    floor: float = 0  # a smaller `a` counts as this; no power of two may fall below 2^-127
    zero_scale: float = 0  # if set: the scale where `a` is zero, or the scale would be
    subnormal_divisor: float = 0  # if set: the divisor to use where the scale is 2^-127
    scale_dtype: ScaleDtype = ScaleDtype.FP32
    cast: Cast = Cast.TO_E4M3

    @cached_property
    def fields(self) -> tuple[float, ...]:
        return astuple(self)

    @property
    def has_powers_of_two(self) -> bool:
        return self.scale_rule < ScaleRule.QUOTIENT

    @property
    def has_global_scale(self) -> bool:
        return self.scale_rule >= ScaleRule.NV_DIVISOR

    def multiplier(self, amax: float) -> float:
        """Return the global scale as a multiplier. A double holds 1/G well enough to get G back."""
        if amax < LEAST_GLOBAL_AMAX:
            return 1.0
        if self.scale_rule is ScaleRule.NV_DIVISOR:
            return 1 / float(_to_bf16(_to_bf16(1 / np.float32(amax)) * np.float32(self.global_top)))
        return float(np.float32(amax) / np.float32(self.global_top))

    @property
    def global_top(self) -> int:
        """The largest weight over its global scale: 256 or 448, times 6."""
        return 1536 if self.scale_rule is ScaleRule.NV_SEARCH else 2688

    def own_form(self, multiplier: float) -> float:
        """Return the global scale as the kernels take it."""
        return 1 / multiplier if self.scale_rule is ScaleRule.NV_DIVISOR else multiplier

    @property
    def is_valid(self) -> bool:
        """Whether every finite block gets a finite, positive scale and no NaN code, in FP8."""
        if self.has_global_scale:
            return False
        if self.zero_scale and not (
            math.frexp(self.zero_scale)[0] == 0.5 and 1e-30 < self.zero_scale <= 1
        ):
            return False
        if self.has_powers_of_two:
            least = 448 * 2.0**-127 if self.scale_rule is ScaleRule.POWER_OF_TWO else 2.0**-119
            return not (self.code_rule or self.rounding) and least <= self.floor <= 1
        # A reciprocal overflows in a tiny block, unless the scale is made from it and so is zero.
        inverse = self.scale_rule >= ScaleRule.INVERSE and self.code_rule is CodeRule.MULTIPLIER
        floorless = bool(self.zero_scale) and (self.code_rule <= CodeRule.PRESCALE or inverse)
        return 1e-30 <= self.floor <= 1 or (self.floor == 0 and floorless)

    @property
    def exact_dtypes(self) -> list[ScaleDtype]:
        """The dtypes that hold every scale exactly."""
        if self.cast:
            return [self.scale_dtype]
        least = 1 if self.has_powers_of_two else 2 if self.rounding else 4
        return [dtype for dtype in ScaleDtype if dtype >= least]

    @property
    def formula(self) -> str:
        if self.cast:
            ties = ", ties down" if self.cast >= Cast.DOWN_ZERO_IS_NEGATIVE else ""
            return _FP4_FORMULAS[self.scale_rule] + ties
        scale, code = _SCALES[self.scale_rule], _CODES[self.code_rule]
        if self.scale_rule is ScaleRule.INVERSE_PRODUCT:
            code = code.replace("448/a", "(1/a)*448")
        if self.rounding is Rounding.FIRST:
            scale = f"bf({scale})"
        stored = "; stores bf(s)" if self.rounding is Rounding.LAST else ""
        return f"s={scale}; {code}{stored}"


def _to_bf16(value: float | np.floating) -> np.float32:
    bits = int(np.float32(value).view(np.uint32))
    return np.uint32(bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
