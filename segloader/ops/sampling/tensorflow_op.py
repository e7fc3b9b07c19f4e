"""`grid_sample_3d` on TensorFlow tensors, with its gradients.

A graph that is being saved must run without Python, so it gets the sampler in plain TensorFlow
ops. That follows the kernels' rules for edges, rounding and coordinates that are not finite.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tensorflow as tf
import torch

from segloader.ops import checks
from segloader.ops.graph import call_torch, in_save_context, known_shape, torch_gradient
from segloader.ops.sampling import torch_op

VOLUME, GRID, OFFSET, INV_SCALE = range(4)


@tf.autograph.experimental.do_not_convert
def sample(
    volume: Any, grid: Any, offset: Any, inv_scale: Any, mode: str, channels_last: bool = False
) -> tf.Tensor:
    volume, grid = tf.convert_to_tensor(volume), tf.convert_to_tensor(grid)
    checks.check_dtypes(volume, grid)
    checks.check_shapes(known_shape("volume", volume), known_shape("grid", grid), channels_last)
    inputs = [
        volume,
        grid,
        _triple("offset", 0.0 if offset is None else offset, grid),
        _triple("inv_scale", 1.0 if inv_scale is None else inv_scale, grid),
    ]
    batch = volume.shape[:-4].merge_with(grid.shape[:-4])
    shape = checks.sampled_shape([*batch, *volume.shape[-4:]], tuple(grid.shape), channels_last)
    if not tf.executing_eagerly() and in_save_context():
        return tf.ensure_shape(_without_python(inputs, mode, channels_last), shape)
    spec = tf.TensorSpec(shape, tf.float32)
    forward = partial(_forward, mode, channels_last)

    def with_gradient(which: int, value: Callable[[], tf.Tensor]) -> tf.Tensor:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            backward = partial(_gradient, which, mode, channels_last)
            return torch_gradient(backward, upstream, inputs, inputs[which])

        return tf.custom_gradient(lambda _: (value(), gradient))(inputs[which])

    out = with_gradient(GRID, lambda: call_torch(forward, inputs, [spec])[0])
    # A custom gradient is not told which of its inputs are wanted. Each other input gets a term
    # of zeros instead, so a tape skips the volume's costly gradient when nothing asks for it.
    others = {
        VOLUME: volume.dtype.is_floating,
        OFFSET: checks.is_tensorflow(offset),
        INV_SCALE: checks.is_tensorflow(inv_scale),
    }
    zeros = partial(tf.zeros_like, tf.stop_gradient(out))
    terms = [with_gradient(which, zeros) for which, wanted in others.items() if wanted]
    return tf.add_n([out, *terms]) if terms else out


def _without_python(inputs: list[tf.Tensor], mode: str, channels_last: bool) -> tf.Tensor:
    volume, grid, offset, inv_scale = inputs
    if channels_last:
        return _in_plain_ops(volume, grid, offset, inv_scale, mode)
    to_last, to_first = (
        ([0, 2, 3, 4, 1], [0, 4, 1, 2, 3])
        if len(volume.shape) == 5
        else ([1, 2, 3, 0], [3, 0, 1, 2])
    )
    out = _in_plain_ops(tf.transpose(volume, to_last), grid, offset, inv_scale, mode)
    return tf.transpose(out, to_first)


def _triple(name: str, value: Any, grid: tf.Tensor) -> tf.Tensor:
    if checks.is_tensorflow(value):
        value = tf.cast(tf.convert_to_tensor(value), tf.float32)
    else:
        value = tf.constant(torch_op.constant(name, value).numpy())
    checks.check_triple(name, known_shape(name, value), grid.shape)
    return value


def _beside_grid(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """TensorFlow chooses the device of small tensors itself, so they follow the grid."""
    return [tensors[VOLUME], *(each.to(tensors[GRID].device) for each in tensors[GRID:])]


def _forward(mode: str, channels_last: bool, *inputs: torch.Tensor) -> list[torch.Tensor]:
    volume, grid, offset, inv_scale = _beside_grid(inputs)
    return [torch_op.sample(volume, grid, offset, inv_scale, mode, channels_last)]


def _gradient(
    which: int, mode: str, channels_last: bool, upstream: torch.Tensor, *inputs: torch.Tensor
) -> torch.Tensor:
    volume, grid, offset, inv_scale, upstream = _beside_grid([*inputs, upstream])
    if channels_last:
        upstream, volume = upstream.movedim(-1, -4), volume.movedim(-1, -4)
    if which in (OFFSET, INV_SCALE):
        wanted = (offset if which == OFFSET else inv_scale).requires_grad_()
        with torch.enable_grad():
            out = torch_op.sample(volume, grid, offset, inv_scale, mode)
        return torch.autograd.grad(out, wanted, upstream)[0]
    tensors = [each if grid.ndim == 5 else each[None] for each in (upstream, volume, grid)]
    frame = torch_op.make_frame(offset, inv_scale, grid)
    options = mode == "nearest", which == VOLUME, which == GRID
    gradients = torch_op.backward_op(*tensors, frame, *options)
    gradient = gradients[which].view((volume, grid)[which].shape)
    return gradient.movedim(-4, -1) if channels_last and which == VOLUME else gradient


NOWHERE = -2.0  # an index whose voxel and next voxel both lie outside


def _in_plain_ops(
    volume: tf.Tensor, grid: tf.Tensor, offset: tf.Tensor, inv_scale: tf.Tensor, mode: str
) -> tf.Tensor:
    """Sample a channels-last volume, with or without a batch axis. The result is channels last."""
    if volume.shape.rank == 4:
        return _in_plain_ops(volume[None], grid[None], offset, inv_scale, mode)[0]
    shape = tf.shape(volume, out_type=tf.int64)
    items, depth, height, width, channels = tf.unstack(shape)
    sizes = tf.stack([width, height, depth])
    voxels = tf.reshape(volume, [items, depth * height * width, channels])

    def read(x: tf.Tensor, y: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (z >= 0) & (z < depth)
        at = tf.where(inside, (z * height + y) * width + x, tf.zeros_like(x))
        values = tf.cast(tf.gather(voxels, at, batch_dims=1), tf.float32)
        return tf.where(inside[..., None], values, 0.0)

    index = _index(grid, offset, inv_scale, tf.cast(sizes, tf.float32))
    below = tf.floor(index)
    first, fraction = tf.cast(below, tf.int64), index - below
    if mode == "nearest":
        return read(*tf.unstack(first + tf.cast(fraction >= 0.5, tf.int64), 3, axis=-1))
    x, y, z = tf.unstack(first, 3, axis=-1)
    fx, fy, fz = tf.split(fraction, 3, axis=-1)

    def row(y: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
        return _mix(read(x, y, z), read(x + 1, y, z), fx)

    def plane(z: tf.Tensor) -> tf.Tensor:
        return _mix(row(y, z), row(y + 1, z), fy)

    return _mix(plane(z), plane(z + 1), fz)


def _index(grid: tf.Tensor, offset: tf.Tensor, inv_scale: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    offset, inv_scale = (
        each[:, None, None, None] if each.shape.rank == 2 else each for each in (offset, inv_scale)
    )
    finite = tf.math.is_finite(grid)  # or 0 × NaN would reach the gradient of inv_scale
    index = (tf.where(finite, grid, 0.0) - offset) * inv_scale
    return tf.where(finite & (index > NOWHERE) & (index <= sizes), index, NOWHERE)


def _mix(low: tf.Tensor, high: tf.Tensor, fraction: tf.Tensor) -> tf.Tensor:
    return low * (1 - fraction) + high * fraction
