"""A reported case's prediction does not depend on its own label."""

import json

import keras
import numpy as np
import pytest

from segloader import PatchSpec, normalize, train
from segloader.cases.reading import case_list
from tests.inference.scans import write_case

BLOB = np.zeros((16, 16), np.uint8)
BLOB[2:8, 2:8] = 1
SPECKLED = BLOB.copy()
SPECKLED[12:14, 12:14] = 1
IDS = [f"c{number}" for number in range(10)]


def threshold(spec, channels):
    """It finds the blob and the speck, and a few steps cannot change that."""
    start = keras.initializers.Constant
    layer = keras.layers.Dense(
        2, kernel_initializer=start([[-9.0, 9.0]]), bias_initializer=start([9.0, -9.0])
    )
    return keras.Sequential([keras.Input((*spec.shape, channels)), layer])


def run(folder, without_speck, **options):
    folder.mkdir()
    cases = [
        write_case(
            folder,
            name,
            BLOB if name in without_speck else SPECKLED,
            image=(100 + (100 + number) * SPECKLED).astype(np.uint8),
            ending=".png",
        )
        for number, name in enumerate(IDS)
    ]
    return train(cases, folder / "model", steps=2, model=threshold, cache=False, **options)


def removes_parts(result):
    settings = json.loads((result.folder.parent / "model/model.json").read_text())["settings"]
    return bool(settings["min_volume"] or settings["largest_component"])


@pytest.mark.parametrize("folds", [None, 2])
def test_post_processing_is_chosen_without_the_reported_cases(tmp_path, folds, capsys):
    policy = keras.config.dtype_policy()
    tuned = run(tmp_path / "a", IDS, folds=folds)
    assert removes_parts(tuned) and (tuned.scores["dice_1"] == 1).all()
    assert "parts under 10 pixels" in (tuned.folder / "report.html").read_text("utf-8")
    assert not capsys.readouterr().out and keras.config.dtype_policy() == policy

    reported = tuned.scores.index[tuned.scores["fold"] == 0]
    other = run(tmp_path / "b", reported, folds=folds)  # only these would gain
    assert other.scores.loc[reported, "dice_1"].tolist() == pytest.approx([72 / 76] * len(reported))
    assert not removes_parts(other)


def test_a_single_models_normaliser_is_fitted_to_its_training_cases(tmp_path):
    spec = PatchSpec((16, 16), 2, normalize=normalize.CT())
    result = run(tmp_path / "a", (), spec=spec)
    cases = case_list(tmp_path / "a").cases
    seen = [case for case in cases if case.id not in result.scores.index]
    assert result.segmenter.spec == spec.fit(seen, cache=False) != spec.fit(cases, cache=False)
