"""Find a model's shards, and read its headers, config and side files, but no weights."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from shlex import quote
from sys import intern

from fp8convert.errors import BrokenCheckpoint, Fp8ConvertError
from fp8convert.messages import Note, format_size, some
from fp8convert.storage.account import AS_ASKED, Part, named_by
from fp8convert.storage.documents import CARD, CONFIG, INDEX, MANIFEST, Document
from fp8convert.storage.files import Files, Origin
from fp8convert.storage.migrations import read_manifest
from fp8convert.storage.side_files import (
    ANOTHER_COPY,
    IN_ADAPTER_FOLDER,
    BadFile,
    account_of_side_files,
    has_size_of,
    is_clutter,
    is_weights,
    optional_document,
    placeholders,
)
from fp8convert.storage.tensors import Tensor

Shards = Mapping[str, Sequence[Tensor]]

MAX_TENSORS = 2_000_000  # the FP8 release of a 1T model has 140,000
_MAX_CARD_BYTES = 4_000_000
SINGLE_SHARD = "model.safetensors"
SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")  # the names of our output shards
MTP_SHARD = "mtp.safetensors"  # SGLang loads it, though no index names it
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_BESIDE = "it is an adapter beside the weights, and its changes would not be in the output"
_ADAPTER_INSIDE = "it is an adapter, and the weights beside its folder may lack its changes"
LEAVE_OUT = "leave_out"  # among a manifest's choices
WEIGHTS_KEY = "transformers_weights"  # in a config, the file that transformers opens first
_ENTRY_ENDINGS = (".safetensors", ".safetensors.index.json")
PIPELINE = "model_index.json"
NO_DIFFUSERS = (
    "diffusers loads neither of the formats that fp8convert writes. Use one of its own "
    "quantization back ends, such as torchao."
)
_FETCH = "Run `git lfs pull`, or download the file again."
_NUMBERED = re.compile(r"(.*-)(\d{1,6})-of-(\d{1,6})\.safetensors")
_TRAINED = re.compile(r".*/(pytorch_model[^/]*\.bin|model_world_size_[^/]*\.pt|[^/]*\.distcp)")


@dataclass(frozen=True)
class Listing:
    """A checkpoint's metadata: its headers, config and side files."""

    origin: Origin
    files: Files
    shards: Shards
    config: Document
    side_files: Mapping[str, int]  # names and sizes
    notes: tuple[Note, ...] = ()
    card: bytes = b""
    recorded: Document | None = None  # the choices in its manifest, if a conversion wrote it
    placeholders: tuple[BadFile, ...] = ()  # among the side files
    index_has_metadata: bool = False  # it was read through the usual index, which has that key
    account: tuple[Part, ...] = ()
    leave_out: tuple[str, ...] = ()  # the globs that it was read without

    @property
    def recorded_rules(self) -> Document | None:
        rules = (self.recorded or {}).get("rules")
        return rules if isinstance(rules, dict) else None

    @property
    def has_own_config(self) -> bool:
        """Whether fp8convert generated its quantization_config, and did not copy it (--like)."""
        return self.recorded is not None and "like" not in self.recorded

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in self.shards.values() for tensor in tensors]

    @property
    def plain_index(self) -> bool:
        """Whether its index is known to be as loaders want it, without parsing that again."""
        if not (self.index_has_metadata and INDEX in self.files.sizes):
            return False
        text = self.files.head(INDEX, self.files.sizes[INDEX])
        return text.isascii() and b"\0" not in text  # so it has no BOM, and is not UTF-16


