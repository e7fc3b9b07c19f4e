"""Sliding windows: where they lie, and blending their scores onto the file's grid."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from segloader._core.checks import real
from segloader._kernels import stitching as kernels
from segloader.decoding.summary import Summary
from segloader.images.grid import Grid
from segloader.inference.predict.models import Decoder, ScoreError
from segloader.spec.lattice import Lattice, centred_corner

_SIGMA = 1 / 8  # of the window's size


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


class Stitcher:
    """Takes a volume's windows in order, and fills `classes` on the output grid as they come.

    A band is the windows that differ in x alone. After each band a block of the lattice's rows is
    final: it is resampled at once, and its memory goes to the rows of later bands. So the scores
    held are those of the overlap between two layers of windows, and of one band.

    Args:
        windows: The windows on the lattice.
        channels: The number of scores per voxel.
        matrix: 4×4, from an output voxel's index to its position on the lattice, both (z, y, x).
        shape: The output's size, (z, y, x). Its voxels outside the lattice are background.
        paint: For sigmoid channels, (channel, class) in the order in which they are painted.
        probabilities: A float32 array of zeros, (*shape, channels), to fill with the scores.
    """

    def __init__(
        self,
        windows: Windows,
        channels: int,
        matrix: np.ndarray,
        shape: Sequence[int],
        *,
        paint: Sequence[tuple[int, int]] = (),
        probabilities: np.ndarray | None = None,
    ) -> None:
        self._windows, self._channels, self.probabilities = windows, channels, probabilities
        self._paint = np.array(paint, np.int64).reshape(-1, 2)
        self._weights = [windows.weights(axis) for axis in range(3)]
        self._weights[2] = np.repeat(self._weights[2], channels, axis=1)
        # Along z and y, no window after number i touches the voxels before edge i + 1.
        self._edges = [(0, *windows.starts[axis][1:], windows.size[axis]) for axis in (0, 1)]
        self._added = 0

        top = max((number for _, number in paint), default=channels - 1)
        self.classes = np.zeros(tuple(shape), np.min_scalar_type(top))
        if probabilities is None:
            probabilities = np.empty((0, 0, 0, 0), np.float32)
        elif not paint:
            probabilities[..., 0] = 1
        # Without the rounding of a product of affines, equal grids are copied exactly.
        snapped = np.where(np.abs(matrix - matrix.round()) < 1e-9, matrix.round(), matrix)
        # Views with the axes in the lattice's order, so that the inner loop runs along its rows.
        order = np.argsort(np.abs(matrix[:3, :3]).argmax(axis=0), kind="stable").tolist()
        self._matrix = np.ascontiguousarray(snapped[:, [*order, 3]], np.float64)
        self._inverse = np.linalg.inv(self._matrix)
        self._classes = self.classes.transpose(order)
        self._probabilities = probabilities.transpose([*order, 3])

        self._slots, self._opened, count = _assign_slots(windows)
        self._pool = np.empty((count, windows.size[2], channels), np.float32)
        self._flat_pool = self._pool.reshape(count, -1)
        self._winners = np.empty(self._pool.shape[:2], self.classes.dtype)

    @property
    def missing(self) -> int:
        """The number of windows still to come."""
        return len(self._windows) - self._added

    def add(self, scores: np.ndarray) -> None:
        """Take the next window's scores, (*window shape, channels)."""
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
        if ix == count_x - 1:
            self._finish(*self._edges[0][iz : iz + 2], *self._edges[1][iy : iy + 2])

    def _finish(self, z0: int, z1: int, y0: int, y1: int) -> None:
        rows = self._slots[z0:z1, y0:y1].ravel()
        self._check(rows)
        kernels.decide_rows(self._pool, rows, self._paint, self._winners)
        reach = itertools.product((z0 - 1, z1), (y0 - 1, y1), (-1, self._windows.size[2]), (1,))
        corners = np.array(list(reach)) @ self._inverse[:3].T
        box = np.array([np.floor(corners.min(axis=0)), np.ceil(corners.max(axis=0)) + 1])
        kernels.resample_block(
            self._pool,
            self._slots,
            self._winners,
            self._paint,
            (z0, z1, y0, y1),
            self._matrix,
            np.clip(box, 0, self._classes.shape).astype(np.int64),
            self._classes,
            self._probabilities,
        )

    def _check(self, rows: np.ndarray) -> None:
        is_bounded = len(self._paint) or self.probabilities is not None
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


Allocate = Callable[[tuple[int, ...]], np.ndarray]
IN_MEMORY: Allocate = partial(np.zeros, dtype=np.float32)


@dataclass(frozen=True)
class Layout:
    """A case's windows on its lattice. `anchor` is where its file's voxels lie in that space."""

    summary: Summary
    lattice: Lattice
    windows: Windows
    anchor: Grid

    @property
    def matrix(self) -> np.ndarray:
        """4×4, from a voxel's index in the file to its position on the lattice."""
        step = np.array(self.lattice.step)
        to_lattice = np.diag([*(1 / step), 1])
        to_lattice[:3, 3] = (0.5 - np.array(self.lattice.start)) / step - 0.5
        return to_lattice @ np.linalg.solve(self.summary.grid.affine, self.anchor.affine)

    def stitcher(self, decoder: Decoder, allocate: Allocate | None) -> Stitcher:
        """For scores like those that `decoder` has seen. `allocate` gives probabilities room."""
        shape, channels, paint = self.summary.file_grid.shape, decoder.channels, decoder.paint
        room = allocate((*shape, channels)) if allocate else None
        return Stitcher(self.windows, channels, self.matrix, shape, paint=paint, probabilities=room)


def add_to_mean(total: np.ndarray | None, own: np.ndarray, share: float) -> np.ndarray:
    """Add a member's probabilities to an ensemble's mean. Both arrays are used up."""
    own *= share
    if total is not None and total.shape != own.shape:
        raise ScoreError(
            f"One model gives {total.shape[-1]} channels and another {own.shape[-1]}. "
            "End them all alike, with a softmax or with a sigmoid."
        )
    return own if total is None else np.add(total, own, out=total)


def decide(classes: np.ndarray, mean: np.ndarray, paint: Sequence[tuple[int, int]]) -> None:
    """Fill `classes` from an ensemble's mean probabilities."""
    for plane, scores in zip(classes, mean, strict=True):
        plane[...] = 0 if paint else scores.argmax(axis=-1)
        for channel, number in paint:
            plane[scores[..., channel] > 0.5] = number
