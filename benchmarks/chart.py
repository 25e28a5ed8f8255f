"""The charts of the benchmarks page."""

from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

Bars = Mapping[str, Mapping[str, float]]  # seconds, by input and then by tool; ours is the first
_LEFT, _WIDTH, _ROW = 190, 400, 22


def write_chart(path: Path, bars: Bars) -> None:
    """For each input, each tool's time as a multiple of ours."""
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
    _write(path, parts, _LEFT + _WIDTH + 120, y + 6)


def write_curves(
    path: Path, curves: Mapping[str, Sequence[tuple[float, float]]], across: str, up: str
) -> None:
    """Pairs of curves share a dash, and the second of each is ours."""
    xs, ys = zip(*(point for points in curves.values() for point in points), strict=True)
    left, top, width, height = 70, 30, 380, 260

    def place(x: float, y: float) -> tuple[int, int]:
        share = (x - min(xs)) / (max(xs) - min(xs))
        return round(left + 15 + (width - 30) * share), round(top + height * (1 - y / max(ys)))

    parts = [
        f'<path d="M{left} {top - 10}V{top + height}h{width}" fill="none" stroke="#000"/>',
        f'<text x="12" y="{top - 14}">{escape(up)}</text>',
        f'<text x="{left + width + 10}" y="{top + height + 18}">{escape(across)}</text>',
    ]
    for step in range(5):
        x, y = min(xs) + (max(xs) - min(xs)) * step / 4, max(ys) * step / 4
        parts += [
            f'<text x="{place(x, 0)[0] - 10}" y="{top + height + 18}">{x:.0f}</text>',
            f'<text x="{left - 6}" y="{place(x, y)[1] + 4}" text-anchor="end">{y:.3f}</text>',
        ]
    for number, (name, points) in enumerate(curves.items()):
        colour, placed = "#1a7f37" if number % 2 else "#6e7781", [place(*p) for p in points]
        line = (
            f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{number // 2 * 5}"'
        )
        y = top + 20 * number
        parts += [
            f'<polyline points="{" ".join(f"{x},{y}" for x, y in placed)}" {line}/>',
            *(f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in placed),
            f'<path d="M{left + width + 10} {y}h24" {line}/>',
            f'<text x="{left + width + 40}" y="{y + 4}">{escape(name)}</text>',
        ]
    _write(path, parts, left + width + 230, top + height + 30)


def _write(path: Path, parts: Sequence[str], width: int, height: int) -> None:
    size = f'width="{width}" height="{height}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    path.write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"]))
