"""How one quantized weight appears in a header: the names, dtypes and shapes of its tensors."""

from functools import lru_cache
from typing import Literal, NamedTuple

from fp8convert.model.names import TABLE_SHARD
from fp8convert.model.weights import Fused, Parameter
from fp8convert.quant.schemes import TENSOR, Scheme
from fp8convert.storage.tensors import Tensor

BLOCKS = "weight_blocks"  # gpt-oss's codes, with a dimension for the 16 bytes of each group

_Shape = tuple[int, ...]


class Encoding(NamedTuple):
    """Each name is an ending that takes the place of `weight`: see `stored_name`."""

    scheme: Scheme
    scales: str = "weight_scale"
    codes: str = "weight"
    packed_dtype: str = "U8"
    global_scale: str = ""
    input_scale: str = ""  # if set, activations have a static scale: see `input_scale_name`
    scalar: tuple[int, ...] = ()  # the shape of a single number
    grid: Literal["plain", "flat", "padded"] = "plain"  # [down, across], [down] or with two 1s

    @classmethod
    def of(cls, parameter: Parameter, input_scale: Tensor | None = None) -> "Encoding":
        """Return the encoding of a stored weight."""
        tensor, scales, scheme, _, global_scale, stored = parameter
        assert scales and scheme  # noqa: PT018

        def ending(part: Tensor | None) -> str:
            if part and not tensor.name.endswith("weight"):
                return "weight" + part.name.removeprefix(tensor.name)
            return part.name.rpartition(".")[2] if part else ""

        ranks = len(tensor.shape), len(scales.shape)
        return cls(
            scheme,
            ending(scales),
            ending(stored or tensor),
            (stored or tensor).dtype,
            ending(global_scale),
            ending(input_scale).removeprefix("weight_"),
            (global_scale or scales).shape if global_scale or scheme.block == TENSOR else (),
            "flat" if ranks == (2, 1) else "padded" if ranks == (2, 4) else "plain",
        )

    def parameter(self, name: str, shape: tuple[int, ...], fused: Fused | None = None) -> Parameter:
        """Return the tensors of a weight with this name and shape."""
        scheme, (shape, grid, packed) = self.scheme, _shapes(self, shape, fused)
        codes_name, scales_name, global_name = self.names(name)
        weight = Tensor(name, scheme.element.dtype, shape)
        scales = Tensor(scales_name, scheme.scale_dtype, grid)
        if not scheme.element.packed:
            return Parameter(weight, scales, scheme, fused)
        number = Tensor(global_name, "F32", self.scalar) if global_name else None
        stored = Tensor(codes_name, self.packed_dtype, packed)
        return Parameter(weight, scales, scheme, fused, number, stored)

    def names(self, name: str) -> tuple[str, str, str]:
        """Return the names of a weight's codes, its scales, and its global scale or ""."""
        scheme, scales, codes, _, number = self[:5]
        if name.endswith("weight") and not scheme.shared:  # nearly all, so spare them three calls
            stem = name[:-6]
            return stem + codes, stem + scales, number and stem + number
        owner = TABLE_SHARD.sub(".weight", name) if scheme.shared else name
        number = number and stored_name(name, number)
        return stored_name(name, codes), stored_name(owner, scales), number


@lru_cache(maxsize=1024)  # a model has many weights, which then share a few shapes
def _shapes(
    encoding: Encoding, shape: _Shape, fused: Fused | None
) -> tuple[_Shape, _Shape, _Shape]:
    """Return the shapes of a weight, of its scales, and of its codes if they are packed."""
    scheme = encoding.scheme
    if scheme.block == TENSOR and not fused:
        grid = encoding.scalar
    elif fused or scheme.slabs > 1:
        grid = Parameter(Tensor("", scheme.element.dtype, shape), fused=fused).scale_shape(scheme)
    else:
        down, across = scheme.block.grid(*shape)
        grid = {"plain": (down, across), "flat": (down,), "padded": (down, 1, across, 1)}[
            encoding.grid
        ]
    if encoding.packed_dtype == scheme.element.dtype:
        return shape, grid, shape
    row = (shape[-1] // 32, 16) if encoding.codes == BLOCKS else (shape[-1] // 2,)
    return shape, grid, (*shape[:-1], *row)


def stored_name(name: str, ending: str) -> str:
    """Put `ending` in place of `weight`. Fused experts have no `weight` in their names."""
    return name[:-6] + ending if name.endswith("weight") else name + ending.removeprefix("weight")


def input_scale_name(name: str, ending: str) -> str:
    """Return `X.input_scale` or, for fused experts, `gate_up_proj_input_scale`."""
    return name[:-6] + ending if name.endswith(".weight") else f"{name}_{ending}"
