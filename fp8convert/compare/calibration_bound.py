"""The bound for calibrated weights, which lets noise pass and finds what is not noise.

Calibration moves a weight by several steps, but by the errors of other weights, so the change says
little about the weight itself. A wrong scale changes weights in proportion to themselves, and so do
misplaced ones: they take all of the right ones away. So the bound is on the slope of the change
against the weight, in each run of 16, each row, each block and the whole tile.

By `tools/calibration_margins.py`, our and llm-compressor's calibrations of SmolLM2-135M use 45 to
64% of the bound. In 100 tries each, it always caught a weight's scales off by 4% in FP8 and 8% in
NVFP4, and one block's off by 5% in FP8 or a factor of 2 in NVFP4. It caught two swapped blocks or
rows always in FP8, and 94 to 99 times in NVFP4.
"""

from collections.abc import Iterator

import numpy as np

from fp8convert.compare.inspections import Places, place_of
from fp8convert.quant.dtypes import Floats
from fp8convert.quant.schemes import ONE_WEIGHT, WHOLE, Block

NOT_CHECKED = (
    "changes to calibrated weights that look like calibration's own, such as a few wrong codes or "
    "a light fine-tune. They may still do harm, which `fp8convert eval` measures"
)
_RUN = 16  # the smallest group under one scale
# Noise is in units of a weight's `size`, below.
_NOISE_OF_FP8, _NOISE_OF_FP4 = 0.016, 0.065  # from rounding to nearest
_MOST_CHANGE = 1.75  # that counts: a column whose inputs are tiny may take any
_STANDARD_ERRORS = 9.0  # the largest of a trillion Gaussian draws is about 7
_SLOPE_OF_FP8, _SLOPE_OF_FP4 = 0.03, 0.05  # correcting earlier layers may stretch whole blocks
_MOST_SLOPE, _SLACK = 0.6, 5.0  # misplaced rows have the slope -1, and as much noise to hide in
# A model may hang on a single large weight, so each has a bound of its own, in parts of itself.
_LARGE = 8  # times the root mean square of its row, and of the tile
_CHANGE_OF_LARGE_FP8, _CHANGE_OF_LARGE_FP4 = 0.5, 0.9


def beyond_calibration(a: Floats, b: Floats, block: Block, has_fp4: bool) -> Places:
    """Find the first part of the tile in which B is no calibrated rounding of A."""
    for part, share in shares_of_bound(a, b, block, has_fp4):
        if place := place_of("uncalibrated", ~(share <= 1), part):
            return place
    return {}


def shares_of_bound(
    a: Floats, b: Floats, block: Block, has_fp4: bool
) -> Iterator[tuple[Block, Floats]]:
    """Yield each shape of part, and how much of its bound each such part uses."""
    products, squares, noise = _runs(a, b, _NOISE_OF_FP4 if has_fp4 else _NOISE_OF_FP8)
    terms = np.stack([products, squares, squares * noise**2])
    slope = _SLOPE_OF_FP4 if has_fp4 else _SLOPE_OF_FP8
    for part in dict.fromkeys([Block(1, _RUN), block, Block(1, WHOLE), Block(WHOLE, WHOLE)]):
        rows = len(a) if part.rows == WHOLE else part.rows
        runs = a.shape[1] if part.cols == WHOLE else max(part.cols // _RUN, 1)
        # The slope is product / square, and its standard error is sqrt(variance) / square. Noisy
        # weights also clip, which shrinks them by about variance / square.
        product, square, variance = _sums(_sums(terms, runs, 2), rows, 1)
        allowed = slope * square + variance + _STANDARD_ERRORS * np.sqrt(variance)
        allowed = np.minimum(allowed, _MOST_SLOPE * square + _SLACK)
        yield part, abs(product) / (allowed + 1e-6)
    of_rows = (squared := a * a).mean(1, keepdims=True)
    large = squared > _LARGE**2 * np.maximum(of_rows, of_rows.mean()) + 1e-10
    most, shares = _CHANGE_OF_LARGE_FP4 if has_fp4 else _CHANGE_OF_LARGE_FP8, np.zeros_like(a)
    shares[large] = abs(b[large] - a[large]) / np.maximum(abs(a[large]), abs(b[large])) / most
    yield ONE_WEIGHT, shares


def _runs(a: Floats, b: Floats, least_noise: float) -> tuple[Floats, Floats, Floats]:
    """Return for each run the sums of change * weight and of weight², and the noise."""
    # Errors grow with the weight, its run and its row. Dividing by this size evens them out, so
    # that no outlier decides alone, and a dead row does not count.
    squared = a * a
    of_rows = squared.mean(1, keepdims=True)
    around = (_sums(squared, _RUN, 1) / _RUN + of_rows) / 2 + (of_rows.mean() / 16 + 1e-10)
    size = np.sqrt(squared + around.repeat(_RUN, 1)[:, : a.shape[1]])
    weight, change = a / size, ((b - a) / size).clip(-_MOST_CHANGE, _MOST_CHANGE)
    products, squares = _sums(change * weight, _RUN, 1), _sums(weight * weight, _RUN, 1)
    errors = _sums(change * change, _RUN, 1)
    of_row = np.sqrt(np.median(errors, 1, keepdims=True) / _RUN).clip(least_noise, 10 * least_noise)
    # Some columns take far more error than others, so a run's own counts too. It has a limit, or
    # misplaced weights would pass as noise.
    most = 2 * of_row.clip(_NOISE_OF_FP4)
    unexplained = (errors - products**2 / (squares + 1e-20)).clip(0)
    return products, squares, np.sqrt(unexplained / (_RUN - 1)).clip(of_row, most)


def _sums(values: Floats, length: int, axis: int) -> Floats:
    if length == 1:
        return values
    return np.add.reduceat(values, np.arange(0, values.shape[axis], length), axis)
