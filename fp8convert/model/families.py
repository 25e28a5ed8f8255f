"""Load families.json: the rules that all families share, and each family's own."""

import json
from collections.abc import Collection
from functools import cache
from pathlib import Path

from fp8convert.storage.documents import Document


@cache
def _data() -> Document:
    data: Document = json.loads(Path(__file__).with_name("families.json").read_bytes())
    return data


@cache
def built_in() -> tuple[Document, dict[str, Document]]:
    data = _data()
    families = {name: rules for names, rules in data["families"].items() for name in names.split()}
    return data["general"], families


def defaults_for(family: str | None, words: Collection[str | None]) -> Document:
    """Return how the family departs from the usual output, where an engine would misread that.

    An entry applies if all the words of its key hold. They are `default` or the named engine, the
    scheme, and `static` for static activations. An entry that bars transformers may also ask for
    the format, for quantized `experts`, and for their scheme, as in `nvfp4-experts`. The last match
    wins. The entries are data, so a new sweep never changes the bytes of a command.
    """
    merged: Document = {}
    for needed, entry in defaults_of(family):
        if needed.issubset(words):
            merged |= entry
    return merged


@cache
def defaults_of(family: str | None) -> list[tuple[frozenset[str], Document]]:
    """Return a family's departures from the usual output, each with the words that must hold."""
    return [
        (frozenset(words.split()), entry)
        for names, entries in _data()["defaults"].items()
        if names == "*" or family in names.split()
        for words, entry in entries.items()
    ]
