"""The skip list that we write, and the check that an engine reads a list as it is meant."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from fp8convert.checkpoint.header import Tensor
from fp8convert.engines.engines import Dialect, Engine
from fp8convert.engines.matching import Module
from fp8convert.formats.declared import COMPRESSED_TENSORS
from fp8convert.formats.inventory import CODES, Inventory
from fp8convert.model.fusions import fused_module, precision_group
from fp8convert.model.names import experts_module, in_order, is_later_expert, is_weight, module_of
from fp8convert.model.patterns import Patterns
from fp8convert.model.rules import Experts, Role, Rules

_LATER_EXPERT = re.compile(r"\.experts\.[1-9]\d*\.")
_NEVER_FP8 = re.compile("emb|norm|conv|head")
_DECODER = re.compile(r"^(language_model\.model\.|model\.(?=layers\.))")
_ANY_TOWER = r".*(vision|visual|image|audio|projector|connector|merger|resampler).*"


def write_skip_list(
    kept: Iterable[Tensor], quantized: Collection[str], rules: Rules, format: str
) -> tuple[str, ...]:
    """Full, literal module names: the only form that every engine matches alike."""
    # A tied head has no tensor, but loaders build it, and would expect its scales.
    names = set() if any(name.endswith("lm_head.weight") for name in quantized) else {"lm_head"}
    # One entry inside them would make vLLM skip all of a layer's experts.
    quantized_experts = set(filter(None, map(experts_module, quantized)))
    for tensor in kept:
        experts = experts_module(tensor.name)
        if experts in quantized_experts:
            continue
        if tensor.name.endswith(".weight"):
            names.add(module_of(tensor.name))
        matrix = is_weight(tensor.name) and len(tensor.shape) > 1
        if matrix and (fused := fused_module(tensor.name)):
            names.add(fused)
            if experts and format == COMPRESSED_TENSORS:  # there, the first expert stands for all
                names.update(_first_expert(experts, rules), _first_expert(experts, None))
    names |= {alias for name in names for alias in rules.aliases(name)}
    if format == COMPRESSED_TENSORS:
        names |= _for_compressed_tensors(names, quantized, rules)
    for entry in rules.also_skip:
        regex = entry.startswith("re:")  # only compressed-tensors reads those
        hits = re.compile(entry[3:]).match if regex else Patterns([entry])
        if (format == COMPRESSED_TENSORS or not regex) and not any(map(hits, quantized)):
            names.add(entry)
    return tuple(in_order(names))


def _for_compressed_tensors(names: set[str], quantized: Collection[str], rules: Rules) -> set[str]:
    """There an entry matches only a whole name, and transformers does not rename the entries."""
    # vLLM asks for experts under each of the names that families give them.
    added = {f"re:{re.escape(name)}\\..*" for name in names if name.endswith(".experts")}
    if any(map(rules.in_tower, names)):
        # SGLang renames the entries of a multimodal model, but matches these as endings.
        added |= {name.removeprefix("model.") for name in names}
        added |= {_DECODER.sub("model.language_model.", name) for name in names}
        if not any(re.match(_ANY_TOWER, name) for name in quantized):
            added.add(f"re:{_ANY_TOWER}")
    return added


def _first_expert(experts: str, rules: Rules | None) -> tuple[str, ...]:
    return tuple(f"{experts}.0.{part}" for part in ((rules and rules.experts) or Experts()).names)


def first_unlisted(
    model: Inventory, format: str, entries: Sequence[str], dialect: Dialect
) -> str | None:
    """An entry that we would write for a kept linear layer, and for which this list has nothing."""
    firsts = [t for t in model.tensors.values() if len(t.shape) > 1 and not is_later_expert(t.name)]
    kept = [t for t in firsts if t.dtype != CODES and not _NEVER_FP8.search(t.name)]
    ours = write_skip_list(kept, [t.name for t in firsts if t.dtype == CODES], model.rules, format)
    # Engines take a fused module's parts for the module.
    implied = {"lm_head", *entries, *(fused_module(tensor.name) for tensor in kept)}
    if not (lacking := [name for name in ours if name not in implied]):
        return None
    skips = dialect.skips(entries)
    return next((name for name in lacking if not skips(Module(name, (name,)))), None)


class Built(NamedTuple):
    module: Module
    quantized: bool | None  # None if only some of its parts are
    must_be_listed: bool  # if it is kept


def built_modules(inventory: Inventory) -> list[Built]:
    rules, groups = inventory.rules, defaultdict[str, list[Tensor]](list)
    for name, tensor in inventory.tensors.items():
        if len(tensor.shape) > 1 and is_weight(name) and not name.endswith("bias"):
            groups[precision_group(name)].append(tensor)
    built = []
    for tensors in groups.values():
        first, role = tensors[0].name, rules.judge(tensors[0]).role
        if experts := experts_module(first):
            module = Module(experts, _first_expert(experts, rules), routed=True)
        else:
            parts = tuple(module_of(tensor.name) for tensor in tensors)
            module = Module((len(parts) > 1 and fused_module(first)) or parts[0], parts)
        kinds = {tensor.dtype == CODES for tensor in tensors}
        linear = role is Role.LINEAR or bool(experts) or rules.must_list(first)
        built.append(Built(module, kinds.pop() if len(kinds) == 1 else None, linear))
    if not any(name.endswith("lm_head.weight") for name in inventory.tensors):  # it is tied
        built.append(Built(Module("lm_head", ("lm_head",)), False, False))
    return built


def misreadings(
    modules: Iterable[Built], entries: Collection[str], engine: Engine, dialect: Dialect
) -> Iterator[tuple[str, str]]:
    """Each module that the engine would build in the wrong precision, and what is wrong."""
    # Later experts act as the first does, and leaving them out keeps the time linear.
    firsts = dict.fromkeys(_LATER_EXPERT.sub(".experts.0.", entry) for entry in entries)
    try:
        skips = dialect.skips(list(firsts))
    except re.error as error:
        entry = str(error.pattern)
        yield entry, f"the skip list's entry {entry!r} is no regular expression"
        return
    for module, quantized, must_be_listed in modules:
        skipped = skips(module)
        # Given a list, transformers drops its own default, which is the head.
        head = engine.name == "transformers" and bool(entries) and module.name == "lm_head"
        if quantized is None and (engine.on_grid or module.routed):
            yield module.name, f"only some parts of {module.name} are FP8, and it fuses them"
        elif skipped is None and quantized is not None:
            yield module.name, f"the skip list names only some parts of {module.name}"
        elif quantized and skipped:
            yield module.name, f"the skip list matches {module.name}, which is FP8"
        elif quantized is False and not skipped and (must_be_listed or head):
            yield module.name, f"the skip list misses {module.name}, which is not FP8"
