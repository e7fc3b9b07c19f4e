"""Pieces that the samplers share."""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.simd import (
    floats,
    fma,
    lane_numbers,
    load,
    maximum,
    minimum,
    pointer,
    select,
)

TILE = 32  # rows that go through all slices before the next ones start, to stay in the cache


@inlined
def row_start(affine: Any, z: int, y: int) -> Any:
    return (
        floats(affine[0] * z + affine[1] * y + affine[3]),
        floats(affine[4] * z + affine[5] * y + affine[7]),
        floats(affine[8] * z + affine[9] * y + affine[11]),
    )


@inlined
def positions(start: Any, step: Any, x: int) -> Any:
    return positions_of(start, step, lane_numbers() + x)


@inlined
def positions_of(start: Any, step: Any, voxels: Any) -> Any:
    along = floats(voxels)
    return (
        fma(along, step[0], start[0]),
        fma(along, step[1], start[1]),
        fma(along, step[2], start[2]),
    )


@inlined
def bent(position: Any, bend: Any, weights: Any, z: int, y: int, x: int) -> Any:
    pz, py, px = position
    points, width, data = bend.shape[1], bend.shape[3], pointer(bend)
    for j in range(points):
        weight = weights[y, j]
        if weight != 0:
            at = (z * points + j) * 3 * width + x
            pz = fma(load(data, at, width - x), weight, pz)
            py = fma(load(data, at + width, width - x), weight, py)
            px = fma(load(data, at + 2 * width, width - x), weight, px)
    return pz, py, px


@inlined
def is_inside(position: Any, size: int) -> Any:
    return (position >= -0.5) & (position < size - 0.5)


@inlined
def limited(value: Any, curve: Any) -> Any:
    return select(value == 0, curve[4], minimum(maximum(value, curve[2]), curve[3]))


@inlined
def has_limits(curve: Any) -> bool:
    return curve[2] > -np.inf or curve[3] < np.inf or curve[4] != 0


@inlined
def four_from(indices: Any, k: int) -> Any:
    return (
        np.int64(indices[k]),
        np.int64(indices[k + 1]),
        np.int64(indices[k + 2]),
        np.int64(indices[k + 3]),
    )
