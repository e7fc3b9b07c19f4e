"""The sampler's CPU kernels.

A volume arrives as the flat memory it spans, with its strides in elements, so any layout is read
in place. numba has no float16: such a volume arrives as its bits, with a `table` of their values.
Points are a flat grid and a `frame`, which holds offset (x, y, z) and then inv_scale (x, y, z).
`shape` is in int32 if that is ample: only AVX-512 turns vectors of floats into int64.
"""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel

BLOCK = 512  # points located at a time; their scratch rows stay in the L1 cache
ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
NOWHERE = np.float32(-2)

Layout = tuple[int, int, int, int]  # (c, z, y, x)
Volume = tuple[np.ndarray, np.ndarray | None, Layout, Layout]  # flat, table, shape, strides
Points = tuple[np.ndarray, np.ndarray]
Cells = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A block's first corners, their sides that exist (2 bits an axis), and their fractions."""


@kernel
def _read(flat: np.ndarray, at: int | np.integer, table: np.ndarray | None) -> np.float32:
    if table is None:
        return np.float32(flat[np.uint64(at)])  # unsigned: no test for a negative index
    return table[flat[np.uint64(at)]]


@kernel
def _split(point: np.float32, offset: np.float32, scale: np.float32, size: Any) -> tuple[Any, Any]:
    """The voxel at or below a coordinate, and the fraction past it. NaN and far go to voxel -2."""
    index = (point - offset) * scale
    index = index if (index > NOWHERE) & (index <= np.float32(size)) else NOWHERE
    below = np.floor(index)
    return type(size)(below), index - below


@kernel
def _within(index: Any, size: int) -> np.bool_:
    return (index >= 0) & (index < size)


@kernel
def _mix(low: np.float32, high: np.float32, fraction: np.float32) -> np.float32:
    return low * (ONE - fraction) + high * fraction


@kernel
def _sides(index: np.int64, size: int) -> np.int32:
    """Bit 0: the voxel `index` exists. Bit 1: the next one does."""
    return np.int32(_within(index, size)) | np.int32(_within(type(size)(index + 1), size)) << 1


@kernel
def _cells() -> Cells:
    return np.empty(BLOCK, np.int64), np.empty(BLOCK, np.int32), np.empty(3 * BLOCK, np.float32)


@kernel
def _locate(given: Points, low: int, n: int, volume: Volume, cells: Cells) -> None:
    """Fill `cells` for the n points from `low` on."""
    (_, _, shape, strides), (first, sides, fractions) = volume, cells
    points, frame = given[0][3 * low : 3 * (low + n)], given[1]
    ox, oy, oz, sx, sy, sz = frame[0], frame[1], frame[2], frame[3], frame[4], frame[5]
    for i in range(n):
        x, fractions[i] = _split(points[3 * i], ox, sx, shape[3])
        y, fractions[BLOCK + i] = _split(points[3 * i + 1], oy, sy, shape[2])
        z, fractions[2 * BLOCK + i] = _split(points[3 * i + 2], oz, sz, shape[1])
        first[i] = z * strides[1] + y * strides[2] + x * strides[3]
        sides[i] = _sides(x, shape[3]) | _sides(y, shape[2]) << 2 | _sides(z, shape[1]) << 4


@kernel
def _needs(corner: int) -> int:
    """The bits of `sides` that corner number zyx (in binary) needs."""
    return 1 << (corner & 1) | 4 << (corner >> 1 & 1) | 16 << (corner >> 2)


@kernel
def _step(corner: int, strides: Layout) -> int:
    return (corner >> 2) * strides[1] + (corner >> 1 & 1) * strides[2] + (corner & 1) * strides[3]


@kernel
def _slot(corner: int, i: int) -> int:
    """Where point i's corner is kept. Neighbours along x lie together, so they move as one."""
    return (corner & 6) * BLOCK + 2 * i + (corner & 1)


@kernel
def _gather(volume: Volume, channel: int, n: int, cells: Cells, corners: np.ndarray) -> None:
    """Read the eight corners of each point, 0 where there is no voxel, into `corners`."""
    strides, (first, sides, _) = volume[3], cells
    flat = volume[0][channel * strides[0] :]
    for i in range(n):
        at, present = first[i], sides[i]
        if present == 63 and strides[3] == 1:
            for k in range(0, 8, 2):
                row = np.uint64(at + _step(k, strides))
                corners[_slot(k, i)], corners[_slot(k + 1, i)] = flat[row], flat[row + np.uint64(1)]
        elif present == 63:
            for k in range(8):
                corners[_slot(k, i)] = flat[np.uint64(at + _step(k, strides))]
        else:
            for k in range(8):
                corners[_slot(k, i)] = 0
                if present & _needs(k) == _needs(k):
                    corners[_slot(k, i)] = flat[np.uint64(at + _step(k, strides))]


@kernel
def _along_x(
    corners: np.ndarray, table: np.ndarray | None, k: int, i: int, fraction: np.float32
) -> np.float32:
    low, high = _read(corners, _slot(k, i), table), _read(corners, _slot(k + 1, i), table)
    return _mix(low, high, fraction)


@kernel
def _slope_x(corners: np.ndarray, table: np.ndarray | None, k: int, i: int) -> np.float32:
    return _read(corners, _slot(k + 1, i), table) - _read(corners, _slot(k, i), table)


