"""Positional reads of one file. `mmap` is slow on NFS and Lustre, and crashes if a file shrinks."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from fp8convert.errors import BadSource, Fp8ConvertError, explain, explained

Span = tuple[int, int]  # of a file's bytes: the first, and the one after the last


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} bytes, modified at {status.st_mtime_ns} ns"


def changed(path: Path) -> Fp8ConvertError:
    return BadSource(
        f"{path} changed while it was being read. Wait until it is saved, then run again."
    )


class Reader(ABC):
    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def read(self, size: int, offset: int = 0) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data


class FileReader(Reader):
    """Any number of threads may read at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with explained(f"read {path}"):
            self._fd = os.open(path, os.O_RDONLY)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            while buffer:
                count = os.preadv(self._fd, [buffer], offset)
                if not count:
                    raise changed(self._path)
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise explain(f"read {self._path}", error) from error

    def close(self) -> None:
        os.close(self._fd)
