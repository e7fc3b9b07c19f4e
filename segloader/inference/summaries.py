"""From a table of cases' scores to each class's mean, median and interval."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from segloader.inference.metrics import MEASURES
from segloader.spec.classes import classes_of
from segloader.spec.patch_spec import PatchSpec

_COLUMN = re.compile(rf"({'|'.join(MEASURES)})_([0-9]+(?:\+[0-9]+)*)")
_RESAMPLES = 2000
_AT_ONCE = 100  # resamples


class _Whole(pd.DataFrame):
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
        `spurious` those in which it is predicted and not labelled.
    """
    spec = spec if isinstance(spec, PatchSpec) else PatchSpec((1, 1, 1), spec)
    index, samples, counts = [], [], []
    for name, table in by_class(scores, spec):
        absences = _absences(table)
        for measure, values in table.items():
            index.append((name, measure))
            samples.append(np.sort(values[np.isfinite(values)].to_numpy()))
            counts.append(absences)
    low, high = _intervals(samples).T
    missed, spurious = (pd.array(each, "Int64") for each in zip(*counts, strict=True))
    columns = {
        "mean": [sample.mean() if len(sample) else np.nan for sample in samples],
        "median": [np.median(sample) if len(sample) else np.nan for sample in samples],
        "low": low,
        "high": high,
        "cases": [len(sample) for sample in samples],
        "missed": missed,
        "spurious": spurious,
    }
    return _Whole(columns, _index(index))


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
    name = classes_of(spec).name
    return [
        (
            " + ".join(map(name, numbers)),
            pd.DataFrame({m: found[numbers][m] for m in MEASURES if m in found[numbers]}),
        )
        for numbers in sorted(found, key=lambda each: (0, *each) if len(each) == 1 else (1,))
    ]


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


def _intervals(samples: Sequence[np.ndarray]) -> np.ndarray:
    """The percentile bootstrap of each sample's mean. Samples of one size share their draws."""
    bounds = np.full((len(samples), 2), np.nan)
    sizes = np.array([len(sample) for sample in samples])
    for size in np.unique(sizes[sizes > 1]):
        rows = np.flatnonzero(sizes == size).tolist()
        values = np.stack([samples[row] for row in rows], axis=1)
        rng, means = np.random.default_rng(0), []
        for _ in range(_RESAMPLES // _AT_ONCE):
            drawn = rng.integers(size, size=(_AT_ONCE, size)) + size * np.arange(_AT_ONCE)[:, None]
            times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
            means.append(times @ values / size)
        bounds[rows] = np.percentile(np.concatenate(means), (2.5, 97.5), axis=0).T
    return bounds


def _index(pairs: Sequence[tuple[str, object]]) -> pd.MultiIndex:
    """With its levels in the rows' order, so that `unstack` keeps that, and not the alphabet's."""
    names, measures = (pd.factorize(pd.Index(each)) for each in zip(*pairs, strict=True))
    return pd.MultiIndex(
        [names[1], measures[1]], [names[0], measures[0]], names=["class", "measure"]
    )
