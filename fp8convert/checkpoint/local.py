"""A folder, a Hub cache snapshot or a single file on this machine."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from threading import Event

from fp8convert.checkpoint.documents import CONFIG
from fp8convert.checkpoint.files import Files, Origin
from fp8convert.checkpoint.reader import FileReader, Reader, Span, changed, stamp_of
from fp8convert.checkpoint.side_files import MAX_FOLDERS_DEEP, is_clutter
from fp8convert.errors import Fp8ConvertError, explained


class LocalFiles(Files):
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            self._root, depth = path, MAX_FOLDERS_DEEP
            self.origin = _snapshot_origin(path.resolve()) or Origin(path.resolve().name)
        elif path.is_file():
            self._root, depth = path.parent, 0
            self.origin = Origin(path.name)
            self.only_shard = path.name
        else:
            raise Fp8ConvertError(f"{path} is neither a folder nor a file. Give one of those.")
        with explained(f"read {path}"):
            found = {path.name: path.stat()} if self.only_shard else {}
            # Without a config, a file's neighbours are not a model's files.
            if not self.only_shard or (self._root / CONFIG).exists():
                found.update(_walk(self._root, "", depth))
        self._absolute = self._root.absolute()  # for a process in another folder
        self.sizes = {name: status.st_size for name, status in found.items()}
        self._stamps = {name: stamp_of(status) for name, status in found.items()}

    def label(self, name: str = "") -> str:
        return str(self._root / name if name else self.path)

    def stamp(self, name: str) -> str:
        return self._stamps[name]

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        for name in names:
            self.open(name).close()

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        return FileReader(self._absolute / name)

    def check_unchanged(self, names: Collection[str]) -> None:
        for name in names:
            with explained(f"read {self._root / name}"):
                if stamp_of((self._absolute / name).stat()) != self._stamps[name]:
                    raise changed(self._root / name)


def _walk(folder: Path, prefix: str, depth: int) -> Iterator[tuple[str, os.stat_result]]:
    """Links are followed, but for one to a folder that it lies in."""
    with explained(f"read {folder}"), os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if entry.is_file():
                yield prefix + entry.name, entry.stat()
            elif entry.is_dir():
                above = (folder, *folder.parents[: prefix.count("/")])
                if depth and not any(
                    one.resolve().is_relative_to(Path(entry).resolve()) for one in above
                ):
                    yield from _walk(Path(entry), f"{prefix}{entry.name}/", depth - 1)
            elif not Path(entry).exists():
                # Listed, so that it is an error only if the conversion needs it.
                yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _snapshot_origin(folder: Path) -> Origin | None:
    """The model behind `.../models--ORG--NAME/snapshots/COMMIT`."""
    kind, *repo = folder.parent.parent.name.split("--")
    if folder.parent.name == "snapshots" and kind == "models" and repo:
        return Origin("/".join(repo), revision=folder.name)
    return None
