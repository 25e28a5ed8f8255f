"""Run a checkpoint in transformers, with only the weight in use in memory.

The weights come through our own reader and kernels: on a CPU, transformers misreads ragged and
fused FP8 ones. The checkpoint's own code is never run, so transformers must know its family.
"""

import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from math import prod
from typing import Any

import torch
import transformers

from fp8convert.errors import Fp8ConvertError, shortage
from fp8convert.evaluate.deferred import Deferred, Rows, multiply
from fp8convert.evaluate.memory import OUT_OF_MEMORY, Cache, available_memory
from fp8convert.formats.checkpoint import Checkpoint, is_of_activations
from fp8convert.formats.config import with_quantization
from fp8convert.lora.matching import shape_in_bf16
from fp8convert.model.names import is_weight_matrix
from fp8convert.model.weights import Weight, is_transposed_in_bf16, read_weight
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import WEIGHT_DTYPES, Dtype
from fp8convert.quant.reference import SAFETENSORS_DTYPES
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.recode import floats_of

# Stands in for each linear layer: it gets the inputs and the weight as [out, in].
Product = Callable[[torch.Tensor, Deferred], torch.Tensor]
_BUILDERS = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
)
# Checkpoints often lack these, and no output that is measured depends on them.
_UNUSED = re.compile(r"pooler\..*|.*\.masked_spec_embed")  # a classifier's pooler has a prefix
_WITHOUT_A_RUN = "convert it without calibration, and check it with `fp8convert verify --source`"


@contextmanager
def failures_of(action: str) -> Iterator[None]:
    """Turn transformers' errors into ours, and silence its logs and progress bars."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Fp8ConvertError:
        raise
    except Exception as error:
        if shortage(error):
            raise Fp8ConvertError(OUT_OF_MEMORY) from error
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        advice = "Check that it runs this model without trust_remote_code, or upgrade it."
        if isinstance(error, ImportError):
            advice = "Install that package."
        raise Fp8ConvertError(
            f"transformers {transformers.__version__} cannot {action} ({cause}). {advice}"
        ) from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def config_class(model: Checkpoint) -> Any:
    if not (model_type := model.config.get("model_type")):
        raise Fp8ConvertError(
            f"{model.name} has no config.json with a model_type, and cannot run without one. Give "
            "the folder that has it, or --config-from."
        )
    if str(model_type) not in transformers.CONFIG_MAPPING:
        raise Fp8ConvertError(
            f"transformers {transformers.__version__} has no model type '{model_type}' without "
            "trust_remote_code, and a checkpoint's code is never run. Upgrade transformers if a "
            f"later one has it, or {_WITHOUT_A_RUN}."
        )
    with failures_of(f"build {model.name}"):
        return transformers.CONFIG_MAPPING[model_type]


def _with_head(model: Checkpoint, config: Any) -> Any:
    """Return transformers' class that predicts the next token."""
    with failures_of(f"build {model.name}"):
        for builders in _BUILDERS:
            if config in builders:
                return builders[config]
    raise _no_decoder(model, other_task(model) or f"of the type {model.config['model_type']}")


def other_task(model: Checkpoint) -> str | None:
    """Say what the model is, if it has a decoder's model type and is used in another way."""
    for name in model.config.get("architectures") or ():
        saved_as: Any = getattr(transformers, str(name), None)
        if hasattr(saved_as, "can_generate") and not saved_as.can_generate():
            return f"a {name}"
    return "an encoder-decoder" if model.config.get("is_encoder_decoder") else None


def _no_decoder(model: Checkpoint, kind: str) -> Fp8ConvertError:
    return Fp8ConvertError(
        f"{model.name} is {kind}, and only a decoder that predicts a text's next token can be run. "
        f"So {_WITHOUT_A_RUN}."
    )


class _ReachedHead(Exception):
    pass