@inlined
def _rows(corners: np.ndarray, table: np.ndarray | None, fractions: np.ndarray, i: int) -> Any:
    """Point i's four rows mixed along x, and its fractions along y and z."""
    fx = fractions[i]
    v00, v01 = _along_x(corners, table, 0, i, fx), _along_x(corners, table, 2, i, fx)
    v10, v11 = _along_x(corners, table, 4, i, fx), _along_x(corners, table, 6, i, fx)
    return v00, v01, v10, v11, fractions[BLOCK + i], fractions[2 * BLOCK + i]


@kernel
def linear(volume: Volume, points: Points, out: np.ndarray, start: int, stop: int) -> None:
    """Fill out[:, start:stop]. The arithmetic is apart from the reads, so it vectorises."""
    cells, corners = _cells(), np.empty(8 * BLOCK, volume[0].dtype)
    table, fractions = volume[1], cells[2]
    for low in range(start, stop, BLOCK):
        n = min(BLOCK, stop - low)
        _locate(points, low, n, volume, cells)
        for c in range(len(out)):
            _gather(volume, c, n, cells, corners)
            row = out[c, low : low + n]
            for i in range(n):
                v00, v01, v10, v11, fy, fz = _rows(corners, table, fractions, i)
                row[i] = _mix(_mix(v00, v01, fy), _mix(v10, v11, fy), fz)


@kernel
def _locate_nearest(given: Points, low: int, n: int, volume: Volume, at: np.ndarray) -> None:
    """Find each point's nearest voxel, or -1. floor(x + 0.5) would round 0.49999997 up."""
    _, _, shape, strides = volume
    points, frame = given[0][3 * low : 3 * (low + n)], given[1]
    ox, oy, oz, sx, sy, sz = frame[0], frame[1], frame[2], frame[3], frame[4], frame[5]
    for i in range(n):
        x, fx = _split(points[3 * i], ox, sx, shape[3])
        y, fy = _split(points[3 * i + 1], oy, sy, shape[2])
        z, fz = _split(points[3 * i + 2], oz, sz, shape[1])
        x, y, z = x + (fx >= HALF), y + (fy >= HALF), z + (fz >= HALF)
        inside = _within(x, shape[3]) & _within(y, shape[2]) & _within(z, shape[1])
        at[i] = z * strides[1] + y * strides[2] + x * strides[3] if inside else -1


@kernel
def nearest(volume: Volume, points: Points, out: np.ndarray, start: int, stop: int) -> None:
    """Fill out[:, start:stop]."""
    (flat, table, shape, strides), at = volume, np.empty(BLOCK, np.int64)
    for low in range(start, stop, BLOCK):
        n = min(BLOCK, stop - low)
        _locate_nearest(points, low, n, volume, at)
        for c in range(shape[0]):
            row = out[c, low : low + n]
            for i in range(n):
                row[i] = _read(flat, c * strides[0] + at[i], table) if at[i] >= 0 else ZERO


@kernel
def grid_gradient(
    volume: Volume, points: Points, upstream: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Write the gradient of the points start to stop into `out`, which is laid out as they are."""
    cells, corners = _cells(), np.empty(8 * BLOCK, volume[0].dtype)
    table, frame, (_, sides, fractions) = volume[1], points[1], cells
    sums = np.empty(3 * BLOCK, np.float32)
    for low in range(start, stop, BLOCK):
        n = min(BLOCK, stop - low)
        _locate(points, low, n, volume, cells)
        sums[:] = 0
        for c in range(len(upstream)):
            _gather(volume, c, n, cells, corners)
            row = upstream[c, low : low + n]
            for i in range(n):
                v00, v01, v10, v11, fy, fz = _rows(corners, table, fractions, i)
                near = _mix(_slope_x(corners, table, 0, i), _slope_x(corners, table, 2, i), fy)
                far = _mix(_slope_x(corners, table, 4, i), _slope_x(corners, table, 6, i), fy)
                sums[i] += row[i] * _mix(near, far, fz)
                sums[BLOCK + i] += row[i] * _mix(v01 - v00, v11 - v10, fz)
                sums[2 * BLOCK + i] += row[i] * (_mix(v10, v11, fy) - _mix(v00, v01, fy))
        block = out[3 * low : 3 * (low + n)]
        for i in range(n):
            touches = (sides[i] & 3 != 0) & (sides[i] & 12 != 0) & (sides[i] & 48 != 0)
            for axis in range(3):
                block[3 * i + axis] = sums[axis * BLOCK + i] * frame[3 + axis] if touches else ZERO


@kernel
def volume_gradient(volume: Volume, points: Points, upstream: np.ndarray, is_nearest: bool) -> None:
    """Add each point's share of `upstream` to the voxels of `volume` that it read."""
    (out, _, shape, strides), count = volume, upstream.shape[1]
    first, sides, fractions = cells = _cells()
    for low in range(0, count, BLOCK):
        n = min(BLOCK, count - low)
        if is_nearest:
            _locate_nearest(points, low, n, volume, first)
        else:
            _locate(points, low, n, volume, cells)
        for c in range(shape[0]):
            row, channel = upstream[c, low : low + n], out[c * strides[0] :]
            for i in range(n):
                if is_nearest:
                    if first[i] >= 0:
                        channel[first[i]] += row[i]
                    continue
                fx, fy, fz = fractions[i], fractions[BLOCK + i], fractions[2 * BLOCK + i]
                for k in range(8):
                    if sides[i] & _needs(k) == _needs(k):
                        weight = (fx if k & 1 else ONE - fx) * (fy if k & 2 else ONE - fy)
                        weight *= fz if k & 4 else ONE - fz
                        channel[np.uint64(first[i] + _step(k, strides))] += row[i] * weight
