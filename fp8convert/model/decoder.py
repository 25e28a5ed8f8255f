"""Compare a checkpoint's decoder with the tensors and shapes that its family and config need.

`make facts` writes layouts.json from the models that transformers builds.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum, auto
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from fp8convert.model.names import OLD_BUFFER, is_later_expert, template_of
from fp8convert.model.prefixes import PREFIX
from fp8convert.model.rules import NESTED, Rules
from fp8convert.model.settings import TIED, decoder_of, evaluate, facts_of, is_size, keys_of
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import Listing
from fp8convert.storage.tensors import Tensor

HEAD = "lm_head"
_TOWERS = ("vision_config", "audio_config")
_LAYER_COUNTS = {"num_hidden_layers", "num_layers", "layers_block_type"}
# These shapes hold in nearly every family that has these names.
_GENERAL = {
    "embed_tokens.weight": ("vocab_size", "hidden_size"),
    "layers.*.input_layernorm.weight": ("hidden_size",),
    "layers.*.self_attn.o_proj.weight": ("hidden_size", None),
    "layers.*.mlp.down_proj.weight": ("hidden_size", None),
}
_PER_LAYER = re.compile(
    r"(mlp_)?layer_types|layers_block_type|\w+_per_layer|kv_source_layers|intermediate_size"
    r"|activation_sparsity_pattern"
)
_DERIVED = {"head_dim", "num_key_value_heads"}  # all loaders fill these in alike


def without_prefix(name: str) -> str:
    """Strip prefixes such as `model.`, which loaders add and drop themselves."""
    return PREFIX.sub("", name)


def modules_in(names: Iterable[str]) -> dict[str, set[str]]:
    """Map each module to its parts, with `*` for a numbered one. The root's name is empty."""
    modules = defaultdict[str, set[str]](set)
    for name in names:
        while name:
            name, _, part = name.rpartition(".")
            modules[name].add("*" if part.isdecimal() else part)
    return modules


@cache
def _layouts() -> dict[str, Document]:
    return dict(json.loads(Path(__file__).with_name("layouts.json").read_bytes()))


def layout_of(config: Document) -> Document | None:
    """Find the layout by the config's family, its decoder's family, or the class that it names.

    A layout has its `class`, the `keys` that decide shapes, and `forms`: the tensors as
    transformers saves them and, if that differs, as it holds them. In a form, `shapes` has a
    formula or null for each dimension, `variants` the sets of parts of a module that is not always
    the same, and `when` the key and value with which a part exists.
    """
    layouts, (decoder, _) = _layouts(), decoder_of(config)
    by_type = layouts.get(str(config.get("model_type")))
    if by_type and by_type["decoder"] == decoder:
        return by_type
    named = (found for found in layouts.values() if [found["class"]] == config.get("architectures"))
    return layouts.get(str(decoder)) or (None if by_type else next(named, None))


class Certainty(IntEnum):
    DOUBT = auto()  # the model's own code, or another class, may accept it
    SOME_FAIL = auto()  # some loaders refuse it
    ALL_FAIL = auto()


class Mismatch(NamedTuple):
    kind: str  # shape, incomplete, unused or names
    name: str
    text: str
    certainty: Certainty


class Decoder:
    def __init__(self, tensors: Collection[Tensor], source: Listing, rules: Rules) -> None:
        """`tensors` are the source's, without scales."""
        self.config = config = source.config
        self.all_tensors, self.rules = tensors, rules
        self.kind, self.values = decoder_of(config)
        for of_layer in _as_dict(self.values.get("per_layer_config")).values():
            self.values |= dict.fromkeys(_as_dict(of_layer))
        self.stated = _stated_keys(config, facts_of(self.kind).get("aliases", {}))
        self.names = _names_of(tensors, rules)

        self.layout = layout_of(config)
        self.sized = "hidden_size" in self.stated and bool(self.stated & _LAYER_COUNTS)
        templates = {template_of(name) for name, _ in self.names}
        forms = self.layout["forms"] if self.layout and self.sized else []
        self.forms: list[Document] = [
            form
            for form in forms
            if any(".*." in name for name in templates & form["shapes"].keys())
        ]
        self.form = max(self.forms, key=lambda f: len(templates & f["shapes"].keys()), default=None)

        named = self.layout and config.get("architectures") in (None, [self.layout["class"]])
        embedder = "modules.json" in source.side_files  # of sentence-transformers
        self.usual_class = bool(named) and not embedder
        self.own_code = "auto_map" in config
        self.towers = [key for key in _TOWERS if isinstance(config.get(key), dict) and config[key]]
        self.nested = any(key in config for key in NESTED)
        self.sure = self.usual_class and rules.known

    @cached_property
    def has_tower(self) -> bool:
        return any(map(self.rules.in_tower, self.distinct_names()))

    @property
    def has_other_parts(self) -> bool:
        """Whether it has towers or multi-token-prediction layers, which no layout describes."""
        return self.has_tower or any(map(self.rules.architecture.is_mtp, self.distinct_names()))

    def distinct_names(self) -> Iterator[str]:
        return (tensor.name for tensor in self.all_tensors if not is_later_expert(tensor.name))

    @property
    def unused_certainty(self) -> Certainty:
        """How surely loaders refuse a tensor that the layout has no place for."""
        return Certainty.SOME_FAIL if self.sure and not self.own_code else Certainty.DOUBT

    @property
    def left_out(self) -> str | None:
        """Why its tensors cannot be checked against the config, if so."""
        if self.form:
            return None
        if not (self.layout or self.kind):
            return "it has no model_type"
        if not self.layout:
            return f"the layout of {self.kind} is not known"
        if not self.sized:
            return "that lacks the hidden size or the number of layers"
        return f"they do not have the names that transformers gives a {self.kind} model"


