"""Train with Keras on the backend that KERAS_BACKEND names, with no TensorFlow to be had.

The argument is a folder to work in. It prints, as JSON, what `measures` gives there.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.modules["tensorflow"] = None

import keras
import numpy as np

import segloader as sl
from segloader.training import Dice, DiceCrossEntropy, ResumeStream, VolumeDice

PHANTOMS = Path(__file__).parents[2] / "test_data"


def measures():
    """The loss and the metric on fixed numbers, for each kind of label and weight."""
    rng, found = np.random.default_rng(0), []
    labels, logits = rng.integers(0, 3, (2, 4, 5), np.uint8), rng.normal(size=(2, 4, 5, 3))
    partly = np.float32([[1, 1, 0], [1, 0, 1]]).reshape(2, 1, 1, 3)
    for regions, weights in ((None, None), (None, partly), ([(1, 2), (2,), (1,)], partly)):
        options, scores = {"regions": regions, "from_logits": True}, logits.astype(np.float32)
        metric = Dice(3, **options)
        metric.update_state(labels, scores, weights)
        found += [DiceCrossEntropy(**options)(labels, scores, weights), metric.result()["dice"]]
    return [float(number) for number in found]


def trained(train, validation, first=0, last=3, folder=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(train.image_shape), keras.layers.Dense(3, "softmax")])
    model.compile(keras.optimizers.SGD(0.5), DiceCrossEntropy(), weighted_metrics=[Dice(3)])
    if first:
        model = keras.saving.load_model(folder / "model.keras")
    batches = train.batches(4)
    callbacks = [ResumeStream(batches)] * bool(folder) + options.pop("callbacks", [])
    options |= {"initial_epoch": first, "epochs": last, "callbacks": callbacks, "verbose": 0}
    history = model.fit(batches, validation_data=validation.batches(6), **options).history
    if folder:
        model.save(folder / "model.keras")
    return model.get_weights()[0], history


def main(folder):
    spec = sl.PatchSpec((32, 32), 3, labels="sparse", ignore_label=9)
    train = sl.TrainLoader(PHANTOMS / "train.csv", spec, samples_per_volume=2)
    validation = sl.ValidationLoader(PHANTOMS / "train.csv", spec, samples_per_volume=1)
    scans = sl.TestLoader(sl.read_cases(PHANTOMS / "validation.csv")[:1], spec, overlap=0)
    scorer = VolumeDice(scans, every=3, batch_size=256)
    unbroken, history = trained(train, validation, callbacks=[scorer])
    assert history["loss"][-1] < history["loss"][0]
    assert 0 <= history["val_volume_dice"][-1] <= 1 and 0 <= history["val_dice"][-1] <= 1
    broken, _ = trained(train, validation, 0, 1, folder)
    resumed, _ = trained(train, validation, 1, 3, folder)
    assert np.array_equal(resumed, unbroken) and not np.allclose(broken, unbroken)
    print(json.dumps(measures()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
