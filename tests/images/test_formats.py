import bz2
import gzip
import os
import struct
import tracemalloc

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from segloader import DataError, DataWarning
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from segloader.io import Case, load_case, read_image
from tests.files import (
    OBLIQUE,
    SHAPE,
    as_image,
    assert_same,
    classes,
    flip_bit,
    nifti,
    noise,
    patch_header,
    save,
)

VOLUMES = [".nii", ".nii.gz", ".hdr", ".mha", ".mhd", ".nrrd", ".nhdr"]


def voxels(path):
    return sitk.GetArrayFromImage(read_image(path))


def holder(path):
    """The file with the voxels."""
    return next((other for other in path.parent.iterdir() if other != path), path)


@pytest.mark.parametrize("ending", VOLUMES)
@pytest.mark.parametrize("compress", [False, True])
def test_volumes_read_as_they_were_written(tmp_path, ending, compress):
    flat = sitk.Compose([as_image(noise((7, 9), seed=n)) for n in range(2)])
    images = [as_image(noise((7, 9)), direction=[0.6, -0.8, 0.8, 0.6]), flat]
    images.append(as_image(noise((*SHAPE, 2), np.float32), direction=OBLIQUE * (1, -1, 1)))
    images += [as_image(noise(dtype=t), direction=OBLIQUE) for t in "bBhHiIqQfd"]
    for image in images:
        assert_same(read_image(save(image, tmp_path / f"x{ending}", compress)), image)


@pytest.mark.parametrize("ending", [".nii.gz", ".mha", ".nrrd"])
def test_a_fourth_axis_is_channels(tmp_path, ending):
    parts = [as_image(noise(seed=n), direction=OBLIQUE) for n in range(3)]
    path = save(sitk.JoinSeries(parts), tmp_path / f"x{ending}")
    assert_same(read_image(path), sitk.Compose(parts))


@pytest.mark.parametrize("ending", [".nii.gz", ".mha", ".nrrd", ".png", ".tif"])
@pytest.mark.parametrize("name", ["X.DAT", "ÜBER %d{}", os.fsdecode(b"\xfcber{}")])
def test_contents_decide_the_format(tmp_path, ending, name):
    array = noise((7, 9), np.uint8)
    path = save(array, tmp_path / f"x{ending}").rename(tmp_path / name.format(ending.upper()))
    np.testing.assert_array_equal(voxels(path), array)


@pytest.mark.parametrize("ending", [*VOLUMES, ".tif"])
@pytest.mark.parametrize("compress", [False, True])
def test_truncation_anywhere_is_refused(tmp_path, ending, compress):
    path = save(noise(), tmp_path / f"x{ending}", compress)
    data = (file := holder(path)).read_bytes()
    for size in {*range(0, len(data), 41), len(data) - 9, len(data) - 4, len(data) - 1}:
        file.write_bytes(data[:size])
        with pytest.raises(DataError, match=file.name):
            read_image(path)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".mha"])
def test_the_message_says_how_much_is_there(tmp_path, ending):
    array = np.random.default_rng(0).integers(0, 256, (40, 50, 50), np.uint8)
    path = save(array, tmp_path / f"x{ending}", True)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * 0.617)])
    with pytest.raises(DataError, match="ends after 61% of its voxels"):
        read_image(path)


@pytest.mark.parametrize("ending", [".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr"])
def test_a_changed_bit_in_compressed_data_is_refused(tmp_path, ending):
    path = save(noise(), tmp_path / f"x{ending}", True)
    for offset in (-300, -200, -100, -20, -3):
        flip_bit(holder(path), offset)
        with pytest.raises(DataError, match=r"damaged|ends"):
            read_image(path)
        flip_bit(holder(path), offset)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"/annex/objects/MD5E-s1", "git-annex"),
        (b"<!DOCTYPE html>", "web page"),
        (bytes(999), "damaged"),
        (gzip.compress(gzip.compress(b"x"), mtime=0)[:-8], "twice"),
    ],
    ids=range(6),
)
def test_files_that_are_not_the_data(tmp_path, contents, cause):
    (tmp_path / "x.nii.gz").write_bytes(contents)
    with pytest.raises(DataError, match=f"x.nii.gz .*{cause}"):
        read_image(tmp_path / "x.nii.gz")


