"""A DICOM SEG: frames that each hold one segment of one slice, or all of them as a label map."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset

from segloader.images.formats.dicom import labels
from segloader.images.formats.dicom.files import FrameTags, items, numbers, text, whole, whole_file
from segloader.images.formats.dicom.labels import Drawn, References, uids
from segloader.images.formats.dicom.pixels import Pixels
from segloader.images.geometry import NEARLY, ROUNDING, placed
from segloader.images.grid import Grid
from segloader.images.outlines import Layers, Piece
from segloader.images.scan import DamageError, Scan, Segment, Source


def read(source: Source) -> Scan:
    seg = _Segmentation(source, whole_file(source.path, source.max_voxels))
    painter = _Painter(source, seg, *_place(source, seg))
    scan = painter.label_map() if seg.least is None else painter.layers()
    if painter.lost and not painter.kept:
        raise source.apart_from(source.onto_name)
    if painter.lost and not source.resample:
        source.warn(
            f"has {painter.lost:,} marked voxels beyond {source.onto_name}, which are cut off. "
            "Check that the scan is whole."
        )
    if source.onto is not None and scan.grid is source.onto.grid:
        return replace(scan, ndim=source.onto.ndim, placed=source.onto.placed)
    if seg.planes is None:
        return replace(scan, ndim=2, placed=False, has_spacing=False)
    return scan


class _Segmentation:
    """What a SEG's header says.

    Attributes:
        least: The lowest pixel value within a segment; None for a label map.
        owners: Each frame's segment number; empty for a label map.
        images: For each frame, the UID and the frame's number of what it was drawn on.
        planes: (frames, 3, 3): each one's position, and its steps to the next row and column.
            None unless all have a position.
    """

    def __init__(self, source: Source, header: Dataset) -> None:
        source.check_size(whole(header, "Rows") * whole(header, "Columns"))
        self.pixels, kind = Pixels(header), text(header, "SegmentationType")
        self.shape = self.pixels.shape[:2]
        if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
            raise DamageError(f"its type is {kind[:20]!r}, not BINARY, FRACTIONAL or LABELMAP")
        if self.pixels.shape[2] > 1 or whole(header, "BitsAllocated") > 16:
            raise DamageError("its pixel type is impossible")
        if "TotalPixelMatrixRows" in header:
            raise source.error(
                "holds tiles of a whole-slide image, which segloader does not read. "
                "Export the regions that you need as pictures."
            )
        self.segments = list(map(_segment, items(header, "SegmentSequence")))
        listed = {segment.value for segment in self.segments}
        if not listed or len(listed) < len(self.segments):
            raise DamageError("it lists no segments, or two with one number")
        half = max((whole(header, "MaximumFractionalValue", 255) + 1) // 2, 1)
        self.least = {"BINARY": 1, "FRACTIONAL": half}.get(kind)
        self.background = whole(header, "PixelPaddingValue", 0) if self.least is None else 0
        frames = FrameTags.of(header)
        self.owners = [_owner(tags, listed) for tags in frames if self.least]
        self.images, planes = list(map(_image, frames)), list(map(_plane, frames))
        self.planes = None if any(one is None for one in planes) else np.array(planes)
        names = "SpacingBetweenSlices", "SliceThickness"
        steps = (abs(frames[0].number("PixelMeasuresSequence", name)) for name in names)
        self.between, self.thickness = (None if step < 1e-6 else step for step in steps)
        self.named = _references(header, self.images)


def _segment(item: Dataset) -> Segment:
    """Some programs leave the label empty, and name a segment only by its coded type."""
    number, description = whole(item, "SegmentNumber"), text(item, "SegmentDescription")
    coded = [text(one, "CodeMeaning") for one in items(item, "SegmentedPropertyTypeCodeSequence")]
    names = labels.full_name(text(item, "SegmentLabel"), description, number), description, *coded
    lab = numbers(item, "RecommendedDisplayCIELabValue")
    colour = labels.from_cielab(lab) if lab is not None and lab.size == 3 else None
    return Segment(number, next(filter(None, names), None), colour)


def _owner(tags: FrameTags, listed: set[int]) -> int:
    found = tags.numbers("SegmentIdentificationSequence", 1, "ReferencedSegmentNumber")
    if found is None and len(listed) > 1:
        raise DamageError("a frame does not say which segment it holds")
    if (number := min(listed) if found is None else int(found[0])) not in listed:
        raise DamageError(f"a frame holds segment {number}, which it does not list")
    return number


def _image(tags: FrameTags) -> tuple[str, int]:
    [image, *_] = tags.items("DerivationImageSequence", "SourceImageSequence") or [Dataset()]
    within = numbers(image, "ReferencedFrameNumber")
    return text(image, "ReferencedSOPInstanceUID"), 1 if within is None else int(within[0])


def _plane(tags: FrameTags) -> np.ndarray | None:
    position, axes, spacing = tags.position(), tags.axes(), tags.spacing()
    if position is None or axes is None or spacing is None:
        return None
    return np.vstack([position, axes * spacing[:, None]])


def _references(header: Dataset, drawn_on: list[tuple[str, int]]) -> References:
    studies = [header, *items(header, "StudiesContainingOtherReferencedInstancesSequence")]
    series = [one for study in studies for one in items(study, "ReferencedSeriesSequence")]
    images = [image for one in series for image in items(one, "ReferencedInstanceSequence")]
    images += items(header, "SourceImageSequence")
    return References(
        text(header, "PatientID"),
        uids(series, "SeriesInstanceUID"),
        uids(images, "ReferencedSOPInstanceUID") | {uid for uid, _ in drawn_on if uid},
        uids([header], "FrameOfReferenceUID"),
    )


@dataclass(frozen=True, eq=False)
class _Placing:
    """For each frame, the index (z, y, x) of its first pixel, and its steps (2, 3) in index.

    `off` is the furthest that a pixel lies from its voxel, in voxels along an axis.
    """

    starts: np.ndarray
    moves: np.ndarray
    off: float = 0.0


def _place(source: Source, seg: _Segmentation) -> tuple[Grid, _Placing]:
    """On the scan's grid if the pixels are its voxels, and else on a grid of their own."""
    onto, drawn = source.onto, labels.where_drawn(source, seg.named)
    if seg.planes is None or (onto and onto.series and not onto.placed):
        return _by_reference(source, seg)
    normal = np.cross(seg.planes[0, 2], seg.planes[0, 1])
    normal /= np.linalg.norm(normal)
    if onto and onto.placed:
        affine = labels.slice_affine(onto)
        found = _placing_on(affine, seg.planes, seg.shape)
        if found and not _is_coarse(seg, found, np.abs(normal @ affine[:, :3]), drawn):
            if found.off > 2 * ROUNDING:
                source.warn(
                    f"is up to {found.off:.2f} voxels off the grid of {source.onto_name}; "
                    "each pixel goes to its nearest voxel."
                )
            return onto.grid, found
    affine, found = _own_affine(source, seg, seg.planes, normal)
    ends = np.r_[found.starts, found.starts + np.subtract(seg.shape, 1) @ found.moves]
    first, (z, y, x) = ends.min(axis=0), (np.ptp(ends, axis=0) + 1).tolist()
    source.check_size(z * y * x)
    full = np.eye(4)
    full[:3] = np.column_stack([affine[:, 2::-1], affine @ [*first, 1]])
    grid = placed(source, np.broadcast_to(np.uint8(0), (1, z, y, x)), full).grid
    return grid, _Placing(found.starts - first, found.moves)


