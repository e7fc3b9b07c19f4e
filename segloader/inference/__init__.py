"""Sliding windows, stitching and scores. `segloader.TestLoader` puts them to work."""

from typing import TYPE_CHECKING

from segloader._lazy import lazy_attributes

if TYPE_CHECKING:
    from segloader.inference.scoring import score_folder

__all__ = ["score_folder"]
__getattr__ = lazy_attributes(__name__, {"score_folder": "scoring"})


def __dir__() -> list[str]:
    return __all__
