"""Write reports, but never over an input, a user's file or another report."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fp8convert.arguments import PathLike, expand, output_path
from fp8convert.compare.reports import RENDERERS
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.storage.documents import CARD
from fp8convert.storage.local import LocalFiles
from fp8convert.storage.writer import check_replaceable, replace_file

Reports = Mapping[str, PathLike | None]  # where to write each kind
IsEarlier = Callable[[str, Path], bool]  # whether an earlier run wrote this file, as this kind
# Streams that the shell opened. One may lead to a file that already has other output.
_STREAM = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/\d+")
_STARTS = {"junit": b"<?xml", "html": b"<!doctype html", "markdown": b"## "}
_HEAD_BYTES = 4096
_PROSE = ("", ".md", ".markdown", ".txt", ".log")  # GitHub's job summary has no suffix
_NEVER_LOADED = (".html", ".htm", ".xml", ".md", ".markdown")


def is_report(kind: str, path: Path, title: str = "fp8convert diff") -> bool:
    head = _head(path)
    return head.startswith(_STARTS[kind]) and title.encode() in head


def check_writable(
    reports: Reports, inputs: Iterable[object] = (), is_earlier: IsEarlier = is_report
) -> None:
    """Fail now, not after hours of work, if a report cannot or must not be written."""
    asked, taken = _asked(reports), dict[object, str]()
    paths = (expand(place) for place in inputs if isinstance(place, str | os.PathLike) and place)
    local = list(filter(os.path.exists, paths))
    for kind, path in asked:
        with explained(f"write {path}"):
            if _is_stream(path):
                continue
            real = Path(os.path.realpath(path))
            other = taken.setdefault(_inode(real) if real.exists() else real, kind)
            twice = f"is also the {_noun(other)}" if other != kind else None
            harm = twice or _harm(kind, path, local, is_earlier)
        if harm:
            raise Fp8ConvertError(f"{path} {harm}. Choose another path for --{kind}.")
    for _, path in asked:
        with explained(f"write {path}"):
            if _is_stream(path):  # opening and closing a pipe would end its reader
                continue
            existed = path.exists()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
            if not existed:
                path.resolve().unlink()


def write_reports(
    result: Any, reports: Reports, renderers: Mapping[str, Callable[[Any], str]] = RENDERERS
) -> None:
    for kind, path in _asked(reports):
        mode = "a" if kind == "markdown" else "w"  # a job's summary is one file for all its steps
        with explained(f"write {path}"), path.open(mode, encoding="utf-8") as file:
            file.write(renderers[kind](result))


def check_whole(reports: Reports, inputs: Iterable[object], is_earlier: IsEarlier) -> None:
    """Check the paths that `write_whole` will get."""
    check_writable(reports, inputs, is_earlier)
    for _, path in _asked(reports):
        if not _is_stream(path):
            check_replaceable(path.resolve())


def write_whole(place: PathLike, data: bytes) -> None:
    """Write to a stream, or replace a file in one step."""
    path = output_path(place)
    with explained(f"write {path}"):
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.write(data)
        else:
            replace_file(path.resolve(), data)


def _noun(kind: str) -> str:
    return f"{kind} report" if kind in _STARTS else f"--{kind} file"


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _asked(reports: Reports) -> list[tuple[str, Path]]:
    return [(kind, output_path(path)) for kind, path in reports.items() if path is not None]


def _is_stream(path: Path) -> bool:
    return bool(_STREAM.fullmatch(str(path))) or path.is_fifo() or path.is_char_device()


def _harm(kind: str, path: Path, inputs: Sequence[Path], is_earlier: IsEarlier) -> str | None:
    """Say what writing the report there would damage, if anything."""
    real = Path(os.path.realpath(path))
    if not real.is_file():
        if real.exists() or (real.suffix.lower() in _NEVER_LOADED and real.name != CARD):
            return None
        holders = (place for place in inputs if real.parent == place.resolve())
        return next((f"would become a file of the input {place}" for place in holders), None)
    if is_earlier(kind, real):
        return None
    for place in inputs:
        if _inode(real) in map(_inode, _files_of(place)):
            return f"belongs to the input {place}, which is never written to"
    if not (head := _head(real)):
        return None
    if kind not in _STARTS:
        return "exists and has contents that the new file would lack, so it is not replaced"
    if kind != "markdown":
        return f"exists and is not an earlier {kind} report, so it is not replaced"
    if b"\0" in head or not all(file.suffix.lower() in _PROSE for file in (path, real)):
        return "exists and is not a Markdown or text file, so nothing is added to it"
    return None


def _files_of(place: Path) -> Iterable[Path]:
    if not place.is_dir() and place.suffix != ".safetensors":
        return [place]
    files = LocalFiles(place)
    return filter(Path.exists, (Path(files.label(name)) for name in files.sizes))


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
