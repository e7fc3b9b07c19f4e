"""An RT structure set: outlines in the patient's space, filled onto the grid of their scan."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from pydicom.dataset import Dataset

from segloader.errors import DataError
from segloader.images.formats.dicom import labels
from segloader.images.formats.dicom.files import items, numbers, text, whole, whole_file
from segloader.images.formats.dicom.labels import Drawn, References, titles, uids
from segloader.images.geometry import NEARLY
from segloader.images.outlines import Layers, Outline, Piece, filled
from segloader.images.scan import DamageError, Scan, Segment, Source

_SAME_PLANE = 0.1  # of a slice's step
_ROUNDED = 0.06  # mm: some programs keep one decimal
_WIDEST = 4  # times the usual gap: planes that are further apart have nothing between them
_CLOSED = {"CLOSED_PLANAR": False, "CLOSEDPLANAR_XOR": True}  # and whether the type toggles
_OPEN = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")


@dataclass(frozen=True)
class _Structure:
    segment: Segment
    frame_of_reference: str
    outlines: list[Outline]


def read(source: Source) -> Scan:
    header = whole_file(source.path, source.max_voxels)
    structures, named = _structures(header), _references(header)
    del header
    if (onto := source.onto) is None:
        raise source.error(
            "is an RTSTRUCT, whose outlines become voxels only on the grid of their scan. "
            "List it as the label of a readable series."
        )
    if not onto.placed:
        raise source.error(
            f"holds positions in the patient, but {source.onto_name} does not say where it "
            "lies. List the series that it was drawn on."
        )
    drawn, affine = labels.where_drawn(source, named), labels.slice_affine(onto)
    structures = _in_frame(source, structures)
    segments = labels.renumbered(source, [one.segment for one in structures])
    by_structure, shape = [_stacks(one.outlines, affine) for one in structures], onto.grid.shape
    layers, stacks = Layers(source, onto.grid, segments), list(itertools.chain(*by_structure))
    outside, lost, count, gap = [], [], 0, _usual_gap(stacks)
    for segment, own in zip(segments, by_structure, strict=True):
        pieces = _pieces(source, segment, own, drawn, shape, gap)
        if own and not pieces:
            lost.append(segment)
        elif any(stack.leaves(shape, sideways=drawn is Drawn.UNKNOWN) for stack in own):
            outside.append(segment)
        count += len(pieces)
        layers.add(segment, pieces)
    if stacks and not count and all(stack.leaves(shape, sideways=True) for stack in stacks):
        raise source.apart_from(source.onto_name)
    if lost:
        source.warn(f"has outlines of {titles(lost)} that enclose no voxel of {source.onto_name}.")
    if outside and not source.resample:
        source.warn(
            f"has outlines of {titles(outside)} beyond {source.onto_name}, which are cut off. "
            "Check that the scan is whole."
        )
    return replace(layers.scan(), ndim=onto.ndim)


def _structures(header: Dataset) -> list[_Structure]:
    """All but those that have only points and open lines, which enclose nothing."""
    if "StructureSetROISequence" not in header or "ROIContourSequence" not in header:
        raise DamageError("it lacks its list of structures or their outlines")
    drawings = defaultdict(list)
    for drawing in items(header, "ROIContourSequence"):
        drawings[whole(drawing, "ReferencedROINumber")].append(drawing)
    structures, seen = [], set()
    for roi in items(header, "StructureSetROISequence"):
        if (number := whole(roi, "ROINumber")) in seen:
            raise DamageError(f"two of its structures have the number {number}")
        seen.add(number)
        own = drawings.pop(number, [])
        contours = [contour for one in own for contour in items(one, "ContourSequence")]
        outlines = [outline for contour in contours if (outline := _outline(contour))]
        if outlines or not contours:
            rgb = numbers(own[0], "ROIDisplayColor") if own else None
            colour = labels.from_rgb(rgb) if rgb is not None and rgb.size == 3 else None
            name = labels.full_name(text(roi, "ROIName"), text(roi, "ROIDescription"), number)
            segment = Segment(number, name or None, colour)
            frame = text(roi, "ReferencedFrameOfReferenceUID")
            structures.append(_Structure(segment, frame, outlines))
    for number, own in drawings.items():
        if any(items(one, "ContourSequence") for one in own):
            raise DamageError(f"it has outlines for structure {number}, which it does not list")
    return structures


def _outline(contour: Dataset) -> Outline | None:
    kind, data = text(contour, "ContourGeometricType"), numbers(contour, "ContourData")
    count = whole(contour, "NumberOfContourPoints", 0)
    if kind in _OPEN or (data is None and not count):
        return None
    if kind not in _CLOSED:
        raise DamageError(f"it has an outline of the unknown type {kind[:20]!r}")
    size = 0 if data is None else data.size
    if data is None or size % 3 or size < 3 * (count - 1):  # some count the first point twice
        raise DamageError(f"an outline of {count} points has {size} coordinates")
    return Outline(data.reshape(-1, 3), _CLOSED[kind])


def _references(header: Dataset) -> References:
    frames = items(header, "ReferencedFrameOfReferenceSequence")
    studies = [study for frame in frames for study in items(frame, "RTReferencedStudySequence")]
    series = [one for study in studies for one in items(study, "RTReferencedSeriesSequence")]
    images = [image for one in series for image in items(one, "ContourImageSequence")]
    path = "ROIContourSequence", "ContourSequence", "ContourImageSequence"
    images = images or items(header, *path)
    rois = items(header, "StructureSetROISequence")
    return References(
        text(header, "PatientID"),
        uids(series, "SeriesInstanceUID"),
        uids(images, "ReferencedSOPInstanceUID"),
        uids(rois, "ReferencedFrameOfReferenceUID") or uids(frames, "FrameOfReferenceUID"),
    )


def _in_frame(source: Source, structures: list[_Structure]) -> list[_Structure]:
    """One file may hold structures of several scans, each in coordinates of its own."""
    frames = {one.frame_of_reference for one in structures if one.outlines} - {""}
    if len(frames) < 2:
        return structures
    ours = source.onto.series.frame_of_reference if source.onto and source.onto.series else None
    if ours not in frames:
        raise source.error(
            f"has structures in {len(frames)} frames of reference, and {source.onto_name} names "
            "none of them. List the DICOM series that they were drawn on."
        )
    others = [one.segment for one in structures if one.frame_of_reference not in (ours, "")]
    kept = [one for one in structures if one.frame_of_reference in (ours, "")]
    here = {one.segment.name for one in kept}
    missed = [one for one in others if one.name not in here]
    if source.wanted and (wanted := list(filter(source.wanted, missed))):
        raise source.error(
            f"has {titles(wanted)} on another scan than {source.onto_name}, in other coordinates. "
            "List the series that it was drawn on."
        )
    source.warn(f"has {titles(others)} on another scan than {source.onto_name}: left out.")
    return kept


def _pieces(
    source: Source,
    segment: Segment,
    stacks: list[_ContourStack],
    drawn: Drawn,
    shape: tuple[int, ...],
    gap: float | None,
) -> list[Piece]:
    """One structure's voxels. `gap` is the usual one between the planes of all structures."""
    pieces, sparse = [], _sparse_step(stacks)
    for stack in stacks:
        on_slices = drawn is not Drawn.BESIDE_IT and stack.on_slices(drawn is Drawn.ON_IT)
        if stack.is_flat and on_slices and not sparse:
            pieces += stack.slice_by_slice(shape)
        elif (stack.is_flat and source.resample) or (source.wanted and not source.wanted(segment)):
            pieces += stack.by_nearest_plane(shape, _usual_gap(stacks) if sparse else gap)
        else:
            raise _unfillable(source, segment, stack, sparse if on_slices else 0)
    return [(box, mask) for box, mask in pieces if mask.any()]


