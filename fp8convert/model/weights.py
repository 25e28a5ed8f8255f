"""A weight as it is stored: where its values and scales are, including in fused experts."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fp8convert.errors import Fp8ConvertError
from fp8convert.model.names import usual_name
from fp8convert.model.rules import HOLDS, Rules
from fp8convert.quant.backend import Kernel, Operands
from fp8convert.quant.dtypes import WEIGHT_DTYPES, Bits, Dtype, Floats, ScaleDtype
from fp8convert.quant.schemes import E2M1, WHOLE, Block, Scheme
from fp8convert.storage.files import Files
from fp8convert.storage.header import refuse_tiny_matrices
from fp8convert.storage.matrix import Matrix, read_matrix
from fp8convert.storage.tensors import DTYPE_BITS, Tensor


class Weight(NamedTuple):
    """One matrix as [out, in], or a tile of one. Any other tensor is one row or column."""

    name: str  # for an expert, its name in a checkpoint with split experts
    tensor: Tensor  # the tensor that holds it
    values: Matrix  # floats or, with a scheme, codes
    scales: Matrix | None = None
    scheme: Scheme | None = None
    offset: tuple[int, int] = 0, 0  # of its first value inside its first block
    global_scale: Matrix | None = None

    @property
    def dtype(self) -> Dtype | None:
        """Its float dtype, or None if it is not stored as floats that the kernels read."""
        return WEIGHT_DTYPES.get(self.tensor.dtype)

    @property
    def parts(self) -> tuple[Matrix, ...]:
        if self.scales and self.global_scale:
            return self.values, self.scales, self.global_scale
        return (self.values, self.scales) if self.scales else (self.values,)

    def tile(self, row: int, col: int, rows: int, cols: int) -> "Weight":
        """Return any rectangle of the weight, with the scales of the blocks that it touches."""
        if rows == self.values.rows and cols == self.values.cols:
            return self
        values = self.values.tile(row, col, rows, cols)
        if not (self.scales and self.scheme):
            return Weight(self.name, self.tensor, values)
        block = self.scheme.block
        down, top = (0, 0) if block.rows == WHOLE else divmod(self.offset[0] + row, block.rows)
        across, left = (0, 0) if block.cols == WHOLE else divmod(self.offset[1] + col, block.cols)
        scales = self.scales.tile(down, across, *block.grid(top + rows, left + cols))
        return Weight(
            self.name, self.tensor, values, scales, self.scheme, (top, left), self.global_scale
        )

    def transpose(self) -> "Weight":
        """Transpose the weight. Only valid for square blocks, which transposing leaves alone."""
        values, scales = self.values.transpose(), self.scales and self.scales.transpose()
        return self._replace(values=values, scales=scales, offset=self.offset[::-1])

    def aligned_block(self, unit: Block | None = None) -> Block:
        """Return the largest block that never crosses a stored block, in any tile that starts at a
        multiple of `unit`. Kernels need that, since their blocks begin at the tile's corner.
        """
        assert self.scheme
        return aligned_block(self.scheme.block, self.offset, unit)


@lru_cache(maxsize=1024)
def aligned_block(block: Block, offset: tuple[int, int], unit: Block | None) -> Block:
    sides = zip(block, offset, unit or (0, 0), strict=True)
    return Block(*(side if side == WHOLE else gcd(side, at, step) for side, at, step in sides))


class WeightData(NamedTuple):
    """A weight's stored bits, in memory."""

    weight: Weight
    values: Bits
    scales: Bits | None = None
    global_scale: Bits | None = None

    @property
    def arrays(self) -> tuple[Bits, ...]:
        return tuple(array for array in self[1:] if array is not None)

    @property
    def codes(self) -> Bits:
        """One byte for each code."""
        assert self.weight.scheme
        return self.weight.scheme.element.unpack(self.values)

    @property
    def multiplier(self) -> float:
        """The global scale as a multiplier, or 1 if there is none."""
        if self.global_scale is None or not self.weight.scheme:
            return 1.0
        stored = self.global_scale.view(np.float32).item()
        return float((1 / stored if stored else np.inf) if self.weight.scheme.divides else stored)

    @property
    def scale_values(self) -> Floats:
        """What each block's codes are multiplied by, with any global scale applied."""
        scheme = self.weight.scheme
        assert scheme and self.scales is not None  # noqa: PT018
        if self.scales.itemsize > 1:
            return scheme.widen(self.scales)
        return self._scale_table().take(self.scales)

    @property
    def largest_scale(self) -> float:
        """The value of the scale with the largest bits. A NaN or a negative one would be that."""
        assert self.scales is not None
        index = self.scales.argmax()  # far quicker than `max` on a small array
        if self.scales.itemsize > 1:
            return self.scale_values.item(index)
        return self._scale_table().item(self.scales.item(index))

    def _scale_table(self) -> Floats:
        global_bits = None if self.global_scale is None else self.global_scale.item()
        return _scale_table(self.weight.scheme, global_bits)

    def rows(self, rows: slice) -> "WeightData":
        """Return a copy of some rows. Each must have its own scales, if there are any."""
        scales = None if self.scales is None else self.scales[rows].copy()
        return WeightData(self.weight, self.values[rows].copy(), scales, self.global_scale)

    def repeat(self, grid: NDArray[Any], block: Block) -> NDArray[Any]:
        """Expand `grid` from one value per stored block to one per smaller `block`."""
        assert self.weight.scheme
        stored, (down, across) = self.weight.scheme.block, block.grid(*self.weight.values.shape)
        top, left = self.weight.offset[0] // block.rows, self.weight.offset[1] // block.cols
        if block.cols != stored.cols:
            grid = grid.repeat(across if stored.cols == WHOLE else stored.cols // block.cols, 1)
            grid = np.ascontiguousarray(grid[:, left : left + across])
        if block.rows != stored.rows:
            grid = grid.repeat(down if stored.rows == WHOLE else stored.rows // block.rows, 0)
        return grid[top : top + down]

    def operands(self, dtype: Dtype, unit: Block | None = None) -> Operands:
        """Return the operands to dequantize it. `unit` is as in `Weight.aligned_block`."""
        assert self.weight.scheme
        block, element = self.weight.aligned_block(unit), self.weight.scheme.element
        kernel = Kernel.to_dequantize(dtype, block, ScaleDtype.FP32, element)
        return Operands(kernel, self.values, self.repeat(self.scale_values, block).view(np.uint32))


@lru_cache(maxsize=1024)
@np.errstate(all="ignore")
def _scale_table(scheme: Scheme, global_bits: int | None) -> Floats:
    """Return the value of each scale of one byte, under the global scale with these bits."""
    values = scheme.widen(np.arange(256, dtype=np.uint8))
    if global_bits is None:
        return values
    number = np.uint32(global_bits).view(np.float32)
    return values / number if scheme.divides else values * number


def read_weight(files: Files, weight: Weight) -> WeightData:
    return WeightData(weight, *(read_matrix(files, part) for part in weight.parts))


class Fused(NamedTuple):
    """The layout of a tensor that holds all of a layer's experts."""

    in_out: bool  # stored [E, in, out], and not [E, out, in]
    module: str
    parts: tuple[str, ...]  # the modules of one expert, in the order of their rows

    @property
    def layout(self) -> str:
        return "in_out" if self.in_out else "out_in"


class Parameter(NamedTuple):
    """A tensor of a model with its scales, if it has any. It holds one weight, or a stack."""

    tensor: Tensor  # packed codes have the dtype F4 here, and the name and shape of the bf16 weight
    scales: Tensor | None = None
    scheme: Scheme | None = None
    fused: Fused | None = None
    global_scale: Tensor | None = None
    stored: Tensor | None = None  # packed codes as the header has them

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """Its entries in a header. The scale that a table's shards share counts as the first's."""
        tensor, scales, scheme, _, global_scale, stored = self
        if not scales or (scheme and scheme.shared and ".shard_0." not in tensor.name):
            return (stored or tensor,)
        return (
            (stored or tensor, scales, global_scale) if global_scale else (stored or tensor, scales)
        )

    @property
    def shape(self) -> tuple[int, int]:
        """[out, in] of each matrix."""
        rows, cols = (1, 1, *self.tensor.shape)[-2:]
        return (cols, rows) if self.fused and self.fused.in_out else (rows, cols)

    def scale_shape(self, scheme: Scheme) -> tuple[int, ...]:
        """Return the full scale shape, including size-1 dimensions that a checkpoint may omit."""
        rows, cols = self.shape
        down, across = scheme.block.grid(rows // scheme.slabs, cols)
        grid = down * scheme.slabs, across
        return *self.tensor.shape[:-2], *(grid[::-1] if self.fused and self.fused.in_out else grid)

    def matrix(self) -> Weight:
        """Return the weight of a 2-D tensor. If it has slabs, only `weights` gives their scales."""
        (name, dtype, (rows, cols), offset, file), scales, scheme, _, global_scale, _ = self
        bits, grid = DTYPE_BITS[dtype], None
        values = Matrix(file, offset, bits // 8 or 1, rows, cols, cols, False, bits == 4)
        if scales and scheme:
            (down, across), itemsize = scheme.block.grid(rows, cols), DTYPE_BITS[scales.dtype] // 8
            grid = Matrix(scales.file, scales.offset, itemsize, down, across, across)
        number = global_scale and Matrix(global_scale.file, global_scale.offset, 4, 1, 1, 1)
        return Weight(name, self.tensor, values, grid, scheme, (0, 0), number)

    def weights(self, split: bool = False, slabs: int = 1) -> Iterator[Weight]:
        """Yield its matrices. With `split`, an expert's gate and up are yielded separately.

        `slabs` cuts a 2-D tensor that has none of its own, to match another that does.
        """
        tensor, scales, scheme, fused, global_scale, _ = self
        if len(tensor.shape) == 2:
            slabs = max(slabs, scheme.slabs if scheme else 1)
            yield from self._slabs(slabs) if slabs > 1 else [self.matrix()]
            return
        if scales and scheme:
            scales = scales._replace(shape=self.scale_shape(scheme))
        last = usual_name(tensor.name).rpartition(".")[2]
        for index in range(prod(tensor.shape[:-2])):
            values, grid = Matrix.of(tensor, index), scales and Matrix.of(scales, index)
            if fused and fused.in_out:
                values, grid = values.transpose(), grid and grid.transpose()
            numbers = global_scale and Matrix.flat(global_scale)  # one for all, or one for each
            number = numbers and numbers.tile(0, index % numbers.cols, 1, 1)
            whole = Weight(f"{tensor.name}[{index}]", tensor, values, grid, scheme, (0, 0), number)
            if not fused:
                yield whole
                continue
            parts = fused.parts if split else (last,)
            rows = values.rows // len(parts)
            for place, part in enumerate(parts):
                piece = whole.tile(place * rows, 0, rows, values.cols)
                yield Weight(f"{fused.module}.{index}.{part}.weight", *piece[1:])

    def _slabs(self, count: int) -> Iterator[Weight]:
        whole, scheme = self.matrix(), self.scheme
        rows, cols = whole.values.rows // count, whole.values.cols
        for index in range(count):
            slab = whole.tile(index * rows, 0, rows, cols)._replace(name=f"{whole.name}[{index}]")
            if whole.scales and scheme and scheme.slabs > 1:
                down, across = scheme.block.grid(rows, cols)
                slab = slab._replace(
                    scales=whole.scales.tile(index * down, 0, down, across), offset=(0, 0)
                )
            yield slab


def is_transposed_in_bf16(tensor: Tensor, rules: Rules) -> bool:
    """Return whether these are FP4 experts that the family's bf16 model stores as [E, in, out]."""
    is_stack = tensor.dtype == E2M1.dtype and len(tensor.shape) == 3
    return is_stack and rules.experts is not None and rules.experts.stored == "in_out"


def as_fused(tensor: Tensor, rules: Rules, others: Mapping[str, Tensor]) -> Fused | None:
    """Return the layout if the rules know it, else None. Never guess: a wrong one still loads."""
    module, _, last = usual_name(tensor.name).rpartition(".")
    known = module.endswith(".experts") and last in HOLDS and len(tensor.shape) == 3
    if not (known and rules.experts):
        return None
    refuse_tiny_matrices(tensor)
    if rules.experts.interleaved:  # gate and up stay one matrix, and gpt-oss's FP4 is transposed
        return Fused(
            tensor.dtype != E2M1.dtype and rules.experts.stored == "in_out", module, (last,)
        )
    fits = _fitting_layouts(tensor, rules, others)
    parts = tuple(rules.experts.names[place] for place in HOLDS[last])
    fused = Fused(fits == {"in_out"}, module, parts)
    if len(fits) != 1 or Parameter(tensor, fused=fused).shape[0] % len(parts):
        either = len(fits) > 1
        problem = (
            "could be stored either way round" if either else "is not stored as its family's are"
        )
        raise Fp8ConvertError(
            f"{tensor.name} {list(tensor.shape)} {problem}. Check it against the config, or give "
            'rules with "experts": {"stored": "out_in"} for [E, out, in], or "in_out".'
        )
    return fused


def _fitting_layouts(tensor: Tensor, rules: Rules, others: Mapping[str, Tensor]) -> set[str]:
    """Return which of `out_in` and `in_out` agree with the rules, the config and the shapes."""
    assert rules.experts
    module, _, last = usual_name(tensor.name).rpartition(".")
    fits = {"out_in", "in_out"} if rules.experts.stored == "either" else {rules.experts.stored}
    if tensor.dtype == E2M1.dtype:  # codes are packed along the inputs
        fits = {"out_in"}
    if hidden := rules.architecture.hidden:
        # The hidden size is a down projection's output, and every other's input.
        first, second = ("out_in", "in_out") if last == "down_proj" else ("in_out", "out_in")
        sizes = {first: tensor.shape[1], second: tensor.shape[2]}
        fits &= {way for way, size in sizes.items() if size == hidden} or fits
    gate_up, down = (others.get(f"{module}.{name}_proj") for name in ("gate_up", "down"))
    if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
        _, a, b = down.shape
        ways = {"out_in": (2 * b, a), "in_out": (b, 2 * a)}
        fits &= {way for way, shape in ways.items() if shape == gate_up.shape[1:]}
    return fits
