"""Microscope stacks: their axes and voxel size, by tags and by side files."""

import json
import zlib

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from segloader import DataError, DataWarning
from segloader.cache.store import Store
from segloader.images.formats import tiff
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from segloader.io import Case, load_case, read_image, write_image
from tests.files import as_image, assert_same, classes, noise

MM = (0.002, 0.0004, 0.0005)
WRITERS = {
    "imagej": {"imagej": True, "resolution": (2, 2.5), "unit": "\\u00B5m", "spacing": 2},
    "ome": {"ome": True, "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2},
    "shaped": {},
}


def save(path, array, writer="shaped", axes=None, how=None, **changes):
    metadata = WRITERS[writer] | changes | ({"axes": axes} if axes else {})
    how = {"photometric": "minisblack"} | (how or {})
    how |= {key: metadata.pop(key) for key in ("imagej", "ome", "resolution") if key in metadata}
    tifffile.imwrite(path, array, metadata=metadata, **how)
    return path


def load(path, label=None):
    return load_case(Case("a", path, label))


@pytest.mark.parametrize(
    ("writer", "axes"),
    [
        *(("imagej", axes) for axes in ("YX", "ZYX", "CYX", "ZCYX")),
        *(("ome", axes) for axes in ("YX", "ZYX", "CYX", "ZCYX", "CZYX")),
        *(("shaped", axes) for axes in ("CYX", "ZCYX", "CZYX")),
    ],
)
def test_pages_become_channels_and_slices(tmp_path, writer, axes):
    truth = noise((5 if "Z" in axes else 1, 7, 9, 2 if "C" in axes else 1), np.uint16)
    stored = np.einsum(f"ZYXC->{axes}", truth)
    volume = load(save(tmp_path / "x.tif", stored, writer, axes))
    np.testing.assert_array_equal(volume.image, truth)
    spacing = (1, 1, 1) if writer == "shaped" else MM if "Z" in axes else (1, *MM[1:])
    assert volume.spacing == pytest.approx(spacing)


@pytest.mark.parametrize(
    ("writer", "changes", "spacing"),
    [
        ("imagej", {"unit": "nm"}, (2e-6, 4e-7, 5e-7)),
        ("imagej", {"unit": "micron", "zunit": "mm", "spacing": -3}, (3, *MM[1:])),
        ("ome", {"PhysicalSizeZUnit": "nm", "PhysicalSizeXUnit": "mm"}, (2e-6, MM[1], 0.5)),
    ],
)
def test_units(tmp_path, writer, changes, spacing):
    path = save(tmp_path / "x.tif", noise(), writer, "ZYX", **changes)
    assert load(path).spacing == pytest.approx(spacing)


def test_ome_planes_in_any_order_and_sets_of_several_files(tmp_path):
    def ome(entries, channels):
        text = (
            '<OME xmlns="x" UUID="me"><Image><Pixels DimensionOrder="XYZCT" SizeZ="3" '
            f'SizeC="{channels}" SizeT="1" SizeY="7" SizeX="9">'
            f"{entries}</Pixels></Image></OME>"
        )
        how = {"description": text, "metadata": None, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / "x.tif", noise((3, 7, 9)), **how)
        return load(tmp_path / "x.tif").image[..., 0]

    backwards = "".join(f'<TiffData IFD="{2 - z}" FirstZ="{z}"/>' for z in range(3))
    np.testing.assert_array_equal(ome(backwards, 1), noise((3, 7, 9))[::-1])
    split = "".join(
        f'<TiffData FirstC="{c}" PlaneCount="3"><UUID FileName="{file}.tif">{file}</UUID>'
        "</TiffData>"
        for c, file in enumerate(["other", "me"])
    )
    np.testing.assert_array_equal(ome(split, 2), noise((3, 7, 9)))
    tifffile.imwrite(tmp_path / "other.tif", noise((3, 7, 9), seed=1), photometric="minisblack")
    np.testing.assert_array_equal(ome(split, 2), noise((3, 7, 9)))
    with pytest.raises(DataError, match="do not make whole stacks"):
        ome('<TiffData PlaneCount="2"/><TiffData IFD="2" FirstC="1"/>', 2)


@pytest.mark.parametrize("writer", WRITERS)
def test_time_is_warned_of_or_refused(tmp_path, writer):
    array, path = noise((2, 5, 7, 9)), tmp_path / "x.tif"
    with pytest.warns(DataWarning, match="2 frames become 2 channels"):
        volume = load(save(path, array, writer, "TZYX"))
    np.testing.assert_array_equal(volume.image, np.moveaxis(array, 0, -1))
    with pytest.warns(DataWarning, match="5 frames become slices"):
        volume = load(save(path, array[0], writer, "TYX"))
    np.testing.assert_array_equal(volume.image[..., 0], array[0])
    with pytest.raises(DataError, match="Save each frame"):
        load(save(path, noise((2, 2, 2, 7, 9)), writer, "TZCYX"))


def test_what_cannot_be_known_is_refused(tmp_path):
    with pytest.raises(DataError, match="without naming its axes"):
        load(save(path := tmp_path / "x.tif", noise((2, 5, 7, 9))))
    scan = read_scan(Source(save(path, noise(), "imagej", "ZYX", unit="pixel")))
    assert scan.grid.spacing == (2, 0.4, 0.5) and not scan.has_spacing
    with pytest.raises(DataError, match="unknown unit 'cubit'"):
        load(save(path, noise(), "imagej", "ZYX", unit="cubit"))
    with pytest.raises(DataError, match=r"incomplete.*x\.json"):
        load(save(path, noise(), "shaped", "ZYX", ome=True, PhysicalSizeX=2))
    (tmp_path / "x.json").write_text('{"spacing": [3, 2, 1]}')
    assert load(path).spacing == (3, 2, 1)
    tifffile.imwrite(path, noise(), description='<OME><Image Name="a&b"></OME>', metadata=None)
    with pytest.raises(DataError, match="description is broken"):
        load(path)
    with tifffile.TiffWriter(path, ome=True) as file:
        for _ in range(2):
            file.write(noise())
    with pytest.raises(DataError, match="2 separate images"):
        load(path)


def test_a_label_takes_its_images_spacing(tmp_path):
    image = save(tmp_path / "x.tif", noise(), "imagej", "ZYX")
    volume = load(image, save(tmp_path / "y.tif", classes()))
    assert volume.spacing == pytest.approx(MM)
    np.testing.assert_array_equal(volume.label, classes())
    label = save(tmp_path / "y.tif", classes(), "imagej", "ZYX", unit="cubit")
    assert load(image, label).spacing == pytest.approx(MM)


def test_the_cache_sees_a_side_file_appear_change_and_go(tmp_path):
    case = Case("a", save(tmp_path / "a_0000.tif", noise()), save(tmp_path / "b.tif", classes()))
    side = tmp_path / "a.json"
    for spacing in (None, (3, 2, 1), (4, 2, 1), None):
        side.write_text(json.dumps({"spacing": spacing})) if spacing else side.unlink(True)
        (summary,) = Store([case], cache=tmp_path / "cache").summaries
        assert summary.file_grid.spacing == (spacing or (1, 1, 1))


@pytest.mark.parametrize("text", ['{"spacing": [1, 2]}', '{"spacing": [1, 0, 1]}', '{"spacing": ['])
def test_a_bad_side_file_is_named(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(DataError, match=r"side file a\.json"):
        load(save(tmp_path / "a.tif", noise()))


def test_side_files_about_other_things_and_against_the_tags(tmp_path):
    path = save(tmp_path / "a.tif", noise(), "ome", "ZYX")
    (tmp_path / "a.json").write_text('{"shapes": []}')
    assert load(path).spacing == pytest.approx(MM)
    (tmp_path / "a.json").write_text('{"spacing": [3, 2, 1]}')
    assert load(path).spacing == (3, 2, 1)


def test_only_a_print_size_has_dots_per_inch(tmp_path):
    def dots(writer, **how):
        path = save(tmp_path / "x.tif", noise((7, 9)), writer, how=how)
        return read_scan(Source(path)).dots_per_inch

    assert dots("shaped", resolution=(300, 300)) == 300
    assert dots("shaped") is dots("imagej") is dots("shaped", resolution=(9e4, 9e4)) is None


def test_a_lookup_table_does_not_colour_a_microscopes_intensities(tmp_path):
    table = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    how = {"photometric": "palette", "colormap": table}
    volume = load(save(tmp_path / "x.tif", noise(dtype=np.uint8), "imagej", "ZYX", how))
    np.testing.assert_array_equal(volume.image, noise(dtype=np.uint8)[..., None])


@pytest.mark.parametrize(
    ("array", "how"),
    [
        (noise(dtype=np.float64), {}),
        (noise(dtype=np.int64), {"compression": "zlib", "byteorder": ">"}),
        (noise((5, 7, 9, 5), np.uint16), {"planarconfig": "contig", "tile": (16, 16)}),
        (noise(dtype=np.float64), {"compression": "lzw"}),
        (
            noise((5, 7, 9, 3), np.uint16),
            {"photometric": "rgb", "compression": "lzw", "tile": (16, 16)},
        ),
        (noise(), {"imagej": True, "truncate": True, "byteorder": ">"}),
    ],
)
def test_rarer_layouts(tmp_path, array, how):
    axes = "ZYXS"[: array.ndim]
    path = save(tmp_path / "x.tif", array, axes=axes, how=how)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read_image(path)), array)


