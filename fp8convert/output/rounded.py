"""The weights that a calibration has rounded, kept in the hidden folder until the commit.

Each is a file with its codes, its scales and a checksum. A killed run finds them again, and the
executor copies them into the shards.
"""

import hashlib
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from threading import Event

from fp8convert.errors import BadSource, explained
from fp8convert.model.weights import Weight, WeightData, read_weight
from fp8convert.output.commit import RunOptions
from fp8convert.output.existing import RECORD, ROUNDED, ExistingOutput, build_record
from fp8convert.output.guards import check_place, check_room, claimed
from fp8convert.output.staging import Staging, remove_if_empty
from fp8convert.planning.layout import Plan
from fp8convert.storage.documents import STAGING, render_document
from fp8convert.storage.files import Files, Origin, Reader, Span
from fp8convert.storage.local import FileReader
from fp8convert.storage.matrix import Matrix
from fp8convert.storage.side_files import files_listed
from fp8convert.storage.sources import JoinedFiles
from fp8convert.storage.writer import replace_file


class RoundedFiles(Files):
    def __init__(self, folder: Path) -> None:
        self.folder, self.origin = folder, Origin(ROUNDED)
        self.states = folder / ".states"  # of the runs, after the last finished layers
        paths = (path for path in folder.glob("[!.]*") if path.is_file())
        self.sizes = {path.name: len(data) for path in paths if (data := read_checked(path))}

    def label(self, name: str = "") -> str:
        return str(self.folder / name)

    def fingerprint(self, name: str) -> str:
        return name

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        """They are always ready."""

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        with explained(f"read {self.label(name)}"):
            return FileReader(self.folder / name)

    def find(self, target: Weight, prefix: str = "") -> Weight | None:
        """Return where an output's weight lies here, if it has been rounded."""
        name, sizes = _name_of(target), [part.size for part in target.parts]
        if self.sizes.get(name) != sum(sizes):
            return None
        values, scales, *number = (
            Matrix(prefix + name, offset, part.itemsize, *part.shape, part.cols, False, part.packed)
            for part, offset in zip(target.parts, accumulate(sizes, initial=0), strict=False)
        )
        return target._replace(values=values, scales=scales, global_scale=next(iter(number), None))

    def load(self, target: Weight) -> WeightData | None:
        stored = self.find(target)
        return stored and read_weight(self, stored)

    def save(self, data: WeightData) -> None:
        name, contents = _name_of(data.weight), b"".join(array.data for array in data.arrays)
        write_checked(self.folder / name, contents)
        self.sizes[name] = len(contents)


def write_checked(path: Path, data: bytes) -> None:
    replace_file(path, data + _checksum(data))


def read_checked(path: Path) -> memoryview | None:
    """Return what `write_checked` wrote, or None if it is damaged. Such a file is made again."""
    with explained(f"read {path}"):
        stored = memoryview(path.read_bytes())
    return stored[:-4] if stored[-4:] == _checksum(stored[:-4]) else None


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data, 1).to_bytes(4, "little")  # from 1, so that zeros do not pass


def _name_of(target: Weight) -> str:
    return hashlib.sha256(repr((target.name, target.scheme)).encode()).hexdigest()[:24]


@contextmanager
def rounded_files(
    plan: Plan, files: JoinedFiles, options: RunOptions, method: str, for_states: int
) -> Iterator[RoundedFiles]:
    """Make the checks that would stop `write_output`, and hold the folder while it is calibrated.

    `plan` still lacks the calibration's results. `method` is all else that the codes depend on.
    The runs' states will take `for_states` bytes.
    """
    path, hidden = options.folder, options.folder / STAGING
    record = build_record(plan, files)
    made = [method, repr(plan.config), *map(files.identity, plan.source_files)]
    folder = Staging.folder_for(hidden / ROUNDED, record | {"made": made})
    with explained(f"write to {path}"), ExitStack() as stack:
        check_place(path, files.places(plan.source_files))
        stack.enter_context(claimed(path, shared=False))
        stack.callback(remove_if_empty, [folder, folder.parent, hidden])
        existing = ExistingOutput.for_run(path, plan, files, options.overwrite)
        if not options.overwrite:
            existing.refuse_other_run(record, before_calibration=True)
        # The record keeps other runs away. That of a cut commit names its files, so it must stay.
        compares = existing.finished and not options.overwrite
        owns_record = not (compares or files_listed(existing.record))
        for other in hidden.glob(f"{ROUNDED}/*"):
            if other != folder and other.is_dir():
                shutil.rmtree(other)
        rounded = RoundedFiles(folder)
        if owns_record:
            shutil.rmtree(existing.staging_folder(), ignore_errors=True)
        needed = plan.output_bytes * (1 if compares else 2) - sum(rounded.sizes.values())
        needed += 0 if rounded.states.exists() else for_states
        check_room(path, needed, beside_another=existing.finished and not compares)
        folder.mkdir(parents=True, exist_ok=True)
        if owns_record:
            replace_file(hidden / RECORD, render_document(record))
        keeps_record = False
        try:
            yield rounded
        except BaseException as error:
            keeps_record = bool(rounded.sizes) and not isinstance(error, BadSource)
            if not keeps_record:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        finally:
            if owns_record and not keeps_record:  # the commit writes one that has the results
                (hidden / RECORD).unlink(missing_ok=True)
