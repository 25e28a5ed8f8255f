"""List the model that a base and an adapter make: its tensors, its config and its tokenizer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import PurePath

from fp8convert.formats.checkpoint import Checkpoint, MergedListing
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.agreement import check_agreement, check_family
from fp8convert.lora.config import ADAPTER_CONFIG
from fp8convert.lora.folder import account_of_folder, is_same_folder
from fp8convert.lora.matching import Matching, shape_in_bf16
from fp8convert.lora.merged import SETTINGS, WEIGHTS, Merged, MergedFiles
from fp8convert.lora.side_files import SideFiles
from fp8convert.lora.token_ids import TokenIds
from fp8convert.messages import Note, counted
from fp8convert.model.rules import NESTED
from fp8convert.model.settings import TIED
from fp8convert.model.weights import Parameter, is_transposed_in_bf16
from fp8convert.storage.account import Part
from fp8convert.storage.documents import MANIFEST, Document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import Listing, Shards
from fp8convert.storage.side_files import placeholders
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.written import WrittenFiles


def merged_listing(base: Checkpoint, adapter: Adapter) -> Listing:
    if base.quantized:
        base.refuse_faults()
    check_family(adapter, base)
    adapter.enter(list(account_of_folder(adapter, base)))
    matching = Matching(adapter, base)
    check_agreement(adapter, base, matching)
    side = SideFiles(base, adapter)
    rows = matching.rows_of(matching.embedding) if matching.embedding else 0
    ids = TokenIds(base, side, rows, needs_pad=bool(matching.classifier))
    shards, merged = _lay_out(base, matching)
    files = _files(base, adapter, side, merged)
    notes = *_notes_on_base(base, adapter), *side.notes, *_notes(matching, side), *ids.notes()
    listing = base.listing
    return MergedListing(
        base=base,
        origin=listing.origin,
        card=listing.card,
        recorded=listing.recorded,
        files=files,
        shards=shards,
        config=_config(base.config, matching, ids.keys, side.trained_config),
        side_files={name: files.sizes[name] for name in side.names},
        notes=(*adapter.folder.notes, *listing.notes, *notes),
        placeholders=tuple(placeholders(files, side.names)),
        account=(*_account_of_base(base, adapter, side, matching), *adapter.account.values()),
        leave_out=listing.leave_out,
    )


def _files(base: Checkpoint, adapter: Adapter, side: SideFiles, merged: list[Merged]) -> Files:
    owners = dict.fromkeys(base.files.sizes.keys() - base.listing.side_files.keys(), base.files)
    owners |= side.owners
    owners |= dict.fromkeys(side.written, WrittenFiles(base.listing.origin, side.written))
    routes = {name: (files, name) for name, files in owners.items()}
    routes[WEIGHTS] = adapter.files, adapter.weights
    routes[SETTINGS] = adapter.folder, ADAPTER_CONFIG
    tokenizing = adapter.folder if side.has_tokenizer else base.files
    return MergedFiles(base.files, routes, tokenizing, merged)


def _account_of_base(
    base: Checkpoint, adapter: Adapter, side: SideFiles, matching: Matching
) -> Iterator[Part]:
    is_beside = is_same_folder(base.files, adapter.folder)
    replaced = {name for name in base.listing.side_files if side.owners.get(name) is not base.files}
    for part in base.listing.account:
        if part.kind == "file" and is_beside and part.name.startswith("adapter_"):
            if part.name not in (ADAPTER_CONFIG, adapter.weights_file):
                yield replace(part, fate="not needed", step="") if part.fate == "stops" else part
        elif part.fate == "stops" and _is_adapters_file(part, base, adapter):
            yield replace(part, fate="not needed", why="--lora merges it", step="", noted=False)
        elif part.fate == "carried over" and part.name in replaced:
            yield replace(part, fate="not needed", why="the adapter has its own", noted=False)
        else:
            yield part
    for name in matching.dropped:
        yield Part(base.name, "tensor", name, "not needed", "a classifier has no use for it")
    if (base.listing.recorded or {}).get("lora") == asdict(origin := adapter.files.origin):
        why = (
            f"it records that {origin.name} was merged already, and its update would be added twice"
        )
        step = "Drop --lora, unless this is another adapter of that name."
        yield Part(base.name, "file", MANIFEST, "stops", why, step)


def _is_adapters_file(part: Part, base: Checkpoint, adapter: Adapter) -> bool:
    """The adapter's folder may lie in the base's."""
    root, folder = base.files.path, adapter.folder.path
    if not (part.kind == "file" and root and folder):
        return False
    return (root / part.name).parent.resolve() == folder.resolve()


def _lay_out(base: Checkpoint, matching: Matching) -> tuple[Shards, list[Merged]]:
    """Return each shard's tensors, and those of them that are merged."""
    shards, merged = base.listing.shards, []
    ends = {
        name: max((t.offset + t.size for t in tensors), default=0)
        for name, tensors in shards.items()
    }
    stored_as = {new: old for old, new in base.renamed.items()}
    gone = {  # by the stored name, as `added` is
        stored_as.get(part.name, part.name)
        for name in base.tensors.keys() & {*matching.dropped, *matching.changes}
        for part in base.parameter(base.tensors[name]).parts
    }
    added = defaultdict[str, list[Tensor]](list)  # a new head follows the embedding
    for name, change in sorted(matching.changes.items(), key=lambda item: item[1].base.offset):
        tensor, saved, updates, tokens = change
        source, file = base.parameter(tensor), tensor.file
        dtype = "BF16" if source.scheme else tensor.dtype
        shape = saved.shape if saved else shape_in_bf16(tensor, base)
        if (new := Tensor(name, dtype, shape, tensor.offset, file)) != tensor:
            new = new._replace(offset=ends[file] + -ends[file] % 8)
            ends[file] = new.offset + new.size
        codes = source.parts[0].name
        added[stored_as.get(codes, codes)].append(new._replace(name=stored_as.get(name, name)))
        turned = not saved and is_transposed_in_bf16(tensor, base.rules)
        source = Parameter(saved._replace(file=WEIGHTS)) if saved else source
        merged.append(Merged(new, source, dict(updates), tokens, turned))
    listed = {shard: list[Tensor]() for shard in shards}
    for shard, tensors in shards.items():
        for tensor in tensors:
            if tensor.name not in gone:
                listed[shard].append(tensor)
            listed[shard] += added.get(tensor.name, ())
    return listed, merged


