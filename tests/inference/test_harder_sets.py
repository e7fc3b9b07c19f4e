"""Predicting in a region, whole pictures, partial labels, absent channels and ensembles."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader.inference import score_folder
from tests.scans import raw_spec, write_case

SHAPE = (12, 20, 22)
TURNED = [[0, 0, 1], [0, -1, 0], [1, 0, 0]]
LABEL = (np.indices(SHAPE).sum(axis=0) // 6 % 3).astype(np.uint8)


def oracle(batch):
    """For scans whose last channel is their label."""
    return np.eye(3, dtype=np.float32)[np.rint(batch[..., -1]).astype(int)]


def constant(*scores):
    return lambda batch: np.broadcast_to(np.float32(scores), (*batch.shape[:-1], len(scores)))


def read(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.fixture
def case(tmp_path):
    return write_case(tmp_path, "a", LABEL + np.float32(0), LABEL, direction=TURNED, has="2")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 4, 4), {}),
        ((32, 8), {}),
        ((8, 8, 8), {"spacing": (0.5,) * 3}),
        ((24, 20, 12), {"resize": "stretch", "antialias": False}),
    ],
)
def test_only_the_region_is_predicted(case, tmp_path, shape, options):
    region, expected = np.zeros(SHAPE, np.uint8), np.zeros(SHAPE, np.uint8)
    region[3:7, 5:13, 9:19] = 1
    expected[2:8, 4:14, 8:20] = LABEL[2:8, 4:14, 8:20]
    path = write_case(tmp_path, "region", region, region, direction=TURNED).label
    spec = raw_spec(shape, normalize=sl.normalize.Mask(), **options)
    loader = sl.TestLoader([replace(case, columns={"box": path})], spec, roi="box", roi_margin=1)
    loader.predict(oracle, tmp_path / "out")
    np.testing.assert_array_equal(read(tmp_path / "out/a.mha"), expected)


def test_an_empty_region_leaves_the_whole_scan(case, tmp_path):
    path = write_case(tmp_path, "region", 0 * LABEL, 0 * LABEL, direction=TURNED).label
    with pytest.warns(sl.DataWarning) as caught:
        loader = sl.TestLoader([replace(case, columns={"box": path})], raw_spec((8, 8)), roi="box")
    assert "so all of a is taken" in str(caught[-1].message)
    assert loader.predict(oracle, None)["dice_1"].item() == 1


def test_scores_are_nan_for_a_class_that_a_case_lacks(case, tmp_path):
    spec = raw_spec((8, 8), labels="one_hot", regions=[(1, 2), (2,)])
    loader = sl.TestLoader([case], spec, labelled="has")
    scores = loader.predict(
        lambda x: np.concatenate([x > 0.5, x > 1.5], -1) * 1.0, tmp_path / "out"
    )
    again = score_folder([case], spec, tmp_path / "out", labelled="has")
    pd.testing.assert_frame_equal(scores.drop(columns="confidence"), again)
    known = {name for name, value in again.iloc[0].items() if not np.isnan(value)}
    measures = ("dice", "hd95", "nsd", "volume", "label_volume", "precision", "recall", "assd")
    measures += ("lesions_found", "lesions_missed", "lesions_false", "lesion_f1")
    assert known == {"volume_1", "volume_1+2", *(f"{measure}_2" for measure in measures)}


def test_an_absent_channel_is_zero_in_prediction(case):
    table = pd.DataFrame([{"image_t1": None, "image_t2": case.images[0], "label": case.label}])
    loader = sl.TestLoader(table, raw_spec((8, 8)), missing_channels="zero")
    assert loader.predict(lambda x: oracle(x) * ~x[..., :1].any(), None)["dice_2"].item() == 1


def test_an_ensemble_of_2d_and_3d_is_the_mean_of_its_models(case, tmp_path):
    solid, flat = raw_spec((8, 8, 8)), raw_spec((8, 8), orientation="PIL")
    loader = sl.TestLoader([case], solid)
    guess = constant(0, 0.8, 0.2)
    for models in (
        [guess, (flat, oracle), guess],
        [(sl.TestLoader([case], flat), oracle), (solid, guess), guess],
    ):
        loader.predict(models, tmp_path / "out", probabilities=True)
        mean = (np.eye(3)[LABEL] + 2 * np.array([0, 0.8, 0.2])) / 3
        found = read(tmp_path / "out/probabilities/a.nii.gz")
        np.testing.assert_allclose(np.moveaxis(found, 0, -1), mean, atol=1e-5)
    scores = loader.predict([constant(0.2, 0.5, 0.3), (flat, oracle)], None)
    assert scores[["dice_1", "dice_2"]].to_numpy().tolist() == [[1, 1]]
    with pytest.raises(ValueError, match="must agree in num_classes"):
        loader.predict([oracle, (raw_spec((8, 8), 4), oracle)], None)
    with pytest.raises(ValueError, match="the same cases"):
        loader.predict([oracle, (sl.TestLoader([replace(case, id="b")], flat), oracle)], None)


@pytest.mark.parametrize("resize", ["pad", "stretch"])
def test_real_pictures_go_through_256_and_back_to_their_own_size(shared, tmp_path, resize):
    cases = sl.read_cases(shared / "data/clinical/hc18/hc18.csv")
    spec = raw_spec((256, 256), 2, label_map={255: 1}, resize=resize)
    image, label = sl.TrainLoader(cases, spec, augment=sl.augment.nnunet(spec))[0]
    assert image.shape[:2] == label.shape == (256, 256) and label.any()
    masks = sl.TestLoader([replace(case, images=case.label) for case in cases], spec)
    scores = masks.predict(lambda x: x[..., :1] / 255, tmp_path)
    assert scores["dice_1"].min() > 0.98
    for case in cases:
        assert read(tmp_path / f"{case.id}.png").shape == read(case.label).shape[:2]


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
@pytest.mark.parametrize("spacing", [(2500, 1, 1), (1000, 1000, 1000)])
def test_a_spacing_in_micrometres_is_refused_before_windows_fill_the_memory(tmp_path, spacing):
    voxels = np.zeros((20, 64, 64), np.uint8)
    case = write_case(tmp_path, "a", voxels, voxels, spacing=spacing)
    with pytest.raises(sl.DataError, match=r"a_0\.mha.*in millimetres") as error:
        sl.TestLoader([case], raw_spec((8, 8, 8), spacing=(1, 1, 1)))
    assert [name for name, _ in error.value.findings] == ["a"]
