"""Call torch code on TensorFlow tensors, eagerly or from a graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import torch
from tensorflow.python.saved_model.save_context import in_save_context  # nothing public says so

from segloader._core.process import calls, keeping_denormals
from segloader.ops.bridge import to_tensorflow, to_torch


def call_torch(
    function: Callable[..., Sequence[torch.Tensor]],
    inputs: Sequence[tf.Tensor],
    specs: Sequence[tf.TensorSpec],
) -> list[tf.Tensor]:
    """Return `function(*inputs)`, whose results must be as `specs` says."""
    if tf.executing_eagerly():
        return [to_tensorflow(result) for result in function(*map(to_torch, inputs))]

    if in_save_context():
        raise ValueError(
            "This SavedModel would call segloader through Python, and so not run in another "
            "process. If it holds a filter of segloader.ops, apply that outside the model. If it "
            "holds grid_sample_3d in a concrete function that was traced before saving, save a "
            "tf.function with an input_signature instead, or use model.export()."
        )

    # tf.py_function has no GPU kernel for int32, and would move the whole call to the CPU.
    narrow = [tensor.dtype == tf.int32 for tensor in inputs]

    @keeping_denormals
    def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
        with calls:
            arguments = zip(map(to_torch, tensors), narrow, strict=True)
            results = function(*(each.int() if cast else each for each, cast in arguments))
            return [to_tensorflow(r.long() if r.dtype == torch.int32 else r) for r in results]

    results = tf.py_function(
        run,
        [tf.cast(tensor, _carried(tensor.dtype)) for tensor in inputs],
        [_carried(spec.dtype) for spec in specs],
    )
    for result, spec in zip(results, specs, strict=True):
        result.set_shape(spec.shape)
    return [tf.cast(result, spec.dtype) for result, spec in zip(results, specs, strict=True)]


def _carried(dtype: tf.DType) -> tf.DType:
    return tf.int64 if dtype == tf.int32 else dtype


def torch_gradient(
    function: Callable[..., torch.Tensor],
    upstream: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    like: tf.Tensor,
) -> tf.Tensor:
    """Return `function(upstream, *inputs)` as the gradient of `like`; it has none of its own."""

    @tf.custom_gradient
    def gradient(*tensors: tf.Tensor) -> tuple[tf.Tensor, Callable[..., None]]:
        spec = tf.TensorSpec(like.shape, like.dtype)
        return call_torch(lambda *each: [function(*each)], tensors, [spec])[0], _refuse

    return gradient(tf.convert_to_tensor(upstream), *inputs)


def _refuse(upstream: tf.Tensor) -> None:
    raise NotImplementedError("segloader.ops has no second derivatives in TensorFlow.")


def known_shape(name: str, tensor: tf.Tensor) -> tuple[int | None, ...]:
    if tensor.shape.rank is None:
        raise ValueError(f"The number of axes of {name} is unknown. Set it with tf.ensure_shape.")
    return tuple(tensor.shape)


@tf.autograph.experimental.do_not_convert
def filter_with_gradient(
    function: Callable[..., torch.Tensor], inputs: list[Any], dtype: torch.dtype, output: Any
) -> Any:
    if isinstance(output, tf.Tensor):
        raise TypeError(
            "A tf.Tensor cannot be written to: others may share its memory. "
            "Pass a tf.Variable as output (and as input, to filter in place), or use the result."
        )
    input, *others = (tf.convert_to_tensor(each) for each in inputs)
    spec = tf.TensorSpec(input.shape, str(dtype).removeprefix("torch."))

    def filtered() -> tf.Tensor:
        return call_torch(lambda *each: [function(*each)], [input, *others], [spec])[0]

    def pulled_back(upstream: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            result = function(values.requires_grad_())
        return torch.autograd.grad(result, values, upstream.to(values.device))[0]

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return torch_gradient(pulled_back, upstream, [input], input)

    if input.dtype.is_floating and dtype.is_floating_point:
        result = tf.custom_gradient(lambda _: (filtered(), gradient))(input)
    else:
        result = filtered()
    if output is None:
        return result
    output.assign(tf.cast(result, output.dtype))
    return output
