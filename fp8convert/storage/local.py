"""A folder, a Hub cache snapshot or a single file on this machine."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from threading import Event

from fp8convert.errors import BadSource, Fp8ConvertError, explain, explained
from fp8convert.storage.documents import CONFIG
from fp8convert.storage.files import Files, Origin, Reader, Span
from fp8convert.storage.side_files import MAX_FOLDERS_DEEP, is_clutter

# A fingerprint reads only a few samples, since each may be a round trip to a file server.
_SAMPLES = 4
_MAX_LINKS = 40  # in one path, as on Linux


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


def _changed(path: Path) -> Fp8ConvertError:
    return BadSource(
        f"{path} changed while it was being read. Wait until it is saved, then run again."
    )


class FileReader(Reader):
    """A thread-safe reader without `mmap`, which is slow on NFS and crashes if a file shrinks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(f"read {path}"):
            self._fd = os.open(path, os.O_RDONLY)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            while buffer:
                count = os.preadv(self._fd, [buffer], offset)
                if not count:
                    raise _changed(self._path)
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise explain(f"read {self._path}", error) from error

    def close(self) -> None:
        os.close(self._fd)


class LocalFiles(Files):
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            self._root, depth = path, MAX_FOLDERS_DEEP
            self.origin = _snapshot_origin(path.resolve()) or Origin(path.resolve().name)
        elif path.is_file():
            self._root, depth = path.parent, 0
            self.origin = Origin(path.name)
            self.only_shard = path.name
        else:
            raise Fp8ConvertError(f"{path} is neither a folder nor a file. Give one of those.")
        self._links: set[str] = set()  # the files and folders that are links
        with explained(f"read {path}"):
            found = {path.name: path.stat()} if self.only_shard else {}
            # Without a config, a file's neighbours are not a model's files.
            if not self.only_shard or (self._root / CONFIG).exists():
                found.update(_walk(self._root, "", depth, self._links))
        self._absolute = self._root.absolute()  # a worker may have another working directory
        self.sizes = {name: status.st_size for name, status in found.items()}
        self._found, self._real, self._host = found, self._root.resolve(), os.uname().nodename
        self._opened: set[str] = set()
        self._fingerprints: dict[str, str] = {}

    def add_hidden(self, name: str) -> bool:
        """List a hidden file that a format needs. Return whether it is there."""
        with explained(f"read {self._root / name}"):
            if not (path := self._root / name).is_file():
                return False
            self._found[name] = path.stat()
            if path.is_symlink():
                self._links.add(name)
        self.sizes[name] = self._found[name].st_size
        return True

    def label(self, name: str = "") -> str:
        return str(self._root / name if name else self.path)

    def fingerprint(self, name: str) -> str:
        if name not in self._fingerprints:
            self._fingerprints[name] = self._sample(name)
        return self._fingerprints[name]

    def _sample(self, name: str) -> str:
        size = self.sizes[name]
        with closing(self.open(name)) as reader:
            digest = hashlib.sha256(reader.sample(_SAMPLES, size))
        return f"{size} bytes, sampled as {digest.hexdigest()[:16]}"

    def identity(self, name: str) -> str:
        """Use the ctime, which no program can set, but not st_dev, which varies by machine.

        Receipts store a digest of this text, so its form must not change.
        """
        status = self._found[name]
        return f"{self._real / name}, {_stamp(status)}, {status.st_ino} {status.st_ctime_ns}"

    def places(self, names: Collection[str]) -> Iterator[tuple[str, Path]]:
        assert self.path
        yield from (("", place) for place in _resolve_steps(self.path))
        read = [Path(name) for name in (*names, *self._opened)]
        for link in sorted(self._links & {str(p) for name in read for p in (name, *name.parents)}):
            yield from ((self.label(link), place) for place in _resolve_steps(self._real / link))

    def prefetch(self, name: str, spans: Iterable[Span]) -> None:
        """Ask for small, scattered reads all at once, so that the disk need not do them in turn."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError, OverflowError), (self._absolute / name).open("rb", 0) as file:
                for start, end in spans:
                    os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        for name in names:
            self.open(name).close()

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        self._opened.add(name)
        return FileReader(self._absolute / name)

    def check_unchanged(self, names: Collection[str]) -> None:
        for name in names:
            with explained(f"read {self._root / name}"):
                self._check(name, self._found[name], (self._absolute / name).stat())

    def _check(self, name: str, then: os.stat_result, now: os.stat_result) -> None:
        if _stamp(now) != _stamp(then):
            raise _changed(self._root / name)
        if now.st_ctime_ns != then.st_ctime_ns and os.uname().nodename == self._host:
            # Not a BadSource: this may be only a chmod, so the finished shards are kept.
            raise Fp8ConvertError(
                f"{self._root / name} was replaced or touched while it was being read. Wait until "
                "nothing changes the source, then run again."
            )
        # A Ray node may have a copy at the same path, and a FUSE mount may renumber its files.
        moved = (now.st_ino, now.st_ctime_ns) != (then.st_ino, then.st_ctime_ns)
        if moved and name in self._fingerprints and self._sample(name) != self._fingerprints[name]:
            raise _changed(self._root / name)


def _resolve_steps(path: Path) -> Iterator[Path]:
    """Resolve a path, yielding the real location of each symlink and then the final target."""
    at, links = Path("/"), 0
    ahead = list(reversed(path.absolute().parts))
    while ahead and links <= _MAX_LINKS:
        step = at.parent if (part := ahead.pop()) == ".." else at / part
        if step.is_symlink():
            yield step
            ahead += reversed(step.readlink().parts)
            links += 1
        else:
            at = step
    if not ahead and links <= _MAX_LINKS:
        yield at


def _walk(
    folder: Path, prefix: str, depth: int, links: set[str]
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files below a folder. Follow symlinks, except those to an ancestor folder."""
    with explained(f"read {folder}"), os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter(entry.name):
                continue
            if entry.is_symlink():
                links.add(prefix + entry.name)
            if entry.is_file():
                yield prefix + entry.name, entry.stat()
            elif entry.is_dir():
                above = folder, *folder.parents[: prefix.count("/")]
                target = Path(entry).resolve()
                if depth and not any(place.resolve().is_relative_to(target) for place in above):
                    yield from _walk(Path(entry), f"{prefix}{entry.name}/", depth - 1, links)
            elif not Path(entry).exists():
                # List a broken link, so that it is an error only if the conversion needs the file.
                yield prefix + entry.name, entry.stat(follow_symlinks=False)


def _snapshot_origin(folder: Path) -> Origin | None:
    """Return the Hub model of a cache folder like `.../models--ORG--NAME/snapshots/COMMIT`."""
    kind, *repo = folder.parent.parent.name.split("--")
    if folder.parent.name == "snapshots" and kind == "models" and repo:
        return Origin("/".join(repo), revision=folder.name)
    return None