def _stated_keys(config: Document, aliases: dict[str, str]) -> set[str]:
    """Return the keys that the config sets. Only these are certain: defaults differ by loader."""
    inner = next((config[key] for key in NESTED if isinstance(config.get(key), dict)), config)
    others = (name for pair in aliases.items() for name in pair if inner.keys() & pair)
    return {*inner, *others} - {TIED} | config.keys() & {TIED}


def _names_of(tensors: Collection[Tensor], rules: Rules) -> dict[tuple[str, tuple[int, ...]], str]:
    """Map (layout name, shape) to the stored name. Experts of one shape count once.

    The first expert stands for them, wherever it is stored.
    """
    kinds: dict[object, Tensor] = {}
    for tensor in tensors:
        layer, _, rest = tensor.name.partition(".experts.")
        key = layer, rest.lstrip("0123456789"), tensor.shape
        if key not in kinds:
            kinds[key] = tensor
        elif rest[:1] == "0" and is_later_expert(kinds[key].name):
            del kinds[key]  # to keep the order of the files
            kinds[key] = tensor
    found = {}
    for name, _, shape, _, _ in sorted(kinds.values(), key=lambda t: is_later_expert(t.name)):
        if not (rules.in_tower(name) or rules.architecture.is_mtp(name) or OLD_BUFFER.search(name)):
            found[without_prefix(name), shape] = name
    return found


def _as_dict(value: object) -> Document:
    return value if isinstance(value, dict) else {}


class _WrongShape(NamedTuple):
    name: str  # as stored
    shape: tuple[int, ...]
    formulas: Sequence[str | None]
    sizes: Sequence[int | None]  # what those give


def misshapen(decoder: Decoder) -> Iterator[Mismatch]:
    values, form = decoder.values, decoder.form
    if not form:
        values = {key: value for key, value in values.items() if key in decoder.stated}
    matrices, wrong = _check_shapes(decoder, values)
    # A model's own code may give a key another meaning, but hardly for most of its matrices.
    most = 2 * sum(len(found.shape) > 1 for found in wrong) > matrices
    sure = decoder.sure and form and (most or not decoder.own_code)
    for found in wrong:
        text, keys = _describe(found, values)
        certainty = (
            Certainty.ALL_FAIL if sure and keys <= decoder.stated | _DERIVED else Certainty.DOUBT
        )
        yield Mismatch("shape", found.name, text, certainty)
    for key, items in uneven_lists(decoder).items():
        layers = decoder.values["num_hidden_layers"]
        text = f"{key} is a list of {len(items)}, but the config has {layers} layers."
        is_read = facts_of(decoder.kind) and not decoder.own_code
        yield Mismatch("shape", key, text, Certainty.ALL_FAIL if is_read else Certainty.DOUBT)
    pad, count = values.get("pad_token_id"), values.get("vocab_size", 0)
    if form and type(pad) is int and is_size(count) and pad >= count:
        text = f"pad_token_id is {pad}, outside the vocab_size of {count}."
        yield Mismatch("shape", "pad_token_id", text, Certainty.DOUBT)


def _check_shapes(decoder: Decoder, values: Document) -> tuple[int, list[_WrongShape]]:
    """Return how many matrices could be checked, and the tensors that do not fit the config."""
    shapes, matrices, wrong = decoder.form["shapes"] if decoder.form else _GENERAL, 0, []
    for (name, shape), stored in decoder.names.items():
        formulas = shapes.get(template_of(name), ())
        sizes = [evaluate(formula, values) if formula else None for formula in formulas]
        if any(sizes) and (decoder.usual_class or not name.startswith(HEAD)):
            matrices += len(shape) > 1
            transposed = [sizes[0], *sizes[:0:-1]] if len(sizes) == 3 else sizes  # fused experts
            if not (_fits(shape, sizes) or _fits(shape, transposed)):
                wrong.append(_WrongShape(stored, shape, formulas, sizes))
    return matrices, wrong


def _describe(wrong: _WrongShape, values: Document) -> tuple[str, set[str]]:
    """Return a sentence, and the config's keys that the shape contradicts."""
    dimensions = zip(wrong.formulas, wrong.sizes, wrong.shape, strict=False)
    violated = (formula for formula, size, has in dimensions if size not in (None, has))
    keys = [key for formula in violated for key in keys_of(formula or "1")]
    keys = [key.replace("hidden_per_head", "hidden_size") for key in keys]
    wanted = ", ".join(str(size or "any") for size in wrong.sizes)
    by = " and ".join(f"{key} {values[key]}" for key in dict.fromkeys(keys))
    reason = f", by {by}" if by else ""
    text = f"{wrong.name} is {list(wrong.shape)}, but the config gives [{wanted}]{reason}."
    return text, set(keys)


def uneven_lists(decoder: Decoder) -> dict[str, list[object]]:
    """Return the config's lists that should have an item for each layer, and do not."""
    config, layers = decoder.config, decoder.values.get("num_hidden_layers")
    stated = next((config[key] for key in NESTED if isinstance(config.get(key), dict)), config)
    if not (layers and is_size(layers)):
        return {}
    mtp_layers = stated.get("num_nextn_predict_layers")  # some families list those too
    lengths = 0, layers, layers + (mtp_layers if is_size(mtp_layers) else 0)
    return {
        key: items
        for key, items in stated.items()
        if _PER_LAYER.fullmatch(key) and isinstance(items, list) and len(items) not in lengths
    }


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    pairs = zip(shape, sizes, strict=False)
    return len(shape) == len(sizes) and all(size in (None, has) for has, size in pairs)
