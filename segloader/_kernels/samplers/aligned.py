"""What the samplers share for a patch whose axes lie along the scan's.

Patch voxel i of an axis lies at `start + step * i`. A job's numbers are that start and step for z,
y and x, and then the curve.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from segloader._kernels.compiling import inlined
from segloader._kernels.simd import LANES, scratch, shifted, store, transpose, whole

NUDGE = 2e-9  # voxels: rounding must not turn a half, which goes up, into a little less
CURVE = 6  # where it begins among the numbers
SQUARE = LANES * LANES


class Aligned(NamedTuple):
    """The scan's sizes and strides go by the patch's axes. Strides count voxels."""

    reader: int  # the routine for the type of `source`
    source: int
    itemsize: int
    nz: int
    ny: int
    nx: int
    slice_stride: int
    row_stride: int
    voxel_stride: int
    out: int
    depth: int
    height: int
    width: int
    room: int


@inlined
def inside(numbers: Any, axis: int, count: int, size: int) -> Any:
    """The start and stop of the patch's voxels that lie in the scan."""
    first, stop = count, 0
    for i in range(count):
        if -0.5 <= numbers[2 * axis] + numbers[2 * axis + 1] * i + NUDGE < size - 0.5:
            first, stop = min(first, i), i + 1
    return min(first, stop), stop


@inlined
def cell(numbers: Any, axis: int, i: int) -> Any:
    """The voxel at or below a position in the scan, and how far beyond it that lies."""
    position = numbers[2 * axis] + numbers[2 * axis + 1] * i
    low = math.floor(position + NUDGE)
    return low, position - low if position - low > NUDGE else 0.0


@inlined
def put_turned(columns: Any, target: Any, stride: int, rows: int, count: int) -> None:
    """Write a square of columns as `rows` rows of `count`, either of which may be short."""
    spare = scratch(np.float32, SQUARE)
    fits = rows >= LANES and count >= LANES
    transpose(columns, LANES, target if fits else spare, stride if fits else LANES)
    if not fits:
        for row in range(min(rows, LANES)):
            store(shifted(target, row * stride), 0, whole(spare, row * LANES), count)
