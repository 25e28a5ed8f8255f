"""Tables and JSON on stdout, failures on stderr, and the exit codes."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO

import typer

from fp8convert.cli.tables import Row, table_lines
from fp8convert.errors import Fp8ConvertError, explained, shortages_explained
from fp8convert.messages import printable, width_of, wrapped

# Exit codes, as in `cmp`.
CHECK_FAILED = 1
COULD_NOT = 2
INTERRUPTED = 130

_STYLES = {
    **dict.fromkeys(("ok", "yes", "checked"), "green"),
    **dict.fromkeys(("failed", "different"), "bold red"),
    **dict.fromkeys(("unavailable", "no", "partly", "untested", "unconfirmed"), "yellow"),
}


@contextmanager
def failures_reported(as_json: bool) -> Iterator[None]:
    try:
        with shortages_explained():
            yield
        return
    except Fp8ConvertError as error:
        message, code = str(error), COULD_NOT
    except KeyboardInterrupt:
        message, code = "Interrupted. Run the same command to go on.", INTERRUPTED
    with suppress(OSError):
        print_line("error:", "bold red", message, stderr=True)
    if as_json:
        with suppress(OSError):
            print(json.dumps({"error": message}))
    raise typer.Exit(code)


@contextmanager
def printing() -> Iterator[None]:
    """Treat an error in printing the result as a failure, except for a closed pipe."""
    with (
        failures_reported(as_json=False),
        explained("print the result, though the job is done"),
        suppress(BrokenPipeError),
    ):
        yield
        sys.stdout.flush()


def print_json(result: Any) -> None:
    """Print one line for each field and for each list item, of which there may be a million."""

    def fields_of(value: Any) -> dict[str, Any]:
        return {name: getattr(value, name) for name in value.__dataclass_fields__}

    encode, lines = json.JSONEncoder(default=fields_of).encode, []
    for name, value in fields_of(result).items():
        listed = isinstance(value, tuple) and value and not isinstance(value[0], int)
        items = listed and ",\n    ".join(map(encode, value))
        lines.append(f'  "{name}": ' + (f"[\n    {items}\n  ]" if listed else encode(value)))
    print("{\n" + ",\n".join(lines) + "\n}")


def print_table(columns: Sequence[str], rows: Iterable[Row]) -> None:
    def paint(cell: str) -> str:
        return _painted(cell, _STYLES[cell], sys.stdout) if cell in _STYLES else cell

    print("\n".join(table_lines(columns, list(rows), width_of(sys.stdout), paint)))


def print_text(text: str, indent: int = 2) -> None:
    """Print a paragraph. On a terminal it is wrapped, and `indent` is that of the later lines."""
    print("\n".join(wrapped(printable(text), width_of(sys.stdout), indent)))


def print_command(command: str) -> None:
    """Print it on one line, however long, so that it can be copied."""
    print(f"  {printable(command)}")


def print_line(label: str, style: str, text: str, *, stderr: bool = False) -> None:
    """Print a paragraph that begins with a coloured label."""
    stream = sys.stderr if stderr else sys.stdout
    lines = "\n".join(wrapped(f"{label} {printable(text)}", width_of(stream)))
    print(lines.replace(label, _painted(label, style, stream), 1), file=stream)


def _painted(text: str, style: str, stream: TextIO) -> str:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    *bold, colour = style.split()
    return typer.style(text, fg=colour, bold=bool(bold) or None)
