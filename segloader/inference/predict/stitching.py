"""Sliding windows: where they lie, and blending their scores onto the file's grid."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from segloader._core.checks import real
from segloader._kernels import stitching as kernels
from segloader.decoding.summary import Summary
from segloader.images.grid import Grid
from segloader.inference.predict.models import Decoder, ScoreError
from segloader.spec.lattice import Lattice, centred_corner

_SIGMA = 1 / 8  # of the window's size

Allocate = Callable[[tuple[int, ...]], np.ndarray]
IN_MEMORY: Allocate = partial(np.zeros, dtype=np.float32)


@dataclass(frozen=True)
class Windows:
    """Windows of one shape that cover a lattice, numbered with x fastest.

    Attributes:
        size: The lattice's size, (z, y, x).
        shape: A window's size, (z, y, x); z is 1 for 2D windows.
        starts: For each axis, the windows' first voxels; negative where a window is padded.
    """

    size: tuple[int, ...]
    shape: tuple[int, ...]
    starts: tuple[tuple[int, ...], ...]

    @classmethod
    def covering(cls, size: Sequence[int], shape: Sequence[int], overlap: float) -> "Windows":
        """Spread the fewest windows evenly so that neighbours share at least `overlap`."""
        starts = tuple(_starts(n, w, overlap) for n, w in zip(size, shape, strict=True))
        return cls(tuple(size), tuple(shape), starts)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of windows along each axis."""
        return tuple(len(starts) for starts in self.starts)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def corner(self, number: int) -> tuple[int, ...]:
        """A window's first voxel."""
        places = np.unravel_index(number, self.counts)
        return tuple(starts[place] for starts, place in zip(self.starts, places, strict=True))

    def weights(self, axis: int) -> np.ndarray:
        """The Gaussian weights along one axis, (windows, width), summing to 1 at every voxel.

        A window's weight is the product over the axes. As the windows form a full grid, those
        products sum to 1 too, and no volume of summed weights is needed.
        """
        width, starts = self.shape[axis], np.array(self.starts[axis])
        offsets = np.arange(width)
        bell = np.exp(-0.5 * ((offsets - (width - 1) / 2) / (_SIGMA * width)) ** 2)
        voxels = starts[:, None] - starts[0] + offsets
        total = np.bincount(voxels.ravel(), np.tile(bell, len(starts)))
        return (bell / total[voxels]).astype(np.float32)


def checked_overlap(overlap: float) -> float:
    if not 0 <= real("overlap", overlap) < 1:
        raise ValueError(f"overlap must be at least 0 and below 1, not {overlap!r}")
    return float(overlap)


