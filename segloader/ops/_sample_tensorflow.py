"""`grid_sample_3d` on TensorFlow tensors, with its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
import torch

from segloader.ops import _checks, _sample_op
from segloader.ops._graph import call_torch, known_shape, torch_gradient

VOLUME, GRID, OFFSET, INV_SCALE = range(4)


@tf.autograph.experimental.do_not_convert
def sample(volume: Any, grid: Any, offset: Any, inv_scale: Any, mode: str) -> tf.Tensor:
    volume, grid = tf.convert_to_tensor(volume), tf.convert_to_tensor(grid)
    _checks.check_dtypes(volume, grid)
    _checks.check_shapes(known_shape("volume", volume), known_shape("grid", grid))
    inputs = [
        volume,
        grid,
        _triple("offset", 0.0 if offset is None else offset, grid),
        _triple("inv_scale", 1.0 if inv_scale is None else inv_scale, grid),
    ]
    batch = volume.shape[:-4].merge_with(grid.shape[:-4])
    spec = tf.TensorSpec([*batch, volume.shape[-4], *grid.shape[-4:-1]], tf.float32)

    def with_gradient(which: int, value: Callable[[], tf.Tensor]) -> tf.Tensor:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return torch_gradient(partial(_gradient, which, mode), upstream, inputs, inputs[which])

        return tf.custom_gradient(lambda _: (value(), gradient))(inputs[which])

    out = with_gradient(GRID, lambda: call_torch(partial(_forward, mode), inputs, [spec])[0])
    # A custom gradient is not told which of its inputs are wanted. Each other input gets a term
    # of zeros instead, so a tape skips the volume's costly gradient when nothing asks for it.
    others = {
        VOLUME: volume.dtype.is_floating,
        OFFSET: _checks.is_tensorflow(offset),
        INV_SCALE: _checks.is_tensorflow(inv_scale),
    }
    zeros = partial(tf.zeros_like, tf.stop_gradient(out))
    terms = [with_gradient(which, zeros) for which, wanted in others.items() if wanted]
    return tf.add_n([out, *terms]) if terms else out


def _triple(name: str, value: Any, grid: tf.Tensor) -> tf.Tensor:
    if _checks.is_tensorflow(value):
        value = tf.cast(tf.convert_to_tensor(value), tf.float32)
    else:
        value = tf.constant(_sample_op.constant(name, value).numpy())
    _checks.check_triple(name, known_shape(name, value), grid.shape)
    return value


def _beside(grid: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
    """TensorFlow chooses the device of small tensors itself, so they follow the grid."""
    return [value.to(grid.device) for value in values]


def _forward(
    mode: str, volume: torch.Tensor, grid: torch.Tensor, *frame: torch.Tensor
) -> list[torch.Tensor]:
    offset, inv_scale = _beside(grid, *frame)
    return [_sample_op.sample(volume, grid, offset, inv_scale, mode)]


def _gradient(
    which: int,
    mode: str,
    upstream: torch.Tensor,
    volume: torch.Tensor,
    grid: torch.Tensor,
    *frame: torch.Tensor,
) -> torch.Tensor:
    upstream, offset, inv_scale = _beside(grid, upstream, *frame)
    if which in (OFFSET, INV_SCALE):
        wanted = (offset if which == OFFSET else inv_scale).requires_grad_()
        with torch.enable_grad():
            out = _sample_op.sample(volume, grid, offset, inv_scale, mode)
        return torch.autograd.grad(out, wanted, upstream)[0]
    tensors = [each if grid.ndim == 5 else each[None] for each in (upstream, volume, grid)]
    gradients = _sample_op.backward_op(
        *tensors,
        _sample_op.make_frame(offset, inv_scale, grid),
        mode == "nearest",
        which == VOLUME,
        which == GRID,
    )
    return gradients[which].view((volume, grid)[which].shape)
