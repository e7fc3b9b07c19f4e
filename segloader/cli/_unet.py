"""A small U-Net that trains quickly on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers


def small_unet(
    shape: Sequence[int], channels: int, num_classes: int, filters: Sequence[int] = (16, 32, 64)
) -> keras.Model:
    """Build a U-Net for 2D or 3D patches whose sides are multiples of `2 ** len(filters)`.

    TensorFlow's strided and transposed 3D convolutions are very slow on a CPU. So this one changes
    level by moving blocks of voxels into channels and back, and convolves at half resolution.
    """
    image = keras.Input((*shape, channels))
    x, skips = image, []
    for width in filters:
        x = _convolve(_convolve(layers.Dense(width)(_fold(x)), width), width)
        skips.append(x)
    for skip in skips[-2::-1]:
        width = skip.shape[-1]
        x = _convolve(layers.Add()([_unfold(x, width), skip]), width)
    return keras.Model(image, layers.Softmax()(_unfold(x, num_classes)))


def _convolve(x: Any, width: int) -> Any:
    convolution = layers.Conv3D if len(x.shape) == 5 else layers.Conv2D
    # On a CPU, training is several times slower if a kernel is longer than its input's side.
    kernel = tuple(3 if size >= 3 else 1 for size in x.shape[1:-1])
    x = convolution(width, kernel, padding="same", use_bias=False)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))


def _fold(x: Any) -> Any:
    """Halve each side: every block of 2×2(×2) voxels becomes one voxel's channels."""
    half = [size // 2 for size in x.shape[1:-1]]
    n, channels = len(half), x.shape[-1]
    x = layers.Reshape((*(part for size in half for part in (size, 2)), channels))(x)
    x = layers.Permute((*range(1, 2 * n, 2), *range(2, 2 * n + 1, 2), 2 * n + 1))(x)
    return layers.Reshape((*half, channels * 2**n))(x)


def _unfold(x: Any, channels: int) -> Any:
    """Double each side: every voxel predicts a block of 2×2(×2) voxels."""
    sizes = x.shape[1:-1]
    n, block = len(sizes), (2,) * len(sizes)
    x = layers.Reshape((*sizes, *block, channels))(layers.Dense(channels * math.prod(block))(x))
    x = layers.Permute((*(a for axis in range(1, n + 1) for a in (axis, axis + n)), 2 * n + 1))(x)
    return layers.Reshape((*(2 * size for size in sizes), channels))(x)
