"""A U-Net that fits a spec."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from segloader._core.checks import one_of, whole
from segloader.spec.patch_spec import PatchSpec, pyramid_of

_LEAST = 4  # voxels to which a side is halved at most
_COARSE = 2  # times the finest spacing, from which an axis waits for the others


class Level(NamedTuple):
    stride: tuple[int, ...]  # from the level above
    factor: tuple[int, ...]  # from the patch
    kernel: tuple[int, ...]


def levels_of(spec: PatchSpec, halvings: int) -> list[Level]:
    """The patch's own level, and at most `halvings` coarser ones.

    An axis with thick slices is neither halved nor convolved until the others are about as coarse.
    """
    sizes, spacing = list(spec.shape), _spacing(spec)
    stride = factor = (1,) * spec.ndim
    levels: list[Level] = []
    while True:
        long = [size >= 2 * _LEAST for size in sizes]
        finest = min((mm for mm, ok in zip(spacing, long, strict=True) if ok), default=max(spacing))
        fine = [mm < _COARSE * finest for mm in spacing]
        # On a CPU, training is several times slower if a kernel is longer than its input's side.
        kernel = tuple(3 if ok and size >= 3 else 1 for ok, size in zip(fine, sizes, strict=True))
        levels.append(Level(stride, factor, kernel))
        if len(levels) > halvings or not any(long):
            return levels
        stride = tuple(2 if a and b else 1 for a, b in zip(long, fine, strict=True))
        factor = tuple(a * b for a, b in zip(factor, stride, strict=True))
        sizes = [-(-size // step) for size, step in zip(sizes, stride, strict=True)]
        spacing = [mm * step for mm, step in zip(spacing, stride, strict=True)]


def _spacing(spec: PatchSpec) -> list[float]:
    """Where the spec leaves an axis's spacing to the files, the patch is taken to be a cube."""
    axes = list(zip(spec.shape, spec.spacing or [1.0] * spec.ndim, strict=True))
    known = [(size, mm) for size, mm in axes if mm is not None] or [(1, 1.0)]
    side, finest = max(size * mm for size, mm in known), min(mm for _, mm in known)
    return [mm or max(side / size, finest) for size, mm in axes]


@keras.saving.register_keras_serializable(package="segloader")
class SlicedConv3D(keras.layers.Conv3D):
    """A `Conv3D` of 1 or 3 slices, with stride 1 and "same" padding, made of 2D convolutions.

    It trains in under half the time of TensorFlow's own on a CPU, and with oneDNN in far less.
    """

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        depth, height, width, channels = inputs.shape[1:]
        thickness, *sides, _, filters = kernel.shape
        # Each slice gives a part to itself and to its neighbours.
        parts = ops.conv(
            ops.reshape(inputs, (-1, height, width, channels)),
            ops.reshape(ops.transpose(kernel, (1, 2, 3, 0, 4)), (*sides, channels, -1)),
            padding="same",
            data_format="channels_last",
        )
        parts = ops.reshape(parts, (-1, depth, height, width, thickness * filters))
        if thickness == 1:
            return parts
        to_next, own, to_previous = ops.split(parts, 3, axis=-1)
        rest = [(0, 0)] * 3
        own = own + ops.pad(to_next[:, :-1], [(0, 0), (1, 0), *rest])
        return own + ops.pad(to_previous[:, 1:], [(0, 0), (0, 1), *rest])


_FOREGROUND = 0.03  # the share that a new model expects
SIZES = {  # features and residual blocks, from the patch's own level down
    "small": ((0, 16, 32, 64, 96, 128), (0, 1, 1, 1, 1, 1)),
    "large": ((32, 64, 128, 256, 320, 320, 320, 320), (1, 2, 3, 3, 3, 3, 3, 3)),
}


def unet(
    spec: PatchSpec, channels: int, *, size: Literal["small", "large"] = "small"
) -> keras.Model:
    """A 2D or 3D U-Net with a residual encoder, for patches of this spec.

    Each level halves the sides of 8 voxels or more. An axis with thick slices is left alone until
    the others are about as coarse. The model gives float32 probabilities: a softmax over the
    classes, or a sigmoid for each region. With deep supervision it has an output for each of the
    spec's labels, the finest first.

    Args:
        spec: What the patches are. Any shape will do.
        channels: The images' channels, which is `loader.image_shape[-1]`.
        size: "small" trains well on a CPU: it has 16 to 128 features, and convolves from half the
            resolution down. "large" is for a GPU: it has 32 to 320, from the full resolution down.
            The small one normalises over the batch, and the large one each patch.

    Examples:
        >>> sl.training.unet(sl.PatchSpec((16, 16), num_classes=3), channels=1).output_shape
        (None, 16, 16, 3)
    """
    if not isinstance(spec, PatchSpec):
        raise TypeError(f"unet's first argument is a PatchSpec, not {spec!r}")
    one_of("size", size, tuple(SIZES))
    widths, counts, for_gpu = *SIZES[size], size == "large"
    levels = levels_of(spec, len(widths) - 1)
    if len(levels) == 1 and not widths[0]:  # too small a patch to halve
        widths, counts = widths[1:], counts[1:]

    image = x = keras.Input((*spec.shape, whole("channels", channels)), name="image")
    skips = []
    for level, width, count in zip(levels, widths, counts, strict=False):
        if width:
            x = layers.Dense(width)(_fold(x, level.stride))
            for _ in range(count):
                inner = layers.ReLU()(_convolve(x, level.kernel, for_gpu))
                x = layers.ReLU()(layers.Add()([x, _convolve(inner, level.kernel, for_gpu)]))
            skips.append((level, x))

    decoded = [skips.pop()]
    for level, skip in reversed(skips):
        width = skip.shape[-1]
        x = layers.Add()([_unfold(x, decoded[-1][0].stride, skip.shape[1:-1], width), skip])
        x = layers.ReLU()(_convolve(x, level.kernel, for_gpu))
        decoded.append((level, x))

    factors = [(1,) * spec.ndim, *pyramid_of(spec)]
    outputs = [_head(decoded, spec, factor, number) for number, factor in enumerate(factors)]
    return keras.Model(image, tuple(outputs) if len(outputs) > 1 else outputs[0], name="unet")


