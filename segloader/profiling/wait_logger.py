"""A Keras callback that measures how long training waits for its batches."""

import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import keras


class WaitLogger(keras.callbacks.Callback):
    """Logs the share of each epoch's training time, from 0 to 1, spent waiting for batches.

    It works with any input to `fit`, and leaves validation out. List it before callbacks that
    write logs, such as `CSVLogger` or `TensorBoard`. While it is listed, Keras waits for each
    step's result, and runs the steps of a `steps_per_execution` one by one.

    Args:
        name: The name in the logs.
    """

    def __init__(self, *, name: str = "wait_fraction") -> None:
        super().__init__()
        if (backend := keras.backend.backend()) != "tensorflow":
            raise RuntimeError(
                f"measuring the wait needs Keras's TensorFlow backend, not {backend}. "
                "Set KERAS_BACKEND=tensorflow."
            )
        self._name = name
        self._waited = self._began = self._ended = 0.0
        self._batches = 0

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Start the clocks."""
        self._waited, self._batches = 0.0, 0
        self._began = self._ended = perf_counter()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """Put a clock between the next step and its iterator."""
        # Keras fetches inside `train_function`, where no callback sees it. The stand-in removes
        # itself first, so that an error in the step leaves the model as it was.
        model, train = self.model, self.model.train_function

        def timed_train(iterator: Iterator[Any]) -> Any:
            model.train_function = train
            batches = self._timed(iterator)
            return train(itertools.chain([next(batches)], batches))  # StopIteration ends the epoch

        model.train_function = timed_train

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras reads the step's results before this call, so a GPU has finished the step."""
        self._ended = perf_counter()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Add the share to `logs`."""
        if logs is not None and self._ended > self._began:
            logs[self._name] = self._waited / (self._ended - self._began)

    def _timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            asked = perf_counter()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self._waited += perf_counter() - asked
            self._batches += 1
            yield batch
