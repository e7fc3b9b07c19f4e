"""Carry the best score of Keras's `ModelCheckpoint` over a break in training."""

import hashlib
import inspect
import json
import math
import shutil
import warnings
from pathlib import Path
from typing import Any

import keras

from segloader._core.files import drafted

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
