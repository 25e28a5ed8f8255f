"""Read a PEFT adapter's header: each module's factors, its trained rows, and its whole tensors."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from math import prod
from operator import eq
from typing import NamedTuple

import numpy as np

from fp8convert.arguments import PathLike
from fp8convert.errors import Fp8ConvertError
from fp8convert.lora.config import ADAPTER_CONFIG, BY_EXPERT, SERVE_UNMERGED, AdapterConfig, fate_of
from fp8convert.messages import some
from fp8convert.model.rules import HOLDS, unwrapped
from fp8convert.storage.account import Fate, Part, open_stops, refusal
from fp8convert.storage.files import Files
from fp8convert.storage.listing import ADAPTERS, SINGLE_SHARD
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.sources import find_files
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.trainers.pytorch import read_file
from fp8convert.storage.trainers.shards import VirtualShards

ADAPTER_WEIGHTS, _PICKLED = ADAPTERS
SAVE_AGAIN = "Save the adapter again with PEFT's save_pretrained()."
SAVED_CONFIG = "Use the config that was saved with the adapter."
_CHUNK = 1 << 22
_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_"
    r"(?:([AB])\.weight|embedding_([AB])|(magnitude)_vector(?:\.weight)?)"
)
_TOKENS = ".trainable_tokens_delta"  # despite the name, the rows themselves
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter)(?=\.)")
_OF_TRAINING = re.compile(r"\.(lora_velora_embed|lora_monteclora_sampler|trainable_tokens_orig)")
# With `save_embedding_layers`, PEFT saves these beside the module's own weight.
_SAVED_AGAIN = re.compile(r"(.*)\.(?:modules_to_save|original_module)(\.\w+)")


class Lora(NamedTuple):
    """The adapter of one parameter. For fused experts, the factors hold those of every expert."""

    name: str  # of that parameter, in the model that was trained
    a: Tensor  # both are matrices here, also a convolution's
    b: Tensor
    rank: int
    scale: float
    by_parameter: bool  # from `target_parameters`
    b_by_expert: bool  # B's columns are [expert, rank], and not PEFT's [rank, expert]
    magnitude: Tensor | None  # DoRA's: the norm that each output's weights have after the merge

    @property
    def is_embedding(self) -> bool:
        return ".lora_embedding_" in self.a.name


def _unpickled(files: Files) -> Files:
    state = {".".join(key): tensor for key, tensor in read_file(files, _PICKLED).items()}
    shards = VirtualShards(files, state, ())
    if not shards.sizes:
        raise Fp8ConvertError(f"{files.label(_PICKLED)} has no tensor. {SAVE_AGAIN}")
    if len(shards.sizes) > 1:
        raise Fp8ConvertError(f"{files.label(_PICKLED)} is too large. Save it as safetensors.")
    return shards


class Adapter:
    def __init__(self, place: PathLike, download: bool, leave_out: Sequence[str] = ()) -> None:
        self.folder = self.files = find_files(place, download)
        self.label, self._leave_out = self.folder.label(), leave_out
        self.weights = self.weights_file = self._find_weights()
        if self.weights_file == _PICKLED:
            self.weights, self.files = SINGLE_SHARD, _unpickled(self.folder)
        self.config = AdapterConfig(self.folder)
        self.account: dict[tuple[str, str], Part] = {}  # by the kind and the name
        source, keys = self.files.origin.name, self.config.values.items()
        self.enter([Part(source, "key", key, *fate_of(key, value)) for key, value in keys])
        self.whole: dict[str, Tensor] = {}  # `modules_to_save`, biases and embeddings
        self.tokens: dict[str, Tensor] = {}  # by the module
        self.loras = self._sort_tensors()
        if not (self.loras or self.whole or self.tokens):
            raise self.broken("has no tensor")

    def enter(self, parts: Sequence[Part]) -> None:
        """Add parts to the account. Raise at once if one stops the run, before other errors."""
        if stops := open_stops(parts, self._leave_out):
            raise refusal(stops)
        self.account |= {(part.kind, part.name): part for part in parts}

    def enter_tensor(self, tensor: Tensor, fate: Fate, why: str, step: str = "") -> None:
        self.enter([Part(self.files.origin.name, "tensor", tensor.name, fate, why, step)])

    def stop_at_key(self, key: str, why: str, step: str) -> None:
        self.enter([Part(self.files.origin.name, "key", key, "stops", why, step)])

    def broken(self, fault: str, step: str = SAVE_AGAIN) -> Fp8ConvertError:
        return Fp8ConvertError(f"{self.label} {fault}. {step}")

    def are_equal(self, a: Tensor, b: Tensor) -> bool:
        is_alike = (a.dtype, a.shape) == (b.dtype, b.shape)
        return a == b or (is_alike and all(map(eq, self._chunks(a), self._chunks(b))))

    def _chunks(self, tensor: Tensor) -> Iterator[bytearray]:
        with closing(self.files.open(tensor.file, [Matrix.flat(tensor).span])) as reader:
            for at in range(0, tensor.size, _CHUNK):
                yield reader.read(min(_CHUNK, tensor.size - at), tensor.offset + at)

    def is_transpose(self, table: Lora, head: Lora) -> bool:
        """Return whether a head's adapter adds what an embedding's does."""
        if table.magnitude or table.scale != head.scale:  # DoRA scales them along different sides
            return False
        factors = table.a, table.b, head.a, head.b
        a, b, head_a, head_b = (read_matrix(self.files, Matrix.of(tensor)) for tensor in factors)
        return np.array_equal(a, head_b.T) and np.array_equal(b, head_a.T)

    def _find_weights(self) -> str:
        names = self.folder.sizes
        if ADAPTER_CONFIG in names and (found := [name for name in ADAPTERS if name in names]):
            return found[0]
        missing = ADAPTER_WEIGHTS if ADAPTER_CONFIG in names else ADAPTER_CONFIG
        inner = [name.rpartition("/")[0] for name in names if name.endswith(f"/{ADAPTER_CONFIG}")]
        advice = f", such as {some(sorted(inner))} in it" if inner else " that PEFT saved"
        raise self.broken(f"has no {missing}", f"Give --lora the folder of an adapter{advice}.")

    def _sort_tensors(self) -> list[Lora]:
        """Fill `whole` and `tokens`, and return the factors."""
        factors = defaultdict[tuple[str, int], dict[str, Tensor]](dict)
        for tensor in self.files.header(self.weights):
            if _OF_TRAINING.search(tensor.name):
                self.enter_tensor(tensor, "not needed", "only training reads it")
                continue
            if not tensor.size:
                raise Fp8ConvertError(
                    f"{tensor.name} is empty in {self.label}, as when ZeRO-3 or FSDP saves a "
                    "single rank. Save the adapter again, gathered from every rank."
                )
            self.enter_tensor(tensor, "used", "it is merged")
            name = unwrapped(unwrapped(tensor.name).removeprefix("base_model.model."))
            if found := _FACTOR.fullmatch(name):
                group, key = factors[found[1], len(found[2])], found[3] or found[4] or found[5]
            else:
                group = self.tokens if name.endswith(_TOKENS) else self.whole
                key = _WRAPPERS.sub("", name).removesuffix(_TOKENS)
            if not self.are_equal(group.setdefault(key, tensor), tensor):
                raise self.broken(f"has both {group[key].name} and {tensor.name}")
        for name in list(self.whole):
            if (found := _SAVED_AGAIN.fullmatch(name)) and found[1] + found[2] in self.whole:
                self.enter_tensor(self.whole.pop(name), "not needed", "PEFT saved it twice")
        depths = defaultdict[str, list[dict[str, Tensor]]](list)
        for (module, _), group in sorted(factors.items(), reverse=True):
            depths[module].append(group)
        return [lora for item in depths.items() for lora in self._loras_of(*item)]

    def _loras_of(self, module: str, groups: Sequence[dict[str, Tensor]]) -> Iterator[Lora]:
        """Adapters of a module's parameters wrap each other, and the first is the innermost."""
        names = HOLDS if module.endswith(".experts") else ["weight"]
        parameters = [name for name in names if self.config.targets_parameter(f"{module}.{name}")]
        if len(groups) != max(len(parameters), 1):
            raise self.broken(
                f"has factors for {len(groups)} of the parameters of {module}, and its "
                f"target_parameters name {len(parameters)} that --lora knows",
                "If both are as PEFT saved them, merge it with PEFT; else save it again.",
            )
        if parameters and self.config.is_set("use_dora"):
            fault = "has both use_dora and target_parameters, and PEFT has no DoRA for those"
            raise self.broken(fault, "Merge it with the trainer that wrote it.")
        for last, group in zip(parameters or ["weight"], groups, strict=True):
            name, (a, b) = f"{module}.{last}", self._matrices(group)
            rank, scale = self.config.rank_and_scale(name if parameters else module)
            by_expert = last in HOLDS and self._is_b_by_expert(last, rank)
            yield Lora(name, a, b, rank, scale, bool(parameters), by_expert, self._magnitude(group))

    def _matrices(self, group: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        if not ((a := group.get("A")) and (b := group.get("B"))):
            raise self.broken(f"has {min(group.values()).name}, and lacks its other factor")
        if not (len(a.shape) == len(b.shape) > 1 and a.shape[0] == prod(b.shape[1:])):
            is_grouped = len(a.shape) == len(b.shape) > 2
            step = f"They are of a grouped convolution. {SERVE_UNMERGED}"
            raise Fp8ConvertError(
                f"{a.name} {list(a.shape)} and its other factor {list(b.shape)} are not two "
                f"matrices of one rank. {step if is_grouped else SAVE_AGAIN}"
            )
        return a._replace(shape=(a.shape[0], prod(a.shape[1:]))), b._replace(shape=b.shape[:2])

    def _magnitude(self, group: dict[str, Tensor]) -> Tensor | None:
        magnitude, outputs = group.get("magnitude"), group["B"].shape[0]
        if not self.config.is_set("use_dora"):
            if magnitude:
                why = "it is DoRA's, and use_dora is off"
                self.enter_tensor(magnitude, "stops", why, SAVED_CONFIG)
            return None
        if not magnitude or prod(magnitude.shape) != outputs:
            vector = f"lora_magnitude_vector of {outputs} values"
            raise self.broken(f"has use_dora, but no {vector} beside {group['B'].name}")
        return magnitude._replace(shape=(1, outputs))

    def _is_b_by_expert(self, parameter: str, rank: int) -> bool:
        """Unsloth once trained B expert by expert and recorded nothing. PEFT misreads those too."""
        layout = self.config.b_layout(parameter)
        if rank > 1 and not layout and self.config.auto_mapping.get("unsloth_fixed"):
            self.stop_at_key(
                "auto_mapping.unsloth_fixed",
                "Unsloth trained it, so the columns of B for fused experts may not be in PEFT's "
                "order",
                f'Add "lora_B_layout": "{BY_EXPERT}" to its {ADAPTER_CONFIG} if Unsloth\'s own '
                'expert layers trained it before unsloth_zoo 2026.9.6, and else "rank_major", '
                "which is the order that applies without this key.",
            )
        return layout == BY_EXPERT
