"""The recipes by name: each tool's arithmetic, as one row."""

from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import Enum
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.quant.arithmetic import Arithmetic, CodeRule, Rounding, ScaleDtype, ScaleRule
from fp8convert.quant.blocks import MX, Block


class Evidence(Enum):
    """Why we believe that a recipe gives its tool's bytes."""

    CHECKED = "checked"  # the tests hold digests of what the tool itself wrote
    READ = "read"  # from its source only
    UNCONFIRMED = "unconfirmed"  # from others' reports
    OWN = "own"  # it stands for no tool


@dataclass(frozen=True)
class Recipe:
    name: str
    tool: str
    evidence: Evidence
    arithmetic: Arithmetic


def _row(name: str, tool: str, evidence: str, rules: str, **rest: Any) -> tuple[str, Recipe]:
    scale, code, rounding = (*rules.upper().split(), "NEVER")[:3]
    arithmetic = Arithmetic(ScaleRule[scale], CodeRule[code], Rounding[rounding], **rest)
    return name, Recipe(name, tool, Evidence(evidence), arithmetic)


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


def recipe_named(name: str, block: Block | None = None) -> Recipe:
    """A tool with other arithmetic for MXFP8 has a row for it, which that block selects."""
    if "=" in str(name):
        return recipe_of(_parse_parts(name))
    if name not in RECIPES:
        nearest = get_close_matches(str(name), RECIPES, n=1)
        hint = f"The nearest is {nearest[0]}. " if nearest else ""
        raise Fp8ConvertError(
            f"There is no recipe '{name}'. {hint}`fp8convert recipes` lists them all."
        )
    return RECIPES.get(f"{name}-mx" if block == MX else name, RECIPES[name])


def recipe_of(arithmetic: Arithmetic) -> Recipe:
    """A combination of parts, under a name that `recipe_named` takes."""
    parts = {
        "scale": arithmetic.scale_rule.name.lower(),
        "code": arithmetic.code_rule.name.lower(),
        "round": arithmetic.rounding and arithmetic.rounding.name.lower(),
        "floor": arithmetic.floor,
        "zero": arithmetic.zero_scale,
    }
    name = ",".join(f"{key}={value}" for key, value in parts.items() if value)
    return Recipe(name, "", Evidence.OWN, arithmetic)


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
        if not parts and arithmetic.is_sound:
            return replace(arithmetic, scale_dtype=_BF16) if arithmetic.rounding else arithmetic
    raise Fp8ConvertError(
        f"'{text}' is not a sound recipe. Write it like scale=product,code=reciprocal,floor=1e-4; "
        "docs/recipes.md has the parts and their limits."
    )


def parse_scale_dtype(name: str) -> ScaleDtype:
    if str(name).upper() not in ScaleDtype.__members__:
        raise Fp8ConvertError(f"'{name}' is not a scale dtype. Give fp32, bf16 or e8m0.")
    return ScaleDtype[name.upper()]


def choose_recipe(
    name: str, block: Block | None, dtype: ScaleDtype | None
) -> tuple[Recipe, Block | None]:
    """The recipe with its scales in `dtype`, which must hold their values, and its block."""
    recipe = recipe_named(name, block)
    block = block or (MX if recipe.name.endswith("-mx") else None)
    arithmetic, exact = recipe.arithmetic, recipe.arithmetic.exact_dtypes
    mx = block == MX
    if mx and not (arithmetic.has_powers_of_two and dtype in (None, ScaleDtype.E8M0)):
        raise Fp8ConvertError(
            f"MXFP8 has e8m0 scales, which are powers of two. Choose a recipe such as "
            f"{DEFAULT_RECIPE} or torchao-mx, and no other scale dtype."
        )
    dtype = ScaleDtype.E8M0 if mx else dtype or arithmetic.scale_dtype
    if dtype not in exact:
        other = "float-bf16 or qwen" if dtype is ScaleDtype.BF16 else DEFAULT_RECIPE
        raise Fp8ConvertError(
            f"Storing the scales of recipe {recipe.name} as {dtype} would change their values. "
            f"Store them as {' or '.join(map(str, exact))}, or choose a recipe such as {other}."
        )
    return replace(recipe, arithmetic=replace(arithmetic, scale_dtype=dtype)), block
