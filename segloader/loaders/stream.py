"""A training dataset's place in its loader's endless stream."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from segloader.loaders.pipeline import guarded


class Stream:
    """Counts the passes over a dataset, each `length` steps long."""

    def __init__(self, start: int, length: int) -> None:
        self.start, self.length = start, length
        self.seek(0)

    def seek(self, passes: int) -> None:
        """Make the next pass the one that follows that many others."""
        self._passes = itertools.count(passes)

    def steps(self, rank: int, count: int) -> tf.data.Dataset:
        """The numbers of one shard's batches in the unsharded stream."""

        def next_start(_: int) -> np.int64:
            return np.int64(self.start + next(self._passes) * self.length)

        # Keras makes iterators that it never reads, so a pass counts once a batch is asked for.
        @tf.autograph.experimental.do_not_convert
        def one_pass(zero: tf.Tensor) -> tf.data.Dataset:
            start = tf.ensure_shape(tf.numpy_function(guarded(next_start), [zero], tf.int64), ())
            return tf.data.Dataset.range(start * count + rank, (start + self.length) * count, count)

        steps = tf.data.Dataset.range(1).flat_map(one_pass)
        return steps.apply(tf.data.experimental.assert_cardinality(self.length))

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