def read_listing(files: Files, leave_out: Sequence[str] = ()) -> Listing:
    """`leave_out` has globs of tensors to read it without."""
    config = optional_document(files, CONFIG)
    entry = entry_file(files, config)
    index = files.document(entry) if entry and entry.endswith(".json") else None
    if entry and index is not None:
        names, weight_map = indexed_shards(files, entry, index)
    else:
        names, weight_map = [entry] if entry else _shards_without_index(files), None
    shards, count = dict[str, Sequence[Tensor]](), 0
    for name, tensors in zip(names, files.headers(names), strict=True):
        shards[name] = tensors
        check_count(files, count := count + len(tensors))
    check_shards(files, shards, weight_map, entry or INDEX)
    shards |= unlisted_mtp(files, shards)
    account = [*files.account, *_account_of_files(files, shards, entry)]
    if leave_out:
        account += _leave_tensors_out(files, shards, leave_out)
    copied = (part.name for part in account if part.fate == "carried over")
    side_files = {name: files.sizes[name] for name in copied if name not in (CONFIG, CARD)}
    card = files.head(CARD, min(files.sizes[CARD], _MAX_CARD_BYTES)) if CARD in files.sizes else b""
    damaged = tuple(placeholders(files, side_files))
    return Listing(
        origin=files.origin,
        files=files,
        shards=shards,
        config=config,
        side_files=side_files,
        notes=(*files.notes, *(Note(text, warning=True) for text in _warnings(files, damaged))),
        card=card,
        recorded=_recorded_choices(files),
        placeholders=damaged,
        index_has_metadata=entry == INDEX and isinstance((index or {}).get("metadata"), dict),
        account=tuple(account),
        leave_out=tuple(leave_out),
    )


def _account_of_files(files: Files, shards: Shards, entry: str | None) -> Iterator[Part]:
    source, read = files.origin.name, dict.fromkeys([*shards, *filter(None, [entry])])
    if not files.virtual:  # else the account has the trainer's own files
        yield from (Part(source, "file", name, "used", "the weights") for name in read)
    for name in filter(files.sizes.__contains__, (CONFIG, CARD)):
        if name == CARD and files.sizes[name] > _MAX_CARD_BYTES:
            why = f"it is over {format_size(_MAX_CARD_BYTES)}, and the output would lack its end"
            yield Part(source, "file", name, "stops", why, "Move its pictures into files.")
        else:
            yield Part(source, "file", name, "carried over", "with the quantization added")
    for name in INDEX, MANIFEST:
        if name in files.sizes and name not in read:
            yield Part(source, "file", name, "not needed", "the output has its own")
    others = account_of_side_files(files, read)
    # A user who names one file has said which weights are meant.
    stops = {} if files.only_shard else _weights_at_stake(files, shards, entry, others)
    for part in others:
        why, step = stops.get(part.name, ("", ""))
        yield replace(part, fate="stops", why=why, step=step) if why else part


def _weights_at_stake(
    files: Files, shards: Shards, entry: str | None, others: Sequence[Part]
) -> dict[str, tuple[str, str]]:
    """Return the files that are neither read nor copied, yet may be meant, with why and a step."""
    place = str(files.path or f"{files.origin.name}@{files.origin.revision}")
    merging = f"To merge it, add --lora {quote(place)}."
    at_stake = dict.fromkeys(ADAPTERS, (ADAPTER_BESIDE, merging))
    for found in filter(None, map(IN_ADAPTER_FOLDER.fullmatch, files.sizes)):
        if found[2] == "config":
            folder = quote(str(files.path / found[1] if files.path else found[1]))
            download = "" if files.path else "download the model and "
            step = f"If it is not merged yet, {download}add --lora {folder}."
            at_stake |= {found[1] + name: (_ADAPTER_INSIDE, step) for name in ADAPTERS}
    if entry == INDEX and shadowed_index(files, shards):
        why = "transformers loads it, while serving engines load the shards that the index names"
        at_stake[SINGLE_SHARD] = why, f"To convert that file alone, add --leave-out {INDEX}."
    for name in _unlisted_shards(files, shards, others):
        why = "the weights that loaders read have none of its tensors"
        at_stake.setdefault(name, (why, f"If they belong, list them in {INDEX}."))
    return at_stake


