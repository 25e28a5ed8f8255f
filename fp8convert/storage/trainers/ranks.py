"""verl's FSDP checkpoints: each rank's `torch.save` of its DTensors or ShardedTensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.trainers.archives import Archive, read_archive
from fp8convert.storage.trainers.names import setting
from fp8convert.storage.trainers.pickles import Call, dtype_of, fields_of, parsing, shape_of
from fp8convert.storage.trainers.pieces import (
    Key,
    Piece,
    Pieced,
    Shape,
    Unread,
    check_present,
    join,
    misfit,
)

RANK = re.compile(r"model_world_size_([1-9]\d{0,4})_rank_(\d{1,5})\.pt")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")


class _RankShare(NamedTuple):
    """What one rank has of a tensor."""

    dtype: str
    shape: Shape  # of the whole tensor
    pieces: list[Piece]
    coordinate: Shape = ()  # of the rank in its mesh. A plain tensor's mesh has no dimensions.
    # The axis that each dimension of the mesh splits. None if the pieces have their places.
    axes: tuple[int | None, ...] | None = ()


def is_distributed(tensor: Call) -> bool:
    match tensor:
        case Call("_rebuild_from_type_v2", (_, "DTensor" | "ShardedTensor", _, _)):
            return True
    return False


def read_ranks(files: Files, config: Document, unread: Unread) -> dict[Key, Pieced]:
    counts = (setting(config, key) for key in _EXPERT_COUNTS)
    experts = next((count for count in counts if type(count) is int), None)
    worlds = sorted({int(found[1]) for found in map(RANK.fullmatch, files.sizes) if found})
    if len(worlds) > 1:
        raise BrokenCheckpoint(
            f"{files.label()} has the files of saves with {worlds[0]} and {worlds[1]} ranks. "
            "Remove the stale ones, or run `convert` with --leave-out 'model_world_size_N_*'."
        )
    names = [f"model_world_size_{worlds[0]}_rank_{rank}.pt" for rank in range(worlds[0])]
    check_present(files, names)
    parts = defaultdict[Key, list[_RankShare]](list)
    for rank, name in enumerate(names):
        with parsing(label := files.label(name)):
            archive = read_archive(files, name)
            for key, tensor in archive.entries(unread):
                parts[key].append(_part(archive, rank, tensor, f"{'.'.join(key)} in {label}"))
    with parsing(files.label()):
        return {key: _joined(files, key, shares, experts) for key, shares in parts.items()}


def _part(archive: Archive, rank: int, tensor: Call, label: str) -> _RankShare:
    if not is_distributed(tensor):
        piece = archive.piece(tensor)
        return _RankShare(piece.dtype, piece.shape, [piece])
    _, kind, (_, dtype, shape, *_), state = tensor.arguments
    dtype, shape = dtype_of(dtype), shape_of(shape)
    if kind == "ShardedTensor":
        pieces = []
        for shard in state[0]:
            start = shape_of(shard.fields["metadata"].fields["shard_offsets"])
            pieces.append(archive.piece(shard.fields["tensor"])._replace(start=start))
        return _RankShare(dtype, shape, pieces, (rank,), axes=None)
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
    return _RankShare(dtype, shape, [local], coordinate, tuple(axes))


def _joined(files: Files, key: Key, parts: Sequence[_RankShare], experts: int | None) -> Pieced:
    if len({(part.dtype, part.shape, part.axes) for part in parts}) > 1:
        raise misfit(files, key, "differ in dtype, whole shape or placement")
    # How a mesh pickles its shape changes with torch's version, but every rank is here.
    mesh = [max(places) + 1 for places in zip(*(part.coordinate for part in parts), strict=True)]
    first, groups = parts[0], _groups_of_experts(parts, ".".join(key), experts, files.label())
    pieces, met = [], Counter[Shape]()
    for part in parts:
        if part.axes is None:
            pieces += part.pieces
            continue
        (piece,), (start, shape) = part.pieces, _box(part.shape, part.axes, part.coordinate, mesh)
        if piece.size and list(piece.shape) != shape:
            fault = f"include {list(piece.shape)} in {piece.file}, where its placement gives"
            raise misfit(files, key, f"{fault} {shape}")
        if groups > 1:
            start[0] += met[part.coordinate] * first.shape[0]
            met[part.coordinate] += 1
        pieces.append(piece._replace(start=tuple(start)))
    whole = (first.shape[0] * groups, *first.shape[1:]) if groups > 1 else first.shape
    return join(files, key, first.dtype, whole, pieces)


def _groups_of_experts(
    parts: Sequence[_RankShare], name: str, experts: int | None, label: str
) -> int:
    """Return among how many groups of ranks expert parallelism split a tensor, or 1.

    VeOmni gives each group a slice of the experts as if that were the whole tensor, on a mesh of
    its own. Of the ranks with one coordinate, the lower has the earlier experts.
    """
    first, groups = parts[0], len(parts) // len({part.coordinate for part in parts})
    if groups == 1 or ".experts." not in name or len(first.shape) < 2:
        return 1
    if experts is None and len(first.shape) == 3:
        raise Fp8ConvertError(
            f"Several ranks have {name} in {label} as if it were whole, as with expert "
            "parallelism, and no config gives the number of experts. Add --config-from with the "
            "model that was trained."
        )
    is_stack = not re.search(r"\.experts\.\d", name)
    return groups if is_stack and first.shape[0] * groups == experts else 1


def _box(
    whole: Shape, axes: Sequence[int | None], coordinate: Shape, mesh: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return a rank's start and shape. Each dimension of the mesh splits as `torch.chunk` does."""
    start, shape = [0] * len(whole), list(whole)
    for axis, index, count in zip(axes, coordinate, mesh, strict=True):
        if axis is not None:
            step = -(-shape[axis] // count)
            start[axis] += index * step
            shape[axis] = max(min(step, shape[axis] - index * step), 0)
    return start, shape
