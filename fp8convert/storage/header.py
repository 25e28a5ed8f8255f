"""The safetensors header: a little-endian u64, that many bytes of JSON, then the tensors' data."""

import json
import re
from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import accumulate, chain
from json.encoder import encode_basestring
from math import prod
from operator import itemgetter
from typing import Any

from fp8convert.errors import BrokenCheckpoint
from fp8convert.storage.tensors import DTYPE_BITS, Tensor

MAX_HEADER_BYTES = 100_000_000  # the official reader's limit
MAX_DIMENSIONS = 64  # numpy's limit
_FIRST_READ = 1 << 17  # holds most headers, which saves a remote source a second request
_METADATA = '"__metadata__":{"format":"pt"}'


class _Broken(ValueError):
    """The header breaks a rule of the format. The message says which."""


def read_header(
    head: Callable[[int], bytes], file_size: int, label: str, file: str = ""
) -> list[Tensor]:
    """Return a file's tensors in the order of their data. `head(n)` reads its first n bytes."""
    start = head(min(_FIRST_READ, file_size))
    if start.startswith(b"version https://git-lfs"):
        raise BrokenCheckpoint(f"{label} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    data_start = 8 + int.from_bytes(start[:8], "little")
    try:
        if data_start - 8 > MAX_HEADER_BYTES:
            raise _Broken(f"it claims to be longer than {MAX_HEADER_BYTES:,} bytes")
        if data_start > file_size:
            raise _Broken(f"the file ends inside it, after {file_size:,} bytes")
        text = (start if data_start <= len(start) else head(data_start))[8:data_start]
        tensors = _parse(text, data_start, file)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, _Broken) else "it is not JSON in UTF-8"
        raise BrokenCheckpoint(
            f"{label} has a broken safetensors header: {cause}. Download or save it again."
        ) from error
    end = tensors[-1].offset + tensors[-1].size if tensors else data_start
    if end != file_size:
        fault = "is cut short" if file_size < end else "has bytes after its last tensor"
        raise BrokenCheckpoint(
            f"{label} {fault}: it has {file_size:,} bytes, and its header describes {end:,}. "
            "Download or save it again."
        )
    for tensor in tensors:
        # In other dtypes, only fused experts are split up.
        if len(tensor.shape) > 2 and tensor.dtype in ("F8_E4M3", "F8_E5M2"):
            refuse_tiny_matrices(tensor)
    return tensors


def refuse_tiny_matrices(stack: Tensor) -> None:
    """Refuse a stack of many tiny matrices, which would cost far more than its size suggests."""
    count, weights = prod(stack.shape[:-2]), prod(stack.shape[-2:])
    if count > max(16, 4 * weights):  # 256 experts may be as small as 8x8
        raise BrokenCheckpoint(
            f"{stack.name} {list(stack.shape)} is a stack of {count:,} "
            f"{'tiny' if weights else 'empty'} matrices, which no model's weights are. Save the "
            "model again, with its weights gathered from every rank."
        )


def _parse(text: bytes, data_start: int, file: str) -> list[Tensor]:
    # The official reader rejects -0 as a float. The slow hook is used only if the text has one.
    integers = (lambda digits: -1 if digits == "-0" else int(digits)) if b"-0" in text else None
    entries = json.loads(text.decode(), parse_int=integers)
    if not isinstance(entries, dict):
        raise _Broken("it is not a JSON object")
    # json keeps only the last of two equal keys. None was lost if each colon has its key.
    keys = len(entries) + sum([len(entry) for entry in entries.values() if type(entry) is dict])
    if keys != text.count(b":"):
        json.loads(text.decode(), object_pairs_hook=_refuse_repeats)
    metadata = entries.pop("__metadata__", None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    ):
        raise _Broken("its metadata does not map strings to strings")
    # This refuses a lone surrogate, which JSON can hold but UTF-8 cannot.
    "".join(chain(entries, *(metadata or {}).items())).encode()
    placed = [_tensor(name, entry, data_start, file) for name, entry in entries.items()]
    placed.sort(key=itemgetter(0, 1))
    last = 0
    for begin, end, tensor in placed:
        if begin != last:
            raise _Broken(f"{tensor.name} overlaps another tensor, or follows a hole")
        last = end
    return [tensor for _, _, tensor in placed]


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _Broken(f"it names {Counter(key for key, _ in pairs).most_common(1)[0][0]} twice")


