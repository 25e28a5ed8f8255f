"""Work on a DTensor's local shard. Every rank of its mesh must make the same calls."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8convert.quant.schemes import ONE_WEIGHT, WHOLE, Block


def is_sharded(tensor: object) -> bool:
    """Return whether it is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "device_mesh")


def on_block_edges(weight: Any, block: Block) -> Any:
    """Gather a DTensor along those mesh dimensions whose shards would cut a block."""
    from torch.distributed.tensor import Replicate, Shard

    mesh, sides = weight.device_mesh, (*[1] * (weight.dim() - 2), *block)
    cuts = [cut for cut in weight.placements if not cut.is_replicate()]
    # FSDP over tensor parallelism cuts one dimension twice, and interleaves the pieces.
    is_plain = all(type(cut) is Shard for cut in cuts) and len(set(cuts)) == len(cuts)

    def can_stay(cut: Any, ranks: int) -> bool:
        size = -(-weight.shape[cut.dim] // ranks)  # of each shard but the last ones
        return ranks == 1 or (sides[cut.dim] != WHOLE and size % sides[cut.dim] == 0)

    placements = tuple(
        cut if is_plain and cut in cuts and can_stay(cut, ranks) else Replicate()
        for cut, ranks in zip(weight.placements, mesh.shape, strict=True)
    )
    return weight if placements == weight.placements else weight.redistribute(mesh, placements)


def sharded_like(weight: Any, local: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the DTensor of this shape that is cut as `weight` is, and has `local` on this rank."""
    from torch.distributed.tensor import DTensor

    whole = torch.empty(tuple(shape), device="meta")
    return DTensor.from_local(
        local, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
    )


def local_part(weight: Any, whole: Tensor, dimensions: Collection[int]) -> Tensor:
    """Cut a tensor that every rank has as `weight` is cut, in these dimensions."""
    mesh = weight.device_mesh
    for axis, cut in enumerate(weight.placements):
        if cut.is_shard() and cut.dim in dimensions:
            length = whole.shape[cut.dim]
            size = -(-length // mesh.size(axis))
            start = min(size * mesh.get_local_rank(axis), length)
            whole = whole.narrow(cut.dim, start, min(size, length - start))
    return whole


def gathered(tensor: Any) -> Tensor:
    """Return all of a DTensor on every rank, and any other tensor as it is."""
    if not is_sharded(tensor):
        whole: Tensor = tensor
    elif tensor.is_floating_point() and tensor.element_size() == 1:  # gloo has no 8-bit floats
        as_bytes = sharded_like(tensor, tensor.to_local().view(torch.uint8), tensor.shape)
        whole = gathered(as_bytes).view(tensor.dtype)
    else:
        whole = tensor.full_tensor()
    return whole


def largest_magnitude(weight: Any) -> Tensor:
    """Return that of each matrix. For a DTensor, every rank gets all of them."""
    if not is_sharded(weight):
        if not weight.numel():
            return torch.zeros(weight.shape[:-2], dtype=torch.float32, device=weight.device)
        largest: Tensor = torch.linalg.vector_norm(weight, torch.inf, dim=(-2, -1))
        return largest.float()
    # With one number for each shard of a matrix, the numbers are sharded as the weight is.
    weight, shape = on_block_edges(weight, ONE_WEIGHT), [*weight.shape[:-2], 1, 1]
    for cut, ranks in zip(weight.placements, weight.device_mesh.shape, strict=True):
        if cut.is_shard() and cut.dim >= weight.dim() - 2:
            shape[cut.dim] = ranks
    local = largest_magnitude(weight.to_local())[..., None, None]
    return gathered(sharded_like(weight, local, shape)).amax((-2, -1))
