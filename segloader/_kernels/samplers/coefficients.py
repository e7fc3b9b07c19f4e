"""The cubic B-spline coefficients of a box in a scan, with a mirrored border of two voxels."""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import call_with, routine
from segloader._kernels.samplers.common import padded
from segloader._kernels.samplers.rows import Rows
from segloader._kernels.samplers.spline import mirrored, prefilter
from segloader._kernels.simd import (
    LANES,
    address_of,
    fill_bytes,
    pointer_at,
    put,
    shifted,
    transpose,
    whole,
)

BORDER = 2
_PIECE = 256  # floats of each slice that are filtered along z together, to stay in the cache


class Box(NamedTuple):
    """Its numbers are the curve. Unless it is `solid`, z has neither a filter nor a border."""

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


def layout_of_coefficients(depth: int, height: int, width: int, solid: bool) -> tuple[int, ...]:
    """Their slice stride and row stride, their bytes, and the bytes of room to make them in.

    Strides are odd numbers of cache lines, so that neighbours do not share the cache's sets.
    """
    pitch = (width + 2 * BORDER + LANES - 1) & -LANES | LANES
    plane = (height + 2 * BORDER) * pitch | LANES
    return plane, pitch, 4 * plane * (depth + 2 * BORDER * solid), 64 * (2 * pitch + 2 * LANES + 4)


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
    rows = pointer_at(strip, np.float32)
    turned = shifted(rows, LANES * pitch)
    columns, curve = shifted(turned, BORDER * LANES), address_of(numbers, 0)
    fill_bytes(strip, 0, 64 * (2 * pitch + LANES))
    for row in range(LANES):
        starts[2 * row] = starts[2 * row + 1] = row * job.row_stride
    first = shifted(pointer_at(job.out, np.float32), BORDER * plane * job.solid)

    for z in range(job.depth):
        out = shifted(first, z * plane + BORDER * pitch)
        for top in range(0, height, LANES):
            y, count = max(min(top, height - LANES), 0), min(height, LANES)
            source = job.source + (z * job.slice_stride + y * job.row_stride) * job.itemsize
            wanted = Rows(job.room, 0, count, width, 1, strip, pitch, curve, LANES * job.row_stride)
            call_with(job.reader, wanted, source)
            for x in range(0, width, LANES):
                transpose(shifted(rows, x), pitch, shifted(columns, x * LANES), LANES)
            prefilter(columns, width, LANES, LANES)
            _mirror(columns, width, LANES, LANES)
            target = shifted(out, y * pitch) if count == LANES else rows
            for x in range(0, pitch, LANES):
                transpose(shifted(turned, x * LANES), LANES, shifted(target, x), pitch)
            for x in range(0, count * pitch if count < LANES else 0, LANES):
                put(out, x, whole(rows, x))
        prefilter(out, height, pitch, pitch)
        _mirror(out, height, pitch, pitch)

    used = padded((height + 2 * BORDER) * pitch)
    for start in range(0, used * job.solid, _PIECE):
        piece, count = shifted(first, start), min(used - start, _PIECE)
        prefilter(piece, job.depth, plane, count)
        _mirror(piece, job.depth, plane, count)
