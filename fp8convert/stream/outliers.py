"""Find a weight so large that the others under its scale are lost.

It goes by the codes and scales alone, so `convert` stops on what `verify` fails. Trained weights
stay far below one of the two limits or both. To pass both, a weight would have to grow 32 times
in GPT-2, and 150 to 1,170 times in SmolLM2, Granite, SmolVLM, T5, Flan-T5, BERT and Whisper.
"""

import math
from collections.abc import Iterator

import numpy as np

from fp8convert.model.weights import WeightData
from fp8convert.quant.dtypes import Dtype, Floats
from fp8convert.quant.measure import Side
from fp8convert.quant.schemes import TENSOR, WHOLE
from fp8convert.stream.recode import side_of

# Without this limit, a live weight among dead, pruned or padded ones would count as an outlier.
LEAST_OUTLIER = 256
# e4m3's normal numbers span 448 / 2^-6, a little less than this. Below them, bits are lost.
LEAST_RATIO = 1 << 15
_LARGE_ONE_IN = 16  # so many of the weights around an outlier may be large too


def may_have_outlier(data: WeightData) -> bool:
    """Tell from the largest scale alone, which costs next to nothing. True also if that is NaN."""
    if not data.weight.scheme or data.scales is None:
        return False
    return not data.largest_scale * data.weight.scheme.element.maximum <= LEAST_OUTLIER


def find_outlier(data: WeightData) -> tuple[int, int] | None:
    """Return the row and the column of an outlier in a tile of codes, if it has one."""
    if not may_have_outlier(data) or math.isnan(data.largest_scale):
        return None
    return _search(data)


@np.errstate(all="ignore")
def _search(data: WeightData) -> tuple[int, int] | None:
    side = side_of(data, Dtype.F32)
    shared = TENSOR if data.global_scale is not None else side.block
    width = side.shape[1] if shared.cols == WHOLE else shared.cols
    for first_row, band in _bands_with_large_scales(side, shared.rows):
        ordinary = band.size - 1 - max(band.size // _LARGE_ONE_IN, 1)
        limit = max(LEAST_OUTLIER, LEAST_RATIO * np.partition(band, ordinary, None)[ordinary])
        for first_col in np.unique(np.flatnonzero(band.max(0) > limit) // width) * width:
            block = band[:, first_col : first_col + width]
            # A block that is large throughout loses nothing.
            if np.median(block) < block.max() / LEAST_RATIO:
                row, col = divmod(int(block.argmax()), block.shape[1])
                return first_row + row, int(first_col) + col
    return None


def _bands_with_large_scales(side: Side, height: int) -> Iterator[tuple[int, Floats]]:
    """Yield the first row and the magnitudes of each row of blocks that could hold an outlier."""
    assert side.scales is not None
    element, (rows, cols) = side.element, side.shape
    height = rows if height == WHOLE else height
    block_rows = rows if side.block.rows == WHOLE else side.block.rows
    block_cols = cols if side.block.cols == WHOLE else side.block.cols
    large = np.flatnonzero(side.scales.max(1) * element.maximum > LEAST_OUTLIER)
    for first in (np.unique(large * block_rows // height) * height).tolist():
        codes = element.unpack(side.values[first : first + height])
        scales = side.scales[first // block_rows : -(-(first + height) // block_rows)]
        yield first, abs(element.values[codes]) * scales.repeat(block_cols, 1)[:, :cols]
