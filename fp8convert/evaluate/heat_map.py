"""A ranking as an HTML page: the result, a heat map, the curve of KL against size, the table."""

from collections import defaultdict
from collections.abc import Sequence

from fp8convert import pages
from fp8convert.evaluate.results import (
    CURVE_COLUMNS,
    GROUP_COLUMNS,
    CurvePoint,
    RankedGroup,
    SensitivityResult,
)
from fp8convert.messages import format_size, percent
from fp8convert.model.names import template_of

TITLE = "fp8convert sensitivity"
_STYLE = """
h1, .facts td, li { white-space: normal; overflow-wrap: anywhere }
.map td { width: 22px; min-width: 22px; height: 22px; text-align: center; line-height: 0 }
.kept { display: inline-block; width: 8px; height: 8px; border-radius: 50%; background: #1b1f24;
  border: 2px solid #fff }
svg { width: 100%; max-width: 640px; font-size: 12px } circle { fill: #57606a }
.grid { stroke: #e3e6ea } polyline { fill: none; stroke: #57606a; stroke-width: 2 }
.chosen { fill: #a40e26; font-weight: bold }
"""
_KEPT = '<b class="kept" role="img" aria-label="kept"></b>'
_ACTIONS = {"keep": "<td><b>keep</b></td>", "quantize": "<td>quantize</td>"}
_DECADES = 2
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 600, 24, 250  # the plot, in an image of 640 by 300
_TICKS = 4


def render_html(result: SensitivityResult) -> str:
    facts = result.describe()
    del facts["html"]
    parts = [
        f"<h1>{_headline(result)}</h1>",
        f"<p>Of <code>{pages.text(result.source)}</code>. Each KL divergence is an estimate on the "
        "text that made the choice; <code>fp8convert eval</code> measures it on another.</p>",
        pages.table(
            "rows facts", (), ((name, pages.cells([fact])) for name, fact in facts.items())
        ),
    ]
    if remarks := [*(f"Warning: {text}" for text in result.warnings), *result.notes]:
        parts.append(f"<ul>{''.join(f'<li>{pages.text(text)}</li>' for text in remarks)}</ul>")
    parts += "<h2>KL added by each group, by layer and kind</h2>", *_heat_map(result.groups)
    parts += "<h2>KL against size</h2>", _curve(result)
    points = ((share, pages.cells(rest)) for share, *rest in map(CurvePoint.cells, result.curve))
    parts.append(pages.table("rows", CURVE_COLUMNS, points))
    groups = (
        (name, pages.cells(figures) + _ACTIONS[action])
        for name, *figures, action in result.group_rows()
    )
    parts.append("<h2>Groups, the most KL for each weight first</h2>")
    parts.append(pages.table("rows", GROUP_COLUMNS, groups))
    return pages.page(TITLE, _STYLE, parts)


def _headline(result: SensitivityResult) -> str:
    if not result.keep:
        return f"No group is kept within {percent(result.budget)} of the weights"
    cut = 1 - result.kl_with_kept / result.kl
    return f"Keeping {percent(result.kept_share)} of the weights cuts KL by about {cut:.0%}"


def _heat_map(groups: Sequence[RankedGroup]) -> tuple[str, str]:
    """Render the key and the map. A row is a whole name, as two stacks may share a kind."""
    rows = defaultdict[str, dict[int | None, RankedGroup]](dict)
    for group in groups:
        row = template_of(group.name)
        rows[group.name if group.layer in rows[row] else row][group.layer] = group
    seen, most = {group.layer for group in groups}, max(group.kl for group in groups) or 1
    layers = sorted(seen, key=lambda layer: (layer is None, layer))
    keys = "".join(
        pages.key(pages.colour(share, _DECADES), f"{share * most:.1e}")
        for share in (0.01, 0.03, 0.1, 0.3, 1)
    )
    cells = ((row, "".join(_cell(rows[row].get(n), most) for n in layers)) for row in sorted(rows))
    return (
        f"<p>{keys} {_KEPT} is kept.<br>The choice goes by KL for each weight, so a small group "
        "may be kept before a darker one. An empty cell is not ranked.</p>",
        pages.table("map", ["layer", *("-" if n is None else str(n) for n in layers)], cells),
    )


def _cell(group: RankedGroup | None, most: float) -> str:
    if group is None:
        return "<td></td>"
    colour = pages.colour(group.kl / most, _DECADES)
    remark, mark = (", kept", _KEPT) if group.keep else ("", "")
    title = pages.text(f"{group.name}: {group.kl:.3g}{remark}")
    return f'<td style="background:{colour}" title="{title}">{mark}</td>'


def _curve(result: SensitivityResult) -> str:
    sizes = [point.output_bytes for point in result.curve]
    least, span, top = min(sizes), max(sizes) - min(sizes), result.kl or 1

    def place(point: CurvePoint) -> tuple[int, int]:
        x = _LEFT + (_RIGHT - _LEFT) * (point.output_bytes - least) / (span or 1)
        return round(x), round(_BOTTOM - (_BOTTOM - _TOP) * point.kl / top)

    parts = []
    for share in (tick / _TICKS for tick in range(_TICKS + 1)):
        x, y = place(CurvePoint(kept_share=0, output_bytes=least, kl=share * top))
        parts.append(f'<line class="grid" x1="{x}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
        parts.append(_label(x - 8, y + 4, f"{share * top:.3g}", "end"))
        if span or not share:
            x = round(_LEFT + (_RIGHT - _LEFT) * share)
            parts.append(_label(x, _BOTTOM + 20, format_size(least + share * span), "middle"))
    parts.append(_label(_LEFT - 8, _TOP - 13, "KL, nats", "end"))
    parts.append(_label((_LEFT + _RIGHT) // 2, _BOTTOM + 42, "size of the output", "middle"))
    places = sorted(map(place, result.curve))
    parts.append(f'<polyline points="{" ".join(f"{x},{y}" for x, y in places)}"/>')
    parts += (f'<circle cx="{x}" cy="{y}" r="3"/>' for x, y in places)
    x, y = place(min(result.curve, key=lambda point: abs(point.kept_share - result.kept_share)))
    parts.append(f'<circle class="chosen" cx="{x}" cy="{y}" r="6"/>')
    parts.append(f'<g class="chosen">{_label(x + 12, y - 10, "chosen", "middle")}</g>')
    image = '<svg viewBox="0 0 640 300" role="img" aria-label="The table below, as a curve">'
    return f"{image}{''.join(parts)}</svg>"


def _label(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'
