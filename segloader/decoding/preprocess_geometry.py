"""Telling whether a user's function resampled an image, or only gave it a new header."""

import itertools
from typing import Any

import numpy as np

from segloader.images.grid import Grid

ROUNDING = 0.05  # voxels by which two grids may differ in silence
_SAMPLES = 50_000


def stayed_in_place(before: np.ndarray, old: Grid, after: np.ndarray, new: Grid) -> bool | None:
    """For two (z, y, x) arrays of one shape: whether each voxel kept its index; None if unclear."""
    if np.array_equal(before, after):
        return True
    by_index, by_position = _misfits(before, after, np.linalg.solve(old.affine, new.affine))
    if by_index < by_position / 2:
        return True
    return False if by_position < by_index / 2 else None


def corners_of(grid: Grid, within: Grid) -> np.ndarray:
    """The outer corners of a grid, (8, 3), in voxels from the first corner of `within`."""
    corners = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in grid.shape), [1])))
    return np.linalg.solve(within.affine, grid.affine @ corners.T)[:3].T + 0.5


def overlap(grid: Grid, other: Grid) -> bool:
    """Whether no face of either grid has the whole of the other beyond it."""
    for one, within in itertools.permutations((grid, other)):
        corners = corners_of(one, within)
        if (corners.max(axis=0) <= 0).any() or (corners.min(axis=0) >= within.shape).any():
            return False
    return True


def same_box(grid: Grid, other: Grid) -> bool:
    corners = corners_of(grid, other)
    return bool(np.minimum(abs(corners), abs(corners - other.shape)).max() <= ROUNDING)


def _misfits(before: np.ndarray, after: np.ndarray, matrix: np.ndarray) -> tuple[float, float]:
    """How badly `before` explains `after`: at the same index, and at the same place in space."""
    index, values, inside, found = _samples(before, after, matrix)
    by_position = min(_residual(seen, values[inside]) for seen in found)
    padding = _residual(np.zeros(np.count_nonzero(~inside)), values[~inside])
    return _residual(before[index], values), by_position + padding


def _samples(before: np.ndarray, after: np.ndarray, matrix: np.ndarray) -> tuple[Any, ...]:
    """Indices into `after`, its values there, which lie inside `before`, and what that shows at
    those, by nearest voxel and linearly."""
    from scipy import ndimage

    chosen = np.random.default_rng(0).integers(after.size, size=_SAMPLES)
    index = np.unravel_index(chosen, after.shape)
    places = matrix[:3, :3] @ np.array(index) + matrix[:3, 3:]
    inside = ((places >= -0.5) & (places < np.array(before.shape)[:, None] - 0.5)).all(axis=0)
    found = [
        ndimage.map_coordinates(before, places[:, inside], np.float64, order, "nearest")
        for order in (0, 1)
    ]
    return index, after[index].astype(np.float64), inside, found


def _residual(x: np.ndarray, y: np.ndarray) -> float:
    """The sum of squares of y that a straight line in x leaves."""
    if not len(y):
        return 0.0
    x, y = x - x.mean(dtype=np.float64), y - y.mean()
    left = y - x * (x @ y / (x @ x or 1))
    return float(left @ left)
