"""Linear interpolation, with the nearest label in the same pass.

Each run of a row takes three passes: vectors find the indices, plain loads fetch neighbouring
pairs of voxels, and vectors blend them. On current x86 CPUs plain loads beat the gather
instructions, and they leave room to prefetch the slices that come next. Labels are fetched only
near the box that holds all but their background.
"""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.samplers.common import (
    TILE,
    bent,
    four_from,
    has_limits,
    is_inside,
    limited,
    positions,
    positions_of,
    row_start,
)
from segloader._kernels.simd import (
    LANES,
    all_lanes,
    any_lane,
    copy_pairs,
    floats,
    fma,
    ints,
    lane_numbers,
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

_RUN = 128  # voxels of a row that are worked on at a time
_THREE_RUNS, _FOUR_RUNS_OF_PAIRS = 3 * _RUN, 8 * _RUN
_AHEAD = 4  # how many slices, or in 2D rows, ahead the source is prefetched


@inlined
def _are_interior(position: Any, extent: Any, solid: bool | None) -> Any:
    """Whether every lane lies between voxel centres."""
    (pz, py, px), (nz, ny, nx) = position, extent
    interior = (py >= 0) & (py < ny - 1) & (px >= 0) & (px < nx - 1)
    if solid is not None:
        interior &= (pz >= 0) & (pz < nz - 1)
    return all_lanes(interior)


@inlined
def _ends(start: Any, step: Any, first: int, last: int) -> Any:
    """The position of a row's voxel `first` in lane 0, and that of `last` in the others."""
    return positions_of(start, step, select(lane_numbers() == 0, ints(first), last))


@inlined
def _inverse(step: float) -> float:
    return 1 / step if abs(step) > 1e-9 else 1e9


@inlined
def _near_box(affine: Any, inverse: Any, box: Any, z: int, y: int, width: int) -> Any:
    """The part of a row that passes within a voxel of the box's voxels, in whole vectors."""
    low, high = 0.0, float(width)
    for axis in range(3):
        start = affine[4 * axis] * z + affine[4 * axis + 1] * y + affine[4 * axis + 3]
        a = (box[2 * axis] - 1 - start) * inverse[axis]
        b = (box[2 * axis + 1] - start) * inverse[axis]
        low, high = max(low, min(a, b)), min(high, max(a, b))
    if not low <= high:
        return 0, 0
    return int(low) & -LANES, (int(high) | (LANES - 1)) + 1


@inlined
def _cell(position: Any) -> Any:
    """The lower of the two voxels round an interior position, and the other's weight."""
    low = ints(position)
    return low, position - floats(low)


@inlined
def _edge_cell(position: Any, size: int) -> Any:
    """The same for any position, even NaN."""
    position = minimum(maximum(position, 0), size - 1)
    low = minimum(ints(position), max(size - 2, 0))
    return low, position - floats(low)


@inlined
def _half(size: int, run: float) -> Any:
    """A half, less float32's error in a position, so that exact halves always round up."""
    return floats(0.5 - min(2.0**-22 * (size + abs(run)), 0.005))


@inlined
def _between(a: Any, b: Any, share: Any) -> Any:
    return fma(b - a, share, a)


@inlined
def _in_plane(pairs: Any, k: int, fy: Any, fx: Any, curve: Any, limit: bool) -> Any:
    (a, b), (c, d) = load_pairs(pairs, k), load_pairs(pairs, k + _RUN)
    if limit:
        a, b, c, d = limited(a, curve), limited(b, curve), limited(c, curve), limited(d, curve)
    return _between(_between(a, b, fx), _between(c, d, fx), fy)


@kernel
def interpolate_linear(
    source: np.ndarray,
    extent: tuple[int, int, int],
    affine: np.ndarray,
    bend: np.ndarray | None,
    bend_weights: np.ndarray | None,
    solid: bool | None,
    curve: tuple[float, float, float, float, float],
    out: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray | None,
    out_label: np.ndarray,
    box: tuple[int, ...],
) -> None:
    """Rows of `source` are at least two long. `solid` is None for a slice from a slice.

    Numba compiles a version for each set of arguments that are None, without their branches.
    """
    nz, ny, nx = extent
    depth, height, width = out.shape
    data, target, matrix = pointer(source), pointer(out), pointer(affine)
    row_stride, slice_stride = source.shape[2], source.shape[1] * source.shape[2]
    dy, dz = row_stride * (ny > 1), slice_stride * (nz > 1)
    step = floats(matrix[2]), floats(matrix[6]), floats(matrix[10])
    limit, labelled = has_limits(curve), codes.size > 0
    onward = 0 if depth > 1 else 1
    ahead = (
        round(matrix[onward] * _AHEAD) * slice_stride
        + round(matrix[4 + onward] * _AHEAD) * row_stride
        + round(matrix[8 + onward] * _AHEAD)
    )
    half_z, half_y = _half(nz, matrix[2] * width), _half(ny, matrix[6] * width)
    half_x = _half(nx, matrix[10] * width)
    inverse = _inverse(matrix[2]), _inverse(matrix[6]), _inverse(matrix[10])
    background = 0
    if table is not None:
        background = table[0] if labelled else 0
    next_out = height * width if depth > 1 else 4 * width
    # Few blocks with fixed offsets, since the fetching loop has no registers to spare.
    indices = scratch(np.int32, _THREE_RUNS)  # lowest corners, nearest voxels, their labels
    shares = scratch(np.float32, _THREE_RUNS)  # along z (negative outside), y and x
    pairs = scratch(source.dtype, _FOUR_RUNS_OF_PAIRS)

    for y0 in range(0, height, TILE):
        for z in range(depth):
            for y in range(y0, min(y0 + TILE, height)):
                start = row_start(matrix, z, y)
                enters, leaves = 0, width + LANES if labelled else 0
                if bend is None and labelled:
                    enters, leaves = _near_box(matrix, inverse, box, z, y, width)
                for x0 in range(0, width, _RUN):
                    count, at = min(_RUN, width - x0), (z * height + y) * width + x0
                    first, last = count, 0  # the vectors that touch the volume
                    clear = False  # a straight run is interior if its ends are
                    if bend is None:
                        ends = _ends(start, step, x0, x0 + ((count - 1) | (LANES - 1)))
                        clear = _are_interior(ends, extent, solid)
                    for k in range(0, count, LANES):
                        position = positions(start, step, x0 + k)
                        if bend is not None:
                            position = bent(position, bend, bend_weights, z, y, x0 + k)
                        pz, py, px = position
                        if clear or _are_interior(position, extent, solid):
                            first, last = min(first, k), k + LANES
                            (iz, fz), (iy, fy), (ix, fx) = _cell(pz), _cell(py), _cell(px)
                            if solid is None:
                                fz = floats(0)
                        else:
                            inside = is_inside(pz, nz) & is_inside(py, ny) & is_inside(px, nx)
                            if any_lane(inside):
                                first, last = min(first, k), k + LANES
                            iz, fz = _edge_cell(pz, nz)
                            (iy, fy), (ix, fx) = _edge_cell(py, ny), _edge_cell(px, nx)
                            fz = select(inside, fz, -1)
                        index = iy * row_stride + ix
                        if solid is not None:
                            index += iz * slice_stride
                        store(indices, k, index, LANES)
                        store(shares, k, fz, LANES)
                        store(shares, k + _RUN, fy, LANES)
                        store(shares, k + 2 * _RUN, fx, LANES)
                        if enters <= x0 + k < leaves:
                            if solid is not None:
                                index = select(fz >= half_z, index + dz, index)
                            index = select(fy >= half_y, index + dy, index)
                            store(indices, k + _RUN, select(fx >= half_x, index + 1, index), LANES)

                    for k in range(first, last, 4):
                        four = four_from(indices, k)
                        prefetch(data, four[0] + ahead)
                        copy_pairs(pairs, k, data, four, 0)
                        copy_pairs(pairs, k + _RUN, data, four, dy)
                        if solid is not None:
                            prefetch(data, four[2] + (ahead + dy + dz))
                            copy_pairs(pairs, k + 2 * _RUN, data, four, dz)
                            copy_pairs(pairs, k + 3 * _RUN, data, four, dy + dz)
                    for k in range(max(first, enters - x0), min(last, leaves - x0), 8):
                        prefetch(pointer(codes), indices[_RUN + k] + ahead)
                        prefetch(pointer(codes), indices[_RUN + k + 4] + ahead)
                        for j in range(8):
                            found = pointer(codes)[indices[_RUN + k + j]]
                            if table is None:
                                indices[2 * _RUN + k + j] = found
                            else:
                                indices[2 * _RUN + k + j] = pointer(table)[found]

                    for k in range(0, count, LANES):
                        value, classes = floats(0), ints(0)
                        if first <= k < last:
                            fz, fy = load(shares, k, LANES), load(shares, k + _RUN, LANES)
                            fx = load(shares, k + 2 * _RUN, LANES)
                            value = _in_plane(pairs, k, fy, fx, curve, limit)
                            if solid is not None:
                                far = _in_plane(pairs, k + 2 * _RUN, fy, fx, curve, limit)
                                value = _between(value, far, fz)
                            value = select(fz >= 0, (value - curve[0]) * curve[1], 0)
                            classes = ints(background)
                            if enters <= x0 + k < leaves:
                                classes = load(indices, k + 2 * _RUN, LANES)
                            classes = select(fz >= 0, classes, 0)
                        prefetch(target, at + k + next_out)
                        store(target, at + k, value, count - k)
                        if labelled:
                            store(pointer(out_label), at + k, classes, count - k)
