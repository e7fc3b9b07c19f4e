"""A DICOM SEG: frames that each hold one segment of one slice, or all of them as a label map."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from pydicom.dataset import Dataset

from segloader.images.formats.dicom.files import DamageError
from segloader.images.formats.dicom.label_header import (
    FramePlane,
    Groups,
    damage_in,
    items,
    numbers,
    text,
    whole,
    whole_file,
)
from segloader.images.formats.dicom.labels import (
    NEARLY,
    ROUNDING,
    Drawn,
    Layers,
    Piece,
    References,
    Slices,
    cut,
    from_cielab,
    renumbered,
    titles,
    uids,
    where_drawn,
)
from segloader.images.formats.dicom.seg_pixels import Pixels
from segloader.images.geometry import placed
from segloader.images.grid import Grid
from segloader.images.scan import Scan, Segment, Source

ALONG_SLICES = np.array([[0, 1, 0], [0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Placing:
    """For each frame, the index (z, y, x) of its first pixel, and its steps (2, 3) in index.

    `off` is the furthest that a pixel lies from its voxel, in voxels along an axis.
    """

    starts: np.ndarray
    moves: np.ndarray
    off: float = 0.0

    def block(self, index: int, pixels: np.ndarray, first: np.ndarray) -> tuple[list, np.ndarray]:
        """A part of a frame, from pixel `first` on, as a corner and a block of the grid."""
        moves = self.moves[index]
        start = self.starts[index] + first @ moves
        corner = np.minimum(start, start + np.subtract(pixels.shape, 1) @ moves)
        down, across = np.abs(moves).argmax(axis=1)
        pixels = pixels[:: moves[0, down], :: moves[1, across]]
        return corner.tolist(), np.moveaxis(pixels[None], (1, 2), (down, across))

    def gaps(self) -> np.ndarray:
        """The slices from each plane that holds a frame to the next."""
        return np.diff(np.unique(self.starts[:, self.axis]))

    @property
    def axis(self) -> int:
        return int(np.abs(self.moves[0]).sum(axis=0).argmin())


def placing_on(
    affine: np.ndarray, planes: list[FramePlane], shape: tuple[int, int]
) -> Placing | None:
    """None unless each pixel is a voxel of the endless grid that a 3×4 affine describes."""
    inverse = np.linalg.inv(affine[:, :3]).T
    starts = (np.array([plane.position for plane in planes]) - affine[:, 3]) @ inverse
    moves = np.array([plane.steps for plane in planes]) @ inverse
    whole_starts, whole_moves = np.rint(starts), np.rint(moves)
    if (whole_moves @ whole_moves.transpose(0, 2, 1) != np.eye(2)).any():
        return None
    corners = np.array(list(itertools.product(*((0, size - 1) for size in shape))))
    off = np.abs((starts - whole_starts)[:, None] + corners @ (moves - whole_moves)).max()
    if not off <= NEARLY or np.abs(starts).max() > 2**40:
        return None
    return Placing(whole_starts.astype(np.int64), whole_moves.astype(np.int64), float(off))


def own_grid(
    source: Source,
    planes: list[FramePlane],
    shape: tuple[int, int],
    between: float | None,
    thickness: float | None,
) -> tuple[Grid, Placing]:
    """The smallest grid that holds every frame. The header's two slice steps may be wrong."""
    normal, positions = planes[0].normal, np.array([plane.position for plane in planes])
    heights = positions @ normal
    low, span = positions[heights.argmin()], np.ptp(heights)
    gaps = np.diff(np.sort(heights))
    gaps = gaps[gaps > ROUNDING * min(np.linalg.norm(planes[0].steps, axis=1))]
    least = float(gaps.min()) if gaps.size else None
    repeats = least is not None and np.count_nonzero(gaps < 1.05 * least) > 1
    steps = [between, *((least, thickness) if repeats else (thickness, least)), not gaps.size]
    for step in filter(None, steps):
        count = round(span / step) if gaps.size else 0
        if gaps.size and (count < 1 or abs(span / step - count) > NEARLY):
            continue
        slanted = (positions[heights.argmax()] - low) / count if count else normal * step
        for onward in (normal * (slanted @ normal), slanted):
            affine = np.column_stack([onward, *planes[0].steps, low])
            found = placing_on(affine, planes, shape)
            if found and found.off <= (NEARLY if onward is slanted else ROUNDING):
                return _enclosing(source, affine, found, shape)
    raise source.error(
        "has frames that form no regular grid: they differ in direction or pixel size, or are "
        "unevenly spaced. List the series that it was drawn on, or export it on that series' grid."
    )


