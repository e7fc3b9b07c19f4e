"""Putting one file's voxels on another's grid."""

import itertools
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from segloader.cases.case import Case, patient_key, spacing_of
from segloader.errors import DataError
from segloader.images.geometry import NEARLY, ROUNDING, flattened, nearest_turn, sizes, turned
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

OFF_GRID = "is not on the grid of"
_MOST_CLASSES = 256  # that are searched for lost parts; more are likely to be intensities


def with_listed_spacing(scan: Scan, source: Source, case: Case) -> Scan:
    """The scan at the case's `spacing` column, if its file states no voxel size."""
    if scan.has_spacing:
        with suppress(DataError):  # the column may only describe the files, in any order
            own = np.array(scan.grid.spacing)
            if any(not np.isclose(own, step, rtol=0.02).any() for step in spacing_of(case) or ()):
                source.warn(f"states a spacing of {sizes(own)} mm, which stands over its list's.")
        return scan
    if (listed := spacing_of(case)) is None:
        return scan
    if len(listed) == 2 and scan.grid.shape[0] > 1:
        raise source.error("is a volume, but its list gives two spacings. Give three: z, y and x.")
    listed *= scan.ndim if len(listed) == 1 else 1
    grid = Grid(scan.grid.shape, (1, *listed)[-3:], scan.grid.origin, scan.grid.direction)
    return replace(scan, grid=grid, has_spacing=True, dots_per_inch=None)


def fitted(
    scan: Scan, source: Source, onto: Scan, name: object, *, resample: bool, quiet: bool = False
) -> Scan:
    """The scan on the grid of `onto`, the file called `name`; or a DataError.

    A resampled image is NaN where its file does not reach. What a resampled label loses gives a
    warning, unless `quiet`.
    """
    ours, theirs = scan.series, onto.series
    if ours and theirs and _differ(patient_key(ours.patient), patient_key(theirs.patient)):
        raise source.error(
            f"is of another patient than {name}, by its PatientID. Correct the list; or if they "
            "are one person, make their PatientID equal."
        )
    scan, target, apart = _brought_near(scan, source, onto)
    if apart <= (ROUNDING if resample else NEARLY):
        if apart > ROUNDING:
            source.warn(f"is up to {apart:.2f} voxels off the grid of {name}; that is ignored.")
        return replace(onto, voxels=scan.voxels)
    if ours and theirs and _differ(ours.frame_of_reference, theirs.frame_of_reference):
        raise source.error(
            f"is on another grid than {name}, and in another frame of reference, so their "
            "positions cannot be compared. Register it to that scan, and list the result."
        )
    if not resample:
        grids = scan.grid, target
        if not (scan.placed and onto.placed):
            grids = Grid(scan.grid.shape), Grid(target.shape)
        raise source.error(
            f"{OFF_GRID} {name}: {_difference(*grids)}. Check that they "
            "belong together; if both headers are right, pass resample=True."
        )
    from segloader.images.resampling import onto_grid

    if (voxels := onto_grid(scan, target, label=source.is_label)) is None:
        raise source.apart_from(name)
    if source.is_label and not quiet and (loss := _loss_of(scan, Scan(voxels, target))):
        source.warn(
            f"loses label on the grid of {name}: {loss}. If another channel covers the label "
            "and is as fine, list that first."
        )
    return replace(onto, voxels=voxels)


def _differ(one: str, other: str) -> bool:
    return bool(one and other) and one != other


def beside(scan: Scan, source: Source, onto: Scan) -> Scan:
    """The scan on the very grid of `onto` if it lies there; else on its own, in the same space."""
    scan, target, apart = _brought_near(scan, source, onto)
    if apart <= NEARLY:
        return replace(onto, voxels=scan.voxels)
    return replace(onto, voxels=scan.voxels, grid=carried(scan.grid, target, onto.grid))


def carried(grid: Grid, old: Grid, new: Grid) -> Grid:
    """Where `grid` goes if space is changed so that the voxels of `old` come to lie at `new`."""
    affine = new.affine @ np.linalg.solve(old.affine, grid.affine)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return Grid(grid.shape, spacing, affine[:3, 3], affine[:3, :3] / spacing)


