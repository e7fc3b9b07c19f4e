"""Samplers for a patch whose axes lie along the scan's: a copy, linear and cubic.

Patch voxel i of an axis lies at `start + step * i`. A job's numbers are that start and step for z,
y and x, and then the curve.

Linear: each slice that is needed is resampled in plane, and then two of them are blended. A strip
of rows is turned on its side for the blend along x, so that this too works on whole vectors.

In a table of taps, voxel i of the patch blends the scan's voxels `table[2 * i]` and
`table[2 * i + 1]`, with `shares[i]` of the second.

Cubic: along each axis a recursive filter turns voxels into coefficients, and four of those make a
voxel of the patch. Each slice is done in plane first. An axis whose positions are all whole is
merely copied.

The scan is mirrored about the ends of the part that is read, which has a margin wherever the scan
goes on.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import call_with, routine
from segloader._kernels.samplers.coefficients import (
    MARGIN,
    mirrored,
    prefilter,
    prefilter_columns,
    without_trace,
)
from segloader._kernels.samplers.common import (
    ROWS_AHEAD,
    Rows,
    between,
    flush_with_end,
    padded,
    spline_weights,
)
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    floats,
    fma,
    pointer_at,
    prefetch,
    put,
    scratch,
    shifted,
    store,
    transpose,
    whole,
)

NUDGE = 2e-9  # voxels: rounding must not turn a half, which goes up, into a little less
CURVE = 6  # where it begins among the numbers
SQUARE = LANES * LANES


class Aligned(NamedTuple):
    """The scan's sizes and strides go by the patch's axes. Strides count voxels."""

    reader: int  # the routine for the type of `source`
    source: int
    itemsize: int
    nz: int
    ny: int
    nx: int
    slice_stride: int
    row_stride: int
    voxel_stride: int
    out: int
    depth: int
    height: int
    width: int
    room: int


@inlined
def inside(numbers: Any, axis: int, count: int, size: int) -> Any:
    """The start and stop of the patch's voxels that lie in the scan."""
    first, stop = count, 0
    for i in range(count):
        if -0.5 <= numbers[2 * axis] + numbers[2 * axis + 1] * i + NUDGE < size - 0.5:
            first, stop = min(first, i), i + 1
    return min(first, stop), stop


@inlined
def cell(numbers: Any, axis: int, i: int) -> Any:
    """The voxel at or below a position in the scan, and how far beyond it that lies."""
    position = numbers[2 * axis] + numbers[2 * axis + 1] * i
    low = math.floor(position + NUDGE)
    return low, position - low if position - low > NUDGE else 0.0


@inlined
def put_turned(columns: Any, target: Any, stride: int, rows: int, count: int) -> None:
    """Write a square of columns as `rows` rows of `count`, either of which may be short."""
    spare = scratch(np.float32, SQUARE)
    fits = rows >= LANES and count >= LANES
    transpose(columns, LANES, target if fits else spare, stride if fits else LANES)
    if not fits:
        for row in range(min(rows, LANES)):
            store(shifted(target, row * stride), 0, whole(spare, row * LANES), count)


def room_for_copy(height: int) -> int:
    return 16 * height


@routine(Aligned)
def copy_patch(given: Any, numbers: Any) -> None:
    job = given[0]
    z0, z1 = inside(numbers, 0, job.depth, job.nz)
    y0, y1 = inside(numbers, 1, job.height, job.ny)
    x0, x1 = inside(numbers, 2, job.width, job.nx)
    plane, starts = job.height * job.width, pointer_at(job.room, np.int64)
    for y in range(y0, y1):
        start = cell(numbers, 1, y)[0] * job.row_stride + cell(numbers, 2, x0)[0] * job.voxel_stride
        starts[2 * (y - y0)] = starts[2 * (y - y0) + 1] = start
    step = round(numbers[5]) * job.voxel_stride
    ahead = 2 * ROWS_AHEAD * round(numbers[3]) * job.row_stride
    if job.depth > 1:
        ahead = round(numbers[1]) * job.slice_stride
    for z in range(job.depth):
        out = job.out + 4 * z * plane
        if not z0 <= z < z1 or (y1 - y0) * (x1 - x0) < plane:
            fill_bytes(out, 0, 4 * plane)
        if z0 <= z < z1:
            out, curve = out + 4 * (y0 * job.width + x0), address_of(numbers, CURVE)
            rows = Rows(job.room, 0, y1 - y0, x1 - x0, step, out, job.width, curve, ahead)
            source = job.source + cell(numbers, 0, z)[0] * job.slice_stride * job.itemsize
            call_with(job.reader, rows, source)