def _enclosing(
    source: Source, affine: np.ndarray, placing: Placing, shape: tuple[int, int]
) -> tuple[Grid, Placing]:
    ends = np.r_[placing.starts, placing.starts + np.subtract(shape, 1) @ placing.moves]
    first, (z, y, x) = ends.min(axis=0), (np.ptp(ends, axis=0) + 1).tolist()
    source.check_size(z * y * x)
    full = np.eye(4)
    full[:3] = np.column_stack([affine[:, 2::-1], affine @ [*first, 1]])
    grid = placed(source, np.broadcast_to(np.uint8(0), (1, z, y, x)), full).grid
    return grid, Placing(placing.starts - first, placing.moves)


@dataclass(frozen=True)
class _Frame:
    segment: int | None  # None in a label map
    plane: FramePlane | None
    image: tuple[str, int] | None  # the UID and the frame's number of what it was drawn on


@dataclass(frozen=True)
class _Contents:
    """`least` is the lowest pixel value within a segment; None for a label map."""

    segments: list[Segment]
    frames: list[_Frame]
    pixels: Pixels
    least: int | None
    background: int
    between: float | None
    thickness: float | None
    named: References


def read(source: Source) -> Scan:
    with damage_in(source):
        seg = _contents(source, whole_file(source))
    grid, placing = _place(source, seg)
    painter = _Painter(source, seg, grid, placing)
    scan = painter.label_map() if seg.least is None else painter.layers()
    if painter.lost and not painter.kept:
        raise source.error(
            f"does not overlap {source.onto_name} in space. Check that they belong together."
        )
    if painter.lost and not source.resample:
        source.doubt(
            f"has {painter.lost:,} marked voxels beyond {source.onto_name}, which are cut off. "
            "Check that the scan is whole."
        )
    if source.onto is not None and grid is source.onto.grid:
        return replace(scan, ndim=source.onto.ndim, placed=source.onto.placed)
    return scan if seg.frames[0].plane else replace(scan, ndim=2, placed=False)


