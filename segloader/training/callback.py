"""A callback that scores whole validation scans."""

import math
from typing import Any

import keras

from segloader._core.checks import whole
from segloader.cases.case import label_files
from segloader.errors import DataError
from segloader.inference.scores.metrics import dice_columns
from segloader.loaders.test import TestLoader


class VolumeDice(keras.callbacks.Callback):
    """Predicts whole scans after an epoch, and logs their mean Dice as `val_volume_dice`.

    Each class's mean over the cases is logged as `val_volume_dice_1` and so on, and the overall
    figure is the mean of those. Where the spec has regions, they take the classes' place. List
    this callback before those that monitor it, and give them `mode="max"`.

    Args:
        loader: The validation cases, with labels.
        every: Score the first epoch, the last, and each whose number is a multiple of this. The
            others log the latest score again, so no checkpoint is saved in them, and they count
            towards `EarlyStopping`'s patience.
        batch_size: Windows per call of the model.
        from_logits: Whether the model ends without its softmax or sigmoid.
        name: The name in the logs.
    """

    def __init__(
        self,
        loader: TestLoader,
        *,
        every: int = 1,
        batch_size: int = 2,
        from_logits: bool = False,
        name: str = "val_volume_dice",
    ) -> None:
        super().__init__()
        if not isinstance(loader, TestLoader):
            raise TypeError(
                f"VolumeDice needs whole scans, not a {type(loader).__name__}. "
                'Pass TestLoader("validation.csv", spec).'
            )
        if not any(map(label_files, loader.cases)):
            raise DataError("VolumeDice needs labels, and no case has one. Add a label column.")
        self._loader, self._every, self._name = loader, whole("every", every), name
        self._options: dict[str, Any] = {"batch_size": whole("batch_size", batch_size)}
        self._options |= {"from_logits": from_logits, "tolerance": None, "progress": False}
        self._latest: dict[str, float] = {}

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        """Forget the score of an earlier `fit`."""
        self._latest = {}
        (self.params or {})["volume_dice"] = True  # for `ResumeStream`: callbacks share this dict

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Add the scores to `logs`."""
        last = epoch + 1 == (self.params or {}).get("epochs")
        if last or not self._latest or (epoch + 1) % self._every == 0:
            self._latest = self._score()
        if logs is not None:
            logs.update(self._latest)

    def _score(self) -> dict[str, float]:
        table = self._loader.predict(self.model, None, **self._options)
        means = table[dice_columns(table, self._loader.spec)].mean()
        scores = {name.replace("dice", self._name): float(means[name]) for name in means.index}
        # NaN would stay a checkpoint's best score for good; it means nothing to find, none found.
        return {self._name: 1.0 if math.isnan(means.mean()) else float(means.mean()), **scores}
