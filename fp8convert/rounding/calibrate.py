"""A calibration from start to end: the text, the rounding, and the held-back check."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from fp8convert.evaluate.calibration import MOST_TOKENS, Peaks
from fp8convert.evaluate.deferred import Deferred, multiply
from fp8convert.evaluate.memory import freeing_at_once
from fp8convert.evaluate.models import Model, Product, failures_of
from fp8convert.evaluate.scoring import figures_of, token_terms
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text, built_in
from fp8convert.evaluate.windows import tokenize
from fp8convert.formats.checkpoint import Checkpoint
from fp8convert.messages import Note, Progress, counted, listed
from fp8convert.model.names import layer_of
from fp8convert.output.rounded import RoundedFiles
from fp8convert.planning.calibrated import CalibratedRounding, HeldBack
from fp8convert.rounding import lockstep, method
from fp8convert.rounding.products import Products
from fp8convert.rounding.resources import BATCHES
from fp8convert.rounding.resuming import Layers, States
from fp8convert.rounding.statistics import RunPair
from fp8convert.rounding.streams import Streams

_GENERAL_TOKENS = 2048
_HELD_BACK = slice(3, 32, 8)  # the windows of a user's text: one in eight, and at most four


class Windows(NamedTuple):
    seen: list[Tensor]
    held_back: dict[str, list[Tensor]]
    notes: list[Note]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.seen))


def windows_of(text: Text, is_own: bool, source: Checkpoint) -> Windows:
    """General text is always held back, since harm shows on a text unlike the calibration's."""
    tokens = tokenize(text, source.files, MOST_TOKENS)
    general = tokenize(built_in(FOR_CALIBRATION), source.files, _GENERAL_TOKENS)
    joined = [token for part in tokens.parts for token in part]
    seen, notes = tokens._replace(parts=[joined]).windows(), list(tokens.notes)
    held_back = {"general": general.windows()}
    own = range(len(seen) - 1)[_HELD_BACK]  # the last may be a few tokens
    if is_own and own:
        held_back["own"] = [seen[at] for at in own]
        seen = [window for at, window in enumerate(seen) if at not in own]
    elif is_own:
        advice = "Give 8,000 or more, or none for the built-in text."
        notes.append(Note(f"The calibration text has only {len(joined)} tokens. {advice}", True))
    if is_own and len(joined) == MOST_TOKENS:
        notes.append(Note(f"Only the first {MOST_TOKENS:,} tokens of {text.name} are used."))
    return Windows(seen, held_back, notes)


def round_weights(
    model: Model,
    products: Products,
    windows: Sequence[Tensor],
    rounded: RoundedFiles,
    peaks: Peaks,
    report: Progress,
) -> None:
    full = [window for window in windows if len(window) == len(windows[0])]
    batches = *torch.stack(full).chunk(BATCHES), *(last[None] for last in windows[len(full) :])

    def forward(run: int, product: Product) -> None:
        """Even runs are the source's."""
        states.begin(run)
        hidden = (model.hidden if run % 2 else peaks.run)(batches[run // 2], product)
        if products.jobs_in(model.head_weight):
            product(hidden, model.head_weight)

    layers, source = Layers(model), model.checkpoint
    forwards = [partial(forward, run) for run in range(2 * len(batches))]
    with failures_of(f"run {source.name}"), torch.no_grad(), freeing_at_once(), layers.wrapped():
        states = States(rounded, len(forwards), model, layers, peaks)
        if rounded.sizes:
            finished = counted(states.done, "layer"), counted(len(rounded.sizes), "weight")
            report.note(f"Resuming an earlier calibration, after {listed(finished)}.")
        left = (job for job in products.jobs if layer_of(job.target.name) not in range(states.done))
        with (
            report.counting("calibrating", sum(job.size for job in left)) as advance,
            lockstep.started(model, forwards) as runs,
        ):
            pairs = list(map(RunPair, runs[::2], runs[1::2]))
            experts = source.rules.architecture.experts
            Streams(pairs, products, rounded, experts, peaks.add_inputs, advance).run()


def checked(
    model: Model,
    products: Products,
    windows: Windows,
    text: Text,
    rounded: RoundedFiles,
    report: Progress,
) -> CalibratedRounding:
    """Measure the plain and the calibrated weights on what was held back."""

    def product(is_calibrated: bool, inputs: Tensor, weight: Deferred) -> Tensor:
        if not (products.jobs_in(weight) and inputs.numel()):
            return multiply(inputs, weight)
        matrix = weight.value().clone()
        for member in products.members(weight, matrix):
            data = rounded.load(member.job.target) if is_calibrated else None
            member.put(products.values_of(data or products.plain(member.job)), matrix)
        return linear(inputs, matrix)

    held_back = []
    for kind, cut in windows.held_back.items():
        sides = [(model, partial(product, is_calibrated)) for is_calibrated in (False, True)]
        plain, calibrated = (
            {name: float(f"{figure:.4g}") for name, figure in figures_of(terms).items()}
            for terms in token_terms(model, sides, cut, sum(map(len, cut)), report)
        )
        held_back.append(
            HeldBack(
                text=kind,
                tokens=sum(len(window) - 1 for window in cut),
                plain_kl=plain["kl"],
                kl=calibrated["kl"],
                plain_top1=plain["top1"],
                top1=calibrated["top1"],
            )
        )
    count = sum(bool(rounded.find(job.target)) for job in products.jobs)
    return CalibratedRounding(
        method=method.NAME,
        text=text.digest,
        tokens=windows.tokens,
        applied=all(part.is_better for part in held_back),
        weights=count,
        nearest=len(products.jobs) - count,
        held_back=tuple(held_back),
    )
