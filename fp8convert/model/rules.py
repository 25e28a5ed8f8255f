"""Classify and rename tensors, using families.json and a user's rules in the same form.

A weight is quantized only if its name is known to be a decoder's linear layer: one that is kept by
mistake costs some space, while one that is quantized by mistake breaks the model.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import did_you_mean
from fp8convert.model.families import built_in
from fp8convert.model.names import layer_of, module_of, replace_parts, template_of
from fp8convert.model.patterns import BadRegex, ByNumbers, Patterns, compiled
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor

NESTED = ("text_config", "llm_config")  # where a multimodal model keeps its decoder's config
OF_THE_OUTPUT = ("groups", "format", "engine")  # keys of a rules file that stand for options
_LAYOUTS = ("split", "out_in", "in_out", "keep")
# The parts that torch.compile, DDP, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"^(?:(?:module|_orig_mod)\.)+|(?<![^.])(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\."
)
# Configs inside a config that are the language model's own.
_DECODERS = {
    *("text", "llm", "lm", "language", "thinker", "decoder", "backbone", "model", "transformer"),
    *("mtp", "vlm", "per_layer"),
}
_LAYERS_OF_A_MODEL = re.compile(r"(?<=\.)(?:\d+|\*)\.")
_OF_ONE_EXPERT = re.compile(r"(?P<module>.*\.experts)\.\d+\.(?P<part>\w+)\.weight")
_USUAL_STACKS = {name: name for name in ("experts.gate_up_proj", "experts.down_proj")}
# Maps the last part of a fused tensor's usual name to its modules' indices in `Experts.names`.
HOLDS = {"gate_up_proj": (0, 1), "gate_proj": (0,), "up_proj": (1,), "down_proj": (2,)}
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


@dataclass(frozen=True)
class Architecture:
    model_type: str | None
    layers: int | None
    experts: int | None
    hidden: int | None
    heads: int | None
    kv_heads: int | None
    tied: bool | None  # whether the head shares the embedding

    @classmethod
    def of(cls, config: Document) -> "Architecture":
        nested = (config[key] for key in NESTED if isinstance(config.get(key), dict))
        text: Document = next(nested, {})
        keys = config | text

        def count(*names: str) -> int | None:
            # If two keys give the same count, the larger may be a trainer's leftover.
            found = [keys[n] for n in names if type(keys.get(n)) is int and keys[n] > 0]
            return min(found, default=None)

        model_type, heads = config.get("model_type"), count("num_attention_heads")
        tied = (text | config).get("tie_word_embeddings")
        return cls(
            model_type if isinstance(model_type, str) else None,
            layers=count("num_hidden_layers", "num_layers", "num_layers_per_stack"),
            experts=count(*EXPERT_COUNTS),
            hidden=count("hidden_size"),
            heads=heads,
            kv_heads=count("num_key_value_heads") or heads,
            tied=tied if isinstance(tied, bool) else None,
        )

    def is_mtp(self, name: str) -> bool:
        """Whether a decoder's tensor belongs to a multi-token-prediction layer."""
        if ".mtp." in f".{name}":
            return True
        return self.layers is not None and (layer_of(name) or 0) >= self.layers


class Role(Enum):
    LINEAR = auto()
    FUSED_EXPERTS = auto()  # all of a layer's experts in one tensor
    TOWER = auto()  # of a vision or audio model
    SENSITIVE = auto()  # a matrix that engines expect unquantized
    UNKNOWN = auto()  # a matrix that no rule knows
    OTHER = auto()  # not a matrix: norms, biases, convolutions


@dataclass(frozen=True)
class Classification:
    role: Role
    why: str
    guess: bool = False
    own: bool = False  # from the user's rules


