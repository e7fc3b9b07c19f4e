import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from segloader import DataError, DataWarning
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
        ("ImageOrientationPatient", [0, 1, 0, 0, 0, -1], "localisers"),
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


def test_reports_beside_the_slices_are_passed_over(tmp_path):
    report = pydicom.dcmread(write_series(tmp_path, noise())[0])
    del report.PixelData, report.Rows
    report.SOPClassUID, report.SeriesInstanceUID = pydicom.uid.BasicTextSRStorage, "1.9"
    report.save_as(tmp_path / "report.dcm", enforce_file_format=True)
    assert_same(read_image(tmp_path), as_image(noise()))


def test_a_tilted_stack_keeps_its_true_positions(tmp_path):
    write_series(tmp_path, noise(), step=(0, 0.5, 2))
    with pytest.warns(DataWarning, match="14.0°.*gantry"):
        image = read_image(tmp_path)
    assert image.TransformIndexToPhysicalPoint((0, 0, 4)) == pytest.approx((11, -18, 39))
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), noise())


def test_a_folder_of_folders(tmp_path):
    write_series(tmp_path / "series", noise())
    with pytest.raises(DataError, match="subfolders"):
        read_image(tmp_path)


@pytest.mark.parametrize("start", [b"\xff" * 200, b"Access denied. " * 12])
@pytest.mark.parametrize("end", [0, -1])
def test_an_overwritten_end_slice_is_not_just_left_out(tmp_path, start, end):
    path = write_series(tmp_path, noise())[end]
    (tmp_path / "LICENSE").write_text("not a slice")
    assert_same(read_image(tmp_path), as_image(noise()))
    path.write_bytes(start + path.read_bytes()[len(start) :])
    with pytest.raises(DataError, match=f"{path.name}, which is named like a slice"):
        read_image(tmp_path)


def test_values_that_differ_from_the_modalitys_are_doubted(tmp_path):
    def invert(one, z):
        one.PhotometricInterpretation = "MONOCHROME1"

    def tabulate(one, z):
        one.ModalityLUTSequence = [table := pydicom.Dataset()]
        table.add_new("LUTDescriptor", "US", [256, 0, 16])
        table.add_new("LUTData", "US", list(range(0, 2560, 10)))

    stored = noise(dtype=np.uint16)
    for edit, doubt, truth in ((invert, "inverted", ~stored), (tabulate, "not applied", stored)):
        write_series(tmp_path, stored, edit=edit)
        with pytest.warns(DataWarning, match=doubt):
            assert_same(read_image(tmp_path), as_image(truth))
