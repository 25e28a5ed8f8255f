"""A diff as JUnit XML, as Markdown, and as an HTML page."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple, Protocol
from xml.etree import ElementTree

from fp8convert import pages
from fp8convert.compare.pairs import Difference
from fp8convert.compare.repeats import FEW, Fold, folded
from fp8convert.compare.results import DiffResult, verdict_of
from fp8convert.compare.tallies import LEVELS, TensorDiff
from fp8convert.messages import markdown_code as code
from fp8convert.messages import percent, printable, strict_causes
from fp8convert.model.names import layer_of, module_of, template_of

Case = tuple[str, str, bool, str]  # of JUnit: its group, its name, whether it failed, its text
COLUMNS = (
    "tensor",
    "verdict",
    "relative error",
    "codes that differ",
    "steps, mean and max",
    "scale ratio",
    "first mismatch",
)
_WORDS = {
    "bytes": "with the same bytes",
    "values": "with the same values",
    "calibrated": "calibrated",
    "close": "close",
    "different": "different",
}
_FAULTS = {  # of one tensor, and of many
    "values": ("has the same values in other bytes", "have the same values in other bytes"),
    "calibrated": ("differs by calibration", "differ by calibration"),
    "close": ("differs by rounding", "differ by rounding"),
    "different": ("differs by more than rounding", "differ by more than rounding"),
}
_NO_NEWS = ("A and B are different.", "A and B are close.")  # once the cause is said
_FIGURES = attrgetter(
    "verdict", "relative_error", "codes_differing", "mean_steps", "max_steps", "scale_ratio"
)

_MARKDOWN_ROWS = 25  # GitHub takes 1 MB for a summary

_HTML_ROWS = 200
_MOST_MODULES = 200
_STYLE = """
.passed { color: #116329 } .failed { color: #a40e26 }
.different { font-size: 11px; font-weight: bold; line-height: 1; text-align: center !important }
"""


def headline(result: DiffResult) -> str:
    strict = " with --strict" if result.strict and result.ok else ""
    return f"{'Passed' if result.ok else 'Failed'} at level {result.level}{strict}"


def cells(tensor: TensorDiff) -> tuple[str, ...]:
    error, share, ratio = tensor.relative_error, tensor.codes_differing, tensor.scale_ratio
    return (
        tensor.name,
        tensor.verdict,
        "not finite" if error is None else percent(error),
        "" if share is None else percent(share),
        f"{tensor.mean_steps:.2f}, {tensor.max_steps}" if share else "",
        "" if ratio is None else " to ".join(dict.fromkeys(f"{bound:.7g}" for bound in ratio)),
        "" if tensor.first_mismatch is None else str(list(tensor.first_mismatch)),
    )


class _WithCaveats(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...

    @property
    def unchecked(self) -> Sequence[str]: ...


def caveats(result: _WithCaveats) -> list[str]:
    """List what fails only with --strict."""
    warnings = (f"Warning: {text}" for text in result.warnings)
    return [*warnings, *(f"Not checked: {text}." for text in result.unchecked)]


class Row(NamedTuple):
    name: str
    more: int  # the number of other tensors with these figures
    figures: tuple[str, ...]

    @property
    def others(self) -> str:
        return f" and {self.more:,} more" if self.more else ""


class Outline:
    """What every report of a diff says, in the order of its importance, and each thing once."""

    def __init__(self, result: DiffResult) -> None:
        self._result = result
        self._verdicts = Counter(map(attrgetter("verdict"), result.tensors))
        self._unequal = self._verdicts.total() - self._verdicts["bytes"]
        self.structure = list(folded(result.structure, attrgetter("kind")))
        self._retyped = sum(found.kind == "dtype" for found in result.structure)
        self.lead, self.summary = Fold[Difference](result.summary), ""
        if cause := not result.ok and result.tensors_compared and self._cause():
            self.lead = cause
            self.structure = [fold for fold in self.structure if fold is not cause]
            self.summary = "" if result.summary in _NO_NEWS else result.summary
        said = {fold.text for fold in (self.lead, *self.structure)}
        self.explanations = [found for found in result.explanations if found.text not in said]

    @property
    def counts(self) -> str:
        """Count the verdicts, as in `200 with the same bytes, 10 close`."""
        counts = {words: self._verdicts[verdict] for verdict, words in _WORDS.items()}
        if len(self._result.explanations) == 1:  # one side is the other's source
            exact = (tensor for tensor in self._result.tensors if tensor.verdict == "bytes")
            made = sum(tensor.codes_differing is not None for tensor in exact)
            counts = {"match the recipe": made} | counts
            counts[_WORDS["bytes"]] -= made
        return ", ".join(f"{count:,} {words}" for words, count in counts.items() if count) or "none"

    def _cause(self) -> Fold[Difference]:
        """Return the worst thing that fails."""
        result = self._result

        def rank(item: Difference | TensorDiff) -> int:
            if isinstance(item, Difference) and item.kind == "recipe":  # it explains the tensors
                return len(LEVELS)
            return 0 if result.level == "structure" else LEVELS.index(verdict_of(item))

        failing = (fold for fold in self.structure if result.fails(fold.members[0]))
        worst = max(failing, key=lambda fold: rank(fold.members[0]), default=None)
        # Equal tensors come last, and only --max-error can fail one: against its source.
        suspects = self._unequal if result.max_error is None else None
        tensor = next(filter(result.fails, islice(result.tensors, suspects)), None)
        if worst and not (tensor and rank(tensor) > rank(worst.members[0])):
            return worst
        if tensor:
            return Fold(self._fault_of(tensor))
        causes = strict_causes(len(result.warnings), result.unchecked)
        return Fold(f"Only --strict fails it, for {causes}.")

    def _fault_of(self, tensor: TensorDiff) -> str:
        error, limit = tensor.relative_error, self._result.max_error
        if error is None:
            return f"{tensor.name} is not finite."
        if limit is not None and error > limit:
            return f"{tensor.name} differs by {percent(error)}."
        singular, plural = _FAULTS[tensor.verdict]
        if tensor.verdict == "different" and self._result.level == "calibrated":
            singular, plural = (
                "is beyond what calibration explains",
                "are beyond what calibration explains",
            )
        if (count := self._verdicts[tensor.verdict]) == 1:
            size = f" Its relative error is {percent(error)}." if error else ""
            return f"{tensor.name} {singular}.{size}"
        if error:
            return f"{count:,} tensors {plural}. The worst is {tensor.name}, by {percent(error)}."
        return f"{count:,} tensors {plural}. One is {tensor.name}."

    def rows(self, most: int, equal: bool = False) -> tuple[list[Row], int]:
        """Return the worst tensors' rows, and the number of tensors that those leave out.

        Many with the same figures share a row. Those with the same bytes count only with `equal`.
        """
        left = self._verdicts.total() if equal else self._unequal
        if not equal and left == self._verdicts["values"] == self._retyped:
            return [], 0  # the structure says all that there is to say of them
        rows: list[Row] = []
        for _, run in groupby(islice(self._result.tensors, left), _FIGURES):
            first = list(islice(run, FEW + 1))
            if len(first) > FEW:
                more = FEW + sum(1 for _ in run)
                name, *figures = cells(first[0])
                rows.append(Row(name, more, (*figures[:-1], "")))
            else:
                rows += (Row(name, 0, tuple(figures)) for name, *figures in map(cells, first))
            if len(rows) >= most:
                break
        return rows[:most], left - sum(1 + row.more for row in rows[:most])


def _sections(
    result: DiffResult, outline: Outline, most: int
) -> list[tuple[str, list[Fold[Difference]]]]:
    """Return the title and the first lines of each list that is not empty."""
    others = [Fold[Difference](text) for text in caveats(result)]
    lists = ("Structure", outline.structure), ("Warnings and not checked", others)
    return [(title + _shown(len(lines), most), lines[:most]) for title, lines in lists if lines]


def _shown(count: int, most: int) -> str:
    return f" ({most} of {count:,})" if count > most else ""


def render_junit(result: DiffResult) -> str:
    """Render a test case for each tensor, each structural difference, and the overall result."""
    summary = " ".join([result.summary, *(explanation.text for explanation in result.explanations)])
    cases = [("diff", f"level {result.level}", not result.ok, summary)]
    for found in result.structure:
        cases.append(("structure", found.tensor or found.kind, result.fails(found), found.text))
    cases += [("caveats", text, result.strict, text) for text in caveats(result)]
    for tensor in result.tensors:
        row = zip(COLUMNS, cells(tensor), strict=True)
        facts = (f"{column}: {cell}" for column, cell in row if cell)
        cases.append(("tensors", tensor.name, result.fails(tensor), "; ".join(facts)))
    return junit_xml("fp8convert diff", result.seconds, cases)


def junit_xml(title: str, seconds: float, cases: Sequence[Case]) -> str:
    totals = {"tests": str(len(cases)), "failures": str(sum(case[2] for case in cases))}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=title, time=str(seconds))
    for group, name, failed, text in cases:
        # XML cannot hold most control characters, even escaped.
        case = ElementTree.SubElement(suite, "testcase", classname=group, name=printable(name))
        if failed:
            ElementTree.SubElement(case, "failure", message=printable(text))
        elif group != "tensors":
            ElementTree.SubElement(case, "system-out").text = printable(text)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def render_html(result: DiffResult) -> str:
    """Render one self-contained page without scripts."""
    outline = Outline(result)
    parts = [
        f'<h1 class="{"passed" if result.ok else "failed"}">{headline(result)}</h1>',
        f"<p><b>{pages.text(outline.lead.text)}</b></p>{_members(outline.lead)}",
        f"<p>{pages.text(outline.summary)} Tensors: {outline.counts}.</p>",
        f"<p>A: <code>{pages.text(result.a)}</code><br>B: <code>{pages.text(result.b)}</code></p>",
    ]
    for explanation in outline.explanations:
        parts.append(f"<p>{pages.text(explanation.text)}</p>")
        parts += [f"<pre>{pages.text(explanation.command)}</pre>"] if explanation.command else []
    if result.tensors:
        parts.append("<h2>Relative error by layer and module</h2>")
        parts += [_legend(), _heat_map(result.tensors)]
    for title, folds in _sections(result, outline, _HTML_ROWS):
        items = "".join(f"<li>{pages.text(fold.text)}{_members(fold)}</li>" for fold in folds)
        parts.append(f"<h2>{title}</h2><ul>{items}</ul>")
    if result.tensors:
        rows, left = outline.rows(_HTML_ROWS, equal=True)
        parts.append("<h2>Tensors, the worst first</h2>")
        body = ((row.name + row.others, pages.cells(row.figures)) for row in rows)
        parts.append(pages.table("rows", COLUMNS, body))
        if left:
            parts.append(f"<p>{_left_out(left)}</p>")
    return pages.page("fp8convert diff", _STYLE, parts)


def _left_out(count: int) -> str:
    return f"And {count:,} more; --json lists them all."


def _members(fold: Fold[Difference]) -> str:
    """List the tensors behind a folded line, closed until the reader asks."""
    if (count := len(fold.members)) < 2:
        return ""
    names = "\n".join(pages.text(found.tensor or "") for found in fold.members[:_HTML_ROWS])
    title = f"Their names{_shown(count, _HTML_ROWS)}"
    return f"<details><summary>{title}</summary><pre>{names}</pre></details>"


def _legend() -> str:
    keys = (pages.key(pages.colour(e), percent(e)) for e in (0, 0.001, 0.01, 0.03, 0.1, 1))
    note = "! marks a tensor that is not close. A cell shows its worst expert."
    return f"<p>{''.join(keys)} {note}</p>"


def _heat_map(tensors: Iterable[TensorDiff]) -> str:
    """Render modules by layers. `tensors` must be sorted with the worst first."""
    worst = defaultdict[str, dict[int | None, TensorDiff]](dict)
    for tensor in tensors:
        worst[module_of(template_of(tensor.name))].setdefault(layer_of(tensor.name), tensor)
    modules = sorted(list(worst)[:_MOST_MODULES])
    seen = {layer for module in modules for layer in worst[module]}
    layers = sorted(seen, key=lambda layer: (layer is None, layer))
    rows = ((m, "".join(_cell(worst[m].get(layer)) for layer in layers)) for m in modules)
    return pages.table("map", ["layer", *("-" if n is None else str(n) for n in layers)], rows)


def _cell(tensor: TensorDiff | None) -> str:
    if tensor is None:
        return "<td></td>"
    name, verdict, error, *_ = cells(tensor)
    mark = ' class="different">!' if verdict == "different" else ">"
    colour, title = pages.colour(tensor.relative_error), pages.text(f"{name}: {error}, {verdict}")
    return f'<td style="background:{colour}" title="{title}"{mark}</td>'


def render_markdown(result: DiffResult) -> str:
    """Render a CI job's summary. Text from a checkpoint is set as code, so it is not markup."""
    outline = Outline(result)
    lead = outline.lead.text
    parts = [
        f"## fp8convert diff: {headline(result)}",
        lead if lead == result.summary else code(lead),
        f"{outline.summary} Tensors: {outline.counts}.".lstrip(),
        f"A is {code(result.a)}, and B is {code(result.b)}.",
    ]
    for explanation in outline.explanations:
        is_prose = not (explanation.groups or "=" in explanation.text)  # a mix's names tensors
        parts.append(explanation.text if is_prose else code(explanation.text))
        if explanation.command:
            parts.append(code(explanation.command.replace("\n", r"\n"), block=True))
    for title, folds in _sections(result, outline, _MARKDOWN_ROWS):
        text = "\n".join(fold.text.replace("\n", r"\n") for fold in folds)
        parts += [f"### {title}", code(text, block=True)]
    worst, left = outline.rows(_MARKDOWN_ROWS)
    if worst:
        rows = [COLUMNS, ["---"] * len(COLUMNS)]
        rows += [(code(row.name) + row.others, *row.figures) for row in worst]
        parts += ["### The worst tensors", "\n".join(f"| {' | '.join(row)} |" for row in rows)]
        if left:
            parts.append(_left_out(left))
    return "\n\n".join(parts) + "\n\n"


RENDERERS = {"junit": render_junit, "markdown": render_markdown, "html": render_html}
