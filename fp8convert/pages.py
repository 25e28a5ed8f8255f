"""The parts of a self-contained HTML page, without scripts."""

import math
from collections.abc import Iterable
from html import escape

from fp8convert.messages import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff; margin: 2rem auto;
  max-width: 78rem; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin-top: 2rem }
code, pre, tbody th { font: 13px ui-monospace, monospace }
pre { background: #f3f5f7; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere }
.wide { overflow-x: auto } table { border-collapse: collapse }
th, td { text-align: left; white-space: nowrap }
.rows thead th { white-space: normal; vertical-align: bottom }
.rows th, .rows td { padding: .2rem .9rem .2rem 0; border-bottom: 1px solid #e3e6ea }
.map td, .key i { width: 16px; min-width: 16px; height: 16px; padding: 0; border: 1px solid #fff }
.map tbody th { padding-right: .7rem } .map thead th { font-size: 10px; text-align: center }
.key { margin-right: 1rem; white-space: nowrap }
.key i { display: inline-block; vertical-align: -3px }
"""


def text(words: str) -> str:
    return escape(printable(words))


def page(title: str, style: str, parts: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}{style}</style>\n" + "\n".join(parts) + "\n</html>\n"
    )


def table(kind: str, columns: Iterable[str], rows: Iterable[tuple[str, str]]) -> str:
    """Render a table. Each row is a name and its cells as HTML."""
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "".join(f"<tr><th>{text(name)}</th>{row}</tr>\n" for name, row in rows)
    whole = f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="wide">{whole}</div>'


def cells(texts: Iterable[str]) -> str:
    return "".join(f"<td>{text(cell)}</td>" for cell in texts)


def colour(share: float | None, decades: int = 3) -> str:
    """Map a share to a log scale from pale yellow, `decades` below 1, to dark red at 1."""
    if share == 0:
        return "#dfe3e8"
    heat = 1.0 if share is None else min(max(1 + math.log10(share) / decades, 0), 1)
    return f"hsl({60 - 60 * heat:.0f} 90% {88 - 53 * heat:.0f}%)"


def key(background: str, label: str) -> str:
    return f'<span class="key"><i style="background:{background}"></i> {label}</span>'
