"""A U-Net, a loss, a metric and callbacks for `model.fit`.

Import this package before loading a model that was saved with its loss or metric.
"""

from segloader.training.callback import VolumeDice
from segloader.training.loss import DiceCrossEntropy
from segloader.training.metric import Dice
from segloader.training.network import unet
from segloader.training.resume import ResumeStream

__all__ = ["Dice", "DiceCrossEntropy", "ResumeStream", "VolumeDice", "unet"]
