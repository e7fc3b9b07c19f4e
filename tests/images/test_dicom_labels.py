"""What holds for SEG and RTSTRUCT alike: their series, real files, damage, and writing."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Polygon
from numpy.testing import assert_array_equal, assert_equal
from scipy import ndimage

from segloader import DataError, DataWarning
from segloader._core.palette import completed
from segloader.images.formats.dicom import rtstruct, seg
from segloader.images.formats.dicom.labels import from_cielab, to_cielab
from segloader.images.formats.dicom.writing import write_rtstruct, write_seg
from segloader.images.outlines import outlines_of
from segloader.images.reading import read_scan
from segloader.images.scan import Segment, Source
from segloader.io import Case, load_case, read_image, write_image
from tests.dicom_labels import GEOMETRIES, SHAPE, Study, box, frames_of, item, ring
from tests.files import classes

MASK = box(np.s_[1:3], np.s_[2:5], np.s_[3:9])
SEGMENTS = (Segment(1, "Läsion 肝", (221, 130, 101)), Segment(2), Segment(3, "c" * 64))
writers = pytest.mark.parametrize("write", [write_seg, write_rtstruct], ids=["seg", "rtstruct"])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("labels"), SeriesDescription="venous")


@pytest.fixture(params=["seg", "rtstruct"])
def drawn(request, study):
    if request.param == "seg":
        return lambda **options: study.seg(frames_of(MASK), **options)
    return lambda **options: study.rtstruct({1: [ring(z, 2, 5, 3, 9) for z in (1, 2)]}, **options)


def test_another_series_of_the_same_visit_needs_resample(study, drawn):
    path = drawn(series="7.7")
    with pytest.raises(DataError, match=r'another series \(7.7\).*"venous", 1.2.3.*resample=True'):
        load_case(Case("a", study.path, path))
    assert_array_equal(load_case(Case("a", study.path, path), resample=True).label, MASK)


def test_another_frame_of_reference_is_refused_but_a_nifti_copy_is_not(study, drawn, tmp_path):
    path = drawn(series="7.7")
    path.write_bytes(path.read_bytes().replace(b"1.2.9", b"1.2.8"))
    with pytest.raises(DataError, match=r"another series.*NIfTI copy"):
        study.read(path, resample=True)
    write_image(read_image(study.path), tmp_path / "scan.nii.gz")
    assert_array_equal(load_case(Case("a", tmp_path / "scan.nii.gz", path)).label, MASK)


def test_the_right_series_in_another_frame_of_reference_is_refused(study, drawn):
    path = drawn()
    path.write_bytes(path.read_bytes().replace(b"1.2.9", b"1.2.8"))
    with pytest.raises(DataError, match=r"but another frame of reference.*NIfTI copy"):
        study.read(path)


def test_a_label_of_another_patient_is_refused(tmp_path):
    study = Study(tmp_path, PatientID="anna")
    path = study.seg(frames_of(MASK), series="", edit=lambda one: one.update({"PatientID": "ben"}))
    with pytest.raises(DataError, match="another patient"):
        study.read(path, resample=True)


def test_without_a_series_the_frame_of_reference_decides(study, drawn):
    assert_equal(study.masks(path := drawn(series="")), {1: MASK})
    path.write_bytes(path.read_bytes().replace(b"1.2.9", b"1.2.8"))
    with pytest.raises(DataError, match=r"another series \(1\.2\.8\).*1\.2\.9"):
        study.read(path)


@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("open_ended", [False, True])
def test_damage_gives_a_data_error_and_a_cut_never_a_wrong_label(study, drawn, open_ended):
    def edit(header):
        for element in header.iterall():
            element.is_undefined_length = open_ended and element.VR == "SQ"

    path, rng = drawn(edit=edit), np.random.default_rng(0)
    whole = path.read_bytes()
    for end in range(len(whole) - 2, 132, -47):
        path.write_bytes(whole[:end])
        with pytest.raises(DataError, match=r"label\.dcm"):
            study.read(path)
    for place in rng.integers(300, len(whole), 30):
        path.write_bytes(whole[:place] + rng.bytes(1) + whole[place + 1 :])
        try:
            study.read(path, max_voxels=10**6)
        except DataError as error:
            assert "label.dcm" in str(error) and "did not foresee" not in str(error)


def test_a_fault_of_our_own_is_not_called_damage(study, drawn, monkeypatch):
    for module in (seg, rtstruct):
        monkeypatch.setattr(module, "_references", None)
    with pytest.raises(TypeError):
        study.read(drawn())


@pytest.mark.parametrize(
    ("image", "label", "truth", "segment"),
    [
        ("seg/series", "seg/label.seg", "seg/label.nrrd", ("Liver", (221, 130, 101))),
        ("seg/mf.dcm", "seg/label.seg", "seg/label.nrrd", ("Liver", (221, 130, 101))),
        (
            *("rtstruct/series", "rtstruct/RS.dcm", "rtstruct/PET_mask.nii.gz"),
            ("GTV_Mass_PET", (255, 0, 0)),
        ),
    ],
)
def test_real_labels_equal_their_right_answers(shared, tmp_path, image, label, truth, segment):
    image, label, truth = (shared / "data/hospital" / name for name in (image, label, truth))
    found = read_scan(Source(label, is_label=True, onto=read_scan(Source(image))))
    assert found.segments == (Segment(1, *segment),)
    write_image(read_image(image), tmp_path / "copy.nii.gz")
    right = sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(truth), "LPS"))
    for scan in (image, tmp_path / "copy.nii.gz"):
        assert_array_equal(load_case(Case("a", scan, label)).label, right)


@writers
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_what_is_written_reads_back(tmp_path, write, geometry):
    study, values = Study(tmp_path, geometry), classes(SHAPE) * ~box(3)
    write(values, study.scan, SEGMENTS, path := tmp_path / "new" / "out.dcm")
    for onto in (study.scan, replace(study.scan, series=None)):
        label, warnings = study.read(path, onto=onto)
        assert warnings == []
        assert_array_equal(label.voxels, values[None])
    assert label.segments[0] == SEGMENTS[0] and len({one.colour for one in label.segments}) == 3
    assert [one.name for one in label.segments[1:]] == ["class 2", "c" * 64]
    assert os.listdir(path.parent) == ["out.dcm"]


@writers
@pytest.mark.filterwarnings("error")
def test_it_joins_the_study_and_says_who_made_it(tmp_path, write):
    patient = {"PatientName": "Müller^Zoë", "PatientID": "7", "StudyInstanceUID": "1.2.5"}
    study = Study(tmp_path, SpecificCharacterSet="ISO_IR 100", **patient)
    write(MASK, study.scan, SEGMENTS, path := tmp_path / "out.dcm")
    header = pydicom.dcmread(path)
    assert {name: header.get(name) for name in patient} == patient
    assert header.FrameOfReferenceUID == "1.2.9" and header.SeriesInstanceUID != "1.2.3"
    found = {(one.keyword, str(one.value)) for one in header.iterall() if one.VR != "SQ"}
    how = "SegmentAlgorithmType" if write is write_seg else "ROIGenerationAlgorithm"
    assert found >= {(how, "AUTOMATIC"), ("SeriesInstanceUID", "1.2.3")}
    assert found >= {("ReferencedSOPInstanceUID", f"1.2.3.{n}") for n in range(1, 7)}


@writers
@pytest.mark.parametrize("segments", [(), SEGMENTS])
def test_an_empty_prediction_of_an_anonymised_series(tmp_path, write, segments):
    study = Study(tmp_path, FrameOfReferenceUID="", SeriesInstanceUID="")
    write(np.zeros(SHAPE, np.uint8), study.scan, segments, path := tmp_path / "out.dcm")
    masks = study.masks(path)
    assert len(masks) == max(len(segments), 1) and not np.any(list(masks.values()))
    header = pydicom.dcmread(path)
    assert header.StudyInstanceUID.is_valid and header.PatientID == ""


@writers
def test_values_with_gaps_keep_their_names(study, write, tmp_path):
    values = MASK * np.uint16(300) + box(4) * np.uint16(4)
    segments = [Segment(300, "high"), Segment(0, "background"), Segment(4, "low")]
    write(values, study.scan, segments, path := tmp_path / "out.dcm")
    label, _ = study.read(path)
    assert [one.value for one in label.segments] == ([1, 2] if write is write_seg else [4, 300])
    masks = {one.name: label.voxels[0] == one.value for one in label.segments}
    assert_equal(masks, {"low": box(4), "high": MASK})


STEM = "Anterior part of the middle temporal gyrus, grey and white matter, "
ODD_NAMES = [
    STEM + "left",
    STEM + "right",
    STEM + "1" + STEM[:-2],
    STEM + "2" + STEM[:-2],
    "肝" * 30,
]
ODD_NAMES += ["a\\b", "a/b"]


@writers
def test_names_that_dicom_cannot_hold_stay_distinct_and_read_back(study, write, tmp_path):
    segments = [Segment(n, name) for n, name in enumerate(ODD_NAMES, 1)]
    with pytest.warns(DataWarning, match="cannot hold the name"):
        write(MASK, study.scan, segments, path := tmp_path / "out.dcm")
    header = pydicom.dcmread(path)
    shown = {one.value for one in header.iterall() if one.keyword in ("SegmentLabel", "ROIName")}
    assert len(shown) == len(ODD_NAMES) and max(len(one.encode()) for one in shown) <= 64
    assert [one.name for one in study.read(path)[0].segments] == ODD_NAMES


BY_CODE = item(CodeValue="113100", CodingSchemeDesignator="DCM", CodeMeaning="Basic Profile")
REMOVED = {"PatientIdentityRemoved": "YES"}
SCANS = {
    "against the rules": {"PatientSex": "MALE", "StudyID": "x" * 20, "PatientAge": "41"},
    "by code": REMOVED | {"DeidentificationMethodCodeSequence": [BY_CODE]},
    "by text": REMOVED | {"DeidentificationMethod": ["CTP", "then by hand"]},
    "unexplained": REMOVED,
    "without UIDs": {"FrameOfReferenceUID": "", "SeriesInstanceUID": ""},
    "radiograph": {"shape": (1, 13, 11), "ImagePositionPatient": None},
}


@writers
@pytest.mark.parametrize("kind", ["by code", "by text"])
def test_the_way_of_deidentification_is_passed_on(tmp_path, write, kind):
    write(MASK, Study(tmp_path, **SCANS[kind]).scan, SEGMENTS, tmp_path / "out.dcm")
    header = pydicom.dcmread(tmp_path / "out.dcm")
    assert {name: header.get(name) for name in SCANS[kind]} == SCANS[kind]


def errors_by_dciodvfy(path):
    if not shutil.which("dciodvfy"):
        pytest.skip("needs dciodvfy, from dicom3tools")
    said = subprocess.run(["dciodvfy", path], capture_output=True).stderr.decode(errors="replace")
    assert {"Segmentation", "RTStructureSet"} & set(said.splitlines())
    return [line for line in said.splitlines() if "Error" in line]


@writers
@pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
@pytest.mark.parametrize("kind", SCANS)
def test_dciodvfy_finds_no_error(tmp_path, write, kind):
    scan = Study(tmp_path, "oblique", **SCANS[kind]).scan
    segments = [Segment(2 * n, name) for n, name in enumerate(ODD_NAMES, 1)]
    for values in (classes(scan.grid.shape) * 2, np.zeros(scan.grid.shape, np.uint8)):
        write = write if scan.placed else write_seg
        with pytest.warns(DataWarning, match="cannot hold"):
            write(values, scan, segments, tmp_path / "out.dcm")
        assert errors_by_dciodvfy(tmp_path / "out.dcm") == []


@writers
@pytest.mark.parametrize(
    "name", ["seg/series", "seg/mf.dcm", "rtstruct/series", "enhanced/001.dcm"]
)
def test_dciodvfy_finds_no_error_for_real_scans(shared, tmp_path, write, name):
    scan = read_scan(Source(shared / "data/hospital" / name))
    write(box(2, np.s_[3:9], shape=scan.grid.shape), scan, SEGMENTS, tmp_path / "out.dcm")
    assert errors_by_dciodvfy(tmp_path / "out.dcm") == []


@writers
def test_a_multi_frame_scan_is_referred_to_by_frame(shared, tmp_path, write):
    scan = read_scan(Source(shared / "data/hospital/seg/mf.dcm"))
    values = box(2, np.s_[3:9], shape=scan.grid.shape)
    write(values, scan, SEGMENTS, path := tmp_path / "out.dcm")
    assert_array_equal(read_scan(Source(path, is_label=True, onto=scan)).voxels[0], values)
    header = pydicom.dcmread(path)
    numbers = [one.value for one in header.iterall() if one.keyword == "ReferencedFrameNumber"]
    assert numbers == [scan.series.frames[2].number]


def test_a_radiograph_takes_a_seg_but_no_rtstruct(tmp_path):
    study = Study(tmp_path, shape=(1, 13, 11), ImagePositionPatient=None)
    with pytest.raises(DataError, match="Write a DICOM SEG"):
        write_rtstruct(MASK[1:2], study.scan, SEGMENTS, tmp_path / "out.dcm")
    write_seg(MASK[1:2], study.scan, SEGMENTS[:1], path := tmp_path / "out.dcm")
    assert_array_equal(load_case(Case("a", study.path, path)).label, MASK[1:2])


@writers
def test_what_cannot_be_written_leaves_no_file(study, write, tmp_path):
    with pytest.raises(DataError, match="must refer to a DICOM series"):
        write(MASK, replace(study.scan, series=None), SEGMENTS, tmp_path / "out.dcm")
    with pytest.raises(ValueError, match="no segment has the value 9"):
        write(MASK * 9, study.scan, SEGMENTS, tmp_path / "out.dcm")
    assert os.listdir(tmp_path) == []


@given(arrays(bool, (9, 10)))
def test_outlines_need_no_rule_for_holes(mask):
    for each in (mask, ~mask):
        outlines, centres = outlines_of(each), list(np.ndindex(each.shape))
        assert len(outlines) == ndimage.label(each)[1]
        covered = sum((Polygon(one).contains_points(centres) for one in outlines), np.zeros(90))
        assert_array_equal(covered, each.ravel())


def test_colours_survive_cielab_and_chosen_ones_differ():
    colours = completed([(0, 0, 0), (255, 255, 255), (255, 25, 25), *[None] * 300])
    assert len(set(colours)) == 303
    assert [from_cielab(np.array(to_cielab(one))) for one in colours] == colours


@pytest.mark.skipif(
    not all(map(shutil.which, ["segimage2itkimage", "plastimatch"])),
    reason="needs dcmqi and plastimatch",
)
def test_other_programs_read_what_is_written():
    script = Path(__file__).parents[2] / "tests" / "system" / "check_dicom_labels.py"
    subprocess.run([sys.executable, script], check=True)
