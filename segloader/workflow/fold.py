"""Training one fold, in stretches after each of which its state is saved."""

import contextlib
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.callbacks import CallbackList, LambdaCallback
from tqdm import tqdm

from segloader._core.checks import entries
from segloader.decoding.preprocess import name_of
from segloader.errors import DataError
from segloader.inference.predict.models import main_output
from segloader.inference.scores.metrics import judged_structures, structure_name
from segloader.loaders.train import TrainLoader, ValidationLoader
from segloader.profiling.diagnosis.keras_training import WaitLogger
from segloader.spec.patch_spec import PatchSpec, pyramid_of
from segloader.training import Dice, DiceCrossEntropy
from segloader.workflow.hardware import Hardware
from segloader.workflow.training_folder import FoldState

_VALIDATIONS = 10
_WARM_UP = 50  # steps
_STRETCH = (30, 300)  # seconds: at first, and once the training has run twenty times that
_USUAL_STEP = 0.25  # seconds
_ENDLESS = 10**7  # steps
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class FoldLength(NamedTuple):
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
    """One model's training. It ends with its last weights, so validation only draws the curve.

    Attributes:
        build: Makes a new model.
        present: The classes that the validation cases hold.
        loss: The user's, or None.
        callbacks: The user's. They see the fold as one `fit`, whose epochs end with the
            validations and are counted from `first_epoch`.
    """

    title: str
    seed: int
    build: Callable[[], keras.Model]
    from_logits: bool
    peak_rate: float
    train: TrainLoader
    validation: ValidationLoader
    present: set[int]
    batch_size: int
    length: FoldLength
    hardware: Hardware
    loss: Any
    callbacks: Sequence[keras.callbacks.Callback]
    first_epoch: int

    def run(self, state: FoldState, save: Callable[[FoldState], None]) -> None:
        """Go on from `state` to the end. Where the stretches end never changes the weights."""
        clock = _Clock(state.seconds)
        with self.hardware.scope(), _seeded(self.seed):
            model = self._compiled()
            variables = _restored(model, state.arrays)
        # A distributed model would give each device the whole of a batch to predict.
        scored = self.build() if self.hardware.is_distributed else model
        share = self.length.share(state.step, state.seconds)
        interval = 0.5 if sys.stderr.isatty() else 30  # a log file needs few lines
        style: dict[str, Any] = {"bar_format": _BAR, "mininterval": interval, "miniters": 0}
        epochs = self.first_epoch + self.length.validations
        hooks = CallbackList([*self.callbacks], model=model, epochs=epochs, steps=None, verbose=0)

        def keep() -> None:
            state.arrays = list(map(np.array, model.weights if state.finished else variables))
            state.seconds = clock.seconds
            save(state)

        with tqdm(desc=self.title, total=1, initial=share, **style) as bar:
            hooks.on_train_begin()
            try:
                while not state.finished:
                    self._epoch(model, scored, state, clock, bar, hooks, keep)
            finally:  # a callback closes its files here, or restores the best weights
                hooks.on_train_end()
            keep()
            _show(bar, 1, state)

    def _epoch(
        self,
        model: keras.Model,
        scored: keras.Model,
        state: FoldState,
        clock: "_Clock",
        bar: tqdm,
        hooks: CallbackList,
        keep: Callable[[], None],
    ) -> None:
        """Train up to the next validation. The fold's last state is left for the caller to keep."""
        epoch, first, row = self.first_epoch + state.validations, state.step, len(state.rows)
        hooks.on_epoch_begin(epoch)
        while not self._stretch(model, state, clock, bar, hooks, first):
            keep()
        scored.set_weights(model.get_weights())
        state.rows[-1]["dice"] = dice = self._dice(scored)
        steps = np.diff([first, *(one["step"] for one in state.rows[row:])])
        logs = {"loss": np.average([one["loss"] for one in state.rows[row:]], weights=steps)}
        hooks.on_epoch_end(epoch, logs if dice is None else logs | {"val_dice": dice})
        share = self.length.share(state.step, state.rows[-1]["seconds"])
        state.validations = max(state.validations + 1, int(share * self.length.validations))
        state.finished = bool(share == 1 or model.stop_training)
        if not state.finished:
            keep()

    def _compiled(self) -> keras.Model:
        model, spec = self.build(), self.train.spec
        weights = 0.5 ** np.arange(1 + len(pyramid_of(spec)))
        loss = self.loss or DiceCrossEntropy(regions=spec.regions, from_logits=self.from_logits)
        optimizer = keras.optimizers.AdamW(self.peak_rate, weight_decay=0.01, beta_2=0.99)
        is_mixed = model.dtype_policy.name == "mixed_float16"
        model.compile(
            self.hardware.loss_scaled(optimizer) if is_mixed else optimizer,
            [loss] * len(weights) if len(weights) > 1 else loss,
            loss_weights=(weights / weights.sum()).tolist() if len(weights) > 1 else None,
        )
        model.optimizer.build(model.trainable_variables)
        return model

    def _stretch(
        self,
        model: keras.Model,
        state: FoldState,
        clock: "_Clock",
        bar: tqdm,
        hooks: CallbackList,
        epoch_start: int,
    ) -> bool:
        """Train until the state is to be saved, and say whether a validation is due then.

        Afterwards, the model's `stop_training` says whether a callback of the user's has set it.
        """
        length, part, is_stopped = self.length, state.validations + 1, False
        stop = clock.seconds + min(max(state.seconds / 20, _STRETCH[0]), _STRETCH[1])
        if length.steps:
            due_step, due_seconds = -(-length.steps * part // length.validations), math.inf
        else:
            due_step = state.step + _ENDLESS
            due_seconds = length.seconds * min(part / length.validations, 1)

        def before(batch: int, logs: Any = None) -> None:
            # Under JAX, only a callback's `model` holds the variables that `fit` is using.
            rate = length.rate(state.step, clock.seconds)
            pacer.model.optimizer.learning_rate = self.peak_rate * rate
            hooks.on_train_batch_begin(state.step - epoch_start)

        def after(batch: int, logs: Any = None) -> None:
            nonlocal is_stopped
            clock.start()
            hooks.on_train_batch_end(state.step - epoch_start, logs)
            state.step, state.seconds = state.step + 1, clock.seconds
            _show(bar, length.share(state.step, state.seconds), state)
            is_stopped = model.stop_training
            model.stop_training = is_stopped or state.seconds >= min(stop, due_seconds)

        first, steps = state.step, due_step - state.step
        pacer = LambdaCallback(on_train_batch_begin=before, on_train_batch_end=after)
        with self.hardware.scope():
            batches, needed = self.hardware.feed(self.train, self.batch_size, first, steps)
            callbacks = [WaitLogger(), *needed, pacer]
            logs = model.fit(batches, shuffle=False, callbacks=callbacks, verbose=0).history
        model.stop_training = is_stopped
        # The loss alone may overflow in mixed precision, in a step that is then skipped.
        loss = float(logs["loss"][0])
        if not math.isfinite(loss) and not all(np.isfinite(w).all() for w in model.get_weights()):
            raise DataError(
                f"the weights overflowed between the steps {first:,} and {state.step:,}. Check "
                "that the spec normalises the scans, and any model or recipe of your own."
            )
        waited = logs.get("wait_fraction", [None])[0]
        row = {"step": state.step, "seconds": state.seconds, "loss": loss, "wait": waited}
        state.rows.append(row | {"dice": None})
        return is_stopped or state.step >= due_step or state.seconds >= due_seconds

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


def checked_callbacks(callbacks: Any) -> tuple[keras.callbacks.Callback, ...]:
    kinds = keras.callbacks
    for one in (callbacks := entries("callbacks", callbacks)):
        if not isinstance(one, kinds.Callback):
            raise TypeError(f"callbacks must be Keras's callbacks, not {one!r}")
        if isinstance(one, kinds.LearningRateScheduler | kinds.ReduceLROnPlateau):
            raise ValueError(f"train sets each step's rate, so leave out {type(one).__name__}.")
        if isinstance(one, kinds.BackupAndRestore):
            raise ValueError("train resumes by itself, so leave out BackupAndRestore.")
    return tuple(callbacks)


def check_loss(loss: Any, spec: PatchSpec, *, from_logits: bool, is_partial: bool) -> None:
    """Refuse a loss that would misread the scores, or learn from what nobody labelled."""
    function = keras.losses.get(loss)
    name, is_keras = f"the loss {name_of(function)}", function.__module__.startswith("keras.")
    option = inspect.signature(function).parameters.get("from_logits")
    takes_logits = getattr(function, "from_logits", option.default if option else not is_keras)
    if from_logits and not takes_logits:
        raise DataError(
            f"{name} takes probabilities, but the network gives logits. End the network with its "
            "softmax or sigmoid, or choose a loss that has from_logits=True."
        )
    is_object = isinstance(function, keras.Loss)
    if is_object and type(function).__call__ is not keras.Loss.__call__:  # it reads the weights
        return
    if is_partial:
        raise DataError(f"{name} cannot leave out a class that a case lacks, so leave out loss=.")
    if spec.ignore_label is not None:
        shape = (1, *[4] * spec.ndim)
        scores = keras.ops.ones((*shape, len(spec.regions or ()) or spec.num_classes))
        labels = keras.ops.zeros(shape, "int32") if spec.labels == "sparse" else scores
        if tuple((function.call if is_object else function)(labels, scores).shape) != shape:
            raise DataError(
                f"{name} would learn from the voxels of the ignore label. Choose a loss that "
                "returns a value for each voxel, or leave out loss=."
            )


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Keras's layers take their seeds from Python's generator, which is put back afterwards."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)


def _show(bar: tqdm, share: float, state: FoldState) -> None:
    loss = [f"loss {row['loss']:.3f}" for row in state.rows[-1:]]
    dice = [f"Dice {row['dice']:.3f}" for row in state.rows if row["dice"] is not None]
    bar.set_postfix_str(", ".join([f"step {state.step:,}", *loss, *dice[-1:]]), refresh=False)
    bar.update(share - bar.n)


def _restored(model: keras.Model, values: list[np.ndarray]) -> list[Any]:
    """The variables of a training, which are given `values` if there are any.

    Those of the loss scale come last, as a run may be resumed with mixed precision or without.
    """
    inner = getattr(model.optimizer, "inner_optimizer", model.optimizer).variables
    variables = [*model.variables, *inner]
    if values:
        set_variables(variables, values[: len(variables)])
    scale = [one for one in model.optimizer.variables if not any(one is v for v in inner)]
    for variable, value in zip(scale, values[len(variables) :], strict=False):
        variable.assign(value)
    return variables + scale


def set_variables(variables: list[Any], values: list[np.ndarray]) -> None:
    if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
        raise DataError(
            "the saved state does not fit the model as it is built now. Go on with the versions of "
            "segloader and Keras that began this training, or choose another folder for the model."
        )
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@dataclass
class _Clock:
    """A fold's training time. It stands until a first step has compiled the model."""

    before: float
    since: float | None = None

    def start(self) -> None:
        if self.since is None:
            self.since = monotonic()

    @property
    def seconds(self) -> float:
        return self.before + (0 if self.since is None else monotonic() - self.since)
