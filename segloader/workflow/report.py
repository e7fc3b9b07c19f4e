"""report.html: how a training went, and how its model does on the validation cases."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from segloader import __version__
from segloader._core.files import StrPath, user_path
from segloader.cases.case import Case
from segloader.decoding.preprocess import Preprocess
from segloader.errors import DataError
from segloader.images.scan import Reader
from segloader.inference.scores.summary import dice_columns, overview, summary
from segloader.profiling.diagnosis.verdict import BOUND
from segloader.profiling.report import html
from segloader.profiling.report.charts import Line, plot_lines
from segloader.profiling.report.html import details, note, section, table, tag
from segloader.spec.patch_spec import PatchSpec
from segloader.workflow.overlays import SIDE, Shown, overlay, read_shown

_MOST_POINTS = 400  # in a curve
_FEW_POINTS = 25
_LISTED_CASES = 20


def write_report(
    path: StrPath,
    *,
    spec: PatchSpec,
    choices: Sequence[str],
    curves: pd.DataFrame,
    scores: pd.DataFrame,
    cases: Iterable[Case],
    predictions: StrPath,
    wait_fraction: float | None,
    reader: Reader | None = None,
    preprocess: Preprocess = None,
) -> None:
    """Write one HTML file, which needs no other.

    Args:
        path: The file.
        spec: The model's.
        choices: Sentences on what the training chose, and its warnings.
        curves: The columns `fold` (from 0), `step`, `seconds`, `loss` and `dice`, which is NaN
            where validation was not scored.
        scores: `predict`'s table for the held-out cases, with their `fold`.
        cases: The held-out cases. Three of them are read again.
        predictions: The folder of their predictions, in the default format.
        wait_fraction: The share of a step for which the device waited for data, if measured.
        reader, preprocess: As the loaders had them.
    """
    dice = scores[dice_columns(scores, spec)].mean(axis=1).sort_values(kind="stable")
    read = partial(
        read_shown, spec=spec, folder=user_path(predictions), reader=reader, preprocess=preprocess
    )
    html.write_page(
        user_path(path),
        "Training report",
        note(f"segloader {__version__}. This page shows patients' scans and ids."),
        _summary(scores, spec),
        _waiting(wait_fraction),
        _curves(curves, scores, spec),
        _overlays(dice, {case.id: case for case in cases}, spec, read),
        section(
            "What the training chose",
            tag("ul", *(tag("li", sentence) for sentence in choices)),
            details("The spec", tag("p", tag("code", repr(spec)))),
        ),
    )


def _summary(scores: pd.DataFrame, spec: PatchSpec) -> Element:
    if scores.empty:
        return section("Scores", tag("p", "No case was scored."))
    cells, notes = overview(scores, spec)
    values = {"mean Dice": _mean_dice(scores, spec), "cases scored": f"{len(scores):,}"}
    if "fold" in scores and (folds := scores["fold"].nunique()) > 1:
        values["folds"] = str(folds)
    everything = summary(scores, spec).reset_index()
    everything = everything[everything["cases"] > 0]
    formats = dict.fromkeys(["mean", "median", "low", "high"], "{:,.3f}".format)
    formats |= dict.fromkeys(["cases", "missed", "spurious"], "{:,.0f}".format)
    return section(
        "Scores",
        html.figures(values),
        table(cells.reset_index(names="class"), dict.fromkeys(cells, str)),
        note(" ".join(notes)),
        details("Every measure", table(everything, formats)),
    )


def _mean_dice(scores: pd.DataFrame, spec: PatchSpec) -> str:
    mean = scores[dice_columns(scores, spec)].mean().mean()
    return "–" if math.isnan(mean) else f"{mean:.3f}"


def _waiting(share: float | None) -> Element:
    if share is None or math.isnan(share):
        return section(None, tag("p", "Whether the device waited for data was not measured."))
    idle = f"{share:.0%}" if share >= 0.01 else "under 1%"
    if share <= BOUND:
        text = f"The data kept up: the device waited for it {idle} of the time."
        return section(None, tag("p", text, class_="lead"), tone="good")
    lead = tag("p", f"The device waited for data {idle} of the time.", class_="lead")
    advice = tag("p", tag("code", "segloader profile"), " on the same data shows what would help.")
    return section(None, lead, advice, tone="bad")


def _curves(curves: pd.DataFrame, scores: pd.DataFrame, spec: PatchSpec) -> Element | None:
    if curves.empty:
        return None
    losses, dices, rows = [], [], []
    folds = sorted(curves["fold"].unique())
    for place, fold in enumerate(folds):
        own = curves[curves["fold"] == fold].astype(float).sort_values("step")
        label = f"fold {fold:.0f}" if len(folds) > 1 else ""
        losses += _lines(own, "loss", label, place)
        dices += _lines(own, "dice", label, place)
        held = scores[scores["fold"] == fold] if "fold" in scores else scores
        dice = own["dice"].ffill().iloc[-1]
        figures = own["step"].max(), own["seconds"].max() / 60, dice, len(held)
        rows.append([f"{fold:.0f}", *figures, _mean_dice(held, spec)])
    formats = {"steps": "{:,.0f}".format, "minutes": "{:,.1f}".format}
    formats |= {"last validation Dice": "{:.3f}".format, "cases scored": "{:,}".format}
    listing = pd.DataFrame(rows, columns=["fold", *formats, "their mean Dice"])
    steps: Any = {"xlabel": "step", "xlim": (0, 1.02 * curves["step"].max() or 1)}
    falling = losses and plot_lines(losses, ylabel="training loss", **steps)
    rising = dices and plot_lines(dices, ylabel="validation Dice", ylim=(0, 1.02), **steps)
    charts = [html.chart(one, one.axes[0].get_ylabel()) for one in (falling, rising) if one]
    return section("Curves", *charts, table(listing, formats | {"their mean Dice": str}))


def _lines(curve: pd.DataFrame, column: str, label: str, series: int) -> list[Line]:
    """A long curve is averaged in pieces, and a short one has its points marked."""
    points = curve.loc[np.isfinite(curve[column]), ["step", column]]
    if len(points) > _MOST_POINTS:
        points = points.groupby(np.arange(len(points)) * _MOST_POINTS // len(points)).mean()
    style = "-o" if len(points) <= _FEW_POINTS else "-"
    return [Line(points["step"], points[column], label, series, style)] if len(points) else []


def _overlays(
    dice: pd.Series, cases: dict[str, Case], spec: PatchSpec, read: Callable[[Case], Shown]
) -> Element | None:
    """`dice` rises. It is NaN for a case that has nothing labelled and nothing predicted."""
    dice = dice.set_axis(dice.index.astype(str))
    ranked = dice.dropna() if dice.notna().any() else dice[:1]
    if ranked.empty:
        return None
    titles = {(len(ranked) - 1) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"}
    parts: list[Element | None] = []
    for place in sorted(titles):
        name, value = ranked.index[place], ranked.iloc[place]
        title = titles[place] if len(ranked) > 1 else "Case"
        score = "no Dice, as it has no foreground" if math.isnan(value) else f"Dice {value:.3f}"
        parts.append(tag("h3", f"{title}: {name}, {score}"))
        try:
            shown = read(cases[name])
        except DataError as error:  # the rest of the report is still worth having
            parts.append(tag("p", f"It cannot be shown: {error}"))
            continue
        sides = {"labelled": shown.label, "predicted": shown.prediction}
        if empty := " or ".join(side for side, classes in sides.items() if not classes.any()):
            parts.append(tag("p", f"Nothing is {empty} in this scan."))
        drawn = overlay(shown, spec)
        parts += [html.picture(drawn.pixels, drawn.captions, SIDE), html.legend(drawn.colours)]
    lowest = ranked[:_LISTED_CASES].rename("Dice").rename_axis("id").reset_index()
    listing = table(lowest, {"Dice": "{:.3f}".format})
    return section(
        "Cases",
        note(
            "A case's Dice is the mean of its classes'. Each slice is the one with the most "
            "foreground, where mistakes count twice. Axial and coronal slices have the "
            "patient's left on the right."
        ),
        *parts,
        details("The cases with the lowest Dice", listing),
    )
