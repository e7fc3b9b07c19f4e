import json
import shutil

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
from PIL import Image
from scipy.stats import ttest_rel

from segloader import PatchSpec, TestLoader, read_cases
from segloader.cli import main
from segloader.inference import compare, score_folder
from tests.files import save


def label_of(shift=0, values=(1, 2)):
    label = np.zeros((6, 12, 14), np.int32)
    label[1:4, 1:5, 1 + shift : 5 + shift], label[2:5, 7:11, 8:12] = values
    return label


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    """Each prediction has three quarters of class 1, and all of class 2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGLOADER_CACHE", str(tmp_path / "cache"))
    for folder, voxels in (("set/images", 9 * label_of()), ("set/labels", label_of())):
        (tmp_path / folder).mkdir(parents=True)
        for name in "abc":
            save(voxels, tmp_path / folder / f"{name}.nii.gz")
    (tmp_path / "out").mkdir()
    for name in "abc":
        save(label_of(1), tmp_path / f"out/{name}.nii.gz")
    rows = (f"{name},set/images/{name}.nii.gz,set/labels/{name}.nii.gz\n" for name in "abc")
    (tmp_path / "list.csv").write_text("id,image,label\n" + "".join(rows))


def scored(*arguments, status=0):
    assert main(["score", *map(str, arguments), "-o", "scores.csv"]) == status
    return pd.read_csv("scores.csv", index_col="id")


@pytest.mark.parametrize("images", [True, False])
@pytest.mark.parametrize("labels", ["list.csv", "set", "set/labels", "only.csv"])
def test_every_kind_of_labels_gives_score_folders_table(tmp_path, capsys, labels, images):
    expected = score_folder("list.csv", 3, "out")
    pd.read_csv("list.csv").drop(columns="image").to_csv("only.csv", index=False)
    if not images:
        shutil.rmtree("set/images")
    pd.testing.assert_frame_equal(scored(labels, "out"), expected)
    said = capsys.readouterr()
    assert said.out.splitlines()[3].split()[:4] == ["class", "1", "3", "0.750"]
    assert not said.err and not (tmp_path / "cache").exists()


def test_one_file_against_another_and_endings_that_differ(tmp_path):
    assert scored("set/labels/a.nii.gz", "out/b.nii.gz").loc["a", "dice_1"] == 0.75
    for name in "abc":
        shutil.move(f"set/labels/{name}.nii.gz", f"set/labels/{name}_gt.nii.gz")
    shutil.move("out/b.nii.gz", "out/b_pred.nii.gz")
    assert scored("set/labels", "out")["dice_1"].tolist() == [0.75] * 3


def test_bad_predictions_are_named_and_the_rest_is_scored(tmp_path, capsys):
    for name in "de":
        shutil.copy("set/labels/a.nii.gz", f"set/labels/{name}.nii.gz")
    (tmp_path / "out/b.nii.gz").write_bytes(b"damaged")
    sitk.WriteImage(sitk.ReadImage("out/c.nii.gz")[1:], "out/c.nii.gz")
    save(np.arange(1008, dtype=np.int16).reshape(6, 12, 14), tmp_path / "out/e.nii.gz")
    assert list(scored("set/labels", "out", status=1).index) == ["a"]
    said = capsys.readouterr()
    assert "Scored 1 of 5" in said.out and "4 of 5 cases cannot be scored" in said.err
    for cause in ("b.nii.gz is damaged", "c.nii.gz is not on the grid", "d.nii.gz is missing"):
        assert cause in said.err
    assert "e.nii.gz holds the value 3" in said.err and "pass --resample" in said.err
    assert scored("set/labels", "out", "--resample", status=1).loc["c", "dice_1"] == 0.75


def test_a_label_is_its_own_prediction_only_if_all_are(capsys):
    assert scored("list.csv", "set/labels")["dice_1"].tolist() == [1, 1, 1]
    assert "scored against themselves" in capsys.readouterr().err
    shutil.copy("out/a.nii.gz", "set/labels/a_pred.nii.gz")
    assert scored("list.csv", "set/labels", status=1)["dice_1"].tolist() == [0.75]
    assert "is its label, and no prediction" in capsys.readouterr().err


def test_a_scan_is_never_taken_for_its_prediction(capsys):
    assert main(["score", "list.csv", "set/images"]) == 1
    assert "3 of 3 cases cannot be scored" in capsys.readouterr().err


def test_a_models_folder_gives_names_regions_and_label_map(tmp_path, capsys):
    (tmp_path / "model").mkdir()
    options = {"label_map": {1: 2, 2: 1}, "regions": [(1, 2), (2,)]}
    PatchSpec((8, 8), 3, class_names=("air", "liver", "cyst"), **options).save("model/spec.json")
    scores = scored("set/labels", "out", "--spec", "model", "--summary", "summary.csv", "--quick")
    assert scores.loc["a", ["dice_1", "dice_2", "dice_1+2"]].tolist() == [1, 0.75, 0.875]
    assert "hd95_1" not in scores and "liver + cyst" in capsys.readouterr().out
    assert pd.read_csv("summary.csv", index_col=[0, 1]).loc[("cyst", "dice"), "mean"] == 0.75


def test_an_nnunet_data_set_gives_names_and_the_ignore_label_without_its_images(tmp_path, capsys):
    shutil.rmtree("set/images")
    shutil.move("set/labels", "set/labelsTr")
    labels = {"background": 0, "liver": 1, "ignore": 2}
    described = {"labels": labels, "channel_names": {"0": "CT"}, "file_ending": ".nii.gz"}
    (tmp_path / "set/dataset.json").write_text(json.dumps(described))
    for name in "abc":
        save(label_of(1, (1, 1)), tmp_path / f"out/{name}.nii.gz")
    assert scored("set", "out").filter(like="dice").to_dict("list") == {"dice_1": [0.75] * 3}
    assert "liver" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("theirs", "ours", "expected", "warning"),
    [
        ((5, 17), (5, 17), {"dice_5": 0.75, "dice_17": 1}, ""),
        ((1, 2), (1, 4), {"dice_1": 0.75, "dice_2": 0, "dice_4": 0}, "hold 4, which no label"),
        ((255, 0), (1, 0), {"dice_1": 0.75}, ""),
        ((7, 60000), (7, 60000), {"dice_1": 0.75, "dice_2": 1}, "60000 is class 2"),
        ((0, 0), (1, 0), {"dice_1": 0}, "which no label"),
    ],
)
def test_values_keep_their_numbers(tmp_path, capsys, theirs, ours, expected, warning):
    label = save(label_of(0, theirs), tmp_path / "x.nii")
    scores = scored(label, save(label_of(1, ours), tmp_path / "y.nii"))
    assert scores.filter(like="dice").loc["x"].to_dict() == expected
    assert warning in capsys.readouterr().err


def test_named_masks_need_the_meaning_of_a_predictions_numbers(tmp_path, capsys):
    (tmp_path / "masks/a").mkdir(parents=True)
    for value, name in ((1, "spleen"), (2, "kidney")):
        save(np.uint8(label_of() == value), tmp_path / f"masks/a/{name}.nii.gz")
    assert main(["score", "masks", "out"]) == 1
    assert "--names" in capsys.readouterr().err
    scores = scored("masks", "out", "--names", "spleen", "kidney")
    assert scores.loc["a", ["dice_1", "dice_2"]].tolist() == [0.75, 1]
    shutil.copytree("masks", "more")
    assert scored("masks", "more").loc["a", ["dice_1", "dice_2"]].tolist() == [1, 1]


def test_a_picture_takes_its_spacing_from_its_scan_or_else_has_pixels(tmp_path, capsys):
    scan = sitk.GetImageFromArray(label_of()[2].astype(np.int16))
    scan.SetSpacing((0.5, 0.5))
    sitk.WriteImage(scan, "scan.nrrd")
    for name, shift in (("label.png", 0), ("ours.png", 1)):
        Image.fromarray(label_of(shift)[2].astype(np.uint8)).save(name)
    (tmp_path / "flat.csv").write_text("id,image,label\nlabel,scan.nrrd,label.png\n")
    assert scored("flat.csv", "ours.png").loc["label", "hd95_1"] == 0.5
    assert not capsys.readouterr().err
    assert scored("label.png", "ours.png").loc["label", "hd95_1"] == 1
    assert "Distances are in pixels" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore::segloader.DataWarning")
@pytest.mark.parametrize(
    ("name", "format"), [("dicom_rtstruct_as_label", "nifti"), ("dicom_seg_as_label", "dicom-seg")]
)
def test_dicom_labels_score_as_in_predict(shared, tmp_path, name, format):
    cases = shared / "field_files" / name / "cases.csv"
    spec = PatchSpec.from_cases(cases, verbose=False, cache=False)
    spec.save("spec.json")

    def model(images):
        return np.eye(spec.num_classes, dtype=np.float32)[(images[..., 0] > 0.5).astype(int)]

    expected = TestLoader(cases, spec, cache=False).predict(model, "ours", format=format)
    expected = expected.drop(columns="confidence")
    pd.testing.assert_frame_equal(scored(cases, "ours", "--spec", "spec.json"), expected)
    if format == "nifti":  # its grid stands in for the scan's
        case = read_cases(cases)[0]
        alone = scored(case.label, f"ours/{case.id}.nii.gz", "--spec", "spec.json")
        np.testing.assert_allclose(alone.iloc[0], expected.iloc[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing out", "nothing does not exist"),
        ("set nothing", "nothing does not exist"),
        ("set out/a.nii.gz", "there are 3 labels"),
        ("set out --spec out", "has no spec.json"),
        ("set out --names a A", "Correct --structures"),
        ("list.csv out -o list.csv", "one of the inputs"),
        ("set out -o out/a.nii.gz", "End its name with .csv"),
        ("set out -o out", "one of the inputs"),
        ("set out -o a.csv --summary a.csv", "both tables"),
    ],
)
def test_mistakes_are_explained(capsys, arguments, message):
    assert main(["score", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("label", "prediction"),
    [("RGB.jpg", "L.png"), ("1.png", "L.jpg"), ("one.png", "RGB.jpg"), ("soft.png", "one.png")],
)
def test_black_and_white_pictures_are_one_class_however_they_were_saved(
    tmp_path, label, prediction
):
    y, x = np.mgrid[:48, :64]
    for name, kind, centre in (("a", label, 30), ("b", prediction, 36)):
        depth, (mode, ending) = 15 - np.hypot(y - 24, x - centre), kind.split(".")
        grey = {"one": depth > 0, "soft": (depth / 2 + 0.5).clip(0, 1) * 255}
        picture = Image.fromarray(np.uint8(grey.get(mode, (depth > 0) * 255)))
        picture.convert("L" if mode in grey else mode).save(f"{name}.{ending}", quality=95)
    ours, theirs = (np.hypot(y - 24, x - centre) < 15 for centre in (30, 36))
    scores = scored(f"a{label[-4:]}", f"b{prediction[-4:]}").filter(like="dice")
    assert scores.iloc[0].tolist() == pytest.approx([(ours & theirs).sum() / ours.sum()], abs=0.01)


@pytest.mark.parametrize("images", [[], ["--images", "images/{id}.nii.gz"]])
def test_patterns_say_where_the_labels_are(images):
    shutil.copytree("out", "set/second_reader")
    scores = scored("set", "out", "--label", "second_reader/{id}.nii.gz", *images)
    assert scores["dice_1"].to_dict() == dict.fromkeys("abc", 1)


@pytest.mark.parametrize(
    ("labels", "predictions"), [("own", "out"), ("own/a.h5", "out"), ("set/labels", "own")]
)
def test_a_reader_reads_labels_and_predictions_of_its_format(tmp_path, labels, predictions):
    (tmp_path / "own").mkdir()
    for name in "abc":
        other = "out" if predictions == "own" else "set/labels"
        (tmp_path / f"own/{name}.h5").write_text(f"{other}/{name}.nii.gz")
    (tmp_path / "own_format.py").write_text(
        "import SimpleITK as sitk\n"
        "def read(path):\n"
        "    return sitk.ReadImage(path.read_text()) if path.suffix == '.h5' else None\n"
    )
    assert set(scored(labels, predictions, "--reader", "own_format.py:read")["dice_1"]) == {0.75}


def test_labels_are_scored_as_preprocess_numbers_them(tmp_path):
    (tmp_path / "own_steps.py").write_text(
        "def merge(image, label):\n    return image, label > 0\n"
    )
    scores = scored("list.csv", "out", "--preprocess", "own_steps.py:merge", "--no-cache")
    assert scores.loc["a", ["recall_1", "dice_2"]].tolist() == [0.375, 0]


def test_folders_are_compared_by_patient(tmp_path, capsys):
    pd.read_csv("list.csv").assign(patient=["p", "p", "q"]).to_csv("list.csv", index=False)
    (tmp_path / "old").mkdir()
    for name, shift in zip("abc", (2, 3, 1), strict=True):
        save(label_of(shift), tmp_path / f"old/{name}.nii.gz")
    table = scored("list.csv", "out", "--against", "old", "--summary", "both.csv")
    assert table["difference_dice_1"].tolist() == [0.25, 0.5, 0]
    interval = ttest_rel([0.75, 0.75], [0.375, 0.75]).confidence_interval()
    expected = pytest.approx([0.75, 0.5625, 0.1875, *interval, 3, 2, 1, 0])
    assert pd.read_csv("both.csv", index_col=[0, 1]).iloc[0].tolist() == expected
    assert "0.188" in capsys.readouterr().out
    tables = [score_folder("list.csv", 3, folder) for folder in ("out", "old")]
    assert compare(tables[0], tables[1][::-1], 3, "list.csv").iloc[0].tolist() == expected

    shutil.rmtree("set/images")
    (tmp_path / "old/a.nii.gz").write_bytes(b"")
    for labels in ("list.csv", "set/labels"):
        assert list(scored(labels, "out", "--against", "old", status=1).index) == ["b", "c"]


def test_a_class_that_only_the_other_folder_has_drops_no_case(tmp_path):
    shutil.copytree("out", "old")
    save(label_of() * 3, tmp_path / "old/a.nii.gz")
    table = scored("list.csv", "out", "--against", "old")
    assert table.loc["a", ["other_dice_1", "other_dice_3"]].tolist() == [0, 0]


def test_a_spurious_class_loses_against_a_rightly_empty_one():
    ids = pd.Index(["a", "b", "c"], name="id")
    ours = pd.DataFrame({"dice_1": [0.8, 0, np.nan], "label_volume_1": [1, 0, 0]}, ids)
    row = compare(ours, ours.assign(dice_1=[0.8, np.nan, np.nan]), 2).iloc[0]
    assert row[["difference", "cases"]].tolist() == [-0.5, 2]


def test_only_what_lies_within_a_mask_counts(tmp_path, capsys):
    mask = np.zeros_like(label_of())
    mask[..., 2:5] = 255
    save(mask, tmp_path / "mask.nii.gz")
    save(mask[:3], tmp_path / "short.nii.gz")
    listed = pd.read_csv("list.csv").assign(box="mask.nii.gz", bad=["", "short.nii.gz", "no.nii"])
    listed.to_csv("list.csv", index=False)
    table, whole = scored("list.csv", "out", "--within", "box"), scored("list.csv", "out")
    same = score_folder("list.csv", 3, "out", within="box")
    pd.testing.assert_frame_equal(table, same[table.columns])
    assert table.loc["a", ["dice_1", "hd95_1"]].tolist() == [1, 0] and "dice_2" not in table
    assert table["volume_1"].tolist() == pytest.approx((0.75 * whole["volume_1"]).tolist())
    assert main(["score", "list.csv", "out", "--within", "bad"]) == 1
    assert "3 of 3" in capsys.readouterr().err
