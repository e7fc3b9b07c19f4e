"""Where the frames of a SEG lie on a grid: their scan's, or else one of their own."""

import itertools
from dataclasses import dataclass

import numpy as np

from segloader.images.formats.dicom_label_header import Plane
from segloader.images.formats.dicom_label_scan import NEARLY, ROUNDING
from segloader.images.geometry import placed
from segloader.images.grid import Grid
from segloader.images.scan import Source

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


def placing_on(affine: np.ndarray, planes: list[Plane], shape: tuple[int, int]) -> Placing | None:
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
    planes: list[Plane],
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
