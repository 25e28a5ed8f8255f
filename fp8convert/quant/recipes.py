"""Recipes: each tool's arithmetic as one row, and the names that select them.

No row follows its tool in destroying weights. transformers writes the scale 0 and NaN codes for a
block below about 1e-36, where we write 1 and zeros. torchao writes NaN for a block of zeros, and
llm-compressor's MXFP8 writes zeros for one at the top of bf16's range.

On a GPU, torch turns `a / 448` into a product with 1/448, which gives the `-cuda` rows.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import did_you_mean
from fp8convert.quant.aliases import ALIASES
from fp8convert.quant.arithmetic import Arithmetic, Cast, CodeRule, Rounding, ScaleRule
from fp8convert.quant.dtypes import ScaleDtype


@dataclass(frozen=True)
class Recipe:
    name: str
    tool: str
    # Why we believe that it gives its tool's bytes. checked: the tests hold digests of what the
    # tool wrote; read: from its source; unconfirmed: from others' reports; own: it follows no tool.
    evidence: str
    arithmetic: Arithmetic


def _row(name: str, tool: str, evidence: str, rules: str, **rest: Any) -> tuple[str, Recipe]:
    scale, code, rounding = (*rules.upper().split(), "NEVER")[:3]
    arithmetic = Arithmetic(ScaleRule[scale], CodeRule[code], Rounding[rounding], **rest)
    return name, Recipe(name, tool, evidence, arithmetic)


_BF16, _E8M0 = ScaleDtype.BF16, ScaleDtype.E8M0
_SLIME_FLOOR = float.fromhex("0x1.1ap-40")  # 1e-12 in bf16
_EPSILON: dict[str, Any] = {"zero_scale": 2.0**-7, "scale_dtype": _BF16}  # bf16's epsilon
_POWER = "power_of_two divide"

# On a GPU, torch turns `a / 448` into a product with 1/448: hence most of the -cuda rows.
# fmt: off
RECIPES = dict((
    _row("ue8m0", "DeepGEMM with use_ue8m0", "checked", _POWER, floor=1e-4),
    _row("float", "the plain formula", "own", "quotient divide", floor=1e-4),
    _row("float-bf16", "the same, with its scales stored in bf16", "own", "quotient divide last",
         floor=1e-4, scale_dtype=_BF16),
    _row("qwen", "Qwen's official FP8 releases", "unconfirmed", "product divide last",
         zero_scale=1, scale_dtype=_BF16),
    _row("deepgemm", "DeepGEMM and vLLM on a CPU", "checked", "quotient reciprocal", floor=1e-4),
    _row("deepgemm-cuda", "DeepGEMM on a GPU", "read", "product reciprocal", floor=1e-4),
    _row("lmdeploy", "LMDeploy on a CPU", "checked", "quotient divide", floor=1e-6),
    _row("lmdeploy-cuda", "LMDeploy on a GPU", "read", "product divide", floor=1e-6),
    _row("lmdeploy-ue8m0", "LMDeploy with scale_fmt ue8m0", "checked", _POWER, floor=1e-6),
    _row("lmdeploy-bf16", "LMDeploy's pull request 4233", "checked",
         "quotient divide_to_bf16 first", **_EPSILON),
    _row("slime", "slime on a CPU", "checked", "quotient divide", floor=_SLIME_FLOOR),
    _row("slime-cuda", "slime on a GPU", "read", "product divide", floor=_SLIME_FLOOR),
    _row("transformers", "transformers", "checked", "inverse_product multiplier", zero_scale=1),
    _row("transformers-ue8m0", "transformers with scale_fmt ue8m0", "checked", _POWER,
         floor=448 * 2.0**-126, zero_scale=1, scale_dtype=_E8M0),
    _row("llm-compressor", "llm-compressor on a CPU, or a GPU before Hopper", "checked",
         "quotient divide_to_bf16 first", **_EPSILON),
    _row("llm-compressor-cuda", "llm-compressor's Triton path, from Hopper on", "read",
         "quotient divide first", **_EPSILON),
    _row("llm-compressor-mx", "llm-compressor's MXFP8", "checked", "mx_rounded divide",
         floor=2.0**-119, scale_dtype=_E8M0),
    _row("fastdeploy", "FastDeploy's formula, TileKernels, older DeepGEMM", "read",
         "quotient multiplier", floor=1e-4),
    _row("fastdeploy-cuda", "the same, as Paddle and a GPU's torch compute it", "read",
         "product multiplier", floor=1e-4),
    _row("fastdeploy-token", "FastDeploy's per_token_quant", "read", "quotient prescale",
         floor=1e-10),
    _row("transformer-engine", "TransformerEngine with fp32 scales, verl without Triton", "read",
         "inverse multiplier", zero_scale=1),
    _row("transformer-engine-ue8m0", "TransformerEngine's default", "read", _POWER,
         floor=448 * 2.0**-127, zero_scale=1),
    _row("modelopt", "ModelOpt on a CPU", "read", "quotient divide", zero_scale=1),
    _row("modelopt-cuda", "ModelOpt on a GPU", "read", "product divide", zero_scale=1),
    _row("torchao", "torchao on a CPU", "read", "quotient divide first", zero_scale=1),
    _row("torchao-mx", "torchao's to_mx with FLOOR; the OCP rule", "checked", "mx_floor divide",
         floor=2.0**-119, subnormal_divisor=2.0**-126, scale_dtype=_E8M0),
    _row("torchao-rceil-mx", "torchao's to_mx with RCEIL", "checked", _POWER,
         floor=448 * 2.0**-127, subnormal_divisor=1, scale_dtype=_E8M0),
))
# fmt: on
DEFAULT_RECIPE = "ue8m0"


def _fp4_row(name: str, tool: str, rules: str, cast: Cast, **rest: Any) -> tuple[str, Recipe]:
    if name.endswith("mxfp4"):
        rest = {"floor": 2.0**-125, "scale_dtype": _E8M0} | rest  # which gives the byte 0
    rest = {"scale_dtype": ScaleDtype.E4M3, "cast": cast} | rest
    return _row(name, tool, "own" if "search" in rules else "checked", rules, **rest)


# A name ends in its scheme's. The first row of each scheme is its default.
# fmt: off
FP4_RECIPES = dict((
    _fp4_row("llm-compressor-mxfp4", "llm-compressor", "mx_rounded divide",
             Cast.EVEN_ZERO_IS_POSITIVE),
    _fp4_row("modelopt-mxfp4", "ModelOpt", _POWER, Cast.DOWN_ZERO_IS_NEGATIVE),
    _fp4_row("deepgemm-mxfp4", "DeepGEMM", _POWER, Cast.DOWN_ONE_ZERO, floor=1e-4),
    _fp4_row("torchao-mxfp4", "torchao's to_mx with FLOOR; the OCP rule", "mx_floor divide",
             Cast.EVEN, subnormal_divisor=2.0**-126),
    _fp4_row("torchao-even-mxfp4", "torchao's to_mx with EVEN", "mx_rounded divide", Cast.EVEN,
             subnormal_divisor=2.0**-126),
    _fp4_row("torchao-rceil-mxfp4", "torchao's to_mx with RCEIL", _POWER, Cast.EVEN,
             subnormal_divisor=1),
    _fp4_row("search-nvfp4", "a search for the least error", "nv_search multiplier", Cast.EVEN),
    _fp4_row("llm-compressor-nvfp4", "llm-compressor on a CPU", "nv_divisor divide first",
             Cast.EVEN_ZERO_IS_POSITIVE),
    _fp4_row("modelopt-nvfp4", "ModelOpt on a CPU", "nv_product divide",
             Cast.EVEN_ZERO_IS_POSITIVE),
    _fp4_row("torchao-nvfp4", "torchao on a CPU", "nv_quotient multiplier", Cast.EVEN),
))
# fmt: on
ALL_RECIPES = RECIPES | FP4_RECIPES


def fp4_recipes(scheme: str) -> list[Recipe]:
    """Return the recipes of an FP4 scheme, and none for any other."""
    return [recipe for name, recipe in FP4_RECIPES.items() if name.endswith(f"-{scheme}")]


def names_in_recipe(text: str) -> list[str]:
    """Split `float+deepgemm-mxfp4`, which names a recipe for each scheme of a mixed model."""
    names = [re.sub("-mxfp8$", "-mx", name) for name in re.split(r"\+(?=[a-z])", str(text))]
    tools = {name.rpartition("-")[0] for name in FP4_RECIPES}
    for name in names:
        if "=" not in name and name not in ALL_RECIPES and name not in tools:
            hint = did_you_mean(name, ALL_RECIPES)
            if name.upper() in map(str.upper, ALIASES):
                hint = f"Did you mean --scheme {name}? "
            raise Fp8ConvertError(
                f"There is no recipe '{name}'. {hint}`fp8convert recipes` lists them all."
            )
    return names


def row_for(name: str, scheme: str) -> Recipe | None:
    """Return what one name means in a scheme. A tool may have a row for it, like `torchao-mx`."""
    if rows := fp4_recipes(scheme):
        return next((row for row in rows if row.name in (name, f"{name}-{scheme}")), None)
    if "=" in name:
        return recipe_of(_parse_parts(name))
    return RECIPES.get(f"{name}-{scheme}", RECIPES[name]) if name in RECIPES else None


def recipe_named(text: str, scheme: str = "") -> Recipe:
    """Return the first recipe in `text` that the scheme has, or else the scheme's default."""
    names = sorted(names_in_recipe(text), key=lambda name: -_rank(name, scheme))
    rows = filter(None, (row_for(name, scheme) for name in names))
    return next(chain(rows, fp4_recipes(scheme)), RECIPES[DEFAULT_RECIPE])