@dataclass(frozen=True)
class Experts:
    """How a family's fused experts are stored, and how they are written for engines."""

    stored: str = "out_in"  # out_in, in_out or either
    write: str = "split"  # split, out_in, in_out or keep
    # Keyed by an engine, a format or a scheme, or several joined by spaces. The last match wins.
    write_for: dict[str, str] = field(default_factory=dict)
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # of one expert's modules
    interleaved: bool = False  # gate and up rows alternate; we never de-interleave them
    # Set if the bf16 model loads only with fused experts: each tensor's name there, and its usual
    # one. It is empty if those are the usual `experts.gate_up_proj` and `experts.down_proj`.
    stacks: dict[str, str] | None = None

    def layout(self, *conditions: str | None) -> str:
        matches = (way for key, way in self.write_for.items() if {*key.split()} <= {*conditions})
        return [self.write, *matches][-1]

    def is_in_out_in_bf16(self, inputs: int, outputs: int) -> bool:
        """Where either way is stored, transformers tells them apart by their shapes, and takes a
        square one for [E, out, in]. Gate and up, or down, is square if the other is 1 by 2.
        """
        has_square = outputs in (inputs, 2 * inputs)
        return self.stored == "in_out" or (self.stored == "either" and not has_square)

    def stack_of(self, name: str) -> str | None:
        """Return the fused tensor in which the bf16 model has this weight of one expert."""
        found = _OF_ONE_EXPERT.fullmatch(name)
        if self.stacks is None or not found or found["part"] not in self.names:
            return None
        place = self.names.index(found["part"])
        for stored, usual in (self.stacks or _USUAL_STACKS).items():
            module, _, last = usual.rpartition(".")
            if place in HOLDS[last] and found["module"].endswith(f".{module}"):
                return found["module"].removesuffix(module) + stored
        return None


