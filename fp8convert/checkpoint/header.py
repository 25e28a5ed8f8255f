"""The safetensors header: a little-endian u64, that many bytes of JSON, then the tensors' data."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from fp8convert.errors import Fp8ConvertError

MAX_HEADER_BYTES = 100_000_000  # the official reader's limit
MAX_DIMENSIONS = 64  # numpy's
_FIRST_READ = 1 << 17  # holds most headers, which saves a remote source a second request

DTYPE_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # from the start of its file

    @property
    def size(self) -> int:
        return prod(self.shape) * DTYPE_BITS[self.dtype] // 8


class _Broken(ValueError):
    """A rule of the format that a header breaks."""


def read_header(head: Callable[[int], bytes], file_size: int, label: str) -> tuple[Tensor, ...]:
    """A file's tensors in the order of their data. `head(n)` gives its first n bytes."""
    start = head(min(_FIRST_READ, file_size))
    if start.startswith(b"version https://git-lfs"):
        raise Fp8ConvertError(f"{label} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    data_start = 8 + int.from_bytes(start[:8], "little")
    try:
        if data_start - 8 > MAX_HEADER_BYTES:
            raise _Broken(f"it claims to be longer than {MAX_HEADER_BYTES:,} bytes")
        if data_start > file_size:
            raise _Broken(f"the file ends inside it, after {file_size:,} bytes")
        text = (start if data_start <= len(start) else head(data_start))[8:data_start]
        tensors = _parse(text, data_start)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, _Broken) else "it is not JSON in UTF-8"
        raise Fp8ConvertError(
            f"{label} has a broken safetensors header: {cause}. Download or save it again."
        ) from error
    end = data_start + sum(tensor.size for tensor in tensors)
    if end != file_size:
        fault = "is cut short" if file_size < end else "has bytes after its last tensor"
        raise Fp8ConvertError(
            f"{label} {fault}: it has {file_size:,} bytes, and its header describes {end:,}. "
            "Download or save it again."
        )
    return tensors


def _parse(text: bytes, data_start: int) -> tuple[Tensor, ...]:
    entries = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    if not isinstance(entries, dict):
        raise _Broken("it is not a JSON object")
    metadata = entries.pop("__metadata__", None)
    if metadata is not None and not (
        isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())
    ):
        raise _Broken("its metadata does not map strings to strings")
    tensors = [_tensor(name, entry, data_start) for name, entry in entries.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.size))
    end = data_start
    for tensor in tensors:
        if tensor.offset != end:
            raise _Broken(f"{tensor.name} overlaps another tensor, or follows a hole")
        end += tensor.size
    return tuple(tensors)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise _Broken(f"it names {Counter(key for key, _ in pairs).most_common(1)[0][0]} twice")
    return entries


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
    name.encode()  # JSON can spell half a surrogate pair, which is no text
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)
        ):
            if dtype not in DTYPE_BITS:
                raise _Broken(f"{name} has the unknown dtype {dtype}")
            if len(shape) > MAX_DIMENSIONS:
                raise _Broken(f"{name} has more than {MAX_DIMENSIONS} dimensions")
            if prod(shape) * DTYPE_BITS[dtype] != (end - begin) * 8:
                raise _Broken(f"{name} has {end - begin:,} bytes, which is not {dtype} {shape}")
            return Tensor(name, dtype, tuple(shape), data_start + begin)
    raise _Broken(f"{name} lacks a valid dtype, shape or data_offsets")


def lay_out(tensors: Iterable[Tensor]) -> tuple[bytes, dict[str, int]]:
    """The start of a file that holds these tensors, and the offset of each in that file."""
    # Wide dtypes first, as the official writer has them: every tensor is then aligned.
    ordered = sorted(tensors, key=lambda tensor: (-DTYPE_BITS[tensor.dtype], tensor.name))
    entries: dict[str, Any] = {}
    end = 0
    for tensor in ordered:
        span = end, (end := end + tensor.size)
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    header = {"__metadata__": {"format": "pt"}, **entries}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    return head, {name: len(head) + entry["data_offsets"][0] for name, entry in entries.items()}
