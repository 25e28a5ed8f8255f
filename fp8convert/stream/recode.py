"""Convert a tile in memory, between its read and its write. Nothing here does I/O."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.errors import BadSource
from fp8convert.model.names import OLD_BUFFER, is_weight
from fp8convert.model.weights import Weight, WeightData
from fp8convert.quant.backend import Backend, Operands
from fp8convert.quant.devices import open_cpu
from fp8convert.quant.dtypes import Bits, Dtype
from fp8convert.quant.measure import Side
from fp8convert.quant.schemes import (
    E4M3,
    ELEMENTS,
    SCALE_DTYPES,
    TENSOR,
    Block,
    Scheme,
    are_powers_of_two,
)
from fp8convert.stream.buffers import Workspace
from fp8convert.stream.jobs import Job, kernel_between

_PAST_FP16 = 65536.0
_PAST_FP16_IN_BF16 = 0x4780
_LEAST_EXACT_SCALE = 2.0**-124  # under it, the smallest code falls below bf16's smallest step
_LARGEST_POWER_IN_E4M3 = 256
_LEAST_MULTIPLIER = 2.0**-111  # so that its products with e4m3 are normal numbers


class _Kept(NamedTuple):
    """Which of a source's blocks keep their codes, and their scales as the target stores them."""

    mask: NDArray[np.bool_]
    scales: Bits


def recode(
    job: Job, source: WeightData, target: WeightData, backend: Backend, amax: float | None
) -> bool:
    """Fill `target`, and return whether every value is known to be unchanged.

    `source` has been through `in_dtype`. `amax` is the `peak_of` a block that is larger than the
    tile, or of the weights that share a global scale.
    """
    assert job.dtype is not None
    _check_scales(source)
    if not job.target.scheme:
        return _dequantize(job, source, target, backend)
    if job.keep_codes and job.target.scheme.element.has_nan(source.values):
        check_finite(source, job.dtype)
    return quantize(source, target, job.dtype, backend, amax, job.keep_codes)


def quantize(
    source: WeightData,
    target: WeightData,
    dtype: Dtype,
    backend: Backend,
    amax: float | None = None,
    keep_codes: bool = False,
) -> bool:
    """Fill the target's codes and scales. Return whether all of the source's were kept.

    A block with a NaN or an infinity gets a NaN scale, unless its codes are kept.
    """
    scheme, given = target.weight.scheme, amax
    assert scheme and scheme.recipe and target.scales is not None  # noqa: PT018
    kept = None
    if target.global_scale is not None:
        assert amax is not None
        multiplier, given, bits = _global_scale(scheme, amax, keep_codes)
        target.global_scale.fill(bits)
        if keep_codes:
            kept = _as_e4m3(source, multiplier)
    elif keep_codes:
        values = source.scale_values
        kept = _Kept(scheme.can_store(values), SCALE_DTYPES[scheme.scale_dtype].narrow(values))
    all_kept = kept is not None and bool(kept.mask.all())
    if not all_kept:
        _run_kernel(source, target, dtype, backend, given)
    if kept is not None:
        for written, stored, block in (
            (target.scales, source.repeat(kept.scales, scheme.block), scheme.block),
            (target.values, source.values, Block(1, 1 + scheme.element.packed)),
        ):
            np.copyto(written, stored, where=all_kept or source.repeat(kept.mask, block))
    # A global scale that is stored as its reciprocal changes the values in their last bit.
    return all_kept and (source.global_scale is None or source.multiplier == target.multiplier)


def _run_kernel(
    source: WeightData, target: WeightData, dtype: Dtype, backend: Backend, given: float | None
) -> None:
    scheme = target.weight.scheme
    assert scheme and target.scales is not None  # noqa: PT018
    kernel, scales = kernel_between(source.weight.scheme, scheme, dtype), target.scales
    if scheme.block == TENSOR:  # its kernel writes the scale once for each row
        scales = np.empty((len(target.values), 1), scales.dtype)
    if source.scales is None:
        backend.run(kernel, source.values, target.values, scales, given)
    else:
        operands = source.operands(dtype, scheme.block.unit)
        backend.requantize(operands, Operands(kernel, target.values, scales), given)
    if scales is not target.scales:
        target.scales[:] = scales[0]


@lru_cache(maxsize=1024)  # bf16 has few values, so many weights have the same amax
def _global_scale(scheme: Scheme, peak: float, keep_codes: bool) -> tuple[float, float, int]:
    """Return the global scale as a multiplier, as the kernels take it, and as stored bits."""
    assert scheme.recipe
    multiplier = peak if keep_codes else scheme.recipe.multiplier(peak)
    stored = np.float32(1 / multiplier if scheme.divides else multiplier)
    return multiplier, scheme.recipe.own_form(multiplier), int(stored.view(np.uint32))


def peak_of(
    data: WeightData, dtype: Dtype, backend: Backend, unit: Block | None, keep: bool
) -> float:
    """Return the largest magnitude or, to `keep` FP4 codes, the global scale that they need."""
    if keep:
        _check_scales(data)
        if data.global_scale is not None:
            return max(data.multiplier, _LEAST_MULTIPLIER)
        return max(float(data.scale_values.max()) / _LARGEST_POWER_IN_E4M3, _LEAST_MULTIPLIER)
    amax = dtype.amax(floats_of(data, dtype, backend, unit))
    if not math.isfinite(amax):
        check_finite(data, dtype)
    return amax


def _as_e4m3(source: WeightData, multiplier: float) -> _Kept:
    """Return which of an FP4 source's scales stay exact under this global one, and their codes."""
    assert source.weight.scheme and source.scales is not None  # noqa: PT018
    stored = source.weight.scheme.widen(np.arange(256, dtype=np.uint8))
    wanted = stored.astype(np.float64) * (source.multiplier / multiplier)
    codes = np.searchsorted(E4M3.values[:0x7E], wanted).astype(np.uint8)
    return _Kept((E4M3.values[codes] == wanted).take(source.scales), codes.take(source.scales))


