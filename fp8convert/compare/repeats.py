"""Fold what is said of many tensors alike into one line with a count."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from fp8convert.messages import listed
from fp8convert.model.names import template_of

FEW = 3  # so many are said one by one, and so many are examples of more


class Remark(Protocol):
    """A `Finding` or a `Difference`."""

    @property
    def tensor(self) -> str | None: ...
    @property
    def text(self) -> str: ...
    @property
    def claim(self) -> str:
        """What it says of its tensor, less any figures. It is empty if only the text says that."""


R = TypeVar("R", bound=Remark)


@dataclass(frozen=True)
class Fold(Generic[R]):
    text: str
    members: Sequence[R] = ()


def folded(remarks: Iterable[R], kind: Callable[[R], str]) -> Iterator[Fold[R]]:
    """Join the remarks of one kind that make the same claim."""
    alike = defaultdict[object, list[R]](list)
    for remark in remarks:
        alike[(kind(remark), remark.claim) if remark.tensor else remark].append(remark)
    for members in alike.values():
        first, count = members[0], len(members)
        if count <= FEW:
            yield from (Fold(remark.text, [remark]) for remark in members)
        elif first.text == f"{first.tensor} is {first.claim}.":
            text = f"{count:,} tensors are {first.claim}, such as {_examples(members)}."
            yield Fold(text, members)
        elif first.claim:
            yield Fold(f"{first.text} Likewise for {count - 1:,} more tensors.", members)
        else:
            yield Fold(f"{first.text} The same check finds {count - 1:,} more.", members)


def _examples(members: Iterable[Remark]) -> str:
    """Name the first tensor of a few kinds, or of one if they are too many to tell anything."""
    kinds: dict[str, str] = {}
    for remark in members:
        kinds.setdefault(template_of(name := remark.tensor or ""), name)
        if len(kinds) > FEW:
            return next(iter(kinds.values()))
    return listed(list(kinds.values()))
