"""Short, timed runs of `model.fit` that leave no mark on the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from segloader.profiling.wait_logger import WaitLogger

ENDLESS = 2**30
"""More steps than any trial takes."""
LEAST_STEPS = 4


class Trial(NamedTuple):
    seconds: float  # per step
    wait_fraction: float
    steps: int = 1

    @classmethod
    def pooled(cls, trials: Sequence["Trial"]) -> "Trial":
        """Several turns as one run. Their median would leave out rare, dear steps."""
        steps = sum(one.steps for one in trials)
        elapsed = sum(one.steps * one.seconds for one in trials)
        waited = sum(one.steps * one.seconds * one.wait_fraction for one in trials)
        return cls(elapsed / steps, waited / elapsed, steps)

    def beyond(self, fed: "Trial") -> "Trial":
        """Without the time that fetching takes even when, as in `fed`, a batch is always ready."""
        fetching = fed.wait_fraction * fed.seconds / self.seconds
        return self._replace(wait_fraction=max(self.wait_fraction - fetching, 0.0))


class _Trial(WaitLogger):
    """Skips `settle` steps, and then times whole rounds of `burst` steps for `seconds`."""

    def __init__(self, seconds: float, settle: int, burst: int) -> None:
        super().__init__()
        self._seconds, self._settle, self._burst = seconds, settle, burst
        self._settled = False
        self.result: Trial | None = None

    def on_train_batch_end(self, batch: int, logs: dict[str, Any] | None = None) -> None:
        super().on_train_batch_end(batch)
        steps, elapsed = self._batches, self._ended - self._began
        if not self._settled:
            if steps >= self._settle:
                self._settled = True
                self.on_epoch_begin(0)
        elif elapsed >= self._seconds and steps >= LEAST_STEPS and steps % self._burst == 0:
            self.result = Trial(elapsed / steps, self._waited / elapsed, steps)
            self.model.stop_training = True


def train_briefly(model: keras.Model, data: tf.data.Dataset, seconds: float, threads: int) -> Trial:
    """Time the steady state of training. `threads` batches tend to arrive together."""
    trial = _Trial(seconds, settle=threads + 2, burst=threads)
    model.fit(data, steps_per_epoch=ENDLESS, shuffle=False, verbose=0, callbacks=[trial])
    if trial.result is None:
        raise RuntimeError(
            "training stopped before it could be timed. Unset KERAS_MAX_STEPS_PER_EPOCH."
        )
    return trial.result


@contextmanager
def preserved(model: keras.Model) -> Iterator[None]:
    """Put back the weights, seeds, metrics, optimisers and history, whatever happens inside."""
    optimisers = {
        name: value
        for name, value in vars(model).items()
        if isinstance(value, keras.optimizers.Optimizer)
    }
    names = ("history", "stop_training", "train_function", *optimisers)
    attributes = {name: getattr(model, name, None) for name in names}
    variables = [*model.variables, *model.metrics_variables]
    try:
        for name, optimiser in optimisers.items():
            if not optimiser.built:
                # It would get its slots at the first step, so a stand-in trains instead.
                with model.distribute_strategy.scope():
                    setattr(model, name, _fresh(optimiser))
                model.train_function = None
            variables += optimiser.variables
        values = [keras.ops.convert_to_numpy(variable).copy() for variable in variables]
        try:
            yield
        finally:
            model.reset_metrics()
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
    finally:
        for name, value in attributes.items():
            setattr(model, name, value)


def _fresh(optimiser: keras.optimizers.Optimizer) -> keras.optimizers.Optimizer:
    """An optimiser of the same kind, and so of the same cost."""
    if isinstance(optimiser, keras.optimizers.LossScaleOptimizer):
        return keras.optimizers.LossScaleOptimizer(_fresh(optimiser.inner_optimizer))
    # A user's schedule may have no config, so the config comes from a twin with a fixed rate.
    twin = object.__new__(type(optimiser))
    vars(twin).update(vars(optimiser), _learning_rate=tf.constant(1e-4))
    return type(optimiser).from_config(twin.get_config())
