"""Convert a bf16 checkpoint to FP8 or FP4. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fp8convert.errors import Fp8ConvertError

if TYPE_CHECKING:
    from fp8convert.commands.convert import ConvertResult, DequantizeResult, convert, dequantize
    from fp8convert.commands.diff import diff
    from fp8convert.commands.doctor import BackendCheck, DoctorResult, doctor
    from fp8convert.commands.eval import EvalResult, eval
    from fp8convert.commands.plan import PlanResult, plan
    from fp8convert.commands.quantize_named import quantize_named
    from fp8convert.commands.recipes import RecipesResult, recipes
    from fp8convert.commands.recommend import RecommendResult, recommend
    from fp8convert.commands.sensitivity import SensitivityResult, sensitivity
    from fp8convert.commands.upload import UploadResult, upload
    from fp8convert.commands.verify import VerifyResult, verify
    from fp8convert.compare.results import DiffResult
    from fp8convert.live.buckets import in_buckets
    from fp8convert.quant.tensor_api import (
        dequantize_fp4,
        dequantize_tensor,
        per_token_quant,
        quantize,
        quantize_fp4,
    )

__version__ = "0.2.0"
__all__ = [
    "BackendCheck",
    "ConvertResult",
    "DequantizeResult",
    "DiffResult",
    "DoctorResult",
    "EvalResult",
    "Fp8ConvertError",
    "PlanResult",
    "RecipesResult",
    "RecommendResult",
    "SensitivityResult",
    "UploadResult",
    "VerifyResult",
    "__version__",
    "convert",
    "dequantize",
    "dequantize_fp4",
    "dequantize_tensor",
    "diff",
    "doctor",
    "eval",
    "in_buckets",
    "per_token_quant",
    "plan",
    "quantize",
    "quantize_fp4",
    "quantize_named",
    "recipes",
    "recommend",
    "sensitivity",
    "upload",
    "verify",
]

# Imported at first use, so that `fp8convert --help` waits for neither numpy nor torch. A command
# and its result are in the module of its name.
_ELSEWHERE = {
    "BackendCheck": "commands.doctor",
    "in_buckets": "live.buckets",
    **dict.fromkeys(("dequantize", "DequantizeResult"), "commands.convert"),
    **dict.fromkeys(("quantize", "quantize_fp4", "per_token_quant"), "quant.tensor_api"),
    **dict.fromkeys(("dequantize_tensor", "dequantize_fp4"), "quant.tensor_api"),
}
_TAKING_PATHS = (
    "convert",
    "dequantize",
    "diff",
    "eval",
    "plan",
    "recommend",
    "sensitivity",
    "upload",
    "verify",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'fp8convert' has no attribute '{name}'")
        module = _ELSEWHERE.get(name) or f"commands.{name.removesuffix('Result').lower()}"
        found = getattr(import_module(f"fp8convert.{module}"), name)
        if name in _TAKING_PATHS:
            found = import_module("fp8convert.commands.signatures").explaining_types(found)
        globals()[name] = found
        return found


def __dir__() -> list[str]:
    return __all__
