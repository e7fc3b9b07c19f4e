"""What a model makes of the files and folders that it is given."""

import pydicom
import pytest

from segloader.cases.folders.scans import Expected, read_scans
from tests.cases.test_folders import described, lay_out


def scans(root, *paths, names=("ct", "pet")):
    expected = Expected(len(names), names, (), False, lambda path: 1)
    listed = read_scans([root / path for path in paths] or [root], expected)
    assert not listed.bad_rows
    return described(root, listed.cases)


@pytest.mark.parametrize(("ct", "pet"), [("2-body", "3-wb"), ("2-CT", "3-PET"), ("a/1", "b/1")])
def test_a_studys_folder_stands_for_each_modality(tmp_path, ct, pet):
    for number, name in enumerate(("p1", "p2")):
        for folder, modality in ((ct, "CT"), (pet, "PT")):
            lay_out(tmp_path, f"{name}/{folder}/*")
            for path in (tmp_path / name / folder).iterdir():
                header = pydicom.dcmread(path)
                header.Modality, header.StudyInstanceUID = modality, f"1.{number}"
                header.save_as(path)
    assert scans(tmp_path) == ["p1 ct pet p1 p1 -", "p2 ct pet p2 p2 -"]


def test_a_named_series_is_not_taken_for_another_channel(tmp_path):
    assert scans(lay_out(tmp_path, "a/CT/*")) == ["a ct a/CT -"]


def test_given_series_are_named_after_the_folder_that_holds_them(tmp_path):
    lay_out(tmp_path, "anna/CT/image/* anna/PET/image/*")
    assert scans(tmp_path, "anna/PET/image", "anna/CT/image") == [
        "anna pet ct anna/PET/image anna/CT/image -"
    ]


def test_an_unlabelled_scan_is_kept_beside_labelled_ones(tmp_path):
    lay_out(tmp_path, "x/images/a.nii x/labels/a.nii x/images/b.nii x/images/c.nii")
    assert [row.split()[0] for row in scans(tmp_path, names=["t1"])] == ["x_a", "x_b", "x_c"]
