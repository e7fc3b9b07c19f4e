import itertools
from contextlib import nullcontext

import nrrd
import numpy as np
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning
from segloader.images import geometry
from segloader.images.grid import Grid
from segloader.io import Case, load_case
from tests.files import OBLIQUE, SHAPE, as_image, assert_same, classes, make_case, noise, save

CODES = [
    "".join(code)
    for pairs in itertools.permutations(["LR", "PA", "SI"])
    for code in itertools.product(*pairs)
]


def image_of(volume):
    grid = Grid(volume.image.shape[:3], volume.spacing, volume.origin, volume.direction)
    return grid.to_image(volume.image)


def test_the_affine_is_simpleitks_in_reverse():
    image = as_image(noise(), direction=OBLIQUE)
    position = Grid.of(image).affine @ (1, 2, 3, 1)
    assert position[2::-1] == pytest.approx(image.TransformIndexToPhysicalPoint((3, 2, 1)))


@pytest.mark.parametrize("large", [False, True])
def test_every_orientation_agrees_with_simpleitk(tmp_path, monkeypatch, large):
    if large:  # the paths for large volumes
        monkeypatch.setattr(geometry, "_LARGE", 0)
        monkeypatch.setattr(geometry, "_TILE", 4)
    image = as_image(noise((4, 7, 9)), direction=OBLIQUE)
    label = as_image(classes((4, 7, 9)), direction=OBLIQUE)
    path = save(image, tmp_path / "x.nrrd")
    for wanted, stored in zip(CODES, CODES[7:] + CODES[:7], strict=True):
        case = Case("a", path, save(sitk.DICOMOrient(label, stored), tmp_path / "y.nrrd"))
        volume = load_case(case, orientation=wanted)
        assert_same(image_of(volume), sitk.DICOMOrient(image, wanted))
        truth = sitk.GetArrayFromImage(sitk.DICOMOrient(label, wanted))
        np.testing.assert_array_equal(volume.label, truth)
        assert geometry.orientation_of(Grid.of(image_of(volume))) == wanted
    assert_same(image_of(load_case(case, orientation=None)), image)


@pytest.mark.parametrize("code", ["LPP", "LP", "XYZ", 3])
def test_a_bad_orientation(code):
    with pytest.raises(ValueError, match="three letters"):
        load_case(Case("a", "x.nii"), orientation=code)


@pytest.mark.parametrize(
    ("types", "kept"), [("B", "B"), ("H", "H"), ("Bh", "h"), ("hH", "f"), ("i", "f"), ("d", "f")]
)
def test_channels_and_their_type(tmp_path, types, kept):
    arrays = [noise(dtype=t, seed=n) for n, t in enumerate(types)]
    paths = [save(array, tmp_path / f"{n}.nrrd") for n, array in enumerate(arrays)]
    image = load_case(Case("a", paths)).image
    np.testing.assert_array_equal(image, np.stack(arrays, -1).astype(kept), strict=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"origin": (11.35, -20, 31)}, "origin is 0.35 mm away"),
        ({"spacing": (0.7, 0.9, 2.5)}, "spacing is 2.5×0.9×0.7"),
        ({"direction": OBLIQUE}, "rotated"),
        ({"direction": np.diag([-1.0, 1, 1])}, "origin"),
    ],
)
def test_a_label_elsewhere_is_refused(tmp_path, change, cause):
    case = make_case(tmp_path)
    save(classes(), case.label, **change)
    with pytest.raises(DataError, match=f"a_label.nii.gz is not on the grid.*{cause}"):
        load_case(case)


def test_a_label_off_by_rounding(tmp_path):
    case = make_case(tmp_path)
    save(classes(), case.label, origin=(11.004, -20.004, 31.004))
    np.testing.assert_array_equal(load_case(case).label, classes())
    save(classes(), case.label, origin=(11.14, -20, 31))
    with pytest.warns(DataWarning, match="0.20 voxels off"):
        np.testing.assert_array_equal(load_case(case).label, classes())


def test_a_cropped_slicer_segmentation_gets_its_margins_back(tmp_path):
    image, truth = make_case(tmp_path).images[0], np.zeros(SHAPE, np.uint8)
    truth[1:3, 2:6, 3:8] = classes((2, 4, 5))
    cropped = sitk.DICOMOrient(as_image(truth)[3:8, 2:6, 1:3], "RAS")
    volume = load_case(Case("a", image, save(cropped, tmp_path / "x.seg.nrrd")))
    np.testing.assert_array_equal(volume.label, truth)
    with pytest.raises(DataError, match="its size is"):
        load_case(Case("a", image, save(cropped, tmp_path / "x.nrrd")))


