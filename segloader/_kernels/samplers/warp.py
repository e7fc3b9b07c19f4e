"""Any patch: turned, sheared or bent.

It goes a sheet at a time. The sheet's places in the scan are found once, and serve all channels and
the label. If the patch is *planar*, so that each of its slices lies in one of the scan's, they
serve several slices too.
"""

from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import call_with, routine
from segloader._kernels.samplers.common import flush_with_end, padded
from segloader._kernels.samplers.nearest import Codes, store_classes
from segloader._kernels.samplers.sheet import (
    COLUMNS,
    LIMITS,
    SPACING,
    VECTORS,
    VOXELS,
    Area,
    Sheet,
    halfway,
)
from segloader._kernels.simd import (
    LANES,
    address_of,
    floats,
    ints,
    pointer_at,
    prefetch,
    scratch,
    select,
    store,
    whole,
)

_PLACES, _THREE_LISTS = VECTORS + 2, 3 * SPACING
_AHEAD = 4  # how many slices ahead the scan is prefetched
_MOST_ROWS = 16  # of a sheet
_PICTURE_SHEET = 64, 32  # columns and rows, whose bytes in all channels fit the first-level cache
_SLICES = 16  # of a planar patch, that share their places
_BOX, _CURVES = LIMITS + 9, LIMITS + 15  # among the numbers


class Warp(NamedTuple):
    """Its numbers are a `VoxelMap`'s affine, the limits, the label's box, and each channel's curve.

    The limits are three for each of z, y and x: the lowest and highest position that `source`
    holds, and the highest voxel that can be a position's lower neighbour.

    A label has the strides of `source`. With no `channels`, it is all that is made.

    The displacement of patch voxel (z, y, x) is the sum over the `points` j of
    `weights[y, j] * bend[z, j, :, x]`.
    """

    locator: int
    blender: int
    at_once: int  # whether that is a `byte_blender`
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
def _survey(numbers: Any, job: Any, z: int, y0: int, y1: int, x0: int, x1: int) -> Any:
    """Whether a straight sheet lies well within the limits, and whether it comes near the box."""
    is_clear, is_near = job.width >= LANES, True
    for axis in range(job.planar, 3):
        a, b, c = numbers[4 * axis] * z, numbers[4 * axis + 1], numbers[4 * axis + 2]
        start = a + numbers[4 * axis + 3]
        slack = 0.01 + 1e-6 * (abs(start) + abs(b * y1) + abs(c * x1))  # float32's error
        low = start + min(b * y0, b * (y1 - 1)) + min(c * x0, c * (x1 - 1)) - slack
        high = start + max(b * y0, b * (y1 - 1)) + max(c * x0, c * (x1 - 1)) + slack
        limits, box = LIMITS + 3 * axis, _BOX + 2 * axis
        is_clear &= low > numbers[limits] and high < numbers[limits + 1]
        is_near &= not (high < numbers[box] - 1 or low > numbers[box + 1])
    return is_clear, is_near


@inlined
def _move(job: Any, numbers: Any, z: int, y: int, x: int) -> Any:
    """How far on in the scan and in the patch lies a voxel that is so far on in the patch."""
    ahead = 0
    for row, stride in enumerate((job.slice_stride, job.row_stride, 1)):
        voxels = numbers[4 * row] * z + numbers[4 * row + 1] * y + numbers[4 * row + 2] * x
        ahead += round(min(max(voxels, -1e6), 1e6)) * stride
    return ahead, (z * job.height + y) * job.width + x


