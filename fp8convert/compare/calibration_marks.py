"""Find out whether a checkpoint's codes were chosen by calibration, and not rounded to nearest."""

import re

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.planning.record import CALIBRATED_SOURCE

BY_MANIFEST = "its manifest"
_RECIPE_FILE = "recipe.yaml"  # llm-compressor's record of a run
_MOST_RECIPE_BYTES = 1 << 20
_CALIBRATING = re.compile(rb"^\s*(GPTQ|AutoRound)Modifier:", re.MULTILINE)


def who_says_calibrated(
    model: Checkpoint, by_user: bool = False, source: Checkpoint | None = None
) -> str | None:
    """Return what says that the model is calibrated, if anything does.

    A requantized model is so against a bf16 `source`, and not against the one that it came from.
    """
    listing = model.listing
    if not model.quantized:
        return None
    if source and not source.unmerged.quantized and has_calibrated_source(model):
        return BY_MANIFEST
    match listing.recorded, model.quantization:
        case {"calibration": {"applied": True}}, _:
            return BY_MANIFEST
        case dict(), _:  # its config and side files may be copies of a calibrated model's
            return "--calibrated" if by_user and not is_plain_conversion(model) else None
        case _, {"config_groups": dict(groups)} if any(map(_has_column_order, groups.values())):
            return "its config"
    size = min(listing.side_files.get(_RECIPE_FILE, 0), _MOST_RECIPE_BYTES)
    if size and _CALIBRATING.search(listing.files.head(_RECIPE_FILE, size)):
        return f"its {_RECIPE_FILE}"
    return "--calibrated" if by_user else None


def has_calibrated_source(model: Checkpoint) -> bool:
    return bool((model.listing.recorded or {}).get(CALIBRATED_SOURCE))


def is_plain_conversion(model: Checkpoint) -> bool:
    """Return whether we rounded it to nearest. A requantization may have kept calibrated codes."""
    match model.listing.recorded:
        case None | {"calibration": {"applied": True}} | {"requantize": _}:
            return False
    return True


def _has_column_order(group: object) -> bool:
    """Only GPTQ sets `actorder`."""
    weights = group.get("weights") if isinstance(group, dict) else None
    return isinstance(weights, dict) and bool(weights.get("actorder"))
