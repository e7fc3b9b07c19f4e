"""Train, score and resume with Keras on another backend, with no TensorFlow to be had.

    KERAS_BACKEND=jax python tests/system/check_backends.py
    KERAS_BACKEND=torch python tests/system/check_backends.py

Both print the same losses and scores on fixed numbers, to rounding.
"""

import sys
import tempfile
from pathlib import Path

sys.modules["tensorflow"] = None

import keras
import numpy as np

import segloader as sl
from segloader.training import Dice, DiceCrossEntropy, ResumeStream, VolumeDice

PHANTOMS = Path(__file__).parents[2] / "test_data"


def measures():
    """The loss and the metric on fixed numbers, for partly labelled classes and regions."""
    rng, found = np.random.default_rng(0), []
    labels, logits = rng.integers(0, 3, (2, 4, 5), np.uint8), rng.normal(size=(2, 4, 5, 3))
    partly = np.float32([[1, 1, 0], [1, 0, 1]]).reshape(2, 1, 1, 3)
    for regions in (None, [(1, 2), (2,), (1,)]):
        options, scores = {"regions": regions, "from_logits": True}, logits.astype(np.float32)
        metric = Dice(3, **options)
        metric.update_state(labels, scores, partly)
        found += [DiceCrossEntropy(**options)(labels, scores, partly), metric.result()["dice"]]
    return [float(number) for number in found]


def main(folder):
    spec = sl.PatchSpec((32, 32), 3, labels="sparse", ignore_label=9)
    train = sl.TrainLoader(PHANTOMS / "train.csv", spec, samples_per_volume=2)
    validation = sl.ValidationLoader(PHANTOMS / "train.csv", spec, samples_per_volume=1)
    scans = sl.TestLoader(sl.read_cases(PHANTOMS / "validation.csv")[:1], spec, overlap=0)
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(train.image_shape), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.5), DiceCrossEntropy(), weighted_metrics=[Dice(3)])
    callbacks = [
        VolumeDice(scans, every=3, batch_size=256),
        keras.callbacks.ModelCheckpoint(str(folder / "{epoch}.weights.h5"), save_weights_only=True),
    ]
    options = {"epochs": 3, "verbose": 0, "validation_data": validation.batches(4)}
    history = model.fit(train.batches(4), callbacks=callbacks, **options).history
    assert history["val_loss"][-1] < history["val_loss"][0]
    assert 0 <= history["val_volume_dice"][-1] <= 1 and 0 <= history["val_dice"][-1] <= 1

    unbroken, batches = model.get_weights()[0], train.batches(4)
    model.load_weights(folder / "1.weights.h5")
    assert not np.allclose(model.get_weights()[0], unbroken)
    model.fit(batches, initial_epoch=1, callbacks=[ResumeStream(batches)], **options)
    assert np.array_equal(model.get_weights()[0], unbroken)
    print("passed:", *(f"{number:.5f}" for number in measures()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