def test_paths_that_are_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe.nii")
    (tmp_path / "link.nii").symlink_to("gone")
    save(noise(), tmp_path / "x.nii.gz")
    save(noise(), tmp_path / "y.mhd").with_suffix(".raw").unlink()
    causes = {"pipe.nii": "ordinary", "link.nii": "link to gone", "x.nii": "mean x.nii.gz"}
    for name, cause in (causes | {"y.mhd": "y.raw, which is missing"}).items():
        with pytest.raises(DataError, match=cause):
            read_image(tmp_path / name)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_false_size_is_refused_before_memory_is_taken(tmp_path, pack):
    path = save(noise((100, 100, 100)), tmp_path / "x.nii")
    patch_header(path, dim=[3, 1000, 1000, 400, 1, 1, 1, 1])
    path.write_bytes(pack(path.read_bytes()))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="ends after 0%"):
            read_image(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("ending", [*VOLUMES, ".png", ".jpg", ".tif"])
def test_the_voxel_limit_can_be_raised(tmp_path, ending):
    path = save(noise((7, 9), np.uint8), tmp_path / f"x{ending}")
    with pytest.raises(DataError, match=r"63 voxels.*max_voxels"):
        read_image(path, max_voxels=62)
    assert read_image(path, max_voxels=63).GetSize() == (9, 7)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("order", "<>")
def test_nifti_versions_and_byte_orders(tmp_path, kind, order):
    image = nifti(noise(), kind, order)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 99))
    image.to_filename(tmp_path / "x.nii.gz")
    assert_same(read_image(tmp_path / "x.nii.gz"), as_image(noise(), origin=(0, 0, 0)))


@pytest.mark.parametrize(("slope", "expected"), [(0.5, (0.5, -9)), (0, (1, 0)), (np.nan, (1, 0))])
def test_nifti_scaling_reaches_every_channel(tmp_path, slope, expected):
    array = noise((*SHAPE, 2))
    path = patch_header(save(array, tmp_path / "x.nii"), scl_slope=slope, scl_inter=-9)
    np.testing.assert_array_equal(voxels(path), array * expected[0] + expected[1])


def test_nifti_qform_units_colour_members_and_neighbours(tmp_path):
    truth = as_image(noise(), direction=OBLIQUE * (-1, 1, 1))
    path = patch_header(save(truth, tmp_path / "x.nii"), sform_code=0)
    assert_same(read_image(path), truth)
    data = path.read_bytes()
    assert read_image(patch_header(path, xyzt_units=3)).GetSpacing()[2] == pytest.approx(0.002)
    with pytest.raises(DataError, match="in metres"):
        read_image(patch_header(path, xyzt_units=1))
    save(noise(seed=5), path)
    (tmp_path / "x.nii.gz").write_bytes(gzip.compress(data[:500]) + gzip.compress(data[500:]))
    assert_same(read_image(tmp_path / "x.nii.gz"), truth)
    colours = noise((*SHAPE, 3), np.uint8)
    nifti(colours.view([(c, "u1") for c in "RGB"])[..., 0]).to_filename(path)
    np.testing.assert_array_equal(voxels(path), colours)


@pytest.mark.parametrize(
    ("fields", "doubt"),
    [
        ({"srow_x": [-0.7, 0, 0, 50]}, "disagree"),
        ({"sform_code": 0, "qform_code": 0}, "orientation is unknown"),
        ({"qform_code": 0, "pixdim": [1] * 8}, "by its pixdim"),
        ({"qform_code": 0, "srow_y": [0, -0.9, 0.2, 20]}, "right angle"),
    ],
)
def test_doubtful_nifti_headers(tmp_path, fields, doubt):
    with pytest.warns(DataWarning, match=doubt):
        array = voxels(patch_header(save(noise(), tmp_path / "x.nii"), **fields))
    np.testing.assert_array_equal(array, noise())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"srow_x": [0.7, 0, 0, -11]}, "left and right"),
        ({"srow_x": [0.7, 0, 0, -11], "srow_y": [0, 0.9, 0, 20]}, "left and right"),
        ({"sform_code": 0, "pixdim": [1, 0.7, 0, 2, 0, 0, 0, 0]}, "pixdim"),
        ({"sform_code": 0, "pixdim": [1, -0.7, 1, 2, 0, 0, 0, 0]}, "pixdim"),
    ],
)
def test_ambiguous_nifti_headers(tmp_path, fields, cause):
    with pytest.raises(DataError, match=cause):
        read_image(patch_header(save(noise(), tmp_path / "x.nii"), **fields))


