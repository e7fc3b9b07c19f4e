"""Scores name their true units, and mirroring never exchanges named sides."""

import numpy as np
import pandas as pd
import pytest

from segloader import Segmenter, TestLoader
from segloader.cli import main
from segloader.inference import score_folder, summary
from segloader.inference.predict.models import mirror_axes
from segloader.inference.scores.metrics import score_arrays
from segloader.inference.scores.summary import summary_text
from tests.inference.scans import measured, oracle, plain_spec, write_case

SQUARE = np.pad(np.ones((4, 4), np.uint8), 5)
SPEC = plain_spec(SQUARE.shape, 2)


def square(folder, ending):
    """The prediction lies two pixels beside the label."""
    return write_case(folder, ending[1:], SQUARE, image=np.roll(SQUARE, 2, 1), ending=ending)


@pytest.mark.parametrize("format", [None, "nifti"])
@pytest.mark.parametrize(
    ("ending", "distance", "area", "length"),
    [(".png", 2, 16, "pixels"), (".mha", 2 * 0.7, 16 * 0.7 * 1.3, "mm")],
)
def test_pictures_are_measured_in_what_they_state(
    tmp_path, capsys, format, ending, distance, area, length
):
    case, out = square(tmp_path, ending), tmp_path / "out"
    scores = TestLoader([case], SPEC).predict(lambda x: oracle(x, 2), out, format=format)
    assert scores.iloc[0][["hd95_1", "volume_1"]].tolist() == pytest.approx([distance, area])
    pd.testing.assert_frame_equal(score_folder([case], SPEC, out), measured(scores))
    assert summary(scores, 2).loc[("class 1", "hd95"), "unit"] == length
    assert ("mean mm²" if length == "mm" else "mean pixels") in summary_text(
        scores.filter(regex="^volume|^in_"), SPEC
    )
    for labels in (tmp_path / "labels", case.label):
        assert main(["score", str(labels), str(out)]) == 0
        assert f"Distances are in {length}." in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
def test_no_mean_mixes_pixels_with_millimetres(tmp_path):
    loader = TestLoader([square(tmp_path, ".png"), square(tmp_path, ".mha")], SPEC)
    scores = loader.predict(lambda x: oracle(x, 2), None)
    assert scores["in_pixels"].tolist() == [1, 0]
    figures = summary(scores, 2).loc["class 1"]
    assert figures.loc["hd95", ["mean", "cases"]].tolist() == pytest.approx([1.4, 1])
    assert figures.loc["dice", "cases"] == 2 and "other units" in summary_text(scores, SPEC)


@pytest.mark.parametrize(
    ("orientation", "across", "rest"),
    [("LPS", "x", "zy"), ("PRS", "y", "zx"), ("SAL", "z", "yx"), (None, "y", "")],
)
def test_named_sides_are_never_mirrored(tmp_path, orientation, across, rest):
    names = ("background", "kidney_left", "kidney_right")
    spec = plain_spec(class_names=names, orientation=orientation, channel_names=("ct",))
    assert mirror_axes(spec, True) == rest
    loader = TestLoader([write_case(tmp_path, "a", np.stack([SQUARE] * 3))], spec)
    with pytest.raises(ValueError, match="kidney_left on the wrong one"):
        loader.predict(oracle, None, mirror=across)
    with pytest.raises(ValueError, match=f"Leave out {across}"):
        Segmenter(oracle, spec, mirror=across)


def test_a_sheared_grid_has_its_true_volumes_and_distances():
    ours, theirs = np.zeros((2, 3, 3, 3), np.uint8)
    ours[0, 0, 0] = theirs[1, 1, 0] = 1
    tilted = [[0.8, 0, 0], [0.6, 1, 0], [0, 0, 1]]
    scores = score_arrays(ours, theirs, (5, 1, 2), [(1,)], direction=tilted)
    assert (scores["volume_1"], scores["hd95_1"]) == pytest.approx((0.008, np.hypot(4, 3 + 1)))


def test_a_lists_spacing_column_gives_pictures_their_millimetres(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = square(tmp_path, ".png")
    row = {"id": "a", "image": case.images[0], "label": case.label, "spacing": 0.5}
    pd.DataFrame([row]).to_csv("list.csv", index=False)
    pd.DataFrame([row]).drop(columns="image").to_csv("labels.csv", index=False)
    model = Segmenter(lambda x: oracle(x, 2), plain_spec(SQUARE.shape, 2, channel_names=("a",)))
    scores = model.predict("list.csv", "out")
    assert scores.loc["a", ["hd95_1", "volume_1"]].tolist() == [1, 4] and "in_pixels" not in scores
    for listed in ("list.csv", "labels.csv"):
        assert main(["score", listed, "out", "-o", "again.csv"]) == 0
        pd.testing.assert_frame_equal(pd.read_csv("again.csv", index_col="id"), measured(scores))
