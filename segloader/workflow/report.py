"""report.html: how a training went, and how its model does on the validation cases."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import pandas as pd

from segloader import __version__
from segloader.cache.store import Store
from segloader.decoding.alignment import part_of
from segloader.decoding.summary import Summary, Voxels
from segloader.errors import DataError
from segloader.images.geometry import oriented
from segloader.images.grid import Grid
from segloader.images.resampling import onto_grid
from segloader.images.scan import Scan
from segloader.inference.blocks import slices_of
from segloader.inference.predict.models import painting_order
from segloader.inference.prediction_files import find_prediction
from segloader.inference.scores.large import prediction_file, values_of
from segloader.inference.scores.metrics import dice_columns
from segloader.inference.scores.reading import Truth
from segloader.inference.scores.scoring import Scorer
from segloader.inference.scores.summary import overview, summary
from segloader.loaders.base import Loader, reader_of
from segloader.profiling.diagnosis.verdict import BOUND
from segloader.profiling.report import html, patches
from segloader.profiling.report.charts import Line, plot_lines
from segloader.profiling.report.html import details, note, section, table, tag
from segloader.spec.classes import classes_of, looked_up
from segloader.spec.normalisers import CT, Normaliser, Window
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import anchors, channel_normalisers

_SIDE = 360  # pixels along a slice's longer side
_MOST_POINTS = 400  # in a curve
_FEW_POINTS = 25
_LISTED_CASES = 20
_MOST_CHANNELS = 6
_PART, _FLAT_PART = (128, 360, 360), (1, 2048, 2048)  # voxels that are shown of a large array


def write_report(
    path: Path,
    loader: Loader,
    choices: Sequence[str],
    curves: pd.DataFrame,
    scores: pd.DataFrame,
    predictions: Path,
) -> None:
    """Write one HTML file, which needs no other.

    Args:
        loader: Holds the scored cases.
        choices: Sentences on what the training chose.
        curves: A `FoldState`'s rows, of all folds, with their `fold`.
        scores: `predict`'s table for the held-out cases, with their `fold`.
        predictions: The folder of their predictions.
    """
    spec = loader.spec
    html.write_page(
        path,
        "Training report",
        note(f"segloader {__version__}. This page shows patients' scans and ids."),
        _summary(scores, spec),
        _waiting(curves),
        _curves(curves, scores, spec),
        _cases(scores[dice_columns(scores, spec)].mean(axis=1), loader, predictions),
        section("What the training chose", tag("ul", *(tag("li", one) for one in choices))),
    )


def _summary(scores: pd.DataFrame, spec: PatchSpec) -> Element:
    cells, notes = overview(scores, spec)
    values = {"mean Dice": _mean_dice(scores, spec), "cases scored": f"{len(scores):,}"}
    if (folds := scores["fold"].nunique()) > 1:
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


def _waiting(curves: pd.DataFrame) -> Element:
    if not (known := curves["wait"].notna()).any():
        return section(None, tag("p", "Whether the device waited for data was not measured."))
    steps = curves.groupby("fold")["step"].diff().fillna(curves["step"])
    share = np.average(curves["wait"][known], weights=steps[known])
    idle = f"{share:.0%}" if share >= 0.01 else "under 1%"
    if share <= BOUND:
        text = f"The data kept up: the device waited for it {idle} of the time."
        return section(None, tag("p", text, class_="lead"), tone="good")
    lead = tag("p", f"The device waited for data {idle} of the time.", class_="lead")
    advice = tag("p", tag("code", "segloader profile"), " on the same data shows what would help.")
    return section(None, lead, advice, tone="bad")


def _curves(curves: pd.DataFrame, scores: pd.DataFrame, spec: PatchSpec) -> Element:
    losses, dices, rows = [], [], []
    folds = sorted(curves["fold"].unique())
    for place, fold in enumerate(folds):
        own = curves[curves["fold"] == fold].astype(float).sort_values("step")
        label = f"fold {fold:.0f}" if len(folds) > 1 else ""
        losses += _lines(own, "loss", label, place)
        dices += _lines(own, "dice", label, place)
        held = scores[scores["fold"] == fold]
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


def _cases(dice: pd.Series, loader: Loader, predictions: Path) -> Element:
    """`dice` is NaN for a case that has nothing labelled and nothing predicted."""
    ranked = dice.dropna().sort_values(kind="stable") if dice.notna().any() else dice[:1]
    titles = {(len(ranked) - 1) // 2: "Median", len(ranked) - 1: "Best", 0: "Worst"}
    parts, ids = [], [case.id for case in loader.cases]
    for place in sorted(titles):
        name, value = ranked.index[place], ranked.iloc[place]
        title = titles[place] if len(ranked) > 1 else "Case"
        score = "no Dice, as it has no foreground" if math.isnan(value) else f"Dice {value:.3f}"
        parts.append(tag("h3", f"{title}: {name}, {score}"))
        try:
            parts += _overlay(loader, ids.index(name), predictions)
        except DataError as error:  # the rest of the report is still worth having
            parts.append(tag("p", f"It cannot be shown: {error}"))
    lowest = ranked[:_LISTED_CASES].rename("Dice").rename_axis("id").reset_index()
    return section(
        "Cases",
        note(
            "A case's Dice is the mean of its classes'. Each slice is the one with the most "
            "foreground, where mistakes count twice. Axial and coronal slices have the "
            "patient's left on the right. Of a large array, only a part is shown."
        ),
        *parts,
        details("The cases with the lowest Dice", table(lowest, {"Dice": "{:.3f}".format})),
    )


def _overlay(loader: Loader, number: int, predictions: Path) -> list[Element]:
    """The label above the prediction in three planes, or in 2D beside it; then bare channels."""
    spec, store = loader.spec, reader_of(loader).store
    image, marks = _volumes(spec, store, number, predictions)
    label, prediction, grid = *marks.voxels, marks.grid
    interest = ((label > 0) | (prediction > 0)).astype(np.uint8) + (label != prediction)
    interest[label == patches.IGNORED] = 0
    counts = [interest.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
    places = [each.argmax() if each.any() else len(each) // 2 for each in counts]
    (names, colours), seen = patches.legend_of(spec), set()
    in_colour, normalisers = patches.is_colour(loader), channel_normalisers(spec, store)

    def cut(voxels: np.ndarray, axis: int) -> np.ndarray:
        """A slice of (z, y, x, ...) with the head up, or else the front."""
        up = -1 if grid.direction[0][0 if axis else 1] > 0.7 else 1
        return np.moveaxis(voxels, axis, 0)[places[axis], ::up]

    picture = np.moveaxis(image, 0, -1) / max(255, image.max()) if in_colour else None
    colours = patches.showing_on(picture, colours)

    def drawn(channel: int, axis: int, classes: np.ndarray | None) -> np.ndarray:
        shown = image if in_colour else image[channel : channel + 1]
        pixels = cut(np.moveaxis(shown, 0, -1), axis).astype(np.float32)
        own = np.zeros(pixels.shape[:2], int) if classes is None else cut(classes, axis)
        seen.update(np.unique(own).tolist())
        spacing = grid.spacing[:axis] + grid.spacing[axis + 1 :]
        brightest = max(255, pixels.max())
        low, high = (0, brightest) if in_colour else _window(pixels, normalisers[channel])
        return patches.tile(pixels, own, spacing, low, high, np.array([*colours.values()]), _SIDE)

    facts, is_flat = store.summaries[number], grid.shape[0] == 1
    planes = ("axial", "coronal", "sagittal") if facts.has_orientation else ("yx", "zx", "zy")
    present = [n for n in range(1 if in_colour else len(image)) if n not in facts.absent]
    sides = {"label": label, "prediction": prediction}
    tiles = [
        (side if is_flat else f"{side}, {planes[axis]}", drawn(present[0], axis, classes))
        for side, classes in sides.items()
        for axis in range(1 if is_flat else 3)
    ]
    for n in present[:_MOST_CHANNELS] if is_flat or present[1:] else ():
        name = spec.channel_names[n] if spec.channel_names else f"channel {n}"
        tiles.append((name if present[1:] else "scan", drawn(n, 0, None)))
    pixels, captions = patches.arranged([one for _, one in tiles], [name for name, _ in tiles], 3)
    return [
        *(tag("p", f"The {side} is empty.") for side, one in sides.items() if not one.any()),
        html.picture(pixels, captions, _SIDE),
        html.legend((names[n], colours[n]) for n in names if n and n in seen),
    ]


def _volumes(spec: PatchSpec, store: Store, number: int, folder: Path) -> tuple[np.ndarray, Scan]:
    """In LPS order: the image as the model got it, and label and prediction as in `legend_of`."""
    truth, facts, voxels = Truth.of(store, number), store.summaries[number], store.open(number)
    drawn_as = np.array([*range(spec.num_classes), patches.IGNORED], np.int16)
    if spec.regions:
        drawn_as[:-1] = 0
        for channel, _ in painting_order(spec.regions):
            drawn_as[list(spec.regions[channel])] = channel + 1
    scorer, path, grid = Scorer(spec, None), find_prediction(truth.case, folder), facts.grid
    box: Any = (slice(None),) * 3
    moved: np.ndarray | None
    if facts.in_place:
        box, grid = _round_foreground(facts, voxels)
        values = values_of(prediction_file(path, truth.case, store.options), box)
        moved = scorer.predicted(Scan(values[None], grid), path).voxels
    else:
        found = scorer.read(path, truth, store.options)
        moved = onto_grid(Scan(found.voxels, anchors(store)[number]), grid, label=True)
    assert moved is not None and voxels.label is not None
    label = looked_up(voxels.label[box], classes_of(spec).table(facts))
    marks = np.stack([looked_up(classes, drawn_as) for classes in (label, moved[0])])
    image = oriented(Scan(voxels.image[:, *box], grid), "LPS")
    return image.voxels, oriented(Scan(marks, grid), "LPS")


def _round_foreground(facts: Summary, voxels: Voxels) -> tuple[tuple[slice, ...], Grid]:
    """The part that is shown of an array that is read in place, and its grid."""
    shape = facts.grid.shape
    places = voxels.locations[max(voxels.locations)]
    size = np.minimum(shape, _PART if shape[0] > 1 else _FLAT_PART)
    middle = np.unravel_index(int(places[len(places) // 2]), shape)
    start = np.clip(middle - size // 2, 0, shape - size)
    return slices_of(np.array([start, start + size])), part_of(facts.grid, start, size)


def _window(values: np.ndarray, normaliser: Normaliser | None) -> tuple[float, float]:
    """Black and white. A CT has the model's, as its whole range leaves soft tissue a flat grey."""
    if isinstance(normaliser, CT | Window):
        return normaliser.low or 0, normaliser.high or 0
    inside = values[values > values.min()]  # an empty background would make all else too bright
    return np.percentile(values, 0.5), np.percentile(inside if inside.size else values, 99.5)
