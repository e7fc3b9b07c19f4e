"""A symmetric filter along each axis, in place, with the edges reflected.

A slice is copied with its reflections round it. Filtering it along x and then y is then one long
loop each. The last few such slices wait in a ring for the filter along z.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import routine
from segloader._kernels.simd import (
    LANES,
    fill_bytes,
    fma,
    load,
    pointer_at,
    put,
    shifted,
    store,
    whole,
)

_STRIDE = 4 * LANES  # floats that one turn of a loop makes


class Blur(NamedTuple):
    """Its numbers are the weights for z, y and x, each from the centre out to the radius."""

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
        weights[k] = numbers[k]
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


@routine(Blur)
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
            _filter(framed, taps, shifted(numbers, rz + ry + 2), rx, halfway, lines * pitch)
            for k in range(ry + 1):
                offsets[2 * k], offsets[2 * k + 1] = (ry - k) * pitch, (ry + k) * pitch
            slot = shifted(ring, n % slots * plane)
            _filter(halfway, taps, shifted(numbers, rz + 1), ry, slot, height * pitch)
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
