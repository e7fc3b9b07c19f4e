"""Patches that need no interpolation."""

from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel
from segloader._kernels.samplers.common import has_limits, limited
from segloader._kernels.simd import LANES, floats, load, pointer, prefetch, reverse, scratch, store


@kernel
def copy_patch(
    source: np.ndarray,
    affine: np.ndarray,
    curve: tuple[float, float, float, float, float],
    out: np.ndarray,
    codes: np.ndarray,
    table: np.ndarray | None,
    out_label: np.ndarray,
) -> None:
    """For a map that takes whole voxels to whole voxels: a crop, with flips and quarter turns."""
    depth, height, width = out.shape
    data, target, matrix = pointer(source), pointer(out), pointer(affine)
    extent = source.shape
    strides = (extent[1] * extent[2], extent[2], 1)
    step = round(matrix[2]) * strides[0] + round(matrix[6]) * strides[1] + round(matrix[10])
    onward = round(matrix[1]) * strides[0] + round(matrix[5]) * strides[1] + round(matrix[9])
    limit, run = has_limits(curve), scratch(source.dtype, LANES)
    labelled, label_run = codes.size > 0, scratch(codes.dtype, LANES)
    for z in range(depth):
        for y in range(height):
            begin, first, last = 0, 0, width  # the row is inside the volume from first to last
            for axis in range(3):
                row = 4 * axis
                index = round(matrix[row]) * z + round(matrix[row + 1]) * y + round(matrix[row + 3])
                along, size = round(matrix[row + 2]), extent[axis]
                begin += index * strides[axis]
                if along > 0:
                    first, last = max(first, -index), min(last, size - index)
                elif along < 0:
                    first, last = max(first, index - size + 1), min(last, index + 1)
                elif not 0 <= index < size:
                    last = 0
            first = min(first, width)
            last = max(last, first)
            at = (z * height + y) * width
            for x in range(first):
                target[at + x] = 0
            for x in range(last, width):
                target[at + x] = 0
            for x in range(first, last, LANES):
                prefetch(data, begin + x * step + 4 * onward)
                prefetch(target, at + x + 4 * width)
                value = floats(_strided(data, begin + x * step, step, last - x, run))
                if limit:
                    value = limited(value, curve)
                store(target, at + x, (value - curve[0]) * curve[1], last - x)
            if labelled:
                labels, into = pointer(codes), pointer(out_label)
                for x in range(first):
                    into[at + x] = 0
                for x in range(last, width):
                    into[at + x] = 0
                for x in range(first, last, 64):
                    prefetch(labels, begin + x * step + 4 * onward)
                if table is None:
                    for x in range(first, last, LANES):
                        found = _strided(labels, begin + x * step, step, last - x, label_run)
                        store(into, at + x, found, last - x)
                else:
                    for x in range(first, last):
                        into[at + x] = pointer(table)[labels[begin + x * step]]


@inlined
def _strided(data: Any, index: int, step: int, count: int, run: Any) -> Any:
    if step == 1:
        return load(data, index, count)
    if step == -1 and count >= LANES:
        return reverse(load(data, index - LANES + 1, LANES))
    for k in range(min(count, LANES)):
        run[k] = data[index + k * step]
    return load(run, 0, count)
