"""The interfaces for a source's files, local or remote, and for reads and writes by offset."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event
from typing import Protocol

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, format_size
from fp8convert.storage.account import Part
from fp8convert.storage.documents import MAX_DOCUMENT_BYTES, Document, parse_document
from fp8convert.storage.header import read_header
from fp8convert.storage.tensors import Tensor

Span = tuple[int, int]  # a byte range: start, and exclusive end

_PAGE = 4096


class Reader(ABC):
    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def read(self, size: int, offset: int = 0) -> bytearray:
        data = bytearray(size)
        self.read_into(memoryview(data), offset)
        return data

    def sample(self, count: int, size: int, offset: int = 0) -> bytes:
        """Return `count` evenly spaced pages of a range, or all of it if it holds no more.

        Unfinished conversions store a digest of these bytes, so their places must not change.
        """
        if size <= count * _PAGE:
            return bytes(self.read(size, offset))
        starts = ((size - _PAGE) * at // max(count - 1, 1) for at in range(count))
        return b"".join(self.read(_PAGE, offset + start) for start in starts)


class Sink(Protocol):
    def write(self, data: memoryview, offset: int) -> None: ...

    def finish(self) -> None:
        """Complete the file, once every byte has been written."""

    def close(self) -> None:
        """Release the file. This is always called last, even after an error."""


@dataclass(frozen=True)
class Origin:
    """Where a source came from. It holds no local path, so it is safe to publish."""

    name: str  # a Hub id, or the last part of a path
    revision: str | None = None  # the commit, for a Hub model


class Files(ABC):
    origin: Origin
    sizes: dict[str, int]  # by path from the source's root, with slashes
    path: Path | None = None  # the folder or file that the user named, if it is local
    only_shard: str | None = None  # set if the user named one file
    virtual: bool = False  # its shards are put together from a trainer's files
    notes: tuple[Note, ...] = ()
    account: tuple[Part, ...] = ()  # of the input's parts that `sizes` no longer shows

    @abstractmethod
    def label(self, name: str = "") -> str:
        """Return the name that messages use for a file, or by default for the source."""

    @abstractmethod
    def fingerprint(self, name: str) -> str:
        """Return a cheap value that is equal for copies of a file. It may miss a change."""

    def identity(self, name: str) -> str:
        """Return a value that catches any change but differs between copies. Empty on the Hub."""
        return ""

    def places(self, names: Collection[str]) -> Iterator[tuple[str, Path]]:
        """Yield the real paths needed to read these files, and any already opened, again.

        Each item is (the label of the link that leads there or "", the path).
        """
        return iter(())

    @abstractmethod
    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        """Get ready to `open` these files, or fail now and not hours into the run."""

    @abstractmethod
    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        """Open a file. `spans` lists the coming reads in order; `stop` aborts a waiting read."""

    def check_unchanged(self, names: Collection[str]) -> None:  # noqa: B027 (a commit is fixed)
        """Fail if one of these files has changed since its header was read."""

    def remote_bytes(self, names: Collection[str]) -> int:
        """Return the total size of the remote files among these, which need few, long reads."""
        return 0

    def underlying(self) -> Iterator["Files"]:
        """Yield the local folders and Hub repos that these files are read from."""
        yield self

    def tokenizer_place(self) -> tuple["Files", str]:
        """Return the local folder or Hub repo that has the tokenizer, and its subfolder or ""."""
        return self, ""

    def head(self, name: str, size: int, stop: Event | None = None) -> bytes:
        """Return a file's first `size` bytes."""
        with closing(self.open(name, stop=stop)) as reader:
            return bytes(reader.read(size))

    def header(self, name: str, stop: Event | None = None) -> Sequence[Tensor]:
        head = partial(self.head, name, stop=stop)
        return read_header(head, self.sizes[name], self.label(name), name)

    def headers(self, names: Sequence[str]) -> Iterator[Sequence[Tensor]]:
        return map(self.header, names)

    def document(self, name: str) -> Document:
        if self.sizes[name] > MAX_DOCUMENT_BYTES:
            raise Fp8ConvertError(
                f"{self.label(name)} is over the limit of {format_size(MAX_DOCUMENT_BYTES)} for "
                "a JSON file. Check that it is the right file."
            )
        return parse_document(self.head(name, self.sizes[name]), self.label(name))
