"""The step that `sensitivity` and `recommend` share: what each planned conversion's groups cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fp8convert.arguments import PathLike
from fp8convert.engines.served import Deployment
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.evaluate.groups import groups_of
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text, built_in
from fp8convert.messages import Progress, some
from fp8convert.planning.planner import Conversion
from fp8convert.quant.devices import Device, parse_device
from fp8convert.storage.sources import JoinedFiles


class RankingOptions(NamedTuple):
    words: Text
    is_own_text: bool
    max_tokens: int
    device_name: str

    @classmethod
    def parse(cls, text: PathLike | None, max_tokens: int, device: str) -> "RankingOptions":
        if max_tokens < 2:
            raise Fp8ConvertError("Set --max-tokens to 2 or more.")
        words = Text(text) if text else built_in(FOR_CALIBRATION)
        check_installed()
        from fp8convert.evaluate.memory import torch_device

        return cls(words, bool(text), max_tokens, str(torch_device(device)))

    @property
    def device(self) -> Device:
        return parse_device(self.device_name)


class Ranking(NamedTuple):
    kl: list[dict[str, float]]  # for each conversion, by `precision_group`
    tokens: int
    activation_scales: str | None  # of the first


def rank(
    conversions: Sequence[Conversion],
    files: JoinedFiles,
    options: RankingOptions,
    report: Progress,
    scales: str | None = None,
    on: Deployment | None = None,
) -> Ranking:
    """The conversions have one source, whose gradients serve them all.

    `scales` and `on` say how inputs are rounded, as in `Activations`.
    """
    from fp8convert.evaluate import memory, models, ranking, windows
    from fp8convert.evaluate.activations import Activations

    source, place = conversions[0].source, memory.torch_device(options.device_name)
    inputs = [
        Activations(c.output, c.scales.inputs or {}, scales, on) for c in conversions if c.output
    ]
    words = options.words
    tokens = windows.tokenize(words, source.files, options.max_tokens, note_cut=options.is_own_text)
    report.add([*words.notes, *tokens.notes])
    files.prepare(source.listing.shards, progress=report.on_terminal)
    model = models.Model(files, source, place)
    at_once = memory.tokens_with_gradients(source, place, len(conversions))
    if at_once < windows.WINDOW:
        report.note(
            f"The memory allows windows of only {at_once} tokens, and not {windows.WINDOW}."
        )
    cut = tokens.windows(min(at_once, windows.WINDOW))
    roundings = list(map(ranking.roundings_of, conversions, inputs))
    kl = ranking.added_kl(model, cut, roundings, at_once, report)
    if not all(kl):
        raise _no_ranking(source.name, "uses no quantized weight on a text")
    if not all(math.isfinite(value) for of_groups in kl for value in of_groups.values()):
        raise _no_ranking(source.name, "gives NaN or infinity on the text")
    groups = groups_of(conversions[0])
    if unreached := [group.name for key, group in groups.items() if key not in kl[0]]:
        report.note(f"Not ranked, since no gradient of the text reaches them: {some(unreached)}.")
    return Ranking(kl, sum(len(window) - 1 for window in cut), inputs[0].scales)


def _no_ranking(model: str, cause: str) -> Fp8ConvertError:
    return Fp8ConvertError(f"{model} {cause}. Check the model and the options.")
