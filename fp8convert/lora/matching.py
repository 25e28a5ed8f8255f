"""Match an adapter's tensors, named as in a model in memory, to the base's stored ones."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from math import prod
from types import MappingProxyType
from typing import NamedTuple

from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.lora.adapter import SAVED_CONFIG, Adapter, Lora
from fp8convert.lora.classifier import NEW_HEAD, classifier_of
from fp8convert.lora.config import MERGE_WITH_PEFT
from fp8convert.model.names import INPUT_EMBEDDING, usual_name
from fp8convert.model.rules import HOLDS, Experts, clean_name
from fp8convert.model.settings import TIED, decoder_of, facts_of
from fp8convert.model.weights import is_transposed_in_bf16
from fp8convert.quant.dtypes import WEIGHT_DTYPES
from fp8convert.storage.tensors import Tensor

# transformers adds, drops and reorders these parts of a name between the disk and memory.
_CONTAINERS = frozenset(
    ("model", "language_model", "vision_model", "transformer", "backbone", "forget_gate")
)
_SYNONYMS = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}
HEADS = "lm_head.weight", "embed_out.weight"
# In Unsloth's gpt-oss, each expert is a linear layer, and the router has an inner one.
_ONE_EXPERT = re.compile(r"(.*\.experts\.(?:gate_up|down)_proj)s\.(\d{1,6})\.weight")
_INNER_ROUTER = ".router.linear."
_TOKEN_INDICES = "trainable_token_indices"
_GIVE_BASE = "Give the model that it was trained on"
_CONV1D = "gpt2", "gpt-sw3", "openai-gpt", "imagegpt"  # their linear layers are stored [in, out]
_A_TAKES_INPUTS_SINCE = 0, 19, 1  # earlier, the factors of fused experts could be swapped


class PlacedLora(NamedTuple):
    """A `Lora`, and how its update is added to one stored tensor."""

    lora: Lora
    transposed: bool  # what is added is the transpose of B @ A
    experts: int = 1  # in the factors
    expert: int | None = None  # the tensor is this one's, and not a stack of all
    first_row: int = 0  # of the tensor, in an expert's gate and up

    @property
    def is_of_one_matrix(self) -> bool:
        """Whether the update treats the whole tensor as one matrix, as for a convolution."""
        return self.experts == 1 and self.expert is None and self.lora.name.endswith(".weight")


class TrainedRows(NamedTuple):
    """Trained rows, which replace the tensor's before any update is added."""

    rows: Tensor  # in the adapter
    indices: tuple[int, ...]


Updates = Mapping[int | None, PlacedLora]  # by the matrix of a stack, or under None for all of them


class TensorChange(NamedTuple):
    """Where the values of a merged tensor come from."""

    base: Tensor  # gives the dtype and the shard, and the values unless `saved` does
    saved: Tensor | None = None  # in the adapter
    updates: Updates = MappingProxyType({})
    tokens: TrainedRows | None = None


class _NoWeight(Exception):
    """The base has no tensor of this name."""


def shape_in_bf16(tensor: Tensor, base: Checkpoint) -> tuple[int, ...]:
    shape = tensor.shape
    return (shape[0], shape[2], shape[1]) if is_transposed_in_bf16(tensor, base.rules) else shape


def _plain(name: str) -> str:
    name = usual_name(name).replace(_INNER_ROUTER, ".router.")
    parts = (part for part in name.split(".") if part not in _CONTAINERS)
    return ".".join([_SYNONYMS.get(part, part) for part in parts])


