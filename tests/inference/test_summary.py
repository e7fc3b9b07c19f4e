import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from segloader import PatchSpec
from segloader.inference import summary
from segloader.inference.scores.metrics import score_arrays, score_table
from segloader.inference.scores.summary import summary_text

SPEC = PatchSpec((8, 8), 4, class_names=("air", "liver", "cyst", "stent"), regions=[(1, 2), (2,)])
STRUCTURES = [(1,), (2,), (3,), (1, 2)]


def scores_of(*pairs, tolerance=1.0):
    """Each pair is a prediction and a label, as a row of digits; 9 is the ignore label."""
    rows = {}
    for number, pair in enumerate(pairs):
        ours, theirs = (text and np.array([[list(map(int, text))]], np.uint8) for text in pair)
        ignored = None if theirs is None else theirs == 9
        rows[f"case {number}"] = score_arrays(
            ours, theirs, (10, 10, 10), STRUCTURES, tolerance=tolerance, ignored=ignored
        )
    return score_table(rows)


PAIRS = [
    ("1100220", "1100022"),
    ("1100000", "1100022"),  # a cyst is missed
    ("1100002", "1100229"),  # and again, as the predicted one lies where nobody looked
    ("1100020", "1100000"),  # one is made up
    ("1100002", "1100009"),
    ("1100222", None),
]


@pytest.mark.parametrize("tolerance", [1.0, None])
def test_missed_and_spurious_classes_are_counted_apart(tolerance):
    table = summary(scores_of(*PAIRS, tolerance=tolerance), SPEC)
    assert list(table.index.unique("class")) == ["liver", "cyst", "stent", "liver + cyst"]
    dice = table.loc["cyst", "dice"]
    assert dice[["mean", "median", "cases", "missed", "spurious"]].tolist() == [0.125, 0, 4, 2, 1]
    assert table.loc[("cyst", "volume"), "cases"] == 6
    assert table.loc[("stent", "dice"), "cases"] == 0
    assert not np.isinf(table.astype(float)).any(axis=None)
    assert "..." not in str(table) and len(str(table).splitlines()) == len(table) + 2
    if tolerance:
        assert table.loc[("cyst", "hd95"), ["mean", "cases"]].tolist() == [9.5, 1]


def test_a_released_table_from_a_csv_gives_the_same_figures():
    scores = scores_of(*PAIRS)
    released = scores.filter(regex="dice|hd95|nsd|volume").assign(fold=0, site="a")
    table = summary(pd.read_csv(io.StringIO(released.to_csv())), SPEC)
    assert len(table) == 4 * 5
    pd.testing.assert_frame_equal(table, summary(scores, SPEC).loc[table.index])
    assert "lesions" not in summary_text(released, SPEC)


def test_the_interval_is_near_the_normal_one_and_follows_from_the_values_alone():
    values = np.random.default_rng(1).beta(8, 1, 40)
    row = summary(pd.DataFrame({"dice_1": values}), 2).loc["class 1", "dice"]
    expected = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    bounds = row[["low", "high"]].tolist()
    assert bounds == pytest.approx(list(expected), abs=0.005)
    again = summary(pd.DataFrame({"dice_1": values[::-1], "dice_2": values / 2}), 3)
    assert again.loc[("class 1", "dice"), ["low", "high"]].tolist() == pytest.approx(bounds)


@pytest.mark.parametrize(
    ("scores", "error", "message"),
    [
        ("scores.csv", TypeError, "read_csv"),
        (pd.DataFrame({"loss": [1]}), ValueError, "no column such as dice_1"),
        (pd.DataFrame({"dice_1+4": [1]}), ValueError, "num_classes is 4"),
        (pd.DataFrame({"dice_1": ["0,5"]}), ValueError, "dice_1 must hold numbers"),
    ],
)
def test_other_tables_are_refused(scores, error, message):
    with pytest.raises(error, match=message):
        summary(scores, SPEC)


def test_the_text_has_a_line_for_each_class_that_was_scored():
    text = summary_text(scores_of(*PAIRS), SPEC)
    header, _, cyst, *_ = (line.split() for line in text.replace("95% ", "").splitlines())
    cells = dict(zip(header, cyst, strict=True))
    wanted = {"class": "cyst", "Dice": "0.125", "HD95": "9.50", "lesions": "1/3", "missed": "2"}
    assert wanted.items() <= cells.items()
    assert "No case has a score for stent." in text


def test_the_text_gives_volumes_where_there_are_no_labels():
    text = summary_text(scores_of(("1100", None), ("1111", None)), SPEC)
    assert text.splitlines()[1].split() == ["liver", "2", "3.000", "3.000"]
    assert "Nothing is predicted as cyst and stent." in text
    assert "only background" in summary_text(scores_of(("00", "00")), SPEC)


def test_the_text_of_117_classes_fits_a_terminal():
    names = ["background", *(f"a_long_name_of_some_vessel_in_the_body_{n}" for n in range(117))]
    one = scores_of(*PAIRS).filter(regex="_2$")
    scores = pd.concat(
        [one.rename(columns=lambda c, n=n: f"{c[:-1]}{n}") for n in range(1, 118)], axis=1
    )
    lines = summary_text(scores, PatchSpec((8, 8), 118, class_names=names)).splitlines()
    assert max(map(len, lines)) <= 100
    assert len({line.split()[0] for line in lines if line.startswith("a_long")}) == 117
    assert len(lines) < 135
