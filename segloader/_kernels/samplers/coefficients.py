"""Cubic B-spline coefficients: the recursive filter, and the box that a patch reads.

The filter runs up an axis and back down (Unser, Aldroubi and Eden, 1991), and mirrors about both
ends. The box has a mirrored border too.

A turned patch needs less than half of its box. So each strip of rows has a range of whole vectors,
which covers the patch and a margin. What lies outside the ranges is neither read nor written.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import call_with, routine
from segloader._kernels.samplers.common import Rows, padded
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    floats,
    fma,
    pointer_at,
    prefetch,
    put,
    shifted,
    transpose,
    whole,
)

MARGIN = 12
"""Voxels beyond which a value's weight in a cubic B-spline is below float32 rounding."""

_POLE = math.sqrt(3) - 2
# Into a stretch of zeros the filter would decay to denormal floats, which some CPUs are very slow
# with. So a trace is added to each voxel, and rounded away at the end.
_TRACE, _ROUND = 2.0**-100, 2.0**-70


@inlined
def rising(before: Any, voxel: Any) -> Any:
    return fma(before, _POLE, fma(voxel, -6 * _POLE, _TRACE))


@inlined
def turning(before: Any, last: Any) -> Any:
    return fma(before, _POLE, last) * (1 / (1 - _POLE**2))


@inlined
def falling(after: Any, risen: Any) -> Any:
    return fma(after, _POLE, risen)


@inlined
def without_trace(value: Any) -> Any:
    return (value + _ROUND) - _ROUND


@inlined
def mirrored(index: int, size: int) -> int:
    if 0 <= index < size:
        return index
    index = abs(index) % max(2 * size - 2, 1)
    return min(index, max(2 * size - 2 - index, 0))


@inlined
def _first(data: Any, count: int, stride: int, x: int) -> Any:
    state = floats(0)
    for k in range(MARGIN, -1, -1):
        state = rising(state, whole(data, mirrored(k, count) * stride + x))
    return state


@inlined
def prefilter(data: Any, count: int, stride: int, width: int) -> None:
    """Across `count` rows of whole vectors, in place."""
    if count == 1:
        return
    last = (count - 1) * stride
    for x in range(0, width, LANES):
        put(data, x, _first(data, count, stride, x))
    for at in range(stride, last + 1, stride):
        for x in range(at, at + width, LANES):
            put(data, x, rising(whole(data, x - stride), whole(data, x)))
    for x in range(last, last + width, LANES):
        put(data, x, turning(whole(data, x - stride), whole(data, x)))
    for at in range(last - stride, -1, -stride):
        for x in range(at, at + width, LANES):
            put(data, x, falling(whole(data, x + stride), whole(data, x)))


@inlined
def prefilter_columns(data: Any, count: int) -> None:
    """The same across single vectors, with its state in registers."""
    if count == 1:
        return
    state, last = _first(data, count, LANES, 0), (count - 1) * LANES
    put(data, 0, state)
    for at in range(LANES, last + 1, LANES):
        state = rising(state, whole(data, at))
        put(data, at, state)
    state = turning(whole(data, last - LANES), state)
    put(data, last, state)
    for at in range(last - LANES, -1, -LANES):
        state = falling(state, whole(data, at))
        put(data, at, state)


BORDER = 2
_SLABS = 5  # where they begin among the numbers


class Box(NamedTuple):
    """Unless it is `solid`, z has neither a filter nor a border.

    Its numbers are the curve, and then three slabs (a, b, c, low, high). The voxels that are needed
    have `low <= a * z + b * y + c * x <= high` for each.
    """

    reader: int
    source: int  # the box's first voxel
    itemsize: int
    slice_stride: int
    row_stride: int
    depth: int
    height: int
    width: int
    solid: int
    out: int
    out_slice_stride: int
    out_row_stride: int
    room: int


