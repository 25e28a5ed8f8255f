"""Write a plan's files to the output folder, and commit them.

Everything is written into a hidden folder inside it, and moves up only when all of it is complete.
Until then no loader finds a model there, and an output that is being replaced stays as it was.
`_FolderWriter.run` has the steps: lock the folder, inspect, begin, write, commit.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path

from fp8convert.arguments import PathLike, output_path
from fp8convert.errors import BadSource, Fp8ConvertError, explained, shortages_explained
from fp8convert.messages import Progress, some
from fp8convert.output.cluster import Cluster, open_cluster
from fp8convert.output.existing import (
    RECORD,
    ROUNDED,
    ExistingOutput,
    build_record,
    differences,
    digest_of,
    read_record,
)
from fp8convert.output.guards import check_place, check_room, claimed, commit_lock
from fp8convert.output.ranks import Rank, RankMark, parse_rank
from fp8convert.output.staging import ExistingFiles, Staging, remove_files
from fp8convert.planning.layout import Plan, gets_digest, render_manifest
from fp8convert.quant.devices import NO_CPU_KERNEL, ONLY_DEVICE, Device, parse_device
from fp8convert.storage.documents import CARD, MANIFEST, STAGING, render_document
from fp8convert.storage.files import Files
from fp8convert.storage.side_files import affects_loading, files_listed, is_weights
from fp8convert.storage.sources import JoinedFiles
from fp8convert.storage.writer import replace_file, sync_folder
from fp8convert.stream.buffers import Limits, parse_limits
from fp8convert.stream.executor import Machine, Requirements, open_machine
from fp8convert.stream.jobs import OutputFile, sources_of
from fp8convert.stream.stats import AddedError, Totals

Workers = Machine | Cluster


@dataclass(frozen=True)
class RunOptions:
    """The options that do not affect the output's bytes."""

    folder: Path
    device: Device
    limits: Limits
    overwrite: bool
    rank: Rank
    ray: str | None
    dry_run: bool = False

    @classmethod
    def parse(
        cls,
        dst: PathLike,
        device: str,
        threads: int | None,
        max_memory: int | str | None,
        overwrite: bool,
        rank: int | str | None = None,
        world_size: int | None = None,
        ray: str | None = None,
    ) -> "RunOptions":
        if not os.fspath(dst):
            raise Fp8ConvertError("The destination is an empty string. Give a new or empty folder.")
        this_rank = parse_rank(None if ray and rank == "auto" else rank, world_size, os.environ)
        if ray and this_rank.count > 1:
            raise Fp8ConvertError("--ray spreads the work itself. Drop --rank and --world-size.")
        asked = replace(parse_device(device), local_rank=this_rank.local)
        limits = parse_limits(threads, max_memory)
        return cls(output_path(dst), asked, limits, overwrite, this_rank, ray)


@dataclass(frozen=True)
class Outcome:
    workers: Workers
    written: bool
    complete: bool = False
    committed: bool = False  # by this process
    resumed_bytes: int = 0
    error: AddedError | None = None  # None unless this process has every shard's totals
    dead: Sequence[str] = ()


def write_output(
    plan: Plan, files: JoinedFiles, options: RunOptions, progress: Progress
) -> Outcome:
    opened: AbstractContextManager[Workers]
    if options.ray:
        opened = open_cluster(options.ray, files, options.device, options.limits)
    else:
        opened = open_machine(files, Requirements.of(plan.files), options.device, options.limits)
    with shortages_explained(), opened as workers, explained(f"write to {options.folder}"):
        check_place(options.folder, files.places(plan.source_files))
        return _FolderWriter(plan, files, options, workers, progress).run()


