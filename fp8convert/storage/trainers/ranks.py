"""verl's FSDP checkpoints: each rank's `torch.save` of its DTensors or ShardedTensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import some
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.trainers.archives import Archive, dtype_named, read_archive, size_of
from fp8convert.storage.trainers.names import setting
from fp8convert.storage.trainers.pickles import Call, fields_of, parsing
from fp8convert.storage.trainers.pieces import Key, Piece, Pieced, Shape, Unread, shape_of
from fp8convert.storage.trainers.replicas import check_replicas

RANK = re.compile(r"model_world_size_([1-9]\d{0,4})_rank_(\d{1,5})\.pt")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


class _RankShare(NamedTuple):
    """What one rank has of a tensor."""

    dtype: str
    shape: Shape  # of the whole tensor
    pieces: tuple[Piece, ...]
    plain: bool = False
    coordinate: Shape = ()  # of a DTensor's rank in its mesh
    axes: tuple[int | None, ...] = ()  # for each dimension of the mesh, the one that it splits


def is_distributed(tensor: Call) -> bool:
    match tensor:
        case Call("_rebuild_from_type_v2", (_, "DTensor" | "ShardedTensor", _, _)):
            return True
    return False


def read_ranks(files: Files, config: Document, unread: Unread) -> dict[Key, Pieced]:
    counts = (setting(config, key) for key in _EXPERT_COUNTS)
    experts = next((count for count in counts if type(count) is int), None)
    parts = defaultdict[Key, list[_RankShare]](list)
    for name in _rank_files(files):
        with parsing(label := files.label(name)):
            archive = read_archive(files, name)
            for key, tensor in archive.entries(unread):
                parts[key].append(_part(archive, tensor, f"{'.'.join(key)} in {label}"))
    with parsing(files.label()):
        return {
            key: _joined(files, shares, ".".join(key), experts) for key, shares in parts.items()
        }


def _rank_files(files: Files) -> list[str]:
    worlds = sorted({int(found[1]) for found in map(RANK.fullmatch, files.sizes) if found})
    if len(worlds) > 1:
        raise BrokenCheckpoint(
            f"{files.label()} has the files of saves with {worlds[0]} and {worlds[1]} ranks. "
            "Remove the stale ones, or run `convert` with --leave-out 'model_world_size_N_*'."
        )
    names = [f"model_world_size_{worlds[0]}_rank_{rank}.pt" for rank in range(worlds[0])]
    if missing := [name for name in names if name not in files.sizes]:
        raise BrokenCheckpoint(
            f"{files.label()} lacks {some(missing)}. Copy the files of every rank, from every "
            "node, into that folder."
        )
    return names


def _part(archive: Archive, tensor: Call, label: str) -> _RankShare:
    if not is_distributed(tensor):
        piece = archive.piece(tensor)
        return _RankShare(piece.dtype, piece.shape, (piece,), plain=True)
    _, kind, (_, dtype, shape, *_), state = tensor.arguments
    dtype, shape = dtype_named(dtype), size_of(shape)
    if kind == "ShardedTensor":
        shards = (shard.fields for shard in state[0])
        placed = (
            (shard["tensor"], size_of(shard["metadata"].fields["shard_offsets"]))
            for shard in shards
        )
        return _RankShare(
            dtype, shape, tuple(archive.piece(t)._replace(start=at) for t, at in placed)
        )
    spec = fields_of(state)["_spec"].fields
    coordinate = shape_of(spec["mesh"].fields["_coordinate_on_dim"])
    orders = [shape_of(entry.arguments[1]) for entry in spec.get("shard_order") or ()]
    names = [cut.name for cut in spec["placements"]]
    other = next((name for name in names if name not in ("Shard", "Replicate")), None)
    if isinstance(other, str) or any(list(order) != sorted(order) for order in orders):
        raise Fp8ConvertError(
            f"{label} has the placement {other or 'Shard in another order'}, which is not put "
            "together. Save the model with torch.distributed.checkpoint."
        )
    if other is not None or len(names) != len(coordinate):
        raise ValueError("a DTensor's placements do not fit its mesh")
    axes = (
        range(len(shape))[cut.fields["dim"]] if cut.name == "Shard" else None
        for cut in spec["placements"]
    )
    local = archive.piece(fields_of(state)["_local_tensor"])
    return _RankShare(dtype, shape, (local,), False, coordinate, tuple(axes))


def _joined(files: Files, parts: Sequence[_RankShare], name: str, experts: int | None) -> Pieced:
    first, label = parts[0], f"{name} in {files.label()}"
    if len({(part.dtype, part.shape, part.axes, part.plain) for part in parts}) > 1:
        raise BrokenCheckpoint(
            f"The ranks disagree about {label}. Copy the files of every rank of one save into "
            "one folder, or save it again."
        )
    # How a mesh pickles its shape changes with torch's version, but every rank is here.
    mesh = [max(places) + 1 for places in zip(*(part.coordinate for part in parts), strict=True)]
    groups = _groups_of_experts(parts, name, experts, label)
    pieces, met = [], Counter[Shape]()
    for part in parts:
        before = met[part.coordinate] * first.shape[0] if groups > 1 else 0
        met[part.coordinate] += 1
        for piece in _placed(part, mesh, label):
            start = (piece.start[0] + before, *piece.start[1:]) if before else piece.start
            pieces.append(piece._replace(start=start))
    shape = (first.shape[0] * groups, *first.shape[1:]) if groups > 1 else first.shape
    whole = Pieced.of(first.dtype, shape, pieces, label)
    check_replicas(files, pieces, label)
    return whole


def _groups_of_experts(
    parts: Sequence[_RankShare], name: str, experts: int | None, label: str
) -> int:
    """Return among how many groups of ranks expert parallelism split a tensor, or 1.

    VeOmni gives each group a slice of the experts as if that were the whole tensor, on a mesh of
    its own. Of the ranks with one coordinate, the lower has the earlier experts.
    """
    first, groups = parts[0], len(parts) // len({part.coordinate for part in parts})
    on_a_mesh = first.plain or first.coordinate
    if groups == 1 or ".experts." not in name or len(first.shape) < 2 or not on_a_mesh:
        return 1
    if experts is None and len(first.shape) == 3:
        raise Fp8ConvertError(
            f"Several ranks have {label} as if it were whole, as with expert parallelism, and no "
            "config gives the number of experts. Add --config-from with the model that was trained."
        )
    is_stack = not re.search(r"\.experts\.\d", name)
    return groups if is_stack and first.shape[0] * groups == experts else 1


def _placed(part: _RankShare, mesh: Sequence[int], label: str) -> Iterator[Piece]:
    """Split as `torch.chunk` does, along each dimension of the mesh in turn."""
    if not part.axes:
        yield from part.pieces
        return
    start, shape = [0] * len(part.shape), list(part.shape)
    for axis, index, count in zip(part.axes, part.coordinate, mesh, strict=True):
        if axis is not None:
            step = -(-shape[axis] // count)
            start[axis] += index * step
            shape[axis] = max(min(step, shape[axis] - index * step), 0)
    (piece,) = part.pieces
    if piece.size and piece.shape != tuple(shape):
        raise BrokenCheckpoint(
            f"{label} has a piece of {list(piece.shape)} in {piece.file}, where its placement "
            f"gives {shape}. Copy the files of every rank of one save into one folder."
        )
    yield piece._replace(start=tuple(start))
