"""Short, timed runs of a Keras model that leave no mark on it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import keras

from segloader.profiling.step_hooks import StepHooks
from segloader.profiling.trials import Clock, Trial

ENDLESS = 2**30
"""More steps than any trial takes."""


class _Timed(StepHooks):
    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock, self._fetching = clock, 0.0

    def fetched(self, seconds: float) -> None:
        self._fetching += seconds

    def stepped(self) -> None:
        self.model.stop_training = self._clock.step(self._fetching, self.model.steps_per_execution)
        self._fetching = 0.0


def fit_briefly(model: keras.Model, dataset: Any, clock: Clock) -> Trial:
    """Time the steady state of `fit` on an endless tf.data dataset."""
    model.fit(dataset, steps_per_epoch=ENDLESS, shuffle=False, verbose=0, callbacks=[_Timed(clock)])
    if clock.result is None or not model.stop_training:
        raise RuntimeError(
            "training stopped before it could be timed. Unset KERAS_MAX_STEPS_PER_EPOCH."
        )
    return clock.result


def scope_of(model: keras.Model) -> AbstractContextManager[Any]:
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
    names = ("history", "stop_training", "train_function", *optimisers)
    attributes = {name: getattr(model, name, None) for name in names}
    variables = [*model.variables, *model.metrics_variables]
    try:
        for name, optimiser in optimisers.items():
            if not optimiser.built:
                # It would get its slots at the first step, so a stand-in trains instead.
                with scope_of(model):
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
    vars(twin).update(vars(optimiser), _learning_rate=keras.ops.convert_to_tensor(1e-4))
    return type(optimiser).from_config(twin.get_config())
