"""A batch maker as a tf.data pipeline: on the host, on a torch device, or shared among replicas."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from segloader._core.process import calls
from segloader.engines.base import Array
from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.feeds.lookahead import Lookahead, process_pool, thread_count, workers_for
from segloader.loaders.feeds.tensorflow.iterators import guarded, with_length

if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import ProcessPool

_PREFETCH = 2  # batches; a fixed number, since tf.data tunes by the host's memory, not the GPU's
_numbers = itertools.count()
_tagged: weakref.WeakValueDictionary[str, Position] = weakref.WeakValueDictionary()


def dataset(
    maker: BatchMaker, read_threads: int, pool: "ProcessPool | None" = None
) -> tf.data.Dataset:
    """The maker's batches in order, made on that many of tf.data's threads, or by the pool."""
    read_threads = thread_count(read_threads)
    flat = [tf.TensorSpec((maker.fixed_size, *slot.shape), slot.dtype) for slot in maker.slots]
    burst, make, engine = 1 if pool else maker.burst, maker.make_from, maker.reader.engine
    firsts = _firsts(maker, burst)
    if engine.device is not None:
        batches = _with_options(map_on_device(firsts, make, maker.pack(flat), engine.device), maker)
        return _marked(with_length(batches, len(maker)), maker, 0)
    if pool is not None:
        pool.start()  # here, because tf.data would wrap its errors in its own
        # One thread fetches. More would only wait, and keep the model from TensorFlow's threads.
        make, read_threads = Lookahead(maker, workers_for(maker, "numpy", 1, pool)).make, 1

    def arrays(first: int) -> list[np.ndarray]:
        with calls:
            if pool:
                return make(int(first))
            made = maker.make_burst(range(int(first), first + burst * maker.stride, maker.stride))
            return [engine.to_numpy(array) for batch in made for array in batch]

    @tf.autograph.experimental.do_not_convert
    def make_burst(first: tf.Tensor) -> Any:
        types = [spec.dtype for spec in flat] * burst
        tensors = tf.nest.flatten(tf.numpy_function(arrays, [first], types, name="segloader"))
        for tensor, spec in zip(tensors, flat * burst, strict=True):
            tensor.set_shape(spec.shape)
        made = [maker.pack(tensors[n : n + len(flat)]) for n in range(0, len(tensors), len(flat))]
        return tuple(made) if burst > 1 else made[0]

    @tf.autograph.experimental.do_not_convert
    def in_turn(*made: Any) -> tf.data.Dataset:
        return functools.reduce(
            tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, made)
        )

    batches = firsts.map(make_burst, num_parallel_calls=read_threads, deterministic=True)
    if burst > 1:
        batches = batches.flat_map(in_turn).take(len(maker))
        batches = batches.apply(tf.data.experimental.assert_cardinality(len(maker)))
    return _marked(
        _with_options(batches.prefetch(_PREFETCH), maker), maker, pool.count if pool else 0
    )


def distributed(
    maker: BatchMaker, strategy: tf.distribute.Strategy, read_threads: int, processes: int
) -> Any:
    """`dataset`, with each of a step's batches shared out among the strategy's replicas."""
    size, rest = divmod(maker.batch_size, strategy.num_replicas_in_sync)
    if rest:
        raise ValueError(
            f"batch_size counts the patches of all {strategy.num_replicas_in_sync} replicas, so it "
            f"must be a multiple of that, not {maker.batch_size}"
        )

    def shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
        assert maker.position is not None
        maker.position.shard = context.input_pipeline_id, context.num_input_pipelines
        own = replace(maker, batch_size=size, shard=maker.position.shard)
        return dataset(own, read_threads, process_pool(own, "numpy", processes))

    # Keras takes the length for the number of steps, but TensorFlow counts each replica's batch.
    batches = with_length(strategy.distribute_datasets_from_function(shard), len(maker))
    return _marked(batches, maker, processes)


def position_of(batches: Any) -> Position | None:
    """The position of a training dataset, if this is one just as its loader made it."""
    maker = getattr(batches, "segloader_maker", None)
    return None if maker is None else maker.position


def positions_of(batches: Any) -> list[Position]:
    """The positions of the training datasets that this one is made of, by `map`, `zip` or so."""
    if (own := position_of(batches)) is not None:
        return [own]
    tags = batches.options().framework_type if isinstance(batches, tf.data.Dataset) else None
    return [_tagged[tag] for tag in dict.fromkeys(tags or ()) if tag in _tagged]


def _with_options(batches: tf.data.Dataset, maker: BatchMaker) -> tf.data.Dataset:
    """Stop the autotuner, and name the position. tf.data hands both on to derived datasets.

    A dying iterator wakes the autotuner's thread before it sets the flag that tells it to end. If
    the thread is quick, it goes back to sleep for up to a minute, and the iterator waits for it.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    if maker.position is not None:
        tag = f"segloader-{next(_numbers)}"
        options.framework_type, _tagged[tag] = [tag], maker.position
    return batches.with_options(options)


