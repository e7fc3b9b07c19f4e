"""Reading labels and predictions for scoring, each as its file has it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from segloader._core.checks import warn
from segloader.cache.store import Store
from segloader.cases.case import (
    Case,
    CaseList,
    Details,
    as_read,
    cell_of,
    channel_of,
    details_of,
    label_files,
    series_of,
    with_details,
)
from segloader.decoding.alignment import beside, box_round, corners_of, fitted, overlap, part_of
from segloader.decoding.decode import decode
from segloader.decoding.labels.reading import Label, masks_of, read_label
from segloader.decoding.large.in_place import InPlace
from segloader.decoding.names import LabelSegment, Naming, Target, names_to_pass, plain
from segloader.decoding.options import DecodeOptions
from segloader.errors import DataError
from segloader.images.formats import DICOM, HDF5, READ, ending_of
from segloader.images.grid import Grid
from segloader.images.large import hdf5_file
from segloader.images.reading import read_scan
from segloader.images.resampling import onto_grid
from segloader.images.scan import MAX_VOXELS, Scan, Source
from segloader.inference.scores import large
from segloader.inference.scores.metrics import Units
from segloader.spec.classes import class_values
from segloader.spec.patch_spec import PatchSpec, segments_of

_NO_VOXELS = np.zeros((1, 0, 0, 0), np.uint8)


class Truth(NamedTuple):
    """A case's label, and the grid on which its prediction should lie.

    That grid is of `case`'s first image. Only with `resample` can the label have another.
    A case that is too large for memory has `in_files` in place of its `label`.
    """

    case: Case
    grid: Grid
    ndim: int
    units: Units
    label: Scan | None = None
    segments: tuple[LabelSegment, ...] = ()
    unresolved: str | None = None
    shades: str = ""
    in_files: InPlace | None = None

    @classmethod
    def of(cls, store: Store, number: int) -> "Truth":
        """For a loader's case, as yet without its label."""
        summary = store.summaries[number]
        return cls(store.cases[number], summary.file_grid, summary.file_ndim, Units.of(summary))


def truth_in_place(case: Case, options: DecodeOptions) -> Truth | None:
    """None unless the case is read by region."""
    if (opened := large.finest(case, options)) is None:
        return None
    grid, ndim, own = opened.grid, opened.header.ndim, opened.label
    found: Any = (own.found, own.unresolved, own.shades) if own else ()
    truth = Truth(case, grid, ndim, Units(not opened.header.has_spacing, ndim == 2), None, *found)
    if large.is_too_large(grid, options.max_voxels):
        return truth._replace(in_files=opened)
    file, whole = opened.label_file, tuple(slice(0, size) for size in grid.shape)
    return truth._replace(label=Scan(large.values_of(file, whole)[None], grid) if file else None)


def truth_on_scan(case: Case, options: DecodeOptions) -> Truth:
    if truth := truth_in_place(case, options):
        return truth
    decoded, label = decode(case, options), None
    grid, ndim = decoded.file_grid, decoded.file_ndim
    if decoded.label is not None:
        label = own_label(case, options, grid, ndim) or Scan(decoded.label[None], grid)
    case, units = as_read(case, by_reader=decoded.by_reader), Units.of(decoded)
    found = decoded.segments, decoded.unresolved, decoded.shades
    return Truth(case, grid, ndim, units, label, *found)


def first_image(case: Case, options: DecodeOptions) -> Scan:
    """The case's first image as its file stores it, with its DICOM series if it has one."""
    return read_scan(image_source(case, 0, options.max_voxels), options.reader)


def own_label(case: Case, options: DecodeOptions, grid: Grid, ndim: int) -> Scan | None:
    """The label on its own grid, if `resample` takes it from there to its scan's, `grid`."""
    if not options.resample:
        return None
    scan = replace(first_image(case, options), voxels=_NO_VOXELS, grid=grid, ndim=ndim)
    return label_beside(case, options, scan)


def label_beside(case: Case, options: DecodeOptions, scan: Scan) -> Scan | None:
    """The label on its own grid, unless that is the scan's."""
    source, grid = Source(case.label or case.images[0], is_label=True), scan.grid
    if masks := [path for _, path in masks_of(case, source) if path]:
        scan = replace(scan, grid=_holding_all(masks, case, options, scan))
        if scan.grid == grid:
            return None
    label = read_label(case, options, scan, case.images[0], fit=bool(masks)).scan
    label = beside(label, source, scan)
    return None if label.grid == grid else label


