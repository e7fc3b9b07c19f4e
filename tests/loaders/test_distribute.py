"""Real tf.distribute workers, on this machine's loopback address, against one plain `fit`."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import segloader as sl
from segloader import augment

ROOT, BATCH = Path(__file__).parents[2], 6
made = []


def note(image, label, rng):
    made.append(rng.random())
    return image, label


def make_loader(cache):
    recipe = augment.Augmentation(
        image=[augment.Rotate(30)], array=[augment.GaussianNoise(0.1), note]
    )
    spec = sl.PatchSpec((8, 16, 16), 3)
    return sl.TrainLoader(
        ROOT / "test_data" / "train.csv", spec, augment=recipe, samples_per_volume=4, cache=cache
    )


def make_model():
    start = keras.initializers.GlorotUniform(seed=0)
    layer = keras.layers.Dense(3, "softmax", kernel_initializer=start)
    model = keras.Sequential([keras.Input((8, 16, 16, 2)), layer])
    model.compile(keras.optimizers.SGD(0.5), "categorical_crossentropy")
    return model


@pytest.fixture(scope="module")
def alone():
    """The weights after two epochs of five steps, and a mark of each patch."""
    model = make_model()
    made.clear()
    model.fit(make_loader(False).dataset(BATCH), epochs=2, shuffle=False, verbose=0)
    assert np.abs(model.get_weights()[0] - make_model().get_weights()[0]).max() > 0.05
    return model.get_weights(), sorted(made)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]
    folder = tmp_path_factory.mktemp("distributed")
    command = [sys.executable, "-m", "tests.loaders.distributed_run", folder, *addresses]
    subprocess.run(command, cwd=ROOT, env={**os.environ, "no_grpc_proxy": "127.0.0.1"}, check=True)
    return {path.stem: dict(np.load(path)) for path in folder.glob("*.npz")}


def test_two_workers_train_to_the_weights_of_one(results, alone):
    workers = results["0"], results["1"]
    weights, patches = alone
    for worker in workers:
        assert worker["steps"].tolist() == [5, 5]
        for number, wanted in enumerate(weights):
            np.testing.assert_allclose(worker[f"arr_{number}"], wanted, atol=1e-5)
    assert sorted(np.concatenate([worker["made"] for worker in workers])) == patches
    resumed = np.concatenate([worker["resumed"] for worker in workers], axis=1)
    wanted = [image for image, _ in make_loader(False).dataset(BATCH, start_step=3)]
    np.testing.assert_array_equal(resumed, wanted)


def test_fit_on_two_replicas_reaches_the_weights_of_one(results, alone):
    for found, wanted in zip(results["mirrored"].values(), alone[0] * 2, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
