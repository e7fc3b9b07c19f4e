"""A Keras callback that sees each step's fetching apart from its training, on any backend."""

import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import keras


class StepHooks(keras.callbacks.Callback):
    """Calls `fetched` for each batch, and `stepped` when the step's results have been read."""

    def __init__(self) -> None:
        super().__init__()
        self._ended = perf_counter()

    def fetched(self, seconds: float) -> None:
        raise NotImplementedError

    def stepped(self) -> None:
        raise NotImplementedError

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Start the clocks."""
        self._ended = perf_counter()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """Put a clock between the next step and its iterator."""
        if keras.backend.backend() == "torch":  # which has fetched since the last step ended
            self.fetched(perf_counter() - self._ended)
            return
        # The others fetch inside `train_function`, where no callback sees it. The stand-in
        # removes itself first, so that an error in the step leaves the model as it was.
        model, train = self.model, self.model.train_function

        def timed_train(*arguments: Any) -> Any:
            model.train_function = train
            batches = self._timed(arguments[-1])
            first = next(batches)  # StopIteration ends the epoch
            return train(*arguments[:-1], itertools.chain([first], batches))

        model.train_function = timed_train

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras reads the step's results before this call, so a GPU has finished the step."""
        self.stepped()
        self._ended = perf_counter()

    def _timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            asked = perf_counter()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self.fetched(perf_counter() - asked)
            yield batch