def _placing_on(affine: np.ndarray, planes: np.ndarray, shape: tuple[int, int]) -> _Placing | None:
    """None unless each pixel is a voxel of the endless grid that a 3×4 affine describes."""
    inverse = np.linalg.inv(affine[:, :3]).T
    starts, moves = (planes[:, 0] - affine[:, 3]) @ inverse, planes[:, 1:] @ inverse
    whole_starts, whole_moves = np.rint(starts), np.rint(moves)
    if (whole_moves @ whole_moves.transpose(0, 2, 1) != np.eye(2)).any():
        return None
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape))))
    off = np.abs((starts - whole_starts)[:, None] + corners @ (moves - whole_moves)).max()
    if not off <= NEARLY or np.abs(starts).max() > 2**40:
        return None
    return _Placing(whole_starts.astype(np.int64), whole_moves.astype(np.int64), float(off))


def _is_coarse(seg: _Segmentation, placing: _Placing, rises: np.ndarray, drawn: Drawn) -> bool:
    """Whether each frame stands for several of the scan's slices, and would leave stripes.

    `rises` are the scan's steps at a right angle to the frames. Slices may overlap, so their
    thickness counts only where the UIDs do not vouch for the scan.
    """
    axis = np.abs(placing.moves[0]).sum(axis=0).argmin()
    own = seg.between or (None if drawn is Drawn.ON_IT else seg.thickness)
    if own is None or own < 1.5 * rises[axis]:
        return False
    counts = np.diff(np.unique(placing.starts[:, axis])) * rises[axis] / own
    if not counts.size:
        return drawn is Drawn.BESIDE_IT
    return bool(counts.min() > 0.9 and np.abs(counts - np.rint(counts)).max() < 0.1)


