"""What `recommend` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServingChoice:
    """One way to serve the model. Without a plan, all after `reason` is empty."""

    name: str  # such as FP8
    flags: tuple[str, ...] | None  # of `convert`; None for the source as it is
    verdict: str  # yes, no, partly or untested: whether the engine loads it on these GPUs
    evidence: str = "none"  # or ran or source
    reason: str | None = None  # why the verdict is not yes
    precision: str = ""  # as it runs there, such as W4A16
    computes: str = ""  # yes, no or partly: no if the GPU only stores the format
    kernels: tuple[str, ...] = ()
    kernels_are_read: bool = False  # from the engine's source, and not estimated
    weight_bytes: int = 0  # of the safetensors files
    cache_bytes: int = 0  # an estimate for each GPU; below 0 if the weights do not fit
    tokens: int | None = None  # that fit in the cache; None if its size is not known
    gpus_needed: int | None = None  # the number asked for if that holds it, or else the fewest
    convert: str | None = None
    serve: str | None = None


@dataclass(frozen=True, kw_only=True)
class GpuAdvice:
    gpu: str
    gpus: int
    memory_bytes: int  # of each
    choices: tuple[ServingChoice, ...]  # the least loss first, and then any mix
    recommended: ServingChoice | None  # None if nothing fits
    why: str
    read: tuple[str, ...]  # what the figures rest on
    estimated: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class MixPart:
    scheme: str  # nvfp4, channel, block or bf16
    groups: int
    share: float  # of the quantizable weights


@dataclass(frozen=True, kw_only=True)
class BestMix:
    rules_file: str
    size: int  # that was asked for
    weight_bytes: int  # of the safetensors files that `convert` writes
    precision: str
    parts: tuple[MixPart, ...]
    # Estimates on the text on which the choice was made. `eval` measures them on another.
    kl: float
    kl_of_nvfp4: float
    text: str
    tokens: int
    verdict: str
    convert: str
    serve: str | None


@dataclass(frozen=True, kw_only=True)
class RecommendResult:
    source: str
    family: str | None
    engine: str
    advice: tuple[GpuAdvice, ...]  # for one GPU, or for the common ones; none for a mix with no GPU
    mix: BestMix | None
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