def _unlisted_shards(files: Files, shards: Shards, others: Sequence[Part]) -> Iterator[str]:
    """Yield the files that are named like another copy of the weights, but hold other tensors."""
    copies = (part.name for part in others if part.why == ANOTHER_COPY and "/" not in part.name)
    names = [n for n in copies if n.startswith("model") and n.endswith(".safetensors")]
    size = sum(files.sizes[name] for name in names)
    if not names or has_size_of(size, sum(files.sizes[name] for name in shards)):
        return
    known = {tensor.name for tensors in shards.values() for tensor in tensors}
    for name in names:
        with suppress(BrokenCheckpoint):  # then no loader reads it either
            held = [tensor.name for tensor in files.header(name)]
            if held and known.isdisjoint(held):
                yield name


def _leave_tensors_out(
    files: Files, shards: dict[str, Sequence[Tensor]], globs: Sequence[str]
) -> list[Part]:
    """Take the tensors that the globs name out of `shards`."""
    parts, is_left_out = list[Part](), named_by(globs)
    for shard, tensors in shards.items():
        names = dict.fromkeys(tensor.name for tensor in tensors if is_left_out(tensor.name))
        if names:
            shards[shard] = [tensor for tensor in tensors if tensor.name not in names]
            parts += (Part(files.origin.name, "tensor", n, "left out", AS_ASKED) for n in names)
    return parts


def _warnings(files: Files, damaged: Sequence[BadFile]) -> Iterator[str]:
    if CONFIG not in files.sizes:
        yield (
            f"The source has no {CONFIG}, so the output's config holds only quantization_config. "
            "Add --config-from with the model that it was tuned from."
        )
    yield from (f"{file.text} {_FETCH}" for file in damaged if not file.needed)


def refuse_placeholders(source: Listing) -> None:
    """Fail if a needed side file is empty or an LFS pointer, as the output would not load."""
    if damage := next((file for file in source.placeholders if file.needed), None):
        without = f"To convert without it, add --leave-out {quote(damage.name)}."
        raise Fp8ConvertError(f"In {source.origin.name}, {damage.text} {_FETCH} {without}")


def recorded_leave_out(files: Files) -> tuple[str, ...]:
    """Return the globs of what a conversion left out of its source."""
    globs = (_recorded_choices(files) or {}).get(LEAVE_OUT)
    return tuple(map(str, globs)) if isinstance(globs, list) else ()


def recorded_rules(files: Files) -> Document | None:
    """Return the user's rules that a conversion was made with."""
    rules = (_recorded_choices(files) or {}).get("rules")
    return rules if isinstance(rules, dict) else None


def _recorded_choices(files: Files) -> Document | None:
    with suppress(BrokenCheckpoint):
        match read_manifest(files):
            case {"choices": dict(choices)}:
                return choices
    return None


def shard_name(number: int, count: int) -> str:
    return SINGLE_SHARD if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"


def named_weights(config: Document) -> str | None:
    """Return the file to which a config sends transformers. It refuses any other kind of value."""
    name = config.get(WEIGHTS_KEY)
    return name if isinstance(name, str) and name.endswith(_ENTRY_ENDINGS) else None


def entry_file(files: Files, config: Document) -> str | None:
    """Return the index or the single file at which a loader starts, if there is one."""
    if files.only_shard:
        return _check_only_shard(files, files.only_shard)
    if (named := named_weights(config)) in files.sizes:
        return named
    if INDEX not in files.sizes:
        return SINGLE_SHARD if SINGLE_SHARD in files.sizes else None
    # Saving one file over a sharded model removes the shards, but may leave their index.
    listed = _listed_shards(files) if SINGLE_SHARD in files.sizes else None
    return SINGLE_SHARD if listed and listed.isdisjoint(files.sizes) else INDEX


def _listed_shards(files: Files) -> set[str]:
    """Return the files that the index names, or none if it is broken."""
    with suppress(Fp8ConvertError):
        return set(_weight_map(files.document(INDEX), files, INDEX).values())
    return set()


