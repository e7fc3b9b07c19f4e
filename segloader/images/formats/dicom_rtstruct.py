"""An RT structure set: outlines in the patient's space, filled onto the grid of their scan."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from pydicom.dataset import Dataset

from segloader.images.formats.dicom_fields import DamageError
from segloader.images.formats.dicom_label_colours import from_rgb
from segloader.images.formats.dicom_label_header import (
    damage_in,
    items,
    numbers,
    text,
    whole,
    whole_file,
)
from segloader.images.formats.dicom_label_layers import Layers, renumbered, title, titles
from segloader.images.formats.dicom_label_scan import (
    Drawn,
    References,
    Slices,
    uids,
    where_drawn,
)
from segloader.images.formats.dicom_rtstruct_filling import Outline
from segloader.images.formats.dicom_rtstruct_planes import Stack, stacks_of, usual_gap
from segloader.images.formats.dicom_rtstruct_writing import write
from segloader.images.scan import Scan, Segment, Source

__all__ = ["read", "write"]

_CLOSED = {"CLOSED_PLANAR": False, "CLOSEDPLANAR_XOR": True}  # and whether the type toggles
_OPEN = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")


@dataclass(frozen=True)
class _Structure:
    segment: Segment
    frame_of_reference: str
    outlines: list[Outline]


def read(source: Source) -> Scan:
    with damage_in(source):
        header = whole_file(source)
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
    slices = Slices(onto)
    drawn = where_drawn(source, named, slices)
    structures = _in_frame(source, structures)
    segments = renumbered(source, [one.segment for one in structures])
    stacks = [stacks_of(one.outlines, slices.affine) for one in structures]
    layers = Layers(source, onto.grid, segments)
    _fill(source, layers, list(zip(segments, stacks, strict=True)), drawn, onto.grid.shape)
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
            colour = from_rgb(rgb) if rgb is not None and rgb.size == 3 else None
            segment = Segment(number, text(roi, "ROIName") or None, colour)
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
    path = "RTReferencedStudySequence", "RTReferencedSeriesSequence"
    series = [one for frame in frames for one in items(frame, *path)]
    images = [image for one in series for image in items(one, "ContourImageSequence")]
    images = images or items(
        header, "ROIContourSequence", "ContourSequence", "ContourImageSequence"
    )
    rois = items(header, "StructureSetROISequence")
    return References(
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
    source.doubt(f"has {titles(others)} on another scan than {source.onto_name}: left out.")
    return [one for one in structures if one.frame_of_reference in (ours, "")]


def _fill(
    source: Source,
    layers: Layers,
    structures: list[tuple[Segment, list[Stack]]],
    drawn: Drawn,
    shape: tuple[int, ...],
) -> None:
    stacks = [stack for _, own in structures for stack in own]
    gap = usual_gap(stacks)
    coarse = _is_coarse(source, stacks, drawn)
    outside, lost, count = [], [], 0
    for segment, own in structures:
        pieces = []
        for stack in own:
            if not stack.is_flat:
                raise source.error(
                    f"has an outline of {title(segment)} that does not lie in one plane. "
                    "Export it again, or without that structure."
                )
            if not (coarse or drawn is Drawn.BESIDE_IT) and stack.on_slices(drawn is Drawn.ON_IT):
                pieces += stack.slice_by_slice(shape)
            elif source.resample:
                pieces += stack.by_nearest_plane(shape, gap)
            else:
                raise source.error(
                    f"has outlines of {title(segment)} that do not lie on the slices of "
                    f"{source.onto_name}. Check that they belong together; if they do, pass "
                    "resample=True."
                )
        pieces = [(box, mask) for box, mask in pieces if mask.any()]
        if own and not pieces:
            lost.append(segment)
        elif any(stack.leaves(shape, sideways=drawn is Drawn.UNKNOWN) for stack in own):
            outside.append(segment)
        count += len(pieces)
        layers.add(segment, pieces)
    if stacks and not count and all(stack.leaves(shape, sideways=True) for stack in stacks):
        raise source.error(
            f"does not overlap {source.onto_name} in space. Check that they belong together."
        )
    if lost:
        source.doubt(f"has outlines of {titles(lost)} that enclose no voxel of {source.onto_name}.")
    if outside and not source.resample:
        source.doubt(
            f"has outlines of {titles(outside)} beyond {source.onto_name}, which are cut off. "
            "Check that the scan is whole."
        )


def _is_coarse(source: Source, stacks: list[Stack], drawn: Drawn) -> bool:
    """Whether it was drawn on thicker slices than the scan's, and so would come out striped."""
    gaps = np.concatenate([[], *(stack.gaps_in_slices() for stack in stacks)])
    if len(gaps) < 2 or gaps.min() < 1.5 or np.count_nonzero(gaps < gaps.min() + 0.5) < 2:
        return False
    if drawn is Drawn.ON_IT:
        source.doubt(
            f"has outlines on only one slice in {gaps.min():.0f}, and the slices between stay "
            "empty. Interpolate them in the program that drew them."
        )
    return drawn is not Drawn.ON_IT