def _brought_near(scan: Scan, source: Source, onto: Scan) -> tuple[Scan, Grid, float]:
    """The scan in the axis order of `onto`, the grid to compare it with, and `_apart` of both."""
    target = onto.grid
    if not (scan.placed and onto.placed):  # a picture covers whatever its partner covers
        scan = replace(scan, grid=covering(scan.grid.shape, target))
    elif scan.ndim != onto.ndim and scan.grid.shape[0] == target.shape[0] == 1:
        scan, target = flattened(scan), flattened(onto).grid
    if scan.grid == target:
        return scan, target, 0.0
    scan = turned(scan, nearest_turn(np.array(scan.grid.direction), np.array(target.direction)))
    if scan.cropped and source.is_label:
        scan = _padded(scan, target)
    return scan, target, _apart(scan.grid, target) if scan.grid.shape == target.shape else np.inf


def covering(shape: tuple[int, ...], target: Grid) -> Grid:
    """The grid of that shape which fills the same box as `target`."""
    ratio = np.divide(target.shape, shape)
    origin = target.affine @ [*((ratio - 1) / 2), 1]
    return Grid(shape, ratio * target.spacing, origin[:3], target.direction)


def _padded(scan: Scan, target: Grid) -> Scan:
    """Put back the empty margins of a label that was saved cropped."""
    start = np.rint(np.linalg.solve(target.affine, [*scan.grid.origin, 1])[:3]).astype(int)
    after = target.shape - start - scan.grid.shape
    if min(*start, *after) < 0:
        return scan
    if _apart(grid := part_of(scan.grid, -start, target.shape), target) > NEARLY:
        return scan
    margins = [(0, 0), *zip(start, after, strict=True)]
    return replace(scan, voxels=np.pad(scan.voxels, margins), grid=grid)


def _apart(grid: Grid, target: Grid) -> float:
    """The furthest that a voxel lies from its namesake, in voxels along an axis."""
    corners = np.array(list(itertools.product(*((0, n - 1) for n in grid.shape), [1]))).T
    return float(np.abs(np.linalg.solve(target.affine, grid.affine @ corners) - corners).max())


def _difference(grid: Grid, target: Grid) -> str:
    found = []
    if grid.shape != target.shape:
        found.append(f"its size is {sizes(grid.shape)} (z, y, x), not {sizes(target.shape)}")
    if not np.allclose(grid.spacing, target.spacing, rtol=1e-4, atol=0):
        found.append(f"its spacing is {sizes(grid.spacing)} mm, not {sizes(target.spacing)}")
    cosine = np.multiply(grid.direction, target.direction).sum(axis=0).min()
    if (angle := np.degrees(np.arccos(min(cosine, 1.0)))) > 0.005:
        found.append(f"its axes are rotated by {angle:.3g}°")
    shift = np.linalg.norm(np.subtract(grid.origin, target.origin))
    if shift > ROUNDING * min(target.spacing) or not found:
        found.append(f"its origin is {shift:.3g} mm away")
    return "; ".join(found)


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


def _loss_of(label: Scan, resampled: Scan) -> str | None:
    """The labelled voxels that were cut off, and the parts that fell between the new voxels."""
    from scipy import ndimage

    from segloader.images.resampling import onto_grid

    if not (total := np.count_nonzero(label.voxels)):
        return None
    values = label.voxels[0][box := box_round(label.voxels[0] != 0)]
    grid = part_of(label.grid, [side.start for side in box], values.shape)
    both = np.concatenate([resampled.voxels, np.ones_like(resampled.voxels)])
    if (back := onto_grid(resampled.holding(both), grid, label=True)) is None:
        back = np.zeros((2, *values.shape), np.uint8)
    kept, inside = back[0] == values, back[1] > 0
    losses, lost = [], list[int]()
    if cut := np.count_nonzero(values[~inside]):
        losses.append(f"{cut:,} of its {total:,} labelled voxels ({cut / total:.1%}) lie outside")
    for value in np.unique(values[inside & ~kept & (values != 0)])[:_MOST_CLASSES]:
        own = inside & (values == value)
        parts, _ = ndimage.label(own[part := box_round(own)], np.ones((3, 3, 3)))
        counts = np.bincount(parts[parts > 0])
        counts[parts[kept[part]]] = 0
        lost += counts[counts > 0].tolist()
    if lost:
        losses.append(
            f"{len(lost):,} small part{'s' * (len(lost) > 1)} with {sum(lost):,} of its {total:,} "
            f"labelled voxels vanish{'es' * (len(lost) == 1)} on the coarser grid"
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