def layout_of_coefficients(sizes: list[int], solid: bool) -> tuple[int, ...]:
    """Their slice stride and row stride, their bytes, and the bytes of room to make them in.

    Strides are odd numbers of cache lines, so that neighbours do not share the cache's sets.
    """
    depth, height, width = sizes
    pitch = (width + 2 * BORDER + LANES - 1) & -LANES | LANES
    plane = (height + 2 * BORDER) * pitch | LANES
    room = 64 * (2 * pitch + 2 * LANES + 4) + 16 * depth * (height // LANES + 1)
    return plane, pitch, 4 * plane * (depth + 2 * BORDER * solid), room


@inlined
def _range(slabs: Any, z: int, top: int, width: int) -> Any:
    """Of a strip, in the columns of the bordered box."""
    low, high = -float(BORDER), float(width + BORDER - 1)
    for n in range(0, 15, 5):
        a, b, c = slabs[n], slabs[n + 1], slabs[n + 2]
        c = c if abs(c) > 1e-9 else 1e-9
        near, far = b * top, b * (top + LANES - 1)
        one = (slabs[n + 3] - a * z - max(near, far)) / c
        two = (slabs[n + 4] - a * z - min(near, far)) / c
        low, high = max(low, min(one, two)), min(high, max(one, two))
    if not low <= min(high, width - 1):
        return 0, 0
    return (int(low + BORDER) & -LANES), padded(int(high + BORDER) + 1)


@inlined
def _row(rows: Any, n: int) -> Any:
    """Where row `n` begins, and its range."""
    data, stride, ranges, shift, step = rows
    at = (n >> shift) * step
    return shifted(data, n * stride), ranges[at], ranges[at + 1]


@inlined
def _or_zero(row: Any, x: int) -> Any:
    return whole(row[0], x) if row[1] <= x < row[2] else floats(0)


@inlined
def _prefilter_rows(rows: Any, count: int, ahead: int) -> None:
    """As `prefilter`, across rows that each have a range."""
    if count == 1:
        return
    data, low, high = before = _row(rows, 0)
    for x in range(low, high, LANES):
        state = floats(0)
        for k in range(MARGIN, -1, -1):
            state = rising(state, _or_zero(_row(rows, mirrored(k, count)), x))
        put(data, x, state)
    for n in range(1, count):
        data, low, high = row = _row(rows, n)
        for x in range(low, high, LANES):
            put(data, x, rising(_or_zero(before, x), whole(data, x)))
        before = row
    second = _row(rows, count - 2)
    for x in range(low, high, LANES):
        put(data, x, turning(_or_zero(second, x), whole(data, x)))
    for n in range(count - 2, -1, -1):
        data, low, high = row = _row(rows, n)
        for x in range(low, high, LANES):
            prefetch(data, x + ahead)
            put(data, x, falling(_or_zero(before, x), whole(data, x)))
        before = row


@inlined
def _mirror(data: Any, count: int, stride: int, width: int) -> None:
    """Fill the border on either side of `count` rows."""
    for k in range(2 * BORDER):
        row = k - BORDER if k < BORDER else count + k - BORDER
        source, target = shifted(data, mirrored(row, count) * stride), shifted(data, row * stride)
        for x in range(0, width, LANES):
            put(target, x, whole(source, x))


@routine(Box)
def make_coefficients(given: Any, numbers: Any) -> None:
    job = given[0]
    height, width, plane, pitch = job.height, job.width, job.out_slice_stride, job.out_row_stride
    starts, strip = pointer_at(job.room, np.int64), job.room + 16 * LANES
    rows, room = pointer_at(strip, np.float32), 64 * (2 * pitch + 2 * LANES)
    turned, curve = shifted(rows, LANES * (pitch + BORDER)), address_of(numbers, 0)
    ranges, strips = pointer_at(strip + room, np.int64), padded(height) // LANES
    fill_bytes(strip, 0, room)
    for row in range(LANES):
        starts[2 * row] = starts[2 * row + 1] = row * job.row_stride
    first = shifted(pointer_at(job.out, np.float32), BORDER * (plane * job.solid + pitch))

    for z in range(job.depth):
        out, own = shifted(first, z * plane), shifted(ranges, 2 * strips * z)
        for y in range(0, height, LANES):
            low, high = _range(shifted(numbers, _SLABS), z, y, width)
            own[2 * (y // LANES)], own[2 * (y // LANES) + 1] = low, high
            left, count = max(low - BORDER, 0), min(height - y, LANES)
            span = min(high - BORDER, width) - left
            if span <= 0:
                continue
            voxel = z * job.slice_stride + y * job.row_stride + left
            source = job.source + voxel * job.itemsize
            call_with(job.reader, Rows(job.room, 0, count, span, 1, strip, pitch, curve, 0), source)
            columns = shifted(turned, (left + BORDER - low) * LANES)
            target = shifted(out, y * pitch + low)
            for x in range(0, span, LANES):
                for row in range(LANES):
                    voxel = (LANES + row) * job.row_stride + x
                    prefetch(pointer_at(source, np.uint8), voxel * job.itemsize)
                transpose(shifted(rows, x), pitch, shifted(columns, x * LANES), LANES)
            prefilter_columns(columns, span)
            _mirror(columns, span, LANES, LANES)
            into = target if count == LANES else rows
            for x in range(0, high - low, LANES):
                for row in range(LANES):
                    prefetch(target, (LANES + row) * pitch + x)
                transpose(shifted(turned, x * LANES), LANES, shifted(into, x), pitch)
            for row in range(count if count < LANES else 0):
                for x in range(row * pitch, row * pitch + high - low, LANES):
                    put(target, x, whole(rows, x))
        _prefilter_rows((out, pitch, own, 4, 2), height, 0)

    for y in range(height * job.solid):
        along_z = shifted(first, y * pitch), plane, shifted(ranges, 2 * (y // LANES)), 0, 2 * strips
        _prefilter_rows(along_z, job.depth, pitch)
    for z in range(job.depth):
        _mirror(shifted(first, z * plane), height, pitch, pitch)
    if job.solid:
        _mirror(shifted(first, -BORDER * pitch), job.depth, plane, (height + 2 * BORDER) * pitch)