class Rules:
    def __init__(self, config: Document, own: Document | None = None) -> None:
        """`own` is a user's rules, which have passed `check_rules`."""
        own = {key: value for key, value in (own or {}).items() if key not in OF_THE_OUTPUT}
        self.architecture, self.own = Architecture.of(config), own or None
        general, families = built_in()
        family = families.get(self.architecture.model_type or "")
        self.known = family is not None
        family = family or {}
        settings = family | own
        experts = family.get("experts", {}) | own.get("experts", {})
        self.experts = Experts(**experts) if "experts" in settings else None
        self.rename: dict[str, str] = settings.get("rename", {})
        self._aliases: Document = settings.get("aliases", {})
        # By engine: linear layers that it alone cannot load in FP8.
        self.keep_for = {name: Patterns(p) for name, p in settings.get("keep_for", {}).items()}
        # Its linear layers are stored as [in, out], which engines take only under a single scale.
        self.is_conv1d: bool = settings.get("conv1d", False)
        self.renamed_by_transformers: dict[str, str] = settings.get("renamed_by_transformers", {})
        self.also_skip: list[str] = settings.get("also_skip", [])
        self.config: Document = settings.get("config", {})
        self.optional = Patterns(settings.get("optional", ()))
        self.release_scales: str | None = settings.get("release_scales")
        # Kept modules that vLLM and SGLang build as FP8 unless the skip list names them.
        self.must_list = Patterns([*general["must_list"], *settings.get("must_list", ())])

        keep = own.get("keep", {})
        keep = keep if isinstance(keep, dict) else {"kept by your rules": keep}
        self._own = [
            (Patterns(globs), Classification(Role.SENSITIVE, why, own=True))
            for why, globs in keep.items()
        ]
        linear = Classification(Role.LINEAR, "a linear layer by your rules", own=True)
        self._own.append((Patterns(own.get("quantize", ())), linear))

        globs = (
            (glob, at) for at, (matches, _) in enumerate(self._own) for glob in matches.patterns
        )
        self._own_index = ByNumbers(globs)

        guess = not self.known
        towers, *others = general["keep"].items()
        # A family's `not_towers` are parts that its runs in the engines quantize or check.
        parts = [part for part in _parts_of(config) if part not in family.get("not_towers", ())]
        self._towers = Patterns(towers[1])
        self._parts = re.compile("|".join(rf"(^|\.){re.escape(p)}(_\w+)?\." for p in parts) or "$^")
        self._tower = Classification(Role.TOWER, towers[0], guess)
        self._rules = [
            (Patterns(globs), Classification(Role.SENSITIVE, why, guess))
            for why, globs in (*family.get("keep", {}).items(), *others)
        ]
        linears = Patterns([*family.get("quantize", ()), *general["quantize"]])
        self._rules.append((linears, Classification(Role.LINEAR, "a linear layer", guess)))
        self._by_template: dict[tuple[str, int], Classification] = {}

    def classify(self, tensor: Tensor) -> Classification:
        name, rank = tensor.name, len(tensor.shape)
        key = template_of(name), rank
        if not (kind := self._by_template.get(key)):
            kind = self._by_template[key] = self._classify(*key)
        if kind.role is not Role.OTHER and self.own:
            for at in sorted(set(self._own_index.candidates(name))):
                matches, own = self._own[at]
                fused = kind.role is Role.FUSED_EXPERTS and own.role is Role.LINEAR
                if not fused and matches(name):
                    return own
        return kind

    def in_tower(self, name: str) -> bool:
        """Whether a tensor is of a vision, speech or other model that lies beside the decoder."""
        return bool(self._towers(name) or self._parts.search(_LAYERS_OF_A_MODEL.split(name)[0]))

    def aliases(self, module: str) -> list[str]:
        """Return the other names under which engines build the module."""
        layer, layers = layer_of(f"{module}.") or 0, self.architecture.layers or 0

        def filled(text: str) -> str:
            return text.replace("{N}", str(layer)).replace("{layers+N}", str(layers + layer))

        names = (
            replace_parts(module, filled(old), filled(alias))
            for old, new in self._aliases.items()
            for alias in ([new] if isinstance(new, str) else new)
        )
        return [name for name in names if name != module]

    def _classify(self, name: str, rank: int) -> Classification:
        if rank != 2 or not name.endswith(".weight"):
            module = module_of(name)
            fused = rank > 1 and re.search(r"experts|moe", module) and "bias" not in module
            if fused and not self.in_tower(name):
                return Classification(Role.FUSED_EXPERTS, "fused experts")
            return Classification(Role.OTHER, "not the weight of a linear layer")
        if self.in_tower(name):
            return self._tower
        unknown = Classification(Role.UNKNOWN, "no rule knows it", guess=True)
        return next((kind for matches, kind in self._rules if matches(name)), unknown)


def _parts_of(config: Document) -> list[str]:
    """Return the models beside the decoder, by their configs: `talker` for a `talker_config`."""
    inner = (
        config[key] for key in ("thinker_config", *NESTED) if isinstance(config.get(key), dict)
    )
    names = {
        key.removesuffix("_config")
        for document in (config, *inner)
        for key, value in document.items()
        if key.endswith("_config") and isinstance(value, dict)
    }
    # An encoder is a tower beside a language model, and else half of the model.
    decoders = _DECODERS if names & {"text", "llm"} else _DECODERS | {"encoder"}
    return sorted(names - decoders)


def _text(value: Any) -> bool:
    return isinstance(value, str) and bool(value)


def _object(value: Any) -> bool:
    return isinstance(value, dict)


def _texts(value: Any) -> bool:
    return isinstance(value, list) and all(map(_text, value))


def _table(value: Any, check: Callable[[Any], bool] = _text) -> bool:
    return isinstance(value, dict) and all(map(check, value.values()))


