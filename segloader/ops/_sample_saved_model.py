"""The sampler in plain TensorFlow ops, for graphs that must run without Python.

It follows the kernels' rules for edges, rounding and coordinates that are not finite.
"""

import tensorflow as tf

NOWHERE = -2.0  # an index whose voxel and next voxel both lie outside


def sample(
    volume: tf.Tensor, grid: tf.Tensor, offset: tf.Tensor, inv_scale: tf.Tensor, mode: str
) -> tf.Tensor:
    """Sample a channels-last volume, with or without a batch axis. The result is channels last."""
    if volume.shape.rank == 4:
        return sample(volume[None], grid[None], offset, inv_scale, mode)[0]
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
