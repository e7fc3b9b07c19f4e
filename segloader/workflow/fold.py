"""Training one fold, in stretches after each of which its state is kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import keras
import numpy as np

from segloader.errors import DataError
from segloader.inference.predict.models import main_output
from segloader.inference.scores.metrics import judged_structures, structure_name
from segloader.loaders import TrainLoader, ValidationLoader
from segloader.profiling.diagnosis.keras_training import WaitLogger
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
    """`build` makes a new model, `keep` stores a state, and `show` is told of each step.

    `present` are the classes that the validation cases hold.
    """

    build: Callable[[], keras.Model]
    from_logits: bool
    peak_rate: float
    train: TrainLoader
    validation: ValidationLoader
    present: set[int]
    batch_size: int
    length: Length
    hardware: Hardware
    keep: Callable[[State], None]
    show: Callable[[float, State], None]

    def run(self, state: State) -> None:
        """Go on from `state` to the end. Where the stretches end never changes the weights."""
        clock = _Clock(state.seconds)
        with self.hardware.scope():
            model = self._compiled()
            variables = _restored(model, state.current)
        # A distributed model would give each device the whole of a batch to predict.
        scored = self.build() if self.hardware.is_distributed else model
        while not state.finished:
            if self._stretch(model, state, clock):
                weights = model.get_weights()
                if scored is not model:
                    scored.set_weights(weights)
                state.rows[-1]["dice"] = dice = self._dice(scored)
                if dice is None or dice >= (state.best_dice or 0):
                    state.best_dice, state.best = dice, weights
                share = self.length.share(state.step, state.rows[-1]["seconds"])
                state.validations = max(state.validations + 1, int(share * self.length.validations))
                state.finished = share == 1
            state.current = [] if state.finished else [np.array(one) for one in variables]
            state.seconds = clock.seconds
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

    def _stretch(self, model: keras.Model, state: State, clock: "_Clock") -> bool:
        """Train until the state is to be kept, and say whether a validation is due then."""
        length, part = self.length, state.validations + 1
        stop = clock.seconds + min(max(state.seconds / 20, _STRETCH[0]), _STRETCH[1])
        if length.steps:
            due_step, due_seconds = -(-length.steps * part // length.validations), math.inf
        else:
            due_step = state.step + _ENDLESS
            due_seconds = length.seconds * min(part / length.validations, 1)

        def before() -> None:
            rate = length.rate(state.step, clock.seconds)
            pacer.model.optimizer.learning_rate = self.peak_rate * rate

        def after() -> None:
            clock.start()
            state.step, state.seconds = state.step + 1, clock.seconds
            self.show(length.share(state.step, state.seconds), state)
            model.stop_training = state.seconds >= min(stop, due_seconds)

        pacer, first = _EachStep(before, after), state.step
        with self.hardware.scope():
            batches, needed = self.hardware.feed(
                self.train, self.batch_size, first, due_step - first
            )
            callbacks = [WaitLogger(), *needed, pacer]
            logs = model.fit(batches, shuffle=False, callbacks=callbacks, verbose=0).history
        # The loss alone may overflow in mixed precision, in a step that is then skipped.
        loss = float(logs["loss"][0])
        if not math.isfinite(loss) and not all(np.isfinite(w).all() for w in model.get_weights()):
            raise DataError(
                f"the weights overflowed between the steps {first:,} and {state.step:,}. Check "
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

    def _dice(self, model: keras.Model) -> float | None:
        """The mean over the classes that are there to find, of all validation patches together."""
        spec = self.validation.spec
        dice = Dice(spec.num_classes, regions=spec.regions, from_logits=self.from_logits)
        size = self.batch_size // max(len(self.hardware.gpus), 1)
        for images, labels, *weights in self.validation.batches(size):
            dice.update_state(labels, main_output(model.predict_on_batch(images)), *weights)
        structures = judged_structures(spec.num_classes, spec.regions)
        names = [f"dice_{structure_name(one)}" for one in structures if self.present & set(one)]
        scores = dice.result()
        found = [score for name in names if not math.isnan(score := float(scores[name]))]
        return sum(found) / len(found) if found else None


def _restored(model: keras.Model, values: list[np.ndarray]) -> list[Any]:
    """The variables of a training, which are given `values` if there are any.

    Those of the loss scale come last, as a run may be resumed with mixed precision or without.
    """
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer).variables
    variables = [*model.variables, *inner]
    if values and [tuple(v.shape) for v in variables] != [
        v.shape for v in values[: len(variables)]
    ]:
        raise DataError(
            "the saved state does not fit the model as it is built now. Go on with the versions of "
            "segloader and Keras that began this training, or choose another folder for the model."
        )
    variables += [one for one in model.optimizer.variables if not any(one is v for v in inner)]
    for variable, value in zip(variables, values, strict=False):
        variable.assign(value)
    return variables


class _Clock:
    """A fold's training time. It stands until a first step has compiled the model."""

    def __init__(self, seconds: float) -> None:
        self._before = seconds
        self._since: float | None = None

    def start(self) -> None:
        if self._since is None:
            self._since = monotonic()

    @property
    def seconds(self) -> float:
        return self._before + (0 if self._since is None else monotonic() - self._since)


class _EachStep(keras.callbacks.Callback):
    def __init__(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        super().__init__()
        self._before, self._after = before, after

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._after()
