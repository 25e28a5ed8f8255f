"""Inspect an output folder: its manifest or in-progress record, and the user's edits.

The record is a manifest with `source_files` in place of `digests`, so one reader serves both. In
both, `files` lists what a conversion may have put in the output folder, and so may remove.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import some
from fp8convert.model.mending import without_mtp
from fp8convert.output.guards import LOCK_FILE, refuse_links
from fp8convert.output.staging import Staging
from fp8convert.planning.layout import Plan, gets_digest
from fp8convert.planning.record import CALIBRATION, INPUT_SCALES, RESULTS
from fp8convert.planning.templates import RECIPES_KEY
from fp8convert.storage import migrations
from fp8convert.storage.documents import CONFIG, MANIFEST, STAGING, Document, parse_document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import LEAVE_OUT, SHARD
from fp8convert.storage.side_files import files_listed, is_weights
from fp8convert.storage.writer import replace_file, sync_folder

RECORD = ".record.json"  # in STAGING; hidden, so that it cannot clash with an output file
ROUNDED = "rounded"  # in STAGING: the weights that a calibration has finished
EDITED = ".fp8convert-edited"  # hidden, so that no loader, upload or conversion picks it up
_HARMLESS = (STAGING, LOCK_FILE, EDITED, "lost+found", ".DS_Store")


def build_record(plan: Plan, files: Files) -> Document:
    """Return a run's record. It is equal for copies of a source; only receipts are exact."""
    fingerprints = {name: files.fingerprint(name) for name in plan.source_files}
    return {**plan.manifest, "files": [], "source_files": fingerprints}


def read_record(path: Path) -> Document | None:
    """Read a record or a manifest. Return None if the file is missing or is neither."""
    match record := migrations.migrated(_read_stored(path), str(path)):
        case {"format_version": int(), "source": dict(), "choices": dict(), "files": list()}:
            return record
    return None


def _read_stored(path: Path) -> Document:
    with suppress(Fp8ConvertError):
        return parse_document(path.read_bytes(), str(path)) if path.is_file() else {}
    return {}


def unfinished_choices(folder: Path) -> Document | None:
    """Return the recorded choices of the conversion that was begun in the folder, if any."""
    with suppress(OSError):  # the commit reports it
        existing = ExistingOutput(folder)
        if existing.record and not existing.finished:
            return dict(existing.record["choices"])
    return None


def _shown(part: Document, key: str) -> str:
    value = part.get(key, "not given")
    if key == "rules" and key in part:
        return f"a file with the digest {hashlib.sha256(repr(value).encode()).hexdigest()[:8]}"
    is_origin = key in ("like", "lora") and isinstance(value, dict)
    return "@".join(map(str, filter(None, value.values()))) if is_origin else str(value)


def differences(earlier: Document, now: Document) -> list[str]:
    """Describe how this run's source and choices differ from an earlier run's."""
    found = [
        f"{label}{key.replace('_', '-')} was {_shown(earlier[part], key)}, and is now "
        f"{_shown(now[part], key)}"
        for part, label in (("choices", "--"), ("source", "the source's "))
        for key in now[part] | earlier[part]
        if key not in (*RESULTS, LEAVE_OUT) and earlier[part].get(key) != now[part].get(key)
    ]
    if found:
        return found
    if earlier["choices"].get(RECIPES_KEY) != now["choices"].get(RECIPES_KEY):
        return ["some of its weights have another recipe"]
    if earlier["choices"].get(INPUT_SCALES) != now["choices"].get(INPUT_SCALES):
        return ["its input scales were calibrated on other weights, or on another kind of device"]
    if earlier["choices"].get(CALIBRATION) != now["choices"].get(CALIBRATION):
        return ["it was calibrated on other weights, on another machine or with other threads"]
    before, after = earlier.get("source_files"), now["source_files"]
    if not isinstance(before, dict):  # a manifest has none
        return []
    names = sorted(before.keys() | after.keys())
    return [f"{name} has changed" for name in names if before.get(name) != after.get(name)]


def _without_results(record: Document) -> Document:
    results = *RESULTS, "kv_scales"
    return record | {"choices": {k: v for k, v in record["choices"].items() if k not in results}}


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 18):
            digest.update(piece)
    return digest.hexdigest()


