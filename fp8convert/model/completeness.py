"""Check that a checkpoint has every layer, expert and module that its config calls for."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from fp8convert.messages import some
from fp8convert.model.decoder import (
    HEAD,
    Certainty,
    Decoder,
    Mismatch,
    misshapen,
    modules_in,
    without_prefix,
)
from fp8convert.model.names import (
    OLD_BUFFER,
    experts_module,
    in_order,
    is_later_expert,
    is_weight,
    layer_of,
    template_of,
)
from fp8convert.model.prefixes import misplaced_modules
from fp8convert.model.rules import EXPERT_COUNTS, Rules
from fp8convert.model.settings import checks_config
from fp8convert.storage.documents import Document
from fp8convert.storage.tensors import Tensor

_MOST_NAMED = 1000
_EMBEDDING = re.compile(r"embed|wte|^shared\.")
_MTP_MODULE = re.compile(r"\.(enorm|hnorm|eh_proj|shared_head|nextn)\.")
_EXPERT_NUMBER = re.compile(r"\.experts\.([0-9]{1,9})\.")
# layouts.json was recorded with every kind of layer that these keys name.
_LAYER_KIND_KEYS = ("layer_types", "mlp_layer_types", "layers_block_type")

Modules = dict[str, set[str]]


def missing_parts(tensors: Collection[Tensor], rules: Rules) -> Iterator[tuple[str, str]]:
    """Yield the name of each missing layer or expert, with a message."""
    layers: set[int | None] = set()
    split = defaultdict[str, Modules](lambda: defaultdict(set))  # each part's experts, by layer
    declared = rules.architecture
    names = {tensor.name for tensor in tensors} if declared.experts else set()
    for tensor in tensors:
        layer, found, rest = tensor.name.partition(".experts.")
        index, _, part = rest.partition(".")
        if layer not in split:
            if rules.in_tower(tensor.name):
                continue
            if ".mtp." not in f".{layer}.":
                layers.add(layer_of(f"{layer}."))
        if index.isdecimal():
            split[layer][part].add(index)
        elif found and declared.experts:
            yield from _missing_in_stack(tensor, names, declared.experts)

    if declared.layers and layers - {None}:
        gaps = (str(i) for i in range(declared.layers) if i not in layers)
        if absent := list(islice(gaps, _MOST_NAMED)):
            lack = f"no tensor is in layer {some(absent)}"
            yield f"layers.{absent[0]}", f"The config has {declared.layers} layers, but {lack}."
    for layer, parts in split.items():
        yield from _missing_experts(f"{layer}.experts", parts, declared.experts)


def _missing_in_stack(stack: Tensor, names: set[str], declared: int) -> Iterator[tuple[str, str]]:
    layer, _, last = stack.name.partition(".experts.")
    down = f"{layer}.experts.down_proj"
    if last == "gate_up_proj" and down not in names:
        yield down, f"It has {stack.name}, but no {down}."
    elif len(stack.shape) == 3 and stack.shape[0] < declared:
        holds = f"{stack.name} holds {stack.shape[0]}"
        yield stack.name, f"The config has {declared} experts, but {holds}."


def _missing_experts(
    module: str, parts: Modules, declared: int | None
) -> Iterator[tuple[str, str]]:
    present = sorted(set().union(*parts.values()))
    count = declared or len(present)
    # Experts may differ in their other tensors, but not in the weights that most of them have.
    wanted = [part for part in parts if part.endswith(".weight") and 2 * len(parts[part]) >= count]
    for part in wanted or list(parts)[:1]:
        indices = map(str, range(count)) if declared else present
        gaps = (f"{module}.{i}.{part}" for i in indices if i not in parts[part])
        if absent := list(islice(gaps, _MOST_NAMED)):
            yield absent[0], f"The model has {count} experts, but lacks {some(absent)}."


def gaps_in_layers(tensors: Iterable[Tensor], rules: Rules) -> Iterator[tuple[str, str]]:
    """Yield the name of each weight that seems to be missing, with a message.

    A layer whose weights are a strict subset of another layer's probably lacks the rest. That is
    certain only in a known family, since some models do leave parts out of some layers.
    """
    model, layers, outside = rules.architecture, defaultdict[int, dict[str, str]](dict), []
    if not model.layers:
        return
    for name in _needed_weights(tensors, rules):
        if (layer := layer_of(name)) is None:
            outside.append(name)
        elif not model.is_mtp(name):
            module = experts_module(name) or name
            layers[layer][template_of(module)] = module
    kinds = {frozenset(names): layer for layer, names in layers.items()}
    for layer, names in layers.items():
        if fuller := next((kind for kind in kinds if names.keys() < kind), None):
            lost = [name.replace("*", str(layer), 1) for name in sorted(fuller - names.keys())]
            yield lost[0], f"Layer {layer} lacks {some(lost)}, which layer {kinds[fuller]} has."
    if layers and rules.known:
        yield from _gaps_outside_layers(outside, model.tied)


def _needed_weights(tensors: Iterable[Tensor], rules: Rules) -> Iterator[str]:
    for name in (tensor.name for tensor in tensors if not is_later_expert(tensor.name)):
        may_lack = "_scale" in name or ".indexer." in name or rules.optional(name)
        if is_weight(name) and not (may_lack or rules.in_tower(name)):
            yield name


def _gaps_outside_layers(names: list[str], tied: bool | None) -> Iterator[tuple[str, str]]:
    if not any(map(_EMBEDDING.search, names)):
        yield "embed_tokens", "It has no embedding."
    if tied is False and all(_EMBEDDING.search(name) or "norm" in name for name in names):
        yield "lm_head", "It has no lm_head, and the config says that it is not tied."


class _FormCheck:
    """Compares the parts of a decoder's modules with those that one form of its layout has."""

    def __init__(self, decoder: Decoder, form: Document) -> None:
        self._decoder, self._form = decoder, form
        self._known = modules_in(name for name in form["shapes"] if not OLD_BUFFER.search(name))
        self._modules = modules_in(name for name, _ in decoder.names if not is_later_expert(name))
        self._in_any_layer = defaultdict[str, set[str]](set)
        for module, parts in self._modules.items():
            self._in_any_layer[template_of(module)] |= parts
        in_layers = (key for key in decoder.names if "layers." in key[0] or key[0].startswith("h."))
        self._prefix = next((decoder.names[key].removesuffix(key[0]) for key in in_layers), "")
        # A module that the family lacks, such as a draft model's, shows another architecture.
        self._sure = decoder.sure and not decoder.own_code and self._modules[""] <= self._known[""]

    def mismatches(self) -> Iterator[Mismatch]:
        """Yield a mismatch for each kind of part that is missing, or present but turned off."""
        found = defaultdict[tuple[str, str, Certainty], list[str]](list)
        for module, parts in self._modules.items():
            for part in self._wrong_parts(module):
                name, kind = _joined(module, part), _joined(template_of(module), part)
                key = "has" if part in parts else "lacks", kind, self._certainty(module, part)
                found[key].append(name if name == HEAD else self._prefix + name)
        for (verb, kind, certainty), names in found.items():
            names, why = in_order(names), f"which a {self._decoder.kind} model has"
            if switch := self._form["when"].get(kind):
                value = "true" if self._decoder.values.get(switch[0]) else "false"
                why = f"though {switch[0]} is {value}"
            check = "unused" if verb == "has" else "incomplete"
            yield Mismatch(check, names[0], f"It {verb} {some(names)}, {why}.", certainty)

    def _wrong_parts(self, module: str) -> Iterator[str]:
        decoder, parts, template = self._decoder, self._modules[module], template_of(module)
        if template not in self._known:
            return
        unknown_parts = self._unknown_parts_around(module)
        if unknown_parts and re.search("expert|moe", " ".join([module, *unknown_parts])):
            return  # experts have several layouts, which `missing_parts` knows
        known = self._known[template]
        wanted, unwanted = _expected_parts(decoder.values, self._form, template, parts, known)
        for part in sorted((wanted - parts) | (unwanted & parts)):
            name = _joined(module, part)
            # A layer may use an earlier one's indexer, and a tied head may be saved all the same.
            harmless_head = name == HEAD and (part in parts or not decoder.usual_class)
            if not (part == "indexer" or harmless_head or decoder.rules.optional(name)):
                yield part

    def _certainty(self, module: str, part: str) -> Certainty:
        decoder, parts, template = self._decoder, self._modules[module], template_of(module)
        switch = self._form["when"].get(_joined(template, part))
        if self._unknown_parts_around(module) or (switch and switch[0] not in decoder.stated):
            return Certainty.DOUBT
        if part in parts:
            return Certainty.SOME_FAIL if self._sure else Certainty.DOUBT
        is_draft = "fc" in self._modules[""]  # EAGLE's first layer has fewer parts than the others
        if decoder.rules.known and part in self._in_any_layer[template] and not is_draft:
            certain = self._sure and _layers_are_uniform(decoder.values)
            return Certainty.ALL_FAIL if certain else Certainty.SOME_FAIL
        if not self._sure:
            return Certainty.DOUBT
        # A base model has no head. transformers takes a tied embedding from the head.
        is_head = _joined(module, part) == HEAD
        lenient = not self._prefix if is_head else "embed" in part and HEAD in parts
        return Certainty.SOME_FAIL if lenient else Certainty.ALL_FAIL

    def _unknown_parts_around(self, module: str) -> set[str]:
        """Return unknown parts of a module and its parents. One may be a missing part, renamed."""
        found = self._modules[module] - self._known.get(template_of(module), set())
        parent = module.rpartition(".")[0]
        return found | self._unknown_parts_around(parent) if parent else found


