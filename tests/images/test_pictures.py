import numpy as np
import pytest
from PIL import Image

from segloader import DataError
from segloader.io import Case, load_case
from tests.files import classes, noise, save


@pytest.mark.parametrize("bands", [2, 4])
def test_a_mask_drawn_in_transparency_alone_is_refused(tmp_path, bands):
    case = Case("a", save(noise((7, 9), np.uint8), tmp_path / "x.png"), tmp_path / "y.png")
    pixels = np.full((7, 9, bands), 255, np.uint8)
    pixels[..., -1] = (classes((7, 9)) > 0) * 255
    Image.fromarray(pixels).save(case.label)
    with pytest.raises(DataError, match="only in its transparency"):
        load_case(case)
    pixels[..., :-1] = classes((7, 9))[..., None]
    Image.fromarray(pixels).save(case.label)
    np.testing.assert_array_equal(load_case(case).label[0], classes((7, 9)))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16])
def test_a_grey_mask_with_a_transparent_background(tmp_path, dtype):
    case = Case("a", save(noise((7, 9), np.uint8), tmp_path / "x.png"), tmp_path / "y.png")
    truth = classes((7, 9)).astype(dtype)
    Image.fromarray(truth).save(case.label, transparency=0)
    np.testing.assert_array_equal(load_case(case).label[0], truth)