def _rank(name: str, scheme: str) -> int:
    """A row for this very scheme comes before a tool's name, and that before another scheme's."""
    return 1 if name.endswith(f"-{scheme}") else -name.endswith("-mx")


def check_recipe_is_used(text: str, schemes: Collection[str]) -> None:
    for name in names_in_recipe(text):
        if name != DEFAULT_RECIPE and not any(row_for(name, scheme) for scheme in schemes):
            rows = (row for scheme in schemes for row in fp4_recipes(scheme))
            tools = ", ".join(dict.fromkeys(row.name.rpartition("-")[0] for row in rows))
            step = f"Choose one of {tools}" if tools else "It is for --scheme mxfp4 or nvfp4"
            raise Fp8ConvertError(
                f"There is no recipe '{name}' for the {' or the '.join(schemes)} scheme. {step}."
            )


def recipe_of(arithmetic: Arithmetic) -> Recipe:
    """Return a recipe for this arithmetic, with a name that `recipe_named` accepts."""
    parts = {
        "scale": arithmetic.scale_rule.name.lower(),
        "code": arithmetic.code_rule.name.lower(),
        "round": arithmetic.rounding and arithmetic.rounding.name.lower(),
        "floor": arithmetic.floor,
        "zero": arithmetic.zero_scale,
    }
    name = ",".join(f"{key}={value}" for key, value in parts.items() if value)
    return Recipe(name, "", "own", arithmetic)


