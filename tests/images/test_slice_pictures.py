"""A volume's label as one picture for each slice."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from segloader import DataError
from segloader.io import Case, load_case
from tests.files import classes, noise, save, write_series

SHAPE = (12, 7, 9)
LABEL = classes(SHAPE)


def pictures(folder, planes, names):
    folder.mkdir(parents=True)
    for plane, name in zip(planes, names, strict=True):
        (plane if isinstance(plane, Image.Image) else Image.fromarray(plane)).save(folder / name)
    return folder


def numbered(ending=".png", numbers=range(12)):
    return [f"liver_GT_{n}{ending}" for n in numbers]


def series(folder, names):
    for path, name in zip(write_series(folder, noise(SHAPE)), names, strict=True):
        path.rename(folder / name)
    return folder


@pytest.fixture
def scan(tmp_path):
    return save(noise(SHAPE), tmp_path / "scan.nii.gz")


@pytest.mark.parametrize("ending", [".png", ".tif", ".bmp"])
@pytest.mark.parametrize("resample", [False, True])
def test_pictures_are_stacked_in_natural_order(tmp_path, scan, ending, resample):
    case = Case("a", scan, pictures(tmp_path / "Ground", LABEL, numbered(ending)))
    assert_array_equal(load_case(case, resample=resample).label, LABEL)


@pytest.mark.parametrize("way", [1, -1])
def test_numbered_pictures_follow_the_names_of_dicom_files(tmp_path, way):
    """CHAOS numbers both from the head down."""
    scan = series(tmp_path / "ct", [f"i{n:04},0000b.dcm" for n in range(12)][::way])
    label = pictures(tmp_path / "Ground", LABEL, numbered()[::way])
    assert_array_equal(load_case(Case("a", scan, label)).label, LABEL)


def test_shuffled_dicom_files_need_pictures_of_their_own_names(tmp_path):
    files = write_series(scan := tmp_path / "ct", noise(SHAPE))
    label = pictures(tmp_path / "named", LABEL, [f"{file.name}.png" for file in files])
    assert_array_equal(load_case(Case("a", scan, label)).label, LABEL)
    with pytest.raises(DataError, match="not named in the order of their slices"):
        load_case(Case("a", scan, pictures(tmp_path / "numbered", LABEL, numbered())))


@pytest.mark.parametrize(
    ("planes", "names", "cause"),
    [
        (LABEL[:11], numbered()[:11], "11 pictures, but .* has 12 slices"),
        (LABEL[:1], numbered()[:1], "1 pictures, but"),
        (LABEL, numbered(numbers=[*range(11), 12]), "order is in doubt"),
        (LABEL, [f"{letter}.png" for letter in "abcdefghijkl"], "order is in doubt"),
        (LABEL.transpose(0, 2, 1), numbered(), "not the size of a slice"),
    ],
)
def test_doubt_is_refused_even_with_resample(tmp_path, scan, planes, names, cause):
    case = Case("a", scan, pictures(tmp_path / "Ground", planes, names))
    with pytest.raises(DataError, match=cause):
        load_case(case, resample=True)


def test_one_picture_is_not_smeared_through_a_volume(tmp_path, scan):
    with pytest.raises(DataError, match="is one picture"):
        load_case(Case("a", scan, save(LABEL[0], tmp_path / "a.png")), resample=True)


def test_black_and_white_slices_may_differ_in_mode(tmp_path, scan):
    modes = ["1", "L", "RGB", "RGBA"] * 3
    planes = [Image.fromarray(p > 1).convert(mode) for p, mode in zip(LABEL, modes, strict=True)]
    case = Case("a", scan, pictures(tmp_path / "Ground", planes, numbered()))
    assert_array_equal(load_case(case).label, (LABEL > 1) * 255)
    Image.fromarray(LABEL[0]).save(case.label / numbered()[0])
    with pytest.raises(DataError, match="different modes"):
        load_case(case)


def test_each_organ_may_have_a_folder_of_slices(tmp_path, scan):
    for name, value in {"kidney": 1, "liver": 2}.items():
        pictures(tmp_path / "masks" / name, value == LABEL, numbered())
    assert_array_equal(load_case(Case("a", scan, tmp_path / "masks")).label, LABEL)


def test_masks_of_a_picture_or_of_a_whole_volume_are_no_slices(tmp_path, scan):
    flat = save(noise(SHAPE[1:], np.uint8), tmp_path / "a.png")
    masks = pictures(tmp_path / "flat", [LABEL[0] == 1, LABEL[0] == 2], ["m1.png", "m2.png"])
    assert_array_equal(load_case(Case("a", flat, masks)).label, LABEL[:1])
    (masks := tmp_path / "deep").mkdir()
    for value in (1, 2):
        save((value == LABEL).astype(np.uint8), masks / f"m{value}.tif", spacing=(1, 1, 1))
    assert_array_equal(load_case(Case("a", scan, masks)).label, LABEL)
