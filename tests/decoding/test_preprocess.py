import functools
import warnings

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from segloader import DataError, DataWarning
from segloader.cache.store import Store
from segloader.io import load_case, resample
from tests.files import SHAPE, classes, make_case, noise


def add(image, amount=1):
    return image + amount


def test_functions_run_in_order_on_each_channel(tmp_path):
    array = noise((*SHAPE, 2), np.float32)
    volume = load_case(make_case(tmp_path, image=array), preprocess=[sitk.Normalize, add])
    truth = (array - array.mean((0, 1, 2))) / array.std((0, 1, 2), ddof=1) + 1
    np.testing.assert_allclose(volume.image, truth, atol=1e-5)


def test_the_label_follows_the_image(tmp_path):
    case = make_case(tmp_path)
    for crop in (lambda image: image[2:, 1:5, :], lambda a, b: (a[2:, 1:5, :], b[2:, 1:5, :])):
        store = Store([case], preprocess=crop)
        np.testing.assert_array_equal(store.open(0).image[0], noise()[:, 1:5, 2:])
        np.testing.assert_array_equal(store.open(0).label, classes()[:, 1:5, 2:])
        assert store.summaries[0].file_grid.shape == SHAPE
    finer = load_case(case, preprocess=functools.partial(resample, spacing=(1, 0.9, 0.7)))
    np.testing.assert_array_equal(finer.label, classes().repeat(2, 0))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda image: 1 / 0, "ZeroDivisionError"),
        (lambda image: None, "returned NoneType"),
        (lambda image, label: image, "return both"),
        (lambda image, label: (image[1:], label), "another grid"),
        (lambda image: sitk.GetImageFromArray(noise()), "CopyInformation"),
    ],
)
def test_a_faulty_function_is_named_with_its_case(tmp_path, step, cause):
    with pytest.raises(DataError, match=f"a  .*a.nii.gz fails in .* <lambda>: .*{cause}"):
        Store([make_case(tmp_path)], preprocess=step)


def test_the_label_follows_a_repaired_header(tmp_path):
    def repair(image, gain=1):
        image = sitk.Cast(image, sitk.sitkFloat32) * gain
        image.SetOrigin((12, -18, 31))
        image.SetSpacing((0.7, 0.9, 3))
        return image

    case = make_case(tmp_path)
    volume = load_case(case, preprocess=repair)
    assert (volume.origin, volume.spacing) == ((31, -18, 12), (3, 0.9, 0.7))
    np.testing.assert_array_equal(volume.label, load_case(case).label)
    with pytest.raises(DataError, match="label cannot follow"):
        load_case(case, preprocess=functools.partial(repair, gain=3))


def widen(image):
    image = sitk.Image(image)
    image.SetSpacing([1.2 * size for size in image.GetSpacing()])
    return image


def trim(image):
    return image[1:-1, 1:-1, :]


def refine_and_window(image):
    size = [round(1.3 * n) + 2 for n in image.GetSize()]
    spacing = [size / 1.3 for size in image.GetSpacing()]
    where = image.GetOrigin(), spacing, image.GetDirection()
    finer = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *where)
    return sitk.Clamp(finer, upperBound=float(np.median(sitk.GetArrayViewFromImage(image))))


def keep_origin(image):
    """A crop by NumPy, which forgets to move the origin."""
    cropped = sitk.GetImageFromArray(sitk.GetArrayFromImage(image)[:, 1:, 2:-1])
    for part in ("Spacing", "Origin", "Direction"):
        getattr(cropped, f"Set{part}")(getattr(image, f"Get{part}")())
    return cropped


def nudge(image):
    image = sitk.Image(image)
    image.SetOrigin(image.TransformContinuousIndexToPhysicalPoint((1.5, 0, 0)))
    return image


def turn_and_forget(image):
    turned = sitk.PermuteAxes(image, (1, 0, 2))
    turned.SetDirection(image.GetDirection())
    return turned


def smooth(shape=(12, 20, 24)):
    return ndimage.gaussian_filter(noise(shape, np.float32), 3)


@pytest.mark.parametrize("image", [noise((12, 20, 24)), smooth()], ids=["noise", "smooth"])
@pytest.mark.parametrize(
    "step",
    [
        lambda image: trim(widen(image)),
        lambda image: sitk.Normalize(trim(nudge(image))),
        lambda image: resample(widen(image), 1.1),
        keep_origin,
        turn_and_forget,
    ],
)
def test_a_new_header_and_size_at_once_are_refused(tmp_path, step, image):
    with pytest.raises(DataError, match=r"label cannot follow.*in another"):
        load_case(make_case(tmp_path, image=image), preprocess=step)


@pytest.mark.parametrize("image", [noise((12, 20, 24)), smooth()], ids=["noise", "smooth"])
def test_functions_that_keep_the_anatomy_in_place_pass(tmp_path, image):
    case = make_case(tmp_path, image=image)
    for step in (
        refine_and_window,
        [trim, sitk.Median],
        [trim, sitk.GradientMagnitude],
        lambda image: sitk.MirrorPad(image, (3, 2, 1), (0, 5, 2)),
        lambda image: sitk.BinShrink(image, (3, 3, 1)),
        lambda image: sitk.Shrink(image, (2, 3, 2)),
        lambda image: sitk.DICOMOrient(image, "SAR"),
    ):
        load_case(case, preprocess=step)
    with warnings.catch_warnings(action="error", category=DataWarning):
        apart = load_case(case, preprocess=[widen, trim])
    np.testing.assert_array_equal(apart.label, classes(image.shape)[:, 1:-1, 1:-1])


def test_a_place_that_a_strong_filter_hides_is_refused(tmp_path):
    def crop_and_find_edges(image):
        return sitk.GradientMagnitude(trim(image))

    with pytest.raises(DataError, match="cannot be seen"):
        load_case(make_case(tmp_path, image=noise((12, 20, 24))), preprocess=crop_and_find_edges)
