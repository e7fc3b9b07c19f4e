"""Timing Keras's `fit`: short trials that leave the model as it was, and `WaitLogger`."""

import inspect
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from statistics import median_low
from time import perf_counter, process_time
from typing import Any, NamedTuple

import keras

from segloader.profiling.diagnosis.trials import SETTLE, Clock, Trainer, Trial, losses
from segloader.profiling.meters.usage import sample_gil
from segloader.profiling.sources.base import BatchSource

_TRACED = 1  # steps at the start of `fit` that build the model's function
_EARLY = (2, 5, 12)  # the first steps to run alone
_PAUSING = 0.005  # the share of the time that later pauses may take
_NAP = 1e-3
_QUIET = 0.015  # seconds without work after which the loader's buffers are taken to be full
_PATIENCE = 3.0  # the longest pause, in seconds or in as many times 4 steps


class StepHooks(keras.callbacks.Callback):
    """Calls `_fetched` for each batch, and `_stepped` when the step's results have been read."""

    def _fetched(self, seconds: float) -> None:
        raise NotImplementedError

    def _stepped(self) -> None:
        raise NotImplementedError

    def on_epoch_begin(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Start the clocks."""
        self._ended = perf_counter()

    def on_train_batch_begin(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        """Put a clock between the next step and its iterator."""
        if keras.backend.backend() == "torch":  # which has fetched since the last step ended
            self._fetched(perf_counter() - self._ended)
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
        self._stepped()
        self._ended = perf_counter()

    def _timed(self, iterator: Iterator[Any]) -> Iterator[Any]:
        asked = perf_counter()
        for batch in iterator:
            self._fetched(perf_counter() - asked)
            yield batch
            asked = perf_counter()


class _TrialCallback(StepHooks):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock, self._fetching = clock, 0.0

    def _fetched(self, seconds: float) -> None:
        self._fetching += seconds

    def _stepped(self) -> None:
        self.model.stop_training = self._clock.step(self._fetching, self.model.steps_per_execution)
        self._fetching = 0.0


class KerasTrainer(Trainer):
    """Trains by `fit` on tf.data. `fit` would prefetch any other source, so those go one by one."""

    def __init__(self, model: keras.Model) -> None:
        if not model.compiled:
            raise ValueError("diagnose trains the model for a moment: call `model.compile` first")
        super().__init__(lambda batch: model.train_on_batch(*_converted(batch)))
        self._model, self._fits = model, False

    def prepared(self, source: BatchSource, batch: Any) -> AbstractContextManager[None]:
        self._fits = source.dataset() is not None
        if not self._fits and not (isinstance(batch, tuple | list) and len(batch) <= 3):
            raise TypeError(
                f"a Keras model needs batches of (x, y), not a {type(batch).__name__}. Pass a "
                "function of a batch in its place, or the seconds that its step takes."
            )
        if not self._model.built:
            with _scope_of(self._model):
                self._model(_converted(batch)[0])
        return preserved(self._model)

    def alone(self, batch: Any, seconds: float) -> Trial:
        if not self._fits:
            return super().alone(batch, seconds)
        repeated = sys.modules["tensorflow"].data.Dataset.from_tensors(batch).repeat()
        return self._fit(repeated, Clock(seconds, 1, SETTLE))

    def together(self, source: BatchSource, clock: Clock) -> Trial | None:
        return self._fit(source.dataset(), clock) if self._fits else super().together(source, clock)

    def _fit(self, endless: Any, clock: Clock) -> Trial:
        options = {"steps_per_epoch": 2**30, "shuffle": False, "verbose": 0}
        self._model.fit(endless, callbacks=[_TrialCallback(clock)], **options)
        if clock.result is None or not self._model.stop_training:
            raise RuntimeError("training stopped too early. Unset KERAS_MAX_STEPS_PER_EPOCH.")
        return clock.result


def _converted(batch: Any) -> tuple[Any, ...]:
    """A batch's parts, with another framework's tensors as arrays."""

    def convert(part: Any) -> Any:
        foreign = hasattr(part, "numpy") and not keras.ops.is_tensor(part)
        return (part.cpu() if hasattr(part, "detach") else part).numpy() if foreign else part

    parts = batch if isinstance(batch, tuple | list) else [batch]
    return tuple(keras.tree.map_structure(convert, part) for part in parts)


def _scope_of(model: keras.Model) -> AbstractContextManager[Any]:
    """Where the model's variables must be made. Only TensorFlow's models have a strategy."""
    strategy = getattr(model, "distribute_strategy", None)
    return nullcontext() if strategy is None else strategy.scope()


@contextmanager
def preserved(model: keras.Model) -> Iterator[None]:
    """Put back the weights, seeds, metrics, optimisers and history, whatever happens inside."""
    optimisers = {
        name: value
        for name, value in vars(model).items()
        if isinstance(value, keras.optimizers.Optimizer)
    }
    variables = [*model.variables, *model.metrics_variables]
    with ExitStack() as stack:
        for name in ("history", "stop_training", "train_function", *optimisers):
            stack.callback(setattr, model, name, getattr(model, name, None))
        for name, optimiser in optimisers.items():
            if not optimiser.built:  # it would get its slots at the first step: use a stand-in
                with _scope_of(model):
                    setattr(model, name, _fresh(optimiser))
                model.train_function = None
            variables += optimiser.variables
        for variable in variables:
            stack.callback(variable.assign, keras.ops.convert_to_numpy(variable).copy())
        stack.callback(model.reset_metrics)
        yield


def _fresh(optimiser: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """An optimiser of the same kind and cost. A config would fail on most users' schedules."""
    settings = vars(optimiser) | {"learning_rate": 1e-4}
    if isinstance(optimiser, keras.optimizers.LossScaleOptimizer):
        settings["inner_optimizer"] = _fresh(optimiser.inner_optimizer)
    names = inspect.signature(type(optimiser)).parameters
    return type(optimiser)(**{name: settings[name] for name in names if name in settings})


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

    def _fetched(self, seconds: float) -> None:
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

    def _stepped(self) -> None:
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
        found, before = sample_gil(_NAP), cpu
        now, cpu = perf_counter(), process_time()
        held += found.held * found.seconds
        if found.held or cpu - before > 0.3 * _NAP:
            busy_until = now
    is_quiet = now - busy_until >= _QUIET
    return _Pause(now - start, busy_until - start, cpu - start_cpu, held, is_quiet)
