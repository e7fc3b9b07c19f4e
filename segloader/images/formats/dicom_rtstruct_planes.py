"""How the planes of a structure's outlines lie among a scan's slices."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from segloader.images.formats.dicom_label_layers import Piece
from segloader.images.formats.dicom_label_scan import NEARLY
from segloader.images.formats.dicom_rtstruct_filling import Outline, filled

_SAME_PLANE = 0.1  # of a slice's step
_ROUNDED = 0.06  # mm: some programs keep one decimal
_WIDEST = 4  # times the usual gap: planes that are further apart have nothing between them


@dataclass(frozen=True, eq=False)
class Stack:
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

    def _levels(self) -> Iterator[np.ndarray]:
        axis = self.axis
        return (np.concatenate([one.points[:, axis] for one in plane]) for plane in self.planes)

    def gaps_in_slices(self) -> np.ndarray:
        return np.diff(self.heights) / self.step

    def on_slices(self, trusted: bool) -> bool:
        """Whether each plane is a slice. More leeway is given if the UIDs vouch for the scan."""
        leeway = NEARLY if trusted else min(max(_SAME_PLANE, _ROUNDED / self.step), NEARLY)
        levels = list(self._levels())
        return len({round(level[0]) for level in levels}) == len(levels) and all(
            np.abs(level - round(level[0])).max() <= leeway for level in levels
        )

    def leaves(self, shape: tuple[int, ...], *, sideways: bool) -> bool:
        """Whether an outline lies beyond the first or last slice, or else beyond their edges."""
        points = np.concatenate([one.points for plane in self.planes for one in plane])
        margin = np.where(np.arange(3) == self.axis, 0.5, 1.5 if sideways else np.inf)
        return bool(((points < -margin) | (points > np.subtract(shape, 1) + margin)).any())

    def slice_by_slice(self, shape: tuple[int, ...]) -> list[Piece]:
        levels = (round(level[0]) for level in self._levels())
        return [
            self._piece(plane, level, shape)
            for plane, level in zip(self.planes, levels, strict=True)
            if 0 <= level < shape[self.axis]
        ]

    def by_nearest_plane(self, shape: tuple[int, ...], gap: float | None) -> list[Piece]:
        """Each plane stands for a slab, and holds the voxels whose centres lie in that slab."""
        pieces, axis = [], self.axis
        for plane, height, (low, high) in zip(
            self.planes, self.heights, self._slabs(gap or self.step), strict=True
        ):
            levels = np.concatenate([one.points[:, axis] for one in plane])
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


def stacks_of(outlines: list[Outline], affine: np.ndarray) -> list[Stack]:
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
        own = [
            Outline((one.points - origin) @ inverse.T, one.toggles)
            for (_, one), fit in zip(left, fits, strict=True)
            if fit
        ]
        left = [pair for pair, fit in zip(left, fits, strict=True) if not fit]
        heights = np.array([one.points.mean(axis=0) @ rise for one in own])
        order = np.argsort(heights, kind="stable")
        apart = np.diff(heights[order]) > min(_SAME_PLANE * step, 0.2)
        groups = np.split(order, np.flatnonzero(apart) + 1)
        planes = [[own[index] for index in group] for group in groups]
        levels = np.array([heights[group].mean() for group in groups])
        stacks.append(Stack(planes, levels, rise, inverse @ normal, is_flat))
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
    if spreads[nearest] <= 2 * _ROUNDED:
        return normals[nearest]
    return facing / area


def usual_gap(stacks: list[Stack]) -> float | None:
    """The millimetres between the slices that were drawn on, if any structure shows it."""
    gaps = [np.sort(np.diff(stack.heights)) for stack in stacks if len(stack.heights) > 1]
    return min((float(own[(len(own) - 1) // 2]) for own in gaps), default=None)
