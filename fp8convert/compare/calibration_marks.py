"""Find out whether a checkpoint's codes were chosen by calibration, and not rounded to nearest."""

import re

from fp8convert.formats.checkpoint import Checkpoint

BY_MANIFEST = "its manifest"
_RECIPE_FILE = "recipe.yaml"  # llm-compressor's record of a run
_MOST_RECIPE_BYTES = 1 << 20
_CALIBRATING = re.compile(rb"^\s*(GPTQ|AutoRound)Modifier:", re.MULTILINE)


def who_says_calibrated(model: Checkpoint, by_user: bool = False) -> str | None:
    """Return what says that the model is calibrated, if anything does."""
    listing = model.listing
    if not model.quantized:
        return None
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
