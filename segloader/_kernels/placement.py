"""Finding the voxels that a patch or a coarser lattice shows."""

import math
from functools import partial
from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel


@partial(kernel, nogil=False)
def closest_voxel(affine: np.ndarray, shape: Any, target: Any, bend: Any) -> Any:
    """The patch voxel that comes closest to showing `target`, and what it misses it by."""
    m = affine.copy()
    if m[0, 0] == m[0, 1] == m[0, 2] == 0:  # a 2D patch
        m[0, 0] = 1
    for row in range(3):
        m[row, 3] = target[row] - bend[row] - m[row, 3]
    voxel, whole = np.zeros(3), _determinant(m, 0, 1, 2)
    parts = _determinant(m, 3, 1, 2), _determinant(m, 0, 3, 2), _determinant(m, 0, 1, 3)
    for axis in range(3):  # Cramer's rule
        if whole != 0:
            voxel[axis] = min(max(np.rint(parts[axis] / whole), 0.0), shape[axis] - 1)
    for row in range(3):
        m[row, 3] -= m[row, 0] * voxel[0] + m[row, 1] * voxel[1] + m[row, 2] * voxel[2]
    return (voxel[0], voxel[1], voxel[2]), (m[0, 3], m[1, 3], m[2, 3])


@inlined
def _determinant(m: np.ndarray, a: int, b: int, c: int) -> Any:
    """Of the columns a, b and c."""
    return (
        m[0, a] * (m[1, b] * m[2, c] - m[1, c] * m[2, b])
        - m[0, b] * (m[1, a] * m[2, c] - m[1, c] * m[2, a])
        + m[0, c] * (m[1, a] * m[2, b] - m[1, b] * m[2, a])
    )


@inlined
def _shown(voxel: int, start: float, step: float, size: int) -> int:
    over = math.floor((voxel + 0.5 - start) / step)
    return min(max(math.floor((over + 0.5) * step + start + 1e-9), 0), size - 1)


@partial(kernel, nogil=False)
def shown_alike(label: np.ndarray, places: np.ndarray, start: Any, step: Any) -> np.ndarray:
    """For places of one value, those that the lattice voxels over them show, if of that value too.

    Places are flat indices. The result takes the memory of `places`.
    """
    depth, height, width = label.shape
    flat, count = label.reshape(label.size), 0
    value = flat[places[0]]
    for n in range(places.size):
        rest, x = divmod(places[n], width)
        z, y = divmod(rest, height)
        z, y = _shown(z, start[0], step[0], depth), _shown(y, start[1], step[1], height)
        places[n] = (z * height + y) * width + _shown(x, start[2], step[2], width)
    for place in places:  # a loop of its own, in which many reads can wait for memory at once
        places[count] = place
        count += flat[place] == value
    return places[:count]
