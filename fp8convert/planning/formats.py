"""The format to write: one in which some engine loads the scheme and the scales."""

from dataclasses import replace

from fp8convert.engines.engines import ENGINES, Engine, reads
from fp8convert.errors import Fp8ConvertError
from fp8convert.formats.config import FORMATS
from fp8convert.formats.declared import COMPRESSED_TENSORS, FP8
from fp8convert.messages import Note
from fp8convert.planning.choices import Choices
from fp8convert.quant.arithmetic import ScaleDtype
from fp8convert.quant.blocks import PORTABLE, TENSOR, Block


def choose_format(choices: Choices, routed: bool) -> tuple[Choices, list[Note]]:
    """`routed` says whether routed experts are quantized."""
    block, engine = choices.block or PORTABLE, choices.engine
    engines = [engine] if engine else list(ENGINES.values())
    e8m0 = choices.recipe.arithmetic.scale_dtype is ScaleDtype.E8M0 and block.scheme != "mx"

    def loads(format: str, block: Block, e8m0: bool) -> bool:
        # The compressed-tensors library has no arithmetic for that dtype.
        able = (e for e in engines if not e8m0 or (e.e8m0 and format != COMPRESSED_TENSORS))
        return any(reads(one, format, block, routed) for one in able)

    asked = [choices.format] if choices.format else list(FORMATS)
    format = next((format for format in asked if loads(format, block, e8m0)), None)
    if format is None:
        fp32 = "--scale-dtype fp32"
        nearest = (
            *(fp32 for one in asked if loads(one, block, False)),
            *(f"--format {one}" for one in FORMATS if loads(one, block, e8m0)),
            *(f"--format {one} {fp32}" for one in FORMATS if loads(one, block, False)),
            f"--scheme block --format {FP8}" + (f" {fp32}" if e8m0 else ""),
        )
        raise Fp8ConvertError(
            f"{_subject(engine)} the {block.scheme} scheme{' with e8m0 scales' * e8m0} in the "
            f"{' or the '.join(asked)} format. The nearest that loads is {nearest[0]}."
        )
    notes = []
    if format != asked[0]:
        notes.append(Note(f"The format is {format}: {_subject(engine).lower()} this in {FP8}."))
    if format == FP8 and block == TENSOR and engine is None:
        text = (
            "These scales have the name that vLLM and SGLang read. transformers would ignore them, "
            "and load wrong values: for it, add --engine transformers or --format "
            f"{COMPRESSED_TENSORS}."
        )
        notes.append(Note(text, warning=True))
    return replace(choices, format=format), notes


def _subject(engine: Engine | None) -> str:
    return f"{engine.name} does not load" if engine else "No engine loads"