def _sparse_step(stacks: list[_ContourStack]) -> int:
    """n if a structure was drawn on only every nth slice, and so would come out striped; else 0."""
    gaps = np.concatenate([[], *(np.diff(one.heights) / one.step for one in stacks)])
    if len(gaps) < 2 or gaps.min() < 1.5 or np.count_nonzero(gaps < gaps.min() + 0.5) < 2:
        return 0
    return round(gaps.min())


def _unfillable(source: Source, segment: Segment, stack: _ContourStack, sparse: int) -> DataError:
    if not stack.is_flat:
        cause = "that do not lie in one plane. Export it again"
    elif sparse:
        cause = f"on only one slice in {sparse}. To fill the slices between, pass resample=True"
    else:
        cause = f"that do not lie on the slices of {source.onto_name}"
        cause += ". If the two belong together, pass resample=True"
    return source.error(
        f"has outlines of {titles([segment])} {cause}. If you do not need that structure, name "
        "those that you do in class_names."
    )


@dataclass(frozen=True, eq=False)
class _ContourStack:
    """Parallel outlines, with their points as indices (z, y, x) of the scan.

    Attributes:
        planes: The outlines of each plane, in rising order.
        heights: Each plane's height in mm, which for any index is `index @ rise`.
        rise: Millimetres of height for a step along each axis.
        normal: The step in index that rises by 1 mm at a right angle to the planes.
        is_flat: Whether every outline stays within its plane.
    """

    planes: list[list[Outline]]
    heights: np.ndarray
    rise: np.ndarray
    normal: np.ndarray
    is_flat: bool

    @property
    def axis(self) -> int:
        """The axis that crosses the planes. A converted scan may have swapped its axes."""
        return int(np.abs(self.rise * self.normal).argmax())

    @property
    def step(self) -> float:
        return abs(self.rise[self.axis])

    @cached_property
    def _levels(self) -> list[np.ndarray]:
        """For each plane, its points' places along `axis`."""
        axis = self.axis
        return [np.concatenate([one.points[:, axis] for one in plane]) for plane in self.planes]

    def on_slices(self, trusted: bool) -> bool:
        """Whether each plane is a slice. More leeway is given if the UIDs vouch for the scan."""
        leeway = NEARLY if trusted else min(max(_SAME_PLANE, _ROUNDED / self.step), NEARLY)
        if len({round(level[0]) for level in self._levels}) < len(self.planes):
            return False
        return all(np.abs(level - round(level[0])).max() <= leeway for level in self._levels)

    def leaves(self, shape: tuple[int, ...], *, sideways: bool) -> bool:
        """Whether an outline lies beyond the first or last slice, or else beyond their edges."""
        points = np.concatenate([one.points for plane in self.planes for one in plane])
        margin = np.where(np.arange(3) == self.axis, 0.5, 1.5 if sideways else np.inf)
        return bool(((points < -margin) | (points > np.subtract(shape, 1) + margin)).any())

    def slice_by_slice(self, shape: tuple[int, ...]) -> list[Piece]:
        slices = zip(self.planes, (round(level[0]) for level in self._levels), strict=True)
        return [self._piece(plane, z, shape) for plane, z in slices if 0 <= z < shape[self.axis]]

    def by_nearest_plane(self, shape: tuple[int, ...], gap: float | None) -> list[Piece]:
        """Each plane stands for a slab, and holds the voxels whose centres lie in that slab."""
        pieces, axis, slabs = [], self.axis, self._slabs(gap or self.step)
        planes = zip(self.planes, self._levels, self.heights, slabs, strict=True)
        for plane, levels, height, (low, high) in planes:
            reach = np.array([low - height, high - height]) * self.normal[axis]
            first, last = np.floor(levels.min() + reach.min()), np.ceil(levels.max() + reach.max())
            for level in range(max(int(first), 0), min(int(last) + 1, shape[axis])):
                box, mask = self._piece([self._cast(one, level) for one in plane], level, shape)
                heights = sum(i * rise for i, rise in zip(np.ogrid[box], self.rise, strict=True))
                heights = heights + 1e-4  # so that rounding does not decide between two slabs
                pieces.append((box, mask & (low <= heights) & (heights < high)))
        return pieces

    def _slabs(self, usual: float) -> Iterator[tuple[float, float]]:
        """Planes meet halfway across a gap like those beside it. A wider one is left empty."""
        gaps = np.diff(self.heights)
        beside = np.maximum(np.r_[0, gaps][:-1], np.r_[gaps, 0][1:]).clip(usual)
        joined = (gaps < 1.5 * beside) & (gaps <= _WIDEST * usual)
        halves = np.r_[0, np.where(joined, gaps / 2, 0), 0]
        for height, (below, above) in zip(self.heights, itertools.pairwise(halves), strict=True):
            yield height - (below or above or usual / 2), height + (above or below or usual / 2)

    def _cast(self, outline: Outline, level: int) -> Outline:
        """The outline, moved at a right angle to its plane until it lies in a slice."""
        away = (level - outline.points[:, self.axis]) / self.normal[self.axis]
        return Outline(outline.points + away[:, None] * self.normal, outline.toggles)

    def _piece(self, plane: list[Outline], level: int, shape: tuple[int, ...]) -> Piece:
        axis = self.axis
        others = [other for other in range(3) if other != axis]
        flat = [Outline(one.points[:, others], one.toggles) for one in plane]
        first, mask = filled(flat, tuple(shape[other] for other in others))
        box = [slice(start, start + size) for start, size in zip(first, mask.shape, strict=True)]
        box.insert(axis, slice(level, level + 1))
        return tuple(box), np.expand_dims(mask, axis)