def for_prediction(path: Path, options: DecodeOptions) -> DecodeOptions:
    """A user's reader gets only the predictions that we could not have written."""
    is_theirs = ending_of(path.name) in (None, *HDF5.endings, ".zarr", ".svs")
    return options if is_theirs else replace(options, reader=None)


def read_prediction(path: Path, truth: Truth, spec: PatchSpec, options: DecodeOptions) -> Scan:
    """A prediction's values, on its scan's grid; or with `resample`, on its own if that differs.

    It must not number a name otherwise than the label does.
    """
    case, grid, scan = truth.case, truth.grid, _scan_for(path, truth, options)
    file = Case(case.id, case.images, path, columns=case.columns)
    options = for_prediction(path, options)
    # A spec without names has its predictions' segments called "class 1" and so on.
    values = class_values(spec)
    ours = {plain(str(s.name)): Target(n, values[n]) for n, s in enumerate(segments_of(spec), 1)}
    naming = replace(options.naming, names={**options.naming.names, **ours}, background=values[0])
    label = read_label(file, replace(options, naming=naming), scan, case.images[0], fit=False)
    if not options.naming.names and any(one.is_listed is False for one in label.found):
        label = read_label(file, options, scan, case.images[0], fit=False)
        named = [one for one in truth.segments if one.name]
        numbers = {plain(str(one.name)): one.number for one in named if not one.is_empty}
        for one in label.found:
            number = numbers.get(plain(one.name or ""), one.number)
            if number != one.number and not one.is_empty:
                advice = names_to_pass([str(each.name) for each in named])
                raise DataError(
                    f"{path} has {one.name} as {one.number}, but its label as {number}. {advice}."
                )
    if strange := [str(n.name) for n in label.found if n.is_listed is False and not n.is_empty]:
        warn(
            "Predictions have segments that are none of the classes, so they are background: "
            f"{', '.join(strange)}. If one is a class under another name, add it to label_map."
        )
    placed = beside(label.scan, label.source, scan)
    if placed.grid != grid and not (options.resample and overlap(placed.grid, grid)):
        fitted(label.scan, label.source, scan, case.images[0], resample=options.resample)  # refuses
    return placed


def read_mask(case: Case, column: str, truth: Truth, options: DecodeOptions) -> Scan:
    """The mask that the case has in that column of its list, on `truth`'s grid."""
    if not (text := cell_of(case, column)):
        raise DataError(f"has nothing in the column {column!r}. Fill it in.")
    path = CaseList(folder=details_of(case).folder or Path.cwd()).path(text)
    file = Case(case.id, truth.case.images, path if path.is_dir() else None, columns=case.columns)
    file = file if path.is_dir() else with_details(file, Details(masks=(("mask", path),)))
    own, scan = replace(options, naming=Naming(), surveying=True), _scan_for(path, truth, options)
    mask = read_label(file, own, scan, truth.case.images[0]).scan
    if not mask.voxels.any():
        raise DataError(f"{path} is empty, so nothing lies within it. Correct that mask.")
    return mask


def _scan_for(path: Path, truth: Truth, options: DecodeOptions) -> Scan:
    """What that file is laid on, without voxels."""
    case, ending = truth.case, ending_of(path.name)
    has_scan = case.images[0] not in (path, *label_files(case))  # or one of those stands in
    if has_scan and ending and READ[ending] is DICOM:  # it refers to the scan's slices
        return first_image(case, options).holding(_NO_VOXELS)
    return Scan(_NO_VOXELS, truth.grid, truth.ndim)


def on_one_grid(prediction: Scan, truth: Scan, name: object) -> tuple[Scan, Scan]:
    """Both on the label's grid, which grows by background until it holds all that was predicted."""
    grid, found = truth.grid, prediction.voxels[0] != 0
    if found.any():
        box = box_round(found)
        part = part_of(prediction.grid, [side.start for side in box], found[box].shape)
        start, shape = _span(grid, [part], flat=prediction.grid.shape[0] == 1)
        if math.prod(shape) > max(MAX_VOXELS, truth.voxels.size):
            raise DataError(
                f"{name} reaches so far beyond its label that the label's grid would need "
                f"{math.prod(shape):,} voxels to hold both. Save the label on its scan's grid."
            )
        after = np.subtract(shape, grid.shape) + start
        voxels = np.pad(truth.voxels, [(0, 0), *zip(-start, after, strict=True)])
        truth = Scan(voxels, part_of(grid, start, shape))
    moved = onto_grid(prediction, truth.grid, label=True)
    return truth.holding(np.zeros_like(truth.voxels) if moved is None else moved), truth


