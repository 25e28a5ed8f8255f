"""Calibrated rounding of one weight, in torch: GPTQ, towards a target that mends earlier errors.

X is a layer's input in the source, Y its input in the model as quantized so far, and W its weight.
The codes Q should make Y Q' what X W' is. There are three steps:

1. `factor`: R = Y'Y + P, where P holds Q near W in what a short text does not show.
2. `target`: the T with the least |Y T' - X W'|^2 + |T - W|^2 under P.
3. `round_columns`: the columns of T one by one, each making up for the errors before it, under R.

Rows do not depend on each other, so matrices are held transposed: [in, out].
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from fp8convert.quant import reference_fp4
from fp8convert.quant.arithmetic import Cast
from fp8convert.quant.feedback import PANEL, Panel
from fp8convert.quant.reference import SAFETENSORS_DTYPES
from fp8convert.quant.schemes import E2M1, Scheme

NAME = "gptq-two-streams-1"  # a change to the codes takes a new number
# P's diagonal, in parts of that of Y'Y: of each entry, of their median and of their mean. With only
# the textbook's 1% of the mean, a text unlike the calibration's gets worse than by plain rounding.
_OWN, _MEDIAN, _MEAN = 0.5, 1.0, 0.01
_TRUST = 0.7  # how far the target moves from W to T
_LOUDEST = 2  # medians: the most that a token's norm counts for. An attention sink's is huge
POOLED_TOKENS = 256  # of its layer's, that an expert's statistics are given besides its own
_SLICE = 1024  # tokens, or columns, that are multiplied at once


class Leash(NamedTuple):
    """How far a row may go from the source's, in parts of its norm.

    A drift that comes from outliers can ask for any change. These are inside `verify`'s bounds.
    """

    stretch: float  # of the target, along the row
    move: float  # of the target
    error: float  # of the codes
    of_large: float  # the same for each weight over `_LARGE`, in parts of itself


FP8_LEASH, FP4_LEASH = Leash(0.02, 0.06, 0.095, 0.4), Leash(0.035, 0.16, 0.24, 0.8)
_LARGE = 8  # times the root mean square of its row


class Factor(NamedTuple):
    """R = L D L', with its columns in `order`. They are rounded from the last to the first."""

    order: Tensor
    lower: Tensor  # L, with ones on its diagonal
    importance: Tensor  # D: what an error costs in each column, once the others have made up for it
    ridge: Tensor  # P's diagonal
    pooled: Tensor | None  # the rest of P


