"""A clock between any training loop and its batches."""

from collections.abc import Iterable, Iterator, Sized
from time import perf_counter
from typing import Generic, TypeVar

T = TypeVar("T")


class Watch(Generic[T]):
    """What `watch` returns. Its figures cover every pass over it so far."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable = iterable
        self._running: Iterator[T] | None = None
        self._waited = self._worked = 0.0
        self.batches = 0

    @property
    def wait_fraction(self) -> float:
        """The share of the loop's time, from 0 to 1, spent waiting for a batch."""
        total = self._waited + self._worked
        return self._waited / total if total else 0.0

    def __iter__(self) -> Iterator[T]:
        asked = perf_counter()
        for batch in self._iterable:
            came = perf_counter()
            yield batch
            # Only now is the step known to be whole: a loop that breaks off never says when.
            self._waited += came - asked
            asked = perf_counter()
            self._worked += asked - came
            self.batches += 1

    def __next__(self) -> T:
        self._running = self._running or iter(self)
        return next(self._running)

    def __repr__(self) -> str:
        return (
            f"The loop waited for a batch {self.wait_fraction:.0%} of the time, over "
            f"{self.batches} steps. Waiting for the GIL is not seen here: diagnose measures it."
        )


class _SizedWatch(Watch[T]):
    def __bool__(self) -> bool:
        return True  # an endless dataset has `__len__`, which raises

    def __len__(self) -> int:
        assert isinstance(self._iterable, Sized)
        return len(self._iterable)


def watch(iterable: Iterable[T]) -> Watch[T]:
    """Give the same batches, and measure how long the loop waits for them.

    The result has the source's length, can be passed over again if the source can, and reads
    nothing ahead. Its `wait_fraction` covers the `batches` steps of all passes so far. That is
    only the wait for a batch: if a loader's threads slow the step itself by holding the GIL,
    only `diagnose` sees it. A loop that never waits for its GPU's result, as by reading the loss,
    also counts waits during which the GPU is still at work.

    Args:
        iterable: Any source of batches, such as a tf.data dataset or a torch `DataLoader`.
    """
    if not isinstance(iterable, Iterable) and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"watch takes an iterable of batches, not {type(iterable).__name__}")
    return _SizedWatch(iterable) if isinstance(iterable, Sized) else Watch(iterable)