def _holding_all(masks: list[Path], case: Case, options: DecodeOptions, scan: Scan) -> Grid:
    """The finest of the masks' grids, grown until it holds the others."""
    grids = []
    for path in masks:
        source = Source(path, options.max_voxels, is_label=True, onto=scan)
        grids.append(beside(read_scan(source, options.reader), source, scan).grid)
    finest = min(grids, key=lambda grid: math.prod(grid.spacing))
    if all(grid == finest for grid in grids):
        return finest
    start, shape = _span(finest, grids, flat=scan.grid.shape[0] == 1)
    source.check_size(math.prod(shape))
    return part_of(finest, start, shape)


def _span(grid: Grid, others: list[Grid], *, flat: bool) -> tuple[np.ndarray, list[int]]:
    """The first index and the shape of the grid once it is grown to cover the others."""
    corners = np.concatenate([corners_of(each, grid) for each in (grid, *others)])
    start, stop = np.rint([corners.min(axis=0), corners.max(axis=0)]).astype(np.int64)
    if flat and grid.shape[0] == 1:  # a single slice stays one, whatever its thickness
        start[0], stop[0] = 0, 1
    return start, (stop - start).tolist()


def image_source(case: Case, index: int, max_voxels: int) -> Source:
    """One of a case's images, with what chooses its series in a DICOM study."""
    series, channel = series_of(case, index), channel_of(case, index)
    return Source(case.images[index], max_voxels, series=series, channel=channel)


def is_study(case: Case, channels: Sequence[str] | None) -> bool:
    """Whether the case's only image is a DICOM study, with a series for each of these channels."""
    from segloader.images.formats.dicom.folders import channels_in

    first, *others = case.images
    return channels is not None and not others and first.is_dir() and channels_in(first, channels)


def read_truth(
    case: Case, prediction: Path, options: DecodeOptions, channels: Sequence[str] | None = None
) -> Truth:
    """The grid is the first of these that has a whole one: the label, the scan, the prediction.

    Pictures have no place, outlines no voxels, and Slicer and DICOM may leave out empty margins.
    In a study, the scan is the series of the first of a model's `channels`.
    """
    path, scan, name = label_files(case)[0], case.images[0], channel_of(case, 0)
    name = channels[0] if channels and is_study(case, channels) else name
    first = replace(details_of(case), absent=(), channels=(name,) if name else ())
    case = with_details(replace(case, images=(scan,)), first)
    has_scan = scan not in label_files(case) and (hdf5_file(scan) or scan).exists()
    grids = [scan] if has_scan else [prediction, path] * large.is_large(path, options.max_voxels)
    for file in grids:
        if truth := truth_in_place(replace(case, images=(file,)), options):
            return truth
    is_simple = case.label is not None and not (path.is_dir() or _is_dicom(prediction))
    label = _alone(case, options) if is_simple or not has_scan else None
    is_whole = label and label.scan.placed and not label.scan.cropped and not _is_dicom(path)
    if has_scan and not is_whole:
        return truth_on_scan(case, options)
    case, onto = replace(case, images=(path,)), label.scan if label else None
    is_sized = label is None or label.scan.has_spacing
    if not is_whole:
        surveying = replace(for_prediction(prediction, options), surveying=True)
        other = _alone(Case(case.id, prediction, prediction), surveying)
        is_larger = other and onto and math.prod(other.scan.grid.shape) > math.prod(onto.grid.shape)
        if other and other.scan.placed and (not onto or not onto.placed or is_larger):
            case, onto, label = replace(case, images=(prediction,)), other.scan, None
    if label is None:
        label = read_label(case, options, onto, case.images[0])
    # The prediction of a scan without a spacing may claim 1 mm, as its format needs some.
    is_sized |= onto is not None and onto.has_spacing and set(onto.grid.spacing) != {1}
    for warning in label.source.warnings:
        warn(warning)
    own = label_beside(case, options, label.scan) if options.resample else None
    grid, ndim = label.scan.grid, label.scan.ndim
    found = label.found, label.unresolved, label.shades
    return Truth(case, grid, ndim, Units(not is_sized, ndim == 2), own or label.scan, *found)


def _alone(case: Case, options: DecodeOptions) -> Label | None:
    """None if it cannot be read by itself. If it is damaged, reading it on a grid will say so."""
    with contextlib.suppress(DataError):
        return read_label(case, options, None, None, fit=False)
    return None


def _is_dicom(path: Path) -> bool:
    ending = ending_of(path.name)
    return READ[ending] is DICOM if ending else path.is_file()
