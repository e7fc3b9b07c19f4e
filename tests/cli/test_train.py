import itertools
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk

from segloader import DataError, PatchSpec, Segmenter
from segloader.cli import main
from segloader.workflow import fold
from segloader.workflow.training_folder import TrainingFolder
from tests.inference.scans import voxels
from tests.workflow.trainings import train, write_data


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_data(tmp_path)


def test_two_commands_lead_from_a_folder_to_predictions(data, tmp_path, capsys):
    assert train("--steps", "80") == 0
    said = capsys.readouterr().out
    assert "Patches: 16×16 pixels" in said and "1 held out of 4" in said
    assert main(["predict", "model", "data/images", "out"]) == 0
    for number in range(4):
        found, true = (voxels(f"{kind}/case{number}.png") for kind in ("out", "data/labels"))
        assert (found == true).mean() > 0.9

    scores = pd.read_csv("model_training/scores.csv", index_col="id")
    (held,) = scores.index
    np.testing.assert_array_equal(
        voxels(f"model_training/predictions/{held}.png"), voxels(f"out/{held}.png")
    )
    assert held in (tmp_path / "model_training/report.html").read_text("utf-8")
    for file in (tmp_path / "model").iterdir():
        assert b"case" + held[-1].encode() not in file.read_bytes()
    capsys.readouterr()
    assert train("--steps", "80") == 0
    assert "is finished" in capsys.readouterr().out


def test_a_broken_run_of_folds_goes_on_to_the_same_weights(data, monkeypatch, capsys):
    flags = [
        "--steps",
        "12",
        "--folds",
        "2",
        "--model",
        "own.py:tiny",
        "--augment",
        "own.py:recipe",
    ]
    assert train(*flags, to="whole") == 0
    scores = pd.read_csv("whole_training/scores.csv")
    assert sorted(scores["id"]) == [f"case{n}" for n in range(4)]
    assert sorted(scores["fold"]) == [0, 0, 1, 1]
    assert "Mirroring y" in capsys.readouterr().out

    show = fold._show

    def killed(bar, share, state):
        if bar.desc == "Fold 2 of 2" and state.step == 4:
            raise KeyboardInterrupt
        show(bar, share, state)

    with monkeypatch.context() as patch:
        patch.setattr(fold, "_show", killed)
        patch.setattr(fold, "_STRETCH", (0, 0))  # the state is kept after every step
        assert train(*flags) == 130

    assert train(*flags[2:], "--steps", "14") == 1
    assert "was started with --steps 12" in capsys.readouterr().err
    for kind in ("images", "labels"):  # mirrored, which changes no statistic
        shutil.copy(path := f"data/{kind}/case0.png", "kept.png")
        sitk.WriteImage(sitk.GetImageFromArray(voxels(path)[::-1]), path)
        assert train(*flags) == 1
        assert "labels of case0 have changed" in capsys.readouterr().err
        shutil.copy("kept.png", path)
    shutil.copytree("whole", "model")
    assert train(*flags) == 1
    assert "another training made" in capsys.readouterr().err
    shutil.rmtree("model")

    assert train(*flags) == 0
    assert "Fold 2 of 2 goes on from step" in capsys.readouterr().out
    whole, resumed = (Segmenter.load(name).models for name in ("whole", "model"))
    for one, other in zip(whole, resumed, strict=True):
        for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
            np.testing.assert_array_equal(ours, theirs)
    assert not np.array_equal(whole[0].get_weights()[0], whole[1].get_weights()[0])


