"""Run `verify`'s checks of headers and side files on a planned output, before any work."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from shlex import quote

from fp8convert.compare.carried_files import plain_utf8
from fp8convert.compare.checks import Finding, check_headers, check_side_files
from fp8convert.compare.engine_checks import check_engines
from fp8convert.compare.static_scales import check_scale_values, check_static_scales, static_scales
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.checkpoint import KV_TENSOR, Checkpoint
from fp8convert.formats.modelopt import SECOND_FILE
from fp8convert.messages import Note, some
from fp8convert.model.decoder import Decoder
from fp8convert.model.names import experts_module, fused_module, module_of
from fp8convert.planning.planner import Conversion
from fp8convert.storage.documents import CONFIG, MAX_DOCUMENT_BYTES
from fp8convert.storage.files import Files
from fp8convert.storage.listing import SINGLE_SHARD, Listing
from fp8convert.storage.side_files import is_needed
from fp8convert.storage.tensors import Tensor
from fp8convert.storage.written import WrittenFiles
from fp8convert.stream.jobs import OutputFile


def checked(conversion: Conversion, files: Files) -> Conversion:
    """Mend what can be mended, and refuse a plan whose output `verify` would fail.

    The engines' verdicts are the planner's to act on, since a user may ask for a format by name.
    """
    stored = _texts_for_loaders(conversion.source.listing)
    texts = {name: plain_utf8(text) for name, text in stored.items()}
    for found in _findings(conversion, texts, files) if conversion.output else ():
        if found.severity == "error" and found.check != "engine":
            raise Fp8ConvertError(
                f"The conversion of {conversion.source.name} would fail `verify`. {found.text} "
                + _next_step(found, conversion)
            )
    return _with_files(conversion, {n: text for n, text in texts.items() if text != stored[n]})


def _texts_for_loaders(source: Listing) -> dict[str, bytes]:
    return {
        name: source.files.head(name, size)
        for name, size in source.side_files.items()
        if name.endswith((".json", ".jinja")) and is_needed(name, source.side_files)
        if 0 < size < MAX_DOCUMENT_BYTES
    }


def _with_files(conversion: Conversion, mended: Mapping[str, bytes]) -> Conversion:
    if not mended:
        return conversion
    plan = conversion.plan
    outputs = tuple(
        OutputFile.of(file.name, mended[file.name]) if file.name in mended else file
        for file in plan.files
    )
    note = Note(f"Written as UTF-8 with no byte-order mark, as loaders need: {some(list(mended))}.")
    return replace(conversion, plan=replace(plan, files=outputs, notes=(*plan.notes, note)))


def _findings(
    conversion: Conversion, texts: Mapping[str, bytes], files: Files
) -> Iterator[Finding]:
    assert conversion.output
    model = replace(conversion.output, listing=_planned_listing(conversion, texts), renamed={})
    yield from check_side_files(model.listing)
    yield from check_headers(model, Decoder(model.model_tensors(), model.listing, model.rules))
    yield from check_static_scales(model)
    yield from check_scale_values(_copied_scales(model, conversion), files)
    if conversion.support:
        yield from check_engines(conversion.support, None, None, model.listing)


def _planned_listing(conversion: Conversion, texts: Mapping[str, bytes]) -> Listing:
    """One empty file stands for the shards and their index, which the checks do not read."""
    source, plan = conversion.source.listing, conversion.plan
    configs = (file for file in plan.files if file.name in (CONFIG, SECOND_FILE))
    contents = {file.name: next(file.known)[1] for file in configs}
    files = WrittenFiles(source.origin, {**texts, **contents, SINGLE_SHARD: b""})
    config, recorded = files.document(CONFIG), plan.manifest["choices"]
    return replace(source, files=files, config=config, recorded=recorded)


def _copied_scales(model: Checkpoint, conversion: Conversion) -> Iterator[Tensor]:
    """Yield the static scales that come from the source or the reference, as they are stored."""
    restored = {parameter.tensor.name: parameter.tensor for parameter in conversion.restored}
    names = (tensor.name for tensor in static_scales(model) if tensor.file)
    return filter(None, map(ChainMap(restored, conversion.source.tensors).get, names))


def _next_step(error: Finding, conversion: Conversion) -> str:
    if error.check == "bad_file":
        return "Restore that file or, to convert without it, name it in --leave-out."
    if error.check.startswith("kv_") or KV_TENSOR.search(error.tensor or ""):
        return "Add --kv-cache static for new scales, or drop the source's with --leave-out."
    if error.check in ("bad_scale", "stray_scales") and error.tensor:
        return f"To convert without it, add --leave-out {quote(error.tensor)}."
    for decision in conversion.decisions:
        name = decision.tensor.name
        if decision.quantize and error.tensor in (name, module_of(name), fused_module(name)):
            return f"To leave it unquantized, add --keep {quote(experts_module(name) or name)}."
    return "Correct the source, or a copy of its config.json in a folder for --config-from."
