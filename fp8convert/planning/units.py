"""What each source tensor becomes: its output tensors, and the jobs that fill them."""

from collections.abc import Iterator
from functools import cache, partial

from fp8convert.checkpoint.header import Tensor
from fp8convert.checkpoint.matrix import Matrix
from fp8convert.formats.config import FORMATS
from fp8convert.formats.declared import FP8
from fp8convert.formats.inventory import CODES
from fp8convert.model.experts import Fused
from fp8convert.planning.choices import Choices
from fp8convert.planning.jobs import Job, Recode
from fp8convert.planning.selection import Decision
from fp8convert.planning.shards import Unit, copied
from fp8convert.quant.arithmetic import ScaleDtype
from fp8convert.quant.backend import Dtype, Kernel
from fp8convert.quant.blocks import MX, TENSOR, Block

_STORED = {ScaleDtype.FP32: "F32", ScaleDtype.BF16: "BF16", ScaleDtype.E8M0: "F8_E8M0"}


class Units:
    def __init__(self, choices: Choices, block: Block, experts_layout: str) -> None:
        arithmetic = choices.recipe.arithmetic
        self._block, self._layout, self._rounds = block, experts_layout, choices.round_to_bf16
        self._format = FORMATS[choices.format or FP8]
        self._suffix = self._format.scale_suffix(block, choices.engine_name)
        # Engines hold MXFP8's scales as plain bytes, and would convert any other dtype by value.
        self.scale_dtype = "U8" if block == MX else _STORED[arithmetic.scale_dtype]
        self._kernels = {dtype.name: Kernel(dtype, block, arithmetic) for dtype in Dtype}
        self._scales_of = cache(self._scale_shape)
        if choices.round_to_bf16:
            self._kernels["F32"] = self._kernels["BF16"]

    def of(self, decision: Decision) -> Iterator[Unit]:
        tensor, fused = decision.tensor, decision.fused
        if not decision.quantize:
            # Routing needs this bias in fp32, and trainers serve it so.
            exact = tensor.name.endswith("e_score_correction_bias")
            yield copied(tensor, to_bf16=self._rounds and tensor.dtype == "F32" and not exact)
        elif fused and self._layout != "split":
            yield self._fused(fused)
        elif fused:
            for name, weights in fused.pieces():
                outputs = self._outputs(name, weights.shape, self._scales_of(weights.shape))
                yield Unit(outputs, partial(self._fill, tensor, weights), tensor.file)
        else:
            outputs = self._outputs(tensor.name, tensor.shape, self._scales_of(tensor.shape))
            yield Unit(outputs, partial(self._fill, tensor, None), tensor.file)

    def _scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (
            self._format.TENSOR_SCALE_SHAPE if self._block == TENSOR else self._block.grid(*shape)
        )

    def _outputs(
        self, name: str, shape: tuple[int, ...], scales: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        return Tensor(name, CODES, shape), Tensor(name + self._suffix, self.scale_dtype, scales)

    def _fill(
        self, tensor: Tensor, piece: Matrix | None, codes: Tensor, scales: Tensor
    ) -> list[Job]:
        matrices = piece or Matrix.of(tensor), Matrix.of(codes), Matrix.of(scales)
        return [Recode.of(tensor, self._kernels[tensor.dtype], *matrices)]

    def _fused(self, fused: Fused) -> Unit:
        tensor, written = fused.tensor, fused._replace(in_out=self._layout == "in_out")
        count, kernel = tensor.shape[0], self._kernels[tensor.dtype]

        def fill(codes: Tensor, scales: Tensor) -> Iterator[Job]:
            for index in range(count):
                outputs = written.expert(index, codes), written.expert(index, scales)
                yield Recode.of(tensor, kernel, fused.expert(index), *outputs)

        way = -1 if written.in_out else 1
        shape, grid = fused.shape[::way], self._block.grid(*fused.shape)[::way]
        return Unit(self._outputs(tensor.name, (count, *shape), (count, *grid)), fill, tensor.file)
