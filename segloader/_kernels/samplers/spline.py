"""Cubic B-splines one axis at a time, for a patch that lies along the scan's axes.

Along each axis `prefilter` turns voxels into coefficients, and then four of those make a voxel of
the patch. Each slice is done in plane first, as in `separable`. An axis whose positions are all
whole is merely copied.

The scan is mirrored about the ends of the part that is read, which has a margin wherever the scan
goes on.
"""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import call_with, routine
from segloader._kernels.samplers.aligned import CURVE, SQUARE, Aligned, cell, inside, put_turned
from segloader._kernels.samplers.common import flush_with_end, padded, spline_weights
from segloader._kernels.samplers.prefilter import (
    MARGIN,
    mirrored,
    prefilter,
    prefilter_columns,
    without_trace,
)
from segloader._kernels.samplers.rows import ROWS_AHEAD, Rows
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    floats,
    fma,
    pointer_at,
    put,
    scratch,
    shifted,
    store,
    transpose,
    whole,
)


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
def _tables(room: int, numbers: Any, axis: int, count: int, size: int) -> Any:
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
    zs, wz, z0, z1, front, slices, along_z, room = _tables(job.room, numbers, 0, job.depth, job.nz)
    ys, wy, y0, y1, top, lines, along_y, room = _tables(room, numbers, 1, height, job.ny)
    xs, wx, x0, x1, left, span, along_x, room = _tables(room, numbers, 2, width, job.nx)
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