def _own_affine(
    source: Source, seg: _Segmentation, planes: np.ndarray, normal: np.ndarray
) -> tuple[np.ndarray, _Placing]:
    """A grid that holds every frame. The header's two slice steps may be wrong."""
    positions, heights = planes[:, 0], planes[:, 0] @ normal
    low, span = positions[heights.argmin()], np.ptp(heights)
    gaps = np.diff(np.sort(heights))
    gaps = gaps[gaps > ROUNDING * min(np.linalg.norm(planes[0, 1:], axis=1))]
    least = float(gaps.min()) if gaps.size else None
    repeats = least is not None and np.count_nonzero(gaps < 1.05 * least) > 1
    guesses = (least, seg.thickness) if repeats else (seg.thickness, least)
    for step in filter(None, [seg.between, *guesses, not gaps.size]):
        count = round(span / step) if gaps.size else 0
        if gaps.size and (count < 1 or abs(span / step - count) > NEARLY):
            continue
        slanted = (positions[heights.argmax()] - low) / count if count else normal * step
        for onward in (normal * (slanted @ normal), slanted):
            affine = np.column_stack([onward, *planes[0, 1:], low])
            found = _placing_on(affine, planes, seg.shape)
            if found and found.off <= (NEARLY if onward is slanted else ROUNDING):
                return affine, found
    raise source.error(
        "has frames that form no regular grid: they differ in direction or pixel size, or are "
        "unevenly spaced. List the series that it was drawn on, or export it on that series' grid."
    )


def _by_reference(source: Source, seg: _Segmentation) -> tuple[Grid, _Placing]:
    """A radiograph has no position, and its SEG only says which image each frame covers."""
    onto = source.onto
    grid = Grid((1, *seg.shape)) if onto is None else onto.grid
    slices = onto.series.frames if onto and onto.series else ()
    known = {(one.sop_instance, one.number or 1): z for z, one in enumerate(slices)}
    if grid.shape[0] == 1 and len(set(seg.images)) == 1:
        known = {seg.images[0]: 0}
    elif not all(image[0] and image in known for image in seg.images):
        raise source.error(
            "does not say where its frames lie, other than by naming DICOM images. List it as "
            "the label of the series that it was drawn on, or export it again."
        )
    if grid.shape[1:] != seg.shape:
        raise source.error(
            f"gives no position, and its frames differ in size from those of {source.onto_name}. "
            "Export it on the grid of that scan."
        )
    starts = np.array([(known[image], 0, 0) for image in seg.images])
    return grid, _Placing(starts, np.tile([[0, 1, 0], [0, 0, 1]], (len(starts), 1, 1)))


