"""The layer's `data_format` and `padding`."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from segloader import ops
from tests.ops.helpers import run_python

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

from tests.ops.layer_checks import OPTIONS, check_against_torch  # noqa: E402


@pytest.mark.parametrize(("data_format", "padding", "mode"), OPTIONS)
def test_values_and_gradients_match_torchs_sampler(data_format, padding, mode):
    check_against_torch(data_format, padding, mode)


def test_they_match_in_a_graph_of_unknown_sizes():
    specs = [tf.TensorSpec([None] * 5)] * 2
    check_against_torch(
        "channels_last", "border", "linear", lambda run: tf.function(run, specs, autograph=False)
    )


def test_they_match_on_the_torch_backend():
    assert run_python("-m", "tests.ops.layer_checks", KERAS_BACKEND="torch").split() == ["torch"]


def test_border_takes_infinity_to_the_edge_and_nan_to_zero():
    volume = np.array([5, 6, 7], "uint8").reshape(1, 1, 3, 1)  # no batch axis
    grid = np.array([[[[-np.inf, 9, -9], [np.inf, 0, 0], [1, np.nan, 0]]]], "float32")
    layer = ops.GridSample3D(data_format="channels_last", padding="border")
    assert_array_equal(layer(volume, grid), [[[[5], [7], [0]]]])


def test_the_options_are_saved_and_an_older_config_gets_the_defaults():
    layer = ops.GridSample3D(data_format="channels_last", padding="border")
    copy = ops.GridSample3D.from_config(layer.get_config())
    assert (copy.data_format, copy.padding) == ("channels_last", "border")
    assert copy(keras.Input((4, 5, 6, 2)), keras.Input((7, 8, 9, 3))).shape == (None, 7, 8, 9, 2)
    old = ops.GridSample3D.from_config({"offset": [1, 2, 3], "inv_scale": None, "mode": "linear"})
    assert (old.data_format, old.padding) == ("channels_first", "zeros")


@pytest.mark.parametrize(
    ("volume", "points", "refused"),
    [
        ((32, 48, 32, 1), (32, 48, 32), True),
        ((32, 48, 32, 4), (8, 8, 8), True),
        ((2, 8, 8, 14), (2, 8, 8), True),
        ((None, None, None, 1), (None, None, None), True),
        ((1, 32, 48, 32), (8, 8, 8), False),
        ((64, 2, 32, 32), (8, 8, 8), False),  # many channels of a thin volume
        ((64, 32, 32, 2), (32, 32, 2), False),
        ((64, None, None, None), (8, 8, 8), False),
    ],
)
def test_a_volume_that_looks_channels_last_needs_its_format_stated(volume, points, refused):
    inputs = keras.Input(volume), keras.Input((*points, 3))
    asked = pytest.raises(ValueError, match="data_format='channels_last'")
    with asked if refused else nullcontext():
        ops.GridSample3D()(*inputs)
    stored = ops.GridSample3D.from_config({"mode": "linear"})
    for layer in (stored, ops.GridSample3D(data_format="channels_first")):
        assert layer(*inputs).shape == (None, volume[0], *points)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="data_format must be"):
        ops.GridSample3D(data_format="NDHWC")
    with pytest.raises(ValueError, match="padding must be"):
        ops.GridSample3D(padding="reflection")
    with pytest.raises(ValueError, match=r"\(N, Z, Y, X, C\)"):
        ops.GridSample3D(data_format="channels_last")(
            keras.Input((4, 1)), keras.Input((2, 2, 2, 3))
        )
