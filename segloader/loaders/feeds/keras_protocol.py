"""What lets Keras take our batches for a `keras.utils.PyDataset`, without importing Keras."""

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from segloader.loaders.feeds.ranks import keras_shard


class KerasProtocol(ABC):
    """Keras shuffles a `PyDataset`'s indices, and reads some batches just to build the model.

    It ends one epoch between building and training. Until then an index is looked up, which moves
    nothing. From then on an endless stream gives its next batch, whichever is asked for.
    """

    use_multiprocessing = False
    _is_training = False
    _reading: Iterator[Any] = iter(())

    @abstractmethod
    def __len__(self) -> int: ...
    @abstractmethod
    def _is_endless(self) -> bool: ...
    @abstractmethod
    def _check_ranks_agree(self) -> None: ...
    @abstractmethod
    def _coming_pass(self) -> range: ...
    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...
    @abstractmethod
    def _batch(self, number: int) -> Any: ...

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this too. Importing Keras for its base class would load TensorFlow."""
        base = getattr(getattr(sys.modules.get("keras"), "utils", None), "PyDataset", None)
        return type(self) if base is None else _joined(type(self), base)

    @property
    def workers(self) -> int:
        """Keras needs none of its own. It asks once, as `fit`, `evaluate` or `predict` begins."""
        self._is_training, self._reading = False, iter(())
        return 1

    @property
    def num_batches(self) -> int:
        """Keras divides this among its processes, but the batches are this one's share already."""
        self._check_ranks_agree()
        return len(self) * _keras_shards()

    def on_epoch_begin(self) -> None:  # noqa: B027
        pass

    def on_epoch_end(self) -> None:
        self._is_training = self._is_endless()

    def __getitem__(self, index: int) -> Any:
        if not self._is_training:
            return self._batch(self._coming_pass()[operator.index(index) // _keras_shards()])
        while (batch := next(self._reading, None)) is None:
            self._reading = iter(self)
        return batch


def _keras_shards() -> int:
    return (keras_shard(only_if_automatic=True) or (0, 1))[1]


@functools.cache
def _joined(own: type, base: type) -> type:
    return type(own.__name__, (own, base), {"__module__": own.__module__})
