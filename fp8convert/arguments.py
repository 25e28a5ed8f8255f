"""Paths, sizes and names from a list, as people type them."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import did_you_mean, listed

PathLike = str | os.PathLike[str]
MIB = 1 << 20

# `Path("s3://bucket")` keeps only one of the slashes.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def expand(path: PathLike) -> Path:
    """Expand `~` to the home folder. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def output_path(path: PathLike) -> Path:
    """Expand an output path. Refuse a URL, which would otherwise become a local folder."""
    if _URL.match(os.fspath(path)):
        raise Fp8ConvertError(
            f"{path} is a URL, and fp8convert writes only to a file system. Give a local or "
            "mounted path, and copy the result from there."
        )
    return expand(path)


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def one_of(
    flag: str, value: str | None, allowed: Collection[str], aliases: Iterable[str] = ()
) -> None:
    """Refuse any other value. `aliases` are only suggested."""
    if value is not None and value not in allowed:
        hint = did_you_mean(value, [*allowed, *aliases])
        raise Fp8ConvertError(
            f"There is no {flag} '{value}'. {hint}Choose {listed(list(allowed), 'or')}."
        )


def parse_size(size: int | str) -> int:
    """Parse `512MiB`, `2GB` or `1.5g` into bytes. Only units with an `i` count in 1024s."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not found:
        raise Fp8ConvertError(f"'{size}' is not a size. Write it like 256MiB or 2GB.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
