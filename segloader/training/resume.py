"""A callback that lets a resumed `fit` go on as an unbroken one would."""

import hashlib
import json
import math
import shutil
import sys
import warnings
from pathlib import Path
from types import EllipsisType
from typing import Any

import keras

from segloader._core.files import drafted
from segloader.loaders.batch_maker import Position
from segloader.loaders.feeds.batches import Batches, position_of, seek

_APART = 2**20  # passes between the starts of two epochs, which no epoch uses up
_VERSION = 1  # of `.best.json`
_UNTOLD = (
    "A resumed ModelCheckpoint(save_best_only=True) has forgotten its best score, and would "
    "replace the best model with a worse one. Pass it to ResumeStream as checkpoint=, or pass "
    "checkpoint=None if there is none."
)


class ResumeStream(keras.callbacks.Callback):
    """Make epoch n read the same batches, whichever epoch `fit` began with.

    A new process starts its dataset from the beginning, so `fit(initial_epoch=...)` and
    `BackupAndRestore` would replay the first epochs' patches. Use it in every run, not only in
    resumed ones. If a dataset cannot be resumed, a new run warns and a resumed one raises
    `ValueError`.

    Args:
        dataset: The one given to `fit`: from `TrainLoader.dataset`, `batches` or `distribute`, or
            a tf.data pipeline over one or more of them.
        checkpoint: A `ModelCheckpoint(save_best_only=True)`, listed before this callback. Its best
            score is noted in `<file>.best.json`, so that a resumed run replaces that file only
            with a better model. None says that there is none. A resumed run that validates must
            be told one or the other.
        in_step: Says that each step of a pipeline takes one batch of each loader, as in
            `Dataset.zip(a.repeat(), b.repeat())`. It is needed if `steps_per_epoch` ends an epoch
            before the pipeline ends.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        checkpoint: keras.callbacks.ModelCheckpoint | EllipsisType | None = ...,
        in_step: bool = False,
    ) -> None:
        super().__init__()
        self._dataset, self._in_step = dataset, in_step
        self._positions, self._is_pipeline = _positions(dataset)
        if not self._positions:
            raise TypeError(f"expected a dataset made by a TrainLoader, not {dataset!r}")
        self._score = None if checkpoint is None or checkpoint is ... else _BestScore(checkpoint)
        self._is_told = checkpoint is not ...
        self._begun = self._may_lose_best = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._begun = self._may_lose_best = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps, first = self.params.get("steps"), self._positions[0]
        length = int(self._dataset.cardinality()) if self._is_pipeline else first.length
        if self._is_pipeline and (steps is None or 0 <= length <= steps):
            # Each epoch is a new pass, which may take any number of batches from each loader.
            for position in self._positions:
                position.seek(epoch * position.length * _APART)
        elif not self._begun:
            self._seek(epoch, steps or length, length)
        if self._score and epoch and not self._begun:
            self._score.restore(epoch)
        if epoch and not self._begun and not self._is_told:
            self._may_lose_best = True
            if self.params.get("volume_dice"):
                self.on_test_begin()
            warnings.warn(_UNTOLD, stacklevel=2)
        self._begun = True

    def on_test_begin(self, logs: Any = None) -> None:
        if self._may_lose_best:  # validation comes before any checkpoint of its score
            raise ValueError(_UNTOLD)

    def on_epoch_end(self, epoch: int = 0, logs: Any = None) -> None:
        if self._score:
            self._score.note()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.on_epoch_end()  # a checkpoint with a `save_freq` saves between batches

    def on_train_end(self, logs: Any = None) -> None:
        self._may_lose_best = False
        self.on_epoch_end()

    def _seek(self, epoch: int, steps: int, length: int) -> None:
        """Skip the batches of earlier epochs. `length` is a pass's, or negative if endless."""
        if self._is_pipeline and not self._in_step:
            _cannot_resume(
                "an epoch ends in the middle of a pass, so it cannot tell how far each loader has "
                "gone. If each step takes one batch of each, pass in_step=True. Otherwise end the "
                "pipeline with .take(steps), and leave steps_per_epoch out.",
                epoch,
            )
        at_once = getattr(self.model, "steps_per_execution", 1)
        steps = -(-steps // at_once) * at_once  # as Keras rounds them up
        meets_the_end = (self.params.get("epochs") or math.inf) * steps > length
        if steps < length and length % steps and meets_the_end:
            _cannot_resume(
                f"epochs of {steps} steps do not divide a pass of {length} batches, so Keras cuts "
                "some short, and a resumed run would cut others. Leave steps_per_epoch out, and "
                f"give the loader's dataset or batches steps={steps} and n_epochs=1.",
                epoch,
            )
        taken = epoch * (min(steps, length) if length > 0 else steps)
        if isinstance(self._dataset, Batches):
            seek(self._dataset, taken)
        else:
            for position in self._positions:
                position.seek(taken)


def _cannot_resume(reason: str, epoch: int) -> None:
    """A new run only warns, as it may never be resumed."""
    message = f"ResumeStream cannot resume this dataset: {reason}"
    if epoch:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)


def _positions(dataset: Any) -> tuple[list[Position], bool]:
    """The positions of the loaders behind a dataset, and whether it is a pipeline over theirs."""
    if isinstance(dataset, Batches):
        return [position] if (position := position_of(dataset)) else [], False
    if "tensorflow" not in sys.modules:
        return [], False
    from segloader.loaders.feeds.tensorflow import dataset as tf_dataset

    own = tf_dataset.position_of(dataset)
    return ([own], False) if own else (tf_dataset.positions_of(dataset), True)


class _BestScore:
    """Keeps a checkpoint's best score in a file beside the model's, with that model's digest."""

    def __init__(self, checkpoint: keras.callbacks.ModelCheckpoint) -> None:
        path = str(getattr(checkpoint, "filepath", ""))
        if not getattr(checkpoint, "save_best_only", False) or "{" in path or "://" in path:
            raise ValueError(
                "checkpoint must be a ModelCheckpoint with save_best_only=True and one local file. "
                "Any other needs no best score: leave the argument out."
            )
        self._checkpoint, self._file, self._note = checkpoint, Path(path), Path(f"{path}.best.json")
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

    def note(self) -> None:
        best = self._best()
        if best is not None and best != self._noted and self._file.is_file():
            with drafted(self._note) as draft:
                draft.write_text(json.dumps({**self._identity(), "best": best}), encoding="utf-8")
            self._noted = best

    def _best(self) -> float | None:
        best = self._checkpoint.best
        return float(best) if best is not None and math.isfinite(best) else None

    def _identity(self) -> dict[str, Any]:
        with self._file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return {"version": _VERSION, "monitor": self._checkpoint.monitor, "sha256": digest}
