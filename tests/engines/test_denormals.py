"""Patches are the same on tf.data's threads, which take denormal floats for zero."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

import segloader as sl
from segloader._core.process import flushes, keeping_denormals
from tests.files import make_case

SPEC = sl.PatchSpec((8, 8, 8), 3, normalize=sl.normalize.ZScore(nonzero=True), labels="sparse")


def smooth(image):
    return sitk.SmoothingRecursiveGaussian(image, 0.5)


@pytest.fixture
def case(tmp_path):
    image = np.full((8, 8, 8), 1e-41, np.float32)
    image[0, 0, :2] = 1e-30, 3e-30
    return make_case(tmp_path, image=image, label=np.eye(8, dtype=np.uint8)[None].repeat(8, 0))


def test_tensorflows_thread_gets_its_own_mode_back_even_after_an_error():
    import tensorflow as tf

    def modes():
        seen = [flushes(), keeping_denormals(flushes)(), flushes()]
        with pytest.raises(ZeroDivisionError):
            keeping_denormals(lambda: 1 / 0)()
        return np.array([*seen, flushes()])

    data = tf.data.Dataset.range(1).map(lambda _: tf.numpy_function(modes, [], tf.bool))
    assert next(data.prefetch(1).as_numpy_iterator()).tolist() == [True, False, True, True]


@pytest.mark.parametrize("way", ["plain", "sitk engine", "sitk step", "restored", "preprocess"])
def test_a_dataset_has_the_bits_of_the_loaders_patches(case, tmp_path, way):
    step = sl.augment.Augmentation(image=[lambda image, label, rng: (smooth(image), label)])
    options = {
        "sitk engine": {"engine": "sitk"},
        "sitk step": {"augment": step},
        "preprocess": {"preprocess": smooth},
    }
    loader = sl.TrainLoader([case], SPEC, cache=tmp_path / "cache", **options.get(way, {}))
    wanted = np.stack([loader[n][0] for n in range(2)])
    assert np.count_nonzero(wanted) > 100
    if way in ("restored", "preprocess"):
        shutil.rmtree(tmp_path / "cache")
    assert next(iter(loader.dataset(2)))[0].numpy().tobytes() == wanted.tobytes()