def _weight_map(document: Document, files: Files, index: str) -> dict[str, str]:
    label, listed = files.label(index), document.get("weight_map")
    if not (listed and isinstance(listed, dict) and all(type(v) is str for v in listed.values())):
        raise BrokenCheckpoint(
            f"{label} has no weight_map from tensors to files. Save or download the model again."
        )
    check_count(files, len(listed))
    for tensor, shard in listed.items():
        listed[tensor] = intern(shard.removeprefix("./"))
    return listed


def indexed_shards(
    files: Files, index: str, document: Document
) -> tuple[list[str], dict[str, str]]:
    """Return the shards' names in order, and the weight map of the file named `index`."""
    label, weight_map = files.label(index), _weight_map(document, files, index)
    names = sorted(set(weight_map.values()), key=lambda name: (len(name), name))
    for name in names:
        if name.startswith("/") or ".." in re.split(r"[/\\]", name):
            raise BrokenCheckpoint(
                f"{label} points outside its folder, at {name}. "
                "Put the shards beside the index, and list them by name alone."
            )
    if missing := [name for name in names if name not in files.sizes]:
        raise BrokenCheckpoint(
            f"{files.label()} lacks {some(missing)}, which its index names. "
            f"Finish the download or the copy. If the index is stale, {_convert_without(index)}."
        )
    return names, weight_map


def unlisted_mtp(files: Files, shards: Shards) -> Shards:
    """Return the tensors of the multi-token-prediction file that no listed shard has."""
    if files.only_shard or MTP_SHARD in shards or MTP_SHARD not in files.sizes:
        return {}
    unlisted = {tensor.name: tensor for tensor in files.header(MTP_SHARD)}
    for tensors in shards.values():
        for name in unlisted.keys() & {tensor.name for tensor in tensors}:
            del unlisted[name]
    return {MTP_SHARD: list(unlisted.values())}


def shadowed_index(files: Files, shards: Shards) -> str | None:
    is_shard = any(name.rpartition("/")[2] == SINGLE_SHARD for name in shards)
    if files.only_shard or is_shard or not {SINGLE_SHARD, INDEX} <= files.sizes.keys():
        return None
    return (
        f"{SINGLE_SHARD} lies beside an index that names other files. transformers loads that "
        "file, while serving engines follow the index."
    )


def folder_faults(listing: Listing, config: Document) -> Iterator[str]:
    """Yield the reasons why a loader would not find these shards in the folder."""
    files, shards = listing.files, listing.shards
    if files.virtual:
        yield "Its weights are as a trainer saved them, and not in safetensors shards."
    if files.only_shard or files.virtual:
        return
    yield from filter(None, [shadowed_index(files, shards)])
    if "adapter_config.json" in files.sizes:
        yield "It has an adapter_config.json, for which transformers with PEFT loads an adapter."
    doubted = INDEX in files.sizes and not listing.index_has_metadata
    if doubted and not isinstance(files.document(INDEX).get("metadata"), dict):
        yield f"{INDEX} has no metadata, which transformers needs."
    named, usual = named_weights(config), entry_file(files, {})
    if named and (named not in files.sizes or usual):
        is_usual = named == usual or (usual == INDEX and _listed_shards(files) == {named})
        if not is_usual:
            yield f"The config's {WEIGHTS_KEY} sends transformers to {named}."
    elif not (named or usual):
        yield f"It has neither {SINGLE_SHARD} nor an index, so transformers finds no weights."
    if usual == SINGLE_SHARD and INDEX in files.sizes:
        yield f"{INDEX} names shards that are not there, and serving engines follow it."


