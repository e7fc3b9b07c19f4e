"""The numba engine's routines against SciPy, in memory that allows them no slip.

Every array, and exactly the room that a job asks for, lies against a page that cannot be touched.
So a read or write beyond either end kills the process. Each job runs twice, on memory that held
NaN and on memory that held numbers, and must give the same bits.
"""

import ctypes
import math
import mmap
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from segloader._core.buffers import BufferPool
from segloader._kernels import jobs
from segloader.engines.base import Labels
from segloader.engines.numba_engine import NumbaEngine
from segloader.sampling.field import Field
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

SIZES = 1, 2, 3, 5, 15, 16, 17, 31, 33, 48
KINDS = "copy", "permuted", "aligned", "planar", "general", "bent"
CURVES = Curve(), Curve(40, 0.01), Curve(50, 0.02, 20, 150), Curve(90, 0.03, 10, 200, True)
DOUBT = 2e-3  # voxels from an edge or a half, within which rounding may decide
seeds = st.integers(0, 2**32).map(np.random.default_rng)

mprotect = getattr(ctypes.CDLL(None), "mprotect", None) if os.name == "posix" else None


class Guarded(BufferPool):
    """Its arrays end at a forbidden page, or begin at one, and hold the byte `filling`."""

    def __init__(self, at_end, filling):
        super().__init__()
        self.at_end, self.filling = at_end, filling

    def empty(self, shape, dtype):
        size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
        inner = -(-size // page) * page
        block = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
        block[:] = self.filling
        for start in (0, page + inner) if mprotect else ():
            assert mprotect(ctypes.c_void_p(block.ctypes.data + start), page, 0) == 0
        start = page + (inner - size) * self.at_end
        return block[start : start + size].view(dtype).reshape(shape)

    def allocate_at_least(self, size):
        return self.allocate(size)

    def copy(self, array):
        copied = self.empty(array.shape, array.dtype)
        copied[...] = array
        return copied


@pytest.fixture(scope="module", autouse=True)
def no_spare_room():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "_LEAST_ROOM", 0)
        yield


def guarded(work):
    """The arrays that `work(engine, memory)` gives, which must not depend on the memory."""
    results = []
    for memory in Guarded(True, 0xFF), Guarded(False, 0x47):
        engine = NumbaEngine(memory, memory)
        results.append(work(engine, memory))
        engine.finish()
    for one, other in zip(*results, strict=True):
        np.testing.assert_array_equal(one.view(np.uint8), other.view(np.uint8))
    return results[0]


def shape_of(rng, sizes=SIZES, most=12_000):
    while math.prod(shape := tuple(rng.choice([*sizes, 129], 3).tolist())) > most:
        pass
    return shape


def random_map(rng, kind, shape, extent, flat):
    """Most patches cross the scan's edge. Some lie well inside it, or wholly outside."""
    matrix, fields = np.diag(rng.choice([-1.0, 1.0], 3)), ()
    if kind == "permuted":
        matrix = matrix[[0, 2, 1] if flat else rng.permutation(3)]
    elif kind != "copy":
        matrix *= rng.choice([0.03, 0.5, 1, 1, 2, 7, *rng.uniform(0.3, 1.6, 6)], 3)
    if kind == "planar" or (flat and kind in ("general", "bent")):
        matrix[1:, 1:] = np.linalg.qr(rng.normal(size=(2, 2)))[0] @ matrix[1:, 1:]
        matrix[0, 0] = rng.choice([-1, 1, 2])
    elif kind in ("general", "bent"):
        matrix = np.linalg.qr(rng.normal(size=(3, 3)))[0] @ matrix
    if kind == "bent":
        fields = tuple(Field.random(rng, 3, shape, (5.0, 9.0, 7.5), 2) for _ in range(2))
    centre = np.array(extent) * (0.5 + rng.choice([0.05, 0.5, 0.5, 1.5]) * rng.uniform(-1, 1, 3))
    start = centre - 0.5 - matrix @ (np.array(shape) - 1) / 2
    if kind in ("copy", "permuted") or (kind == "aligned" and rng.random() < 0.5):
        start = start.round()
    start[0] = start[0].round() if kind == "planar" else start[0]
    affine = np.column_stack([matrix, start])
    if flat:
        affine[0], affine[:, 0] = 0, 0
        for field in fields:
            field.control[0], field.control[:, 1:] = 0, field.control[:, :1]
    return VoxelMap(affine, fields)


