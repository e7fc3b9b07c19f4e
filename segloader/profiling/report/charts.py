"""Figures, made without pyplot: they need no display and change none of matplotlib's settings."""

import io
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from segloader._core.probe import STAGES
from segloader.loaders.base import Loader
from segloader.profiling.report.patches import Mosaic, mosaic
from segloader.profiling.support import extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STAGE_COLOURS = ["#0072b2", "#56b4e9", "#009e73", "#e69f00", "#cc79a7"]
_MOST_BARS = 16
_RGB = ("red", "green", "blue")
_UNNAMED = ("ignored", "background")


def plot_stages(table: pd.DataFrame) -> "Figure":
    """Draw a table from `time_loaders` as stacked bars of milliseconds per batch."""
    _check(table, STAGES, "time_loaders")
    figure = _figure(7.5, 1.3 + 0.36 * len(table))
    axes, rows, ends = figure.subplots(), np.arange(len(table)), np.zeros(len(table))
    for stage, colour in zip(STAGES, STAGE_COLOURS, strict=True):
        widths = table[stage].to_numpy() * 1e3
        axes.barh(rows, widths, left=ends, height=0.7, color=colour, label=stage)
        ends = ends + widths
    for row, end in enumerate(ends):
        text = f"{end:,.0f}" if end >= 100 else f"{end:.3g}"
        axes.annotate(text, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, [_title(key) for key in table.index], parse_math=False)
    axes.set(xlabel="milliseconds per batch", xlim=(0, 1.1 * ends.max()))
    axes.invert_yaxis()
    _open(axes)
    figure.legend(loc="outside upper center", ncols=len(STAGES), frameon=False, handlelength=1)
    return figure


def plot_threads(table: pd.DataFrame) -> "Figure":
    """Draw a table from `time_threads`: patches per second against threads, for each loader."""
    _check(table, ["patches/s", "speedup"], "time_threads")
    figure = _figure(6.5, 3.5)
    axes, lines, titles = figure.subplots(), [], []
    counts = table.index.get_level_values(-1)
    owners = np.array([_title(key[:-1]) if isinstance(key, tuple) else "" for key in table.index])
    for title in dict.fromkeys(owners):
        own = owners == title
        lines += axes.plot(counts[own], table["patches/s"].to_numpy()[own], marker="o")
        titles.append(title)
    axes.set(xlabel="read_threads", ylabel="patches per second", xticks=sorted(set(counts)))
    axes.set_ylim(0, 1.1 * table["patches/s"].max())
    _open(axes)
    figure.legend(lines, titles, loc="outside right upper", frameon=False)
    return figure


def preview(
    loader: Loader, *, count: int = 12, start: int = 0, channel: int = 0, axis: str = "z"
) -> "Figure":
    """Draw what a loader delivers: patches with their labels, and histograms of both.

    A 3D patch shows its slice with the most classes. All patches share one grey scale, and the
    histograms cover whole patches. A notebook shows the figure; elsewhere call its `savefig`.

    Args:
        loader: Any of the three. A test loader's windows have no labels.
        count: How many patches to show, if the loader has them.
        start: The number of the first.
        channel: The channel to show. Colour pictures are shown in colour unless it is 1 or 2.
        axis: "z", "y" or "x": the axis that 3D patches are cut across.
    """
    figure = _figure(9, 4.4)
    found = mosaic(loader, count, start, channel, axis)
    layout: Any = [["patches", "intensities"], *[["patches", "classes"]] * bool(found.shares)]
    panels = figure.subplot_mosaic(layout, width_ratios=[2.2, 1])

    axes = panels["patches"]
    axes.imshow(found.pixels, interpolation="antialiased")
    axes.set_axis_off()
    names = loader.spec.channel_names or (_RGB if found.in_colour else None)
    if names and not found.in_colour:
        axes.set_title(names[channel], fontsize=9, parse_math=False)
    backing = {"facecolor": "black", "alpha": 0.55, "pad": 1, "linewidth": 0}
    style: Any = {"color": "white", "size": 7, "va": "top", "bbox": backing, "parse_math": False}
    for left, top, case in found.captions:
        text = case if len(case) <= 18 else f"…{case[-17:]}"
        axes.annotate(text, (left, top), (2, -2), textcoords="offset points", **style)

    axes = panels["intensities"]
    edges = np.histogram_bin_edges(found.intensities.astype(np.float64), 64)
    for number, values in enumerate(found.intensities.T):
        shares = np.histogram(values, edges)[0] / len(values)
        colour = ("black", "#888888")[number] if number < 2 else None
        axes.stairs(shares, edges, color=_RGB[number] if found.in_colour else colour, linewidth=1.2)
    axes.set(xlabel="intensity", ylabel="share of voxels", yscale="log")
    if 1 < (channels := found.intensities.shape[1]) <= 8:
        labels = names or [f"channel {number}" for number in range(channels)]
        key = axes.legend(axes.patches, labels, frameon=False, fontsize=8, handlelength=1)
        for label in key.get_texts():
            label.set_parse_math(False)
    _open(axes)

    if found.shares:
        _class_bars(panels["classes"], found, "region" if loader.spec.regions else "class")
    return figure


def _class_bars(axes: Any, found: Mosaic, noun: str) -> None:
    shares, numbers = found.shares, sorted(found.shares)
    colours = [found.colours[n] for n in numbers]
    bars = axes.bar(numbers, [shares[n] for n in numbers], color=colours)
    least = min(share for share in shares.values() if share)
    axes.set(xlabel=noun, ylabel="share of voxels", yscale="log", ylim=(least / 4, 3))
    if len(numbers) <= _MOST_BARS:
        names = [found.names[n] for n in numbers]
        if not any(name for name in names if name not in _UNNAMED and "class " not in name):
            names = [str(n) if n >= 0 else found.names[n] for n in numbers]
        names = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "size": 8}
        axes.set_xticks(
            numbers, names, parse_math=False, **slant if len("".join(names)) > 24 else {}
        )
    if len(numbers) <= _MOST_BARS // 2:
        axes.bar_label(bars, [f"{100 * shares[n]:.3g}%" for n in numbers], fontsize=8)
    _open(axes)


def _figure(width: float, height: float) -> "Figure":
    make = extra("matplotlib.figure", "drawing").Figure
    figure = make(figsize=(width, height), layout="constrained")
    figure._repr_png_ = partial(_png, figure)  # notebooks show figures only once pyplot is in use
    return figure


def _png(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _open(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)


def _title(key: Any) -> str:
    return " ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _check(table: Any, columns: Any, maker: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise ValueError(f"expected a table from {maker}, with the columns {', '.join(columns)}")
