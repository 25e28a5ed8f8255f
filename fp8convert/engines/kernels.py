"""Which kernel an engine takes on a GPU, with its default flags, and what that kernel computes."""

from typing import NamedTuple

from fp8convert.engines.engines import Engine
from fp8convert.engines.gpus import Gpu
from fp8convert.formats.config import STATIC, UNQUANTIZED
from fp8convert.quant.schemes import Scheme


class Kernel(NamedTuple):
    name: str
    inputs: str  # bf16, float, ue8m0, static, nvfp4 or mxfp4
    emulated: bool = False  # activations are rounded, but the product is in 16 bits
    requantizes: bool = False  # at load, weights with float scales are rounded to powers of two
    refusal: str | None = None  # why the engine does not run this on that GPU
    is_read: bool = True  # from the engine's source; otherwise the other fields are an estimate


class Fp8Cache(NamedTuple):
    """What `--kv-cache-dtype fp8` does."""

    refusal: str | None = None
    queries: str = "bf16"  # or rounded to FP8, by the scale of that name: q_scale, k_scale or 1
    automatic_in: tuple[str, ...] = ()  # the formats whose static KV scheme turns it on unasked
    is_read: bool = True


def kernel_for(
    engine: Engine,
    gpu: Gpu,
    format: str,
    scheme: Scheme,
    activations: str,
    *,
    routed: bool,
    powers_of_two: bool,
    family: str | None = None,
) -> Kernel:
    """Estimate it from the formats that the GPU can multiply."""
    least = 89 if scheme.name in ("block", "channel", "tensor") else 100
    if activations == UNQUANTIZED or 0 < gpu.capability < least:
        return Kernel("unknown", "bf16", is_read=False)
    fp8 = "static" if activations == STATIC else "ue8m0" if scheme.name == "mx" else "float"
    return Kernel("unknown", scheme.name if scheme.element.packed else fp8, is_read=False)


def memory_share(engine: Engine) -> float | None:
    """Return the share of a GPU's memory that the engine takes by default, if it is fixed."""
    return {"vllm": 0.92}.get(engine.name)


def fp8_cache(engine: Engine, gpu: Gpu) -> Fp8Cache:
    return Fp8Cache(is_read=False)
