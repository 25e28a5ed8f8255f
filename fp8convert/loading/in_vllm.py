"""vLLM's model on the meta device, and its own `load_weights`."""

from fp8convert.loading import vllm_model  # isort: skip (it chooses vLLM's platform)

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from fp8convert.loading.answer import CHECKPOINT, Answer, Unable, describe
from fp8convert.loading.meta import Headers, Tracer, meta_tensors, with_fewer_experts


def load(headers: Headers, answer: Answer) -> None:
    vllm_model.use_gpu_kernels()
    vllm_model.allow_any_layer()
    headers, samples = with_fewer_experts(headers)
    tensors, tracer = dict(meta_tensors(headers)), Tracer(samples)
    with ExitStack() as stack:
        try:
            model, _ = stack.enter_context(vllm_model.built(CHECKPOINT, "meta"))
        except Exception as error:
            _build_unquantized()
            answer.raised = describe(error)
            return
        try:
            with tracer:
                loaded = model.load_weights(tracer.feed(tensors)) or ()
        except Exception as error:
            if isinstance(error, NotImplementedError) or "meta" in str(error).lower().split():
                raise Unable(f"its loader needs the values too ({describe(error)})") from error
            answer.raised, answer.raised_at = describe(error), tracer.last
            return
    for name, parameter in _parameters_to_load(model):
        written = tracer.values_written(parameter)
        if written < parameter.numel() and (written or name not in loaded):
            answer.missing.append(name)
    for name, tensor in tensors.items():
        if name not in tracer.used:
            answer.unexpected.append(name)
        elif 0 < (read := tracer.values_read(tensor)) < tensor.numel():
            answer.misshapen[name] = f"it takes {read:,} of the {tensor.numel():,} values"


def _build_unquantized() -> None:
    """If that fails too, the fault is not the conversion's."""
    config = json.loads(Path(CHECKPOINT, "config.json").read_bytes())
    for place in config, *config.values():
        if isinstance(place, dict):
            place.pop("quantization_config", None)
    Path("plain").mkdir()
    Path("plain", "config.json").write_text(json.dumps(config))
    try:
        with vllm_model.built("plain", "meta"):
            pass
    except Exception as error:
        raise Unable(f"it does not build this model even in bf16 ({describe(error)})") from error


def _parameters_to_load(model: Any) -> Iterator[tuple[str, Any]]:
    """A KV cache's scales have defaults."""
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if not isinstance(getattr(owner, "quant_method", None), BaseKVCacheMethod):
            yield name, parameter
