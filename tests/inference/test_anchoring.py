"""Predictions find their way back from a preprocess that changes a scan's place in space."""

import numpy as np
import pytest
import SimpleITK as sitk

from segloader import Case, DataError, TestLoader
from tests.inference.scans import (
    OBLIQUE,
    assert_same_image,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)


def rewriting(part, value):
    def rewrite(image, label):
        for each in (image, label):
            getattr(each, f"Set{part}")(value)
        return image, label

    return rewrite


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("Spacing", (1, 1, 1)),
        ("Origin", (0, 0, 0)),
        ("Origin", (-30, 12.25, 100)),
        ("Direction", (-1, 0, 0, 0, -1, 0, 0, 0, 1)),
        ("Direction", (0, 0, 1, 1, 0, 0, 0, 1, 0)),
    ],
)
def test_a_new_header_is_undone_voxel_for_voxel(tmp_path, part, value):
    case = write_case(tmp_path, "a", random_label(), direction=OBLIQUE)
    loader = TestLoader([case], plain_spec(), preprocess=rewriting(part, value))
    scores = loader.predict(oracle, tmp_path)
    assert_same_image(tmp_path / "a.nii.gz", case.label)
    assert scores.loc["a", ["dice_1", "dice_2"]].tolist() == [1, 1]


def test_a_picture_can_be_given_its_spacing_and_new_intensities(tmp_path):
    def brighten(image):
        return sitk.Cast(image, sitk.sitkFloat32) * 10 + 5

    def calibrate(image):
        image.SetSpacing((0.2, 0.2))
        return image

    case = write_case(tmp_path, "a", random_label((12, 15)), ending=".png")
    loader = TestLoader(
        [Case("a", case.images)], plain_spec((8, 8)), preprocess=[brighten, calibrate]
    )
    loader.predict(lambda images: oracle((images - 5) / 10), tmp_path)
    assert_same_image(tmp_path / "a.png", case.label)


def test_resampling_to_the_same_size_is_no_new_header(tmp_path):
    def shift(image):
        target = sitk.Image(image)
        target.SetOrigin(image.TransformIndexToPhysicalPoint((3, 0, 0)))
        return sitk.Resample(image, target, interpolator=sitk.sitkNearestNeighbor)

    expected = random_label()
    case = write_case(tmp_path, "a", expected, direction=OBLIQUE)
    TestLoader([case], plain_spec(), preprocess=shift).predict(oracle, tmp_path)
    expected[..., :3] = 0
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii.gz"), expected)


def crop(image, label):
    return image[1:], label[1:]


def scramble(image, label):
    return sitk.AdditiveGaussianNoise(image, 100, seed=1), label


def at_once(*steps):
    def both(image, label):
        for step in steps:
            image, label = step(image, label)
        return image, label

    return both


@pytest.mark.parametrize(
    "steps",
    [
        (crop, rewriting("Origin", (0, 0, 0))),
        (scramble, rewriting("Origin", (0, 0, 0))),
        (crop, rewriting("Spacing", (1.3, 1.3, 1.3))),
        (crop, rewriting("Origin", (-31.5, 12.25, 100))),
    ],
)
def test_what_cannot_be_undone_is_refused_for_all_cases(tmp_path, steps):
    cases = [write_case(tmp_path, name, random_label()) for name in "ab"]
    cause = "cannot be put back"
    with pytest.raises(DataError, match=rf"(?s)2 .*a\.nii\.gz.*{cause}.*b\.nii\.gz.*{cause}"):
        TestLoader(cases, plain_spec(), preprocess=at_once(*steps))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("part", "value"),
    [("Spacing", (1.3, 1.3, 1.3)), ("Origin", (0, 0, 0)), ("Direction", np.eye(3).ravel())],
)
def test_a_new_header_and_size_in_separate_functions_are_undone(tmp_path, part, value, order):
    expected = random_label()
    case = write_case(tmp_path, "a", expected, direction=OBLIQUE)
    steps = [rewriting(part, value), crop][::order]
    TestLoader([case], plain_spec(), preprocess=steps).predict(oracle, tmp_path)
    expected[..., 0] = 0
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii.gz"), expected)


def mirror_header(image):
    image = sitk.Image(image)
    image.SetOrigin(image.TransformIndexToPhysicalPoint((image.GetWidth() - 1, 0, 0)))
    image.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1))
    return image


@pytest.mark.parametrize("steps", [[mirror_header], [mirror_header, crop]])
def test_a_header_that_is_mirrored_in_place_is_undone(tmp_path, steps):
    expected = random_label()
    case = write_case(tmp_path, "a", expected)
    scores = TestLoader([case], plain_spec(), preprocess=steps).predict(oracle, tmp_path)
    expected[..., : len(steps) - 1] = 0
    np.testing.assert_array_equal(voxels(tmp_path / "a.nii.gz"), expected)
    found, true = (expected == 1).sum(), (random_label() == 1).sum()
    assert scores.loc["a", "dice_1"] == pytest.approx(2 * found / (found + true))
