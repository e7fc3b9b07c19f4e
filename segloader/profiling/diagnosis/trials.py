"""Timing a training loop, and what its lost time is due to."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from time import perf_counter, process_time
from typing import Any, Generic, NamedTuple, TypeVar

from segloader._core.process import usable_cores
from segloader.profiling.sources.base import BatchSource

T = TypeVar("T")
SETTLE = 3  # steps in which a model is traced, and takes its memory
LEAST_STEPS = 4
_AT_WORK = 0.5  # the cores that a model must keep busy to count as one that runs on the CPU


class Trial(NamedTuple):
    """Seconds per step: in all, of fetching the batch, and of this process's CPU time."""

    seconds: float
    fetching: float
    cpu: float = 0.0
    steps: int = 1

    @classmethod
    def pooled(cls, trials: Sequence["Trial"]) -> "Trial":
        """Several turns as one run. Their median would leave out rare, costly steps."""
        steps = sum(one.steps for one in trials)
        seconds, fetching, cpu = (
            sum(one[field] * one.steps for one in trials) / steps for field in range(3)
        )
        return cls(seconds, fetching, cpu, steps)


class Losses(NamedTuple):
    """The shares of a step that go to waiting for a batch, for the GIL, and to sharing cores."""

    batch: float
    gil: float
    sharing: float

    @property
    def wait_fraction(self) -> float:
        return self.batch + self.gil


def losses(together: Trial, alone: Trial, gil_seconds: float) -> Losses:
    """Why a step takes longer with the loader than on a batch that is always ready.

    `gil_seconds` is how long the loader holds this process's GIL for a batch. A device idles for
    all of the lost time. A model on the CPU cannot wait for the GIL for longer than that, and it
    also loses the loader's share of the cores, during which it does not idle.
    """
    lost = max(together.seconds - alone.seconds, 0)
    batch = min(max(together.fetching - alone.fetching, 0), lost)
    slowed = held = lost - batch
    if alone.cpu > _AT_WORK * alone.seconds and not gpu_in_use():
        loader = max(together.cpu - alone.cpu, 0) / together.seconds
        crowding = max((alone.cpu / alone.seconds + loader) / usable_cores() - 1, 0)
        held = min(max(slowed - crowding * alone.seconds, 0), gil_seconds)
    return Losses(*(part / together.seconds for part in (batch, held, slowed - held)))


def gpu_in_use() -> bool:
    """Whether a framework of this process has been given one."""
    torch, keras = sys.modules.get("torch"), sys.modules.get("keras")
    if torch and torch.cuda.is_initialized():
        return True
    backend = keras and keras.backend.backend()
    if backend == "jax":
        return bool(sys.modules["jax"].default_backend() != "cpu")
    if backend == "tensorflow":
        return bool(sys.modules["tensorflow"].config.get_visible_devices("GPU"))
    return False


class Clock:
    """Skips the first steps of a run, and then times whole rounds of `burst` for `seconds`.

    So many batches are made at once, and tend to arrive together. `settle` steps use up those
    that were ready at the start.
    """

    def __init__(self, seconds: float, burst: int, settle: int) -> None:
        self._seconds, self._burst, self._left = seconds, burst, settle
        self._restart()

    def _restart(self) -> None:
        self._began, self._cpu = perf_counter(), process_time()
        self._fetching, self._steps = 0.0, 0
        self.result: Trial | None = None

    def step(self, fetching: float, steps: int = 1) -> bool:
        """Note the end of a step. Returns whether enough have been timed."""
        if self._left > 0:
            self._left -= steps
            self._restart()
            return False
        self._fetching += fetching
        self._steps += steps
        elapsed, count = perf_counter() - self._began, self._steps
        cpu = process_time() - self._cpu
        self.result = Trial(elapsed / count, self._fetching / count, cpu / count, count)
        return elapsed >= self._seconds and count >= LEAST_STEPS and count % self._burst < steps


class Trainer:
    """Calls a function on each batch, in a plain loop. `seconds` is its time, if that is known."""

    def __init__(self, step: Callable[[Any], object], seconds: float | None = None) -> None:
        self._step, self.seconds = step, seconds

    def prepared(self, source: BatchSource, batch: Any) -> AbstractContextManager[None]:
        """Trials are run inside this block."""
        return nullcontext()

    def alone(self, batch: Any, seconds: float) -> Trial:
        """Steps on one repeated batch."""
        if self.seconds is not None:
            return Trial(self.seconds, 0)
        return self._loop(itertools.repeat(batch), Clock(seconds, 1, SETTLE)) or Trial(0, 0)

    def together(self, source: BatchSource, clock: Clock) -> Trial | None:
        """Steps on the source's batches. None if they ran out before one was timed."""
        with closing(source.stream()) as batches:
            return self._loop(batches, clock)

    def _loop(self, batches: Iterable[Any], clock: Clock) -> Trial | None:
        asked = perf_counter()
        for batch in batches:
            fetching = perf_counter() - asked
            self._step(batch)
            if clock.step(fetching):
                break
            asked = perf_counter()
        return clock.result


class WatchedBatches(Generic[T]):
    """What `watch` returns. Its figures cover every pass over it so far."""

    def __init__(self, iterable: Iterable[T]) -> None:
        self._iterable: Any = iterable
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

    def __len__(self) -> int:
        return len(self._iterable)

    def __bool__(self) -> bool:
        return True  # `len` raises for a source without a length

    def __repr__(self) -> str:
        return (
            f"The loop waited for a batch {self.wait_fraction:.0%} of the time, over "
            f"{self.batches} steps. Waiting for the GIL is not seen here: diagnose measures it."
        )


def watch(iterable: Iterable[T]) -> WatchedBatches[T]:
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
    return WatchedBatches(iterable)
