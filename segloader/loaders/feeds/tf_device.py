"""A tf.data pipeline whose batches are made by torch, and stay on torch's device."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import torch

from segloader.loaders.feeds import tf_internals
from segloader.ops.bridge import tensorflow_device
from segloader.ops.checks import dtype_name
from segloader.ops.graph import call_torch

PREFETCH = 2  # batches; a fixed number, since tf.data tunes by the host's memory, not the GPU's


def map_on_device(
    steps: tf.data.Dataset,
    make: Callable[[int], Sequence[torch.Tensor]],
    structure: Any,
    device: str,
) -> tf.data.Dataset:
    """Yield `make(step)` for each int64 of `steps`, in order, made ahead on one thread.

    `structure` is a nest of `tf.TensorSpec`. `make` returns its tensors as a flat list, on the
    torch device `device`, and must not write to them afterwards.

    An iterator runs its functions on the device of the dataset's last
    step, and few steps have GPU kernels: one added to the result brings the batches to the host.
    """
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
