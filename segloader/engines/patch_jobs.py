"""Choosing the quickest sampler for a patch, and queueing its jobs.

The commonest jobs are given as plain tuples, in the order of the routines' named ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from segloader._kernels.job_queue import JobQueue
from segloader._kernels.mixing import mix
from segloader._kernels.samplers.aligned import NUDGE
from segloader._kernels.samplers.coefficients import (
    BORDER,
    Box,
    layout_of_coefficients,
    make_coefficients,
)
from segloader._kernels.samplers.copy import copy_patch, room_for_copy
from segloader._kernels.samplers.cubic import blend_cubic
from segloader._kernels.samplers.linear import linear_blender
from segloader._kernels.samplers.nearest import read_codes, room_for_nearest, take_nearest
from segloader._kernels.samplers.rows import read_rows
from segloader._kernels.samplers.separable import interpolate_separably, room_for_separable
from segloader._kernels.samplers.sheet import locator
from segloader._kernels.samplers.spline import interpolate_spline, room_for_spline
from segloader._kernels.samplers.warp import Warp, warp
from segloader._kernels.taps import unchanged
from segloader.engines.base import SPLINE_MARGIN, Labels
from segloader.sampling.field import Field
from segloader.sampling.voxel_map import VoxelMap
from segloader.spec.curve import Curve

_NOTHING = 1e-13  # voxels of the scan for one of the patch: what a turn by 180° leaves of a sine
_IN_ORDER = 0, 1, 2
_REAL = np.dtype(np.float32)
_EVERYWHERE = (0.0, 0.0, 1.0, -np.inf, np.inf) * 3
_NO_LABEL = (0,) * 8
_NO_CURVE = 0.0, 1.0, -np.inf, np.inf, 0.0


class Patch(NamedTuple):
    """All channels of a patch that does not lie along its scan's axes."""

    rows: list[list[float]]  # of its affine
    fields: tuple[Field, ...]
    volume: np.ndarray
    curves: Sequence[Curve]
    cubic: bool
    out: np.ndarray
    labels: Labels | None
    label_front: int  # the first of its slices that the label covers
    is_flat: bool  # whether all its slices are bent alike, and in plane alone


