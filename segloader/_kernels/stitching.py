"""The stitcher's inner loops. They hold no GIL.

Scores live in a `pool` of rows, (rows, x, channels); `slots[z, y]` is the place there of a row of
the lattice. `paint` is empty where channels exclude each other. Otherwise it has a row (channel,
class) for each sigmoid channel, and the last one above one half decides.
"""

import math
from functools import partial

import numba
import numpy as np

from segloader._kernels.compiling import kernel

_EDGE = 0.5 + 1e-4  # how far a grid reaches past its outer voxels' centres, with room for rounding
_FAINT = 0.05  # a probability below which a voxel is left out, or a large background would add up


@partial(kernel, fastmath={"contract"})
def accumulate(
    pool: np.ndarray,
    slots: np.ndarray,
    window: np.ndarray,
    corner: tuple[int, int, int],
    weights_z: np.ndarray,
    weights_y: np.ndarray,
    weights_x: np.ndarray,
) -> None:
    """Add a weighted window. Here x and channels are one axis, in `corner` and the weights too."""
    z0, y0, x0 = corner
    first, last = max(0, -x0), min(window.shape[2], pool.shape[1] - x0)
    along = weights_x[first:last]
    for z in range(max(0, -z0), min(window.shape[0], slots.shape[0] - z0)):
        for y in range(max(0, -y0), min(window.shape[1], slots.shape[1] - y0)):
            weight = weights_z[z] * weights_y[y]
            source = window[z, y, first:last]
            target = pool[slots[z0 + z, y0 + y], x0 + first : x0 + last]
            for i in range(last - first):
                target[i] += weight * along[i] * source[i]


@kernel
def clear(pool: np.ndarray, rows: np.ndarray) -> None:
    """Set these rows to zero."""
    for row in rows:
        target = pool[row]
        for i in range(len(target)):
            target[i] = 0


@partial(kernel, fastmath={"reassoc"})
def count_outside(pool: np.ndarray, rows: np.ndarray, low: np.float32, high: np.float32) -> int:
    """Count the scores in these rows that are NaN or outside [low, high]."""
    count = 0
    for row in rows:
        scores = pool[row]
        for i in range(len(scores)):
            count += not ((scores[i] >= low) & (scores[i] <= high))
    return count


@numba.njit(nogil=True, inline="always")
def _decide(scores: np.ndarray, at: int, paint: np.ndarray) -> int:
    winner = 0
    if len(paint):
        for i in range(len(paint)):
            if scores[at, paint[i, 0]] > 0.5:
                winner = paint[i, 1]
    else:
        best = scores[at, 0]
        for channel in range(1, scores.shape[1]):
            if scores[at, channel] > best:
                best, winner = scores[at, channel], channel
    return winner


@kernel
def decide_rows(pool: np.ndarray, rows: np.ndarray, paint: np.ndarray, winners: np.ndarray) -> None:
    """Note the class of every lattice voxel in these rows."""
    for row in rows:
        scores = pool[row]
        for x in range(len(scores)):
            winners[row, x] = _decide(scores, x, paint)


@kernel
def tally_rows(pool: np.ndarray, rows: np.ndarray, x0: int, x1: int, tally: np.ndarray) -> None:
    """Add the two sides of the expected Dice of the last channels to `tally`, (2, channels).

    Scores that are no probabilities make it NaN.
    """
    first = pool.shape[2] - tally.shape[1]
    for row in rows:
        scores = pool[row]
        for x in range(x0, x1):
            for n in range(tally.shape[1]):
                score = scores[x, first + n]
                if abs(score) > _FAINT:
                    tally[0, n] += 2 * score * (score > 0.5)
                    tally[1, n] += score + (score > 0.5) if 0 < score < 1.01 else np.nan


@numba.njit(nogil=True, inline="always")
def _between(position: float, size: int) -> tuple[int, int, np.float32]:
    """The voxels on either side of a position, and the upper one's share."""
    position = min(max(position, 0.0), size - 1.0)
    lower = math.floor(position)
    return lower, lower + (position > lower), np.float32(position - lower)


@kernel
def resample_block(
    pool: np.ndarray,
    slots: np.ndarray,
    winners: np.ndarray,
    paint: np.ndarray,
    block: tuple[int, int, int, int],
    matrix: np.ndarray,
    overhang: np.ndarray,
    box: np.ndarray,
    classes: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Interpolate the scores at the output voxels in `box` that belong to `block`, and decide.

    A voxel belongs to the block of rows (z from, z to, y from, y to) that holds its upper
    neighbour. Where its eight neighbours have one class, any blend of them has that class too, so
    unless `probabilities` has room for them only the voxels at a boundary are interpolated.
    The lattice's outer voxels are repeated by `overhang`, (2, 3), before and after each axis.
    """
    depth, height = slots.shape
    width, channels = pool.shape[1:]
    low_z, low_y, low_x = -_EDGE - overhang[0, 0], -_EDGE - overhang[0, 1], -_EDGE - overhang[0, 2]
    high_z, high_y = depth - 1 + _EDGE + overhang[1, 0], height - 1 + _EDGE + overhang[1, 1]
    high_x = width - 1 + _EDGE + overhang[1, 2]
    keep = probabilities.size > 0
    blend = np.empty((1, channels), np.float32)
    one = np.float32(1)
    for i in range(box[0, 0], box[1, 0]):
        for j in range(box[0, 1], box[1, 1]):
            row_z = matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 3]
            row_y = matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 3]
            row_x = matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 3]
            turned = matrix[0, 2] != 0 or matrix[1, 2] != 0
            for k in range(box[0, 2], box[1, 2]):
                if turned or k == box[0, 2]:
                    z, y = row_z + matrix[0, 2] * k, row_y + matrix[1, 2] * k
                    z0, z1, fz = _between(z, depth)
                    y0, y1, fy = _between(y, height)
                    ours = block[0] <= z1 < block[1] and block[2] <= y1 < block[3]
                    ours &= low_z <= z <= high_z and low_y <= y <= high_y
                    a, b, c, d = slots[z0, y0], slots[z0, y1], slots[z1, y0], slots[z1, y1]
                if not ours:
                    if turned:
                        continue
                    break
                x = row_x + matrix[2, 2] * k
                if not low_x <= x <= high_x:
                    continue
                x0, x1, fx = _between(x, width)
                winner = winners[a, x0]
                differ = (winner ^ winners[a, x1]) | (winner ^ winners[b, x0])
                differ |= (winner ^ winners[b, x1]) | (winner ^ winners[c, x0])
                differ |= (winner ^ winners[c, x1]) | (winner ^ winners[d, x0])
                differ |= winner ^ winners[d, x1]
                if differ or keep:
                    wa, wb = (one - fz) * (one - fy), (one - fz) * fy
                    wc, wd = fz * (one - fy), fz * fy
                    for n in range(channels):
                        left = wa * pool[a, x0, n] + wb * pool[b, x0, n]
                        left += wc * pool[c, x0, n] + wd * pool[d, x0, n]
                        right = wa * pool[a, x1, n] + wb * pool[b, x1, n]
                        right += wc * pool[c, x1, n] + wd * pool[d, x1, n]
                        blend[0, n] = (one - fx) * left + fx * right
                    if keep:
                        for n in range(channels):
                            probabilities[i, j, k, n] = min(max(blend[0, n], 0), 1)
                classes[i, j, k] = _decide(blend, 0, paint) if differ else winner
