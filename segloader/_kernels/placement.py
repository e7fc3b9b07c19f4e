"""Finding the voxels that a coarser lattice shows."""

import math
from functools import partial
from typing import Any

import numpy as np

from segloader._kernels.compiling import inlined, kernel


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
