"""Present an fp32 source as `--round-to-bf16` saw it, so that its conversion compares exactly."""

from collections.abc import Sequence
from dataclasses import replace
from threading import Event

import numpy as np

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.storage.files import Files, Reader, Span
from fp8convert.storage.listing import Listing
from fp8convert.storage.sources import JoinedFiles
from fp8convert.storage.tensors import Tensor
from fp8convert.stream.recode import round_to_bf16

# `_ROUNDED`, a digit and a file's name stand for that file's fp32 values in bf16. They begin at the
# byte that the digit gives, since a tensor need not be aligned. No real name has a NUL.
_ROUNDED = "\0"
_VALUES_AT_ONCE = 1 << 16


def was_rounded(converted: Listing) -> bool:
    return bool((converted.recorded or {}).get("round_to_bf16"))


def as_converted(source: Checkpoint, converted: Checkpoint) -> Checkpoint:
    """Round the source if the manifest says so. It is unfolded, and read from `RoundingFiles`."""
    if not was_rounded(converted.listing):
        return source

    def rounded(tensor: Tensor) -> Tensor:
        # A router's bias stays in fp32.
        stays = tensor.name in converted.tensors and converted.tensors[tensor.name].dtype == "F32"
        if tensor.dtype != "F32" or stays:
            return tensor
        index, start = divmod(tensor.offset, 4)
        file = f"{_ROUNDED}{start}{tensor.file}"
        return tensor._replace(dtype="BF16", offset=2 * index, file=file)

    parameters = {
        name: p._replace(tensor=rounded(p.tensor)) for name, p in source.parameters.items()
    }
    return replace(source, parameters=parameters)


class RoundingFiles(JoinedFiles):
    def _resolve(self, name: str) -> tuple[Files, str]:
        return super()._resolve(name[2:] if name.startswith(_ROUNDED) else name)

    def open(self, name: str, spans: Sequence[Span] = (), stop: Event | None = None) -> Reader:
        if not name.startswith(_ROUNDED):
            return super().open(name, spans, stop)
        start = int(name[1])
        stored = [(start + 2 * first, start + 2 * end) for first, end in spans]
        return _RoundingReader(super().open(name, stored, stop), start)


class _RoundingReader(Reader):
    def __init__(self, stored: Reader, start: int) -> None:
        self._stored, self._start = stored, start

    def read_into(self, buffer: memoryview, offset: int) -> None:
        values = np.frombuffer(buffer, np.uint16)
        for first in range(0, len(values), _VALUES_AT_ONCE):
            piece = values[first : first + _VALUES_AT_ONCE]
            data = self._stored.read(4 * len(piece), self._start + 2 * offset + 4 * first)
            round_to_bf16(np.frombuffer(data, np.uint32), piece)

    def close(self) -> None:
        self._stored.close()
