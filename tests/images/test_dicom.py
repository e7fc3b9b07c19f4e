import gzip
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning
from segloader.images.formats import dicom
from segloader.images.formats.dicom import files as dicom_files
from segloader.images.formats.dicom import headers
from segloader.images.reading import read_scan
from segloader.images.scan import Source
from segloader.io import Case, load_case, read_image
from tests.files import OBLIQUE, as_image, assert_same, noise, write_series


@pytest.mark.parametrize("rle", [False, True])
def test_slices_are_ordered_by_position_and_each_rescaled(tmp_path, rle):
    slopes = [1, 2, 400, 0.5, 1]

    def rescale(one, z):
        one.RescaleSlope, one.RescaleIntercept = slopes[z], -1024 + z

    axes = tuple(OBLIQUE.T[:2].ravel())
    write_series(tmp_path, noise(), axes=axes, step=OBLIQUE[:, 2] * 2, rle=rle, edit=rescale)
    (tmp_path / "notes.txt").write_text("not a slice")
    (tmp_path / ".DS_Store").write_bytes(bytes(9))
    truth = np.stack([plane * float(slopes[z]) - 1024 + z for z, plane in enumerate(noise())])
    assert_same(read_image(tmp_path), as_image(truth, direction=OBLIQUE))


def test_ct_stays_in_sixteen_bits(tmp_path):
    stored = noise(dtype=np.uint16)
    write_series(tmp_path, stored, edit=lambda one, z: setattr(one, "RescaleIntercept", -1024))
    image = load_case(Case("a", tmp_path)).image[..., 0]
    np.testing.assert_array_equal(image, stored.astype(np.int16) - 1024, strict=True)


def test_a_single_slice_stays_in_its_plane(tmp_path):
    (path,) = write_series(tmp_path, noise((1, 7, 9)), axes=(0, 1, 0, 0, 0, -1))
    image = load_case(Case("a", path)).image[..., 0]
    np.testing.assert_array_equal(image, noise((1, 7, 9))[:, ::-1])


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("SeriesInstanceUID", "1.2.4", "2 series"),
        ("ImagePositionPatient", [11, -20, 33], "same position"),
        ("ImagePositionPatient", [11, -20, 35.5], "unevenly spaced"),
        ("ImagePositionPatient", [14, -20, 35], "shifted"),
        ("ImagePositionPatient", None, "no position"),
        ("ImageOrientationPatient", [0, 1, 0, 0, 0, -1], "stray images"),
        ("PixelSpacing", [1, 1], "spacing"),
        ("NumberOfFrames", 2, "multi-frame"),
        ("ImageType", ["ORIGINAL", "PRIMARY", "MOSAIC"], "mosaic"),
        ("Rows", 60000, "ends before"),
    ],
)
def test_one_odd_slice(tmp_path, name, value, cause):
    write_series(tmp_path, noise(), edit=lambda one, z: z == 2 and setattr(one, name, value))
    with pytest.raises(DataError, match=cause):
        read_image(tmp_path)


def test_a_missing_slice(tmp_path):
    write_series(tmp_path, noise())[1].unlink()
    with pytest.raises(DataError, match=r"missing.* 4 mm, but others are 2 mm"):
        read_image(tmp_path)


def test_a_long_gap_does_not_make_the_short_ones_duplicates(tmp_path):
    def move(one, z):
        one.ImagePositionPatient = [11, -20, 2 * z + 400 * (z > 2)]

    write_series(tmp_path, noise(), edit=move)
    with pytest.raises(DataError, match=r"missing.* 402 mm, but others are 2 mm"):
        read_image(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("rle", [False, True])
def test_a_truncated_last_slice_is_not_just_left_out(tmp_path, rle):
    path = write_series(tmp_path, noise(), rle=rle)[-1]
    data = path.read_bytes()
    for size in [*range(0, len(data), 13), len(data) - 1]:
        size = min(size, len(data) - 9) if rle else size  # an end marker follows its pixels
        path.write_bytes(data[:size])
        with pytest.raises(DataError, match=path.name):
            read_image(tmp_path)


def test_a_tilted_stack_keeps_its_true_positions(tmp_path):
    write_series(tmp_path, noise(), step=(0, 0.5, 2))
    with pytest.warns(DataWarning, match="14.0°.*gantry"):
        image = read_image(tmp_path)
    assert image.TransformIndexToPhysicalPoint((0, 0, 4)) == pytest.approx((11, -18, 39))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), noise())


