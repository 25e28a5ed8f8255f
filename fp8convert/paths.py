"""Paths as people write them."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def expand(path: PathLike) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise for an unknown user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
