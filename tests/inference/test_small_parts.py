import numpy as np
import pytest
import SimpleITK as sitk

from segloader import TestLoader
from segloader.inference.predict.postprocessing import cleaned
from tests.inference.scans import oracle, plain_spec, voxels, write_case

NAMES = ("background", "Left lung", "tumour")


def test_small_parts_equal_simpleitk():
    classes = np.random.default_rng(0).choice(4, (12, 12, 12), p=[0.79, 0.07, 0.07, 0.07])
    given, expected = classes.copy(), np.where(classes == 3, 3, 0)
    for number, least in ((1, 3), (2, 6)):
        parts = sitk.ConnectedComponent(sitk.GetImageFromArray(np.uint8(classes == number)), True)
        expected[voxels(sitk.RelabelComponent(parts, least)) > 0] = number
        assert 0 < (expected == number).sum() < (classes == number).sum()
    options = {"voxel_ml": 0.1, "largest": (), "min_volume": {1: 0.3, 2: 0.55}}
    np.testing.assert_array_equal(cleaned(classes, plain_spec(classes=4), **options), expected)
    np.testing.assert_array_equal(classes, given)


@pytest.mark.parametrize(
    ("min_volume", "largest", "expected"),
    [
        ({3: 2}, (), "1233222121102000"),
        ({2: 2}, (), "1233232111100000"),
        ({1: 2, 2: 2, 3: 3}, (), "1222222111100000"),
        ({3: 3}, {3}, "1222222121102000"),
        ({1: 12}, {2}, "0000000000000000"),
    ],
)
def test_a_small_part_of_a_region_leaves_no_hole(min_volume, largest, expected):
    classes = np.array([[list(map(int, "1233232121102030"))]], np.uint8)
    spec = plain_spec(classes=4, regions=((1, 2, 3), (2, 3), (3,)))
    classes = cleaned(classes, spec, voxel_ml=1, largest=largest, min_volume=min_volume)
    assert "".join(map(str, classes.ravel())) == expected


@pytest.fixture
def label():
    label = np.zeros((7, 10, 13), np.uint8)
    label[:2, :4], label[:2, 5:], label[5, 5, 5:7], label[5, 8, 5:7] = 1, 2, 1, 2
    return label


@pytest.fixture
def loader(tmp_path, label):
    case = write_case(tmp_path, "a", label, spacing=(0.7, 1.3, 2.5))
    return TestLoader([case], plain_spec(label.shape, class_names=NAMES), cache=False)


@pytest.mark.parametrize(
    ("min_volume", "left"),
    [
        (2 * 0.7 * 1.3 * 2.5 / 1000, (1, 2)),
        (0.005, (0, 0)),
        ({"left_lung": 0.005}, (0, 2)),
        ({1: 0, 2: 0.005}, (1, 0)),
    ],
)
def test_predict_removes_parts_below_so_many_millilitres(tmp_path, loader, label, min_volume, left):
    scores = loader.predict(oracle, tmp_path / "out", min_volume=min_volume)
    label[5, 5, 5:7], label[5, 8, 5:7] = left
    np.testing.assert_array_equal(voxels(tmp_path / "out/a.nii.gz"), label)
    assert scores.loc["a", "lesions_missed_1"] == (not left[0])


@pytest.mark.parametrize(
    ("min_volume", "message"),
    [
        (-1, "at least 0"),
        ([1, 2], "finite number"),
        ({3: 1}, "num_classes is 3"),
        ({"liver": 1}, "Left lung, tumour"),
        ({"background": 1}, "cannot remove background"),
        ({2: 1, "Tumour": 2}, "class 2 twice"),
        ({2: float("nan")}, "finite number"),
    ],
)
def test_a_mistaken_min_volume_is_explained(tmp_path, loader, min_volume, message):
    with pytest.raises(ValueError, match=f"min_volume.*{message}"):
        loader.predict(oracle, tmp_path / "out", min_volume=min_volume)
    assert not (tmp_path / "out").exists()
