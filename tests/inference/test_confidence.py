"""`confidence`, for models that read their probabilities off the scan."""

import json

import numpy as np
import pandas as pd
import pytest

import segloader as sl
from tests.inference.scans import plain_spec, write_case

SHAPE, SPEC = (7, 10, 13), plain_spec(classes=2)


def softmax(images):
    return np.concatenate([1 - images, images], axis=-1)


def loader_of(folder, chances, spec=SPEC):
    case = write_case(folder, "a", (chances > 0.5).astype("u1"), image=chances.astype("f4"))
    return sl.TestLoader([case], spec)


def confidence(loader, model=softmax, out=None, **options):
    return loader.predict(model, out, tolerance=None, **options)["confidence"].item()


@pytest.mark.parametrize("model", [softmax, lambda images: images])
def test_it_is_the_mean_dice_against_labels_drawn_from_the_probabilities(tmp_path, model):
    rng = np.random.default_rng(0)
    chances = rng.uniform(0.1, 1, SHAPE)
    drawn, ours = rng.random((500, chances.size)) < chances.ravel(), chances.ravel() > 0.5
    dice = 2 * (drawn & ours).sum(axis=1) / (drawn.sum(axis=1) + ours.sum())
    assert confidence(loader_of(tmp_path, chances), model) == pytest.approx(dice.mean(), abs=0.002)


def test_doubt_disagreement_and_missing_classes_lower_it(tmp_path):
    chances = np.full(SHAPE, 0.01)
    chances[2:4, 2:5, 2:6] = 1
    loader, empty = loader_of(tmp_path, chances), lambda images: softmax(0 * images)
    assert confidence(loader) == 1 and confidence(loader, empty) == 0
    assert confidence(loader, [softmax, softmax, empty]) == 0.8
    assert confidence(loader, [softmax, softmax, (plain_spec((4, 4, 4), 2), empty)]) == 0.8
    assert confidence(loader, min_volume=10) == 0
    assert np.isnan(confidence(loader, lambda images: 9 * softmax(images) - 4))
    three = loader_of(tmp_path, chances, plain_spec())
    assert confidence(three, lambda images: softmax(images)[..., [0, 1, 1]] * [1, 1, 0]) == 0.5


def test_skipped_cases_keep_theirs_and_older_folders_open(tmp_path):
    loader, out = loader_of(tmp_path, np.resize([0.6, 0.0], SHAPE)), tmp_path / "out"
    assert confidence(loader, out=out) == confidence(loader, out=out, skip_existing=True) == 0.75
    (record,) = (path for path in out.glob(".segloader/*.json") if path.stem != "folder")
    entry = json.loads(record.read_text())
    del entry["scores"]["confidence"]
    record.write_text(json.dumps(entry))
    assert pd.isna(confidence(loader, out=out, skip_existing=True))
