"""What one side's tile shows by itself: NaN, bad scales, outliers, and the size of its weights."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.model.names import is_later_expert
from fp8convert.model.weights import WeightData
from fp8convert.quant.dtypes import Floats
from fp8convert.quant.schemes import ONE_WEIGHT, Block, are_powers_of_two
from fp8convert.stream.outliers import LEAST_OUTLIER, find_outlier
from fp8convert.stream.recode import first_broken

# The median weight of a trained linear layer lies near 0.01, and with T5 or muP up to about 1.
TENSOR_WARNING = 2.0
_SAMPLED = 32  # rows, and as many columns

Place = tuple[int, int]
Places = Mapping[str, Place]  # the first row and column at which each kind of thing was found


def place_of(kind: str, where: NDArray[np.bool_], block: Block = ONE_WEIGHT) -> dict[str, Place]:
    """Find the first weight of the first block for which `where` is true, if any."""
    if not where.any():
        return {}
    down, across = divmod(int(where.argmax()), where.shape[1])
    return {kind: (down * max(block.rows, 0), across * max(block.cols, 0))}


def earliest(known: Places, found: Places, corner: Place) -> dict[str, Place]:
    """Merge in the places `found` in a tile, which count from its corner."""
    moved = {kind: (corner[0] + row, corner[1] + col) for kind, (row, col) in found.items()}
    return {**known} | {kind: min(at, known.get(kind, at)) for kind, at in moved.items()}


class Magnitude(NamedTuple):
    typical: float  # the median of the weights that are not zero; 0 if all are
    scale: float = 0  # the median of the scales that go with them
    largest_scale: float = 0


class Inspection(NamedTuple):
    faults: Places  # outlier, nan_code, bad_scale, no_power_of_two or not_finite
    magnitude: Magnitude | None = None  # if it was measured

    def joined(self, tile: "Inspection", corner: Place) -> "Inspection":
        """Add a tile. The medians are those of the tile with the largest weights."""
        magnitude = self.magnitude or tile.magnitude
        if self.magnitude and tile.magnitude:
            largest = max(self.magnitude.largest_scale, tile.magnitude.largest_scale)
            magnitude = max(self.magnitude, tile.magnitude)._replace(largest_scale=largest)
        return Inspection(earliest(self.faults, tile.faults, corner), magnitude)


NOTHING = Inspection({})


def inspect(tile: WeightData, measure: bool, model: Checkpoint | None = None) -> Inspection:
    """Look for an outlier. With `measure` find the magnitude, and with its `model` bad values."""
    scheme, scales, faults = tile.weight.scheme, None, dict[str, Place]()
    if scheme:
        scales = tile.scale_values
        peak = scheme.element.maximum * scales.item(scales.argmax())  # the most that it could hold
        faults = _bad_values(tile, scales, peak, model) if model else {}
        if not peak <= LEAST_OUTLIER and (place := find_outlier(tile)):
            faults["outlier"] = place
        # There may be thousands of experts, and small scales alone show that one is not too large.
        measure = measure and not (peak < TENSOR_WARNING and is_later_expert(tile.weight.name))
    elif model and (broken := first_broken(tile)):
        faults["not_finite"] = broken[1:]
    if not (faults or measure):
        return NOTHING
    return Inspection(faults, _magnitude_of(tile, scales) if measure else None)


def _bad_values(
    tile: WeightData, scales: Floats, peak: float, model: Checkpoint
) -> dict[str, Place]:
    scheme, faults = tile.weight.scheme, dict[str, Place]()
    assert scheme
    if scheme.element.has_nan(tile.values):
        faults |= place_of("nan_code", np.isnan(scheme.element.values[tile.values]))
    if not (peak < math.inf and scales.item(scales.argmin()) > 0):
        bad = ~(np.isfinite(scales) & (scales > 0))
        if scheme.has_global_scale and 0 < tile.multiplier < math.inf:
            bad &= tile.scales != 0  # some tools give a group that underflows the scale 0
        faults |= place_of("bad_scale", bad, scheme.block)
    labelled = model.quant_config and model.quant_config.powers_of_two
    if labelled and not (scheme.has_global_scale or scheme.shared):
        faults |= place_of("no_power_of_two", ~are_powers_of_two(scales), scheme.block)
    return faults


@np.errstate(all="ignore")
def _magnitude_of(tile: WeightData, scales: Floats | None) -> Magnitude | None:
    """Estimate the magnitude from a sample of the tile."""
    values, weight, scheme = tile.values, tile.weight, tile.weight.scheme
    rows, cols = (np.arange(0, count, max(count // _SAMPLED, 1) | 1) for count in values.shape)
    sample = values[rows[:, None], cols]
    if scales is None or not scheme:
        dtype = weight.dtype
        return None if dtype is None else Magnitude(_nonzero_median(abs(dtype.widen(sample))))
    if packed := weight.values.packed:
        sample &= 15
        cols = 2 * cols
    down, across = (
        (at + offset) // side if side > 0 else 0 * at
        for at, offset, side in zip((rows, cols), weight.offset, scheme.block, strict=True)
    )
    sampled_scales = scales[down[:, None], across]
    typical = _nonzero_median(abs(scheme.element.values[sample]) * sampled_scales)
    if not typical and (values & (0x77 if packed else 0x7F)).any():
        return None  # too sparse to tell
    return Magnitude(typical, _nonzero_median(sampled_scales), float(scales.max()))


def _nonzero_median(values: Floats) -> float:
    found = np.sort(values[values > 0])
    return float(found[len(found) // 2]) if len(found) else 0.0
