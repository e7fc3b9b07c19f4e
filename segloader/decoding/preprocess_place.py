"""Telling whether an image of a new size still shows its anatomy where its header says.

The measure is a misfit: the share of the new image's variance that no function of the old values
at the same places explains. A filter raises it everywhere, so the header's claim is compared with
rival alignments. It is false if one of them fits far better and lies a voxel or more away.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import ndimage, signal

from segloader.decoding.alignment import same_box
from segloader.images.scan import Scan

_SAMPLES = 4000
_FEWEST = 64  # samples; on fewer, some rival would fit by chance
_GROUPS = 32  # straight pieces that stand for any curve from old values to new
_EXACT = 1e-9
_CLOSE = 0.1  # the misfit that another interpolation may account for
_UNRELATED = 0.8
_APART = 0.9  # voxels of the coarser grid
_CORRELATED = 96  # voxels along an axis, at most, in the search for a crop's place


def keeps_its_place(before: Scan, after: Scan, *, strict: bool = False) -> bool | None:
    """Whether the first channel of `after` lies where that of `before` does; None if probably.

    Whole voxels cut or added, or a resampling of the same box, are believed unless a rival fits
    better. Anything else must also be borne out by the voxels; with `strict`, all must, closely.
    """
    old, new = before.voxels[0], after.voxels[0]
    claim = np.linalg.solve(before.grid.affine, after.grid.affine)[:3]
    if len(old) == len(new) == 1:
        claim[0] = 1, 0, 0, 0
    boxed = same_box(after.grid, before.grid)
    believed = not strict and (boxed or _is_whole(claim))
    fit = _Fit(old, new)
    misfit = fit.misfit(claim)
    if misfit < _EXACT or fit.is_padded_copy(claim):
        return True
    is_plain = boxed and (misfit < _CLOSE or old.shape == new.shape)
    if is_plain and min(map(fit.misfit, _turns(old, new)), default=1) >= misfit / 2:
        return True
    if len(fit.values) < _FEWEST:
        return believed or misfit < _CLOSE
    start = min([claim, *_crops(old, new), *_turns(old, new)], key=fit.misfit)
    best = fit.improved(start)
    elsewhere, rival = fit.apart(claim, best) > _APART, fit.misfit(best)
    if elsewhere and rival < min(misfit / 2, _CLOSE):
        return False
    closest = min(misfit, fit.misfit(claim, binned=True), misfit if elsewhere else rival)
    if closest < _CLOSE:
        return True
    if believed:  # but an edge filter, say, leaves nothing by which to see that a crop is misplaced
        return True if boxed or closest <= _UNRELATED else None
    return False if strict or closest > _UNRELATED or (elsewhere and rival < misfit / 2) else None


class _Fit:
    """Samples of the new image. A matrix (3, 4) takes their indices to places in the old one."""

    def __init__(self, old: np.ndarray, new: np.ndarray) -> None:
        chosen = np.random.default_rng(0).choice(new.size, min(new.size, _SAMPLES), replace=False)
        index = np.unravel_index(np.sort(chosen), new.shape)
        self.old, self.shape = old, np.array(new.shape)
        self.points = np.array([*index, np.ones(len(chosen))])
        self.values = new[index].astype(np.float64)

    def misfit(self, matrix: np.ndarray, *, binned: bool = False) -> float:
        """By nearest voxel or linearly; or `binned`, by the mean over each new voxel's extent."""
        if not (total := _spread(self.values)):
            return 0.0
        places, inside = self._places(matrix)
        places = places[:, inside]
        if binned:
            offsets = (
                np.array(list(itertools.product((-1 / 3, 0, 1 / 3), repeat=3))) @ matrix[:, :3].T
            )
            seen = [np.mean([self._seen(places + each[:, None], 0) for each in offsets], axis=0)]
        else:
            seen = [self._seen(places, order) for order in (0, 1)]
        left = min(_unexplained(each, self.values[inside]) for each in seen)
        return (left + _spread(self.values[~inside])) / total  # padding has one value

    def is_padded_copy(self, matrix: np.ndarray) -> bool:
        """Whether the part inside the old image fits exactly, whatever lies round it."""
        places, inside = self._places(matrix)
        values = self.values[inside]
        left = _unexplained(self._seen(places[:, inside], 0), values)
        return len(values) >= _FEWEST and left < _EXACT * _spread(values)

    def improved(self, matrix: np.ndarray) -> np.ndarray:
        """The matrix after the shifts and stretches along each axis that lower its misfit."""
        least = self.misfit(matrix)
        for size in (4, 2, 1, 0.5):
            for _ in range(8):
                earlier = least
                for move in self._moves(size):
                    if (misfit := self.misfit(moved := matrix @ move)) < 0.98 * least:
                        matrix, least = moved, misfit
                if least == earlier or least < _EXACT:
                    break
        return matrix

    def apart(self, one: np.ndarray, other: np.ndarray) -> float:
        """How far two alignments differ at the samples that can tell them apart."""
        here, there = one @ self.points, other @ self.points
        seen = self._seen(here, 1), self._seen(there, 1)
        telling = np.abs(seen[0] - seen[1]) > 0.1 * seen[1].std()
        coarser = np.maximum(1, np.linalg.norm(one[:, :3], axis=1))[:, None]
        return float((np.abs(here - there) / coarser)[:, telling].max(initial=0))

    def _moves(self, size: float) -> Iterator[np.ndarray]:
        for axis, step in itertools.product(np.flatnonzero(self.shape > 1), (size, -size)):
            stretch = step / self.shape[axis]
            for scale, shift in ((1, step), (1 + stretch, 0), (1 - stretch, step)):
                if scale > 0:
                    move = np.eye(4)
                    move[axis, axis], move[axis, 3] = scale, shift
                    yield move

    def _places(self, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        places, limits = matrix @ self.points, np.array(self.old.shape)[:, None]
        return places, ((places >= -0.5) & (places < limits - 0.5)).all(axis=0)

    def _seen(self, places: np.ndarray, order: int) -> np.ndarray:
        return ndimage.map_coordinates(self.old, places, np.float64, order, "nearest")


def _crops(old: np.ndarray, new: np.ndarray) -> Iterator[np.ndarray]:
    """The rivals in which whole voxels were cut or added."""
    spare = np.subtract(old.shape, new.shape)
    for start in (0 * spare, spare // 2, spare, _likeliest_start(old, new)):
        yield np.column_stack([np.eye(3), start])


def _turns(old: np.ndarray, new: np.ndarray) -> Iterator[np.ndarray]:
    """The rivals in which the whole box was resampled, with its axes in any order and sense."""
    for order in itertools.permutations(range(3)):
        if (np.equal(old.shape, 1) == np.equal(new.shape, 1)[list(order)]).all():
            for signs in itertools.product(*((1, -1)[: 1 + (size > 1)] for size in old.shape)):
                steps = np.eye(3)[list(order)] * np.multiply(signs, old.shape)[:, None] / new.shape
                centres = (np.array(old.shape) - 1) / 2, (np.array(new.shape) - 1) / 2
                yield np.column_stack([steps, centres[0] - steps @ centres[1]])


def _likeliest_start(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where `new` correlates best with `old`, if along each axis one of them holds the other."""
    strides = -(-np.maximum(old.shape, new.shape) // _CORRELATED)
    thinned = tuple(slice(None, None, stride) for stride in strides)
    a, b = (each[thinned].astype(np.float32) for each in (old, new))
    a, b, spare = a - a.mean(), b - b.mean(), np.subtract(a.shape, b.shape)
    margins = np.maximum(-spare, 0)
    a = np.pad(a, np.column_stack([margins, margins]))
    shared, sums, squares = (
        signal.correlate(x, y, "valid", "fft")
        for x, y in ((a, b), (a, np.ones_like(b)), (a * a, np.ones_like(b)))
    )
    spread = np.maximum(squares - sums**2 / b.size, 1e-4 * squares.max() + 1e-30)
    return (np.unravel_index((shared**2 / spread).argmax(), shared.shape) - margins) * strides


def _is_whole(matrix: np.ndarray) -> bool:
    steps = matrix[:, :3]
    square = np.allclose(steps @ steps.T, np.eye(3), 0, 1e-3)
    return square and np.allclose(matrix, np.rint(matrix), 0, 1e-3)


def _unexplained(x: np.ndarray, y: np.ndarray) -> float:
    """The sum of squares of y that straight pieces in x leave."""
    if not len(x):
        return 0.0
    order = np.argsort(x, kind="stable")
    x, y = x[order], y[order]
    # Equal values share a piece, or the order of the samples would seem to explain something.
    pieces = np.searchsorted(x, x) * min(_GROUPS, -(-len(x) // 32)) // len(x)
    counts = np.maximum(np.bincount(pieces), 1)
    x, y = (each - (np.bincount(pieces, each) / counts)[pieces] for each in (x, y))
    slopes = np.bincount(pieces, x * y) / np.maximum(np.bincount(pieces, x * x), 1e-300)
    return float(np.square(y - slopes[pieces] * x).sum())


def _spread(values: np.ndarray) -> float:
    return float(len(values) * values.var()) if len(values) else 0.0
