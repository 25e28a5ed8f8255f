"""Where a run's files go. Both kinds are plain values, which can be sent to another machine."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fp8convert.checkpoint.documents import Document, render_document
from fp8convert.checkpoint.index import SHARD
from fp8convert.checkpoint.writer import Comparer, Sink, Writer
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.planning.jobs import OutputFile


@dataclass(frozen=True)
class Staging:
    """The files of one run until its commit. A receipt beside each says that it is whole."""

    folder: Path

    @classmethod
    def of(cls, hidden: Path, record: Document) -> "Staging":
        """Named after the options and the source, so that another run's files never get in."""
        return cls(hidden / hashlib.sha256(render_document(record)).hexdigest()[:16])

    def open(self, file: OutputFile) -> Sink:
        return _Receipted(self, file)

    def has(self, file: OutputFile) -> bool:
        try:
            return self.receipt_path(file).read_bytes() == self.receipt(file)
        except OSError:
            return False

    def receipt_path(self, file: OutputFile) -> Path:
        path = self.folder / file.name
        return path.with_name(f".{path.name}.done")

    def receipt(self, file: OutputFile) -> bytes:
        """No program can change a file and leave its ctime as it was."""
        status, planned = (self.folder / file.name).stat(), hashlib.sha256()
        for _, data in file.known:
            planned.update(data)
        times = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        return f"{planned.hexdigest()} {file.size} {status.st_size} {times}\n".encode()

    def remove_partial(self, files: Iterable[OutputFile]) -> None:
        """What killed runs left of these files."""
        names = {file.name for file in files}
        for path in self.folder.rglob(".*.part"):
            name = path.with_name(path.name[1:].rsplit(".", 2)[0]).relative_to(self.folder)
            if str(name) in names:
                with suppress(OSError):
                    path.unlink()


class _Receipted(Writer):
    def __init__(self, staging: Staging, file: OutputFile) -> None:
        super().__init__(
            staging.folder / file.name, file.size, is_shard=bool(SHARD.fullmatch(file.name))
        )
        self._staging, self._file = staging, file

    def finish(self) -> None:
        super().finish()
        # It needs no sync: a receipt that is lost or cut short only costs its file.
        with explained(self._action):
            self._staging.receipt_path(self._file).write_bytes(self._staging.receipt(self._file))


@dataclass(frozen=True)
class Finished:
    """An earlier output, with which the run's bytes are compared."""

    folder: Path
    differs: str  # the error's text, with a NUL for the file's name

    def open(self, file: OutputFile) -> Sink:
        error = Fp8ConvertError(self.differs.replace("\0", file.name))
        return Comparer(self.folder / file.name, file.size, error)


Target = Staging | Finished
