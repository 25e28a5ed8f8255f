"""Open the files that the request names, plan, and calibrate."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from fp8convert.arguments import PathLike
from fp8convert.commands.planned import checked
from fp8convert.commands.request import parse_request
from fp8convert.commands.sources import read_source
from fp8convert.compare.calibration_marks import has_calibrated_source, who_says_calibrated
from fp8convert.engines.served import precision_of
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.evaluate.texts import Text
from fp8convert.formats import FORMATS, PARAMS, format_of
from fp8convert.formats.checkpoint import Checkpoint, read_checkpoint, sample_scales
from fp8convert.formats.vendors import MISTRAL
from fp8convert.lora.adapter import Adapter
from fp8convert.lora.listing import merged_listing
from fp8convert.messages import Note, Progress
from fp8convert.output.commit import RunOptions
from fp8convert.planning.like import fault_of_reference
from fp8convert.planning.planner import Conversion, Inputs, plan_conversion, plan_dequantizing
from fp8convert.planning.request import Options, Request, Template, TextOrigin
from fp8convert.planning.settings import StaticScales
from fp8convert.planning.templates import RECIPES_KEY, Followed, Templates, followed
from fp8convert.planning.verdicts import judged
from fp8convert.quant.devices import Device
from fp8convert.storage.account import settle
from fp8convert.storage.sources import JoinedFiles, locate


class OpenedSource(NamedTuple):
    inputs: Inputs
    files: JoinedFiles


def prepare(
    src: PathLike,
    options: Options,
    *,
    download: bool = False,
    begun: Template | None = None,
    scales_on: Device | None = None,
    output: RunOptions | None = None,
    report: Progress | None = None,
    opened: OpenedSource | None = None,
) -> tuple[Conversion, JoinedFiles]:
    """Static scales are calibrated only `scales_on` a device, and codes only for an `output`.

    `opened` saves reading the headers again, where several conversions differ only in schemes.
    """
    text = _calibration_text(options)
    request = parse_request(options, TextOrigin(text.name, text.digest) if text else None)
    inputs, files = opened or open_source(src, options, request, download)
    base, notes = inputs.source.unmerged, list(text.notes if text else ())
    reference = source = None
    if path := options.get("like"):
        model = read_checkpoint(files.add(locate(path)), request.rules)
        reference = reference_template(model, options, request, files)
    if request.requantize and base.quantized:
        base.refuse_faults()
        source = followed(base, partial(sample_scales, base.files))
    elif request.requantize:
        notes.append(Note("The source is not quantized, so --requantize changes nothing."))
    inputs = inputs._replace(
        templates=Templates(begun=begun, reference=reference, source=source),
        notes=notes,
        scales=StaticScales(kv=request.kv_scales),
        is_calibrated=bool(who_says_calibrated(base)) or has_calibrated_source(base),
    )
    conversion = plan_conversion(request, inputs)
    if text and not conversion.settings.calibrates:
        raise Fp8ConvertError(
            "--calibration-text is for --activations static, for --calibrate, or for --kv-cache "
            "static without --kv-scales. Add one of those."
        )
    conversion = checked(judged(conversion, inputs), files)
    rounds = request.calibrate and output
    if not (rounds or (scales_on and conversion.settings.calibrates)):
        return conversion, files
    check_installed()  # running a text is slow, so it follows every check
    from fp8convert.commands.calibrating import with_rounding, with_scales

    report = report or Progress(False)
    if rounds:
        inputs = with_rounding(inputs, conversion, files, text, rounds, report)
    elif scales_on:
        inputs = with_scales(inputs, conversion, files, text, scales_on, report)
    # Weights that the text never reaches get no input scale, so the layout may change once more.
    return checked(judged(plan_conversion(request, inputs), inputs), files), files


def prepare_dequantizing(
    src: PathLike, options: Options, download: bool
) -> tuple[Conversion, JoinedFiles]:
    request, documents = parse_request(options), {}
    inputs, files = open_source(src, options, request, download)
    if format_of(inputs.source.unmerged.quantization) is FORMATS[MISTRAL]:
        documents[PARAMS] = inputs.source.files.document(PARAMS)
        del documents[PARAMS]["quantization"]
        text = (
            "Mistral's loaders find only shards named consolidated*.safetensors, so rename these."
        )
        inputs = inputs._replace(notes=[Note(text, warning=True)])
    return checked(plan_dequantizing(request, inputs, documents), files), files


def open_source(
    src: PathLike, options: Options, request: Request, download: bool = False
) -> OpenedSource:
    """Read the source's headers, with any adapter merged in."""
    globs, adapter, config_from = request.leave_out, None, options.get("config_from")
    listing = read_source(src, download, config_from, globs, request.restore_mtp, request.rules)
    if (lora := options.get("lora")) is not None:
        base, adapter = read_checkpoint(listing, request.rules), Adapter(lora, download, globs)
        listing = merged_listing(base, adapter)
    listing = replace(listing, account=settle(listing.account, globs), leave_out=globs)
    source = read_checkpoint(listing, request.rules)
    files = JoinedFiles()
    files.add(source.listing)
    return OpenedSource(Inputs(source, adapter=adapter.files.origin if adapter else None), files)


def reference_template(
    model: Checkpoint,
    options: Mapping[str, Any],
    request: Request,
    files: JoinedFiles,
    is_served: bool = False,
) -> Followed:
    """Describe --like's checkpoint, with its recipe if --like-base or its manifest tells that."""
    if fault := fault_of_reference(model):
        raise Fp8ConvertError(
            f"{model.name} cannot be followed. {fault} Give --like another release."
        )
    recorded, sample = model.listing.recorded or {}, partial(sample_scales, files)
    if options.get("like_base") and not request.rest.recipe:
        from fp8convert.compare.explanations import identify

        base = read_checkpoint(files.add(locate(options["like_base"])), request.rules)
        return followed(model, sample, *identify(files, base, model))
    if "recipe" in recorded and (is_served or RECIPES_KEY in recorded):
        return followed(model, sample, recorded["recipe"], "as its manifest records")
    return followed(model, sample)


def _calibration_text(options: Options) -> Text | None:
    paths = dict.fromkeys(filter(None, (options.get("calibration_text"), options.get("kv_text"))))
    texts = list(map(Text, paths))
    if len({text.digest for text in texts}) > 1:
        raise Fp8ConvertError(
            "--calibration-text and --kv-text differ, and one text gives all the scales. Drop "
            "--kv-text."
        )
    return texts[0] if texts else None


def shared_fields(conversion: Conversion, files: JoinedFiles) -> dict[str, Any]:
    """Return the fields that the results of `convert` and `plan` share."""
    settings = conversion.settings
    quantized = sum(decision.quantize for decision in conversion.decisions)
    return {
        "revision": files.origin.revision,
        "recipe": settings.recipe_name,
        "scheme": settings.scheme_name,
        "experts": settings.experts and settings.experts.scheme.name,
        "schemes": tuple(dict.fromkeys(map(str, conversion.schemes))),
        "block": tuple(settings.main.scheme.block),
        "scale_dtype": str(settings.main.recipe.arithmetic.scale_dtype),
        "format": settings.format.name,
        "precision": precision_of(conversion.output or conversion.source),
        "tensors_quantized": quantized,
        "tensors_kept": len(conversion.decisions) - quantized,
        "source_bytes": sum(files.sizes[name] for name in conversion.source_files),
        "output_bytes": conversion.plan.output_bytes,
        "requantized": bool(settings.source),
    }
