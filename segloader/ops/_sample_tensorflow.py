"""`grid_sample_3d` on TensorFlow tensors, with its gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
import torch

from segloader.ops import _checks, _sample_saved_model, _sample_torch, _save_context
from segloader.ops._graph import call_torch, known_shape, torch_gradient

VOLUME, GRID, OFFSET, INV_SCALE = range(4)


@tf.autograph.experimental.do_not_convert
def sample(
    volume: Any, grid: Any, offset: Any, inv_scale: Any, mode: str, channels_last: bool = False
) -> tf.Tensor:
    volume, grid = tf.convert_to_tensor(volume), tf.convert_to_tensor(grid)
    _checks.check_dtypes(volume, grid)
    _checks.check_shapes(known_shape("volume", volume), known_shape("grid", grid), channels_last)
    inputs = [
        volume,
        grid,
        _triple("offset", 0.0 if offset is None else offset, grid),
        _triple("inv_scale", 1.0 if inv_scale is None else inv_scale, grid),
    ]
    batch = volume.shape[:-4].merge_with(grid.shape[:-4])
    shape = _checks.sampled_shape([*batch, *volume.shape[-4:]], tuple(grid.shape), channels_last)
    if not tf.executing_eagerly() and _save_context.is_saving() is not False:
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
        OFFSET: _checks.is_tensorflow(offset),
        INV_SCALE: _checks.is_tensorflow(inv_scale),
    }
    zeros = partial(tf.zeros_like, tf.stop_gradient(out))
    terms = [with_gradient(which, zeros) for which, wanted in others.items() if wanted]
    return tf.add_n([out, *terms]) if terms else out


def _without_python(inputs: list[tf.Tensor], mode: str, channels_last: bool) -> tf.Tensor:
    volume, grid, offset, inv_scale = inputs
    if channels_last:
        return _sample_saved_model.sample(volume, grid, offset, inv_scale, mode)
    to_last, to_first = (
        ([0, 2, 3, 4, 1], [0, 4, 1, 2, 3])
        if len(volume.shape) == 5
        else ([1, 2, 3, 0], [3, 0, 1, 2])
    )
    out = _sample_saved_model.sample(tf.transpose(volume, to_last), grid, offset, inv_scale, mode)
    return tf.transpose(out, to_first)


def _triple(name: str, value: Any, grid: tf.Tensor) -> tf.Tensor:
    if _checks.is_tensorflow(value):
        value = tf.cast(tf.convert_to_tensor(value), tf.float32)
    else:
        value = tf.constant(_sample_torch.constant(name, value).numpy())
    _checks.check_triple(name, known_shape(name, value), grid.shape)
    return value


def _beside(grid: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
    """TensorFlow chooses the device of small tensors itself, so they follow the grid."""
    return [value.to(grid.device) for value in values]


def _forward(
    mode: str, channels_last: bool, volume: torch.Tensor, grid: torch.Tensor, *frame: torch.Tensor
) -> list[torch.Tensor]:
    offset, inv_scale = _beside(grid, *frame)
    return [_sample_torch.sample(volume, grid, offset, inv_scale, mode, channels_last)]


def _gradient(
    which: int,
    mode: str,
    channels_last: bool,
    upstream: torch.Tensor,
    volume: torch.Tensor,
    grid: torch.Tensor,
    *frame: torch.Tensor,
) -> torch.Tensor:
    upstream, offset, inv_scale = _beside(grid, upstream, *frame)
    if channels_last:
        upstream, volume = upstream.movedim(-1, -4), volume.movedim(-1, -4)
    if which in (OFFSET, INV_SCALE):
        wanted = (offset if which == OFFSET else inv_scale).requires_grad_()
        with torch.enable_grad():
            out = _sample_torch.sample(volume, grid, offset, inv_scale, mode)
        return torch.autograd.grad(out, wanted, upstream)[0]
    tensors = [each if grid.ndim == 5 else each[None] for each in (upstream, volume, grid)]
    gradients = _sample_torch.backward_op(
        *tensors,
        _sample_torch.make_frame(offset, inv_scale, grid),
        mode == "nearest",
        which == VOLUME,
        which == GRID,
    )
    gradient = gradients[which].view((volume, grid)[which].shape)
    return gradient.movedim(-4, -1) if channels_last and which == VOLUME else gradient
