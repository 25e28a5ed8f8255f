"""`sensitivity`: which weights cost the most when quantized, and which of them to keep."""

import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fp8convert.arguments import PathLike
from fp8convert.commands.options import Options, as_patterns, one_of, parse_share, read_rules, takes
from fp8convert.commands.prepare import prepare
from fp8convert.commands.sensitivity_files import SensitivityFiles
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate import check_installed
from fp8convert.evaluate.groups import (
    Groups,
    best_within,
    curve_of,
    groups_of,
    point_of,
    ranked,
    rules_keeping,
)
from fp8convert.evaluate.results import SensitivityResult
from fp8convert.evaluate.texts import FOR_CALIBRATION, Text, built_in
from fp8convert.formats.config import UNQUANTIZED
from fp8convert.messages import Note, Progress, percent, some
from fp8convert.planning.record import as_rules, with_patterns
from fp8convert.planning.settings import Settings
from fp8convert.quant.devices import parse_device

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["SensitivityResult", "sensitivity"]
_PATHS = "rules lora config_from like like_base kv_scales kv_text calibration_text"


@takes(Options)
def sensitivity(
    src: PathLike,
    *,
    text: PathLike | None = None,
    max_tokens: int = 4096,
    budget: float | str = "10%",
    activation_scales: str | None = None,
    write_rules: PathLike | None = None,
    html: PathLike | None = None,
    device: str = "cpu",
    download: bool = False,
    progress: bool = False,
    **options: "Unpack[Options]",
) -> SensitivityResult:
    """Rank the fused groups of `src` by the KL divergence that `convert` adds through each.

    Args:
        text: A text file, or JSON Lines of chats. By default a built-in text that is not `eval`'s.
        budget: The share of the quantizable weights to keep, such as 0.1 or "10%".
        write_rules: Write the choice to this file, for `convert --rules`. It includes `rules`, and
            the options of the scheme and the format.
        html: Write one page with a heat map.

    `max_tokens`, `activation_scales` and `device` are those of `eval`, and the rest `convert`'s.
    """
    report, share = Progress(progress), parse_share("--budget", budget) or 0.0
    if max_tokens < 2 or share >= 1:
        raise Fp8ConvertError("Set --max-tokens to 2 or more, and --budget below 100%.")
    if options.get("calibrate"):
        raise Fp8ConvertError(
            "`sensitivity` ranks plain rounding. Drop --calibrate here, and give it to `convert`."
        )
    one_of("--activation-scales", activation_scales, ["float", "ue8m0"])
    words = Text(text) if text else built_in(FOR_CALIBRATION)
    inputs = (src, text, *(value for name, value in options.items() if name in _PATHS.split()))
    patterns = as_patterns(options.get("keep", ())), as_patterns(options.get("quantize", ()))
    given = with_patterns(read_rules(options.get("rules")) or {}, *patterns)
    outputs = SensitivityFiles(write_rules, html, given, inputs)
    outputs.check()
    check_installed()
    from fp8convert.evaluate import memory, models, ranking, windows
    from fp8convert.evaluate.activations import Activations

    place = memory.torch_device(device)
    conversion, files = prepare(
        src, options, download=download, scales_on=parse_device(place), report=report
    )
    source, settings, groups = conversion.source, conversion.settings, groups_of(conversion)
    assert conversion.output
    activations = Activations(conversion.output, conversion.scales.inputs or {}, activation_scales)
    tokens = windows.tokenize(words, source.files, max_tokens, note_cut=bool(text))
    report.add([*words.notes, *tokens.notes])
    report.add(_left_unquantized(settings))
    files.prepare(source.listing.shards, progress=report.on_terminal)
    model, at_once = models.Model(files, source, place), memory.tokens_with_gradients(source, place)
    if at_once < windows.WINDOW:
        report.note(
            f"The memory allows windows of only {at_once} tokens, and not {windows.WINDOW}."
        )
    cut = tokens.windows(min(at_once, windows.WINDOW))
    kl = ranking.added_kl(
        model, cut, ranking.roundings_of(conversion, activations), at_once, report
    )
    _check_estimates(kl, groups, source.name, report)

    kept = best_within(groups, kl, share)
    if share and not kept:
        report.warn(f"No group fits in {percent(share)} of the weights. Raise --budget.")
    keep = tuple(pattern for key in kept for pattern in groups[key].patterns)
    rules = rules_keeping(keep, as_rules(settings))
    after = prepare(
        src, options | {"rules": rules_keeping(keep, settings.recorded_rules)}, download=download
    )[0]
    before = set(conversion.plan.notes)
    report.add(note for note in after.plan.notes if note.warning and note not in before)
    report.add(outputs.notes_on(rules))
    chosen = point_of(groups, kl, kept, conversion.plan.output_bytes)
    result = SensitivityResult(
        source=os.fspath(src),
        recipe=settings.recipe_name,
        scheme=settings.scheme_name,
        activation_scales=activations.scales,
        text=words.name,
        tokens=sum(len(window) - 1 for window in cut),
        budget=share,
        kept_share=chosen.kept_share,
        kl=sum(kl.values()),
        kl_with_kept=chosen.kl,
        output_bytes=conversion.plan.output_bytes,
        output_bytes_with_kept=after.plan.output_bytes,
        rules_file=os.fspath(write_rules) if write_rules else None,
        html=os.fspath(html) if html else None,
        keep=keep,
        curve=curve_of(groups, kl, share, conversion.plan.output_bytes),
        groups=ranked(groups, kl, kept),
        seconds=report.seconds,
        notes=report.texts(warnings=False),
        warnings=report.texts(warnings=True),
    )
    outputs.write(result, rules)
    return result


def _left_unquantized(settings: Settings) -> Iterator[Note]:
    if any(group.activations == UNQUANTIZED for group in settings.used):
        yield Note("The inputs of FP4 weights are left in 16 bits.")
    if settings.request.kv_cache:
        yield Note("The KV cache is left in 16 bits.")


def _check_estimates(kl: dict[str, float], groups: Groups, model: str, report: Progress) -> None:
    if not kl or not all(map(math.isfinite, kl.values())):
        cause = "gives NaN or infinity on the text" if kl else "uses no quantized weight on a text"
        raise Fp8ConvertError(f"{model} {cause}. Check the model and the options.")
    if unreached := [group.name for key, group in groups.items() if key not in kl]:
        report.note(f"Not ranked, since no gradient of the text reaches them: {some(unreached)}.")
