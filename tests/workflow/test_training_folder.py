"""What `segloader train` does with a folder that is incomplete, damaged, edited or older."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest

from segloader import DataError, PatchSpec, Segmenter
from segloader.loaders.batch_maker import Position
from segloader.workflow import model_folder
from segloader.workflow.resume_check import network_digest
from segloader.workflow.training_folder import TrainingFolder
from tests.workflow.trainings import train, write_data

RELEASE = Path(__file__).with_name("release_training")  # by 0.1.0, killed in its second fold
FLAGS = ["--steps=2", "--folds=2", "--model=own.py:net", "--augment=own.py:steps"]
FLAGS += ["--preprocess=own.py:pre"]
HELPER = "def squash(x):\n    return x * 0.5\n"
PIECES = """
import keras
from own_helper import squash
from segloader import augment

class Gain(keras.layers.Layer):
    def call(self, x):
        self.add_loss(0.001 * keras.ops.mean(x))
        return squash(x) + 1  # a remark

def net(spec, channels):
    image = keras.Input((*spec.shape, channels))
    return keras.Model(image, keras.layers.Dense(2, "linear")(Gain()(image)) + image)

def shift(image, label, rng):
    return image + 0.25, label

def steps(spec):
    return augment.Augmentation(image=[augment.Rotate(10)], array=[shift])

def pre(image, label):
    return image + 3, label
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    write_data(folder := tmp_path_factory.mktemp("trained"))
    (folder / "own.py").write_text(PIECES)
    (folder / "own_helper.py").write_text(HELPER)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("SEGLOADER_CACHE", str(folder / ".cache"))
        assert train(*FLAGS) == 0
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    """The training folder of a finished training's copy."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "copy"))
    return Path("model_training")


@pytest.fixture
def refusal(capsys):
    def refusal():
        assert train(*FLAGS) == 1
        return capsys.readouterr().err

    return refusal


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("own.py", '"linear"', '"hard_tanh"'),
        ("own.py", "(x) + 1", "(x) + 2"),
        ("own.py", "0.001 *", "0.002 *"),
        ("own_helper.py", "0.5", "0.6"),
        ("own.py", "Rotate(10)", "Rotate(20)"),
        ("own.py", "+ 0.25", "+ 0.75"),
        ("own.py", "image + 3", "image + 4"),
    ],
)
def test_an_edited_piece_is_refused(folder, refusal, name, old, new):
    shutil.rmtree("model")
    edit(name, old, new)
    assert ("labels" if "3" in old else "has changed since") in refusal()
    assert not Path("model").exists()


def test_stock_layers_are_told_apart_by_their_settings_and_not_by_their_names():
    def digest(activation="softmax", swapped=False):
        image = keras.Input((4, 4, 1))
        pair = [keras.layers.Dense(2)(image), keras.layers.Dense(2, "relu")(image)]
        merged = keras.layers.Subtract()(pair[::-1] if swapped else pair) * 2
        outputs = [keras.layers.Activation(activation)(merged), keras.layers.Softmax()(merged)]
        return network_digest(keras.Model(image, outputs), digest)

    assert digest() == digest()
    assert len({digest(), digest("sigmoid"), digest(swapped=True)}) == 3


@pytest.mark.parametrize("lost", ["scores.csv", "predictions/case1.png", "../model/spec.json"])
def test_what_is_missing_is_written_again(folder, capsys, lost):
    edit("own.py", "a remark", "another remark")
    before, written = (folder / lost).read_bytes(), Path("model/model.json").stat().st_mtime_ns
    (folder / lost).unlink()
    assert train(*FLAGS) == 0 and "is finished" not in capsys.readouterr().out
    assert (folder / lost).read_bytes() == before
    assert (Path("model/model.json").stat().st_mtime_ns != written) == ("model" in lost)
    assert train(*FLAGS) == 0 and "is finished" in capsys.readouterr().out


def test_a_model_is_not_trained_anew_for_the_sake_of_a_result(folder, refusal):
    (folder / "fold_1.npz").unlink()
    assert train(*FLAGS) == 0
    (folder / "report.html").unlink()
    assert "move model away" in refusal()


def test_an_edited_result_is_not_lost(folder, refusal):
    (folder / "scores.csv").write_text("my notes")
    (folder / "report.html").unlink()
    assert "scores.csv has changed" in refusal()
    assert (folder / "scores.csv").read_text() == "my notes"


@pytest.mark.parametrize("after", [False, True])
def test_a_kill_while_the_model_moves_leaves_only_its_own_claimed(folder, monkeypatch, after):
    write = model_folder.write

    def killed(path, description, models, drafted=None):
        if drafted is None:  # the trial of the user's model
            return write(path, description, models)

        def then_kill(draft):
            drafted(draft)
            if not after:
                raise KeyboardInterrupt

        write(path, description, models, then_kill)
        raise KeyboardInterrupt

    shutil.rmtree("model")
    with monkeypatch.context() as patch:
        patch.setattr(model_folder, "write", killed)
        assert train(*FLAGS) == 130
    if not after:
        other = keras.Sequential([keras.Input((8, 8, 1)), keras.layers.Dense(5, "softmax")])
        Segmenter(other, PatchSpec((8, 8), 5)).save("model")
    before = Path("model/model.json").read_bytes()
    assert train(*FLAGS) == (0 if after else 1)
    assert Path("model/model.json").read_bytes() == before


def test_a_state_of_another_fold_or_training_is_refused(folder, refusal):
    assert train(*FLAGS, "--seed", "1", to="other") == 0
    shutil.rmtree("model")
    for other in (folder / "fold_1.npz", "other_training/fold_0.npz"):
        shutil.copy(other, folder / "fold_0.npz")
        assert "fold_0.npz is the state of another fold or training" in refusal()


@pytest.mark.parametrize("name", ["fold_0.npz", "training.json", "spec.json", "outputs.json"])
def test_damage_is_refused_unless_it_changes_nothing(folder, name):
    def read():
        opened = TrainingFolder(Path("model"))
        plan, state = opened.open(), opened.state(0)
        return plan, opened.written, state.rows, state.step, [a.tolist() for a in state.arrays]

    whole, wanted, refused = (folder / name).read_bytes(), read(), 0
    places = range(0, len(whole), 5)
    flipped = [whole[:n] + bytes([whole[n] ^ 1 << n % 8]) + whole[n + 1 :] for n in places]
    for damaged in [b"", whole[:100], *flipped]:
        (folder / name).write_bytes(damaged)
        try:
            assert read() == wanted
        except DataError as error:
            refused += name in str(error)
    assert refused > len(flipped) / 2


def test_a_training_of_the_first_format_goes_on_at_its_patch_number(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    shutil.copytree(RELEASE, "model_training")
    firsts, advance = [], Position.advance
    monkeypatch.setattr(Position, "advance", lambda at: firsts.append(advance(at)) or firsts[-1])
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
    assert train(*flags) == 0
    assert "Fold 2 of 2 goes on from step" in capsys.readouterr().out
    assert firsts[0] == 3 * 16  # the stored step, and batch size
    with np.load(RELEASE / "fold_0.npz") as saved:
        for number, weights in enumerate(Segmenter.load("model").models[0].get_weights()):
            np.testing.assert_array_equal(weights, saved[f"best_{number}"])
    assert len(pd.read_csv("model_training/scores.csv")) == 4
    assert json.loads(Path("model_training/training.json").read_text())["version"] == 3
    assert train(*flags) == 0 and "is finished" in capsys.readouterr().out
