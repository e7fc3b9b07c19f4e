import math

import numpy as np
import pytest
import SimpleITK as sitk

from segloader.inference.scores.metrics import MEASURES, lesion_scores, score_arrays, score_table

COUNTS = ("lesions_found", "lesions_missed", "lesions_false")


def row(text):
    return np.array([[list(map(int, text))]], np.uint8)


def parts_of(mask):
    image = sitk.ConnectedComponent(sitk.GetImageFromArray(mask.astype(np.uint8)), True)
    parts = sitk.GetArrayFromImage(image)
    return [set(np.flatnonzero(parts == n).tolist()) for n in range(1, parts.max() + 1)]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("0110001", "1101100", (1, 1, 1)),
        ("1111111", "1010101", (1, 3, 0)),  # one blot does not find them all
        ("1010101", "1111111", (1, 0, 3)),
        ("1011111", "1110111", (2, 0, 0)),
        ("1011111110", "1111111011", (1, 1, 1)),  # the best pair leaves the others none
        ("0000000", "1000001", (0, 2, 0)),
        ("1000001", "0000000", (0, 0, 2)),
    ],
)
def test_lesions_are_paired_one_to_one(ours, theirs, expected):
    scores = lesion_scores(row(ours) > 0, row(theirs) > 0)
    found, missed, false = expected
    assert tuple(scores[count] for count in COUNTS) == expected
    assert scores["lesion_f1"] == 2 * found / (2 * found + missed + false)


@pytest.mark.parametrize("seed", range(12))
def test_counts_equal_those_from_simpleitks_parts(seed):
    rng = np.random.default_rng(seed)
    shape, share = [((9, 12, 14), 0.07), ((1, 30, 30), 0.3), ((20, 20, 20), 0.001)][seed % 3]
    true = rng.random(shape) < share
    predicted = (true & (rng.random(shape) < 0.7)) | (rng.random(shape) < share / 2)
    ours, theirs = parts_of(predicted), parts_of(true)
    pairs = [
        (-len(a & b) / len(a | b), i, j)
        for i, a in enumerate(ours)
        for j, b in enumerate(theirs)
        if a & b
    ]
    paired = {}
    for _, i, j in sorted(pairs):
        if i not in paired and j not in paired.values():
            paired[i] = j
    scores, found = lesion_scores(predicted, true), len(paired)
    assert found
    assert [scores[count] for count in COUNTS] == [found, len(theirs) - found, len(ours) - found]


def test_regions_join_their_classes_and_ignored_voxels_hold_no_lesion():
    ours, theirs = row("1210010"), row("1210990")
    scores = score_arrays(ours, theirs, (1, 1, 1), [(1,), (1, 2)], ignored=theirs == 9)
    assert [scores[f"{count}_1"] for count in COUNTS] == [2, 0, 0]
    assert [scores[f"{count}_1+2"] for count in COUNTS] == [1, 0, 0]
    assert scores["precision_1"] == 1


def test_missed_spurious_and_absent_classes():
    scores = score_arrays(row("020"), row("100"), (1, 1, 1), [(1,), (2,), (3,)])
    found = [
        [scores[f"{m}_{c}"] for c in "123"] for m in ("precision", "recall", "assd", "lesion_f1")
    ]
    nan, inf = math.nan, math.inf
    np.testing.assert_equal(found, [[nan, 0, nan], [0, nan, nan], [inf, inf, nan], [0, 0, nan]])


def test_released_columns_come_first_and_no_other_is_named_like_them():
    columns = score_table({"a": score_arrays(row("1"), row("1"), (1, 1, 1), [(1,)])}).columns
    released = ["dice_1", "hd95_1", "nsd_1", "volume_1", "label_volume_1"]
    assert len(columns) == len(MEASURES) and list(columns[:5]) == released
    assert list(columns[columns.str.contains("dice|hd|nsd|vol|label")]) == released
    quick = score_arrays(row("1"), row("1"), (1, 1, 1), [(1,)], tolerance=None)
    assert set(quick) == {"dice_1", "volume_1", "label_volume_1", "precision_1", "recall_1"}
