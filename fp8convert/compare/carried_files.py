"""Compare the side files that are not parsed: other weights, code, and whatever else is there."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import cache, cached_property

from fp8convert.compare.configs import Change, Effect
from fp8convert.errors import BrokenCheckpoint
from fp8convert.storage.documents import MAX_DOCUMENT_BYTES, Document, parse_document
from fp8convert.storage.listing import Listing
from fp8convert.storage.migrations import read_manifest
from fp8convert.storage.side_files import TOKENIZER, VOCABULARY, files_listed, is_weights

_EMBEDDER_FILES = re.compile(r"(modules|.*/config|sentence_\w+_config|config_sentence_\w+)\.json")
_FOR_PEOPLE = re.compile(
    r"(.*/)?((LICEN[SC]E|NOTICE|USE_POLICY)[^/]*|recipe\.yaml|\w+_results\.json|configuration\.json)"
    r"|.*\.(md|pdf|html|ipynb|png|jpe?g|gif|svg|webp|mp4|cff|bib)",
    re.IGNORECASE,
)
_CHUNK = 1 << 22


def plain_utf8(data: bytes) -> bytes:
    """Return a JSON or Jinja file as loaders need it: in UTF-8, with no byte-order mark."""
    with suppress(UnicodeError):  # then it is reported as unreadable
        return data.decode(json.detect_encoding(data)).encode()
    return data


class Folder:
    """One side's files. Each is read at most once."""

    def __init__(self, listing: Listing, is_source: bool = True) -> None:
        """A source's JSON and templates count as `convert` writes them, in plain UTF-8."""
        self.files, self.config, self.sizes = listing.files, listing.config, listing.side_files
        self.is_source = is_source
        self.read: Callable[[str], bytes] = cache(self._read)

    def _read(self, name: str) -> bytes:
        size = min(self.files.sizes.get(name, 0), MAX_DOCUMENT_BYTES)
        return self.files.head(name, size) if size else b""

    def text(self, name: str) -> bytes:
        return plain_utf8(self.read(name)) if self.is_source else self.read(name)

    def document(self, name: str) -> Document:
        if name not in self.sizes:
            return {}
        if (text := self.text(name)) != plain_utf8(text):
            raise BrokenCheckpoint(f"{name} is not plain UTF-8.")
        return parse_document(text, name)

    @cached_property
    def written(self) -> frozenset[str]:
        """The files that its manifest lists."""
        with suppress(BrokenCheckpoint):
            return files_listed(read_manifest(self.files))
        return frozenset()


def large_files(a: Folder, b: Folder) -> list[str]:
    """Return the files that a quick comparison takes by their sizes alone."""
    shared = a.sizes.items() & b.sizes.items()
    return sorted(name for name, size in shared if size > _CHUNK and not _is_text(name))


def _is_text(name: str) -> bool:
    return name.endswith((".py", ".txt", ".tiktoken", ".json"))


def file_changes(a: Folder, b: Folder, names: set[str]) -> Iterator[Change]:
    for name in sorted(names):
        lacking = next((side for side in (a, b) if name not in side.files.sizes), None)
        if lacking and (effect := _effect_of_lack(name, lacking, a, b)):
            states = ("missing" if side is lacking else "there" for side in (a, b))
            yield Change(effect, name, *states)
        elif not (lacking or _same_file(a, b, name)):
            sizes = f"{a.files.sizes[name]:,} bytes", f"{b.files.sizes[name]:,} other bytes"
            yield Change(_effect_of_change(name, a, b), name, *sizes)


def _effect_of_change(name: str, a: Folder, b: Folder) -> Effect:
    if VOCABULARY.fullmatch(name):
        shadowed = TOKENIZER in a.sizes and TOKENIZER in b.sizes
        return Effect.REMARK if shadowed else Effect.SIDE_FILE
    return Effect.REMARK if _FOR_PEOPLE.fullmatch(name) else Effect.PART


def _effect_of_lack(name: str, lacking: Folder, a: Folder, b: Folder) -> Effect | None:
    """Other tools leave files behind, and people add their own, so only some are missed."""
    effect = _effect_of_change(name, a, b)
    has_code = any("auto_map" in side.config for side in (a, b))
    is_code = has_code and name.endswith(".py") and "/" not in name
    if name in lacking.written or is_code or is_weights(name) or _EMBEDDER_FILES.fullmatch(name):
        return effect
    return {Effect.REMARK: None, Effect.PART: Effect.REMARK}.get(effect, effect)


def _same_file(a: Folder, b: Folder, name: str) -> bool:
    size, other_size = a.files.sizes[name], b.files.sizes[name]
    if _is_text(name) and max(size, other_size) < MAX_DOCUMENT_BYTES:
        return a.read(name) == b.read(name) or _meaning(a, name) == _meaning(b, name)
    if size != other_size:
        return False
    spans = [(0, size)]
    with closing(a.files.open(name, spans)) as left, closing(b.files.open(name, spans)) as right:
        chunks = ((min(_CHUNK, size - at), at) for at in range(0, size, _CHUNK))
        return all(left.read(*chunk) == right.read(*chunk) for chunk in chunks)


def _meaning(folder: Folder, name: str) -> object:
    """Return a text's lines, or what a JSON file holds but for the versions of its writers."""
    if name.endswith(".json"):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(folder.text(name).decode())
            return parsed | {"__version__": None} if isinstance(parsed, dict) else parsed
    return folder.read(name).rstrip().splitlines()
