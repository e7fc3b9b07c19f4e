"""Training one fold, in stretches after each of which its state is kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import keras
import numpy as np

from segloader.errors import DataError
from segloader.inference.models import main_output
from segloader.loaders import TrainLoader, ValidationLoader
from segloader.profiling.wait_logger import WaitLogger
from segloader.spec.patch_spec import pyramid_of
from segloader.training import Dice, DiceCrossEntropy
from segloader.workflow.hardware import Hardware
from segloader.workflow.training_folder import State

_VALIDATIONS = 10
_WARM_UP = 50  # steps
_STRETCH = (30, 300)  # seconds: at first, and once the training has run twenty times that
_USUAL_STEP = 0.25  # seconds
_ENDLESS = 10**7  # steps


class Length(NamedTuple):
    """A fold's share of the training: a number of steps, or else of seconds."""

    steps: int | None
    seconds: float

    def share(self, step: int, seconds: float) -> float:
        return min(step / self.steps if self.steps else seconds / self.seconds, 1)

    @property
    def rough_steps(self) -> int:
        return self.steps or int(self.seconds / _USUAL_STEP)

    @property
    def validations(self) -> int:
        return min(max(self.rough_steps // 20, 1), _VALIDATIONS)

    def rate(self, step: int, seconds: float) -> float:
        """The learning rate as a share of its peak: a short rise, and a straight fall to 0."""
        warm_up = min(_WARM_UP, self.rough_steps // 10 + 1)
        return min((step + 1) / warm_up, 1) * (1 - self.share(step, seconds))


@dataclass(frozen=True)
class Fold:
    """`build` makes a new model, `keep` stores a state, and `show` is told of each step."""

    build: Callable[[], keras.Model]
    from_logits: bool
    peak_rate: float
    train: TrainLoader
    validation: ValidationLoader
    batch_size: int
    length: Length
    hardware: Hardware
    keep: Callable[[State], None]
    show: Callable[[float, State], None]

    def run(self, state: State) -> None:
        """Go on from `state` to the end. Where the stretches end never changes the weights."""
        began = monotonic() - state.seconds
        with self.hardware.scope():
            model = self._compiled()
            variables = [*model.variables, *model.optimizer.variables]
            if state.current:
                for variable, value in zip(variables, state.current, strict=True):
                    variable.assign(value)
        # A distributed model would give each device the whole of a batch to predict.
        scored = self.build() if self.hardware.is_distributed else model
        while not state.finished:
            if self._stretch(model, state, began):
                weights = model.get_weights()
                if scored is not model:
                    scored.set_weights(weights)
                state.rows[-1]["dice"] = dice = self._dice(scored)
                if dice >= state.best_dice:
                    state.best_dice, state.best = dice, weights
                share = self.length.share(state.step, state.rows[-1]["seconds"])
                state.validations = max(state.validations + 1, int(share * self.length.validations))
                state.finished = share == 1
            state.current = [] if state.finished else [np.array(one) for one in variables]
            state.seconds = monotonic() - began
            self.keep(state)

    def _compiled(self) -> keras.Model:
        model, spec = self.build(), self.train.spec
        weights = 0.5 ** np.arange(1 + len(pyramid_of(spec)))
        losses = [
            DiceCrossEntropy(regions=spec.regions, from_logits=self.from_logits) for _ in weights
        ]
        model.compile(
            keras.optimizers.AdamW(self.peak_rate, weight_decay=0.01, beta_2=0.99),
            losses if len(losses) > 1 else losses[0],
            loss_weights=(weights / weights.sum()).tolist() if len(losses) > 1 else None,
        )
        model.optimizer.build(model.trainable_variables)
        return model

    def _stretch(self, model: keras.Model, state: State, began: float) -> bool:
        """Train until the state is to be kept, and say whether a validation is due then."""
        length, part = self.length, state.validations + 1
        stop = monotonic() - began + min(max(state.seconds / 20, _STRETCH[0]), _STRETCH[1])
        if length.steps:
            due_step, due_seconds = -(-length.steps * part // length.validations), math.inf
        else:
            due_step = state.step + _ENDLESS
            due_seconds = length.seconds * min(part / length.validations, 1)

        def before() -> None:
            rate = length.rate(state.step, monotonic() - began)
            pacer.model.optimizer.learning_rate = self.peak_rate * rate

        def after() -> None:
            state.step, state.seconds = state.step + 1, monotonic() - began
            self.show(length.share(state.step, state.seconds), state)
            model.stop_training = state.seconds >= min(stop, due_seconds)

        pacer, first = _EachStep(before, after), state.step
        with self.hardware.scope():
            batches, needed = self.hardware.feed(
                self.train, self.batch_size, first, due_step - first
            )
            callbacks = [WaitLogger(), *needed, pacer]
            logs = model.fit(batches, shuffle=False, callbacks=callbacks, verbose=0).history
        if not math.isfinite(loss := float(logs["loss"][0])):
            raise DataError(
                f"the loss became {loss} between the steps {first:,} and {state.step:,}. Check "
                "that the spec normalises the scans, and any model or recipe of your own."
            )
        waited = logs.get("wait_fraction", [None])[0]
        state.rows.append(
            {
                "step": state.step,
                "seconds": state.seconds,
                "loss": loss,
                "wait": waited,
                "dice": None,
            }
        )
        return state.step >= due_step or state.seconds >= due_seconds

    def _dice(self, model: keras.Model) -> float:
        """The mean over the classes, of all validation patches together."""
        spec = self.validation.spec
        dice = Dice(spec.num_classes, regions=spec.regions, from_logits=self.from_logits)
        size = self.batch_size // max(len(self.hardware.gpus), 1)
        for images, labels, *weights in self.validation.batches(size):
            dice.update_state(labels, main_output(model.predict_on_batch(images)), *weights)
        mean = float(dice.result()["dice"])
        return 1.0 if math.isnan(mean) else mean  # nothing to find, and none found


class _EachStep(keras.callbacks.Callback):
    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        super().__init__()
        self._before, self._after = before, after

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after()
