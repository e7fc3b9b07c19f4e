"""The pieces of a report that is one HTML file, with no script and nothing to fetch.

Pieces are ElementTree's elements, so a string is always text, whatever it holds.
"""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

import numpy as np
import pandas as pd
from PIL import Image

from segloader._core.files import drafted
from segloader._core.palette import Colour

Child = Element | str | None
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light; --ink: #1c2430; --faint: #5d6877; --line: #dde2e8; }
body { margin: 0; background: #f5f6f8; color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 960px; margin: 0 auto; padding: 20px 16px 40px; }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 0 0 8px; }
h3 { font-size: 15px; margin: 16px 0 6px; overflow-wrap: anywhere; }
p, li { margin: 6px 0; overflow-wrap: anywhere; }
ul { margin: 0; padding-left: 20px; }
li { white-space: pre-line; }
section { background: white; border: 1px solid var(--line); border-radius: 8px; margin-top: 14px;
  padding: 16px 20px; }
section.good { border-left: 5px solid #009e73; }
section.bad { border-left: 5px solid #d55e00; }
.lead { font-size: 18px; font-weight: 600; }
.note { color: var(--faint); font-size: 13px; }
.figures { display: flex; flex-wrap: wrap; gap: 8px 40px; margin: 10px 0; }
.figures b { display: block; font-size: 24px; line-height: 1.2; }
.wide { overflow-x: auto; margin-top: 8px; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { padding: 3px 10px 3px 0; border-bottom: 1px solid var(--line); text-align: left; }
th { color: var(--faint); font-weight: 500; white-space: nowrap; }
td { overflow-wrap: anywhere; min-width: 4em; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; font-size: 13px; margin: 6px 0; }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 5px; }
svg, img { display: block; width: 100%; height: auto; font-size: 12px; }
pre { background: #f0f2f5; padding: 8px 12px; border-radius: 5px; overflow-x: auto; }
summary { cursor: pointer; margin-top: 8px; }
"""


def tag(name: str, /, *children: Child, **attributes: Any) -> Element:
    """An element. `class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    element = Element(name)
    for key, value in attributes.items():
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        element.set(key.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def section(title: str | None, *children: Child, tone: str = "") -> Element:
    """`tone` is "good", "bad" or neither."""
    return tag("section", tag("h2", title) if title else None, *children, class_=tone)


def note(text: str) -> Element:
    return tag("p", text, class_="note")


def details(summary: str, *children: Child) -> Element:
    """What is shown only after a click on the summary."""
    return tag("details", tag("summary", summary), *children)


def figures(values: Mapping[str, str]) -> Element:
    """A row of large figures, each above its name."""
    parts = (tag("div", tag("b", value), note(name)) for name, value in values.items())
    return tag("div", *parts, class_="figures")


def legend(colours: Iterable[tuple[str, Colour]]) -> Element:
    """Names, each beside a square of its colour."""
    keys = (tag("span", tag("i", style=f"background:rgb{rgb}"), name) for name, rgb in colours)
    return tag("div", *keys, class_="legend")


def table(
    frame: pd.DataFrame, formats: Mapping[str, Callable[[Any], str]] | None = None
) -> Element:
    """A frame's columns, without its index. Those in `formats` are numbers, and may be NaN."""
    formats = formats or {}

    def cell(column: str, value: Any) -> Element:
        if column not in formats:
            return tag("td", str(value))
        return tag("td", "–" if pd.isna(value) else formats[column](value), class_="number")

    heads = (tag("th", str(name), class_="number" * (name in formats)) for name in frame)
    rows = (tag("tr", *map(cell, frame.columns, row)) for row in frame.itertuples(index=False))
    return tag("div", tag("table", tag("tr", *heads), *rows), class_="wide")


def picture(pixels: np.ndarray, captions: Sequence[tuple[int, int, str]], room: int) -> Element:
    """RGB pixels, with captions at their (left, top) that are cut to about `room` pixels."""
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    height, width = pixels.shape[:2]
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    size = width / 70
    most = max(int(room / (0.62 * size)), 4)
    style = f"font-size:{size:.3g}px;paint-order:stroke;stroke:black;stroke-width:{size / 5:.3g}"
    texts = []
    for left, top, text in captions:
        short = text if len(text) <= most else f"…{text[1 - most :]}"
        place = {"x": left + size / 3, "y": top + 1.1 * size}
        texts.append(tag("text", tag("title", text), short, fill="white", style=style, **place))
    image = tag("image", href=address, width=width, height=height)
    return tag("svg", image, *texts, viewBox=f"0 0 {width} {height}", role="img")


def chart(figure: Any, description: str) -> Element:
    """A matplotlib figure as an SVG image, in which a browser runs and fetches nothing."""
    figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    address = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return tag("img", src=address, alt=description)


def write_page(path: Path, title: str, *children: Child) -> None:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", _STYLE),
    )
    page = tag("html", head, tag("body", tag("main", tag("h1", title), *children)), lang="en")
    with drafted(path) as draft:
        text = "<!doctype html>\n" + tostring(page, "unicode", method="html")
        draft.write_text(text, "utf-8", "backslashreplace")
