"""Notes and progress on stderr: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from fp8convert.messages import Advance, Note, printable
from fp8convert.sizes import format_size

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Times a command and collects its notes. With `shown`, it prints them as they come."""

    def __init__(self, shown: bool) -> None:
        self.notes: list[Note] = []
        self.shown, self._start = shown, time.perf_counter()
        self.on_terminal = shown and sys.stderr.isatty()

    @property
    def seconds(self) -> float:
        return round(time.perf_counter() - self._start, 3)

    def say(self, line: str) -> None:
        if self.shown:
            with suppress(OSError):  # a full log or a closed pipe is no reason to lose the work
                print(printable(line), file=sys.stderr, flush=True)

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.notes.append(note)
            self.say(f"{'warning' if note.warning else 'note'}: {note.text}")

    def note(self, text: str) -> None:
        self.add([Note(text)])

    def warn(self, text: str) -> None:
        self.add([Note(text, warning=True)])

    def texts(self, *, warnings: bool) -> tuple[str, ...]:
        return tuple(note.text for note in self.notes if note.warning == warnings)

    @contextmanager
    def counting(self, verb: str, total: int) -> Iterator[Advance]:
        if self.on_terminal:
            from tqdm import tqdm

            with tqdm(desc=verb, total=total, unit="B", unit_scale=True, dynamic_ncols=True) as bar:
                yield bar.update
            return
        start = last = time.monotonic()
        done = 0

        def advance(count: int) -> None:
            nonlocal done, last
            done += count
            now = time.monotonic()
            if count and (done == total or now - last >= _SECONDS_BETWEEN_LINES):
                last, rate = now, done / max(now - start, 1e-6)
                self.say(
                    f"{verb}: {format_size(done)} of {format_size(total)}, "
                    f"{format_size(rate)}/s, {(total - done) / rate:.0f} s left"
                )

        yield advance
