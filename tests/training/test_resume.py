import json

import keras
import numpy as np
import pytest
import tensorflow as tf

from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.feeds.tensorflow import dataset as tf_data
from segloader.training import ResumeStream

zipped = tf.data.Dataset.zip
mixed = tf.data.Dataset.sample_from_datasets


def stream(length):
    """A training dataset whose batches are their own numbers."""
    maker = BatchMaker(None, 1, Position(0, length), (), tuple)
    return tf_data._marked(tf_data._numbers(maker).prefetch(2), maker)


def epochs(build, first, steps):
    """What epochs `first` to 3 read, with iterators made when Keras makes them."""
    dataset = build(stream(4), stream(6))
    length, callback = int(dataset.cardinality()), ResumeStream(dataset)
    callback.set_params({"steps": steps or (length if length > 0 else None)})
    callback.on_train_begin()
    read, batches = [], dataset.as_numpy_iterator()
    for epoch in range(first, 4):
        callback.on_epoch_begin(epoch)
        read.append([next(batches) for _ in range(steps)] if steps else list(dataset))
    return [[np.array(tf.nest.flatten(batch)).tolist() for batch in each] for each in read]


@pytest.mark.parametrize(
    ("build", "steps", "third"),
    [
        (lambda a, b: zipped(a, b), None, [8, 12]),
        (lambda a, b: zipped(a, a), None, [16, 20]),
        (lambda a, b: zipped(zipped(a, b).map(lambda x, y: (y, x)), a), None, [12, 16, 20]),
        (lambda a, b: zipped(a.repeat(), b).prefetch(3), None, [16, 12]),
        (lambda a, b: b.take(2).concatenate(a.repeat(2)), None, [12]),
        (lambda a, b: a.filter(lambda x: x % 2 == 1), None, [9]),
        (lambda a, b: mixed([b, stream(6)], seed=1), None, [12]),
        (lambda a, b: zipped(a.repeat(), b.repeat()).prefetch(2), 5, [10, 10]),
        (lambda a, b: zipped(a, b).repeat(), 8, [16, 24]),
        (lambda a, b: a.repeat().enumerate().map(lambda n, x: x, num_parallel_calls=2), 3, [6]),
    ],
)
def test_a_resumed_run_reads_what_an_unbroken_one_does(build, steps, third):
    resumed = epochs(build, 2, steps)
    assert resumed == epochs(build, 0, steps)[2:]
    assert resumed[0][0] == third


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: mixed([a.repeat(), b.repeat()], seed=1),
        lambda a, b: zipped(a, b).repeat(),
        lambda a, b: zipped(a.repeat(), a.repeat()),
        lambda a, b: a.repeat().filter(lambda x: x % 2 == 0),
    ],
)
def test_a_position_that_cannot_be_known_is_refused(build):
    with pytest.warns(UserWarning, match="cannot resume"):
        epochs(build, 0, 3)
    with pytest.raises(ValueError, match="start_step"):
        epochs(build, 2, 3)


def fit(folder, scores, crash=None):
    """Epoch n has the score `scores[n]`, and leaves it in the model's weight."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile("sgd", "mse", run_eagerly=True)

    def score(epoch, logs):
        logs["score"] = scores[epoch]
        model.set_weights([np.full((1, 1), scores[epoch])])

    def cut(epoch, logs):
        if epoch == crash:
            raise OSError("power cut")

    dataset = stream(1).map(lambda _: (tf.ones((1, 1)), tf.ones((1, 1))))
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=score),
        keras.callbacks.ModelCheckpoint(folder / "m.keras", "score", 0, True, mode="max"),
        keras.callbacks.BackupAndRestore(folder / "backup"),
        keras.callbacks.LambdaCallback(on_epoch_end=cut),
        ResumeStream(dataset),
    ]
    model.fit(dataset, epochs=len(scores), shuffle=False, verbose=0, callbacks=callbacks)


def kept(path):
    return keras.saving.load_model(path).get_weights()[0].item()


@pytest.mark.parametrize("last", [0.5, 1.0])
def test_a_resumed_run_replaces_the_best_model_only_with_a_better_one(tmp_path, last):
    scores = [0.25, 0.75, 0.125, last]
    with pytest.raises(OSError, match="power cut"):
        fit(tmp_path, scores, crash=1)
    fit(tmp_path, scores)
    assert kept(tmp_path / "m.keras") == max(scores)
    assert json.loads((tmp_path / "m.keras.best.json").read_text())["best"] == max(scores)
    fit(tmp_path, [0.125])  # a new run starts afresh
    assert kept(tmp_path / "m.keras") == 0.125


def test_a_best_model_of_unknown_score_is_set_aside(tmp_path):
    with pytest.raises(OSError, match="power cut"):
        fit(tmp_path, [0.75, 0.5], crash=0)
    (tmp_path / "m.keras.best.json").unlink()
    with pytest.warns(UserWarning, match="is kept as"):
        fit(tmp_path, [0.75, 0.5])
    assert kept(tmp_path / "before-epoch-2.m.keras") == 0.75