def queue_patch(
    queue: JobQueue,
    mapping: VoxelMap,
    middle: int | None,
    volume: np.ndarray,
    curves: Sequence[Curve],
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
        _queue_warp(queue, Patch(rows, fields, volume, curves, cubic, out, labels, front, is_flat))
        return

    sizes, rest = _along(volume.shape[1:], axes), ()
    if is_copy:
        routine, room, lines = copy_patch, room_for_copy(height), rounded
    elif cubic:
        routine, room = interpolate_spline, room_for_spline(out.shape[1:], sizes[:3], lines[1::2])
    else:
        routine, room = interpolate_separably, room_for_separable(depth, height, width, sizes[2])
        rest = 0, 0, 0
    if labels is not None:
        shape = depth if middle is None else 1, height, width
        own = (lines[0] + lines[1] * front, *lines[1:]) if front else lines
        _queue_nearest(queue, labels, sizes, shape, own, axes)
    reader, itemsize, room = read_rows.address(volume.dtype), volume.itemsize, queue.room(room)
    source, target, size = queue.hold(volume), queue.hold(out), depth * height * width
    for curve in curves:
        job = reader, source, itemsize, *sizes, target, depth, height, width, room
        queue.add(routine, job, (*lines, *_numbers(curve), *rest), (target, size))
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
    z, y, at = 2 * axes[0], 2 * axes[1], 0 if table is None else _table(queue, table)
    queue.add(take_nearest, job, (*lines, out.itemsize, at, box[z], box[z + 1], box[y], box[y + 1]))


def _queue_warp(queue: JobQueue, patch: Patch) -> None:
    volume, out, rows, fields = patch.volume, patch.out, patch.rows, patch.fields
    extent, shape = volume.shape[1:], out.shape[1:]
    (step, a, b, start), (c, *_), (d, *_) = rows
    planar = (
        max(abs(a), abs(b), abs(c), abs(d)) < _NOTHING
        and _is_whole(start)
        and _is_whole(step)
        and (patch.is_flat or not fields)
    )
    bend = _bend(queue, fields, (1, *shape[1:]) if planar else shape) if fields else (0, 0, 0)
    labelling, box = _NO_LABEL, (0,) * 6
    if patch.labels is not None:
        codes, table, label, box = patch.labels
        labelling = (
            *(read_codes.address(codes.dtype), queue.hold(_in_pairs(codes)), codes.itemsize),
            *(_table(queue, table), queue.hold(label), label.itemsize),
            *(patch.label_front, label.size // (shape[1] * shape[2])),
        )
    affine, target = [*rows[0], *rows[1], *rows[2]], queue.hold(out)
    locate = locator(not planar, bool(fields)).address()
    mapping = VoxelMap(np.array(rows), fields)
    cubic = patch.cubic and not mapping.keeps_voxels_whole()
    if not cubic or patch.labels is not None:
        source, blender, curves = _in_pairs(volume), 0, () if cubic else patch.curves
        if not cubic:
            clips = any(curve.low > -np.inf or curve.high < np.inf for curve in curves)
            moves_zero = any(curve.keep_zero for curve in curves)
            blender = linear_blender(not planar, clips, moves_zero).address(volume.dtype)
        size, plane, row = _strides(source)
        read = (
            locate,
            blender,
            queue.hold(source),
            source.itemsize,
            len(curves),
            size,
            plane,
            row,
            0,
        )
        steps = plane * (extent[0] > 1), row * (extent[1] > 1)
        limits = [n for size in extent for n in (0, size - 1, max(size - 2, 0))]
        numbers = [n for curve in curves for n in _numbers(curve)]
        job = Warp._make((*read, *steps, *extent, target, *shape, planar, *bend, *labelling))
        queue.add(warp, job, (*affine, *limits, *box, *numbers))
    if not cubic:
        return

    part = mapping.box(shape, extent, SPLINE_MARGIN)
    if planar:
        part[0] = mapping.box(shape, extent, 0)[0]
    (z, y, x), sizes = (side.start for side in part), [side.stop - side.start for side in part]
    plane, pitch, size, more = layout_of_coefficients(*sizes, not planar)
    if size >= 2**33:
        raise ValueError(f"a patch spans {tuple(sizes)} voxels of its scan: too many")
    room, itemsize = queue.room(size + more), volume.itemsize
    channel_stride, slice_stride, row_stride = (n * itemsize for n in _strides(volume))
    first = queue.hold(volume) + z * slice_stride + y * row_stride + x * itemsize
    strides = itemsize, slice_stride // itemsize, row_stride // itemsize
    origin = (BORDER - 1 - y) * pitch + BORDER - 1 - x + (0 if planar else (BORDER - 1 - z) * plane)
    source = room - 4 * z * plane if planar else room
    read = locate, blend_cubic.address(_REAL), source, 4, 1, 0, plane, pitch, origin
    limits = [n for side in part for n in (side.start - 0.5, side.stop - 0.5, side.stop - 1)]
    slabs = _EVERYWHERE if planar else _slabs(mapping.affine, fields, shape, (z, y, x))
    for channel, curve in enumerate(patch.curves):
        given = read_rows.address(volume.dtype), first + channel * channel_stride, *strides, *sizes
        made = not planar, room, plane, pitch, room + size
        queue.add(make_coefficients, Box._make((*given, *made)), (*_numbers(curve), *slabs))
        where = *extent, target + channel * (out.nbytes // len(out)), *shape, planar
        job = Warp._make((*read, 0 if planar else plane, pitch, *where, *bend, *_NO_LABEL))
        queue.add(warp, job, (*affine, *limits, *box, *_NO_CURVE))


def _slabs(
    affine: np.ndarray, fields: Sequence[Field], shape: Sequence[int], corner: Sequence[int]
) -> Sequence[float]:
    """Between each two faces of the patch, with a margin, as `Box` takes them."""
    linear = affine[:, :3]
    if not np.abs(linear).max() < 1e6 or not np.linalg.cond(linear) < 1e6:
        return _EVERYWHERE
    inverse = np.linalg.inv(linear)
    reach = sum((np.abs(field.control).max(axis=(1, 2, 3)) for field in fields), np.zeros(3))
    margin = SPLINE_MARGIN * np.linalg.norm(inverse, axis=1) + np.abs(inverse) @ reach
    start = inverse @ (affine[:, 3] - corner)
    return np.column_stack([inverse, start - margin, start + shape - 1 + margin]).ravel().tolist()


def _axes(rows: list[list[float]]) -> tuple[int, ...] | None:
    """The scan's axis that each of the patch's lies along, if they do."""
    (a, b, c, _), (d, e, f, _), (g, h, i, _) = rows
    if not (b or c or d or f or g or h):
        return _IN_ORDER if a and e and i else None
    found = [j for row in rows for j in range(3) if abs(row[j]) >= _NOTHING]
    if sorted(found) != [0, 1, 2] or any(abs(rows[i][j]) < _NOTHING for i, j in enumerate(found)):
        return None
    return tuple(map(found.index, range(3)))


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) < NUDGE / 4


def _along(extent: tuple[int, ...], axes: Sequence[int]) -> tuple[int, ...]:
    """A volume's sizes and strides in the order of `axes`."""
    strides, (z, y, x) = (extent[1] * extent[2], extent[2], 1), axes
    return extent[z], extent[y], extent[x], strides[z], strides[y], strides[x]


def _strides(volume: np.ndarray) -> tuple[int, int, int]:
    """In voxels. NumPy's own may be anything along an axis of one."""
    _, depth, height, width = volume.shape
    return depth * height * width, height * width, width


def _in_pairs(volume: np.ndarray) -> np.ndarray:
    """Voxels are read in pairs along x."""
    return volume.repeat(2, axis=-1) if volume.shape[-1] == 1 else volume


def _numbers(curve: Curve) -> tuple[float, ...]:
    shift, scale, low, high, keep_zero = curve[:5]
    return shift, scale, low, high, shift if keep_zero else min(max(0.0, low), high)


def _table(queue: JobQueue, table: np.ndarray | None) -> int:
    return 0 if table is None else queue.hold(table.astype(np.int32, copy=False))


def _bend(queue: JobQueue, fields: tuple[Field, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """The fields evaluated along z and x, as `Warp` takes them; it does y as it goes."""
    z, y, x = map(np.arange, shape)
    rows, weights = [], []
    for field in fields:
        control = np.ascontiguousarray(field.control.transpose(1, 2, 0, 3), np.float32)
        depth, points, _, width = control.shape
        flat = control.reshape(depth, points * 3, width)
        mixed = mix(flat, field.taps(0, z), unchanged(points * 3), field.taps(2, x))
        rows.append(mixed.reshape(len(z), points, 3, len(x)))
        weights.append(field.basis(1, y))
    bend = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
    along_y = np.concatenate(weights, axis=1, dtype=np.float32)
    return queue.hold(bend), queue.hold(along_y), bend.shape[1]
