"""`torch.distributed.checkpoint` in safetensors: each rank's files say where their pieces start."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping

from fp8convert.errors import BrokenCheckpoint
from fp8convert.messages import Note
from fp8convert.storage.documents import CONFIG, Document
from fp8convert.storage.files import Files
from fp8convert.storage.tensors import DTYPE_BITS
from fp8convert.storage.trainers.names import is_training_state, setting
from fp8convert.storage.trainers.pickles import parsing, shape_of
from fp8convert.storage.trainers.pieces import Key, Piece, Pieced, Unread, dense_strides, join

SHARD = re.compile(r"shard-(\d{5})-model-\d{5}-of-\d{5}\.safetensors")
_SHARDING = "DCP_SHARDING_INFO"


def read_rank_safetensors(files: Files, unread: Unread) -> dict[Key, Pieced]:
    names = sorted(filter(SHARD.fullmatch, files.sizes))
    pieces = defaultdict[Key, list[Piece]](list)
    for name, tensors in zip(names, files.headers(names), strict=True):
        head = files.head(name, tensors[0].offset) if tensors else b""
        with parsing(files.label(name)):
            metadata = (json.loads(head[8:]).get("__metadata__") if head else None) or {}
            starts = json.loads(metadata[_SHARDING]) if _SHARDING in metadata else None
            for key, dtype, shape, offset, _ in tensors:
                if DTYPE_BITS[dtype] < 8:
                    raise ValueError(f"{key} is {dtype}")
                start = shape_of(starts[key]["saved_offsets"] if starts else [0] * len(shape))
                if len(start) != len(shape):
                    raise ValueError(f"{key} has no valid offsets")
                piece = Piece(name, offset, dtype, shape, dense_strides(shape), start)
                if is_training_state(key):
                    unread[(key,)] = None
                else:
                    pieces[(key,)].append(piece)
    return {key: _joined(files, key, found) for key, found in pieces.items()}


def _joined(files: Files, key: Key, pieces: list[Piece]) -> Pieced:
    """No file has the whole shape, so it is as far as the pieces reach."""
    full = [piece for piece in pieces if piece.size] or pieces[:1]
    ends = (map(sum, zip(piece.start, piece.shape, strict=True)) for piece in full)
    return join(files, key, full[0].dtype, tuple(map(max, zip(*ends, strict=False))), full)


def check_last_rank(tensors: Mapping[str, Pieced], config: Document, label: str) -> list[Note]:
    """Without the last rank's files, every tensor is whole but shorter. Only a width shows it."""
    if not isinstance(hidden := setting(config, "hidden_size"), int):
        text = (
            f"These files do not say how many ranks wrote them, and no {CONFIG} gives a "
            "hidden_size to check their shapes by. Check that the last rank's files are there."
        )
        return [Note(text, warning=True)]
    norms = [t.shape for name, t in tensors.items() if "norm" in name and len(t.shape) == 1]
    if norms and (hidden,) not in norms:
        raise BrokenCheckpoint(
            f"No norm in {label} has the config's hidden_size of {hidden}, so the last rank's "
            "files seem to be missing. Copy the files of every rank into that folder, or correct "
            "the config."
        )
    return []
