"""Running a Python function for each batch on tf.data's threads."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from segloader._checks import whole
from segloader.engines.base import Array, Engine


class _Gate:
    """Keeps tf.data's threads out of Python while the interpreter shuts down.

    A thread that wants the GIL then is stopped for good, and the iterator that waits for it hangs
    the process. So at exit new calls fail at once, which fills the prefetch buffers and leaves
    the threads idle, and running calls are waited for.
    """

    def __init__(self) -> None:
        self._running: set[int] = set()
        self._closed = False
        self._last_call = 0.0

    def call(self, function: Callable[[int], Any], step: int) -> Any:
        thread = threading.get_ident()
        self._running.add(thread)
        try:
            if self._closed:
                raise RuntimeError("the process is exiting")
            return function(step)
        finally:
            self._last_call = time.monotonic()
            self._running.discard(thread)

    def close(self) -> None:
        self._closed = True
        while self._running or time.monotonic() - self._last_call < 0.2:
            time.sleep(0.01)


_GATE = _Gate()
atexit.register(_GATE.close)


def guarded(function: Callable[[int], Any]) -> Callable[[Any], Any]:
    """`function`, made safe for tf.data's threads to call with a step."""
    return lambda step: _GATE.call(function, int(step))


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
        from segloader.loaders._device import map_on_device

        return map_on_device(steps, guarded(make), specs, engine.device)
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