def _marked(batches: Any, maker: BatchMaker, processes: int) -> Any:
    """The dataset as a loader hands it out, with what `ResumeStream` and the profiler read."""
    batches = guarded(batches)
    batches.segloader_maker, batches.segloader_processes = maker, processes
    return batches


def _firsts(maker: BatchMaker, burst: int) -> tf.data.Dataset:
    """The first patch of each burst of batches, pass after pass."""
    if maker.position is None:
        fixed = maker.next_pass()
        return tf.data.Dataset.range(fixed.start, fixed.stop, fixed.step)

    def next_pass() -> np.ndarray:
        with calls:
            firsts = maker.next_pass()
        return np.array([firsts.start, firsts.stop, firsts.step * burst], np.int64)

    # Keras makes iterators that it never reads, so a pass counts once a batch is asked for.
    @tf.autograph.experimental.do_not_convert
    def one_pass(_: tf.Tensor) -> tf.data.Dataset:
        bounds = tf.ensure_shape(tf.numpy_function(next_pass, [], tf.int64), (3,))
        return tf.data.Dataset.range(*tf.unstack(bounds))

    firsts = tf.data.Dataset.range(1).flat_map(one_pass)
    return firsts.apply(tf.data.experimental.assert_cardinality(-(-len(maker) // burst)))


def map_on_device(
    steps: tf.data.Dataset, make: Callable[[int], Sequence[Array]], structure: Any, device: str
) -> tf.data.Dataset:
    """Yield `make(step)` for each int64 of `steps`, in order, made ahead on one thread.

    `structure` is a nest of `tf.TensorSpec`. `make` returns its tensors as a flat list, on the
    torch device `device`, and must not write to them afterwards. Few tf.data steps have GPU
    kernels, so one added to the result brings the batches to the host.
    """
    import torch

    from segloader.ops.bridge import tensorflow_device
    from segloader.ops.graph import call_torch

    specs, target = tf.nest.flatten(structure), tensorflow_device(torch.device(device))

    @tf.autograph.experimental.do_not_convert
    def batch(step: tf.Tensor) -> Any:
        tensors = call_torch(lambda number: make(int(number)), [step], specs)
        return tf.nest.pack_sequence_as(structure, tensors)

    numbers = steps.apply(tf.data.experimental.copy_to_device(target))
    with tf.device(target):
        if "GPU" in target:  # `Dataset.map` has no GPU kernel, and this has no public name
            from tensorflow.python.data.experimental.ops.prefetching_ops import map_on_gpu

            batches = numbers.apply(map_on_gpu(batch))
        else:
            batches = numbers.map(batch)
    # `copy_to_device` loses the length, and `assert_cardinality` has no GPU kernel either.
    return with_length(batches.prefetch(_PREFETCH), int(steps.cardinality()))