COARSE = CURVE + 5
"""Among the numbers: for z, y and x, how many voxels a scan keeps if it is coarsened, else 0."""


def room_for_separable(depth: int, height: int, width: int, nx: int) -> int:
    tables = 20 * (depth + height + width + 3 * LANES)
    return tables + 8 * (height * width + LANES) + 8 * LANES * (nx + 2 * LANES)


@inlined
def _linear_tables(room: int, numbers: Any, axis: int, count: int, size: int) -> Any:
    """An axis's table and shares, the part of the patch that they hold, and the room after them."""
    table, shares = pointer_at(room, np.int64), pointer_at(room + 16 * padded(count), np.float32)
    first, stop = inside(numbers, axis, count, size)
    kept = int(numbers[COARSE + axis])
    cells = kept if kept else size
    for i in range(first, stop):
        low, share = cell(numbers, axis, i)
        if low < 0 or low >= cells - 1:
            low, share = min(max(low, 0), cells - 1), 0.0
        high = low + (share > 0)
        if kept:
            low, high = (2 * low + 1) * size // (2 * kept), (2 * high + 1) * size // (2 * kept)
        table[2 * i], table[2 * i + 1], shares[i] = low, high, share
    return table, shares, first, stop, room + 20 * padded(count)


@routine(Aligned)
def interpolate_separably(given: Any, numbers: Any) -> None:
    """A coarsened scan may be its own `out`: no slice is needed after it has been written to."""
    job = given[0]
    height, width, plane = job.height, job.width, job.height * job.width
    zs, z_shares, z0, z1, room = _linear_tables(job.room, numbers, 0, job.depth, job.nz)
    ys, y_shares, y0, y1, room = _linear_tables(room, numbers, 1, height, job.ny)
    xs, x_shares, x0, x1, room = _linear_tables(room, numbers, 2, width, job.nx)
    if y0 == y1 or x0 == x1:
        z0 = z1 = 0
    fill_bytes(job.out, 0, 4 * z0 * plane)
    fill_bytes(job.out + 4 * z1 * plane, 0, 4 * (job.depth - z1) * plane)
    if z0 == z1:
        return
    left = min(xs[2 * x0], xs[2 * x1 - 2])
    span = max(xs[2 * x0 + 1], xs[2 * x1 - 1]) - left + 1
    pitch = padded(span)
    for i in range(2 * width):  # a column of zeros follows the others
        xs[i] = (xs[i] - left if 2 * x0 <= i < 2 * x1 else pitch) * LANES
        x_shares[i >> 1] = x_shares[i >> 1] if 2 * x0 <= i < 2 * x1 else 0
    for i in range(2 * y0, 2 * y1):
        ys[i] = ys[i] * job.row_stride + left
    slots, strip = room, room + 8 * padded(plane)
    rows, columns = pointer_at(strip, np.float32), pointer_at(strip + 64 * pitch, np.float32)
    fill_bytes(strip, 0, 128 * pitch + 64)
    square, curve = scratch(np.float32, SQUARE), address_of(numbers, CURVE)
    ahead = ys[2 * min(y0 + ROWS_AHEAD, y1 - 1)] - ys[2 * y0]

    first = second = -1  # the scan's slices that the two slots hold
    for z in range(z0, z1):
        low, high, out = zs[2 * z], zs[2 * z + 1], job.out + 4 * z * plane
        direct = low == high and job.out != job.source and first != low != second
        for side in range(2 - direct):
            wanted, other = (high, low) if side else (low, high)
            if direct:
                into = out
            elif wanted in (first, second):
                continue
            elif first == other:
                second, into = wanted, slots + 4 * padded(plane)
            else:
                first, into = wanted, slots
            source = job.source + wanted * job.slice_stride * job.itemsize
            fill_bytes(into, 0, 4 * y0 * width)
            fill_bytes(into + 4 * y1 * width, 0, 4 * (height - y1) * width)
            for top in range(0, y1 - y0, LANES):
                y, count = y0 + flush_with_end(top, y1 - y0), min(y1 - y0, LANES)
                starts, shares = address_of(ys, 2 * y), address_of(y_shares, y)
                wanted_rows = Rows(starts, shares, count, span, 1, strip, pitch, curve, ahead)
                call_with(job.reader, wanted_rows, source)
                for x in range(0, pitch, LANES):
                    transpose(shifted(rows, x), pitch, shifted(columns, x * LANES), LANES)
                for start in range(0, width, LANES):
                    x = flush_with_end(start, width)
                    target = pointer_at(into + 4 * (y * width + x), np.float32)
                    later = shifted(target, LANES * (width + start) - x)  # in the next strip
                    for k in range(min(width, LANES)):
                        a, b = whole(columns, xs[2 * (x + k)]), whole(columns, xs[2 * (x + k) + 1])
                        put(square, k * LANES, between(a, b, x_shares[x + k]))
                        prefetch(later, k * LANES)
                    put_turned(square, target, width, count, width)
        if not direct:
            near = pointer_at(slots + 4 * padded(plane) * (first != low), np.float32)
            far = pointer_at(slots + 4 * padded(plane) * (first != high), np.float32)
            target, share = pointer_at(out, np.float32), z_shares[z]
            for i in range(0, plane, LANES):
                store(target, i, between(whole(near, i), whole(far, i), share), plane - i)


