"""A remote file as a reader: many reads, served from a few long range requests."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from queue import Empty, Full, Queue
from threading import Event, Thread

from fp8convert.checkpoint.reader import Reader, Span
from fp8convert.errors import Stopped

_GAP = 1 << 20  # unwanted bytes that cost less than a new request
_CHUNKS_AHEAD = 4
_RANGES_TRIED = 4  # for the next read: codes and their scales are two, and need two requests
_POLL = 0.05

# The bytes of a span. It may wait on the event between attempts, and ends once that is set.
Fetch = Callable[[Span, Event], Generator[bytes, None, None]]


class _Range:
    """One request. It runs on a thread of its own, so a reader can leave it at any moment."""

    def __init__(self, fetch: Fetch, span: Span) -> None:
        self.at, self.end = span
        self._fetch, self._chunk = fetch, memoryview(b"")
        self._queue: Queue[bytes | BaseException] | None = None
        self.closed = Event()

    def _download(self, span: Span, queue: "Queue[bytes | BaseException]") -> None:
        def put(item: bytes | BaseException) -> None:
            while not self.closed.is_set():
                with suppress(Full):
                    queue.put(item, timeout=_POLL)
                    return

        try:
            with closing(self._fetch(span, self.closed)) as chunks:
                for chunk in chunks:
                    put(chunk)
        except BaseException as error:
            put(error)

    def _next_chunk(self, stop: Event | None) -> memoryview:
        if self._queue is None:
            self._queue = Queue(_CHUNKS_AHEAD)
            Thread(
                target=self._download, args=((self.at, self.end), self._queue), daemon=True
            ).start()
        while not (stop and stop.is_set()):
            with suppress(Empty):
                if isinstance(item := self._queue.get(timeout=_POLL), BaseException):
                    raise item
                return memoryview(item)
        raise Stopped

    def read_into(self, buffer: memoryview, offset: int, stop: Event | None) -> None:
        while buffer:
            self._chunk = self._chunk or self._next_chunk(stop)
            count = min(len(self._chunk), offset - self.at or len(buffer))
            if self.at == offset:
                buffer[:count] = self._chunk[:count]
                buffer, offset = buffer[count:], offset + count
            self._chunk, self.at = self._chunk[count:], self.at + count


class RangeReader(Reader):
    """For one thread. A read that was not among `spans` costs a request of its own."""

    def __init__(self, fetch: Fetch, spans: Sequence[Span], stop: Event | None) -> None:
        self._fetch, self._stop = fetch, stop
        self._ranges: list[_Range] = []
        for start, end in spans:
            near = [one for one in self._ranges[-_RANGES_TRIED:] if 0 <= start - one.end <= _GAP]
            if near:
                max(near, key=lambda one: one.end).end = end
            else:
                self._ranges.append(_Range(fetch, (start, end)))

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)
        holding = (one for one in self._ranges if one.at <= offset and end <= one.end)
        found = max(holding, key=lambda one: one.at, default=None)
        if found is None:
            self._ranges.append(found := _Range(self._fetch, (offset, end)))
        found.read_into(buffer, offset, self._stop)
        if found.at == found.end:
            self._ranges.remove(found)

    def close(self) -> None:
        for unfinished in self._ranges:
            unfinished.closed.set()
