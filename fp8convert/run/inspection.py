"""What an output folder holds already, and whether a run may use it. Nothing here changes it."""

import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from fp8convert.checkpoint.documents import CONFIG, MANIFEST, Document
from fp8convert.checkpoint.side_files import is_weights
from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import some
from fp8convert.run.locks import TURN
from fp8convert.run.record import differences, files_written, read_record

STAGING = ".fp8convert-unfinished"
RECORD = ".record.json"  # in STAGING; no output is hidden
_HARMLESS = (STAGING, TURN, "lost+found", ".DS_Store")


class Earlier:
    """The conversion in a folder, finished or not, if there is one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.manifest = read_record(path / MANIFEST)
        self.record = read_record(path / STAGING / RECORD)
        self.finished = bool(self.manifest) and ((path / CONFIG).exists() or not self.record)
        self._written = files_written(self.manifest) | files_written(self.record)

    def files(self) -> list[str]:
        """What a conversion wrote here. Only names that were found are ever removed."""
        return [name for name in _contents(self._path) if name in self._written]

    def refuse_other_files(self, outputs: Collection[str], overwrite: bool) -> None:
        """--overwrite works around a user's own files, unless they would mix with the model."""
        others = (name for name in _contents(self._path) if name not in self._written)
        if overwrite and self._written:
            others = (n for n in others if is_weights(n) or any(_collide(n, o) for o in outputs))
        if first := min(islice(others, 100), default=None):
            hint = (
                "add --overwrite to convert around them, "
                if self._written and not overwrite
                else ""
            )
            raise Fp8ConvertError(
                f"{self._path} holds files that no conversion wrote, such as {first}. "
                f"Move them away, {hint}or give a new or empty folder."
            )

    def refuse_other_run(self, ours: Document) -> None:
        theirs = self.manifest if self.finished else self.record
        if theirs and (found := differences(theirs, ours)):
            name, commit = map(theirs["source"].get, ("name", "revision"))
            text = self.refusal(some(found))
            if commit and not self.finished and commit != ours["source"]["revision"]:
                text += f" To go on with it, read {name}@{commit}."
            raise Fp8ConvertError(text)

    def refusal(self, difference: str) -> str:
        kind = "a finished" if self.finished else "an unfinished"
        return (
            f"{self._path} holds {kind} conversion that is not this one: {difference}. "
            "Add --overwrite to replace it, or give another folder."
        )


def is_unfinished(path: Path | None) -> bool:
    return path is not None and (path / STAGING).is_dir() and not (path / CONFIG).exists()


def refuse_overlap(path: Path, read: Path) -> None:
    # A single file may be a link into a cache: its own place counts, as does its target's.
    sources = {read.resolve(), read.parent.resolve() / read.name}
    target = Path(os.path.realpath(path))
    for source in sources:
        if target.is_relative_to(source) or source.is_relative_to(target):
            relation = "is inside" if source in target.parents else "holds"
            raise Fp8ConvertError(
                f"{path} {'is' if source == target else relation} the source, which is never "
                "written to. Give a new folder outside it."
            )


def _contents(folder: Path, prefix: str = "") -> Iterator[str]:
    """Every file and link below a folder. No link is followed."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _HARMLESS:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _contents(Path(entry), f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _collide(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")
