import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image, ImageOps

from segloader import DataError
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from segloader.io import Case, load_case, read_image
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


@pytest.mark.parametrize("ending", [".png", ".gif", ".bmp", ".tif"])
def test_a_labels_palette_gives_the_colours_in_use(tmp_path, ending):
    picture = Image.fromarray(classes((7, 9)))
    picture.putpalette([0, 0, 0, 200, 9, 9, 9, 200, 9, 1, 2, 3])
    picture.save(path := tmp_path / f"x{ending}")
    scan = read_scan(Source(path, is_label=True))
    np.testing.assert_array_equal(scan.voxels[0, 0], classes((7, 9)))
    colours = (0, 0, 0), (200, 9, 9), (9, 200, 9)
    assert scan.segments == tuple(Segment(n, colour=colour) for n, colour in enumerate(colours))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(path)), picture.convert("RGB"))


@pytest.mark.parametrize("ending", [".gif", ".bmp"])
@pytest.mark.parametrize("greys", [(0, 255, 255), (0, 1, 2), (0, 2, 7)])
def test_grey_masks_keep_their_greys_whatever_the_encoder_does(tmp_path, ending, greys):
    truth = np.array(greys, np.uint8)[classes((27, 29))]
    Image.fromarray(truth).save(path := tmp_path / f"x{ending}")
    for is_label in (False, True):
        np.testing.assert_array_equal(
            read_scan(Source(path, is_label=is_label)).voxels[0, 0], truth
        )
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match=path.name):
        read_image(path)


def test_an_animated_gif_is_refused(tmp_path):
    first, *rest = map(Image.fromarray, noise(dtype=np.uint8))
    first.save(tmp_path / "x.gif", save_all=True, append_images=rest)
    with pytest.raises(DataError, match="animated"):
        read_image(tmp_path / "x.gif")


@pytest.mark.parametrize("ending", [".jpg", ".png", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photograph_can_be_had_as_viewers_turn_it(tmp_path, ending, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(noise((7, 9, 3), np.uint8)).save(path := tmp_path / f"x{ending}", exif=exif)
    scan = read_scan(source := Source(path))
    assert not source.warnings and (scan.as_viewed is None) == (orientation == 1)
    viewed = scan.as_viewed(scan) if scan.as_viewed else scan
    stored = Image.fromarray(sitk.GetArrayFromImage(scan.to_image()))
    stored.info["exif"] = exif.tobytes()
    truth = ImageOps.exif_transpose(stored)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(viewed.to_image()), truth)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_a_turned_mask_is_read_as_it_fits_its_image_or_refused(tmp_path, ending):
    def read(orientation, shape):
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(classes((7, 9))).save(path := tmp_path / f"y{ending}", exif=exif)
        return load_case(Case("a", save(noise(shape, np.uint8), tmp_path / "x.png"), path)).label[0]

    np.testing.assert_array_equal(read(6, (9, 7)), np.rot90(classes((7, 9)), -1))
    np.testing.assert_array_equal(read(6, (7, 9)), classes((7, 9)))
    with pytest.raises(DataError, match="unclear how the two line up"):
        read(3, (7, 9))


def test_a_jpegs_spacing_is_known_to_be_a_print_size(tmp_path):
    picture, path = Image.fromarray(noise((7, 9), np.uint8)), tmp_path / "x.jpg"
    for how, dots in (({}, None), ({"dpi": (300, 300)}, 300)):
        picture.save(path, **how)
        scan = read_scan(Source(path))
        assert scan.dots_per_inch == dots and scan.lossy and not scan.has_spacing
        assert scan.grid.spacing[:0:-1] == sitk.ReadImage(path).GetSpacing()


@pytest.mark.parametrize("shape", [(96, 96), (96, 96, 3)])
@pytest.mark.parametrize("lost", [slice(2000, 2512), slice(2000, -2)])
def test_a_jpeg_with_zeros_in_place_of_data_is_refused(tmp_path, shape, lost):
    Image.fromarray(noise(shape, np.uint8)).save(path := tmp_path / "x.jpg", quality=95)
    data, whole = bytearray(path.read_bytes()), read_scan(Source(path)).voxels
    path.write_bytes(data[:-2] + bytes(600) + data[-2:])  # as some cameras pad
    assert np.array_equal(read_scan(Source(path)).voxels, whole)
    data[lost] = bytes(len(data[lost]))
    path.write_bytes(data)
    with pytest.raises(DataError, match="damaged"):
        read_scan(Source(path))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpegs_flat_area_may_be_coded_as_zeros(tmp_path, progressive):
    pixels, path = np.zeros((512, 512), np.uint8), tmp_path / "x.jpg"
    pixels[:8, :8] = 255
    Image.fromarray(pixels).save(path, optimize=True, progressive=progressive)
    assert bytes(256) in path.read_bytes()
    assert np.array_equal(read_scan(Source(path)).voxels[0, 0] > 127, pixels > 127)
