"""Patches that need no interpolation: crops, with flips and quarter turns."""

from typing import Any

import numpy as np

from segloader._kernels.routines import call_with, routine
from segloader._kernels.samplers.aligned import CURVE, Aligned, cell, inside
from segloader._kernels.samplers.rows import ROWS_AHEAD, Rows
from segloader._kernels.simd import address_of, fill_bytes, pointer_at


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