def _stacks(outlines: list[Outline], affine: np.ndarray) -> list[_ContourStack]:
    """A structure's outlines by the way they face: nearly always, all face one way.

    `affine` is the scan's, from an index (z, y, x, 1) to the outlines' (x, y, z).
    """
    steps, origin = affine[:, :3], affine[:, 3]
    inverse = np.linalg.inv(steps)
    left = sorted(((_facing(one.points), one) for one in outlines), key=lambda p: -p[0] @ p[0])
    stacks = []
    while left:
        normal = _normal(left[0][0], left[0][1].points, inverse)
        rise, step = normal @ steps, np.abs(normal @ steps).max()
        thin = max(2 * NEARLY * step, 2 * _ROUNDED)
        fits = [np.ptp(one.points @ normal) <= thin for _, one in left]
        is_flat, fits[0] = bool(fits[0]), True
        fitting = (one for _, one in itertools.compress(left, fits))
        own = [Outline((one.points - origin) @ inverse.T, one.toggles) for one in fitting]
        left = [pair for pair, fit in zip(left, fits, strict=True) if not fit]
        heights = np.array([one.points.mean(axis=0) @ rise for one in own])
        order = np.argsort(heights, kind="stable")
        apart = np.diff(heights[order]) > min(_SAME_PLANE * step, 0.2)
        groups = np.split(order, np.flatnonzero(apart) + 1)
        planes = [[own[index] for index in group] for group in groups]
        levels = np.array([heights[group].mean() for group in groups])
        stacks.append(_ContourStack(planes, levels, rise, inverse @ normal, is_flat))
    return stacks


def _facing(points: np.ndarray) -> np.ndarray:
    """A vector at a right angle to an outline, as long as twice its area."""
    x, y, z = (points - points[0]).T
    return np.array([a[:-1] @ b[1:] - b[:-1] @ a[1:] for a, b in ((y, z), (z, x), (x, y))])


def _normal(facing: np.ndarray, points: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """That of the scan's slices if the outline lies in one: it is free of the points' rounding."""
    normals = inverse / np.linalg.norm(inverse, axis=1, keepdims=True)
    spreads = np.ptp(points @ normals.T, axis=0)
    if (area := np.linalg.norm(facing)) < 1e-6:  # a dot or a line lies in many planes
        return normals[(spreads <= max(spreads.min(), _ROUNDED)).argmax()]
    nearest = int(np.abs(normals @ facing).argmax())
    return normals[nearest] if spreads[nearest] <= 2 * _ROUNDED else facing / area


def _usual_gap(stacks: list[_ContourStack]) -> float | None:
    """The millimetres between the slices that were drawn on, if any structure shows it."""
    gaps = [np.sort(np.diff(stack.heights)) for stack in stacks if len(stack.heights) > 1]
    return min((float(own[(len(own) - 1) // 2]) for own in gaps), default=None)