def token_weights(inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return how much each token of each batch of Y counts, as [tokens, 1]."""
    norms = [batch.norm(dim=1, keepdim=True) for batch in inputs]
    seen = torch.cat(norms)
    most = _LOUDEST * seen[seen > 0].median()
    return [(most / norm).clamp(max=1).square() for norm in norms]


def second_moments(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return Y'Y for one token."""
    total = sum(batch.T @ (batch * weight) for batch, weight in zip(inputs, weights, strict=True))
    return torch.as_tensor(total) / sum(map(len, inputs))


def factor(
    inputs: Sequence[Tensor], weights: Sequence[Tensor], group: int, layers: Tensor | None
) -> Factor:
    """Columns stay in their `group`. For an expert, `layers` is its layer's `second_moments`."""
    diagonal = torch.stack([w.T @ y.square() for y, w in _slices(inputs, weights)]).sum(0)[0]
    pooled = None if layers is None else POOLED_TOKENS * layers
    if pooled is not None:
        diagonal += pooled.diagonal()
    ridge = _OWN * diagonal + _MEDIAN * diagonal.median() + _MEAN * diagonal.mean()

    # The columns with the largest inputs go first, while most others can still make up for them.
    in_groups = diagonal.view(-1, group)
    groups = in_groups.amax(1).argsort(stable=True)
    order = (groups[:, None] * group + in_groups.argsort(dim=1, stable=True)[groups]).flatten()

    # In the column-major order that LAPACK factors in place. It reads only the lower triangle.
    lower = diagonal.new_zeros(len(order), len(order)).T
    for y, w in _slices(inputs, weights):
        y = y.index_select(1, order).mul_(w.sqrt())
        for start in range(0, len(order), _SLICE // 2):
            stop = start + _SLICE // 2
            lower[start:, start:stop].addmm_(y[:, start:].T, y[:, start:stop])
    if pooled is not None:
        lower += (pooled := pooled[order][:, order])
    lower.diagonal().add_(ridge := ridge[order])
    torch.linalg.cholesky(lower, out=lower)
    roots = lower.diagonal().clone()
    return Factor(order, lower.div_(roots), roots.square(), ridge, pooled)


def _slices(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    for batch, weight in zip(inputs, weights, strict=True):
        yield from zip(batch.split(_SLICE), weight.split(_SLICE), strict=True)


def target(weight: Tensor, cross: Tensor, found: Factor, leash: Leash) -> Tensor:
    """`cross` is Y' times the outputs that are wanted. All have their columns in `found.order`."""
    known = cross.addcmul_(weight, found.ridge[:, None])
    if found.pooled is not None:
        known.addmm_(found.pooled, weight)
    solve_triangular(found.lower, known, upper=False, unitriangular=True, out=known)
    known /= found.importance[:, None]
    solve_triangular(found.lower.T, known, upper=True, unitriangular=True, out=known)
    move, square = known.sub_(weight).mul_(_TRUST), weight.square().sum(0)
    stretch = ((move * weight).sum(0) / square).nan_to_num(0, 0, 0)
    move.addcmul_(weight, stretch.clamp(-leash.stretch, leash.stretch) - stretch)
    share = leash.move * (square / move.square().sum(0)).sqrt()
    return move.mul_(share.nan_to_num(0).clamp(max=1)).add_(weight)


def round_columns(
    wanted: Tensor,
    found: Factor,
    scheme: Scheme,
    given: Tensor | float,
    step: Callable[[Panel], None],
) -> tuple[Tensor, Tensor]:
    """Return a code for each weight of the `target`, which becomes their errors, and FP4's scales.

    FP8 is `given` each weight's scale, and FP4 its global one. `step` is `round_panel` or a kernel.
    """
    (width, rows), lower = wanted.shape, found.lower
    group = scheme.block.cols if scheme.element.packed else width
    codes = torch.empty_like(wanted, dtype=torch.uint8)
    chosen = codes.new_empty(width // group, rows)
    for start in reversed(range(0, width, PANEL)):
        stop = start + PANEL
        inside = lower[start:stop, start:stop]
        one = torch.eye(len(inside), device=lower.device)
        feedback = solve_triangular(inside, one, upper=False, unitriangular=True).contiguous()
        # From `stop` on, `wanted` holds the errors of the columns that are done.
        values = wanted[start:stop] + feedback.T @ (lower[stop:, start:stop].T @ wanted[stop:])
        if isinstance(given, Tensor):
            scales, number = given[found.order[start:stop]], 1.0
        else:
            scales, number = chosen[start // group : stop // group], given
        importance = found.importance[start:stop]
        step(Panel(scheme, values, feedback, importance, scales, number, codes[start:stop]))
        wanted[start:stop] -= values
    groups = found.order[::group] // group
    return codes[found.order.argsort()], chosen[groups.argsort()]


# Under these bounds nothing is infinite, so finite weights never give a NaN.
_LARGEST, _LARGEST_ERROR = torch.finfo(torch.float32).max, 2.0**64


def stayed_near(weight: Tensor, errors: Tensor, leash: Leash) -> Tensor:
    """Return which rows may keep their codes. The others are rounded to nearest."""
    weight, errors = weight.square(), errors.square()
    mean = weight.mean(0)
    has_strayed = (weight > _LARGE**2 * mean) & (errors > leash.of_large**2 * weight)
    return (errors.mean(0) <= leash.error**2 * mean) & ~has_strayed.any(0)


def round_panel(panel: Panel) -> None:
    """The step that the kernels do too, to the same bits. Each operation is one of float32."""
    scheme, values, feedback, importance, scales, number, codes = panel
    element, group = scheme.element, scheme.block.cols
    for column in reversed(range(len(values))):
        if not element.packed:
            scale = scales[column]
        elif column % group == group - 1:
            members = slice(column + 1 - group, column + 1)
            found = _best_scale(values[members], importance[members], scheme, number)
            scales[column // group], scale = found
        codes[column], rounded = _nearest(values[column], scale, scheme)
        rounded = rounded.clamp(-_LARGEST, _LARGEST)
        error = (values[column] - rounded).clamp(-_LARGEST_ERROR, _LARGEST_ERROR)
        values[:column] -= feedback[column, :column, None] * error
        values[column] = rounded


def _nearest(values: Tensor, scale: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """Return the nearest codes, and what they stand for."""
    reciprocal = (torch.ones_like(scale) / scale).clamp(max=_LARGEST)
    element, scaled = scheme.element, values * reciprocal
    if element == E2M1:
        codes = reference_fp4.cast(scaled, scaled.abs(), Cast.EVEN)
    else:
        clamped = scaled.clamp(-element.maximum, element.maximum)
        codes = clamped.to(SAFETENSORS_DTYPES[element.dtype]).view(torch.uint8)
    return codes, torch.from_numpy(element.values).to(codes.device)[codes.int()] * scale


def _best_scale(
    values: Tensor, importance: Tensor, scheme: Scheme, number: float
) -> tuple[Tensor, Tensor]:
    """Return the byte and the value of the first scale whose errors cost least, near the usual."""
    amax = values.abs().amax(0)
    if scheme.has_global_scale:
        usual = (amax / (6 * torch.full_like(amax, number))).clamp(max=448).to(torch.float8_e4m3fn)
        tried = [(usual.view(torch.uint8).int() + step).clamp(1, 0x7E) for step in range(-2, 7)]
        scales = [byte.byte().view(usual.dtype).float() * number for byte in tried]
    else:
        tried = [((amax.view(torch.int32) >> 23) + step).clamp(1, 251) for step in range(-3, 0)]
        scales = [(byte << 23).view(torch.float32) for byte in tried]
    best, best_scale, least = tried[0], scales[0], torch.full_like(amax, torch.inf)
    for byte, scale in zip(tried, scales, strict=True):
        errors = values - _nearest(values, scale, scheme)[1]
        cost = sum(errors * errors * importance[:, None], torch.zeros_like(amax))  # in this order
        is_less = cost < least
        best, best_scale = byte.where(is_less, best), scale.where(is_less, best_scale)
        least = cost.where(is_less, least)
    return best, best_scale
