"""Choosing the quickest sampler for a patch, and queueing its jobs.

The commonest jobs are given as plain tuples, in the order of the routines' named ones. Apart from
fields and cubic warps, any number of a patch or its scan may be a column.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import permutations
from operator import add, or_
from typing import Any

import numpy as np

from segloader._core.columns import greatest, larger, rounded, smaller, where
from segloader._core.proxy import Part
from segloader._kernels.filters import mix
from segloader._kernels.jobs import JobQueue
from segloader._kernels.samplers.aligned import (
    NUDGE,
    copy_patch,
    interpolate_separably,
    interpolate_spline,
    room_for_copy,
    room_for_separable,
    room_for_spline,
)
from segloader._kernels.samplers.blend import blend_cubic, blender_for
from segloader._kernels.samplers.coefficients import (
    BORDER,
    layout_of_coefficients,
    make_coefficients,
)
from segloader._kernels.samplers.common import read_rows
from segloader._kernels.samplers.nearest import read_codes, room_for_nearest, take_nearest
from segloader._kernels.samplers.sheet import locator
from segloader._kernels.samplers.warp import warp
from segloader._kernels.taps import unchanged
from segloader.engines.base import SPLINE_MARGIN, Labels
from segloader.sampling.field import Field
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

NOTHING = 1e-13  # voxels of the scan for one of the patch: what a turn by 180° leaves of a sine
_IN_ORDER = 0, 1, 2
_ORDERS = [None, *permutations(range(3))]  # the scan's axis that each of the patch's lies along
_ORDER_NUMBERS = np.zeros(2**9, np.int64)  # by the bits of a matrix's entries that are not 0
_ORDER_NUMBERS[[8**z + 2 * 8**y + 4 * 8**x for z, y, x in permutations(range(3))]] = range(1, 7)
_REAL = np.dtype(np.float32)
_EVERYWHERE = (0.0, 0.0, 1.0, -np.inf, np.inf) * 3
_NO_LABEL, _NO_BOX = (0,) * 8, (0,) * 6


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
    is_flat = middle is None and out.shape[1] == 1 and not mapping.leaves_slice()
    rows, fields = mapping.affine.tolist(), mapping.fields
    queue_rows(queue, rows, fields, middle, volume, curves, cubic, out, labels, is_flat)


def queue_rows(
    queue: JobQueue,
    rows: list[list[Any]],
    fields: tuple[Field, ...],
    middle: Any,
    volume: Any,
    curves: tuple[Curve, ...],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
    is_flat: bool = False,
) -> None:
    """The same for a `VoxelMap`'s `rows` and `fields`.

    If the patch `is_flat`, all slices are bent alike and in plane, and only the middle has a label.
    """
    rows, depth = list(map(list, rows)), out.shape[1]
    if middle is not None:
        rows[0][0], rows[0][3], is_flat = 1.0, middle - depth // 2, True
    elif depth == 1:
        rows[0][0], rows[1][0], rows[2][0] = 1.0, 0.0, 0.0
    bits = sum([(abs(rows[k // 3][k % 3]) >= NOTHING) * 2**k for k in range(9)])
    for (order,) in queue.each(0 if fields else _ORDER_NUMBERS[bits]):
        if (axes := _ORDERS[order]) is None:
            queue_warp(queue, rows, fields, is_flat, volume, curves, cubic, out, labels)
            continue
        z, y, x = axes
        lines = [rows[z][3], rows[z][0], rows[y][3], rows[y][1], rows[x][3], rows[x][2]]
        whole = list(map(rounded, lines))
        error = reduce(add, [abs(a - b) for a, b in zip(lines, whole, strict=True)])
        for (is_copy,) in queue.each((error < NUDGE / 4) & (abs(whole[5]) == 1)):
            if is_copy or axes == _IN_ORDER:
                way = whole if is_copy else lines, axes, is_copy, is_flat
                _queue_aligned(queue, *way, volume, curves, cubic, out, labels)
            else:
                queue_warp(queue, rows, fields, is_flat, volume, curves, cubic, out, labels)


def _queue_aligned(
    queue: JobQueue,
    lines: list[Any],
    axes: tuple[int, ...],
    is_copy: bool,
    is_flat: bool,
    volume: Any,
    curves: tuple[Curve, ...],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
) -> None:
    _, depth, height, width = out.shape
    source, (channel_stride, *strides) = layout_of(queue, volume)
    sizes = _along(volume.shape[1:], strides, axes)
    if is_copy:
        routine, room = copy_patch, room_for_copy(height)
    elif cubic:
        most = tuple(map(greatest, sizes[:3])), [greatest(abs(step)) for step in lines[1::2]]
        routine, room = interpolate_spline, room_for_spline(out.shape[1:], *most)
    else:
        routine, room = interpolate_separably, room_for_separable(depth, height, width, sizes[2])
    if labels is not None:
        shape, front = (1 if is_flat else depth, height, width), depth // 2 * is_flat
        own = (lines[0] + lines[1] * front, *lines[1:]) if front else lines
        _queue_nearest(queue, labels, sizes, shape, own, axes)
    reader, itemsize, room = read_rows.address(volume.dtype), volume.itemsize, queue.room(room)
    target, size = queue.hold(out), depth * height * width
    for curve in curves:  # the last three numbers say that `separable` coarsens no axis
        job = reader, source, itemsize, *sizes, target, depth, height, width, room
        queue.add(routine, job, (*lines, *curve_numbers(curve), 0, 0, 0), (target, size))
        source, target = source + channel_stride * itemsize, target + 4 * size


def layout_of(queue: JobQueue, volume: np.ndarray | Part) -> tuple[int, tuple[int, int, int]]:
    """The address of a volume's first voxel, and the voxels from channel, slice and row to next.

    For a `Part`, that is where the first voxel would lie.
    """
    if not isinstance(volume, Part):
        depth, height, width = volume.shape[-3:]
        return queue.hold(volume), (depth * height * width, height * width, width)
    (address, strides), (z, y, x) = layout_of(queue, volume.data), volume.corner[-3:]
    return address - (z * strides[1] + y * strides[2] + x) * volume.itemsize, strides


def queue_shrinking(
    queue: JobQueue, classes: np.ndarray, factors: tuple[int, ...], out: np.ndarray
) -> None:
    """As `Engine.shrunk`. The batch's patches are one stack of slices."""
    extent, shape = ((math.prod(a.shape[:-2]), *a.shape[-2:]) for a in (classes, out))
    lines = [n for factor in (1, *factors)[-3:] for n in (factor // 2, factor)]
    labels = Labels(classes, None, out, (0, extent[0], 0, extent[1], 0, extent[2]))
    sizes = _along(extent, (extent[1] * extent[2], extent[2]), _IN_ORDER)
    _queue_nearest(queue, labels, sizes, shape, lines, _IN_ORDER)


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
    job = reader, layout_of(queue, codes)[0], codes.itemsize, *sizes, queue.hold(out), *shape, room
    z, y, at = 2 * axes[0], 2 * axes[1], table_address(queue, table)
    queue.add(take_nearest, job, (*lines, out.itemsize, at, box[z], box[z + 1], box[y], box[y + 1]))


def _along(extent: tuple[int, ...], strides: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    """A volume's sizes and strides in the order of `axes`."""
    strides, (z, y, x) = (*strides, 1), axes
    return extent[z], extent[y], extent[x], strides[z], strides[y], strides[x]


def queue_warp(
    queue: JobQueue,
    rows: list[list[float]],
    fields: tuple[Field, ...],
    is_flat: bool,
    volume: np.ndarray,
    curves: tuple[Curve, ...],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
) -> None:
    if cubic and queue.leaves_out():
        return
    (step, a, b, start), along_y, along_x = rows
    is_level = abs(a) + abs(b) + abs(along_y[0]) + abs(along_x[0]) < NOTHING
    is_on_slices = abs(start - rounded(start)) + abs(step - rounded(step)) < NUDGE / 4
    for (planar,) in queue.each(is_level & is_on_slices & (is_flat or not fields)):
        _queue_warp(queue, rows, fields, is_flat, planar, volume, curves, cubic, out, labels)


def _queue_warp(
    queue: JobQueue,
    rows: list[list[float]],
    fields: tuple[Field, ...],
    is_flat: bool,
    planar: bool,
    volume: Any,
    curves: tuple[Curve, ...],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
) -> None:
    extent, shape = volume.shape[1:], out.shape[1:]
    is_narrow = greatest(extent[2]) == 1  # voxels are read in pairs
    bend = _bend(queue, fields, (1, *shape[1:]) if planar else shape) if fields else (0, 0, 0)
    locate, affine = locator(not planar, bool(fields)).address(), rows[0] + rows[1] + rows[2]
    mapping = VoxelMap(np.array(rows, np.float64), fields) if cubic else None
    if mapping is not None and not mapping.keeps_voxels_whole():
        for read, target, numbers in _cubic_channels(queue, mapping, planar, volume, curves, out):
            job = locate, *read, *extent, target, *shape, planar, *bend, *_NO_LABEL
            queue.add(warp, job, (*affine, *numbers))
        if labels is None:
            return
        curves = ()

    labelling: tuple[int, ...] = _NO_LABEL
    box: tuple[int, ...] = _NO_BOX
    if labels is not None:
        codes, table, label, box = labels
        codes = codes.repeat(2, axis=-1) if is_narrow else codes
        coded = read_codes.address(codes.dtype), layout_of(queue, codes)[0], codes.itemsize
        slices = (shape[0] // 2, 1) if is_flat else (0, shape[0])
        labelling = *coded, table_address(queue, table), queue.hold(label), label.itemsize, *slices
    volume = volume.repeat(2, axis=-1) if is_narrow else volume
    (source, strides), target = layout_of(queue, volume), queue.hold(out)
    steps = strides[1] * (extent[0] > 1), strides[2] * (extent[1] > 1)
    read = source, volume.itemsize, len(curves), *strides, 0, *steps
    limits = [n for size in extent for n in (0, size - 1, larger(size - 2, 0))]
    numbers = *affine, *limits, *box, *(n for curve in curves for n in curve_numbers(curve))
    low, high = (0, 255) if volume.dtype == np.uint8 else (-np.inf, np.inf)
    clips = reduce(or_, [(curve.low > low) | (curve.high < high) for curve in curves], False)
    for kind in queue.each(clips, reduce(or_, [curve.keep_zero for curve in curves], False)):
        blender = blender_for(volume.dtype, len(curves), shape[2], planar, *kind)
        job = locate, *blender, *read, *extent, target, *shape, planar, *bend, *labelling
        queue.add(warp, job, numbers)


def _cubic_channels(
    queue: JobQueue,
    mapping: VoxelMap,
    planar: bool,
    volume: np.ndarray,
    curves: Sequence[Curve],
    out: np.ndarray,
) -> Iterator[tuple[tuple[int, ...], int, tuple[float, ...]]]:
    """Queues each channel's coefficients, which last until the next one is asked for.

    Gives `Warp`'s fields from `blender` to `dy`, its `out`, and its numbers after the affine.
    """
    extent, shape = volume.shape[1:], out.shape[1:]
    part = mapping.box(shape, extent, SPLINE_MARGIN)
    if planar:
        part[0] = mapping.box(shape, extent, 0)[0]
    (z, y, x), sizes = (side.start for side in part), [side.stop - side.start for side in part]
    plane, pitch, size, more = layout_of_coefficients(sizes, not planar)
    if size >= 2**33:
        raise ValueError(f"a patch spans {tuple(sizes)} voxels of its scan: too many")
    room, itemsize = queue.room(size + more), volume.itemsize
    slabs = _EVERYWHERE if planar else _slabs(mapping, shape, (z, y, x))
    first, (channel_stride, *strides) = layout_of(queue, volume)
    first += (z * strides[0] + y * strides[1] + x) * itemsize
    reader, made = read_rows.address(volume.dtype), (not planar, room, plane, pitch, room + size)

    origin = (BORDER - 1 - y) * pitch + BORDER - 1 - x + (0 if planar else (BORDER - 1 - z) * plane)
    blender, source = blend_cubic.address(_REAL), room - 4 * z * plane if planar else room
    read = blender, False, source, 4, 1, 0, plane, pitch, origin, 0 if planar else plane, pitch
    limits = [n for side in part for n in (side.start - 0.5, side.stop - 0.5, side.stop - 1)]
    for channel, curve in enumerate(curves):
        box = reader, first + channel * channel_stride * itemsize, itemsize, *strides, *sizes, *made
        queue.add(make_coefficients, box, (*curve_numbers(curve), *slabs))
        yield read, queue.hold(out[channel]), (*limits, *_NO_BOX)


def _slabs(mapping: VoxelMap, shape: Sequence[int], corner: Sequence[int]) -> Sequence[float]:
    """Between each two faces of the patch, with a margin, as `Box` takes them."""
    linear = mapping.affine[:, :3]
    if not np.abs(linear).max() < 1e6 or not np.linalg.cond(linear) < 1e6:
        return _EVERYWHERE
    inverse = np.linalg.inv(linear)
    margin = SPLINE_MARGIN * np.linalg.norm(inverse, axis=1) + np.abs(inverse) @ mapping.reach()
    start = inverse @ (mapping.affine[:, 3] - corner)
    return np.column_stack([inverse, start - margin, start + shape - 1 + margin]).ravel().tolist()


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


def curve_numbers(curve: Curve) -> tuple[float, ...]:
    shift, scale, low, high, keep_zero = curve[:5]
    return shift, scale, low, high, where(keep_zero, shift, smaller(larger(0.0, low), high))


def table_address(queue: JobQueue, table: np.ndarray | None) -> int:
    return 0 if table is None else queue.hold(table.astype(np.int32, copy=False))
