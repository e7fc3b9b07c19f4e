"""Predictions in each format, and where ITK sees them."""

import os
import sys

import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image

from segloader import Case, DataError, DataWarning, TestLoader
from segloader.inference import score_folder
from segloader.io import read_image
from tests.files import as_image, save, write_series
from tests.inference.scans import (
    OBLIQUE,
    assert_same_image,
    measured,
    names,
    oracle,
    plain_spec,
    random_label,
    voxels,
    write_case,
)

BLOCKS = np.kron(random_label((5, 3, 4)), np.ones((1, 3, 3), np.uint8))


def assert_lies_on(path, scan):
    """ITK puts the file's first and last voxels where it puts the scan's."""
    made = sitk.ReadImage(path)
    for index in ((0, 0, 0), [n - 1 for n in scan.GetSize()]):
        ours = made.TransformIndexToPhysicalPoint([*index, 0][: made.GetDimension()])[:3]
        assert ours == pytest.approx(scan.TransformIndexToPhysicalPoint(index), abs=1e-3)


def never(images):
    raise AssertionError("the model ran")


@pytest.mark.parametrize(
    ("format", "name"),
    [
        ("nifti", "a.nii.gz"),
        ("seg.nrrd", "a.seg.nrrd"),
        ("dicom-seg", "a.seg.dcm"),
        ("rtstruct", "a.rtstruct.dcm"),
    ],
)
@pytest.mark.parametrize(
    ("values", "options"),
    [
        ((0, 9, 4), {"label_map": {9: 1, 4: 2}}),
        ((255, 0, 2), {"label_map": {255: 0, 0: 1}}),
        ((0, 1, 2), {"class_names": ("background", "liver", "tumour")}),
    ],
)
def test_each_format_is_written_skipped_and_scored(tmp_path, format, name, values, options):
    write_series(tmp_path / "ct", BLOCKS.astype(np.int16))
    case = Case("a", tmp_path / "ct", save(np.uint8(values)[BLOCKS], tmp_path / "label.nii"))
    loader, out = TestLoader([case], plain_spec(**options)), tmp_path / "out"
    scores = loader.predict(oracle, out, format=format)
    assert names(out) == [name]
    before = (out / name).stat().st_ino
    assert scores.loc["a", ["dice_1", "dice_2"]].tolist() == [1, 1]
    assert loader.predict(oracle, out, format=format, skip_existing=True).equals(scores)
    assert (out / name).stat().st_ino == before
    assert score_folder([case], loader.spec, out).equals(measured(scores))
    if "class_names" in options and format == "dicom-seg":
        written = pydicom.dcmread(out / name).SegmentSequence
        assert [segment.SegmentLabel for segment in written] == ["liver", "tumour"]


def test_a_format_that_a_scan_cannot_have_is_refused_before_any_work(tmp_path):
    def unplace(one, z):
        del one.ImagePositionPatient, one.ImageOrientationPatient

    (xray,) = write_series(tmp_path / "xray", BLOCKS[:1].astype(np.int16), edit=unplace)
    cases = [Case("x", xray), Case("n", save(BLOCKS, tmp_path / "n.nii"))]
    loader, out = TestLoader(cases, plain_spec((6, 6))), tmp_path / "out"
    with pytest.raises(DataError, match=r"(?s)2 of 2.*no position.*n\.nii was not read as DICOM"):
        loader.predict(never, out, format="rtstruct")
    with pytest.raises(ValueError, match="must be 'nifti' or"):
        loader.predict(never, out, format="png")
    assert not out.exists()
    for format, listed in (("seg.nrrd", cases), ("dicom-seg", cases[:1]), (None, cases)):
        out = tmp_path / str(format)
        scores = TestLoader(listed, loader.spec).predict(oracle, out, format=format)
        assert score_folder(listed, 3, out).equals(measured(scores))


def test_a_format_neither_overwrites_an_input_nor_is_mistaken_for_one(tmp_path):
    case = Case("a", save(BLOCKS * 50, tmp_path / "a.nii.gz"), save(BLOCKS, tmp_path / "a.mha"))
    loader = TestLoader([case], plain_spec())
    with pytest.raises(DataError, match="would overwrite"):
        loader.predict(never, tmp_path, format="nifti")
    scores = loader.predict(lambda x: oracle(x / 100), tmp_path, format="seg.nrrd")
    assert score_folder([case], 3, tmp_path).equals(measured(scores))
    save(BLOCKS, tmp_path / "a.nrrd")
    with pytest.raises(DataError, match="could each be its prediction"):
        score_folder([case], 3, tmp_path)


