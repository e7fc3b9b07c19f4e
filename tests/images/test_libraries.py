"""Where reading leans on tifffile and isal."""

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from isal import isal_zlib
from PIL import Image

from segloader import DataError
from segloader.io import read_image
from tests.files import as_image, assert_same, flip_bit, noise, save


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


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd"])
def test_gzip_is_read_and_checked_without_isals_private_reader(tmp_path, monkeypatch, ending):
    path = save(noise(), tmp_path / f"x{ending}", compress=True)
    read_image(path)
    monkeypatch.delattr(isal_zlib, "_GzipReader")
    assert_same(read_image(path), as_image(noise()))
    flip_bit(path, -6)
    with pytest.raises(DataError, match="checksum"):
        read_image(path)
