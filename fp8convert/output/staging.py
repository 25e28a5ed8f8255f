"""A run's files in the hidden folder, their receipts, and the renames that move them up.

`Staging` and `ExistingFiles` are plain values, so they can be sent to another machine.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.storage.documents import CONFIG, Document, render_document
from fp8convert.storage.files import Sink
from fp8convert.storage.writer import Comparer, Writer, sync_folder
from fp8convert.stream.jobs import OutputFile
from fp8convert.stream.stats import Recorder, Totals


@dataclass(frozen=True)
class Staging:
    """Holds a run's files until the commit.

    A receipt beside each file records that it is complete, and which source files it came from.
    """

    folder: Path
    identities: Mapping[str, str]  # of this run's source files

    @staticmethod
    def folder_for(hidden: Path, record: Document) -> Path:
        """Return a run's staging folder, named after its options and source fingerprints."""
        return hidden / hashlib.sha256(render_document({**record, "files": []})).hexdigest()[:16]

    def open(self, file: OutputFile, recorder: Recorder) -> Sink:
        return _ReceiptWriter(self, file, recorder)

    def has(self, file: OutputFile) -> bool:
        """Return whether the file is complete and came from this run's exact source files."""
        try:
            return self.receipt_path(file).read_text(errors="replace").endswith(self.receipt(file))
        except FileNotFoundError:
            return False

    def is_finished(self, file: OutputFile) -> bool:
        """Return whether any run has completed the file, from any source."""
        try:
            return self._state(file) in self.receipt_path(file).read_text(errors="replace")
        except FileNotFoundError:
            return False

    def totals(self, file: OutputFile) -> Totals | None:
        """Return the error totals in the file's receipt, or None if it has none."""
        try:
            return Totals.from_json(self.receipt_path(file).read_text().partition("\n")[0])
        except (FileNotFoundError, TypeError, ValueError):
            return None

    def has_receipt(self, file: OutputFile) -> bool:
        return self.receipt_path(file).exists()

    def receipt_path(self, file: OutputFile) -> Path:
        path = self.folder / file.name
        return path.with_name(f".{path.name}.done")

    def receipt(self, file: OutputFile) -> str:
        text = f"{file.known_digest} {file.size}{self._state(file)}"
        if sources := [self.identities[name] for name in file.sources if self.identities[name]]:
            text += hashlib.sha256(ascii(sources).encode()).hexdigest() + "\n"
        return text

    def _state(self, file: OutputFile) -> str:
        """Return the file's size and times. Any change to a file updates its ctime."""
        status = (self.folder / file.name).stat()
        return f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n"

    def move_up(self, folder: Path, old: Iterable[str], new: Sequence[str]) -> None:
        """Replace the model. Remove the old config first, add the new one last, sync each step."""
        remove_files(folder, [CONFIG])
        sync_folder(folder)
        remove_files(folder, old)
        for names in new[:-1], new[-1:]:
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).replace(folder / name)
            for parent in {parent for name in names for parent in Path(name).parents}:
                sync_folder(folder / parent)

    def take_back(self, files: Iterable[OutputFile], above: Path) -> None:
        """Move back the files that an interrupted commit moved up. The next one compares them."""
        for file in files:
            moved, staged = above / file.name, self.folder / file.name
            if self.has_receipt(file) and not staged.exists() and moved.is_file():
                status, receipt = moved.lstat(), self.receipt_path(file)
                if f" {status.st_size} {status.st_mtime_ns} ".encode() in receipt.read_bytes():
                    moved.replace(staged)
                    receipt.write_text(f"moved{self._state(file)}")

    def remove_unusable(self, files: Sequence[OutputFile]) -> None:
        """Remove these files' leftovers from killed runs, and versions from other sources."""
        names = {file.name for file in files}
        for file in files:
            if self.has_receipt(file) and not self.has(file):
                self.receipt_path(file).unlink(missing_ok=True)
                (self.folder / file.name).unlink(missing_ok=True)
        for path in self.folder.rglob(".*.part"):
            name = path.with_name(path.name[1:].rsplit(".", 2)[0]).relative_to(self.folder)
            if str(name) in names:
                with suppress(OSError):
                    path.unlink()


class _ReceiptWriter(Writer):
    def __init__(self, staging: Staging, file: OutputFile, recorder: Recorder) -> None:
        super().__init__(staging.folder / file.name, file.size, is_shard=file.is_shard)
        self._staging, self._file, self._recorder = staging, file, recorder

    def finish(self) -> None:
        super().finish()
        # No sync is needed: if a receipt is lost or truncated, its file is just written again.
        with explained(self._action):
            text = f"{json.dumps(self._recorder.totals)}\n{self._staging.receipt(self._file)}"
            self._staging.receipt_path(self._file).write_bytes(text.encode())


@dataclass(frozen=True)
class ExistingFiles:
    """Compares the run's bytes with the files of an earlier output or of other ranks."""

    folder: Path
    differs: Callable[[str], str]  # makes the error message from a file's name

    def open(self, file: OutputFile, recorder: Recorder) -> Sink:
        error = Fp8ConvertError(self.differs(file.name))
        return Comparer(self.folder / file.name, file.size, error)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)
        remove_if_empty(folder / parent for parent in Path(name).parents[:-1])


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
