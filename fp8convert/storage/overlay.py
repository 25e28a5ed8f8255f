"""Present files of several sources as one folder."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Event

from fp8convert.errors import Fp8ConvertError
from fp8convert.messages import Note, some
from fp8convert.storage.account import Part
from fp8convert.storage.documents import CONFIG
from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.side_files import (
    QUANTIZATION_FILES,
    TEMPLATE,
    TOKENIZER_CONFIG,
    account_of_side_files,
    affects_loading,
    has_tokenizer,
    is_of_tokenizer,
    is_weights,
)
from fp8convert.storage.tensors import Tensor

Routes = Mapping[str, tuple[Files, str]]  # for each name, the source that has it and its name there


class Router(Files):
    """Files that other sources hold. Each request goes to the member that has the file."""

    members: list[Files]

    @abstractmethod
    def _resolve(self, name: str) -> tuple[Files, str]:
        """Return the member that has a file, and its name there."""

    def _by_member(self, names: Collection[str]) -> Iterator[tuple[Files, list[str]]]:
        routes = [self._resolve(name) for name in names]
        for member in self.members:
            yield member, [name for files, name in routes if files is member]

    def label(self, name: str = "") -> str:
        files, name = self._resolve(name)
        return files.label(name)

    def fingerprint(self, name: str) -> str:
        files, name = self._resolve(name)
        return files.fingerprint(name)

    def identity(self, name: str) -> str:
        files, name = self._resolve(name)
        return files.identity(name)

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        files, name = self._resolve(name)
        return files.open(name, spans, stop)

    def header(self, name: str, stop: Event | None = None) -> Sequence[Tensor]:
        files, name = self._resolve(name)
        return files.header(name, stop)

    def places(self, names: Collection[str]) -> Iterator[tuple[str, Path]]:
        for member, held in self._by_member(names):
            yield from member.places(held)

    def prepare(self, names: Collection[str], *, progress: bool) -> None:
        for member, held in self._by_member(names):
            if held:
                member.prepare(held, progress=progress)

    def check_unchanged(self, names: Collection[str]) -> None:
        for member, held in self._by_member(names):
            member.check_unchanged(held)

    def remote_bytes(self, names: Collection[str]) -> int:
        return sum(member.remote_bytes(held) for member, held in self._by_member(names))

    def underlying(self) -> Iterator[Files]:
        for member in self.members:
            yield from member.underlying()


class Overlay(Router):
    """It goes by the name of `main`, which has the weights. `configured` has the tokenizer."""

    def __init__(
        self,
        main: Files,
        routes: Routes,
        configured: tuple[Files, str],
        notes: Sequence[Note],
        account: Sequence[Part] = (),
    ) -> None:
        self._main, self._routes, self._configured = main, routes, configured
        self.members = list(dict.fromkeys([main, *(files for files, _ in routes.values())]))
        self.origin, self.path, self.only_shard = main.origin, main.path, main.only_shard
        self.virtual, self.account = main.virtual, tuple(account)
        self.sizes = {name: files.sizes[held] for name, (files, held) in routes.items()}
        self.notes = (*(note for files in self.members for note in files.notes), *notes)

    def _resolve(self, name: str) -> tuple[Files, str]:
        return self._routes.get(name, (self._main, name))

    def headers(self, names: Sequence[str]) -> Iterator[Sequence[Tensor]]:
        if all(self._routes[name] == (self._main, name) for name in names):
            return self._main.headers(names)  # which may read several at once
        return super().headers(names)

    def tokenizer_place(self) -> tuple[Files, str]:
        files, folder = self._configured
        files, outer = files.tokenizer_place()
        return files, outer + folder


def with_config_from(source: Files, other: Files) -> Files:
    """Replace the source's config and tokenizer with those of `other`, and add its side files."""
    if CONFIG not in other.sizes:
        raise Fp8ConvertError(
            f"{other.label()} has no {CONFIG}. Give --config-from the folder or Hub id of the "
            "model that was fine-tuned."
        )
    weights = [name for name in other.sizes if "/" not in name and is_weights(name)]
    parts = account_of_side_files(other, weights)
    taken = [CONFIG, *(part.name for part in parts if part.fate == "carried over")]
    replaced = sorted(name for name in source.sizes if _is_replaced(name, other, taken))
    routes = {name: (other, name) for name in taken}
    routes |= {name: (source, name) for name in source.sizes if name not in replaced}
    why = f"--config-from gives that of {other.origin.name}"
    account = [Part(source.origin.name, "file", name, "not needed", why) for name in replaced]
    unused = (name for name in other.sizes if routes.get(name) != (other, name))
    why = "--config-from gives only the config, the tokenizer and files that the source lacks"
    account += (Part(other.origin.name, "file", name, "not needed", why) for name in unused)

    keeps_tokenizer = has_tokenizer(source.sizes) and not has_tokenizer(taken)
    what = "config is that" if keeps_tokenizer else "config and tokenizer are those"
    text = f"The {what} of {other.origin.name}"
    text += f", and not the source's own {some(replaced)}." if replaced else "."
    return Overlay(
        source,
        routes,
        (source if keeps_tokenizer else other, ""),
        [Note(text, warning=has_tokenizer(replaced))],
        [*source.account, *other.account, *account],
    )


def _is_replaced(name: str, other: Files, taken: Sequence[str]) -> bool:
    """Return whether a file of the source gives way. None does unless `other` has its like."""
    if name == CONFIG or name in QUANTIZATION_FILES:
        return True
    if TEMPLATE.fullmatch(name):
        inside = TOKENIZER_CONFIG in taken and other.document(TOKENIZER_CONFIG).get("chat_template")
        return bool(inside) or any(map(TEMPLATE.fullmatch, taken))
    if is_of_tokenizer(name):  # the files of two tokenizers must not mix
        return has_tokenizer(taken)
    return affects_loading(name) and name in taken
