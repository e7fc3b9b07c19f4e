"""Labels, by nearest voxel."""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import call_with, routine
from segloader._kernels.samplers.aligned import Aligned, inside
from segloader._kernels.samplers.common import flush_with_end, padded, rounding_up
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    gather,
    pick_bytes,
    pointer_at,
    prefetch,
    put,
    shifted,
    store,
    whole,
)


class Codes(NamedTuple):
    indices: int  # int32, in whole vectors
    classes: int  # int32
    voxels: int
    table: int  # int32, or the address 0
    ahead: int


@routine(Codes)
def read_codes(given: Any, codes: Any) -> None:
    job = given[0]
    indices, table = pointer_at(job.indices, np.int32), pointer_at(job.table, np.int32)
    classes = pointer_at(job.classes, np.int32)
    for start in range(0, job.voxels, LANES):
        for k in range(0, LANES, 4):
            prefetch(codes, indices[start + k] + job.ahead)
        put(classes, start, gather(codes, shifted(indices, start)))
    if job.table:
        for k in range(job.voxels):
            classes[k] = table[classes[k]]


@inlined
def store_classes(label: int, itemsize: int, index: int, classes: Any, count: int) -> None:
    if itemsize == 1:
        store(pointer_at(label, np.uint8), index, classes, count)
    else:
        store(pointer_at(label, np.int32), index, classes, count)


def room_for_nearest(height: int, width: int) -> int:
    return 16 * (width + LANES) + 8 * height


@inlined
def _nearest(numbers: Any, axis: int, i: int, size: int, run: float) -> int:
    position = numbers[2 * axis] + numbers[2 * axis + 1] * i + rounding_up(size, run)
    return min(max(math.floor(position), 0), size - 1)


@routine(Aligned)
def take_nearest(given: Any, numbers: Any) -> None:
    """The numbers go on with the label's item size, the table's address and the box along z and y.

    Rows outside that box hold 0 alone, and are not read.
    """
    job = given[0]
    itemsize, table = int(numbers[6]), int(numbers[7])
    z0, z1 = inside(numbers, 0, job.depth, job.nz)
    y0, y1 = inside(numbers, 1, job.height, job.ny)
    x0, x1 = inside(numbers, 2, job.width, job.nx)
    count, plane = x1 - x0, job.height * job.width
    skips = table == 0 or pointer_at(table, np.int32)[0] == 0
    pitch = padded(count)
    offsets, found = pointer_at(job.room, np.int32), pointer_at(job.room + 4 * pitch, np.int32)
    for i in range(pitch):
        voxel = _nearest(numbers, 2, min(x0 + i, x1 - 1), job.nx, numbers[5] * job.width)
        offsets[i] = voxel * job.voxel_stride

    # Bytes that lie close together are picked a vector at a time, from windows of two vectors.
    windows = pointer_at(job.room + 8 * pitch, np.int32)
    places = pointer_at(job.room + 12 * pitch, np.uint8)
    are_bytes = itemsize == 1 == job.itemsize and table == 0
    in_windows, reach = are_bytes and count >= LANES, 0
    for start in range(0, count if in_windows else 0, LANES):
        x = flush_with_end(start, count)
        windows[start] = window = min(offsets[x], offsets[x + LANES - 1])
        reach = max(reach, window + 2 * LANES)
        for k in range(LANES):
            places[start + k] = offsets[x + k] - window
            in_windows &= offsets[x + k] - window < 2 * LANES
    end, codes = job.nz * job.ny * job.nx, pointer_at(job.source, np.uint8)
    ahead = round(min(max(8 * numbers[3], -64), 64)) * job.row_stride
    rows = pointer_at(job.room + 16 * pitch, np.int64)  # where each begins; -1 if it is skipped
    has_gaps = (y1 - y0) * count < plane
    for y in range(y0, y1):
        along_y = _nearest(numbers, 1, y, job.ny, 0.0)
        is_read = not skips or numbers[10] <= along_y < numbers[11]
        rows[y], has_gaps = along_y * job.row_stride if is_read else -1, has_gaps or not is_read

    for z in range(job.depth):
        out = job.out + z * plane * itemsize
        along_z = _nearest(numbers, 0, z, job.nz, 0.0) if z0 <= z < z1 else -1
        if along_z < 0 or (skips and not numbers[8] <= along_z < numbers[9]):
            fill_bytes(out, 0, plane * itemsize)
            continue
        if has_gaps:
            fill_bytes(out, 0, plane * itemsize)
        for y in range(y0, y1):
            row, at = along_z * job.slice_stride + rows[y], y * job.width + x0
            if rows[y] < 0:
                continue
            if in_windows and row + reach <= end:
                target = pointer_at(out + at, np.uint8)
                prefetch(codes, row + reach - 1 + ahead)
                for start in range(0, count, LANES):
                    source = shifted(codes, row + windows[start])
                    prefetch(source, ahead)
                    x = min(start, count - LANES)
                    pick_bytes(shifted(target, x), source, shifted(places, start))
            elif are_bytes and count < LANES:
                for x in range(count):
                    pointer_at(out + at, np.uint8)[x] = codes[row + offsets[x]]
            else:
                wanted = Codes(job.room, address_of(found, 0), pitch, table, ahead)
                call_with(job.reader, wanted, job.source + row * job.itemsize)
                for start in range(0, count, LANES):
                    x = flush_with_end(start, count)
                    store_classes(out, itemsize, at + x, whole(found, x), count)