def room_for_spline(shape: tuple[int, ...], extent: tuple[int, ...], steps: list[float]) -> int:
    depth, height, width = shape
    nz, ny, nx = (
        int(min(size, abs(step) * count + 2 * MARGIN + 4))
        for size, step, count in zip(extent, steps, shape, strict=True)
    )
    tables = 48 * (depth + height + width + 3 * LANES) + 16 * (ny + LANES)
    slices = nz * (height * width + 2 * LANES)
    return tables + 4 * ((ny + 2 * LANES) * (nx + LANES) + slices)


@inlined
def _spline_tables(room: int, numbers: Any, axis: int, count: int, size: int) -> Any:
    """Four indices and weights for each voxel. They count from `low`, among `span` voxels."""
    table, weights = pointer_at(room, np.int64), pointer_at(room + 32 * padded(count), np.float32)
    fill_bytes(room, 0, 48 * padded(count))
    first, stop = inside(numbers, axis, count, size)
    low, high, blends = size, 0, False
    for i in range(first, stop):
        voxel, share = cell(numbers, axis, i)
        low, high, blends = min(low, voxel), max(high, voxel), blends or share > 0
    low = max(low - MARGIN * blends, 0)
    span = min(high + (MARGIN + 1) * blends, size - 1) - low + 1
    for i in range(first, stop):
        voxel, share = cell(numbers, axis, i)
        found = spline_weights(share) if blends else (0.0, 1.0, 0.0, 0.0)
        for t in range(4):
            table[4 * i + t], weights[4 * i + t] = mirrored(voxel - low + t - 1, span), found[t]
    return table, weights, first, stop, low, span, blends, room + 48 * padded(count)


@inlined
def _taps(data: Any, table: Any, weights: Any, i: int, stride: int) -> Any:
    """Where the four rows of a voxel begin, and their weights."""
    t = 4 * i
    a, b = shifted(data, table[t] * stride), shifted(data, table[t + 1] * stride)
    c, d = shifted(data, table[t + 2] * stride), shifted(data, table[t + 3] * stride)
    return (a, b, c, d), (weights[t], weights[t + 1], weights[t + 2], weights[t + 3])


