import json

import numpy as np
import pytest

from segloader import PatchSpec
from segloader.cli import check
from segloader.normalize import Window
from tests.files import SHAPE, as_image, make_case, noise, save, write_list


def ends(out):
    """Each measure's lowest value and its name."""
    lines = (line.split() for line in out.splitlines())
    return {line[0]: (line[1], " ".join(line[5:])) for line in lines if len(line) > 4}


def slab(start, stop):
    mask = np.zeros(SHAPE, np.uint8)
    mask[start:stop] = 1
    return mask


def share(slices):
    return f"{100 * slices / SHAPE[0]:.3g}%"


@pytest.fixture
def masked(tmp_path):
    for name, array in (("t1", noise() + 1000), ("t2", noise(seed=1))):
        save(array, tmp_path / f"{name}.nii")
    save(slab(0, 2), tmp_path / "liver.nii")
    save(slab(2, 3), tmp_path / "cyst.nii")
    header = "id,image_t2,image_t1,label_liver,label_cyst\n"
    (tmp_path / "a.csv").write_text(header + "a,t2.nii,t1.nii,liver.nii,cyst.nii\n")
    return tmp_path / "a.csv"


def test_names_come_from_the_columns(masked, run):
    status, out = run(check, masked)
    assert status == 0 and ends(out)["minimum_1"] == ("1000", "t1")
    assert (ends(out)["share_1"], ends(out)["share_2"]) == ((share(2), "liver"), (share(1), "cyst"))
    masked.write_text(masked.read_text() + "b,t2.nii,t1.nii,,\n")
    assert "has no label" in run(check, masked)[1]


def test_a_spec_orders_channels_and_classes(tmp_path, masked, run):
    path = tmp_path / "spec.json"
    PatchSpec((4, 4), 2, class_names=("rest", "Cyst"), channel_names=("t1", "t2")).save(path)
    status, out = run(check, masked, "--spec", path)
    assert status == 0 and ends(out)["minimum_0"] == ("1000", "t1")
    assert ends(out)["share_1"] == (share(1), "Cyst") and "share_2" not in out
    PatchSpec((4, 4), 3, spacing=(1e-3, 1e-3), channel_names=("t1", "t2", "pd")).save(path)
    status, out = run(check, masked, "--spec", path)
    assert status == 1 and "the spec has 3" in out and "be in millimetres" in out


def test_names_come_from_a_dataset_json(tmp_path, run):
    case = make_case(tmp_path)
    described = {
        "training": [{"image": case.images[0].name, "label": case.label.name}],
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "kidney": [1, 2], "cyst": 2},
        "regions_class_order": [1, 2],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(described))
    out = run(check, tmp_path)[1]
    assert [ends(out)[name][1] for name in ("mean_0", "share_1", "share_2")] == ["CT", "", "cyst"]
    assert "kidney (1+2), cyst (2)" in out


def test_what_shows_only_among_cases_is_reported(tmp_path, run):
    cases = [make_case(tmp_path, f"c{n}", n, ending=".nrrd") for n in range(3)]
    cases.append(make_case(tmp_path, "metres", 3, spacing=(7e-4, 9e-4, 2e-3)))
    for case, order in zip(cases, ((1, 2), (1, 2), (2, 1)), strict=False):
        label = as_image(slab(0, 1) + 2 * slab(1, 2))
        for n, (name, value) in enumerate(zip(("liver", "cyst"), order, strict=True)):
            for key, text in (("Name", name), ("LabelValue", str(value)), ("Layer", "0")):
                label.SetMetaData(f"Segment{n}_{key}", text)
        save(label, case.label)
    status, out = run(check, write_list(tmp_path / "a.csv", cases))
    assert status == 1 and "c2_label.nrrd has liver as 2" in out and "metres or microns" in out
    assert ends(out)["share_1"][1] == "liver or cyst"


def test_what_a_loader_or_train_refuses_of_a_whole_list_is_reported(tmp_path, run):
    images = {"ct": noise() - 1000, "mr": abs(noise()) + 3000}
    cases = [make_case(tmp_path, n, image=image, label=slab(0, 0)) for n, image in images.items()]
    listed = write_list(tmp_path / "a.csv", cases)
    assert "train needs a spec for this list" in run(check, listed)[1]
    PatchSpec((4, 4), 2, normalize=Window(0, 80)).save(tmp_path / "spec.json")
    status, out = run(check, listed, "--spec", tmp_path / "spec.json")
    assert status == 1 and "mr.nii.gz is not in Hounsfield units" in out
