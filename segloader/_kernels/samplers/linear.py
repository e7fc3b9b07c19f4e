"""Linear interpolation of a sheet.

Plain loads fetch neighbouring pairs of voxels, and then vectors blend them. On current x86 CPUs
plain loads beat the gather instructions, and they leave room to prefetch what comes next.
"""

from functools import cache
from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.routines import Routine, variant
from segloader._kernels.samplers.common import between, curve_at, limited, scaled
from segloader._kernels.samplers.sheet import SPACING, Sheet
from segloader._kernels.simd import (
    LANES,
    gather_pairs,
    pointer_at,
    prefetch,
    select,
    shifted,
    store,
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
