"""The commands on arrays that are never read whole."""

import numpy as np
import pandas as pd
import pytest

from segloader.cli import main
from tests.large import write_hdf5, zarr
from tests.workflow.trainings import OWN, train

LARGE = "--max-voxels", "9000"


@pytest.mark.filterwarnings("ignore:Large arrays get no surface")
def test_training_predicting_and_scoring(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(4):
        label = np.zeros((12, 30, 40), np.uint8)
        label[2:9, 4 + number : 22, 6:30] = 1
        image = (100 * label + rng.integers(0, 40, label.shape)).astype(np.uint8)
        for name, array in (("raw", image), ("cells", label)):
            write_hdf5(tmp_path / "data" / f"{number}.h5", array, (4, 8, 8), name)
    files = "--images", "{id}.h5/raw", "--label", "{id}.h5/cells"
    small = "--shape", "4", "8", "8", "--steps", "4", "--model", "own.py:tiny"
    assert train(*files, *small, *LARGE) == 0
    assert "none, as there are large arrays" in capsys.readouterr().out
    report = (tmp_path / "model_training" / "report.html").read_text("utf-8")
    assert "prediction, " in report and "cannot be shown" not in report

    trained = pd.read_csv("model_training/scores.csv", dtype={"id": str}).iloc[0]
    file = f"data/{trained['id']}.h5"
    for shard in ("1/2", "0/2"):
        assert main(["predict", "model", f"{file}/raw", "out", "--shard", shard, *LARGE]) == 0
    assert "The last shard to end completes it" in capsys.readouterr().out
    (path,) = (tmp_path / "out").glob("*.ome.zarr")
    theirs = zarr.open_array(f"model_training/predictions/{trained['id']}.ome.zarr/0")
    np.testing.assert_array_equal(zarr.open_array(path / "0"), theirs)
    assert main(["score", f"{file}/cells", str(path), "-o", "scores.csv", *LARGE]) == 0
    assert pd.read_csv("scores.csv")["dice_1"].item() == pytest.approx(trained["dice_1"])
