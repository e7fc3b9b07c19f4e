"""From a table of cases' scores to each class's mean, median and interval, and their text."""

import re
import textwrap
from collections import defaultdict

import numpy as np
import pandas as pd
from scipy import stats

from segloader._core.checks import some
from segloader.inference.scores.metrics import MEASURES, Units, dice_columns
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec

_COLUMN = re.compile(rf"({'|'.join(MEASURES)})_([0-9]+(?:\+[0-9]+)*)")
_FIGURES = ("mean", "median", "low", "high", "cases", "missed", "spurious")
_WIDTH, _LONGEST_NAME = 100, 30
_SPARED = ("ASSD", "median", "F1", "NSD", "precision", "recall")  # in turn, if lines are too long
_LEGEND = {
    "lesions": "found/labelled, in all cases. false: predicted, and matching none.",
    "missed": "cases in which the class is labelled, and none of it predicted.",
    "spurious": "cases in which the class is predicted, and none of it labelled.",
}


class Whole(pd.DataFrame):
    """Prints every row and column, where pandas would hide the intervals and most classes.

    What is made from it is a plain DataFrame again.
    """

    def __repr__(self) -> str:
        return self.to_string(float_format="{:.3f}".format)


def summary(scores: pd.DataFrame, spec: PatchSpec | int) -> pd.DataFrame:
    """Each class's and region's mean, median and 95% interval, for every measure in `scores`.

    A class that is missed altogether, or predicted where the label has none, has no surface
    distance. Such cases are counted, and left out of `hd95` and `assd`. Their Dice of 0 counts.

    Args:
        scores: A table from `TestLoader.predict` or `score_folder`, or several joined. Columns
            that hold no score are passed over.
        spec: Gives the classes' names; or just the number of classes, with the background.

    Returns:
        A row for each `class` and `measure`. `mean` and `median` are those of the `cases` that
        have a finite value. `low` and `high` bound the mean, by a seeded bootstrap over those
        cases. `missed` counts the cases in which the class is labelled and not predicted, and
        `spurious` those in which it is predicted and not labelled. If the cases are not
        in mm and ml, `unit` says what they are in.

    Example:
        >>> scores = sl.inference.score_folder("test.csv", 3, "labels", tolerance=None)
        >>> float(sl.inference.summary(scores, 3).loc[("class 1", "dice"), "mean"])
        1.0
    """
    spec = spec if isinstance(spec, PatchSpec) else PatchSpec((1, 1, 1), spec)
    rows, tables, units = [], by_class(scores, spec), units_of(scores)
    for name, table in tables:
        counts = _absences(table)
        for measure, values in table.items():
            finite = values[np.isfinite(values)].sort_values()
            figures = finite.mean(), finite.median(), *_interval(finite), len(finite), *counts
            rows.append((name, measure, *figures, _unit(str(measure), units) * (measure != "nsd")))
    whole = pd.DataFrame(rows, columns=["class", "measure", *_FIGURES, "unit"])
    # With the levels in the rows' order, `unstack` keeps that order, and not the alphabet's.
    codes, levels = zip(*(pd.factorize(whole[key]) for key in ("class", "measure")), strict=True)
    whole.index = pd.MultiIndex(levels, codes, names=["class", "measure"])
    whole = whole.astype({"missed": "Int64", "spurious": "Int64"})
    return Whole(whole[[*_FIGURES, *["unit"] * any(units)]])


def by_class(scores: pd.DataFrame, spec: PatchSpec) -> list[tuple[str, pd.DataFrame]]:
    """Each class's name, then each region's, with its scores: a column for each measure."""
    if not isinstance(scores, pd.DataFrame):
        raise TypeError(
            f"scores must be a DataFrame, not a {type(scores).__name__}. Pass the table that "
            "predict or score_folder gave, or pandas.read_csv of its file."
        )
    found: dict[tuple[int, ...], dict[str, np.ndarray]] = defaultdict(dict)
    for column, values in scores.items():
        if match := _COLUMN.fullmatch(str(column)):
            numbers = tuple(map(int, match[2].split("+")))
            if max(numbers) >= spec.num_classes:
                raise ValueError(
                    f"scores has the column {column}, but num_classes is {spec.num_classes}. "
                    "Pass the spec that they were made with."
                )
            try:
                found[numbers][match[1]] = pd.to_numeric(values).to_numpy(float, na_value=np.nan)
            except ValueError as error:
                raise ValueError(f"the column {column} must hold numbers: {error}") from None
    if not found:
        raise ValueError(
            "scores has no column such as dice_1 or volume_1. Pass the table that predict or "
            "score_folder gave."
        )
    flags, units, tables = _flags(scores), units_of(scores), []
    for numbers in sorted(found, key=lambda each: (0, *each) if len(each) == 1 else (1,)):
        table = pd.DataFrame({m: found[numbers][m] for m in MEASURES if m in found[numbers]})
        for measure in map(str, table):  # no mean may mix two units
            is_alike = [_unit(measure, one) == _unit(measure, units) for one in flags]
            table[measure] = np.where(is_alike, table[measure], np.nan)
        tables.append((" + ".join(map(classes_of(spec).name, numbers)), table))
    return tables


def units_of(scores: pd.DataFrame) -> Units:
    """Those of the summary: the most physical that any case has."""
    return min(_flags(scores), default=Units())


def _flags(scores: pd.DataFrame) -> list[Units]:
    return [Units(*row) for row in (scores.reindex(columns=Units._fields) == 1).to_numpy().tolist()]


def _unit(measure: str, units: Units) -> str:
    if measure in ("hd95", "assd", "nsd"):  # the last by its tolerance
        return units.length
    return units.volume if measure.endswith("volume") else ""


