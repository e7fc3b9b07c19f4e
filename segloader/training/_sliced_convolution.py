"""A 3D convolution that is quick on a CPU."""

from typing import Any

import keras
from keras import ops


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
        return own + _padded(to_next[:, :-1], (1, 0)) + _padded(to_previous[:, 1:], (0, 1))


def _padded(x: Any, slices: tuple[int, int]) -> Any:
    return ops.pad(x, [(0, 0), slices, (0, 0), (0, 0), (0, 0)])
