"""Read what any release stored as today's form. No other module knows an earlier form.

| release | its manifest and its record of an unfinished run |
| --- | --- |
| 29056e8 | format 1: four choices; no digests; the record has the source's times |
| e9560e2 | format 2; no digests; the record has the source's times; the rules key `spellings` |
| 8523a51 | format 2; `spellings` beside `aliases` |

A change that an earlier release would misread takes a new format number, and a step in `migrated`.
One that it refuses clearly, such as a new key of the rules, needs neither.
"""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fp8convert.errors import Fp8ConvertError
from fp8convert.storage.documents import INDEX, MANIFEST, Document
from fp8convert.storage.files import Files
from fp8convert.storage.side_files import is_weights

FORMAT_VERSION = 3

_IMPLIED_BY_FORMAT_1: Document = {"scale_dtype": "fp32", "format": "fp8"}
_SKIP_LISTS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_SAME_MOMENT_NS = 100_000_000


def format_version(choices: Document) -> int:
    """Format 3 is format 2 with calibrated codes, which earlier releases would call wrong."""
    return 3 if choices.get("calibrate") else 2


def read_manifest(files: Files) -> Document:
    """Return a checkpoint's manifest, which is empty if it has none."""
    if MANIFEST not in files.sizes:
        return {}
    return migrated(files.document(MANIFEST), files.label(MANIFEST))


def migrated(stored: Document, label: str) -> Document:
    """Return a manifest or a record in today's form. Refuse one from a later release."""
    version, choices = stored.get("format_version"), stored.get("choices")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise Fp8ConvertError(
            f"{label} is in format {version}, from a newer fp8convert. Upgrade fp8convert."
        )
    if not isinstance(choices, dict):
        return stored
    if version == 1:
        stored, choices = stored | {"format_version": 2}, _IMPLIED_BY_FORMAT_1 | choices
    if isinstance(choices.get("rules"), dict):
        choices = choices | {"rules": _with_aliases(choices["rules"])}
    return stored | {"choices": choices}


def _with_aliases(rules: Document) -> Document:
    """`aliases` was called `spellings`, which won over it unless it was empty."""
    rules = dict(rules)
    if spellings := rules.pop("spellings", None):
        rules["aliases"] = spellings
    return rules


def with_fingerprints(record: Document, files: Files, fingerprints: Document) -> Document:
    """Give a record today's `fingerprints` in place of its source's sizes and times.

    Earlier releases also read other files than today's. An entry that no longer matches its file
    stays, so that the file counts as changed.
    """
    stamps = record.get("source_files")
    if not isinstance(stamps, dict):
        return record
    changed = {name: stamp for name, stamp in stamps.items() if not _has_stamp(files, name, stamp)}
    return record if changed == stamps else record | {"source_files": fingerprints | changed}


def _has_stamp(files: Files, name: str, stamp: object) -> bool:
    """A local file's stamp is now a part of its identity. A Hub file's is still its commit."""
    if name not in files.sizes:
        return False
    if identity := files.identity(name):
        return f", {stamp}, " in identity
    return stamp == files.fingerprint(name)


def edited_by_times(folder: Path, small: Sequence[str], uneditable: Sequence[str]) -> list[str]:
    """Return the `small` files that may have been edited, in a folder with no digests.

    A commit writes all files, then renames them, which sets each ctime. An edit comes later. A
    plain copy of the folder writes one file after another, so its times prove nothing.
    """
    others = [(folder / name).lstat() for name in uneditable]
    written = max(status.st_mtime_ns for status in others)
    renamed = [status.st_ctime_ns for status in others]

    def is_as_committed(status: os.stat_result) -> bool:
        return (
            max(written, status.st_mtime_ns) < min(renamed)
            and status.st_mtime_ns <= written + _SAME_MOMENT_NS
            and status.st_ctime_ns <= max(renamed) + _SAME_MOMENT_NS
        )

    return [name for name in small if name != INDEX and not is_as_committed((folder / name).stat())]


def files_left_behind(manifest: Document, side_files: Collection[str]) -> list[str]:
    """Return the side files that the manifest lacks because they are, or lie beside, weights."""
    missing = [name for name in side_files if name not in manifest["files"]]
    places = {name.partition("/")[0] for name in missing if is_weights(name)}
    return [name for name in missing if name.partition("/")[0] in places]


def is_earlier_config(
    stored: Document,
    today: Document,
    without_mtp: Callable[[Document], tuple[Document, dict[str, int]]],
) -> bool:
    """Return whether two configs differ only as an earlier release's differs from today's.

    It had a shorter skip list, and kept a count of prediction layers that the source lacks.
    """
    mended = stored if without_mtp(today)[1] else without_mtp(stored)[0]
    (rest, skipped), (rest_today, skipped_today) = map(_without_skip_lists, (mended, today))
    if repr(rest) != repr(rest_today):  # in which NaN equals itself, and 1 is not True
        return False
    return skipped < skipped_today or (skipped == skipped_today and repr(mended) != repr(stored))


def _without_skip_lists(config: Document) -> tuple[Document, set[str]]:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict):
        return config, set()
    rest, skipped = dict(quantization), set[str]()
    for key in _SKIP_LISTS:
        if isinstance(names := rest.pop(key, None), list):
            skipped.update(map(str, names))
    return config | {"quantization_config": rest}, skipped
