"""A callback that lets a resumed `fit` go on as an unbroken one would."""

import hashlib
import inspect
import json
import math
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

import keras

from segloader._core.files import drafted
from segloader.loaders.batch_maker import Position
from segloader.loaders.feeds.batches import Batches, position_of, seek


class ResumeStream(keras.callbacks.Callback):
    """Make epoch n read the same batches, whichever epoch `fit` began with.

    A new process starts its dataset from the beginning, so `fit(initial_epoch=...)` and
    `BackupAndRestore` would replay the first epochs' patches. Use it in every run, not only in
    resumed ones: under a `tf.distribute` strategy Keras reads a batch ahead of the first epoch,
    which would count as a pass.

    It also notes the score of each `ModelCheckpoint(save_best_only=True)` in `<file>.best.json`,
    so that a resumed run replaces that file only with a better model.

    Args:
        dataset: The one given to `fit`, from `TrainLoader.dataset`, `batches` or `distribute`, or
            a tf.data dataset made of several. If their positions cannot be told from the epoch,
            or `steps_per_epoch` would cut the epochs elsewhere, a new run warns and a resumed one
            raises `ValueError`.
    """

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset = dataset
        self._positions = _positions(dataset)
        if not self._positions:
            raise TypeError(f"expected a dataset made by a TrainLoader, not {dataset!r}")
        self._scores: list[BestScore] = []
        self._begun = self._placed = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._scores = follow_checkpoints(self)
        self._begun = self._placed = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if not self._placed:
            self._place(epoch)
        if epoch and not self._begun:
            for score in self._scores:
                score.restore(epoch)
        self._begun = True

    def _place(self, epoch: int) -> None:
        dataset, steps = self._dataset, self._steps()
        if isinstance(dataset, Batches):
            steps = steps or len(dataset)
            self._check_cuts(len(dataset), steps, epoch)
            # Keras ends an epoch early where the pass ends.
            passes, epochs = divmod(epoch, -(-len(dataset) // steps))
            seek(dataset, passes * len(dataset) + epochs * steps)
            self._placed = True
            return
        from segloader.loaders.feeds import tf_progress

        if steps:
            self._check_cuts(tf_progress.length_of(dataset), steps, epoch)
        # With `steps_per_epoch` a pass can go on into the next epoch, and must be left alone.
        self._placed = tf_progress.in_step(dataset) or not tf_progress.restarts(dataset, steps)
        try:
            # At the start, ask about the next epoch: the user should hear now, not after a crash.
            gone = tf_progress.steps_before(dataset, epoch or 1, steps)
        except tf_progress.UnknownProgress as error:
            _cannot_resume(
                f"{error}. Make each step take one batch of each loader, as "
                "tf.data.Dataset.zip(a.repeat(), b.repeat()) does, or leave ResumeStream out and "
                "give each loader's dataset its own start_step.",
                epoch,
            )
            self._placed = True
        for position in self._positions:
            position.seek(gone[position] if epoch else 0)

    def _steps(self) -> int | None:
        """The batches that an epoch asks for. Keras rounds them up to whole executions."""
        steps, at_once = self.params.get("steps"), getattr(self.model, "steps_per_execution", 1)
        return -(-steps // at_once) * at_once if steps else None

    def _check_cuts(self, length: int, steps: int, epoch: int) -> None:
        """Keras cuts a pass's last epoch short, and counts towards that from where `fit` began."""
        full, rest = divmod(length, steps)
        if length <= steps or not rest:
            return
        place, last = epoch % (full + 1), self.params.get("epochs")
        meets_the_end = last is None or place + last - epoch > full
        if meets_the_end and (place or not epoch):
            _cannot_resume(
                f"epochs of {steps} steps do not divide a pass of {length} batches, so Keras cuts "
                "some short, and a resumed run would cut others. Leave steps_per_epoch out, and "
                f"give the loader's dataset or batches steps={steps} and n_epochs=1.",
                epoch,
            )


def _cannot_resume(reason: str, epoch: int) -> None:
    """A new run only warns, as it may never be resumed."""
    message = f"ResumeStream cannot resume this dataset: {reason}"
    if epoch:
        raise ValueError(message) from None
    warnings.warn(message, stacklevel=3)


def _positions(dataset: Any) -> list[Position]:
    if isinstance(dataset, Batches):
        return [position] if (position := position_of(dataset)) else []
    if "tensorflow" not in sys.modules:
        return []
    from segloader.loaders.feeds.tensorflow.dataset import positions_of

    return positions_of(dataset)


_VERSION = 1


class BestScore(keras.callbacks.Callback):
    """Runs right after a checkpoint, and notes its best score in a file beside the model's."""

    def __init__(self, checkpoint: keras.callbacks.ModelCheckpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint
        self._file = Path(checkpoint.filepath)
        self._note = self._file.with_name(f"{self._file.name}.best.json")
        self._noted = self._best()

    def restore(self, epoch: int) -> None:
        """Give the checkpoint its file's score; if that is unknown, keep a copy of the file."""
        if not self._file.is_file():
            return
        try:
            note = json.loads(self._note.read_bytes())
            best = float(note.pop("best"))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            note = None
        if note == self._identity():
            self._checkpoint.best = self._noted = best
        elif self._best() is None:
            copy = self._file.with_name(f"before-epoch-{epoch + 1}.{self._file.name}")
            if not copy.exists():
                with drafted(copy) as draft:
                    shutil.copyfile(self._file, draft)
            warnings.warn(
                f"The {self._checkpoint.monitor} of {self._file} is not known, so a worse model "
                f"may replace it. It is kept as {copy}. Give ModelCheckpoint its score as "
                "initial_value_threshold to go on from there.",
                stacklevel=2,
            )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        best = self._best()
        if best is not None and best != self._noted and self._file.is_file():
            with drafted(self._note) as draft:
                draft.write_text(json.dumps({**self._identity(), "best": best}), encoding="utf-8")
            self._noted = best

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_epoch_end(batch)  # a checkpoint with a `save_freq` saves between batches

    def _best(self) -> float | None:
        best = self._checkpoint.best
        return float(best) if best is not None and math.isfinite(best) else None

    def _identity(self) -> dict[str, Any]:
        digest = hashlib.sha256()
        with self._file.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        monitor = self._checkpoint.monitor
        return {"version": _VERSION, "monitor": monitor, "sha256": digest.hexdigest()}


def follow_checkpoints(caller: keras.callbacks.Callback) -> list[BestScore]:
    """Put a `BestScore` after each checkpoint that runs beside `caller` and keeps one best file."""
    running = _list_calling(caller)
    if running is None:
        return []
    callbacks, added = [], []
    for callback in running.callbacks:
        if not isinstance(callback, BestScore):
            callbacks.append(callback)
        if isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_best_only:
            path = str(callback.filepath)
            if "{" not in path and "://" not in path:
                added.append(BestScore(callback))
                callbacks.append(added[-1])
    running.callbacks = callbacks  # a new list, as Keras is going through the old one
    return added


def _list_calling(callback: keras.callbacks.Callback) -> Any:
    """Keras tells a callback nothing of the others, so their list is sought among its callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if isinstance(owner, keras.callbacks.CallbackList) and callback in owner.callbacks:
            return owner
    return None
