"""A small rectangle of a patch's slice, and where its voxels lie in the scan."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import Routine, variant
from segloader._kernels.samplers.common import flush_with_end, rounding_up
from segloader._kernels.simd import (
    LANES,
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
    select,
    shifted,
    whole,
)

VOXELS, COLUMNS = 2048, 256  # at most
VECTORS = VOXELS // LANES
SPACING = VOXELS + 3 * LANES  # of a sheet's lists, which so do not share the cache's sets
OUTSIDE = -1.0
"""The share along z of a voxel that lies outside the scan."""
LIMITS = 12
"""Where they begin among `Warp`'s numbers."""


class Sheet(NamedTuple):
    """For the routines that blend voxels. Only the vectors that touch the scan are listed."""

    corners: int  # int32: the index of each voxel's lowest neighbour
    shares: int  # float32: how far beyond that it lies along z, then y, then x, `SPACING` apart
    places: int  # int64: where each vector goes in `out`
    voxels: int
    out: int
    width: int  # of a vector in `out`
    dz: int  # from a neighbour to the next
    dy: int
    curve: int
    ahead: int  # how many voxels on lie those that will be read soon
    next_out: int  # and those that will be written
    # The rest is for `byte_blender`.
    channel_stride: int
    out_stride: int
    codes: int
    label: int  # or the address 0
    halves: int  # float32: the shares along y and x from which a label's next voxel is nearer


class Area(NamedTuple):
    """For the routine that fills a sheet's lists. It shares `Warp`'s numbers, and most names.

    Vectors outside the scan go at the end of `places`. The two counts follow that.
    """

    z: int
    y0: int
    y1: int
    x0: int
    x1: int
    is_clear: int  # of the scan's edges
    corners: int
    shares: int
    places: int
    nearest: int  # int32: the index of each voxel's label; or the address 0
    width: int
    nz: int
    ny: int
    nx: int
    slice_stride: int
    row_stride: int
    origin: int
    bend: int
    weights: int
    points: int


@inlined
def _row_start(numbers: Any, z: int, y: int) -> Any:
    return (
        np.float32(numbers[0] * z + numbers[1] * y + numbers[3]),
        np.float32(numbers[4] * z + numbers[5] * y + numbers[7]),
        np.float32(numbers[8] * z + numbers[9] * y + numbers[11]),
    )


@inlined
def _positions(start: Any, step: Any, x: int) -> Any:
    along = floats(lane_numbers() + x)
    return (
        fma(along, step[0], start[0]),
        fma(along, step[1], start[1]),
        fma(along, step[2], start[2]),
    )


@inlined
def _bent(position: Any, job: Any, y: int, x: int) -> Any:
    (pz, py, px), width = position, job.width
    bend, weights = pointer_at(job.bend, np.float32), pointer_at(job.weights, np.float32)
    for j in range(job.points):
        weight = weights[y * job.points + j]
        if weight != 0:
            at = (job.z * job.points + j) * 3 * width + x
            pz = fma(load(bend, at, width), weight, pz)
            py = fma(load(bend, at + width, width), weight, py)
            px = fma(load(bend, at + 2 * width, width), weight, px)
    return pz, py, px


@inlined
def _last(size: int) -> Any:
    """The last float32 below size - 0.5."""
    return np.float32(size - 0.5) * np.float32(1 - 2.0**-24)


@inlined
def _clearance(position: Any, last: float) -> Any:
    """At least 0 from -0.5 to `last`. Below 0 elsewhere, or NaN."""
    return minimum(position + 0.5, last - position)


@inlined
def _limits(numbers: Any, axis: int) -> Any:
    at = LIMITS + 3 * axis
    return np.float32(numbers[at]), np.float32(numbers[at + 1]), np.float32(numbers[at + 2])


@inlined
def _cell(position: Any, limits: Any) -> Any:
    """The lower neighbour of a position, even of NaN, and how far beyond that it lies."""
    position = minimum(maximum(position, limits[0]), limits[1])
    low = minimum(floor(position), limits[2])
    return ints(low), position - low


