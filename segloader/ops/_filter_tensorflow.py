"""Run a filter on TensorFlow tensors."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import torch

from segloader.ops._graph import call_torch, torch_gradient


@tf.autograph.experimental.do_not_convert
def run(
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
