"""What `torch.save` writes: a pickle, and the storages that its tensors are views of."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from math import prod
from typing import Any, NamedTuple

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.storage.files import Files, Span
from fp8convert.storage.tensors import DTYPE_BITS
from fp8convert.storage.trainers.names import is_training_state
from fp8convert.storage.trainers.pickles import (
    DTYPES,
    MAX_PICKLE_BYTES,
    RESAVE,
    Call,
    contents_of,
    dtype_of,
    is_foreign,
    may_make_weights,
    not_allowed,
    shape_of,
    text_of,
    unpickle,
)
from fp8convert.storage.trainers.pieces import Key, Member, Piece, Unread, reach

_STORAGES = {kind: dtype for dtype, kind in DTYPES.values() if kind} | {"UntypedStorage": "U8"}
_ZIP = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # ends with the lengths of a name and of padding
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_HEAD = 1 << 24  # holds the pickles of 100,000 tensors
_REQUESTS_AT_ONCE = 8
_MAX_REPEATED = 1 << 20  # values in a view that repeats them, as `expand` gives
_MAX_NESTING = 8


class Storage(NamedTuple):
    key: str
    dtype: str


class Archive(NamedTuple):
    file: str
    content: Any
    storages: Mapping[str, Member]  # in the file
    pickle_end: int

    def entries(self, unread: Unread) -> Iterator[tuple[Key, Call]]:
        """Yield the tensors of a state dict and of those inside it. The rest goes in `unread`."""
        if (top := _as_dict(self.content)) is None:
            kind = self.content.name if isinstance(self.content, Call) else None
            held = f"an object of {str(kind)[:200]}" if is_foreign(kind) else "a lone value"
            raise Fp8ConvertError(f"{self.file} holds {held}, and no state dict. {RESAVE}")
        ahead: list[tuple[Key, dict[Any, Any]]] = [((), top)]
        seen, searched = {id(top)}, set[int]()
        for path, state in ahead:
            for name, value in state.items():
                key = (*path, _shown(name))
                # An optimizer numbers the parameters in its `state`.
                is_numbered = not isinstance(name, str) and path[-1:] == ("state",)
                if is_numbered or is_training_state(".".join(key)):
                    unread[path if is_numbered else key] = None
                elif _is_tensor(value):
                    yield key, value
                elif (inner := _as_dict(value)) is None or len(path) == _MAX_NESTING:
                    unread[key] = _why_unreadable(value, searched)
                elif id(inner) not in seen:
                    seen.add(id(inner))
                    ahead.append((key, inner))

    def piece(self, tensor: Any) -> Piece:
        """Locate a plain tensor, which may be a parameter or have attributes."""
        is_parameter = _is_parameter(tensor)
        match tensor:
            case Call("_rebuild_parameter" | "_rebuild_parameter_with_state", (data, *_)):
                tensor = data
            case Call("_rebuild_from_type_v2", (function, "Tensor", arguments, _)):
                tensor = Call(function, arguments)
        match tensor:
            case Call("_rebuild_tensor_v2", (Storage(key, dtype), at, shape, strides, _, _, *bits)):
                pass
            case Call("_rebuild_tensor_v3", (Storage(key), at, shape, strides, _, _, kind, *bits)):
                dtype = dtype_of(kind)
            case _:
                raise ValueError("an entry is no plain tensor")
        if any(bits):
            raise ValueError("a tensor is a negated or conjugated view")
        (at,), shape, strides = shape_of([at]), shape_of(shape), shape_of(strides)
        member, itemsize = self.storages[key], DTYPE_BITS[dtype] // 8
        count, stored = prod(shape), reach(shape, strides)
        if count and member.start + (at + stored) * itemsize > member.end:
            raise ValueError("a tensor reaches past the end of its storage")
        if count > max(stored, _MAX_REPEATED):
            raise ValueError(f"a tensor of {count:,} values has only {stored:,} stored")
        offset, corner = member.start + at * itemsize, (0,) * len(shape)
        checked = member if member.crc else None
        return Piece(self.file, offset, dtype, shape, strides, corner, checked, is_parameter)


def _shown(key: Any) -> str:
    is_short = isinstance(key, float) or (isinstance(key, int) and key.bit_length() < 64)
    return text_of(str(key)) if is_short or isinstance(key, str) else "?"


def _is_tensor(value: Any) -> bool:
    is_call = isinstance(value, Call) and isinstance(value.name, str)
    return is_call and value.name.startswith("_rebuild_") and not _foreign_kind(value)


def _is_parameter(value: Any) -> bool:
    return _is_tensor(value) and value.name.startswith("_rebuild_parameter")


def _foreign_kind(call: Call) -> str | None:
    """Return a tensor's class or dtype if it is one that we do not read, such as a complex one."""
    match call:
        case (
            Call("_rebuild_from_type_v2", (_, kind, *_))
            | Call("_rebuild_tensor_v2", (Storage(_, kind), *_))
            | Call("_rebuild_tensor_v3", (_, _, _, _, _, _, kind, *_))
        ) if is_foreign(kind):
            return str(kind)
    return None


def _as_dict(value: Any) -> dict[Any, Any] | None:
    """Return a dict, or the items of one of its subclasses."""
    items = value.items if isinstance(value, Call) else value
    return items if isinstance(items, dict) else None