@inlined
def _blend(taps: Any, x: int) -> Any:
    (a, b, c, d), (p, q, r, s) = taps
    return fma(whole(a, x), p, whole(b, x) * q) + fma(whole(c, x), r, whole(d, x) * s)


@routine(Aligned)
def interpolate_spline(given: Any, numbers: Any) -> None:
    job = given[0]
    height, width, plane = job.height, job.width, job.height * job.width
    zs, wz, z0, z1, front, slices, along_z, room = _spline_tables(
        job.room, numbers, 0, job.depth, job.nz
    )
    ys, wy, y0, y1, top, lines, along_y, room = _spline_tables(room, numbers, 1, height, job.ny)
    xs, wx, x0, x1, left, span, along_x, room = _spline_tables(room, numbers, 2, width, job.nx)
    if y0 == y1 or x0 == x1:
        z0 = z1 = 0
    fill_bytes(job.out, 0, 4 * z0 * plane)
    fill_bytes(job.out + 4 * z1 * plane, 0, 4 * (job.depth - z1) * plane)
    if z0 == z1:
        return
    pitch, starts, part = padded(span), pointer_at(room, np.int64), room + 16 * padded(lines)
    for y in range(lines):
        starts[2 * y] = starts[2 * y + 1] = (top + y) * job.row_stride + left
    fill_bytes(part, 0, 4 * (lines + 2 * LANES) * pitch)
    voxels = pointer_at(part, np.float32)
    rows, columns = shifted(voxels, lines * pitch), shifted(voxels, (lines + LANES) * pitch)
    stack, stack_stride = shifted(columns, LANES * pitch), padded(plane) | LANES
    square, curve = scratch(np.float32, SQUARE), address_of(numbers, CURVE)
    ahead = 2 * ROWS_AHEAD * job.row_stride

    for n in range(slices if along_z else z1 - z0):
        into = job.out + 4 * (z0 + n) * plane
        if along_z:
            into = address_of(stack, n * stack_stride)
            put(stack, n * stack_stride + padded(plane) - LANES, floats(0))
        wanted = front + (n if along_z else zs[4 * (z0 + n) + 1])
        source = job.source + wanted * job.slice_stride * job.itemsize
        call_with(job.reader, Rows(room, 0, lines, span, 1, part, pitch, curve, ahead), source)
        if along_y:
            prefilter(voxels, lines, pitch, pitch)
        fill_bytes(into, 0, 4 * y0 * width)
        fill_bytes(into + 4 * y1 * width, 0, 4 * (height - y1) * width)
        for strip in range(0, y1 - y0, LANES):
            y, count = y0 + flush_with_end(strip, y1 - y0), min(y1 - y0, LANES)
            for row in range(count):
                taps = _taps(voxels, ys, wy, y + row, pitch)
                for x in range(0, pitch, LANES):
                    put(rows, row * pitch + x, _blend(taps, x))
            for x in range(0, pitch, LANES):
                transpose(shifted(rows, x), pitch, shifted(columns, x * LANES), LANES)
            if along_x:
                prefilter_columns(columns, span)
            for start in range(0, width, LANES):
                x = flush_with_end(start, width)
                for k in range(min(width, LANES)):
                    value = _blend(_taps(columns, xs, wx, x + k, LANES), 0)
                    put(square, k * LANES, without_trace(value))
                target = pointer_at(into + 4 * (y * width + x), np.float32)
                put_turned(square, target, width, count, width)

    for start in range(0, plane if along_z else 0, SQUARE):  # pieces that stay in the cache
        count, piece = min(plane - start, SQUARE), shifted(stack, start)
        prefilter(piece, slices, stack_stride, padded(count))
        for z in range(z0, z1):
            taps = _taps(piece, zs, wz, z, stack_stride)
            target = pointer_at(job.out + 4 * (z * plane + start), np.float32)
            for x in range(0, count, LANES):
                store(target, x, without_trace(_blend(taps, x)), count - x)
