"""The text that a model is run on: a plain one, or JSON Lines of chats or documents.

A file is hashed whole, but only as much of it is held and parsed as the tokens take.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from fp8convert.arguments import PathLike
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.records import TEXT_KEYS, Chat, Passage, Query, is_message, part_of
from fp8convert.evaluate.text_files import UTF8, TextFile
from fp8convert.messages import Note

FOR_EVAL, FOR_CALIBRATION, FOR_ROUNDING = "evaluation.txt", "calibration.txt", "rounding.txt"
_RECORDS = (".jsonl", ".ndjson", ".json")
_OPENING = re.compile(r"[\[\s]*")
_STARTS_AS_RECORDS = re.compile(r'[\[\s]*\{\s*"(messages|conversations|role|text|prompt)"\s*:')
_SPACE, _SEPARATORS = re.compile(r"\s*"), re.compile(r"[\s,\]]*")
_CHECKED_AT_ONCE = 20  # records, so that a file of the wrong kind is refused before any work
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_decode = json.JSONDecoder().raw_decode


class Text(TextFile):
    def __init__(self, path: PathLike, label: str = "") -> None:
        super().__init__(path, label)
        self.name = Path(self.label).name  # without its folder, so it is safe to publish
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(whole_characters(piece).encode())
        self.digest = digest.hexdigest()[:16]
        is_named = self.label.lower().endswith(_RECORDS)
        self.has_records = is_named or _starts_as_records(next(self.pieces()))
        if not list(islice(self.parts(1), _CHECKED_AT_ONCE)):
            raise Fp8ConvertError(f"{self.label} is an empty list. Put a chat in it.")
        note = Note(f"{self.name} is read as {self.encoding}. If that is wrong, save it as UTF-8.")
        self.notes = () if self.encoding == UTF8 else (note,)

    def parts(self, characters: int) -> Iterator[Passage | Chat | Query]:
        """Yield each record, or the first `characters` of a plain text."""
        if self.has_records:
            for record, place in _records(self.pieces(), self.label):
                yield part_of(record, place)
        else:
            yield Passage(_take(self.pieces(), characters)[:characters])


def built_in(name: str) -> Text:
    return Text(Path(__file__).parent / name, f"built-in {name}")


def whole_characters(text: str) -> str:
    """JSON can hold half of an emoji, where a log was cut, and tokenizers refuse that."""
    return _LONE_SURROGATE.sub("\ufffd", text)


def _take(pieces: Iterator[str], characters: int) -> str:
    """Join pieces until they have that many characters, or are used up."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        characters -= len(piece)
        if characters <= 0:
            break
    return "".join(taken)


def _first_object(start: str) -> Any:
    with suppress(ValueError, RecursionError):
        return _decode(start, _past(_OPENING, start, 0))[0]
    return None


def _past(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    return found.end() if found else at


def _starts_as_records(start: str) -> bool:
    """A pipe has no extension, and a record may begin with any key, such as an id."""
    first = _first_object(start)
    has_text = isinstance(first, dict) and not TEXT_KEYS.isdisjoint(first)
    return has_text or bool(_STARTS_AS_RECORDS.match(start))


def _records(pieces: Iterator[str], label: str) -> Iterator[tuple[Any, str]]:
    """Yield the values of JSON Lines, or of one JSON list, each with its place in words."""
    held = next(pieces)
    depth = held.count("[", 0, _past(_OPENING, held, 0))
    is_list = depth > 1 or (depth == 1 and not is_message(_first_object(held)))
    between, end = (_SEPARATORS, 1) if is_list else (_SPACE, 0)
    start, line, entry = 0, 1, 1
    while True:
        previous, start = start, _past(between, held, end)
        line += held.count("\n", previous, start)
        place = f"Entry {entry} of {label}" if is_list else f"Line {line} of {label}"
        try:
            record, end = _decode(held, start)
        except (ValueError, RecursionError) as error:
            # No token of JSON spans lines, so more text can mend only the last line.
            may_be_cut = isinstance(error, json.JSONDecodeError) and "\n" not in held[error.pos :]
            if may_be_cut and (more := _take(pieces, max(len(held) - start, 1))):
                held, start, end = held[start:] + more, 0, 0
                continue
            if start == len(held):
                return
            raise Fp8ConvertError(
                f"{place} is not JSON. Put one chat on each line, or give plain text in a .txt "
                "file."
            ) from error
        yield record, place
        entry += 1
