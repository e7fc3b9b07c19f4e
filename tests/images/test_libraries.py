"""Where reading leans on tifffile."""

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from segloader import DataError
from segloader.io import read_image
from tests.files import noise


@pytest.mark.parametrize("compression", ["tiff_lzw", "packbits", "jpeg"])
def test_compressed_tiff_agrees_with_pillow(tmp_path, compression):
    path = tmp_path / "x.tif"
    Image.fromarray(noise((16, 24), np.uint8)).save(path, compression=compression)
    with Image.open(path) as truth:
        np.testing.assert_allclose(sitk.GetArrayFromImage(read_image(path)), truth, atol=1)


@pytest.mark.parametrize("order", "<>")
def test_bigtiff_with_a_thumbnail(tmp_path, order):
    with tifffile.TiffWriter(path := tmp_path / "x.tif", bigtiff=True, byteorder=order) as file:
        file.write(noise(), photometric="minisblack")
        file.write(noise((3, 4)), subfiletype=1)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(path)), noise())


@pytest.mark.parametrize(("target", "cause"), [(8, "loop"), (10**6, "ends before its last page")])
def test_a_tiff_whose_last_page_leads_on_is_refused(tmp_path, target, cause):
    tifffile.imwrite(path := tmp_path / "x.tif", noise(), photometric="minisblack", byteorder="<")
    with tifffile.TiffFile(path) as tiff:
        link = tiff.pages.next_page_offset
    with open(path, "r+b") as file:
        file.seek(link)
        file.write(target.to_bytes(4, "little"))
    with pytest.raises(DataError, match=cause):
        read_image(path)
