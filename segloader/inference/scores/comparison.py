"""Comparing two tables of scores of the same cases, pair by pair."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy import stats

from segloader.cases.reading import Cases, read_cases
from segloader.cases.splits import patients_of
from segloader.inference.scores.summary import Whole, by_class, units_of
from segloader.spec.patch_spec import PatchSpec

_FIGURES = ("mean", "other", "difference", "low", "high", "cases", "patients", "higher", "lower")
_SHOWN = {"dice": "Dice", "hd95": "HD95", "nsd": "NSD"}


def compare(
    scores: pd.DataFrame,
    other: pd.DataFrame,
    spec: PatchSpec | int,
    cases: "Cases | None" = None,
    *,
    patient: str | None = None,
) -> pd.DataFrame:
    """By how much `scores` exceed `other`, over the cases that have a finite value in both.

    A patient's cases are averaged first. Where only one side predicts a class that is not
    labelled, the other counts as 1 in `dice`, `nsd` and `lesion_f1`.

    Args:
        scores, other: Tables from `TestLoader.predict` or `score_folder`, with the index `id`.
        spec: As for `summary`.
        cases: Their list, which tells the patients as in `train`. Without it, each case is one.
        patient: The list's column of patients, if it has no usual name.

    Returns:
        A row for each `class` and `measure`, with each table's mean (`mean` and `other`), their
        `difference`, and its paired 95% t interval from `low` to `high`. Of the `patients`,
        `higher` and `lower` count those whose value in `scores` is so.

    Example:
        >>> scores = sl.inference.score_folder("test.csv", 3, "labels", tolerance=None)
        >>> table = sl.inference.compare(scores, scores, 3, "test.csv")
        >>> float(table.loc[("class 1", "dice"), "difference"])
        0.0
    """
    spec = spec if isinstance(spec, PatchSpec) else PatchSpec((1, 1, 1), spec)
    if patient and cases is None:
        raise ValueError("patient names a column of the list, so pass that as cases")
    patients = None if cases is None else patients_of(read_cases(cases), patient)[0]
    return paired(scores, other, spec, patients)


def paired(
    scores: pd.DataFrame, other: pd.DataFrame, spec: PatchSpec, patients: Mapping[str, str] | None
) -> pd.DataFrame:
    """`compare`, with each case's patient by its id."""
    ids = scores.index.intersection(other.index)
    if ids.empty or any(t.index.name != "id" or t.index.has_duplicates for t in (scores, other)):
        raise ValueError("both tables need the index `id`, with each case once and some in common")
    if patients and (unknown := [name for name in ids if str(name) not in patients]):
        raise ValueError(f"the list has no case {unknown[0]!r}. Pass the one that was scored.")
    scores, other, rows = scores.loc[ids], other.loc[ids], {}
    if units_of(scores) != units_of(other):
        raise ValueError("the tables are in different units. Score both with the same list.")
    whose, others = [patients[str(n)] if patients else n for n in ids], dict(by_class(other, spec))
    for name, table in by_class(scores, spec):
        for measure in table.columns.intersection(others.get(name, pd.DataFrame()).columns):
            pairs = pd.DataFrame({"a": table[measure], "b": others[name][measure]})
            if measure in ("dice", "nsd", "lesion_f1") and "label_volume" in table:
                is_absent = (table["label_volume"] == 0) & (others[name]["label_volume"] == 0)
                is_spurious = is_absent & pairs.notna().any(axis=1)
                pairs[is_spurious] = pairs[is_spurious].fillna(1.0)
            pairs = pairs.set_axis(whose)[np.isfinite(pairs).all(axis=1).to_numpy()]
            each = pairs.groupby(level=0).mean()
            change, count = each["a"] - each["b"], len(each)
            mean, half = change.mean(), stats.t.ppf(0.975, count - 1) * change.sem()
            counts = len(pairs), count, (change > 0).sum(), (change < 0).sum()
            rows[name, measure] = (*each.mean(), mean, mean - half, mean + half, *counts)
    index = pd.MultiIndex.from_tuples(rows, names=["class", "measure"])
    return Whole(rows.values(), index, _FIGURES)


def comparison_text(figures: pd.DataFrame) -> str:
    """The main rows of `compare`'s table."""
    shown = figures[figures.index.isin(_SHOWN, "measure") & (figures["cases"] > 0)]
    table = shown.rename(index=_SHOWN).to_string(float_format="{:.3f}".format, index_names=False)
    return (
        f"{table}\n\nlow, high: the 95% interval of the difference, paired by patient.\n"
        "higher, lower: the patients whose value is so, against the other."
    )
