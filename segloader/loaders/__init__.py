"""The loaders: they join cases, sampling, augmentation and an engine into tf.data pipelines."""

from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes

if TYPE_CHECKING:
    from segloader.loaders.test import TestLoader
    from segloader.loaders.train import TrainLoader
    from segloader.loaders.validation import ValidationLoader

__all__ = ["TestLoader", "TrainLoader", "ValidationLoader"]
__getattr__ = lazy_attributes(
    __name__, {"TestLoader": "test", "TrainLoader": "train", "ValidationLoader": "validation"}
)
