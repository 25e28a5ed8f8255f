"""Make a source's names and config agree with its tensors, and account for each change.

Where the two disagree, engines differ in which they follow. What the tensors decide is mended, and
what they do not stops the run.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from fp8convert.model.decoder import HEAD, Decoder, misshapen, uneven_lists, without_prefix
from fp8convert.model.names import is_later_expert, layer_of, template_of
from fp8convert.model.prefixes import misplaced_modules
from fp8convert.model.rules import NESTED, Architecture, Rules, unwrapped
from fp8convert.model.settings import (
    IF_IT_LOADS,
    TIED,
    checks_config,
    evaluate,
    facts_of,
    is_size,
    keys_of,
)
from fp8convert.storage.account import Part
from fp8convert.storage.documents import Document
from fp8convert.storage.files import Files
from fp8convert.storage.listing import Listing
from fp8convert.storage.side_files import is_weights
from fp8convert.storage.tensors import Tensor

MTP_COUNTS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_layers",
    "num_mtp_modules",
)
_OF_MTP = re.compile("mtp|nextn|multi_token", re.IGNORECASE)
_HEAD_SIZES = ("head_dim", "num_key_value_heads")  # the first is needed to find the second
_HEAD, _EMBEDDING = f"{HEAD}.weight", "embed_tokens.weight"
_SAMPLES = 4

Moves = dict[str, str]  # for the start of a name, what takes its place


def mended(listing: Listing, restores_mtp: bool = False, rules: Document | None = None) -> Listing:
    """`rules` are the user's, or those that the source's conversion recorded."""
    by_facts, tensors = checks_config(rules or listing.recorded_rules), _distinct_tensors(listing)
    if by_facts:
        for mend in _usual_names, _embedding_from_head:
            moves, parts = mend(listing, tensors)
            listing = _accounted(listing, parts)
            if moves:
                listing = _with_moves(listing, moves)
                tensors = _distinct_tensors(listing)
    if not restores_mtp:
        listing = _without_lost_mtp(listing)
    if by_facts:
        listing = _with_even_lists(_with_sizes(listing, tensors), tensors)
    return _accounted(listing, _untied_head(listing, tensors))


def _accounted(listing: Listing, parts: Iterable[Part]) -> Listing:
    added = tuple(parts)
    return replace(listing, account=listing.account + added) if added else listing


def _distinct_tensors(listing: Listing) -> list[Tensor]:
    """Return the tensors under their plain names, with one expert for each layer."""
    return [
        tensor._replace(name=unwrapped(tensor.name))
        for tensor in listing.tensors
        if not is_later_expert(tensor.name)
    ]


def _usual_names(listing: Listing, tensors: Sequence[Tensor]) -> tuple[Moves, list[Part]]:
    names = {tensor.name for tensor in tensors}
    moves, parts = {}, []
    taken = set(names)
    for old, new in misplaced_modules(names, listing.config).items():
        moved = {_moved(name, {old: new}) for name in names if f"{name}.".startswith(f"{old}.")}
        glob = old if old in names else f"{old}.*"
        if taken.isdisjoint(moved):
            moves[old] = new
            taken |= moved
            why = f"{old} becomes {new}, where loaders look for it"
            parts.append(Part(listing.origin.name, "tensor", glob, "mended", why))
        else:
            why = "no loader looks there, and the name that it should have is taken"
            step = f"If it is the right one, leave out those of {new} instead. {IF_IT_LOADS}"
            parts.append(Part(listing.origin.name, "tensor", glob, "stops", why, step))
    return moves, parts


def _embedding_from_head(listing: Listing, tensors: Sequence[Tensor]) -> tuple[Moves, list[Part]]:
    """Of a tied pair, safetensors' `save_model` keeps the head, and engines need the embedding."""
    names = {without_prefix(tensor.name): tensor.name for tensor in tensors}
    if _HEAD not in names or _EMBEDDING in names:
        return {}, []
    decoder = _decoder(listing, tensors)
    layer = next((name for name in names if name.startswith("layers.")), None)
    if not (layer and _is_tied(decoder) and decoder.form and _EMBEDDING in decoder.form["shapes"]):
        return {}, []
    old, new = names[_HEAD], names[layer].removesuffix(layer) + _EMBEDDING
    why = f"{old} becomes {new}, which is tied to it and was not saved"
    return {old: new}, [Part(listing.origin.name, "tensor", old, "mended", why)]


