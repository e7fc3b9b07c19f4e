import keras
import numpy as np
import pytest

from segloader import Case, DataError, TestLoader, ValidationLoader
from segloader.training import DiceCrossEntropy, VolumeDice
from tests.inference.scans import plain_spec, random_label, write_case


class Script(keras.callbacks.Callback):
    """Makes the model perfect in one epoch, and blind to class 2 in the others."""

    def __init__(self, best):
        super().__init__()
        self.best = best

    def on_epoch_end(self, epoch, logs=None):
        bias = [0, -1, -4 if epoch == self.best else -100]
        self.model.set_weights([np.array([[0, 2, 4]]), np.array(bias)])


@pytest.fixture
def cases(tmp_path):
    return [write_case(tmp_path, f"c{n}", random_label(seed=n)) for n in range(2)]


def fit(cases, epochs, *callbacks):
    model = keras.Sequential([keras.Input((4, 6, 5, 1)), keras.layers.Dense(3)])
    model.compile("sgd", DiceCrossEntropy(from_logits=True))
    data = ValidationLoader(cases, plain_spec(), samples_per_volume=1).dataset(2)
    return model.fit(
        data, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks)
    ).history


def test_checkpoint_keeps_the_epoch_that_is_best_on_whole_scans(cases, tmp_path):
    loader, path = TestLoader(cases, plain_spec()), tmp_path / "best.keras"
    keep = keras.callbacks.ModelCheckpoint(path, "val_volume_dice", mode="max", save_best_only=True)
    history = fit(cases, 3, Script(best=1), VolumeDice(loader), keep)
    counts = [np.bincount(random_label(seed=n).ravel()) for n in range(2)]
    merged = np.mean([2 * one / (2 * one + two) for _, one, two in counts])
    assert history["val_volume_dice_1"] == pytest.approx([merged, 1, merged])
    assert history["val_volume_dice"] == pytest.approx([merged / 2, 1, merged / 2])
    assert (loader.predict(keras.saving.load_model(path), None)["dice_2"] == 1).all()


@pytest.mark.parametrize(("best", "logged"), [(1, [0] * 5), (2, [0, 0, 1, 1, 0])])
def test_epochs_that_are_left_out_repeat_the_latest_score(cases, best, logged):
    callback = VolumeDice(TestLoader(cases, plain_spec()), every=3)
    assert fit(cases, 5, Script(best), callback)["val_volume_dice_2"] == logged


def test_it_needs_whole_scans_with_labels(cases):
    with pytest.raises(TypeError, match="TestLoader"):
        VolumeDice(ValidationLoader(cases, plain_spec()))
    with pytest.raises(DataError, match="needs labels"):
        VolumeDice(TestLoader([Case("a", cases[0].images)], plain_spec()))