def _head(
    decoded: Sequence[tuple[Level, Any]], spec: PatchSpec, factor: Sequence[int], number: int
) -> Any:
    """Probabilities at that factor, from the coarsest level that is no coarser, or the finest."""
    level, x = next(
        (one for one in decoded if not any(map(int.__mod__, factor, one[0].factor))), decoded[-1]
    )
    common = np.gcd(factor, level.factor)
    up, down, shape = (np.array([level.factor, factor, spec.shape]) // common).tolist()
    count = len(spec.regions) if spec.regions else spec.num_classes
    # Starting from mostly background saves the steps in which that would be learnt.
    odds = math.log(_FOREGROUND / (1 - _FOREGROUND))
    softmax = [math.log(max(count - 1, 1)) - odds] + [0] * (count - 1)
    activation, prior = ("sigmoid", [odds] * count) if spec.regions else ("softmax", softmax)
    if max(down) > 1:
        x = _fold(_unfold(x, up, shape, x.shape[-1]), down)
        up, shape = [1] * spec.ndim, x.shape[1:-1]
    x = _unfold(x, up, shape, count, prior)
    name = f"label_{number}" if number else "label"
    return layers.Activation(activation, dtype="float32", name=name)(x)


def _convolve(x: Any, kernel: Sequence[int], for_gpu: bool) -> Any:
    kind = layers.Conv2D if len(kernel) == 2 else layers.Conv3D if for_gpu else SlicedConv3D
    x = kind(x.shape[-1], kernel, padding="same", use_bias=False, data_format="channels_last")(x)
    if for_gpu:  # each patch alone, as nnU-Net does; on a CPU that slows a step by a tenth
        return layers.GroupNormalization(groups=-1, epsilon=1e-5)(x)
    return layers.BatchNormalization(momentum=0.95)(x)


# TensorFlow's strided and transposed 3D convolutions train about ten times slower on a CPU than
# these two, which with a dense layer compute the same.


def _fold(x: Any, block: Sequence[int]) -> Any:
    """Every block of voxels becomes one voxel's channels. A side with a remainder is padded."""
    if max(block) == 1:
        return x
    sides, channels, n = x.shape[1:-1], x.shape[-1], len(block)
    if any(extra := [-side % step for side, step in zip(sides, block, strict=True)]):
        pad = layers.ZeroPadding3D if n == 3 else layers.ZeroPadding2D
        x = pad([(0, more) for more in extra], data_format="channels_last")(x)
    sides = np.floor_divide(x.shape[1:-1], block).tolist()
    *split, last = (part for pair in zip(sides, block, strict=True) for part in pair)
    x = layers.Reshape((*split, last * channels))(x)
    x = layers.Permute((*range(1, 2 * n, 2), *range(2, 2 * n + 1, 2)))(x)
    return layers.Reshape((*sides, channels * math.prod(block)))(x)


def _unfold(
    x: Any, block: Sequence[int], shape: Sequence[int], channels: int, bias: Sequence[float] = ()
) -> Any:
    """Every voxel predicts a block of voxels. What lies beyond `shape` is cut off."""
    sides, n = x.shape[1:-1], len(block)
    x = (dense := layers.Dense(channels * math.prod(block)))(x)
    # A block's voxels start alike. Otherwise early predictions show a checkerboard.
    dense.kernel.assign(ops.tile(dense.kernel[:, :channels], (1, math.prod(block))))
    if bias:
        dense.bias.assign(np.tile(np.array(bias, np.float32), math.prod(block)))
    whole_sides = [side * step for side, step in zip(sides, block, strict=True)]
    if max(block) > 1:
        x = layers.Reshape((*sides, *block[:-1], block[-1] * channels))(x)
        x = layers.Permute([a for axis in range(1, n + 1) for a in (axis, axis + n)])(x)
        x = layers.Reshape((*whole_sides, channels))(x)
    if any(extra := [side - kept for side, kept in zip(whole_sides, shape, strict=True)]):
        crop = layers.Cropping3D if n == 3 else layers.Cropping2D
        x = crop([(0, more) for more in extra], data_format="channels_last")(x)
    return x
