"""Linear interpolation, with the nearest label in the same pass."""

from typing import Any

import numpy as np

from segloader._simd import (
    LANES,
    any_lane,
    copy_pair,
    floats,
    fma,
    inlined,
    ints,
    kernel,
    load,
    load_pairs,
    maximum,
    minimum,
    pointer,
    prefetch,
    scratch,
    select,
    store,
)
from segloader.engines.kernels.common import (
    TILE,
    bent,
    has_limits,
    is_inside,
    limited,
    positions,
    row_start,
)

_RUN = 128  # voxels of a row that are worked on at a time
_PAIRS = 2 * _RUN
_AHEAD = 3  # how many slices, or in 2D rows, ahead the source is prefetched


@inlined
def _cell(position: Any, size: int) -> Any:
    """The lower of the two voxels round a position, and the other's weight. Safe for any input."""
    position = minimum(maximum(position, 0), size - 1)
    low = minimum(ints(position), max(size - 2, 0))
    return low, position - floats(low)


@inlined
def _along_x(pairs: Any, k: int, share: Any, curve: Any, limit: bool) -> Any:
    a, b = load_pairs(pairs, k)
    if limit:
        a, b = limited(a, curve), limited(b, curve)
    return fma(b - a, share, a)


@inlined
def _between(a: Any, b: Any, share: Any) -> Any:
    return fma(b - a, share, a)


@kernel
def interpolate_linear(
    source: np.ndarray,
    extent: tuple[int, int, int],
    affine: np.ndarray,
    bend: np.ndarray | None,
    bend_weights: np.ndarray | None,
    curve: tuple[float, float, float, float, float],
    out: np.ndarray,
    codes: np.ndarray | None,
    table: np.ndarray | None,
    out_label: np.ndarray | None,
) -> None:
    """Rows of `source` must be at least two long.

    Each run of a row takes three passes: vectors find the
    indices, plain loads fetch neighbouring pairs, and vectors blend them. On current x86 CPUs
    plain loads beat the gather instructions.
    """
    nz, ny, nx = extent
    depth, height, width = out.shape
    data, target, matrix = pointer(source), pointer(out), pointer(affine)
    row_stride, slice_stride = source.shape[2], source.shape[1] * source.shape[2]
    dy, dz = row_stride * (ny > 1), slice_stride * (nz > 1)
    step = floats(matrix[2]), floats(matrix[6]), floats(matrix[10])
    limit = has_limits(curve)
    onward = 0 if depth > 1 else 1
    ahead = (
        round(matrix[onward] * _AHEAD) * slice_stride
        + round(matrix[4 + onward] * _AHEAD) * row_stride
        + round(matrix[8 + onward] * _AHEAD)
    )
    corner, nearest = scratch(np.int32, _RUN), scratch(np.int32, _RUN)
    share_z, share_y = scratch(np.float32, _RUN), scratch(np.float32, _RUN)
    share_x, found = scratch(np.float32, _RUN), scratch(np.int32, _RUN)
    near, near_next = scratch(source.dtype, _PAIRS), scratch(source.dtype, _PAIRS)
    far, far_next = scratch(source.dtype, _PAIRS), scratch(source.dtype, _PAIRS)

    for y0 in range(0, height, TILE):
        for z in range(depth):
            for y in range(y0, min(y0 + TILE, height)):
                start = row_start(matrix, z, y)
                for x0 in range(0, width, _RUN):
                    count, at = min(_RUN, width - x0), (z * height + y) * width + x0
                    first, last = count, 0  # the vectors that touch the volume
                    for k in range(0, count, LANES):
                        position = positions(start, step, x0 + k)
                        if bend is not None:
                            position = bent(position, bend, bend_weights, z, y, x0 + k)
                        pz, py, px = position
                        inside = is_inside(pz, nz) & is_inside(py, ny) & is_inside(px, nx)
                        if any_lane(inside):
                            first, last = min(first, k), k + LANES
                        (iz, fz), (iy, fy), (ix, fx) = _cell(pz, nz), _cell(py, ny), _cell(px, nx)
                        index = iz * slice_stride + iy * row_stride + ix
                        store(corner, k, index, LANES)
                        store(share_z, k, select(inside, fz, -1), LANES)
                        store(share_y, k, fy, LANES)
                        store(share_x, k, fx, LANES)
                        if codes is not None:
                            index = select(fz >= 0.5, index + dz, index)
                            index = select(fy >= 0.5, index + dy, index)
                            store(nearest, k, select(fx >= 0.5, index + 1, index), LANES)

                    for k0 in range(first, last, 4):
                        prefetch(data, corner[k0] + ahead)
                        prefetch(data, corner[k0 + 2] + ahead + dy + dz)
                        for k in (k0, k0 + 1, k0 + 2, k0 + 3):
                            copy_pair(near, k, data, corner[k])
                            copy_pair(near_next, k, data, corner[k] + dy)
                        if dz:
                            prefetch(data, corner[k0 + 1] + ahead + dy)
                            prefetch(data, corner[k0 + 3] + ahead + dz)
                            for k in (k0, k0 + 1, k0 + 2, k0 + 3):
                                copy_pair(far, k, data, corner[k] + dz)
                                copy_pair(far_next, k, data, corner[k] + dz + dy)
                        if codes is not None:
                            prefetch(pointer(codes), nearest[k0] + ahead)
                            prefetch(pointer(codes), nearest[k0 + 2] + ahead)
                            for k in (k0, k0 + 1, k0 + 2, k0 + 3):
                                found[k] = pointer(table)[pointer(codes)[nearest[k]]]

                    for k in range(0, count, LANES):
                        value, classes = floats(0), ints(0)
                        if first <= k < last:
                            fz, fy = load(share_z, k, LANES), load(share_y, k, LANES)
                            fx = load(share_x, k, LANES)
                            a = _along_x(near, k, fx, curve, limit)
                            value = _between(a, _along_x(near_next, k, fx, curve, limit), fy)
                            if dz:
                                a = _along_x(far, k, fx, curve, limit)
                                b = _along_x(far_next, k, fx, curve, limit)
                                value = _between(value, _between(a, b, fy), fz)
                            value = select(fz >= 0, (value - curve[0]) * curve[1], 0)
                            if codes is not None:
                                classes = select(fz >= 0, load(found, k, LANES), 0)
                        store(target, at + k, value, count - k)
                        if codes is not None:
                            store(pointer(out_label), at + k, classes, count - k)
