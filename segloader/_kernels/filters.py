"""Linear filters along each axis of a patch: a blur, and any map given by taps.

The blur copies a slice with its reflections round it, so filtering along x and y is one long loop
each. The last few such slices wait in a ring for the filter along z.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.jobs import routine
from segloader._kernels.simd import (
    LANES,
    fill_bytes,
    floats,
    fma,
    load,
    pick,
    pointer,
    pointer_at,
    put,
    shifted,
    store,
    whole,
)
from segloader._kernels.taps import Taps

_STRIDE = 4 * LANES  # floats that one turn of a loop makes


class BlurJob(NamedTuple):
    """Its numbers are weights from the centre out: for each distance, those of z, y and x."""

    x: int
    depth: int
    height: int
    width: int
    rz: int
    ry: int
    rx: int
    room: int


def room_for_blur(depth: int, height: int, width: int, rz: int, ry: int, rx: int) -> int:
    plane = (height + 2 * ry + 1) * (width + 2 * rx + LANES) + 3 * _STRIDE
    return 4 * plane * (2 + min(depth, 2 * rz + 1)) + 20 * (max(rz, ry, rx) + LANES)


@inlined
def _reflected(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    index %= 2 * size
    return min(index, 2 * size - 1 - index)


@inlined
def _filter(source: Any, taps: Any, numbers: Any, radius: int, target: Any, count: int) -> None:
    """Weight k goes with the offsets `taps[0][2 * k]` and the next. It overruns by a stride."""
    offsets, weights = taps
    for k in range(radius + 1):
        weights[k] = numbers[3 * k]
    for i in range(0, count, _STRIDE):
        p, weight = shifted(source, i + offsets[0]), weights[0]
        a, b = whole(p, 0) * weight, whole(p, LANES) * weight
        c, d = whole(p, 2 * LANES) * weight, whole(p, 3 * LANES) * weight
        for k in range(1, radius + 1):
            p, q = shifted(source, i + offsets[2 * k]), shifted(source, i + offsets[2 * k + 1])
            weight = weights[k]
            a = fma(whole(p, 0) + whole(q, 0), weight, a)
            b = fma(whole(p, LANES) + whole(q, LANES), weight, b)
            c = fma(whole(p, 2 * LANES) + whole(q, 2 * LANES), weight, c)
            d = fma(whole(p, 3 * LANES) + whole(q, 3 * LANES), weight, d)
        put(target, i, a)
        put(target, i + LANES, b)
        put(target, i + 2 * LANES, c)
        put(target, i + 3 * LANES, d)


@inlined
def _copy_row(source: Any, target: Any, width: int) -> None:
    for start in range(0, width, LANES):
        x = max(min(start, width - LANES), 0)
        store(target, x, load(source, x, width), width)


@routine(BlurJob)
def blur(given: Any, numbers: Any) -> None:
    job = given[0]
    depth, height, width, rz, ry, rx = job.depth, job.height, job.width, job.rz, job.ry, job.rx
    pitch, lines = (width + 2 * rx + 7) & -8, height + 2 * ry
    plane = ((lines + 1) * pitch + 2 * _STRIDE) & -LANES | LANES
    slots, volume = min(depth, 2 * rz + 1), pointer_at(job.x, np.float32)
    framed = pointer_at(job.room, np.float32)
    halfway, ring = shifted(framed, plane), shifted(framed, 2 * plane)
    tables = job.room + 4 * plane * (2 + slots)
    offsets = pointer_at(tables, np.int64)
    taps = offsets, pointer_at(tables + 16 * (max(rz, ry, rx) + 1), np.float32)
    fill_bytes(job.room, 0, 4 * plane)  # its gaps are filtered too, and NaN or denormals are slow

    for n in range(depth + rz):
        if n < depth:
            for line in range(lines):
                row = shifted(volume, (n * height + _reflected(line - ry, height)) * width)
                target = shifted(framed, line * pitch + rx)
                _copy_row(row, target, width)
                for k in range(rx):
                    target[-1 - k] = row[_reflected(k, width)]
                    target[width + k] = row[_reflected(width - 1 - k, width)]
            for k in range(rx + 1):
                offsets[2 * k], offsets[2 * k + 1] = rx - k, rx + k
            _filter(framed, taps, shifted(numbers, 2), rx, halfway, lines * pitch)
            for k in range(ry + 1):
                offsets[2 * k], offsets[2 * k + 1] = (ry - k) * pitch, (ry + k) * pitch
            slot = shifted(ring, n % slots * plane)
            _filter(halfway, taps, shifted(numbers, 1), ry, slot, height * pitch)
        if n >= rz:
            z = n - rz
            if rz:
                for k in range(rz + 1):
                    offsets[2 * k] = _reflected(z - k, depth) % slots * plane
                    offsets[2 * k + 1] = _reflected(z + k, depth) % slots * plane
                _filter(ring, taps, numbers, rz, halfway, height * pitch)
            for y in range(height):
                row = shifted(halfway if rz else ring, y * pitch)
                _copy_row(row, shifted(volume, (z * height + y) * width), width)


def mix(x: np.ndarray, z: Taps, y: Taps, along_x: Taps) -> np.ndarray:
    """Apply a linear map along each axis, giving a new array."""
    taps = tuple(
        (np.ascontiguousarray(index, np.int32), np.ascontiguousarray(weight, np.float32))
        for index, weight in (z, y, along_x)
    )
    out = np.empty([index.shape[1] for index, _ in taps], np.float32)
    plane, row = np.empty(x.shape[1:], np.float32), np.empty(x.shape[2], np.float32)
    filter_separably(x, out, plane, row, np.empty(out.shape[2], np.bool_), taps)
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
    x: np.ndarray, out: np.ndarray, plane: np.ndarray, row: np.ndarray, in_step: Any, maps: Any
) -> None:
    """One plane and then one row at a time, so that partial results stay in the CPU's caches."""
    (depth, height, width), ((iz, wz), (iy, wy), (ix, wx)) = out.shape, maps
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
