import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from segloader import TestLoader, TrainLoader
from segloader.training import ResumeStream, VolumeDice
from tests.inference.scans import plain_spec, random_label, write_case

zipped = tf.data.Dataset.zip
mixed = tf.data.Dataset.sample_from_datasets


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    image = np.random.default_rng(0).random((200, 200), np.float32)
    case = write_case(tmp_path_factory.mktemp("a"), "a", random_label(image.shape), image=image)
    return TrainLoader([case], plain_spec((4, 4)), cache=False)


def epochs(loader, build, first, steps, **options):
    """What epochs `first` to 3 read of two streams, with iterators made when Keras makes them."""
    a, b = (
        loader.dataset(1, steps=length, start_step=start).map(lambda x, _: x[0, 0, 0, 0])
        for length, start in ((4, 0), (6, 1000))
    )
    dataset = build(a, b)
    length, callback = int(dataset.cardinality()), ResumeStream(dataset, checkpoint=None, **options)
    callback.set_params({"steps": steps or (length if length > 0 else None)})
    callback.on_train_begin()
    read, batches = [], dataset.as_numpy_iterator()
    for epoch in range(first, 4):
        callback.on_epoch_begin(epoch)
        read.append([next(batches) for _ in range(steps)] if steps else list(dataset))
    return [np.array(tf.nest.flatten(each)).tolist() for each in read]


@pytest.mark.parametrize(
    ("build", "steps"),
    [
        (lambda a, b: zipped(a, b), None),
        (lambda a, b: zipped(a.repeat(), b).prefetch(3), None),
        (lambda a, b: b.take(2).concatenate(a.repeat(3).batch(2).map(tf.reduce_sum)), None),
        (lambda a, b: a.filter(lambda x: x > 0.2), None),
        (lambda a, b: mixed([a.repeat(), b.repeat()], seed=1).take(9), None),
        (lambda a, b: zipped(a.repeat(), b.repeat()).prefetch(2), 5),
        (lambda a, b: a.repeat(), 3),
    ],
)
def test_a_resumed_run_reads_what_an_unbroken_one_does(loader, build, steps):
    whole = epochs(loader, build, 0, steps, in_step=bool(steps))
    assert epochs(loader, build, 2, steps, in_step=bool(steps)) == whole[2:]
    values = [value for epoch in whole for value in epoch]
    assert len(set(values)) == len(values) > 8


def test_a_position_that_cannot_be_known_is_refused(loader):
    def build(a, b):
        return mixed([a.repeat(), b.repeat()], seed=1)

    with pytest.warns(UserWarning, match="cannot resume"):
        epochs(loader, build, 0, 3)
    with pytest.raises(ValueError, match="in_step=True"):
        epochs(loader, build, 2, 3)
    with pytest.raises(TypeError, match="made by a TrainLoader"):
        ResumeStream(tf.data.Dataset.range(3))
    with pytest.raises(ValueError, match="save_best_only"):
        ResumeStream(loader.batches(1), checkpoint=keras.callbacks.ModelCheckpoint("m.keras"))


def patches_in_fit(loader, batches, first, count, steps=None, at_once=1, **options):
    """The numbers of the patches that `fit` reads in `count` epochs from `first` on."""

    class Recorder(keras.Model):
        def train_step(self, batch):
            seen.append(numbers[float(batch[0][0, 0, 0, 0])])
            return {"loss": 0.0}

    numbers = {float(loader[number][0][0, 0, 0]): number for number in range(20)}
    seen, model, callbacks = [], Recorder(), [ResumeStream(batches, checkpoint=None, **options)]
    model.compile(run_eagerly=True, steps_per_execution=at_once)
    epochs = {"initial_epoch": first, "epochs": first + count, "steps_per_epoch": steps}
    model.fit(batches, callbacks=callbacks, verbose=0, shuffle=False, **epochs)
    return seen


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("feed", ["batches", "dataset"])
def test_epochs_that_do_not_divide_a_pass_resume_exactly_or_not_at_all(loader, feed):
    def fit(first, count):  # unbroken, the epochs have 2, 2, 1, 2, 2 and 1 batches
        return patches_in_fit(loader, getattr(loader, feed)(1, steps=5), first, count, 2)

    with pytest.warns(UserWarning, match="do not divide a pass of 5"):
        assert fit(0, 6) == [*range(10)]
    assert fit(1, 1) == [2, 3]
    with pytest.raises(ValueError, match="steps=2 and n_epochs=1"):
        fit(1, 2)
    assert patches_in_fit(loader, getattr(loader, feed)(1, steps=2), 2, 2) == [*range(4, 8)]


