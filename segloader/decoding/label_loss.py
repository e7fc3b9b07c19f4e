"""What a label loses when it is resampled onto another grid."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from segloader.decoding.preprocess_geometry import corners_of
from segloader.images.grid import Grid
from segloader.images.resampling import onto_grid
from segloader.images.scan import Scan

_INTERWOVEN = 64  # times the volume that the boxes round all values may add up to


def loss_of(label: Scan, resampled: Scan) -> str | None:
    """The labelled voxels that were cut off, and the parts that fell between the new voxels."""
    marked = label.voxels[0] != 0
    if not (total := np.count_nonzero(marked)):
        return None
    box = box_round(marked)
    values, marked = label.voxels[0][box], marked[box]
    grid = part_of(label.grid, [side.start for side in box], values.shape)
    corners, shape, losses = corners_of(grid, resampled.grid), resampled.grid.shape, []
    if corners.min() < 0 or (corners > shape).any():
        inside = onto_grid(resampled.holding(np.ones((1, *shape), np.uint8)), grid, label=True)
        marked &= inside is not None and inside[0].view(bool)
        if cut := total - np.count_nonzero(marked):
            losses.append(f"{cut:,} of its {total:,} labelled voxels ({_percent(cut / total)})")
            losses[-1] += " lie outside"
    steps = np.linalg.solve(grid.affine, resampled.grid.affine)[:3, :3]
    if marked.any() and np.abs(steps).sum(axis=1).max() > 1 + 1e-3:  # some voxels are passed over
        back = onto_grid(resampled, grid, label=True)
        kept = marked & (back is not None and back[0] == values)
        sizes = _lost_parts(np.where(marked, values, 0), kept)
        if sizes:
            losses.append(
                f"{len(sizes):,} small part{'s' * (len(sizes) > 1)} with {sum(sizes):,} of its "
                f"{total:,} labelled voxels ({_percent(sum(sizes) / total)}) "
                f"vanish{'es' * (len(sizes) == 1)} on the coarser grid"
            )
    return ", and ".join(losses) or None


def box_round(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds a (z, y, x) mask, which must not be empty."""
    rows = np.asarray(mask.any(axis=2))
    filled = map(np.flatnonzero, (rows.any(axis=1), rows.any(axis=0), mask.any(axis=(0, 1))))
    return tuple(slice(each[0], each[-1] + 1) for each in filled)


def part_of(grid: Grid, start: ArrayLike, shape: ArrayLike) -> Grid:
    """The grid cut or extended to begin at the index `start`."""
    return Grid(shape, grid.spacing, (grid.affine @ np.append(start, 1))[:3], grid.direction)


def _lost_parts(values: np.ndarray, kept: np.ndarray) -> list[int]:
    """The sizes of each value's connected parts that have no voxel in `kept`."""
    if values.dtype not in (np.uint8, np.uint16):
        numbers = np.searchsorted(np.unique(values[values != 0]), values) + 1
        values = np.where(values != 0, numbers, 0)
    sizes: list[int] = []
    boxes = ndimage.find_objects(values)
    if sum(values[box].size for box in boxes if box) > _INTERWOVEN * values.size:
        return []  # these are intensities, and will be refused as such
    for value, box in enumerate(boxes, start=1):
        if box is not None:
            parts, _ = ndimage.label(values[box] == value, np.ones((3, 3, 3)))
            counts = np.bincount(parts[parts > 0])
            counts[parts[kept[box]]] = 0
            sizes += counts[counts > 0].tolist()
    return sizes


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
