"""Small files that exist only in memory, as a member of an overlay."""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from threading import Event

from fp8convert.storage.files import Files, Origin, Reader, Span


class WrittenFiles(Files):
    def __init__(self, origin: Origin, contents: Mapping[str, bytes]) -> None:
        self.origin, self._contents = origin, dict(contents)
        self.sizes = {name: len(data) for name, data in contents.items()}

    def label(self, name: str = "") -> str:
        return name or self.origin.name

    def fingerprint(self, name: str) -> str:
        return hashlib.sha256(self._contents[name]).hexdigest()

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        """They are always ready."""

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        return _BytesReader(self._contents[name])

    def underlying(self) -> Iterator[Files]:
        return iter(())


class _BytesReader(Reader):
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]

    def close(self) -> None:
        """It holds nothing open."""
