"""Further targets beside the label, for models with more than one head."""

from segloader.loaders.targets import Column, Image

__all__ = ["Column", "Image"]
