"""The sampler, its layer and the filters on TensorFlow tensors."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from segloader import ops
from segloader.ops.sampling import torch_op
from tests.ops.helpers import random_index, random_volume, reference

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

VOLUME = random_volume((2, 2, 4, 5, 6))
GRID = random_index((2, 3, 4, 5), VOLUME)


@pytest.fixture
def placed(device):
    with tf.device(ops.bridge.tensorflow_device(torch.device(device))):
        yield


@pytest.fixture(params=["eager", "graph"])
def run(request):
    return (lambda function: function) if request.param == "eager" else tf.function


def constants(*tensors):
    return [tf.constant(tensor.numpy()) for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint16, torch.float16])
def test_values(placed, run, dtype):
    volume = random_volume(VOLUME.shape[1:], dtype)
    for mode, torch_mode in (("linear", "bilinear"), ("nearest", "nearest")):
        sample = run(ops.grid_sample_3d)
        result = sample(*constants(volume, GRID[0] / 2 + 1), (1, 1, 1), 2, mode=mode)
        assert isinstance(result, tf.Tensor) and result.dtype == tf.float32
        expected = reference(volume, GRID[0], torch_mode)
        assert_allclose(result, expected, atol=1e-5 * expected.abs().max().item())


@pytest.mark.parametrize("item", [slice(None), 0])
@pytest.mark.parametrize("tape_outside", [False, True])
def test_gradients_match_torchs_sampler(placed, run, item, tape_outside):
    inputs = [VOLUME[item], GRID[item] / 2 + 1, torch.ones(3), torch.tensor(2.0)]
    variables = [tf.Variable(each) for each in constants(*inputs)]

    def loss():
        return tf.reduce_sum(tf.gather(ops.grid_sample_3d(*variables), [1], axis=-4) ** 2)

    def gradients():
        with tf.GradientTape() as tape:
            value = run(loss)() if tape_outside else loss()
        return tape.gradient(value, variables)

    volume, grid, offset, inv_scale = inputs = [each.clone().requires_grad_() for each in inputs]
    value = reference(volume, (grid - offset) * inv_scale).select(-4, 1).square().sum()
    found = gradients() if tape_outside else run(gradients)()
    for actual, expected in zip(found, torch.autograd.grad(value, inputs), strict=True):
        assert_allclose(actual, expected, atol=1e-4 * expected.abs().max().item())


def test_the_op_reads_and_returns_memory_without_copying(run, monkeypatch):
    seen, forward = [], torch_op.forward_op

    def watched(volume, grid, *rest):
        out = forward(volume, grid, *rest)
        seen.extend(each.data_ptr() for each in (volume, grid, out))
        return out

    monkeypatch.setattr(torch_op, "forward_op", watched)
    with tf.device("CPU"):
        inputs = constants(VOLUME.to(torch.int16), GRID)
        result = run(ops.grid_sample_3d)(*inputs)
    assert seen == [ops.to_torch(each).data_ptr() for each in (*inputs, result)]


def test_the_volumes_gradient_is_not_computed_unless_wanted(run, monkeypatch):
    asked, backward = [], torch_op.backward_op
    monkeypatch.setattr(torch_op, "backward_op", lambda *a: asked.append(a[-2:]) or backward(*a))

    def gradient(volume, grid):
        with tf.GradientTape() as tape:
            tape.watch(grid)
            result = ops.grid_sample_3d(volume, grid)
        return tape.gradient(result, grid)

    run(gradient)(*constants(VOLUME, GRID))
    assert asked == [(False, True)]


def test_a_second_derivative_is_refused():
    volume, grid = constants(VOLUME, GRID)
    with tf.GradientTape() as outer:
        outer.watch(grid)
        with tf.GradientTape() as inner:
            inner.watch(grid)
            result = ops.grid_sample_3d(volume, grid)
        first = inner.gradient(result, grid)
    with pytest.raises(NotImplementedError, match="second derivative"):
        outer.gradient(first, grid)


def test_in_a_parallel_dataset_map():
    pairs = tf.data.Dataset.from_tensor_slices(tuple(constants(VOLUME, GRID))).repeat(10)
    samples = pairs.map(ops.grid_sample_3d, num_parallel_calls=4)
    assert samples.element_spec == tf.TensorSpec((2, 3, 4, 5), tf.float32)
    assert_allclose(
        np.stack(list(samples)), reference(VOLUME, GRID).repeat(10, *[1] * 4), atol=1e-3
    )


def test_sizes_unknown_while_tracing_are_checked_when_it_runs():
    specs = [tf.TensorSpec([None] * 5), tf.TensorSpec([None] * 5)]
    sample = tf.function(lambda volume, grid: ops.grid_sample_3d(volume, grid), specs)
    assert_allclose(sample(*constants(VOLUME, GRID)), reference(VOLUME, GRID), atol=1e-3)
    with pytest.raises(
        tf.errors.InvalidArgumentError, match="batch of 2 but grid has a batch of 1"
    ):
        sample(*constants(VOLUME, GRID[:1]))


def test_bad_arguments_are_named(run):
    volume, grid = constants(VOLUME, GRID)
    for call, error, message in [
        (lambda: ops.grid_sample_3d(volume, GRID), TypeError, "grid is a torch tensor but volume"),
        (lambda: ops.grid_sample_3d(tf.cast(volume, "int32"), grid), TypeError, "dtype int32"),
        (lambda: ops.grid_sample_3d(volume, grid[..., :2]), ValueError, "grid must be"),
        (lambda: ops.grid_sample_3d(volume, grid, tf.ones(2)), ValueError, "offset must be"),
        (lambda: ops.gaussian_filter(volume, 1, output=volume), TypeError, "tf.Variable"),
        (lambda: ops.binary_erosion(volume, mask=grid), ValueError, "mask has shape"),
        (lambda: ops.spline_filter(tf.constant(["a"])), TypeError, "string"),
    ]:
        with pytest.raises(error, match=message):
            run(call)()


@pytest.mark.gpu
def test_mixed_devices_are_refused(cuda):
    with pytest.raises(ValueError, match="volume is on cuda:0, grid is on cpu"):
        ops.grid_sample_3d(ops.to_tensorflow(VOLUME.to(cuda)), ops.to_tensorflow(GRID))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_filters(placed, run, dtype):
    values = VOLUME[0, 0].numpy().astype(dtype)
    mask, structure = VOLUME[1, 0].numpy() > -50, np.ones((1, 2, 2), bool)

    def filters(module, x, mask, structure):
        return [
            module.gaussian_filter(x, (1, 0.5, 2), mode="wrap"),
            module.spline_filter(x, 4),
            module.binary_erosion(x > -80, structure, mask=mask),
            module.binary_dilation(x > 80, iterations=0, mask=mask),
        ]

    found = run(lambda x, m: filters(ops, x, m, tf.constant(structure)))(
        tf.constant(values), tf.constant(mask)
    )
    for actual, expected in zip(found, filters(ndimage, values, mask, structure), strict=True):
        assert_allclose(actual.numpy(), expected, atol=1e-5, strict=True)


def test_a_variable_is_filtered_in_place(placed, run):
    values = VOLUME[0, 0].numpy()
    start = tf.constant(values)
    variable = tf.Variable(start)
    run(lambda: ops.gaussian_filter(variable, 1, output=variable))()
    smooth = ndimage.gaussian_filter(values, 1)
    assert_allclose(variable.numpy(), smooth, atol=1e-5)
    assert_array_equal(start, values)
    variable.assign((values > 50).astype("f4"))
    run(lambda: ops.binary_dilation(variable, output=variable))()
    assert_array_equal(variable.numpy(), ndimage.binary_dilation(values > 50))


def test_the_gradient_of_a_symmetric_filter_is_that_filter(placed, run):
    def gradient(values, upstream):
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = ops.gaussian_filter(values, 1, output=tf.float64, mode="constant")
        return tape.gradient(result, values, upstream)

    upstream = VOLUME[1, 0].double()
    expected = ndimage.gaussian_filter(upstream.numpy(), 1, mode="constant")
    assert_allclose(run(gradient)(*constants(VOLUME[0, 0], upstream)), expected, atol=1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_layer_saves_and_loads(placed, tmp_path, policy):
    inputs = [keras.Input(VOLUME.shape[1:], dtype="int16"), keras.Input(GRID.shape[1:])]
    layer = ops.GridSample3D(offset=np.array([1000, 1, 2]), inv_scale=2, dtype=policy)
    model = keras.Model(inputs, layer(*inputs))
    assert (model.output.shape, model.output.dtype) == ((None, 2, 3, 4, 5), "float32")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    volume, grid = VOLUME.to(torch.int16), GRID / 2 + torch.tensor([1000, 1, 2])
    result = loaded.predict([volume.numpy(), grid.numpy()], verbose=0)
    assert_allclose(result, reference(volume, GRID), atol=0.05)
    with pytest.warns(UserWarning, match="jit_compile"):
        loaded.compile(jit_compile=True)
    assert not loaded.jit_compile


def test_the_layer_checks_its_arguments():
    with pytest.raises(ValueError, match="mode must be"):
        ops.GridSample3D(mode="cubic")
    with pytest.raises(ValueError, match="offset must be"):
        ops.GridSample3D(offset=(1, 2))
    with pytest.raises(ValueError, match="grid must be"):
        ops.GridSample3D()(keras.Input((1, 2, 2, 2)), keras.Input((2, 2, 2, 2)))


def test_a_model_learns_a_known_shift(placed):
    shift = np.array([1.3, -0.8, 0.6])  # (x, y, z)
    z, y, x = np.indices((16, 16, 16))
    blob = (250 * np.exp(-((x - 8) ** 2 + (y - 7) ** 2 + (z - 8) ** 2) / 18)).astype(np.uint8)
    points = np.stack([x, y, z], axis=-1)[4:12, 4:12, 4:12].astype(np.float32)
    target = ndimage.map_coordinates(blob, (points + shift).T[::-1], np.float32, order=1).T

    volume, grid = keras.Input((1, 16, 16, 16), dtype="uint8"), keras.Input((8, 8, 8, 3))
    bias = keras.layers.Dense(3, kernel_initializer="zeros")
    model = keras.Model([volume, grid], ops.GridSample3D()(volume, grid + bias(grid * 0)))
    model.compile(keras.optimizers.Adam(0.1), "mse")
    batch = ((blob[None, None], points[None]), target[None, None])
    model.fit(tf.data.Dataset.from_tensors(batch).repeat(120), shuffle=False, verbose=0)
    assert_allclose(bias.bias.numpy(), shift, atol=0.01)
