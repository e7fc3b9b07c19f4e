"""The filters against scipy.ndimage."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segloader import ops
from segloader.ops.filters import linear
from segloader.ops.filters.arguments import EDGE_MODES

shapes = st.lists(st.integers(1, 7), min_size=1, max_size=3).map(tuple)
seeds = st.integers(0, 1000)
many = settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(params=["scipy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request, monkeypatch):
    """Make a tensor for one way of filtering: "torch" is the GPU's code on CPU tensors."""
    if request.param == "torch":
        monkeypatch.setattr(linear, "_scipy_can_run", lambda values: False)
    device = request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
    return lambda array: torch.tensor(array, device=device)


def noise(shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).uniform(0, 100, shape).astype(dtype)


def same(actual, expected, atol=1e-9):
    rtol = 1e-6 if expected.dtype == np.float32 else 0
    np.testing.assert_allclose(actual.numpy(force=True), expected, rtol, atol, strict=True)


def some_axes(ndim):
    return st.none() | st.lists(st.integers(-ndim, -1), min_size=1, unique=True)


def one_or_each(values, count):
    return values | st.lists(values, min_size=count, max_size=count)


@many
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["u1", "i2", "u2", "f4", "f8"]))
def test_gaussian_filter(on, data, shape, dtype):
    axes = data.draw(some_axes(len(shape)))
    count = len(axes or shape)
    arguments = {
        "sigma": data.draw(one_or_each(st.sampled_from([0.7, 0, 0.1, 1.5, 4]), count)),
        "order": 0 if dtype[0] == "u" else data.draw(one_or_each(st.integers(0, 3), count)),
        "mode": data.draw(one_or_each(st.sampled_from(EDGE_MODES), count)),
        "cval": data.draw(st.sampled_from([0.0, 7.5])),
        "truncate": data.draw(st.sampled_from([4.0, 1.2])),
        "radius": data.draw(st.none() | one_or_each(st.integers(0, 9), count)),
        "output": data.draw(st.sampled_from([None, np.float32, "float64"])),
        "axes": axes,
    }
    if np.any(np.equal(arguments["sigma"], 0.1)):  # its derivatives overflow an integer
        arguments["order"] = 0
    values = noise(shape, dtype)
    same(ops.gaussian_filter(on(values), **arguments), ndimage.gaussian_filter(values, **arguments))


def test_flat_integer_regions_are_truncated_as_in_scipy(on):
    values = np.arange(256, dtype=np.uint8)[:, None].repeat(5, axis=1)
    for sigma in (0.6, 1.0, 1.7, 2.0):
        expected = ndimage.gaussian_filter(values, sigma, axes=1)
        same(ops.gaussian_filter(on(values), sigma, axes=1), expected)


@many
@given(
    shape=shapes,
    order=st.integers(2, 5),
    mode=st.sampled_from(EDGE_MODES),
    dtype=st.sampled_from(["u1", "f4", "f8"]),
)
def test_spline_filter(on, shape, order, mode, dtype):
    values = noise(shape, dtype)
    expected = ndimage.spline_filter(values, order, mode=mode)
    same(ops.spline_filter(on(values), order, mode=mode), expected)


@pytest.mark.parametrize("mode", EDGE_MODES)
def test_spline_filter_on_long_lines(on, mode):
    values = noise((770, 2))
    same(ops.spline_filter(on(values), 5, mode=mode), ndimage.spline_filter(values, 5, mode=mode))


@pytest.mark.parametrize("name, setting", [("gaussian_filter", 1.2), ("spline_filter", 3)])
class TestLinearFilters:
    def test_output_may_be_the_input_or_overlap_it(self, on, name, setting):
        values = noise((6, 6), np.float32)
        expected = getattr(ndimage, name)(values, setting, output=np.float32)
        for view in (lambda x: x, lambda x: x.T):
            tensor = on(values)
            output = view(tensor)
            assert getattr(ops, name)(tensor, setting, output=output) is output
            same(output, expected, 1e-4)

    def test_the_input_is_left_alone(self, on, name, setting):
        tensor = on(noise((1, 5)))
        getattr(ops, name)(tensor, setting).zero_()
        same(tensor, noise((1, 5)))

    def test_complex_input(self, on, name, setting):
        values = noise((4, 5)) + 1j * noise((4, 5), seed=1)
        expected = getattr(ndimage, name)(values, setting, output=np.complex128)
        same(getattr(ops, name)(on(values), setting), expected)

    def test_half_precision_which_scipy_lacks(self, on, name, setting):
        values = noise((4, 5), np.float16)
        expected = getattr(ndimage, name)(values.astype(float), setting).astype(np.float16)
        same(getattr(ops, name)(on(values), setting, output=torch.float16), expected, 0.13)

    def test_gradient(self, device, name, setting):
        tensor = torch.tensor(noise((3, 4)), device=device, requires_grad=True)
        assert torch.autograd.gradcheck(lambda x: getattr(ops, name)(x, setting), tensor)


