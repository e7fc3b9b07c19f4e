"""A model that names its channels takes each from a DICOM study by its modality."""

import shutil

import numpy as np
import pandas as pd
import pydicom
import pytest

import segloader as sl
from segloader.cli import main
from tests.files import write_series
from tests.inference.scans import voxels

CT, PET = np.random.default_rng(0).integers(0, 2, (2, 4, 8, 8), np.int16)


def study(folder, nested, kinds=("CT", "PT")):
    uid = f"1.{len(folder.name)}"
    for number, (kind, stored) in enumerate(zip(kinds, (CT, PET), strict=False), 1):

        def edit(one, z, number=number, kind=kind):
            one.Modality, one.SeriesInstanceUID = kind, f"{uid}.{number}"
            one.SOPInstanceUID, one.StudyInstanceUID = f"{uid}.{number}.{z + 1}", uid
            one.FrameOfReferenceUID, one.PatientID = "1.9", folder.name

        folder.mkdir(parents=True, exist_ok=True)
        for path in write_series(folder / f"SE00000{number}", stored, edit=edit):
            if not nested:
                path.rename(folder / f"{path.name}{number}")
        if not nested:
            (folder / f"SE00000{number}").rmdir()
    return folder


def first_channel_of(*names):
    spec = sl.PatchSpec((4, 8, 8), 2, normalize=None, channel_names=names)
    return sl.Segmenter(lambda images: images[..., :1].clip(0, 1), spec)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("given", ["study", "studies", "list"])
@pytest.mark.parametrize("names", [("ct", "pet"), ("PET", "CT"), ("pet",)])
def test_each_channel_takes_the_series_of_its_modality(tmp_path, nested, given, names):
    anna, ben = (study(tmp_path / "studies" / name, nested) for name in ("anna", "ben"))
    listed = pd.DataFrame({"id": ["anna", "ben"], "image": [anna, ben]})
    scans = {"study": anna, "studies": anna.parent, "list": listed}[given]
    table = first_channel_of(*names).predict(scans, tmp_path / "out")
    assert list(table.index) == ["anna", "ben"][: 1 + (given != "study")]
    assert np.array_equal(voxels(tmp_path / "out/anna.nii.gz"), CT if names[0] == "ct" else PET)


def test_a_segmentation_refers_to_the_first_channels_series(tmp_path):
    model, scans = first_channel_of("pet", "ct"), study(tmp_path / "anna", nested=False)
    model.predict(scans, tmp_path / "out", format="dicom-seg")
    written = pydicom.dcmread(tmp_path / "out/anna.seg.dcm")
    assert written.ReferencedSeriesSequence[0].SeriesInstanceUID == "1.4.2"


@pytest.mark.parametrize(
    ("names", "kinds"),
    [
        (("ct", "pet"), ("CT", "MR")),
        (("ct", "pet"), ("CT",)),
        (("ct",), ("PT",)),
        (("t1", "t2"), ("MR",)),
        (("ct_arterial", "ct_venous"), ("CT",)),
    ],
)
def test_a_study_without_a_modality_is_refused(tmp_path, names, kinds):
    with pytest.raises(sl.DataError, match="could not be predicted"):
        first_channel_of(*names).predict(study(tmp_path / "anna", False, kinds), tmp_path / "out")


def test_a_label_that_is_drawn_later_leaves_the_study_the_same_scan(tmp_path, capsys):
    model, scans = first_channel_of("pet", "ct"), study(tmp_path / "anna", nested=False)
    model.predict(scans, out := tmp_path / "out", format="dicom-seg")
    shutil.copy(out / "anna.seg.dcm", scans / "drawn.dcm")
    assert model.predict(scans, out, format="dicom-seg")["dice_1"].tolist() == [1]
    model.spec.save(spec := tmp_path / "spec.json")
    assert main(["score", str(scans), str(out), "--spec", str(spec)]) == 0
    assert "1.000" in capsys.readouterr().out
