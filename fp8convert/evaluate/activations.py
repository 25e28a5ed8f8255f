"""Round a linear layer's inputs to FP8 or NVFP4 and back, as an engine does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch.nn import functional

from fp8convert.engines.engines import BF16
from fp8convert.engines.served import Deployment, ServedModel, declared_inputs
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.deferred import Deferred, multiply
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import STATIC, UNQUANTIZED
from fp8convert.model.names import input_group
from fp8convert.quant import reference_fp4
from fp8convert.quant.arithmetic import Cast
from fp8convert.quant.reference import SAFETENSORS_DTYPES
from fp8convert.quant.schemes import (
    BLOCK_FP8,
    E2M1,
    E4M3,
    MXFP4,
    NVFP4,
    SCHEMES,
    WHOLE,
    Block,
    Scheme,
)
from fp8convert.quant.tensor_api import rounded
from fp8convert.storage.files import Files
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import Tensor

Rounding = Callable[[torch.Tensor], torch.Tensor]
_UNKNOWN = "unknown"  # a way to round inputs that is not modelled


@dataclass(frozen=True)
class Activations:
    """How the inputs of each of a model's quantized weights are rounded."""

    model: Checkpoint
    static: Mapping[str, float]  # by `input_group`: the largest magnitude over 448
    asked: str | None = None  # float or ue8m0, for dynamic FP8 scales
    on: Deployment | None = None  # its kernels decide, in place of the config

    def __post_init__(self) -> None:
        if self.asked and self.asked not in (self.scales or "").split("+"):
            words = {None: "16 bits", "ue8m0": "powers of two only"}
            have = words.get(self.scales, "static scales")
            raise Fp8ConvertError(
                f"This model's activations have {have}. Drop --activation-scales."
            )

    @property
    def scales(self) -> str | None:
        """static, float, ue8m0 or nvfp4, or several joined by `+`. None if no input is rounded."""
        return "+".join(sorted(set(self._ways.values()) - {"", _UNKNOWN})) or None

    @property
    def not_modelled(self) -> list[str]:
        """The FP4 weights whose inputs stay in 16 bits here, though an engine may round them."""
        return [name for name, way in self._ways.items() if way == _UNKNOWN]

    @cached_property
    def _ways(self) -> dict[str, str]:
        return {name: self._way(name, self.model.schemes[name]) for name in self.model.linears}

    @cached_property
    def served(self) -> ServedModel | None:
        return ServedModel(self.model, self.on) if self.on else None

    @cached_property
    def _has_fp8_inputs_for_fp4(self) -> bool:
        return "W4A8" in str(self.model.quantization)  # ModelOpt's name for it

    def _way(self, name: str, scheme: Scheme) -> str:
        """Return one of the names in `scales`, or none for inputs that stay in 16 bits."""
        is_static = input_group(name) in self.static
        if self.served:
            way = self.served.kernel(name).inputs
            lacks_scale = way in (STATIC, NVFP4.name) and not is_static
            return "" if way == BF16 else _UNKNOWN if lacks_scale else way
        if declared_inputs(self.model, name) == UNQUANTIZED:
            return ""
        if scheme.element.packed:  # under MXFP4, each engine and card makes its own choice
            is_nvfp4 = is_static and scheme.has_global_scale and not self._has_fp8_inputs_for_fp4
            return NVFP4.name if is_nvfp4 else _UNKNOWN
        if is_static:
            return STATIC
        if scheme.fixed_scales:  # MX always has powers of two
            return "ue8m0"
        config = self.model.quant_config
        return self.asked or ("ue8m0" if config and config.powers_of_two else "float")

    def rounding(self, name: str, scheme: Scheme) -> Rounding | None:
        way = self._way(name, scheme)
        if way == STATIC:
            return partial(with_static_scale, self.static[input_group(name)])
        if way == NVFP4.name:  # only the global scale is static
            return partial(_in_nvfp4, E2M1.maximum / self.static[input_group(name)])
        if way == MXFP4.name:
            return partial(_by_token, MXFP4, "torchao-rceil-mxfp4")
        if way in ("", _UNKNOWN):
            return None
        # Each token has a scale for each block of the weight's columns.
        cols = scheme.block.cols
        rows = SCHEMES["channel"] if cols == WHOLE else BLOCK_FP8.with_block(Block(1, cols))
        return partial(_by_token, rows, way)

    def product(self, inputs: torch.Tensor, weight: Deferred) -> torch.Tensor:
        scheme = self.model.schemes.get(name := next(weight.sources()))
        if not (scheme and inputs.numel()):
            return multiply(inputs, weight)
        if rounding := self.rounding(name, scheme):
            inputs = rounding(inputs)
        if self.served and self.served.kernel(name).requantizes:
            return functional.linear(inputs, rounded(scheme.plain, "ue8m0", weight.value()))
        return multiply(inputs, weight)


def _in_nvfp4(divisor: float, inputs: torch.Tensor) -> torch.Tensor:
    """Unlike under the recipes for weights, a group whose scale rounds to 0 is lost. The order of
    the products is vLLM's, since it decides ties.
    """
    groups, g = inputs.unflatten(-1, (-1, NVFP4.block.cols)), inputs.new_tensor(divisor)
    s = with_static_scale(1, g * (groups.abs().amax(-1, keepdim=True) * (1 / E2M1.maximum)))
    scaled = groups.abs() * (1 / (s.where(s > 0, 1) * (1 / g)))
    codes = reference_fp4.cast(groups, scaled, Cast.EVEN_ZERO_IS_POSITIVE)
    return (torch.from_numpy(E2M1.values).to(inputs.device)[codes.int()] * (s / g)).flatten(-2)


def _by_token(scheme: Scheme, recipe: str, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    return rounded(scheme, recipe, rows).to(inputs.dtype).reshape(inputs.shape)


def with_static_scale(scale: float | torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    codes = (inputs / scale).clamp_(-E4M3.maximum, E4M3.maximum).to(torch.float8_e4m3fn)
    return codes.to(inputs.dtype).mul_(scale)


def read_scales(files: Files, tensor: Tensor) -> torch.Tensor:
    bits = torch.from_numpy(read_matrix(files, Matrix.flat(tensor)))
    return bits.view(SAFETENSORS_DTYPES[tensor.dtype]).float()


def static_scales(files: Files, model: Checkpoint) -> dict[str, float]:
    """Return the stored scales as `Activations.static`. Engines take the largest that they fuse."""
    scales: dict[str, float] = {}
    for name, scheme in model.schemes.items():
        # The config decides: under dynamic activations, no engine uses a scale that was left.
        if declared_inputs(model, name) not in (None, STATIC) or not (
            tensor := model.input_scale(name)
        ):
            continue
        if scheme.divides and not tensor.name.endswith("global_scale"):  # it is for FP8 inputs
            continue
        values = read_scales(files, tensor).double()
        if scheme.has_global_scale:
            values = E2M1.maximum * (1 / values if scheme.divides else values)
        scale = values.max().item()
        scales[input_group(name)] = max(scale, scales.get(input_group(name), scale))
    return scales
