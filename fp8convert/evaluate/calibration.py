"""Find the largest magnitudes in a model's KV cache and its layers' inputs, in one pass."""

from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.deferred import Deferred, multiply
from fp8convert.evaluate.kv_cache import cache_arguments
from fp8convert.evaluate.memory import tokens_at_once, torch_device
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.texts import Text
from fp8convert.evaluate.windows import WINDOW, batches, tokenize
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Note, Progress
from fp8convert.model.names import input_group
from fp8convert.planning.request import KvScales
from fp8convert.quant.devices import Device
from fp8convert.quant.schemes import E4M3
from fp8convert.storage.files import Files

MOST_TOKENS = 1 << 15
_LEAST_AMAX = 2.0**-10  # for a head or an input that stays at zero on the text


class Calibration(NamedTuple):
    """Each scale is a largest magnitude over 448."""

    kv_scales: KvScales
    input_scales: dict[str, float]  # by `input_group`; one that the text never reaches is missing
    tokens: int
    notes: Sequence[Note] = ()  # on the text


class Peaks:
    """Collects the largest magnitudes while a model runs."""

    def __init__(self, model: Model, kv_cache: bool, inputs: Collection[str]) -> None:
        """`inputs` are the groups, by `input_group`, whose scales are wanted."""
        self._model, self._kv_cache, self._inputs = model, kv_cache, inputs
        self._of_cache: dict[tuple[int, str], torch.Tensor] = {}
        self._of_inputs: dict[str, torch.Tensor] = {}

    @property
    def state(self) -> tuple[dict[Any, torch.Tensor], ...]:
        return self._of_cache, self._of_inputs

    def add_state(self, earlier: Sequence[dict[Any, torch.Tensor]]) -> None:
        for peaks, found in zip(self.state, earlier, strict=True):
            for key, peak in found.items():
                _record(peaks, key, peak)

    def add_inputs(self, values: torch.Tensor, weight: Deferred) -> None:
        # transformers may have joined weights that engines keep apart.
        for group in set(map(input_group, weight.sources())) if values.numel() else ():
            if group in self._inputs:
                _record(self._of_inputs, group, values.abs().amax())

    def _add_states(self, layer: int, kind: str, states: torch.Tensor) -> torch.Tensor:
        _record(self._of_cache, (layer, kind), states.abs().amax(dim=(0, 2, 3)))
        return states

    def run(self, ids: torch.Tensor, product: Product) -> torch.Tensor:
        """Return the head's inputs. Those of the other layers are `product`'s to add."""
        model = self._model
        more = cache_arguments(model, self._add_states) if self._kv_cache else {}
        hidden = model.hidden(ids, product, **more)
        self.add_inputs(hidden, model.head_weight)
        return hidden

    def result(self, tokens: int, notes: Sequence[Note] = ()) -> Calibration:
        peaks = *self._of_cache.values(), *self._of_inputs.values()
        if not all(peak.isfinite().all() for peak in peaks):
            raise Fp8ConvertError(
                "The source gives NaN or infinity on the text. Check it with another text."
            )
        kv_scales: dict[int, dict[str, tuple[float, ...]]] = {}
        for (layer, kind), peak in self._of_cache.items():
            scales = _rounded(_floored(peak)) / E4M3.maximum
            kv_scales.setdefault(layer, {})[kind] = tuple(scales.tolist())
        # These are rounded after the division, so that bf16 holds them too, as some releases need.
        input_scales = {
            group: _rounded(_floored(peak) / E4M3.maximum).item()
            for group, peak in self._of_inputs.items()
        }
        return Calibration(kv_scales, input_scales, tokens, notes)


def _record(peaks: dict[Any, torch.Tensor], key: Hashable, peak: torch.Tensor) -> None:
    peaks[key] = peak.maximum(peaks.get(key, peak))


def calibrate(
    files: Files,
    source: Checkpoint,
    text: Text,
    *,
    kv_cache: bool,
    inputs: Collection[str],
    device: str = "cpu",
    report: Progress | None = None,
) -> Calibration:
    place, report = torch_device(device), report or Progress(False)
    tokens = tokenize(text, source.files, MOST_TOKENS)
    windows = tokens.stream()
    files.prepare(source.listing.shards, progress=report.on_terminal)
    peaks = Peaks(Model(files, source, place), kv_cache, inputs)

    def product(values: torch.Tensor, weight: Deferred) -> torch.Tensor:
        peaks.add_inputs(values, weight)
        return multiply(values, weight)

    at_once = tokens_at_once(source, WINDOW, place)
    with failures_of(f"run {source.name}"), torch.no_grad():
        for _, ids, _ in batches(windows, at_once, report, "calibrating", pad=False):
            peaks.run(ids, product)
    return peaks.result(sum(map(len, windows)), tokens.notes)


def device_for(device: Device, report: Progress) -> str:
    """Return torch's name for a conversion's device. Our kernels may have a GPU that it lacks."""
    if device.kind != "cuda":
        return "cpu"
    count = torch.cuda.device_count()
    index = device.indices[0] if device.indices else device.local_rank % max(count, 1)
    if index < count:
        return f"cuda:{index}"
    report.note(f"torch {torch.__version__} finds no cuda:{index}, so the CPU calibrates.")
    return "cpu"


def text_notes(found: Calibration) -> list[Note]:
    text = (
        f"The calibration text has only {found.tokens} tokens, and engines clip any input that is "
        f"larger than those seen. Give a few thousand, or none for the built-in text."
    )
    return [Note(text, warning=True)] if found.tokens < WINDOW else []


def _floored(peak: torch.Tensor) -> torch.Tensor:
    return peak.cpu().double().clamp(min=_LEAST_AMAX)


def _rounded(values: torch.Tensor) -> torch.Tensor:
    """Round up to 4 significant bits, so that results seldom differ between machines."""
    mantissas, exponents = values.frexp()
    return torch.ldexp((mantissas * 16).ceil() / 16, exponents)
