"""A batch maker as a tf.data pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from segloader._core.checks import whole
from segloader._core.process import calls
from segloader.engines.base import Array
from segloader.loaders.batch_maker import BatchMaker, Position
from segloader.loaders.feeds import tf_internals
from segloader.loaders.feeds.lookahead import Form, Lookahead, ProcessCrew, processes_for
from segloader.loaders.feeds.tensorflow.iterators import guarded

if TYPE_CHECKING:
    from segloader.loaders.feeds.workers.pool import Processes

_POSITION = "segloader_position"


def dataset(
    maker: BatchMaker, read_threads: int, processes: "Processes | None" = None
) -> tf.data.Dataset:
    """The maker's batches in order, made on that many of tf.data's threads, or by `processes`."""
    if read_threads != tf.data.AUTOTUNE:
        whole("read_threads, unless it is AUTOTUNE,", read_threads)
    flat = [tf.TensorSpec((maker.fixed_size, *slot.shape), slot.dtype) for slot in maker.slots]
    specs, engine = maker.pack(flat), maker.reader.engine
    if engine.device is not None:
        return _marked(map_on_device(_numbers(maker), maker.make, specs, engine.device), maker)

    make = maker.make
    if processes is not None:
        processes.start()  # here, because tf.data would wrap its errors in its own
        # One thread fetches. More would only wait, and keep the model from TensorFlow's threads.
        crew = ProcessCrew(maker, Form.of(maker.slots, "numpy"), processes)
        make, read_threads = Lookahead(maker, crew).make, 1

    @_until_exit
    def arrays(number: int) -> list[np.ndarray]:
        return make(number) if processes else list(map(engine.to_numpy, make(number)))

    @tf.autograph.experimental.do_not_convert
    def batch(number: tf.Tensor) -> Any:
        types = [spec.dtype for spec in flat]
        tensors = tf.nest.flatten(tf.numpy_function(arrays, [number], types, name="segloader"))
        for tensor, spec in zip(tensors, flat, strict=True):
            tensor.set_shape(spec.shape)
        return maker.pack(tensors)

    batches = _numbers(maker).map(batch, num_parallel_calls=read_threads, deterministic=True)
    batches = _marked(batches.prefetch(2), maker)
    batches.segloader_processes = processes.count if processes else 0  # for the profiler
    return batches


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
        workers = context.num_input_pipelines
        own = replace(
            maker,
            batch_size=size,
            shard=(context.input_pipeline_id, workers),
            per_step=context.num_replicas_in_sync // workers,
        )
        return dataset(own, read_threads, processes_for(own, "numpy", processes))

    batches = strategy.distribute_datasets_from_function(shard)
    # Keras takes this for the number of steps, but TensorFlow counts each replica's batch.
    tf_internals.set_cardinality(batches, len(maker))
    return _marked(batches, maker)


def position_of(batches: Any) -> Position | None:
    """The position of a training dataset, if this is one just as its loader made it."""
    return getattr(batches, _POSITION, None)


def positions_of(batches: Any) -> list[Position]:
    """The position behind each use of a training dataset, also after `map`, `zip` and so on."""
    if (own := position_of(batches)) is not None:
        return [own]
    inputs = tf_internals.inputs_of(batches) if isinstance(batches, tf.data.Dataset) else []
    return [position for each in inputs for position in positions_of(each)]


def _marked(batches: Any, maker: BatchMaker) -> Any:
    batches = guarded(batches)
    batches.segloader_maker = maker  # for the profiler
    if isinstance(maker.patches, Position):
        setattr(batches, _POSITION, maker.patches)
    return batches


def _numbers(maker: BatchMaker) -> tf.data.Dataset:
    """The numbers of each pass's batches."""
    if isinstance(maker.patches, range):
        fixed = maker.next_pass()
        return tf.data.Dataset.range(fixed.start, fixed.stop, fixed.step)

    @_until_exit
    def next_pass(_: int) -> np.ndarray:
        numbers = maker.next_pass()
        return np.array([numbers.start, numbers.stop, numbers.step], np.int64)

    # Keras makes iterators that it never reads, so a pass counts once a batch is asked for.
    @tf.autograph.experimental.do_not_convert
    def one_pass(zero: tf.Tensor) -> tf.data.Dataset:
        bounds = tf.ensure_shape(tf.numpy_function(next_pass, [zero], tf.int64), (3,))
        return tf.data.Dataset.range(*tf.unstack(bounds))

    numbers = tf.data.Dataset.range(1).flat_map(one_pass)
    return numbers.apply(tf.data.experimental.assert_cardinality(len(maker)))


def _until_exit(function: Callable[[int], Any]) -> Callable[[Any], Any]:
    """`function`, made safe for tf.data's threads to call with a number."""

    def call(number: Any) -> Any:
        with calls:
            return function(int(number))

    return call


PREFETCH = 2  # batches; a fixed number, since tf.data tunes by the host's memory, not the GPU's


def map_on_device(
    steps: tf.data.Dataset,
    make: Callable[[int], Sequence[Array]],
    structure: Any,
    device: str,
) -> tf.data.Dataset:
    """Yield `make(step)` for each int64 of `steps`, in order, made ahead on one thread.

    `structure` is a nest of `tf.TensorSpec`. `make` returns its tensors as a flat list, on the
    torch device `device`, and must not write to them afterwards.

    An iterator runs its functions on the device of the dataset's last
    step, and few steps have GPU kernels: one added to the result brings the batches to the host.
    """
    import torch

    from segloader.ops.bridge import tensorflow_device
    from segloader.ops.checks import dtype_name
    from segloader.ops.graph import call_torch

    specs = tf.nest.flatten(structure)
    place = torch.device(device)
    target = tensorflow_device(place)

    def checked(step: torch.Tensor) -> Sequence[torch.Tensor]:
        tensors = make(int(step))
        found = [tf.TensorSpec(tuple(each.shape), dtype_name(each)) for each in tensors]
        if len(found) != len(specs) or not all(map(tf.TensorSpec.is_compatible_with, specs, found)):
            raise ValueError(f"Step {int(step)} gave {found}, but {list(specs)} was declared.")
        for tensor in tensors:
            if tensorflow_device(tensor.device) != target:
                raise ValueError(f"Step {int(step)} gave a tensor on {tensor.device}, not {place}.")
        return tensors

    @tf.autograph.experimental.do_not_convert
    def batch(step: tf.Tensor) -> Any:
        return tf.nest.pack_sequence_as(structure, call_torch(checked, [step], specs))

    numbers = steps.apply(tf.data.experimental.copy_to_device(target))
    return tf_internals.Counted(
        _map(numbers, batch, target).prefetch(PREFETCH), steps.cardinality()
    )


def _map(
    numbers: tf.data.Dataset, batch: Callable[[tf.Tensor], Any], target: str
) -> tf.data.Dataset:
    """`Dataset.map` has a kernel for the CPU alone, and `map_on_gpu` for the GPU alone."""
    with tf.device(target):
        if "GPU" not in target:
            return numbers.map(batch)
        return tf_internals.map_on_gpu(numbers, batch)
