"""The output folder, from the claim on it to the commit that makes it a model.

Everything is written into a hidden folder inside it, and moves up only when all of it is whole.
Until then no loader finds a model there, and an output that is being replaced stays as it was.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from fp8convert.checkpoint.documents import CARD, CONFIG, MANIFEST, Document, render_document
from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.checkpoint.side_files import is_weights
from fp8convert.checkpoint.writer import Writer, sync_folder
from fp8convert.errors import BadSource, Fp8ConvertError, explained
from fp8convert.planning.jobs import OutputFile
from fp8convert.planning.plan import Plan
from fp8convert.run.inspection import RECORD, STAGING, Earlier, refuse_overlap
from fp8convert.run.locks import my_turn, occupied
from fp8convert.run.ranks import Rank
from fp8convert.run.record import (
    added_since,
    build_record,
    files_written,
    read_record,
)
from fp8convert.run.targets import Finished, Staging, Target
from fp8convert.sizes import format_size


@contextmanager
def claim(
    path: Path, plan: Plan, files: JoinedFiles, *, overwrite: bool, shared: bool, idle: bool
) -> Iterator["Destination"]:
    """Hold the folder for this run, alone or `shared` with other ranks.

    An `idle` rank has no file to write. The commit does not wait for it, so it begins nothing.
    """
    with explained(f"write to {path}"), ExitStack() as stack:
        for source in files.members:
            if source.path:
                refuse_overlap(path, source.path)
        if os.path.lexists(path) and not path.is_dir():
            raise Fp8ConvertError(f"{path} exists and is not a folder. Give a new or empty folder.")
        missing = list(takewhile(lambda folder: not folder.exists(), (path, *path.parents)))
        path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(occupied(path, shared))
        stack.callback(_remove_if_empty, [] if shared else missing)
        destination = None
        try:
            with my_turn(path, needed=shared):
                destination = Destination(path, plan, files, overwrite, shared)
                if not idle:
                    destination.begin()
            yield destination
        except BaseException as error:
            if destination and not shared:
                destination.give_up(for_good=isinstance(error, BadSource))
            raise
        for folder in missing:
            sync_folder(folder.parent)


class Destination:
    def __init__(
        self, path: Path, plan: Plan, files: JoinedFiles, overwrite: bool, shared: bool
    ) -> None:
        """Looks at the folder, and refuses it or changes nothing."""
        self._path, self._plan, self._files, self._shared = path, plan, files, shared
        self._hidden, self._record = path / STAGING, build_record(plan, files)
        self._staging = Staging.of(self._hidden.absolute(), self._record)
        earlier = Earlier(path)
        earlier.refuse_other_files({file.name for file in plan.files}, overwrite)
        if not overwrite:
            earlier.refuse_other_run(self._record)
        self._earlier, self._finished = earlier.files(), earlier.finished
        self._resuming = bool(earlier.record) and self._staging.folder.is_dir()
        self.committed = False

        # A finished output is compared, never trusted: a model retrained in place looks the same.
        self.comparing = earlier.finished and not overwrite
        self.target: Target = self._staging
        # The manifest was compared above, and the card is the user's to edit.
        self._exempt = {MANIFEST, CARD}
        self.outdated: list[str] = []
        if self.comparing and earlier.manifest:
            text = earlier.refusal("\0 is missing or differs from what the source gives now")
            self.target = Finished(path.absolute(), text)
            self.outdated = added_since(path, earlier.manifest, plan)
            self._exempt.update(self.outdated)

    def begin(self) -> None:
        if self.comparing:
            return
        if not self._finished:
            self._remove(self._earlier)
        if not self._resuming:
            self._discard()
        elif self._shared:
            return  # another rank has looked at the disk
        self._staging.remove_partial(self._plan.files)
        needed = sum(file.size for file in self.pending(self._plan.files))
        if needed > (free := shutil.disk_usage(self._path).free):
            beside = ", beside the one that it replaces" if self._finished else ""
            raise Fp8ConvertError(
                f"The output needs {format_size(needed)}{beside}, and {self._path} has "
                f"{format_size(free)} free. Free some space, or choose another disk."
            )
        self._write_record(self._record)
        self._staging.folder.mkdir(exist_ok=True)

    def join(self, rank: Rank, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Take on a rank's files. Returns those that are pending."""
        if self._shared and not self.comparing:
            rank.check_in(self._staging.folder)
            self._staging.remove_partial(files)
        return self.pending(files)

    def pending(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Those that are still to be written, or compared."""
        if self.comparing:
            return [file for file in files if file.name not in self._exempt]
        return [file for file in files if not self._staging.has(file)]

    def _write_record(self, record: Document) -> None:
        text = render_document(record)
        with closing(Writer(self._hidden / RECORD, len(text))) as writer:
            writer.write(memoryview(text), 0)
            writer.finish()

    def give_up(self, *, for_good: bool) -> None:
        """Finished shards stay, for the same command to go on from."""
        shards = (file for file in self._plan.files if is_weights(file.name) and file.jobs)
        # During a commit, the record alone knows which files above are ours.
        committing = files_written(read_record(self._hidden / RECORD))
        if self.comparing or committing:
            return
        if for_good or not any(map(self._staging.has, shards)):
            self._discard()

    def _discard(self) -> None:
        shutil.rmtree(self._hidden, ignore_errors=True)

    def commit(self) -> bool:
        """False if files are missing, which other ranks have yet to write."""
        self._files.check_unchanged(self._plan.source_files)
        with my_turn(self._path, needed=self._shared):
            if self._shared and not self.comparing and not self._staging.folder.exists():
                manifest = read_record(self._path / MANIFEST)  # another rank has committed?
                return manifest == self._plan.manifest and not self._hidden.exists()
            if not self.comparing:
                if self.pending(self._plan.files):
                    return False
                self._replace_model()
                self.committed = True
            self._discard()
        return True

    def _replace_model(self) -> None:
        """The old config goes first and the new one comes last. Each step is durable in turn."""
        names = [file.name for file in self._plan.files]
        # Only from here on can a file with one of these names be ours.
        self._write_record({**self._record, "files": sorted({*names, *self._earlier})})
        sync_folder(self._hidden)
        self._remove([CONFIG])
        sync_folder(self._path)
        self._remove(self._earlier)
        self._move_up(names[:-1])
        self._move_up(names[-1:])

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._path / name).unlink(missing_ok=True)
            _remove_if_empty(self._path / folder for folder in Path(name).parents[:-1])

    def _move_up(self, names: list[str]) -> None:
        for name in names:
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._staging.folder / name).replace(self._path / name)
        for folder in {folder for name in names for folder in Path(name).parents}:
            sync_folder(self._path / folder)


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