def _joined(module: str, part: str) -> str:
    return f"{module}.{part}" if module else part


def _layers_are_uniform(values: Document) -> bool:
    """Return whether no config key, other than `_LAYER_KIND_KEYS`, differs between layers."""
    lists = (v for key, v in values.items() if isinstance(v, list) and key not in _LAYER_KIND_KEYS)
    per_layer = (items for items in lists if len(items) == values.get("num_hidden_layers"))
    return not any(item != items[0] for items in per_layer for item in items)


def _expected_parts(
    values: Document, form: Document, template: str, parts: set[str], known: set[str]
) -> tuple[set[str], set[str]]:
    """Return the parts that a module with `parts` needs, and those that the config turns off."""
    switches = {part: form["when"].get(_joined(template, part)) for part in known}
    is_on = {part: bool(values.get(when[0])) == when[1] for part, when in switches.items() if when}
    variants = [set(text.split()) for text in form["variants"].get(template, ())]
    fitting = [held for held in variants if (parts & known) - is_on.keys() <= held] or variants
    wanted = known.intersection(*fitting) - {"*", *is_on}
    return wanted | {p for p in is_on if is_on[p]}, {p for p in is_on if not is_on[p]}


def extra_layers(decoder: Decoder, form: Document) -> Iterator[Mismatch]:
    """Report layers past the config's count, unless they are for multi-token prediction."""
    count = decoder.rules.architecture.layers
    if not count or any(re.search("nextn|mtp", k) and v for k, v in decoder.values.items()):
        return
    beyond = [name for name in decoder.distinct_names() if (layer_of(name) or 0) >= count]
    usual = [name for name in beyond if template_of(without_prefix(name)) in form["shapes"]]
    if usual and not any(map(_MTP_MODULE.search, beyond)):
        text = (
            f"The config has {count} layers, which leaves no place for {some(in_order(usual), 1)}."
        )
        yield Mismatch("unused", usual[0], text, decoder.unused_certainty)


