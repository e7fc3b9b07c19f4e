"""The per-class Dice metric."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from segloader.inference.scores.metrics import judged_structures, structure_name
from segloader.training.labels import as_regions, flatten


@keras.saving.register_keras_serializable(package="segloader")
class Dice(keras.metrics.Metric):
    """The Dice of each foreground class over all of an epoch's patches, and their mean.

    It logs `dice`, `dice_1`, `dice_2` and so on. A class that is in neither labels nor predictions
    is NaN, and stays out of the mean. Labels may be one-hot or sparse. Keras passes sample weights
    (the ignore label, partial labels) only to the metrics in `weighted_metrics`.

    Args:
        num_classes: The number of classes, background included.
        regions: The spec's `regions`, if it has any. They are then scored in the classes' place,
            under names such as `dice_1+2`.
        from_logits: Whether sigmoid channels are logits. It makes no difference to a softmax.
        name: The name of the mean, and the start of the others'.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        regions: Sequence[Sequence[int]] | None = None,
        from_logits: bool = False,
        name: str = "dice",
    ) -> None:
        super().__init__(name=name, dtype="float32")
        if num_classes < 2:
            raise ValueError(f"num_classes counts the background, so it cannot be {num_classes}")
        self.num_classes = int(num_classes)
        self.regions = as_regions(regions)
        self.from_logits = from_logits
        self._direction = "up"  # how ModelCheckpoint and EarlyStopping know that more is better
        self._structures = judged_structures(num_classes, self.regions)
        shape = (len(self._structures),)
        self._shared = self.add_variable(shape, "zeros", name="shared")
        self._total = self.add_variable(shape, "zeros", name="total")

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Count one batch."""
        true, output, weights, unknown = flatten(y_true, y_pred, sample_weight, self.regions)
        channels = output.shape[-1]
        if self.regions is not None or (channels, self.num_classes) == (1, 2):
            predicted = ops.cast(output > (0.0 if self.from_logits else 0.5), "float32")
        elif channels == self.num_classes:
            true = true[..., 1:]
            predicted = ops.one_hot(ops.argmax(output, axis=-1), channels, dtype="float32")[..., 1:]
        else:
            raise ValueError(
                f"The model gives {channels} channels, but num_classes is {self.num_classes}. "
                "If the spec has regions, pass regions=spec.regions."
            )
        if unknown is not None:  # a case counts only for the classes that it has
            weights = weights * (1 - unknown[..., -true.shape[-1] :])
        self._shared.assign_add(ops.sum(weights * true * predicted, axis=(0, 1)))
        self._total.assign_add(ops.sum(weights * (true + predicted), axis=(0, 1)))

    def result(self) -> dict[str, Any]:
        """The mean and each class's Dice, by name."""
        present = ops.greater(self._total, 0)
        dice = ops.divide_no_nan(2 * self._shared, self._total)
        scores = {self.name: ops.sum(dice) / ops.sum(ops.cast(present, "float32"))}
        dice = ops.where(present, dice, float("nan"))
        for i, classes in enumerate(self._structures):
            scores[f"{self.name}_{structure_name(classes)}"] = dice[i]
        return scores

    def get_config(self) -> dict[str, Any]:
        """The arguments, for saving with a model."""
        return {
            "num_classes": self.num_classes,
            "regions": self.regions and [list(region) for region in self.regions],
            "from_logits": self.from_logits,
            "name": self.name,
        }
