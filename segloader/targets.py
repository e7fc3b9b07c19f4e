"""Further targets beside the label, for models with more than one head."""

from segloader.loaders.targets import Column, FromLabel, Image, Map, SignedDistance, View

__all__ = ["Column", "FromLabel", "Image", "Map", "SignedDistance", "View"]
