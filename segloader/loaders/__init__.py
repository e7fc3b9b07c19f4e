"""The loaders: they join cases, sampling, augmentation and an engine into batches."""

import lazy_loader

_NAMES = {"test": ["TestLoader"], "train": ["TrainLoader", "ValidationLoader"]}
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs=_NAMES)
