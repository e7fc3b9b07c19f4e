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
    copy_pairs,
    load_pairs,
    pointer_at,
    prefetch,
    scratch_like,
    select,
    store,
    whole,
)

_RUN, _LAG = 128, 4 * LANES  # voxels: a ring of those fetched, and how far the blend is behind
_FOUR_RUNS_OF_PAIRS = 8 * _RUN


@inlined
def _four(indices: Any, k: int) -> Any:
    a, b, c, d = indices[k], indices[k + 1], indices[k + 2], indices[k + 3]
    return np.int64(a), np.int64(b), np.int64(c), np.int64(d)


@inlined
def _in_plane(pairs: Any, k: int, fy: Any, fx: Any, curve: Any) -> Any:
    (a, b), (c, d) = load_pairs(pairs, k), load_pairs(pairs, k + _RUN)
    a, b, c, d = limited(a, curve), limited(b, curve), limited(c, curve), limited(d, curve)
    return between(between(a, b, fx), between(c, d, fx), fy)


@inlined
def _interpolate(job: Any, source: Any, solid: bool, clips: bool, moves_zero: bool) -> None:
    places, target = pointer_at(job.places, np.int64), pointer_at(job.out, np.float32)
    curve = curve_at(pointer_at(job.curve, np.float64), clips, moves_zero)
    pairs, dz, dy, ahead = scratch_like(source, _FOUR_RUNS_OF_PAIRS), job.dz, job.dy, job.ahead
    corners, shares = pointer_at(job.corners, np.int32), pointer_at(job.shares, np.float32)
    for start in range(0, job.count + _LAG, LANES):
        if start < job.count:
            for k in range(0, LANES, 4):
                four, slot = _four(corners, start + k), (start & (_RUN - 1)) + k
                prefetch(source, four[0] + ahead)
                copy_pairs(pairs, slot, source, four, 0)
                copy_pairs(pairs, slot + _RUN, source, four, dy)
                if solid:
                    prefetch(source, four[2] + (ahead + dy + dz))
                    copy_pairs(pairs, slot + 2 * _RUN, source, four, dz)
                    copy_pairs(pairs, slot + 3 * _RUN, source, four, dy + dz)
        if start >= _LAG:
            k, slot = start - _LAG, (start - _LAG) & (_RUN - 1)
            fz, fy, fx = (
                whole(shares, k),
                whole(shares, k + SPACING),
                whole(shares, k + 2 * SPACING),
            )
            value = _in_plane(pairs, slot, fy, fx, curve)
            if solid:
                value = between(value, _in_plane(pairs, slot + 2 * _RUN, fy, fx, curve), fz)
            value = select(fz >= 0, scaled(value, curve), 0)
            prefetch(target, places[k // LANES] + job.next_out)
            store(target, places[k // LANES], value, job.width)


@cache
def linear_blender(solid: bool, clips: bool, moves_zero: bool) -> Routine:
    """It blends along z only if `solid`. The scan's rows are at least two voxels long."""

    def blend_linear(given: Any, source: Any) -> None:
        _interpolate(given[0], source, solid, clips, moves_zero)

    return variant(Sheet, blend_linear, solid, clips, moves_zero)
