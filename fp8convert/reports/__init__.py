"""A diff as a file: JUnit for CI, Markdown for a job's summary, and one HTML page."""

import os
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from fp8convert.comparing.results import DiffResult
from fp8convert.errors import explained


def write_reports(
    result: DiffResult | None, paths: Mapping[str, str | os.PathLike[str] | None]
) -> None:
    """Without a result it only checks that the files can be written, before hours of work."""
    for kind, given in paths.items():
        if given is None:
            continue
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's raises for an unknown user)
        with explained(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            existed = os.path.lexists(path)
            # A job's summary is one file for all of its steps.
            with path.open(
                "a" if kind == "markdown" or not result else "w", encoding="utf-8"
            ) as file:
                file.write(import_module(f"{__name__}.{kind}").render(result) if result else "")
            if not (result or existed):
                path.unlink()