class _Painter:
    """Puts frames onto a grid, and counts the marked voxels that were kept and lost."""

    def __init__(self, source: Source, seg: _Segmentation, grid: Grid, placing: _Placing) -> None:
        self._source, self._seg, self._grid, self._placing = source, seg, grid, placing
        self.kept = self.lost = 0

    def layers(self) -> Scan:
        source, seg, frames = self._source, self._seg, defaultdict(list)
        for index, owner in enumerate(seg.owners):
            frames[owner].append(index)
        segments = labels.renumbered(source, seg.segments)
        layers = Layers(source, self._grid, segments)
        for stored, segment in zip(seg.segments, segments, strict=True):
            parts = list(self._pieces(frames[stored.value]))
            if seg.least != 1 and max((part.max() for _, part in parts), default=0) == 1:
                raise source.error(
                    f"marks {labels.titles([segment])} with 1, which as a fraction is nearly "
                    "nothing. If it is a plain mask, set MaximumFractionalValue to 1."
                )
            layers.add(segment, [(box, part >= seg.least) for box, part in parts])
        return layers.scan()

    def label_map(self) -> Scan:
        seg, (z, y, x) = self._seg, self._grid.shape
        self._source.check_size(z * y * x)
        stored = [one for one in seg.segments if one.value != seg.background]
        segments = labels.renumbered(self._source, stored)
        table = np.zeros(2**16, np.min_scalar_type(max([1, *(one.value for one in segments)])))
        for old, new in zip(stored, segments, strict=True):
            table[old.value % 2**16] = new.value
        voxels = np.zeros((1, z, y, x), table.dtype)
        for box, part in self._pieces(range(seg.pixels.count)):
            values = table[part]
            if (strays := part[(values == 0) & (part != seg.background)]).size:
                raise self._source.damaged(f"it holds the value {strays[0]}, which is no segment's")
            np.copyto(voxels[0][box], values, where=values != 0)
        return Scan(voxels, self._grid, segments=tuple(segments))

    def _pieces(self, indices: Iterable[int]) -> Iterator[Piece]:
        """The frames without their empty margins, and without what lies beyond the grid."""
        seen: dict[bytes, int] = {}
        seg, starts, moves = self._seg, self._placing.starts, self._placing.moves
        for index in indices:
            pixels = seg.pixels.stored(index)[..., 0]
            twin = seen.setdefault(starts[index].tobytes() + moves[index].tobytes(), index)
            if twin != index and not np.array_equal(pixels, seg.pixels.stored(twin)[..., 0]):
                raise self._source.error(
                    f"has two frames, {twin + 1} and {index + 1}, that differ but mark the same "
                    "slice, as for several time points. Export each by itself."
                )
            marked = pixels != seg.background
            if twin != index or not (rows := np.flatnonzero(marked.any(axis=1))).size:
                continue
            columns = np.flatnonzero(marked[rows[0] : rows[-1] + 1].any(axis=0))
            part = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            start = starts[index] + np.array([rows[0], columns[0]]) @ moves[index]
            box, within = _on_grid(part, start, moves[index], self._grid.shape)
            marks = (a >= seg.least if seg.least else a != seg.background for a in (part, within))
            total, kept = map(np.count_nonzero, marks)
            self.kept, self.lost = self.kept + int(kept), self.lost + int(total - kept)
            if within.size:
                yield box, within


def _on_grid(
    pixels: np.ndarray, start: np.ndarray, moves: np.ndarray, shape: tuple[int, ...]
) -> Piece:
    """What lies within a grid of a frame whose first pixel is at the index `start`."""
    corner = np.minimum(start, start + np.subtract(pixels.shape, 1) @ moves)
    down, across = np.abs(moves).argmax(axis=1)
    pixels = pixels[:: moves[0, down], :: moves[1, across]]
    block = np.moveaxis(pixels[None], (1, 2), (down, across))
    low, high = corner.clip(0, shape), (corner + block.shape).clip(0, shape)
    return tuple(map(slice, low, high)), block[tuple(map(slice, low - corner, high - corner))]