@pytest.mark.parametrize("start", [b"\xff" * 200, b"Access denied. " * 12])
@pytest.mark.parametrize("end", [0, -1])
def test_an_overwritten_end_slice_is_not_just_left_out(tmp_path, start, end):
    path = write_series(tmp_path, noise())[end]
    (tmp_path / "LICENSE").write_text("not a slice")
    assert_same(read_image(tmp_path), as_image(noise()))
    path.write_bytes(start + path.read_bytes()[len(start) :])
    with pytest.raises(DataError, match=f"{path.name}, which is named like a slice"):
        read_image(tmp_path)


@pytest.mark.parametrize("rle", [False, True])
@pytest.mark.parametrize(("dtype", "lowest"), [(np.uint16, 0), (np.int16, -2048)])
def test_monochrome1_is_inverted_within_its_stored_bits(tmp_path, rle, dtype, lowest):
    values = {"PhotometricInterpretation": "MONOCHROME1", "BitsStored": 12, "HighBit": 11}
    stored = np.random.default_rng(0).integers(lowest, lowest + 4096, (5, 7, 9)).astype(dtype)
    write_series(tmp_path, stored, rle=rle, edit=lambda h, z: h.update(values | {"Modality": "MR"}))
    assert_same(read_image(tmp_path), as_image(2 * lowest + 4095 - stored))
    write_series(tmp_path, stored, rle=rle, edit=lambda h, z: h.update(values))
    with pytest.raises(DataError, match="CT or PET marked MONOCHROME1"):
        read_image(tmp_path)


@pytest.mark.parametrize("kind", ["US", "OW"])
def test_a_modality_lookup_table_is_applied(tmp_path, kind):
    entries = np.arange(100, dtype="<u2") ** 2

    def tabulate(one, z):
        one.ModalityLUTSequence = [table := pydicom.Dataset()]
        table.add_new("LUTDescriptor", "US", [100, 20, 16])
        table.add_new("LUTData", kind, entries.tolist() if kind == "US" else entries.tobytes())

    write_series(tmp_path, stored := noise(dtype=np.uint16), edit=tabulate)
    assert_same(read_image(tmp_path), as_image((stored.clip(20, 119) - 20) ** 2))


def test_slices_without_a_pixel_spacing_are_refused(tmp_path):
    write_series(tmp_path, noise(), edit=lambda one, z: one.pop("PixelSpacing"))
    with pytest.raises(DataError, match="no PixelSpacing"):
        read_image(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        *("MR_small_RLE", "MR_small_bigendian", "MR_small_jp2klossless", "693_J2KI", "image_dfl"),
        *("MR_small_jpeg_ls_lossless", "JPGExtended", "SC_rgb_jpeg_gdcm"),
        *("ExplVR_BigEnd", "SC_rgb_jls_lossy_line", "examples_palette", "SC_rgb_jpeg_dcmtk"),
    ],
)
def test_pydicoms_samples_agree_with_simpleitk(name):
    path = Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm"
    ours, truth = map(
        sitk.GetArrayFromImage, (read_scan(Source(path)).to_image(), sitk.ReadImage(path))
    )
    rounding = 3 * (name in ("SC_rgb_jpeg_dcmtk", "JPGExtended"))
    np.testing.assert_allclose(ours.squeeze(), truth.squeeze(), rtol=0, atol=rounding)


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_belies_its_transfer_syntax_agrees_with_pydicom():
    path = Path(pydicom.__file__).parent / "data/test_files/SC_rgb_jpeg.dcm"
    ours = np.moveaxis(read_scan(Source(path)).voxels[:, 0], 0, -1)
    np.testing.assert_allclose(ours, pydicom.dcmread(path).pixel_array, rtol=0, atol=3)


def test_the_series_names_each_slice_in_order(tmp_path):
    stated = {"FrameOfReferenceUID": "1.7", "PatientID": "anna"}
    paths = write_series(tmp_path, noise(), edit=lambda one, z: one.update(stated))
    series = read_scan(Source(tmp_path)).series
    assert (series.uid, series.frame_of_reference) == ("1.2.3", "1.7")
    assert (series.patient, series.modality) == ("anna", "CT")
    assert [(one.path, one.sop_instance, one.number) for one in series.frames] == [
        (path, f"1.2.3.{z + 1}", None) for z, path in enumerate(paths)
    ]


