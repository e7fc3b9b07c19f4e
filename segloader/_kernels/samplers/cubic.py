"""Cubic B-spline interpolation."""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.samplers.common import (
    TILE,
    bent,
    four_from,
    is_inside,
    positions,
    row_start,
)
from segloader._kernels.simd import (
    LANES,
    any_lane,
    copy_pairs,
    floats,
    floor,
    fma,
    ints,
    load_pairs,
    maximum,
    minimum,
    pointer,
    scratch,
    select,
    store,
)

_PAIRS = 16 * LANES  # four rows of two pairs for each lane


@inlined
def _spline_weights(position: Any, size: int) -> Any:
    """The first of four taps, in an array with a border of two, and their weights."""
    position = minimum(maximum(position, -0.5), size - 0.5)
    low = floor(position)
    t = position - low
    s = 1 - t
    inner = fma(t * t, (1 + s) * -0.5, 2 / 3), fma(s * s, (1 + t) * -0.5, 2 / 3)
    return ints(low) + 1, (s * s * s * (1 / 6), inner[0], inner[1], t * t * t * (1 / 6))


@kernel
def interpolate_cubic(
    coefficients: np.ndarray,
    extent: tuple[int, int, int],
    affine: np.ndarray,
    bend: np.ndarray | None,
    bend_weights: np.ndarray | None,
    out: np.ndarray,
) -> None:
    """The image alone, from B-spline coefficients with a mirrored border of two voxels.

    A single slice has no border along z.
    """
    nz, ny, nx = extent
    depth, height, width = out.shape
    data, target, matrix = pointer(coefficients), pointer(out), pointer(affine)
    dy, dz = coefficients.shape[2], coefficients.shape[1] * coefficients.shape[2] * (nz > 1)
    step = floats(matrix[2]), floats(matrix[6]), floats(matrix[10])
    corner, pairs = scratch(np.int32, LANES), scratch(np.float32, _PAIRS)
    for y0 in range(0, height, TILE):
        for z in range(depth):
            for y in range(y0, min(y0 + TILE, height)):
                start = row_start(matrix, z, y)
                for x in range(0, width, LANES):
                    position = positions(start, step, x)
                    if bend is not None:
                        position = bent(position, bend, bend_weights, z, y, x)
                    pz, py, px = position
                    inside = is_inside(pz, nz) & is_inside(py, ny) & is_inside(px, nx)
                    value = floats(0)
                    if any_lane(inside):
                        iz, wz = _spline_weights(pz, nz)
                        iy, wy = _spline_weights(py, ny)
                        ix, wx = _spline_weights(px, nx)
                        store(corner, 0, iz * dz + iy * dy + ix, LANES)
                        for a in range(4 if dz else 1):
                            for b in range(4):
                                row = a * dz + b * dy
                                for k in range(0, LANES, 4):
                                    four = four_from(corner, k)
                                    copy_pairs(pairs, 2 * b * LANES + k, data, four, row)
                                    copy_pairs(pairs, (2 * b + 1) * LANES + k, data, four, row + 2)
                            plane = floats(0)
                            for b in range(4):
                                p, q = load_pairs(pairs, 2 * b * LANES)
                                r, s = load_pairs(pairs, (2 * b + 1) * LANES)
                                line = fma(p, wx[0], fma(q, wx[1], fma(r, wx[2], s * wx[3])))
                                plane = fma(line, wy[b], plane)
                            value = fma(plane, wz[a], value) if dz else plane
                    store(target, (z * height + y) * width + x, select(inside, value, 0), width - x)