def test_nifti_that_cannot_be_used(tmp_path):
    for array, cause in (noise(dtype=np.complex64), "complex"), (noise((2, 2, *SHAPE)), "shape"):
        nifti(array).to_filename(tmp_path / "x.nii")
        with pytest.raises(DataError, match=cause):
            read_image(tmp_path / "x.nii")
    with pytest.raises(DataError, match="impossible geometry"):
        read_image(patch_header(save(noise(), tmp_path / "x.nii"), srow_x=0))


@pytest.mark.parametrize(("unit", "mm"), [("µm", 1e-3), ("microns", 1e-3), ("cm", 10), ("m", 1e3)])
def test_nrrd_units_spaces_and_encodings(tmp_path, unit, mm):
    (tmp_path / "x.nrrd").write_bytes(
        "NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 9 7 5\nendian: big\n"
        "space directions: (1,0,0) (0,2,0) (0,0,3)\nspace origin: (4,5,6)\nencoding: bzip2\n"
        f'space units: "{unit}" "{unit}" "{unit}"\n\n'.encode()
        + bz2.compress(noise().astype(">i2").tobytes())
    )
    spacing, origin = mm * np.array([[1.0, 2, 3], [-4, -5, 6]])
    truth = as_image(noise(), spacing, origin, np.diag([-1.0, -1, 1]))
    assert_same(read_image(tmp_path / "x.nrrd"), truth)


def test_units_that_are_no_lengths(tmp_path):
    def write(unit):
        header = {"space": "LPS", "space directions": np.eye(3), "space units": [unit] * 3}
        nrrd.write(str(tmp_path / "x.nrrd"), noise().T, header)
        return tmp_path / "x.nrrd"

    assert [read_scan(Source(write(unit))).has_spacing for unit in ("mm", "pixel")] == [True, False]
    with pytest.raises(DataError, match="unknown unit 'furlong'"):
        read_image(write("furlong"))


def test_nrrd_without_directions_agrees_with_simpleitk(tmp_path):
    header = {"spacings": [1, 2, 3], "axis mins": [4, 5, 6], "encoding": "ascii"}
    nrrd.write(str(tmp_path / "x.nrrd"), noise().T, header)
    with pytest.warns(DataWarning, match="orientation is unknown"):
        assert_same(read_image(tmp_path / "x.nrrd"), sitk.ReadImage(tmp_path / "x.nrrd"))
    assert not read_scan(Source(tmp_path / "x.nrrd")).has_orientation
    path = patch_header(save(noise(), tmp_path / "x.nii"), sform_code=0, qform_code=0)
    assert not read_scan(Source(path)).has_orientation


@pytest.mark.parametrize("skip", [-1, 7])
def test_metaimage_byte_order_and_header_size(tmp_path, skip):
    (tmp_path / "x.raw").write_bytes(b"leading" + noise().astype(">i2").tobytes())
    (tmp_path / "x.mhd").write_text(
        f"NDims = 3\nDimSize = 9 7 5\nElementSize = 1 2 3\nHeaderSize = {skip}\n"
        "ElementByteOrderMSB = True\nElementType = MET_SHORT\nElementDataFile = x.raw\n"
    )
    assert_same(read_image(tmp_path / "x.mhd"), as_image(noise(), (1, 2, 3), (0, 0, 0)))


def test_metaimage_intensities_are_rescaled(tmp_path):
    path = save(noise(), tmp_path / "x.mhd")
    fields = "ElementToIntensityFunctionSlope = 0.5\nElementToIntensityFunctionOffset = -9\n"
    path.write_text(path.read_text().replace("ElementType", fields + "ElementType"))
    np.testing.assert_array_equal(voxels(path), noise() * 0.5 - 9)


def test_metaimage_headers_that_mislead(tmp_path):
    path = save(noise(), tmp_path / "x.mhd", spacing=(0.5, 1, 2))
    text = path.read_text()
    path.write_text(text.replace("0.5", "0,5"))
    with pytest.raises(DataError, match="ElementSpacing"):
        read_image(path)
    path.write_text(text.replace("MET_SHORT", "MET_UCHAR"))
    with pytest.raises(DataError, match="315 bytes more"):
        read_image(path)


