"""What `eval` rounds beside the weights: as the flags say, or as an engine does on a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from fp8convert.arguments import one_of
from fp8convert.engines.engines import engine_named
from fp8convert.engines.gpus import gpu_named, local_gpus
from fp8convert.engines.kernels import fp8_cache
from fp8convert.engines.served import Deployment, ServedModel
from fp8convert.engines.support import EngineSupport
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint, is_of_activations, sample_scales
from fp8convert.formats.config import STATIC, UNQUANTIZED
from fp8convert.messages import Progress, some
from fp8convert.model.names import experts_module, in_order, module_of, siblings
from fp8convert.quant.schemes import TENSOR, are_powers_of_two
from fp8convert.storage.files import Files

if TYPE_CHECKING:
    from fp8convert.evaluate.activations import Activations
    from fp8convert.evaluate.models import Model, Product


class ServingOptions(NamedTuple):
    activations: bool | None  # None follows the config
    scales: str | None
    kv_cache: bool
    on: Deployment | None

    @classmethod
    def parse(
        cls,
        activations: bool | None,
        scales: str | None,
        cache: bool,
        gpu: str | None,
        engine: str | None,
    ) -> "ServingOptions":
        one_of("--activation-scales", scales, ["float", "ue8m0"])
        if activations is False and (scales or gpu is not None or engine is not None):
            raise Fp8ConvertError(
                "--no-activations measures the weights alone, so it does not go with --gpu, "
                "--engine or --activation-scales. Drop one of them."
            )
        if gpu is None and engine is None:
            return cls(True if scales else activations, scales, cache, None)
        if scales or activations:
            flag = "--activation-scales" if scales else "--activations"
            raise Fp8ConvertError(f"--gpu and --engine choose the activations. Drop {flag}.")
        reader = engine_named(engine or "vllm")
        if not (found := (gpu_named(gpu), 1) if gpu is not None else local_gpus()):
            raise Fp8ConvertError(
                "--engine needs a GPU to ask about, and none was found here. Add --gpu NAME."
            )
        return cls(True, None, cache, Deployment(reader, found[0]))


class ServedArithmetic:
    def __init__(
        self, asked: ServingOptions, model: Checkpoint, kind: str, files: Files, report: Progress
    ) -> None:
        from fp8convert.evaluate.kv_cache import RoundedCache

        self._model, self._files = model, files
        self._served = _served(model, asked.on) if asked.on else None
        self._inputs, self._cache = _inputs_of(asked, model, files, report), None
        if asked.kv_cache and kind != "decoder":
            raise Fp8ConvertError(
                f"The KV cache is modelled only for a decoder on a text, and this is run as "
                f"{kind}. Drop --kv-cache."
            )
        self._is_latent = any(".kv_a_proj" in name for name in model.tensors)
        if asked.kv_cache or (kind == "decoder" and self._served and self._served.has_fp8_cache):
            rounds = asked.on and fp8_cache(asked.on.engine, asked.on.gpu).rounds_queries
            self._cache = RoundedCache(files, model, bool(rounds) and not self._is_latent)

    @property
    def product(self) -> "Product":
        from fp8convert.evaluate.deferred import multiply

        return self._inputs.product if self._inputs else multiply

    def inside(self, model: "Model") -> AbstractContextManager[None]:
        return self._cache.inside(model) if self._cache else nullcontext()

    def fields(self) -> dict[str, Any]:
        """Return those of `EvalResult`."""
        scales = self._inputs.scales if self._inputs else None
        return {
            "activations": bool(scales),
            "activation_scales": scales,
            "kv_cache": self._cache.scales if self._cache else None,
            "served_by": str(self._served.on) if self._served else None,
            "precision": self._served.precision if self._served else None,
        }

    def unchecked(self) -> Iterator[str]:
        model, inputs = self._model, self._inputs
        if inputs and inputs.not_modelled:
            names = in_order({experts_module(n) or module_of(n) for n in inputs.not_modelled})
            yield f"what rounding the inputs of {some(names)} costs, which stay in 16 bits here"
        # A static scale that is far too small clips everything, and only a run with it shows that.
        scales = [name for name in model.tensors if is_of_activations(name)]
        of_cache = [name for name in scales if KV_TENSOR.search(name)]
        if of_cache and not self._cache:
            yield "what the KV cache's static scales cost, since --kv-cache was not given"
        is_static = model.quant_config and STATIC in model.quant_config.activations
        if is_static and scales != of_cache and not inputs:
            yield "what the activations' static scales cost, since activations were left out"
        if self._served:
            yield from self._unknown_of(self._served)

    def _unknown_of(self, served: ServedModel) -> Iterator[str]:
        model, on = self._model, served.on
        if not served.is_read:
            yield f"the arithmetic of {on}, which is estimated and was not read from its source"
        if any(kernel.inputs == "mxfp4" for kernel in served.kernels):
            yield f"how {on} chooses the scales of MXFP4 activations, which are rounded up here"
        if self._cache and (self._is_latent or not fp8_cache(on.engine, on.gpu).is_read):
            yield f"how {on} keeps this model's FP8 cache, which was not read from its source"
        if self._cache and self._cache.missed_queries:
            yield "what rounding the queries costs, since this family's attention hides them"
        fused = (name for name in model.linears if siblings(name))
        if any(model.schemes[name].block == TENSOR for name in fused) and not (
            are_powers_of_two(sample_scales(self._files, model)).all()
        ):
            yield f"that {on.engine.name} may round fused weights again, to their largest scale"


def _served(model: Checkpoint, on: Deployment) -> ServedModel:
    """Refuse to measure what would not be served."""
    served, support = ServedModel(model, on), EngineSupport.of(model)
    loads = support.loads(on.engine) if support else None
    if reason := loads.reason if loads and loads.verdict == "no" else served.refusal:
        raise Fp8ConvertError(
            f"{on} does not run {model.name}: {reason}. `fp8convert recommend` of the source "
            "shows what does."
        )
    return served


def _inputs_of(
    asked: ServingOptions, model: Checkpoint, files: Files, report: Progress
) -> "Activations | None":
    from fp8convert.evaluate.activations import Activations, static_scales

    if asked.activations is False:
        declared = model.quant_config.activations if model.quant_config else ""
        if declared != UNQUANTIZED:
            note = "Activations were left out: engines quantize this model's too, which adds error."
            report.note(note)
        return None
    inputs = Activations(model, static_scales(files, model), asked.scales, asked.on)
    if asked.activations and not (inputs.scales or asked.on):
        cause = "leaves activations in 16 bits"
        if inputs.not_modelled:
            cause = "leaves the inputs of its FP4 weights to the engine"
        raise Fp8ConvertError(
            f"The config of {model.name} {cause}. Drop --activations, or give --gpu NAME instead."
        )
    return inputs
