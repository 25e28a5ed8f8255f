"""What commands tell the user while they run: notes, progress, and shared phrases."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TextIO

_SECONDS_BETWEEN_LINES = 10
Advance = Callable[[int], object]  # called with the size of each finished piece


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False  # the output may not be what the user needs


def some(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names, as in `a, b, c and 5 more`."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def listed(words: Sequence[str], last: str = "and") -> str:
    """Join all the words, as in `a, b and c`."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else "".join(words)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def strict_causes(warnings: int, unchecked: Sequence[str]) -> str:
    """Say what fails a check that would pass without --strict."""
    causes = [counted(warnings, "warning")] if warnings else []
    return listed([*causes, "what was not checked"] if unchecked else causes)


def did_you_mean(typed: object, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, and a space; or nothing if none is."""
    from difflib import get_close_matches

    def plain(word: object) -> str:
        return str(word)[:100].lower().replace("_", "-").lstrip("-")

    words = {plain(word): word for word in reversed(list(known))}
    longer = (word for word in words if len(plain(typed)) > 2 and word.startswith(plain(typed)))
    nearest = sorted(longer, key=len) or get_close_matches(plain(typed), words, n=1, cutoff=0.65)
    return f"Did you mean {words[nearest[0]]}? " if nearest else ""


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 10 else f"{100 * share:,.0f}%"


def roughly(count: int) -> str:
    """Round an estimate down to two digits."""
    return f"{count - count % 10 ** max(len(str(count)) - 2, 0):,}"


def format_size(size: float) -> str:
    for unit, name in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """Escape control characters, so that a tensor's name cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width_of(stream: TextIO) -> int | None:
    """Return a terminal's columns, or None for a file or a pipe, where no line is wrapped."""
    with suppress(OSError, ValueError):
        if stream.isatty():
            return os.get_terminal_size(stream.fileno()).columns or 80
    return None


def wrapped(text: str, width: int | None, indent: int = 2) -> list[str]:
    """Break lines at spaces, and a name that is longer than a line after a dot.

    A path, a URL and a `command` stay whole, so that they can be copied.
    """
    if width is None or len(text) <= width:
        return [text]
    indent = indent if width > 2 * indent + 20 else 0
    lines = [""]
    for space, word in re.findall(r"( *)((?:`[^`]*`|[^ ])+)", text):
        too_long = len(word) > width - indent and not {"/", "`"} & set(word)
        for part in re.split(r"(?<=\.)(?=.)", word) if too_long else [word]:
            if lines[-1] and len(lines[-1]) + len(space) + len(part) > width:
                lines.append(" " * indent + part)
            else:
                lines[-1] += space + part
            space = ""
    return lines


def markdown_code(text: str, *, block: bool = False) -> str:
    """Format the text as Markdown code, so that nothing in it is read as markup."""
    lines = [printable(line) for line in (text.split("\n") if block else [text])]
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(longest + 1, 3 if block else 1)
    if block:
        return "\n".join([fence, *lines, fence])
    pad = " " if longest else ""
    # In a table, a bar would end the cell even here.
    return fence + pad + lines[0].replace("|", "\\|") + pad + fence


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
                lines = wrapped(printable(line), width_of(sys.stderr))
                print("\n".join(lines), file=sys.stderr, flush=True)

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
    def counting(self, verb: str, total: int, unit: str = "B") -> Iterator[Advance]:
        if self.on_terminal and total:
            from tqdm import tqdm

            with tqdm(
                desc=verb, total=total, unit=unit, unit_scale=True, dynamic_ncols=True
            ) as bar:
                yield bar.update
            return
        start = last = time.monotonic()
        done = 0

        def amount(count: float) -> str:
            return format_size(count) if unit == "B" else f"{count:,.0f} {unit}"

        def advance(count: int) -> None:
            nonlocal done, last
            done += count
            now = time.monotonic()
            if count and (done == total or now - last >= _SECONDS_BETWEEN_LINES):
                last, rate = now, done / max(now - start, 1e-6)
                self.say(
                    f"{verb}: {amount(done)} of {amount(total)}, "
                    f"{amount(rate)}/s, {(total - done) / rate:.0f} s left"
                )

        yield advance
