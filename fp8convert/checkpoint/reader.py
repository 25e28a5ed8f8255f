"""Positional reads of one file. `mmap` is slow on NFS and Lustre, and crashes if a file shrinks."""

import os
from pathlib import Path

from fp8convert.errors import Fp8ConvertError, explained


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


class Reader:
    """Any number of threads may read at once."""

    def __init__(self, path: Path, stamp: str | None = None) -> None:
        """`stamp` is the file's when its header was read, if it could have changed since."""
        self._path = path
        self._stamp = stamp
        with explained(f"read {path}"):
            self._fd = os.open(path, os.O_RDONLY)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with explained(f"read {self._path}"):
            while buffer:
                count = os.preadv(self._fd, [buffer], offset)
                if not count:
                    raise self._changed()
                buffer, offset = buffer[count:], offset + count

    def read(self, size: int, offset: int = 0) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def check_unchanged(self) -> None:
        with explained(f"read {self._path}"):
            if self._stamp not in (None, stamp_of(self._path.stat())):
                raise self._changed()

    def _changed(self) -> Fp8ConvertError:
        return Fp8ConvertError(
            f"{self._path} changed while it was being read. Wait until it is saved, then run again."
        )

    def close(self) -> None:
        os.close(self._fd)
