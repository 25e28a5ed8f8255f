"""Present a trainer's save as safetensors shards, which are read from its files on demand."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from threading import Event

from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.header import refuse_tiny_matrices
from fp8convert.storage.listing import shard_name
from fp8convert.storage.overlay import Router
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.trainers.checksums import Checksums
from fp8convert.storage.trainers.pieces import Pieced
from fp8convert.storage.trainers.reader import Extent, PiecesReader, extents_of

SHARD_BYTES = 4_000_000_000  # the output has a shard for each, which is what a resume keeps


def _in_order(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


class VirtualShards(Router):
    """A shard has its tensors' values and no header. `lists` are the files that located them."""

    virtual = True

    def __init__(self, files: Files, tensors: Mapping[str, Pieced], lists: Sequence[str]) -> None:
        self._files, self.origin, self.path = files, files.origin, files.path
        self.members = [files]
        groups: list[list[str]] = []
        size = 0
        for name in sorted(tensors, key=_in_order):
            if not groups or size + tensors[name].size > SHARD_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(name)
            size += tensors[name].size
        self.sizes, self._checksums = {}, Checksums()
        self._headers: dict[str, tuple[Tensor, ...]] = {}
        self._extents: dict[str, list[Extent]] = {}
        self._real: dict[str, list[str]] = {}
        for number, group in enumerate(groups, 1):
            shard, header, extents, size = shard_name(number, len(groups)), [], [], 0
            for name in group:
                header.append(Tensor(name, tensors[name].dtype, tensors[name].shape, size, shard))
                if header[-1].dtype.startswith(("F8_E4M3", "F8_E5M2")):
                    refuse_tiny_matrices(header[-1])
                extents += extents_of(tensors[name], size)
                size += tensors[name].size
            self.sizes[shard], self._headers[shard] = size, tuple(header)
            self._extents[shard] = extents
            self._real[shard] = sorted(
                {*lists, *(p.file for n in group for p in tensors[n].pieces)}
            )

    def _resolve(self, name: str) -> tuple[Files, str]:
        return self._files, ""  # no one file holds a shard, so messages name the folder

    def _by_member(self, names: Collection[str]) -> Iterator[tuple[Files, list[str]]]:
        yield self._files, sorted({real for name in names for real in self._real[name]})

    def _digest(self, describe: Callable[[str], str], name: str) -> str:
        texts = [describe(real) for real in self._real[name]]
        digest = hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:32]
        return f"from files that give {digest}" if any(texts) else ""

    def fingerprint(self, name: str) -> str:
        return self._digest(self._files.fingerprint, name)

    def identity(self, name: str) -> str:
        return self._digest(self._files.identity, name)

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        return PiecesReader(self._files, self._extents[name], self._checksums, spans, stop)

    def remote_bytes(self, names: Collection[str]) -> int:
        return sum(self.sizes[name] for name in names if self._files.remote_bytes(self._real[name]))

    def header(self, name: str, stop: Event | None = None) -> Sequence[Tensor]:
        return self._headers[name]