class _FolderWriter:
    def __init__(
        self, plan: Plan, files: Files, options: RunOptions, workers: Workers, progress: Progress
    ) -> None:
        self._plan, self._files, self._options = plan, files, options
        self._workers, self._progress = workers, progress
        self._path, self._rank = options.folder, options.rank
        self._hidden, self._record = self._path / STAGING, build_record(plan, files)
        identities = {name: files.identity(name) for name in plan.source_files}
        staged = Staging.folder_for(self._hidden.absolute(), self._record)
        self._staging = Staging(staged, identities)
        self._shared, self._shares = self._rank.count > 1, self._rank.shares(plan.files)
        # The commit does not wait for a rank with no files, so such a rank must change nothing.
        self._idle = not self._shares[self._rank.index]
        # The commit writes these: the manifest needs the files' digests, the card their error.
        self._exempt = {MANIFEST, CARD} if plan.card_with else {MANIFEST}
        self._target: Staging | ExistingFiles = self._staging
        self._comparing = self._committed = False
        self._totals: dict[str, Totals] = {}  # by output file
        self._old_manifest: tuple[int, int] | None = None

    def run(self) -> Outcome:
        path, accepted = self._path, False
        with claimed(path, self._shared) as missing:
            try:
                with commit_lock(path, needed=self._shared):
                    existing = self._inspect()
                    accepted = True
                    self._begin(existing)
                self._announce(existing)
                outcome = self._write_and_commit()
            except BaseException as error:
                if accepted and not self._shared:
                    self._clean_up(drop_shards=isinstance(error, BadSource))
                raise
            for folder in missing:
                sync_folder(folder.parent)
        return outcome

    def _inspect(self) -> ExistingOutput:
        """Check that this run may use the folder, without changing anything in it."""
        overwrite = self._options.overwrite
        existing = ExistingOutput.for_run(self._path, self._plan, self._files, overwrite)
        self._old_manifest = _version_of(self._path / MANIFEST)
        if not overwrite:
            existing.refuse_other_run(self._record)
        elif existing.record and self._shared:
            found = differences(existing.record, self._record)
            if found and self._rank.is_sibling_of(existing.staging_folder(), idle=self._idle):
                raise Fp8ConvertError(
                    f"Other ranks began another conversion in {self._path}: {some(found)}. Give "
                    f"every rank the same source and options, or remove {self._hidden} if an "
                    "earlier job left it."
                )
        # A finished output is compared, never trusted: a model retrained in place looks the same.
        self._comparing = existing.finished and not overwrite
        if self._comparing:
            self._target = ExistingFiles(self._path.absolute(), existing.refusal_of_file)
        return existing

    def _begin(self, existing: ExistingOutput) -> None:
        if self._comparing or self._idle:
            return
        staging, record = self._staging, existing.record
        earlier = existing.staging_folder()  # another release may have named it differently
        is_this_run = record and not differences(record, self._record)
        if is_this_run and earlier.is_dir() and not staging.folder.exists():
            earlier.rename(staging.folder)
        resuming = bool(record) and staging.folder.is_dir()
        if not existing.finished:
            self._save_edits(existing, {})
            if resuming and self._shared:  # the ranks that wrote them may not run again
                staging.take_back(self._plan.files, self._path)
            remove_files(self._path, existing.files())
        if not resuming:
            self._discard(keep=ROUNDED if self._plan.is_calibrated else None)
        staging.remove_unusable(self._shares[self._rank.index])
        if not (resuming and self._shared):  # otherwise another rank has checked the space
            needed = sum(file.size for file in self._pending(self._plan.files))
            check_room(self._path, needed, beside_another=existing.finished)
        if record != self._record or earlier != staging.folder or not resuming:
            self._write_record(files=[])
        staging.folder.mkdir(exist_ok=True)
        if self._shared:
            self._rank.check_in(staging.folder, RankMark.of(self._shares))

    def _announce(self, existing: ExistingOutput) -> None:
        workers, progress = self._workers, self._progress
        progress.add(self._plan.notes)
        if self._comparing:
            outdated = existing.outdated_files(self._plan)
            self._exempt.update([CARD, *outdated])  # the card is the user's to edit
            if outdated:
                progress.warn(
                    f"{self._path} lacks skip-list entries or files that this release writes, in "
                    f"{some(outdated)}, and an engine may need them. Add --overwrite."
                )
        if workers.name == "reference" and self._options.device.kind != "reference":
            progress.warn(NO_CPU_KERNEL)
        if workers.reason != ONLY_DEVICE:  # else the summary says enough
            progress.say(f"device: {workers.name} ({workers.detail}). {workers.reason}")

    def _write_and_commit(self) -> Outcome:
        rank, shares = self._rank, self._shares
        if self._idle:
            return Outcome(self._workers, written=not self._comparing)
        # Comparing leaves no receipts, so rank 0 compares every file and reports the result.
        compares_all = self._comparing and rank.index == 0
        share = self._plan.files if compares_all else shares[rank.index]
        pending = self._pending(share)
        waiting = {file.name for file in pending}
        done = [file for file in share if file.sources and file.name not in waiting]
        if resumed := sum(file.source_bytes for file in done):
            self._progress.note(f"Resuming an earlier run, which finished {len(done)} files.")
        self._write(pending, self._target)
        complete = self._commit()
        if self._comparing:
            complete = compares_all
        elif not complete:
            self._take_over_absent_ranks()
            complete = self._commit()  # the files that were missing may be there by now
        if not complete and rank.count == 1:
            raise Fp8ConvertError(
                f"A finished file in {self._path} was changed before the commit. Run the same "
                "command to write it again."
            )
        total, error = self._total()
        written, committed = not self._comparing, self._committed
        return Outcome(self._workers, written, complete, committed, resumed, error, total.dead)

    def _take_over_absent_ranks(self) -> None:
        rank, shares = self._rank, self._shares
        if rank.inferred and (absent := rank.never_started(self._staging.folder, shares)):
            ranks = some(list(map(str, absent)))
            self._progress.warn(f"Rank {ranks} never started, so this one takes over.")
            files = [file for index in absent for file in shares[index]]
            self._write(self._pending(files), self._target)

    def _pending(self, files: Sequence[OutputFile]) -> list[OutputFile]:
        """Return the files that still have to be written or compared."""
        files = [file for file in files if file.name not in self._exempt]
        return files if self._comparing else [f for f in files if not self._staging.has(f)]

    def _write(self, outputs: Sequence[OutputFile], target: Staging | ExistingFiles) -> None:
        self._files.prepare(sources_of(outputs), progress=self._progress.on_terminal)
        verb = "comparing" if isinstance(target, ExistingFiles) else "converting"
        with self._progress.counting(verb, sum(file.source_bytes for file in outputs)) as advance:
            self._totals |= self._workers.write(outputs, target, advance)

    def _total(self) -> tuple[Totals, AddedError | None]:
        """Merge the shards' error totals in the plan's order, whichever run or rank wrote them."""
        found = [self._totals.get(file.name) for file in self._plan.files if file.is_shard]
        total = reduce(Totals.merge, filter(None, found), Totals())
        return total, None if None in found else total.added_error()

    def _commit(self) -> bool:
        """Move the staged files up. Return False if other ranks have yet to write some."""
        self._files.check_unchanged(self._plan.source_files)
        with commit_lock(self._path, needed=self._shared):
            record = read_record(self._hidden / RECORD)
            is_this_run = record is not None and {**record, "files": []} == self._record
            if self._comparing:
                # Remove a commit's leftovers, or staged work that would give this same output.
                if not record or files_listed(record) or (is_this_run and not self._shared):
                    self._discard()
                return True
            if self._shared and not is_this_run:
                self._check_that_another_rank_committed()
                return True
            others = self._pending(self._plan.files)
            if not (all(map(self._staging.is_finished, others)) and self._agrees_with(others)):
                return False
            for file in self._plan.files:
                if file.name not in self._totals and (totals := self._staging.totals(file)):
                    self._totals[file.name] = totals
            self._replace_model()
            self._committed = True
            self._discard()
        self._warn_of_other_files()
        return True

    def _check_that_another_rank_committed(self) -> None:
        existing = ExistingOutput(self._path)
        replaced = _version_of(self._path / MANIFEST) != self._old_manifest
        manifest = existing.manifest if existing.finished and replaced else None
        if not manifest or differences(manifest, self._record):
            raise Fp8ConvertError(
                f"This rank's work in {self._path} is gone: another conversion has replaced it, "
                "or it was removed. Give every rank the same source and options, and run all again."
            )

    def _agrees_with(self, others: Sequence[OutputFile]) -> bool:
        """Check the files that other ranks wrote from a copy of the source, or a different one.

        Only a full comparison can tell which. Return False if a file was replaced meanwhile.
        """
        staging, mark = self._staging, RankMark.of(self._shares) if self._shared else None
        if mark and (ranks := list(map(str, self._rank.disagreeing(staging.folder, mark)))):
            cause = "has another config or other tensors than this one"
            raise Fp8ConvertError(_mismatch(self._path, cause, f"Rank {some(ranks)}"))
        if documents := [file for file in others if not file.sources]:
            self._write(documents, staging)
        copied = [file for file in others if file.sources]
        before = [_version_of(staging.folder / file.name) for file in copied]
        if copied:
            self._progress.note(
                f"{len(copied)} files may have come from another copy of the source, so this "
                "rank compares them with its own. To avoid that, let all ranks share one source."
            )
            cause = "was converted from other weights than this rank's"
            differs = partial(_mismatch, self._path, cause)
            self._write(copied, ExistingFiles(staging.folder, differs))
        return before == [_version_of(staging.folder / file.name) for file in copied]

    def _replace_model(self) -> None:
        names, staged = [file.name for file in self._plan.files], self._staging.folder
        if self._plan.card_with:
            replace_file(staged / CARD, self._plan.card_with(self._total()[1]))
        small = (file.name for file in self._plan.files if gets_digest(file.name, file.size))
        digests = {name: digest_of(staged / name) for name in small}
        replace_file(staged / MANIFEST, render_manifest(self._plan.manifest, digests))
        existing = ExistingOutput(self._path)  # read again, as hours may have passed
        existing.refuse_files_in_the_way(names)
        self._save_edits(existing, digests)
        old = existing.files()
        # Record the names before the renames, so that a later run knows these files as ours.
        self._write_record(files=sorted({*names, *old}))
        sync_folder(self._hidden)
        self._staging.move_up(self._path, old, names)

    def _save_edits(self, existing: ExistingOutput, coming: Mapping[str, str]) -> None:
        for copy in existing.keep_edits(coming):
            self._progress.warn(
                f"{copy.name} was replaced, and may have had your edits. The old one is kept as "
                f"{copy}: carry over what you need."
            )

    def _warn_of_other_files(self) -> None:
        """Warn of user files that --overwrite kept, as loaders may prefer them to the model's."""
        with suppress(OSError):  # the output is complete, so do not fail now
            written = {file.name for file in self._plan.files}
            there = {path.name for path in self._path.iterdir()} - written
            if names := sorted(filter(affects_loading, there)):
                self._progress.warn(
                    f"{self._path} also has {some(names)}, which loaders read and this conversion "
                    "did not write. Remove what belongs to the earlier model."
                )

    def _write_record(self, files: list[str]) -> None:
        replace_file(self._hidden / RECORD, render_document({**self._record, "files": files}))

    def _clean_up(self, *, drop_shards: bool) -> None:
        """Clean up after an error, but keep finished shards so that a rerun can resume."""
        shards = (file for file in self._plan.files if is_weights(file.name) and file.sources)
        # Look for receipts without opening them: we may have run out of file descriptors.
        has_work = self._plan.is_calibrated or any(map(self._staging.has_receipt, shards))
        if self._comparing or (has_work and not drop_shards):
            return
        # During a commit, only the record says which files in the output folder are ours.
        if not files_listed(read_record(self._hidden / RECORD)):
            self._discard()

    def _discard(self, keep: str | None = None) -> None:
        """Remove the hidden folder, or else all but one of the folders in it."""
        for folder in self._hidden.glob("*/") if keep else [self._hidden]:
            if folder.name != keep:
                shutil.rmtree(folder, ignore_errors=True)


def _mismatch(path: Path, cause: str, subject: str) -> str:
    advice = "Give every rank the same source, and run all again."
    return f"{subject} {cause}, so {path} was not finished. {advice}"


def _version_of(path: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is replaced."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns
