"""From a source and options to a planned conversion. This reads what planning may not."""

from dataclasses import replace
from typing import Any

from fp8convert.checkpoint.joined import JoinedFiles
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.inventory import Inventory
from fp8convert.messages import Note
from fp8convert.paths import PathLike
from fp8convert.planning import like
from fp8convert.planning.choices import Choices
from fp8convert.planning.conversion import Conversion, plan_conversion
from fp8convert.quant.blocks import MX, parse_block
from fp8convert.steps import user_files
from fp8convert.steps.locate import locate
from fp8convert.steps.options import Options


def plan_for(
    src: PathLike, options: Options, *, download: bool = False, calibrate: bool = False
) -> tuple[Conversion, JoinedFiles]:
    choices, files = options.choices(), JoinedFiles()
    text = options.kv_text and user_files.read_text(options.kv_text)
    source = files.add(locate(src, download))
    if options.like:
        reference = Inventory(files.add(locate(options.like)), choices.rules)
        choices, note = _follow(reference, options, choices, files)
        source = replace(source, notes=(*source.notes, note))
    conversion = plan_conversion(source, choices)
    if text and calibrate:  # only now that nothing else can be refused
        from fp8convert.inference.calibration import calibrate_kv_cache

        scales = calibrate_kv_cache(files, Inventory(source, choices.rules), text)
        conversion = plan_conversion(source, replace(choices, kv_scales=scales))
    return conversion, files


def facts_of(conversion: Conversion, files: JoinedFiles) -> dict[str, Any]:
    """The fields that the results of `convert` and `plan` share."""
    choices, block = conversion.choices, conversion.block
    quantized = sum(decision.quantize for decision in conversion.decisions)
    return {
        "revision": files.origin.revision,
        "recipe": choices.recipe.name,
        "scheme": block.scheme,
        "block": (block.rows, block.cols),
        "scale_dtype": str(choices.recipe.arithmetic.scale_dtype),
        "format": choices.format,
        "tensors_quantized": quantized,
        "tensors_kept": len(conversion.decisions) - quantized,
        "source_bytes": sum(files.sizes[name] for name in conversion.source_files),
        "output_bytes": conversion.plan.output_bytes,
    }


def _follow(
    reference: Inventory, options: Options, choices: Choices, files: JoinedFiles
) -> tuple[Choices, Note]:
    """What the user has not chosen, the reference does."""
    from fp8convert.comparing import search  # few conversions need it, and all would wait

    label = reference.source.origin.name
    if fault := like.fault_of_reference(reference):
        raise Fp8ConvertError(f"{label} cannot be followed. {fault} Give --like another FP8 model.")
    block = options.asked_block() or (None if options.scheme else parse_block(reference.block))
    if options.recipe:
        name, how = options.recipe, "as you asked"
    elif options.like_base:
        base = Inventory(files.add(locate(options.like_base)), choices.rules)
        name, how = search.identify(files, base, reference)
    else:
        powers = block == MX or search.has_powers_of_two(files, reference)
        name = like.assumed_recipe(like.scale_dtype_of(reference), powers)
        how = "which is assumed from its scales; --like-base finds it, and --recipe overrides it"
    choices = like.choices_like(reference, choices, name, block, options.asked_dtype())
    return choices, Note(f"Like {label}, with recipe {choices.recipe.name}, {how}.")
