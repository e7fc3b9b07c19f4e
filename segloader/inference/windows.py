"""Where the windows of a volume lie, and how much each counts where they overlap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segloader.spec.lattice import centred_corner

_SIGMA = 1 / 8  # of the window's size


@dataclass(frozen=True)
class Windows:
    """Windows of one shape that cover a lattice, numbered with x fastest.

    Attributes:
        size: The lattice's size, (z, y, x).
        shape: A window's size, (z, y, x); z is 1 for 2D windows.
        starts: For each axis, the windows' first voxels; negative where a window is padded.
    """

    size: tuple[int, ...]
    shape: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]

    @classmethod
    def covering(cls, size: Sequence[int], shape: Sequence[int], overlap: float) -> "Windows":
        """Spread the fewest windows evenly so that neighbours share at least `overlap`."""
        starts = tuple(_starts(n, w, overlap) for n, w in zip(size, shape, strict=True))
        return cls(tuple(size), tuple(shape), starts)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of windows along each axis."""
        return tuple(len(starts) for starts in self.starts)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def corner(self, number: int) -> tuple[int, ...]:
        """A window's first voxel."""
        places = np.unravel_index(number, self.counts)
        return tuple(starts[place] for starts, place in zip(self.starts, places, strict=True))

    def weights(self, axis: int) -> np.ndarray:
        """The Gaussian weights along one axis, (windows, width), summing to 1 at every voxel.

        A window's weight is the product over the axes. As the windows form a full grid, those
        products sum to 1 too, and no volume of summed weights is needed.
        """
        width, starts = self.shape[axis], np.array(self.starts[axis])
        offsets = np.arange(width)
        bell = np.exp(-0.5 * ((offsets - (width - 1) / 2) / (_SIGMA * width)) ** 2)
        voxels = starts[:, None] - starts[0] + offsets
        total = np.bincount(voxels.ravel(), np.tile(bell, len(starts)))
        return (bell / total[voxels]).astype(np.float32)


def _starts(size: int, width: int, overlap: float) -> tuple[int, ...]:
    if size <= width:
        return (centred_corner(size, width),)
    stride = max(1, math.floor(width * (1 - overlap) + 1e-9))
    steps = math.ceil((size - width) / stride)
    return tuple(step * (size - width) // steps for step in range(steps + 1))
