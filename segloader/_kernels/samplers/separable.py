"""Linear interpolation one axis at a time.

Each slice that is needed is resampled in plane, and then two of them are blended. A strip of rows
is turned on its side for the blend along x, so that this too works on whole vectors.

In a table of taps, voxel i of the patch blends the scan's voxels `table[2 * i]` and
`table[2 * i + 1]`, with `shares[i]` of the second.
"""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import call_with, routine
from segloader._kernels.samplers.aligned import CURVE, SQUARE, Aligned, cell, inside, put_turned
from segloader._kernels.samplers.common import between, flush_with_end, padded
from segloader._kernels.samplers.rows import ROWS_AHEAD, Rows
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    pointer_at,
    prefetch,
    put,
    scratch,
    shifted,
    store,
    transpose,
    whole,
)

COARSE = CURVE + 5
"""Among the numbers: for z, y and x, how many voxels a scan keeps if it is coarsened, else 0."""


def room_for_separable(depth: int, height: int, width: int, nx: int) -> int:
    tables = 20 * (depth + height + width + 3 * LANES)
    return tables + 8 * (height * width + LANES) + 8 * LANES * (nx + 2 * LANES)


@inlined
def _tables(room: int, numbers: Any, axis: int, count: int, size: int) -> Any:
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
    zs, z_shares, z0, z1, room = _tables(job.room, numbers, 0, job.depth, job.nz)
    ys, y_shares, y0, y1, room = _tables(room, numbers, 1, height, job.ny)
    xs, x_shares, x0, x1, room = _tables(room, numbers, 2, width, job.nx)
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
