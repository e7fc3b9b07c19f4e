"""Cubic B-spline interpolation of a sheet, from coefficients with a border.

One vector holds a voxel's four rows of four coefficients, which are blended along z first. Then
the vectors of `LANES` voxels are turned, and blended along y and x together.
"""

from typing import Any

import numpy as np

from segloader._kernels.routines import routine
from segloader._kernels.samplers.aligned import SQUARE
from segloader._kernels.samplers.common import spline_weights
from segloader._kernels.samplers.prefilter import without_trace
from segloader._kernels.samplers.sheet import SPACING, Sheet
from segloader._kernels.simd import (
    LANES,
    floats,
    fma,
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
