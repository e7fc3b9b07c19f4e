"""The devices that a training runs on, under each of Keras's backends."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras

from segloader._core.checks import counted
from segloader._core.process import usable_cores
from segloader.loaders.train import TrainLoader
from segloader.training import ResumeStream

_THREADS = 8  # that make batches for each GPU, at most


@dataclass(frozen=True)
class Hardware:
    """`gpus` are Keras's names of the devices that share each batch, and none means the CPU."""

    gpus: tuple[str, ...] = ()

    @classmethod
    def found(cls) -> "Hardware":
        backend = keras.backend.backend()
        if backend == "torch":  # on which Keras's `fit` uses one device
            import torch

            return cls(("cuda",) * torch.cuda.is_available())
        if backend == "tensorflow":
            import tensorflow as tf

            return cls(tuple(device.name for device in tf.config.list_logical_devices("GPU")))
        return cls(tuple(name for name in keras.distribution.list_devices() if "gpu" in name))

    def __str__(self) -> str:
        devices = f"{counted(len(self.gpus), 'GPU')} in mixed precision" if self.gpus else "the CPU"
        return f"{devices}, with {keras.backend.backend()}"

    def for_batches_of(self, size: int) -> "Hardware":
        """As many of the devices as can share such a batch evenly."""
        counts = (count for count in range(1, len(self.gpus) + 1) if size % count == 0)
        return Hardware(self.gpus[: max(counts, default=0)])

    @property
    def is_distributed(self) -> bool:
        return len(self.gpus) > 1

    def scope(self) -> Any:
        """Build, compile and fit the model that trains in here."""
        return self._strategy.scope() if self.is_distributed else contextlib.nullcontext()

    def loss_scaled(self, optimizer: keras.Optimizer) -> keras.Optimizer:
        """The optimizer for a model in mixed precision, which skips steps that overflow."""
        if self.is_distributed and keras.backend.backend() == "tensorflow":
            return _AllReplicasLossScale(optimizer)
        return keras.optimizers.LossScaleOptimizer(optimizer)

    def feed(self, loader: TrainLoader, size: int, first: int, steps: int) -> tuple[Any, list[Any]]:
        """Those batches of the stream for `fit`, and the callbacks that they need."""
        if keras.backend.backend() != "tensorflow":
            return loader.batches(size, start_step=first, steps=steps), []
        threads = max(min(usable_cores() - 1, _THREADS * len(self.gpus)), 1)
        dataset = loader.dataset(size, start_step=first, steps=steps, read_threads=threads)
        return dataset, [ResumeStream(dataset, checkpoint=None)] if self.is_distributed else []

    @cached_property
    def _strategy(self) -> Any:
        if keras.backend.backend() != "tensorflow":
            return keras.distribution.DataParallel(devices=list(self.gpus))
        import tensorflow as tf

        return tf.distribute.MirroredStrategy(list(self.gpus))


class _AllReplicasLossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step if any replica overflowed. Keras asks only the first, before the all-reduce."""

    def check_finite(self, grads: Any) -> Any:
        import tensorflow as tf

        overflowed = tf.cast(~super().check_finite(grads), tf.float32)
        return tf.equal(tf.distribute.get_replica_context().all_reduce("SUM", overflowed), 0)
