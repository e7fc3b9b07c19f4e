import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from segloader.inference.predict.stitching import Stitcher, Windows

sizes = st.tuples(*[st.integers(1, 14)] * 3)
shapes = st.tuples(*[st.integers(1, 8)] * 3)
overlaps = st.sampled_from([0, 0.25, 0.5, 0.8])


def blended(windows, outputs):
    """The textbook way: a whole volume of weighted sums, divided by a whole volume of weights."""
    offsets = np.indices(windows.shape)
    squares = sum(
        ((o - (n - 1) / 2) / (n / 8)) ** 2 for o, n in zip(offsets, windows.shape, strict=True)
    )
    bell, pad = np.exp(-squares / 2)[..., None], 8
    total = np.zeros([n + 2 * pad for n in windows.size] + [outputs.shape[-1]])
    weight = np.zeros_like(total)
    for corner, output in zip(itertools.product(*windows.starts), outputs, strict=True):
        box = tuple(slice(c + pad, c + pad + n) for c, n in zip(corner, windows.shape, strict=True))
        total[box] += bell * output
        weight[box] += bell
    inner = (slice(pad, -pad),) * 3
    return total[inner] / weight[inner]


def resampled(scores, matrix, shape):
    at = np.tensordot(matrix[:3], [*np.indices(shape), np.ones(shape)], 1)
    channels = np.moveaxis(scores, -1, 0)
    result = np.stack(
        [ndimage.map_coordinates(c, at, order=1, mode="nearest") for c in channels], -1
    )
    limits = np.reshape(scores.shape[:3], (3, 1, 1, 1))
    result[((at < -0.5001) | (at > limits - 0.4999)).any(axis=0)] = np.eye(scores.shape[-1])[0]
    return result


def stitched(windows, outputs, matrix, shape, paint=(), probabilities=None):
    allocate = None if probabilities is None else lambda _: probabilities
    boxes = np.array([[(0, 0, 0), shape]])
    stitcher = Stitcher(windows, outputs.shape[-1], matrix, boxes, paint, allocate)
    (block,) = (block for output in outputs for block in stitcher.add(output))
    assert stitcher.missing == 0
    return block.classes


@given(st.integers(1, 200), st.integers(1, 64), st.floats(0, 0.95))
def test_windows_cover_the_volume_and_overlap_as_asked(size, width, overlap):
    windows = Windows.covering((1, 1, size), (1, 1, width), overlap)
    starts = np.array(windows.starts[2])
    if size <= width:
        assert len(starts) == 1
        assert abs(-starts[0] - (width - size) / 2) <= 0.5
    else:
        assert (starts[0], starts[-1]) == (0, size - width)
        assert (np.diff(starts) >= 1).all()
        assert (np.diff(starts) <= max(1, width * (1 - overlap) + 1e-6)).all()
    assert windows.weights(2).min() > 1e-6


@given(sizes, shapes, overlaps, sizes, st.booleans(), st.integers(0, 1000))
def test_equals_blending_and_resampling_whole_volumes(size, window, overlap, shape, turn, seed):
    rng = np.random.default_rng(seed)
    windows = Windows.covering(size, window, overlap)
    outputs = rng.dirichlet([1, 1, 1], (len(windows), *window)).astype(np.float32)
    linear = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    linear = np.array(size)[:, None] * linear / np.array(shape)
    if turn:
        linear = Rotation.from_rotvec(rng.uniform(-0.5, 0.5, 3)).as_matrix() @ linear
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = (np.array(size) - 1) / 2 - linear @ (np.array(shape) - 1) / 2
    expected = resampled(blended(windows, outputs), matrix, shape)

    probabilities = np.zeros((*shape, 3), np.float32)
    classes = stitched(windows, outputs, matrix, shape, probabilities=probabilities)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    np.testing.assert_array_equal(stitched(windows, outputs, matrix, shape), classes)
    chosen = np.take_along_axis(expected, classes[..., None], -1)[..., 0]
    np.testing.assert_allclose(chosen, expected.max(axis=-1), atol=1e-5)


def test_scores_are_resampled_before_the_argmax():
    # Class 2 wins at neither lattice voxel, but does halfway between them.
    outputs = np.array([[0.6, 0, 0.4], [0, 0.6, 0.4]], np.float32).reshape(1, 1, 1, 2, 3)
    windows = Windows.covering((1, 1, 2), (1, 1, 2), 0)
    assert stitched(windows, outputs, np.diag([1, 1, 0.5, 1]), (1, 1, 3)).tolist() == [[[0, 2, 1]]]


def test_sigmoid_channels_are_painted_in_order():
    outputs = np.array(list(itertools.product([0.2, 0.8], repeat=2))).reshape(1, 1, 1, 4, 2)
    windows = Windows.covering((1, 1, 4), (1, 1, 4), 0)
    classes = stitched(windows, outputs, np.eye(4), (1, 1, 4), paint=[(0, 5), (1, 300)])
    assert classes.tolist() == [[[0, 300, 5, 300]]]


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "NaN"), (3, "logits")])
def test_unusable_scores_are_refused(value, message):
    outputs = np.full((1, 2, 2, 2, 2), 0.5)
    outputs[0, 1, 1, 1, 1] = value
    windows = Windows.covering((2, 2, 2), (2, 2, 2), 0)
    with pytest.raises(ValueError, match=message):
        stitched(windows, outputs, np.eye(4), (2, 2, 2), paint=[(0, 1), (1, 2)])


def test_scores_held_are_less_than_one_slab_of_windows():
    size, window, channels = (160, 96, 32), (16, 16, 16), 40
    windows = Windows.covering(size, window, 0.5)
    output = np.broadcast_to(np.arange(channels, dtype=np.float32), (*window, channels)).copy()
    outputs = np.broadcast_to(output, (len(windows), *output.shape))
    stitched(Windows.covering(window, window, 0), outputs[:1], np.eye(4), window)  # compiles
    tracemalloc.start()
    try:
        classes = stitched(windows, outputs, np.eye(4), size)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (classes == channels - 1).all()
    assert peak < window[0] * size[1] * size[2] * channels * 4
