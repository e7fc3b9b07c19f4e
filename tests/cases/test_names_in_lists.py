import json

import pandas as pd
import pytest

from segloader import DataError, DataWarning
from segloader.cases.case import Declared, details_of
from segloader.io import read_cases


def read(folder, text, **options):
    (folder / "cases.csv").write_text(text)
    return read_cases(folder / "cases.csv", **options)


@pytest.mark.parametrize(
    ("header", "images", "names"),
    [
        ("image,x", None, ()),
        ("scan_path,x", "scan_path", ()),
        ("image_t2,x", None, ("t2",)),
        ("image_t2,Image T1 path", None, ("t2", "T1")),
        ("img1,img2", None, ("1", "2")),
        ("image_t2,image_t1", ["image_t1", "image_t2"], ("t1", "t2")),
        ("CT,PET", ["pet", "ct"], ("PET", "CT")),
        ("CT,PET", ["CT", "CT"], ()),
    ],
)
def test_columns_name_the_channels(tmp_path, header, images, names):
    (case,) = read(tmp_path, f"{header}\na.nii,b.nii", images=images)
    assert details_of(case).channels == names


def test_a_column_for_each_class(tmp_path):
    text = "image,label_liver,label_by,Label Lung-L,label_cyst\n"
    text += "a.nii,1.nii,me/you,2.nii,\nb.nii,NA,me,3.nii,"
    a, b = read(tmp_path, text)
    one, two, three = (tmp_path / f"{n}.nii" for n in (1, 2, 3))
    assert details_of(a).masks == (("liver", one), ("Lung-L", two), ("cyst", None))
    assert details_of(b).masks == (("liver", None), ("Lung-L", three), ("cyst", None))
    assert (a.id, a.label, a.columns["label_liver"]) == ("a", None, "1.nii")
    frame = pd.DataFrame({"image": ["a.nii"], "label_liver": [one]})
    assert details_of(read_cases(frame)[0]).masks == (("liver", one),)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("image,label_liver,label\na.nii,1.nii,2.nii", None),
        ("image,label_liver,mask\na.nii,1.nii,2.nii", None),
        ("image,label_liver,label_cyst\na.nii,1.nii,2.nii", "label_cyst"),
        ("image,label_source,label_note\na.nii,manual/checked,", None),
    ],
)
def test_other_label_columns_stay_the_users_own(tmp_path, text, label):
    assert details_of(read(tmp_path, text, label=label)[0]).masks == ()


def test_two_columns_for_one_class_are_refused(tmp_path):
    with pytest.raises(DataError, match="'label_lung_l' and 'label_LungL'"):
        read(tmp_path, "image,label_lung_l,label_LungL\na.nii,1.nii,2.nii")


def details(folder, files=1, **described):
    item = {"images": [f"a_{n}.nii" for n in range(files)], "label": "a.nii"}
    (folder / "dataset.json").write_text(json.dumps({"dataset": {"a": item}, **described}))
    return details_of(read_cases(folder)[0])


def test_what_a_dataset_json_declares(tmp_path):
    plain = ((0, "background"), (1, "liver"))
    found = details(tmp_path, labels={"1": "liver", "0": "background"}, modality={"0": "CT"})
    assert (found.declared, found.channels) == (Declared(plain, modalities=("CT",)), ("CT",))
    labels = {"background": 0, "liver": [1], "ignore": 2}
    found = details(tmp_path, 2, labels=labels, channel_names={"1": "PET", "0": "CT"})
    assert (found.declared, found.channels) == (
        Declared(plain, (), 2, ("CT", "PET")),
        ("CT", "PET"),
    )
    assert details(tmp_path, 1, modality={"0": "T1", "1": "T2"}).channels == ()
    assert details(tmp_path, 2, channel_names={"0": "CT", "1": "CT"}).channels == ()
    with pytest.raises(DataError, match="'liver' is 'one'"):
        details(tmp_path, labels={"liver": "one"})


def test_regions_keep_their_order_of_painting(tmp_path):
    labels = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumour": 2, "ignore": 4}
    assert details(tmp_path, labels=labels, regions_class_order=[1, 3, 2]).declared == Declared(
        ((0, "background"), (2, "tumour")),
        (("kidney", (1, 2, 3)), ("masses", (2, 3)), ("tumour", (2,))),
        4,
    )
    with pytest.warns(DataWarning, match=r"regions_class_order \[1, 2, 3\]"):
        details(tmp_path, labels=labels, regions_class_order=[1, 2, 3])
