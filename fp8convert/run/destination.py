"""The output folder: whether it may be used, and the commit that makes it a model.

Everything is written into a hidden folder inside it, and moves up only when all of it is whole.
Until then no loader finds a model there, and an output that is being replaced stays as it was.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path

from fp8convert.checkpoint.documents import CONFIG, MANIFEST, Document, render_document
from fp8convert.checkpoint.files import Files
from fp8convert.checkpoint.side_files import is_weights
from fp8convert.checkpoint.writer import Comparer, Sink, Writer, sync_folder
from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.messages import some
from fp8convert.planning.plan import OutputFile, Plan
from fp8convert.run.record import build_record, differences, files_written, read_record
from fp8convert.sizes import format_size

STAGING = ".fp8convert-unfinished"
RECORD = ".record.json"  # in STAGING; no output is hidden
_HARMLESS = (STAGING, "lost+found", ".DS_Store")


@contextmanager
def claim(path: Path, plan: Plan, files: Files, *, overwrite: bool) -> Iterator["Destination"]:
    """Hold the folder for this run. It is committed if the body succeeds, and tidied if not."""
    with explained(f"write to {path}"), ExitStack() as stack:
        _refuse_overlap(path, files)
        if os.path.lexists(path) and not path.is_dir():
            raise Fp8ConvertError(f"{path} exists and is not a folder. Give a new or empty folder.")
        missing = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(_locked(path))
        stack.callback(_remove_if_empty, missing)
        destination = Destination(path, plan, files, overwrite)
        try:
            destination.begin()
            yield destination
        except BaseException:
            destination.discard()
            raise
        destination.commit()
        for folder in missing:
            sync_folder(folder.parent)


class Destination:
    def __init__(self, path: Path, plan: Plan, files: Files, overwrite: bool) -> None:
        """Looks at the folder, and refuses it or changes nothing."""
        self._path, self._staging, self._plan = path, path / STAGING, plan
        manifest, record = read_record(path / MANIFEST), read_record(self._staging / RECORD)
        self._finished = bool(manifest) and ((path / CONFIG).exists() or not record)
        # A finished output is compared, never trusted: a model retrained in place looks the same.
        self.comparing = self._finished and not overwrite
        self._earlier = self._earlier_files(
            files_written(manifest) | files_written(record), overwrite
        )
        self._record = build_record(plan, files)
        earlier_run = manifest if self._finished else record
        if earlier_run and not overwrite and (found := differences(earlier_run, self._record)):
            raise self._taken(some(found))

    def _earlier_files(self, written: set[str], overwrite: bool) -> list[str]:
        """What a conversion wrote here. Only names that were found are ever removed."""
        outputs = {file.name for file in self._plan.files}
        # --overwrite works around a user's own files, unless they would mix with the model.
        tolerant = overwrite and bool(written)
        in_the_way = (
            name
            for name in _contents(self._path)
            if name not in written
            and (not tolerant or is_weights(name) or any(_collide(name, o) for o in outputs))
        )
        if others := sorted(islice(in_the_way, 100)):
            hint = "add --overwrite to convert around them, " if written and not overwrite else ""
            raise Fp8ConvertError(
                f"{self._path} holds files that no conversion wrote, such as {others[0]}. "
                f"Move them away, {hint}or give a new or empty folder."
            )
        return [name for name in _contents(self._path) if name in written]

    def _taken(self, difference: str) -> Fp8ConvertError:
        kind = "a finished" if self._finished else "an unfinished"
        return Fp8ConvertError(
            f"{self._path} holds {kind} conversion that is not this one: {difference}. "
            "Add --overwrite to replace it, or give another folder."
        )

    def begin(self) -> None:
        if self.comparing:
            return
        if not self._finished:
            self._remove(self._earlier)
        self.discard()
        needed, free = self._plan.output_bytes, shutil.disk_usage(self._path).free
        if needed > free:
            beside = ", beside the one that it replaces" if self._finished else ""
            raise Fp8ConvertError(
                f"The output needs {format_size(needed)}{beside}, and {self._path} has "
                f"{format_size(free)} free. Free some space, or choose another disk."
            )
        self._write_record(self._record)

    def _write_record(self, record: Document) -> None:
        text = render_document(record)
        with closing(Writer(self._staging / RECORD, len(text))) as writer:
            writer.write(memoryview(text), 0)
            writer.finish()

    def open(self, file: OutputFile) -> Sink:
        if self.comparing:
            differs = self._taken(
                f"{file.name} is missing or differs from what the source gives now"
            )
            return Comparer(self._path / file.name, file.size, differs)
        return Writer(self._staging / file.name, file.size)

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def commit(self) -> None:
        """The old config goes first and the new one comes last. Each step is durable in turn."""
        if not self.comparing:
            names = [file.name for file in self._plan.files]
            # Only from here on can a file with one of these names be ours.
            self._write_record({**self._record, "files": sorted({*names, *self._earlier})})
            sync_folder(self._staging)
            self._remove([CONFIG])
            sync_folder(self._path)
            self._remove(self._earlier)
            self._move_up(names[:-1])
            self._move_up(names[-1:])
        self.discard()

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)
            _remove_if_empty(self._path / folder for folder in Path(name).parents[:-1])

    def _move_up(self, names: list[str]) -> None:
        for name in names:
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(self._path / name)
        for folder in {folder for name in names for folder in Path(name).parents}:
            sync_folder(self._path / folder)


def _refuse_overlap(path: Path, files: Files) -> None:
    if files.path is None:
        return
    # A single file may be a link into a cache: its own place counts, as does its target's.
    sources = {files.path.resolve(), files.path.parent.resolve() / files.path.name}
    target = Path(os.path.realpath(path))
    for source in sources:
        if target.is_relative_to(source) or source.is_relative_to(target):
            relation = "is inside" if source in target.parents else "holds"
            raise Fp8ConvertError(
                f"{path} {'is' if source == target else relation} the source, which is never "
                "written to. Give a new folder outside it."
            )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, so a killed run never blocks the next."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fp8ConvertError(
                f"Another conversion is writing to {folder}. Wait for it, or give another folder."
            ) from None
        except OSError:
            pass  # some shared file systems have no locks
        yield
    finally:
        os.close(fd)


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


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
