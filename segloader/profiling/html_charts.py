"""Charts for `html_page`, as inline SVG. They need no matplotlib."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from segloader.profiling.report.html import tag

WIDTH = 900
_GRID, _FAINT = "#e6eaef", "#5d6877"
_LABELS = 130  # the room for the names of bars
_ROW = 26


class Bar(NamedTuple):
    """`text` appears when the pointer rests on it."""

    start: float
    length: float
    colour: str
    text: str


class Line(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    style: str = "solid"  # or "dashed", or "dots" for the points alone


def bar_chart(rows: Mapping[str, Sequence[Bar]], unit: str) -> Element:
    """A named row of bars for each entry: stacked parts, or the spans of a timeline."""
    ends = (bar.start + bar.length for bars in rows.values() for bar in bars)
    ticks, bottom = _ticks(max(ends, default=1)), _ROW * len(rows) + 4
    x = _scale(0, ticks[-1], _LABELS, WIDTH - 24)
    parts = [_line(x(tick), 0, x(tick), bottom) for tick in ticks]
    parts += [_text(f"{tick:,g}", x(tick), bottom + 14, "middle") for tick in ticks]
    parts.append(_text(unit, (_LABELS + WIDTH) / 2, bottom + 32, "middle"))
    for row, (name, bars) in enumerate(rows.items()):
        top = _ROW * row + 4
        parts.append(_text(name, _LABELS - 8, top + 14, "end"))
        for start, length, colour, text in bars:
            box = {"x": x(start), "y": top, "width": x(length) - x(0), "height": _ROW - 6}
            parts.append(tag("rect", tag("title", text), fill=colour, **box))
    return tag("svg", *parts, viewBox=f"0 0 {WIDTH} {bottom + 38}", role="img")


def line_chart(
    lines: Sequence[Line],
    x_title: str,
    y_title: str,
    x_ticks: Sequence[float] | None = None,
    height: int = 250,
    *,
    x_end: float | None = None,
    y_end: float | None = None,
) -> Element:
    """Both axes take in 0, and reach as far as the points do, unless their ends are given.

    Points that are not finite are left out.
    """
    points = [
        [(a, b) for a, b in zip(line.x, line.y, strict=True) if math.isfinite(a + b)]
        for line in lines
    ]
    x_ticks = x_ticks or _ticks(x_end or max((a for each in points for a, _ in each), default=1))
    heights = [1.05 * b for each in points for _, b in each] or [1]
    y_ticks = _ticks(y_end or max(0, *heights), min(0, *heights))
    left, right, bottom = 70, WIDTH - 24, height - 40
    x, y = _scale(0, x_ticks[-1], left, right), _scale(y_ticks[0], y_ticks[-1], bottom, 10)
    parts = [_line(left, y(tick), right, y(tick)) for tick in y_ticks]
    parts += [_text(f"{tick:,g}", left - 8, y(tick) + 4, "end") for tick in y_ticks]
    parts += [_text(f"{tick:,.9g}", x(tick), bottom + 16, "middle") for tick in x_ticks]
    parts.append(_text(x_title, (left + right) / 2, height - 6, "middle"))
    parts.append(tag("g", _text(y_title, -bottom / 2, 14, "middle"), transform="rotate(-90)"))
    for line, each in zip(lines, points, strict=True):
        if line.style == "dots":
            parts += [tag("circle", cx=x(a), cy=y(b), r=5, fill=line.colour) for a, b in each]
            continue
        path = " ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in each)
        pen = {"stroke_width": 2, "stroke_dasharray": "6 5" if line.style == "dashed" else "none"}
        parts.append(tag("polyline", points=path, fill="none", stroke=line.colour, **pen))
    return tag("svg", *parts, viewBox=f"0 0 {WIDTH} {height}", role="img")


def _ticks(top: float, bottom: float = 0) -> list[float]:
    """Round numbers from `bottom` to `top`, or just beyond."""
    bottom, top = (bottom, top) if 0 < top - bottom < math.inf else (0, 1)
    span = top - bottom
    power = 10.0 ** math.floor(math.log10(span / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= span)
    return [step * n for n in range(math.floor(bottom / step), math.ceil(top / step) + 1)]


def _scale(low: float, high: float, first: float, last: float) -> Callable[[float], float]:
    return lambda value: float(first + (value - low) / (high - low) * (last - first))


def _line(x1: float, y1: float, x2: float, y2: float) -> Element:
    return tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=_GRID)


def _text(text: str, x: float, y: float, anchor: str) -> Element:
    return tag("text", text, x=x, y=y, text_anchor=anchor, fill=_FAINT)
