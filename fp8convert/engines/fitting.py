"""The memory that a served model leaves for its KV cache, and how many tokens that is."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fp8convert.arguments import MIB
from fp8convert.engines.cache_size import cache_size
from fp8convert.engines.kernels import DEQUANTIZED
from fp8convert.engines.limits import ways_split
from fp8convert.engines.served import Deployment, ServedModel
from fp8convert.engines.targets import is_head
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.names import as_first_expert

# vLLM takes 92% of a GPU or more. We estimate 7% for activations, CUDA graphs and the driver: it
# takes larger batches on larger GPUs.
USUAL_SHARE = 0.85
_GIB = 1 << 30
LEAST_TOKENS, ENOUGH_TOKENS = 2048, 32768  # or the model's longest context, if that is less


class Fit(NamedTuple):
    room: int  # bytes for the cache on each GPU; below 0 if the weights do not fit
    tokens: int | None  # of all sequences together; None if the cache's size is not known
    longest: int | None  # the model's context

    def holds(self, tokens: int) -> bool:
        wanted = min(tokens, self.longest or tokens)
        return self.room > 0 and (self.tokens is None or self.tokens >= wanted)

    @property
    def shorter_context(self) -> int | None:
        """A context that fits, if the model's own does not: vLLM would then refuse to start."""
        is_short = self.tokens and self.longest and self.tokens < self.longest
        return 1 << self.tokens.bit_length() - 1 if is_short and self.tokens else None


def _step(on: Deployment) -> int:
    """Return how many tokens the engine takes at once by default."""
    if on.gpu.memory >= 160 * _GIB:
        return 16384
    if on.engine.name == "sglang":
        return 8192 if on.gpu.memory >= 60 * _GIB else 4096
    return 8192 if on.gpu.memory >= 70 * _GIB and on.gpu.capability != 80 else 2048


def usable_bytes(on: Deployment) -> int:
    """Estimate what a GPU has for weights and the cache, with the engine's default flags."""
    if on.engine.name == "sglang":  # it holds back 1.5 MiB for each such token, and about 2 GiB
        return on.gpu.memory - int(1.5 * MIB * _step(on)) - 2 * _GIB
    return int(on.gpu.memory * USUAL_SHARE)


@dataclass(frozen=True)
class Footprint:
    model: Checkpoint

    @cached_property
    def _loaded(self) -> Counter[str]:
        """The bytes of each weight in memory, with a layer's experts under the first one's name."""
        sizes, architecture = Counter[str](), self.model.rules.architecture
        for name, parameter in self.model.parameters.items():
            size = sum(part.size for part in parameter.parts)
            is_halved = parameter.tensor.dtype == "F32"  # engines serve such a model in 16 bits
            sizes[as_first_expert(name)] += size // 2 if is_halved else size
        for name in list(sizes):
            if architecture.is_mtp(name) or (architecture.tied and is_head(name)):
                del sizes[name]
        return sizes

    def fit(self, on: Deployment, gpus: int) -> Fit:
        architecture = self.model.rules.architecture
        room, served = usable_bytes(on), ServedModel(self.model, on)
        for name, size in self._loaded.items():
            if name in self.model.schemes and served.kernel(name).name == DEQUANTIZED.name:
                size *= 16 // self.model.schemes[name].element.bits
            room -= size // ways_split(name, gpus, architecture)
        if not (cache := cache_size(self.model, gpus, served.has_fp8_cache, _step(on))):
            return Fit(room, None, None)
        longest = cache.longest or ENOUGH_TOKENS
        if room < cache.bytes_for(longest):
            return Fit(room, cache.tokens_in(max(room, 0)), cache.longest)
        return Fit(room, longest * room // cache.bytes_for(longest), cache.longest)
