"""Batches that torch makes, delivered by tf.data."""

import threading

import numpy as np
import pytest
import torch

from tests.ops.helpers import run_python

tf = pytest.importorskip("tensorflow")
pytest.importorskip("SimpleITK")

import keras  # noqa: E402

from segloader.loaders.feeds.tensorflow.dataset import map_on_device  # noqa: E402
from segloader.ops import to_torch  # noqa: E402

SPECS = (tf.TensorSpec((2, 3), tf.float32), tf.TensorSpec((2,), tf.uint8))


def maker(device, made=None):
    def make(step):
        image = torch.full((2, 3), float(step), device=device)
        if made is not None:
            made.append(image)
        return image, torch.full((2,), step % 2, dtype=torch.uint8, device=device)

    return make


def test_batches_come_in_order_in_torchs_own_memory(device):
    made = []
    dataset = map_on_device(tf.data.Dataset.range(5, 12), maker(device, made), SPECS, device)
    assert dataset.element_spec == SPECS and len(dataset) == 7
    batches = list(dataset)
    assert [float(image[0, 0]) for image, _ in batches] == list(range(5, 12))
    assert [to_torch(image).data_ptr() for image, _ in batches] == [m.data_ptr() for m in made]


def test_a_short_last_batch_int32_and_a_single_tensor(device):
    def make(step):
        return [torch.full((2 - step,), 300, dtype=torch.int32, device=device)]

    dataset = map_on_device(
        tf.data.Dataset.range(2), make, (tf.TensorSpec([None], "int32"),), device
    )
    assert dataset.element_spec == (tf.TensorSpec([None], "int32"),)
    assert [labels.numpy().tolist() for (labels,) in dataset] == [[300, 300], [300]]


def test_the_next_batch_is_made_before_it_is_asked_for(device):
    ahead = threading.Event()

    def make(step):
        if step == 1:
            ahead.set()
        return maker(device)(step)

    batches = iter(map_on_device(tf.data.Dataset.range(9), make, SPECS, device))
    next(batches)
    assert ahead.wait(30)


@pytest.mark.parametrize(
    "steps", [lambda d: d.repeat(), lambda d: d.filter(lambda step: step >= 0), lambda d: d.take(4)]
)
def test_cardinality_is_kept_and_later_steps_work(device, steps):
    numbers = steps(tf.data.Dataset.range(6))
    dataset = map_on_device(numbers, maker(device), SPECS, device)
    assert dataset.cardinality() == numbers.cardinality()
    assert [int(x) for x in dataset.take(3).map(lambda image, _: image[0, 0])] == [0, 1, 2]


def test_keras_fits_it_and_each_epoch_starts_one_pass(device):
    passes, made = iter(range(99)), []

    def one_pass(_):
        start = tf.numpy_function(lambda: np.int64(4 * next(passes)), [], tf.int64)
        return tf.data.Dataset.range(start, start + 4)

    steps = tf.data.Dataset.range(1).flat_map(one_pass)
    steps = steps.apply(tf.data.experimental.assert_cardinality(4))
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    dataset = map_on_device(steps, maker(device, made), SPECS, device)
    history = model.fit(dataset, epochs=3, shuffle=False, verbose=0)
    assert history.params["steps"] == 4 and int(model.optimizer.iterations) == 12
    assert [int(image[0, 0]) for image in made] == list(range(12))


def test_a_missing_gpu_is_an_error_at_once():
    with pytest.raises(RuntimeError, match="GPU 99 is needed"):
        map_on_device(tf.data.Dataset.range(1), maker("cpu"), SPECS, "cuda:99")


LEAVE_WHILE_PREFETCHING = """
import time, tensorflow as tf, torch
from segloader.loaders.feeds.tensorflow.dataset import map_on_device

def make(step):
    time.sleep(0.01 if step < 2 else 0.3)
    return [torch.ones(3)]

dataset = map_on_device(tf.data.Dataset.range(99), make, [tf.TensorSpec([3])], "cpu")
for _ in range(3):
    next(iter(dataset))  # an iterator is dropped while its thread works
batches = iter(dataset)
print(next(batches)[0].numpy())
"""


def test_python_exits_cleanly_while_a_batch_is_being_made():
    assert "[1. 1. 1.]" in run_python("-c", LEAVE_WHILE_PREFETCHING)
