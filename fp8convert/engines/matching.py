"""How each engine matches a skip list, or a list of targets, against the modules that it builds."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from fp8convert.model.names import endings, experts_module
from fp8convert.model.patterns import Regexes

_LATENT_ATTENTION = {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"}


class Module(NamedTuple):
    """A linear layer as an engine builds it."""

    name: str
    parts: tuple[str, ...]  # the checkpoint's modules in it; of routed experts, the first one's
    routed: bool = False


# Whether a skip list or a list of targets matches a module; built by a `skips_as_` function.
# It returns None if the list names only some of the module's parts, which makes the engine raise.
Skips = Callable[[Module], bool | None]


def skips_as_vllm(entries: Sequence[str]) -> Skips:
    exact, text = set(entries), "\n".join(entries)
    return lambda m: m.name in text if m.routed else _name_or_parts(m, exact.__contains__)


def skips_as_sglang(entries: Sequence[str]) -> Skips:
    bare, text = {entry.removeprefix("model.") for entry in entries}, "\n".join(entries)

    def hits(name: str) -> bool:
        return any(run in bare for end in _ancestors(name) for run in endings(end))

    return lambda m: hits(m.name) or m.name in text if m.routed else _name_or_parts(m, hits)


def skips_as_lmdeploy(entries: Sequence[str]) -> Skips:
    text = "\n".join(entries)
    return lambda m: m.name in text or (not m.routed and m.parts[0] in text)


def skips_as_tensorrt_llm(entries: Sequence[str]) -> Skips:
    hits = _globs(entries)
    return lambda m: hits(m.name) or (not m.routed and any(map(hits, m.parts)))


def skips_as_fastdeploy(entries: Sequence[str]) -> Skips:
    hits = _globs(entries)
    return lambda m: hits(m.name)


def skips_as_transformers(entries: Sequence[str]) -> Skips:
    exact, endings = set(entries), tuple(entries)
    matches = Regexes({e: rf"(?:{e})(?:\.|$)" for e in entries if not re.fullmatch(r"[\w.-]*", e)})

    def hits(name: str) -> bool:
        if name.endswith(endings) or matches(name):
            return True
        return any(ancestor in exact for ancestor in _ancestors(name))

    return lambda m: hits(m.name) if m.routed else _all_or_none(m.parts, hits)


def skips_as_compressed_tensors(entries: Sequence[str]) -> Skips:
    """Match as the compressed-tensors library does; vLLM and transformers follow it."""
    hits = exact_or_regex(entries)
    return lambda m: _all_or_none(m.parts, hits) if m.routed else _name_or_parts(m, hits)


def skips_as_unfused(entries: Sequence[str]) -> Skips:
    """Match likewise in an engine that fuses nothing, so a fused module's name is ignored."""
    hits = exact_or_regex(entries)
    return lambda m: _all_or_none(m.parts, hits)


def skips_as_sglang_compressed_tensors(entries: Sequence[str]) -> Skips:
    exact = exact_or_regex(entries)

    def hits(name: str) -> bool:
        return any(map(exact, endings(name)))

    def skips(m: Module) -> bool | None:
        first = [f"{m.name}.0.{part}_proj" for part in ("gate", "up", "down")]
        return _all_or_none(first, hits) if m.routed else _name_or_parts(m, hits)

    return skips


def skips_as_vllm_modelopt(entries: Sequence[str]) -> Skips:
    """An entry also matches as a glob, and as any part of a name."""
    literal, globs = skips_as_vllm(entries), [entry for entry in entries if "*" in entry]
    return lambda m: (
        any(entry in m.name for entry in entries)
        or any(fnmatchcase(m.name, glob) for glob in globs)
        or literal(m)
    )


def skips_as_sglang_modelopt(entries: Sequence[str]) -> Skips:
    """An entry for one layer's latent attention matches that projection in every layer."""
    literal, globs = skips_as_sglang(entries), _globs(entries)
    tails = {entry.rpartition(".")[2] for entry in entries} & _LATENT_ATTENTION
    return lambda m: globs(m.name) or m.name.rpartition(".")[2] in tails or literal(m)


def skips_as_modelopt_layers(entries: Sequence[str]) -> Skips:
    """Match `quantized_layers`, in which any expert stands for its layer's."""
    modules = {experts_module(entry) or entry for entry in entries}
    return lambda m: _name_or_parts(m, modules.__contains__)


def _name_or_parts(module: Module, hits: Callable[[str], bool]) -> bool | None:
    return hits(module.name) or _all_or_none(module.parts, hits)


def _all_or_none(names: Sequence[str], hits: Callable[[str], bool]) -> bool | None:
    answers = set(map(hits, names))
    return answers.pop() if len(answers) == 1 else None


def exact_or_regex(entries: Sequence[str]) -> Callable[[str], bool]:
    exact = set(entries)
    matches = Regexes({entry: entry[3:] for entry in entries if entry.startswith("re:")})
    return lambda name: name in exact or matches(name)


def _globs(entries: Sequence[str]) -> Callable[[str], bool]:
    """Match a name if an entry matches it or an ancestor, as a name, a regex or a glob."""
    exact, globs = exact_or_regex(entries), [entry for entry in entries if set(entry) & set("*?[")]
    return lambda name: any(
        exact(ancestor) or any(fnmatchcase(ancestor, glob) for glob in globs)
        for ancestor in _ancestors(name)
    )


def _ancestors(name: str) -> Iterator[str]:
    """`a.b.c`, `a.b`, `a`"""
    while name:
        yield name
        name = name.rpartition(".")[0]
