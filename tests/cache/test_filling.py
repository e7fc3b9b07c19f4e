"""The short cuts that make filling the cache fast."""

import numpy as np
import pytest

from segloader import DataWarning
from segloader._core.buffers import BufferPool
from segloader._kernels.volumes import moments, run_starts
from segloader.cache import fill
from segloader.cache.store import Store
from segloader.io import Case, load_case
from tests.files import as_image, classes, make_case, nifti, noise, patch_header, save


def test_memory_is_lent_again_only_when_no_view_of_it_is_left():
    pool, size = BufferPool(headroom=0.25), 1 << 23
    view = pool.allocate(size)[8:].view(np.int16).reshape(2, -1)[::-1]
    second = pool.allocate(size)
    assert not np.may_share_memory(view, second)
    address = view[-1].ctypes.data - 8
    del view
    again = pool.allocate(size - 5)
    assert (again.ctypes.data, again.size) == (address, size - 5)


def test_cases_that_pass_through_the_same_memory_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(fill, "BufferPool", lambda **_: BufferPool(headroom=0.25))
    arrays = [noise((5 + n % 3, 7, 9), seed=n) for n in range(9)]
    cases = [make_case(tmp_path, str(n), n, array) for n, array in enumerate(arrays)]
    store = Store(cases, cache=tmp_path)
    for n, array in enumerate(arrays):
        np.testing.assert_array_equal(store.open(n).image[0], array)
        np.testing.assert_array_equal(store.open(n).label, classes(array.shape, n))


@pytest.mark.parametrize("odd", [0, 1, 2])
@pytest.mark.parametrize("kind", ["alike", "mirrored", "unsigned", "scaled"])
def test_channels_are_joined_in_place_only_if_they_are_stored_alike(tmp_path, odd, kind):
    arrays = [noise(seed=n) for n in range(3)]
    images = [as_image(array) for array in arrays]
    if kind == "mirrored":
        images[odd] = images[odd][::-1]
    elif kind == "unsigned":
        arrays[odd] = arrays[odd].astype(np.uint16) + 40000
        images[odd] = as_image(arrays[odd])
    paths = [save(image, tmp_path / f"{n}.nii") for n, image in enumerate(images)]
    if kind == "scaled":
        patch_header(paths[odd], scl_slope=2)
        arrays[odd] = arrays[odd] * 2
    np.testing.assert_array_equal(load_case(Case("a", paths)).image, np.stack(arrays, -1))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("where", [0, 65535, 65536, -1])
def test_a_nan_is_found_in_any_piece_of_a_file(tmp_path, order, where):
    array = noise((33, 64, 64), np.float32)
    array.flat[where] = np.nan
    nifti(array, order=order).to_filename(tmp_path / "x.nii.gz")
    with pytest.warns(DataWarning, match="1 voxels that are NaN"):
        assert load_case(Case("a", tmp_path / "x.nii.gz")).image.flat[where] == 0


@pytest.mark.parametrize("centre", [-1e6, -1, 0, 1e6])
def test_float_moments_with_outliers_and_both_zeros(centre):
    values = np.random.default_rng(0).normal(centre, 1, 30_001).astype(np.float32)
    values[:9000], values[9000:20_000:3], values[-1] = 0.0, -0.0, centre + 1e4
    for sign in (1, -1):
        every = sign * values.astype(np.float64)
        some = every[every != 0]
        truth = every.min(), every.max(), every.mean(), every.std(), some.mean(), some.std()
        assert moments(every.astype(np.float32)) == pytest.approx(truth, rel=1e-9)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64])
@pytest.mark.parametrize("size", [1, 2, 65, 2**20 + 70])
def test_runs_start_where_the_value_changes(dtype, size):
    rng = np.random.default_rng(size)
    lengths = rng.choice([1, 2, 300], size // 50 + 1)
    flat = np.resize(np.repeat(rng.choice([0, 1, 256, -1], len(lengths)), lengths), size)
    flat = flat.astype(dtype)
    assert run_starts(flat).tolist() == [0, *np.flatnonzero(flat[1:] != flat[:-1]) + 1]
