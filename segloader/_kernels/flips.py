"""Reversing a volume's axes in place. NumPy needs a second volume, and ten times as long."""

import numba
import numpy as np

from segloader._kernels.compiling import kernel


@kernel
def flip_in_place(volume: np.ndarray, flip_z: bool, flip_y: bool, flip_x: bool) -> None:
    depth, height, width = volume.shape
    spare, theirs = np.empty(width, volume.dtype), np.empty(width, volume.dtype)
    for z in range(depth):
        other_z = depth - 1 - z if flip_z else z
        for y in range(height):
            other_y = height - 1 - y if flip_y else y
            if (z, y) <= (other_z, other_y):
                _copy(volume[z, y], spare, flip_x)
                if flip_x:  # a reversed copy within one array is several times slower
                    _copy(volume[other_z, other_y], theirs, True)
                    _copy(theirs, volume[z, y], False)
                elif (z, y) != (other_z, other_y):
                    _copy(volume[other_z, other_y], volume[z, y], False)
                _copy(spare, volume[other_z, other_y], False)


@numba.njit(inline="always")
def _copy(source: np.ndarray, target: np.ndarray, reverse: bool) -> None:
    size = np.uint64(source.size)  # unsigned indices need no wrap-around, so the loops vectorise
    if reverse:
        for i in range(size):
            target[i] = source[size - np.uint64(1) - i]
    else:
        for i in range(size):
            target[i] = source[i]
