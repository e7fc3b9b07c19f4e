"""`segloader.train`: its arguments, a loss of one's own, and callbacks."""

from contextlib import nullcontext
from functools import partial

import keras
import numpy as np
import pandas as pd
import pytest

import segloader as sl
from segloader.cli import with_flags
from segloader.workflow import fold
from tests.inference.scans import write_case
from tests.workflow.trainings import write_data

pytestmark = pytest.mark.usefixtures("data")


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_data(tmp_path)


def linear(spec, channels):
    layer = keras.layers.Dense(2, "softmax", kernel_initializer="zeros")
    return keras.Sequential([keras.Input((*spec.shape, channels)), layer])


def train(**options):
    return sl.train("data", "model", **{"model": linear, "batch_size": 2, **options})


def test_a_loss_and_a_rate_count_and_cannot_change(capsys):
    def weighted(factor):
        return lambda labels, scores: factor * keras.ops.mean(labels * scores[..., ::-1] ** 2)

    options = {"steps": 1, "loss": weighted(1), "learning_rate": 0.25}
    result = train(**options)
    # Adam's first step moves a weight by the rate, and both classes start at a half.
    np.testing.assert_allclose(abs(result.segmenter.models[0].get_weights()[0]), 0.25, rtol=1e-3)
    assert pd.read_csv(result.folder / "curves.csv")["loss"][0] == pytest.approx(0.125)
    assert result.summary.loc[("class 1", "dice"), "mean"] == result.scores["dice_1"].mean()
    assert not capsys.readouterr().out
    assert train(**options).scores.equals(result.scores)
    with pytest.raises(sl.DataError, match="the loss has changed"):
        train(**options | {"loss": weighted(2)})
    with pytest.raises(sl.DataError, match=r"with learning_rate=0\.25\. Give") as caught:
        train(**options | {"learning_rate": 0.5})
    assert "with --learning-rate 0.25. Give" in with_flags(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"folds": 9}, "Pass folds=4"),
        ({"steps": 2, "minutes": 1}, "leave out minutes="),
        ({"learning_rate": 0}, "learning_rate must be"),
        ({"callbacks": [keras.callbacks.ReduceLROnPlateau()]}, "each step's rate"),
        ({"loss": keras.losses.CategoricalCrossentropy(from_logits=True)}, "from_logits=False"),
        ({"loss": "dice", "spec": sl.PatchSpec((16, 16), 2, ignore_label=9)}, "ignore label"),
        ({"loss": lambda labels: 0}, "failed with TypeError"),
    ],
)
def test_errors_name_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        train(**options)


def test_tensorboard_draws_one_curve_across_folds_and_resumes(monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setattr(fold.FoldLength, "validations", 3)
    monkeypatch.setattr(fold, "_STRETCH", (0, 0))  # the state is kept after every step

    def kill(epoch, logs):
        if epoch == 4:
            raise KeyboardInterrupt

    options = {"steps": 12, "folds": 2, "loss": "sparse_categorical_crossentropy"}
    killer = keras.callbacks.LambdaCallback(on_epoch_end=kill)
    with pytest.raises(KeyboardInterrupt):
        train(**options, callbacks=[killer, keras.callbacks.TensorBoard("logs")])
    train(**options, callbacks=[keras.callbacks.TensorBoard("logs")])
    for run, tag in (("train", "epoch_loss"), ("validation", "epoch_dice")):
        logged = events.EventAccumulator(f"logs/{run}").Reload().Tensors(tag)
        assert sorted(event.step for event in logged) == list(range(6))


def test_a_callback_may_end_a_fold_with_earlier_weights(monkeypatch):
    seen, dices = [], iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(fold.FoldLength, "validations", 5)
    monkeypatch.setattr(
        fold.Fold, "_dice", lambda _, m: seen.append(m.get_weights()[0]) or next(dices)
    )
    stop = keras.callbacks.EarlyStopping("val_dice", mode="max", restore_best_weights=True)
    result = train(steps=10, callbacks=[stop])
    assert len(seen) == 3 and not np.array_equal(seen[1], seen[2])
    np.testing.assert_array_equal(result.segmenter.models[0].get_weights()[0], seen[1])


def test_a_pet_on_its_own_grid_excuses_no_label_that_is_on_neither(tmp_path):
    label, rows = np.pad(np.ones((4, 4, 4), np.uint8), 2), []
    grids = {"a": (1, 1, 1), "b": (2, 2, 2), "c": (1.5, 1.5, 1.5)}
    files = {n: write_case(tmp_path, n, label, spacing=mm) for n, mm in grids.items()}
    for name, case in files.items():
        images = {"image_ct": files["a"].images[0], "image_pet": files["b"].images[0]}
        rows.append({"id": name, **images, "label": case.label})
    with pytest.raises(sl.DataError, match=r"not on the grid.*resample=True") as caught:
        sl.train(pd.DataFrame(rows), "model", steps=1)
    assert [name for name, _ in caught.value.findings] == ["c"]


@pytest.mark.parametrize(
    ("loss", "logits", "is_partial", "message"),
    [
        ("categorical_crossentropy", True, False, "takes probabilities"),
        (keras.losses.Tversky(), True, False, "takes probabilities"),
        (keras.losses.Tversky(), False, False, "ignore label"),
        (lambda labels, scores: keras.ops.mean(scores), True, False, "ignore label"),
        ("categorical_crossentropy", False, True, "that a case lacks"),
        (keras.losses.CategoricalCrossentropy(from_logits=True), True, False, None),
        (partial(keras.losses.categorical_crossentropy, from_logits=True), True, False, None),
        (sl.training.DiceCrossEntropy(), False, True, None),
    ],
)
def test_a_loss_must_suit_the_scores_and_the_labels(loss, logits, is_partial, message):
    spec = sl.PatchSpec((8, 8), 2, ignore_label=9)
    with pytest.raises(sl.DataError, match=message) if message else nullcontext():
        fold.check_loss(loss, spec, from_logits=logits, is_partial=is_partial)