def _config(config: Document, matching: Matching, ids: Document, trained: Document) -> Document:
    keys = dict(ids)  # of the decoder
    if matching.unties:
        keys[TIED] = False
    if matching.vocabulary:
        keys["vocab_size"] = matching.vocabulary
    nested = {key: config[key] | keys for key in NESTED if isinstance(config.get(key), dict)}
    outer = {
        key: value for key, value in keys.items() if key in config or key == TIED or not nested
    }
    if matching.classifier:
        config = {key: value for key, value in config.items() if key != "num_labels"}
        outer |= matching.classifier.config_keys(trained)
    return config | nested | outer


def _notes_on_base(base: Checkpoint, adapter: Adapter) -> Iterator[Note]:
    named = adapter.config.values.get("base_model_name_or_path")
    if named and PurePath(base.name).name not in str(named):
        yield Note(f"The adapter names {named} as its base. Check that {base.name} is that model.")


def _notes(matching: Matching, side: SideFiles) -> Iterator[Note]:
    if classifier := matching.classifier:
        labels = counted(classifier.labels, "label")
        yield Note(f"The output is a {classifier.architecture}, with {labels}.")
    if matching.vocabulary and matching.embedding:
        before = matching.tensors[matching.embedding].shape[0]
        text = f"The vocabulary goes from {before:,} to {matching.vocabulary:,} rows"
        if not side.has_tokenizer:
            text += ", but the adapter has no tokenizer. Save it into the adapter's folder"
        yield Note(f"{text}.", warning=not side.has_tokenizer)
    if matching.unties:
        text = (
            "The base ties its head to its embedding, and the adapter trained them apart, so the "
            f"output has both and sets {TIED} to false. Check that your engine follows that key."
        )
        yield Note(text, warning=True)
