"""Thread-safe sinks for a file's bytes: one writes to disk, one compares with a file on disk."""

import ctypes
import errno
import os
import stat
import threading
from collections import Counter, deque
from contextlib import closing, suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from fp8convert.errors import Fp8ConvertError, explain, explained
from fp8convert.storage.files import Sink
from fp8convert.storage.local import FileReader

# Two calls that Python does not offer. Only Linux has them, and they only make writing faster.
# posix_fallocate would not do: where a file system lacks it, glibc writes to every block instead.
_libc = ctypes.CDLL(None, use_errno=True)
_fallocate = getattr(_libc, "fallocate", None)
_sync_file_range = getattr(_libc, "sync_file_range", None)
_START, _START_AND_WAIT = 2, 7  # its flags
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.ESPIPE)
_WRITEBACK_BYTES = 8 << 20
_MOST_ON_THE_WAY = 8  # windows of one file
_LARGEST_GATHERED, _MOST_GATHERED = 1 << 12, 1 << 18  # bytes, outside the memory budget


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder durable, where its file system can."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(fd)


class Writer:
    """Writes under a temporary name, and renames once synced and, for a shard, readable."""

    def __init__(self, path: Path, size: int, *, is_shard: bool = False) -> None:
        self._path, self._is_shard = path, is_shard
        # Hidden and random, so it cannot clash with an output file or with another process.
        self._partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.part")
        self._action = f"write {path}"
        self._filled, self._lock = Counter[int](), threading.Lock()  # bytes in each window
        self._on_the_way = deque[int]()  # the windows that were sent to the disk
        with explained(self._action):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._fd = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        if _fallocate:
            _fallocate(self._fd, 0, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        try:
            while done < len(data):
                done += os.pwrite(self._fd, data[done:], offset + done)
            self._write_back(offset, offset + done)
        except OSError as error:
            raise explain(self._action, error) from error

    def _write_back(self, start: int, end: int) -> None:
        """Send each window of the file to the disk once it is full, to overlap with the conversion.

        Sending each strip is slower: the requests are small, and a page that two strips share is
        written twice. A window that has arrived leaves the page cache, so the next ones get its
        pages. Finding fresh ones costs more than the arithmetic, and pushes out the source.
        """
        size = _WRITEBACK_BYTES
        for window in range(start - start % size, end, size):
            with self._lock:
                self._filled[window] += min(end, window + size) - max(start, window)
                if self._filled[window] != size:
                    continue
                self._on_the_way.append(window)
                is_ahead = len(self._on_the_way) > _MOST_ON_THE_WAY
                oldest = self._on_the_way.popleft() if is_ahead else None
            self._sync(window, _START)
            if oldest is not None and self._sync(oldest, _START_AND_WAIT):
                with suppress(OSError):
                    os.posix_fadvise(self._fd, oldest, size, os.POSIX_FADV_DONTNEED)

    def _sync(self, window: int, flags: int) -> bool:
        """Return False if the system cannot. An error that this reports, `fsync` would not."""
        span = ctypes.c_int64(window), ctypes.c_int64(_WRITEBACK_BYTES)
        if not _sync_file_range:
            return False
        if not _sync_file_range(self._fd, *span, flags):
            return True
        if (number := ctypes.get_errno()) not in _NOT_OFFERED:
            raise OSError(number, os.strerror(number))
        return False

    def set_mode(self, mode: int) -> None:
        os.fchmod(self._fd, mode)

    def finish(self) -> None:
        with explained(self._action):
            os.fsync(self._fd)
            try:
                if self._is_shard:
                    with safe_open(self._partial, "numpy"):
                        pass  # opening it validates the header
            except SafetensorError as error:
                raise Fp8ConvertError(
                    f"safetensors cannot open the {self._path.name} that was just written "
                    f"({error}). Check the disk; if it is healthy, please report this."
                ) from error
            self._partial.replace(self._path)

    def close(self) -> None:
        os.close(self._fd)
        with suppress(OSError):
            self._partial.unlink()  # if it was not finished


def check_replaceable(path: Path) -> None:
    """Fail unless `replace_file` may write here. A rename would ignore that a file is read-only."""
    with explained(f"write {path}"):
        for place in filter(Path.exists, (path, path.parent)):
            if not (place.stat().st_mode & 0o222 and os.access(place, os.W_OK)):
                raise Fp8ConvertError(f"{place} is read-only. Make it writable, then run again.")
    Writer(path, 0).close()


def replace_file(path: Path, data: bytes) -> None:
    """Write a small file in one step, with the permissions of the one that it replaces."""
    with closing(Writer(path, len(data))) as writer:
        with suppress(OSError):  # there is none, or the file system has no permissions
            writer.set_mode(stat.S_IMODE(path.stat().st_mode))
        writer.write(memoryview(data), 0)
        writer.finish()


class Comparer:
    """Writes nothing, and raises `differs` unless the file already has exactly these bytes."""

    def __init__(self, path: Path, size: int, differs: Fp8ConvertError) -> None:
        with explained(f"read {path}"):
            if not path.is_file() or path.stat().st_size != size:
                raise differs
        self._differs = differs
        self._reader = FileReader(path)

    def write(self, data: memoryview, offset: int) -> None:
        step = 1 << 18  # these copies are outside the memory budget
        for start in range(0, len(data), step):
            piece = data[start : start + step]
            if self._reader.read(len(piece), offset + start) != piece:
                raise self._differs

    def finish(self) -> None:
        pass

    def close(self) -> None:
        self._reader.close()


class GatheredWrites:
    """Holds one thread's small writes, and passes neighbours on as one.

    A system call costs more than copying a weight's scales, and a model may have a million.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink, self._pieces, self._size = sink, dict[int, bytes](), 0

    def write(self, data: memoryview, offset: int) -> None:
        if len(data) > _LARGEST_GATHERED:
            self._sink.write(data, offset)
            return
        self._pieces[offset] = data.tobytes()
        self._size += len(data)
        if self._size > _MOST_GATHERED:
            self.finish()

    def finish(self) -> None:
        """Pass on what is held. The file itself stays open."""
        runs: list[tuple[int, bytearray]] = []
        end = -1
        for offset, piece in sorted(self._pieces.items()):
            if offset != end:
                runs.append((offset, bytearray()))
            runs[-1][1].extend(piece)
            end = offset + len(piece)
        for offset, run in runs:
            self._sink.write(memoryview(run), offset)
        self.close()

    def close(self) -> None:
        self._pieces, self._size = {}, 0
