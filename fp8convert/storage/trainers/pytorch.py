"""State dicts that `torch.save` wrote whole: `pytorch_model.bin`, or its shards and their index."""

import re
from collections.abc import Sequence

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.storage.files import Files
from fp8convert.storage.listing import check_shards, indexed_shards
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.trainers.archives import read_archive
from fp8convert.storage.trainers.pickles import RESAVE, parsing
from fp8convert.storage.trainers.pieces import Key, Pieced, Unread, join
from fp8convert.storage.trainers.ranks import is_distributed

INDEX = "pytorch_model.bin.index.json"
WHOLE = ("pytorch_model.bin", "pytorch_model_fsdp.bin")  # the second is accelerate's
NUMBERED = re.compile(r"pytorch_model-(\d{1,6})-of-(\d{1,6})\.bin")


def read_file(files: Files, name: str) -> dict[Key, Pieced]:
    """Read a state dict that may hold nothing else that could be weights."""
    unread: Unread = {}
    state = read_state(files, name, unread)
    for key, why in unread.items():
        if why:
            raise Fp8ConvertError(f"{files.label(name)} has {'.'.join(key)}: {why}. {RESAVE}")
    return state


def read_state(files: Files, name: str, unread: Unread) -> dict[Key, Pieced]:
    with parsing(files.label(name)):
        archive = read_archive(files, name)
        entries = dict(archive.entries(unread))
        if any(map(is_distributed, entries.values())):
            raise BrokenCheckpoint(
                f"{files.label(name)} has only one rank's part of each weight. Save the model "
                "with torch.distributed.checkpoint, or gather its full state dict first."
            )
        pieces = {key: archive.piece(tensor) for key, tensor in entries.items()}
    return {key: join(files, key, p.dtype, p.shape, [p]) for key, p in pieces.items()}


def read_shards(files: Files, unread: Unread) -> dict[Key, Pieced]:
    if INDEX not in files.sizes:
        raise BrokenCheckpoint(
            f"{files.label()} has shards of pytorch_model.bin, but no {INDEX}. "
            "Finish the download or the copy, then run again."
        )
    names, weight_map = indexed_shards(files, INDEX, files.document(INDEX))
    shards = {name: read_state(files, name, unread) for name in names}
    listed: dict[str, Sequence[Tensor]] = {
        name: [Tensor(".".join(key), tensor.dtype, tensor.shape) for key, tensor in state.items()]
        for name, state in shards.items()
    }
    check_shards(files, listed, weight_map, INDEX)
    return {key: tensor for state in shards.values() for key, tensor in state.items()}
