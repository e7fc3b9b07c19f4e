"""Cubic B-spline coefficients of a part of a scan."""

import math

import numpy as np

from segloader._kernels.taps import Taps
from segloader.augment.array_step import Operations
from segloader.engines.base import SPLINE_MARGIN, Array

# The prefilter's impulse response, cut off where it falls below float32 rounding.
_OFFSETS = np.arange(2 - SPLINE_MARGIN, SPLINE_MARGIN - 1)
_RESPONSE = (math.sqrt(3) - 2) ** np.abs(_OFFSETS)


def coefficients(values: Array, backend: Operations) -> Array:
    """Prefilter `values` and add a mirrored border of two voxels, but none to a single slice."""
    depth, height, width = values.shape
    return backend.mix(
        values, _prefilter(depth, 2 * (depth > 1)), _prefilter(height), _prefilter(width)
    )


def _prefilter(size: int, border: int = 2) -> Taps:
    outputs = np.arange(-border, size + border)
    if size == 1:
        return np.zeros((1, len(outputs)), np.int64), np.ones((1, len(outputs)))
    index = (outputs + _OFFSETS[:, None]) % (2 * size - 2)
    weights = np.repeat(_RESPONSE[:, None] / _RESPONSE.sum(), len(outputs), axis=1)
    return np.minimum(index, 2 * size - 2 - index), weights