@routine(Warp)
def warp(given: Any, numbers: Any) -> None:
    job = given[0]
    depth, height, width, plane = job.depth, job.height, job.width, job.height * job.width
    corners, shares = scratch(np.int32, VOXELS), scratch(np.float32, _THREE_LISTS)
    nearest, found = scratch(np.int32, VOXELS), scratch(np.int32, VOXELS)
    places = scratch(np.int64, _PLACES)
    lists = address_of(corners, 0), address_of(shares, 0), address_of(places, 0)
    lead = min(1 if job.planar else _AHEAD, depth)
    onward = _move(job, numbers, lead, 0, 0)
    background = pointer_at(job.table, np.int32)[0] if job.table else 0
    columns, rows = _PICTURE_SHEET if job.planar else (COLUMNS, _MOST_ROWS)
    group, across = _SLICES if job.planar else depth, (width + columns - 1) // columns
    strides, labels = (job.slice_stride, job.row_stride, job.origin), address_of(nearest, 0)
    scan = width, job.nz, job.ny, job.nx, *strides, job.bend, job.weights, job.points
    rows = min(VOXELS // padded(min(width, columns)), rows)
    count, blanks, is_clear, is_near = 0, 0, False, False
    blends_label = job.at_once and job.code_size == job.label_size == 1 and not job.table
    halves = scratch(np.float32, 2)
    halves[0], halves[1] = halfway(job, numbers, 1), halfway(job, numbers, 2)

    for z0 in range(0, depth, group):
        z1, has_labels = min(z0 + group, depth), False
        for z in range(max(z0, job.label_front), min(z1, job.label_front + job.label_depth)):
            layer = numbers[0] * z + numbers[3]
            has_labels |= not job.planar or numbers[_BOX] - 0.5 < layer < numbers[_BOX + 1] - 0.5
        for tile in range((height + rows - 1) // rows * across):
            y0, x0 = tile // across * rows, tile % across * columns
            y1, x1 = min(y0 + rows, height), min(x0 + columns, width)
            turns = x1 == width
            across_to = _move(job, numbers, lead - z1 + z0, rows * turns, -x0 if turns else columns)
            for z in range(z0, z1):
                ahead, next_out = onward if z + lead < z1 else across_to
                if z == z0 or not job.planar:
                    level, is_clear, is_near = 0 if job.planar else z, False, True
                    if not job.points:
                        left = flush_with_end(x0, width)
                        is_clear, is_near = _survey(numbers, job, level, y0, y1, left, x1)
                    is_near &= has_labels
                    wanted = labels if is_near and not blends_label else 0
                    area = Area(level, y0, y1, x0, x1, int(is_clear), *lists, wanted, *scan)
                    call_with(job.locator, area, address_of(numbers, 0))
                    count, blanks = places[VECTORS], places[VECTORS + 1]
                layer = numbers[0] * z + numbers[3] if job.planar else 0.0
                used = count if -0.5 < layer < job.nz - 0.5 else 0
                along_z = round(layer) if used else 0

                has_label = 0 <= z - job.label_front < job.label_depth
                label = job.label + (z - job.label_front) * plane * job.label_size
                codes = job.codes + along_z * job.slice_stride * job.code_size
                is_blended = blends_label and has_label and is_near
                rest = job.channel_stride, depth * plane, codes, label * is_blended
                for channel in range(job.channels):
                    out = job.out + 4 * (channel * depth + z) * plane
                    curve = address_of(numbers, _CURVES + 5 * channel)
                    own = used, out, width, job.dz, job.dy, curve, ahead, next_out
                    sheet = Sheet(*lists, *own, *rest, address_of(halves, 0))
                    first = channel * job.channel_stride + along_z * job.slice_stride
                    if channel == 0 or not job.at_once:
                        call_with(job.blender, sheet, job.source + first * job.itemsize)
                    for n in range(-blanks, (count - used) // LANES):
                        place = places[n & (VECTORS - 1)]
                        store(pointer_at(out, np.float32), place, floats(0), width)

                if not has_label:
                    continue
                if is_near and used and not is_blended:
                    taken = Codes(labels, address_of(found, 0), used, job.table, ahead)
                    call_with(job.code_reader, taken, codes)
                for k in range(0, 0 if is_blended else used, LANES):
                    classes = whole(found, k) if is_near else ints(background)
                    if not is_clear:
                        classes = select(whole(shares, k) >= 0, classes, 0)
                    place = places[k // LANES]
                    prefetch(pointer_at(label, np.uint8), (place + next_out) * job.label_size)
                    store_classes(label, job.label_size, place, classes, width)
                for n in range(-blanks, (count - used) // LANES):
                    store_classes(label, job.label_size, places[n & (VECTORS - 1)], ints(0), width)
