"""Every chart, for the pages and for users.

They are made without pyplot, so they need no display and change none of matplotlib's settings.
"""

import io
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from segloader._core.palette import class_colour
from segloader._core.probe import STAGES
from segloader.loaders.base import Loader
from segloader.profiling.meters.stopwatch import Recording
from segloader.profiling.report.patches import Mosaic, mosaic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PAGE_WIDTH = 9.5  # inches, at which a chart's text is as large as a page's
_SERIES = (7, 1, 3, 5, 2, 6)  # of the palette, without yellow, which is faint on white
_STAGE_SERIES = dict(zip(STAGES, (0, 4, 2, 1, 3), strict=True))
_MOST_BARS = 16
_RGB = ("red", "green", "blue")


class Line(NamedTuple):
    """A series for `plot_lines`. `style` is a matplotlib format, such as "--" or "o"."""

    x: Sequence[float]
    y: Sequence[float]
    label: str
    series: int  # which colour it has, from 0
    style: str = "-"


def plot_lines(lines: Sequence[Line], width: float = PAGE_WIDTH, **settings: Any) -> "Figure":
    """Lines on axes that take in 0. The `settings` are those of matplotlib's `Axes.set`."""
    figure, axes = _figure(width, 3)
    drawn = [axes.plot(one.x, one.y, one.style, color=_colour(one.series))[0] for one in lines]
    axes.set_ylim(bottom=min(axes.dataLim.ymin * 1.05, 0), top=max(axes.dataLim.ymax * 1.1, 1e-9))
    axes.locator_params(axis="x", integer=True)
    axes.set(**settings)
    axes.grid(axis="y", color="0.92")
    if any(labels := [line.label for line in lines]):
        _legend(figure, drawn, labels, loc="outside right upper")
    return figure


def plot_timeline(run: Recording) -> "Figure":
    """A row for each thread, with its time coloured by stage, and a row for the batches."""
    origin, threads = run.laps["start"].min(), run.laps.groupby("thread", sort=False)
    figure, axes = _figure(PAGE_WIDTH, 1.3 + 0.3 * len(threads))
    keys = {}
    for row, (_, laps) in enumerate(threads):
        for stage, series in _STAGE_SERIES.items():
            spans = (laps.loc[laps["stage"] == stage, ["start", "seconds"]] - [origin, 0]) * 1e3
            bars = spans.to_numpy().tolist(), (row - 0.35, 0.7)
            keys[stage] = axes.broken_barh(*bars, facecolor=_colour(series), antialiased=False)
    arrivals = [1e3 * (came - origin) for _, came in run.waits]
    axes.plot(arrivals, [len(threads)] * len(arrivals), "k|", markersize=12)
    names = [*(f"thread {n + 1}" for n in range(len(threads))), "batches arrive"]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="milliseconds", xlim=(0, None), ylim=(len(names) - 0.5, -0.5))
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=5, frameon=False)
    return figure


def plot_stages(table: pd.DataFrame) -> "Figure":
    """Draw a table from `time_loaders` as stacked bars of milliseconds per batch."""
    _check(table, STAGES, "time_loaders")
    figure, axes = _figure(PAGE_WIDTH, 1.3 + 0.36 * len(table))
    rows, ends = np.arange(len(table)), np.zeros(len(table))
    for stage, series in _STAGE_SERIES.items():
        widths = table[stage].to_numpy() * 1e3
        axes.barh(rows, widths, left=ends, height=0.7, color=_colour(series), label=stage)
        ends = ends + widths
    for row, end in enumerate(ends):
        text = f"{end:,.0f}" if end >= 100 else f"{end:.3g}"
        axes.annotate(text, (end, row), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(rows, [_title(key) for key in table.index], parse_math=False)
    axes.set(xlabel="milliseconds per batch", xlim=(0, 1.1 * ends.max()))
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(STAGES), frameon=False, handlelength=1)
    return figure


def plot_threads(table: pd.DataFrame) -> "Figure":
    """Draw a table from `time_threads`: patches per second against threads, for each loader."""
    _check(table, ["patches/s", "speedup"], "time_threads")
    counts, rates = table.index.get_level_values(-1), table["patches/s"].to_numpy()
    owners = np.array([_title(key[:-1]) if isinstance(key, tuple) else "" for key in table.index])
    lines = [
        Line(counts[owners == title], rates[owners == title], title, series, "-o")
        for series, title in enumerate(dict.fromkeys(owners))
    ]
    titles = {"xlabel": "read_threads", "ylabel": "patches per second"}
    return plot_lines(lines, 6.5, xticks=sorted(set(counts)), **titles)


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

    Examples:
        >>> train = sl.TrainLoader("train.csv", sl.PatchSpec((8, 32, 32), num_classes=3))
        >>> sl.preview(train, count=4).savefig("preview.png")
    """
    found = mosaic(loader, count, start, channel, axis)
    layout = [["patches", "intensities"], *[["patches", "classes"]] * bool(found.shares)]
    figure, panels = _figure(9, 4.4, layout, width_ratios=[2.2, 1])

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
        _legend(axes, axes.patches, labels, fontsize=8, handlelength=1)

    if found.shares:
        _class_bars(panels["classes"], found, "region" if loader.spec.regions else "class")
    return figure


def _class_bars(axes: Any, found: Mosaic, noun: str) -> None:
    shares, numbers = found.shares, sorted(found.shares)
    colours = [np.divide(found.colours[n], 255) for n in numbers]
    bars = axes.bar(numbers, [shares[n] for n in numbers], color=colours)
    least = min(share for share in shares.values() if share)
    axes.set(xlabel=noun, ylabel="share of voxels", yscale="log", ylim=(least / 4, 3))
    if len(numbers) <= _MOST_BARS:
        names = [found.names[n] for n in numbers]
        names = [name if len(name) <= 20 else f"{name[:19]}…" for name in names]
        slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(numbers, names, parse_math=False, size=8, **slant)
    if len(numbers) <= _MOST_BARS // 2:
        axes.bar_label(bars, [f"{100 * shares[n]:.3g}%" for n in numbers], fontsize=8)


def _figure(width: float, height: float, layout: Any = "a", **grid: Any) -> tuple["Figure", Any]:
    """A figure and its axes, which are open at the top and right; one, or a mosaic by name."""
    from matplotlib.figure import Figure

    figure: Any = Figure(figsize=(width, height), layout="constrained")
    figure._repr_png_ = partial(_png, figure)  # notebooks show figures only once pyplot is in use
    panels = figure.subplot_mosaic(layout, **grid)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels.get("a", panels)


def _colour(series: int) -> np.ndarray:
    return np.divide(class_colour(_SERIES[series] if series < len(_SERIES) else series + 2), 255)


def _legend(owner: Any, handles: Any, labels: Sequence[str], **style: Any) -> None:
    """A legend whose labels stay text, dollar signs and all."""
    for text in owner.legend(handles, labels, frameon=False, **style).get_texts():
        text.set_parse_math(False)


def _png(figure: "Figure") -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def _title(key: Any) -> str:
    return " ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _check(table: Any, columns: Any, maker: str) -> None:
    if not isinstance(table, pd.DataFrame) or table.empty or not set(columns) <= set(table):
        raise ValueError(f"expected a table from {maker}, with the columns {', '.join(columns)}")
