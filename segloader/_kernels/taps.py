"""Linear maps along one axis, for a backend's `mix`."""

import numpy as np

Taps = tuple[np.ndarray, np.ndarray]
"""A linear map along one axis: output i is the sum over t of weight[t, i] * input[index[t, i]]."""


def unchanged(size: int) -> Taps:
    return np.arange(size)[None], np.ones((1, size))


def convolution(size: int, weights: np.ndarray) -> Taps:
    """A centred filter. Beyond its ends the axis is reflected, as by SciPy's "reflect"."""
    index = (np.arange(size) + np.arange(len(weights))[:, None] - len(weights) // 2) % (2 * size)
    return np.minimum(index, 2 * size - 1 - index), np.repeat(weights[:, None], size, axis=1)


def down_and_up(size: int, small: int) -> Taps:
    """Keep `small` voxels, each the nearest to its place, and interpolate linearly between them."""
    kept = (2 * np.arange(small) + 1) * size // (2 * small)
    position = np.clip((np.arange(size) + 0.5) * small / size - 0.5, 0, small - 1)
    low = position.astype(np.int64)
    share = position - low
    return kept[np.array([low, np.minimum(low + 1, small - 1)])], np.array([1 - share, share])
