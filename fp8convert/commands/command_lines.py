"""Commands for the user to copy, with each of their words quoted for a shell."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8convert.arguments import PathLike, expand, flag_of
from fp8convert.storage.local import LocalFiles


def command_line(name: str, *places: PathLike, **options: Any) -> str:
    """Return the command that does what the Python function of this name would."""
    return shlex.join(["fp8convert", name, *map(as_place, places), *as_flags(options)])


def as_flags(options: Mapping[str, Any]) -> tuple[str, ...]:
    words = []
    for key, value in options.items():
        for item in value if isinstance(value, tuple | list) else [value]:
            words.append(flag_of(key))
            if item is not True:
                words.append(_as_word(item))
    return tuple(words)


def as_place(path: PathLike) -> str:
    """Return a path that cannot be taken for a flag."""
    word = _as_word(path)
    return f"./{word}" if word.startswith("-") else word


def _as_word(value: object) -> str:
    """Quoted, a `~` would mean nothing to an engine."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return str(expand(text)) if text.startswith("~") else text


def serving(command: str, *model: str) -> str:
    """Put the words that name a model into an engine's command."""
    return command.replace("MODEL", shlex.join(model))


def output_folder(src: PathLike, ending: str) -> str:
    """Name a folder beside a local source, and for one from the Hub in the working folder."""
    place, hub_id = expand(src), None
    if not place.exists():
        hub_id = os.fspath(src).partition("@")[0]
    elif (origin := LocalFiles(place).origin).revision:  # a snapshot in the Hub's cache
        hub_id = origin.name
    if hub_id:
        return f"{hub_id.rpartition('/')[2]}-{ending}"
    place = Path(os.path.normpath(place))
    if place.name in ("", ".."):
        place = place.resolve()
    if place.is_file():
        place = place.absolute().parent
    return f"{place}-{ending}"
