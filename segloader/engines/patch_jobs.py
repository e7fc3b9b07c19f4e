"""Choosing the quickest sampler for a patch, and queueing its jobs.

The commonest jobs are given as plain tuples, in the order of the routines' named ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from segloader._kernels.job_queue import JobQueue
from segloader._kernels.samplers.aligned import NUDGE
from segloader._kernels.samplers.copy import copy_patch, room_for_copy
from segloader._kernels.samplers.nearest import read_codes, room_for_nearest, take_nearest
from segloader._kernels.samplers.rows import read_rows
from segloader._kernels.samplers.separable import interpolate_separably, room_for_separable
from segloader._kernels.samplers.spline import interpolate_spline, room_for_spline
from segloader.engines.base import Labels
from segloader.engines.job_parts import NOTHING, curve_numbers, table_address
from segloader.engines.warp_jobs import queue_warp
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

_IN_ORDER = 0, 1, 2


def queue_patch(
    queue: JobQueue,
    mapping: VoxelMap,
    middle: int | None,
    volume: np.ndarray,
    curves: tuple[Curve, ...],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
) -> None:
    """As `Engine.sample`, for curves that the samplers can apply."""
    rows, fields, front = mapping.affine.tolist(), mapping.fields, 0
    _, depth, height, width = out.shape
    if middle is not None:
        front = depth // 2
        rows[0][0], rows[0][3] = 1.0, middle - front
    elif depth == 1:
        rows[0][0], rows[1][0], rows[2][0] = 1.0, 0.0, 0.0
    if axes := None if fields else _axes(rows):
        z, y, x = axes
        lines = [rows[z][3], rows[z][0], rows[y][3], rows[y][1], rows[x][3], rows[x][2]]
        rounded = list(map(round, lines))
        is_copy = math.dist(lines, rounded) < NUDGE / 4 and abs(rounded[5]) == 1
    if not axes or not (is_copy or axes == _IN_ORDER):
        is_flat = middle is not None or (depth == 1 and not mapping.leaves_slice())
        queue_warp(queue, rows, fields, is_flat, volume, curves, cubic, out, labels)
        return

    sizes = _along(volume.shape[1:], axes)
    if is_copy:
        routine, room, lines = copy_patch, room_for_copy(height), rounded
    elif cubic:
        routine, room = interpolate_spline, room_for_spline(out.shape[1:], sizes[:3], lines[1::2])
    else:
        routine, room = interpolate_separably, room_for_separable(depth, height, width, sizes[2])
    if labels is not None:
        shape = depth if middle is None else 1, height, width
        own = (lines[0] + lines[1] * front, *lines[1:]) if front else lines
        _queue_nearest(queue, labels, sizes, shape, own, axes)
    reader, itemsize, room = read_rows.address(volume.dtype), volume.itemsize, queue.room(room)
    source, target, size = queue.hold(volume), queue.hold(out), depth * height * width
    for curve in curves:  # the last three numbers say that `separable` coarsens no axis
        job = reader, source, itemsize, *sizes, target, depth, height, width, room
        queue.add(routine, job, (*lines, *curve_numbers(curve), 0, 0, 0), (target, size))
        source, target = source + volume.nbytes // len(volume), target + 4 * size


def queue_shrinking(
    queue: JobQueue, classes: np.ndarray, factors: tuple[int, ...], out: np.ndarray
) -> None:
    """As `Engine.shrunk`. The batch's patches are one stack of slices."""
    extent, shape = ((math.prod(a.shape[:-2]), *a.shape[-2:]) for a in (classes, out))
    lines = [n for factor in (1, *factors)[-3:] for n in (factor // 2, factor)]
    labels = Labels(classes, None, out, (0, extent[0], 0, extent[1], 0, extent[2]))
    _queue_nearest(queue, labels, _along(extent, _IN_ORDER), shape, lines, _IN_ORDER)


def _queue_nearest(
    queue: JobQueue,
    labels: Labels,
    sizes: tuple[int, ...],
    shape: tuple[int, ...],
    lines: Sequence[float],
    axes: Sequence[int],
) -> None:
    """`lines` has a start and a step for each of the label's axes, which lie along `axes`."""
    codes, table, out, box = labels
    reader, room = read_codes.address(codes.dtype), queue.room(room_for_nearest(shape[1], shape[2]))
    job = reader, queue.hold(codes), codes.itemsize, *sizes, queue.hold(out), *shape, room
    z, y, at = 2 * axes[0], 2 * axes[1], table_address(queue, table)
    queue.add(take_nearest, job, (*lines, out.itemsize, at, box[z], box[z + 1], box[y], box[y + 1]))


def _axes(rows: list[list[float]]) -> tuple[int, ...] | None:
    """The scan's axis that each of the patch's lies along, if they do."""
    (a, b, c, _), (d, e, f, _), (g, h, i, _) = rows
    if not (b or c or d or f or g or h):
        return _IN_ORDER if a and e and i else None
    if (abs(e) >= NOTHING and abs(f) >= NOTHING) or (abs(h) >= NOTHING and abs(i) >= NOTHING):
        return None  # as most turns do
    found = [j for row in rows for j in range(3) if abs(row[j]) >= NOTHING]
    if sorted(found) != [0, 1, 2] or any(abs(rows[i][j]) < NOTHING for i, j in enumerate(found)):
        return None
    return tuple(map(found.index, range(3)))


def _along(extent: tuple[int, ...], axes: Sequence[int]) -> tuple[int, ...]:
    """A volume's sizes and strides in the order of `axes`."""
    strides, (z, y, x) = (extent[1] * extent[2], extent[2], 1), axes
    return extent[z], extent[y], extent[x], strides[z], strides[y], strides[x]