@inlined
def _locate_clear(job: Any, numbers: Any, step: Any, solid: bool) -> int:
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    places, count = pointer_at(job.places, np.int64), 0
    for y in range(job.y0, job.y1):
        start = _row_start(numbers, job.z, y)
        for first in range(job.x0, job.x1, LANES):
            x = min(first, job.width - LANES)
            pz, py, px = _positions(start, step, x)
            iz, iy, ix = floor(pz), floor(py), floor(px)
            index = ints(iy) * job.row_stride + ints(ix) + job.origin
            put(corners, count, index + ints(iz) * job.slice_stride if solid else index)
            put(shares, count, pz - iz if solid else floats(0))
            put(shares, count + SPACING, py - iy)
            put(shares, count + 2 * SPACING, px - ix)
            places[count // LANES] = y * job.width + x
            count += LANES
    return count


@inlined
def _locate_at_edge(job: Any, numbers: Any, step: Any, solid: bool, bent: bool) -> Any:
    """In several loops, each of which has the registers that it needs."""
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    places, count, blanks = pointer_at(job.places, np.int64), 0, 0
    clearances = pointer_at(job.corners, np.float32)
    last_z, last_y, last_x = _last(job.nz), _last(job.ny), _last(job.nx)
    for y in range(job.y0, job.y1):
        start = _row_start(numbers, job.z, y)
        for first in range(job.x0, job.x1, LANES):
            x = flush_with_end(first, job.width)
            pz, py, px = _positions(start, step, x)
            if bent:
                pz, py, px = _bent((pz, py, px), job, y, x)
            clearance = _clearance(py, last_y)
            clearance = minimum(maximum(_clearance(px, last_x), -1), clearance)
            if solid:
                clearance = minimum(maximum(_clearance(pz, last_z), -1), clearance)
                put(shares, count, pz)
            put(clearances, count, clearance)
            put(shares, count + SPACING, py)
            put(shares, count + 2 * SPACING, px)
            touches = any_lane(clearance >= 0)
            blanks += not touches
            places[count // LANES if touches else VECTORS - blanks] = y * job.width + x
            count += LANES * touches
    limits = _limits(numbers, 0)
    for k in range(0, count, LANES):
        iz, fz = _cell(whole(shares, k), limits) if solid else (ints(0), floats(0))
        put(shares, k, select(whole(clearances, k) >= 0, fz, OUTSIDE))
        put(corners, k, iz * job.slice_stride + job.origin)
    along_y, along_x = shifted(shares, SPACING), shifted(shares, 2 * SPACING)
    y_limits, x_limits = _limits(numbers, 1), _limits(numbers, 2)
    for k in range(0, count, LANES):
        (iy, fy), (ix, fx) = _cell(whole(along_y, k), y_limits), _cell(whole(along_x, k), x_limits)
        put(corners, k, whole(corners, k) + iy * job.row_stride + ix)
        put(along_y, k, fy)
        put(along_x, k, fx)
    return count, blanks


@inlined
def halfway(job: Any, numbers: Any, axis: int) -> Any:
    """The share from which a label's next voxel is the nearer."""
    size = (job.nz, job.ny, job.nx)[axis]
    return np.float32(1 - rounding_up(size, numbers[4 * axis + 2] * job.width))


@inlined
def _find_nearest(job: Any, numbers: Any, count: int, solid: bool) -> None:
    """Among the neighbours of linear interpolation. The label has the strides of the image."""
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    nearest = pointer_at(job.nearest, np.int32)
    hz, hy, hx = halfway(job, numbers, 0), halfway(job, numbers, 1), halfway(job, numbers, 2)
    for k in range(0, count, LANES):
        index = whole(corners, k) + select(whole(shares, k + 2 * SPACING) >= hx, ints(1), 0)
        index += select(whole(shares, k + SPACING) >= hy, ints(job.row_stride), 0)
        if solid:
            index += select(whole(shares, k) >= hz, ints(job.slice_stride), 0)
        put(nearest, k, index)


@cache
def locator(solid: bool, bent: bool) -> Routine:
    def locate(given: Any, numbers: Any) -> None:
        job, blanks = given[0], 0
        step = np.float32(numbers[2]), np.float32(numbers[6]), np.float32(numbers[10])
        if job.is_clear and not bent:
            count = _locate_clear(job, numbers, step, solid)
        else:
            count, blanks = _locate_at_edge(job, numbers, step, solid, bent)
        if job.nearest:
            _find_nearest(job, numbers, count, solid)
        places = pointer_at(job.places, np.int64)
        places[VECTORS], places[VECTORS + 1] = count, blanks

    return variant(Area, locate, solid, bent)
