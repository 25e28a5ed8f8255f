"""`torch.distributed.checkpoint`: `.metadata` lists pieces, which lie in `.distcp` files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import some
from fp8convert.storage.files import Files
from fp8convert.storage.header import read_header
from fp8convert.storage.local import LocalFiles
from fp8convert.storage.trainers.archives import dtype_named, read_archive, size_of
from fp8convert.storage.trainers.names import is_training_state
from fp8convert.storage.trainers.pickles import MAX_PICKLE_BYTES, parsing, unpickle
from fp8convert.storage.trainers.pieces import (
    Key,
    Member,
    Piece,
    Pieced,
    Shape,
    Unread,
    dense_strides,
    shape_of,
)

METADATA = ".metadata"
_MAX_HEAD = 4096  # torch writes about 700 bytes before a piece's values


class _Chunk(NamedTuple):
    offset: int
    length: int
    key: Key
    start: Shape
    shape: Shape


def read_distcp(files: Files, folder: str, unread: Unread) -> dict[Key, Pieced]:
    """`folder` is "" or ends with a slash."""
    if not isinstance(files, LocalFiles):
        raise Fp8ConvertError(
            f"{files.label()} is a distributed checkpoint, which would take a request for every "
            f"piece. Run `hf download {files.label()}`, and give the folder that it prints."
        )
    if not files.add_hidden(name := folder + METADATA):
        raise BrokenCheckpoint(
            f"{files.label(name)} is missing. torch writes it last, and `cp *` leaves it out. "
            "Copy it too, or save the checkpoint again, with use_collectives=True."
        )
    with parsing(files.label(name)):
        tensors, chunks = _read_metadata(files, name, unread)
    if missing := sorted(file for file in chunks if folder + file not in files.sizes):
        raise BrokenCheckpoint(
            f"{files.label(folder)} lacks {some(missing)}, which its {METADATA} names. Copy the "
            "files of every rank, from every node, into that folder."
        )
    pieces = defaultdict[Key, list[Piece]](list)
    for file, in_file in chunks.items():
        files.prefetch(
            folder + file, ((chunk.offset, chunk.offset + _MAX_HEAD) for chunk in in_file)
        )
        with parsing(files.label(folder + file)):
            read = _in_safetensors if _is_safetensors(files, folder + file, in_file[0]) else _pieces
            for key, piece in read(files, folder + file, sorted(in_file)):
                pieces[key].append(piece)
    return {
        key: Pieced.of(dtype, shape, pieces[key], f"{'.'.join(key)} in {files.label(folder)}")
        for key, (dtype, shape) in tensors.items()
    }


def _read_metadata(
    files: Files, name: str, unread: Unread
) -> tuple[dict[Key, tuple[str, Shape]], dict[str, list[_Chunk]]]:
    """Return each tensor's dtype and shape, and the chunks in each file."""
    if files.sizes[name] > MAX_PICKLE_BYTES:
        raise ValueError("it is too large")
    metadata = unpickle(files.head(name, files.sizes[name]), files.label(name))[0].fields
    stored = {}
    for index, place in metadata["storage_data"].items():
        if (start := index.fields.get("offset")) is not None:
            stored[_text(index.fields["fqn"]), size_of(start)] = place.fields
    paths = metadata.get("planner_data") or {}
    tensors, chunks = {}, defaultdict[str, list[_Chunk]](list)
    for flat, entry in metadata["state_dict_metadata"].items():
        if entry.name != "TensorStorageMetadata" or is_training_state(_text(flat)):
            unread[(_text(flat),)] = None
            continue
        key = tuple(map(_text, paths.get(flat, [flat])))
        if not key or ".".join(key) != flat:
            key = (flat,)
        tensors[key] = (
            dtype_named(entry.fields["properties"].state[0]),
            size_of(entry.fields["size"]),
        )
        for chunk in entry.fields["chunks"]:
            start, shape = size_of(chunk.fields["offsets"]), size_of(chunk.fields["sizes"])
            if 0 in shape:
                continue
            place = stored[flat, start]
            if transforms := place.get("transform_descriptors"):
                raise Fp8ConvertError(
                    f"{files.label(name)} says that the tensors went through "
                    f"{some(list(map(_text, transforms)))}, so they cannot be read in strips. "
                    "Save the checkpoint without extensions."
                )
            offset, length = shape_of([place["offset"], place["length"]])
            chunks[_text(place["relative_path"])].append(_Chunk(offset, length, key, start, shape))
    return tensors, chunks


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise ValueError("a name is no string")
    return str(value)


def _pieces(files: Files, name: str, chunks: Sequence[_Chunk]) -> Iterator[tuple[Key, Piece]]:
    """Each chunk is a `torch.save`. Those of one shape begin alike, so most need no parsing."""
    known: dict[tuple[int, Shape], tuple[bytearray, Piece]] = {}
    with closing(files.open(name)) as reader:
        for offset, length, key, start, shape in chunks:
            if offset + length > files.sizes[name]:
                raise ValueError("it is cut short")
            head, piece = known.get((length, shape), (bytearray(), None))
            if not piece or reader.read(len(head), offset) != head:
                archive = read_archive(files, name, (offset, offset + length))
                piece = archive.piece(archive.content)
                if piece.shape != shape:
                    raise ValueError(f"{'.'.join(key)} has another shape in it than in {METADATA}")
                if archive.pickle_end <= piece.offset <= offset + _MAX_HEAD:
                    head = reader.read(piece.offset - offset, offset)
                    known[length, shape] = head, piece
                yield key, piece._replace(start=start)
            else:
                at = offset + len(head)
                member = piece.member and _moved(piece.member, at - piece.offset)
                yield key, piece._replace(offset=at, start=start, member=member)


def _moved(member: Member, by: int) -> Member:
    return Member(member.start + by, member.end + by, crc=None)


def _is_safetensors(files: Files, name: str, chunk: _Chunk) -> bool:
    """A safetensors header starts with its length and a brace, and an archive with a version."""
    if chunk.offset + 9 > files.sizes[name]:
        raise ValueError("it is cut short")
    with closing(files.open(name)) as reader:
        return reader.read(9, chunk.offset)[4:] == b"\0\0\0\0{"


def _in_safetensors(
    files: Files, name: str, chunks: Sequence[_Chunk]
) -> Iterator[tuple[Key, Piece]]:
    """With `SerializationFormat.SAFETENSORS`, all chunks share one header, which ends the file."""
    first, label = chunks[0].offset, files.label(name)
    with closing(files.open(name)) as reader:
        size = files.sizes[name] - first
        header = read_header(lambda count: bytes(reader.read(count, first)), size, label)
    tensors = {tensor.name: tensor for tensor in header}
    for _, _, key, start, shape in chunks:
        tensor = tensors.pop(".".join(key), None)
        if not tensor or tensor.shape != shape:
            raise BrokenCheckpoint(
                f"{label} lacks a piece of {'.'.join(key)} that {METADATA} names. In safetensors, "
                "torch keeps only one piece of a tensor for each file. If this file is of that "
                "save, save it again with the default serialization_format."
            )
        at = first + tensor.offset
        yield key, Piece(name, at, tensor.dtype, shape, dense_strides(shape), start)
