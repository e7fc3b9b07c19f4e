"""Where a file's voxels lie after `preprocess`, which may have rewritten its header."""

import itertools
from dataclasses import replace

import numpy as np
from scipy import ndimage

from segloader.errors import DataError
from segloader.io.geometry import ROUNDING
from segloader.io.grid import Grid
from segloader.io.report import headline, listing
from segloader.io.store import Store
from segloader.io.volume import Recipe, decode

_SAMPLES = 50_000
_WAY_OUT = (
    "so a prediction cannot be put back on it. Correct the header in the file itself, or use a "
    "function that keeps the anatomy where it is in physical space."
)


def anchors(store: Store) -> list[Grid]:
    """For each case, the grid of its file's voxels in the space of its cached arrays.

    Raises:
        DataError: One for all the cases that preprocess moved in a way that cannot be undone.
    """
    if not store.settings["preprocess"]:
        return [summary.file_grid for summary in store.summaries]
    grids, problems = [], []
    for number, case in enumerate(store.cases):
        try:
            grids.append(_anchor(store, number))
        except DataError as error:
            problems.append((case.id, str(error)))
    if problems:
        title = headline(len(problems), len(store.cases), None, "cannot be used")
        raise DataError(f"{title}\n{listing(problems, None)}")
    return grids


def _anchor(store: Store, number: int) -> Grid:
    case, summary, settings = store.cases[number], store.summaries[number], store.settings
    grid, file_grid = summary.grid, summary.file_grid
    if sorted(grid.shape) == sorted(file_grid.shape) and not _same_box(grid, file_grid):
        # A new header, or resampled to the same size? Only the voxels can tell, and only in the
        # file's axis order, which the cache does not keep.
        recipe = Recipe(None, settings["preprocess"], settings["resample"], settings["max_voxels"])
        after = decode(case, recipe)
        if after.grid.shape == file_grid.shape:
            before = decode(case, replace(recipe, preprocess=None))
            matrix = np.linalg.solve(file_grid.affine, after.grid.affine)
            by_index, by_position = _misfits(before.image[0], after.image[0], matrix)
            if by_index < by_position / 2:
                return after.grid
            if not by_position < by_index / 2:
                raise DataError(
                    f"{case.images[0]} has another spacing, origin or direction after preprocess, "
                    f"and its voxels do not show whether they were resampled, {_WAY_OUT}"
                )
    if not (_reaches(grid, file_grid) and _reaches(file_grid, grid)):
        raise DataError(
            f"{case.images[0]} does not overlap what preprocess makes of it, {_WAY_OUT}"
        )
    return file_grid


def _corners(grid: Grid, within: Grid) -> np.ndarray:
    """The outer corners of a grid, (8, 3), in voxels from the first corner of `within`."""
    corners = np.array(list(itertools.product(*((-0.5, n - 0.5) for n in grid.shape), [1])))
    return np.linalg.solve(within.affine, grid.affine @ corners.T)[:3].T + 0.5


def _same_box(grid: Grid, other: Grid) -> bool:
    corners = _corners(grid, other)
    return bool(np.minimum(abs(corners), abs(corners - other.shape)).max() <= ROUNDING)


def _reaches(grid: Grid, other: Grid) -> bool:
    """Whether no face of `other` has the whole of `grid` beyond it."""
    corners = _corners(grid, other)
    return bool((corners.max(axis=0) > 0).all() and (corners.min(axis=0) < other.shape).all())


def _misfits(before: np.ndarray, after: np.ndarray, matrix: np.ndarray) -> tuple[float, float]:
    """How badly `before` explains `after`: at the same index, and at the same place in space."""
    chosen = np.random.default_rng(0).integers(after.size, size=_SAMPLES)
    index = np.unravel_index(chosen, after.shape)
    values = after[index].astype(np.float64)
    places = matrix[:3, :3] @ np.array(index) + matrix[:3, 3:]
    inside = ((places >= -0.5) & (places < np.array(before.shape)[:, None] - 0.5)).all(axis=0)
    by_position = min(
        _residual(
            ndimage.map_coordinates(before, places[:, inside], np.float64, order, "nearest"),
            values[inside],
        )
        for order in (0, 1)
    )
    padding = _residual(np.zeros(np.count_nonzero(~inside)), values[~inside])
    return _residual(before[index], values), by_position + padding


def _residual(x: np.ndarray, y: np.ndarray) -> float:
    """The sum of squares of y that a straight line in x leaves."""
    if not len(y):
        return 0.0
    x, y = x - x.mean(dtype=np.float64), y - y.mean()
    left = y - x * (x @ y / (x @ x or 1))
    return float(left @ left)
