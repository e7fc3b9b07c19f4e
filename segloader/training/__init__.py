"""A loss, a metric and a callback for `model.fit`.

Import this package before loading a model that was saved with its loss or metric.
"""

from segloader.training.callback import VolumeDice
from segloader.training.loss import DiceCrossEntropy
from segloader.training.metric import Dice

__all__ = ["Dice", "DiceCrossEntropy", "VolumeDice"]
