"""What the runs that wait for a weight tell of its inputs, and of the outputs that are wanted."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8convert.errors import Fp8ConvertError
from fp8convert.model.names import experts_module, input_group, siblings
from fp8convert.quant.schemes import Scheme
from fp8convert.rounding import method
from fp8convert.rounding.lockstep import PausedRun


class RunPair(NamedTuple):
    """One batch of windows in both models."""

    source: PausedRun
    quantized: PausedRun


def quantized_inputs(pairs: Sequence[RunPair]) -> list[Tensor]:
    return [_tokens(pair.quantized.inputs) for pair in pairs]


class Statistics:
    """Of one input. Weights such as q, k and v share it."""

    def __init__(self, pairs: Sequence[RunPair], name: str, layers: Tensor | None) -> None:
        """`layers` is the `second_moments` of the last router's input."""
        inputs = quantized_inputs(pairs)
        if not all(run.inputs.sum().isfinite() for pair in pairs for run in pair):
            raise Fp8ConvertError(
                f"The model gives NaN or infinity on the text, before {name}. Convert it without "
                "--calibrate, which names a broken weight, or give another --calibration-text."
            )
        self._batches = [weakref.ref(pair.quantized.inputs) for pair in pairs]
        self._weights, self._layers = method.token_weights(inputs), None
        self._factors: dict[int, method.Factor] = {}
        self._with_source: Tensor | None = None  # Y'X
        if experts_module(name):
            width, is_first = inputs[0].shape[1], input_group(name).endswith("up_proj")
            if is_first and layers is not None and len(layers) == width:
                self._layers = layers
            else:  # each expert has neurons of its own, so they share only their size
                size = torch.cat(inputs).square().mean(1).median()
                self._layers = size * torch.eye(width, device=size.device)

    def is_of(self, pairs: Sequence[RunPair]) -> bool:
        return [id(batch()) for batch in self._batches] == [id(p.quantized.inputs) for p in pairs]

    def factor(self, pairs: Sequence[RunPair], scheme: Scheme) -> method.Factor:
        group = scheme.block.cols if scheme.element.packed else 1
        if group not in self._factors:
            inputs = quantized_inputs(pairs)
            self._factors[group] = method.factor(inputs, self._weights, group, self._layers)
        return self._factors[group]

    def cross(self, pairs: Sequence[RunPair], name: str, matrix: Tensor) -> Tensor:
        """Return Y' times the outputs that are wanted, and let the source's runs go on."""
        each = list(zip(pairs, quantized_inputs(pairs), self._weights, strict=True))
        if not siblings(name):
            cross = matrix.new_zeros(matrix.shape[::-1])
            for pair, inputs, weights in each:
                cross.addmm_(inputs.T, _tokens(_wanted_outputs(pair, matrix)) * weights)
            return cross
        if self._with_source is None:  # it is the cheaper way round, and serves the siblings too
            self._with_source = matrix.new_zeros(matrix.shape[1], matrix.shape[1])
            for pair, inputs, weights in each:
                self._with_source.addmm_(inputs.T, _tokens(pair.source.inputs) * weights)
        for source, _ in pairs:
            source.answer(linear(source.inputs, matrix))
        return self._with_source @ matrix.T


def _wanted_outputs(pair: RunPair, matrix: Tensor) -> Tensor:
    """Return the source's outputs, and let it go on.

    If they turn out to be added to the residual stream, they should also undo that stream's drift.
    """
    source, quantized = pair
    before, outputs = source.normed, linear(source.inputs, matrix)
    source.answer(outputs.clone())  # a model may change it in place
    if source.normed is before or not before.shape == source.normed.shape == outputs.shape:
        return outputs
    # Centred, since a bias is added too. Some families scale a layer's outputs.
    added, made = ((t - t.mean((0, 1))).flatten() for t in (source.normed - before, outputs))
    gain = added.dot(made) / made.dot(made)
    if not (added - gain * made).norm() < added.norm() / 100:
        return outputs
    quiet = method.token_weights([_tokens(before)])[0].view(*before.shape[:2], 1)
    return outputs.addcmul_(before - quantized.normed, quiet / gain)


def _tokens(batch: Tensor) -> Tensor:
    return batch.reshape(-1, batch.shape[-1])