def _contents(source: Source, header: Dataset) -> _Contents:
    pixels, kind = Pixels(source, header), text(header, "SegmentationType")
    if kind not in ("BINARY", "FRACTIONAL", "LABELMAP"):
        raise DamageError(f"its type is {kind[:20]!r}, not BINARY, FRACTIONAL or LABELMAP")
    if "TotalPixelMatrixRows" in header:
        raise source.error(
            "holds tiles of a whole-slide image, which segloader does not read. "
            "Export the regions that you need as pictures."
        )
    segments = list(map(_segment, items(header, "SegmentSequence")))
    listed = {segment.value for segment in segments}
    if not segments or len(listed) < len(segments):
        raise DamageError("it lists no segments, or two with one number")
    if len(groups := Groups.of(header)) != pixels.count:
        raise DamageError(f"it describes {len(groups):,} frames, but holds {pixels.count:,}")
    frames = [_frame(one, None if kind == "LABELMAP" else listed) for one in groups]
    half = max((whole(header, "MaximumFractionalValue", 255) + 1) // 2, 1)
    steps = [
        groups[0].numbers("PixelMeasuresSequence", name, 1)
        for name in ("SpacingBetweenSlices", "SliceThickness")
    ]
    between, thickness = (None if s is None or abs(s[0]) < 1e-6 else abs(s[0]) for s in steps)
    return _Contents(
        segments,
        frames,
        pixels,
        {"BINARY": 1, "FRACTIONAL": half}.get(kind),
        whole(header, "PixelPaddingValue", 0),
        between,
        thickness,
        _references(header, frames),
    )


def _segment(item: Dataset) -> Segment:
    """Some programs leave the label empty, and name a segment only by its coded type."""
    coded = [text(one, "CodeMeaning") for one in items(item, "SegmentedPropertyTypeCodeSequence")]
    names = text(item, "SegmentLabel"), text(item, "SegmentDescription"), *coded
    lab = numbers(item, "RecommendedDisplayCIELabValue")
    colour = from_cielab(lab) if lab is not None and lab.size == 3 else None
    return Segment(whole(item, "SegmentNumber"), next(filter(None, names), None), colour)


def _frame(groups: Groups, listed: set[int] | None) -> _Frame:
    number = None
    if listed is not None:
        found = groups.numbers("SegmentIdentificationSequence", "ReferencedSegmentNumber", 1)
        if found is None and len(listed) > 1:
            raise DamageError("a frame does not say which segment it holds")
        if (number := min(listed) if found is None else int(found[0])) not in listed:
            raise DamageError(f"a frame holds segment {number}, which it does not list")
    image = None
    if sources := groups.items("DerivationImageSequence", "SourceImageSequence"):
        within = numbers(sources[0], "ReferencedFrameNumber")
        uid = text(sources[0], "ReferencedSOPInstanceUID")
        image = (uid, 1 if within is None else int(within[0])) if uid else None
    return _Frame(number, groups.plane(), image)


def _references(header: Dataset, frames: list[_Frame]) -> References:
    studies = [header, *items(header, "StudiesContainingOtherReferencedInstancesSequence")]
    series = [one for study in studies for one in items(study, "ReferencedSeriesSequence")]
    images = [image for one in series for image in items(one, "ReferencedInstanceSequence")]
    return References(
        uids(series, "SeriesInstanceUID"),
        uids([*images, *items(header, "SourceImageSequence")], "ReferencedSOPInstanceUID")
        | {frame.image[0] for frame in frames if frame.image},
        uids([header], "FrameOfReferenceUID"),
    )


def _place(source: Source, seg: _Contents) -> tuple[Grid, Placing]:
    """On the scan's grid if the pixels are its voxels, and else on a grid of their own."""
    onto, shape = source.onto, seg.pixels.shape
    slices = None if onto is None else Slices(onto)
    drawn = Drawn.UNKNOWN if slices is None else where_drawn(source, seg.named, slices)
    planes = [frame.plane for frame in seg.frames if frame.plane]
    if len(planes) < len(seg.frames) or (slices and slices.frames and not slices.scan.placed):
        return _by_reference(source, seg)
    if slices and slices.scan.placed and (found := placing_on(slices.affine, planes, shape)):
        step = abs(slices.affine[:, found.axis] @ planes[0].normal)
        if not _is_coarse(seg, found.gaps(), step, drawn):
            if found.off > 2 * ROUNDING:
                source.doubt(
                    f"is up to {found.off:.2f} voxels off the grid of {source.onto_name}; "
                    "that is ignored."
                )
            return slices.scan.grid, found
    return own_grid(source, planes, shape, seg.between, seg.thickness)


def _is_coarse(seg: _Contents, gaps: np.ndarray, step: float, drawn: Drawn) -> bool:
    """Whether each frame stands for several of the scan's slices, and would leave stripes.

    Slices may overlap, so their thickness counts only where the UIDs do not vouch for the scan.
    """
    own = seg.between or (None if drawn is Drawn.ON_IT else seg.thickness)
    if own is None or own < 1.5 * step:
        return False
    if not gaps.size:
        return drawn is Drawn.BESIDE_IT
    counts = gaps * step / own
    return bool(counts.min() > 0.9 and np.abs(counts - np.rint(counts)).max() < 0.1)


def _by_reference(source: Source, seg: _Contents) -> tuple[Grid, Placing]:
    """A radiograph has no position, and its SEG only says which image each frame covers."""
    onto, count = source.onto, len(seg.frames)
    grid = Grid((1, *seg.pixels.shape)) if onto is None else onto.grid
    slices = onto.series.frames if onto and onto.series else ()
    known = {(one.sop_instance, one.number or 1): z for z, one in enumerate(slices)}
    images = [frame.image for frame in seg.frames]
    if grid.shape[0] == 1 and len(set(images)) == 1:
        levels = [0] * count
    elif all(image in known for image in images):
        levels = [known[image] for image in images if image]
    else:
        raise source.error(
            "does not say where its frames lie, other than by naming DICOM images. List it as "
            "the label of the series that it was drawn on, or export it again."
        )
    if grid.shape[1:] != seg.pixels.shape:
        raise source.error(
            f"gives no position, and its frames differ in size from those of {source.onto_name}. "
            "Export it on the grid of that scan."
        )
    return grid, Placing(np.outer(levels, [1, 0, 0]), np.tile(ALONG_SLICES, (count, 1, 1)))


class _Painter:
    """Puts frames onto a grid, and counts the marked voxels that were kept and lost."""

    def __init__(self, source: Source, seg: _Contents, grid: Grid, placing: Placing) -> None:
        self._source, self._seg, self._grid, self._placing = source, seg, grid, placing
        self.kept = self.lost = 0

    def layers(self) -> Scan:
        seg, frames, faint = self._seg, defaultdict(list), []
        for index, frame in enumerate(seg.frames):
            frames[frame.segment].append(index)
        segments = renumbered(self._source, seg.segments)
        layers = Layers(self._source, self._grid, segments)
        for stored, segment in zip(seg.segments, segments, strict=True):
            pieces = [(box, part >= seg.least) for box, part in self._pieces(frames[stored.value])]
            if pieces and not any(mask.any() for _, mask in pieces):
                faint.append(segment)
            layers.add(segment, pieces)
        if faint and seg.least != 1:
            self._source.doubt(
                f"has fractions of {titles(faint)} that never reach a half, and so mark no voxel."
            )
        return layers.scan()

    def label_map(self) -> Scan:
        seg, (z, y, x) = self._seg, self._grid.shape
        self._source.check_size(z * y * x)
        stored = [one for one in seg.segments if one.value != seg.background]
        segments = renumbered(self._source, stored)
        table = np.zeros(2**16, np.min_scalar_type(max([1, *(one.value for one in segments)])))
        for old, new in zip(stored, segments, strict=True):
            table[old.value % 2**16] = new.value
        voxels = np.zeros((1, z, y, x), table.dtype)
        for box, part in self._pieces(range(len(seg.frames)), seg.background):
            values = table[part]
            if (strays := part[(values == 0) & (part != seg.background)]).size:
                raise self._source.damaged(f"it holds the value {strays[0]}, which is no segment's")
            np.copyto(voxels[0][box], values, where=values != 0)
        return Scan(voxels, self._grid, segments=tuple(segments))

    def _pieces(self, indices: Iterable[int], background: int = 0) -> Iterator[Piece]:
        """The frames without their empty margins, and without what lies beyond the grid."""
        seen: dict[bytes, int] = {}
        least = self._seg.least
        for index in indices:
            pixels = self._seg.pixels.frame(index)
            place = self._placing.starts[index].tobytes() + self._placing.moves[index].tobytes()
            if (twin := seen.setdefault(place, index)) != index:
                if not np.array_equal(pixels, self._seg.pixels.frame(twin)):
                    raise self._source.error(
                        f"has two frames, {twin + 1} and {index + 1}, that differ but mark the "
                        "same slice, as for several time points. Export each by itself."
                    )
                continue
            marked = pixels != background
            rows = np.flatnonzero(marked.any(axis=1))
            if not rows.size:
                continue
            columns = np.flatnonzero(marked[rows[0] : rows[-1] + 1].any(axis=0))
            part = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            corner, block = self._placing.block(index, part, np.array([rows[0], columns[0]]))
            piece = cut(corner, block, self._grid.shape)
            total, kept = (
                np.count_nonzero(one != background if least is None else one >= least)
                for one in (block, piece[1] if piece else block[:0])
            )
            self.kept, self.lost = self.kept + int(kept), self.lost + int(total - kept)
            if piece:
                yield piece
