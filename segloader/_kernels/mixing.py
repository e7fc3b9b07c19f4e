"""Any linear map along each axis of a volume."""

import numpy as np

from segloader._kernels.compiling import kernel
from segloader._kernels.simd import LANES, floats, fma, load, pick, pointer, store
from segloader._kernels.taps import Taps


def mix(x: np.ndarray, z: Taps, y: Taps, along_x: Taps) -> np.ndarray:
    """Apply a linear map along each axis, giving a new array."""
    taps = [
        np.ascontiguousarray(part, dtype)
        for axis in (z, y, along_x)
        for part, dtype in zip(axis, (np.int32, np.float32), strict=True)
    ]
    out = np.empty([index.shape[1] for index in taps[::2]], np.float32)
    plane, row = np.empty(x.shape[1:], np.float32), np.empty(x.shape[2], np.float32)
    filter_separably(x, out, plane, row, np.empty(out.shape[2], np.bool_), *taps)
    return out


@kernel
def _blend(
    source: np.ndarray, out: np.ndarray, index: np.ndarray, weight: np.ndarray, i: int
) -> None:
    """out = the sum over t of weight[t, i] * source[index[t, i]]."""
    data, target, size = pointer(source), pointer(out), out.size
    for j in range(0, size, 2 * LANES):
        a = b = floats(0)
        for t in range(index.shape[0]):
            start = index[t, i] * size + j
            a = fma(load(data, start, size - j), weight[t, i], a)
            b = fma(load(data, start + LANES, size - j - LANES), weight[t, i], b)
        store(target, j, a, size - j)
        store(target, j + LANES, b, size - j - LANES)


@kernel
def filter_separably(
    x: np.ndarray,
    out: np.ndarray,
    plane: np.ndarray,
    row: np.ndarray,
    in_step: np.ndarray,
    iz: np.ndarray,
    wz: np.ndarray,
    iy: np.ndarray,
    wy: np.ndarray,
    ix: np.ndarray,
    wx: np.ndarray,
) -> None:
    """One plane and then one row at a time, so that partial results stay in the CPU's caches."""
    depth, height, width = out.shape
    taps, target, line, weights = ix.shape[0], pointer(out), pointer(row), pointer(wx)
    in_step[:] = True  # whether a vector's taps each read consecutive elements
    for t in range(taps):
        for i in range(width):
            in_step[i - i % LANES] &= ix[t, i] - ix[t, i - i % LANES] == i % LANES
    for z in range(depth):
        _blend(x, plane, iz, wz, z)
        for y in range(height):
            _blend(plane, row, iy, wy, y)
            start = (z * height + y) * width
            for i in range(0, width, LANES):
                left, value = width - i, floats(0)
                for t in range(taps):
                    if in_step[i]:
                        picked = load(line, ix[t, i], left)
                    else:
                        picked = pick(line, load(pointer(ix), t * width + i, left))
                    value = fma(picked, load(weights, t * width + i, left), value)
                store(target, start + i, value, left)