def test_the_last_weights_are_kept_and_a_single_case_is_warned_of(data, monkeypatch, capsys):
    for path in data.glob("*/case[123].png"):
        path.unlink()
    seen, dices = [], iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(
        fold.Fold, "_dice", lambda _, m: seen.append(m.get_weights()) or next(dices)
    )
    PatchSpec((8, 8), 2, label_map={1: 1}, spacing=(2, 2)).save("spec.json")
    assert train("--steps", "60", "--model", "own.py:tiny", "--spec", "spec.json") == 0
    assert "none can be held out" in capsys.readouterr().err
    model = Segmenter.load("model")
    assert model.spec == PatchSpec.load("spec.json")
    np.testing.assert_array_equal(model.models[0].get_weights()[0], seen[2][0])
    assert not np.array_equal(seen[1][0], seen[2][0])


def test_numbered_channels_keep_their_training_order_and_the_model_may_lie_in_the_data(data):
    for number in range(4):
        image = sitk.ReadImage(path := data / f"images/case{number}.png")
        path.unlink()
        for channel, values in enumerate([255 - image, image, image * 0]):
            sitk.WriteImage(values, data / f"images/case{number}_000{channel}.png")
    flags = ["--steps", "10", "--model", "own.py:tiny", "--image", "0001", "--image", "0000"]
    assert train(*flags, to="data/model") == 0
    model = Segmenter.load("data/model")
    assert main(["predict", "data/model", "data", "out"]) == 0
    images = [sitk.ReadImage(data / f"images/case0_000{channel}.png") for channel in (1, 0)]
    np.testing.assert_array_equal(voxels("out/case0.png"), voxels(model.predict(images)))
    assert (voxels("out/case0.png") != voxels(model.predict(images[::-1]))).any()


def test_a_state_is_restored_with_mixed_precision_or_without():
    def compiled(policy):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, dtype=policy)])
        optimizer = keras.optimizers.Adam()
        scaled = keras.optimizers.LossScaleOptimizer(optimizer) if "mixed" in policy else optimizer
        model.compile(scaled, "mse")
        scaled.build(model.trainable_variables)
        return model

    for first, then in itertools.permutations(["float32", "mixed_float16"]):
        values = [np.full(one.shape, 3, one.dtype) for one in fold._restored(compiled(first), [])]
        fold._restored(model := compiled(then), values)
        assert int(model.optimizer.iterations) == 3 and (model.get_weights()[0] == 3).all()
    with pytest.raises(DataError, match="does not fit"):
        fold._restored(model, values[1:])


def test_minutes_are_shared_by_the_folds(data, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(fold, "monotonic", lambda: next(ticks) / 4)
    assert train("--minutes", "0.2", "--folds", "2", "--model", "own.py:tiny") == 0
    ends = pd.read_csv("model_training/curves.csv").groupby("fold")["seconds"].max()
    assert ends.tolist() == pytest.approx([6, 6], abs=0.6)


def test_what_cannot_end_well_is_refused_before_it_starts(data, tmp_path, capsys):
    def refusal(*flags, **options):
        assert train("--steps", "2", *flags, **options) == 1
        return capsys.readouterr().err

    assert "Lambda" in refusal("--model", "own.py:with_lambda")
    assert "softmax" in refusal("--model", "own.py:with_sigmoid")
    assert "share weights" in refusal("--model", "own.py:sharing")
    assert "tiny(spec) failed" in refusal("--augment", "own.py:tiny")
    assert "would be lost" in refusal(to="data")
    assert "total over all folds" in refusal("--folds", "3")
    with TrainingFolder(tmp_path / "model").claimed():
        assert "another training" in refusal()
    (data / "images/case1.png").write_bytes((data / "images/case1.png").read_bytes()[:60])
    assert "case1.png" in refusal()
    assert sorted(path.name for path in tmp_path.glob("[!_]*")) == ["data", "own.py"]

    (folder := tmp_path / "model_training").mkdir()
    (folder / "notes.txt").write_text("mine")
    assert "holds notes.txt" in refusal()
    (folder / "fold_0.npz").write_bytes(b"")
    (folder / "training.json").write_text(
        json.dumps({"format": "segloader.training", "version": 9})
    )
    assert "Upgrade segloader" in refusal()