@pytest.mark.parametrize("first", [0, 2])
def test_resuming_counts_the_steps_that_an_execution_adds(loader, first):
    seen = patches_in_fit(loader, loader.dataset(1).repeat(), first, 2, 3, 2, in_step=True)
    assert seen == [*range(4 * first, 4 * first + 8)]


def fit(loader, folder, scores, crash=None):
    """Epoch n has the score `scores[n]`, and leaves it in the model's weight."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", run_eagerly=True)

    def score(epoch, logs):
        logs["score"] = scores[epoch]
        model.set_weights([np.full((1, 1), scores[epoch])])

    def cut(epoch, logs):
        if epoch == crash:
            raise OSError("power cut")

    dataset = loader.dataset(1, steps=1).map(lambda *_: (tf.ones((1, 1)), tf.ones((1, 1))))
    checkpoint = keras.callbacks.ModelCheckpoint(folder / "m.keras", "score", 0, True, mode="max")
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=score),
        checkpoint,
        ResumeStream(dataset, checkpoint=checkpoint),
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.LambdaCallback(on_epoch_end=cut),
    ]
    model.fit(dataset, epochs=len(scores), shuffle=False, verbose=0, callbacks=callbacks)


def kept(path):
    return keras.saving.load_model(path).get_weights()[0].item()


@pytest.mark.parametrize("last", [0.5, 1.0])
def test_a_resumed_run_replaces_the_best_model_only_with_a_better_one(loader, tmp_path, last):
    scores = [0.25, 0.75, 0.125, last]
    with pytest.raises(OSError, match="power cut"):
        fit(loader, tmp_path, scores, crash=1)
    fit(loader, tmp_path, scores)
    assert kept(tmp_path / "m.keras") == max(scores)
    assert json.loads((tmp_path / "m.keras.best.json").read_text())["best"] == max(scores)
    fit(loader, tmp_path, [0.125])  # a new run starts afresh
    assert kept(tmp_path / "m.keras") == 0.125


def test_a_best_model_of_unknown_score_is_set_aside(loader, tmp_path):
    with pytest.raises(OSError, match="power cut"):
        fit(loader, tmp_path, [0.75, 0.5], crash=0)
    (tmp_path / "m.keras.best.json").unlink()
    with pytest.warns(UserWarning, match="is kept as"):
        fit(loader, tmp_path, [0.75, 0.5])
    assert kept(tmp_path / "before-epoch-2.m.keras") == 0.75


@pytest.mark.filterwarnings("ignore:A resumed ModelCheckpoint")
@pytest.mark.parametrize("monitor", ["val_loss", "val_volume_dice"])
def test_a_resumed_run_that_validates_must_be_told_of_its_checkpoint(loader, tmp_path, monitor):
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "mse", run_eagerly=True)
    (best := tmp_path / "m.keras").write_text("the best model")
    batches, options = loader.batches(1, steps=1), {"validation_data": loader.batches(1, steps=1)}
    callbacks = [keras.callbacks.ModelCheckpoint(best, monitor, 0, True), ResumeStream(batches)]
    if monitor == "val_volume_dice":
        callbacks.insert(0, VolumeDice(TestLoader(loader.cases, loader.spec, cache=False)))
        options = {}
    with pytest.raises(ValueError, match="checkpoint=None"):
        model.fit(batches, initial_epoch=1, epochs=2, verbose=0, callbacks=callbacks, **options)
    assert best.read_text() == "the best model"
