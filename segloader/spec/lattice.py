"""A scan's grid at the spec's spacing: where patches lie before augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segloader.images.grid import Grid


@dataclass(frozen=True)
class Lattice:
    """Covers the same extent as the scan, to the voxels' outer edges. Always (z, y, x).

    Lattice voxel `j` is centred on the scan's index `(j + 0.5) * step - 0.5`. For 2D patches
    z is never resampled.
    """

    shape: tuple[int, ...]
    step: tuple[float, ...]
    """Scan voxels per lattice voxel."""
    voxel_size: tuple[float, ...]
    """The scan's, in millimetres."""

    @classmethod
    def of(cls, grid: Grid, spacing: Sequence[float] | None) -> "Lattice":
        sizes = tuple(map(float, grid.spacing))
        wanted = sizes if spacing is None else (*sizes[: 3 - len(spacing)], *spacing)
        shape = tuple(
            max(1, math.floor(n * size / target + 0.5))
            for n, size, target in zip(grid.shape, sizes, wanted, strict=True)
        )
        return cls(shape, tuple(n / m for n, m in zip(grid.shape, shape, strict=True)), sizes)

    def shown(self, voxels: np.ndarray) -> np.ndarray:
        """For scan voxels (n, 3), those whose labels the lattice voxels over them take."""
        over = np.floor((voxels + 0.5) / self.step)
        return np.floor((over + 0.5) * self.step + 1e-9).astype(np.int64)


def centred_corner(size: int, window: int) -> int:
    """Where a window starts so that a smaller volume lies in its middle."""
    return -((window - size) // 2)
