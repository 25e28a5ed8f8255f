"""List the model that a base and an adapter make: its tensors, its config and its tokenizer."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import PurePath

from fp8convert.formats.checkpoint import Checkpoint, MergedListing
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.agreement import disagreements, other_family
from fp8convert.lora.config import ADAPTER_CONFIG
from fp8convert.lora.folder import account_of_folder, is_same_folder
from fp8convert.lora.matching import Matching, shape_in_bf16
from fp8convert.lora.merged import SETTINGS, WEIGHTS, Merged, MergedFiles
from fp8convert.lora.side_files import SideFiles
from fp8convert.lora.token_ids import TokenIds
from fp8convert.messages import Note, counted, some
from fp8convert.model.rules import NESTED
from fp8convert.model.settings import TIED
from fp8convert.model.weights import Parameter, is_transposed_in_bf16
from fp8convert.storage.account import Part
from fp8convert.storage.documents import Document
from fp8convert.storage.listing import Listing
from fp8convert.storage.side_files import TEMPLATE, is_of_tokenizer, placeholders
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.written import WrittenFiles


def merged_listing(base: Checkpoint, adapter: Adapter) -> Listing:
    if base.quantized:
        base.refuse_faults()
    adapter.enter(other_family(adapter, base))
    adapter.enter(account_of_folder(adapter, base))
    matching = Matching(adapter, base)
    adapter.enter(disagreements(adapter, base, matching))
    side = SideFiles(base, adapter)
    rows = matching.rows_of(matching.embedding) if matching.embedding else 0
    ids = TokenIds(base, side, rows, needs_pad=bool(matching.classifier))
    shards, merged = _lay_out(base, matching)
    files = _files(base, adapter, side, merged)
    notes = *_notes_on_base(base, adapter), *_notes(matching, side), *ids.notes()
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
        notes=(*adapter.files.notes, *listing.notes, *notes),
        placeholders=tuple(placeholders(files, side.names)),
        account=(*_account_of_base(base, adapter, side, matching), *adapter.account),
        leave_out=listing.leave_out,
    )


def _files(
    base: Checkpoint, adapter: Adapter, side: SideFiles, merged: dict[str, list[Merged]]
) -> MergedFiles:
    owners = dict.fromkeys(base.files.sizes.keys() - base.listing.side_files.keys(), base.files)
    owners |= side.owners
    owners |= dict.fromkeys(side.written, WrittenFiles(base.listing.origin, side.written))
    routes = {name: (files, name) for name, files in owners.items()}
    routes |= {WEIGHTS: (adapter.files, adapter.weights), SETTINGS: (adapter.files, ADAPTER_CONFIG)}
    tokenizing = adapter.folder if side.has_tokenizer else base.files
    return MergedFiles(base.files, routes, (tokenizing, ""), merged)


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


def _is_adapters_file(part: Part, base: Checkpoint, adapter: Adapter) -> bool:
    """The adapter's folder may lie in the base's."""
    root, folder = base.files.path, adapter.folder.path
    if not (part.kind == "file" and root and folder):
        return False
    return (root / part.name).parent.resolve() == folder.resolve()


def _lay_out(
    base: Checkpoint, matching: Matching
) -> tuple[dict[str, list[Tensor]], dict[str, list[Merged]]]:
    """Return each shard's tensors, and those of them that are merged."""
    shards, merged = base.listing.shards, defaultdict[str, list[Merged]](list)
    ends = {
        name: max((t.offset + t.size for t in tensors), default=0)
        for name, tensors in shards.items()
    }
    stored_as = {new: old for old, new in base.renamed.items()}
    instead: dict[str, list[Tensor]] = {}  # by the stored name
    changes = matching.changes
    for name in matching.dropped:
        parts = base.parameter(base.tensors[name]).parts
        instead |= {stored_as.get(part.name, part.name): [] for part in parts}
    for name in sorted(changes, key=lambda name: changes[name].base.offset):
        tensor, saved, updates, tokens = changes[name]
        source, file = base.parameter(tensor), tensor.file
        codes, *scales = (stored_as.get(part.name, part.name) for part in source.parts)
        dtype = "BF16" if source.scheme else tensor.dtype
        shape = saved.shape if saved else shape_in_bf16(tensor, base)
        new = Tensor(name, dtype, shape, tensor.offset, file)
        if name == tensor.name:
            instead.setdefault(codes, [])
            instead |= {part: [] for part in scales}
        else:  # a classifier's head, or one that was tied to this embedding
            instead.setdefault(
                codes, [] if tensor.name in changes else [tensor._replace(name=codes)]
            )
        if new != tensor:
            new = new._replace(offset=ends[file] + -ends[file] % 8)
            ends[file] = new.offset + new.size
        instead[codes].append(new._replace(name=stored_as.get(name, name)))
        turned = not saved and is_transposed_in_bf16(tensor, base.rules)
        source = Parameter(saved._replace(file=WEIGHTS)) if saved else source
        merged[file].append(Merged(new, source, dict(updates), tokens, turned))
    listed = {
        name: [new for tensor in tensors for new in instead.get(tensor.name, [tensor])]
        for name, tensors in shards.items()
    }
    return listed, {
        f: sorted(entries, key=lambda m: m.tensor.offset) for f, entries in merged.items()
    }


def _config(config: Document, matching: Matching, ids: Document, trained: Document) -> Document:
    keys = dict(ids)  # of the decoder
    if matching.unties:
        keys[TIED] = False
    if sizes := matching.vocabulary:
        keys["vocab_size"] = sizes[1]
    nested = {key: config[key] | keys for key in NESTED if isinstance(config.get(key), dict)}
    outer = {
        key: value for key, value in keys.items() if key in config or key == TIED or not nested
    }
    if matching.classifier:
        config = {key: value for key, value in config.items() if key != "num_labels"}
        outer |= matching.classifier.config_keys(trained)
    return config | nested | outer


def _notes_on_base(base: Checkpoint, adapter: Adapter) -> Iterator[Note]:
    named, origin = adapter.config.values.get("base_model_name_or_path"), adapter.files.origin
    if (base.listing.recorded or {}).get("lora") == asdict(origin):
        text = f"{base.name} was converted with an adapter named {origin.name} already."
        yield Note(f"{text} If it is this one, its update is now added twice.", warning=True)
    elif named and PurePath(base.name).name not in str(named):
        yield Note(f"The adapter names {named} as its base. Check that {base.name} is that model.")


def _notes(matching: Matching, side: SideFiles) -> Iterator[Note]:
    others = [
        name for name in side.taken if not (is_of_tokenizer(name) or TEMPLATE.fullmatch(name))
    ]
    if side.has_tokenizer or side.has_template:
        yield Note(
            f"The {'tokenizer' if side.has_tokenizer else 'chat template'} is the adapter's."
        )
    yield from side.notes
    if others:
        yield Note(f"Taken from the adapter's folder: {some(others, 8)}.")
    if classifier := matching.classifier:
        labels = counted(classifier.labels, "label")
        yield Note(f"The output is a {classifier.architecture}, with {labels}.")
    if sizes := matching.vocabulary:
        text = f"The vocabulary goes from {sizes[0]:,} to {sizes[1]:,} rows"
        if not side.has_tokenizer:
            text += ", but the adapter has no tokenizer. Save it into the adapter's folder"
        yield Note(f"{text}.", warning=not side.has_tokenizer)
    if matching.unties:
        text = (
            "The base ties its head to its embedding, and the adapter trained them apart, so the "
            f"output has both and sets {TIED} to false. Check that your engine follows that key."
        )
        yield Note(text, warning=True)