def extra_experts(decoder: Decoder) -> Iterator[Mismatch]:
    """Report experts past the config's count, or with a number that is padded with zeros."""
    rules, stated = decoder.rules, (decoder.values.get(key) for key in EXPERT_COUNTS)
    if not (rules.architecture.experts and (counts := [n for n in stated if type(n) is int])):
        return
    count, beyond = max(counts), []
    for name in (tensor.name for tensor in decoder.all_tensors):
        number = found[1] if (found := _EXPERT_NUMBER.search(name)) else "0"
        extra = number != "0" and (number[0] == "0" or int(number) >= count)
        if extra and not (rules.in_tower(name) or rules.architecture.is_mtp(name)):
            beyond.append(name)
    if names := in_order(beyond):
        text = f"The config has {count} experts, which leaves no place for {some(names, 1)}."
        yield Mismatch("unused", names[0], text, decoder.unused_certainty)


def foreign_prefix(decoder: Decoder) -> Iterator[Mismatch]:
    """Report the names that have a prefix which loaders do not expect."""
    if misplaced := misplaced_modules(list(decoder.distinct_names()), decoder.config):
        for old, new in misplaced.items():
            text = f"It has {old}, where loaders look for {new}."
            yield Mismatch("names", old, text, Certainty.SOME_FAIL)
        return
    shapes = decoder.layout["forms"][0]["shapes"] if decoder.layout and decoder.sized else {}
    # Multimodal models have had several prefixes, which their text models take too.
    plain = "embed_tokens.weight" in shapes and not (
        decoder.nested or decoder.towers or str(decoder.kind).endswith("_text")
    )
    for (name, _), stored in decoder.names.items() if plain or not decoder.form else ():
        tail = re.search(r"(?<=\.)(layers|h)\.\d+\..*", stored)
        usual = tail and (stored == f"model.{tail[0]}" if plain else name == tail[0])
        if tail and not usual and template_of(tail[0]) in shapes:
            text = f"No loader of a {decoder.kind} model looks for a name such as {stored}."
            yield Mismatch("names", stored, text, decoder.unused_certainty)
            return