def _is_tied(decoder: Decoder) -> bool:
    return decoder.values.get(TIED) is True and decoder.rules.architecture.tied is not False


def _with_moves(listing: Listing, moves: Moves) -> Listing:
    shards = {
        shard: [tensor._replace(name=_moved(tensor.name, moves)) for tensor in tensors]
        for shard, tensors in listing.shards.items()
    }
    return replace(listing, shards=shards)


def _moved(name: str, moves: Moves) -> str:
    plain = unwrapped(name)
    for old, new in moves.items():
        if f"{plain}.".startswith(f"{old}."):
            return new + plain.removeprefix(old)
    return name


def has_mtp(listing: Listing) -> bool:
    """Return whether any tensor, or any file that is carried over, may be of MTP layers."""
    architecture, rules = Architecture.of(listing.config), Rules({})
    names = [tensor.name for tensor in _distinct_tensors(listing)]
    if any(map(_OF_MTP.search, [*names, *filter(is_weights, listing.side_files)])):
        return True
    return any(architecture.is_mtp(name) and not rules.in_tower(name) for name in names)


def without_mtp(config: Document) -> tuple[Document, dict[str, int]]:
    """Return the config with no multi-token-prediction layers, and the counts that it had."""
    config, counts = dict(config), dict[str, int]()
    for key in (*NESTED, "mtp_config"):
        if isinstance(config.get(key), dict):
            config[key], inner = without_mtp(config[key])
            counts |= inner
    for key in MTP_COUNTS:
        if is_size(config.get(key)):
            counts[key], config[key] = config[key], 0
            _trim_lists(config, counts[key])
    return config, counts


def _trim_lists(config: Document, mtp_layers: int) -> None:
    """Shorten the lists that have an item for each layer, the MTP layers included."""
    if is_size(layers := config.get("num_hidden_layers")) and layers:
        for key, value in config.items():
            of_layers = re.search(r"layer_types|(compress_ratios|rope_theta|factors|limits)", key)
            if of_layers and isinstance(value, list) and len(value) == layers + mtp_layers:
                config[key] = value[:layers]


def _without_lost_mtp(listing: Listing) -> Listing:
    config, counts = without_mtp(listing.config)
    if not counts or has_mtp(listing):
        return listing
    why = "{} in the config becomes 0, from {}, since no tensor is of such a layer"
    parts = (
        Part(listing.origin.name, "key", key, "mended", why.format(key, count))
        for key, count in counts.items()
    )
    return _accounted(replace(listing, config=config), parts)


def _decoder(listing: Listing, tensors: Sequence[Tensor]) -> Decoder:
    return Decoder(tensors, listing, Rules(listing.config))


def _with_key(listing: Listing, key: str, value: object, how: str) -> Listing:
    """Set a key of the decoder's config, and account for that."""
    config = listing.config
    inner = next((name for name in NESTED if isinstance(config.get(name), dict)), None)
    config = config | ({inner: config[inner] | {key: value}} if inner else {key: value})
    part = Part(listing.origin.name, "key", key, "mended", f"{key} in the config becomes {how}")
    return _accounted(replace(listing, config=config), [part])


