"""A training dataset's place in its loader's endless stream."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from segloader.loaders.feeds.tf_data import guarded


class Stream:
    """Counts the passes over a dataset, each `length` steps long."""

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length
        self.seek(0)

    def seek(self, steps: int) -> None:
        """Make the next pass begin that many steps after the first one did."""
        self._starts = itertools.count(self.start + steps, self.length)

    def batches(self, rank: int, count: int, per_step: int) -> tf.data.Dataset:
        """One shard's batch numbers in the unsharded stream; a step takes `per_step` of them."""
        stride = count * per_step

        def next_start(_: int) -> np.int64:
            return np.int64(next(self._starts))

        # Keras makes iterators that it never reads, so a pass counts once a batch is asked for.
        @tf.autograph.experimental.do_not_convert
        def one_pass(zero: tf.Tensor) -> tf.data.Dataset:
            start = tf.ensure_shape(tf.numpy_function(guarded(next_start), [zero], tf.int64), ())
            return tf.data.Dataset.range(
                start * stride + rank, (start + self.length) * stride, count
            )

        steps = tf.data.Dataset.range(1).flat_map(one_pass)
        return steps.apply(tf.data.experimental.assert_cardinality(self.length * per_step))

    def attach(self, dataset: Any) -> Any:
        """Let `Stream.of` find this stream from the dataset."""
        dataset._segloader_stream = self
        return dataset

    @staticmethod
    def of(dataset: Any) -> "Stream":
        """The stream behind a training dataset, also after `map`, `prefetch` and the like."""
        pending = [dataset]
        while pending:
            candidate = pending.pop()
            if hasattr(candidate, "_segloader_stream"):
                return candidate._segloader_stream
            if isinstance(candidate, tf.data.Dataset):
                pending += candidate._inputs()
        raise TypeError(f"expected a dataset made by a TrainLoader, not {dataset!r}")