@pytest.mark.parametrize("name", ["binary_erosion", "binary_dilation"])
class TestMorphology:
    @settings(max_examples=200)
    @given(data=st.data(), shape=shapes, seed=seeds)
    def test_every_argument(self, device, name, data, shape, seed):
        rng = np.random.default_rng(seed)
        axes = data.draw(some_axes(len(shape)))
        count = len(axes or shape)
        sizes = data.draw(st.lists(st.integers(1, 4), min_size=count, max_size=count))
        structure = data.draw(st.sampled_from([rng.random(sizes) < 0.6, None]))
        if structure is None:
            sizes = [3] * count
        # SciPy pairs `origin` with `axes` as given, but the structure with them in sorted order.
        smallest = [min(sizes)] * count if axes else sizes
        origin = [data.draw(st.integers(-((n - 1) // 2), (n - 1) // 2)) for n in smallest]
        if axes is None and sizes[0] % 2 == 0 and data.draw(st.booleans()):
            origin[0] = -(sizes[0] // 2)
        iterations = data.draw(st.integers(-1, 3))
        if iterations < 1 and structure is not None:
            axes = axes and sorted(axes)
            structure[tuple(np.array(sizes) // 2 + origin)] = True  # or SciPy may never stop
        values = (rng.random(shape) < (0.8 if "erosion" in name else 0.2)) * np.float32(-0.5)
        mask = data.draw(st.sampled_from([None, rng.random(shape) < 0.7]))
        arguments = {"iterations": iterations, "origin": origin, "axes": axes}
        arguments["border_value"] = data.draw(st.integers(0, 1))
        expected = getattr(ndimage, name)(
            values, structure, mask=mask, brute_force=True, **arguments
        )
        if mask is not None and seed % 2:
            mask = torch.tensor(mask, device=device)
        tensor = torch.tensor(values, device=device)
        same(getattr(ops, name)(tensor, structure, mask=mask, **arguments), expected)

    @pytest.mark.parametrize("dtype", [bool, np.uint8, np.uint16, np.float32])
    def test_output_may_be_the_input(self, device, name, dtype):
        values = (noise((9, 9)) > (10 if "erosion" in name else 95)).astype(dtype)
        expected = getattr(ndimage, name)(values, np.ones((2, 3)), 2).astype(dtype)
        tensor = torch.tensor(values, device=device)
        structure = torch.ones(2, 3, device=device)
        assert getattr(ops, name)(tensor, structure, 2, output=tensor) is tensor
        assert 0 < expected.sum() < expected.size
        same(tensor, expected)


def test_dilating_until_stable_fills_holes(device):
    shell = np.pad(np.pad(np.zeros((3, 4, 5), bool), 1, constant_values=True), 6)
    outside = torch.tensor(~shell, device=device)
    flood = ops.binary_dilation(torch.zeros_like(outside), None, 0, outside, border_value=1)
    same(~flood, ndimage.binary_fill_holes(shell))


def test_a_result_that_never_settles_is_an_error():
    with pytest.raises(ValueError, match="never becomes stable"):
        ops.binary_dilation(torch.tensor([0, 0, 0, 0, 1, 0, 0, 0, 0, 0]), [1, 0, 1], iterations=0)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_no_axes_or_no_voxels(on, shape):
    values = np.ones(shape)
    same(ops.gaussian_filter(on(values), 1), values)
    same(ops.spline_filter(on(values)), values)
    same(ops.binary_dilation(on(values)), values.astype(bool))


X = torch.zeros(4, 5)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: ops.gaussian_filter(X.numpy(), 1), TypeError, "input must be a torch or Tensor"),
        (lambda: ops.gaussian_filter(X, (1, 2, 3)), ValueError, "sigma must be one value, or 2"),
        (lambda: ops.gaussian_filter(X, np.nan), ValueError, "sigma must be finite"),
        (lambda: ops.gaussian_filter(X, 1, -1), ValueError, "order must be"),
        (lambda: ops.gaussian_filter(X, 1, radius=-1), ValueError, "radius"),
        (lambda: ops.gaussian_filter(X, 1, mode="edge"), ValueError, "mode must be one of"),
        (lambda: ops.gaussian_filter(X, 1, cval=1j), ValueError, "must be real"),
        (lambda: ops.gaussian_filter(X, 1, axes=(0, -2)), ValueError, "distinct axes"),
        (lambda: ops.gaussian_filter(X, 1, axes=2), ValueError, "distinct axes"),
        (lambda: ops.gaussian_filter(X, 1, output=X.T), ValueError, r"output has shape \(5, 4\)"),
        (lambda: ops.gaussian_filter(X, 1, output=X.numpy()), TypeError, "output must be a dtype"),
        (lambda: ops.gaussian_filter(X, 1, output=X.to("meta")), ValueError, "output is on meta"),
        (lambda: ops.spline_filter(X, 1), ValueError, "order must be 2, 3, 4 or 5"),
        (lambda: ops.spline_filter(X + 0j, output=X), TypeError, "must be complex"),
        (lambda: ops.binary_erosion(X, [1, 1, 1]), ValueError, "structure must be 2D"),
        (lambda: ops.binary_erosion(X, origin=2), ValueError, "outside the structure"),
        (lambda: ops.binary_erosion(X, mask=X[:1]), ValueError, "mask has shape"),
        (lambda: ops.binary_erosion(X, iterations=1.5), TypeError, "integer"),
        (lambda: ops.binary_dilation(X + 0j), TypeError, "complex"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
