"""Histogram matching."""

import numpy as np

from segloader._kernels.compiling import kernel
from segloader._kernels.simd import LANES, floats, fma, load, maximum, minimum, pointer, store


@kernel
def map_histogram(values: np.ndarray, knots: np.ndarray, levels: np.ndarray) -> None:
    """`numpy.interp`, in place, as a sum of ramps."""
    data, size = pointer(values), values.size
    slopes = (levels[1:] - levels[:-1]) / np.maximum(knots[1:] - knots[:-1], 1e-30)
    for i in range(0, size, LANES):
        value, mapped = load(data, i, size - i), floats(levels[0])
        for k in range(len(slopes)):
            ramp = minimum(maximum(value, knots[k]), knots[k + 1]) - knots[k]
            mapped = fma(ramp, slopes[k], mapped)
        store(data, i, mapped, size - i)
