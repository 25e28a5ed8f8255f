"""Plan static activations: one calibrated scale for the inputs of each quantized weight."""

from collections.abc import Iterator, Sequence

import numpy as np

from fp8convert.formats.config import UNQUANTIZED
from fp8convert.messages import Note, some
from fp8convert.model.names import experts_module, input_group, siblings
from fp8convert.planning.assign import Decision, needs_input_scale
from fp8convert.planning.selection import unreached_modules
from fp8convert.planning.settings import Settings, StaticScales, WeightGroup
from fp8convert.quant.recipes import DEFAULT_RECIPE
from fp8convert.quant.schemes import TENSOR
from fp8convert.storage.tensors import Tensor


def groups_to_calibrate(decisions: Sequence[Decision]) -> set[str]:
    return {input_group(d.tensor.name) for d in decisions if needs_input_scale(d)}


def static_notes(decisions: Sequence[Decision], settings: Settings) -> Iterator[Note]:
    in_nvfp4 = [group for group in settings.used if group.scheme.has_global_scale]
    if any(group.activations == UNQUANTIZED for group in in_nvfp4):
        how = '"activations": "static" in its group' if settings.choices else "--activations static"
        yield Note(
            "NVFP4's activations keep 16 bits (W4A16), so a GPU only stores the format. For "
            f"Blackwell to compute in FP4 (W4A4), which loses more, add {how}."
        )
    if not settings.static_inputs:
        return
    text = settings.request.calibration_text
    yield Note(f"Activations get static scales, from {text.name if text else 'a built-in text'}.")
    calibrated = list(filter(needs_input_scale, decisions))
    if any(_has_one_float_scale(d.group) and siblings(d.tensor.name) for d in calibrated):
        yield Note(
            "vLLM rounds fused weights again, to the largest of their float scales, which `eval` "
            f"does not see. --recipe {DEFAULT_RECIPE} or --scheme channel avoids that."
        )
    if any(experts_module(decision.tensor.name) for decision in calibrated):
        yield Note(
            "A layer's experts share their input scales, as in vLLM and SGLang. So one that the "
            "text never reaches takes those of the others."
        )
    if kept := unreached_modules(decisions):
        warning = (
            "Left in 16 bits, since a text does not reach them and so gives no input scale: "
            f"{some(kept)}. --activations dynamic quantizes them."
        )
        yield Note(warning, warning=True)


def _has_one_float_scale(group: WeightGroup | None) -> bool:
    assert group
    return group.scheme.block == TENSOR and not group.recipe.arithmetic.has_powers_of_two


def scale_bytes(tensor: Tensor, weight: str, group: WeightGroup, scales: StaticScales) -> bytes:
    """Return the contents of a weight's input scale. Uncalibrated, it is 1."""
    scale, scheme = 1.0, group.encoding.scheme
    if group.calibrated and scales.inputs is not None:
        scale = scales.inputs[input_group(weight)]
        # NVFP4's is a global scale, over the e4m3 scales of groups whose largest code is 6.
        scale /= scheme.element.maximum if scheme.has_global_scale else 1
    values = np.full(tensor.shape, 1 / scale if scheme.divides else scale, "<f4")
    if tensor.dtype == "BF16":  # exact, since a calibrated scale has four significant bits
        values = (values.view("<u4") >> 16).astype("<u2")
    return values.tobytes()