def _with_even_lists(listing: Listing, tensors: Sequence[Tensor]) -> Listing:
    """Fit each list with an item for each layer to the layers, if it is clear which items stay."""
    decoder = _decoder(listing, tensors)
    if decoder.own_code or not (facts_of(decoder.kind) and (uneven := uneven_lists(decoder))):
        return listing
    count = decoder.values["num_hidden_layers"]
    layers = {layer_of(name) for name, _ in decoder.names} - {None}
    if len(layers) != count:
        return listing
    left_out = {layer_of(part.name) for part in listing.account if part.fate == "left out"}
    has_window = decoder.values.get("sliding_window")
    for key, items in uneven.items():
        is_uniform = all(item == items[0] for item in items)
        how = f"a list of {count}, from {len(items)}, like the layers"
        if len(items) > count and (is_uniform or left_out >= set(range(count, len(items)))):
            listing = _with_key(listing, key, items[:count], how)
        elif is_uniform and items[0] == "full_attention" and not has_window:
            listing = _with_key(listing, key, items[:1] * count, how)
    return listing


def _with_sizes(listing: Listing, tensors: Sequence[Tensor]) -> Listing:
    """Give each size that the config leaves open its value, where loaders would not find that."""
    decoder = _decoder(listing, tensors)
    if not (decoder.layout and decoder.form and decoder.usual_class) or decoder.own_code:
        return listing
    configs = (*map(listing.config.get, NESTED), listing.config)
    stated = next(config for config in configs if isinstance(config, dict))
    defaults = facts_of(decoder.kind).get("defaults", {})
    nulls = [key for key in decoder.layout["keys"] if stated.get(key, 0) is None]
    for key in dict.fromkeys([*_HEAD_SIZES, *nulls]):
        if stated.get(key) is not None or not (size := _size_by_tensors(decoder, key)):
            continue
        # transformers refuses a null where its default is a number.
        is_refused = key in nulls and is_size(defaults.get(key))
        if not (is_refused or decoder.values.get(key) not in (None, size)):
            continue
        candidate = _with_key(listing, key, size, f"{size}, as the tensors have it")
        checked = _decoder(candidate, tensors)
        if len(list(misshapen(checked))) < len(list(misshapen(decoder))) + is_refused:
            listing, decoder = candidate, checked
    return listing


def _size_by_tensors(decoder: Decoder, key: str) -> int | None:
    """Solve for a key each product that has it. For head_dim, only those of the query heads."""
    assert decoder.form
    sizes = set()
    for name, shape in decoder.names:
        formulas = decoder.form["shapes"].get(template_of(name), ())
        for formula, size in zip(formulas, shape, strict=False):
            keys = keys_of(formula or "1")
            if key not in keys or (key == _HEAD_SIZES[0] and _HEAD_SIZES[1] in keys):
                continue
            # Each formula is linear in each of its keys.
            at_1, at_2 = (evaluate(formula, decoder.values | {key: n}) for n in (1, 2))
            if at_1 and at_2 and at_2 > at_1:
                sizes.add(1 + (size - at_1) / (at_2 - at_1))
    solution = sizes.pop() if len(sizes) == 1 else 0.0
    return int(solution) if solution >= 1 and solution.is_integer() else None


def _untied_head(listing: Listing, tensors: Sequence[Tensor]) -> Iterator[Part]:
    """Stop at a saved head that is not the embedding, if the config ties the two."""
    pair = [tensor for tensor in tensors if without_prefix(tensor.name) in (_HEAD, _EMBEDDING)]
    if len(pair) != 2:
        return
    head, embedding = sorted(pair, key=lambda tensor: HEAD not in tensor.name)
    if (head.dtype, head.shape) != (embedding.dtype, embedding.shape) or HEAD not in head.name:
        return
    files = listing.files
    if _is_tied(_decoder(listing, tensors)) and _sample(files, head) != _sample(files, embedding):
        why = (
            "it differs from the embedding, to which the config ties it, so transformers would "
            "use it and serving engines would not"
        )
        step = (
            f"If it was trained, set {TIED} to false in config.json, or in a copy of it in a "
            "folder for --config-from."
        )
        stored = next(t.name for t in listing.tensors if unwrapped(t.name) == head.name)
        yield Part(listing.origin.name, "tensor", stored, "stops", why, step)


def _sample(files: Files, tensor: Tensor) -> bytes:
    with closing(files.open(tensor.file)) as reader:
        return reader.sample(_SAMPLES, tensor.size, tensor.offset)
