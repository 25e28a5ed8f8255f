"""What the lower layers tell the user, and the phrases that they share."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False  # the output may not be what the user needs


def some(names: Sequence[str], most: int = 3) -> str:
    """`a, b, c and 5 more`"""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(text: str) -> str:
    """The text with control characters spelled out: a tensor's name must not drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
