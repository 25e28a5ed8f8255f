"""What a conversion leaves about itself: the manifest when done, the in-progress record till then.

The record is a manifest with one more key, `source_files`, so one reader serves both. In both,
`files` lists what a conversion may have put in the output folder, and so may remove.
"""

from pathlib import Path

from fp8convert.checkpoint.documents import Document, parse_document
from fp8convert.checkpoint.files import Files
from fp8convert.errors import Fp8ConvertError
from fp8convert.planning.manifest import FORMAT_VERSION
from fp8convert.planning.plan import Plan


def build_record(plan: Plan, files: Files) -> Document:
    stamps = {name: files.stamp(name) for name in plan.source_files}
    return {**plan.manifest, "files": [], "source_files": stamps}


def read_record(path: Path) -> Document | None:
    """A record or a manifest. A file that is neither proves nothing, and counts as missing."""
    if not path.is_file():
        return None
    try:
        record = parse_document(path.read_bytes(), str(path))
    except Fp8ConvertError:
        return None
    match record:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise Fp8ConvertError(
                f"{path} is in format {version}, from a newer fp8convert. Upgrade fp8convert."
            )
        case {"format_version": int(), "source": dict(), "choices": dict(), "files": list()}:
            return record
    return None


def files_written(record: Document | None) -> set[str]:
    return set(map(str, record["files"])) if record else set()


def differences(earlier: Document, now: Document) -> list[str]:
    """How this run's source and choices differ from an earlier run's, in words."""
    found = [
        f"{label.format(key)} was {earlier[part].get(key)}, and is now {value}"
        for part, label in (("choices", "--{}"), ("source", "the source's {}"))
        for key, value in now[part].items()
        if earlier[part].get(key) != value
    ]
    if not found and isinstance(stamps := earlier.get("source_files"), dict):
        names = sorted(stamps.keys() | now["source_files"].keys())
        found = [f"{n} has changed" for n in names if stamps.get(n) != now["source_files"].get(n)]
    return found