def check_count(files: Files, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise Fp8ConvertError(
            f"{files.label()} has more than {MAX_TENSORS:,} tensors, the limit. Save its experts "
            "fused."
        )


def _convert_without(name: str) -> str:
    """Name the command, since `verify`, `diff` and `eval` give these errors too."""
    return f"run `convert` and add --leave-out {name}"


_STALE_SHARD = f"Save the model again into an empty folder, or {_convert_without('STALE_FILE')}."
_TENSOR_PARALLEL = (
    "The two have the same names, as the files of tensor-parallel ranks do, each with a part of "
    "every weight. Merge them into one model with your trainer's tool. If they are two complete "
    f"models, {_convert_without('GLOB')} for the files of one."
)


def check_shards(
    files: Files, shards: Shards, weight_map: dict[str, str] | None, index: str = INDEX
) -> None:
    """Check that each tensor is in exactly one shard, the one that the index names."""
    found: dict[str, str] = {}
    for name, tensors in shards.items():
        for tensor in tensors:
            if (other := found.setdefault(tensor.name, name)) != name:
                same = {t.name for t in shards[other]} == {t.name for t in tensors}
                raise BrokenCheckpoint(
                    f"{tensor.name} is in both {files.label(other)} and {name}. "
                    + (_TENSOR_PARALLEL if same else _STALE_SHARD)
                )
    if weight_map is None or weight_map == found:
        return
    wrong = min(name for name, _ in weight_map.items() ^ found.items())
    claim = f"puts {wrong} in {weight_map[wrong]}" if wrong in weight_map else f"omits {wrong}"
    step = f" If only the index is wrong, {_convert_without(INDEX)}." if index == INDEX else ""
    raise BrokenCheckpoint(
        f"{files.label(index)} {claim}, but it is in {found.get(wrong, 'no shard')}. "
        f"The index and the shards are not from one save: save or download the model again.{step}"
    )


def _check_only_shard(files: Files, name: str) -> str:
    if name in (INDEX, CONFIG):
        raise BrokenCheckpoint(f"{files.label()} is only one part of a model. Give its folder.")
    if name in ADAPTERS or not name.lower().endswith(".safetensors"):
        raise BrokenCheckpoint(f"{files.label()} {_why_no_shards([name])}")
    if (numbered := _NUMBERED.fullmatch(name)) and int(numbered[3]) > 1:
        raise BrokenCheckpoint(
            f"{files.label()} is one of {int(numbered[3])} shards, and not a model by itself. "
            "Give its folder."
        )
    return name


def _shards_without_index(files: Files) -> list[str]:
    visible = sorted(name for name in files.sizes if not is_clutter(name))
    at_root = (name for name in visible if "/" not in name and name not in ADAPTERS)
    names = [name for name in at_root if name.endswith(".safetensors")]
    if files.virtual:
        names = list(filter(SHARD.fullmatch, names))
    if not names:
        text = f"{files.label()} {_why_no_shards(visible)}"
        if not files.path and any(map(is_weights, visible)) and "--lora" not in text:
            text += f" `hf download {files.label()}` gives a folder with its files."
        raise BrokenCheckpoint(text)
    for stem, count in {(m[1], int(m[3])) for m in map(_NUMBERED.fullmatch, names) if m}:
        if (present := sum(name.startswith(stem) for name in names)) != count:
            raise BrokenCheckpoint(
                f"{files.label()} has no index, and {present} shards of a set of {count}. "
                f"Finish the download. If some are of other saves, {_convert_without('GLOB')}."
            )
    return names


def _why_no_shards(names: Sequence[str]) -> str:
    if any(name in ADAPTERS for name in names):
        return (
            "is a LoRA adapter, not a model. Give its base model as the source, and add "
            "--lora ADAPTER."
        )
    if PIPELINE in names:
        return f"is a diffusers pipeline. {NO_DIFFUSERS}"
    if inner := sorted({n.rpartition("/")[0] for n in names if n.endswith(".safetensors")}):
        return (
            f"has .safetensors files only in folders inside it ({some(inner)}). "
            "Give the one to convert."
        )
    if inner := sorted({n.rpartition("/")[0] for n in names if _TRAINED.fullmatch(n)}):
        return (
            f"has checkpoints only in folders inside it ({some(inner)}). Give the one to convert."
        )
    if others := [name for name in names if is_weights(name)]:
        return (
            f"has no weights under a name that fp8convert knows, only {some(others)}. If one "
            "is a state dict from torch.save, give that file. Else load the model in transformers "
            "and save it with save_pretrained()."
        )
    return "is no safetensors checkpoint. Give a model's folder, or a .safetensors file."