class ExistingOutput:
    """The conversion that a folder already holds, finished or not, if any."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.manifest = read_record(path / MANIFEST)
        self.record = read_record(path / STAGING / RECORD)
        self.finished = bool(self.manifest) and ((path / CONFIG).exists() or not self.record)
        self._written = files_listed(self.manifest) | files_listed(self.record)

    @classmethod
    def for_run(cls, path: Path, plan: Plan, files: Files, overwrite: bool) -> "ExistingOutput":
        """Inspect the folder for a run of this plan, and refuse files that are in its way."""
        refuse_links(path / STAGING, path / EDITED)
        existing = cls(path)
        existing._refuse_other_files({file.name for file in plan.files}, overwrite)
        if existing.record:
            fingerprints = build_record(plan, files)["source_files"]
            existing.record = migrations.with_fingerprints(existing.record, files, fingerprints)
        return existing

    def staging_folder(self) -> Path:
        """Return the unfinished run's staging folder. It is named after the record as stored."""
        hidden = self._path.absolute() / STAGING
        return Staging.folder_for(hidden, _read_stored(hidden / RECORD))

    def outdated_files(self, plan: Plan) -> list[str]:
        """Return the plan's files that an earlier release left out or wrote in another form."""
        assert self.manifest
        side_files = [file.name for file in plan.files if not file.is_shard]
        outdated = migrations.files_left_behind(self.manifest, side_files)
        if (path := self._path / CONFIG).is_file():
            stored = parse_document(path.read_bytes(), str(path))
            if migrations.is_earlier_config(stored, plan.config, without_mtp):
                outdated.append(CONFIG)
        return outdated

    def files(self) -> list[str]:
        """Return the files here that a conversion wrote. Only these are ever removed."""
        return [name for name in _contents(self._path) if name in self._written]

    def keep_edits(self, coming: Mapping[str, str]) -> list[Path]:
        """Copy edited files aside unless `coming` has their digest, and return the copies.

        Each copy's folder is named after its contents, so no copy ever replaces another edit.
        """
        folder, copies = self._path, []
        for name in self._edited():
            if (digest := digest_of(folder / name)) != coming.get(name):
                copy = folder / EDITED / digest[:8] / name
                # An earlier copy may itself have been edited since.
                while copy.exists() and digest_of(copy) != digest:
                    copy = copy.with_name(f"{copy.name}~")
                replace_file(copy, (folder / name).read_bytes())
                for parent in copy.relative_to(folder).parents:
                    sync_folder(folder / parent)
                copies.append(copy)
        return copies

    def _edited(self) -> list[str]:
        """Return the conversion's small files that the user may have changed."""
        folder, names = self._path, self.files()
        stats = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
        small = [name for name in stats if gets_digest(name, stats[name].st_size)]
        if not small:
            return []
        if not self.manifest or (not self.finished and files_listed(self.record)):
            # A commit was interrupted. It wrote its record after its files and any saved edits.
            began = (folder / STAGING / RECORD).stat().st_mtime_ns
            return [name for name in small if stats[name].st_mtime_ns > began]
        if isinstance(digests := self.manifest.get("digests"), dict):
            return [name for name in small if digest_of(folder / name) != digests.get(name)]
        uneditable = [name for name in names if name == MANIFEST or SHARD.fullmatch(name)]
        return migrations.edited_by_times(folder, small, uneditable)

    def _refuse_other_files(self, outputs: Collection[str], overwrite: bool) -> None:
        """Refuse the user's own files, or with --overwrite those that would mix with the model."""
        others = self._others()
        if overwrite and self._written:
            others = (name for name in others if is_weights(name) or _collides(name, outputs))
        self._refuse(others, suggest_overwrite=bool(self._written) and not overwrite)

    def refuse_files_in_the_way(self, outputs: Collection[str]) -> None:
        self._refuse(name for name in self._others() if _collides(name, outputs))

    def _others(self) -> Iterator[str]:
        return (name for name in _contents(self._path) if name not in self._written)

    def _refuse(self, others: Iterable[str], *, suggest_overwrite: bool = False) -> None:
        if first := min(islice(others, 100), default=None):
            hint = "add --overwrite to convert around them, " if suggest_overwrite else ""
            raise Fp8ConvertError(
                f"{self._path} holds files that no conversion wrote, such as {first}. "
                f"Move them away, {hint}or give a new or empty folder."
            )

    def refuse_other_run(self, record: Document, before_calibration: bool = False) -> None:
        """Refuse a conversion that differs from the one with this record."""
        earlier = self.manifest if self.finished else self.record
        if earlier and before_calibration:
            earlier, record = _without_results(earlier), _without_results(record)
        if not earlier or not (found := differences(earlier, record)):
            return
        name, commit = map(earlier["source"].get, ("name", "revision"))
        text, format = self.refusal(some(found)), earlier["choices"].get("format")
        if commit and not self.finished and commit != record["source"]["revision"]:
            text += f" To go on with it, read {name}@{commit}."
        elif format not in (None, record["choices"].get("format")):
            text += f" To leave it as it is, name its --format {format}."
        raise Fp8ConvertError(text)

    def refusal_of_file(self, name: str) -> str:
        return self.refusal(f"{name} is missing or differs from what the source gives now")

    def refusal(self, difference: str) -> str:
        kind = "a finished" if self.finished else "an unfinished"
        return (
            f"{self._path} holds {kind} conversion that is not this one: {difference}. "
            "Add --overwrite to replace it, or give another folder."
        )


def _contents(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield every file and link below a folder, without following links."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name in _HARMLESS:
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _contents(Path(entry), f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _collides(name: str, outputs: Iterable[str]) -> bool:
    return any(f"{name}/".startswith(f"{out}/") or out.startswith(f"{name}/") for out in outputs)
