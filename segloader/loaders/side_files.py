"""Further files of each case, named by a column: a region to work in, or a map to learn."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segloader._core.checks import Finding, real, refusal, warn
from segloader.cache.store import Store
from segloader.cases.case import (
    Case,
    CaseList,
    Details,
    cell_of,
    details_of,
    label_title,
    with_details,
)
from segloader.decoding.alignment import NEARLY, corners_of
from segloader.decoding.summary import Summary
from segloader.images.formats import DICOM, READ, ending_of
from segloader.images.geometry import sizes
from segloader.images.grid import Grid
from segloader.spec.lattice import Box
from segloader.spec.patch_spec import PatchSpec
from segloader.spec.stores import anchors, decoding_of, quantile_levels, smoothing_of


@dataclass(frozen=True)
class SideFiles:
    """The files on their own grids, and for each the 4×4 map from its scan's index to its own."""

    store: Store
    matrices: list[np.ndarray]


def side_files(scans: Store, column: str, *, as_label: bool = False, **options: Any) -> SideFiles:
    """Check and cache the files in a column. `options` are those of `Store`."""
    listed, decoding = CaseList(f"the column {column}"), scans.options
    for case in scans.cases:
        if text := cell_of(case, column):
            path = CaseList(folder=details_of(case).folder or Path.cwd()).path(text)
            listed.cases.append(_as_region(case, path) if as_label else Case(case.id, path))
        else:
            listed.bad_rows.append((case.id, f"has nothing in the column {column!r}. Fill it in."))
    store = Store(
        listed,
        cache=scans.settings["cache"],
        compress=scans.settings["compress"],
        orientation=decoding.orientation,
        reader=decoding.reader,
        max_voxels=decoding.max_voxels,
        resample=as_label and decoding.resample,
        require_labels=False,
        **options,
    )
    matrices, problems = [], list[Finding]()
    for case, scan, own, anchor in zip(
        store.cases, scans.summaries, store.summaries, anchors(scans), strict=True
    ):
        in_scans_space = _placed(case, own, scan.file_grid)
        if cause := _misfit(in_scans_space, scan.file_grid, decoding.resample):
            problems.append((case.id, f"{case.images[0]} {cause}"))
        # From the cached scan to its file and into space, then through this file to its array.
        to_space = scan.file_grid.affine @ np.linalg.solve(anchor.affine, scan.grid.affine)
        to_file = np.linalg.solve(in_scans_space.affine, to_space)
        matrix = np.linalg.solve(own.grid.affine, own.file_grid.affine) @ to_file
        is_same = np.abs((matrix - np.rint(matrix)) @ np.diag([*scan.grid.shape, 1])).max() < NEARLY
        matrices.append(np.rint(matrix) if is_same else matrix)
    if problems:
        raise refusal(problems, len(store.cases), listed.name, None)
    return SideFiles(store, matrices)


def map_files(scans: Store, column: str, spec: PatchSpec) -> SideFiles:
    """The files of a `Map`, for a spec that has that target's normaliser."""
    decoding = {name: decoding_of(spec)[name] for name in ("masks", "smoothing")}
    return side_files(scans, column, quantiles=quantile_levels(spec), **decoding)


def _as_region(case: Case, path: Path) -> Case:
    """A case whose label is the mask. Only those that cannot stand alone take the scan along."""
    ending = ending_of(path.name)
    alone = ending is not None and READ[ending] is not DICOM and ending != ".seg.nrrd"
    images = path if alone else case.images[0]
    region = Case(case.id, images, path if path.is_dir() else None, columns=case.columns)
    return region if path.is_dir() else with_details(region, Details(masks=(("region", path),)))


def _placed(case: Case, own: Summary, scan: Grid) -> Grid:
    """A file that does not say where it lies covers what its scan covers."""
    grid, ending = own.file_grid, ending_of(case.images[0].name) or ""
    is_bare = (
        own.file_ndim == 2
        or (ending in READ and READ[ending].picture)
        or ending in (".npy", ".npz")
    )
    if not is_bare or (own.file_ndim == 2 and scan.shape[0] > 1):
        return grid
    ratio = np.divide(scan.shape, grid.shape)
    origin = (scan.affine @ [*((ratio - 1) / 2), 1])[:3]
    return Grid(grid.shape, ratio * scan.spacing, origin, scan.direction)


def _misfit(grid: Grid, scan: Grid, resample: bool) -> str | None:
    corners = corners_of(grid, scan)
    low, high = corners.min(axis=0), corners.max(axis=0)
    if (high <= 0).any() or (low >= scan.shape).any():
        return "does not overlap its scan in space. Check that they belong together."
    apart = np.minimum(abs(corners), abs(corners - scan.shape)).max()
    if not resample and (sorted(grid.shape) != sorted(scan.shape) or apart > NEARLY):
        return (
            f"is not on its scan's grid: it has {sizes(grid.shape)} voxels against "
            f"{sizes(scan.shape)}, and its corners are up to {apart:.3g} voxels off. If both "
            "headers are right, pass resample=True."
        )
    return None


def region_boxes(
    scans: Store, spec: PatchSpec, column: str | None, margin: float
) -> list[Box | None]:
    """For each case the box round its mask, `margin` millimetres wider; None for the whole scan."""
    margin = real("roi_margin", margin, 0)
    if column is None:
        return [None] * len(scans.cases)
    if not isinstance(column, str):
        raise TypeError(f"roi takes the name of a column of masks, not {column!r}")
    if spec.resize and smoothing_of(spec):
        raise ValueError(
            "scans are smoothed for resizing them whole, which is too much for a region. With roi, "
            "give the spec antialias=False, or a spacing in place of resize."
        )
    masks = side_files(scans, column, as_label=True, surveying=True)
    boxes: list[Box | None] = []
    outside: list[Finding] = []
    for case, scan, mask, matrix in zip(
        masks.store.cases, scans.summaries, masks.store.summaries, masks.matrices, strict=True
    ):
        edges = np.reshape(mask.label_box, (3, 2)) - 0.5
        corners = np.stack([*np.meshgrid(*edges), np.ones((2, 2, 2))]).reshape(4, -1)
        corners = np.linalg.solve(matrix, corners)[:3] + 0.5
        reach = margin / np.array(scan.grid.spacing)
        low = np.floor(corners.min(axis=1) - reach + 1e-6).clip(0).astype(int)
        high = np.minimum(np.ceil(corners.max(axis=1) + reach - 1e-6), scan.grid.shape).astype(int)
        if any(mask.label_box) and (low < high).all():
            z, y, x = map(slice, low.tolist(), high.tolist())
            boxes.append((z, y, x))
        elif any(mask.label_box):
            cause = "marks only what lies outside its scan. Check that they belong together."
            outside.append((case.id, f"{label_title(case)} {cause}"))
        else:
            boxes.append(None)
            warn(f"{label_title(case)} marks nothing in its scan, so all of {case.id} is taken.")
    if outside:
        raise refusal(outside, len(scans.cases), f"the column {column}", None)
    return boxes
