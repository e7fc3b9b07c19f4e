"""A SavedModel holds the sampler as plain TensorFlow ops; other graphs keep the kernels."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from segloader import ops
from tests.ops.helpers import random_index, random_volume, run_python

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


VOLUME = random_volume((2, 2, 4, 5, 6))
GRID = random_index((2, 3, 4, 5), VOLUME)
GRID[:, 0, 0, :, 0] = torch.tensor([np.nan, np.inf, 1e30, 0.5, 0.49999997])
GRID[:, 0, 0, :, 1:] = 1

SERVE = """
import sys
sys.modules["segloader"] = sys.modules["torch"] = None
import numpy as np, tensorflow as tf
folder = sys.argv[1]
model = tf.saved_model.load(folder + "/model")
np.savez(folder + "/out.npz", *model.serve(list(np.load(folder + "/in.npz").values())))
"""


def calls_python(function, *inputs):
    return "EagerPyFunc" in str(function.get_concrete_function(*inputs).graph.as_graph_def())


def test_an_exported_model_runs_in_a_process_without_segloader_or_torch(tmp_path):
    volume = keras.Input((None, None, None, 2), dtype="int16")
    grid = keras.Input((None, None, None, 3))
    moved = keras.layers.Rescaling(1.0, 0.25)(grid)
    layer = ops.GridSample3D(offset=(1, 0, -1), data_format="channels_last", padding="border")
    first = keras.ops.moveaxis(volume, -1, 1)
    outputs = [layer(volume, moved), ops.GridSample3D(mode="nearest")(first, grid)]
    model = keras.Model([volume, grid], outputs)
    inputs = [VOLUME.movedim(1, -1).short().numpy(), GRID.numpy()]
    expected = model.predict(inputs, verbose=0)
    model.export(tmp_path / "model", verbose=False)
    assert b"PyFunc" not in (tmp_path / "model/saved_model.pb").read_bytes()
    np.savez(tmp_path / "in.npz", *inputs)
    run_python("-c", SERVE, tmp_path)
    for actual, wanted in zip(np.load(tmp_path / "out.npz").values(), expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-4)


def test_a_saved_function_keeps_its_gradients_and_the_original_keeps_the_kernels(tmp_path):
    frame = ([[0, 0, 0], [1, -1, 0.5]], [1, 0.5, 2])
    inputs = [tf.constant(np.float32(each)) for each in (VOLUME.numpy(), GRID.numpy(), *frame)]

    def value_and_gradients(function):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            out = function(*inputs)
        return out, *tape.gradient(out, inputs, out)

    module = tf.Module()
    module.sample = tf.function(lambda *each: ops.grid_sample_3d(*each), autograph=False)
    expected = value_and_gradients(module.sample)
    tf.saved_model.save(module, tmp_path)
    assert b"PyFunc" not in (tmp_path / "saved_model.pb").read_bytes()
    assert calls_python(module.sample, *inputs)
    found = value_and_gradients(tf.saved_model.load(tmp_path).sample)
    for actual, wanted in zip(found, expected, strict=True):
        assert_allclose(actual, wanted, atol=1e-5 * np.abs(wanted).max(), equal_nan=False)


def test_a_saved_model_that_needs_python_is_refused(tmp_path):
    specs = [tf.TensorSpec(each.shape) for each in (VOLUME, GRID)]
    sample = tf.function(lambda v, g: ops.grid_sample_3d(v, g), specs, autograph=False)
    erode = tf.function(lambda v: ops.binary_erosion(v), specs[:1], autograph=False)
    for function in (sample.get_concrete_function(), erode):
        with pytest.raises(ValueError) as refusal:
            tf.saved_model.save(tf.Module(), tmp_path, signatures=function)
        assert "not run in another process" in f"{refusal.value} {refusal.value.__cause__}"
