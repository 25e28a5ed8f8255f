"""`quantize_named`: quantize a model, or a stream of named tensors, as `convert` would."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from fp8convert.arguments import PathLike, expand
from fp8convert.commands.options import as_patterns, read_rules, takes
from fp8convert.commands.prepare import reference_template
from fp8convert.commands.request import parse_request
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats import read_quant_config
from fp8convert.formats.checkpoint import read_checkpoint
from fp8convert.formats.config import EXPERT_DTYPE, quantization_config
from fp8convert.live.adapters import Adapted, weights_of
from fp8convert.live.by_rules import ByRules
from fp8convert.live.encoder import Encoder
from fp8convert.live.inputs import header_of
from fp8convert.live.served import Served
from fp8convert.live.served_config import config_template
from fp8convert.live.sources import from_model, from_stream
from fp8convert.live.stored_names import Stored
from fp8convert.live.target import Destination, split_experts
from fp8convert.model.rules import Rules, clean_name
from fp8convert.model.weights import as_fused
from fp8convert.planning.request import Request, WeightOptions
from fp8convert.planning.resolve import resolve_groups
from fp8convert.planning.templates import Templates
from fp8convert.storage.documents import Document
from fp8convert.storage.sources import JoinedFiles, finished, locate
from fp8convert.storage.tensors import Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes(WeightOptions)
def quantize_named(
    tensors: torch.nn.Module | Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    config: Any = None,
    *,
    like: PathLike | None = None,
    like_base: PathLike | None = None,
    **options: "Unpack[WeightOptions]",
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the names and tensors that `convert` would write, each as soon as its source arrives.

    Args:
        tensors: A model, whose LoRA adapters are merged in; or all or some of its tensors, as
            pairs or a state dict. DTensors come out whole, so every rank must read the stream.
        config: The model's config, as a dict or a transformers object; by default that of the
            model. It selects the family's rules, and its `quantization_config` is followed.
        like: The checkpoint that the engine serves, as a folder or a Hub id. The stream has its
            names, dtypes and shapes, and `config` is not needed.
        like_base: The bf16 model that `like` was made from, to find its recipe.

    The options are those of `convert`. A stream shows no shapes in advance, so the block `auto`
    means 128x128 there. NVFP4 weights that share a global scale wait until a tensor of another
    module arrives, so a module's weights must follow each other.
    """
    asked: Document = {**options, "like": like, "like_base": like_base}
    model, weights = weights_of(tensors) if isinstance(tensors, torch.nn.Module) else (None, None)
    config = getattr(model, "config", None) if config is None else config
    served = _served(asked) if like else None
    if weights is None:
        target: Destination = served or ByRules(*_by_rules(_as_document(config), asked), None)
        stream = from_stream(tensors, target)
    else:
        target, stream = _for_model(model, weights, served, config, asked)
    encoder, names = Encoder(target, whole=weights is not None), list[str]()
    for stored in stream:
        outputs = target.outputs(_header(stored, target.rules), stored.split)
        names += (output.tensor.name for output in outputs.parameters)
        yield from encoder.add(stored.values, outputs)
    yield from encoder.finish()
    if weights is None:
        target.finish(names, whole=False)


def _for_model(
    model: Any, weights: Mapping[str, Adapted], served: Served | None, config: Any, asked: Document
) -> tuple[Destination, Iterator[Stored]]:
    """Find a wrong name or shape before the engine has taken anything."""
    target: Destination
    if served:
        target, (layout, stream) = served, from_model(model, weights, served.rules, served)
    else:
        request, templates, rules = _by_rules(_as_document(config), asked)
        layout, stream = from_model(model, weights, rules, None)
        tensors = [tensor for stored in layout for tensor in _as_saved(stored, rules)]
        target = ByRules(request, templates, rules, tensors)
    every = (target.outputs(_header(stored, target.rules), stored.split) for stored in layout)
    target.finish([p.tensor.name for outputs in every for p in outputs.parameters], whole=True)
    return target, stream


def _header(stored: Stored, rules: Rules) -> Tensor:
    return header_of(clean_name(stored.name, rules), stored.values)


def _as_saved(stored: Stored, rules: Rules) -> Iterable[Tensor]:
    tensor = _header(stored, rules)
    fused = as_fused(tensor, rules, {}) if stored.split else None
    return split_experts(tensor, fused) if fused else [tensor]


def _as_document(config: Any) -> Document:
    config = config.to_dict() if hasattr(config, "to_dict") else config or {}
    if not isinstance(config, Mapping):
        raise Fp8ConvertError(
            f"`config` is of type {type(config).__name__}. Give a dict or a transformers config, "
            "or give `like` a checkpoint's path."
        )
    document: Document = json.loads(json.dumps(dict(config), default=str))  # enums become text
    return document


def _by_rules(config: Document, options: Document) -> tuple[Request, Templates, Rules]:
    request = parse_request({key: value for key, value in options.items() if value is not None})
    served = read_quant_config(quantization_config(config), config.get(EXPERT_DTYPE))
    template = config_template(served) if served else None
    if served and not (template or request.rest.scheme_name or request.in_rules.rest.scheme):
        raise Fp8ConvertError(
            "The quantization_config does not say how each weight is stored. Give `like` the "
            "served checkpoint, or choose a `scheme`."
        )
    return request, Templates(served=template), Rules(config, request.rules)


def _served(options: Document) -> Served:
    """A trainer calls at every step, or for every bucket, so the headers are read only once."""
    plain: Document = {**options, "rules": read_rules(options.get("rules"))}
    plain |= {key: as_patterns(plain.get(key) or ()) for key in ("keep", "quantize")}
    paths = {key: os.fspath(plain[key]) for key in ("like", "like_base") if plain[key]}
    text = json.dumps(plain | paths, default=str)
    return _open_served(text, tuple(map(_state_of, paths.values())))


def _state_of(source: str) -> object:
    """Return something that changes when a local checkpoint does."""
    with suppress(OSError):
        path = expand(source).resolve()
        files = sorted(path.iterdir()) if path.is_dir() else [path]
        stats = {file: file.stat() for file in files}
        return tuple((file, s.st_ino, s.st_size, s.st_ctime_ns) for file, s in stats.items())
    return None


@lru_cache(maxsize=2)
def _open_served(text: str, _state: object) -> Served:
    options, files = json.loads(text), JoinedFiles()
    request = parse_request(options)
    listing = files.add(finished(locate(options["like"])))
    model = read_checkpoint(listing, request.rules)
    templates = Templates(reference=reference_template(model, options, request, files, True))
    rules = Rules(model.config, Rules({}, request.rules).own or listing.recorded_rules)
    return Served(model, resolve_groups(request, templates, rules))
