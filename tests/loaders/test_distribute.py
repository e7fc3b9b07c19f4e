"""Real tf.distribute workers, on this machine's loopback address, against one plain `fit`."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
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


def run(mode, folder, environments):
    command = [sys.executable, "-m", "tests.loaders.distributed_run", mode, folder]
    outputs = [folder / f"{number}.npz" for number in range(len(environments))]
    with ExitStack() as stack:
        processes = []
        for output, environment in zip(outputs, environments, strict=True):
            processes.append(
                subprocess.Popen([*command, output], cwd=ROOT, env={**os.environ, **environment})
            )
            stack.callback(processes[-1].kill)
        assert [process.wait(240) for process in processes] == [0] * len(processes)
    return [dict(np.load(output)) for output in outputs]


def test_two_workers_train_to_the_weights_of_one(tmp_path, alone):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)]
    environments = [
        {"TF_CONFIG": json.dumps(config), "no_grpc_proxy": "127.0.0.1"} for config in configs
    ]
    workers = run("workers", tmp_path, environments)
    weights, patches = alone
    for worker in workers:
        assert worker["steps"].tolist() == [5, 5]
        for number, wanted in enumerate(weights):
            np.testing.assert_allclose(worker[f"arr_{number}"], wanted, atol=1e-5)
    assert sorted(np.concatenate([worker["made"] for worker in workers])) == patches
    resumed = np.concatenate([worker["resumed"] for worker in workers], axis=1)
    wanted = [image for image, _ in make_loader(False).dataset(BATCH, start_step=3)]
    np.testing.assert_array_equal(resumed, wanted)


def test_fit_on_two_replicas_reaches_the_weights_of_one(tmp_path, alone):
    (result,) = run("mirrored", tmp_path, [{}])
    for found, wanted in zip(result.values(), alone[0] * 2, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
