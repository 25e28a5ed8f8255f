"""A diff as a file: JUnit for CI, Markdown for a job's summary, and one HTML page."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from fp8convert.comparing.results import DiffResult
from fp8convert.errors import explained
from fp8convert.paths import PathLike, expand

Reports = Mapping[str, PathLike | None]  # where to write each kind, by the name of its module


def check_writable(reports: Reports) -> None:
    """Fails now, and not after hours of work."""
    for _, path in _asked(reports):
        existed = os.path.lexists(path)
        with explained(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
            if not existed:
                path.unlink()


def write_reports(result: DiffResult, reports: Reports) -> None:
    for kind, path in _asked(reports):
        mode = "a" if kind == "markdown" else "w"  # a job's summary is one file for all its steps
        with explained(f"write {path}"), path.open(mode, encoding="utf-8") as file:
            file.write(import_module(f"{__name__}.{kind}").render(result))


def _asked(reports: Reports) -> list[tuple[str, Path]]:
    return [(kind, expand(path)) for kind, path in reports.items() if path is not None]