def _tensor(name: str, entry: Any, data_start: int, file: str) -> tuple[int, int, Tensor]:
    """Validate one header entry, and return its data offsets and its tensor."""
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        valid_offsets = type(begin) is type(end) is int and begin >= 0 and 0 <= end < 1 << 63
        if type(shape) is not list or not valid_offsets:
            raise TypeError
        dtype, sides, bits = _checked(dtype, *shape)
    except _Broken as error:
        raise _Broken(f"{name} {error}") from None
    except (KeyError, TypeError, ValueError):
        raise _Broken(f"{name} lacks a valid dtype, shape or data_offsets") from None
    if bits != (end - begin) * 8:
        raise _Broken(f"{name} has {end - begin:,} bytes, which is not {dtype} {shape}")
    if len(entry) > 3:  # the official reader ignores extra keys, but only if it can parse them
        text = json.dumps(entry, allow_nan=False, ensure_ascii=False).encode()
        if text.count(b"[") + text.count(b"{") > 100 or re.search(rb"\d{300}", text):
            raise _Broken(f"{name} has other keys, which are too deep or too large")
    return begin, end, Tensor(name, dtype, sides, data_start + begin, file)


@lru_cache(maxsize=1024, typed=True)  # a model has many tensors, which then share a few shapes
def _checked(dtype: Any, *shape: Any) -> tuple[str, tuple[int, ...], int]:
    """Return a dtype and a shape with their size in bits. Raise TypeError if one is malformed."""
    if not (type(dtype) is str and all(type(n) is int and 0 <= n < 1 << 63 for n in shape)):
        raise TypeError
    if dtype not in DTYPE_BITS:
        raise _Broken(f"has the unknown dtype {dtype}")
    if len(shape) > MAX_DIMENSIONS:
        raise _Broken(f"has more than {MAX_DIMENSIONS} dimensions")
    if 0 in shape and prod(filter(None, shape)) >= 1 << 63:
        raise _Broken("is empty, but its shape overflows")
    return dtype, shape, int(prod(shape)) * DTYPE_BITS[dtype]


class Layout:
    """Where tensors go in a new file."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        # Wide dtypes go first, as in the official writer, so that every tensor is aligned.
        by_width = defaultdict[int, list[Tensor]](list)
        for tensor in sorted(tensors):
            by_width[DTYPE_BITS[tensor.dtype]].append(tensor)
        ordered = [tensor for bits in sorted(by_width, reverse=True) for tensor in by_width[bits]]
        entries = [_entry(tensor.dtype, tensor.shape) for tensor in ordered]
        self.names = [tensor.name for tensor in ordered]
        self._texts = [text for text, _ in entries]
        self._edges = array("Q", accumulate([size for _, size in entries], initial=0))
        self.data_size = self._edges[-1]
        self.start = 8 + self._header_size()
        self.size = self.start + self.data_size

    def _header_size(self) -> int:
        """Count what `header` writes. A plan needs no more, and this is quicker."""
        names = encode_basestring("".join(self.names))[1:-1]
        # Each edge but the first and the last is written twice.
        digits = sum(len(self._edges) - bisect_left(self._edges, 10**n) for n in range(1, 19))
        edges = 2 * (len(self._edges) + digits) - len(f"0{self.data_size}")
        texts = sum(map(len, self._texts)) + len(',"",]}') * len(self.names)
        size = len(f"{{{_METADATA}}}") + len(names.encode()) + texts + edges
        return size + -size % 8

    def offsets(self) -> dict[str, int]:
        return dict(zip(self.names, [self.start + edge for edge in self._edges], strict=False))

    def header(self) -> bytes:
        edges = list(map(str, self._edges))
        rows = zip(map(encode_basestring, self.names), self._texts, edges, edges[1:], strict=False)
        entries = [f",{name}{text}{begin},{end}]}}" for name, text, begin, end in rows]
        text = f"{{{_METADATA}{''.join(entries)}}}".encode()
        return (self.start - 8).to_bytes(8, "little") + text.ljust(self.start - 8)


@lru_cache(maxsize=1024)
def _entry(dtype: str, shape: tuple[int, ...]) -> tuple[str, int]:
    """Return an entry's text between its name and its offsets, and the size of its tensor."""
    text = f':{{"dtype":"{dtype}","shape":[{",".join(map(str, shape))}],"data_offsets":['
    return text, Tensor("", dtype, shape).size