def lost_towers(decoder: Decoder) -> Iterator[Mismatch]:
    """Report a missing tower, as a doubt only: some engines can serve the text model alone."""
    if decoder.towers and decoder.form and decoder.usual_class and not decoder.has_tower:
        text = f"The config has a {decoder.towers[0]}, but no tensor belongs to such a tower."
        yield Mismatch("incomplete", decoder.towers[0], text, Certainty.DOUBT)


def config_mismatches(decoder: Decoder) -> list[Mismatch]:
    """Return every mismatch between the tensors and the config, the most certain first."""
    found, rules = list(misshapen(decoder)), decoder.rules
    if form := decoder.form:
        found += [*_wrong_parts(decoder, form), *extra_layers(decoder, form)]
        found += extra_experts(decoder)
    else:
        certainty = Certainty.SOME_FAIL if rules.known else Certainty.DOUBT
        gaps = gaps_in_layers(decoder.all_tensors, rules)
        found += (Mismatch("incomplete", name, text, certainty) for name, text in gaps)
    found += [*foreign_prefix(decoder), *lost_towers(decoder)]
    if not checks_config(rules.own):
        found = [mismatch._replace(certainty=Certainty.DOUBT) for mismatch in found]
    return sorted(found, key=lambda mismatch: -mismatch.certainty)


def _wrong_parts(decoder: Decoder, nearest: Document) -> list[Mismatch]:
    """Check experts against the nearest form, and the rest against the form that fits it best."""
    # A conversion may split the experts of one form, and keep its other names.
    others = (form for form in decoder.forms if form is not nearest)
    each = [list(_FormCheck(decoder, form).mismatches()) for form in (nearest, *others)]
    outside = ([wrong for wrong in found if ".experts." not in wrong.name] for found in each)
    return [wrong for wrong in each[0] if ".experts." in wrong.name] + min(outside, key=len)