def check_patch(mapping, middle, volume, curves, cubic, shape, codes, table):
    marked = np.argwhere(codes) if codes.any() else np.zeros((1, 3), int)
    box = tuple(np.column_stack([marked.min(axis=0), marked.max(axis=0) + 1]).ravel().tolist())

    def work(engine, memory):
        out = memory.empty((len(volume), *shape), np.float32)
        kind = np.uint8 if table is None else table.dtype
        classes = memory.empty(shape if middle is None else shape[1:], kind)
        labels = Labels(memory.copy(codes), table, classes, box)
        engine.sample(mapping, middle, memory.copy(volume), curves, cubic, out, labels)
        return out, classes

    out, classes = guarded(work)

    at = np.tensordot(mapping.affine, [*np.indices(shape), np.ones(shape)], 1)
    at += mapping.displacement(*map(np.arange, shape))
    if middle is not None:
        at[0] = np.indices(shape)[0] + middle - shape[0] // 2
    ends = np.reshape(codes.shape, (3, 1, 1, 1)) - 0.5
    inside = ((at >= -0.5) & (at < ends)).all(axis=0)
    halves = np.abs(at % 1 - 0.5)
    doubtful = (halves < DOUBT) & (halves > 0)
    sure = ~(doubtful & ((at < 0) | (at > ends - 0.5))).any(axis=0)
    for scan, curve, found in zip(volume, curves, out, strict=True):
        values = curve(scan).astype(np.float64)
        order, mode = (3, "mirror") if cubic else (1, "nearest")
        expected = ndimage.map_coordinates(values, at, order=order, mode=mode) * inside
        tolerance = 2e-4 * 255 * curve.scale  # float32's error in a position, on white noise
        np.testing.assert_allclose(found[sure], expected[sure], rtol=0, atol=tolerance)
        assert not found[sure & ~inside].any()

    picked = codes[*np.floor(at + 0.5).clip(0, ends - 0.5).astype(int)]
    expected, sure = (picked if table is None else table[picked]) * inside, ~doubtful.any(axis=0)
    if middle is not None:
        expected, sure = expected[shape[0] // 2], sure[shape[0] // 2]
    np.testing.assert_array_equal(classes[sure], expected[sure])


def random_label(rng, extent):
    """Codes in a part of the scan, and no table, one of bytes, or one for over 255 classes."""
    form = rng.integers(3)
    codes = np.zeros(extent, np.uint16 if form == 2 else np.uint8)
    part = codes[*(slice(rng.integers(n) // 2, n - rng.integers(n) // 2) for n in extent)]
    part[...] = rng.integers(0, 700 if form == 2 else 256, part.shape)
    if not form:
        return codes, None
    table = rng.integers(1, 1000, 700).astype(np.int32 if form == 2 else np.uint8)
    table[0] *= rng.integers(2)
    return codes, table


@pytest.mark.parametrize("cubic", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@given(rng=seeds)
def test_patches_agree_with_scipy(kind, cubic, rng):
    shape, extent, middle = shape_of(rng), shape_of(rng), None
    if rng.random() < 0.3:
        shape, middle = (int(rng.choice([1, 3, 5])), *shape[1:]), int(rng.integers(extent[0]))
    mapping = random_map(rng, kind, shape, extent, middle is not None)
    curves = CURVES[3], *(CURVES[n] for n in rng.integers(4, size=rng.integers(3)))
    volume = rng.integers(0, 256, (len(curves), *extent)).astype(np.int16)
    volume[rng.random(volume.shape) < 0.2] = 0
    check_patch(mapping, middle, volume, curves, cubic, shape, *random_label(rng, extent))


@pytest.mark.parametrize("kind", ["planar", "bent"])
@given(rng=seeds, channels=st.sampled_from([1, 3, 4]))
def test_pictures_agree_with_scipy(kind, rng, channels):
    """Bytes have a blender of their own, which also takes the label."""
    shape, extent = shape_of(rng, (3, 16, 17, 33, 70)), shape_of(rng, most=60_000)
    middle = int(rng.integers(extent[0])) if kind == "bent" or rng.random() < 0.7 else None
    shape = shape if middle is None else (int(rng.choice([1, 1, 3])), *shape[1:])
    mapping = random_map(rng, kind, shape, extent, middle is not None)
    straight = *CURVES[:2], Curve(0, 1 / 255, 0, 255)
    curves = tuple(straight[n] for n in rng.integers(3, size=channels))
    volume = rng.integers(0, 256, (channels, *extent), np.uint8)
    check_patch(mapping, middle, volume, curves, False, shape, *random_label(rng, extent))


@pytest.mark.parametrize("kind", ["aligned", "general", "bent"])
@settings(max_examples=4)
@given(rng=seeds)
def test_cubic_patches_that_need_a_small_part_of_their_box(kind, rng):
    shape, extent = tuple(rng.permutation([2, 17, 70]).tolist()), (70, 75, 90)
    volume = rng.integers(0, 256, (1, *extent)).astype(np.int16)
    mapping = random_map(rng, kind, shape, extent, False)
    check_patch(mapping, None, volume, CURVES[:1], True, shape, *random_label(rng, extent))


def changed(x, operation, *arguments):
    def work(engine, memory):
        getattr(engine.backend, operation)(own := memory.copy(x), *arguments)
        return [own]

    return guarded(work)[0]


@given(rng=seeds)
def test_blur_agrees_with_scipy(rng):
    expected = x = rng.random(shape_of(rng), np.float32)
    weights = [rng.random(rng.choice([1, 2, 4, 9, 20])) for _ in range(3)]
    for axis, half in enumerate(weights):
        half /= 2 * half.sum() - half[0]
        expected = ndimage.convolve1d(expected, [*half[:0:-1], *half], axis, np.float64)
    found = changed(x, "convolve", [half.tolist() for half in weights])
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@given(rng=seeds)
def test_coarsening_agrees_with_scipy(rng):
    x = rng.random(shape_of(rng), np.float32)
    sizes = [int(rng.integers(1, n + 1)) for n in x.shape]
    kept = [(2 * np.arange(k) + 1) * n // (2 * k) for k, n in zip(sizes, x.shape, strict=True)]
    zoom = np.divide(x.shape, sizes)
    expected = ndimage.zoom(x[np.ix_(*kept)], zoom, order=1, mode="nearest", grid_mode=True)
    np.testing.assert_allclose(changed(x, "coarsen", sizes), expected, rtol=0, atol=1e-6)


@given(rng=seeds, invert=st.booleans(), keep_stats=st.booleans())
def test_gamma_and_contrast_agree_with_their_formulas(rng, invert, keep_stats):
    x = rng.normal(3, 2, shape_of(rng)).astype(np.float32)
    exact, power = x.astype(np.float64), rng.uniform(0.6, 1.6)
    low, high, mean = exact.min(), exact.max(), exact.mean()
    stretched = ((exact - mean) * power + mean).clip(low, high)
    np.testing.assert_allclose(changed(x, "stretch", power), stretched, rtol=0, atol=1e-5)
    expected = exact
    if x.size > 1:
        origin, span = (high, low - high) if invert else (low, high - low)
        expected = ((exact - origin) / span) ** power * span + origin
        if keep_stats:
            expected = (expected - expected.mean()) * exact.std() / expected.std() + mean
    found = changed(x, "apply_gamma", power, invert, keep_stats)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * (high - low) + 1e-6)


@pytest.mark.parametrize("power", [0.01, 0.3, 1, 2, 2.01, 7, 100])
@pytest.mark.parametrize("span", [1e-12, 1, 1e35])
def test_gamma_holds_over_many_octaves_and_keeps_the_extremes(power, span):
    x = (np.append(0, np.geomspace(1e-9, 1, 5002)) * span).astype(np.float32)[None, None]
    found, exact = changed(x, "apply_gamma", power, False, False), x / np.float64(x.max())
    np.testing.assert_allclose(found / x.max(), exact**power, rtol=0, atol=2e-5)
    assert found.min() == 0 and found.max() == pytest.approx(x.max(), rel=2e-7 * max(power, 1))


@pytest.mark.parametrize("stray", [np.nan, np.inf, -np.inf])
def test_gamma_stays_within_its_table_whatever_a_patch_holds(stray):
    x = np.random.default_rng(0).random((1, 1, 600), np.float32)
    x[..., 40], x[..., 56] = 1e30, stray
    changed(x, "apply_gamma", 0.7, False, False)


@given(rng=seeds)
def test_colour_steps_stay_within_their_planes(rng):
    rgb, curves = rng.random((3, *shape_of(rng)), np.float32), [Curve()[:4]] * 3

    def work(engine, memory):
        planes = list(map(memory.copy, rgb))
        engine.backend.turn_hue(planes, curves, 120, 1)
        engine.backend.restain(planes, curves, 1, (1, 1, 0, 0))
        return planes

    np.testing.assert_allclose(guarded(work), np.roll(rgb, 1, axis=0), rtol=0, atol=1e-5)


@given(rng=seeds, channels=st.integers(1, 6))
def test_waiting_in_the_queue_changes_no_result(rng, channels):
    """The queue reorders jobs by channel, and leaves their last maps to `interleave`."""
    shape = shape_of(rng, (1, 3, 8, 16, 17))
    patches = rng.random((2, channels, *shape), np.float32)
    steps = [
        ("add_noise", 0.1, 7),
        ("apply_gamma", 0.8, False, True),
        ("apply_gamma", 1.3, True, False),
        ("stretch", 1.2),
        ("rescale", 0.2, 1.5, 0.1, 0.0, 1.0),
        ("rescale", 0.0, 0.7, -0.1, -np.inf, np.inf),
        ("apply_gamma", 2.5, False, False),
        ("convolve", [[0.5, 0.25]] * 3),
        ("coarsen", [(n + 1) // 2 for n in shape]),
    ]
    drawn = rng.integers(0, (channels, len(steps)), (2, 3 * channels, 2))

    def work(engine, memory):
        out = memory.empty((2, *shape, channels), np.float32)
        for planes, own, place in zip(map(memory.copy, patches), drawn, out, strict=True):
            for channel, step in own:
                getattr(engine.backend, steps[step][0])(planes[channel], *steps[step][1:])
            engine.interleave(planes, place)
        return [out]

    expected = patches.copy()
    for planes, own in zip(expected, drawn, strict=True):
        for channel, step in own:
            planes[channel] = changed(planes[channel], *steps[step])
    np.testing.assert_array_equal(guarded(work)[0], np.moveaxis(expected, 1, -1))


@settings(max_examples=100)
@given(rng=seeds, ndim=st.sampled_from([2, 3]), count=st.sampled_from([2, 31, 32, 33, 256, 300]))
def test_coarser_labels_and_their_encoding_agree_with_numpy(rng, ndim, count):
    factors, small = rng.choice([1, 2, 3, 4], ndim), shape_of(rng, most=1000)[:ndim]
    shape = rng.integers(1, 4), *(factors * small)
    classes = rng.integers(0, count, shape).astype(np.uint8 if count <= 256 else np.int32)
    table = np.zeros((max(count, 256), rng.choice([1, 2, 3, 4, 5, 16, 17, 20])), np.float32)
    table[:count] = rng.integers(0, 2, (count, table.shape[1]))

    def work(engine, memory):
        level = engine.shrunk(memory.copy(classes), tuple(factors.tolist()))
        return level, engine.look_up(level, table), engine.look_up(level, table[:, 0].copy())

    level, rows, values = guarded(work)
    expected = classes[:, *(slice(factor // 2, None, factor) for factor in factors)]
    np.testing.assert_array_equal(level, expected, strict=True)
    np.testing.assert_array_equal(rows, table[expected], strict=True)
    np.testing.assert_array_equal(values, table[expected, 0], strict=True)
