"""The arithmetic of a checkpoint: as its config asks for it, and as an engine does it on a GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from fp8convert.engines.engines import Engine
from fp8convert.engines.gpus import GpuType
from fp8convert.engines.kernels import EngineKernel, kernel_for
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.formats.config import DYNAMIC, STATIC, UNQUANTIZED
from fp8convert.formats.fp8 import FP8
from fp8convert.messages import listed
from fp8convert.model.names import experts_module, module_of
from fp8convert.quant.schemes import MXFP4, Scheme

_INPUT_BITS = {"bf16": 16, "nvfp4": 4, "mxfp4": 4}  # by `EngineKernel.inputs`; the others are FP8


def declared_inputs(model: Checkpoint, name: str) -> str | None:
    """Return what the config says of a weight's inputs, if there is a config."""
    config = model.quant_config
    return config.group_of(module_of(name)).activations if config else None


def precision_of(model: Checkpoint) -> str:
    """Return the bits of weights and activations that the config asks for, such as W4A16."""

    def input_bits(name: str) -> int | None:
        declared, scheme = declared_inputs(model, name), model.schemes[name]
        if scheme.name == MXFP4.name:  # each engine and GPU makes its own choice
            return None
        if declared == UNQUANTIZED:
            return 16
        return 8 if not scheme.element.packed else 4 if declared == STATIC else None

    return _notation(model, ((name, input_bits(name)) for name in model.linears))


def _notation(model: Checkpoint, input_bits: Iterable[tuple[str, int | None]]) -> str:
    pairs = {(model.schemes[name].element.bits, bits or 0) for name, bits in input_bits}
    names = (f"W{w}A{a}" if a else f"W{w}" for w, a in sorted(pairs, reverse=True))
    return listed(list(names)) or "W16A16"


@dataclass(frozen=True)
class Deployment:
    """One engine on one kind of GPU."""

    engine: Engine
    gpu: GpuType

    def __str__(self) -> str:
        return f"{self.engine.name} on {self.gpu.name}"


@dataclass(frozen=True)
class ServedModel:
    model: Checkpoint
    on: Deployment

    def kernel(self, name: str) -> EngineKernel:
        declared = declared_inputs(self.model, name) or DYNAMIC
        return self._kernel(self.model.schemes[name].plain, declared, bool(experts_module(name)))

    @cached_property
    def _kernel(self) -> Callable[[Scheme, str, bool], EngineKernel]:
        config, family = self.model.quant_config, self.model.rules.architecture.model_type
        format, powers = (config.format, config.powers_of_two) if config else (FP8, False)

        def of(scheme: Scheme, inputs: str, routed: bool) -> EngineKernel:
            where = self.on.engine, self.on.gpu, format
            return kernel_for(
                *where, scheme, inputs, routed=routed, powers_of_two=powers, family=family
            )

        return cache(of)

    @cached_property
    def kernels(self) -> list[EngineKernel]:
        return list(dict.fromkeys(map(self.kernel, self.model.linears)))

    @property
    def refusal(self) -> str | None:
        return next((kernel.refusal for kernel in self.kernels if kernel.refusal), None)

    @property
    def has_fp8_cache(self) -> bool:
        """Whether it has the scales for one. Our serve commands then turn it on."""
        config = self.model.quant_config
        return bool(config and config.kv_cache == STATIC and self.on.engine.static_kv)

    @property
    def is_read(self) -> bool:
        return all(kernel.is_read for kernel in self.kernels)

    @property
    def computes(self) -> str:
        """yes, no or partly: whether the GPU multiplies codes, and does not just store them."""
        each = {kernel.inputs != "bf16" and not kernel.emulated for kernel in self.kernels}
        return "partly" if len(each) > 1 else "no" if each == {False} else "yes"

    @property
    def precision(self) -> str:
        inputs = ((name, self.kernel(name).inputs) for name in self.model.linears)
        return _notation(self.model, ((name, _INPUT_BITS.get(way, 8)) for name, way in inputs))
