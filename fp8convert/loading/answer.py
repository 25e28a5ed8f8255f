"""What the engine's process says of a checkpoint."""

from dataclasses import dataclass, field

CHECKPOINT, HEADERS, ANSWER = "checkpoint", "headers.json", "answer.json"  # in the shared folder


@dataclass
class Answer:
    version: str = ""
    missing: list[str] = field(default_factory=list)  # under the engine's names
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)  # each name, and how
    raised: str | None = None  # the loader stopped, so the lists are not whole
    raised_at: str | None = None  # the tensor that it had last been given
    unable: str | None = None  # why the engine could not be asked


class Unable(Exception):
    """The engine cannot judge this checkpoint. That says nothing against the checkpoint."""


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".removesuffix(": ")
