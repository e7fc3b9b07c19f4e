import pytest

from segloader import DataError
from segloader.io import read_image
from tests.files import as_image, assert_same, noise, save


def test_exponents_of_three_digits_as_windows_programs_write_them(tmp_path):
    path = save(noise(), tmp_path / "x.mhd")
    text = path.read_text()
    assert "Offset = 11 " in text
    path.write_text(text.replace("Offset = 11 ", "Offset = 1.1e+001 "))
    assert_same(read_image(path), as_image(noise()))


def test_a_unit_that_other_programs_ignore_is_refused(tmp_path):
    path = save(noise(), tmp_path / "x.mhd")
    path.write_text(path.read_text().replace("Offset", "DistanceUnits = um\nOffset"))
    with pytest.raises(DataError, match="Save it in millimetres"):
        read_image(path)
