"""Keep each run's last layer outputs on disk, so that a killed calibration goes on from there."""

import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.modeling_layers import GradientCheckpointingLayer

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.calibration import Peaks
from fp8convert.evaluate.models import Model
from fp8convert.output.rounded import RoundedFiles, read_checked, write_checked

_PROBE_TOKENS = 4
Around = Callable[[int, Callable[[], Any]], Any]  # gets a layer's number, and a call that runs it


class Layers:
    """Lets each thread decide what happens around the decoder's layers."""

    def __init__(self, model: Model) -> None:
        self._thread, self._layers = threading.local(), dict[str, torch.nn.Module]()
        for name, module in model.network.named_modules():
            is_inner = name.startswith(tuple(self._layers))
            if isinstance(module, GradientCheckpointingLayer) and not is_inner:
                self._layers[f"{name}."] = module

    @contextmanager
    def wrapped(self) -> Iterator[None]:
        for layer in self._layers.values():
            layer.forward = partial(self._call, layer.forward)
        try:
            yield
        finally:
            for layer in self._layers.values():
                del layer.forward

    def begin(self, around: Around) -> None:
        """Call this before each forward pass, in its thread."""
        self._thread.around, self._thread.count = around, 0

    def _call(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._thread.count += 1
        return self._thread.around(self._thread.count, partial(forward, *arguments, **keywords))


class States:
    """`done` is the number of layers that all runs skip."""

    def __init__(
        self, rounded: RoundedFiles, runs: int, model: Model, layers: Layers, peaks: Peaks
    ) -> None:
        self._rounded, self._model, self._layers, self._peaks = rounded, model, layers, peaks
        self._runs, self._outputs = runs, dict[int, Any]()
        endings = {path.suffix[1:] for path in rounded.states.glob("*")}
        for number in *sorted(map(int, filter(str.isdecimal, endings)), reverse=True), 0:
            self.done = number
            if self.done and self._load() and self._can_skip():
                break
            self._outputs.clear()

    def begin(self, run: int) -> None:
        self._layers.begin(partial(self._around, run))

    def _around(self, run: int, number: int, forward: Callable[[], Any]) -> Any:
        if number <= self.done:  # only the last of these outputs is used
            return self._outputs.pop(run) if number == self.done else _copy(self._outputs[run])
        output, buffer = forward(), io.BytesIO()
        torch.save((output, self._peaks.state, list(self._rounded.sizes)), buffer)
        write_checked(self._path(run, number), buffer.getvalue())
        self._path(run, number - 2).unlink(missing_ok=True)  # no run is more than one layer behind
        return output

    def _load(self) -> bool:
        """Return whether all states after `done` layers are whole, and those layers' weights."""
        for run in range(self._runs):
            path = self._path(run, self.done)
            if not (path.is_file() and (data := read_checked(path))):
                return False
            stored = torch.load(io.BytesIO(data), self._model.device, weights_only=True)
            self._outputs[run], peaks, weights = stored
            if not self._rounded.sizes.keys() >= set(weights):
                return False
            self._peaks.add_state(peaks)
        return True

    def _path(self, run: int, number: int) -> Path:
        return self._rounded.states / f"{run}-of-{self._runs}.{number}"

    def _can_skip(self) -> bool:
        """Try it on a few tokens. A family whose layers share keys needs all of them to run."""
        ids, outputs = torch.arange(1, 1 + _PROBE_TOKENS)[None], []

        def remember(number: int, forward: Callable[[], Any]) -> Any:
            outputs.append(_copy(output := forward()))
            return output

        def skip(number: int, forward: Callable[[], Any]) -> Any:
            return _copy(outputs[self.done - 1]) if number <= self.done else forward()

        self._layers.begin(remember)
        whole = self._model.hidden(ids)
        self._layers.begin(skip)
        try:
            return torch.equal(self._model.hidden(ids), whole)
        except Fp8ConvertError:  # a later layer misses what an earlier one leaves
            return False


def _copy(output: Any) -> Any:
    """A model may change a layer's output in place."""
    return tree_map_only(torch.Tensor, torch.clone, output)