def _dequantize(job: Job, source: WeightData, target: WeightData, backend: Backend) -> bool:
    kernel, codes, scales = source.operands(Dtype.BF16)
    weights = target.values
    backend.run(kernel, weights, codes, scales)
    if Dtype.BF16.amax(weights) < _PAST_FP16:
        values = scales.view(np.float32)
        return bool(values.min() >= _LEAST_EXACT_SCALE and are_powers_of_two(values).all())
    check_finite(source, Dtype.BF16)
    if job.loaded_as_fp16:
        # fp16's largest values come back as 65536, and the bf16 before that is finite in fp16.
        # Larger values stay: they never were fp16, whatever the config says.
        weights[weights & 0x7FFF == _PAST_FP16_IN_BF16] -= 1
    return False


def in_dtype(data: WeightData, dtype: Dtype, work: Workspace) -> WeightData:
    """Round fp32 values to bf16 (nearest, ties to even) if `dtype` calls for it."""
    bits = data.values
    if bits.itemsize <= dtype.bits.itemsize:
        return data
    round_to_bf16(bits, rounded := work.array(data.weight.values, itemsize=2))
    return data._replace(values=rounded)


def round_to_bf16(bits: Bits, rounded: Bits) -> None:
    """Fill `rounded` from the bits of fp32 values, which are overwritten."""
    nan = np.isnan(bits.view(np.float32))
    np.right_shift(bits, 16, out=rounded, casting="unsafe")
    rounded &= 1
    bits += rounded
    bits += 0x7FFF
    np.right_shift(bits, 16, out=rounded, casting="unsafe")
    rounded[nan] = 0x7FC0


def floats_of(data: WeightData, dtype: Dtype, backend: Backend, unit: Block | None = None) -> Bits:
    """Return the values in `dtype`: dequantize codes, and pass floats through."""
    return data.values if data.scales is None else backend.dequantize(*data.operands(dtype, unit))


def checked_floats(data: WeightData, dtype: Dtype, backend: Backend) -> Bits:
    """Dequantize codes, and fail if they or their scales are broken."""
    _check_scales(data)
    if not math.isfinite(dtype.amax(bits := floats_of(data, dtype, backend))):
        check_finite(data, dtype)
    return bits


def side_of(data: WeightData, dtype: Dtype) -> Side:
    """Wrap a weight's values for measuring. `dtype` only applies if they are floats."""
    if not data.weight.scheme:
        return Side(data.values, dtype)
    block, scales = data.weight.scheme.block, data.scale_values
    if data.weight.offset != (0, 0):
        block = data.weight.aligned_block()
        scales = data.repeat(scales, block)
    return Side(data.values, dtype, scales, block, element=data.weight.scheme.element)


def _check_scales(data: WeightData) -> None:
    if data.scales is not None and data.scale_values.view(np.uint32).max() >= Dtype.F32.infinity:
        raise BadSource(
            f"A scale of {data.weight.tensor.name} is negative or not finite, so the model "
            "is broken. `fp8convert verify` says more."
        )


def check_finite(data: WeightData, dtype: Dtype) -> None:
    _check_scales(data)
    bits = data.values if data.scales is None else floats_of(data, dtype, open_cpu())
    if math.isfinite(dtype.amax(bits)):
        return
    magnitudes = bits & (dtype.sign - 1)
    row, col = map(int, np.unravel_index((magnitudes >= dtype.infinity).argmax(), bits.shape))
    kind = "infinity" if magnitudes[row, col] == dtype.infinity else "NaN"
    raise _diverged(data.weight, kind, row, col)


def check_kept(data: WeightData, target: Weight) -> None:
    """Fail on what `verify` would find in a tile that is copied to `target`."""
    if broken := first_broken(data._replace(weight=target)):
        raise _diverged(data.weight, *broken)


def first_broken(data: WeightData) -> tuple[str, int, int] | None:
    """Find NaN anywhere, and infinity in learned weights: masks and clipping bounds may hold it.

    Return which it is, with its row and column.
    """
    name, stored, dtype = data.weight.name, data.weight.tensor.dtype, data.weight.dtype
    if stored in ELEMENTS and ELEMENTS[stored].has_nan(data.values):
        values = ELEMENTS[stored].values[data.values]
    elif stored == "F64":
        values = data.values.view(np.float64)
    elif dtype is not None and not math.isfinite(dtype.amax(data.values)):
        values = dtype.widen(data.values)
    else:
        return None
    learned = is_weight(name) or (name.endswith("bias") and not OLD_BUFFER.search(name))
    broken = ~np.isfinite(values) if learned else np.isnan(values)
    row, col = divmod(int(broken.argmax()), broken.shape[1])
    kind = "NaN" if np.isnan(values[row, col]) else "infinity"
    return (kind, row, col) if broken[row, col] else None


def _diverged(tile: Weight, kind: str, row: int, col: int) -> BadSource:
    return BadSource(
        f"{tile.tensor.name} has {kind} at {position_in_tensor(tile, row, col)}, so the source "
        "model is broken. Convert a checkpoint from before the training diverged, or save this "
        "one again."
    )


def position_in_tensor(tile: Weight, row: int, col: int) -> list[int]:
    tensor, values = tile.tensor, tile.values
    item = (values.offset_of(row, col) - tensor.offset << values.packed) // values.itemsize
    item += col % 2 * values.packed
    return [int(index) for index in np.unravel_index(item, tensor.shape)]
