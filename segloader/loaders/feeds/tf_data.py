"""Running a Python function for each batch on tf.data's threads."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from segloader._core.checks import whole
from segloader._core.shutdown import calls
from segloader.engines.base import Array, Engine


def guarded(function: Callable[[int], Any]) -> Callable[[Any], Any]:
    """`function`, made safe for tf.data's threads to call with a step."""

    def call(step: Any) -> Any:
        with calls:
            return function(int(step))

    return call


def build(
    steps: tf.data.Dataset,
    make: Callable[[int], Sequence[Array]],
    specs: Any,
    read_threads: int,
    engine: Engine,
) -> tf.data.Dataset:
    if read_threads != tf.data.AUTOTUNE:
        whole("read_threads, unless it is AUTOTUNE,", read_threads)
    if engine.device is not None:
        from segloader.loaders.feeds.tf_device import map_on_device

        return map_on_device(steps, make, specs, engine.device)
    flat = tf.nest.flatten(specs)

    @guarded
    def arrays(step: int) -> list[np.ndarray]:
        return [engine.to_numpy(array) for array in make(step)]

    @tf.autograph.experimental.do_not_convert
    def batch(step: tf.Tensor) -> Any:
        tensors = tf.numpy_function(arrays, [step], [spec.dtype for spec in flat], name="segloader")
        tensors = tf.nest.flatten(tensors)
        for tensor, spec in zip(tensors, flat, strict=True):
            tensor.set_shape(spec.shape)
        return tf.nest.pack_sequence_as(specs, tensors)

    return steps.map(batch, num_parallel_calls=read_threads, deterministic=True).prefetch(2)
