"""Tell which trainer's save a source is, and join its weights to its config and tokenizer."""

import re
from collections.abc import Iterable, Sequence

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.storage.account import Part
from fp8convert.storage.documents import CONFIG, INDEX, Document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import ADAPTERS, SHARD, SINGLE_SHARD, check_count, named_weights
from fp8convert.storage.overlay import Overlay
from fp8convert.storage.side_files import is_weights, optional_document
from fp8convert.storage.trainers import distcp, pytorch, rank_safetensors, ranks
from fp8convert.storage.trainers.names import MEGATRON, ModelFinder
from fp8convert.storage.trainers.pieces import Key, Pieced, Unread, is_dense
from fp8convert.storage.trainers.shards import VirtualShards

_PICKLED = (".bin", ".pt", ".pth", ".ckpt")
_ACCELERATE = "pytorch_model_fsdp_0/"
_VERL_CONFIG = "huggingface/"
_OF_THE_TRAINER = re.compile(
    r"fsdp_config\.json|pytorch_model(_fsdp.*|[-.].*)|.*\.distcp"
    r"|(sampler|data|data_?loader|dl_state_dict)(_\w*\d)?\.(bin|pt)"
)
_OTHER_TRAINERS = {
    r"latest_checkpointed_iteration\.txt|((.*/)?dist_ckpt/)?common\.pt|mp_rank_[\d_]+/.*": (
        f"is a Megatron checkpoint, whose names and layout are not the Hub's. {MEGATRON}"
    ),
    r"([^/]*/)?\w*mp_rank_\d+_model_states\.pt": (
        "is a DeepSpeed checkpoint, whose weights are flattened into the optimizer's state. Run "
        "the zero_to_fp32.py that lies with it, and convert what that writes."
    ),
}
_Save = tuple[dict[Key, Pieced], list[str]]  # its tensors, and the files that list them


def open_save(
    files: Files, configured: Files | None = None, leave_out: Sequence[str] = ()
) -> Files:
    """Return a trainer's save as shards, and any other source as it is."""
    if not files.only_shard and (INDEX in files.sizes or SINGLE_SHARD in files.sizes):
        return files
    nested = CONFIG not in files.sizes and _VERL_CONFIG + CONFIG in files.sizes
    folder = _VERL_CONFIG if nested else ""
    holder, name = (configured, CONFIG) if configured else (files, folder + CONFIG)
    config = optional_document(holder, name)
    unread: Unread = {}
    if not (save := _read(files, config, unread)):
        return files
    state, lists = save
    check_count(files, len(state))
    finder = ModelFinder(files, leave_out)
    tensors, notes = finder.find(state, unread, config)
    used = {*lists, *(piece.file for tensor in state.values() for piece in tensor.pieces)}
    if any(map(rank_safetensors.SHARD.fullmatch, used)):
        notes += rank_safetensors.check_last_rank(tensors, config, files.label())
    _refuse_remote_views(files, tensors.values())
    shards = VirtualShards(files, tensors, lists)
    routes: dict[str, tuple[Files, str]] = {name: (shards, name) for name in shards.sizes}
    account = [*files.account, *finder.parts.values()]
    for real in sorted(files.sizes):
        if real in used or ranks.RANK.fullmatch(real):
            account.append(Part(files.origin.name, "file", real, "used", "the weights"))
        elif _is_of_the_trainer(real, folder):
            why = "a trainer's own file, or another copy of the weights"
            account.append(Part(files.origin.name, "file", real, "not needed", why))
        else:
            routes[real.removeprefix(folder)] = files, real
    return Overlay(shards, routes, (files, folder), notes, account)


def _is_of_the_trainer(name: str, folder: str) -> bool:
    """Outside verl's `folder` with the config, only weights may be a part of the model."""
    if not (name.startswith(folder) or is_weights(name) or name.endswith("adapter_config.json")):
        return True
    name = name.removeprefix(folder)
    return bool(_OF_THE_TRAINER.fullmatch(name) or SHARD.fullmatch(name)) or name == INDEX


def _read(files: Files, config: Document, unread: Unread) -> _Save | None:
    """Take the files that transformers would load, and else a trainer's own."""
    if name := files.only_shard:
        return _single_file(files, name, unread)
    if named_weights(config) in files.sizes:
        return None
    names = [name for name in files.sizes if "/" not in name and name not in ADAPTERS]
    if any(map(rank_safetensors.SHARD.fullmatch, names)):
        return rank_safetensors.read_rank_safetensors(files, unread), []
    if name := next(filter(names.__contains__, pytorch.WHOLE), None):
        return pytorch.read_state(files, name, unread), []
    safetensors = [name for name in names if name.endswith(".safetensors") and name[0] != "."]
    has_model = any(name.startswith(("model", "consolidated")) for name in safetensors)
    has_index, has_pickles = pytorch.INDEX in names, any(map(pytorch.NUMBERED.fullmatch, names))
    # A download of only the safetensors shards may bring the pickles' index too.
    if (has_index and not safetensors) or (has_pickles and (has_index or not has_model)):
        return pytorch.read_shards(files, unread), [pytorch.INDEX]
    if has_model:
        return None
    if any(map(ranks.RANK.fullmatch, names)):
        return ranks.read_ranks(files, config, unread), []
    if not safetensors:
        _refuse_other_trainers(files)
    return _distributed(files, unread)


def _refuse_other_trainers(files: Files) -> None:
    for pattern, text in _OTHER_TRAINERS.items():
        if any(map(re.compile(pattern).fullmatch, files.sizes)):
            raise Fp8ConvertError(f"{files.label()} {text}")


def _distributed(files: Files, unread: Unread) -> _Save | None:
    folders = {name[: name.rfind("/") + 1] for name in files.sizes if name.endswith(".distcp")}
    for folder in "", _ACCELERATE:
        if folder in folders:
            return distcp.read_distcp(files, folder, unread), [folder + distcp.METADATA]
    return None


def _single_file(files: Files, name: str, unread: Unread) -> _Save | None:
    parts = pytorch.NUMBERED, ranks.RANK, rank_safetensors.SHARD
    listed = name.endswith((".distcp", distcp.METADATA, pytorch.INDEX))
    if listed or any(part.fullmatch(name) for part in parts):
        raise BrokenCheckpoint(f"{files.label()} is only one part of a model. Give its folder.")
    if name.endswith(_PICKLED) and name not in ADAPTERS:
        return pytorch.read_state(files, name, unread), []
    return None


def _refuse_remote_views(files: Files, tensors: Iterable[Pieced]) -> None:
    """A strip of a transposed matrix would take a request for every column."""
    pieces = (piece for tensor in tensors for piece in tensor.pieces if piece.size > 1 << 20)
    if files.remote_bytes({p.file for p in pieces if not is_dense(p.shape, p.strides)}):
        raise Fp8ConvertError(
            f"{files.label()} has tensors that are not contiguous, which cannot be streamed. "
            f"Add --download, or run `hf download {files.label()}` first."
        )
