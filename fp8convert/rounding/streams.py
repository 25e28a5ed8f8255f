"""Take the text through the source and the quantized model at once, and round each weight.

Each batch of windows has a run in either model. When all have stopped at a weight, its inputs in
both are known, so it is rounded, and the quantized runs go on with the result. A resumed
calibration finds the weight finished, and only multiplies by it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8convert.evaluate.deferred import Deferred, multiply
from fp8convert.messages import Advance
from fp8convert.model.names import experts_module, in_order, siblings
from fp8convert.model.weights import WeightData
from fp8convert.output.rounded import RoundedFiles
from fp8convert.quant.feedback import has_kernel, kernel_step
from fp8convert.quant.schemes import ONE_WEIGHT, Scheme
from fp8convert.rounding import method
from fp8convert.rounding.lockstep import PausedRun
from fp8convert.rounding.products import JobRows, Products
from fp8convert.rounding.resources import strip_values
from fp8convert.rounding.statistics import RunPair, Statistics, quantized_inputs

Observer = Callable[[Tensor, Deferred], None]  # sees each product of the source


class Streams:
    def __init__(
        self,
        pairs: Sequence[RunPair],
        products: Products,
        rounded: RoundedFiles,
        experts: int | None,
        observe: Observer,
        advance: Advance,
    ) -> None:
        """`experts` is how many a layer has."""
        self._products, self._rounded, self._experts = products, rounded, experts
        self._pairs, self._observe, self._advance = pairs, observe, advance
        self._statistics: Statistics | None = None
        self._layers: Tensor | None = None  # the second moments of the last router's input

    def run(self) -> None:
        runs = [run for pair in self._pairs for run in pair]
        while waiting := [run.weight for run in runs if run.weight is not None]:
            weight = _first(waiting)
            self._answer(weight, {run for run in runs if _place(run.weight) == _place(weight)})

    def _answer(self, weight: Deferred, due: set[PausedRun]) -> None:
        sources = due & {pair.source for pair in self._pairs}
        paired = [pair for pair in self._pairs if {*pair} <= due and _have_one_shape(pair)]
        for run in sources:
            self._observe(run.inputs, weight)
        is_router = len(weight) == self._experts and not experts_module(next(weight.sources()))
        if is_router and len(paired) == len(self._pairs):
            self._route(weight)
        elif self._products.jobs_in(weight):
            self._round(weight, paired, sources, due - sources)
        else:
            for run in self._in_order(due):
                run.answer(multiply(run.inputs, weight))

    def _route(self, router: Deferred) -> None:
        """Send each token to the source's experts in both models, so that X and Y stay paired."""
        inputs = quantized_inputs(self._pairs)
        self._layers = method.second_moments(inputs, method.token_weights(inputs))
        for source, quantized in self._pairs:
            outputs = multiply(source.inputs, router)
            quantized.answer(outputs.clone())
            source.answer(outputs)

    def _round(
        self,
        weight: Deferred,
        paired: Sequence[RunPair],
        sources: set[PausedRun],
        quantized: set[PausedRun],
    ) -> None:
        """`sources` and `quantized` are all the runs that wait for the weight."""
        name, matrix = next(weight.sources()), weight.value()
        members = list(self._products.members(weight, matrix))
        stored = [self._rounded.load(member.job.target) for member in members]
        if None in stored and (statistics := self._statistics_of(paired, name)):
            cross = statistics.cross(paired, name, matrix)
            sources = sources - {pair.source for pair in paired}  # they have gone on
            for index, member in enumerate(members):
                factor = partial(statistics.factor, paired)
                stored[index] = stored[index] or self._round_job(member, cross, factor)
            del cross, factor, statistics
            if not siblings(name):  # they are large, and no other weight has this input
                self._statistics = None
        for run in self._in_order(sources):
            run.answer(linear(run.inputs, matrix))
        matrix = matrix.clone()
        for member, data in zip(members, stored, strict=True):
            member.put(self._products.values_of(data or self._products.plain(member.job)), matrix)
        for run in self._in_order(quantized):
            run.answer(linear(run.inputs, matrix))
        self._advance(sum(member.job.size for member in members))

    def _in_order(self, runs: set[PausedRun]) -> list[PausedRun]:
        return [run for pair in self._pairs for run in pair if run in runs]

    def _statistics_of(self, pairs: Sequence[RunPair], name: str) -> Statistics | None:
        """Return None if no token has reached the weight."""
        if not (self._statistics and self._statistics.is_of(pairs)):
            self._statistics = None  # to free it first
            if any(pair.quantized.inputs.any() for pair in pairs):
                self._statistics = Statistics(pairs, name, self._layers)
        return self._statistics

    def _round_job(
        self, member: JobRows, cross: Tensor, factor: Callable[[Scheme], method.Factor]
    ) -> WeightData:
        """Round a job's weight, and store it. It has the plain scales, but for FP4's groups."""
        data, scheme = self._products.plain(member.job), member.job.target.scheme
        assert scheme and data.scales is not None  # noqa: PT018
        source = member.oriented(self._products.source(member.job))
        if torch.equal(member.oriented(self._products.values_of(data)), source):
            return data  # the source had these very codes
        found, scales = factor(scheme), None
        leash = method.FP4_LEASH if scheme.element.packed else method.FP8_LEASH
        step = kernel_step if has_kernel(scheme, cross.device) else method.round_panel
        stored = member.oriented(torch.from_numpy(data.values))
        if not scheme.element.packed:
            grid = np.ascontiguousarray(data.repeat(data.scale_values, ONE_WEIGHT))
            scales = member.oriented(torch.from_numpy(grid))
        height = max(strip_values(cross.device) // len(cross), 1)
        for start in range(0, len(source), height):
            rows = slice(start, start + height)
            weight, places = source[rows].T.contiguous()[found.order], member.places[rows]
            of_rows = cross.index_select(1, places.clamp(min=0))[found.order]
            wanted = method.target(weight, of_rows, found, leash)
            if (places < 0).any():  # transformers has these rows in another matrix
                wanted = wanted.where(places >= 0, weight)
            given = data.multiplier if scales is None else scales[rows].T.to(weight).contiguous()
            move = wanted - weight
            codes, chosen = method.round_columns(wanted, found, scheme, given, step)
            is_near = method.stayed_near(weight, move.sub_(wanted), leash).cpu()[:, None]
            if scales is None:
                codes = codes[::2] | codes[1::2] << 4
                np.copyto(data.scales[rows], chosen.T.cpu().numpy(), where=is_near.numpy())
            stored[rows] = codes.T.cpu().where(is_near, stored[rows])
        self._rounded.save(data)
        return data


def _have_one_shape(pair: RunPair) -> bool:
    return pair.source.inputs.shape == pair.quantized.inputs.shape


def _place(weight: Deferred | None) -> object:
    return None if weight is None else list(weight.leaves())


def _first(weights: Sequence[Deferred]) -> Deferred:
    """A run skips the experts that its tokens do not choose, so the one furthest behind is next."""
    experts = {next(w.leaves()): w for w in weights if experts_module(next(w.sources()))}
    names = in_order(leaf.name for leaf in experts)
    leaf = min(experts, key=lambda leaf: (leaf.start, names.index(leaf.name)), default=None)
    return experts[leaf] if leaf else weights[0]
