"""Where a file's voxels lie after `preprocess`, which may have rewritten its header."""

from dataclasses import replace

from segloader._core.messages import headline, listing, warn
from segloader.cache.store import Store
from segloader.decoding.decode import decode
from segloader.decoding.preprocess_geometry import (
    corners_of,
    needs_proof,
    same_box,
    shows_the_same_places,
    stayed_in_place,
)
from segloader.errors import DataError
from segloader.images.grid import Grid

_WAY_OUT = (
    "so a prediction cannot be put back on it. Correct the header in the file itself, or use a "
    "function that keeps the anatomy where it is in physical space."
)
_MOVED = (
    "does not show the same anatomy at the same place after preprocess, so its prediction may be "
    "misplaced. If a function changes its header, correct that in the file itself."
)


def anchors(store: Store) -> list[Grid]:
    """For each case, the grid of its file's voxels in the space of its cached arrays.

    Raises:
        DataError: One for all the cases that preprocess moved in a way that cannot be undone.
    """
    if not store.recipe.preprocess:
        return [summary.file_grid for summary in store.summaries]
    grids, problems, doubts = [], [], []
    for number, case in enumerate(store.cases):
        try:
            grids.append(_anchor(store, number))
        except DataError as error:
            problems.append((case.id, str(error)))
            continue
        if not _shows_the_file(store, number, grids[-1]):
            doubts.append((case.id, f"{case.images[0]} {_MOVED}"))
    if problems:
        title = headline(len(problems), len(store.cases), None, "cannot be used")
        raise DataError(f"{title}\n{listing(problems, None)}")
    if doubts:
        title = headline(len(doubts), len(store.cases), None, "may need a look")
        warn(f"{title}\n{listing(doubts, None, most=40)}")
    return grids


def _shows_the_file(store: Store, number: int, anchor: Grid) -> bool:
    grid = store.summaries[number].grid
    if not needs_proof(anchor, grid):
        return True
    before = store.as_in_file(number).image[0]
    return shows_the_same_places(before, anchor, store.open(number).image[0], grid)


def _anchor(store: Store, number: int) -> Grid:
    case, summary = store.cases[number], store.summaries[number]
    grid, file_grid = summary.grid, summary.file_grid
    if sorted(grid.shape) == sorted(file_grid.shape) and not same_box(grid, file_grid):
        # A new header, or resampled to the same size? Only the voxels can tell, and only in the
        # file's axis order, which the cache does not keep.
        after = decode(case, replace(store.recipe, orientation=None))
        if after.grid.shape == file_grid.shape:
            before = store.as_in_file(number)
            stayed = stayed_in_place(before.image[0], file_grid, after.image[0], after.grid)
            if stayed:
                return after.grid
            if stayed is None:
                raise DataError(
                    f"{case.images[0]} has another spacing, origin or direction after preprocess, "
                    f"and its voxels do not show whether they were resampled, {_WAY_OUT}"
                )
    if not (_reaches(grid, file_grid) and _reaches(file_grid, grid)):
        raise DataError(
            f"{case.images[0]} does not overlap what preprocess makes of it, {_WAY_OUT}"
        )
    return file_grid


def _reaches(grid: Grid, other: Grid) -> bool:
    """Whether no face of `other` has the whole of `grid` beyond it."""
    corners = corners_of(grid, other)
    return bool((corners.max(axis=0) > 0).all() and (corners.min(axis=0) < other.shape).all())
