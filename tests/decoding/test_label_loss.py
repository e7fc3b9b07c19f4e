"""With resample=True, the user hears how much label the first channel's grid loses."""

import warnings

import numpy as np
import pytest

from segloader import Case, DataWarning, load_case
from tests.files import noise, save


def case_with(tmp_path, label, shape, **geometry):
    image = save(noise(shape), tmp_path / "image.nii", **geometry)
    return Case("a", image, save(label, tmp_path / "label.nii"))


def test_label_outside_the_first_channel(tmp_path):
    label = np.zeros((10, 8, 8), np.uint8)
    label[1:3, :2, :2], label[4:8, 4:, 4:] = 1, 2
    with pytest.warns(DataWarning, match=r"48 of its 72 labelled voxels \(66.7%\) lie outside"):
        volume = load_case(case_with(tmp_path, label, (5, 8, 8)), resample=True)
    np.testing.assert_array_equal(volume.label, label[:5])


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 1), (np.int32, -70000)])
def test_small_lesions_between_coarser_slices(tmp_path, dtype, value):
    label = np.zeros((12, 8, 8), dtype)
    label[:5, :3, :3] = value
    coarse = {"spacing": (0.7, 0.9, 6.0), "origin": (11.0, -20.0, 33.0)}  # slices 1, 4, 7 and 10
    with warnings.catch_warnings(action="error", category=DataWarning):
        load_case(case_with(tmp_path, label, (4, 8, 8), **coarse), resample=True)
    label[8:10, 6, 6], label[3, 1, 1] = value, 2
    with pytest.warns(DataWarning, match="2 small parts with 3 of its 47 labelled voxels"):
        load_case(case_with(tmp_path, label, (4, 8, 8), **coarse), resample=True)
