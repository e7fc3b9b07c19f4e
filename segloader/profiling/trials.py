"""Short, timed runs of training, and what their lost time is due to."""

import sys
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter, process_time
from typing import Any, NamedTuple

from segloader._core.process import usable_cores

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
        """Several turns as one run. Their median would leave out rare, dear steps."""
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
    """Why a step takes longer than the model does alone, where a batch is always ready.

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


def loop(batches: Iterable[Any], step: Callable[[Any], object], clock: Clock) -> Trial | None:
    """A plain training loop. None if the batches ran out before a step was timed."""
    asked = perf_counter()
    for batch in batches:
        fetching = perf_counter() - asked
        step(batch)
        if clock.step(fetching):
            break
        asked = perf_counter()
    return clock.result