class Matching:
    def __init__(self, adapter: Adapter, base: Checkpoint) -> None:
        self._adapter, self._config, self._base = adapter, adapter.config, base
        self.tensors = dict(base.tensors)  # and a tied head
        tables = filter(INPUT_EMBEDDING.search, base.tensors)
        self.embedding = next((name for name in tables if not base.rules.in_tower(name)), None)
        self.classifier = classifier_of(adapter, base)
        stored_head = next((name for name in base.tensors if name.endswith(HEADS)), None)
        self.dropped = [stored_head] if stored_head and self.classifier else []
        self._is_tied = bool(decoder_of(base.config)[1].get(TIED)) and not self.classifier
        self.head = None if self.classifier else stored_head or self._add_tied_head()
        self.trained_names: dict[str, str] = {}  # by the stored name
        self.own_changes: dict[str, TensorChange] = {}  # the same, and before a tie shares any
        self._own_copies: set[str] = set()  # from `modules_to_save`
        self._match_tensors()
        self.changes = dict(self.own_changes)  # by the name in the output
        self.unties = self._settle_tie()
        for name, change in self.changes.items():
            self._check_shapes(name, change)
        self.vocabulary = self._new_vocabulary()  # the embedding's rows, if they change
        self._add_classifier()

    def has_tokens(self, name: str) -> bool:
        """Return whether a table has trained rows: its own, or those of one that it is tied to."""
        names = (name, self.embedding) if self._is_tied else (name,)
        return any(self.own_changes[n].tokens for n in names if n in self.own_changes)

    def _add_tied_head(self) -> str | None:
        """Return the name of a head that is the embedding, and let the adapter find it."""
        if not (self.embedding and self._is_tied):
            return None
        prefix = "language_model." if self.embedding.startswith("language_model.") else ""
        name = prefix + HEADS["embed_in" in self.embedding]
        self.tensors[name] = self.tensors[self.embedding]
        return name

    @cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        names = defaultdict[str, list[str]](list)
        for name in self.tensors:
            names[_plain(name)].append(name)
        return names

    def _find(self, name: str) -> str | None:
        name = clean_name(name, self._base.rules)
        if name in self.tensors:
            return name
        in_tower, alike = self._base.rules.in_tower, self._by_plain_name.get(_plain(name), [])
        found = [stored for stored in alike if in_tower(stored) == in_tower(name)]
        return found[0] if len(found) == 1 else None

    def _require(self, name: str, trained_name: str | None = None) -> str:
        if not (found := self._find(name)):
            raise _NoWeight(name)
        if found not in self._base.schemes and self.tensors[found].dtype not in WEIGHT_DTYPES:
            raise Fp8ConvertError(
                f"{found} is {self.tensors[found].dtype} in {self._base.name}, and no adapter can "
                "be merged into that. Give the bf16 model, or merge it with PEFT."
            )
        self.trained_names[found] = trained_name or name
        return found

    def change_of(self, name: str) -> TensorChange:
        return self.own_changes.get(name) or TensorChange(self.tensors[name])

    def _match_tensors(self) -> None:
        adapter = self._adapter
        for name, tensor in adapter.whole.items():
            with self._matching(tensor):
                if not (self.classifier and name in self.classifier.head):
                    self._add_saved(name, tensor)
        for module, tensor in adapter.tokens.items():
            with self._matching(tensor):
                self._add_tokens(module, tensor)
        for lora in adapter.loras:
            with self._matching(*filter(None, (lora.a, lora.b, lora.magnitude))):
                self._add_lora(lora)
        if not (self.own_changes or self.classifier):
            fault = f"changes nothing in {self._base.name}, without what is left out"
            raise adapter.broken(fault, f"{_GIVE_BASE}.")

    @contextmanager
    def _matching(self, *tensors: Tensor) -> Iterator[None]:
        """If the base has no such weight, stop at the first tensor and leave out the others."""
        try:
            yield
        except _NoWeight as missing:
            name = missing.args[0]
            why = f"it finds no weight, as {self._base.name} has no {name}"
            self._adapter.enter_tensor(tensors[0], "stops", why, self._step_without(name))
            for tensor in tensors[1:]:
                self._adapter.enter_tensor(tensor, "left out", why)
            return
        for tensor in tensors:
            if tensor.dtype not in WEIGHT_DTYPES:
                fault = f"has {tensor.name} in {tensor.dtype}"
                raise self._adapter.broken(fault, "Save it in bf16, fp16 or fp32.")

    def _step_without(self, name: str) -> str:
        is_classifier = str(self._config.values.get("task_type")).endswith("_CLS")
        if NEW_HEAD.fullmatch(name) and not is_classifier:
            return "If it is a classifier's head, set task_type to SEQ_CLS or TOKEN_CLS."
        named = self._config.values.get("base_model_name_or_path")
        step = f"{_GIVE_BASE} ({named})" if named else _GIVE_BASE
        return f"{step}. If this is that model, merge it with PEFT, and convert the result."

    def _add_saved(self, name: str, tensor: Tensor) -> None:
        if (found := self._require(name)) in self.own_changes:
            raise self._adapter.broken(f"has a second tensor for {found}, {tensor.name}")
        self.own_changes[found] = TensorChange(self.tensors[found], tensor)
        if self._config.saved_module(name):
            self._own_copies.add(found)

    def _add_tokens(self, module: str, tensor: Tensor) -> None:
        found = self._require(f"{module}.weight")
        if indices := self._config.token_indices(module, found == self.embedding):
            rows = TrainedRows(tensor, indices)
            self.own_changes[found] = self.change_of(found)._replace(tokens=rows)
        elif found == self.head and self._is_tied and self._config.values.get(_TOKEN_INDICES):
            self._adapter.enter_tensor(tensor, "not needed", "the head has the embedding's rows")
        else:
            why = f"{_TOKEN_INDICES} does not say which rows it holds"
            self._adapter.enter_tensor(tensor, "stops", why, SAVED_CONFIG)

    def _add_lora(self, lora: Lora) -> None:
        for name, matrix, update in list(self._updates(lora)):
            change = self.change_of(name)
            if change.updates and (matrix is None or change.updates.keys() & {matrix, None}):
                raise self._adapter.broken(f"has a second update for {name}, {lora.a.name}")
            self.own_changes[name] = change._replace(updates={**change.updates, matrix: update})

    def _add_classifier(self) -> None:
        if not (self.classifier and self.embedding):
            return
        table, hidden = self.tensors[self.embedding], self._base.rules.architecture.hidden
        for name, tensor in self.classifier.head.items():
            if tensor.shape[1:] not in ((), table.shape[1:], (hidden,)):
                raise self._misfit(tensor, f"the hidden size of {self._base.name}")
            self.changes[name] = TensorChange(table, tensor)

    def _updates(self, lora: Lora) -> Iterator[tuple[str, int | None, PlacedLora]]:
        """Yield each stored tensor that it changes, the matrix if only one, and the update."""
        module, _, last = lora.name.rpartition(".")
        experts, rest = divmod(lora.a.shape[0], lora.rank)
        if rest or (last == "weight" and experts != 1 and not lora.by_parameter):
            fault = f"has {lora.a.shape[0]} rows in {lora.a.name}, and gives it a rank of"
            raise self._adapter.broken(f"{fault} {lora.rank}", SAVED_CONFIG)
        if (single := _ONE_EXPERT.fullmatch(lora.name)) and not self._find(lora.name):
            stack = self._require(single[1], lora.name)
            yield stack, int(single[2]), PlacedLora(lora, self._is_in_out(stack), expert=0)
        elif last == "weight" and experts == 1:
            name = self._require(lora.name)
            yield name, None, PlacedLora(lora, lora.is_embedding or self._is_conv1d(name))
        elif self._find(lora.name):
            stack = self._require(lora.name)
            transposed = self._is_swapped(lora) != self._is_in_out(stack)
            yield stack, None, PlacedLora(lora, transposed, experts)
        else:
            yield from self._split_updates(lora, module, last, experts)

    def _split_updates(
        self, lora: Lora, module: str, last: str, experts: int
    ) -> Iterator[tuple[str, None, PlacedLora]]:
        """The base stores one by one the experts that were fused in training."""
        names = (self._base.rules.experts or Experts()).names
        if last not in HOLDS or not self._find(f"{module}.0.{names[HOLDS[last][0]]}.weight"):
            raise _NoWeight(lora.name)
        swapped = self._is_swapped(lora)
        rows = (lora.a.shape[1] if swapped else lora.b.shape[0]) // len(HOLDS[last])
        if self._find(f"{module}.{experts}.{names[0]}.weight"):
            raise self._misfit(lora.a, f"{module}, which has more than {experts} experts")
        for expert in range(experts):
            for place, part in enumerate(HOLDS[last]):
                name = self._require(f"{module}.{expert}.{names[part]}.weight", lora.name)
                yield name, None, PlacedLora(lora, swapped, experts, expert, place * rows)

    def _is_conv1d(self, name: str) -> bool:
        """PEFT sets `fan_in_fan_out` for each layer in turn, and saves only the last one's."""
        family = self._base.rules.architecture.model_type
        stored_so = family in _CONV1D or (
            not facts_of(family) and self._config.is_set("fan_in_fan_out")
        )
        return stored_so and not name.endswith(HEADS)

    def _is_in_out(self, name: str) -> bool:
        """Return whether the merged stack is [E, in, out]."""
        if is_transposed_in_bf16(self.tensors[name], self._base.rules):
            return True
        if not (fused := self._base.fused.get(name)):
            raise Fp8ConvertError(
                f"No rule knows how the fused experts {name} are laid out. Describe them with "
                "--rules."
            )
        return fused.in_out

    @cached_property
    def _swapped_modules(self) -> dict[str, bool]:
        """`_is_swapped`, for each module with a parameter whose shape shows it."""
        found, hidden = dict[str, bool](), self._base.rules.architecture.hidden
        for lora in self._adapter.loras:
            module, _, last = usual_name(lora.name).rpartition(".")
            sides = lora.a.shape[-1], lora.b.shape[0]
            if sides.count(hidden or 0) == 1:
                found.setdefault(module, (sides[0] == hidden) == (last == "down_proj"))
        return found

    def _is_swapped(self, lora: Lora) -> bool:
        """Return whether, for these fused experts, A goes with the outputs and B the inputs."""
        module = usual_name(lora.name).rpartition(".")[0]
        if (swapped := self._swapped_modules.get(module)) is not None:
            return swapped
        experts = self._base.rules.experts or Experts()
        if self._config.version < _A_TAKES_INPUTS_SINCE or (
            experts.stored == "in_out" and not experts.interleaved
        ):
            fault = f"has factors for {lora.name} that could be either way round"
            raise self._adapter.broken(fault, MERGE_WITH_PEFT)
        return False

    def _settle_tie(self) -> bool:
        """Apply the changes of a tied head and embedding. Return whether they must be untied."""
        if not (self._is_tied and self.head and self.embedding):
            return False
        names = self.embedding, self.head
        changes = {name: self.changes.pop(name) for name in names if name in self.changes}
        if not changes:
            return False
        shared = (c.saved for name, c in changes.items() if name not in self._own_copies)
        plain = TensorChange(self.tensors[self.embedding], next(filter(None, shared), None))
        table, head = (changes.get(name, plain) for name in names)
        head = head._replace(tokens=head.tokens or table.tokens)
        unties = self._differ(table, head)
        if not unties:
            table = head = table._replace(saved=table.saved or head.saved)
        for name, change in zip(names, (table, head), strict=True):
            change = change._replace(base=self.tensors[name], saved=change.saved or plain.saved)
            is_changed = change.saved or change.updates or change.tokens
            if is_changed if name in self._base.tensors else unties:
                self.changes[name] = change
        return unties

    def _differ(self, table: TensorChange, head: TensorChange) -> bool:
        if table.saved and head.saved and not self._adapter.are_equal(table.saved, head.saved):
            return True
        if head.tokens and not (table.tokens and table.tokens.indices == head.tokens.indices):
            return True
        if loras := [update.lora for change in (table, head) for update in change.updates.values()]:
            # Even with `ensure_weight_tying`, PEFT unties the factors when it casts them to fp32.
            return len(loras) == 1 or not self._adapter.is_transpose(*loras)
        has_copy = not self._own_copies.isdisjoint((self.embedding, self.head))
        return has_copy and not self._config.is_set("ensure_weight_tying")

    def _check_shapes(self, name: str, change: TensorChange) -> None:
        shape = shape_in_bf16(change.base, self._base)
        resizable = name == self.embedding or ".lm_head." in f".{_plain(name)}"
        if saved := change.saved:
            if saved.shape[resizable:] != shape[resizable:] or len(saved.shape) != len(shape):
                raise self._misfit(saved, f"{name} {list(shape)}")
            shape = saved.shape
        if tokens := change.tokens:
            if len(shape) != 2 or tokens.rows.shape != (len(tokens.indices), shape[1]):
                rows = f"{len(tokens.indices)} rows of {name} {list(shape)}"
                raise self._misfit(tokens.rows, f"the {rows} that {_TOKEN_INDICES} names")
            if max(tokens.indices) >= shape[0]:
                what = f"{name} {list(shape)}, which has no row {max(tokens.indices)}"
                raise self._misfit(tokens.rows, what, resizable)
        for matrix, update in change.updates.items():
            if not _fits(update, matrix, shape):
                raise self._misfit(update.lora.a, f"{name} {list(shape)}", resizable)

    def _new_vocabulary(self) -> int | None:
        has_head = self.unties or self.head in self._base.tensors
        names = [self.embedding, self.head if has_head else None]
        after = {name: self.rows_of(name) for name in names if name}
        resized = {name: n for name, n in after.items() if n != self.tensors[name].shape[0]}
        if resized and len(set(after.values())) > 1:
            sizes = " and ".join(f"{name} {rows:,}" for name, rows in after.items())
            fault = f"resizes only a part of the vocabulary, and gives {sizes} rows"
            raise self._adapter.broken(fault, "Save the adapter with save_embedding_layers=True.")
        return resized.get(self.embedding or "")

    def rows_of(self, name: str) -> int:
        change = self.changes.get(name)
        return ((change and change.saved) or self.tensors[name]).shape[0]

    def _misfit(self, tensor: Tensor, what: str, of_vocabulary: bool = False) -> Fp8ConvertError:
        step = _GIVE_BASE
        if of_vocabulary:
            step += " or, if the vocabulary grew, save the adapter with save_embedding_layers=True"
        fault = f"has {tensor.name} {list(tensor.shape)}, which does not fit {what}"
        return self._adapter.broken(fault, f"{step}.")


def _fits(update: PlacedLora, matrix: int | None, shape: tuple[int, ...]) -> bool:
    rows, cols = update.lora.b.shape[0], update.lora.a.shape[1]
    sides = (cols, rows) if update.transposed else (rows, cols)
    if len(shape) < 2:
        return False
    if matrix is not None:
        return matrix < shape[0] and shape[1:] == sides
    if update.expert is not None:
        parts = len(HOLDS[update.lora.name.rpartition(".")[2]])
        return (shape[0] * parts, *shape[1:]) == sides
    if update.is_of_one_matrix:
        return (shape[0], prod(shape[1:])) == sides
    return shape == (update.experts, *sides)
