"""Keys and values as a model hands them to its cache, and in FP8 as an engine stores them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from inspect import signature
from typing import Any

import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.activations import read_scales, with_static_scale
from fp8convert.evaluate.models import Model
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint
from fp8convert.model.names import layer_of
from fp8convert.storage.files import Files

# Gets the layer, `k` or `v`, and the states as [windows, heads, tokens, width].
OnStore = Callable[[int, str, torch.Tensor], torch.Tensor]
_SCALE = re.compile(r"\.(?:(q|k|v|kv)_scale|([kv])_proj\.output_scale)$")


def cache_arguments(model: Model, on_store: OnStore) -> dict[str, Any]:
    """Return the keywords for one run, in which attention reads what `on_store` returns."""

    class Passing(transformers.DynamicCache):
        """Sees keys after norm and RoPE. It keeps none, as no token follows."""

        def update(self, keys: Any, values: Any, layer: int, *rest: Any, **named: Any) -> Any:  # type: ignore[override]
            return on_store(layer, "k", keys), on_store(layer, "v", values)

    # transformers is renaming it, and warns of the old name where a family has the new one.
    keywords = signature(model.network.forward).parameters
    keyword = "cache" if "cache" in keywords else "past_key_values"
    return {keyword: Passing(config=model.network.config), "use_cache": True}


class RoundedCache:
    """An FP8 cache, with the checkpoint's scales or else with 1, as in vLLM and SGLang."""

    def __init__(self, files: Files, model: Checkpoint, rounds_queries: bool) -> None:
        self._name, self._rounds_queries = model.name, rounds_queries
        self._scales: dict[tuple[int | None, str], torch.Tensor] = {}
        self._stored, self._attended = set[int](), set[int]()
        if model.quant_config and model.quant_config.kv_cache == "dynamic":
            raise self._not_modelled("FastDeploy's dynamic cache")
        for name in filter(KV_TENSOR.search, model.tensors):
            if not (found := _SCALE.search(name)):
                if name.endswith((".prob_scale", "zero_point")):  # neither engine's e4m3 uses them
                    continue
                raise self._not_modelled(name)
            scales = read_scales(files, model.tensors[name]).reshape(-1, 1, 1)  # one, or by head
            for kind in found[1] or found[2]:
                self._scales[layer_of(name), kind] = scales

    def _not_modelled(self, what: str) -> Fp8ConvertError:
        return Fp8ConvertError(
            f"{self._name} has {what}, and only the FP8 cache of vLLM and SGLang is modelled. Drop "
            "--kv-cache."
        )

    @property
    def scales(self) -> str:
        return "static" if self._scales else "unit"

    @property
    def missed_queries(self) -> bool:
        return self._rounds_queries and bool(self._stored - self._attended)

    def _rounded(self, layer: int, kind: str, states: torch.Tensor) -> torch.Tensor:
        scale = self._scales.get((layer, kind), torch.ones(1, 1, 1)).to(states.device)
        if len(scale) > 1:  # queries have several heads for each of the cache's
            scale = scale.repeat_interleave(states.shape[1] // len(scale), 0)
        return with_static_scale(scale, states)

    def _store(self, layer: int, kind: str, states: torch.Tensor) -> torch.Tensor:
        self._stored.add(layer)
        return self._rounded(layer, kind, states)

    @contextmanager
    def inside(self, model: Model) -> Iterator[None]:
        """Give each of the model's runs this cache."""
        own, usual = set(model.network.modules()), ALL_ATTENTION_FUNCTIONS.get_interface

        def with_cache(_: Any, args: Any, keywords: dict[str, Any]) -> Any:
            return args, keywords | cache_arguments(model, self._store)

        def attend(attention: Any, module: Any, query: Any, *rest: Any, **named: Any) -> Any:
            layer = getattr(module, "layer_idx", None)
            if module in own and layer in self._stored and self._rounds_queries:
                self._attended.add(layer)
                query = self._rounded(layer, "q", query)
            return attention(module, query, *rest, **named)

        # No hook sees the queries after RoPE, and a registered function could not reach a
        # family's own eager one.
        ALL_ATTENTION_FUNCTIONS.get_interface = lambda *args: partial(attend, usual(*args))  # type: ignore[method-assign]
        try:
            with model.network.register_forward_pre_hook(with_cache, with_kwargs=True):
                yield
        finally:
            del ALL_ATTENTION_FUNCTIONS.get_interface
        if not self._stored:
            raise Fp8ConvertError(f"{self._name} keeps no keys and values. Drop --kv-cache.")
