"""Putting one file's voxels on another's grid."""

import itertools
from dataclasses import replace

import numpy as np

from segloader.decoding.preprocess_geometry import ROUNDING
from segloader.images.geometry import flattened, nearest_turn, sizes, turned
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Source

NEARLY = 0.3  # voxels that only get a warning: the nearest voxel is then still the same one


def fitted(
    scan: Scan, source: Source, onto: Scan, name: object, *, resample: bool, quiet: bool = False
) -> Scan:
    """The scan on the grid of `onto`, the file called `name`; or a DataError.

    What a label loses by resampling is noted as a doubt, unless `quiet`.
    """
    scan, target, apart = _brought_near(scan, source, onto)
    if apart <= (ROUNDING if resample else NEARLY):
        if apart > ROUNDING:
            source.doubt(f"is up to {apart:.2f} voxels off the grid of {name}; that is ignored.")
        return replace(onto, voxels=scan.voxels)
    if not resample:
        grids = scan.grid, target
        if not (scan.placed and onto.placed):
            grids = Grid(scan.grid.shape), Grid(target.shape)
        raise source.error(
            f"is not on the grid of {name}: {_difference(*grids)}. Check that they "
            "belong together; if both headers are right, pass resample=True."
        )
    from segloader.images.resampling import onto_grid

    voxels = onto_grid(scan, target, label=source.is_label)
    if voxels is None:
        raise source.error(f"does not overlap {name} in space. Check that they belong together.")
    if source.is_label and not quiet:
        from segloader.decoding.label_loss import loss_of

        if loss := loss_of(scan, Scan(voxels, target)):
            source.doubt(
                f"loses label on the grid of {name}: {loss}. If another channel covers the label "
                "and is as fine, list that first."
            )
    return replace(onto, voxels=voxels)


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
        ratio = np.divide(target.shape, scan.grid.shape)
        origin = target.affine @ [*((ratio - 1) / 2), 1]
        grid = Grid(scan.grid.shape, ratio * target.spacing, origin[:3], target.direction)
        scan = replace(scan, grid=grid)
    elif scan.ndim != onto.ndim and scan.grid.shape[0] == target.shape[0] == 1:
        scan, target = flattened(scan), flattened(onto).grid
    if scan.grid == target:
        return scan, target, 0.0
    scan = turned(scan, nearest_turn(np.array(scan.grid.direction), np.array(target.direction)))
    if scan.cropped and source.is_label:
        scan = _padded(scan, target)
    return scan, target, _apart(scan.grid, target) if scan.grid.shape == target.shape else np.inf


def _padded(scan: Scan, target: Grid) -> Scan:
    """Put back the empty margins of a label that was saved cropped."""
    start = np.rint(np.linalg.solve(target.affine, [*scan.grid.origin, 1])[:3]).astype(int)
    after = target.shape - start - scan.grid.shape
    if min(*start, *after) < 0:
        return scan
    origin = (scan.grid.affine @ [*-start, 1])[:3]
    grid = Grid(target.shape, scan.grid.spacing, origin, scan.grid.direction)
    if _apart(grid, target) > NEARLY:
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
