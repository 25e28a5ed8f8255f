"""`torch.distributed.checkpoint`: `.metadata` lists pieces, which lie in `.distcp` files."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import some
from fp8convert.storage.files import Files, Reader
from fp8convert.storage.header import read_header
from fp8convert.storage.local import LocalFiles
from fp8convert.storage.trainers.archives import read_archive
from fp8convert.storage.trainers.names import is_training_state
from fp8convert.storage.trainers.pickles import (
    MAX_PICKLE_BYTES,
    dtype_of,
    parsing,
    shape_of,
    text_of,
    unpickle,
)
from fp8convert.storage.trainers.pieces import (
    Key,
    Member,
    Piece,
    Pieced,
    Shape,
    Unread,
    check_present,
    dense_strides,
    join,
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
        tensors, by_file = _read_metadata(files, folder, unread)
    check_present(files, sorted(by_file))
    pieces = defaultdict[Key, list[Piece]](list)
    for name, chunks in by_file.items():
        chunks.sort()
        files.prefetch(name, ((chunk.offset, chunk.offset + _MAX_HEAD) for chunk in chunks))
        with parsing(files.label(name)), closing(files.open(name)) as reader:
            if any(chunk.offset + max(chunk.length, 9) > files.sizes[name] for chunk in chunks):
                raise ValueError("it is cut short")
            # A safetensors header starts with its length and a brace, an archive with a version.
            is_safetensors = reader.read(9, chunks[0].offset)[4:] == b"\0\0\0\0{"
            read = _in_safetensors if is_safetensors else _in_archives
            for key, piece in read(files, name, reader, chunks):
                pieces[key].append(piece)
    return {key: join(files, key, *whole, pieces[key]) for key, whole in tensors.items()}


def _read_metadata(
    files: Files, folder: str, unread: Unread
) -> tuple[dict[Key, tuple[str, Shape]], dict[str, list[_Chunk]]]:
    """Return each tensor's dtype and shape, and the chunks in each file."""
    name = folder + METADATA
    if files.sizes[name] > MAX_PICKLE_BYTES:
        raise ValueError("it is too large")
    metadata = unpickle(files.head(name, files.sizes[name]), files.label(name))[0].fields
    stored = {}
    for index, place in metadata["storage_data"].items():
        if (start := index.fields.get("offset")) is not None:
            stored[text_of(index.fields["fqn"]), shape_of(start)] = place.fields
    paths = metadata.get("planner_data") or {}
    tensors, chunks = {}, defaultdict[str, list[_Chunk]](list)
    for flat, entry in metadata["state_dict_metadata"].items():
        if entry.name != "TensorStorageMetadata" or is_training_state(text_of(flat)):
            unread[(text_of(flat),)] = None
            continue
        key = tuple(map(text_of, paths.get(flat, [flat])))
        if not key or ".".join(key) != flat:
            key = (flat,)
        tensors[key] = dtype_of(entry.fields["properties"].state[0]), shape_of(entry.fields["size"])
        for chunk in entry.fields["chunks"]:
            start, shape = shape_of(chunk.fields["offsets"]), shape_of(chunk.fields["sizes"])
            if 0 in shape:
                continue
            place = stored[flat, start]
            if transforms := place.get("transform_descriptors"):
                raise Fp8ConvertError(
                    f"{files.label(name)} says that the tensors went through "
                    f"{some(list(map(text_of, transforms)))}, so they cannot be read in strips. "
                    "Save the checkpoint without extensions."
                )
            offset, length = shape_of([place["offset"], place["length"]])
            file = folder + text_of(place["relative_path"])
            chunks[file].append(_Chunk(offset, length, key, start, shape))
    return tensors, chunks


def _in_archives(
    files: Files, name: str, reader: Reader, chunks: Sequence[_Chunk]
) -> Iterator[tuple[Key, Piece]]:
    """Each chunk is a `torch.save`. Those of one shape begin alike, so most need no parsing."""
    known: dict[tuple[int, Shape], tuple[bytearray, Piece]] = {}
    for offset, length, key, start, shape in chunks:
        head, piece = known.get((length, shape), (bytearray(), None))
        if piece and reader.read(len(head), offset) == head:
            by, old = offset + len(head) - piece.offset, piece.member
            member = old and Member(old.start + by, old.end + by, crc=None)
            yield key, piece._replace(offset=piece.offset + by, start=start, member=member)
            continue
        archive = read_archive(files, name, (offset, offset + length))
        piece = archive.piece(archive.content)
        if piece.shape != shape:
            raise ValueError(f"{'.'.join(key)} has another shape in it than in {METADATA}")
        if archive.pickle_end <= piece.offset <= offset + _MAX_HEAD:
            known[length, shape] = reader.read(piece.offset - offset, offset), piece
        yield key, piece._replace(start=start)


def _in_safetensors(
    files: Files, name: str, reader: Reader, chunks: Sequence[_Chunk]
) -> Iterator[tuple[Key, Piece]]:
    """With `SerializationFormat.SAFETENSORS`, all chunks share one header, which ends the file."""
    first, label = chunks[0].offset, files.label(name)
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