# For each key: a check of its value, and how an error message describes a valid value.
_Forms = dict[str, tuple[Callable[[Any], bool], str]]
_TOP: _Forms = {
    "groups": (lambda v: isinstance(v, list) and all(map(_object, v)), "a list of objects"),
    "format": (_text, "the name of a format"),
    "engine": (_text, "the name of an engine"),
    "keep": (lambda v: _texts(v) or _table(v, _texts), "a list of patterns"),
    "keep_for": (lambda v: _table(v, _texts), "a list of patterns for each engine"),
    "quantize": (_texts, "a list of patterns"),
    "must_list": (_texts, "a list of patterns"),
    "experts": (_object, "an object"),
    "rename": (_table, "an object of names"),
    "aliases": (lambda v: _table(v, lambda n: _text(n) or _texts(n)), "an object of names"),
    "check_config": (lambda v: isinstance(v, bool), "true or false"),
    "also_skip": (_texts, "a list of names"),
}
_GROUP: _Forms = {
    "match": (lambda v: _text(v) or (bool(v) and _texts(v)), "a pattern, or a list of them"),
    "scheme": (_text, "a scheme, or bf16"),
    "block": (lambda v: _text(v) or type(v) is int, 'a size such as "128x128"'),
    "recipe": (_text, "the name of a recipe"),
    "scale_dtype": (_text, "fp32, bf16 or e8m0"),
    "activations": (lambda v: v in ("dynamic", "static", "unit"), "dynamic, static or unit"),
}
_EXPERTS: _Forms = {
    "stored": (lambda v: v in ("out_in", "in_out", "either"), "out_in, in_out or either"),
    "write": (lambda v: v in _LAYOUTS, " or ".join(_LAYOUTS)),
    "write_for": (lambda v: _table(v, _LAYOUTS.__contains__), "a layout for each engine"),
    "names": (lambda v: _texts(v) and len(set(v)) == len(v) == 3, "three names: gate, up, down"),
}


def check_rules(rules: Document, label: str) -> Document:
    if "spellings" in rules:
        raise Fp8ConvertError(f"{label} has the key 'spellings'. Rename it to 'aliases'.")
    _check(rules, _TOP, label)
    for number, group in enumerate(rules.get("groups", ()), 1):
        _check(group, _GROUP, f"group {number} of {label}")
    _check(rules.get("experts", {}), _EXPERTS, label)
    for entry in (name for name in rules.get("also_skip", ()) if name.startswith("re:")):
        try:
            compiled(entry, entry[3:])
        except BadRegex as error:
            raise Fp8ConvertError(f"In {label}, {error.text}. Correct it.") from error
    return rules


def _check(given: Document, forms: _Forms, label: str) -> None:
    for key, value in given.items():
        if key not in forms:
            step = f"{did_you_mean(key, forms)}Use {', '.join(forms)}"
            raise Fp8ConvertError(f"{label} has the unknown key '{key}'. {step}.")
        is_right, form = forms[key]
        if not is_right(value):
            raise Fp8ConvertError(f"In {label}, '{key}' is invalid. Expected {form}.")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name) if "_mod" in name or name.startswith("module.") else name


def clean_name(name: str, rules: Rules) -> str:
    name = unwrapped(name)
    for old, new in rules.rename.items():
        name = replace_parts(name, old, new)
    return name


def clean_names(
    tensors: Sequence[Tensor], rules: Rules, label: str
) -> tuple[Sequence[Tensor], dict[str, str]]:
    """Return the tensors under their new names, and a map from each changed name to its new one."""
    renamed = {t.name: new for t in tensors if (new := clean_name(t.name, rules)) != t.name}
    if not renamed:
        return tensors, renamed
    names = Counter(renamed.get(tensor.name, tensor.name) for tensor in tensors)
    if twice := next((old for old, new in renamed.items() if names[new] > 1), None):
        raise Fp8ConvertError(
            f"{label} has {renamed[twice]} twice, once as {twice}. "
            "Save the model again into an empty folder, or correct a `rename` in your rules."
        )
    return [t._replace(name=renamed.get(t.name, t.name)) for t in tensors], renamed