def _why_unreadable(entry: Any, searched: set[int]) -> str | None:
    """Return why an entry that is no tensor and no state dict may hold weights, if it may."""
    calls = [value for value in contents_of(entry, searched) if isinstance(value, Call)]
    if function := next(filter(may_make_weights, calls), None):
        return f"it {not_allowed(function.name)}"
    for call in calls:
        if kind := _foreign_kind(call):
            return f"it {not_allowed(kind)}"
        match call:
            case Call("_rebuild_tensor_v2" | "_rebuild_tensor_v3", (_, _, (_, _, *_), *_)):
                return "it has matrices in a list or an object, where they have no names"
    if any(map(_is_parameter, calls)):
        return "it has parameters in a list or an object, where they have no names"
    return None


def _storage(key: Any) -> Storage:
    match key:
        # The old format has a sixth item, which torch has left None since version 0.4.
        case ("storage", str(kind), str(name), _, _, *view) if view in ([], [None]):
            return Storage(name, kind if is_foreign(kind) else _STORAGES[kind])
    raise ValueError("a tensor has no valid storage")


class _Window(io.RawIOBase):
    """A part of a file, as `zipfile` reads one. Only `read_at` counts from the file's start."""

    def __init__(self, files: Files, name: str, span: Span) -> None:
        self.files, self.name, (self.start, self.end), self._at = files, name, span, 0

    def read_at(self, at: int, size: int) -> bytes:
        if not self.start <= at <= at + size <= self.end:
            raise ValueError("it is cut short")
        if size > MAX_PICKLE_BYTES:
            raise ValueError("it has too large a pickle or directory")
        with closing(self.files.open(self.name)) as reader:
            return bytes(reader.read(size, at))

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max((0, self._at, self.end - self.start)[whence] + offset, 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        at = self.start + self._at
        data = self.read_at(at, self.end - at if size < 0 else min(size, self.end - at))
        self._at += len(data)
        return data


def read_archive(files: Files, name: str, span: Span | None = None) -> Archive:
    """Read a file, or a `span` of one, but none of its tensors' values."""
    window, label = _Window(files, name, span or (0, files.sizes[name])), files.label(name)
    head = window.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise BrokenCheckpoint(f"{label} is a Git LFS pointer, not weights. Run `git lfs pull`.")
    if head.startswith(_ZIP):
        return _read_zip(window, label)
    if head.startswith(b"\x80"):
        return _read_legacy(window, label)
    raise ValueError("it is no file of torch.save")


def _read_zip(window: _Window, label: str) -> Archive:
    try:
        with zipfile.ZipFile(window) as archive:
            records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError("its zip directory is cut short or broken") from error

    def locate(name: str) -> Member:
        record = records[name]
        if record.compress_type != zipfile.ZIP_STORED:
            raise Fp8ConvertError(
                f"{label} cannot be read in strips: it is compressed, as torch.save never "
                "leaves it. Load it with torch.load, and save it again."
            )
        header = window.read_at(window.start + record.header_offset, _LOCAL_HEADER.size)
        magic, *lengths = _LOCAL_HEADER.unpack(header)
        at = window.start + record.header_offset + len(header) + sum(lengths)
        if magic != _ZIP or at + record.file_size > window.end:
            raise ValueError("its zip directory points at no record")
        return Member(at, at + record.file_size, record.CRC)

    def read(member: Member) -> bytes:
        data = window.read_at(member.start, member.end - member.start)
        if member.crc not in (0, zlib.crc32(data)):
            raise ValueError("a record does not have the checksum that was saved with it")
        return data

    if "byteorder" in records and read(locate("byteorder")) != b"little":
        raise ValueError("it is big-endian")
    names = [name for name in records if name.startswith("data/") and name != "data/"]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        members = list((map if window.files.path else pool.map)(locate, names))
    keys = (name.removeprefix("data/") for name in names)
    pickled = locate("data.pkl")
    content, _ = unpickle(read(pickled), label, _storage, lenient=True)
    return Archive(window.name, content, dict(zip(keys, members, strict=True)), pickled.end)


def _read_legacy(window: _Window, label: str) -> Archive:
    """Before torch 1.6: five pickles, then each storage after its count of items."""
    window.seek(0)
    head, sizes = window.read(_LEGACY_HEAD), {}

    def measured(key: Any) -> Storage:
        storage = _storage(key)
        if is_foreign(storage.dtype):  # its size is not known, and so nor is the next one's place
            raise Fp8ConvertError(f"{label} {not_allowed(storage.dtype)}. {RESAVE}")
        sizes[storage.key] = shape_of([key[4]])[0] * DTYPE_BITS[storage.dtype] // 8
        return storage

    magic, at = unpickle(head, label)
    if magic != _LEGACY_MAGIC:
        raise ValueError("it is no file of torch.save")
    _, at = unpickle(head, label, at=at)  # the format's version, which never changed
    _, at = unpickle(head, label, at=at)  # the machine's; storages are little-endian on any
    content, at = unpickle(head, label, measured, at, lenient=True)
    keys, at = unpickle(head, label, at=at)
    end, storages = window.start + at, {}
    for key in map(text_of, keys):
        storages[key] = Member(end + 8, end + 8 + sizes[key], crc=0)
        end = storages[key].end
    if end != window.end:
        raise ValueError("it is cut short" if end > window.end else "it goes on after its tensors")
    return Archive(window.name, content, storages, window.start + at)