def gzipped(path, *, keep=False):
    packed = path.with_name(path.name + ".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    if not keep:
        path.unlink()
    return packed


@pytest.mark.parametrize("rle", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_gzipped_slices(tmp_path, monkeypatch, rle, streamed):
    if streamed:
        monkeypatch.setattr(dicom_files, "_IN_MEMORY", 200)
    paths = write_series(tmp_path, noise((5, 30, 30)), rle=rle)
    gzipped(paths[0], keep=True)
    packed = [gzipped(path) for path in paths[2:]]
    assert_same(read_image(tmp_path), as_image(noise((5, 30, 30))))
    np.testing.assert_array_equal(dicom.read(Source(packed[0])).voxels[0, 0], noise((5, 30, 30))[2])
    data = packed[-1].read_bytes()
    for damaged in (data[:1], data[:20], data[:-3], data[:-8] + bytes(8)):
        packed[-1].write_bytes(damaged)
        with pytest.raises(DataError, match=packed[-1].name):
            read_image(tmp_path)


def test_a_gzipped_file_may_not_unpack_to_any_size(tmp_path, monkeypatch):
    monkeypatch.setattr(dicom_files, "_IN_MEMORY", 200)
    monkeypatch.setattr(dicom_files, "_HEADER", 2000)
    (path,) = write_series(tmp_path, noise((1, 7, 9)))
    path.write_bytes(path.read_bytes() + bytes(10_000))
    gzipped(path)
    with pytest.raises(DataError, match="unpacks to more than"):
        read_image(tmp_path, max_voxels=100)


def test_a_fault_of_the_readers_own_is_not_blamed_on_the_file(tmp_path, monkeypatch):
    write_series(tmp_path, noise())
    monkeypatch.setattr(headers, "FrameLayout", None)
    with pytest.raises(TypeError):
        dicom.read(Source(tmp_path))


def ultrasound(folder, *regions, spacing=None):
    """Each region is its format, its unit along x, and its steps along x and y."""

    def edit(one, z):
        one.SOPClassUID, one.Modality = pydicom.uid.UltrasoundImageStorage, "US"
        del one.ImagePositionPatient, one.ImageOrientationPatient
        one.PixelSpacing = spacing
        one.SequenceOfUltrasoundRegions = [pydicom.Dataset() for _ in regions]
        for item, region in zip(one.SequenceOfUltrasoundRegions, regions, strict=True):
            item.RegionDataType, item.PhysicalUnitsYDirection = 1, 3
            item.RegionSpatialFormat, item.PhysicalUnitsXDirection = region[:2]
            item.PhysicalDeltaX, item.PhysicalDeltaY = region[2:]

    return write_series(folder, noise((1, 7, 9)), edit=edit)[0]


VIEW, ZOOMED, M_MODE = (1, 3, 0.02, 0.03), (1, 3, 0.01, 0.01), (2, 4, 0.004, 0.05)


@pytest.mark.parametrize(
    ("regions", "stated", "spacing", "warning"),
    [
        ([VIEW], None, (0.3, 0.2), None),
        ([M_MODE, VIEW, VIEW], None, (0.3, 0.2), None),
        ([(1, 3, 0.02, -0.03)], None, (0.3, 0.2), None),
        ([M_MODE], None, (1, 1), "in pixels"),
        ([(1, 3, 0.0, np.nan)], None, (1, 1), "in pixels"),
        ([VIEW, ZOOMED], None, (1, 1), "in pixels"),
        ([VIEW], [0.3, 0.2], (0.3, 0.2), None),
    ],
)
def test_ultrasound_regions(tmp_path, regions, stated, spacing, warning):
    source = Source(ultrasound(tmp_path, *regions, spacing=stated))
    scan = read_scan(source)
    assert scan.grid.spacing == pytest.approx((1, *spacing)) and not scan.placed
    assert scan.has_spacing == (warning is None)
    assert warning in source.warnings[-1] if warning else not source.warnings


def test_an_ultrasound_picture_with_two_pixel_sizes_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"0.5×0.5 mm, but its ultrasound regions say 0.3×0.2"):
        read_image(ultrasound(tmp_path, VIEW, spacing=[0.5, 0.5]))
