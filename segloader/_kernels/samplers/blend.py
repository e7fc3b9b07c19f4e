"""Linear and cubic interpolation of a sheet.

Linear: plain loads fetch neighbouring pairs of voxels, and vectors blend them. On current x86 CPUs
plain loads beat the gather instructions, and they leave room to prefetch what comes next.

Cubic: one vector holds a voxel's four rows of four coefficients, which are blended along z first.
Then the vectors of `LANES` voxels are turned, and blended along y and x together.
"""

from functools import cache
from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.jobs import Routine, routine, variant
from segloader._kernels.samplers.aligned import SQUARE
from segloader._kernels.samplers.coefficients import without_trace
from segloader._kernels.samplers.common import between, curve_at, limited, scaled, spline_weights
from segloader._kernels.samplers.sheet import SPACING, Sheet
from segloader._kernels.simd import (
    LANES,
    QUAD,
    UNIT,
    address_of,
    blend_quad,
    floats,
    fma,
    gather_pairs,
    load_quads,
    pointer_at,
    prefetch,
    put,
    scratch,
    select,
    shifted,
    store,
    transpose,
    whole,
)


@inlined
def _in_plane(voxels: Any, fy: Any, fx: Any, curve: Any) -> Any:
    a, b, c, d = voxels
    a, b, c, d = limited(a, curve), limited(b, curve), limited(c, curve), limited(d, curve)
    return between(between(a, b, fx), between(c, d, fx), fy)


@inlined
def _interpolate(job: Any, source: Any, solid: bool, clips: bool, moves_zero: bool) -> None:
    places, target = pointer_at(job.places, np.int64), pointer_at(job.out, np.float32)
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    curve = curve_at(pointer_at(job.curve, np.float64), clips, moves_zero)
    dz, dy, later = job.dz, job.dy, shifted(source, job.ahead)
    for k in range(0, job.voxels, LANES):
        own = shifted(corners, k)
        for lane in range(0, LANES, 4):
            prefetch(later, own[lane])
            if solid:
                prefetch(later, own[lane + 2] + dy + dz)
        fz, fy, fx = whole(shares, k), whole(shares, k + SPACING), whole(shares, k + 2 * SPACING)
        if solid:
            voxels = gather_pairs(source, own, (0, dy, dz, dz + dy))
            near, far = _in_plane(voxels[:4], fy, fx, curve), _in_plane(voxels[4:], fy, fx, curve)
            value = between(near, far, fz)
        else:
            value = _in_plane(gather_pairs(source, own, (0, dy)), fy, fx, curve)
        prefetch(target, places[k // LANES] + job.next_out)
        store(target, places[k // LANES], select(fz >= 0, scaled(value, curve), 0), job.width)


@cache
def linear_blender(solid: bool, clips: bool, moves_zero: bool) -> Routine:
    """It blends along z only if `solid`. The scan's rows are at least two voxels long."""

    def blend_linear(given: Any, source: Any) -> None:
        _interpolate(given[0], source, solid, clips, moves_zero)

    return variant(Sheet, blend_linear, solid, clips, moves_zero)


_MOST_AT_ONCE = 4
_QUADS = 2 * QUAD * (1 + _MOST_AT_ONCE)


@cache
def byte_blender(channels: int) -> Routine:
    """In plane, for uint8, straight curves and whole vectors: all channels and the label."""
    with_label = channels + 1

    def blend_bytes(given: Any, source: Any) -> None:
        job = given[0]
        corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
        numbers, halves = scratch(np.float32, _QUADS), pointer_at(job.halves, np.float32)
        for lane in range(QUAD):
            numbers[lane], numbers[QUAD + lane] = halves[0], halves[1]
            for c in range(channels):
                curve, at = pointer_at(job.curve + 40 * c, np.float64), 2 * QUAD * (c + 1) + lane
                numbers[at], numbers[at + QUAD] = curve[1] / UNIT, 0 - curve[0] * curve[1]
        first, step, apart = address_of(source, 0), job.channel_stride, 4 * job.out_stride
        codes, unwanted = job.codes if job.label else first, scratch(np.uint8, LANES)
        planes = (codes, first, first + step, first + 2 * step, first + 3 * step)[:with_label]
        for k in range(0, job.voxels, LANES):
            place = pointer_at(job.places, np.int64)[k // LANES]
            out = job.out + 4 * place
            label = pointer_at(job.label + place, np.uint8) if job.label else unwanted
            later = corners[k + k // LANES * 7 % LANES] + job.ahead  # of a lane that varies
            for plane in planes:
                prefetch(pointer_at(plane, np.uint8), later)
            for c in range(channels):
                prefetch(pointer_at(out + c * apart, np.float32), job.next_out)
            prefetch(label, job.next_out)
            for i in range(0, LANES, QUAD):
                own, at, four = shifted(shares, k + i), out + 4 * i, shifted(corners, k + i)
                lists = own, shifted(own, SPACING), shifted(own, 2 * SPACING)
                targets = (at, at + apart, at + 2 * apart, at + 3 * apart)[:channels]
                blend_quad(planes, four, job.dy, lists, numbers, targets, shifted(label, i))

    return variant(Sheet, blend_bytes, channels)


def blender_for(
    dtype: np.dtype, channels: int, width: int, planar: bool, clips: bool, moves_zero: bool
) -> tuple[int, bool]:
    """`Warp`'s `blender` and `at_once`, for linear interpolation."""
    if not channels:
        return 0, False
    is_picture = dtype == np.uint8 and planar and width >= LANES and channels <= _MOST_AT_ONCE
    if is_picture and not (clips or moves_zero):
        return byte_blender(channels).address(dtype), True
    return linear_blender(not planar, bool(clips), bool(moves_zero)).address(dtype), False


_FOUR_VECTORS = 4 * LANES


@routine(Sheet)
def blend_cubic(given: Any, coefficients: Any) -> None:
    """In plane if `dz` is 0."""
    job = given[0]
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    places, target = pointer_at(job.places, np.int64), pointer_at(job.out, np.float32)
    square, turned = scratch(np.float32, SQUARE), scratch(np.float32, SQUARE)
    wz, dz, dy = scratch(np.float32, _FOUR_VECTORS), job.dz, job.dy
    for k in range(0, job.voxels, LANES):
        fz = whole(shares, k)
        if dz:
            found = spline_weights(fz)
            for t in range(4):
                put(wz, t * LANES, found[t])
            for lane in range(LANES):
                corner = shifted(coefficients, corners[k + lane])
                prefetch(corner, job.ahead + 2 * (dz + dy))
                value = load_quads(corner, dy) * wz[lane]
                for t in range(1, 4):
                    value = fma(
                        load_quads(shifted(corner, t * dz), dy), wz[t * LANES + lane], value
                    )
                put(square, lane * LANES, value)
        else:
            for lane in range(LANES):
                put(square, lane * LANES, load_quads(shifted(coefficients, corners[k + lane]), dy))
        transpose(square, LANES, turned, LANES)
        wy = spline_weights(whole(shares, k + SPACING))
        wx = spline_weights(whole(shares, k + 2 * SPACING))
        value = floats(0)
        for t in range(4):
            row = shifted(turned, 4 * t * LANES)
            line = fma(whole(row, 0), wx[0], whole(row, LANES) * wx[1])
            line += fma(whole(row, 2 * LANES), wx[2], whole(row, 3 * LANES) * wx[3])
            value = fma(line, wy[t], value)
        store(target, places[k // LANES], select(fz >= 0, without_trace(value), 0), job.width)
