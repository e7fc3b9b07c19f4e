"""The real scans and the odd files that are kept outside the project."""

import json
import warnings

import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile

from segloader import DataError, DataWarning
from segloader.cache.store import Store
from segloader.images.grid import Grid
from segloader.io import Case, load_case, read_cases, read_image

REFUSED = {
    "0.dcm": "mosaic",
    "1.dcm": "mosaic",
    "small.mnc": "does not read",
    "tiny.mnc": "does not read",
    "test1d_ascii.nrrd": "1 of its axes",
    "test_customFields.nrrd": "1 of its axes",
}
DOUBTED = {
    "resampled_anat_moved.nii",  # it holds NaN
    *("example4d.nii.gz", "example_nifti2.nii.gz", "functional.nii"),  # time series
}
FIELD_FILES = [
    "dicom_enhanced_one_file",
    "dicom_rtstruct_as_label",
    "dicom_seg_as_label",
    "dicom_two_blocks_far_apart",
    "dicom_ultrasound_calibrated",
    "freesurfer_mgz",
    "jpeg_held_sideways",
    "jpeg_saved_by_two_programs",
    "mask_as_gif",
    "nifti_heartbeat",
    "nifti_placeholder_sform",
    "numpy_arrays",
    "png_tables_traded",
    "slicer_values_traded",
    "tiff_calibrated_by_imagej",
    "tiff_calibrated_by_ome",
    "tiff_nnunet_sidecar",
]


def check_odd_case(folder):
    expected = json.loads((folder / "expected.json").read_text())
    allowed = {0} | set(map(int, expected.get("label_map", range(expected["num_classes"]))))

    def check(case, summary):
        stray = set(summary.label_values) - allowed
        return f"{case.label} holds {stray}, past num_classes" if stray else None

    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            store = Store(folder / "cases.csv", check=check)
            message = "".join(str(w.message) for w in caught if w.category is DataWarning)
            assert expected["outcome"] != "refused"
        except DataError as error:
            message = str(error)
    message = message.replace(str(folder), "")
    if expected["outcome"] != "reads":
        assert all(name in message for name in expected["names"]), message
        assert any(word in message.lower() for word in expected["any_of"]), message
        return
    assert not message
    volume, truth = load_case(store.cases[0]), np.load(folder / "expected.npz")
    assert [case.id for case in store.cases] == expected["ids"]
    np.testing.assert_allclose(volume.image, truth["image"], rtol=0, atol=1e-3)
    np.testing.assert_array_equal(volume.label, truth["label"])
    np.testing.assert_allclose(volume.spacing, expected["spacing"], rtol=1e-3)


def test_every_odd_file_has_its_outcome(shared):
    found = sorted(shared.glob("odd_files/*/expected.json"))
    assert found
    for path in found:
        try:
            check_odd_case(path.parent)
        except AssertionError as error:
            error.add_note(path.parent.name)
            raise


@pytest.mark.parametrize("name", FIELD_FILES)
def test_a_file_from_the_field_has_its_outcome(shared, name):
    check_odd_case(shared / "field_files" / name)


def test_no_file_from_the_field_is_left_out(shared):
    assert sorted(p.parent.name for p in shared.glob("field_files/*/expected.json")) == FIELD_FILES


def test_microscope_stacks_equal_their_tags(shared):
    paths = sorted(shared.glob("data/hospital/imagej/*.tif"))
    assert len(paths) == 2
    for path in paths:
        volume = load_case(Case("a", path))
        with tifffile.TiffFile(path) as tiff:
            np.testing.assert_array_equal(volume.image[..., 0], tiff.asarray())
            x, y = tiff.pages[0].resolution
            micrometres = tiff.imagej_metadata["spacing"], 1 / y, 1 / x
        np.testing.assert_allclose(np.multiply(volume.spacing, 1000), micrometres, rtol=1e-9)


def test_mgz_agrees_with_nibabel(shared):
    with pytest.warns(DataWarning, match="right angle"):
        image, truth = read_image(path := shared / "data/formats/nibabel/test.mgz"), nib.load(path)
    array = sitk.GetArrayFromImage(image)
    np.testing.assert_array_equal(array, np.moveaxis(np.asarray(truth.dataobj).T, 0, -1))
    affine = Grid.of(image).affine[2::-1][:, [2, 1, 0, 3]] * [[-1], [-1], [1]]
    np.testing.assert_allclose(affine, truth.affine[:3], atol=1e-4)


def test_nifti_agrees_with_nibabel(shared):
    paths = sorted(shared.glob("data/**/*.nii*"))
    assert len(paths) > 480
    for path in paths:
        with warnings.catch_warnings(record=True, action="always") as caught:
            image, truth = read_image(path), nib.load(path)
        assert bool(caught) == (path.name in DOUBTED), path
        array = sitk.GetArrayViewFromImage(image).reshape(*truth.shape[:3][::-1], -1)
        expected = np.asarray(truth.dataobj).reshape(*truth.shape[:3], -1)
        expected = np.moveaxis(expected.T, 0, -1)
        if not np.array_equal(array, expected):
            np.testing.assert_allclose(array, expected, rtol=1e-6, err_msg=str(path))
        affine = Grid.of(image).affine[2::-1][:, [2, 1, 0, 3]] * [[-1], [-1], [1]]
        n = image.GetDimension()
        np.testing.assert_allclose(affine[:n], truth.affine[:n], atol=1e-4, err_msg=str(path))


def test_other_formats_agree_with_pynrrd_and_simpleitk(shared):
    paths = [
        p
        for p in shared.glob("data/[cf]*/*/*.*")
        if not {".nii", ".mgz", ".csv", ".raw", ".zraw"} & set(p.suffixes)
    ]
    assert len(paths) >= 39
    for path in paths:
        if path.name in REFUSED:
            with pytest.raises(DataError, match=REFUSED[path.name]):
                read_image(path)
            continue
        image = read_image(path)
        array = sitk.GetArrayFromImage(image)
        if path.suffix in (".nrrd", ".nhdr"):
            truth = nrrd.read(str(path), index_order="C")[0]
        else:
            truth = sitk.GetArrayFromImage(sitk.ReadImage(path))
        np.testing.assert_array_equal(array.squeeze(), truth.squeeze(), err_msg=str(path))
        if "bz2" not in path.name and "simple4d" not in path.name:  # SimpleITK reads neither
            theirs = Grid.of(sitk.ReadImage(path)).affine
            np.testing.assert_allclose(Grid.of(image).affine, theirs, atol=1e-4, err_msg=str(path))


def test_clinical_lists_load(shared):
    for path in shared.glob("data/clinical/*/*.csv"):
        if "overlapping" in path.name:
            with pytest.raises(DataError, match="class_names="):
                Store(path, cache=False)
        elif "dicom" not in path.name:
            assert all(len(s.label_values) > 1 for s in Store(path, cache=False).summaries)


def test_the_dicom_series_agrees_with_pydicom_and_its_label_lands_on_the_organs(shared):
    (case,) = read_cases(shared / "data/clinical/totalsegmentator/ct_dicom.csv")
    volume = load_case(Case(case.id, case.images, case.label))
    slices = sorted(
        map(pydicom.dcmread, case.images[0].iterdir()), key=lambda s: s.ImagePositionPatient[2]
    )
    for plane, one in zip(volume.image[..., 0], slices, strict=True):
        np.testing.assert_array_equal(plane, pydicom.pixels.apply_rescale(one.pixel_array, one))
    spleen = volume.label == 1
    assert volume.image[spleen].std() < 30 < 100 < volume.image[spleen[:, ::-1]].std()
