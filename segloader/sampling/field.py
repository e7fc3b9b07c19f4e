"""A smooth field over a patch: a cubic B-spline on a coarse grid of control points."""

import math
from dataclasses import dataclass

import numpy as np

from segloader._kernels.taps import Taps


@dataclass(frozen=True, eq=False)
class Field:
    control: np.ndarray
    """(components, *points). Point j of an axis lies on patch voxel (j - 1) * interval."""
    interval: tuple[float, ...]
    """Patch voxels between control points, for each axis."""

    @classmethod
    def random(
        cls,
        rng: np.random.Generator,
        components: int,
        shape: tuple[int, ...],
        interval: tuple[float, ...],
        bound: float,
    ) -> "Field":
        """Control values are uniform within ±`bound`, so the field stays within it too."""
        points = [math.floor((n - 1) / step) + 4 for n, step in zip(shape, interval, strict=True)]
        return cls(rng.uniform(-bound, bound, (components, *points)), interval)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Field)
            and self.interval == other.interval
            and np.array_equal(self.control, other.control)
        )

    def __repr__(self) -> str:
        return f"Field({'×'.join(map(str, self.control.shape[1:]))} control points)"

    def taps(self, axis: int, voxels: np.ndarray) -> Taps:
        position = voxels / self.interval[axis]
        first = np.floor(position)
        t = position - first
        s = 1 - t
        weights = [s**3, 4 - 3 * t * t * (1 + s), 4 - 3 * s * s * (1 + t), t**3]
        return first.astype(np.int64) + np.arange(4)[:, None], np.array(weights) / 6

    def basis(self, axis: int, voxels: np.ndarray) -> np.ndarray:
        """The weight of each control point at each of an axis's voxels: (voxels, points)."""
        index, weights = self.taps(axis, voxels)
        matrix = np.zeros((len(voxels), self.control.shape[axis + 1]))
        matrix[np.arange(len(voxels)), index] = weights
        return matrix

    def on(self, *voxels: np.ndarray) -> np.ndarray:
        """The field on the grid that these voxels of each axis span: (components, *grid)."""
        values = self.control
        for axis, along in enumerate(voxels):
            values = np.tensordot(values, self.basis(axis, along), (1, 1))
        return values
