"""A Keras callback that measures how long training waits for its data."""

import math
from collections import deque
from statistics import median_low
from time import perf_counter, process_time
from typing import Any, NamedTuple

from segloader.profiling.gil import look
from segloader.profiling.step_hooks import StepHooks
from segloader.profiling.trials import Trial, losses

_TRACED = 1  # steps at the start of `fit` that build the model's function
_EARLY = (2, 5, 12)  # the first steps to run alone
_PAUSING = 0.005  # the share of the time that later pauses may take
_NAP = 1e-3
_QUIET = 0.015  # seconds without work after which the loader's buffers are taken to be full
_PATIENCE = 3.0  # the longest pause, in seconds or in as many times 4 steps


class _Pause(NamedTuple):
    seconds: float
    busy: float  # the seconds for which other threads worked on
    cpu: float
    held: float  # and held the GIL
    quiet: bool  # whether they stopped


class WaitLogger(StepHooks):
    """Logs the share of each epoch's training time, from 0 to 1, that is lost to the data.

    That is the wait for batches, and for the GIL while a loader holds it. To learn the model's
    own time it holds back a few steps until the loader has filled its buffers and stopped.

    It works with any input to `fit` and on any backend, and leaves out validation and the step
    that traces the model. List it first among the callbacks. While it is listed, Keras waits for
    each step's result, and runs the steps of a `steps_per_execution` one by one.

    Args:
        name: The name in the logs.

    Attributes:
        sharing_fraction: The share of the last epoch that a model on the CPU lost by sharing
            cores with the loader. It is no part of what is logged.
    """

    def __init__(self, *, name: str = "wait_fraction") -> None:
        super().__init__()
        self._name = name
        self.sharing_fraction = 0.0
        self.on_train_begin()
        self.on_epoch_begin(0)

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        """Forget the last model."""
        self._step, self._due = 0, math.inf
        self._alone: deque[tuple[float, float]] = deque(maxlen=5)  # seconds and CPU seconds
        self._loader_cpu = self._loader_held = 0.0

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Start the clocks."""
        super().on_epoch_begin(epoch)
        self._steps, self._fetching, self._training = 0, 0.0, 0.0
        self._began = self._last = perf_counter()
        self._began_cpu = self._last_cpu = process_time()
        self._skipped = 0.0
        self._share_if_single: float | None = None
        self._start_step()

    def _start_step(self) -> None:
        self._since: tuple[float, float] | None = None  # the clocks when the first batch had come
        self._fetch = self._apart = self._apart_cpu = 0.0
        self._held_back: list[_Pause] = []

    def fetched(self, seconds: float) -> None:
        self._fetch += seconds
        if self._since is None:
            self._since = perf_counter(), process_time()
            self._is_due = self._step in _EARLY or self._since[0] > self._due
        else:
            self._apart += seconds
        if self._is_due:
            usual = (self._last - self._began) / max(self._steps, 1)
            self._held_back.append(pause := _wait_for_quiet(_PATIENCE * max(4 * usual, 1)))
            self._apart += pause.seconds
            self._apart_cpu += pause.cpu
            self._is_due = pause.quiet

    def stepped(self) -> None:
        now, cpu = perf_counter(), process_time()
        since, since_cpu = self._since or (now, cpu)
        training = now - since - self._apart
        self._step += 1
        if self._step <= _TRACED:
            share = self._fetch / (now - self._began)
            self.on_epoch_begin(0)
            self._share_if_single = share
            return
        if pauses := self._held_back:
            paused = sum(pause.seconds for pause in pauses)
            self._due = now + paused / _PAUSING
            # Without the pause, the loader would have done some of that work during the step.
            late = max(sum(pause.busy for pause in pauses) - training, 0)
            self._fetch += late
            self._skipped += paused - late
            if all(pause.quiet for pause in pauses):
                self._alone.append((training, cpu - since_cpu - self._apart_cpu))
                self._loader_cpu += sum(max(pause.cpu, pause.held) for pause in pauses)
                self._loader_held += sum(pause.held for pause in pauses)
            else:  # something else is at work, and more pauses would find the same
                self._step = max(self._step, _EARLY[-1] + 1)
        self._steps += 1
        self._fetching += self._fetch
        self._training += training
        self._last, self._last_cpu = now, cpu
        self._start_step()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Add the share to `logs`."""
        share = self._share() if self._steps else self._share_if_single
        if logs is not None and share is not None:
            logs[self._name] = share

    def _share(self) -> float:
        elapsed = self._last - self._began - self._skipped
        if not self._alone:
            return self._fetching / elapsed
        seconds, cpu = median_low(self._alone)
        sums = elapsed, self._fetching, self._last_cpu - self._began_cpu
        step, fetching, all_cpu = (part / self._steps for part in sums)
        # What passes between the steps is the other callbacks' time, and no loss.
        own = seconds + step - fetching - self._training / self._steps
        held = self._loader_held / (self._loader_cpu or 1) * max(all_cpu - cpu, 0)
        lost = losses(Trial(step, fetching, all_cpu), Trial(own, 0, cpu * own / seconds), held)
        self.sharing_fraction = lost.sharing
        return lost.wait_fraction


def _wait_for_quiet(patience: float) -> _Pause:
    """Sleep until no other thread of this process has worked for a moment."""
    start = busy_until = now = perf_counter()
    start_cpu = cpu = process_time()
    held = 0.0
    while now - busy_until < _QUIET and now - start < patience:
        found, before = look(_NAP), cpu
        now, cpu = perf_counter(), process_time()
        held += found.held * found.seconds
        if found.held or cpu - before > 0.3 * _NAP:
            busy_until = now
    return _Pause(
        now - start, busy_until - start, cpu - start_cpu, held, now - busy_until >= _QUIET
    )
