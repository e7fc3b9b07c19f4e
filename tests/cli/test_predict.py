"""`segloader predict`, and the functions that commands take by name."""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from segloader.cli import main
from segloader.cli._arguments import named_function

ROOT = Path(__file__).parents[2]


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A stored model of the channels t1 and t2, and two phantoms with labels."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "2")
    shutil.unpack_archive(ROOT / "tests" / "workflow" / "model_format_1.zip", "model")
    for part in ("images", "labels"):
        (tmp_path / "scans" / part).mkdir(parents=True)
        for path in (ROOT / "test_data" / part).glob("phantom_1*"):
            small = sitk.ReadImage(path)
            x, y, z = (size // 2 for size in small.GetSize())
            small = small[x - 4 : x + 4, y - 4 : y + 4, z - 2 : z + 2]
            sitk.WriteImage(small, tmp_path / "scans" / part / path.name)
    return tmp_path


def test_a_bad_scan_is_reported_and_the_other_is_predicted_and_scored(study, capsys):
    (study / "scans" / "images" / "phantom_10_t2.nii.gz").write_bytes(b"")
    assert main(["predict", "model", "scans", "out", "--format", "seg.nrrd"]) == 1
    out, err = capsys.readouterr()
    assert "1 of 2 cases in scans could not be predicted" in err
    assert "phantom_10  images/phantom_10_t2.nii.gz" in err
    assert "organ" in out and "1 prediction is in out, with the table scores.csv" in out
    assert list(pd.read_csv("out/scores.csv")["id"]) == ["phantom_11"]
    assert b"organ" in Path("out/phantom_11.seg.nrrd").read_bytes()


def test_structures_must_be_the_models_classes(study, capsys):
    command = ["predict", "model", "scans", "out", "--no-cache", "--structures"]
    assert main([*command, "lesion", "organ"]) == 1
    assert "which are organ, lesion" in capsys.readouterr().err
    assert main([*command, "Organ", "lesion"]) == 0


def test_files_are_predicted_after_the_users_function(study, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (study / "blank-all.py").write_text("def blank(image):\n    return image * 0\n")
    files = [f"scans/images/phantom_11_{name}.nii.gz" for name in ("t2", "t1")]
    for folder, options in [("plain", []), ("blank", ["--preprocess", "blank-all.py:blank"])]:
        assert main(["predict", "model", *files, folder, *options]) == 0
        voxels = sitk.GetArrayFromImage(sitk.ReadImage(f"{folder}/phantom_11.nii.gz"))
        assert np.any(voxels) == (folder == "plain")
    assert "warning: 1 of 1 case may need a look" in capsys.readouterr().err


def test_patterns_name_the_channels_and_the_label(study):
    for path in (study / "scans/images").iterdir():
        path.rename(str(path).replace("_t1", "_before").replace("_t2", "_after"))
    (study / "scans/labels/phantom_11.nii.gz").unlink()
    images = ["t2=images/{id}_after.nii.gz", "t1=images/{id}_before.nii.gz"]
    label = "labels/{id}.nii.gz"
    assert main(["predict", "model", "scans", "out", "--images", *images, "--label", label]) == 0
    scores = pd.read_csv("out/scores.csv", index_col="id")
    assert scores["label_volume_1"].notna().to_dict() == {"phantom_10": True, "phantom_11": False}


def test_drawn_labels_are_replaced_only_with_overwrite(study, capsys):
    before = (drawn := study / "scans/labels/phantom_10.nii.gz").read_bytes()
    command = ["predict", "model", "scans/images", "scans/labels"]
    assert main(command) == 1 and drawn.read_bytes() == before
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--overwrite"]) == 0 and drawn.read_bytes() != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "scans", "out"], "nowhere does not exist"),
        (["scans", "model", "out"], "scans is no model"),
        (["model", "nothing", "out"], "nothing does not exist"),
        (["model", "scans", "model/spec.json"], "End the command with a folder"),
        (["model", "scans", "model/out"], "patients' data in the model's folder"),
    ],
)
def test_slips_are_explained(study, capsys, arguments, message):
    assert main(["predict", *arguments]) == 1
    assert message in capsys.readouterr().err and not (study / "out").exists()


def test_functions_are_found_by_module_or_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("own_steps.py", "json.py"):
        (tmp_path / name).write_text("def twice(x):\n    return 2 * x\n")
    (tmp_path / "broken_steps.py").write_text("1 / 0")
    assert named_function("own_steps:twice") is named_function("own_steps.py:twice")
    assert named_function("json.py:twice")(2) == 4 and hasattr(sys.modules["json"], "loads")
    for text, message in [
        ("twice", "is not module:function"),
        ("lost.py:twice", "no file lost.py"),
        ("own_steps:thrice", "no function thrice"),
        ("broken_steps.py:twice", "ZeroDivisionError"),
    ]:
        with pytest.raises(argparse.ArgumentTypeError, match=message):
            named_function(text)


def test_the_least_certain_predictions_come_first(study, capsys):
    assert main(["predict", "model", "scans", "out"]) == 0
    confidence = pd.read_csv("out/scores.csv", index_col="id")["confidence"].sort_values()
    lines = [f"  {value:.2f}  {name}\n" for name, value in confidence.items()]
    assert len(lines) == 2 and "first:\n" + "".join(lines) in capsys.readouterr().out
