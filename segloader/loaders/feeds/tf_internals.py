"""The few things that are needed of tf.data, and that it has no public name for."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def _lacking(purpose: str) -> RuntimeError:
    return RuntimeError(
        f"segloader cannot {purpose} with TensorFlow {tf.__version__}. Upgrade segloader, or "
        "install an earlier TensorFlow."
    )


def inputs_of(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that this one was made from."""
    if not hasattr(dataset, "_inputs"):
        raise _lacking("find the loader behind a changed dataset")
    return list(dataset._inputs())


def step_of(dataset: tf.data.Dataset) -> str:
    """The step that made this dataset, such as "Zip" or "ParallelMap"."""
    return type(dataset).__name__.lstrip("_").removesuffix("Dataset")


def set_cardinality(distributed: Any, steps: int) -> None:
    distributed._cardinality = steps
    if distributed.cardinality != steps:
        raise _lacking("give a distributed dataset its length")


def map_on_gpu(dataset: tf.data.Dataset, function: Callable[..., Any]) -> tf.data.Dataset:
    try:
        from tensorflow.python.data.experimental.ops import prefetching_ops

        return dataset.apply(prefetching_ops.map_on_gpu(function))
    except (ImportError, AttributeError) as error:
        raise _lacking("keep batches on the GPU") from error


class Counted(tf.data.Dataset):
    """A dataset with the length that `copy_to_device` loses. `assert_cardinality` is CPU-only."""

    def __init__(self, dataset: tf.data.Dataset, cardinality: tf.Tensor) -> None:
        if not hasattr(dataset, "_variant_tensor"):
            raise _lacking("keep batches on the GPU")
        self._dataset = dataset
        self._cardinality = cardinality
        super().__init__(dataset._variant_tensor)

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def cardinality(self) -> tf.Tensor:
        return self._cardinality
