"""The memory that a served model leaves for its KV cache, and how many tokens that is."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fp8convert.engines.cache_size import cache_size
from fp8convert.engines.engines import ENGINES
from fp8convert.engines.kernels import memory_share
from fp8convert.engines.limits import ways_split
from fp8convert.engines.served import Deployment
from fp8convert.engines.targets import is_head
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.names import as_first_expert

# An estimate: activations, CUDA graphs and the driver's own memory. Engines take larger batches on
# larger GPUs, so it grows with the memory.
RESERVE = 0.07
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


def share_of(on: Deployment) -> float:
    """An engine with no fixed share is taken to leave as much free as vLLM does."""
    return memory_share(on.engine) or memory_share(ENGINES["vllm"]) or 1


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
        weights = sum(
            size // ways_split(name, gpus, architecture) for name, size in self._loaded.items()
        )
        room = int(on.gpu.memory * (share_of(on) - RESERVE)) - weights
        if not (cache := cache_size(self.model, gpus)):
            return Fit(room, None, None)
        longest = cache.longest or ENOUGH_TOKENS
        if room < cache.bytes_for(longest):
            return Fit(room, cache.tokens_in(max(room, 0)), cache.longest)
        return Fit(room, longest * room // cache.bytes_for(longest), cache.longest)
