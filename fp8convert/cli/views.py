"""Print each command's result for people. Each function has the name of its command."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from fp8convert.cli.output import print_command, print_line, print_table, print_text
from fp8convert.cli.recommendations import recommend as recommend
from fp8convert.cli.tables import Row
from fp8convert.evaluate.results import CURVE_COLUMNS, GROUP_COLUMNS
from fp8convert.messages import (
    counted,
    format_size,
    listed,
    percent,
    some,
    strict_causes,
    width_of,
)
from fp8convert.quant.schemes import SCHEMES
from fp8convert.storage.account import Part, shown_name

if TYPE_CHECKING:
    import fp8convert
    from fp8convert.compare.checks import Finding
    from fp8convert.engines.support import EngineVerdict
    from fp8convert.lora.survival import MergedAdapter
    from fp8convert.planning.calibrated import CalibratedRounding
    from fp8convert.stream.stats import AddedError

_GOOD, _BAD, _MIDDLING = "bold green", "bold red", "bold yellow"
_MOST_SHOWN = 10


def _facts(**facts: str) -> None:
    _aligned(facts, 8)


def _aligned(facts: Mapping[str, str], width: int) -> None:
    for name, text in facts.items():
        print_text(f"  {name:<{width}} {text}", indent=width + 3)


def _outcome(ok: bool, text: str) -> None:
    print_line("Passed:" if ok else "Failed:", _GOOD if ok else _BAD, text)


def _sizes(before: int, after: int) -> str:
    return f"{format_size(before)} to {format_size(after)} ({after / max(before, 1):.0%})"


def _encoding(result: fp8convert.ConvertResult | fp8convert.PlanResult) -> str:
    has_groups = result.scheme not in SCHEMES and not result.experts
    if has_groups or len(result.schemes) > 1 + bool(result.experts):
        names = (f"{name} blocks" if name not in SCHEMES else name for name in result.schemes)
        return f"{listed(list(names), 'and')}, recipe {result.recipe}, as {result.format}"
    (rows, cols), only = result.block, result.scheme not in SCHEMES
    scheme = SCHEMES[result.experts if only and result.experts else result.scheme]
    groups = f"in {rows}x{cols} blocks" if cols > 0 else f"per {scheme.name}"
    codes = scheme.name if scheme.element.packed else f"{scheme.element.name} {groups}"
    if result.experts and (only or result.experts != result.scheme):
        codes += " for the experts alone" if only else f", {result.experts} for the experts"
    return f"{codes}, recipe {result.recipe}, {result.scale_dtype} scales, as {result.format}"


def _error(error: AddedError | None) -> dict[str, str]:
    if not error:
        return {}
    facts = {"error": error.describe()}
    if error.worst:
        facts["worst"] = f"{percent(error.worst[0].relative_error)} in {error.worst[0].name}"
    return facts


def _rounding(found: CalibratedRounding | None) -> dict[str, str]:
    if not found:
        return {}
    return {"rounding": found.describe()} | {part.text: part.describe() for part in found.held_back}


def _adapter(adapter: MergedAdapter | None) -> dict[str, str]:
    facts = {"lora": adapter.describe(), "update": adapter.describe_update()} if adapter else {}
    return {name: text for name, text in facts.items() if text}


def _written(verb: str, result: fp8convert.ConvertResult | fp8convert.DequantizeResult) -> None:
    if result.written:
        print_line(verb, _GOOD, f"{result.source} to {result.destination}")
    else:
        print_line("Unchanged:", _GOOD, f"{result.destination} already holds this output")


def _more(count: int) -> None:
    if count > 0:
        print(f"  and {count:,} more; --json lists them all")


def _caveats(warnings: Sequence[str], unchecked: Sequence[str]) -> None:
    for text in warnings[:_MOST_SHOWN]:
        print_line("warning:", _MIDDLING, text)
    _more(len(warnings) - _MOST_SHOWN)
    for text in unchecked:
        print_line("not checked:", _MIDDLING, f"{text}.")


def convert(result: fp8convert.ConvertResult) -> None:
    if result.plan:
        text = f"{result.destination} can take the output, and nothing was written"
        print_line("Dry run:", _GOOD, text)
        plan(result.plan)
        return
    if not result.complete:
        written = "written; the last rank to finish commits"
        state = written if result.written else "unchanged; rank 0 compares all of it"
        text = f"this rank's share of {result.destination} is {state}"
        print_line("Not complete yet:", _MIDDLING, text)
        return
    _written("Requantized" if result.requantized else "Converted", result)
    _facts(
        tensors=f"{result.tensors_quantized:,} quantized, {result.tensors_kept:,} kept",
        format=f"{result.precision}: {_encoding(result)}",
        size=_sizes(result.source_bytes, result.output_bytes),
        **_error(result.error),
        **_rounding(result.calibration),
        **_adapter(result.lora),
        time=f"{result.seconds:.2f} s",
        device=f"{result.device} ({result.device_detail}), {counted(result.threads, 'thread')}",
    )
    if result.upload:
        upload(result.upload)


def dequantize(result: fp8convert.DequantizeResult) -> None:
    _written("Dequantized", result)
    _facts(
        tensors=f"{result.tensors_dequantized:,} back in bf16",
        size=_sizes(result.source_bytes, result.output_bytes),
        **_error(result.error),
        **_adapter(result.lora),
        time=f"{result.seconds:.2f} s",
    )


def plan(result: fp8convert.PlanResult, tp: int | None = None) -> None:
    rules = "" if result.family_known else ", by general rules"
    print_line("Plan for", _GOOD, f"{result.source} ({result.family or 'no model_type'}{rules})")
    shards = counted(result.shards, "shard")
    _facts(
        **_adapter(result.lora),
        tensors=f"{result.tensors_quantized:,} quantized, {result.tensors_kept:,} kept",
        format=f"{result.precision}: {_encoding(result)}",
        size=_sizes(result.source_bytes, result.output_bytes),
        disk=f"{format_size(result.output_bytes)} for {shards} and the side files",
    )
    by_reason = defaultdict[str, list[Row]](list)
    for group in result.groups:
        sizes = format_size(group.source_bytes), format_size(group.output_bytes)
        action = group.action
        if group.scheme and len(result.schemes) > 1:
            action += f" to {group.scheme}"
        title = f"{action}{' (a GUESS)' if group.guess else ''}: {group.reason}"
        by_reason[title].append((f"  {group.name}", f"{group.count:,}", *sizes))
    print()
    rows = (row for title, alike in by_reason.items() for row in (title, *alike))
    print_table(("tensors", "count", "before", "after"), rows)
    _account(result.account)
    _engines(result.engines, tp, said=(*result.notes, *result.warnings))
    if result.notes or result.warnings:
        print()
    for label, texts in ("note:", result.notes), ("warning:", result.warnings):
        for text in texts:
            print_line(label, _MIDDLING, text)


def _account(parts: Sequence[Part]) -> None:
    """Print a line for each fate. `--json` has every part, and why."""
    names = defaultdict[str, dict[str, None]](dict)
    for part in parts:
        names[part.fate][shown_name(part)] = None
    print("\nThe input")
    _aligned({fate: some(list(alike), 5) for fate, alike in names.items()}, 12)


def _engines(engines: Sequence[EngineVerdict], tp: int | None, said: Iterable[str]) -> None:
    """Print the verdicts, and once each reason that is not `said` elsewhere."""
    rows, reasons, elsewhere = [], defaultdict[str, list[str]](list), "\n".join(said)
    for engine in engines:
        sizes = ", ".join(map(str, engine.tensor_parallel))
        blocked = engine.blocked.get(str(tp))
        if tp == 1:
            sizes = ""
        elif tp in engine.tensor_parallel:
            sizes = "yes"
        elif tp:
            sizes = "no" if blocked else sizes and "untested"
        evidence = f"{engine.evidence} {engine.version or ''}".strip()
        rows.append((engine.engine, engine.verdict, evidence, sizes))
        for text in dict.fromkeys((engine.reason, blocked)):
            if text and text not in elsewhere:
                reasons[text].append(engine.engine)
    print()
    unsplit, split = ("at --tp 1", f"at --tp {tp}") if tp else ("loads", "tensor parallel")
    print_table(("engine", unsplit, "evidence", split), rows)
    for text, names in reasons.items():
        print_text(f"  {', '.join(names)}: {text}.", indent=4)


def diff(result: fp8convert.DiffResult) -> None:
    from fp8convert.compare.reports import COLUMNS, Outline, headline

    outline = Outline(result)
    print_line(f"{headline(result)}:", _GOOD if result.ok else _BAD, outline.lead.text)
    if outline.summary:
        print_text(outline.summary, indent=0)
    _facts(A=result.a, B=result.b, tensors=outline.counts, time=f"{result.seconds:.2f} s")
    if outline.structure:
        print("\nStructure")
        for fold in outline.structure[:_MOST_SHOWN]:
            print_text(f"  {fold.text}", indent=4)
        _more(sum(len(fold.members) for fold in outline.structure[_MOST_SHOWN:]))
    if result.warnings or result.unchecked:
        print()
        _caveats(result.warnings, result.unchecked)
    for explanation in outline.explanations:
        print()
        print_text(explanation.text, indent=0)
        if explanation.command:
            print_command(explanation.command)
    rows, left = outline.rows(_MOST_SHOWN)
    if rows:
        print()
        print_table(COLUMNS, ((row.name + row.others, *row.figures) for row in rows))
        _more(left)


def verify(result: fp8convert.VerifyResult, tp: int | None = None) -> None:
    from fp8convert.compare.repeats import folded

    kinds = defaultdict[tuple[str, str], list["Finding"]](list)
    for finding in result.findings:
        kinds[finding.severity, finding.check].append(finding)
    errors = sum(len(alike) for (severity, _), alike in kinds.items() if severity == "error")
    _outcome(result.ok, _verified(result, errors))
    said = []
    for (severity, _), alike in kinds.items():
        folds = list(folded(alike, lambda found: found.check))
        for fold in folds[:_MOST_SHOWN]:
            print_line(f"{severity}:", _BAD if severity == "error" else _MIDDLING, fold.text)
            said.append(fold.text)
        _more(sum(len(fold.members) for fold in folds[_MOST_SHOWN:]))
        _facts(effect=alike[0].effect, fix=alike[0].fix)
    _caveats((), result.unchecked)
    if result.ok and not result.source:
        print("The model was not compared with its bf16 source; --source does that.")
    if asked := result.load:
        outcome = "took every tensor that it needs" if asked.ok else "does not load it"
        print()
        print_text(f"{asked.engine} {asked.version} {outcome}, judging by names and shapes.", 0)
    if result.engines:
        _engines(result.engines, tp, said)


def _verified(result: fp8convert.VerifyResult, errors: int) -> str:
    warnings, headers_only = len(result.findings) - errors, result.load and not result.source
    if errors:
        outcome = f"has {counted(errors, 'error')}"
    elif not result.ok:
        outcome = f"fails only --strict, for {strict_causes(warnings, result.unchecked)}"
    elif headers_only:
        outcome = "has valid headers"
    else:
        outcome = "has no error" if warnings or result.unchecked else "is valid"
    against = f" against {result.source}" if result.source else ""
    checked = f"{counted(result.tensors_checked, 'tensor')} checked{against}"
    return f"{result.checkpoint} {outcome}; {'no value was read' if headers_only else checked}"


def eval(result: fp8convert.EvalResult) -> None:
    text = f"{result.checkpoint} against {result.source}"
    if result.outcome == "Measured":
        print_line("Measured:", _MIDDLING, text)
    else:
        _outcome(result.ok, text if result.ok else " ".join([f"{text}.", *result.causes()]))
    _aligned(result.describe(), 12)
    _caveats(result.warnings, result.unchecked)


def sensitivity(result: fp8convert.SensitivityResult) -> None:
    print_line("Ranked", _GOOD, f"{counted(len(result.groups), 'group')} of {result.source}")
    _facts(**result.describe())
    shown = [row for at, row in enumerate(result.group_rows()) if "keep" in row or at < _MOST_SHOWN]
    print()
    print_table(GROUP_COLUMNS, shown)
    if len(result.groups) > len(shown):
        print(f"and {len(result.groups) - len(shown):,} more; --json and --html have them all")
    print()
    print_table(CURVE_COLUMNS, (point.cells() for point in result.curve))


def upload(result: fp8convert.UploadResult) -> None:
    verb = "Would upload to" if result.dry_run else "Uploaded to" if result.commit else "Unchanged:"
    if "/discussions/" in result.url:
        verb = "Opened a pull request on"
    state = ("new, " if result.created else "") + ("private" if result.private else "public")
    print_line(verb, _GOOD, f"{result.repo} ({state})")
    sent = f"{len(result.uploaded)} new or changed ({format_size(result.uploaded_bytes)})"
    _facts(files=f"{sent}, {len(result.unchanged)} unchanged")
    if result.deleted:
        _facts(deleted=", ".join(result.deleted))
    _facts(url=result.url)


def recipes(result: fp8convert.RecipesResult) -> None:
    rows: list[Row] = []
    for recipe in result.recipes:
        ends = [f"a >= {recipe.floor:.3g}"] if recipe.floor else []
        ends += [f"a = 0: s = {recipe.zero_scale:g}"] if recipe.zero_scale else []
        formula = f"{recipe.formula}; {', '.join(ends)}" if ends else recipe.formula
        cells = recipe.name, recipe.scale_dtype, recipe.evidence, recipe.tool
        # A terminal has no room for a fifth column, and in a pipe a line is a recipe.
        rows += [(*cells, ""), f"    {formula}"] if width_of(sys.stdout) else [(*cells, formula)]
    print_table(("recipe", "stores", "evidence", "the bytes of", "formula"), rows)
    print()
    print_text(
        "w: a weight; a: its block's largest magnitude; s: the block's scale; A: the tensor's "
        "largest magnitude; g, G: its global scale, and the inverse; Q: the cast to e4m3; F: to "
        "e2m1; bf: to bf16."
    )
    print_text(
        "checked: against what the tool itself wrote; read: from its source only; unconfirmed: "
        "from others' reports; own: fp8convert's."
    )


def doctor(result: fp8convert.DoctorResult) -> None:
    rows = ((check.device, check.status, check.detail) for check in result.backends)
    print_table(("back end", "self-check", "detail"), rows)
    print()
    print_table(("package", "version"), result.versions.items())