@pytest.mark.parametrize("ending", [".png", ".tif"])
def test_masks_of_every_depth(tmp_path, ending):
    mask = classes((7, 9))
    image = save(noise((7, 9), np.uint8), tmp_path / "x.jpg")
    palette = Image.fromarray(mask)
    palette.putpalette([0, 0, 0, 200, 9, 9, 9, 200, 9])
    for picture, truth in [
        (Image.fromarray(mask > 0), mask > 0),
        (Image.fromarray(mask * np.uint16(1000)), mask * np.uint16(1000)),
        *((Image.fromarray(mask).convert(mode), mask) for mode in ("RGB", "RGBA", "LA")),
        (palette, mask),
    ]:
        picture.save(path := tmp_path / f"mask{ending}", dpi=(300, 300))
        np.testing.assert_array_equal(load_case(Case("a", image, path)).label[0], truth)
    np.testing.assert_array_equal(voxels(path), palette.convert("RGB"))  # as an image
    palette.convert("RGB").save(path)
    with pytest.raises(DataError, match="in colour"):
        load_case(Case("a", image, path))


@pytest.mark.parametrize("ending", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pictures_keep_depth_colour_and_spacing(tmp_path, ending, dtype):
    for shape in ((7, 9), (7, 9, 3)):
        array = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)
        image = sitk.GetImageFromArray(array, isVector=len(shape) == 3)
        image.SetSpacing((0.5, 0.25))
        assert_same(read_image(save(image, tmp_path / f"x{ending}")), image)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_a_tiled_tiff_keeps_its_depth(tmp_path, dtype):
    array = noise((16, 16), dtype) * 200
    Image.fromarray(array).save(path := tmp_path / "x.tif")
    data = path.read_bytes()
    # One strip of 16×16 is one tile: only the tags differ. PlanarConfiguration gives way.
    for strip, tile in ((273, 324), (279, 325), (278, 323)):
        data = data.replace(struct.pack("<HH", strip, 4), struct.pack("<HH", tile, 4), 1)
    planar, width = struct.pack("<HHII", 284, 3, 1, 1), struct.pack("<HHII", 322, 3, 1, 16)
    assert planar in data
    path.write_bytes(data.replace(planar, width, 1))
    np.testing.assert_array_equal(voxels(path), array)


def test_tiff_stacks(tmp_path):
    path = save(noise(dtype=np.float32), tmp_path / "x.tif")
    np.testing.assert_array_equal(voxels(path), noise(dtype=np.float32))
    first, *rest = map(Image.fromarray, noise((4, 7, 9), np.uint8))
    first.save(path, save_all=True, append_images=rest, description="ImageJ=1\nchannels=3\n")
    with pytest.raises(DataError, match="hyperstack"):
        read_image(path)
    first.save(path, save_all=True, append_images=[first.resize((3, 3))])
    with pytest.raises(DataError, match="different sizes"):
        read_image(path)


@pytest.mark.parametrize("ending", [".png", ".jpg", ".tif"])
def test_damaged_pictures(tmp_path, ending):
    path = tmp_path / f"x{ending}"
    Image.fromarray(noise((64, 64), np.uint8)).save(path, compression="tiff_adobe_deflate")
    data = path.read_bytes()
    for share in (0.02, 0.5, 0.97):
        path.write_bytes(data[: int(len(data) * share)])
        with pytest.raises(DataError, match=path.name):
            read_image(path)
    if ending != ".jpg":  # JPEG has no checksum
        path.write_bytes(data)
        flip_bit(path, len(data) // 2)
        with pytest.raises(DataError, match="damaged"):
            read_image(path)


@pytest.mark.parametrize("shape", [(5, 7, 9), (20, 64, 64)])
def test_a_file_copied_as_text_is_refused(tmp_path, shape):
    nifti(noise(shape)).to_filename(path := tmp_path / "x.nii")
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    with pytest.raises(DataError, match="copied as text"):
        read_image(path)


def test_a_little_more_data_than_described_is_refused_unless_it_is_padding(tmp_path):
    path = save(noise(), tmp_path / "x.nii")
    data = path.read_bytes()
    with pytest.raises(DataError, match="315 bytes more"):
        read_image(patch_header(path, datatype=2, bitpix=8))
    path.write_bytes(data.ljust(1024, b"\0"))
    assert_same(read_image(path), as_image(noise()))