class Model:
    """A model in fp32, in two halves: tokens to the head's inputs, and those to logits.

    Logits are far larger than anything else, so they are made for a few tokens at a time.
    """

    def __init__(
        self,
        files: Files,
        checkpoint: Checkpoint,
        device: torch.device,
        source: Checkpoint | None = None,
        cached: bool = True,
        builder: Any = None,
    ) -> None:
        """Experts that were split are fused again as `source` has them.

        With a `builder`, a class of transformers, it is no decoder and runs only by `forward`.
        """
        self.checkpoint, self.device, self._files = checkpoint, device, files
        self._thread = threading.local()  # several runs may be under way, each with its product
        self.used: set[str] = set()  # the stored matrices that a run has read
        self._blank = False
        sizes = [4 * prod(tensor.shape) for tensor in checkpoint.tensors.values()]
        self._cache = Cache(sum(sizes), max(sizes), available_memory(device) if cached else 0)
        self.network = self._build(source or checkpoint, builder)
        self.used.clear()
        if builder:
            if not self.network.config.is_encoder_decoder:
                self.network.config.use_cache = False  # it would hold every layer's keys
            return
        parts = (m for m in self.network.modules() if isinstance(m, transformers.PreTrainedModel))
        heads = filter(None, (part.get_output_embeddings() for part in parts))
        head: Any = next(heads, None) or self.network.get_input_embeddings()
        self.head_weight: Deferred = head.weight
        self.head, self.vocabulary = next(head.weight.sources()), len(head.weight)

    def product(self, inputs: torch.Tensor, weight: Deferred) -> torch.Tensor:
        product: Product = getattr(self._thread, "product", multiply)
        return product(inputs, weight)

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {name: v.to(self.device) if torch.is_tensor(v) else v for name, v in inputs.items()}

    def forward(self, inputs: Mapping[str, Any], product: Product = multiply) -> Any:
        with self._running(product):
            return self.network(**self.on_device(inputs))

    def generate(self, inputs: Mapping[str, Any], config: Document, most: int) -> torch.Tensor:
        """Return the decoder's prompt, and up to `most` greedy tokens under a generation config."""
        with self._running(multiply):
            if config:
                self.network.generation_config = transformers.GenerationConfig.from_dict(config)
            self.network.generation_config.cache_implementation = None  # some would be compiled
            greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
            output = self.network.generate(
                **self.on_device(inputs),
                **greedy,
                max_new_tokens=most,
                return_dict_in_generate=True,
            )
        return output["sequences"].cpu()  # type: ignore[no-any-return]

    def hidden(self, ids: torch.Tensor, product: Product = multiply, **more: Any) -> torch.Tensor:
        """Return the head's inputs, as [windows, tokens, width]."""

        def until_head(inputs: torch.Tensor, weight: Deferred) -> torch.Tensor:
            if next(weight.sources()) == self.head:
                raise _ReachedHead(inputs)
            return product(inputs, weight)

        with self._running(until_head):
            try:
                self.network(input_ids=ids.to(self.device), **{"use_cache": False} | more)
            except _ReachedHead as reached:
                return reached.args[0].reshape(*ids.shape, -1)  # type: ignore[no-any-return]
            raise NotImplementedError("its head is not a linear layer")

    def logits(self, hidden: torch.Tensor, product: Product = multiply) -> torch.Tensor:
        """Return [tokens, vocabulary] for [tokens, width].

        Some families scale or cap their logits. To get that, the model runs on one token with
        blank weights, and only its head does real work.
        """

        def only_head(inputs: torch.Tensor, weight: Deferred) -> torch.Tensor:
            if next(weight.sources()) != self.head:
                return inputs.new_zeros((*inputs.shape[:-1], len(weight)))
            self._blank = False
            return product(hidden[None], weight)

        token = torch.zeros((1, 1), dtype=torch.long, device=self.device)
        with self._running(only_head, blank=True):
            return self.network(input_ids=token, use_cache=False).logits[0]  # type: ignore[no-any-return]

    @contextmanager
    def _running(self, product: Product, blank: bool = False) -> Iterator[None]:
        self._thread.product, self._blank = product, blank
        try:
            with failures_of(f"run {self.checkpoint.name}"):
                yield
        finally:
            self._thread.product, self._blank = multiply, False

    def read(self, rows: Rows) -> torch.Tensor:
        if self._blank:
            shape = shape_in_bf16(self.checkpoint.tensors[rows.name], self.checkpoint)[1:]
            return torch.zeros((), device=self.device).expand(rows.stop - rows.start, *shape)
        self.used.add(rows.name)
        return self._cache.get(rows, lambda: self._read(rows).to(self.device))

    def _read(self, rows: Rows) -> torch.Tensor:
        (name, start, stop), model = rows, self.checkpoint
        tensor = model.tensors[name]
        if name not in model.schemes:
            size = prod(tensor.shape[1:])
            values = self._stored(
                tensor, Matrix.flat(tensor).tile(0, start * size, 1, (stop - start) * size)
            )
            return values.reshape(-1, *tensor.shape[1:]).float()
        parameter = model.parameter(tensor)
        if len(tensor.shape) > 2:
            each, turned = prod(tensor.shape[1:-2]), is_transposed_in_bf16(tensor, model.rules)
            weights = islice(parameter.weights(), start * each, stop * each)
            matrices = [
                self._floats(w).T if w.values.transposed or turned else self._floats(w)
                for w in weights
            ]
            return torch.stack(matrices).reshape(-1, *shape_in_bf16(tensor, model)[1:])
        if model.schemes[name].slabs > 1:
            return torch.cat(list(map(self._floats, parameter.weights())))[start:stop]
        return self._floats(parameter.matrix().tile(start, 0, stop - start, tensor.shape[1]))

    def _floats(self, weight: Weight) -> torch.Tensor:
        bits = floats_of(read_weight(self._files, weight), Dtype.F32, open_cpu())
        return torch.from_numpy(bits).view(torch.float32)

    def _stored(self, tensor: Tensor, part: Matrix) -> torch.Tensor:
        bits = read_matrix(self._files, part)
        return torch.from_numpy(bits).view(SAFETENSORS_DTYPES[tensor.dtype])

    def _tensor(self, tensor: Tensor) -> torch.Tensor:
        """Defer matrices, and read the rest: norms, biases and small convolutions."""
        name, dtype, shape, *_ = tensor
        is_float = dtype in WEIGHT_DTYPES
        if name in self.checkpoint.schemes or (is_float and is_weight_matrix(name, shape)):
            like = torch.empty(shape_in_bf16(tensor, self.checkpoint), device="meta")
            # Without a cycle, the cache is freed as soon as the model is dropped.
            return Deferred(like, self.device, Rows(name, 0, shape[0]), weakref.proxy(self))
        values = self._stored(tensor, Matrix.flat(tensor)).reshape(shape)
        return values.float() if is_float else values

    def _state(self, source: Checkpoint) -> dict[str, torch.Tensor]:
        stored = self.checkpoint.tensors.items()
        state = {
            name: self._tensor(tensor) for name, tensor in stored if not is_of_activations(name)
        }
        for name, (in_out, module, parts) in source.fused.items():
            count = source.tensors[name].shape[0]
            experts = [[f"{module}.{at}.{part}.weight" for part in parts] for at in range(count)]
            if all(part in state for expert in experts for part in expert):
                stack = torch.stack([torch.cat([*map(state.pop, expert)]) for expert in experts])
                state[name] = stack.transpose(1, 2) if in_out else stack
        return state

    def _build(self, source: Checkpoint, chosen: Any) -> Any:
        model = self.checkpoint
        config = with_quantization(model.config, None)
        config.pop("transformers_weights", None)  # names a file to load, and we hand it the weights
        model.refuse_faults()
        kind = config_class(model)
        builder = chosen or _with_head(model, kind)
        with failures_of(f"build {model.name}"):
            network, info = builder.from_pretrained(
                None,
                config=kind.from_dict(kind._decode_special_floats(config)),
                state_dict=self._state(source),
                dtype=torch.float32,
                experts_implementation="eager",  # one expert at a time
                output_loading_info=True,
            )
        if missing := sorted(key for key in info["missing_keys"] if not _UNUSED.fullmatch(key)):
            if not chosen and (task := other_task(model)):
                raise _no_decoder(model, task)
            raise Fp8ConvertError(
                f"{model.name} lacks {missing[0]}, which {builder.__name__} needs in transformers "
                f"{transformers.__version__}. Give a model that transformers loads whole."
            )
        for module in network.modules():
            for tensors in module._parameters, module._buffers:
                for name, tensor in tensors.items():
                    tensors[name] = tensor if tensor is None else tensor.detach().to(self.device)
        return network.eval()
