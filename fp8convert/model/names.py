"""What a tensor's name says."""

import re
from collections.abc import Iterable
from functools import lru_cache

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")
_LAYER = re.compile(r"(?:^|\.)(?:layers|blocks|h)\.(\d{1,6})\.")


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def template_of(name: str) -> str:
    """The name with `*` for each index of a layer or an expert."""
    layer, experts, rest = name.partition(".experts.")
    index, dot, last = rest.partition(".")
    if index.isdecimal() and dot:  # most names are of this kind, and their pieces come again
        return f"{_starred(layer)}{experts}*.{_starred(last)}"
    return _INDEX.sub("*", name)


@lru_cache(maxsize=256)
def _starred(piece: str) -> str:
    return _INDEX.sub("*", f".{piece}")[1:]


def layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None


def experts_module(name: str) -> str | None:
    """The one module that engines make of a layer's routed experts, if the tensor is in it."""
    layer, found, _ = name.partition(".experts.")
    return f"{layer}.experts" if found else None


def is_later_expert(name: str) -> bool:
    """Whatever engines do with a layer's first expert, they do with these."""
    return "1" <= name.partition(".experts.")[2][:1] <= "9"


def is_weight(name: str) -> bool:
    """Other tensors are biases, or masks and clipping bounds, where infinity has its place."""
    return name.endswith(".weight") or ".experts." in name


def in_order(names: Iterable[str]) -> list[str]:
    """Sorted with layer 2 before layer 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(9), name), name))


def replace_parts(name: str, old: str, new: str) -> str:
    """Replaces the first run of dotted parts that equals `old`; with a `^`, only at the start."""
    if old.startswith("^"):
        return new + name[len(old) - 1 :] if f"{name}.".startswith(f"{old[1:]}.") else name
    return f".{name}.".replace(f".{old}.", f".{new}.", 1)[1:-1]