def _absences(table: pd.DataFrame) -> tuple[int | None, int | None]:
    """In how many cases the class is only labelled, and in how many only predicted."""
    if "label_volume" not in table:
        return None, None
    known = table.reindex(columns=MEASURES)
    # `volume` alone cannot tell, as it takes in what is predicted under the ignore label.
    unpredicted = (
        (known["volume"] == 0)
        | np.isinf(known["hd95"])
        | (known["precision"].isna() & known["recall"].notna())
    )
    predicted = known["dice"].notna() if "dice" in table else known["volume"] > 0
    labelled = known["label_volume"]
    return int(((labelled > 0) & unpredicted).sum()), int(((labelled == 0) & predicted).sum())


def _interval(values: pd.Series) -> tuple[float, float]:
    """The 95% percentile bootstrap of the mean."""
    if len(values) < 2:
        return np.nan, np.nan
    options = {"n_resamples": 2000, "batch": 200, "random_state": np.random.default_rng(0)}
    return stats.bootstrap([values], np.mean, method="percentile", **options).confidence_interval


def summary_text(scores: pd.DataFrame, spec: PatchSpec) -> str:
    """A line for each class and region, and notes below, for a terminal 100 characters wide."""
    cells, notes = overview(scores, spec)
    cells = cells.rename(index=_shortened).rename_axis(index=None, columns="class")
    for title in _SPARED:
        if cells.to_string().find("\n") > _WIDTH:
            cells = cells.drop(columns=title, errors="ignore")
    table = "" if cells.empty else f"{cells.to_string()}\n\n"
    return table + "\n".join(textwrap.fill(note, _WIDTH) for note in notes)


def overview(scores: pd.DataFrame, spec: PatchSpec) -> tuple[pd.DataFrame, list[str]]:
    """The main figures of `summary` as text, in a row for each class, and notes on them."""
    figures, units = summary(scores, spec), units_of(scores)
    others = sum(one != units for one in _flags(scores))
    mixed = [f"Distances and volumes in other units are left out ({others:,} of the cases)."]
    mixed, tables = mixed * bool(others), by_class(scores, spec)
    rows = {
        name: _row(figures.loc[name], table)
        for name, table in tables
        if "dice" in table and table["dice"].notna().any()
    }
    if not rows:
        return _volumes(figures, units.volume, mixed)
    cells = pd.DataFrame.from_dict(rows, orient="index").fillna("-")
    unused = [count for count in ("missed", "spurious") if cells[count].isin(["0", "-"]).all()]
    cells = cells.drop(columns=unused)
    notes = ["Figures are means over the cases, and the interval is that of the mean Dice."]
    if "HD95" in cells:
        notes += [f"Distances are in {units.length}.", *mixed]
    notes += [f"{title}: {text}" for title, text in _LEGEND.items() if title in cells]
    if "HD95" in cells and len(unused) < 2:
        notes.append("Those cases count as 0 in Dice, and are left out of the distances.")
    if absent := [name for name, _ in tables if name not in rows]:
        notes.append(f"No case has a score for {some(absent, 8)}.")
    if len(means := scores[dice_columns(scores, spec)].astype(float).mean().dropna()) > 1:
        kind = "regions" if spec.regions else "classes"
        notes.insert(0, f"Mean Dice of the {len(means)} {kind}: {means.mean():.3f}.")
    return cells, notes


def _row(figures: pd.DataFrame, table: pd.DataFrame) -> dict[str, str]:
    dice, means = figures.loc["dice"], figures["mean"]
    row = {
        "cases": f"{dice['cases']:.0f}",
        "Dice": _number(dice["mean"]),
        "95% interval": "-" if pd.isna(dice["low"]) else f"{dice['low']:.3f}-{dice['high']:.3f}",
        "median": _number(dice["median"]),
    }
    for title in ("precision", "recall", "HD95", "ASSD", "NSD"):
        if title.lower() in means:
            row[title] = _number(means[title.lower()], 2 if title in ("HD95", "ASSD") else 3)
    if {"lesions_found", "lesions_missed", "lesions_false", "lesion_f1"} <= set(table):
        found, missed, false = (table[f"lesions_{n}"].sum() for n in ("found", "missed", "false"))
        row["lesions"], row["false"] = f"{found:.0f}/{found + missed:.0f}", f"{false:.0f}"
        row["F1"] = _number(means["lesion_f1"])
    return row | {count: _number(dice[count], 0) for count in ("missed", "spurious")}


def _volumes(figures: pd.DataFrame, unit: str, notes: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """What can be said of predictions that have no Dice."""
    volumes = figures[figures.index.get_level_values("measure") == "volume"].droplevel("measure")
    found = volumes[volumes["mean"] > 0]
    cells = found[["mean", "median"]].map(_number).add_suffix(f" {unit}")
    cells.insert(0, "cases", found["cases"].astype(str))
    has_labels = figures.filter(like="label_volume", axis=0)["cases"].any()
    why = "The labels hold only background" if has_labels else "No case has a label"
    notes = [f"{why}, so there are only predicted volumes.", *notes]
    if absent := [str(name) for name in volumes.index if name not in found.index]:
        notes.append(f"Nothing is predicted as {some(absent, 8)}.")
    return cells, notes


def _number(value: float, decimals: int = 3) -> str:
    return "-" if pd.isna(value) else f"{value:.{decimals}f}"


def _shortened(name: str) -> str:
    """Without its middle, as names often differ only in an ending such as `_left`."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    keep = _LONGEST_NAME // 2 - 1
    return name if len(name) <= _LONGEST_NAME else f"{name[:keep]}..{name[-keep:]}"