def test_resampling_onto_the_first_image(tmp_path):
    case = make_case(tmp_path)
    other = {"spacing": (1.1, 1.3, 1.7), "origin": (10.13, -21.07, 30.2), "direction": OBLIQUE}
    second, label = as_image(noise(seed=3), **other), as_image(classes(), **other)
    images = [*case.images, save(second, tmp_path / "t2.nrrd")]
    case = Case("a", images, save(label, tmp_path / "y.nrrd"))
    with pytest.warns(DataWarning, match="lie outside"):
        volume, first = load_case(case, resample=True), sitk.ReadImage(case.images[0])
    linear = sitk.Resample(
        second, first, defaultPixelValue=np.nan, outputPixelType=sitk.sitkFloat32
    )
    linear = sitk.GetArrayFromImage(linear)
    linear[np.isnan(linear)] = min(np.nanmin(linear), 0)
    nearest = sitk.Resample(label, first, interpolator=sitk.sitkNearestNeighbor)
    np.testing.assert_allclose(volume.image[..., 1], linear, atol=1e-2)
    np.testing.assert_array_equal(volume.label, sitk.GetArrayFromImage(nearest))
    save(classes(), case.label, origin=(900, 0, 0))
    with pytest.raises(DataError, match="does not overlap"):
        load_case(case, resample=True)


def test_float_labels(tmp_path):
    truth = classes().astype(np.int64) * 300 - 1
    case = make_case(tmp_path, label=truth - 1e-4)
    np.testing.assert_array_equal(load_case(case).label, truth)
    for value, cause in ((0.5, "fractions such as 0.5"), (np.nan, "NaN")):
        save(np.where(noise() == noise().max(), value, truth), case.label)
        with pytest.raises(DataError, match=cause):
            load_case(case)


def test_a_label_of_several_layers(tmp_path):
    with pytest.raises(DataError, match="2 layers"):
        load_case(make_case(tmp_path, label=classes((*SHAPE, 2))))


@pytest.mark.parametrize("ending", [".nii", ".mha"])
def test_voxels_that_are_not_finite(tmp_path, ending):
    array = noise(dtype=np.float64)
    truth = array.astype(np.float32)
    array.flat[:4] = np.nan, np.inf, -np.inf, 1e300
    rest = truth.ravel()[4:]
    truth.flat[:4] = min(rest.min(), 0), rest.max(), rest.min(), rest.max()
    with pytest.warns(DataWarning, match="4 voxels that are NaN or infinite"):
        image = load_case(make_case(tmp_path, image=array, ending=ending)).image
    np.testing.assert_array_equal(image[..., 0], truth)


def test_an_empty_label_and_a_constant_image(tmp_path):
    blank = np.zeros(SHAPE, np.uint8)
    with pytest.warns(DataWarning, match="a_label.nii.gz is empty"):
        load_case(make_case(tmp_path, label=blank))
    with pytest.warns(DataWarning, match="a.nii.gz is constant: every voxel is 7"):
        load_case(make_case(tmp_path, image=blank + 7))
    blank[1, 2, 3] = 1
    assert load_case(make_case(tmp_path, image=blank, label=blank)).label.sum() == 1


@pytest.mark.parametrize(
    "header",
    [
        {"spacings": [np.nan, 0.7, 0.9, 2]},
        {
            "kinds": ["list", "domain", "domain", "domain"],
            "space dimension": 4,
            "space directions": np.roll(np.diag([0.7, 0.9, 2, 1]), 1, axis=0),
        },
    ],
)
def test_nrrd_channels_that_come_first(tmp_path, header):
    nrrd.write(str(tmp_path / "x.nrrd"), noise((*SHAPE, 2)).T, header)
    with pytest.warns(DataWarning, match="orientation") if "spacings" in header else nullcontext():
        volume = load_case(Case("a", tmp_path / "x.nrrd"))
    np.testing.assert_array_equal(volume.image, noise((*SHAPE, 2)))
    assert volume.spacing == pytest.approx((2, 0.9, 0.7))
