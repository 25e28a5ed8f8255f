"""An evaluation as JUnit XML and as Markdown."""

from fp8convert.compare.reports import Case, caveats, junit_xml
from fp8convert.evaluate.eval_result import EvalResult
from fp8convert.messages import markdown_code as code

TITLE = "fp8convert eval"


def _junit(result: EvalResult) -> str:
    """Render a test case for the overall result, each threshold and each caveat."""
    figures = "; ".join(f"{name}: {text}" for name, text in result.describe().items())
    summary = " ".join([f"{result.outcome}.", *result.causes(), figures])
    cases: list[Case] = [("eval", result.kind, not result.ok, summary)]
    for threshold in result.thresholds:
        failure = threshold.failure
        cases.append(("thresholds", threshold.text, bool(failure), failure or figures))
    cases += [("caveats", text, result.strict, text) for text in caveats(result)]
    return junit_xml(TITLE, result.seconds, cases)


def _markdown(result: EvalResult) -> str:
    """Render a CI job's summary. Whatever may hold a user's words is set as code."""
    rows = result.describe() | {
        threshold.text: "not met" if threshold.failure else "met" for threshold in result.thresholds
    }
    table = (f"| {name} | {code(text)} |" for name, text in rows.items())
    parts = [
        f"## {TITLE}: {result.outcome}",
        f"{code(result.checkpoint)} against {code(result.source)}.",
        "\n".join(["| measure | value |", "| --- | --- |", *table]),
    ]
    lists = {"Failures": result.causes(), "Warnings and not checked": caveats(result)}
    for title, lines in lists.items():
        if lines:
            text = "\n".join(line.replace("\n", r"\n") for line in lines)
            parts += [f"### {title}", code(text, block=True)]
    return "\n\n".join(parts) + "\n\n"


RENDERERS = {"junit": _junit, "markdown": _markdown}