def _starts(size: int, width: int, overlap: float) -> tuple[int, ...]:
    if size <= width:
        return (centred_corner(size, width),)
    stride = max(1, math.floor(width * (1 - overlap) + 1e-9))
    steps = math.ceil((size - width) / stride)
    return tuple(step * (size - width) // steps for step in range(steps + 1))


_LARGEST = np.finfo(np.float32).max
_ROUNDING = 0.01  # by which a half-precision model's probabilities may pass 0 or 1


class Block(NamedTuple):
    """A finished box of the output. A box is an array (2, 3): its start and its stop, (z, y, x).

    `tally` has the numerator and denominator of each class's or region's expected Dice, (2, n).
    """

    box: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray | None
    tally: np.ndarray


def confidence_of(tally: np.ndarray) -> float:
    """The mean Dice that the probabilities expect of the prediction, were they calibrated.

    What is not predicted at all counts as 0, as a model is often sure of what it misses.
    """
    return round(float(np.mean(tally[0] / tally[1].clip(1))), 4) if tally.size else math.nan


def reach_of(boxes: np.ndarray, matrix: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """For each box of the output, the box of the lattice from which it is interpolated."""
    start, last, linear = boxes[:, 0], boxes[:, 1] - 1, matrix[:3, :3].T
    slack = 1e-6 * (matrix[:3] % 1).any(axis=1)  # where rounding may reach one voxel further
    centre, half = (start + last) / 2 @ linear + matrix[:3, 3], (last - start) / 2 @ abs(linear)
    ends = np.stack([np.floor(centre - half - slack), np.ceil(centre + half + slack)], axis=1)
    return ends.clip(0, np.subtract(size, 1)).astype(np.int64) + np.array([[0], [1]])


class Stitcher:
    """Takes a lattice's windows in order, and gives each box of the output once it is final.

    A band is the windows that differ in x alone. After each band some of the lattice's rows are
    final: they are resampled at once, and their memory goes to the rows of later bands. So the
    scores held are those of the overlap between two layers of windows, and of one band.

    Args:
        windows: The windows on the lattice.
        channels: The number of scores per voxel.
        matrix: 4×4, from an output voxel's index to its position on the lattice, both (z, y, x).
        boxes: The parts of the output, (boxes, 2, 3). Voxels outside the lattice are background.
        paint: For sigmoid channels, (channel, class) in the order in which they are painted.
        allocate: Gives zeros for a box's probabilities, (z, y, x, channels), if they are wanted.
        overhang: How many voxels further the lattice counts before and after each axis, (2, 3).
    """

    def __init__(
        self,
        windows: Windows,
        channels: int,
        matrix: np.ndarray,
        boxes: np.ndarray,
        paint: Sequence[tuple[int, int]] = (),
        allocate: Allocate | None = None,
        overhang: ArrayLike = 0,
    ) -> None:
        self._overhang = np.full((2, 3), overhang, np.int64)
        self._windows, self._channels, self._allocate = windows, channels, allocate
        self._paint = np.array(paint, np.int64).reshape(-1, 2)
        self._weights = [windows.weights(axis) for axis in range(3)]
        self._weights[2] = np.repeat(self._weights[2], channels, axis=1)
        # Along z and y, no window after number i touches the voxels before edge i + 1.
        self._edges = [
            (0, *(max(start, 0) for start in windows.starts[axis][1:]), windows.size[axis])
            for axis in (0, 1)
        ]
        self._added = 0

        self._boxes, self._reach = boxes, reach_of(boxes, matrix, windows.size)
        # Each voxel of the lattice is tallied for the box in which its centre lies.
        centre = (boxes.mean(axis=1) - 0.5) @ matrix[:3, :3].T + matrix[:3, 3]
        half = np.ptp(boxes, axis=1) / 2 @ abs(matrix[:3, :3].T)
        own = np.ceil(np.stack([centre - half, centre + half], axis=1) - 1e-4).astype(np.int64)
        self._own = own.clip(self._reach[:, :1], self._reach[:, 1:])
        self._open: dict[int, Block] = {}
        # The kernel gets the axes in the lattice's order, so that it runs along the pool's rows.
        self._order = np.argsort(np.abs(matrix[:3, :3]).argmax(axis=0), kind="stable").tolist()
        self._matrix = np.ascontiguousarray(matrix[:, [*self._order, 3]], np.float64)
        self._inverse = np.linalg.inv(self._matrix)

        top = max((number for _, number in paint), default=channels - 1)
        self._slots, self._opened, count = _assign_slots(windows)
        self._pool = np.empty((count, windows.size[2], channels), np.float32)
        self._flat_pool = self._pool.reshape(count, -1)
        self._winners = np.empty(self._pool.shape[:2], np.min_scalar_type(top))

    @property
    def missing(self) -> int:
        """The number of windows still to come."""
        return len(self._windows) - self._added

    def add(self, scores: np.ndarray) -> list[Block]:
        """Take the next window's scores, (*window shape, channels). Returns what is now final."""
        _, count_y, count_x = self._windows.counts
        band, ix = divmod(self._added, count_x)
        iz, iy = divmod(band, count_y)
        if ix == 0:
            kernels.clear(self._flat_pool, self._opened[band])
        starts, weights = self._windows.starts, self._weights
        kernels.accumulate(
            self._flat_pool,
            self._slots,
            np.ascontiguousarray(scores, np.float32).reshape(*self._windows.shape[:2], -1),
            (starts[0][iz], starts[1][iy], starts[2][ix] * self._channels),
            weights[0][iz],
            weights[1][iy],
            weights[2][ix],
        )
        self._added += 1
        if ix < count_x - 1:
            return []
        return self._finish(*self._edges[0][iz : iz + 2], *self._edges[1][iy : iy + 2])

    def _finish(self, z0: int, z1: int, y0: int, y1: int) -> list[Block]:
        if not (rows := self._slots[z0:z1, y0:y1].ravel()).size:
            return []
        self._check(rows)
        kernels.decide_rows(self._pool, rows, self._paint, self._winners)
        ends = np.array([(z0 - 1, y0 - 1, -1), (z1, y1, self._windows.size[2])])
        reach = itertools.product(*(ends + self._overhang * [[-1], [1]]).T, (1,))
        corners = np.array(list(reach)) @ self._inverse[:3].T
        touched = np.array([np.floor(corners.min(axis=0)), np.ceil(corners.max(axis=0)) + 1])
        low, high, order = self._reach[:, 0, :2], self._reach[:, 1, :2], self._order
        met = np.flatnonzero(((low < (z1, y1)) & (high > (z0, y0))).all(axis=1))
        for number in met.tolist():
            box, classes, probabilities, tally = self._open.get(number) or self._begin(number)
            (za, ya, xa), (zb, yb, xb) = self._own[number].tolist()
            own = self._slots[max(z0, za) : min(z1, zb), max(y0, ya) : min(y1, yb)]
            kernels.tally_rows(self._pool, own.flatten(), xa, xb, tally)
            if probabilities is None:
                probabilities = np.empty((0, 0, 0, 0), np.float32)
            start, matrix = box[0, order], self._matrix.copy()
            matrix[:, 3] = matrix @ [*start, 1]
            kernels.resample_block(
                self._pool,
                self._slots,
                self._winners,
                self._paint,
                (z0, z1, y0, y1),
                matrix,
                self._overhang,
                np.clip(touched - start, 0, box[1, order] - start).astype(np.int64),
                classes.transpose(order),
                probabilities.transpose([*order, 3]),
            )
        return [self._open.pop(number) for number in met[(high[met] <= (z1, y1)).all(axis=1)]]

    def _begin(self, number: int) -> Block:
        box = self._boxes[number]
        classes, probabilities = np.zeros(box[1] - box[0], self._winners.dtype), None
        if self._allocate:
            probabilities = self._allocate((*classes.shape, self._channels))
            if not len(self._paint):
                probabilities[..., 0] = 1
        tally = np.zeros((2, self._channels - (not len(self._paint))))
        return self._open.setdefault(number, Block(box, classes, probabilities, tally))

    def _check(self, rows: np.ndarray) -> None:
        is_bounded = len(self._paint) or self._allocate is not None
        low, high = (-_ROUNDING, 1 + _ROUNDING) if is_bounded else (-_LARGEST, _LARGEST)
        if not kernels.count_outside(self._flat_pool, rows, np.float32(low), np.float32(high)):
            return
        if kernels.count_outside(self._flat_pool, rows, -_LARGEST, _LARGEST):
            raise ScoreError("The model's output holds NaN or infinity. Did its training diverge?")
        raise ScoreError(
            "The model's output is not between 0 and 1, and probabilities are needed here. "
            "If it gives logits, pass from_logits=True."
        )


def _assign_slots(windows: Windows) -> tuple[np.ndarray, list[np.ndarray], int]:
    """Give each row of the lattice a place in the pool that is its own while it is needed.

    Returns the places (z, y), those that each band is the first to touch, and their number.
    """
    first, last = [], []
    for axis in (0, 1):
        starts, voxels = np.array(windows.starts[axis]), np.arange(windows.size[axis])
        first.append(np.searchsorted(starts + windows.shape[axis], voxels, side="right"))
        # A row is interpolated with the next one, so it stays until that one is final.
        last.append(np.searchsorted(starts, voxels + 1, side="right") - 1)
    count_z, count_y, _ = windows.counts

    def rows_by_band(z: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
        bands = (z[:, None] * count_y + y).ravel()
        ends = np.cumsum(np.bincount(bands, minlength=count_z * count_y))
        return np.split(np.argsort(bands, kind="stable"), ends[:-1])

    slots = np.empty(windows.size[0] * windows.size[1], np.int64)
    free, count, opened = np.empty(0, np.int64), 0, []
    for new, done in zip(rows_by_band(*first), rows_by_band(*last), strict=True):
        lacking = max(0, len(new) - len(free))
        free = np.concatenate([free, np.arange(count, count + lacking)])
        count += lacking
        slots[new] = free[: len(new)]
        opened.append(slots[new])
        free = np.concatenate([free[len(new) :], slots[done]])
    return slots.reshape(windows.size[:2]), opened, count


@dataclass(frozen=True)
class Sweep:
    """Some boxes of a file's grid, and the part of the lattice and its windows that they need.

    Attributes:
        matrix: 4×4, from a voxel's index in the file to its position in that part.
        first, counts: The first window's place among all the lattice's, and how many those are.
    """

    boxes: np.ndarray
    windows: Windows
    matrix: np.ndarray
    first: tuple[int, ...]
    counts: tuple[int, ...]
    overhang: np.ndarray

    def numbers(self, start: int, stop: int) -> list[int]:
        """What these of its windows are numbered among all the lattice's."""
        own = np.unravel_index(range(start, min(stop, len(self.windows))), self.windows.counts)
        places = tuple(np.array(own) + np.array(self.first)[:, None])
        return np.ravel_multi_index(places, self.counts).tolist()

    def stitcher(self, decoder: Decoder, allocate: Allocate | None) -> Stitcher:
        """For scores like those that `decoder` has seen."""
        channels, paint = decoder.channels, decoder.paint
        return Stitcher(
            self.windows, channels, self.matrix, self.boxes, paint, allocate, self.overhang
        )


@dataclass(frozen=True)
class Layout:
    """A case's windows on its lattice. `anchor` is where its file's voxels lie in that space."""

    summary: Summary
    lattice: Lattice
    windows: Windows
    anchor: Grid

    @cached_property
    def matrix(self) -> np.ndarray:
        """4×4, from a voxel's index in the file to its position on the lattice."""
        step = np.array(self.lattice.step)
        to_lattice = np.diag([*(1 / step), 1])
        to_lattice[:3, 3] = (0.5 - np.array(self.lattice.start)) / step - 0.5
        matrix = to_lattice @ np.linalg.solve(self.summary.grid.affine, self.anchor.affine)
        # Without the rounding of a product of affines, equal grids are copied exactly.
        return np.where(np.abs(matrix - matrix.round()) < 1e-9, matrix.round(), matrix)

    @cached_property
    def overhang(self) -> np.ndarray:
        """The `Stitcher`'s. A pyramid's level may stop short of the finest, by under two voxels."""
        start, grid = np.array(self.lattice.start), self.summary.grid
        stop = start + np.multiply(self.lattice.shape, self.lattice.step)
        return 2 * self.summary.in_place * np.array([start < 1e-6, stop + 1e-6 > grid.shape])

    def sweep(self, boxes: np.ndarray | None = None) -> Sweep:
        """For these boxes; or for the whole file as one box, with every window.

        A voxel gets all the windows that cover it, so its scores are the same in any sweep.
        """
        windows, matrix = self.windows, self.matrix.copy()
        if boxes is None:
            whole = np.array([[(0, 0, 0), self.summary.file_grid.shape]])
            return Sweep(whole, windows, matrix, (0, 0, 0), windows.counts, self.overhang)
        reach = reach_of(boxes, matrix, windows.size)
        low, high = reach[:, 0].min(axis=0).tolist(), reach[:, 1].max(axis=0).tolist()
        first, starts = [], []
        for own, width, a, b in zip(windows.starts, windows.shape, low, high, strict=True):
            first.append(bisect_right(own, a - width))
            starts.append(tuple(start - a for start in own[first[-1] : bisect_left(own, b)]))
        matrix[:3, 3] -= low
        part = Windows(tuple(np.subtract(high, low).tolist()), windows.shape, tuple(starts))
        return Sweep(boxes, part, matrix, tuple(first), windows.counts, self.overhang)


def add_to_mean(total: np.ndarray | None, own: np.ndarray, share: float) -> np.ndarray:
    """Add a member's probabilities to an ensemble's mean. Both arrays are used up."""
    own *= share
    if total is not None and total.shape != own.shape:
        raise ScoreError(
            f"One model gives {total.shape[-1]} channels and another {own.shape[-1]}. "
            "End them all alike, with a softmax or with a sigmoid."
        )
    return own if total is None else np.add(total, own, out=total)


def decide(block: Block, mean: np.ndarray, paint: Sequence[tuple[int, int]]) -> None:
    """Fill the block's classes and tally from an ensemble's mean probabilities."""
    block.tally[...], (_, height, width, _) = 0, mean.shape
    for plane, scores in zip(block.classes, mean, strict=True):
        kernels.tally_rows(np.ascontiguousarray(scores), np.arange(height), 0, width, block.tally)
        plane[...] = 0 if paint else scores.argmax(axis=-1)
        for channel, number in paint:
            plane[scores[..., channel] > 0.5] = number
