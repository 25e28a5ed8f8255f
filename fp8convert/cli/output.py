"""Results as tables or JSON on stdout, failures on stderr, and the exit codes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

from fp8convert.errors import Fp8ConvertError, explained
from fp8convert.messages import printable
from fp8convert.sizes import format_size

if TYPE_CHECKING:
    from fp8convert import ConvertResult, DoctorResult

# As in `cmp`.
CHECK_FAILED = 1
COULD_NOT = 2
INTERRUPTED = 130

_STYLES = {"ok": "green", "failed": "bold red", "unavailable": "yellow"}


@contextmanager
def failures_reported(as_json: bool) -> Iterator[None]:
    try:
        yield
        return
    except Fp8ConvertError as error:
        message, code = str(error), COULD_NOT
    except KeyboardInterrupt:
        message, code = "Interrupted. Run the same command to start again.", INTERRUPTED
    with suppress(OSError):
        _print_line("error:", "bold red", message, stderr=True)
    if as_json:
        with suppress(OSError):
            print(json.dumps({"error": message}))
    raise typer.Exit(code)


@contextmanager
def printing() -> Iterator[None]:
    """A result that cannot be printed is a failure, unless its reader has just stopped reading."""
    with (
        failures_reported(as_json=False),
        explained("print the result, though the job is done"),
        suppress(BrokenPipeError),
    ):
        yield
        sys.stdout.flush()


def print_json(result: "ConvertResult | DoctorResult") -> None:
    print(json.dumps(asdict(result), indent=2))


def print_conversion(result: "ConvertResult") -> None:
    if result.written:
        _print_line("Converted", "bold green", f"{result.source} to {result.destination}")
    else:
        _print_line("Unchanged:", "bold green", f"{result.destination} already holds this output")
    rows, cols = result.block
    sizes = f"{format_size(result.source_bytes)} to {format_size(result.output_bytes)}"
    threads = f"{result.threads} thread{'s' * (result.threads > 1)}"
    print(f"  tensors  {result.tensors_quantized} quantized, {result.tensors_kept} kept")
    print(f"  format   e4m3 in {rows}x{cols} blocks, recipe {result.recipe}")
    print(f"  size     {sizes} ({result.output_bytes / result.source_bytes:.0%})")
    print(f"  time     {result.seconds:.2f} s")
    print(f"  device   {result.device} ({result.device_detail}), {threads}")


def print_doctor(result: "DoctorResult") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    backends = Table("back end", "self-check", "detail", box=None, pad_edge=False)
    for check in result.backends:
        backends.add_row(
            check.device, Text(check.status, _STYLES[check.status]), Text(check.detail)
        )
    versions = Table("package", "version", box=None, pad_edge=False)
    for name, version in result.versions.items():
        versions.add_row(name, Text(version))
    # Printed by us, because rich answers a closed pipe with exit code 1.
    console = Console()
    with console.capture() as tables:
        console.print(backends, "", versions)
    print(tables.get(), end="")


def _print_line(label: str, style: str, text: str, *, stderr: bool = False) -> None:
    """One unwrapped line, in which `text` is never read as markup."""
    stream = sys.stderr if stderr else sys.stdout
    if not stream.isatty():  # importing rich for no colour would be a tenth of a small conversion
        print(label, printable(text), file=stream)
        return
    from rich.console import Console
    from rich.text import Text

    line = Text.assemble((label, style), " ", printable(text))
    Console(file=stream).print(line, soft_wrap=True)
