"""The headline chart: for each input, each tool's time as a multiple of ours."""

from collections.abc import Mapping
from html import escape
from pathlib import Path

Bars = Mapping[str, Mapping[str, float]]  # seconds, by input and then by tool; ours is the first
_LEFT, _WIDTH, _ROW = 190, 400, 22


def write_chart(path: Path, bars: Bars) -> None:
    parts, y = [], 4
    for title, times in bars.items():
        y += _ROW
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        ours = next(iter(times.values()))
        for place, (tool, seconds) in enumerate(times.items()):
            y += _ROW
            width = _WIDTH * seconds / max(times.values())
            colour = "#9aa4af" if place else "#1a7f37"
            label = f"{seconds:.2f} s, {seconds / ours:.1f}x" if place else f"{seconds:.2f} s"
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(tool)}</text>',
                f'<rect x="{_LEFT}" y="{y - 13}" width="{width:.0f}" height="16" fill="{colour}"/>',
                f'<text x="{_LEFT + width + 6:.0f}" y="{y}">{label}</text>',
            ]
        y += 8
    size = f'width="{_LEFT + _WIDTH + 120}" height="{y + 6}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]))
