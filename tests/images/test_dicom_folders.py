import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

from segloader import DataError, DataWarning
from segloader._core.files import stamp
from segloader.images.formats import dicom
from segloader.images.formats.dicom.folders import label_in
from segloader.images.scan import Source
from segloader.io import load_case, read_cases, read_image
from tests.files import as_image, assert_same, noise, write_series

pytestmark = pytest.mark.usefixtures("no_unexpected_warnings")
UNPLACED = {"ImagePositionPatient": None, "ImageOrientationPatient": None}


def add(folder, number, slices=5, **values):
    """A series whose voxels are `noise() + number`. Returns its paths."""

    def edit(one, z):
        one.update({"SeriesInstanceUID": f"1.5.{number}", "SeriesNumber": number, **values})

    folder.mkdir(parents=True, exist_ok=True)
    paths = write_series(folder / ".new", noise()[:slices] + number, edit=edit)
    paths = [path.rename(folder / f"S{number}_{path.name}") for path in paths]
    (folder / ".new").rmdir()
    return paths


def add_document(folder, sop_class, number=90):
    (path,) = add(folder, number, 1, SOPClassUID=sop_class)
    one = pydicom.dcmread(path)
    if sop_class != uid.SegmentationStorage:
        del one.PixelData, one.Rows
    one.save_as(path, enforce_file_format=True)
    return path


def chosen(folder, series=None):
    source = Source(folder, series=series)
    (number,) = np.unique(dicom.read(source).voxels[0] - noise())
    assert not source.warnings
    return number


@pytest.mark.parametrize(
    ("what", "values"),
    [
        ("scout", {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}),
        ("scout", {"ImageType": ["DERIVED", "PRIMARY", "LOCALIZER"], "SeriesInstanceUID": "1.5.0"}),
        ("scout", {"SeriesDescription": "3-Plane Loc"}),
        ("screenshot", {"SOPClassUID": uid.SecondaryCaptureImageStorage, **UNPLACED}),
        ("report", None),
    ],
)
def test_what_is_left_out_with_a_warning(tmp_path, what, values):
    add(tmp_path, 0)
    if values is None:
        path = add_document(tmp_path, uid.XRayRadiationDoseSRStorage)
    else:
        (path,) = add(tmp_path, 1, 1, **values)
    with pytest.warns(DataWarning, match=rf"a {what} \({path.name}\), left out"):
        assert_same(read_image(tmp_path), as_image(noise()))


def test_a_scout_by_itself_is_read(tmp_path):
    add(tmp_path, 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"], SeriesDescription="Scout")
    assert chosen(tmp_path) == 1


def test_a_name_alone_does_not_make_the_longer_series_a_scout(tmp_path):
    add(tmp_path, 1, SeriesDescription="Skeletal survey")
    add(tmp_path, 2, 2, SeriesDescription="Spine")
    with pytest.raises(DataError, match="2 series"):
        read_image(tmp_path)


@pytest.mark.parametrize("sop_class", [uid.SegmentationStorage, uid.RTStructureSetStorage])
def test_a_label_among_the_slices(tmp_path, sop_class):
    path = add_document(tmp_path / "study/labels", sop_class)
    assert label_in(Source(tmp_path / "study")) == path
    for listed in (path, path.parent):
        with pytest.raises(DataError, match=r"is a label.* List .* as the label"):
            read_image(listed)
    add(path.parent, 1)
    assert chosen(path.parent) == 1
    assert label_in(Source(path.parent)) == path
    add_document(path.parent, sop_class, 91)
    with pytest.raises(DataError, match="2 SEG or RTSTRUCT files"):
        dicom.read(Source(path.parent, is_label=True))


def test_a_scan_is_not_its_own_label(tmp_path):
    add(tmp_path / "ct", 1, RescaleIntercept=-1024)
    add(mask := tmp_path / "mask", 1)
    scan = dicom.read(Source(tmp_path / "ct"))
    with pytest.raises(DataError, match="is the scan itself"):
        dicom.read(Source(tmp_path / "ct", is_label=True, onto=scan))
    label = dicom.read(Source(mask, is_label=True, onto=scan))
    np.testing.assert_array_equal(label.voxels[0], noise() + 1)


@pytest.fixture(params=["flat", "nested"])
def study(request, tmp_path):
    for number, name in {2: "T1 axial", 3: "T2", 4: "T2", 5: "2"}.items():
        below = "" if request.param == "flat" else f"visit/{number}"
        add(tmp_path / "study" / below, number, SeriesDescription=name)
    return tmp_path / "study"


def test_a_study_is_refused_with_a_list_and_a_column_chooses(study):
    listed = r'4 series: "T1 axial" \(CT, number 2, UID 1.5.2, 5 images\); "T2" .*`series` column'
    with pytest.raises(DataError, match=listed):
        read_image(study)
    (study.parent / "list.csv").write_text("id,image,series\na,study,T1 axial\nb,study,4\n")
    for case, number in zip(read_cases(study.parent / "list.csv"), (2, 4), strict=True):
        np.testing.assert_array_equal(load_case(case).image[..., 0], noise() + number)


def test_ways_to_name_a_series(study):
    for wish, number in {"t1  AXIAL": 2, "3": 3, "003": 3, "4.0": 4, "1.5.5": 5}.items():
        assert chosen(study, wish) == number
    for wish, cause in {"T2": "2 series that", "2": "2 series that", "T1": "no series"}.items():
        with pytest.raises(DataError, match=f'{cause} "{wish}"'):
            chosen(study, wish)


def test_the_column_is_not_read_where_there_is_one_series(tmp_path):
    add(tmp_path / "a/b", 1)
    assert chosen(tmp_path, "pilot study") == chosen(tmp_path / "a/b", "7") == 1


def test_slices_in_the_folder_itself_come_before_its_subfolders(tmp_path):
    add(tmp_path, 1)
    add(tmp_path / "more", 2)
    assert [chosen(tmp_path, wish) for wish in (None, "pilot", "1", "2")] == [1, 1, 1, 2]


def test_only_the_chosen_series_must_be_sound(tmp_path):
    add(tmp_path, 1)
    add(tmp_path, 2, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    last = add(tmp_path, 3)[-1]
    data = last.read_bytes()
    last.write_bytes(data[:-9])
    assert chosen(tmp_path, "1") == 1
    for wish, cause in {"2": "mosaic", "3": "ends before"}.items():
        with pytest.raises(DataError, match=cause):
            chosen(tmp_path, wish)
    last.write_bytes(data[:200])  # nothing says whose slice this was
    with pytest.raises(DataError, match=last.name):
        chosen(tmp_path, "3")


def test_subfolders_are_watched(tmp_path):
    paths = add(tmp_path / "a/b", 1)
    dicom.read(source := Source(tmp_path))
    ((watched, seen),) = source.companions.items()
    assert stamp(watched) == seen
    paths[-1].unlink()
    assert stamp(watched) != seen


def test_copies_in_subfolders_and_links_in_a_circle(tmp_path):
    add(tmp_path / "a", 1)
    (tmp_path / "a/up").symlink_to(tmp_path, target_is_directory=True)
    assert chosen(tmp_path) == 1
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    with pytest.raises(DataError, match=r"same position, a/.* and b/.* a folder of its own"):
        read_image(tmp_path)


def test_echoes_in_one_series_are_named(tmp_path):
    for echo in (1, 2):
        add(tmp_path, echo, SeriesInstanceUID="1.5", EchoTime=echo)
    with pytest.raises(DataError, match=r"2 echoes.* a folder of its own"):
        read_image(tmp_path)