def test_a_strip_that_unpacks_without_end_is_refused(tmp_path):
    strip = zlib.compress(bytes(70 << 20), 1)
    how = {"shape": (7, 9), "dtype": "u1", "compression": "zlib"}
    tifffile.imwrite(tmp_path / "x.tif", iter([strip]), **how)
    with pytest.raises(DataError, match="damaged"):
        read_image(tmp_path / "x.tif")


def test_a_written_stack_keeps_its_spacing(tmp_path):
    image = as_image(noise(), origin=(0, 0, 0))
    write_image(image, path := tmp_path / "x.tif")
    assert_same(read_image(path), image)
    assert sitk.ReadImage(path).GetSpacing()[:2] == pytest.approx(image.GetSpacing()[:2])


@pytest.mark.parametrize("writer", [*WRITERS, "side file"])
@pytest.mark.parametrize("shape", [(7, 9), (3, 7, 9)])
def test_a_prediction_lies_on_its_scan_for_us_and_for_itk(tmp_path, writer, shape):
    if writer == "side file":
        (tmp_path / "x.json").write_text('{"spacing": [3, 2, 1]}')
        writer = "shaped"
    like = save(tmp_path / "x.tif", classes(shape), writer, "ZYX"[-len(shape) :])
    scan = read_scan(Source(like))
    tiff.write_array(scan.voxels[0], scan.grid, path := tmp_path / "y.tif", like)
    assert_same(sitk.ReadImage(path), sitk.ReadImage(like))
    assert read_scan(Source(path)).grid.spacing == pytest.approx(scan.grid.spacing)