@pytest.mark.filterwarnings("ignore", category=DataWarning)
@pytest.mark.parametrize("degrees", [18.5, -2])
def test_a_tilted_series_and_its_prediction_coincide_in_itk(tmp_path, degrees):
    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    paths = write_series(tmp_path / "ct", BLOCKS.astype(np.int16), axes=(1, 0, 0, 0, cosine, sine))
    case = Case("a", tmp_path / "ct")
    scores = TestLoader([case], plain_spec()).predict(oracle, tmp_path, probabilities=True)
    scan = sitk.ReadImage([str(path) for path in paths], imageIO="GDCMImageIO")
    for path in (tmp_path / "a.nii.gz", tmp_path / "probabilities/a.nii.gz"):
        assert_lies_on(path, scan)
        assert nibabel.load(path).affine @ [0, 0, 4, 1] == pytest.approx([-11, 20, 39, 1], abs=1e-4)
    assert score_folder([case], 3, tmp_path).equals(measured(scores))


@pytest.mark.filterwarnings("ignore", category=DataWarning)
@pytest.mark.parametrize("name", ["microns.nrrd", "microns.nhdr", "sheared.mha", "sheared.nrrd"])
def test_itk_lays_labels_and_probabilities_on_an_unusual_scan(tmp_path, name):
    path, out = tmp_path / name, tmp_path / "out"
    if "microns" in name:
        geometry = {"space directions": 20 * OBLIQUE, "space origin": [100, 200, 300]}
        nrrd.write(str(path), BLOCKS.T, {"space": "RAS", "space units": ["um"] * 3, **geometry})
    else:
        image = as_image(BLOCKS)
        image.SetDirection((1, 0, 0, 0, 1, 0.28, 0, 0, 0.96))
        sitk.WriteImage(image, path)
    loader = TestLoader([Case("a", path)], plain_spec())
    loader.predict(oracle, out, probabilities=True)
    loader.predict(oracle, out, format="seg.nrrd")
    for made in (f"a{path.suffix}", "a.seg.nrrd", "probabilities/a.nrrd"):
        assert_lies_on(out / made, sitk.ReadImage(path))
    assert_same_image(read_image(out / f"a{path.suffix}"), read_image(path))
    np.testing.assert_allclose(voxels(out / "probabilities/a.nrrd"), np.eye(3)[BLOCKS], atol=1e-6)
    with pytest.warns(DataWarning, match="ITK will not lay"):
        loader.predict(oracle, out, format="nifti")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("ending", [".mhd", ".nhdr"])
def test_ids_that_are_not_utf_8_keep_their_own_voxels(tmp_path, ending):
    cases = [write_case(tmp_path, str(n), random_label(seed=n), ending=ending) for n in (0, 1)]
    ids = map(os.fsdecode, (b"m\xfcller", b"m\xf6ller"))
    cases = [Case(name, case.images, case.label) for name, case in zip(ids, cases, strict=True)]
    TestLoader(cases, plain_spec()).predict(oracle, tmp_path / "out")
    assert score_folder(cases, 3, tmp_path / "out")["dice_1"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("scan", "value", "made"),
    [
        ("a.png", 70000, "a.nii.gz"),
        ("a.png", -5, "a.nii.gz"),
        ("a.png", 300, "a.png"),
        ("a.tif", 70000, "a.nii.gz"),
        ("a.tif", -5, "a.tif"),
        ("a.gif", 2, "a.png"),
        ("a.bmp", 2, "a.png"),
    ],
)
def test_a_picture_gives_a_file_that_holds_its_values(tmp_path, scan, value, made):
    Image.fromarray(BLOCKS[0]).save(tmp_path / scan)
    cases, out = [Case("a", tmp_path / scan)], tmp_path / "out"
    loader = TestLoader(cases, plain_spec((6, 6), label_map={value: 2}))
    scores = loader.predict(oracle, out)
    np.testing.assert_array_equal(voxels(out / made), np.array([0, 1, value])[BLOCKS[0]])
    assert loader.predict(oracle, out, skip_existing=True).equals(scores)
    assert score_folder(cases, loader.spec, out).equals(measured(scores))


@pytest.mark.parametrize("ending", [".npy", ".mgz", ".tif"])
@pytest.mark.filterwarnings("ignore", category=DataWarning)
def test_arrays_freesurfer_files_and_calibrated_stacks(tmp_path, ending):
    path, out = tmp_path / f"scan{ending}", tmp_path / "out"
    if ending == ".npy":
        np.save(path, BLOCKS)
    elif ending == ".mgz":
        nibabel.MGHImage(BLOCKS.T, nibabel.affines.from_matvec(2 * OBLIQUE, [4, 5, 6])).to_filename(
            path
        )
    else:
        described = {"axes": "ZYX", "unit": "um", "spacing": 3}
        tifffile.imwrite(path, BLOCKS, imagej=True, resolution=(2, 4), metadata=described)
    cases = [Case("a", path, path)]
    scores = TestLoader(cases, plain_spec()).predict(oracle, out)
    (made,) = out.glob("a.*")
    assert_same_image(read_image(made), read_image(path))
    assert score_folder(cases, 3, out).equals(measured(scores))
    if ending == ".tif":
        assert_lies_on(made, sitk.ReadImage(path))
    elif ending == ".mgz":
        np.testing.assert_allclose(nibabel.load(made).affine, nibabel.load(path).affine, atol=1e-4)
