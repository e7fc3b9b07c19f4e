"""Queueing a patch that does not lie along its scan's axes."""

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
from segloader._kernels.samplers.cubic import blend_cubic
from segloader._kernels.samplers.linear import linear_blender
from segloader._kernels.samplers.nearest import read_codes
from segloader._kernels.samplers.rows import read_rows
from segloader._kernels.samplers.sheet import locator
from segloader._kernels.samplers.warp import Warp, warp
from segloader._kernels.taps import unchanged
from segloader.engines.base import SPLINE_MARGIN, Labels
from segloader.engines.job_parts import NOTHING, curve_numbers, table_address
from segloader.sampling.field import Field
from segloader.sampling.voxel_map import VoxelMap
from segloader.spec.curve import Curve

_REAL = np.dtype(np.float32)
_EVERYWHERE = (0.0, 0.0, 1.0, -np.inf, np.inf) * 3
_NO_LABEL = (0,) * 8


class _Geometry(NamedTuple):
    """What all of a patch's `Warp` jobs share."""

    mapping: VoxelMap
    extent: tuple[int, ...]
    shape: tuple[int, ...]
    planar: bool
    bend: tuple[int, ...]


def queue_warp(
    queue: JobQueue,
    mapping: VoxelMap,
    is_flat: bool,
    volume: np.ndarray,
    curves: Sequence[Curve],
    cubic: bool,
    out: np.ndarray,
    labels: Labels | None,
) -> None:
    """If `is_flat`, all slices are bent alike and in plane, and only the middle has a label."""
    (step, a, b, start), (c, *_), (d, *_) = mapping.affine.tolist()
    fields, shape = mapping.fields, out.shape[1:]
    planar = (
        max(abs(a), abs(b), abs(c), abs(d)) < NOTHING
        and math.dist((start, step), (round(start), round(step))) < NUDGE / 4
        and (is_flat or not fields)
    )
    bend = _bend(queue, fields, (1, *shape[1:]) if planar else shape) if fields else (0, 0, 0)
    geometry = _Geometry(mapping, volume.shape[1:], shape, planar, bend)
    cubic = cubic and not mapping.keeps_voxels_whole()
    if labels is not None or not cubic:
        slices = (shape[0] // 2, 1) if is_flat else (0, shape[0])
        _queue_linear(queue, geometry, volume, () if cubic else curves, out, labels, slices)
    if cubic:
        _queue_cubic(queue, geometry, volume, curves, out)


def _queue_linear(
    queue: JobQueue,
    geometry: _Geometry,
    volume: np.ndarray,
    curves: Sequence[Curve],
    out: np.ndarray,
    labels: Labels | None,
    label_slices: tuple[int, int],
) -> None:
    """A channel for each curve, and the label."""
    blender, volume = 0, _in_pairs(volume)
    if curves:
        clips = any(curve.low > -np.inf or curve.high < np.inf for curve in curves)
        moves_zero = any(curve.keep_zero for curve in curves)
        blender = linear_blender(not geometry.planar, clips, moves_zero).address(volume.dtype)
    labelling: tuple[int, ...] = _NO_LABEL
    if labels is not None:
        codes, table, label, _ = labels
        read = read_codes.address(codes.dtype), queue.hold(_in_pairs(codes)), codes.itemsize
        labelling = (
            *read,
            table_address(queue, table),
            queue.hold(label),
            label.itemsize,
            *label_slices,
        )
    _, depth, height, width = volume.shape
    source = blender, queue.hold(volume), volume.itemsize, len(curves)
    strides = depth * height * width, height * width, width, 0
    steps = height * width * (depth > 1), width * (height > 1)
    limits = [n for size in geometry.extent for n in (0, size - 1, max(size - 2, 0))]
    numbers = [n for curve in curves for n in curve_numbers(curve)]
    numbers = [*limits, *(labels.box if labels else [0] * 6), *numbers]
    _add(queue, geometry, (*source, *strides, *steps), queue.hold(out), labelling, numbers)


def _queue_cubic(
    queue: JobQueue,
    geometry: _Geometry,
    volume: np.ndarray,
    curves: Sequence[Curve],
    out: np.ndarray,
) -> None:
    mapping, extent, shape, planar, _ = geometry
    part = mapping.box(shape, extent, SPLINE_MARGIN)
    if planar:
        part[0] = mapping.box(shape, extent, 0)[0]
    (z, y, x), sizes = (side.start for side in part), [side.stop - side.start for side in part]
    plane, pitch, size, more = layout_of_coefficients(sizes, not planar)
    if size >= 2**33:
        raise ValueError(f"a patch spans {tuple(sizes)} voxels of its scan: too many")
    room, itemsize = queue.room(size + more), volume.itemsize
    slabs = _EVERYWHERE if planar else _slabs(mapping.affine, mapping.fields, shape, (z, y, x))
    strides = extent[1] * extent[2], extent[2]
    first = queue.hold(volume) + (z * strides[0] + y * strides[1] + x) * itemsize
    reader, made = read_rows.address(volume.dtype), (not planar, room, plane, pitch, room + size)

    origin = (BORDER - 1 - y) * pitch + BORDER - 1 - x + (0 if planar else (BORDER - 1 - z) * plane)
    blender, source = blend_cubic.address(_REAL), room - 4 * z * plane if planar else room
    read = blender, source, 4, 1, 0, plane, pitch, origin, 0 if planar else plane, pitch
    limits = [n for side in part for n in (side.start - 0.5, side.stop - 0.5, side.stop - 1)]
    for channel, curve in enumerate(curves):
        box = reader, first + channel * volume[0].nbytes, itemsize, *strides, *sizes, *made
        queue.add(make_coefficients, Box._make(box), (*curve_numbers(curve), *slabs))
        _add(queue, geometry, read, queue.hold(out[channel]), _NO_LABEL, (*limits, *[0] * 6))


def _add(
    queue: JobQueue,
    geometry: _Geometry,
    read: tuple[int, ...],
    out: int,
    labelling: tuple[int, ...],
    numbers: Sequence[float],
) -> None:
    """`read` is `Warp`'s fields from `blender` to `dy`, and `labelling` its last ones."""
    mapping, extent, shape, planar, bend = geometry
    locate = locator(not planar, bool(mapping.fields)).address()
    job = Warp._make((locate, *read, *extent, out, *shape, planar, *bend, *labelling))
    queue.add(warp, job, (*mapping.affine.ravel().tolist(), *numbers))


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


def _in_pairs(volume: np.ndarray) -> np.ndarray:
    """Voxels are read in pairs along x."""
    return volume.repeat(2, axis=-1) if volume.shape[-1] == 1 else volume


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