def test_pages_that_were_written_one_by_one_are_slices(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as file:
        for plane in noise():
            file.write(plane)
    np.testing.assert_array_equal(load(path).image[..., 0], noise())


@pytest.mark.parametrize("truncate", [False, True])
def test_a_cut_imagej_stack_is_not_read_as_one_slice(tmp_path, truncate):
    path = save(tmp_path / "x.tif", noise((5, 70, 90)), "imagej", "ZYX", {"truncate": truncate})
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(DataError, match=r"ends before|claims 5 pages"):
        load(path)


def test_a_missing_strip_is_not_filled_with_zeros(tmp_path):
    path = save(tmp_path / "x.tif", noise((8, 9)), how={"rowsperstrip": 4, "compression": "zlib"})
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages.first.tags["ImageLength"].overwrite(16)
    with pytest.raises(DataError, match="where all its pixels are"):
        load(path)


def test_pages_whose_palettes_differ_are_refused(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "x.tif") as file:
        for colour in ([257, 0, 0], [0, 257, 0]):
            table = np.outer(colour, np.arange(256)).astype(np.uint16)
            file.write(classes((7, 9)), photometric="palette", colormap=table)
    with pytest.raises(DataError, match="palettes differ"):
        read_scan(Source(path, is_label=True))


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_other_colours_become_rgb(tmp_path, mode):
    picture = Image.fromarray(noise((7, 9, 3), np.uint8)).convert(mode)
    picture.save(tmp_path / "x.tif")
    np.testing.assert_array_equal(load(tmp_path / "x.tif").image[0], picture.convert("RGB"))
