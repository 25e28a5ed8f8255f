"""`sensitivity`: which weights cost the most when quantized, and which of them to keep."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fp8convert.arguments import PathLike
from fp8convert.commands.options import Options, as_patterns, one_of, parse_share, read_rules, takes
from fp8convert.commands.prepare import prepare
from fp8convert.commands.ranking import RankingOptions, rank
from fp8convert.commands.sensitivity_files import SensitivityFiles
from fp8convert.errors import Fp8ConvertError
from fp8convert.evaluate.groups import (
    best_within,
    curve_of,
    groups_of,
    point_of,
    ranked,
    rules_keeping,
)
from fp8convert.evaluate.results import SensitivityResult
from fp8convert.formats.config import UNQUANTIZED
from fp8convert.messages import Note, Progress, percent
from fp8convert.planning.record import as_rules, with_patterns
from fp8convert.planning.settings import Settings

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
    if share >= 1:
        raise Fp8ConvertError("Set --budget below 100%.")
    if options.get("calibrate"):
        raise Fp8ConvertError(
            "`sensitivity` ranks plain rounding. Drop --calibrate here, and give it to `convert`."
        )
    one_of("--activation-scales", activation_scales, ["float", "ue8m0"])
    inputs = (src, text, *(value for name, value in options.items() if name in _PATHS.split()))
    patterns = as_patterns(options.get("keep", ())), as_patterns(options.get("quantize", ()))
    given = with_patterns(read_rules(options.get("rules")) or {}, *patterns)
    outputs = SensitivityFiles(write_rules, html, given, inputs)
    outputs.check()
    how = RankingOptions.parse(text, max_tokens, device)

    conversion, files = prepare(
        src, options, download=download, scales_on=how.device, report=report
    )
    settings, groups = conversion.settings, groups_of(conversion)
    report.add(_left_unquantized(settings))
    ranking = rank([conversion], files, how, report, activation_scales)
    kl = ranking.kl[0]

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
        activation_scales=ranking.activation_scales,
        text=how.words.name,
        tokens=ranking.tokens,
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
