"""Queueing a patch that does not lie along its scan's axes."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import cast

import numpy as np

from segloader._kernels.job_queue import JobQueue
from segloader._kernels.mixing import mix
from segloader._kernels.samplers.aligned import NUDGE
from segloader._kernels.samplers.coefficients import (
    BORDER,
    layout_of_coefficients,
    make_coefficients,
)
from segloader._kernels.samplers.cubic import blend_cubic
from segloader._kernels.samplers.linear import linear_blender
from segloader._kernels.samplers.nearest import read_codes
from segloader._kernels.samplers.rows import read_rows
from segloader._kernels.samplers.sheet import locator
from segloader._kernels.samplers.warp import warp
from segloader._kernels.taps import unchanged
from segloader.engines.base import SPLINE_MARGIN, Labels
from segloader.engines.job_parts import NOTHING, curve_numbers, table_address
from segloader.sampling.field import Field
from segloader.sampling.plan import VoxelMap
from segloader.spec.normalisers import Curve

_REAL = np.dtype(np.float32)
_EVERYWHERE = (0.0, 0.0, 1.0, -np.inf, np.inf) * 3
_NO_LABEL, _NO_BOX = (0,) * 8, (0,) * 6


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
    """`rows` and `fields` are a `VoxelMap`'s.

    If the patch `is_flat`, all slices are bent alike and in plane, and only the middle has a label.
    """
    (step, a, b, start), along_y, along_x = rows
    extent, shape = volume.shape[1:], out.shape[1:]
    planar = (
        abs(a) + abs(b) + abs(along_y[0]) + abs(along_x[0]) < NOTHING
        and abs(start - round(start)) + abs(step - round(step)) < NUDGE / 4
        and (is_flat or not fields)
    )
    bend = _bend(queue, fields, (1, *shape[1:]) if planar else shape) if fields else (0, 0, 0)
    locate, affine = locator(not planar, bool(fields)).address(), rows[0] + along_y + along_x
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
        codes = codes if extent[2] > 1 else codes.repeat(2, axis=-1)
        read = read_codes.address(codes.dtype), queue.hold(codes), codes.itemsize
        slices = (shape[0] // 2, 1) if is_flat else (0, shape[0])
        labelling = *read, table_address(queue, table), queue.hold(label), label.itemsize, *slices
    key = cast(Hashable, curves)  # as none has knots
    blender, read, limits, numbers = _linear_channels(extent, volume.dtype, key, planar)
    volume = volume if extent[2] > 1 else volume.repeat(2, axis=-1)  # voxels are read in pairs
    source, target = queue.hold(volume), queue.hold(out)
    job = locate, blender, source, *read, *extent, target, *shape, planar, *bend, *labelling
    queue.add(warp, job, (*affine, *limits, *box, *numbers))


@lru_cache(256)
def _linear_channels(
    extent: tuple[int, ...], dtype: np.dtype, curves: tuple[Curve, ...], planar: bool
) -> tuple[int, tuple[int, ...], list[float], tuple[float, ...]]:
    """`Warp`'s blender, its fields from `itemsize` to `dy`, its limits and its curves."""
    clips = any(curve.low > -np.inf or curve.high < np.inf for curve in curves)
    moves_zero = any(curve.keep_zero for curve in curves)
    blender = linear_blender(not planar, clips, moves_zero).address(dtype) if curves else 0
    depth, height, width = extent[0], extent[1], max(extent[2], 2)
    strides = depth * height * width, height * width, width, 0
    steps = height * width * (depth > 1), width * (height > 1)
    limits = [float(n) for size in extent for n in (0, size - 1, max(size - 2, 0))]
    numbers = tuple(n for curve in curves for n in curve_numbers(curve))
    return blender, (dtype.itemsize, len(curves), *strides, *steps), limits, numbers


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
    strides = extent[1] * extent[2], extent[2]
    first = queue.hold(volume) + (z * strides[0] + y * strides[1] + x) * itemsize
    reader, made = read_rows.address(volume.dtype), (not planar, room, plane, pitch, room + size)

    origin = (BORDER - 1 - y) * pitch + BORDER - 1 - x + (0 if planar else (BORDER - 1 - z) * plane)
    blender, source = blend_cubic.address(_REAL), room - 4 * z * plane if planar else room
    read = blender, source, 4, 1, 0, plane, pitch, origin, 0 if planar else plane, pitch
    limits = [n for side in part for n in (side.start - 0.5, side.stop - 0.5, side.stop - 1)]
    for channel, curve in enumerate(curves):
        box = reader, first + channel * volume[0].nbytes, itemsize, *strides, *sizes, *made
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
