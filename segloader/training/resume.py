"""A callback that keeps the training stream in step with Keras's epoch number."""

from typing import Any

import keras

from segloader.loaders.feeds.tf_data import positions_of


class ResumeStream(keras.callbacks.Callback):
    """Make epoch n read the same batches, whichever epoch `fit` began with.

    A new process starts its dataset from the beginning, so `fit(initial_epoch=...)` and
    `BackupAndRestore` would replay the first epochs' patches. Use it in every run, not only in
    resumed ones: under a `tf.distribute` strategy Keras reads a batch ahead of the first epoch,
    which would count as a pass.

    Args:
        dataset: The one given to `fit`, from `TrainLoader.dataset` or `distribute`.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._positions = positions_of(dataset)
        self._placed = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._placed = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # Once only: with `steps_per_epoch`, a pass can go on into the next epoch.
        if not self._placed:
            for position in self._positions:
                position.seek(epoch * (self.params.get("steps") or position.length))
            self._placed = True
