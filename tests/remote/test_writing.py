"""Predictions, tables, specs and models that go to a bucket."""

import io
import sys

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader.cli import main
from segloader.io import write_image
from tests.files import as_image, assert_same, classes, make_case, noise, write_list

SPEC = sl.PatchSpec((4, 6, 8), 3, normalize=None)


def model(images):
    """Its image is its label."""
    return np.eye(3, dtype=np.float32)[np.asarray(images)[..., 0].astype(int)]


@pytest.fixture
def table(bucket, tmp_path):
    made = [make_case(tmp_path, f"c{n}", n, image=classes(seed=n)) for n in range(2)]
    write_list(tmp_path / "test.csv", made)
    return f"{bucket.publish(tmp_path)}/test.csv"


def test_images_and_specs_are_written(bucket, tmp_path, web):
    write_image(as_image(noise()), f"{bucket.url}/out/a.mhd")
    assert bucket.keys() == ["out/a.mhd", "out/a.raw"]
    for name in ("a.mhd", "a.raw"):
        (tmp_path / name).write_bytes(bucket.get(f"out/{name}"))
    assert_same(sitk.ReadImage(tmp_path / "a.mhd"), as_image(noise()))
    SPEC.save(f"{bucket.url}/spec.json")
    assert sl.PatchSpec.load(f"{bucket.url}/spec.json") == SPEC
    with pytest.raises(sl.DataError, match="HTTP is only read"):
        SPEC.save(f"{web.url}/spec.json")


def test_a_folder_of_predictions_keeps_its_rules(table, bucket, tmp_path):
    loader, out = sl.TestLoader(table, SPEC), f"{bucket.url}/out"
    assert (loader.predict(model, out)["dice_1"] == 1).all()
    (tmp_path / "found.nii.gz").write_bytes(bucket.get("out/c1.nii.gz"))
    assert_same(sitk.ReadImage(tmp_path / "found.nii.gz"), as_image(classes(seed=1)))
    assert (loader.predict(model, out, skip_existing=True)["dice_2"] == 1).all()

    bucket.put("out/c0.nii.gz", edited := (tmp_path / "c1_label.nii.gz").read_bytes())
    with pytest.raises(sl.DataError, match=f"{out}/c0.nii.gz has been edited"):
        loader.predict(model, out)
    assert bucket.get("out/c0.nii.gz") == edited
    with pytest.raises(sl.DataError, match="would overwrite"):
        loader.predict(model, f"{bucket.url}/data", overwrite=True)
    loader.predict(model, out, overwrite=True)

    assert main(["score", table, out, "--quick", "-o", f"{bucket.url}/scores.csv"]) == 0
    assert pd.read_csv(io.BytesIO(bucket.get("scores.csv")))["dice_1"].tolist() == [1, 1]


def test_check_writes_a_list_and_a_table(table, bucket):
    folder, written = f"{bucket.url}/data", f"{bucket.url}/found.csv"
    assert main(["check", folder, "--write-list", written, "-o", f"{bucket.url}/check.csv"]) == 0
    assert sl.read_cases(written) == sl.read_cases(table)
    assert b"data/c0.nii.gz,data/c0_label.nii.gz" in bucket.get("found.csv")
    assert f"{folder}/c1.nii.gz".encode() in bucket.get("check.csv")


def test_a_training_goes_from_a_bucket_to_a_bucket(bucket, tmp_path, monkeypatch, capsys):
    from tests.workflow.trainings import write_data

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    data, folder = bucket.publish(write_data(tmp_path)), f"{bucket.url}/model"
    (tmp_path / "own.py").rename(tmp_path / "own.remote.py")  # which is run, and not imported
    command = ["train", data, "-o", folder, "--steps", "2", "--model", "own.remote.py:tiny"]
    assert main(command) == 0
    assert {"model/model.json", "model_training/report.html"} <= set(bucket.keys())
    assert main(command) == 0 and "is finished" in capsys.readouterr().out
    assert main(["predict", folder, f"{data}/images", f"{bucket.url}/out"]) == 0
    (held,) = pd.read_csv(io.BytesIO(bucket.get("model_training/scores.csv")))["id"]
    assert bucket.get(f"out/{held}.png") == bucket.get(f"model_training/predictions/{held}.png")
    assert held.encode() in bucket.get("out/scores.csv")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "own.remote.py"]
