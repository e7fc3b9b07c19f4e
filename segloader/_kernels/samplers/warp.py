"""Any patch: turned, sheared or bent.

It goes a sheet at a time. The sheet's places in the scan are found once, and serve all channels and
the label. If the patch is *planar*, so that each of its slices lies in one of the scan's, they
serve several slices too.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import call_with, routine
from segloader._kernels.samplers.common import flush_with_end, rounding_up
from segloader._kernels.samplers.nearest import Codes, store_classes
from segloader._kernels.samplers.sheet import COLUMNS, OUTSIDE, ROWS, VOXELS, Sheet
from segloader._kernels.simd import (
    LANES,
    address_of,
    any_lane,
    floats,
    floor,
    fma,
    ints,
    lane_numbers,
    load,
    maximum,
    minimum,
    pointer_at,
    put,
    scratch,
    select,
    store,
    whole,
)

_VECTORS, _THREE_SHEETS = VOXELS // LANES, 3 * VOXELS
_AHEAD = 4  # how many slices ahead the scan is prefetched
_SLICES = 16  # of a planar patch, that share their places
_LIMITS, _BOX, _CURVES = 12, 21, 27  # among the numbers


class Warp(NamedTuple):
    """Its numbers are a `VoxelMap`'s affine, the limits, the label's box, and each channel's curve.

    The limits are three for each of z, y and x: the lowest and highest position that `source`
    holds, and the highest voxel that can be a position's lower neighbour.

    The displacement of patch voxel (z, y, x) is the sum over the `points` j of
    `weights[y, j] * bend[z, j, :, x]`.
    """

    blender: int
    source: int
    itemsize: int
    channels: int
    channel_stride: int
    slice_stride: int
    row_stride: int
    origin: int  # the index in `source` for voxel (0, 0, 0)
    dz: int
    dy: int
    nz: int
    ny: int
    nx: int
    out: int
    depth: int
    height: int
    width: int
    planar: int
    bend: int
    weights: int
    points: int
    code_reader: int
    codes: int
    code_size: int
    table: int
    label: int
    label_size: int
    label_front: int  # the first of the patch's slices that has a label
    label_depth: int


@inlined
def _bent(position: Any, job: Any, z: int, y: int, x: int) -> Any:
    (pz, py, px), width = position, job.width
    bend, weights = pointer_at(job.bend, np.float32), pointer_at(job.weights, np.float32)
    for j in range(job.points):
        weight = weights[y * job.points + j]
        if weight != 0:
            at = (z * job.points + j) * 3 * width + x
            pz = fma(load(bend, at, width), weight, pz)
            py = fma(load(bend, at + width, width), weight, py)
            px = fma(load(bend, at + 2 * width, width), weight, px)
    return pz, py, px


@inlined
def _survey(numbers: Any, job: Any, z: int, y0: int, y1: int, x0: int, x1: int) -> Any:
    """Whether a straight sheet lies well within the limits, and whether it comes near the box."""
    is_clear, is_near = job.width >= LANES, True
    for axis in range(job.planar, 3):
        a, b, c = numbers[4 * axis] * z, numbers[4 * axis + 1], numbers[4 * axis + 2]
        start = a + numbers[4 * axis + 3]
        slack = 0.01 + 1e-6 * (abs(start) + abs(b * y1) + abs(c * x1))  # float32's error
        low = start + min(b * y0, b * (y1 - 1)) + min(c * x0, c * (x1 - 1)) - slack
        high = start + max(b * y0, b * (y1 - 1)) + max(c * x0, c * (x1 - 1)) + slack
        limits, box = _LIMITS + 3 * axis, _BOX + 2 * axis
        is_clear &= low > numbers[limits] and high < numbers[limits + 1]
        is_near &= not (high < numbers[box] - 1 or low > numbers[box + 1])
    return is_clear, is_near


@inlined
def _is_inside(position: Any, size: int) -> Any:
    return (position >= -0.5) & (position < size - 0.5)


@inlined
def _limits(numbers: Any, axis: int) -> Any:
    at = _LIMITS + 3 * axis
    return np.float32(numbers[at]), np.float32(numbers[at + 1]), np.float32(numbers[at + 2])


@inlined
def _edge_cell(position: Any, limits: Any) -> Any:
    """A position held within the limits, even if it is NaN, and its lower neighbour."""
    position = minimum(maximum(position, limits[0]), limits[1])
    return position, minimum(floor(position), limits[2])


@inlined
def _nearest(position: Any, half: float, size: int) -> Any:
    return minimum(ints(position + half), size - 1)


@inlined
def _locate(
    job: Any, numbers: Any, z: int, area: Any, lists: Any, is_clear: bool, near: bool
) -> Any:
    """Fill a sheet's lists. Vectors outside the scan go at the end of `places`. Counts both."""
    (y0, y1, x0, x1), (corners, shares, nearest, places) = area, lists
    nz, ny, nx, width, solid = job.nz, job.ny, job.nx, job.width, not job.planar
    lz, ly, lx = _limits(numbers, 0), _limits(numbers, 1), _limits(numbers, 2)
    sz, sy, sx = np.float32(numbers[2]), np.float32(numbers[6]), np.float32(numbers[10])
    hz, hy = rounding_up(nz, numbers[2] * width), rounding_up(ny, numbers[6] * width)
    hx = rounding_up(nx, numbers[10] * width)
    count = blanks = 0
    for y in range(y0, y1):
        az = np.float32(numbers[0] * z + numbers[1] * y + numbers[3])
        ay = np.float32(numbers[4] * z + numbers[5] * y + numbers[7])
        ax = np.float32(numbers[8] * z + numbers[9] * y + numbers[11])
        for start in range(x0, x1, LANES):
            x = flush_with_end(start, width)
            along = floats(lane_numbers() + x)
            pz, py, px = fma(along, sz, az), fma(along, sy, ay), fma(along, sx, ax)
            if is_clear:
                iz, iy, ix = floor(pz), floor(py), floor(px)
                fz = pz - iz if solid else floats(0)
            else:
                if job.points:
                    pz, py, px = _bent((pz, py, px), job, z, y, x)
                inside = _is_inside(py, ny) & _is_inside(px, nx)
                if solid:
                    inside &= _is_inside(pz, nz)
                if not any_lane(inside):
                    blanks += 1
                    places[_VECTORS - blanks] = y * width + x
                    continue
                (pz, iz), (py, iy) = _edge_cell(pz, lz), _edge_cell(py, ly)
                px, ix = _edge_cell(px, lx)
                fz = select(inside, pz - iz if solid else floats(0), OUTSIDE)
            index = ints(iy) * job.row_stride + ints(ix) + job.origin
            put(corners, count, index + ints(iz) * job.slice_stride if solid else index)
            put(shares, count, fz)
            put(shares, count + VOXELS, py - iy)
            put(shares, count + 2 * VOXELS, px - ix)
            if near:
                index = _nearest(py, hy, ny) * nx + _nearest(px, hx, nx)
                put(nearest, count, index + _nearest(pz, hz, nz) * (ny * nx) if solid else index)
            places[count // LANES] = y * width + x
            count += LANES
    return count, blanks


@inlined
def _ahead(job: Any, numbers: Any, slice_stride: int, row_stride: int) -> int:
    """From a voxel to one that will be read soon: a few slices on, or else in the next sheet."""
    axis, steps = (0, 1 if job.planar else _AHEAD) if job.depth > 1 else (2, COLUMNS)
    ahead = 0
    for row, stride in enumerate((slice_stride, row_stride, 1)):
        ahead += round(min(max(numbers[4 * row + axis] * steps, -1e6), 1e6)) * stride
    return ahead


@routine(Warp)
def warp(given: Any, numbers: Any) -> None:
    job = given[0]
    depth, height, width, plane = job.depth, job.height, job.width, job.height * job.width
    corners, shares = scratch(np.int32, VOXELS), scratch(np.float32, _THREE_SHEETS)
    nearest, found = scratch(np.int32, VOXELS), scratch(np.int32, VOXELS)
    places = scratch(np.int64, _VECTORS)
    lists = address_of(corners, 0), address_of(shares, 0), address_of(places, 0)
    ahead = _ahead(job, numbers, job.slice_stride, job.row_stride)
    codes_ahead = _ahead(job, numbers, job.ny * job.nx, job.nx)
    background = pointer_at(job.table, np.int32)[0] if job.table else 0
    group, across = _SLICES if job.planar else depth, (width + COLUMNS - 1) // COLUMNS
    count, blanks, is_near = 0, 0, False

    for z0 in range(0, depth, group):
        for tile in range((height + ROWS - 1) // ROWS * across):
            y0, x0 = tile // across * ROWS, tile % across * COLUMNS
            y1, x1 = min(y0 + ROWS, height), min(x0 + COLUMNS, width)
            for z in range(z0, min(z0 + group, depth)):
                if z == z0 or not job.planar:
                    level, is_clear, is_near = 0 if job.planar else z, False, True
                    if not job.points:
                        left = flush_with_end(x0, width)
                        is_clear, is_near = _survey(numbers, job, level, y0, y1, left, x1)
                    is_near &= job.label_depth > 0
                    area, filled = (y0, y1, x0, x1), (corners, shares, nearest, places)
                    count, blanks = _locate(job, numbers, level, area, filled, is_clear, is_near)
                layer = numbers[0] * z + numbers[3] if job.planar else 0.0
                used = count if -0.5 < layer < job.nz - 0.5 else 0
                along_z = round(layer) if used else 0

                for channel in range(job.channels):
                    out = job.out + 4 * (channel * depth + z) * plane
                    curve = address_of(numbers, _CURVES + 5 * channel)
                    sheet = Sheet(*lists, used, out, width, job.dz, job.dy, curve, ahead)
                    first = channel * job.channel_stride + along_z * job.slice_stride
                    call_with(job.blender, sheet, job.source + first * job.itemsize)
                    for n in range(-blanks, (count - used) // LANES):
                        place = places[n & (_VECTORS - 1)]
                        store(pointer_at(out, np.float32), place, floats(0), width)

                if not 0 <= z - job.label_front < job.label_depth:
                    continue
                label = job.label + (z - job.label_front) * plane * job.label_size
                if is_near and used:
                    for k in range(0, used, LANES):
                        put(found, k, whole(nearest, k))
                    wanted = Codes(address_of(found, 0), used, job.table, codes_ahead)
                    first = along_z * job.ny * job.nx
                    call_with(job.code_reader, wanted, job.codes + first * job.code_size)
                for n in range(-blanks, count // LANES):
                    classes = ints(0)
                    if 0 <= n * LANES < used:
                        classes = whole(found, n * LANES) if is_near else ints(background)
                        classes = select(whole(shares, n * LANES) >= 0, classes, 0)
                    store_classes(label, job.label_size, places[n & (_VECTORS - 1)], classes, width)