def _parse_parts(text: str) -> Arithmetic:
    with suppress(KeyError, ValueError):
        parts = dict(part.split("=") for part in text.upper().replace(" ", "").split(","))
        zero = float(parts.pop("ZERO", 0))
        arithmetic = Arithmetic(
            ScaleRule[parts.pop("SCALE")],
            CodeRule[parts.pop("CODE", "DIVIDE")],
            Rounding[parts.pop("ROUND", "NEVER")],
            floor=float(parts.pop("FLOOR", 0 if zero else 1e-4)),
            zero_scale=zero,
        )
        if not parts and arithmetic.is_valid:
            return (
                replace(arithmetic, scale_dtype=ScaleDtype.BF16)
                if arithmetic.rounding
                else arithmetic
            )
    raise Fp8ConvertError(
        f"'{text}' is not a valid recipe. Write it like scale=product,code=reciprocal,floor=1e-4; "
        "docs/reference/commands.md has the parts and their limits."
    )


_SCALE_DTYPE_ALIASES = {"FLOAT32": "FP32", "F32": "FP32", "BFLOAT16": "BF16", "UE8M0": "E8M0"}


def parse_scale_dtype(name: str) -> ScaleDtype:
    key = _SCALE_DTYPE_ALIASES.get(str(name).upper(), str(name).upper())
    if key not in ScaleDtype.__members__:
        hint = did_you_mean(name, ["fp32", "bf16", "e8m0"])
        raise Fp8ConvertError(f"'{name}' is not a scale dtype. {hint}Choose fp32, bf16 or e8m0.")
    return ScaleDtype[key]
